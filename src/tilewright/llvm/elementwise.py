"""The IR's elementwise ops as LLVM instructions, on scalars or on vectors. Targets override what they do better.

An address is an i64. A narrow float that the machine has no arithmetic for is an integer of its width.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.errors import InternalError
from tilewright.ir import DType, Element, f32, f64
from tilewright.llvm import floats
from tilewright.llvm.emitter import Emitter, Reg, lanes_of, vector_of, with_scalar

_FLOAT_NAMES = {ir.f16: "half", ir.bf16: "bfloat", f32: "float", f64: "double"}
_FLOAT_INTRINSICS = {"min": "minnum", "max": "maxnum", "min_nan": "minimum", "max_nan": "maximum"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "roundeven"}


class Arithmetic:
    native_floats: frozenset[DType] = frozenset({f32, f64})

    def __init__(self, out: Emitter, fuse: bool = True) -> None:
        self.out = out
        self.contract = " contract" if fuse else ""

    def type(self, element: Element, lanes: int = 0) -> str:
        native = isinstance(element, DType) and element in self.native_floats
        return vector_of(_FLOAT_NAMES[element] if native else f"i{element.bits}", lanes)  # type: ignore[index]

    def constant(self, number: float, dtype: DType, lanes: int = 0) -> Reg:
        if dtype.is_int or dtype.bits > 16:
            return self.out.const(self.type(dtype, lanes), number)
        code = floats.narrow_code(number, dtype)
        if dtype not in self.native_floats:
            return self.out.const(self.type(dtype, lanes), code)
        scalar = Reg(self.out, self.type(dtype), f"0x{'H' if dtype is ir.f16 else 'R'}{code:04X}")
        return Reg(self.out, self.type(dtype, lanes), f"splat ({scalar})") if lanes else scalar

    def apply(self, op: ir.Op, args: Sequence[Reg]) -> Reg:
        """One elementwise op, given its operands in order."""
        out = self.out
        match op:
            case ir.Binary():
                return self.binary(op.fn, op.a.dtype, *args)
            case ir.Unary():
                return self.unary(op.fn, op.x.dtype, args[0])
            case ir.Cast():
                return self.cast(args[0], op.x.dtype, op.to, op.rounding)
            case ir.Compare():
                return self.compare(op.fn, op.a.dtype, *args)
            case ir.Select():
                return out.select(*args)
            case ir.Fma():
                return self.fma(op.a.dtype, *args)
            case ir.Bitcast():
                return out.bitcast(args[0], self.type(op.to, lanes_of(args[0].type)))
            case ir.AddPtr():
                return args[0] + out.resize(args[1], 64, op.offset.dtype.is_signed) * op.pointer.pointee.size
            case ir.Hint():
                return args[0]
        raise InternalError(f"{op.mnemonic} is not plain arithmetic", op.span)

    # ---- Arithmetic

    def unary(self, fn: str, dtype: DType, x: Reg) -> Reg:
        out = self.out
        if dtype.is_int:
            return self._integer_unary(fn, dtype, x)
        if dtype not in self.native_floats:
            sign = 1 << dtype.bits - 1
            return x ^ sign if fn == "neg" else x & sign - 1
        match fn:
            case "neg":
                return out.pure(x.type, f"fneg {x}")
            case "abs":
                return out.intrinsic(x.type, "fabs", x)
            case "sqrt" | "sqrt_rn":
                return out.intrinsic(x.type, "sqrt", x)
            case "rsqrt":
                return out.arith("fdiv", out.like(x, 1.0), out.intrinsic(x.type, "sqrt", x))
            case "exp" | "exp2":
                return self.exponential(fn, x)
        return out.intrinsic(x.type, _ROUNDINGS[fn], x)

    def exponential(self, fn: str, x: Reg) -> Reg:
        """Only some of LLVM's back ends can select these, and the rest end the process: those must override this."""
        return self.out.intrinsic(x.type, fn, x)

    def _integer_unary(self, fn: str, dtype: DType, x: Reg) -> Reg:
        out, no_poison = self.out, self.out.const("i1", 0)
        match fn:
            case "neg":
                return out.like(x, 0) - x
            case "not":
                return ~x
            case "abs":
                return out.intrinsic(x.type, "abs", x, no_poison) if dtype.is_signed else x
            case "clz":
                return out.intrinsic(x.type, "ctlz", x, no_poison)
        return out.intrinsic(x.type, "ctpop" if fn == "popcount" else "bitreverse", x)

    def binary(self, fn: str, dtype: DType, a: Reg, b: Reg) -> Reg:
        out = self.out
        if dtype.is_int:
            return self._integer_binary(fn, dtype, a, b)
        if dtype not in self.native_floats:
            return self.from_f32(self.binary(fn, f32, self.to_f32(a, dtype), self.to_f32(b, dtype)), dtype)
        if fn in _FLOAT_INTRINSICS:
            return out.intrinsic(a.type, _FLOAT_INTRINSICS[fn], a, b)
        if fn == "rem":
            return self.remainder(dtype, a, b)
        return out.arith(f"f{fn[:3]}{self.contract if fn in ('add', 'sub', 'mul') else ''}", a, b)

    def remainder(self, dtype: DType, a: Reg, b: Reg) -> Reg:
        """C's fmod. LLVM calls libm for it on CPUs; its expansion on GPUs is inexact."""
        return self.out.arith("frem", a, b)

    def _integer_binary(self, fn: str, dtype: DType, a: Reg, b: Reg) -> Reg:
        out, sign = self.out, "s" if dtype.is_signed else "u"
        match fn:
            case "min" | "max":
                return out.intrinsic(a.type, sign + fn, a, b)
            case "div" | "rem":
                return self.divide(fn, dtype, a, b)
            case "mulhi":
                wide = [out.resize(x, 2 * dtype.bits, dtype.is_signed) for x in (a, b)]
                return out.resize(wide[0] * wide[1] >> dtype.bits, dtype.bits)
            case "shl" | "shr":
                opcode = "shl" if fn == "shl" else "ashr" if dtype.is_signed else "lshr"
                if b.number is not None and 0 <= b.number < dtype.bits:
                    return out.arith(opcode, a, b)
                if opcode == "ashr":
                    return out.arith(opcode, a, out.intrinsic(b.type, "umin", b, out.like(b, dtype.bits - 1)))
                return out.select(out.icmp("ule", b, dtype.bits - 1), out.arith(opcode, a, b), 0)
        return out.arith(fn, a, b)

    def divide(self, fn: str, dtype: DType, a: Reg, b: Reg) -> Reg:
        """Integer `div` and `rem`, with the two divisors that can trap replaced."""
        out, opcode = self.out, ("s" if dtype.is_signed else "u") + fn
        if b.number not in (None, 0, -1):
            return out.arith(opcode, a, b)
        risky = out.icmp("ule", b + 1, 1) if dtype.is_signed else out.icmp("eq", b, 0)
        result = out.arith(opcode, a, out.select(risky, out.like(b, 1), b))
        return out.select(risky, a * b, result) if fn == "div" and dtype.is_signed else result

    def fma(self, dtype: DType, a: Reg, b: Reg, c: Reg) -> Reg:
        if dtype in self.native_floats:
            return self.out.intrinsic(a.type, "fma", a, b, c)
        return self.from_f32(floats.fma_to_odd(self.out, *(self.to_f32(x, dtype) for x in (a, b, c))), dtype)

    def compare(self, fn: str, dtype: DType, a: Reg, b: Reg) -> Reg:
        if dtype.is_int:
            return self.out.icmp(fn if fn in ("eq", "ne") else ("s" if dtype.is_signed else "u") + fn, a, b)
        if dtype not in self.native_floats:
            a, b = self.to_f32(a, dtype), self.to_f32(b, dtype)
        return self.out.fcmp("une" if fn == "ne" else "o" + fn, a, b)

    # ---- Conversions

    def to_f32(self, x: Reg, dtype: DType) -> Reg:
        """Widens a narrow float."""
        if dtype in self.native_floats:
            return self.out.convert("fpext", x, with_scalar(x.type, "float"))
        return floats.widen(self.out, x, dtype)

    def from_f32(self, x: Reg, dtype: DType, rounding: str = "rtne") -> Reg:
        """Rounds to a narrow float."""
        type = self.type(dtype, lanes_of(x.type))
        if dtype in self.native_floats and rounding == "rtne":
            return self.out.convert("fptrunc", x, type)
        return self.out.bitcast(floats.narrow(self.out, x, dtype, rounding), type)

    def to_integer(self, x: Reg, to: DType) -> Reg:
        """Truncates an f32 or f64, with saturation."""
        return self.out.intrinsic(self.type(to, lanes_of(x.type)), f"fpto{'s' if to.is_signed else 'u'}i.sat", x)

    def cast(self, x: Reg, source: DType, to: DType, rounding: str = "rtne") -> Reg:
        out = self.out
        if source is to:
            return x
        if source.is_float and source.bits < 32:
            return self.cast(self.to_f32(x, source), f32, to, rounding)
        if to.is_bool:
            return self.compare("ne", source, x, out.like(x, 0))
        if to.is_int:
            return out.resize(x, to.bits, source.is_signed) if source.is_int else self.to_integer(x, to)
        if to.bits < 32:
            wide = floats.to_f32_inexactly(out, x, odd=True) if source is f64 else self.cast(x, source, f32)
            return self.from_f32(wide, to, rounding)
        type = self.type(to, lanes_of(x.type))
        if source.is_int:
            return out.convert("sitofp" if source.is_signed else "uitofp", x, type)
        if to is f32 and rounding != "rtne":
            return floats.to_f32_inexactly(out, x, odd=False)
        return out.convert("fpext" if to is f64 else "fptrunc", x, type)
