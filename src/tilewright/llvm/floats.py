"""Conversions between f32 and the narrow floats in integer instructions, for machines that have none of their own.

Each works on scalars and on vectors. Narrow floats come and go as integers of their width.
"""

from __future__ import annotations

import math

from tilewright.ir import DType, bf16, f8e4m3, f8e5m2, f16
from tilewright.llvm.emitter import Emitter, Reg, with_scalar

_LARGEST_FINITE = {f8e4m3: 0x7E, f8e5m2: 0x7B, f16: 0x7BFF, bf16: 0x7F7F}


def _bias(dtype: DType) -> int:
    return (1 << dtype.bits - dtype.mantissa_bits - 2) - 1


def narrow_code(number: float, dtype: DType) -> int:
    """The bits of the nearest narrow float, as a cast would give them."""
    sign = int(math.copysign(1, number) < 0) << dtype.bits - 1
    limit = _LARGEST_FINITE[dtype] + (dtype.bits == 16)
    if math.isnan(number):
        return (1 << dtype.bits - 1) - 1
    if math.isinf(number) or not number:
        return sign | (limit if number else 0)
    exponent = max(math.frexp(number)[1] - 1, 1 - _bias(dtype))
    steps = round(math.ldexp(abs(number), dtype.mantissa_bits - exponent))
    return sign | min((exponent + _bias(dtype) - 1 << dtype.mantissa_bits) + steps, limit)


def widen(out: Emitter, code: Reg, dtype: DType) -> Reg:
    """The f32 of the same value."""
    floats, bits = with_scalar(code.type, "float"), out.resize(code, 32)
    if dtype is bf16:
        return out.bitcast(bits << 16, floats)
    magnitude = bits & (1 << dtype.bits - 1) - 1
    moved = magnitude << 23 - dtype.mantissa_bits
    result = moved + (127 - _bias(dtype) << 23)
    ulp = 2.0 ** (1 - _bias(dtype) - dtype.mantissa_bits)
    subnormal = out.bitcast(out.arith("fmul", out.convert("sitofp", magnitude, floats), ulp), bits.type)
    result = out.select(out.icmp("slt", magnitude, 1 << dtype.mantissa_bits), subnormal, result)
    result = out.select(out.icmp("sgt", magnitude, _LARGEST_FINITE[dtype]), moved | 0x7F800000, result)
    return out.bitcast(result | (bits ^ magnitude) << 32 - dtype.bits, floats)


def narrow(out: Emitter, x: Reg, dtype: DType, rounding: str = "rtne") -> Reg:
    """An f32 rounded to a narrow float. fp8 saturates; the others overflow, unless they round towards zero."""
    bits = out.bitcast(x, with_scalar(x.type, "i32"))
    magnitude, dropped = bits & 0x7FFFFFFF, 23 - dtype.mantissa_bits
    code = magnitude - (127 - _bias(dtype) << 23)
    if rounding == "rtne":
        code = code + ((1 << dropped - 1) - 1) + (code >> dropped & 1)
    code = code >> dropped
    if dtype is not bf16:
        smallest_normal = 128 - _bias(dtype) << 23
        is_subnormal = out.icmp("slt", magnitude, smallest_normal)
        small = out.bitcast(out.intrinsic(bits.type, "smin", magnitude, out.like(bits, smallest_normal)), x.type)
        steps = out.arith("fmul", small, 2.0 ** (_bias(dtype) - 1 + dtype.mantissa_bits))
        if rounding == "rtne":  # the sum's low bits are the nearest whole number
            whole = out.bitcast(out.arith("fadd", steps, 2.0**23), bits.type) & 0xFFFF
        else:
            whole = out.convert("fptosi", steps, bits.type)
        limit = out.like(bits, _LARGEST_FINITE[dtype] + (dtype is f16 and rounding == "rtne"))
        code = out.select(is_subnormal, whole, out.intrinsic(bits.type, "umin", code, limit))
        if dtype is f16 and rounding != "rtne":
            code = out.select(out.icmp("eq", magnitude, 0x7F800000), out.like(bits, 0x7C00), code)
    code = out.select(out.icmp("sgt", magnitude, 0x7F800000), out.like(bits, (1 << dtype.bits - 1) - 1), code)
    return out.resize(code | (bits ^ magnitude) >> 32 - dtype.bits, dtype.bits)


def to_f32_inexactly(out: Emitter, x: Reg, odd: bool) -> Reg:
    """An f64 as an f32, rounded towards zero, or to odd so that a second rounding is as good as one."""
    floats, words = with_scalar(x.type, "float"), with_scalar(x.type, "i32")
    nearest = out.convert("fptrunc", x, floats)
    back = out.convert("fpext", nearest, x.type)
    overshot = out.fcmp("ogt", out.intrinsic(x.type, "fabs", back), out.intrinsic(x.type, "fabs", x))
    bits = out.bitcast(nearest, words) - out.resize(overshot, 32)
    return out.bitcast(bits | out.resize(out.fcmp("one", back, x), 32) if odd else bits, floats)


def fma_to_odd(out: Emitter, a: Reg, b: Reg, c: Reg) -> Reg:
    """a * b + c on f32 that hold 16-bit floats, rounded to odd so that a second rounding is as good as one."""

    def minus(x: Reg, y: Reg) -> Reg:
        return out.arith("fsub", x, y)

    # The product is exact unless it leaves f32's range, and then the sum is not half-way between two narrow floats.
    product, total = out.arith("fmul", a, b), out.intrinsic(a.type, "fma", a, b, c)
    share_of_c = minus(total, product)
    lost = out.arith("fadd", minus(product, minus(total, share_of_c)), minus(c, share_of_c))  # Knuth's two-sum
    bits = out.bitcast(total, with_scalar(a.type, "i32"))
    overshot = (bits ^ out.bitcast(lost, bits.type)) >> 31
    return out.bitcast(out.select(out.fcmp("one", lost, 0.0), bits - overshot | 1, bits), a.type)
