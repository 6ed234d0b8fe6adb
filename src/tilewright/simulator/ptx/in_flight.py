"""Accumulators that a wgmma has yet to write.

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
from .warp import warpgroups


class Pipeline:
    """The wgmma instructions of one warpgroup."""

    def __init__(self) -> None:
        self.committed = self.completed = 0
        self.marks: dict[int, tuple[int, int]] = {}  # slot -> group, address of the instruction
        self.fenced = False
        self.waited_since_fence = False

    def require_finished(self, block: Block, slots: list[int]) -> None:
        for slot in slots:
            group, pc = self.marks.get(slot, (0, 0))
            if group > self.completed:
                origin = block.launch.program.describe(pc)
                raise Fault("missing-wait", f"use of an accumulator, with no wait for its wgmma\n  that was {origin}")


class Pipelines(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._by_warpgroup: dict[int, Pipeline] = defaultdict(Pipeline)
        self._by_warps: dict[int, list[Pipeline]] = {}

    def of(self, lanes: Lanes) -> list[Pipeline]:
        if lanes.warp_bits not in self._by_warps:
            self._by_warps[lanes.warp_bits] = [self._by_warpgroup[group] for group in warpgroups(lanes)]
        return self._by_warps[lanes.warp_bits]


def _copying(step: Step, target: int, source: int) -> Step:
    def run(block: Block, lanes: Lanes) -> None:
        for pipeline in block.unit(Pipelines).of(lanes):
            if source in pipeline.marks:
                pipeline.marks[target] = pipeline.marks[source]
            else:
                pipeline.marks.pop(target, None)
        step(block, lanes)

    return run


def _checking(step: Step, reads: list[int], writes: list[int]) -> Step:
    def run(block: Block, lanes: Lanes) -> None:
        for pipeline in block.unit(Pipelines).of(lanes):
            pipeline.require_finished(block, reads)
            for slot in writes:
                pipeline.marks.pop(slot, None)
            if pipeline.waited_since_fence:
                pipeline.fenced = False
        step(block, lanes)

    return run


def guard_registers(decoded: list[tuple[Instruction, Op]]) -> None:
    """Adds the checks to every instruction that touches an accumulator or a copy of one."""
    watched = {slot for instruction, _ in decoded if instruction.is_asynchronous for slot in instruction.writes}
    if not watched:
        return
    copies: dict[int, list[int]] = defaultdict(list)
    for instruction, _ in decoded:
        if instruction.is_copy:
            copies[instruction.reads[0]].append(instruction.writes[0])
    unvisited = list(watched)
    while unvisited:
        new = set(copies[unvisited.pop()]) - watched
        watched |= new
        unvisited += new
    for instruction, op in decoded:
        reads = [slot for slot in instruction.reads if slot in watched]
        writes = [slot for slot in instruction.writes if slot in watched]
        if op.run is None or instruction.is_asynchronous or not (reads or writes):
            continue
        if instruction.is_copy:
            op.run = _copying(op.run, instruction.writes[0], instruction.reads[0])
        else:
            op.run = _checking(op.run, reads, writes)
