"""Loads and stores: masks, strides, gathers, block pointers, descriptors, and arguments that overlap."""

import numpy as np
from support.arrays import FLOATS, FP8, blank, each, same, whole
from support.tiles import get, offsets, put

import tilewright as tw
import tilewright.language as tl


@tw.jit
def copy_with_fill(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n, other=1.0), mask=i < n + 5)


@each("dtype", [np.bool_, np.int8, np.uint16, np.int32, np.int64, *FLOATS, FP8[0]])
def test_masked_copy_of_every_type(launch, dtype):
    for n in (1000, 512):
        x, out = whole(n, dtype, 0, 7), blank(n + 9, dtype, 0)
        launch(copy_with_fill, 3, x, out, n, BLOCK=512)
        same(out, [*x, *[1] * 5, *[0] * 4])


@each("block,warps", [(1, 1), (3, 4), (32, 8), (100, 1), (384, 4), (1000, 2), (4096, 16), (8192, 32)])
def test_masked_copy_of_every_size(launch, block, warps):
    n = 2 * block + block // 3
    x, out = whole(n, np.float32, 2, 999), blank(n + 9, np.float32, 0)
    launch(copy_with_fill, tw.cdiv(n + 5, block), x, out, n, BLOCK=block, num_warps=warps)
    same(out, [*x, *[1] * 5, *[0] * 4])


