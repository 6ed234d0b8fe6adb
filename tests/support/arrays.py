"""Inputs whose right answers are exact, and exact comparison."""

import ml_dtypes
import numpy as np
import pytest

bfloat16, float8_e4m3fn, float8_e5m2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, bfloat16, np.float32, np.float64]
FP8 = [float8_e4m3fn, float8_e5m2]


def each(names, values):
    """`pytest.mark.parametrize`, with shapes spelled out in the tests' names."""
    return pytest.mark.parametrize(
        names, values, ids=lambda value: "x".join(map(str, value)) if type(value) is tuple else None
    )


def whole(shape, dtype, lo=-3, hi=3, seed=0):
    """Small whole numbers, so that sums and products are exact in any order."""
    return np.random.default_rng(seed).integers(lo, hi + 1, shape).astype(dtype)


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def blank(shape, dtype, fill=-99):
    return np.full(shape, fill).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def is_float(dtype):
    return np.dtype(dtype).kind not in "biu"


def same(got, want, what=""):
    """NaN equals NaN, and 0.0 equals -0.0."""
    with np.errstate(all="ignore"):
        want = np.asarray(want).astype(got.dtype)
        got, want = (wide(got), wide(want)) if is_float(got.dtype) else (got, want)
    np.testing.assert_array_equal(got, want, err_msg=str(what))
