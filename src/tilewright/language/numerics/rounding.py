"""Arithmetic and conversions in IEEE 754's directed roundings, from the nearest result and the sign of its error.

`mode` is "rn" (nearest), "rz" (towards zero), "rd" (down) or "ru" (up). An error, exact result less rounded, is worked
out on operands scaled to lie near 1, where it can neither overflow nor underflow.
"""

from __future__ import annotations

from tilewright.language.dtypes import dtype, float32, float64
from tilewright.language.elementwise import where
from tilewright.language.numerics.floats import (
    decompose,
    flip_sign,
    is_finite,
    is_regular,
    ldexp,
    signbit,
    step,
    two_sum,
)
from tilewright.language.numerics.toolkit import (
    FORMATS,
    absolute,
    add_rn,
    ceil,
    clip,
    div_rn,
    floor,
    fma,
    format_of,
    mul_rn,
    rint,
    sqrt_rn,
)
from tilewright.language.tensor import tensor


def directed(nearest: tensor, error: tensor, mode: str) -> tensor:
    if mode == "rn":
        return nearest
    if mode == "rz":
        wrong = ((nearest > 0) & (error < 0)) | ((nearest < 0) & (error > 0))
    else:
        wrong = error > 0 if mode == "ru" else error < 0
    return where(wrong, step(nearest, error > 0), nearest)


def signed_parts(x: tensor) -> tuple[tensor, tensor]:
    m, e = decompose(absolute(x))
    return flip_sign(m, x), e


def cancelled(result: tensor, a: tensor, b: tensor, mode: str) -> tensor:
    """Terms that cancel give -0 when rounding down, and +0 otherwise."""
    return where((result == 0) & (signbit(a) | signbit(b)), -absolute(result), result) if mode == "rd" else result


def add(a: tensor, b: tensor, mode: str) -> tensor:
    nearest, ordered = add_rn(a, b), absolute(a) >= absolute(b)
    error = where(ordered, b, a) - add_rn(nearest, -where(ordered, a, b))
    return cancelled(directed(nearest, error, mode), a, b, mode)


def sub(a: tensor, b: tensor, mode: str) -> tensor:
    return add(a, -b, mode)


def mul(a: tensor, b: tensor, mode: str) -> tensor:
    nearest = mul_rn(a, b)
    (a_m, a_e), (b_m, b_e) = signed_parts(a), signed_parts(b)
    error = fma(a_m, b_m, -ldexp(nearest, -a_e - b_e))
    return directed(nearest, where(is_regular(a) & is_regular(b), error, 0.0), mode)


def div(a: tensor, b: tensor, mode: str) -> tensor:
    nearest = div_rn(a, b)
    (a_m, a_e), (b_m, b_e) = signed_parts(a), signed_parts(b)
    error = flip_sign(fma(-ldexp(nearest, b_e - a_e), b_m, a_m), b)
    return directed(nearest, where(is_regular(a) & is_regular(b), error, 0.0), mode)


def rcp(x: tensor, mode: str) -> tensor:
    return div(where(x == x, 1.0, x), x, mode)


def sqrt(x: tensor, mode: str) -> tensor:
    nearest = sqrt_rn(x)
    m, e = decompose(nearest)
    return directed(nearest, where(is_regular(nearest), fma(-m, m, ldexp(x, -2 * e)), 0.0), mode)


def sign_of_sum(high: tensor, low: tensor, third: tensor, fourth: tensor) -> tensor:
    """A number with the sign of the exact sum: the largest term of its expansion (Shewchuk). `low` is below `high`."""
    carry, t0 = two_sum(third, low)
    t2, t1 = two_sum(carry, high)
    carry, t0 = two_sum(fourth, t0)
    carry, t1 = two_sum(carry, t1)
    t3, t2 = two_sum(carry, t2)
    return where(t3 != 0, t3, where(t2 != 0, t2, where(t1 != 0, t1, t0)))


def fused(a: tensor, b: tensor, c: tensor, mode: str) -> tensor:
    nearest = fma(a, b, c)
    (a_m, a_e), (b_m, b_e), (c_m, c_e) = signed_parts(a), signed_parts(b), signed_parts(c)
    high = mul_rn(a_m, b_m)
    # A term more than `apart` binary places below the other counts only by its sign.
    apart = 2 * format_of(a).fraction_bits + 8
    gap = c_e - a_e - b_e
    addend = where(c == 0, c, ldexp(c_m, clip(gap, -apart, apart)))
    error = sign_of_sum(high, fma(a_m, b_m, -high), addend, -ldexp(nearest, -a_e - b_e))
    error = where(is_finite(nearest), where((gap > apart) & (c != 0), high, error), -nearest)
    error = where(is_regular(a) & is_regular(b) & is_finite(c), error, 0.0)
    result = directed(nearest, error, mode)
    return where(error == 0, cancelled(result, flip_sign(a, b), c, mode), result)


def rsqrt_nearest(x: tensor) -> tensor:
    return div_rn(1.0, sqrt_rn(x.to(float64))).to(float32)


def narrow(x: tensor, mode: str) -> tensor:
    nearest = x.to(float32)
    return directed(nearest, x - nearest.to(float64), mode)


def float_to_integer(x: tensor, to: dtype, mode: str) -> tensor:
    whole = rint(x) if mode == "rn" else floor(x) if mode == "rd" else ceil(x) if mode == "ru" else x
    return whole.to(to).to(FORMATS[to.primitive_bitwidth].integer)


def integer_to_float(x: tensor, to: dtype, mode: str) -> tensor:
    nearest = x.to(to)
    back = nearest.to(x.dtype)
    saturated = nearest == 2.0 ** (x.dtype.primitive_bitwidth - x.dtype.is_int_signed())
    return directed(nearest, where((back > x) | saturated, -1, where(back < x, 1, 0)), mode)


def convert(x: tensor, to: dtype, mode: str) -> tensor:
    if not x.dtype.is_floating():
        return integer_to_float(x, to, mode)
    return narrow(x, mode) if to.is_floating() else float_to_integer(x, to, mode)
