"""Small kernels that the runtime's tests share."""

import numpy as np

import tilewright as tw
import tilewright.language as tl


def fresh(kernel, **options):
    """The same kernel, with nothing compiled or remembered."""
    return tw.jit(kernel.fn, **options)


def aligned(count, dtype=np.float32, offset=0):
    """0, 1, 2, ..., starting `offset` elements past a multiple of 64 bytes."""
    size = np.dtype(dtype).itemsize
    block = np.zeros((count + offset) * size + 64, np.uint8)
    array = block[-block.ctypes.data % 64 :][offset * size :][: count * size].view(dtype)
    array[:] = np.arange(count)
    return array


@tw.jit
def scale(x, out, n, factor=2, BLOCK: tl.constexpr = 32):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


@tw.jit
def put(out, value):
    tl.store(out, value)


@tw.jit
def put_constant(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


@tw.jit
def increment(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)


@tw.jit
def copy_block(source, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + at, source.load([0, 0]))
