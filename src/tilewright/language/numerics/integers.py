"""Integer functions, and moving bits between types."""

from __future__ import annotations

from tilewright.language.dtypes import dtype, float64, int32, uint32, uint64
from tilewright.language.numerics.toolkit import bits, larger, leading_zeros, ones_count, smaller
from tilewright.language.tensor import tensor


def clz(x: tensor) -> tensor:
    return leading_zeros(x).to(int32)


def popc(x: tensor) -> tensor:
    return ones_count(x).to(int32)


def ffs(x: tensor) -> tensor:
    return x.dtype.primitive_bitwidth - clz(x & (0 - x))


def join_words(high: tensor, low: tensor) -> tensor:
    return (high.to(uint32).to(uint64) << 32) | low.to(uint32).to(uint64)


def byte_perm(x: tensor, y: tensor, selector: tensor) -> tensor:
    """Byte k of the result is the byte of (y, x) that the low three bits of the selector's nibble k name."""
    pool, result = join_words(y, x), x & 0
    for k in (0, 1, 2, 3):
        place = ((selector >> 4 * k) & 7).to(uint64) * 8
        result |= ((pool >> place) & 255).to(x.dtype) << 8 * k
    return result


def mul24(x: tensor, y: tensor) -> tensor:
    return (x << 8 >> 8) * (y << 8 >> 8)


def sad(x: tensor, y: tensor, z: tensor) -> tensor:
    return larger(x, y) - smaller(x, y) + z.to(x.dtype)


def hadd(x: tensor, y: tensor) -> tensor:
    return (x & y) + ((x ^ y) >> 1)


def rhadd(x: tensor, y: tensor) -> tensor:
    return (x | y) - ((x ^ y) >> 1)


def reinterpret(x: tensor, to: dtype) -> tensor:
    return x.to(to, bitcast=True)


def hiloint2double(high: tensor, low: tensor) -> tensor:
    return join_words(high, low).to(float64, bitcast=True)


def double2hiint(x: tensor) -> tensor:
    return (bits(x) >> 32).to(int32)


def double2loint(x: tensor) -> tensor:
    return bits(x).to(int32)
