"""Finds which source lines a CPU kernel spends its time on, by noting where its threads are at each tick of a timer.

The kernel runs as it always does. Afterwards it is compiled again with a line table, which gives the same instructions
at the same offsets. In a loop that several lines share, each instruction counts for the line that it computes.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import ctypes
import dataclasses
import io
import re
import signal
import sys
from collections.abc import Iterator

import numpy as np
from elftools.elf.elffile import ELFFile

from tilewright.costs.sass import Line
from tilewright.llvm import codegen, host
from tilewright.runtime import CompiledKernel, signals
from tilewright.runtime.devices.protocol import Device
from tilewright.targets.cpu.abi import CpuBinary

PERIOD = 0.001  # seconds of processor time. The system may round it up to its own tick
CAPACITY = 1 << 22  # samples; later ones replace earlier ones

_HANDLER = """
@count = global i64 0
@samples = global ptr null
define void @handler(i32 %signal, ptr %info, ptr %context) nounwind {{
  %pc.at = getelementptr i8, ptr %context, i64 {program_counter}
  %pc = load i64, ptr %pc.at
  %number = atomicrmw add ptr @count, i64 1 monotonic
  %position = urem i64 %number, {capacity}
  %samples = load ptr, ptr @samples
  %slot = getelementptr i64, ptr %samples, i64 %position
  store i64 %pc, ptr %slot
  ret void
}}
"""
_FILE = re.compile(r'; file (\d+) is "(.*)"')
_MARKED = re.compile(r"(.*) ; file (\d+), line (\d+)")


class Sampler:
    def __init__(self) -> None:
        self._samples = np.zeros(CAPACITY, np.int64)

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Takes no samples on systems other than Linux."""
        if signals.PROGRAM_COUNTER is None:
            yield
            return
        text = _HANDLER.format(program_counter=signals.PROGRAM_COUNTER, capacity=CAPACITY)
        library = signals.load_handler(text, "samples")
        ctypes.c_int64.from_address(library["samples"]).value = self._samples.ctypes.data
        signals.install(signal.SIGPROF, library)
        sys.addaudithook(_stop_before_exec)
        signal.setitimer(signal.ITIMER_PROF, PERIOD, PERIOD)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, signal.SIG_IGN)  # one may still be on its way

    def by_line(self, kernel: CompiledKernel, device: Device) -> collections.Counter[Line]:
        counts: collections.Counter[Line] = collections.Counter()
        if kernel.options.check_bounds:
            return counts
        code = signals.code_of(kernel.program(device), kernel.binary)
        offsets = self._samples[(self._samples >= code.start) & (self._samples < code.stop)] - code.start
        if len(offsets) and (table := _line_table(kernel, device)):
            starts = [start for start, _ in table]
            counts.update(table[max(bisect.bisect_right(starts, offset) - 1, 0)][1] for offset in offsets.tolist())
        return counts


def _stop_before_exec(event: str, _: object) -> None:
    """The timer would outlive the handler, and its next tick would kill the new program."""
    if event == "os.exec":
        signal.setitimer(signal.ITIMER_PROF, 0)


def _line_table(kernel: CompiledKernel, device: Device) -> list[tuple[int, Line]]:
    """The offset at which each run of a line's instructions starts. Empty if the twin's code is not the kernel's."""
    options = dataclasses.replace(kernel.options, keep_stages=True)
    marked = CompiledKernel(kernel.src, "cpu", options, kernel.settings, device).binary
    text, lines = _with_debug_info(marked.asm["llir"], (kernel.src.fn.span.file, kernel.src.fn.span.line))
    assert isinstance(marked, CpuBinary)
    processor = marked.machine
    machine = host.machine(processor.triple, processor.cpu, processor.features)
    module = codegen.parse(text, machine)
    module.triple = machine.triple
    twin, real = (ELFFile(io.BytesIO(image)) for image in (machine.emit_object(module), kernel.binary.image))
    if twin.get_section_by_name(".text").data() != real.get_section_by_name(".text").data():
        return []
    dwarf = twin.get_dwarf_info()
    states = [entry.state for entry in dwarf.line_program_for_CU(next(dwarf.iter_CUs())).get_entries()]
    return [(state.address, lines[state.line - 1]) for state in states if state and state.line]


def _with_debug_info(text: str, start: Line) -> tuple[str, list[Line]]:
    """Turns the comments of `Emitter.mark` into metadata. A line number there is a position in the list, plus one."""
    files = {found[1]: _unquoted(found[2]) for found in _FILE.finditer(text)}
    lines, output = {start: 1}, []
    nodes = [
        '!DIFile(filename: "kernel", directory: "")',
        "distinct !DICompileUnit(language: DW_LANG_C, file: !0, emissionKind: LineTablesOnly)",
        '!{i32 2, !"Debug Info Version", i32 3}',
    ]
    scope, latest = "", 1
    for row in text.split("\n"):
        if row.startswith("define "):
            scope = f"!{len(nodes)}"
            kind = "type: !DISubroutineType(types: !{}), spFlags: DISPFlagDefinition"
            nodes.append(f'distinct !DISubprogram(name: "f{len(nodes)}", file: !0, line: 1, {kind}, unit: !1)')
            row = f"{row.removesuffix('{')} !dbg {scope} {{"
        elif marked := _MARKED.fullmatch(row):
            latest = lines.setdefault((files[marked[2]], int(marked[3])), len(lines) + 1)
            row = f"{marked[1]}, !dbg !DILocation(line: {latest}, scope: {scope})"
        elif " = call i1 @part" in row:  # LLVM insists on a place for a call between two functions that have them
            row += f", !dbg !DILocation(line: {latest}, scope: {scope})"
        output.append(row)
    output += [f"!{at} = {node}" for at, node in enumerate(nodes)]
    return "\n".join([*output, "!llvm.dbg.cu = !{!1}", "!llvm.module.flags = !{!2}"]), list(lines)


def _unquoted(text: str) -> str:
    return re.sub(rb"\\(..)", lambda found: bytes([int(found[1], 16)]), text.encode()).decode()
