"""Where the partial results of a reduction are, step by step.

A thread first combines its own registers, and then lanes combine by shuffles. If warps hold parts too, those go through
shared memory as a tile of [results, parts].

With few results in each thread, every thread ends up with the results of its own elements, ready to be broadcast back.
With many, that would repeat most of the work, so the results are *spread*: in each shuffle a lane gives half of its
results away, and the last step shares them out over all threads.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from tilewright import ir
from tilewright.gpu.layout.algebra import Layout, bits_in, blocked
from tilewright.gpu.layout.rearranging import without_axis

SHUFFLED_PARTS = 8  # from this many partial results on, lanes read one each and shuffle, rather than all reading all
SPREAD_RESULTS = 4  # in one thread
BARRIER_WORTH = 256  # partial results
USUAL_ITERATIONS = 16
MOST_EXCHANGED = 32 << 10  # bytes: beyond this a tile first changes its layout, which can be done in rounds


class Reduction(NamedTuple):
    result: Layout
    given_away: tuple[int, ...] = ()  # for each lane bit: the register bit that it selects after its shuffle, or zero
    written: Layout | None = None
    read: Layout | None = None


def combined_axes(kernel: ir.Kernel) -> dict[ir.Shape, list[int]]:
    """For each shape, the axes that its tiles are combined along. Those that warps divide more cheaply come first."""
    costs: defaultdict[ir.Shape, Counter[int]] = defaultdict(Counter)

    def visit(block: ir.Block, times: int) -> None:
        for op in block.ops:
            if isinstance(op, ir.Combining):
                tile = op.inputs[0]
                costs[tile.shape][op.axis] += times * (BARRIER_WORTH + tile.type.numel // tile.shape[op.axis])
            for inner in op.blocks:
                visit(inner, times * USUAL_ITERATIONS if isinstance(op, ir.For | ir.While) else times)

    visit(kernel.body, 1)
    return {shape: sorted(sorted(own), key=own.__getitem__) for shape, own in costs.items()}


def exchanged_bytes(layout: Layout, op: ir.Combining) -> int:
    """About what goes through shared memory at once."""
    parts = 1 << sum(bool(basis & layout.axes.masks[op.axis]) for basis in layout.warps)
    results = layout.axes.size // layout.axes.extents[op.axis]
    return parts * results * sum(x.element.size for x in op.inputs) if parts > 1 else 0


def plan_reduction(layout: Layout, axis: int) -> Reduction:
    along, drop = layout.axes.masks[axis], without_axis(layout.shape, axis)
    kept = layout.mapped(layout.shape[:axis] + layout.shape[axis + 1 :], drop)
    parts = [basis for basis in layout.warps if basis & along]
    if not parts:
        return Reduction(kept)
    count, spreads = 1 << len(parts), len(kept.registers) >= SPREAD_RESULTS
    free = bits_in(layout.register_mask & ~along) if spreads else []
    given_away = tuple(free.pop() if basis & along and free else 0 for basis in layout.lanes)
    lanes = tuple(given or basis for given, basis in zip(given_away, layout.lanes, strict=True))
    shape = kept.axes.size, count
    written = Layout(layout.shape, lanes, layout.warps).mapped(
        shape, lambda basis: 1 << parts.index(basis) if basis in parts else drop(basis) * count
    )
    if spreads:
        threads = 1 << len(layout.threads)
        read = blocked(
            shape, 1 << len(lanes), 1 << len(layout.warps), run=min(max(written.axes.size // threads, 1), count)
        )
    else:
        movable = bits_in(count - 1) if count * len(written.registers) >= SHUFFLED_PARTS else []
        lanes = tuple(basis or (movable.pop() if movable else 0) for basis in written.lanes)
        read = Layout(shape, lanes, tuple(basis & -count for basis in written.warps))
    return Reduction(read.mapped(kept.shape, lambda basis: basis // count), given_away, written, read)
