"""Float64 arithmetic that loses nothing which a later rounding needs.

A result for a format of 32 bits or fewer is first computed as a float64 that is *rounded to odd*: exact, or else the
neighbour whose last bit is set. Rounding that again gives what rounding the exact result would. Nothing wider than
float64 is at hand, so its own directed modes go through fractions, one thread at a time.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from .lanes import Array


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


def _round_fraction(exact: Fraction, mode: str) -> float:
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
            result[at] = _round_fraction(known[arguments], mode)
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
