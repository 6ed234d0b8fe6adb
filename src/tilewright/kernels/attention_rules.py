"""Which keys a query sees and how its scores are adjusted: what the forward and backward kernels have in common.

Queries and keys share one line of positions. Key j is at j, and the last query is level with the last key. A program
owns one tile of queries (or of keys) and walks over tiles of the other kind in three phases: a leading edge, an
interior that needs no mask, and a trailing edge. With a block mask it walks a list of tiles instead.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tilewright as tw
import tilewright.language as tl
from tilewright.kernels.support import arrays
from tilewright.kernels.support.arrays import Array, empty, index_type, strides, wide_type
from tilewright.kernels.support.pieces import Strides, Tile, load_matrix, span, store_matrix
from tilewright.kernels.support.tiling import cdiv, fitting

LOG2_E = 1 / math.log(2)
MAX_DIM = 256
LEADING, INTERIOR, TRAILING = 0, 1, 2


class Rules(NamedTuple):
    """The options of `attention`, in the order that its operators take them."""

    scale: float
    causal: bool
    window: int | None
    slopes: Array
    cos: Array
    sin: Array
    block_mask: Array
    block_size: int

    def reach(self, from_keys: bool) -> tuple[int | None, int | None]:
        """How far behind and ahead of itself a query (or a key) meets the other kind. None is no limit."""
        pair = None if self.window is None else self.window - 1, 0 if self.causal else None
        return (pair[1], pair[0]) if from_keys else pair


RULES_SCHEMA = (
    "float scale, bool causal, int? window, Tensor? slopes, Tensor? cos, Tensor? sin, "
    "Tensor? block_mask, int block_size"
)
ANY_SIZE = ("heads", "k_len", "window", "reach", "lists_at")  # arguments whose divisors are not worth a compilation


@tw.jit
def adjust(
    scores: Tile, i: Tile, j: Tile, scale: Tile, slope: Tile, window: Tile, k_len: Tile, CAUSAL: tl.constexpr,
    MASKED: tl.constexpr, SCALED: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """Scores of the queries at `i` for the keys at `j`, and a positive factor that makes them exponents of 2.

    Unless they must be SCALED at once, the factor is left to fuse with the subtraction that follows.
    """
    if SCALED:
        scores, scale = scores * scale, 1.0
    if slope is not None:
        scores -= slope * tl.abs(i - j).to(scores.dtype)
    if MASKED:
        seen = j <= i if CAUSAL else j < k_len
        if window is not None:
            seen &= j > i - window
        scores = tl.where(seen, scores, -float("inf"))
    return scores, scale


@tw.jit
def slope_of(slopes: Tile, head: Tile, WIDE: tl.constexpr) -> Tile:
    return None if slopes is None else tl.load(slopes + head).to(WIDE) * LOG2_E


@tw.jit
def phase_bounds(own: Tile, reach: Any, length: Tile, OWN: tl.constexpr, STEP: tl.constexpr) -> Any:
    """The four tile numbers between which the phases lie, for the OWN positions from `own` on."""
    first, inner_first, inner_last, last = 0, 0, length // STEP, tl.cdiv(length, STEP)
    if reach[1] is not None:
        inner_last = min(max(own + reach[1] + 1, 0), length) // STEP
        last = tl.cdiv(min(max(own + reach[1] + OWN, 0), length), STEP)
    if reach[0] is not None:
        first = max(own - reach[0], 0) // STEP
        inner_first = min(tl.cdiv(max(own - reach[0] + OWN - 1, 0), STEP), last)
        inner_last = max(inner_last, inner_first)
    return first, inner_first, inner_last, last


@tw.jit
def walk_of(
    lists: Tile, lists_at: Strides, batch: Tile, head: Tile, tile: Tile, offset: Tile, reach: Any, length: Tile,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> Any:  # fmt: skip
    """A program's list of tiles, or None; and the start and the end of each phase."""
    if lists is None:
        first, inner_first, inner_last, last = phase_bounds(tile * OWN + offset, reach, length, OWN, STEP)
        return None, ((first, inner_first), (inner_first, inner_last), (inner_last, last))
    lists += batch * lists_at[0] + head * lists_at[1] + tile.to(batch.dtype) * lists_at[2]
    whole = 0, tl.load(lists)
    return lists + 1, (whole, whole, whole)


