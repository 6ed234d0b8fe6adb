"""What the CPU back end's shortcuts must not get wrong, on every instruction set that this machine can run."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from support.arrays import bfloat16, blank, each, same, whole

import tilewright as tw
import tilewright.language as tl
from tilewright.targets.cpu import machine
from tilewright.targets.cpu.dot import strips

OLDER = [name for name in machine.usable_choices()[:-1] if name in ("sse2", "avx2")]


@pytest.fixture(params=["", *OLDER], ids=lambda name: name or "native")
def run(request, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU_ISA", request.param)
    fresh = {}

    def run(kernel, programs, *args, **options):
        own = fresh.setdefault(kernel, tw.jit(kernel.fn))  # one that has not been compiled for another set
        compiled = own[(programs,)](*args, **options, target="cpu")
        assert compiled.binary.machine == machine.current()
        return compiled

    return run


def fenced(values, at_end=True):
    """A copy that ends, or starts, at a page that may not be touched."""
    page, size = mmap.PAGESIZE, -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        fence = ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(*fence, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
        else:
            assert ctypes.CDLL(None).mprotect(*fence, 0) == 0
    start = page + (size - values.nbytes if at_end else 0)
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


# ---- Masks as loop bounds


@tw.jit(do_not_specialize=["low", "high"])
def window_sum(x, out, total, low, high, STEP: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    inside = (i >= low) & (i < high)
    row = tl.load(x + (i - low) * STEP, mask=inside, other=2)
    tl.store(out + (i - low) * STEP, row + 1, mask=inside)
    tl.store(total, tl.sum(row.to(tl.float32)))


@each("dtype,step", [(np.int8, 1), (np.float16, 1), (np.float32, 1), (np.float64, 1), (np.float32, 2)])
def test_nothing_outside_the_bounds_is_touched(run, dtype, step):
    for low, high in [(0, 200), (0, 1), (0, 97), (3, 5), (5, 150), (64, 128), (199, 200)]:
        for at_end in (False, True):
            values = whole((high - low - 1) * step + 1, dtype)
            x, out, total = fenced(values, at_end), fenced(np.zeros_like(values), at_end), blank(1, np.float32)
            run(window_sum, 1, x, out, total, low, high, step, 200)
            same(out[::step], values[::step] + 1)
            same(total, values[::step].astype(float).sum() + 2 * (200 - high + low))


@tw.jit(do_not_specialize=["n"])
def look_up_padding(codes, table, out, n, far, N: tl.constexpr):
    i = tl.arange(0, N)
    through_fill = tl.load(table + tl.load(codes + i, mask=i < n, other=far))
    nothing = tl.load(tl.broadcast_to(table + far, (N,)), mask=(i < n - N) | (i < n - 2 * N), other=0)
    tl.store(out + i, through_fill + nothing + tl.load(table + tl.where(i < n - N, far, 1)))


def test_addresses_that_no_lane_has_are_not_loaded(run):
    """With no padding the fill value is never an index, and the comparisons never hold."""
    codes, table, out = whole(128, np.int32, 0, 3), fenced(np.arange(4, dtype=np.int32)), blank(128, np.int32)
    run(look_up_padding, 1, codes, table, out, 128, 9, 128)
    same(out, codes + 1)


@tw.jit(do_not_specialize=["start", "n"])
def compare_positions(out, start, n, N: tl.constexpr):
    i = tl.arange(0, N)
    j = start + i
    tl.store(out + i, tl.where(j < n, 1, 0) + tl.where(j <= n, 2, 0) + tl.where(j > n, 4, 0) + tl.where(n <= j, 8, 0))
    tl.store(out + N + i, 1, mask=(j < n) != (start < 0))


def test_comparisons_that_split_the_loop(run):
    for start, n in [(0, 0), (0, 63), (0, 64), (0, 65), (-70, 3), (5, 1000), (2**31 - 40, 2**31 - 20), (2**31 - 9, 0)]:
        out = blank((2, 256), np.int32, 0)
        run(compare_positions, 1, out, start, n, 256)
        j = (start + np.arange(256)).astype(np.int32)
        same(out, [(j < n) + 2 * (j <= n) + 4 * (j > n) + 8 * (j >= n), (j < n) != (start < 0)])


@tw.jit(do_not_specialize=["n"])
def padded_twice(x, out, n, N: tl.constexpr):
    i = tl.arange(0, N)
    grown = tl.exp2(tl.load(x + i, mask=i < n, other=3.0))
    tl.store(out + i, grown + tl.sum(grown) + tl.min(grown) + tl.flip(grown))


@each("size", [128, 100])
def test_padding_of_a_held_tile_keeps_its_value(run, size):
    for n in (0, 1, 37, 64, 99, size):
        x, out = whole(size, np.float32, 4, 6), blank(size, np.float32)
        run(padded_twice, 1, x, out, n, size)
        grown = 2 ** np.where(np.arange(size) < n, x, 3)
        same(out, grown + grown.sum() + grown.min() + grown[::-1])


# ---- Fusion and aliasing


@tw.jit
def increment_overlapping_rows(x, stride, N: tl.constexpr):
    at = x + tl.arange(0, 4)[:, None] * stride + tl.arange(0, N)[None, :]
    tl.store(at, tl.load(at) + 1)


def test_update_in_place_reads_everything_first(run):
    x = np.arange(64 + 3 * 8, dtype=np.int32)
    run(increment_overlapping_rows, 1, x, 8, 64)
    same(x, np.arange(len(x)) + 1)


@tw.jit
def shuffle_carried(x, out, trips, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    a = tl.load(x + at)
    b, c = a + 1, a * 2
    for _ in range(trips):
        a, b, c = b, a + tl.trans(c), tl.trans(c) - 1
    tl.store(out + at, a + 3 * b + 7 * c)


@each("size", [16, 6])
def test_carried_tiles_change_all_at_once(run, size):
    a, out = whole((size, size), np.int32), blank((size, size), np.int32)
    run(shuffle_carried, 1, a, out, 3, size)
    b, c = a + 1, a * 2
    for _ in range(3):
        a, b, c = b, a + c.T, c.T - 1
    same(out, a + 3 * b + 7 * c)


# ---- Addresses that are contiguous only at run time


@tw.jit(do_not_specialize=["start", "period"])
def periodic(x, out, start, period, N: tl.constexpr):
    i = tl.arange(0, N)
    j = start + i
    tl.store(out + i, tl.load(x + j % period + 100 * (j // period)) - 3 * tl.load(x + j // period % 7))


def test_quotients_and_remainders_as_addresses(run):
    x = np.arange(-40_000, 40_000, dtype=np.int32)
    for start, period in [(0, 49), (13, 64), (7, 1), (-100, 49), (0, -49), (5, 1000), (3, 9)]:
        out, j = blank(256, np.int32), start + np.arange(256)
        run(periodic, 1, x[40_000:], out, start, period, 256)
        quotient = np.trunc(j / period).astype(int)
        same(out, np.fmod(j, period) + 100 * quotient - 3 * np.fmod(quotient, 7))


@tw.jit(do_not_specialize=["stride"])
def strided_copy(x, out, stride, n, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i * stride, tl.load(x + i * stride, mask=i < n), mask=i < n)


def test_stride_that_is_known_only_at_run_time(run):
    for stride in (1, 3, -2):
        size, first = 76 * abs(stride) + 1, -76 * min(stride, 0)
        x, out = fenced(whole(size, np.int32), stride > 0), fenced(blank(size, np.int32), stride > 0)
        run(strided_copy, 1, x[first:], out[first:], stride, 77, 128)
        same(out, np.where(np.arange(len(x)) % stride, -99, x))


# ---- Transposition and dot


@tw.jit
def transpose(x, out, rows, columns, R: tl.constexpr, C: tl.constexpr):
    r, c = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    inside = (r < rows) & (c < columns)
    tl.store(out + c * rows + r, tl.load(x + r * columns + c, mask=inside), mask=inside)


@each(
    "dtype,tile",
    [(np.float32, (32, 48)), (np.int8, (32, 32)), (np.bool_, (16, 16)), (np.float64, (16, 24)), (bfloat16, (12, 20))],
)
def test_transposition_in_blocks(run, dtype, tile):
    for shape in (tile, (tile[0] - 3, tile[1] - 5)):
        x, out = fenced(whole(shape, dtype, 0, 1 if dtype is np.bool_ else 99)), blank(shape[::-1], dtype)
        compiled = run(transpose, 1, x, out, *shape, *tile)
        same(out, x.T)
    assert any("transposed in blocks" in remark.text for remark in compiled.remarks)


@tw.jit(do_not_specialize=["m", "n", "k"])
def ragged_product(a, b, out, sums, m, n, k, SUMS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.full((M, N), 1.0, tl.float32)
    for done in range(0, k, K):
        inner = done + tl.arange(0, K)
        left = tl.load(a + i * k + inner[None, :], mask=(i < m) & (inner[None, :] < k), other=0.0)
        right = tl.load(b + inner[:, None] * n + j, mask=(inner[:, None] < k) & (j < n), other=0.0)
        total = tl.dot(left, right, 2 * total)
    tl.store(out + i * n + j, total, mask=(i < m) & (j < n))
    if SUMS:  # now the rows past m count after all
        tl.store(sums + j, tl.sum(total, 0)[None, :], mask=j < n)


@each("with_sums,tile", [(False, (32, 80, 32)), (True, (32, 64, 32)), (False, (7, 19, 9))])
def test_dot_skips_only_padding(run, with_sums, tile):
    for m, n, k in [(*tile[:2], 64), (1, 1, 1), (7, 17, 33), (tile[0] - 1, tile[1] - 2, 70)]:
        a, b = fenced(whole((m, k), np.float32)), fenced(whole((k, n), np.float32, seed=1))
        out, sums = blank((m, n), np.float32), blank(n, np.float32)
        compiled = run(ragged_product, 1, a, b, out, sums, m, n, k, with_sums, *tile)
        want = np.ones((tile[0], n))
        for done in range(0, k, tile[2]):
            want *= 2
            want[:m] += a[:, done : done + tile[2]] @ b[done : done + tile[2]]
        same(out, want[:m])
        if with_sums:
            same(sums, want.sum(0))
    (summary,) = [remark.text for remark in compiled.remarks if remark.topic == "dot"]
    assert f"skips {'' if with_sums else 'rows, '}columns, inner steps" in summary


def test_strips_cover_every_number_of_rows():
    for most in range(1, 9):
        for rows in range(1, 100):
            covered = [
                row + k
                for start, stop, height in strips(rows, most)
                for row in range(start, stop, height)
                for k in range(height)
            ]
            assert covered == list(range(rows)) and all(height <= most for _, _, height in strips(rows, most))


# ---- Arithmetic, atomics and large outputs


@tw.jit
def exponentials(x, out, n, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, tl.exp(tl.load(x + i)))
    tl.store(out + n + i, tl.exp2(tl.load(x + i)))


def test_exponentials_over_the_whole_range(run):
    every_kind = np.arange(0, 1 << 32, 1 << 16, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate([every_kind, np.linspace(-152, 130, 1 << 18, dtype=np.float32)])
    out = blank((2, len(x)), np.float32)
    run(exponentials, len(x) // 1024, x, out, len(x), 1024)
    with np.errstate(all="ignore"):
        exact = np.stack([np.exp(x.astype(float)), np.exp2(x.astype(float))])
        nearest = exact.astype(np.float32)
    ordinary = np.isfinite(nearest)
    same(out[~ordinary], nearest[~ordinary])
    assert (abs(out[ordinary] - exact[ordinary]) / np.spacing(nearest[ordinary]).astype(float)).max() < 1.5


@tw.jit
def add_to_neighbours(totals, olds, n, N: tl.constexpr):
    i = tl.arange(0, N)
    old = tl.atomic_add(totals + tl.program_id(0) % 3 + i, tl.full((N,), 1, totals.dtype.element_ty), mask=i < n)
    tl.store(olds + tl.program_id(0) * N + i, old)


@each("dtype", [np.float32, np.float16, np.int64])
def test_atomic_additions_of_different_widths_meet(run, dtype):
    """Only the programs whose addresses are aligned add several elements at once."""
    totals, olds = fenced(np.zeros(64, dtype)), blank((600, 64), dtype)
    run(add_to_neighbours, 600, totals, olds, 62, 64)
    same(totals, [200, 400, *[600] * 60, 400, 200])
    same(np.sort(np.concatenate([olds[shift::3, 20 - shift] for shift in range(3)])), np.arange(600))


@tw.jit
def count_up(out, n, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, i, mask=i < n)


def test_output_larger_than_the_caches(run):
    storage = np.zeros(9 << 20, np.int32)
    aligned = -storage.ctypes.data % 64 // 4
    for start in (aligned, aligned + 4):
        out = storage[start : start + (9 << 20) - 101]
        run(count_up, tw.cdiv(len(out), 1024), out, len(out), 1024)
        assert np.array_equal(out, np.arange(len(out), dtype=np.int32))
    assert not storage[start + len(out) :].any()


# ---- Scatter-adds


def has_remark(compiled, words):
    return any(words in str(remark) for remark in compiled.remarks)


@tw.jit
def scatter_rows(out, index, values, n, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)
    place = tl.load(index + row, row < n) * WIDTH + column
    tl.atomic_add(out + place, tl.load(values + row * WIDTH + column, row < n), row < n)


@pytest.mark.parametrize(
    "dtype, width", [(np.float32, 1), (np.int64, 1), (np.float32, 8), (np.float64, 3), (np.int32, 4), (np.float32, 19)]
)
def test_scatter_adds_inside_and_beyond_the_window(run, dtype, width):
    """The array ends at a fence, and starts at no multiple of 16 bytes where it can."""
    random, n = np.random.default_rng(0), 40_001
    values = random.integers(-3, 4, (n, width)).astype(dtype)
    for bins, far_share in (1, 0), (101, 0), (300_001, 0.01), (300_001, 1):
        index = np.where(random.random(n) < far_share, random.integers(bins, size=n), np.arange(n) % min(bins, 101))
        expected = np.ones((bins, width), dtype)
        out = fenced(expected)
        np.add.at(expected, index, values)
        compiled = run(scatter_rows, -(-n // 256), out, index, values, n, 256, width)
        assert np.array_equal(out, expected) and has_remark(compiled, "sums its additions")


def test_what_a_scatter_add_does_not_reach_keeps_its_bits(run):
    signalling_nan, index = 0x7F800001, np.arange(0, 64, 2)
    out = np.full(64, signalling_nan, np.uint32).view(np.float32)
    out[index] = -0.0
    run(scatter_rows, 1, out, np.tile(index, 8), np.tile(np.float32([-0.0, 1.0]), 128), 256, 256, 1)
    assert (out[1::2].view(np.uint32) == signalling_nan).all() and np.signbit(out[::4]).all() and (out[2::4] == 8).all()


@tw.jit
def scatter_some(out, index, values, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    value = tl.load(values + i)
    tl.atomic_add(out + tl.load(index + i), value, value > 0)


def test_masked_lanes_of_a_scatter_add_may_point_anywhere(run):
    """Indices that count up make rows at every alignment. The last ones run past the fence, masked off."""
    random, n = np.random.default_rng(0), 64 * 43
    for bins in 5, 200, 100_003:
        for index in random.integers(bins, size=n), np.arange(n) + max(bins - n + 9, 0):
            values = np.where(index < bins, random.integers(-1, 4, n), -1).astype(np.float32)
            index = np.where((values > 0) | (random.random(n) < 0.9), index, -(1 << 40))
            out = fenced(np.zeros(bins, np.float32))
            run(scatter_some, 64, out, index, values, 43)
            same(out, np.bincount(index[values > 0], values[values > 0], bins))


@tw.jit
def watched_sums(out, other, HOW: tl.constexpr):
    i = tl.arange(0, 64)
    old = tl.atomic_add(out + i % 4, 1, sem="release" if HOW == "ordered" else None)
    if HOW == "result":
        tl.store(other + i, old)
    if HOW == "load":
        tl.store(other + i, tl.load(out + i % 4))
    if HOW == "signal":
        tl.atomic_add(other + i, 1)


@pytest.mark.parametrize("how", ["ordered", "result", "load", "signal"])
def test_sums_that_something_could_watch_are_made_at_once(how):
    out, other = np.zeros(4, np.int32), np.zeros(64, np.int32)
    assert not has_remark(watched_sums[(1,)](out, other, how, target="cpu"), "sums its additions")
    assert (out == 16).all() and other.max() == {"ordered": 0, "result": 15, "load": 16, "signal": 1}[how]


# ---- Interleaved stores


@tw.jit
def store_halves(out, x, stride, rows, n, FIRST: tl.constexpr, PEEKS: tl.constexpr):
    row, i = tl.arange(0, 4)[:, None], tl.arange(0, 64)
    live = (row < rows) & (i >= 3) & (i < n)
    values = tl.load(x + row * 64 + i)
    tl.store(out + row * stride + 2 * i + FIRST, values, live)
    if PEEKS:
        values = tl.load(out + row * stride + 2 * i + FIRST, live)
    tl.store(out + row * stride + (2 * i + 1 - FIRST), -values, live)


@pytest.mark.parametrize("first, stride, peeks", [(0, 96, False), (1, 96, False), (0, 96, True), (0, 87, False)])
def test_the_halves_of_interleaved_pairs_are_stored_together_where_that_is_the_same(run, first, stride, peeks):
    x, expected = np.arange(1, 257, dtype=np.float32).reshape(4, 64), np.zeros(2 * stride + 90, np.float32)
    out = fenced(expected)
    for half, values in (first, x), (1 - first, -x):
        for row in range(3):
            expected[row * stride + half + 6 : row * stride + 90 : 2] = values[row, 3:45]
    compiled = run(store_halves, 1, out, x, stride, 3, 45, first, peeks)
    assert np.array_equal(out, expected)
    assert has_remark(compiled, "fills its gaps") == (stride % 2 == 0 and not peeks)


# ---- Products of bytes


@tw.jit
def byte_product(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TURNED: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N), tl.arange(0, K)
    right = tl.load(b + n[:, None] * K + k).T if TURNED else tl.load(b + k[:, None] * N + n)
    tl.store(out + m * N + n, tl.dot(tl.load(a + m * K + k), right, tl.load(out + m * N + n)))


@pytest.mark.parametrize("dtype, turned, depth", [(np.int8, False, 2048), (np.uint8, True, 40), (np.int8, True, 7)])
def test_products_of_extreme_bytes_are_exact_and_wrap(run, dtype, turned, depth):
    info, random = np.iinfo(dtype), np.random.default_rng(0)
    a, b = (random.choice([info.min, info.max, 1], shape).astype(dtype) for shape in [(7, depth), (depth, 20)])
    a[0], b[:, 0] = (max(info.min, info.max, key=abs),) * 2
    out = np.full((7, 20), 2**31 - 5, np.int32)
    expected = (out + a.astype(np.int64) @ b).astype(np.int32)
    run(byte_product, 1, a, np.ascontiguousarray(b.T if turned else b), out, 7, 20, depth, turned)
    assert np.array_equal(out, expected)
