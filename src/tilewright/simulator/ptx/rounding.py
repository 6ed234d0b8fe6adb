"""Correct rounding to every float format, in every mode.

A result for a format of 32 bits or fewer is first computed as a float64 that is *rounded to odd*: exact, or else the
neighbour whose last bit is set. Rounding that again gives what rounding the exact result would. Nothing wider than
float64 is at hand, so its own directed modes go through fractions, one thread at a time.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import ml_dtypes
import numpy as np

from ..engine.lanes import Array
from .types import F64, Type, as_float32

MODES = ("rn", "rz", "rm", "rp")

TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}

_TF32_MANTISSA = 10


@functools.cache
def limits(type: Type) -> tuple[int, int, float]:
    """Stored mantissa bits, least normal exponent and greatest finite value."""
    info = ml_dtypes.finfo(type.dtype)
    if type.name == "tf32":
        return _TF32_MANTISSA, info.minexp, (2 - 2.0**-_TF32_MANTISSA) * 2.0**127
    return info.nmant, info.minexp, float(info.max)


def widen(values: Array, type: Type) -> Array:
    return values if type is F64 else as_float32(values, type).astype(np.float64)


def flush(values: Array, type: Type) -> Array:
    """Turns subnormal numbers into zeros of the same sign."""
    small = np.abs(values) < 2.0 ** limits(type)[1]
    return np.where(small, values * 0, values).astype(values.dtype, copy=False)


def narrow(values: Array, type: Type, mode: str = "rn", saturate: bool = False) -> Array:
    """Rounds float64 values to `type`. With `saturate`, what would be infinite becomes the greatest finite value."""
    if mode == "rn" and not saturate and type.element.name in ("f16", "f32", "f64"):
        return values.astype(type.dtype)
    mantissa, least_exponent, greatest = limits(type)
    exponent = np.maximum(np.frexp(values)[1] - 1, least_exponent) - mantissa
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -exponent)), exponent)
    finite = np.isfinite(values)
    high = np.where(saturate | (finite & (mode in ("rz", "rm"))), greatest, np.inf)
    low = np.where(saturate | (finite & (mode in ("rz", "rp"))), -greatest, -np.inf)
    return np.where(rounded > greatest, high, np.where(rounded < -greatest, low, rounded)).astype(type.dtype)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what it lacks (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def odd_sum(a: Array, b: Array, mode: str = "rn") -> Array:
    total, error = _two_sum(a, b)
    needs_step = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    if needs_step.any():
        total = np.where(needs_step, np.nextafter(total, np.copysign(np.inf, error)), total)
    return np.where(total == 0, -(-a - b), total) if mode == "rm" else total  # x - x is -0 when rounding down


def odd_from_integers(values: Array) -> Array:
    if values.itemsize < 8:
        return values.astype(np.float64)
    return odd_sum((values >> 32).astype(np.float64) * 2.0**32, (values & 0xFFFFFFFF).astype(np.float64))


def round_fraction(exact: Fraction, mode: str) -> float:
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    upward = mode == "rp" or (mode == "rz" and exact < 0)
    if mode != "rn" and (nearest < exact if upward else nearest > exact):
        return math.nextafter(nearest, math.inf if upward else -math.inf)
    return nearest


def by_fractions(function: Callable[..., Fraction], mode: str, estimate: Array, chosen: Array, *inputs: Array) -> Array:
    """Redoes the `chosen` entries of a float64 result exactly. Zero results and special inputs keep the estimate."""
    result = estimate.copy()
    known: dict[tuple[float, ...], Fraction] = {}
    for at in np.flatnonzero(chosen & np.isfinite(inputs).all(axis=0)):
        arguments = tuple(values[at].item() for values in inputs)
        if arguments not in known:
            known[arguments] = function(*map(Fraction, arguments))
        if known[arguments]:
            result[at] = round_fraction(known[arguments], mode)
    return result


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fma64(a: Array, b: Array, c: Array) -> Array:
    """Dekker's exact product, then Boldo and Melquiond's sum of three. Neither holds near the ends of the range."""
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = _two_sum(c, product)
    rest = odd_sum(total_error, product_error)
    result = np.where(rest == 0, total, total + rest)
    extreme = ~np.isfinite(result) | ((np.abs(product) < 2.0**-900) & (a != 0) & (b != 0))
    if not extreme.any():
        return result
    plain = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, product + c)
    return by_fractions(lambda x, y, z: x * y + z, "rn", np.where(extreme, plain, result), extreme, a, b, c)
