"""Arithmetic on constants, exact for every type.

Floats are computed as doubles and rounded once more. That is the same as rounding once, because a double has more
than twice the digits of any narrower type. Each function gives None where the IR leaves the result to the target.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from fractions import Fraction

from tilewright.ir import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, i1

Number = int | float

# The exponent of the smallest normal number, and the largest finite number.
_FLOAT_RANGES = {
    f8e4m3: (-6, 448.0),
    f8e5m2: (-14, 57344.0),
    f16: (-14, 65504.0),
    bf16: (-126, float.fromhex("0x1.fep127")),
    f32: (-126, float.fromhex("0x1.fffffep127")),
    f64: (-1022, float.fromhex("0x1.fffffffffffffp1023")),
}
_STRUCT_CODES = {f16: "<e", f32: "<f", f64: "<d"}

COMPARISONS: dict[str, Callable[[Number, Number], bool]] = {
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge,
}  # fmt: skip


def round_float(number: Number, dtype: DType, rounding: str = "rtne") -> float:
    """The number of a float type that `Cast` gives for `number`."""
    if number == 0 or number != number or (dtype is f64 and isinstance(number, float)):
        return float(number)
    lowest_exponent, largest = _FLOAT_RANGES[dtype]
    if math.isinf(number):
        return math.copysign(largest, number) if dtype.bits == 8 else number
    magnitude = abs(number)
    exponent = magnitude.bit_length() if isinstance(magnitude, int) else math.frexp(magnitude)[1]
    quantum = max(exponent - 1, lowest_exponent) - dtype.mantissa_bits
    steps = magnitude / Fraction(2) ** quantum if isinstance(magnitude, int) else math.ldexp(magnitude, -quantum)
    rounded = (math.floor(steps) if rounding == "rtz" else round(steps)) * 2.0**quantum
    if rounded > largest:
        rounded = largest if dtype.bits == 8 or rounding == "rtz" else math.inf
    return math.copysign(rounded, number)


def fold_cast(x: Number, to: DType, rounding: str) -> Number:
    if to is i1:
        return int(x != 0)
    if to is bf16 and isinstance(x, int):
        x = round_float(x, f32)
    if to.is_float:
        return round_float(x, to, rounding)
    if isinstance(x, int):
        return to.wrap(x)
    return 0 if x != x else int(min(max(x, to.lowest), to.highest))


def fold_bitcast(x: Number, source: DType, to: DType) -> Number | None:
    """A Python float does not keep a NaN's bits, so those are left alone."""
    if x != x or any(dtype.is_float and dtype not in _STRUCT_CODES for dtype in (source, to)):
        return None
    if source.is_float:
        raw = struct.pack(_STRUCT_CODES[source], x)
    else:
        raw = (int(x) % (1 << source.bits)).to_bytes(source.size, "little")
    if to.is_int:
        return to.wrap(int.from_bytes(raw, "little"))
    (result,) = struct.unpack(_STRUCT_CODES[to], raw)
    return result if result == result else None


def fold_unary(fn: str, x: Number, dtype: DType) -> Number | None:
    if isinstance(x, int):
        bits = x % (1 << dtype.bits)
        results = {
            "neg": -x,
            "abs": abs(x),
            "not": ~x,
            "clz": dtype.bits - bits.bit_length(),
            "popcount": bits.bit_count(),
            "bit_reverse": int(f"{bits:0{dtype.bits}b}"[::-1], 2),
        }
        return dtype.wrap(results[fn])
    if x != x:
        return None
    match fn:
        case "neg":
            return -x
        case "abs":
            return abs(x)
        case "sqrt" | "sqrt_rn" if x >= 0:
            return round_float(math.sqrt(x), dtype)
        case "floor" | "ceil" | "trunc" | "rint" if math.isfinite(x):
            whole = round(x) if fn == "rint" else getattr(math, fn)(x)
            return math.copysign(whole, x)
    return None


def fold_binary(fn: str, a: Number, b: Number, dtype: DType) -> Number | None:
    if dtype.is_int:
        whole = integer_result(fn, int(a), int(b), dtype.bits)
        return None if whole is None else dtype.wrap(whole)
    result = _float_result(fn.removesuffix("_rn"), a, b)
    return None if result is None else round_float(result, dtype)


def integer_result(fn: str, a: int, b: int, bits: int) -> int | None:
    """The result before it wraps."""
    match fn:
        case "div" | "rem" if b == 0:
            return None
        case "div" | "rem":
            quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
            return quotient if fn == "div" else a - quotient * b
        case "shl" | "shr":
            count = b if 0 <= b < bits else bits
            return a << count if fn == "shl" else a >> count
        case "mulhi":
            return a * b >> bits
        case "min" | "max":
            return min(a, b) if fn == "min" else max(a, b)
        case "and" | "or":
            return a & b if fn == "and" else a | b
    return int(getattr(operator, fn)(a, b))


def _float_result(fn: str, a: float, b: float) -> float | None:
    match fn:
        case "add" | "sub" | "mul":
            return float(getattr(operator, fn)(a, b))
        case "div":
            return a / b if b != 0 else None
        case "rem":
            return math.fmod(a, b) if b != 0 and math.isfinite(a) else None
    if a != a or b != b or a == b == 0:
        return None
    return min(a, b) if fn.startswith("min") else max(a, b)
