"""Taking floats apart and putting them together, and the functions whose results are exact."""

from __future__ import annotations

from tilewright.language.dtypes import int32, int64
from tilewright.language.elementwise import where
from tilewright.language.numerics.toolkit import (
    INF,
    NAN,
    absolute,
    add_rn,
    bits,
    by_width,
    clip,
    floor,
    fma,
    format_of,
    from_bits,
    larger,
    smaller,
    sqrt_rn,
    trunc,
)
from tilewright.language.tensor import tensor


def signbit(x: tensor) -> tensor:
    return bits(x) < 0


def is_finite(x: tensor) -> tensor:
    return absolute(x) < INF


def is_regular(x: tensor) -> tensor:
    """Neither zero, infinite nor NaN."""
    return (x != 0) & is_finite(x)


def copysign(magnitude: tensor, sign: tensor) -> tensor:
    top = format_of(sign).sign_bit
    return from_bits((bits(magnitude) & ~top) | (bits(sign) & top))


def flip_sign(x: tensor, sign: tensor) -> tensor:
    """`x`, negated if the sign bit of `sign` is set."""
    return from_bits(bits(x) ^ (bits(sign) & format_of(sign).sign_bit))


def two_sum(a: tensor, b: tensor | float) -> tuple[tensor, tensor]:
    """The rounded sum, and exactly what the rounding lost (Knuth)."""
    total = add_rn(a, b)
    from_b = add_rn(total, -a)
    return total, add_rn(add_rn(a, from_b - total), add_rn(b, -from_b))


def power_of_two(n: tensor, like: tensor) -> tensor:
    """2^n, for an integer `n` in the range of normal exponents."""
    form = format_of(like)
    return from_bits((n.to(form.integer) + form.bias) << form.fraction_bits)


def scale(x: tensor, n: tensor) -> tensor:
    """x 2^n with one rounding, for `x` near 1 and `n` up to twice the range of exponents."""
    half = n >> 1
    return x * power_of_two(half, x) * power_of_two(n - half, x)


def decompose(x: tensor, low: float = 1.0) -> tuple[tensor, tensor]:
    """m and an i32 e such that x = m 2^e and low <= m < 2 low, for a positive finite `x`."""
    form = format_of(x)
    subnormal = x < form.smallest_normal
    word = bits(where(subnormal, x * 2.0**form.fraction_bits, x))
    e = (word - bits(by_width(x, low, low))) >> form.fraction_bits
    return from_bits(word - (e << form.fraction_bits)), e.to(int32) - where(subnormal, form.fraction_bits, 0)


def ldexp(x: tensor, n: tensor) -> tensor:
    reach = 2 * format_of(x).bias - 2
    m, e = decompose(absolute(x))
    e = clip(e + clip(n, -2 * reach, 2 * reach).to(int32), -reach, reach)
    return where(is_regular(x), flip_sign(scale(m, e), x), x)


def ilogb(x: tensor) -> tensor:
    _, e = decompose(absolute(x))
    return where(absolute(x) == INF, 2**31 - 1, where(is_regular(x), e, -(2**31)))


def logb(x: tensor) -> tensor:
    _, e = decompose(absolute(x))
    return where(is_regular(x), e.to(x.dtype), where(x == 0, -INF, absolute(x)))


def step(x: tensor, upwards: tensor) -> tensor:
    """The neighbouring float above or below."""
    word = bits(where(x == 0, where(upwards, absolute(x), -absolute(x)), x))
    return from_bits(word + where((word >= 0) == upwards, 1, -1))


def nextafter(x: tensor, y: tensor) -> tensor:
    return where((x < y) | (x > y), step(x, x < y), where(x == y, y, NAN))


def round_half_away(x: tensor) -> tensor:
    whole = trunc(x)
    return where(absolute(x - whole) >= 0.5, whole + copysign(by_width(x, 1.0, 1.0), x), whole)


def llround(x: tensor) -> tensor:
    return round_half_away(x).to(int64)


def is_odd(x: tensor) -> tensor:
    return fma(floor(x * 0.5), -2.0, x) == 1


def fdim(x: tensor, y: tensor) -> tensor:
    return where(x <= y, 0.0, x - y)


def remainder(x: tensor, y: tensor) -> tensor:
    """x - n y for the integer n nearest to x / y, the even one in a tie."""
    divisor = absolute(y)
    rest = absolute(x) % (divisor + divisor)
    odd = rest >= divisor
    rest = where(odd, rest - divisor, rest)
    beyond = rest - divisor
    return flip_sign(where((rest > -beyond) | ((rest == -beyond) & odd), beyond, rest), x)


def scaled_norm(sides: tuple[tensor, ...]) -> tuple[tensor, tensor]:
    """The Euclidean norm times a power of two that keeps the squares in range, and that power."""
    longest = absolute(sides[0])
    for side in sides[1:]:
        longest = larger(longest, absolute(side))
    huge, tiny = longest > by_width(longest, 2.0**50, 2.0**400), longest < by_width(longest, 2.0**-50, 2.0**-400)
    factor = where(huge, by_width(longest, 2.0**-70, 2.0**-600), where(tiny, by_width(longest, 2.0**90, 2.0**600), 1.0))
    total = (sides[0] * factor) * (sides[0] * factor)
    for side in sides[1:]:
        total = fma(side * factor, side * factor, total)
    return where(longest == INF, longest, sqrt_rn(total)), factor


def norm(*sides: tensor) -> tensor:
    length, factor = scaled_norm(sides)
    return length * from_bits((2 * format_of(factor).bias << format_of(factor).fraction_bits) - bits(factor))


def reciprocal_norm(*sides: tensor) -> tensor:
    length, factor = scaled_norm(sides)
    return 1 / length * factor


def saturate(x: tensor) -> tensor:
    return smaller(larger(x, 0.0), 1.0)
