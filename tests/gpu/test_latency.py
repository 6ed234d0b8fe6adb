"""What is kept off the critical path of loops in which each iteration needs the one before, and of small programs."""

import re

import numpy as np
import pytest
from support.arrays import each, same, whole

import tilewright as tw
import tilewright.language as tl


def run(kernel, grid, *args, **options):
    return kernel[grid](*args, target="sim:sm_90", keep_stages=True, **options)


def loop_of(compiled):
    """The mnemonics in the body of the consumer's last loop."""
    body = compiled.asm["stage:final"].rpartition("= for ")[2].partition("yield")[0]
    return re.findall(r"^ +(?:%[^=\n]*= )?(\w+(?: drain=True)?)", body, re.MULTILINE)


@tw.jit
def delta_rule(k, w, u, states, fresh, chunks):
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :]
    square = i * 128 + tl.arange(0, 64)[None, :]
    upper, lower = tl.zeros((64, 32), tl.float32), tl.zeros((64, 32), tl.float32)
    for t in range(chunks):
        tl.store(states + t * 4096 + i * 32 + j, upper.to(tl.float16))
        tl.store(states + t * 4096 + 2048 + i * 32 + j, lower.to(tl.float16))
        v = tl.dot(tl.load(w + t * 8192 + square), upper.to(tl.float16))
        v += tl.dot(tl.load(w + t * 8192 + 64 + square), lower.to(tl.float16))
        v = tl.clamp(tl.load(u + t * 2048 + i * 32 + j) - v, -1, 1).to(tl.float16)
        tl.store(fresh + t * 2048 + i * 32 + j, v)
        upper += tl.dot(tl.load(k + t * 8192 + square).T, v)
        lower += tl.dot(tl.load(k + t * 8192 + 64 + square).T, v)


@each("schedule", ["warp_specialize=yes", "warp_specialize=no"])
def test_a_recurrence_stores_beside_its_products(schedule):
    k, w, u = (whole((5, 64, width), np.float16, seed=seed) for seed, width in enumerate((128, 128, 32)))
    states, fresh, state = np.zeros((5, 128, 32), np.float16), np.zeros_like(u), np.zeros((128, 32), np.float32)
    compiled = run(delta_rule, (1,), k, w, u, states, fresh, 5, schedule=schedule)
    for t in range(5):
        same(states[t], state.astype(np.float16))
        same(fresh[t], np.clip(u[t] - w[t] @ state, -1, 1).astype(np.float16))
        state += k[t].T.astype(np.float32) @ fresh[t]
    ops = loop_of(compiled)
    store = "copy_out" if compiled.schedule.warp_specialize else "box_store"
    products = [op for op in ops if op in ("mma", "mma_wait", store)]
    assert products == ["mma", "mma", store, store, "mma_wait", "mma", "mma", store, "mma_wait"]
    if compiled.schedule.warp_specialize:
        assert (ops.count("wait"), ops.count("sync"), ops.count("sync drain=True")) == (1, 2, 0)


@tw.jit
def stores_then_loops(x, states, n):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    state = tl.zeros((64, 64), tl.float32)
    for t in range(n):
        tl.store(states + t * 4096 + at, state)
        for inner in range(n):
            state += tl.dot(tl.load(x + inner * 4096 + at), tl.load(x + t * 4096 + at))


def test_an_inner_loop_does_not_hide_that_stores_move_on():
    x, states = whole((3, 64, 64), np.float16), np.zeros((3, 64, 64), np.float32)
    compiled = run(stores_then_loops, (1,), x, states, 3, schedule="warp_specialize=yes tma_store=yes")
    same(states[2], x.sum(0, np.float32) @ x[:2].sum(0, np.float32))
    assert "drain=True" not in compiled.asm["stage:final"]


@tw.jit
def unpacking(packed, x, out, K):
    m, n, k = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :], tl.arange(0, 256)
    total = tl.zeros((64, 32), tl.float32)
    for first in range(0, K, 256):
        weights = (tl.load(packed + m * K + first + k[None, :]) & 3).to(tl.float16)
        total = tl.dot(weights, tl.load(x + (first + k)[:, None] * 32 + n), total)
    tl.store(out + m * 32 + n, total)


@each("schedule", ["warp_specialize=yes", "warp_specialize=no"])
def test_unpacked_weights_are_multiplied_in_slices(schedule):
    packed, x, out = whole((64, 512), np.int8), whole((512, 32), np.float16), np.zeros((64, 32), np.float32)
    compiled = run(unpacking, (1,), packed, x, out, 512, schedule=schedule)
    same(out, (packed & 3).astype(np.float32) @ x)
    assert [op for op in loop_of(compiled) if op.startswith("mma")] == [*["mma"] * 4, "mma_wait"]


@tw.jit
def unpacking_twice(packed, x, out, K):
    unpacking(packed, x, out, K)
    unpacking(packed + 64 * K, x, out + 64 * 32, K)


def test_each_loop_of_a_kernel_is_sliced():
    packed, x, out = whole((128, 512), np.int8), whole((512, 32), np.float16), np.zeros((128, 32), np.float32)
    compiled = run(unpacking_twice, (1,), packed, x, out, 512, schedule="warp_specialize=no")
    same(out, (packed & 3).astype(np.float32) @ x)
    assert compiled.asm["stage:final"].count("= mma ") == 8


@tw.jit
def one_product(a, b, out, rows):
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    at = tl.program_id(0) * 4096 + i * 64 + j
    product = tl.dot(tl.load(a + at), tl.load(b + at)).to(tl.float16)
    tl.store(out + tl.load(rows + tl.program_id(0) * 64 + i) * 64 + j, product)


