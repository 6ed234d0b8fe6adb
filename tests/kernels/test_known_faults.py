"""Kinds of fault that users of tile-language compilers have really met, one small kernel each.

The 64-bit offset case reserves 2 GiB, but touches only a few pages of it.
"""

import numpy as np
from support.arrays import bfloat16, blank, each, float8_e4m3fn, float8_e5m2, same, whole, wide

import tilewright as tw
import tilewright.language as tl

# ---- Software pipelining ----


@tw.jit
def padded_matmul(a, b, out, depth, T: tl.constexpr, STEP: tl.constexpr):
    t = tl.arange(0, T)
    acc = tl.zeros((T, T), tl.float32)
    for start in range(0, depth, STEP):
        k = start + tl.arange(0, STEP)
        lhs = tl.load(a + t[:, None] * depth + k[None, :], mask=k[None, :] < depth, other=2.0)
        rhs = tl.load(b + k[:, None] * T + t[None, :], mask=k[:, None] < depth, other=-3.0)
        acc = tl.dot(lhs, rhs, acc)
    tl.store(out + t[:, None] * T + t[None, :], acc)


@each("depth,stages", [(80, 1), (80, 3), (75, 4)])
def test_pipelined_load_keeps_nonzero_fill(launch, depth, stages):
    """Pipelining: a prefetched masked load fills with zero in place of its `other` value."""
    a, b = whole((64, depth), np.float16), whole((depth, 64), np.float16, seed=1)
    out = blank((64, 64), np.float32)
    launch(padded_matmul, 1, a, b, out, depth, T=64, STEP=32, num_stages=stages)
    same(out, wide(a) @ wide(b) - 6.0 * (-depth % 32))


@tw.jit
def paged_matmul(a, pages, table, counts, out, SLOTS: tl.constexpr, T: tl.constexpr):
    job = tl.program_id(0)
    tile = tl.arange(0, T)[:, None] * T + tl.arange(0, T)[None, :]
    lhs = tl.load(a + tile)
    acc = tl.full((T, T), 7.0, tl.float32)
    for slot in range(tl.load(counts + job)):
        page = tl.load(table + job * SLOTS + slot)
        acc = tl.dot(lhs, tl.load(pages + page * T * T + tile), acc)
    tl.store(out + job * T * T + tile, acc)


@each("stages", [2, 5])
def test_pipelined_loop_shorter_than_its_prologue(launch, stages):
    """Pipelining: with zero or few trips, the prefetch follows table entries the loop never reaches."""
    counts = [0, 1, 2, 3, 7]
    a, pages = whole((32, 32), np.float16), whole((9, 32, 32), np.float16, seed=1)
    table = whole((5, 8), np.int64, 0, 8, seed=2)
    want = np.stack([7 + wide(a) @ wide(pages[table[j, :n]]).sum(0) for j, n in enumerate(counts)])
    for j, n in enumerate(counts):
        table[j, n:] = 1 << 34
    out = blank((5, 32, 32), np.float32)
    launch(paged_matmul, 5, a, pages, table, np.int32(counts), out, SLOTS=8, T=32, num_stages=stages)
    same(out, want)


@tw.jit
def sliding_taps(x, w, out, rows, taps, lead, R: tl.constexpr, C: tl.constexpr):
    r, c = tl.arange(0, R), tl.arange(0, C)
    acc = tl.zeros((R, C), tl.float32)
    for tap in range(taps):
        src = r + tap - lead
        inside = (src >= 0) & (src < rows)
        window = tl.load(x + src[:, None] * C + c[None, :], mask=inside[:, None], other=0.0)
        acc += tl.dot(window, tl.load(w + tap * C * C + c[:, None] * C + c[None, :]))
    tl.store(out + r[:, None] * C + c[None, :], acc, mask=r[:, None] < rows)


