"""Tile functions that the tests' kernels call."""

import tilewright as tw
import tilewright.language as tl


@tw.jit
def offsets(SHAPE: tl.constexpr):
    """Each element's position in row-major order, built axis by axis as users do."""
    at = tl.arange(0, SHAPE[0])
    for axis in tl.static_range(1, len(SHAPE)):
        at = tl.expand_dims(at, axis) * SHAPE[axis] + tl.arange(0, SHAPE[axis])
    return at


@tw.jit
def get(x, SHAPE: tl.constexpr):
    return tl.load(x + offsets(SHAPE))


@tw.jit
def put(out, value):
    if len(value.shape) == 0:
        tl.store(out, value)
    else:
        tl.store(out + offsets(value.shape), value)
