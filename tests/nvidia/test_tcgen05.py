"""Dots through tensor memory, on the simulated sm_100. Small integers make every sum exact."""

import numpy as np
import pytest
from support.arrays import FP8, bfloat16, whole, wide

import tilewright as tw
import tilewright.language as tl


@tw.jit
def summed(a, b, c, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    out = c + tl.program_id(0) * M * N + m[:, None] * N + n[None, :]
    total = tl.load(out)
    for step in range(steps):
        if TRANSPOSED:
            left = tl.load(a + step * M * K + m[:, None] + k[None, :] * M)
            right = tl.load(b + step * N * K + k[:, None] + n[None, :] * K)
        else:
            left = tl.load(a + step * M * K + m[:, None] * K + k[None, :])
            right = tl.load(b + step * N * K + k[:, None] * N + n[None, :])
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(out, total)


def run_summed(m, n, k, dtype=np.float16, transposed=False, steps=5, **options):
    a, b = whole((5, m, k), dtype), whole((5, k, n), dtype, seed=1)
    c = whole((3, m, n), np.int32 if dtype is np.int8 else np.float32, seed=2)
    expected = c + (wide(a) @ wide(b))[:steps].sum(axis=0)
    stored = [x.swapaxes(1, 2).copy() if transposed else x for x in (a, b)]
    compiled = summed[(3,)](*stored, c, steps, m, n, k, transposed, target="sim:sm_100", **options)
    np.testing.assert_array_equal(c, expected)
    return compiled


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "transposed", "warps"),
    [
        (64, 16, 16, np.float16, False, 4),
        (64, 256, 32, bfloat16, True, 8),
        (128, 128, 64, np.float16, True, 4),
        (128, 256, 32, np.float16, False, 16),
        (256, 64, 16, np.float32, False, 8),
        (200, 72, 48, np.float16, False, 8),
        (128, 32, 64, np.int8, True, 4),
        (128, 64, 128, FP8[0], False, 8),
    ],
)
def test_shapes_types_and_warps(m, n, k, dtype, transposed, warps):
    assert "tcgen05.mma" in run_summed(m, n, k, dtype, transposed, num_warps=warps).asm["ptx"]


def test_a_sum_stays_in_tensor_memory_for_the_whole_loop():
    ptx = run_summed(128, 64, 32).asm["ptx"]
    assert ptx.rindex("tcgen05.st") < ptx.index("tcgen05.mma") <= ptx.rindex("tcgen05.mma") < ptx.index("tcgen05.ld")
    run_summed(128, 64, 32, steps=0)


def test_tiles_that_do_not_fit_tensor_memory_use_mma_sync():
    compiled = run_summed(384, 256, 16, steps=2, num_warps=16)
    assert "tcgen05.mma" not in compiled.asm["ptx"]
    assert any(remark.declined and "512 columns" in remark.text for remark in compiled.remarks)


@tw.jit
def chained(x, w, out, steps, M: tl.constexpr, N: tl.constexpr):
    at, square = tl.arange(0, M)[:, None] * N + tl.arange(0, N), tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    rows, total = tl.load(x + at), tl.zeros((M, N), tl.float32)
    for step in range(steps):
        hidden = tl.dot(rows, tl.load(w + 2 * step * N * N + square))
        hidden = tl.minimum(tl.maximum(hidden, 0.0), 3.0).to(tl.float16)
        total = tl.dot(hidden, tl.load(w + (2 * step + 1) * N * N + square), -total)
    tl.store(out + at, total)


@pytest.mark.parametrize("seed", ["0", "1"])
@pytest.mark.parametrize(("m", "n", "warps"), [(64, 32, 4), (128, 64, 8), (256, 32, 16), (64, 128, 8)])
def test_a_computed_operand_goes_through_tensor_memory(monkeypatch, m, n, warps, seed):
    monkeypatch.setenv("TILEWRIGHT_SIM_SEED", seed)
    x, w, out = whole((m, n), np.float16), whole((5, 2, n, n), np.float16, seed=1), np.zeros((m, n), np.float32)
    compiled = chained[(1,)](x, w, out, 5, m, n, num_warps=warps, num_stages=2, target="sim:sm_100")
    expected = np.zeros((m, n))
    for first, second in wide(w):
        expected = np.clip(wide(x) @ first, 0, 3) @ second - expected
    np.testing.assert_array_equal(out, expected)
    assert "tcgen05.st.sync.aligned.16x128b" in compiled.asm["ptx"]
