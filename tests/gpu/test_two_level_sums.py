"""Products that are scaled before they are added, and sums and operands that are converted around a dot."""

import numpy as np
from support.arrays import blank, each, float8_e4m3fn, same, whole, wide

import tilewright as tw
import tilewright.language as tl

DEPTH = 128


@tw.jit
def scaled(a, b, by_row, by_column, c, K, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):
    m, n, k = tl.program_id(0) * TM + tl.arange(0, TM), tl.arange(0, TN), tl.arange(0, TK)
    total = tl.zeros((TM, TN), tl.float32)
    for step in range(K // TK):
        left = tl.load(a + m[:, None] * K + (step * TK + k)[None, :])
        product = tl.dot(left, tl.load(b + n[None, :] * K + (step * TK + k)[:, None]))
        rows, columns = tl.load(by_row + m * 3 + step), tl.load(by_column + n // 64 * 3 + step)
        total += product * rows[:, None] * columns[None, :]
    tl.store(c + m[:, None] * TN + n[None, :], total)


@each("dtype", [float8_e4m3fn, np.int8, np.float16])
@each("rows,columns,is_halved", [(128, 256, True), (256, 128, True), (128, 128, False)])
def test_a_large_scaled_product_is_made_in_halves(hopper, rows, columns, is_halved, dtype):
    depth = DEPTH // np.dtype(dtype).itemsize
    a, b = whole((2 * rows, 3 * depth), dtype, -1, 1), whole((columns, 3 * depth), dtype, -1, 1, seed=1)
    by_row, by_column = whole((2 * rows, 3), np.float32, seed=2), whole((columns // 64, 3), np.float32, seed=3)
    c, options = blank((2 * rows, columns), np.float32), {"num_warps": 8, "schedule": "warp_specialize=yes"}
    compiled = hopper(scaled, 2, a, b, by_row, by_column, c, 3 * depth, rows, columns, depth, **options)
    left, right = wide(a) * by_row.repeat(depth, 1), wide(b) * by_column.repeat(depth, 1).repeat(64, 0)
    same(c, left @ right.T)
    assert any("two halves" in remark.text for remark in compiled.remarks) == is_halved


def test_tensor_memory_holds_a_large_scaled_product_whole():
    a, b = whole((128, 384), float8_e4m3fn, -1, 1), whole((256, 384), float8_e4m3fn, -1, 1, seed=1)
    by_row, by_column, c = np.ones((128, 3), np.float32), np.ones((4, 3), np.float32), blank((128, 256), np.float32)
    options = {"num_warps": 8, "schedule": "warp_specialize=yes", "target": "sim:sm_100"}
    scaled[(1,)](a, b, by_row, by_column, c, 384, 128, 256, 128, **options)
    same(c, wide(a) @ wide(b).T)


@tw.jit
def converted(a, b, c, K, WIDE: tl.constexpr, SUM: tl.constexpr):
    i = tl.arange(0, 64)
    total = tl.zeros((64, 64), SUM)
    for start in range(0, K, 64):
        left = tl.load(a + i[:, None] * K + (start + i)[None, :])
        right = tl.trans(tl.load(b + i[:, None] * K + (start + i)[None, :]))
        total = tl.dot(left.to(WIDE), right.to(WIDE), total, out_dtype=SUM)
    tl.store(c + i[:, None] * 64 + i[None, :], total)


def test_widened_operands_are_multiplied_as_they_were(hopper):
    a, b, c = whole((64, 128), np.float16, -99, 99), whole((64, 128), np.float16, seed=1), blank((64, 64), np.float32)
    compiled = hopper(converted, 1, a, b, c, 128, tl.float32, tl.float32)
    same(c, wide(a) @ wide(b).T)
    assert ".f16.f16" in compiled.asm["ptx"]
    assert ".tf32" not in compiled.asm["ptx"]


@each("may_fuse,expected", [(True, 2050), (False, 2048)])
def test_a_narrow_sum_is_rounded_once_only_where_fusing_is_allowed(hopper, may_fuse, expected):
    a, b, c = np.zeros((64, 192), np.float16), np.ones((64, 192), np.float16), blank((64, 64), np.float32)
    a[:, ::64] = 2048, 1, 1  # 2049 has no float16
    hopper(converted, 1, a, b, c, 192, tl.float16, tl.float16, enable_fp_fusion=may_fuse)
    same(c, np.full((64, 64), expected))
