"""`tl.standard`: the names that libraries import from Triton's module of this name."""

from __future__ import annotations

from tilewright.language.activations import sigmoid, softmax
from tilewright.language.creation import zeros, zeros_like
from tilewright.language.elementwise import add, cdiv, maximum, minimum, mul, swizzle2d
from tilewright.language.function import constexpr_function
from tilewright.language.reductions import argmax, argmin, cumprod, cumsum, max, min, reduce_or, sum, xor_sum
from tilewright.language.shapes import flip, interleave, ravel
from tilewright.language.sorting import bitonic_merge, sort, topk

__all__ = [
    "argmax", "argmin", "bitonic_merge", "cdiv", "cumprod", "cumsum", "flip", "interleave", "max", "min", "ravel",
    "reduce_or", "sigmoid", "softmax", "sort", "sum", "swizzle2d", "topk", "xor_sum", "zeros", "zeros_like",
]  # fmt: skip

_sum_combine, _prod_combine, _elementwise_max, _elementwise_min = add, mul, maximum, minimum


@constexpr_function
def _log2(i: int) -> int:
    return i.bit_length() - 1 if i > 0 else 0


@constexpr_function
def _is_power_of_two(i: int) -> bool:
    return i > 0 and i & (i - 1) == 0