@tw.jit
def copy_matrix(x, out, m, n, x_row, x_column, out_row, out_column, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    inside = (rows < m) & (columns < n)
    value = tl.load(x + rows * x_row + columns * x_column, mask=inside)
    tl.store(out + rows * out_row + columns * out_column, value + 1, mask=inside)


VIEWS = {
    "whole": lambda x: x[:48, :80],
    "transposed": lambda x: x[:80, :48].T,
    "offset": lambda x: x[1:49, 3:83],
    "stepped": lambda x: x[:96:2, :160:2],
}


def strides(x):
    return [stride // x.itemsize for stride in x.strides]


@each(
    "source,sink,dtype,tile",
    [
        ("whole", "whole", np.float16, (32, 64)),
        ("transposed", "whole", np.float32, (32, 32)),
        ("whole", "transposed", np.int8, (64, 16)),
        ("offset", "offset", np.float16, (16, 32)),
        ("stepped", "transposed", np.float64, (8, 8)),
        ("offset", "stepped", np.int32, (5, 24)),
    ],
)
def test_views(launch, source, sink, dtype, tile):
    x, storage = VIEWS[source](whole((96, 160), dtype, 0, 99)), blank((96, 160), dtype)
    want, out = storage.copy(), VIEWS[sink](storage)
    VIEWS[sink](want)[:45, :76] = x[:45, :76] + 1
    grid = tw.cdiv(76, tile[1]), tw.cdiv(45, tile[0])
    launch(copy_matrix, grid, x, out, 45, 76, *strides(x), *strides(out), *tile)
    same(storage, want)


@each("row,column", [(0, 1), (1, 0), (-32, -1), (1, 1)])
def test_strides_of_zero_and_below(launch, row, column):
    x, out = whole(2048, np.float32, 0, 999), blank((16, 32), np.float32)
    launch(copy_matrix, 1, x[1024:], out, 16, 32, row, column, 32, 1, 16, 32)
    same(out, x[1024 + row * np.arange(16)[:, None] + column * np.arange(32)] + 1)


MASKS = {
    "band": lambda r, c, n: (r - c < 3) & (c - r <= n),
    "lower_bounds": lambda r, c, n: (r >= n) & (c > n),
    "either": lambda r, c, n: (r < n) | (c < n),
    "negated": lambda r, c, n: ~((r < n) & (c >= 2 * n)),
    "scaled": lambda r, c, n: (3 * c + 1 < 7 * n) & (n - r > -2),
    "periodic": lambda r, c, n: (c % 3 == 1) & (r != n),
    "scalar": lambda r, c, n: (c < 30) & (n > 5),
}


@tw.jit
def copy_where(x, out, n, MASK: tl.constexpr):
    r, c = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    if MASK == "band":
        mask = (r - c < 3) & (c - r <= n)
    elif MASK == "lower_bounds":
        mask = (r >= n) & (c > n)
    elif MASK == "either":
        mask = (r < n) | (c < n)
    elif MASK == "negated":
        mask = ~((r < n) & (c >= 2 * n))
    elif MASK == "scaled":
        mask = (3 * c + 1 < 7 * n) & (n - r > -2)
    elif MASK == "periodic":
        mask = (c % 3 == 1) & (r != n)
    else:
        mask = (c < 30) & (n > 5)
    put(out, tl.load(x + r * 32 + c, mask=mask, other=r - c))
    tl.store(out + 512 + r * 32 + c, 5, mask=mask)


@each("name", MASKS)
def test_masks(launch, name):
    r, c = np.indices((16, 32))
    for n in (-3, 5, 9, 40):
        x, out, mask = whole((16, 32), np.int32, 100, 999), blank((2, 16, 32), np.int32), MASKS[name](r, c, n)
        launch(copy_where, 1, x, out, n, MASK=name)
        same(out, [np.where(mask, x, r - c), np.where(mask, 5, -99)], n)


@tw.jit
def wrap_around(x, out, first, m, n, M: tl.constexpr, N: tl.constexpr):
    rows, columns = (first + tl.arange(0, M)) % m, (first + tl.arange(0, N)) % n
    put(out, tl.load(x + rows[:, None] * n + columns[None, :]))


@each("first,m,n", [(0, 64, 64), (48, 64, 64), (16, 40, 48), (70, 5, 7)])
def test_indices_that_wrap(launch, first, m, n):
    x, out = whole((m, n), np.float16, 0, 999), blank((32, 32), np.float16)
    launch(wrap_around, 1, x, out, first, m, n, 32, 32)
    same(out, x[np.ix_((first + np.arange(32)) % m, (first + np.arange(32)) % n)])


@tw.jit
def move_rows(x, sources, sinks, out, n, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    source, sink, columns = get(sources, (ROWS, 1)), get(sinks, (ROWS, 1)), tl.arange(0, WIDTH)[None, :]
    value = tl.load(x + source * n + columns, mask=(source >= 0) & (columns < n))
    tl.store(out + sink * n + columns, value, mask=columns < n)


@each("rows,n,index", [(16, 64, np.int32), (8, 50, np.int64), (5, 48, np.int16)])
def test_gathered_and_scattered_rows(launch, rows, n, index):
    x, out = whole((20, n), np.float16, 1, 999), blank((rows, n), np.float16)
    sources, sinks = whole(rows, index, -5, 19), np.random.default_rng(0).permutation(rows).astype(index)
    launch(move_rows, 1, x, sources, sinks, out, n, rows, 64)
    same(out[sinks], np.where(sources[:, None] >= 0, x[sources], 0))


@tw.jit
def sum_blocks(x, out, m, n, row, column, top, PADDING: tl.constexpr):
    block = tl.make_block_ptr(x, (m, n), (row, column), (top, -8), (16, 32), (1, 0))
    total = tl.zeros((16, 32), tl.float32)
    for _ in range(0, n + 8, 32):
        value = tl.load(block, boundary_check=(0, 1), padding_option=PADDING)
        total += tl.where(value == value, value, 100.0)
        block = tl.advance(block, (0, 32))
    tl.store(tl.make_block_ptr(out, (13, 30), (32, 1), (0, 0), (16, 32), (1, 0)), total, boundary_check=(0, 1))


@each("view,top,padding", [("whole", 0, "zero"), ("transposed", 40, "nan"), ("offset", -3, "zero")])
def test_block_pointers(launch, view, top, padding):
    x, out = VIEWS[view](whole((96, 160), np.float32)), blank((16, 32), np.float32)
    launch(sum_blocks, 1, x, out, 48, 80, *strides(x), top, padding)
    padded = np.pad(x, ((16, 16), (8, 8)), constant_values=100 * (padding == "nan"))[16 + top : 32 + top]
    same(out, np.pad(padded.reshape(16, 3, 32).sum(1)[:13, :30], ((0, 3), (0, 2)), constant_values=-99))


@tw.jit
def double_by_descriptor(x, out, planes, m, n, BM: tl.constexpr, BN: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [planes, m, n], [m * n, n, 1], [1, BM, BN])
    sink = tl.make_tensor_descriptor(out, [planes, m + 2, n], [(m + 3) * n, n, 1], [1, BM, BN])
    at = [tl.program_id(2), tl.program_id(0) * BM, tl.program_id(1) * BN]
    sink.store(at, 2 * source.load(at))


@each("dtype,tile", [(np.float16, (16, 64)), (np.int32, (8, 16))])
def test_descriptors(launch, dtype, tile):
    x, out = whole((2, 21, 72), dtype, 1, 99), blank((2, 24, 72), dtype)
    launch(double_by_descriptor, (tw.cdiv(24, tile[0]), tw.cdiv(72, tile[1]), 2), x, out, 2, 21, 72, *tile)
    same(out, np.concatenate([2 * x, np.zeros((2, 2, 72)), np.full((2, 1, 72), -99)], 1))


@tw.jit
def through_a_table(table, a, b, out):
    tl.store(table, a.to(tl.int64))
    tl.store(table + 1, b.to(tl.int64))
    tl.debug_barrier()
    i = tl.arange(0, 64)
    pointers = tl.load(table + i % 2).to(tl.pointer_type(tl.float32))
    put(out, tl.load(pointers + i) + tl.load(tl.where(i < 20, a, b) + i))


def test_pointers_as_data(launch):
    a, b, out, i = whole(64, np.float32, 0, 99), whole(64, np.float32, seed=1), blank(64, np.float32), np.arange(64)
    launch(through_a_table, 1, blank(2, np.int64), a, b, out)
    same(out, np.where(i % 2, b, a) + np.where(i < 20, a, b))


@tw.jit
def bytes_of(x, out):
    put(out, get(x.to(tl.pointer_type(tl.uint8)) + 1, (63,)))


def test_a_pointer_changes_its_type(launch):
    x, out = whole(16, np.int32, -(2**30), 2**30), blank(63, np.uint8)
    launch(bytes_of, 1, x, out)
    same(out, x.view(np.uint8)[1:])


@tw.jit
def reverse_twice(x, out, SHAPE: tl.constexpr, last):
    at = offsets(SHAPE)
    tl.store(out + last - at, tl.load(x + at) + 1)
    tl.store(x + at, 2 * tl.load(out + at))


@each("shape,warps", [((1024,), 4), ((8, 20), 2)])
def test_one_program_sees_its_own_accesses_in_order(launch, shape, warps):
    """There is no `debug_barrier` here, and the second time both arguments are the same array."""
    x, out = whole(shape, np.int32, 0, 999), blank(shape, np.int32)
    want = 2 * (np.flip(x) + 1)
    launch(reverse_twice, 1, x, out, shape, x.size - 1, num_warps=warps)
    same(x, want)
    launch(reverse_twice, 1, x, x, shape, x.size - 1, num_warps=warps)
    same(x, 2 * (np.flip(want) + 1))


@tw.jit
def carry_rows_down(source, sink, rows, N: tl.constexpr):
    i = tl.arange(0, N)
    for row in tl.range(rows, num_stages=3):
        tl.store(sink + row * N + i, tl.load(source + row * N + N - 1 - i) + 1)


def test_each_trip_reads_what_the_last_one_wrote(launch):
    x = whole((7, 256), np.float32, 0, 999)
    want = [x[0, :: (-1) ** row] + row for row in range(7)]
    launch(carry_rows_down, 1, x, x[1:], 6, N=256)
    same(x, want)


@tw.jit
def hinted_copy(x, out, start):
    i = tl.max_contiguous(tl.multiple_of(start + tl.arange(0, 256), 4), 4)
    a = tl.load(x + i, cache_modifier=".cg", eviction_policy="evict_first")
    b = tl.load(x + i, cache_modifier=".ca") + tl.load(x + i, eviction_policy="evict_last")
    tl.store(out + i, a + b + tl.load(x + i, volatile=True), cache_modifier=".cs")


def test_hints_change_nothing(launch):
    x, out = whole(260, np.float32, 0, 999), blank(260, np.float32)
    launch(hinted_copy, 1, x, out, 4)
    same(out, [-99] * 4 + list(4 * x[4:]))


@tw.jit
def name_programs(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    at = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(out + at, x + 100 * y + 10000 * z + 1000000 * tl.num_programs(2))


@each("grid", [(5, 3, 2), (1, 70, 1), (0, 2, 2)])
def test_grids(launch, grid):
    out, (z, y, x) = blank(71, np.int32), np.indices(grid[::-1])
    launch(name_programs, grid, out)
    same(out, [*(x + 100 * y + 10000 * z + 1000000 * grid[2]).ravel(), *[-99] * (71 - x.size)])


@tw.jit
def copy_middles(x, out, low, high):
    flat = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    column = flat % 104
    inside = (column >= low) & (column < high)
    tl.store(out + flat, tl.load(x + flat, mask=inside, other=-1.0), mask=column < high + 1)


@each("low,high", [(3, 101), (18, 21), (8, 96)])
def test_a_range_of_a_folded_index_may_end_within_a_wide_access(launch, low, high):
    x, out, column = whole(2048, np.float16, 0, 9), np.full(2048, -2, np.float16), np.arange(2048) % 104
    launch(copy_middles, 2, x, out, low, high)
    same(out, np.select([column > high, (column >= low) & (column < high)], [-2, x], -1))
