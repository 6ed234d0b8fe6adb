"""Attention's forward pass: an online softmax over tiles of keys, so that the scores never reach memory."""

from __future__ import annotations

from typing import Any

import tilewright as tw
import tilewright.language as tl
from tilewright.kernels.attention_rules import (
    ANY_SIZE,
    INTERIOR,
    LOG2_E,
    RULES_SCHEMA,
    Rules,
    adjust,
    load_rotated,
    padded_dim,
    rotated,
    score_arguments,
    slope_of,
    walk_arguments,
    walk_of,
)
from tilewright.kernels.row_softmax import LOWEST, finite
from tilewright.kernels.support.arrays import Array, empty, index_type, strides, wide_name
from tilewright.kernels.support.operators import operator
from tilewright.kernels.support.pieces import Strides, Tile, load_matrix, span, store_matrix
from tilewright.kernels.support.tiling import Config, cdiv, fitting, machine_of


@tw.jit
def begin(ROWS: tl.constexpr, DIM: tl.constexpr, WIDE: tl.constexpr) -> Any:
    """The running state of each query: its weighted sum of values, its largest exponent, and its sum of weights."""
    return tl.zeros((ROWS, DIM), WIDE), tl.full((ROWS,), LOWEST, WIDE), tl.zeros((ROWS,), WIDE)


@tw.jit
def attend(state: Any, scores: Tile, factor: Tile, values: Tile, MASKED: tl.constexpr) -> Any:
    total, peak, norm = state
    higher = tl.maximum(peak, tl.max(scores, axis=1) * factor)
    level = finite(higher) if MASKED else higher
    weights, shrink = tl.exp2(scores * factor - level[:, None]), tl.exp2(peak - level)
    total = tl.dot(weights.to(values.dtype), values, total * shrink[:, None], input_precision="ieee")
    return total, higher, norm * shrink + tl.sum(weights, axis=1)


@tw.jit
def conclude(state: Any, unseen: tl.constexpr) -> tuple[Tile, Tile]:
    """The output, and log2 of the sum of weights. A query that saw no key gives zeros, and `unseen`."""
    total, peak, norm = state
    return total * tl.where(norm == 0, 0.0, 1 / norm)[:, None], tl.where(norm == 0, unseen, peak + tl.log2(norm))


@tw.jit(do_not_specialize_on_alignment=ANY_SIZE)
def attention_kernel(
    out: Tile, lse: Tile, q: Tile, k: Tile, v: Tile, q_at: Strides, k_at: Strides, v_at: Strides, q_turn: Any,
    k_turn: Any, heads: Tile, q_len: Tile, k_len: Tile, scale: tl.float64, slopes: Tile, window: Tile, lists: Tile,
    lists_at: Strides, reach: Any, PHASES: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, DIM: tl.constexpr,
    CAUSAL: tl.constexpr, SCALED: tl.constexpr, WIDE: tl.constexpr, INDEX: tl.constexpr, OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(q_len, OWN)
    plane, tile = (tl.program_id(0) // tiles).to(INDEX), tiles - 1 - tl.program_id(0) % tiles  # the longest walks first
    batch, head, m, d = plane // heads, plane % heads, span(tile, OWN, INDEX), span(0, DIM, INDEX)
    k += batch * k_at[0] + head // GROUP * k_at[1]
    v += batch * v_at[0] + head // GROUP * v_at[1]
    queries = load_rotated(q + batch * q_at[0] + head * q_at[1], q_at, m, q_len, *q_turn, k_len - q_len, D, DIM)
    i, factor, slope = m[:, None] + (k_len - q_len), tl.cast(scale * LOG2_E, WIDE), slope_of(slopes, head, WIDE)
    listed, bounds = walk_of(lists, lists_at, batch, head, tile, k_len - q_len, reach, k_len, OWN, STEP)
    state = begin(OWN, DIM, WIDE)
    for phase in PHASES:
        for step in range(bounds[phase][0], bounds[phase][1]):
            n = span(step if listed is None else tl.load(listed + step), STEP, INDEX)
            scores = tl.dot(queries, load_rotated(k, k_at, n, k_len, *k_turn, 0, D, DIM).T, input_precision="ieee")
            scores, rest = adjust(
                scores, i, n[None, :], factor, slope, window, k_len, CAUSAL, phase != INTERIOR, SCALED
            )
            state = attend(state, scores, rest, load_matrix(v, v_at, n, d, k_len, D), phase != INTERIOR)
    result, exponent = conclude(state, float("inf"))  # which makes every weight zero in the backward pass
    store_matrix(out + plane * q_len * D, (D, 1), m, d, q_len, D, result)
    tl.store(lse + plane * q_len + m, exponent, mask=m < q_len)


def tiles_for(q: Array, rules: Rules, own: int, hopper: dict[int, tuple[int, int, int]]) -> Config:
    """`hopper` gives OWN, STEP and the stages for 16-bit operands by the head's size; other devices get less."""
    machine, dim = machine_of(q), padded_dim(q)
    OWN, STEP, stages = hopper[max(dim, 64)]
    if not machine.is_gpu:
        OWN, STEP = 128, 64
    elif q.itemsize > 2:
        OWN, STEP, stages = 32, 32 if dim * q.itemsize <= 512 else 16, 2
    elif not machine.wide_mma:
        OWN, STEP, stages = OWN if dim <= 128 else 64, STEP // 2, 2
    OWN = fitting(own, OWN, least=min(OWN, 64))
    if rules.block_mask is not None:
        OWN, STEP = min(OWN, rules.block_size), min(STEP, rules.block_size)
    return {"OWN": OWN, "STEP": STEP, "num_warps": fitting(OWN // 16, 16, 4), "num_stages": stages}


FORWARD_TILES = {64: (64, 128, 2), 128: (128, 128, 2), 256: (128, 64, 2)}


@operator(
    f"(Tensor q, Tensor k, Tensor v, {RULES_SCHEMA}) -> (Tensor, Tensor)",
    results=lambda q, *_: (empty(q, q.shape), empty(q, q.shape[:3], wide_name(q))),
)
def attention_op(
    out: Array, lse: Array, q: Array, k: Array, v: Array, scale: float, causal: bool, window: int | None,
    slopes: Array, cos: Array, sin: Array, block_mask: Array, block_size: int,
) -> None:  # fmt: skip
    rules = Rules(scale, causal, window, slopes, cos, sin, block_mask, block_size)
    config = tiles_for(q, rules, q.shape[2], FORWARD_TILES)
    tiles, k_turn = cdiv(q.shape[2], config["OWN"]), (cos, sin)
    if cos is not None:  # the tables take some of the shared memory
        config["STEP"] = min(config["STEP"], 64)
    if cos is not None and tiles > 1:  # each tile of queries would turn every key again
        k, k_turn = rotated(k, rules, 0), (None, None)
    attention_kernel[(q.shape[0] * q.shape[1] * tiles,)](
        out, lse, q, k, v, strides(q), strides(k), strides(v), (cos, sin), k_turn, INDEX=index_type(out, q, k, v),
        **score_arguments(rules, q, k), **walk_arguments(rules, q, k, config["OWN"], config["STEP"]), **config,
    )  # fmt: skip
