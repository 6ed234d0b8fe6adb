"""Keeps LLVM IR within what its SPIR-V back end translates correctly. On anything else that ends the process.

SPIR-V's booleans are not numbers, it has no integers wider than 64 bits, and its mathematics is OpenCL's library.
"""

from __future__ import annotations

import math

from tilewright.errors import InternalError
from tilewright.gpu.emit.instructions import GpuArithmetic
from tilewright.ir import DType
from tilewright.llvm.emitter import Emitter, Reg, bits_of

_MANGLED = {"i8": "c", "i16": "s", "i32": "i", "i64": "l", "float": "f", "double": "d"}  # the Itanium C++ ABI's letters
_UNSIGNED = str.maketrans("csil", "htjm")
_LIBRARY = {name: name for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "copysign", "fma", "exp", "exp2")} | {
    "roundeven": "rint", "minnum": "fmin", "maxnum": "fmax", "fmuladd": "fma", "ctpop": "popcount",
}  # fmt: skip
_CHOICES = {"smin": "slt", "smax": "sgt", "umin": "ult", "umax": "ugt"}
_ON_BOOLEANS = {"add": "xor", "sub": "xor", "mul": "and", "and": "and", "or": "or", "xor": "xor"}


class SpirvEmitter(Emitter):
    def builtin(self, type: str, name: str, *args: Reg, unsigned: bool = False, pure: bool = True) -> Reg:
        """Calls a function of OpenCL C."""
        letters = "".join(_MANGLED[arg.type] for arg in args)
        symbol = f"@_Z{len(name)}{name}{(letters.translate(_UNSIGNED) if unsigned else letters) or 'v'}"
        self.declare(f"declare spir_func {type} {symbol}({', '.join(arg.type for arg in args)}) convergent nounwind")
        return (self.pure if pure else self.effect)(
            type, f"call spir_func {type} {symbol}({', '.join(map(str, args))})"
        )

    def intrinsic(self, type: str, name: str, *args: Reg) -> Reg:
        x = args[0]
        if name in _LIBRARY and type != "i1":
            return self.builtin(type, _LIBRARY[name], *args)
        if name in _CHOICES:
            return self.select(self.icmp(_CHOICES[name], *args), *args)
        if type == "i1":
            return ~x if name == "ctlz" else x
        match name:
            case "abs":
                return self.select(self.icmp("slt", x, 0), self.like(x, 0) - x, x)
            case "ctlz":
                return self.builtin(type, "clz", x)
            case "bitreverse":
                return self._reversed(x)
            case "minimum" | "maximum":
                number = self.builtin(type, f"f{name[:3]}", *args)
                return self.select(self.fcmp("uno", *args), self.like(x, math.nan), number)
            case "fptosi.sat" | "fptoui.sat":
                return self._saturated(x, type, signed=name == "fptosi.sat")
        raise InternalError(f"llvm.{name} has no SPIR-V form")

    def _reversed(self, x: Reg) -> Reg:
        bits = width = bits_of(x.type)
        while width := width // 2:
            low_halves = ((1 << bits) - 1) // ((1 << width) + 1)
            x = (x & low_halves) << width | x >> width & low_halves
        return x

    def _saturated(self, x: Reg, type: str, signed: bool) -> Reg:
        end = 1 << bits_of(type) - signed
        lowest = -end if signed else 0
        result = self.convert("fptosi" if signed else "fptoui", x, type)
        result = self.select(self.fcmp("oge", x, float(end)), self.const(type, end - 1), result)
        result = self.select(self.fcmp("ole", x, float(lowest)), self.const(type, lowest), result)
        return self.select(self.fcmp("uno", x, x), self.const(type, 0), result)

    def arith(self, opcode: str, a: Reg, other: Reg | float) -> Reg:
        if a.type != "i1" or opcode in _ON_BOOLEANS:
            return super().arith(_ON_BOOLEANS[opcode] if a.type == "i1" else opcode, a, other)
        return self.resize(super().arith(opcode, self.resize(a, 32), self.resize(self.like(a, other), 32)), 1)

    def icmp(self, predicate: str, a: Reg, other: Reg | int) -> Reg:
        if a.type == "i1":
            a, other = (self.resize(x, 32, signed=predicate[0] == "s") for x in (a, self.like(a, other)))
        return super().icmp(predicate, a, other)

    def convert(self, opcode: str, x: Reg, type: str) -> Reg:
        if x.type == type or x.number is not None:
            return super().convert(opcode, x, type)
        if x.type == "i1":
            return self.select(x, self.const(type, -1 if opcode in ("sext", "sitofp") else 1), 0)
        return self.icmp("ne", x & 1, 0) if type == "i1" else super().convert(opcode, x, type)

    def undefined(self, type: str) -> Reg:
        return self.const(type, 0)


class SpirvArithmetic(GpuArithmetic):
    out: SpirvEmitter

    def binary(self, fn: str, dtype: DType, a: Reg, b: Reg) -> Reg:
        if fn == "mulhi" and dtype.bits == 64:
            return self.out.builtin(a.type, "mul_hi", a, b, unsigned=not dtype.is_signed)
        return super().binary(fn, dtype, a, b)

    def divide(self, fn: str, dtype: DType, a: Reg, b: Reg) -> Reg:
        """The device may be a CPU, which traps."""
        return super(GpuArithmetic, self).divide(fn, dtype, a, b)
