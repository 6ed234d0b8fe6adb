"""Small tile functions and kernels that several of the library's kernels use."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
import tilewright.language as tl
from tilewright.kernels.support.arrays import Array, empty, index_type, strides, wide_name, wide_type
from tilewright.kernels.support.operators import operator
from tilewright.kernels.support.tiling import cdiv, fitting

# Annotations for what a kernel is given. The compiler reads neither.
Tile = Any  # a pointer, a number or a tile at run time, or None
Strides = Any  # a tuple with one stride for each axis of an array

BAND = 8  # rows of tiles that are walked together, so that their operands stay in the L2 cache


@tw.jit
def span(block: Tile, SIZE: tl.constexpr, INDEX: tl.constexpr) -> Tile:
    """The indices of one block of an axis."""
    return tl.cast(block, INDEX) * SIZE + tl.arange(0, SIZE)


@tw.jit
def banded(tile: Tile, down: Tile, across: Tile) -> tuple[Tile, Tile]:
    """The row and the column of a tile's number."""
    top, place = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = min(down - top, BAND)
    return top + place % height, place // height


@tw.jit
def load_matrix(
    x: Tile, x_at: Strides, rows: Tile, cols: Tile, n_rows: Tile, n_cols: Tile, other: tl.constexpr = 0.0
) -> Tile:
    """x[rows, cols] through the last two strides, with `other` beyond the edges."""
    inside = (rows[:, None] < n_rows) & (cols[None, :] < n_cols)
    return tl.load(x + rows[:, None] * x_at[-2] + cols[None, :] * x_at[-1], mask=inside, other=other)


@tw.jit
def store_matrix(x: Tile, x_at: Strides, rows: Tile, cols: Tile, n_rows: Tile, n_cols: Tile, value: Tile) -> None:
    inside = (rows[:, None] < n_rows) & (cols[None, :] < n_cols)
    tl.store(x + rows[:, None] * x_at[-2] + cols[None, :] * x_at[-1], value, mask=inside)


@tw.jit
def column_sum_kernel(
    out: Tile, x: Tile, x_at: Strides, rows: Tile, cols: Tile, share: Tile, TM: tl.constexpr, TN: tl.constexpr,
    WIDE: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    n, part = span(tl.program_id(0), TN, INDEX), tl.program_id(1)
    total = tl.zeros((TM, TN), WIDE)
    for block in range(part * share, (part + 1) * share):
        total += load_matrix(x, x_at, span(block, TM, INDEX), n, rows, cols).to(WIDE)
    tl.store(out + part.to(INDEX) * cols + n, tl.sum(total, axis=0), mask=n < cols)


def column_sum(out: Array, x: Array) -> None:
    """Adds up the rows of a matrix into a dense `out`, in a fixed order. A tall matrix takes two passes."""
    rows, cols = x.shape
    TM = fitting(rows, 16, least=1)
    TN, blocks = 2048 // TM, cdiv(rows, TM)
    parts = max(min(blocks // 8, 512 // max(cdiv(cols, TN), 1)), 1)
    sums = out if parts == 1 else empty(x, (parts, cols), wide_name(x))
    column_sum_kernel[(cdiv(cols, TN), parts)](
        sums, x, strides(x), rows, cols, cdiv(blocks, parts), TM, TN, wide_type(x), index_type(x)
    )
    if parts > 1:
        column_sum(out, sums)


@operator("(Tensor x, str dtype) -> Tensor", results=lambda x, dtype: empty(x, x.shape[1:], dtype))
def sum_first_axis_op(out: Array, x: Array, dtype: str) -> None:
    column_sum(out, x.reshape(x.shape[0], math.prod(x.shape[1:])))
