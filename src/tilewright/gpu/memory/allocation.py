"""Packs buffers into shared memory by their live ranges, in one sweep."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from tilewright import ir
from tilewright.gpu.ir.ops import SharedStore, buffers_of
from tilewright.gpu.ir.storage import Buffer, Multibuffer
from tilewright.gpu.memory.scratch import CONVERSION_ROOMS, plan_scratch
from tilewright.gpu.target import GpuTarget

SMALL = 2048  # bytes
MOST_KEPT_APART = 24 << 10


def align(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def allocate_within(kernel: ir.Kernel, target: GpuTarget, warps: int, limit: int) -> int:
    """Converts layouts in more and more rounds until the buffers fit, or nothing is left to gain. Gives their end."""
    for room in CONVERSION_ROOMS:
        plan_scratch(kernel, target, warps, room)
        if (end := allocate(kernel, 0)) <= limit:
            break
    return end


def allocate(kernel: ir.Kernel, start: int, reuses_in_loops: bool = True) -> int:
    """Places the buffers that only this role uses, from `start` on. Gives the end.

    Operands that take turns at the same bytes need a barrier each time that they do.
    """
    ranges = _live_ranges(kernel)
    for block in () if reuses_in_loops else kernel.blocks()[1:]:
        operands = [op.view.buffer for op in block.ops if isinstance(op, SharedStore)]
        if sum(buffer.size for buffer in operands) <= MOST_KEPT_APART:
            for buffer in operands:
                ranges[buffer][1] = max(ranges[other][1] for other in operands)
    # If the next small exchange uses other bytes, its barrier also ends this one's reads.
    small = [op.scratch.buffer for op in kernel.walk() if op.scratch and op.scratch.buffer.size <= SMALL]
    for buffer, following in itertools.pairwise(small):
        ranges[buffer][1] = ranges[following][0]
    live: list[Buffer] = []
    end = start
    for buffer in sorted(ranges, key=lambda buffer: (ranges[buffer][0], -buffer.size)):
        live = [other for other in live if ranges[other][1] >= ranges[buffer][0]]
        buffer.offset = align(start, buffer.alignment)
        for other in sorted(live, key=lambda other: other.offset):
            if buffer.offset + buffer.size > other.offset:
                buffer.offset = max(buffer.offset, align(other.offset + other.size, buffer.alignment))
        live.append(buffer)
        end = max(end, buffer.offset + buffer.size)
    return end


def place_in_turn(buffers: Iterable[Buffer], start: int) -> int:
    """Places buffers that are live throughout. Gives the end."""
    for buffer in buffers:
        buffer.offset = align(start, buffer.alignment)
        start = buffer.offset + buffer.size
    return start


def _live_ranges(kernel: ir.Kernel) -> dict[Buffer, list[int]]:
    """A buffer that is used both inside a loop and outside it is live for the whole loop."""
    uses: dict[Buffer, list[tuple[int, tuple[ir.Op, ...]]]] = {}
    spans: dict[ir.Op, tuple[int, int]] = {}
    position = 0

    def visit(block: ir.Block, loops: tuple[ir.Op, ...]) -> None:
        nonlocal position
        for op in block.ops:
            first = position = position + 1
            for buffer in buffers_of(op):
                if not isinstance(buffer, Multibuffer):
                    uses.setdefault(buffer, []).append((position, loops))
            for inner in op.blocks:
                visit(inner, (*loops, op) if isinstance(op, ir.For | ir.While) else loops)
            spans[op] = first, position

    visit(kernel.body, ())
    ranges = {}
    for buffer, places in uses.items():
        around_all = set(places[0][1]).intersection(*(loops for _, loops in places))
        ends = [end for _, loops in places for loop in loops if loop not in around_all for end in spans[loop]]
        ranges[buffer] = [min([places[0][0], *ends]), max([places[-1][0], *ends])]
    return ranges
