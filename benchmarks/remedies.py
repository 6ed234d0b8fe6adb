#!/usr/bin/env python3
"""Times a kernel with each kind of loss that `tilewright explain` reports, beside the same kernel with its remedy.

    python benchmarks/remedies.py [--device cuda] [KIND ...]

The line that `explain` must name ends in `# slow`. The two take turns, and medians count.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tilewright as tw
import tilewright.language as tl
from tilewright.language.extra import libdevice

Tile = tl.tensor


@tw.jit
def transposing_copy(x: Tile, out: Tile, n: Tile, ROWS: tl.constexpr) -> None:
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    columns = tl.load(x + j * n + i)  # slow
    tl.store(out + i * n + j, columns)


@tw.jit
def look_up(table: Tile, out: Tile, index: Tile, n: Tile, BY_ROWS: tl.constexpr) -> None:
    i = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    j = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    rows = (tl.load(index + i) + i * 1237) % n
    found = tl.load(table + (rows * n + j if BY_ROWS else rows + j * n))  # slow
    tl.store(out + i * n + j, found)


@tw.jit
def shifted_rows(x: Tile, out: Tile, starts: Tile, PROMISED: tl.constexpr) -> None:
    start = tl.load(starts + tl.program_id(0)) + tl.program_id(0) * 2048
    if PROMISED:
        start = tl.multiple_of(start, 16)
    j = tl.arange(0, 2048)
    row = tl.load(x + start + j)  # slow
    tl.store(out + start + j, row)


@tw.jit
def total(x: Tile, out: Tile, SUMMED: tl.constexpr) -> None:
    j = tl.arange(0, 1024)
    values = tl.load(x + tl.program_id(0) * 1024 + j)
    if SUMMED:
        tl.atomic_add(out, tl.sum(values))
    else:
        tl.atomic_add(out + 0 * j, values)  # slow


@tw.jit
def column_sums(x: Tile, out: Tile, ROWS: tl.constexpr, COPIES: tl.constexpr) -> None:
    j = tl.arange(0, 256)
    rows = tl.load(x + (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]) * 256 + j[None, :])
    tl.atomic_add(out + tl.program_id(0) % COPIES * 256 + j if COPIES > 1 else out + j, tl.sum(rows, 0))  # slow


@tw.jit
def decay(x: Tile, out: Tile, rate: tl.float64, NARROWED: tl.constexpr) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + i) * (rate.to(tl.float32) if NARROWED else rate)  # slow
    for _ in range(8):
        values = tl.exp(-values)
    tl.store(out + i, values)


@tw.jit
def product(a: Tile, b: Tile, c: Tile, n: Tile, ROWS: tl.constexpr, PRECISION: tl.constexpr) -> None:
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    k = tl.arange(0, 32)
    sums = tl.zeros((ROWS, 64), tl.float32)
    for start in range(0, n, 32):
        left, right = tl.load(a + i * n + start + k[None, :]), tl.load(b + (start + k[:, None]) * n + j)
        sums = tl.dot(left, right, sums, input_precision=PRECISION)  # slow
    tl.store(c + i * n + j, sums)


@tw.jit
def fenced_product(a: Tile, b: Tile, c: Tile, n: Tile, ROWS: tl.constexpr, FENCED: tl.constexpr) -> None:
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    k = tl.arange(0, 32)
    sums = tl.zeros((ROWS, 64), tl.float32)
    for start in range(0, n, 32):
        right = tl.load(b + (start + k[:, None]) * n + j, volatile=FENCED)  # slow
        sums += tl.dot(tl.load(a + i * n + start + k[None, :]), right)
    tl.store(c + i * n + j, sums)


@tw.jit
def series(x: Tile, out: Tile, n: Tile, ONCE: tl.constexpr) -> None:
    j, shift = tl.arange(0, 1024), tl.load(x + tl.program_id(0))
    sums = tl.zeros((1024,), tl.float32) if ONCE else 0.0
    for start in range(0, n, 1024):
        terms = 1 / (1 + start + j + shift)
        sums += terms if ONCE else tl.sum(terms)  # slow
    tl.store(out + tl.program_id(0), tl.sum(sums) if ONCE else sums)


@tw.jit
def remainders(out: Tile, divisor: Tile, FIXED: tl.constexpr) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    hashed = i.to(tl.int64) * 2654435761
    bucket = hashed % (FIXED if FIXED else divisor)  # slow
    tl.store(out + i, bucket)


@tw.jit
def squash(x: Tile, out: Tile, QUICK: tl.constexpr) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + i)
    for _ in range(16):
        values = 2 * tl.sigmoid(2 * values) - 1 if QUICK else libdevice.tanh(values)  # slow
    tl.store(out + i, values)


@tw.jit
def continued_fraction(x: Tile, out: Tile, QUICK: tl.constexpr) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = fraction = tl.load(x + i)
    for _ in range(16):
        fraction = values / (1 + fraction) if QUICK else tl.div_rn(values, 1 + fraction)  # slow
    tl.store(out + i, fraction)


@tw.jit
def many_sums(x: Tile, out: Tile, n: Tile, WIDTH: tl.constexpr) -> None:
    j = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    sums = tl.zeros((WIDTH,), tl.float32)
    for row in range(n):
        sums = tl.fma(sums, sums, tl.load(x + row * 16 + j))  # slow
    tl.store(out + j, sums)


class Case(NamedTuple):
    kernel: Any
    signature: str
    slow: dict[str, Any]  # constants and launch options
    quick: dict[str, Any]
    grid: Callable[[dict[str, Any]], tuple[int, ...]]
    numbers: tuple[Any, ...] = ()  # the arguments that follow the arrays


SIDE = 4096  # each array has its square of elements
FLOATS, HALVES = "*fp32:16,", "*fp16:16,"


def tiles(meta: dict[str, Any]) -> tuple[int, int]:
    return SIDE // meta["ROWS"], SIDE // 64


CASES = {
    "strided": Case(
        transposing_copy, FLOATS * 2 + "i32:16", {"ROWS": 1}, {"ROWS": 16},
        lambda meta: (SIDE // meta["ROWS"], SIDE // 256), (SIDE,),
    ),
    "strided, in gathered rows": Case(
        look_up, FLOATS * 2 + "*i32:16,i32:16", {"BY_ROWS": False}, {"BY_ROWS": True},
        lambda _: (SIDE // 16, SIDE // 128), (SIDE,),
    ),
    "narrow": Case(
        shifted_rows, HALVES * 2 + "*i32:16", {"PROMISED": False}, {"PROMISED": True}, lambda _: (SIDE**2 // 2048,)
    ),
    "atomics": Case(total, FLOATS + "*fp32:16", {"SUMMED": False}, {"SUMMED": True}, lambda _: (SIDE,)),
    "atomics, across programs": Case(
        column_sums, FLOATS + "*fp32:16", {"ROWS": 2, "COPIES": 1}, {"ROWS": 2, "COPIES": 16},
        lambda _: (SIDE**2 // 512,),
    ),
    "float64": Case(
        decay, FLOATS * 2 + "fp64", {"NARROWED": False}, {"NARROWED": True}, lambda _: (SIDE**2 // 1024,), (0.5,)
    ),
    "tensor cores": Case(
        product, FLOATS * 3 + "i32:16", {"ROWS": 64, "PRECISION": "ieee"}, {"ROWS": 64, "PRECISION": "tf32x3"},
        tiles, (SIDE,),
    ),
    "wgmma": Case(
        product, HALVES * 3 + "i32:16", {"ROWS": 32, "PRECISION": None}, {"ROWS": 64, "PRECISION": None}, tiles, (SIDE,)
    ),
    "pipeline": Case(
        fenced_product, HALVES * 3 + "i32:16", {"ROWS": 64, "FENCED": True}, {"ROWS": 64, "FENCED": False},
        tiles, (SIDE,),
    ),
    "reduction": Case(series, FLOATS * 2 + "i32:16", {"ONCE": False}, {"ONCE": True}, lambda _: (SIDE,), (1 << 16,)),
    "division": Case(remainders, "*i32:16,i32", {"FIXED": 0}, {"FIXED": 1000}, lambda _: (SIDE**2 // 1024,), (1000,)),
    "maths": Case(squash, FLOATS + "*fp32:16", {"QUICK": False}, {"QUICK": True}, lambda _: (SIDE**2 // 1024,)),
    "maths, correctly rounded": Case(
        continued_fraction, FLOATS + "*fp32:16", {"QUICK": False}, {"QUICK": True}, lambda _: (SIDE**2 // 1024,)
    ),
    "spill": Case(
        many_sums, FLOATS * 2 + "i32", {"WIDTH": 4096, "maxnreg": 32}, {"WIDTH": 1024, "maxnreg": 32},
        lambda meta: (SIDE**2 // 2 // meta["WIDTH"],), (64,),
    ),
}  # fmt: skip


def main() -> None:
    import torch
    from run import race

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("kinds", nargs="*", default=list(CASES))
    args = parser.parse_args()
    types = {"*fp32:16": torch.float32, "*fp16:16": torch.float16, "*i32:16": torch.int32}
    for kind in args.kinds:
        case = CASES[kind]
        pointers = [types[entry] for entry in case.signature.split(",") if entry in types]
        arguments = [torch.rand(SIDE**2, device=args.device).to(dtype) for dtype in pointers] + list(case.numbers)
        launch = functools.partial(case.kernel[case.grid], *arguments)
        both = {"slow": functools.partial(launch, **case.slow), "quick": functools.partial(launch, **case.quick)}
        for compile_first in both.values():
            compile_first()
        slow, quick = (1e3 * seconds for seconds in race(both, args.device, 21).values())
        print(f"{kind:26} {slow:9.3f} ms, and {quick:9.3f} ms with the remedy: {slow / quick:5.2f} times as fast")


if __name__ == "__main__":
    main()
