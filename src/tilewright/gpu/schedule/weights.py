"""Reshapes the work in front of a dot, for weights that are unpacked or turned on their way in."""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis.runs import Runs, padded, power_dividing
from tilewright.gpu.dots import choose_atom
from tilewright.gpu.operands import behind_views, contiguous_axis
from tilewright.gpu.schedule.loads import Loads
from tilewright.gpu.target import GpuTarget, MmaAtom
from tilewright.ir import Builder, Value


def load_repeats_once(kernel: ir.Kernel) -> None:
    """Packed weights are addressed as `rows // 8`: loads each word once, and repeats it in registers."""
    loads = Loads(kernel)
    for load in sorted(loads.dot_inputs(), key=loads.position.__getitem__):
        assert isinstance(load, ir.BoxLoad)
        times, axis = max((_repeats(loads.runs, load, axis), axis) for axis in range(len(load.shape)))
        if times == 1 or load.volatile or (load.other and load.other.shape):
            continue
        ops, at = loads.block_of[load].ops, loads.block_of[load].ops.index(load)
        ops[at : at + 1] = _loaded_once(load, axis, times)
        kernel.remark(load, "load", f"each element is wanted {times} times, and loaded once")


def _loaded_once(load: ir.BoxLoad, axis: int, times: int) -> list[ir.Op]:
    build, shape, result = Builder(span=load.span), load.shape, load.result
    before, kept, after = shape[:axis], shape[axis] // times, shape[axis + 1 :]

    def thinned(x: Value) -> Value:
        return build(ir.Slice(x, axis, 0, kept, times)) if x.shape and x.shape[axis] > 1 else x

    def divided(bounds: tuple[Value | None, ...]) -> tuple[Value | None, ...]:
        return tuple(b and build.binary("div", b, times) if at == axis else b for at, b in enumerate(bounds))

    load.pointer, load.mask = thinned(load.pointer), load.mask and thinned(load.mask)
    load.shape, load.lower, load.upper = (*before, kept, *after), divided(load.lower), divided(load.upper)
    once = build.reshape(build(load), (*before, kept, 1, *after))
    repeated = build.emit(ir.Reshape(build.broadcast(once, (*before, kept, times, *after)), shape))
    repeated.results, result.op = (result,), repeated
    return build.block.ops


def _repeats(runs: Runs, load: ir.BoxLoad, axis: int) -> int:
    if load.strides[axis] is not None or any(extent != padded(extent) for extent in load.shape):
        return 1
    return min(runs.along(load.pointer, axis).constancy, runs.live_group(load, axis), power_dividing(load.shape[axis]))


def turn_products(kernel: ir.Kernel, target: GpuTarget, warps: int) -> None:
    """Only A can come from registers. If it is B that must pass through them, computes (Bᵀ Aᵀ)ᵀ instead."""
    loads = Loads(kernel)
    if len({dot.acc.shape for dot in loads.dots}) > 1:
        return
    for dot in filter(loads.loops_around, loads.dots):
        if type(dot) is not ir.Dot or len(dot.a.shape) != 2:
            continue
        build, result = Builder(span=dot.span), dot.result
        left, right, acc = (build(ir.Permute(x, (1, 0))) for x in (dot.b, dot.a, dot.acc))
        turned = ir.Dot(left, right, acc, dot.precision)
        before, after = choose_atom(dot, target, warps), choose_atom(turned, target, warps)
        if before is None or after is None or before.is_async > after.is_async or left.shape[0] < after.m:
            continue
        if _only_b_needs_registers(loads, dot, before):
            back = build.emit(ir.Permute(build(turned), (1, 0)))
            back.results, result.op = (result,), back
            ops = loads.block_of[dot].ops
            ops[ops.index(dot) : ops.index(dot) + 1] = build.block.ops
            kernel.remark(dot, "dot", "computed transposed, so that B goes from registers to the tensor cores")


def _only_b_needs_registers(loads: Loads, dot: ir.Dot, atom: MmaAtom) -> bool:
    """Is A loaded as it is, and B unpacked in each trip, or contiguous along an axis that the atom cannot read?"""
    a, b = behind_views(dot.a)[0], behind_views(dot.b)[0]
    if not isinstance(a.op, ir.BoxLoad) or b.op is None or loads.block_of.get(b.op) is not loads.block_of[dot]:
        return False
    if isinstance(b.op, ir.BoxLoad):
        return atom.is_async and not atom.either_major and 0 not in (contiguous_axis(dot.a), contiguous_axis(dot.b))
    return {type(op) for op in loads.inputs_of([dot.b])} == {ir.BoxLoad}
