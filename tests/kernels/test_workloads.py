"""Whole kernels of the kinds that models are made of, on real-valued data."""

import numpy as np
from support.arrays import bfloat16, blank, each, normal, wide

import tilewright as tw
import tilewright.language as tl


def close(got, want, tolerance):
    np.testing.assert_allclose(wide(got), want, rtol=tolerance, atol=tolerance * np.abs(want).mean())


def softmax_of(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@tw.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + i, mask=i < n, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * n + i, weights / tl.sum(weights, 0), mask=i < n)


@each("n,block,warps", [(781, 1024, 4), (96, 96, 1), (12288, 16384, 16), (50257, 65536, 16)])
def test_softmax(launch, n, block, warps):
    x, out = normal((3, n)), blank((3, n), np.float32)
    launch(softmax, 3, x, out, n, block, num_warps=warps)
    close(out, softmax_of(wide(x)), 1e-5)
    launch(softmax, 3, x, x, n, block, num_warps=warps)
    close(x, wide(out), 1e-5)


@tw.jit
def layer_norm(x, weight, out, n, eps, BLOCK: tl.constexpr):
    x, out = x + tl.program_id(0) * n, out + tl.program_id(0) * n
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        value = tl.load(x + i, mask=i < n, other=0.0).to(tl.float32)
        sums, squares = sums + value, squares + value * value
    mean = tl.sum(sums) / n
    scale = tl.rsqrt(tl.sum(squares) / n - mean * mean + eps)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        value = (tl.load(x + i, mask=i < n).to(tl.float32) - mean) * scale
        tl.store(out + i, value * tl.load(weight + i, mask=i < n), mask=i < n)


@each("n,dtype,tolerance", [(2048, np.float16, 1e-3), (1003, bfloat16, 8e-3)])
def test_layer_norm(launch, n, dtype, tolerance):
    x, weight, out = normal((3, n), dtype), normal(n, dtype, seed=1), blank((3, n), dtype)
    launch(layer_norm, 3, x, weight, out, n, 1e-5, 512)
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    close(out, centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * wide(weight), tolerance)


@tw.jit
def cross_entropy(logits, labels, losses, n, BLOCK: tl.constexpr):
    """Leaves the gradient in place of the logits."""
    row, label = logits + tl.program_id(0).to(tl.int64) * n, tl.load(labels + tl.program_id(0))
    top, total = -float("inf"), 0.0
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        value = tl.load(row + i, mask=i < n, other=-float("inf"))
        higher = tl.maximum(top, tl.max(value))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(value - higher))
    tl.store(losses + tl.program_id(0), top + tl.log(total) - tl.load(row + label))
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(row + i, tl.exp(tl.load(row + i, mask=i < n) - top) / total, mask=i < n)
    tl.debug_barrier()
    tl.store(row + label, tl.load(row + label) - 1)


def test_cross_entropy(launch):
    logits, labels, losses = normal((3, 2500)), np.int64([0, 1777, 2499]), blank(3, np.float32)
    want, hot = softmax_of(wide(logits)), np.arange(2500) == labels[:, None]
    launch(cross_entropy, 3, logits, labels, losses, 2500, 1024)
    close(losses, -np.log(want[hot]), 1e-5)
    close(logits, want - hot, 1e-5)


