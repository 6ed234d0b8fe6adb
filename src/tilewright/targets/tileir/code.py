"""Types, constants and elementwise operations of Tile IR, on top of the bytecode writer of `cuda-tile`."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from tilewright import ir
from tilewright.ir import DType, Element, Pointer, Type, f32, f64
from tilewright.llvm.floats import narrow_code

Handle = Any  # a value, a type or an attribute of the writer's

_FLOATS = {ir.f8e4m3: "F8E4M3FN", ir.f8e5m2: "F8E5M2", ir.f16: "F16", ir.bf16: "BF16", f32: "F32", f64: "F64"}
_PREDICATES = {
    "eq": "EQUAL", "lt": "LESS_THAN", "le": "LESS_THAN_OR_EQUAL",
    "ne": "NOT_EQUAL", "gt": "GREATER_THAN", "ge": "GREATER_THAN_OR_EQUAL",
}  # fmt: skip


def _encoding(number: float, dtype: DType) -> int:
    if dtype.is_int:
        return int(number) % (1 << dtype.bits)
    if dtype.bits < 32:
        return narrow_code(number, dtype)
    if dtype is f32 and abs(number) >= 2.0**128 - 2.0**103:  # rounds to infinity, which `struct` refuses to do
        number *= float("inf")
    return int.from_bytes(struct.pack("<f" if dtype is f32 else "<d", number), "little")


def in_memory(element: Element) -> Element:
    return ir.i8 if element.is_bool else element


class Code:
    """`code.emit("AddF", type, a, b, ...)` appends an operation. Integers have no sign in Tile IR; operations do."""

    def __init__(self, bytecode: Any, writer: Any) -> None:
        self.bc, self.types = bytecode, writer.type_table
        self.builder: Any = None
        self.wraps, self.nearest = bytecode.IntegerOverflow.NONE, bytecode.RoundingMode.NEAREST_EVEN

    def emit(self, name: str, *args: object) -> Handle:
        own = [self.type(arg) if isinstance(arg, Type) else arg for arg in args]
        return getattr(self.bc, f"encode_{name}Op")(self.builder, *own)

    def simple(self, dtype: DType) -> Handle:
        return self.bc.SimpleType[_FLOATS.get(dtype, f"I{dtype.bits}")]

    def element(self, element: Element) -> Handle:
        if isinstance(element, Pointer):
            return self.types.pointer(self.element(in_memory(element.pointee)), self.bc.PtrAttr.Default)
        return self.types.simple(self.simple(element))

    def type(self, type: Type) -> Handle:
        return self.types.tile(self.element(type.element), type.shape)

    def sign(self, dtype: DType) -> Handle:
        return self.bc.Signedness.Signed if dtype.is_signed else self.bc.Signedness.Unsigned

    def constant(self, number: float, type: Type) -> Handle:
        dtype = type.element
        assert isinstance(dtype, DType)
        bits = 0xFF if dtype.is_bool and number else _encoding(number, dtype)
        return self.emit("Constant", type, bits.to_bytes(dtype.size, "little"))

    def attribute(self, number: float, dtype: DType) -> Handle:
        if dtype.is_float:
            return self.bc.Float(_encoding(number, dtype), self.simple(dtype), self.types)
        return self.bc.Integer(self.element(dtype), dtype.bits, _encoding(number, dtype))

    def assume_multiple(self, x: Handle, type: Type, divisor: int) -> Handle:
        return self.emit("Assume", type, x, self.bc.DivBy(min(divisor, 128))) if divisor > 1 else x

    def apply(self, op: ir.Op, args: Sequence[Handle]) -> Handle | None:
        """An elementwise op, if Tile IR has it."""
        type = op.result.type
        match op:
            case ir.Const():
                return self.constant(op.value, type)
            case ir.Unary():
                return self._unary(op.fn, op.x.dtype, type, args[0])
            case ir.Binary() if op.a.dtype.is_int:
                return self._integer_binary(op.fn, op.a.dtype, type, *args)
            case ir.Binary():
                return self._float_binary(op.fn, type, *args)
            case ir.Fma():
                return self.emit("Fma", type, *args, self.nearest, False)
            case ir.Compare():
                return self.compare(op.fn, op.a.type, *args)
            case ir.Select():
                return self.emit("Select", type, *args)
            case ir.Cast():
                return self.cast(args[0], op.x.type, op.to, op.rounding)
            case ir.Bitcast():
                return self.bitcast(args[0], op.x.element, type)
            case ir.AddPtr():  # Tile IR takes offsets as signed
                return self.emit("Offset", type, args[0], self.cast(args[1], op.offset.type, ir.i64))
            case ir.Hint():
                return args[0]
        return None

    def _unary(self, fn: str, dtype: DType, type: Type, x: Handle) -> Handle:
        modes = self.bc.RoundingMode
        if dtype.is_float and dtype.bits == 8:
            codes = Type(ir.u8, type.shape)
            name, mask = ("XOrI", 0x80) if fn == "neg" else ("AndI", 0x7F)
            changed = self.emit(name, codes, self.emit("Bitcast", codes, x), self.constant(mask, codes))
            return self.emit("Bitcast", type, changed)
        match fn:
            case "neg":
                return self.emit("NegF", type, x) if dtype.is_float else self.emit("NegI", type, x, self.wraps)
            case "abs" if dtype.is_float:
                return self.emit("AbsF", type, x)
            case "abs":
                return self.emit("AbsI", type, x) if dtype.is_signed else x
            case "not":
                return self.emit("XOrI", type, x, self.constant(-1, type))
            case "sqrt" | "sqrt_rn":
                return self.emit("Sqrt", type, x, modes.APPROX if (fn, dtype) == ("sqrt", f32) else self.nearest, False)
            case "rsqrt" | "exp2":
                return self.emit(fn.title(), type, x, dtype is f32)
            case "exp":
                return self.emit("Exp", type, x, modes.APPROX)
        return self.emit(fn.title(), type, x)

    def _integer_binary(self, fn: str, dtype: DType, type: Type, a: Handle, b: Handle) -> Handle:
        match fn:
            case "add" | "sub" | "mul":
                return self.emit(f"{fn.title()}I", type, a, b, self.wraps)
            case "min" | "max" | "rem":
                return self.emit(f"{fn.title()}I", type, a, b, self.sign(dtype))
            case "div":
                return self.emit("DivI", type, a, b, self.sign(dtype), self.bc.RoundingMode.ZERO)
            case "shl" | "shr":
                return self._shift(fn, dtype, type, a, b)
        return self.emit("XOrI" if fn == "xor" else f"{fn.title()}I", type, a, b)

    def _shift(self, fn: str, dtype: DType, type: Type, x: Handle, amount: Handle) -> Handle:
        """By the width or more, all the bits go."""
        most = self.constant(dtype.bits - 1, type)
        limited = self.emit("MinI", type, amount, most, self.bc.Signedness.Unsigned)
        name, mode = ("ShLI", self.wraps) if fn == "shl" else ("ShRI", self.sign(dtype))
        shifted = self.emit(name, type, x, limited, mode)
        if fn == "shr" and dtype.is_signed:
            return shifted
        return self.emit("Select", type, self.compare("eq", type, amount, limited), shifted, self.constant(0, type))

    def _float_binary(self, fn: str, type: Type, a: Handle, b: Handle) -> Handle:
        name = f"{fn[:3].title()}F"
        if fn == "rem":
            return self.emit(name, type, a, b)
        if fn[:3] in ("min", "max"):
            return self.emit(name, type, a, b, fn.endswith("_nan"), False)
        within_two_ulps = fn == "div" and type.element is f32
        return self.emit(name, type, a, b, self.bc.RoundingMode.FULL if within_two_ulps else self.nearest, False)

    def compare(self, fn: str, operands: Type, a: Handle, b: Handle) -> Handle:
        type, dtype = Type(ir.i1, operands.shape), operands.element
        predicate = self.bc.ComparisonPredicate[_PREDICATES[fn]]
        assert isinstance(dtype, DType)
        if dtype.is_int:
            return self.emit("CmpI", type, a, b, predicate, self.sign(dtype))
        ordering = self.bc.ComparisonOrdering["UNORDERED" if fn == "ne" else "ORDERED"]
        return self.emit("CmpF", type, a, b, predicate, ordering)

    def cast(self, x: Handle, source: Type, to: DType, rounding: str = "rtne") -> Handle:
        dtype, type, modes = source.element, Type(to, source.shape), self.bc.RoundingMode
        assert isinstance(dtype, DType)
        if dtype is to or (dtype.is_int and to.is_int and dtype.bits == to.bits):
            return x
        if dtype.is_float and dtype.bits < 32 and to is not f32:
            return self.cast(self.cast(x, source, f32), Type(f32, source.shape), to, rounding)
        if to.is_bool:
            return self.compare("ne", source, x, self.constant(0, source))
        if dtype.is_int and to.is_int:
            name, mode = ("ExtI", self.sign(dtype)) if to.bits > dtype.bits else ("TruncI", self.wraps)
            return self.emit(name, type, x, mode)
        if dtype.is_int:
            return self.emit("IToF", type, x, self.sign(dtype), self.nearest)
        if to.is_int:
            return self.emit("FToI", type, x, self.sign(to), modes.NEAREST_INT_TO_ZERO, True)
        return self.emit("FToF", type, x, modes.ZERO if rounding == "rtz" and to.bits < dtype.bits else self.nearest)

    def bitcast(self, x: Handle, source: Element, type: Type) -> Handle:
        if self.element(source) == self.element(type.element):
            return x
        names = {(True, True): "PtrToPtr", (True, False): "PtrToInt", (False, True): "IntToPtr"}
        return self.emit(names.get((source.is_pointer, type.element.is_pointer), "Bitcast"), type, x)
