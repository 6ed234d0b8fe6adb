"""The error function, its relatives and their inverses."""

from __future__ import annotations

from tilewright.language.elementwise import where
from tilewright.language.numerics import coefficients as fit
from tilewright.language.numerics.exponential import ROOT_HALF, exp_parts, log
from tilewright.language.numerics.floats import flip_sign, scale
from tilewright.language.numerics.toolkit import (
    INF,
    absolute,
    div_rn,
    exp2_f32,
    fma,
    is_single,
    mul_rn,
    polynomial,
    smaller,
    smaller_or_nan,
    sqrt_rn,
)
from tilewright.language.tensor import tensor

ERFINV_CENTRE_END = 6.25  # of w = -log(1 - x^2)


def erfcx_positive(x: tensor) -> tensor:
    """(1 + 2 x) erfcx(x) stays between 1 and 1.3, and is smooth in a variable that maps all x >= 0 to [-1, 1]."""
    finite = smaller(x, 2.0**60)
    reciprocal = 1 / (finite + 3)
    q = (finite - 3) * reciprocal
    q = fma(fma(-q, finite, fma(q + 1, -3.0, finite)), reciprocal, q)  # makes up for the rounding of the sums
    return div_rn(fma(polynomial(q, fit.ERFCX), 0.5, 0.5), x + 0.5)


def times_gaussian(factor: tensor, x: tensor, rate: float) -> tensor:
    """factor exp(rate x^2), for a rate that is a power of two. The square's rounding error is carried along."""
    square = mul_rn(x * rate, x)
    q, n = exp_parts(square, fma(x * rate, x, -square))
    return scale(fma(factor, q, factor), n)


def erfc(x: tensor) -> tensor:
    tail = times_gaussian(erfcx_positive(absolute(x)), x, -1.0)
    return where(x < 0, 2 - tail, tail)


def erf(x: tensor) -> tensor:
    size = absolute(x)
    tail = exp2_f32(polynomial(smaller_or_nan(size, 4.0) - 1, fit.ERF_TAIL)) if is_single(x) else erfc(size)
    return flip_sign(where(size < 1, fma(size, polynomial(x * x, fit.ERF), size), 1 - tail), x)


def erfcx(x: tensor) -> tensor:
    positive = erfcx_positive(absolute(x))
    q, n = exp_parts(mul_rn(x, x), fma(x, x, -mul_rn(x, x)))
    return where(x < 0, scale(1 + q, n + 1) - positive, positive)


def normcdf(x: tensor) -> tensor:
    tail = times_gaussian(0.5 * erfcx_positive(absolute(x) * ROOT_HALF), x, -0.5)
    return where(x > 0, 1 - tail, tail)


def inverse(x: tensor, one_less_square: tensor) -> tensor:
    """erfinv(x), given 1 - x^2 in full precision (the change of variable is Mike Giles's)."""
    w = -log(one_less_square)
    root = sqrt_rn(w)
    tail = root * polynomial(div_rn(1.0, root), fit.ERFINV_TAIL)
    return x * where(w < ERFINV_CENTRE_END, polynomial(w, fit.ERFINV), where(w == INF, w, tail))


def erfinv(x: tensor) -> tensor:
    return inverse(x, fma(-x, x, 1.0))


def erfcinv(x: tensor) -> tensor:
    return inverse(1 - x, x * (2 - x))


def normcdfinv(x: tensor) -> tensor:
    return inverse(2 * x - 1, 4 * x * (1 - x)) * (2 * ROOT_HALF)