def test_a_producer_runs_ahead_of_a_kernel_without_loops_and_warps_scatter_their_own_rows():
    a, b = (whole((9, 64, 64), np.float16, seed=seed) for seed in range(2))
    out, rows = np.zeros((9 * 64, 64), np.float16), np.random.default_rng(0).permutation(9 * 64).astype(np.int32)
    compiled = run(one_product, (9,), a, b, out, rows, schedule="warp_specialize=yes")
    same(out[rows], (a @ b).reshape(-1, 64))
    assert (compiled.schedule.order, compiled.schedule.loads[:2]) == ("persistent", ("tma", "tma"))
    assert "within_warps=True" in compiled.asm["stage:final"] and "stmatrix" in compiled.asm["ptx"]
    assert run(one_product, (9,), a, b, out, rows, schedule=compiled.schedule).schedule == compiled.schedule


@tw.jit
def scale_rows(x, weights, scales, out, sums, rows):
    j, total = tl.arange(0, 1024), tl.zeros((1024,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        scaled = tl.load(x + row * 1024 + j) * tl.load(weights + j) * tl.load(scales + row)
        tl.store(out + row * 1024 + j, scaled)
        total += scaled
    tl.store(sums + tl.program_id(0) * 1024 + j, total)


def test_rows_and_their_scalars_are_fetched_early_but_not_the_weights():
    x, weights, scales = whole((9, 1024), np.float32), whole(1024, np.float32, seed=1), whole(9, np.float32, seed=2)
    arguments = x, weights, scales, np.zeros_like(x), np.zeros((2, 1024), np.float32), 9
    pipelined = [each for each in run(scale_rows, (2,), *arguments).candidates if each.stages > 1]
    assert {each.loads for each in pipelined} == {("cp.async", "direct"), ("l2", "direct")}
    for schedule in pipelined:
        arguments[3][:] = 0
        compiled = run(scale_rows, (2,), *arguments, schedule=schedule)
        same(arguments[3], x * weights * scales[:, None])
        assert re.search(r"= load .*early=True", compiled.asm["stage:final"])


@tw.jit
def widen(x, out, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, tl.load(x + i) + 1)


def test_warps_that_would_make_narrow_accesses_are_dropped():
    x, out = whole(1024, np.float16), np.zeros(1024, np.float16)
    assert run(widen, (2,), x, out, 512, num_warps=8).schedule.warps == 2
    same(out, x + 1)


@tw.jit
def across(x, out, HOW: tl.constexpr):
    i, j = tl.arange(0, 32)[:, None], tl.arange(0, 128)[None, :]
    if HOW == "repeated":
        tl.store(out + i * 128 + j, tl.load(x + j * 32 + i // 4))
    else:
        i = tl.arange(0, 8)[:, None]
        tl.store(out + i * 128 + j, tl.load(x + j * 32 + i) + tl.load(out + i * 128 + j))


@each("how", ["repeated", "short"])
def test_lanes_follow_the_sectors_of_a_transposed_load(how):
    x, out = whole((128, 32), np.float16), np.zeros((32, 128), np.float16)
    compiled = run(across, (1,), x, out, how, schedule="warps=4")
    same(out if how == "repeated" else out[:8], x.T[:8].repeat(4, 0) if how == "repeated" else x.T[:8])
    assert "= convert" in compiled.asm["stage:final"]


@tw.jit
def both_ways(x, out, ROWS: tl.constexpr, N: tl.constexpr):
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, N)
    tile = tl.load(x + i * N + j[None, :])
    for _ in tl.range(40):
        tile -= tl.max(tile, 1)[:, None]
    tl.store(out + j, tl.sum(tile, 0))


def test_a_reduction_down_long_rows_fits_in_shared_memory():
    x, out = whole((8, 8192), np.float32), np.zeros(8192, np.float32)
    assert run(both_ways, (1,), x, out, 8, 8192).metadata.shared <= 64 << 10
    same(out, (x - x.max(1, keepdims=True)).sum(0))


@tw.jit
def reduce_integers(x, out):
    tile = tl.load(x + tl.arange(0, 256))
    tl.store(out, tl.sum(tile))
    tl.store(out + 1, tl.min(tile))
    tl.store(out + 2, tl.max(tile))
    tl.store(out + 3, tl.xor_sum(tile))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_a_warp_reduces_integers_in_one_instruction(dtype):
    x, out = np.random.default_rng(0).integers(0, 1 << 32, 256).astype(dtype), np.zeros(4, dtype)
    ptx = run(reduce_integers, (1,), x, out, schedule="warps=1").asm["ptx"]
    assert out.tolist() == [x.sum(dtype=dtype), x.min(), x.max(), np.bitwise_xor.reduce(x)]
    assert ptx.count("redux.sync") == 4 and "shfl.sync.bfly" not in ptx


@tw.jit
def divide(x, y, out, HOW: tl.constexpr):
    i = tl.arange(0, 8)
    a, b = tl.load(x + i), tl.load(y + i)
    b = tl.abs(b) + 1 if HOW != "any" else b + 1
    tl.store(out + i, 3 / b if HOW == "constant" else a / b)


@each("how", ["constant", "positive", "any"])
def test_a_divisor_that_cannot_be_tiny_needs_fewer_checks(how):
    x = np.array([1, -3e38, 3e38, 1e-44, 7, np.inf, 0, 5], np.float32)
    y = np.array([0, 3e38, 1e38, 0, np.inf, 2, np.nan, 2e38], np.float32)
    out = np.zeros(8, np.float32)
    ptx = run(divide, (1,), x, y, out, how).asm["ptx"]
    np.testing.assert_allclose(out, (np.float32(3) if how == "constant" else x) / (y + 1), rtol=3e-7, atol=0)
    assert ("div.full" in ptx) == (how == "any")
