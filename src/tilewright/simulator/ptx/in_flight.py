"""Registers that an asynchronous instruction has yet to write.

The result is computed at once, and the registers are marked with the group that must be waited for. A compiler's
output copies such registers freely (the assembler makes the copies vanish), so a `mov` passes the mark on, and any
other use is an error. Only instructions that can meet a marked register pay for the check.
"""

from collections import defaultdict

from ..engine.block import Block, Unit
from ..engine.lanes import Lanes
from ..engine.program import Op, Step
from ..errors import Fault
from .instruction import Instruction


class Pipeline:
    """The asynchronous register writes of one warp, or of all the warps of a warpgroup."""

    def __init__(self) -> None:
        self.committed = self.completed = 0
        self.marks: dict[int, tuple[int, int]] = {}  # slot -> group, address of the instruction
        self.fenced = False
        self.waited_since_fence = False

    def pending(self, slot: int) -> tuple[int, int] | None:
        mark = self.marks.get(slot)
        return mark if mark and mark[0] > self.completed else None


class Pipelines(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.by_warp: dict[int, Pipeline] = {}
        self._by_lanes: dict[int, list[Pipeline]] = {}

    def of(self, lanes: Lanes, warps_in_each: int = 1) -> list[Pipeline]:
        if lanes.warp_bits not in self._by_lanes:
            for warp in lanes.warp_list:
                first = warp - warp % warps_in_each
                self.by_warp[warp] = self.by_warp.setdefault(first, Pipeline())
            self._by_lanes[lanes.warp_bits] = list(dict.fromkeys(self.by_warp[warp] for warp in lanes.warp_list))
        return self._by_lanes[lanes.warp_bits]


def report_unfinished(block: Block, mark: tuple[int, int]) -> Fault:
    return Fault(
        "missing-wait",
        f"use of a register, with no wait for its result\n  that was {block.launch.program.describe(mark[1])}",
    )


def _copying(step: Step, target: int, source: int, span: int) -> Step:
    def run(block: Block, lanes: Lanes) -> None:
        for pipeline in block.unit(Pipelines).of(lanes, span):
            if source in pipeline.marks:
                pipeline.marks[target] = pipeline.marks[source]
            else:
                pipeline.marks.pop(target, None)
        step(block, lanes)

    return run


def _checking(step: Step, reads: list[int], writes: list[int], span: int) -> Step:
    def run(block: Block, lanes: Lanes) -> None:
        for pipeline in block.unit(Pipelines).of(lanes, span):
            for slot in reads:
                if mark := pipeline.pending(slot):
                    raise report_unfinished(block, mark)
            for slot in writes:
                pipeline.marks.pop(slot, None)
            if pipeline.waited_since_fence:
                pipeline.fenced = False
        step(block, lanes)

    return run


def guard_registers(decoded: list[tuple[Instruction, Op]]) -> None:
    """Adds the checks to every instruction that touches an asynchronous result or a copy of one."""
    asynchronous = [instruction for instruction, _ in decoded if instruction.pipeline_warps]
    if not asynchronous:
        return
    copies: dict[int, list[int]] = defaultdict(list)
    for instruction, _ in decoded:
        if instruction.is_copy:
            copies[instruction.reads[0]].append(instruction.writes[0])
    watched = {slot for instruction in asynchronous for slot in instruction.writes}
    unvisited = list(watched)
    while unvisited:
        new = set(copies[unvisited.pop()]) - watched
        watched |= new
        unvisited += new
    span = asynchronous[0].pipeline_warps  # no architecture has two kinds
    for instruction, op in decoded:
        reads, writes = (
            [slot for slot in slots if slot in watched] for slots in (instruction.reads, instruction.writes)
        )
        if op.run is None or instruction.pipeline_warps or not (reads or writes):
            continue
        if instruction.is_copy:
            op.run = _copying(op.run, instruction.writes[0], instruction.reads[0], span)
        else:
            op.run = _checking(op.run, reads, writes, span)
