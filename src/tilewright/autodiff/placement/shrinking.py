"""Makes the products of a derived kernel shallow enough for a pipeline, or at least for the device.

A product's transpose sums over what was its result's side, and so may have far larger operands: after 128x64 by 64x256,
128x256 by 256x64. If a loop only adds up such products, each iteration becomes several that load their own part:

    for i in range(n):                           for t in range(4 * n):
        k = arange(256)                    ->        i, k = t // 4, t % 4 * 64 + arange(64)
        total += dot(f(i, k), g(i, k))               total += dot(f(i, k), g(i, k))
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tilewright import ir
from tilewright.analysis.effects import accessed
from tilewright.autodiff.placement.slices import Along, Slicer, ops_along, with_operands
from tilewright.autodiff.transform.loops import between, index_at, iteration_count
from tilewright.ir import Op, Value
from tilewright.passes import optimize
from tilewright.passes.dead_code import backward_slice
from tilewright.passes.rewriter import Rewriter

WITHOUT_PIPELINES = ("cpu",)  # there a deeper product is a faster one
SHORTEST_SUM = 16
SHORTEST_STEP_BYTES = 128  # along the sum, in a loop that has been split: one row of a swizzled tile
STAGE_BYTES = 48 << 10  # that one iteration loads: several such stages fit in shared memory
MOST_PRODUCTS = 48 << 10  # elements in the results of one iteration's dots: 192 registers in each of 256 threads


def split_deep_loops(kernel: ir.Kernel, backend: str) -> None:
    """For a kernel whose accesses have been lowered."""
    if backend in WITHOUT_PIPELINES:
        return
    optimize(kernel)
    rewriter = Rewriter(kernel)
    for loop in rewriter.ops(ir.For):
        if (terms := _terms(loop)) and (pieces := _pieces(loop, terms)) > 1:
            _split(rewriter, loop, terms, pieces)
            kernel.remark(terms[0][0], "derivative", f"this product is added up in {pieces} steps")


def _terms(loop: ir.For) -> list[list[Op]] | None:
    """For each carried value, the dots and the sums that an iteration adds to it. None if it does anything else."""
    if any(op.effects & ~ir.Effect.READ or isinstance(op, ir.For | ir.While) for op in loop.body.walk()):
        return None
    found: list[list[Op]] = []
    for carried, value in zip(loop.carried, loop.body.yields, strict=True):
        found.append([])
        while value is not carried:
            match value.op:
                case (ir.Dot(acc=value) as term) | ir.Binary("add", value, Value(ir.Reduce(simple_fn="add") as term)):
                    found[-1].insert(0, term)
                case _:
                    return None
    return found if all(found) else None


def _summed(term: Op) -> list[Along]:
    if isinstance(term, ir.Dot):
        return [(term.a, len(term.a.shape) - 1), (term.b, len(term.b.shape) - 2)]
    assert isinstance(term, ir.Reduce)
    return [(term.inputs[0], term.axis)]


def _elements(ops: Iterable[Op]) -> int:
    """In the results of dots. One that adds to another's result needs no room of its own."""
    return sum(op.result.type.numel for op in ops if isinstance(op, ir.Dot) and not isinstance(op.acc.op, ir.Dot))


def _is_matrix_load(op: Op) -> bool:
    return isinstance(op, ir.Load) and sum(extent > 1 for extent in op.result.shape) > 1


def _pieces(loop: ir.For, terms: list[list[Op]]) -> int:
    summed = [tile for each in terms for term in each for tile in _summed(term)]
    own, repeated = set(loop.body.walk()), ops_along(summed)
    needed = backward_slice(loop.body, [x for x, _ in summed])
    if repeated is None or not needed.isdisjoint(loop.carried) or not any(isinstance(op, ir.Dot) for op in own):
        return 1
    costly = {op for op in own & needed | repeated if isinstance(op, ir.Load | ir.Dot) and op.result.shape}
    if not costly <= own & repeated:  # each piece would redo all of one, or what the loop did only once
        return 1
    loaded = sum(op.result.type.numel * op.result.element.size for op in costly if _is_matrix_load(op))
    unit = min(x.dtype.size for x, _ in summed)
    room, pieces = MOST_PRODUCTS - sum(x.type.numel for x in loop.carried), 1
    while loaded > STAGE_BYTES * pieces or _elements(costly) > max(room, MOST_PRODUCTS // 3) * pieces:
        if any(x.shape[axis] * unit % (2 * pieces * SHORTEST_STEP_BYTES) for x, axis in summed):
            break
        pieces *= 2
    return pieces


def _split(rewriter: Rewriter, loop: ir.For, terms: list[list[Op]], pieces: int) -> None:
    with rewriter.replacing(loop) as build:
        count = build.binary("mul", iteration_count(build, loop), pieces)
        with build.inside(ir.Block([count.twin(), *loop.carried])) as body:
            index = index_at(build, loop, build.binary("div", body.args[0], pieces))
            piece = build.cast(build.binary("and", body.args[0], pieces - 1), ir.i32)
            copies = {loop.index: between(build, index, rewriter.ranges.of(loop.index))}
            body.ops += [op.clone(copies) for op in loop.body.ops]
            slicer = Slicer(build, lambda extent: (build.binary("mul", piece, extent // pieces), extent // pieces))
            for total, each in zip(loop.carried, terms, strict=True):
                for term in each:
                    parts = [slicer.part(copies.get(x, x), axis) for x, axis in _summed(term)]
                    if isinstance(term, ir.Dot):
                        total = build(with_operands(term, [*parts, total]))
                    else:
                        total = build.binary("add", total, build(with_operands(term, parts)))
                body.yields.append(total)
        split = build.emit(ir.For(build.like(count, 0), count, build.like(count, 1), loop.inits, body, loop.stages))
        for old, new in zip(loop.results, split.results, strict=True):
            rewriter.replace_uses(old, new)


def _operand_bytes(dot: ir.Dot) -> int:
    return (dot.a.type.numel + dot.b.type.numel) * dot.a.dtype.size


def halve_largest_dots(kernel: ir.Kernel, storages: Mapping[int, object]) -> bool:
    """For a kernel that still does not fit. Tells whether there were any.

    `storages` is equal for the parameters that point into one array.
    """
    rewriter, changed = Rewriter(kernel), {storages[at] for at in accessed(kernel).written}
    written = {at for at, storage in storages.items() if storage in changed}

    def may_repeat(op: Op) -> bool:
        if isinstance(op, ir.Load):
            return written.isdisjoint(rewriter.aliasing.origin(op) or written)
        return not isinstance(op, ir.Dot | ir.Reduce)

    dots = [op for op in rewriter.ops(ir.Dot) if op.a.shape[-1] >= 2 * SHORTEST_SUM]
    largest = max(map(_operand_bytes, dots), default=0)
    for dot in [op for op in dots if 2 * _operand_bytes(op) > largest]:
        total = dot.acc
        with rewriter.replacing(dot) as build:
            for half in (lambda depth: (0, depth // 2)), (lambda depth: (depth // 2, depth - depth // 2)):
                slicer = Slicer(build, half, may_repeat)
                total = build(with_operands(dot, [*(slicer.part(*tile) for tile in _summed(dot)), total]))
            rewriter.replace_uses(dot.result, total)
    return bool(dots)
