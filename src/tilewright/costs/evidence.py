"""What the finders of losses are given, and what they give back."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.axis_info import AxisInfoAnalysis, analyse_axes
from tilewright.costs.requests import Request, Walk
from tilewright.costs.sass import Instruction, Line
from tilewright.costs.workload import Workload, elements_of
from tilewright.system import cached_property
from tilewright.targets.binary import Binary

SMALL_TILE = 128  # elements: what is done to fewer hardly matters
USUAL_ITERATIONS = 16  # of a loop whose length is not known


class Loss(NamedTuple):
    line: Line
    kind: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.problem}. Remedy: {self.remedy}"


@dataclasses.dataclass
class Evidence:
    kernel: ir.Kernel  # with its boxes
    binary: Binary
    walk: Walk  # empty unless the target is NVIDIA's
    instructions: list[Instruction]  # empty without nvdisasm too
    saturates_memory: bool  # as predicted, with enough programs to hide what each waits for
    unspecialised: dict[ir.Value, str]  # the names of the parameters of whose alignment a launch tells nothing
    workload: Workload | None  # of a launch, if there is one and its loops' lengths are known
    programs: int

    @cached_property
    def axis_info(self) -> AxisInfoAnalysis:
        return analyse_axes(self.kernel)

    @cached_property
    def ops(self) -> list[tuple[Line, ir.Op]]:
        return [((op.span.file, op.span.line), op) for op in self.kernel.walk() if op.span]

    @cached_property
    def loops(self) -> dict[ir.Op, ir.For | ir.While]:
        """The innermost loop around each op that is in one."""
        loops = [op for op in self.kernel.walk() if isinstance(op, ir.For | ir.While)]
        return {op: loop for loop in loops for block in loop.blocks for op in block.walk()}

    @cached_property
    def traffic(self) -> dict[ir.Op, float]:
        """Each access's share of the bytes that the kernel asks for."""
        accesses = [op for op in self.kernel.walk() if isinstance(op, ir.Access)]
        moved: dict[ir.Op, float] = {op: elements_of(op) * op.pointer.pointee.size for op in accesses}
        for op in accesses:
            if self.workload and op in self.workload.runs:
                moved[op] *= self.workload.runs[op] / self.programs
            elif op in self.loops:
                moved[op] *= USUAL_ITERATIONS
        total = sum(moved.values())
        return {op: size / total for op, size in moved.items()}

    def requests(self, line: Line) -> list[Request]:
        return [request for request in self.walk.requests if request.line == line and request.space == "global"]

    def uses(self, line: Line, *opcodes: str) -> bool:
        return any(opcode.startswith(opcodes) for opcode in self.walk.opcodes.get(line, ()))

    def share(self, line: Line) -> float:
        """Of the kernel's instructions."""
        return sum(each.line == line for each in self.instructions) / max(len(self.instructions), 1)