@each("stages", [2, 4])
def test_pipelined_mask_changes_every_trip(launch, stages):
    """Pipelining: a prefetched load is paired with the mask of a different trip."""
    x, w = whole((61, 32), np.float16), whole((7, 32, 32), np.float16, seed=1)
    fenced = blank((77, 32), np.float16, float("nan"))
    fenced[8:69] = x
    out = blank((61, 32), np.float32)
    launch(sliding_taps, 1, fenced[8:], w, out, 61, 7, 4, R=64, C=32, num_stages=stages)
    padded = np.pad(wide(x), ((4, 2), (0, 0)))
    same(out, sum(padded[tap : tap + 61] @ wide(w[tap]) for tap in range(7)))


# ---- Control flow ----


@tw.jit
def fold_downwards(x, bounds, out, N: tl.constexpr):
    job = tl.program_id(0)
    lane = tl.arange(0, N)
    acc = tl.full((N,), 1, tl.int32)
    for row in range(tl.load(bounds + 2 * job), tl.load(bounds + 2 * job + 1), -3):
        acc = acc * 5 + tl.load(x + row * N + lane) + row
    tl.store(out + job * N + lane, acc)


def test_loop_counts_down(launch):
    """Control flow: a loop with a negative step visits the wrong indices or the wrong order."""
    bounds = [(15, -1), (14, 2), (13, 3), (4, 4), (2, 9), (0, -1)]
    x, out = whole((16, 32), np.int32), blank((6, 32), np.int32)
    launch(fold_downwards, 6, x, np.int32(bounds), out, N=32)
    want = np.ones((6, 32), np.int32)
    for job, (first, stop) in enumerate(bounds):
        for row in range(first, stop, -3):
            want[job] = want[job] * 5 + x[row] + row
    same(out, want)


# ---- Contiguity and alignment ----


