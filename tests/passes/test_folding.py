"""The folder works on Python numbers and the interpreter on NumPy arrays. They share no code, and must agree."""

import itertools
import math

import numpy as np
import pytest

from tilewright import ir
from tilewright.interpreter import arithmetic
from tilewright.ir.ops import INT_BINARY, INT_UNARY
from tilewright.passes import folding

FLOATS = [0.0, -0.0, 1.0, -1.5, 2.5, 0.1, 1 + 2**-8, 1 + 2**-8 + 2**-30, 464.0, 65519.0, 65520.0, 2.0**31, -(2.0**63)]
FLOATS += [2.0**64, 3.4e38, 1e300, 2.0**-10, 3 * 2.0**-25, 1e-40, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 2, -7, 7, 8, 31, 32, 64, 2**24 + 1, 2**60 + 2**36 + 1, -(2**60) - 2**52 - 1]


def samples(dtype):
    if dtype.is_float:
        return [folding.round_float(x, dtype) for x in FLOATS]
    return sorted({dtype.wrap(x) for x in [*INTEGERS, dtype.lowest, dtype.highest]})


def agree(folded, computed, dtype, inputs):
    assert computed.dtype == arithmetic.numpy_type(dtype)
    number = float if dtype.is_float else int
    for ours, theirs, given in zip(folded, computed, inputs, strict=True):
        assert ours is None or repr(ours) == repr(number(theirs)), (given, dtype)


def array(numbers, dtype):
    return np.array(numbers, arithmetic.numpy_type(dtype))


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("source", ir.DType)
def test_casts(source):
    xs = samples(source)
    for to in ir.DType:
        for rounding in ("rtne", "rtz") if source.is_float and to.is_float else ("rtne",):
            computed = arithmetic.cast(array(xs, source), source, to, rounding)
            agree([folding.fold_cast(x, to, rounding) for x in xs], computed, to, xs)
        if to.bits == source.bits:
            computed = array(xs, source).view(arithmetic.numpy_type(to))
            agree([folding.fold_bitcast(x, source, to) for x in xs], computed, to, xs)


@pytest.mark.parametrize("dtype", [dtype for dtype in ir.DType if dtype.is_int or dtype.bits > 8])
def test_operators(dtype):
    xs = samples(dtype)
    for fn in INT_UNARY if dtype.is_int else ("neg", "abs", "sqrt_rn", "floor", "ceil", "trunc", "rint"):
        agree([folding.fold_unary(fn, x, dtype) for x in xs], arithmetic.unary(fn, array(xs, dtype), dtype), dtype, xs)
    pairs = list(itertools.product(xs, xs))
    a, b = array(pairs, dtype).T
    for fn in INT_BINARY if dtype.is_int else ("add", "sub", "mul", "div", "rem", "min", "max", "min_nan", "max_nan"):
        folded = [folding.fold_binary(fn, *pair, dtype) for pair in pairs]
        assert folded.count(None) < len(folded) * 0.6
        agree(folded, arithmetic.binary(fn, a, b, dtype), dtype, pairs)
        scalars = [arithmetic.binary(fn, x, y, dtype) for x, y in zip(a[::7], b[::7], strict=True)]
        agree(folded[::7], np.array(scalars), dtype, pairs[::7])
