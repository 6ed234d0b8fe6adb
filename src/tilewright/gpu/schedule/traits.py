"""What the cost model knows of a kernel whatever its schedule: its loops' lengths, its grid and its own bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.axis_info import AxisInfoAnalysis, analyse_axes
from tilewright.analysis.iterations import most_iterations
from tilewright.analysis.ranges import Ranges, constant
from tilewright.analysis.sources import common_values
from tilewright.gpu.schedule.order import loops_dealt_out

UNKNOWN_ITERATIONS = 16  # taken for a loop whose bounds say nothing
TRUSTED_BOUND = 32  # a loop that can run at most so often is taken to run that often
LARGEST_FIXED_SHARE = 64  # iterations: programs that take at most so many rows are as many as the rows need

# Programs for each SM, in a small launch and in a large one
DEALT_OUT, LOOPING, STRAIGHT = (1, 6), (4, 64), (16, 64)


class Traits(NamedTuple):
    small_grid: int
    large_grid: int
    own_bytes: float  # that one program moves, without what it repeats or what all programs read


def traits_of(kernel: ir.Kernel) -> Traits:
    axis_info, common = analyse_axes(kernel), common_values(kernel)
    own_bytes = iterations = 0.0
    for op, times in _with_counts(kernel.body, 1, axis_info.ranges):
        if isinstance(op, ir.BoxAccess) and op.pointer not in common:
            own_bytes += times * _distinct_bytes(op, axis_info)
        iterations = max(iterations, times)
    if any(most_iterations(loop, axis_info.ranges) > LARGEST_FIXED_SHARE for loop in loops_dealt_out(kernel)):
        return Traits(*DEALT_OUT, own_bytes)
    return Traits(*(LOOPING if 2 * iterations >= UNKNOWN_ITERATIONS else STRAIGHT), own_bytes)


def runs_of(op: ir.Op, ranges: Ranges) -> float:
    """How often each of the blocks of `op` runs each time that `op` does."""
    if isinstance(op, ir.If):  # a branch without an alternative mostly guards the whole of the work
        return 1 / 2 if all(side.ops for side in op.blocks) else 1
    if isinstance(op, ir.For):
        start, stop, step = map(constant, (op.start, op.stop, op.step))
        if start is not None and stop is not None and step:
            return max(math.ceil((stop - start) / step), 0)
        if (most := most_iterations(op, ranges)) <= TRUSTED_BOUND:
            return most
    if not isinstance(op, ir.For | ir.While):
        return 1
    has_loop = any(isinstance(inner, ir.For | ir.While) for inner in op.body.walk())
    return math.sqrt(UNKNOWN_ITERATIONS) if has_loop else UNKNOWN_ITERATIONS


def _with_counts(block: ir.Block, times: float, ranges: Ranges) -> Iterator[tuple[ir.Op, float]]:
    for op in block.ops:
        yield op, times
        for inner in op.blocks:
            yield from _with_counts(inner, times * runs_of(op, ranges), ranges)


def _distinct_bytes(box: ir.BoxAccess, axis_info: AxisInfoAnalysis) -> float:
    size: float = box.pointer.pointee.size
    for axis, (extent, stride, upper) in enumerate(zip(box.shape, box.strides, box.upper, strict=True)):
        live = min(axis_info.ranges.of(upper)[1], extent) if upper else extent
        size *= live if stride else max(live / axis_info.along(box.pointer, axis).constancy, 1)
    return size
