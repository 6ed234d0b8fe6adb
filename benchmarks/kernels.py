"""Kernels as Triton users ordinarily write them: pointers and masks, no descriptors.

`run.py` loads this file once per compiler. Each entry of `cases` builds its inputs and returns
(launch, vendor, exact, work): `launch(config)` runs the kernel and returns its output, `vendor()`
is what a PyTorch user would call instead, `exact()` is the float32 answer, and `work` is
operations or bytes.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

Tile = tl.tensor  # what a kernel gets at run time: a pointer, a number or a tile
Config = dict[str, int]
Case = tuple[Callable[[Config], torch.Tensor], Callable[[], object], Callable[[], torch.Tensor], int]
Cases = dict[str, tuple[str, list[Config], Callable[..., Case], tuple[object, ...]]]


@triton.jit
def add(x: Tile, y: Tile, out: Tile, n: Tile, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    tl.store(out + i, tl.load(x + i, mask=inside) + tl.load(y + i, mask=inside), mask=inside)


@triton.jit
def softmax(x: Tile, out: Tile, cols: Tile, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0) * cols
    j = tl.arange(0, BLOCK)
    row = tl.load(x + start + j, mask=j < cols, other=-float("inf")).to(tl.float32)
    e = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + start + j, e / tl.sum(e, axis=0), mask=j < cols)


@triton.jit
def layer_norm(x: Tile, gain: Tile, bias: Tile, out: Tile, cols: Tile, eps: Tile, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0) * cols
    j = tl.arange(0, BLOCK)
    inside = j < cols
    row = tl.load(x + start + j, mask=inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row, axis=0) / cols, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred, axis=0) / cols + eps)
    y = scaled * tl.load(gain + j, mask=inside) + tl.load(bias + j, mask=inside)
    tl.store(out + start + j, y, mask=inside)


@triton.jit
def matmul(
    a: Tile, b: Tile, c: Tile, M: Tile, N: Tile, K: Tile, a_m: Tile, a_k: Tile, b_k: Tile, b_n: Tile, c_m: Tile,
    c_n: Tile, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
) -> None:  # fmt: skip
    band, place = tl.program_id(0) // (8 * tl.cdiv(N, TN)), tl.program_id(0) % (8 * tl.cdiv(N, TN))
    height = min(tl.cdiv(M, TM) - band * 8, 8)
    m = (band * 8 + place % height) * TM + tl.arange(0, TM)
    n = (place // height) * TN + tl.arange(0, TN)
    k = tl.arange(0, TK)
    pa = a + m[:, None] * a_m + k[None, :] * a_k
    pb = b + k[:, None] * b_k + n[None, :] * b_n
    total = tl.zeros((TM, TN), tl.float32)
    for done in range(0, K, TK):
        left = tl.load(pa, mask=(m[:, None] < M) & (k[None, :] < K - done), other=0.0)
        right = tl.load(pb, mask=(k[:, None] < K - done) & (n[None, :] < N), other=0.0)
        total = tl.dot(left, right, total)
        pa += TK * a_k
        pb += TK * b_k
    tl.store(c + m[:, None] * c_m + n[None, :] * c_n, total, mask=(m[:, None] < M) & (n[None, :] < N))


@triton.jit
def attend(
    total: Tile, peak: Tile, norm: Tile, queries: Tile, k: Tile, v: Tile, m: Tile, first: Tile, last: Tile, scale: Tile,
    D: tl.constexpr, TN: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    d = tl.arange(0, D)
    for start in range(first, last, TN):
        n = start + tl.arange(0, TN)
        scores = tl.dot(queries, tl.trans(tl.load(k + n[:, None] * D + d[None, :])))
        if MASKED:
            scores = tl.where(m[:, None] >= n[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        shrink = tl.exp2(peak - higher)
        norm = norm * shrink + tl.sum(weights, axis=1)
        values = tl.load(v + n[:, None] * D + d[None, :])
        total = tl.dot(weights.to(values.dtype), values, total * shrink[:, None])
        peak = higher
    return total, peak, norm


@triton.jit
def attention(
    q: Tile, k: Tile, v: Tile, out: Tile, length: Tile, scale: Tile, D: tl.constexpr, CAUSAL: tl.constexpr,
    TM: tl.constexpr, TN: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1).to(tl.int64) * length * D
    top = tl.program_id(0) * TM
    m = top + tl.arange(0, TM)
    at = head + m[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + at)
    total = tl.zeros((TM, D), tl.float32)
    peak = tl.full((TM,), -float("inf"), tl.float32)
    norm = tl.zeros((TM,), tl.float32)
    last = top if CAUSAL else length
    total, peak, norm = attend(total, peak, norm, queries, k + head, v + head, m, 0, last, scale, D, TN, False)
    if CAUSAL:
        total, peak, norm = attend(total, peak, norm, queries, k + head, v + head, m, top, top + TM, scale, D, TN, True)
    tl.store(out + at, total / norm[:, None])


@triton.jit
def conv3x3(
    x: Tile, w: Tile, out: Tile, pixels: Tile, H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, F_: Tile,
    TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
) -> None:  # fmt: skip
    """Implicit GEMM over channels-last images, padding 1; C and F_ are multiples of the tiles."""
    m = tl.program_id(0) * TM + tl.arange(0, TM)
    f = tl.program_id(1) * TN + tl.arange(0, TN)
    row, col = m // W % H, m % W
    total = tl.zeros((TM, TN), tl.float32)
    for step in range(9 * C // TK):
        tap, channel = step // (C // TK), step % (C // TK) * TK
        down, right = tap // 3 - 1, tap % 3 - 1
        inside = (m < pixels) & (row + down >= 0) & (row + down < H) & (col + right >= 0) & (col + right < W)
        k = tl.arange(0, TK)
        patch = tl.load(
            x + (m + down * W + right)[:, None] * C + (channel + k)[None, :], mask=inside[:, None], other=0.0
        )
        total = tl.dot(patch, tl.load(w + f[None, :] * 9 * C + (step * TK + k)[:, None]), total)
    tl.store(out + m[:, None] * F_ + f[None, :], total, mask=(m < pixels)[:, None])


def tiles(names: str, *rows: tuple[int, ...]) -> list[Config]:
    return [dict(zip([*names.split(), "num_warps", "num_stages"], row, strict=True)) for row in rows]


WARPS = [{"num_warps": w} for w in (2, 4, 8, 16)]
BIG = tiles(
    "TM TN TK",
    (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4),
    (128, 128, 64, 4, 4),
    (128, 128, 64, 8, 4),
    (64, 128, 64, 4, 4),
)
THIN = tiles(
    "TM TN TK", (64, 16, 128, 4, 5), (64, 32, 128, 4, 5), (16, 16, 256, 2, 5), (32, 32, 128, 4, 5), (64, 64, 128, 4, 4)
)
FP8 = tiles("TM TN TK", (128, 256, 128, 8, 3), (128, 256, 128, 8, 4), (128, 128, 128, 4, 4))
CONV = tiles("TM TN TK", (128, 128, 64, 4, 3), (128, 128, 64, 8, 4), (256, 128, 64, 8, 3), (64, 128, 64, 4, 4))
HEADS = tiles("TM TN", (128, 128, 8, 2), (128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 3), (64, 64, 4, 3))
HOST = tiles("TM TN TK", (64, 64, 64, 4, 2), (128, 128, 64, 4, 2), (128, 256, 128, 4, 2))


def random(device: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device).to(dtype)


def add_case(device: str, n: int) -> Case:
    x, y, out = (random(device, torch.float32, n) for _ in range(3))
    spare = torch.empty_like(x)

    def launch(config: Config) -> torch.Tensor:
        add[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024, **config)
        return out

    return launch, lambda: torch.add(x, y, out=spare), lambda: x + y, 12 * n


def softmax_case(device: str, dtype: torch.dtype, rows: int, cols: int) -> Case:
    x, out = random(device, dtype, rows, cols), random(device, dtype, rows, cols)
    spare = torch.empty_like(x)

    def launch(config: Config) -> torch.Tensor:
        softmax[(rows,)](x, out, cols, BLOCK=triton.next_power_of_2(cols), **config)
        return out

    return launch, lambda: torch.softmax(x, 1, out=spare), lambda: x.float().softmax(1), 2 * x.nbytes


def layer_norm_case(device: str, dtype: torch.dtype, rows: int, cols: int) -> Case:
    x, out = random(device, dtype, rows, cols), random(device, dtype, rows, cols)
    gain, bias = random(device, dtype, cols), random(device, dtype, cols)

    def launch(config: Config) -> torch.Tensor:
        layer_norm[(rows,)](x, gain, bias, out, cols, 1e-5, BLOCK=triton.next_power_of_2(cols), **config)
        return out

    def exact() -> torch.Tensor:
        return F.layer_norm(x.float(), (cols,), gain.float(), bias.float())

    return launch, lambda: F.layer_norm(x, (cols,), gain, bias), exact, 2 * x.nbytes


def matmul_case(device: str, dtype: torch.dtype, M: int, N: int, K: int, transposed: bool = False) -> Case:
    a = random(device, dtype, M, K)
    b = random(device, dtype, N, K).T if transposed else random(device, dtype, K, N)
    c = random(device, torch.bfloat16 if dtype.itemsize == 1 else dtype, M, N)
    spare, one = torch.empty_like(c), torch.ones((), device=device)

    def launch(config: Config) -> torch.Tensor:
        grid = (triton.cdiv(M, config["TM"]) * triton.cdiv(N, config["TN"]),)
        matmul[grid](a, b, c, M, N, K, *a.stride(), *b.stride(), *c.stride(), **config)
        return c

    def vendor() -> object:
        if dtype.itemsize == 1:
            return torch._scaled_mm(a, b, one, one, out_dtype=c.dtype, use_fast_accum=True)
        return torch.matmul(a, b, out=spare)

    return launch, vendor, lambda: a.float() @ b.float(), 2 * M * N * K


def attention_case(device: str, dtype: torch.dtype, heads: int, length: int, D: int, causal: bool) -> Case:
    q, k, v, out = (random(device, dtype, 1, heads, length, D) for _ in range(4))

    def launch(config: Config) -> torch.Tensor:
        attention[(length // config["TM"], heads)](q, k, v, out, length, 1.44269504 / D**0.5, D, causal, **config)
        return out

    def vendor() -> object:
        backends = torch.nn.attention.SDPBackend
        with torch.nn.attention.sdpa_kernel(backends.CUDNN_ATTENTION if q.is_cuda else backends.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    def exact() -> torch.Tensor:
        return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)

    return launch, vendor, exact, 4 * heads * length * length * D // (2 if causal else 1)


def conv_case(device: str, dtype: torch.dtype, batch: int, side: int, channels: int) -> Case:
    x, out = (random(device, dtype, batch, side, side, channels).permute(0, 3, 1, 2) for _ in range(2))
    w = random(device, dtype, channels, 3, 3, channels).permute(0, 3, 1, 2)
    pixels = batch * side * side

    def launch(config: Config) -> torch.Tensor:
        grid = (triton.cdiv(pixels, config["TM"]), channels // config["TN"])
        conv3x3[grid](x, w, out, pixels, side, side, channels, channels, **config)
        return out

    def exact() -> torch.Tensor:
        return F.conv2d(x.float(), w.float(), padding=1)

    return launch, lambda: F.conv2d(x, w, padding=1), exact, 18 * pixels * channels * channels


def cases(device: str) -> Cases:
    """name -> (unit of work, configurations to try, builder, its arguments)"""
    f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16
    if device == "cpu":
        return {
            "add 16M": ("B", [{}], add_case, (1 << 24,)),
            "softmax 4096x781": ("B", [{}], softmax_case, (f32, 4096, 781)),
            "softmax 1024x4096": ("B", [{}], softmax_case, (f32, 1024, 4096)),
            "layer_norm 1024x4096": ("B", [{}], layer_norm_case, (f32, 1024, 4096)),
            "matmul f32 1024": ("FLOP", HOST, matmul_case, (f32, 1024, 1024, 1024)),
            "matmul f32 1760x1000x1760 ABt": ("FLOP", HOST, matmul_case, (f32, 1760, 1000, 1760, True)),
            "attention f32 d64 causal": ("FLOP", HEADS[2:], attention_case, (f32, 8, 1024, 64, True)),
        }
    return {
        "add 64M": ("B", WARPS[1:3], add_case, (1 << 26,)),
        "softmax f32 65536x781": ("B", WARPS[:2], softmax_case, (f32, 65536, 781)),
        "softmax bf16 16384x8192": ("B", WARPS[1:], softmax_case, (bf16, 16384, 8192)),
        "softmax bf16 4096x50257": ("B", [{"num_warps": 16}, {"num_warps": 32}], softmax_case, (bf16, 4096, 50257)),
        "layer_norm bf16 32768x5120": ("B", WARPS[1:], layer_norm_case, (bf16, 32768, 5120)),
        "matmul f16 1024": ("FLOP", BIG, matmul_case, (f16, 1024, 1024, 1024)),
        "matmul f16 4096": ("FLOP", BIG, matmul_case, (f16, 4096, 4096, 4096)),
        "matmul bf16 8192": ("FLOP", BIG[:3], matmul_case, (bf16, 8192, 8192, 8192)),
        "matmul f16 8192x8192x512": ("FLOP", BIG, matmul_case, (f16, 8192, 8192, 512)),
        "matmul f16 1760x128x1760 ABt": ("FLOP", THIN, matmul_case, (f16, 1760, 128, 1760, True)),
        "matmul f16 1760x7000x1760 ABt": ("FLOP", BIG, matmul_case, (f16, 1760, 7000, 1760, True)),
        "matmul fp8 8192 ABt": ("FLOP", FP8, matmul_case, (torch.float8_e4m3fn, 8192, 8192, 8192, True)),
        "attention bf16 d128": ("FLOP", HEADS, attention_case, (bf16, 64, 4096, 128, False)),
        "attention bf16 d128 causal": ("FLOP", HEADS, attention_case, (bf16, 32, 8192, 128, True)),
        "attention bf16 d64": ("FLOP", HEADS, attention_case, (bf16, 128, 4096, 64, False)),
        "conv3x3 f16 256x28x28x128": ("FLOP", CONV, conv_case, (f16, 256, 28, 128)),
        "conv3x3 f16 256x14x14x256": ("FLOP", CONV, conv_case, (f16, 256, 14, 256)),
    }
