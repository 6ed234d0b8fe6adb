"""Runs LLVM's SPIR-V back end, in a process of its own for each module.

In LLVM 22 it carries state from one module to the next. Used again in one process, it now and then gives two things
the same id, or crashes.
"""

from __future__ import annotations

import subprocess
import sys

from tilewright.errors import InternalError, Span

TRIPLE = "spirv64-unknown-unknown"
TIME_LIMIT = 600  # seconds

_PROGRAM = f"""
import sys
sys.path[:0] = sys.argv[1:]
from tilewright.llvm import codegen
machine = codegen.target_machine({TRIPLE!r}, opt=0)
sys.stdout.buffer.write(machine.emit_object(codegen.parse(sys.stdin.read(), machine)))
"""


def translate(text: str, span: Span | None) -> bytes:
    command = [sys.executable, "-P", "-c", _PROGRAM, *filter(None, sys.path)]
    try:
        done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=TIME_LIMIT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InternalError(f"could not run LLVM's SPIR-V back end: {error}", span) from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace")[-2000:] or f"exit status {done.returncode}"
        raise InternalError(f"LLVM could not translate the kernel to SPIR-V: {reason}", span)
    return done.stdout