@tw.jit
def attention(q, k, v, out, n, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, CAUSAL: tl.constexpr):
    head, d = tl.program_id(1) * n * D, tl.arange(0, D)
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    queries = tl.load(q + head + rows[:, None] * D + d[None, :], mask=rows[:, None] < n)
    top, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    result = tl.zeros((BM, D), tl.float32)
    for start in range(0, tl.minimum((tl.program_id(0) + 1) * BM, n) if CAUSAL else n, BN):
        columns = start + tl.arange(0, BN)
        keys = tl.load(k + head + columns[None, :] * D + d[:, None], mask=columns[None, :] < n)
        visible = columns[None, :] < n
        if CAUSAL:
            visible = visible & (columns[None, :] <= rows[:, None])
        scores = tl.where(visible, tl.dot(queries, keys) * scale, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        values = tl.load(v + head + columns[:, None] * D + d[None, :], mask=columns[:, None] < n)
        result = tl.dot(weights.to(values.dtype), values, result * shrink[:, None])
        top, total = higher, total * shrink + tl.sum(weights, 1)
    tl.store(out + head + rows[:, None] * D + d[None, :], result / total[:, None], mask=rows[:, None] < n)


@each(
    "n,d,tile,causal,warps,stages",
    [
        (256, 64, (128, 64), False, 4, 3),
        (200, 128, (128, 128), True, 8, 2),
        (150, 32, (64, 32), True, 4, 4),
        (70, 80, (16, 32), False, 2, 1),
    ],
)
def test_attention(launch, n, d, tile, causal, warps, stages):
    q, k, v = (normal((2, n, d), np.float16, seed) for seed in range(3))
    out, grid = blank(q.shape, np.float16), (tw.cdiv(n, tile[0]), 2)
    launch(attention, grid, q, k, v, out, n, d**-0.5, d, *tile, causal, num_warps=warps, num_stages=stages)
    scores = wide(q) @ wide(k).transpose(0, 2, 1) * d**-0.5
    close(out, softmax_of(np.where(np.tri(n, dtype=bool) | (not causal), scores, -np.inf)) @ wide(v), 1e-2)


@tw.jit
def attention_gradients(q, k, v, upstream, log_totals, deltas, dq, dk, dv, n, D: tl.constexpr, T: tl.constexpr):
    t, d = tl.arange(0, T), tl.arange(0, D)
    own = (tl.program_id(0) * T + t)[:, None] * D + d[None, :]
    keys, values = tl.load(k + own), tl.load(v + own)
    key_sum, value_sum = tl.zeros((T, D), tl.float32), tl.zeros((T, D), tl.float32)
    for start in range(0, n, T):
        at = (start + t)[:, None] * D + d[None, :]
        queries, gradient = tl.load(q + at), tl.load(upstream + at)
        weights = tl.exp(tl.dot(keys, queries.T) - tl.load(log_totals + start + t)[None, :])
        value_sum += tl.dot(weights.to(tl.float16), gradient)
        scores = (weights * (tl.dot(values, gradient.T) - tl.load(deltas + start + t)[None, :])).to(tl.float16)
        key_sum += tl.dot(scores, queries)
        tl.atomic_add(dq + at, tl.dot(scores.T, keys), sem="relaxed")
    tl.store(dk + own, key_sum)
    tl.store(dv + own, value_sum)


def test_attention_gradients(launch):
    inputs = [(0.4 * normal((128, 64), seed=seed)).astype(np.float16) for seed in range(4)]
    q, k, v, upstream = map(wide, inputs)
    weights = softmax_of(q @ k.T)
    log_totals, deltas = np.log(np.exp(q @ k.T).sum(1)), (weights @ v * upstream).sum(1)
    dq, dk, dv = np.zeros((3, 128, 64), np.float32)
    launch(attention_gradients, 2, *inputs, np.float32(log_totals), np.float32(deltas), dq, dk, dv, 128, 64, 64)
    scores = weights * (upstream @ v.T - deltas[:, None])
    for got, want in [(dq, scores @ k), (dk, scores.T @ q), (dv, weights.T @ upstream)]:
        close(got, want, 1e-2)


@tw.jit
def rotate_pairs(x, angles, heads, HEADS: tl.constexpr, D: tl.constexpr):
    h, angle = tl.arange(0, HEADS)[:, None], tl.load(angles + tl.program_id(0) * (D // 2) + tl.arange(0, D // 2))
    at = x + (tl.program_id(0) * heads + h) * D + tl.arange(0, D)[None, :]
    real, imaginary = tl.split(tl.reshape(tl.load(at, mask=h < heads), (HEADS, D // 2, 2)))
    cos, sin = tl.cos(angle)[None, :], tl.sin(angle)[None, :]
    tl.store(at, tl.interleave(real * cos - imaginary * sin, real * sin + imaginary * cos), mask=h < heads)


def test_rotary_embedding(launch):
    x, angles = normal((3, 6, 64)), 5 * normal((3, 1, 32), seed=1)
    want = wide(x).view(np.complex128) * np.exp(1j * wide(angles))
    launch(rotate_pairs, 3, x, angles, 6, 8, 64)
    close(x, want.view(np.float64), 1e-5)


@tw.jit
def convolve(x, weights, out, height, width, C: tl.constexpr, F: tl.constexpr, PIXELS: tl.constexpr):
    pixel, c, f = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS), tl.arange(0, C), tl.arange(0, F)
    total = tl.zeros((PIXELS, F), tl.float32)
    for tap in range(9):
        row, column = pixel // width + tap // 3 - 1, pixel % width + tap % 3 - 1
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        patch = tl.load(x + (row * width + column)[:, None] * C + c[None, :], mask=inside[:, None])
        total = tl.dot(patch, tl.load(weights + (tap * C + c)[:, None] * F + f[None, :]), total)
    tl.store(out + pixel[:, None] * F + f[None, :], total, mask=pixel[:, None] < height * width)


def test_convolution(launch):
    x, weights = normal((9, 11, 32), np.float16), normal((3, 3, 32, 64), np.float16, seed=1)
    out, padded = blank((9, 11, 64), np.float32), np.pad(wide(x), ((1, 1), (1, 1), (0, 0)))
    launch(convolve, 2, x, weights, out, 9, 11, 32, 64, 64)
    close(out, sum(padded[i : i + 9, j : j + 11] @ wide(weights[i, j]) for i, j in np.ndindex(3, 3)), 1e-4)
