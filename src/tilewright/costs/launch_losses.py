"""Finds what only a launch's own grid and arguments show: an idle card, and tiles that are mostly masked off."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilewright import ir
from tilewright.costs.evidence import SMALL_TILE, Evidence, Loss
from tilewright.costs.model import CARD, CARD_MULTIPROCESSORS
from tilewright.costs.workload import elements_of

LONG_PROGRAM = 1 << 20  # bytes: a multiprocessor takes about 20 microseconds over so many
MOSTLY_IDLE = 0.25  # of a tile's lanes, at most, are live


def idle_card(evidence: Evidence) -> Iterator[Loss]:
    """Blames the loop that does the most, since its iterations are what more programs would share."""
    workload, programs = evidence.workload, evidence.programs
    if workload is None or programs > CARD_MULTIPROCESSORS // 2 or workload.requested < programs * LONG_PROGRAM:
        return
    loops = [(line, op) for line, op in evidence.ops if isinstance(op, ir.For)]
    moved = [sum(workload.moved.get(op, 0) for op in loop.body.walk()) for _, loop in loops]
    if moved and max(moved) >= workload.requested / 2:
        count = f"{programs} program{'s' * (programs != 1)}"
        problem = f"this loop does most of the work in {count}, and {CARD} has {CARD_MULTIPROCESSORS} multiprocessors"
        remedy = f"share its iterations, or its tile, among at least {CARD_MULTIPROCESSORS} programs"
        yield Loss(loops[moved.index(max(moved))][0], "grid", problem, remedy)


def idle_lanes(evidence: Evidence) -> Iterator[Loss]:
    """Only if the whole kernel's loads are mostly masked off, and on the line of the largest."""
    workload = evidence.workload
    if workload is None or evidence.programs < CARD_MULTIPROCESSORS or evidence.saturates_memory:
        return
    loads = {op: line for line, op in evidence.ops if isinstance(op, ir.BoxLoad) and op in workload.runs}
    whole = {op: workload.runs[op] * elements_of(op) * op.pointer.pointee.size for op in loads}
    if not loads or sum(workload.moved[op] for op in loads) > MOSTLY_IDLE * sum(whole.values()):
        return
    largest = max(loads, key=whole.__getitem__)
    enough = [1 << max(extent - 1, 0).bit_length() for extent in workload.widest[largest]]
    if workload.flops or math.prod(largest.shape) < SMALL_TILE:  # a product's tiles have least sizes of their own
        return
    if workload.moved[largest] and math.prod(enough) <= MOSTLY_IDLE * math.prod(largest.shape):
        share, shape = workload.moved[largest] / whole[largest], " x ".join(map(str, enough))
        problem = f"only {share:.0%} of this tile's lanes are live, and those that are masked off take time too"
        yield Loss(loads[largest], "idle lanes", problem, f"choose the tile's size by the data's: {shape} would do")
