"""Reads the assembly of one kernel: its instructions, its descriptor and the arguments in its metadata."""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ..engine.program import Site
from ..errors import SimulationError

_STRING = r'"((?:[^"\\]|\\.)*)"'
_ESCAPES = {b"n": b"\n", b"t": b"\t", b"r": b"\r", b"b": b"\b", b"f": b"\f"}
_FAR_TARGET = re.compile(r"\((\.L\w+)-\.Lpost_getpc\d+\)")
_ARGUMENT = re.compile(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)")


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str


@dataclass
class Module:
    name: str = ""
    processor: str = ""
    statements: list[tuple[str, Site]] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # to the number of a statement
    descriptor: dict[str, int] = field(default_factory=dict)  # the .amdhsa_ directives
    arguments: list[Argument] = field(default_factory=list)
    most_threads: int = 0


def parse(text: str) -> Module:
    code, _, metadata = text.rpartition("\t.amdgpu_metadata\n")
    module, files, far_target = Module(), {}, ""
    place: tuple[str | None, int | None] = None, None
    for number, line in enumerate(code.split("\n"), 1):
        word, rest = [*line.split(None, 1), "", ""][:2]
        if word == ".file" and rest[0].isdigit():
            files[rest.split()[0]] = os.path.join(*map(_unescaped, re.findall(_STRING, rest)))
        elif word == ".loc":
            file, source_line = rest.split()[:2]
            place = (files.get(file), int(source_line)) if int(source_line) else place
        elif word == ".amdgcn_target":
            module.processor = "".join(re.findall(r"gfx\w+", rest))
        elif word == ".amdhsa_kernel":
            if module.name:
                raise SimulationError("unsupported", "the module has more than one kernel")
            module.name = rest.strip()
        elif word.startswith(".amdhsa_") and rest.strip().isdigit():
            module.descriptor[word.removeprefix(".amdhsa_")] = int(rest)
        elif word.endswith(":"):
            module.labels[word[:-1]] = len(module.statements)
        elif word and word[0] not in ".;":
            statement = line.partition(";")[0].strip()
            site = Site(statement, number, *place)
            # A branch that is too long for its field adds a distance to the program counter, and jumps there.
            if found := _FAR_TARGET.search(statement):
                far_target, statement = found[1], "s_nop 0"
            elif word == "s_setpc_b64" and far_target:
                far_target, statement = "", f"s_branch {far_target}"
            elif word == "s_getpc_b64":
                statement = f"s_mov_b64 {statement.split()[1]}, 0"
            module.statements.append((statement, site))
    threads = re.search(r"\.max_flat_workgroup_size:\s+(\d+)", metadata)
    if not (module.name and module.processor and threads) or module.labels.get(module.name) != 0:
        raise SimulationError("syntax", "this is not one AMDGPU kernel with its descriptor and its metadata")
    module.arguments = [Argument(int(at), int(size), kind) for at, size, kind in _ARGUMENT.findall(metadata)]
    module.most_threads = int(threads[1])
    return module


def _unescaped(text: str) -> str:
    def byte(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8) & 0xFF]) if match[1].isdigit() else _ESCAPES.get(match[1], match[1])

    return os.fsdecode(re.sub(rb"\\([0-7]{1,3}|.)", byte, os.fsencode(text)))
