"""Matrices in shared memory, as the descriptors of wgmma and tcgen05.mma name them.

An operand has `rows` (M or N) by 32 bytes of K. Its unit is an *atom* of 8 lines, each as long as the swizzle (or 16
bytes with none). The lines run along K if the operand is K-major, and along M or N otherwise. Two offsets lead from
one atom to the next ("Canonical Layouts" in the manual):

                            next 8 lines    further along the lines
    K-major                 stride          leading (only needed with no swizzle)
    MN-major, swizzled      stride          leading
    MN-major, no swizzle    leading         stride
"""

import functools

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array
from ..engine.shared import GRANULE, Accessors
from ..errors import Fault
from .mma import numbers
from .tensor_map import swizzled
from .types import Type

K_BYTES = 32


@functools.lru_cache(maxsize=2048)
def _granules(descriptor: int, swizzle: int, lines: int, line_bytes: int, mn_major: bool) -> Array:
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if descriptor >> 49 & 7:
        raise Fault("unsupported", "a matrix descriptor with a base offset is not simulated")
    across, along = (leading, stride) if mn_major and not swizzle else (stride, leading)
    width = swizzle or GRANULE
    line, byte = np.arange(lines)[:, None], np.arange(0, line_bytes, GRANULE)
    return swizzled(
        start + line // 8 * across + line % 8 * width + byte // width * along + byte % width, swizzle
    ).ravel()


def read_matrix(
    block: Block,
    who: Accessors,
    stamp: int,
    descriptor: int,
    swizzle: int,
    type: Type,
    rows: int,
    mn_major: bool,
    k_bytes: int = K_BYTES,
) -> Array:
    """Returns (rows, k)."""
    lines, line_bytes = (k_bytes // type.size, rows * type.size) if mn_major else (rows, k_bytes)
    granules = block.shared.load_asynchronously(_granules(descriptor, swizzle, lines, line_bytes, mn_major), who, stamp)
    values = numbers(granules, type).reshape(lines, -1)
    return values.T[:rows] if mn_major else values


def multiply(left: Array, right: Array) -> Array:
    """(m, k) by (n, k). NumPy's own loop is fastest with n innermost."""
    product: Array = np.einsum("mk,kn->mn", left, np.ascontiguousarray(right.T))
    return product
