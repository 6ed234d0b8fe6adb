"""Gathers each source line's costs: bytes from the tile IR, access patterns from the PTX, the rest from the SASS."""

from __future__ import annotations

import collections
import dataclasses
import math

from tilewright import ir
from tilewright.costs import losses, model, requests
from tilewright.costs.evidence import Evidence, Loss
from tilewright.costs.sass import Instruction, Line, instructions_of
from tilewright.costs.workload import elements_of, workload_of
from tilewright.runtime import CompiledKernel, compiler, descriptions
from tilewright.runtime.hooks import Launched
from tilewright.targets.nvidia.assembler import find_nvdisasm

_TYPICAL_INTEGER = 4096


@dataclasses.dataclass
class LineCosts:
    """Bytes and sectors are those of one program running the line once. The rest are counted in one thread's code."""

    instructions: int = 0
    bytes: int = 0
    sectors: int = 0
    bank_ways: float = 0  # passes over shared memory for each that is needed: 1 is free of conflicts
    live_registers: int = 0
    spills: int = 0  # instructions that move registers to or from the stack


@dataclasses.dataclass
class KernelCosts:
    lines: dict[Line, LineCosts]
    losses: list[Loss]
    occupancy: model.Occupancy | None
    prediction: model.Prediction | None

    @property
    def instructions(self) -> int:
        return sum(line.instructions for line in self.lines.values())


def costs_of(kernel: CompiledKernel, launched: Launched | None = None) -> KernelCosts:
    """`launched` may be a launch of the same source for another target. Without one, the arguments are made up."""
    binary, boxed = kernel.binary, compiler.with_boxes(kernel.src, kernel.settings)
    is_nvidia = binary.target.startswith("sm_")
    walk = requests.Walk([], {})
    if is_nvidia:
        walk = requests.walk(binary.asm["ptx"], binary.name, _arguments(boxed, launched))
    instructions = instructions_of(binary.image) if is_nvidia and binary.image and find_nvdisasm() else []

    lines: dict[Line, LineCosts] = collections.defaultdict(LineCosts)
    span = kernel.src.fn.span
    _add_instructions(lines, instructions, (span.file, span.line))
    for op in boxed.walk():
        if isinstance(op, ir.Access) and op.span:
            lines[op.span.file, op.span.line].bytes += elements_of(op) * op.pointer.pointee.size
    for line, costs in lines.items() if is_nvidia else ():
        costs.sectors = math.ceil(costs.bytes * (_waste(walk, line, "global") or 1) / requests.SECTOR_BYTES)
        costs.bank_ways = _waste(walk, line, "shared")

    workload = launched and workload_of(boxed, launched)
    programs, occupancy = math.prod(launched.grid) if launched else 0, model.occupancy_of(binary)
    prediction = model.predict(binary, programs, workload)
    is_sparse = occupancy is not None and 0 < programs < occupancy.blocks * model.CARD_MULTIPROCESSORS / 2
    saturates_memory = prediction is not None and prediction.bound == "global memory" and not is_sparse
    known = workload if programs and workload and workload.is_complete else None
    unspecialised = _unspecialised(kernel, boxed)
    found = losses.find(Evidence(boxed, binary, walk, instructions, saturates_memory, unspecialised, known, programs))
    return KernelCosts(dict(lines), found, occupancy, prediction)


def _unspecialised(kernel: CompiledKernel, boxed: ir.Kernel) -> dict[ir.Value, str]:
    params = kernel.src.fn.params
    names = {param.name for param in params if param.do_not_specialize or param.do_not_specialize_on_alignment}
    owners = [name for name, held in kernel.src.arguments.items() for _ in descriptions.parameters(held)]
    return {param: name for param, name in zip(boxed.params, owners, strict=False) if name in names}


def _arguments(kernel: ir.Kernel, launched: Launched | None) -> list[int]:
    """Each array's storage is put where a GPU's allocator would: the host's aligns it less well."""
    arguments = []
    for at, param in enumerate(kernel.params):
        if param.element.is_pointer:
            array = launched and launched.call.arrays[launched.call.leaves[at].name]
            arguments.append((at + 1 << 40) + (array.address - array.storage()[0] if array else 0))
        else:
            arguments.append(int(launched.call.values[at]) if launched and param.element.is_int else _TYPICAL_INTEGER)
    return arguments


def _add_instructions(lines: dict[Line, LineCosts], instructions: list[Instruction], start: Line) -> None:
    for instruction in instructions:
        costs = lines[instruction.line or start]
        costs.instructions += 1
        costs.live_registers = max(costs.live_registers, instruction.live_registers)
        costs.spills += instruction.opcode.startswith(("STL", "LDL"))


def _waste(walk: requests.Walk, line: Line, space: str) -> float:
    """What the line's requests use, over the least that they could. Zero if it has none."""
    own = [request for request in walk.requests if request.line == line and request.space == space]
    return sum(request.used for request in own) / sum(request.least for request in own) if own else 0
