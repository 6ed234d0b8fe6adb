"""Reshapes the work in front of a dot, for weights that are unpacked or turned on their way in."""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis.runs import Runs, padded, power_dividing
from tilewright.gpu.dots import choose_atom
from tilewright.gpu.operands import behind_views, contiguous_axis
from tilewright.gpu.ops import ScaledDot
from tilewright.gpu.schedule.loads import Loads
from tilewright.gpu.target import GpuTarget
from tilewright.ir import Builder, Value


def load_repeats_once(kernel: ir.Kernel) -> None:
    """Packed weights are addressed as `rows // 8`: loads each word once, and repeats it in registers."""
    loads = Loads(kernel)
    for load in sorted(loads.dot_inputs(), key=loads.position.__getitem__):
        assert isinstance(load, ir.BoxLoad)
        times, axis = max((_repeats(loads.runs, load, axis), axis) for axis in range(len(load.shape)))
        if times == 1 or load.volatile or (load.other and load.other.shape):
            continue
        build, shape, result = Builder(span=load.span), load.shape, load.result
        kept = shape[axis] // times

        def thinned(x: Value, build: Builder = build, axis: int = axis, kept: int = kept, times: int = times) -> Value:
            return build(ir.Slice(x, axis, 0, kept, times)) if x.shape and x.shape[axis] > 1 else x

        load.pointer, load.mask, load.shape = (
            thinned(load.pointer),
            load.mask and thinned(load.mask),
            ir.with_extent(shape, axis, kept),
        )
        load.lower, load.upper = (
            tuple(b and build.binary("div", b, times) if at == axis else b for at, b in enumerate(bounds))
            for bounds in (load.lower, load.upper)
        )
        once = build.reshape(build(load), (*shape[:axis], kept, 1, *shape[axis + 1 :]))
        repeated = build.emit(
            ir.Reshape(build.broadcast(once, (*shape[:axis], kept, times, *shape[axis + 1 :])), shape)
        )
        repeated.results, result.op = (result,), repeated
        ops = loads.block_of[load].ops
        ops[ops.index(load) : ops.index(load) + 1] = build.block.ops
        kernel.remark(load, "load", f"each element is wanted {times} times, and loaded once")


def _repeats(runs: Runs, load: ir.BoxLoad, axis: int) -> int:
    if load.strides[axis] is not None or any(extent != padded(extent) for extent in load.shape):
        return 1
    return min(runs.along(load.pointer, axis).constancy, runs.live_group(load, axis), power_dividing(load.shape[axis]))


def turn_products(kernel: ir.Kernel, target: GpuTarget, warps: int) -> None:
    """Only A can come from registers. If it is B that must pass through them, computes (Bᵀ Aᵀ)ᵀ instead."""
    loads = Loads(kernel)
    for dot in loads.dots:
        a, b = behind_views(dot.a)[0], behind_views(dot.b)[0]
        if isinstance(dot, ScaledDot) or len(dot.a.shape) != 2:
            continue
        if not loads.loops_around(dot) or not isinstance(a.op, ir.BoxLoad):
            continue
        if (
            len({each.acc.shape for each in loads.dots}) > 1
            or b.op is None
            or loads.block_of.get(b.op) is not loads.block_of[dot]
        ):
            continue
        build, result = Builder(span=dot.span), dot.result
        left, right, acc = (build(ir.Permute(x, (1, 0))) for x in (dot.b, dot.a, dot.acc))
        turned = ir.Dot(left, right, acc, dot.precision)
        before, after = choose_atom(dot, target, warps), choose_atom(turned, target, warps)
        if before is None or after is None or before.is_async > after.is_async or left.shape[0] < after.m:
            continue
        if isinstance(b.op, ir.BoxLoad):
            if before.either_major or not before.is_async or contiguous_axis(dot.b) == 0 or contiguous_axis(dot.a) == 0:
                continue
        elif {type(op) for op in loads.inputs_of([dot.b])} != {ir.BoxLoad}:
            continue
        back = build.emit(ir.Permute(build(turned), (1, 0)))
        back.results, result.op = (result,), back
        ops = loads.block_of[dot].ops
        ops[ops.index(dot) : ops.index(dot) + 1] = build.block.ops
        kernel.remark(dot, "dot", "computed transposed, so that B goes from registers to the tensor cores")
