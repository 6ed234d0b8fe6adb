"""The 8-bit floats that no target computes with. They are held as bytes and converted with integer arithmetic.

None has infinities. In the two "fnuz" types the code 0x80 is NaN, so there is no minus zero; `fp8e4b15` has no NaN.
"""

from __future__ import annotations

import math

from tilewright import ir
from tilewright.language.dtypes import dtype, float8e4b15

_F32_MANTISSA_BITS, _F32_BIAS = 23, 127


def decode(build: ir.Builder, byte: ir.Value, type: dtype) -> ir.Value:
    """The codes as float32, exactly."""
    mantissa, bias = type.fp_mantissa_width, type.exponent_bias
    code = build.cast(byte, ir.i32)
    magnitude = build.binary("and", code, 0x7F)
    shifted = build.binary("shl", magnitude, _F32_MANTISSA_BITS - mantissa)
    normal = build(ir.Bitcast(build.binary("add", shifted, (_F32_BIAS - bias) << _F32_MANTISSA_BITS), ir.f32))
    subnormal = build.binary("mul", build.cast(magnitude, ir.f32), 2.0 ** (1 - bias - mantissa))
    value = build.select(build.compare("lt", magnitude, 1 << mantissa), subnormal, normal)
    value = build.select(build.compare("lt", code, 0x80), value, build(ir.Unary("neg", value)))
    return value if type is float8e4b15 else build.select(build.compare("ne", code, 0x80), value, math.nan)


def encode(build: ir.Builder, x: ir.Value, type: dtype, rounding: str) -> ir.Value:
    """The codes of float32 values, saturating."""
    mantissa, bias = type.fp_mantissa_width, type.exponent_bias
    dropped = _F32_MANTISSA_BITS - mantissa
    bits = build(ir.Bitcast(x, ir.u32))
    size = build(ir.Unary("abs", x))
    normal = build.binary("sub", build.binary("and", bits, 0x7FFFFFFF), (_F32_BIAS - bias) << _F32_MANTISSA_BITS)
    subnormal = build.binary("mul", size, 2.0 ** (bias + mantissa - 1))
    if rounding == "rtne":
        odd = build.binary("and", build.binary("shr", normal, dropped), 1)
        normal = build.binary("add", build.binary("add", normal, odd), (1 << dropped - 1) - 1)
        subnormal = build(ir.Unary("rint", subnormal))
    is_subnormal = build.compare("lt", size, 2.0 ** (1 - bias))
    magnitude = build.select(is_subnormal, build.cast(subnormal, ir.u32), build.binary("shr", normal, dropped))
    magnitude = build.binary("min", magnitude, 0x7E if type is float8e4b15 else 0x7F)
    code = build.binary("or", magnitude, build.binary("and", build.binary("shr", bits, 24), 0x80))
    if type is not float8e4b15:
        code = build.select(build.compare("ne", magnitude, 0), code, 0)
        code = build.select(build.compare("eq", x, x), code, 0x80)
    return build.cast(code, ir.u8)
