"""Intel's Advanced Matrix Extensions: eight tile registers, each of up to 16 rows of 64 bytes.

Four hold a block of 2 by 2 sums, and two each the operands. Every product configures the registers and releases them
again, so it works on any thread, whatever ran there before, and leaves no state for a context switch to save.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence

from tilewright import ir
from tilewright.llvm.emitter import Reg, quoted
from tilewright.targets.cpu.vectors import VectorEmitter

ROWS, ROW_BYTES = 16, 64
_LEFT, _RIGHT = 4, 6  # the first register of each operand
_INSTRUCTIONS = {ir.bf16: "tdpbf16ps", ir.i8: "tdpbssd", ir.u8: "tdpbuud"}

# The kernel's Documentation/arch/x86/xstate.rst: a process must ask before it touches the registers. The answer is no
# on a processor without them, and while any thread has a signal stack that is too small to save them on.
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
_NOT_ASKED = 1


def is_permitted(out: VectorEmitter) -> Reg:
    """The code asks Linux itself, once, so that it is safe from a cache or in a bundle on any other machine."""
    out.declare(f"@amx_refusal = internal global i64 {_NOT_ASKED}")
    out.declare("declare i64 @syscall(i64, ...) nounwind")

    def ask() -> list[Reg]:
        request = map(out.i64, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
        status = out.call("i64", "(i64, ...) @syscall", *request)
        out.effect("void", f"store atomic {status}, ptr @amx_refusal release, align 8")
        return [status]

    known = out.effect("i64", "load atomic i64, ptr @amx_refusal acquire, align 8")
    return out.icmp("eq", out.branch(out.icmp("eq", known, _NOT_ASKED), ask, lambda: [known])[0], 0)


class Block:
    """Sums in `down` by `across` registers. Each step takes `span` words of the inner axis, from dense tiles."""

    def __init__(self, out: VectorEmitter, dtype: ir.DType, down: int, across: int, span: int) -> None:
        self.out, self.instruction, self.across, self.span = out, _INSTRUCTIONS[dtype], across, span
        self.sums = [(i, j) for i in range(down) for j in range(across)]

    def _call(self, name: str, *args: Reg | int) -> None:
        """A number names a register."""
        out = self.out
        out.call("void", f"@llvm.x86.{name}", *(out.const("i8", x) if isinstance(x, int) else x for x in args))

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        row_bytes = [ROW_BYTES] * _LEFT + [4 * self.span] * 2 + [ROW_BYTES] * 2
        palette, name = 1, f"@amx_configuration{self.span}"
        data = struct.pack("<B15x8H16x8B8x", palette, *row_bytes, *[ROWS] * _RIGHT, self.span, self.span)
        self.out.declare(f"{name} = internal constant [64 x i8] c{quoted(data)}, align 64")
        self._call("ldtilecfg", Reg(self.out, "ptr", name))
        yield
        self._call("tilerelease")

    def clear(self) -> None:
        for i, j in self.sums:
            self._call("tilezero", 2 * i + j)

    def multiply_add(self, lefts: Sequence[Reg], rights: Sequence[Reg]) -> None:
        for i, j in self.sums:
            if j == 0:
                self._call("tileloadd64", _LEFT + i, lefts[i], self.out.i64(4 * self.span))
            if i == 0:
                self._call("tileloadd64", _RIGHT + j, rights[j], self.out.i64(ROW_BYTES))
            self._call(self.instruction, 2 * i + j, _LEFT + i, _RIGHT + j)

    def store(self, destination: Reg) -> None:
        """As a dense, row-major block."""
        out, stride = self.out, self.across * ROW_BYTES
        for i, j in self.sums:
            corner = out.advance(destination, 1, i * ROWS * stride + j * ROW_BYTES)
            self._call("tilestored64", 2 * i + j, corner, out.i64(stride))
