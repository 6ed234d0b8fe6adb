"""The gamma function and its logarithm: polynomials below 8, Stirling's series above, and reflection below zero."""

from __future__ import annotations

import math

from tilewright.language.elementwise import where
from tilewright.language.numerics import coefficients as fit
from tilewright.language.numerics.exponential import exp_parts, log, log_extended
from tilewright.language.numerics.floats import scale, two_sum
from tilewright.language.numerics.toolkit import (
    INF,
    NAN,
    absolute,
    div_rn,
    floor,
    fma,
    mul_rn,
    polynomial,
    smaller,
    split,
)
from tilewright.language.numerics.trigonometric import sinpi
from tilewright.language.tensor import tensor

LOG_ROOT_TWO_PI = "0.91893853320467274178032973640561763986140"
STIRLING_START = 8
NEGLIGIBLE = 2.0**-60  # below this, gamma(x) is 1 / x


def stirling_rest(x: tensor) -> tensor:
    reciprocal = 1 / x
    return reciprocal * polynomial(reciprocal * reciprocal, fit.STIRLING)


def lgamma(x: tensor) -> tensor:
    size = absolute(x)
    logarithm, low = log(size), size < 1
    # The zeros at 1 and 2 are factored out, so the error is relative there too. Below 1, step up by one.
    near = (size - 1) * where(low, size, size - 2) * polynomial(where(low, size + 1, size), fit.LGAMMA)
    far = fma(size - 0.5, logarithm - 1, stirling_rest(size) + (float(LOG_ROOT_TWO_PI) - 0.5))
    positive = where(size < STIRLING_START, where(low, near - logarithm, near), far)
    reflected = -log(absolute(sinpi(size)) * (size * (1 / math.pi))) - positive
    result = where(x < -NEGLIGIBLE, where(floor(x) == x, INF, reflected), positive)
    return where(size == INF, size, result)


def gamma_near(x: tensor) -> tensor:
    """For 0 <= x < 8, by steps to [1, 2]. Small factorials come out exactly."""
    whole = floor(x)
    f = x - whole
    result = fma(f * (f - 1), polynomial(f + 1, fit.GAMMA), 1.0)
    for k in (1, 2, 3, 4, 5, 6):
        result = where(whole > k, result * (x - k), result)
    return where(x < 1, div_rn(result, x), result)


def gamma_far(x: tensor) -> tuple[tensor, tensor]:
    """m and n such that gamma(x) = m 2^n, for x >= 8. The exponent is summed in twice the working precision."""
    high, low = log_extended(x)
    product = mul_rn(x - 0.5, high)
    tail = fma(x - 0.5, low, fma(x - 0.5, high, -product))
    constant, constant_low = split(x, LOG_ROOT_TWO_PI)
    difference, first_loss = two_sum(product, -x)
    shifted, second_loss = two_sum(difference, constant)
    total, third_loss = two_sum(shifted, stirling_rest(x))
    q, n = exp_parts(total, tail + first_loss + second_loss + third_loss + constant_low)
    return 1 + q, n


def tgamma(x: tensor) -> tensor:
    size = absolute(x)
    m, n = gamma_far(smaller(size, 1000.0))
    near = size < STIRLING_START
    m, n = where(near, gamma_near(size), m), where(near, 0, n)
    reflected = scale(div_rn(-math.pi, size * m * sinpi(size)), -n)
    result = where(x < 0, where(floor(x) == x, NAN, reflected), scale(m, n))
    return where((size < NEGLIGIBLE) | (x != x), div_rn(1.0, x), result)
