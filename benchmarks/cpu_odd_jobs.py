#!/usr/bin/env python3
"""Times what is awkward for a CPU beside PyTorch: scatter-adds, strided stores, narrow products and tiny library calls.

The contenders take turns, and the least time of each counts. Every result is checked.
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as tl
from tilewright import kernels
from tilewright.targets.cpu import machine

Case = tuple[str, Callable[[], torch.Tensor], Callable[[], torch.Tensor]]  # its name, ours and PyTorch's


@tw.jit
def scatter_add(out, index, values, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + tl.load(index + i, i < n), tl.load(values + i, i < n), i < n)


@tw.jit
def add_rows(out, index, rows, WIDTH: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, WIDTH)
    tl.atomic_add(out + tl.load(index + row) * WIDTH + i, tl.load(rows + row * WIDTH + i))


@tw.jit
def spread(out, x, n, step, BLOCK: tl.constexpr, STEP: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i * (STEP or step), tl.load(x + i, i < n), i < n)


@tw.jit
def rotate_pairs(out, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real, imaginary = tl.load(x + 2 * i, i < n), tl.load(x + 2 * i + 1, i < n)
    tl.store(out + 2 * i, -imaginary, i < n)
    tl.store(out + 2 * i + 1, real, i < n)


@tw.jit
def matmul(c, a, b, b_k, b_n, N: tl.constexpr, SUM: tl.constexpr, TILE: tl.constexpr):
    m, n = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), SUM)
    for start in range(0, N, 128):
        k = start + tl.arange(0, 128)
        total += tl.dot(tl.load(a + m[:, None] * N + k), tl.load(b + k[:, None] * b_k + n * b_n))
    tl.store(c + m[:, None] * N + n, total)


def launched(kernel: tw.JITFunction, grid: tuple[int, ...], out: torch.Tensor, *args: object) -> torch.Tensor:
    kernel[grid](out, *args)
    return out


def scatter(bins: int, n: int = 1 << 22) -> Case:
    index, values, out = torch.randint(bins, (n,)), torch.randint(4, (n,)).float(), torch.empty(bins)
    return (
        f"scatter-add, 4M into {bins:,}",
        lambda: launched(scatter_add, (n // 1024,), out.zero_(), index, values, n, 1024),
        lambda: out.zero_().scatter_add_(0, index, values),
    )


def scatter_rows(bins: int, n: int = 1 << 15, width: int = 256) -> Case:
    index, rows, out = torch.randint(bins, (n,)), torch.randint(4, (n, width)).float(), torch.empty(bins, width)
    return (
        f"scatter-add, 32K rows of 256 into {bins:,}",
        lambda: launched(add_rows, (n,), out.zero_(), index, rows, width),
        lambda: out.zero_().index_add_(0, index, rows),
    )


def add_in_place(n: int = 1 << 10, width: int = 256) -> Case:
    index, rows, out = torch.arange(n), torch.randint(4, (n, width)).float(), torch.empty(n, width)
    return (
        "atomic add, once to each of 256K neighbours",
        lambda: launched(add_rows, (n,), out.zero_(), index, rows, width),
        lambda: out.zero_().add_(rows),
    )


def strided(step: int, is_constant: bool, n: int = 1 << 19) -> Case:
    x, out = torch.randn(n), torch.zeros(n * step)
    return (
        f"store, {'constant' if is_constant else 'run-time'} stride of {step}",
        lambda: launched(spread, (n // 1024,), out, x, n, step, 1024, step * is_constant)[::step],
        lambda: out[::step].copy_(x),
    )


def interleaved(n: int = 1 << 19) -> Case:
    x, out = torch.randn(n, dtype=torch.complex64), torch.empty(n, dtype=torch.complex64)
    pairs, out_pairs = torch.view_as_real(x), torch.view_as_real(out)
    return (
        "store, the two halves of interleaved pairs",
        lambda: launched(rotate_pairs, (n // 1024,), out_pairs, pairs, n, 1024),
        lambda: (torch.mul(x, 1j, out=out), out_pairs)[1],
    )


def product(dtype: torch.dtype, n: int = 1024, tile: int = 128, transposed: bool = False) -> Case:
    a, b = (torch.randint(-2, 3, (n, n)).to(dtype) for _ in range(2))
    b, is_int = b.T if transposed else b, dtype is torch.int8
    sums = tl.int32 if is_int else tl.float32
    c = torch.empty(n, n, dtype=torch.int32 if is_int else dtype)
    return (
        f"matmul, {n}, {str(dtype).removeprefix('torch.')}, tiles of {tile}{', B transposed' * transposed}",
        lambda: launched(matmul, (n // tile, n // tile), c, a, b, *b.stride(), n, sums, tile),
        lambda: (torch._int_mm if is_int else torch.mm)(a, b, out=c),
    )


def cases() -> Iterator[Case]:
    yield from map(scatter, (256, 1 << 16, 1 << 23))
    yield from map(scatter_rows, (64, 1 << 15))
    yield add_in_place()
    yield from (strided(2, True), strided(3, True), strided(3, False), interleaved())
    yield from map(product, (torch.float32, torch.bfloat16, torch.int8))
    if machine.current().multiplies_bf16:  # elsewhere PyTorch would take minutes
        for dtype in torch.bfloat16, torch.int8:
            yield from (product(dtype, n, 256) for n in (1024, 2048, 4096))
            yield product(dtype, 2048, 256, transposed=True)
    x, w, q, labels = torch.randn(4, 32), torch.randn(32), torch.randn(1, 1, 4, 16), torch.arange(4)
    yield "tiny kernels.softmax", lambda: kernels.softmax(x), lambda: torch.softmax(x, -1)
    yield "tiny kernels.layer_norm", lambda: kernels.layer_norm(x, w, w), lambda: F.layer_norm(x, (32,), w, w)
    yield "tiny kernels.matmul", lambda y=x.T: kernels.matmul(x, y), lambda y=x.T: x @ y
    yield "tiny kernels.attention", lambda: kernels.attention(q, q, q), lambda: F.scaled_dot_product_attention(q, q, q)
    yield "tiny kernels.cross_entropy", lambda: kernels.cross_entropy(x, labels), lambda: F.cross_entropy(x, labels)


def least_seconds(calls: list[Callable[[], object]], budget: float) -> list[float]:
    best, end = [float("inf")] * len(calls), time.perf_counter() + budget
    while time.perf_counter() < end:
        for at, call in enumerate(calls):
            repeats = 20 if best[at] < 1e-3 else 1
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[at] = min(best[at], (time.perf_counter() - start) / repeats)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="cases whose name matches this expression")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each case")
    args = parser.parse_args()
    print(f"{'':52} {'ours, us':>10} {'times PyTorch':>14}   ({torch.get_num_threads()} threads)")
    for name, ours, theirs in cases():
        if re.search(args.only, name):
            torch.testing.assert_close(ours().clone(), theirs(), rtol=1e-4, atol=1e-4)
            mine, other = least_seconds([ours, theirs], args.seconds)
            print(f"{name:52} {mine * 1e6:10.1f} {other / mine:14.2f}", flush=True)


if __name__ == "__main__":
    main()
