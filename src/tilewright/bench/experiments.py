"""The experiments of the Triton paper (Tillet, Kung and Cox, 2019), and those that attention has since called for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tilewright import kernels


class Contest(NamedTuple):
    """Two ways to do one job. `expected` gives the right answer, where the baseline computes something else."""

    ours: Callable[[], Any]
    baseline: Callable[[], Any]
    operations: int
    bytes: int
    expected: Callable[[], Any] | None = None


class Case(NamedTuple):
    experiment: str
    name: str
    baseline: str
    build: Callable[[], Contest]


def random(device: str, *shape: int, order: tuple[int, ...] | None = None) -> torch.Tensor:
    """float16 on a GPU and float32 on a CPU. `order` lists the axes from the slowest in memory to the fastest."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    return torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=dtype, device=device).normal_()


# ---- C = A B^T, as M x N x K

SWEEP = [(1760, n, 1760) for n in (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 7000)]
DEEP_SPEECH = [(2560, 16, 2560), (2560, 128, 2560), (2560, 7000, 2560), (7680, 64, 2560), (4096, 7000, 4096)]
TRANSFORMER = [(4096, 3072, 1024), (4096, 1024, 4096), (8192, 8192, 4096), (512, 1024, 1024), (16, 12288, 4096)]
SMALL_DEEP = [(64, 64, 65536), (256, 256, 32768), (512, 16, 500000)]


def product(device: str, M: int, N: int, K: int) -> Contest:
    a, b = random(device, M, K), random(device, N, K)
    moved = a.itemsize * (M * K + N * K + M * N)
    return Contest(lambda: kernels.matmul(a, b.T), lambda: a @ b.T, 2 * M * N * K, moved)


# ---- Convolutions

CHANNELS_LAST, BATCH_LAST = (0, 2, 3, 1), (1, 2, 3, 0)


def resnet_50() -> Iterator[tuple[int, int, int, int, int]]:
    """The side, channels, filters, window and stride of each distinct layer, with the stride on the 3x3 layers."""
    yield 224, 3, 64, 7, 2
    yield from [(56, 64, 64, 1, 1), (56, 64, 64, 3, 1), (56, 64, 256, 1, 1), (56, 256, 64, 1, 1)]
    for side, width in (28, 128), (14, 256), (7, 512):
        yield from [
            (2 * side, 2 * width, width, 1, 1),
            (2 * side, width, width, 3, 2),
            (2 * side, 2 * width, 4 * width, 1, 2),
        ]
        yield from [(side, width, 4 * width, 1, 1), (side, 4 * width, width, 1, 1), (side, width, width, 3, 1)]


