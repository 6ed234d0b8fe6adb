"""A cubin's instructions, each with its source line and the registers that are live at it."""

from __future__ import annotations

import codecs
import functools
import os
import re
from typing import NamedTuple

from tilewright.targets.nvidia.assembler import disassemble

Line = tuple[str, int]  # a file, and a line in it

_PLACE = re.compile(r'//## File "(.*)", line (\d+)')
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)")
_CALL = re.compile(r"\bCALL\S* `\((.+)\)")
_LIVE = re.compile(r"/\*([0-9a-f]{4,})\*/.*// \|\s*(\d*)\s*\|")


class Instruction(NamedTuple):
    opcode: str  # such as "LDG.E.128"
    line: Line | None
    live_registers: int
    offset: int


@functools.lru_cache(maxsize=1)  # a profile asks twice
def instructions_of(cubin: bytes) -> list[Instruction]:
    """nvdisasm gives lines or live ranges, and never both at once."""
    ranges = disassemble(cubin, "--life-range-mode", "count")
    live = {found[1]: int(found[2] or 0) for text in ranges.splitlines() if (found := _LIVE.search(text))}
    instructions, line = [], None
    callers: dict[str, Line | None] = {}  # a routine of the assembler's, as for division, counts for its first caller
    for text in disassemble(cubin, "--print-line-info").splitlines():
        if place := _PLACE.search(text):
            line = os.fsdecode(codecs.escape_decode(place[1].encode())[0]), int(place[2])
            line = line if line[1] else None
        elif text.removesuffix(":") in callers:
            line = callers[text.removesuffix(":")]
        elif (found := _INSTRUCTION.search(text)) and found[2] != "NOP":
            instructions.append(Instruction(found[2], line, live.get(found[1], 0), int(found[1], 16)))
            if called := _CALL.search(text):
                callers.setdefault(called[1], line)
    return instructions
