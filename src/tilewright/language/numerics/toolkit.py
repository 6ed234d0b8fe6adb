"""What the routines are made of: the IR's primitives, float formats, and constants and polynomials picked by width."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import ir
from tilewright.language import dtypes
from tilewright.language.builtin import Builtin, builtin
from tilewright.language.context import Context
from tilewright.language.conversion import broadcast_all, constant
from tilewright.language.elementwise import where
from tilewright.language.tensor import tensor

INF, NAN = float("inf"), float("nan")
Piece = tuple[float, float, Sequence[float]]


class Format(NamedTuple):
    width: int
    fraction_bits: int
    bias: int
    floating: dtypes.dtype
    integer: dtypes.dtype
    unsigned: dtypes.dtype

    @property
    def sign_bit(self) -> int:
        return -(1 << self.width - 1)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


FORMATS = {
    32: Format(32, 23, 127, dtypes.float32, dtypes.int32, dtypes.uint32),
    64: Format(64, 52, 1023, dtypes.float64, dtypes.int64, dtypes.uint64),
}


def format_of(x: tensor) -> Format:
    return FORMATS[x.dtype.primitive_bitwidth]


def is_single(x: tensor) -> bool:
    return x.dtype.primitive_bitwidth == 32


def bits(x: tensor) -> tensor:
    return x.to(format_of(x).integer, bitcast=True)


def from_bits(word: tensor) -> tensor:
    return word.to(format_of(word).floating, bitcast=True)


def inlined(routine: Callable[..., Any]) -> Builtin:
    """Lets a tile function call a plain routine."""
    return builtin(functools.wraps(routine)(lambda _, *args: routine(*args)))


# ---- Primitives


def primitive(make: Callable[..., ir.Op], name: str) -> Builtin:
    """One elementwise op. Its tile operands have one type, which Python numbers among them take."""

    def body(build: Context, *operands: Any) -> tensor:
        dtype = next(x.dtype for x in operands if isinstance(x, tensor))
        tiles = broadcast_all(*(x if isinstance(x, tensor) else constant(build, x, dtype) for x in operands))
        return tensor(build, build(make(*(x.handle for x in tiles))))

    body.__name__ = name
    return builtin(body)


def unary(fn: str) -> Builtin:
    return primitive(functools.partial(ir.Unary, fn), fn)


def binary(fn: str) -> Builtin:
    return primitive(functools.partial(ir.Binary, fn), fn)


absolute, floor, ceil, trunc, rint = map(unary, ("abs", "floor", "ceil", "trunc", "rint"))
sqrt, sqrt_rn, rsqrt, exp_f32, exp2_f32 = map(unary, ("sqrt", "sqrt_rn", "rsqrt", "exp", "exp2"))
leading_zeros, ones_count, bit_reverse = map(unary, ("clz", "popcount", "bit_reverse"))
add_rn, mul_rn, div_rn, mulhi = map(binary, ("add_rn", "mul_rn", "div_rn", "mulhi"))
smaller, larger, smaller_or_nan, larger_or_nan = map(binary, ("min", "max", "min_nan", "max_nan"))
fma = primitive(ir.Fma, "fma")


def clip(x: tensor, low: tensor | float, high: tensor | float) -> tensor:
    """NaN stays NaN."""
    if x.dtype.is_floating():
        return smaller_or_nan(larger_or_nan(x, low), high)
    return smaller(larger(x, low), high)


@builtin
def greatest(build: Context, x: tensor) -> tensor:
    """The largest element of a tile of integers or booleans, as an i32 scalar."""
    value = x.to(dtypes.int32).handle
    while value.shape:
        with build.inside(ir.Block([ir.Value(ir.Type(ir.i32), None) for _ in range(2)])) as combine:
            combine.yields = [build.binary("max", *combine.args)]
        value = build(ir.Reduce((value,), len(value.shape) - 1, combine))
    return tensor(build, value)


# ---- Constants


def by_width(x: tensor, single: float, double: float) -> tensor:
    """A constant of the type of `x`."""
    return constant(x.context, single if is_single(x) else double, x.dtype)


@functools.cache
def _split(text: str, width: int, count: int) -> tuple[float, ...]:
    from fractions import Fraction  # slow to import

    rest, parts = Fraction(text), []
    for _ in range(count):
        parts.append(float(rest) if width == 64 else struct.unpack("f", struct.pack("f", rest))[0])
        rest -= Fraction(parts[-1])
    return tuple(parts)


def split(x: tensor, text: str, count: int = 2) -> tuple[float, ...]:
    """A number, as a sum of floats of the type of `x`, each holding what those before it could not."""
    return _split(text, format_of(x).width, count)


def polynomial(x: tensor, table: Mapping[int, Sequence[Piece]]) -> tensor:
    """Evaluates a table of `coefficients.py` by Horner's rule. The outer pieces extend without limit."""
    results = []
    for upper, centre, coefficients in table[format_of(x).width]:
        offset = x - centre if centre else x
        total = fma(offset, coefficients[-1], coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            total = fma(total, offset, coefficient)
        results.append((upper, total))
    result = results[-1][1]
    for upper, total in reversed(results[:-1]):
        result = where(x < upper, total, result)
    return result
