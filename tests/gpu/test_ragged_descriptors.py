"""A descriptor whose shape is loaded goes by TMA, whatever its offset turns out to be."""

import numpy as np
from support.arrays import blank, each, same, whole, wide

import tilewright as tw
import tilewright.language as tl


@tw.jit
def ragged_product(a, b, c, segments, K: tl.constexpr):
    start, rows, top = (tl.load(segments + 3 * tl.program_id(0) + at) for at in (0, 1, 2))
    left = tl.make_tensor_descriptor(a + start * K, [rows, K], [K, 1], [64, 128])
    right = tl.make_tensor_descriptor(b, [K, 64], [64, 1], [128, 64])
    result = tl.make_tensor_descriptor(c + start * 64, [1, rows, 64], [64, 64, 1], [1, 64, 64])
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 128):
        total = tl.dot(left.load([top, k]), right.load([k, 0]), total)
    result.store([0, top, 0], (total + tl.sum(total, 0)[None, :])[None, :, :])


@each("rows,top", [(64, 0), (37, 0), (70, 64), (0, 0), (100, -13), (20, -5), (9, -64)])
def test_rows_before_and_after_a_segment_are_neither_read_nor_written(hopper, rows, top):
    a, b, c = whole((200, 256), np.float16), whole((256, 64), np.float16, seed=1), blank((200, 64), np.float32)
    live = slice(70 + max(top, 0), 70 + min(top + 64, rows))
    want, product = c.copy(), wide(a[live]) @ wide(b)
    want[live] = product + product.sum(0)
    segments = np.array([70, rows, top], np.int32)
    compiled = hopper(ragged_product, 1, a, b, c, segments, 256, schedule="warp_specialize=yes")
    same(c, want)
    assert compiled.schedule.loads == ("tma", "tma") and compiled.schedule.tma_store