def convolution(device: str, batch: int, side: int, channels: int, filters: int, window: int, stride: int) -> Contest:
    x = random(device, batch, channels, side, side, order=CHANNELS_LAST)
    w = random(device, filters, channels, window, window, order=CHANNELS_LAST)
    options: dict[str, Any] = {"stride": stride, "padding": window // 2}
    outputs = batch * (side // stride) ** 2 * filters
    moved = x.nbytes // (stride**2 if window == 1 else 1) + w.nbytes + outputs * x.itemsize
    return Contest(
        lambda: kernels.conv2d(x, w, **options), lambda: F.conv2d(x, w, **options), 2 * outputs * w[0].numel(), moved
    )


def shifted(device: str, batch: int, side: int, channels: int, order: tuple[int, ...], run: int) -> Contest:
    """The nine shifts of a 3x3 window are dealt out in turn to runs of channels."""
    x, w = random(device, batch, channels, side, side, order=order), random(device, channels, channels, 1, 1)
    shifts = [(c // run % 9 // 3 - 1, c // run % 3 - 1) for c in range(channels)]

    def expected() -> torch.Tensor:
        frame = F.pad(x, (1, 1, 1, 1))
        moved = [frame[:, c, 1 + down :, 1 + right :][:, :side, :side] for c, (down, right) in enumerate(shifts)]
        return torch.einsum("cnhw,fc->nfhw", torch.stack(moved), w[:, :, 0, 0])

    ours = functools.partial(kernels.shift_conv, x, w[:, :, 0, 0], shifts)
    return Contest(ours, lambda: kernels.conv2d(x, w), 2 * x.numel() * channels, 2 * x.nbytes + w.nbytes, expected)


# ---- Attention and softmax


def vendor_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel(backends.CUDNN_ATTENTION if q.is_cuda else backends.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def attention(device: str, heads: int, length: int, dim: int, causal: bool, backward: bool) -> Contest:
    inputs = [random(device, 2, heads // 2, length, dim).requires_grad_(backward) for _ in range(3)]
    q, k, v = inputs
    calls = [lambda: kernels.attention(q, k, v, causal), lambda: vendor_attention(q, k, v, causal)]
    if backward:
        upstream = torch.randn_like(inputs[0])
        calls = [functools.partial(torch.autograd.grad, call(), inputs, upstream, retain_graph=True) for call in calls]
    operations = (10 if backward else 4) * heads * length * length * dim // (2 if causal else 1)
    return Contest(calls[0], calls[1], operations, (8 if backward else 4) * inputs[0].nbytes)


def decoding(device: str, batch: int, length: int) -> Contest:
    """32 query heads share 8 key heads. The baseline copies the keys, which moves as many bytes as the cache has."""
    q, (k, v) = random(device, batch, 32, 128), random(device, 2, batch, 8, length, 128)
    spare = torch.empty_like(k)

    def expected() -> torch.Tensor:
        return F.scaled_dot_product_attention(q.view(batch, 8, 4, 128), k, v).reshape(q.shape)

    ours = functools.partial(kernels.decode_attention, q, k, v)
    return Contest(ours, lambda: spare.copy_(k), 4 * q.numel() * length, 2 * k.nbytes, expected)


def softmax(device: str, rows: int, cols: int) -> Contest:
    x = random(device, rows, cols)

    def unfused() -> torch.Tensor:
        weights = (x - x.amax(1, keepdim=True)).exp()
        return weights / weights.sum(1, keepdim=True)

    return Contest(lambda: kernels.softmax(x), unfused, 5 * x.numel(), 2 * x.nbytes)


def cases(device: str) -> list[Case]:
    """A CPU gets smaller batches, and leaves out the largest products."""
    gpu, found = device != "cpu", []
    blas, dnn = ("cuBLAS", "cuDNN") if gpu else ("PyTorch", "PyTorch")

    def add(experiment: str, name: str, baseline: str, build: Callable[..., Contest], *args: Any) -> None:
        found.append(Case(experiment, name, baseline, functools.partial(build, device, *args)))

    for M, N, K in SWEEP + DEEP_SPEECH + TRANSFORMER + SMALL_DEEP:
        if gpu or M * N * K < 2e10:
            add("matmul", f"{M}x{N}x{K}", blas, product, M, N, K)
    for side, channels, filters, window, stride in resnet_50():
        name = f"{side}x{side} {channels}-{filters} {window}x{window}/{stride}"
        add("conv", name, dnn, convolution, 128 if gpu else 4, side, channels, filters, window, stride)
    for side, channels in (28, 256), (14, 512), (7, 1024):
        for layout, order, run in ("batch last", BATCH_LAST, 1), ("runs of 32", CHANNELS_LAST, 32):
            name = f"{side}x{side} {channels} {layout}"
            add("shift", name, "our 1x1", shifted, 256 if gpu else 16, side, channels, order, run)
    for experiment in "attention", "attention backward":
        for heads, length, dim in ((64, 4096, 128), (128, 4096, 64), (16, 16384, 128)) if gpu else ((8, 1024, 64),):
            for causal in False, True:
                name = f"{heads}x{length}x{dim}{' causal' * causal}"
                add(experiment, name, dnn, attention, heads, length, dim, causal, experiment != "attention")
    for batch, length in ((1, 131072), (16, 32768)) if gpu else ((1, 16384),):
        add("decode", f"{batch}x{length}", "copy", decoding, batch, length)
    for rows, cols in (131072, 781), (32768, 4096), (4096, 32768), (2048, 128256):
        rows //= 1 if gpu else 16
        add("softmax", f"{rows}x{cols}", "unfused", softmax, rows, cols)
    return found
