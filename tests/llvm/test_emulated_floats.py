"""Arithmetic on the narrow floats that a machine lacks, which goes by way of f32."""

import ml_dtypes
import numpy as np
from support.arrays import bfloat16, blank, each, same

import tilewright as tw
import tilewright.language as tl


@tw.jit
def multiply_add(a, b, c, out, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.fma(tl.load(a + i), tl.load(b + i), tl.load(c + i)))


@each("dtype", [np.float16, bfloat16])
def test_a_tiny_addend_decides_a_tie(launch, dtype):
    """Each product is half-way between two narrow floats, and f32 has no room for the addend."""
    eps, tiny = float(ml_dtypes.finfo(dtype).eps), 2.0**-24
    cases = [(1, -tiny, 1), (1, 0, 2), (1, tiny, 2), (3, -tiny, 4), (3, 0, 4), (3, tiny, 5)]
    rows = [(96 * sign, 1 + k * eps, c * sign, (96 + 64 * n * eps) * sign) for k, c, n in cases for sign in (1, -1)]
    rows += [(np.inf, 2, 1, np.inf), (np.inf, 0, 1, np.nan), (2, 3, -np.inf, -np.inf), (2, 3, -6, 0)]
    a, b, c, want = np.array(rows).T.astype(dtype, order="C")
    launch(multiply_add, 1, a, b, c, out := blank(16, dtype), 16)
    same(out, want)