@tw.jit
def signed_buckets(x, by_quotient, by_remainder, masked, N: tl.constexpr):
    i = tl.arange(0, N)
    centred = i - N // 2
    tl.store(by_quotient + i, tl.load(x + 32 + centred // 16))
    tl.store(by_remainder + i, tl.load(x + 32 + centred % 16))
    tl.store(masked + i, tl.load(x + i, mask=centred // 16 == -2, other=-1))


def test_runs_that_cross_zero_are_not_uniform(launch):
    """Vectorisation: `//` and `%` of a run of negative indices are taken to be constant or contiguous."""
    x = np.arange(100, 612, dtype=np.int32)
    outs = [blank(512, np.int32) for _ in range(3)]
    launch(signed_buckets, 1, x, *outs, N=512, num_warps=2)
    centred = np.arange(512) - 256
    quotient = np.trunc(centred / 16).astype(int)
    same(outs[0], x[32 + quotient])
    same(outs[1], x[32 + np.fmod(centred, 16)])
    same(outs[2], np.where(quotient == -2, x, -1))


@tw.jit
def copy_prefix(src, dst, count, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(dst + i, tl.load(src + i, mask=i < count) + 1, mask=i < count)


@each("dtype", [np.int8, np.float32])
def test_ragged_and_offset_views_after_an_aligned_launch(launch, dtype):
    """Vectorisation: wide accesses spill past the mask, or aligned code is reused for an offset view."""
    x = whole(1040, dtype, 0, 50)
    for src_at, dst_at, count in [(0, 0, 1024), (0, 0, 1), (0, 0, 1019), (1, 0, 1024), (0, 3, 1008)]:
        out = blank(1040, dtype)
        launch(copy_prefix, 1, x[src_at:], out[dst_at:], count, N=1024)
        want = np.full((1040,), -99, dtype=dtype)
        want[dst_at : dst_at + count] = x[src_at : src_at + count] + 1
        same(out, want)


# ---- Layout conversions ----


@tw.jit
def product_as_bytes(a, b, plain, turned, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    lhs = tl.load(a + m[:, None] * K + k[None, :])
    rhs = tl.load(b + k[:, None] * N + n[None, :])
    narrow = tl.dot(lhs, rhs).to(tl.int8)
    tl.store(plain + m[:, None] * N + n[None, :], narrow)
    tl.store(turned + n[:, None] * M + m[None, :], tl.trans(narrow))


@each("m,n,warps", [(16, 16, 1), (64, 32, 4)])
def test_byte_tile_leaves_a_dot_in_two_orders(launch, m, n, warps):
    """Layout conversion: one-byte elements are shuffled when a dot result changes layout."""
    a, b = whole((m, 16), np.float16, -2, 2), whole((16, n), np.float16, seed=1)
    plain, turned = blank((m, n), np.int8), blank((n, m), np.int8)
    launch(product_as_bytes, 1, a, b, plain, turned, M=m, N=n, K=16, num_warps=warps)
    same(plain, wide(a) @ wide(b))
    same(turned, (wide(a) @ wide(b)).T)


# ---- Dot ----


@tw.jit
def two_layers(x, w1, w2, hidden, out, T: tl.constexpr, WIDE: tl.constexpr):
    t, u = tl.arange(0, T), tl.arange(0, WIDE)
    square = t[:, None] * T + t[None, :]
    wide = t[:, None] * WIDE + u[None, :]
    h = tl.maximum(tl.dot(tl.load(x + square), tl.load(w1 + square)), 0.0)
    tl.store(hidden + square, h)
    tl.store(out + wide, tl.dot(h.to(tl.float16), tl.load(w2 + wide)))


@each("warps", [1, 4, 8])
def test_chained_dots_on_the_smallest_tile(launch, warps):
    """Dot: a 16x16 result feeds a second dot wrongly when there are more warps than tiles."""
    x, w1 = whole((16, 16), np.float16), whole((16, 16), np.float16, seed=1)
    w2 = whole((16, 32), np.float16, seed=2)
    hidden, out = blank((16, 16), np.float32), blank((16, 32), np.float32)
    launch(two_layers, 1, x, w1, w2, hidden, out, T=16, WIDE=32, num_warps=warps)
    h = np.maximum(wide(x) @ wide(w1), 0)
    same(hidden, h)
    same(out, h @ wide(w2))


@tw.jit
def complex_real_part(a, b, out, halfway, steps, T: tl.constexpr):
    tile = tl.arange(0, T)[:, None] * T + tl.arange(0, T)[None, :]
    acc = tl.zeros((T, T), tl.float32)
    seen = tl.zeros((T, T), tl.float32)
    for s in range(steps):
        real, imag = 2 * s * T * T + tile, (2 * s + 1) * T * T + tile
        acc = tl.dot(tl.load(a + real), tl.load(b + real), acc)
        seen += acc
        acc = tl.dot(-tl.load(a + imag), tl.load(b + imag), acc)
    tl.store(out + tile, acc)
    tl.store(halfway + tile, seen)


def test_two_dots_share_one_accumulator(launch):
    """Dot: two dots per trip through one accumulator lose a term, or it is read before it is ready."""
    a, b = whole((3, 2, 64, 64), np.float16), whole((3, 2, 64, 64), np.float16, seed=1)
    out, halfway = blank((64, 64), np.float32), blank((64, 64), np.float32)
    launch(complex_real_part, 1, a, b, out, halfway, 3, T=64, num_stages=2)
    terms = (wide(a) @ wide(b)) * np.array([1.0, -1.0])[:, None, None]
    running = terms.reshape(6, 64, 64).cumsum(0)
    same(out, running[-1])
    same(halfway, running[0::2].sum(0))


# ---- Small tiles with many warps ----


@tw.jit
def column_stats(x, tops, totals, N: tl.constexpr):
    job = tl.program_id(0)
    column = tl.load(x + job * N + tl.arange(0, N)[:, None])
    slot = job + tl.arange(0, 1)
    tl.store(tops + slot, tl.max(column, axis=0))
    tl.store(totals + slot, tl.sum(column, axis=0))


@each("n,warps", [(1, 4), (4, 8), (16, 1), (64, 16)])
def test_tile_with_fewer_elements_than_threads(launch, n, warps):
    """Small tiles: spare threads add duplicates, zeros or a neighbour's data to a reduction."""
    x = -np.arange(6 * n, 0, -1, dtype=np.float32).reshape(6, n)
    tops, totals = blank(5, np.float32), blank(5, np.float32)
    launch(column_stats, 5, x, tops, totals, N=n, num_warps=warps)
    same(tops, x[:5].max(1))
    same(totals, x[:5].sum(1))


@tw.jit
def pick_from_rows(palette, picks, out, ROWS: tl.constexpr, HAVE: tl.constexpr, WANT: tl.constexpr):
    r = tl.arange(0, ROWS)[:, None]
    source = tl.load(palette + r * HAVE + tl.arange(0, HAVE)[None, :])
    at = r * WANT + tl.arange(0, WANT)[None, :]
    tl.store(out + at, tl.gather(source, tl.load(picks + at), axis=1))


@each("rows,have,want,warps", [(4, 4, 16, 4), (2, 64, 4, 8)])
def test_gather_within_a_tiny_tile(launch, rows, have, want, warps):
    """Small tiles: `tl.gather` breaks when the source tile is too small to spread over the warps."""
    palette = np.arange(rows * have, dtype=np.float32).reshape(rows, have)
    picks, out = whole((rows, want), np.int32, 0, have - 1), blank((rows, want), np.float32)
    launch(pick_from_rows, 1, palette, picks, out, ROWS=rows, HAVE=have, WANT=want, num_warps=warps)
    same(out, np.take_along_axis(palette, picks, 1))


# ---- Reductions and scans ----


@tw.jit
def reduce_box(x, over_last_two, over_first, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    a, b, c = tl.arange(0, A), tl.arange(0, B), tl.arange(0, C)
    box = tl.load(x + (a[:, None, None] * B + b[None, :, None]) * C + c[None, None, :])
    tl.store(over_last_two + a, tl.sum(tl.sum(box, axis=2), axis=1))
    tl.store(over_first + b[:, None] * C + c[None, :], tl.sum(box, axis=0))


@each("shape,warps", [((2, 4, 16), 1), ((4, 2, 32), 4), ((8, 8, 2), 8)])
def test_successive_reductions_of_a_3d_tile(launch, shape, warps):
    """Reduction: lanes of a different axis are combined when one warp spans three dimensions."""
    x = whole(shape, np.float32, -50, 50)
    last_two, first = blank(shape[0], np.float32), blank(shape[1:], np.float32)
    launch(reduce_box, 1, x, last_two, first, *shape, num_warps=warps)
    same(last_two, x.sum((1, 2)))
    same(first, x.sum(0))


@tw.jit
def restart_or_add(left_sum, left_flag, right_sum, right_flag):
    return tl.where(right_flag != 0, right_sum, left_sum + right_sum), left_flag | right_flag


@tw.jit
def segment_sums(x, flags, out, N: tl.constexpr):
    i = tl.arange(0, N)
    sums, _ = tl.associative_scan((tl.load(x + i), tl.load(flags + i)), 0, restart_or_add)
    tl.store(out + i, sums)


@each("n,warps", [(8, 4), (512, 4)])
def test_scan_keeps_operand_order(launch, n, warps):
    """Scan: the operands of an associative but not commutative function are swapped between threads."""
    x, flags = whole(n, np.int32, 1, 9), np.zeros(n, dtype=np.int32)
    flags[[i for i in (3, 6, 37, 128, 131, 420) if i < n]] = 1
    out = blank(n, np.int32)
    launch(segment_sums, 1, x, flags, out, N=n, num_warps=warps)
    pieces = np.split(x, np.flatnonzero(flags))
    same(out, np.concatenate([piece.cumsum() for piece in pieces]))


# ---- Atomics ----


@tw.jit
def claim_rows(counter, out, CLAIM: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.atomic_add(counter + tl.arange(0, CLAIM), 1) * CLAIM + tl.arange(0, CLAIM)
    cols = tl.arange(0, WIDTH)
    tl.store(out + rows[:, None] * WIDTH + cols[None, :], rows[:, None] * 1000 + cols[None, :])


@each("claim,warps", [(1, 4), (2, 8)])
def test_atomic_result_reaches_every_thread(launch, claim, warps):
    """Atomics: on a replicated element the update repeats, or only one thread gets the old value."""
    counter, out = blank(claim, np.int32, 0), blank((6 * claim, 256), np.int32)
    launch(claim_rows, 6, counter, out, CLAIM=claim, WIDTH=256, num_warps=warps)
    same(counter, [6] * claim)
    same(out, np.arange(6 * claim)[:, None] * 1000 + np.arange(256))


@tw.jit
def running_extremes(x, highs, lows, N: tl.constexpr):
    i = tl.arange(0, N)
    value = tl.load(x + tl.program_id(0) * N + i)
    tl.atomic_max(highs + i, value)
    tl.atomic_min(lows + i, value)


def test_float_atomic_extremes_with_signs(launch):
    """Atomics: float max and min built on integer compares misorder negatives and minus zero."""
    inf = float("inf")
    x = np.array(
        [
            [-0.0, -0.0, -1.5, 2.0, -inf, 0.0, -7.0, -1e-30],
            [-3.0, 4.0, -2.5, -2.0, -9.0, -1.0, inf, 1e-30],
            [-8.0, 1.0, -0.5, 0.5, -4.0, -2.0, -0.0, -1e30],
        ],
        np.float32,
    )
    highs, lows = blank(8, np.float32, -inf), blank(8, np.float32, inf)
    launch(running_extremes, 3, x, highs, lows, N=8)
    same(highs, x.max(0))
    same(lows, x.min(0))


# ---- Order of loads and stores within one program ----


@tw.jit
def through_scratch(x, scratch, out, rounds, T: tl.constexpr):
    r, c = tl.arange(0, T)[:, None], tl.arange(0, T)[None, :]
    value = tl.load(x + r * T + c)
    for _ in range(rounds):
        tl.store(scratch + r * T + c, value)
        tl.debug_barrier()
        value = 2 * value + tl.load(scratch + (T - 1 - c) * T + r)
        tl.debug_barrier()
    tl.store(out + r * T + c, value)


@each("warps", [1, 8])
def test_load_after_barrier_sees_the_whole_store(launch, warps):
    """Memory order: a load behind a barrier is hoisted or fused with the store, and reads stale data."""
    x, out = whole((32, 32), np.int32), blank((32, 32), np.int32)
    launch(through_scratch, 1, x, blank((32, 32), np.int32), out, 3, T=32, num_warps=warps)
    for _ in range(3):
        x = 2 * x + x[::-1].T
    same(out, x)


@tw.jit
def shift_right(src, dst, N: tl.constexpr):
    i = tl.arange(0, N)
    moved = tl.load(src + i - 1, mask=i > 0, other=-5)
    tl.debug_barrier()
    tl.store(dst + i, moved)


def test_input_and_output_are_the_same_tensor(launch):
    """Memory order: two pointer arguments are assumed not to overlap, so a store overtakes a load."""
    x = np.arange(1024, dtype=np.int32)
    buffer = x.copy()
    launch(shift_right, 1, buffer, buffer, N=1024)
    same(buffer, np.concatenate([[-5], x[:-1]]))


# ---- Width and sign of offsets ----


@tw.jit
def read_far_rows(x, out, stride, total, N: tl.constexpr):
    row = tl.program_id(0)
    at = row.to(tl.int64) * stride + tl.arange(0, N)
    tl.store(out + row * N + tl.arange(0, N), tl.load(x + at, mask=at < total, other=-1))


def test_offsets_past_two_to_the_31(launch):
    """Offset width: a 64-bit offset or size argument is narrowed to 32 bits."""
    stride, total = 2**30 + 16, 2**31 + 32 + 50
    x = np.empty(total, dtype=np.int8)
    want = whole((3, 64), np.int8, 1, 100)
    want[2, 50:] = -1
    for row in range(3):
        piece = x[row * stride : row * stride + 64]
        piece[:] = want[row, : len(piece)]
    out = blank((3, 64), np.int8)
    launch(read_far_rows, 3, x, out, stride, total, N=64)
    same(out, want)


@tw.jit
def look_up(table, codes, out, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.load(table + tl.load(codes + i)))


@each("dtype,lowest", [(np.uint8, 0), (np.int8, -128)])
def test_byte_offsets_extend_by_their_own_sign(launch, dtype, lowest):
    """Offset width: an unsigned byte added to a pointer is sign-extended, or a signed one is not."""
    table = np.arange(512, dtype=np.float32)
    codes, out = np.arange(lowest, lowest + 256)[::-1], blank(256, np.float32)
    launch(look_up, 1, table[128:], codes.astype(dtype), out, N=256)
    same(out, table[128 + codes])


# ---- Division and remainder ----


@tw.jit
def divide_signed(x, y, out, N: tl.constexpr):
    i = tl.arange(0, N)
    top, bottom = tl.load(x + i), tl.load(y + i)
    tl.store(out + i, top // bottom)
    tl.store(out + N + i, top % bottom)
    tl.store(out + 2 * N + i, top // 8)
    tl.store(out + 3 * N + i, top % 8)
    tl.store(out + 4 * N + i, top >> 3)


@each("dtype", [np.int8, np.int32, np.int64])
def test_tensor_division_rounds_towards_zero(launch, dtype):
    """Division: negative operands are floored, or a power-of-two divisor becomes a bare shift."""
    x, y = np.arange(-32, 32, dtype=dtype), np.array([3, -3, 7, -2] * 16, dtype=dtype)
    out = blank((5, 64), dtype)
    launch(divide_signed, 1, x, y, out, N=64)
    same(out, np.stack([np.trunc(x / y), np.fmod(x, y), np.trunc(x / 8), np.fmod(x, 8), x >> 3]))


@tw.jit
def digit_sum(x, base, out, count, N: tl.constexpr):
    i = tl.arange(0, N)
    live = i < count
    value, radix = tl.load(x + i, mask=live), tl.load(base + i, mask=live)
    tl.store(out + i, value // radix + value % radix, mask=live)


def test_masked_off_lanes_do_not_trap_in_division(launch):
    """Division: the unspecified divisor of a masked-off lane traps or spoils the live lanes."""
    x, base = whole(21, np.int32, 0, 999), whole(21, np.int32, 2, 16, seed=1)
    out = blank(21, np.int32)
    launch(digit_sum, 1, x, base, out, 21, N=64)
    same(out, x // base + x % base)


# ---- Narrow floats ----


@tw.jit
def convert(src, dst, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(dst + i, tl.load(src + i).to(dst.dtype.element_ty))


@each("wider", [bfloat16, np.float32])
@each("narrow", [float8_e5m2, float8_e4m3fn])
def test_every_fp8_code_widens_exactly(launch, narrow, wider):
    """Conversion: fp8 subnormals, infinities or NaNs widen to the wrong ordinary number."""
    codes, out = np.arange(256, dtype=np.uint8), blank(256, wider)
    launch(convert, 1, codes.view(narrow), out, N=256)
    same(out, codes.view(narrow).astype(np.float32))


def test_bfloat16_rounds_to_nearest_even(launch):
    """Conversion: float32 to bfloat16 truncates, breaks ties upwards, or turns a NaN into a number."""
    high = np.array([0x3F80, 0x3F81, 0xC2FF, 0x3FFF, 0x7F7F, 0x0080, 0x7F80, 0x7FFF], dtype=np.uint32)
    low = np.array([0, 1, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xC000, 0xFFFF], dtype=np.uint32)
    x = ((high[:, None] << 16) | low).view(np.float32).ravel()
    narrow, back = blank(64, bfloat16), blank(64, np.float32)
    launch(convert, 1, x, narrow, N=64)
    launch(convert, 1, narrow, back, N=64)
    same(narrow, x)
    same(back, narrow)


# ---- Booleans ----


@tw.jit
def combine_flags(flags, x, out, count, N: tl.constexpr):
    i = tl.arange(0, N)
    flag = tl.load(flags + i, mask=i < count, other=True)
    tl.store(out + i, flag & (tl.load(x + i) > 0), mask=i != 5)


def test_bool_tensors_hold_one_byte_of_zero_or_one(launch):
    """Booleans: true is stored as 255 or as a packed bit, or a masked bool load loses its fill."""
    flags, x = whole(100, np.bool_, 0, 1), whole(128, np.int32, seed=1)
    raw = blank(136, np.uint8, 9)
    launch(combine_flags, 1, flags, x, raw.view(np.bool_), 100, N=128)
    want = np.full((136,), 9, dtype=np.uint8)
    want[:128] = np.concatenate([flags, np.ones(28, dtype=np.bool_)]) & (x > 0)
    want[5] = 9
    same(raw, want)