@tw.jit(do_not_specialize_on_alignment=(*ANY_SIZE, "tiles", "offset", "length", "mask_at"))
def list_kernel(
    lists: Tile, mask: Tile, lists_at: Strides, mask_at: Strides, heads: Tile, tiles: Tile, offset: Tile, reach: Any,
    length: Tile, block_size: Tile, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes how many tiles one program must visit, and then their numbers."""
    tile, plane = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    lists += plane // heads * lists_at[0] + plane % heads * lists_at[1] + tile.to(tl.int64) * lists_at[2]
    mask += (
        plane // heads * mask_at[0] + plane % heads * mask_at[1] + (tile * OWN // block_size).to(tl.int64) * mask_at[2]
    )
    first, _, _, last = phase_bounds(tile * OWN + offset, reach, length, OWN, STEP)
    count = 0
    for start in range(first, last, 128):
        step = start + tl.arange(0, 128)
        wanted = tl.load(mask + (step * STEP // block_size).to(tl.int64) * mask_at[3], mask=step < last, other=False)
        tl.store(lists + count + tl.cumsum(wanted.to(tl.int32)), step, mask=wanted)
        count += tl.sum(wanted.to(tl.int32))
    tl.store(lists, count)


def walk_arguments(rules: Rules, q: Array, k: Array, OWN: int, STEP: int, from_keys: bool = False) -> dict[str, Any]:
    """What a kernel needs for `walk_of`, and the PHASES that it has."""
    own, length = (k.shape[2], q.shape[2]) if from_keys else (q.shape[2], k.shape[2])
    reach, mask = rules.reach(from_keys), rules.block_mask
    leading, trailing = reach[0] is not None, reach[1] is not None or length % STEP != 0
    if mask is None:
        phases = (LEADING,) * leading + (INTERIOR,) + (TRAILING,) * trailing
        return {"lists": None, "lists_at": None, "reach": reach, "PHASES": phases}
    mask, tiles = mask.swapaxes(2, 3) if from_keys else mask, cdiv(own, OWN)
    lists = empty(q, (*mask.shape[:2], tiles, cdiv(length, STEP) + 1), "int32")
    list_kernel[(math.prod(lists.shape[:3]),)](
        lists, mask, strides(lists), strides(mask), mask.shape[1], tiles, length - own, reach, length,
        rules.block_size, OWN, STEP, num_warps=1,
    )  # fmt: skip
    lists_at = strides(arrays.stretched(lists, (*q.shape[:2], *lists.shape[2:])))
    return {
        "lists": lists,
        "lists_at": lists_at,
        "reach": reach,
        "PHASES": (TRAILING if leading or trailing else INTERIOR,),
    }


@tw.jit
def load_rotated(
    x: Tile, x_at: Strides, rows: Tile, length: Tile, cos: Tile, sin: Tile, offset: Tile, D: tl.constexpr,
    DIM: tl.constexpr, SIGN: tl.constexpr = 1,
) -> Tile:  # fmt: skip
    """Rows of D in a tile of DIM. With tables, each pair (d, d + D/2) is turned by the angle of row + offset."""
    d = tl.arange(0, DIM).to(rows.dtype)
    tile = load_matrix(x, x_at, rows, d, length, D)
    if cos is not None:
        HALF: tl.constexpr = D // 2
        WIDE: tl.constexpr = tl.float64 if tile.dtype == tl.float64 else tl.float32
        c = load_matrix(cos + offset * HALF, (HALF, 1), rows, tl.arange(0, HALF), length, HALF).to(WIDE)
        s = load_matrix(sin + offset * HALF, (HALF, 1), rows, tl.arange(0, HALF), length, HALF).to(WIDE) * SIGN
        low, high = tile[:, :HALF], tile[:, HALF:D]
        turned = tl.cat(low * c - high * s, high * c + low * s, dim=1).to(tile.dtype)
        tile = turned if D == DIM else tl.cat(turned, tile[:, D:], dim=1)
    return tile


@tw.jit
def rotate_kernel(
    out: Tile, x: Tile, cos: Tile, sin: Tile, x_at: Strides, heads: Tile, length: Tile, offset: Tile, D: tl.constexpr,
    DIM: tl.constexpr, SIGN: tl.constexpr, INDEX: tl.constexpr, TM: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(length, TM)
    plane, m = (tl.program_id(0) // tiles).to(INDEX), span(tl.program_id(0) % tiles, TM, INDEX)
    tile = load_rotated(
        x + plane // heads * x_at[0] + plane % heads * x_at[1], x_at, m, length, cos, sin, offset, D, DIM, SIGN
    )
    store_matrix(out + plane * length * D, (D, 1), m, tl.arange(0, DIM), length, D, tile)


def rotated(x: Array, rules: Rules, offset: int, sign: int = 1, out: Array = None) -> Array:
    """A rotated copy, for an operand that many programs read; `sign` -1 undoes a rotation."""
    (batch, heads, length, D), out = x.shape, empty(x, x.shape) if out is None else out
    rotate_kernel[(batch * heads * cdiv(length, 32),)](
        out, x, rules.cos, rules.sin, strides(x), heads, length, offset, D, padded_dim(x), sign, index_type(out, x), 32
    )
    return out


def padded_dim(x: Array) -> int:
    return fitting(x.shape[-1], MAX_DIM)


def score_arguments(rules: Rules, q: Array, k: Array) -> dict[str, Any]:
    """What every attention kernel is told about the sizes and the scores."""
    return {
        "heads": q.shape[1], "q_len": q.shape[2], "k_len": k.shape[2], "scale": rules.scale, "slopes": rules.slopes,
        "window": rules.window, "GROUP": q.shape[1] // max(k.shape[1], 1), "D": q.shape[3], "DIM": padded_dim(q),
        "CAUSAL": rules.causal, "SCALED": rules.slopes is not None or rules.scale < 1e-30, "WIDE": wide_type(q),
    }  # fmt: skip
