"""Attention's backward pass. The weights are computed again from each query's log-sum-exp, so memory stays linear.

One kernel owns queries and the other owns keys. That repeats two of the five products, but it needs no atomics, and
so gives the same bits every time.
"""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
import tilewright.language as tl
from tilewright.kernels.attention_forward import tiles_for
from tilewright.kernels.attention_rules import (
    ANY_SIZE,
    INTERIOR,
    LOG2_E,
    RULES_SCHEMA,
    Rules,
    adjust,
    rotated,
    score_arguments,
    slope_of,
    walk_arguments,
    walk_of,
)
from tilewright.kernels.support.arrays import Array, empty, index_type, strides, wide_name
from tilewright.kernels.support.operators import operator
from tilewright.kernels.support.pieces import Strides, Tile, column_sum, load_matrix, span, store_matrix
from tilewright.kernels.support.tiling import cdiv, machine_of

QUERY_TILES = {64: (128, 128, 3), 128: (128, 64, 3), 256: (128, 32, 2)}
KEY_TILES = {64: (128, 64, 3), 128: (128, 64, 3), 256: (128, 32, 2)}


@tw.jit(do_not_specialize_on_alignment=ANY_SIZE)
def query_gradient_kernel(
    dq: Tile, out: Tile, delta: Tile, lse: Tile, grad: Tile, q: Tile, k: Tile, v: Tile, grad_at: Strides, q_at: Strides,
    k_at: Strides, v_at: Strides, heads: Tile, q_len: Tile, k_len: Tile, scale: tl.float64, slopes: Tile, window: Tile,
    lists: Tile, lists_at: Strides, reach: Any, PHASES: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    DIM: tl.constexpr, CAUSAL: tl.constexpr, SCALED: tl.constexpr, WIDE: tl.constexpr, INDEX: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `delta`, the product of each output row with its gradient, which the other kernel needs."""
    tiles = tl.cdiv(q_len, OWN)
    plane, tile = (tl.program_id(0) // tiles).to(INDEX), tiles - 1 - tl.program_id(0) % tiles
    batch, head, m, d = plane // heads, plane % heads, span(tile, OWN, INDEX), span(0, DIM, INDEX)
    k += batch * k_at[0] + head // GROUP * k_at[1]
    v += batch * v_at[0] + head // GROUP * v_at[1]
    queries = load_matrix(q + batch * q_at[0] + head * q_at[1], q_at, m, d, q_len, D)
    upstream = load_matrix(grad + batch * grad_at[0] + head * grad_at[1], grad_at, m, d, q_len, D)
    mean = tl.sum(load_matrix(out + plane * q_len * D, (D, 1), m, d, q_len, D).to(WIDE) * upstream, axis=1)
    exponent = tl.load(lse + plane * q_len + m, mask=m < q_len)
    i, factor, slope = m[:, None] + (k_len - q_len), tl.cast(scale * LOG2_E, WIDE), slope_of(slopes, head, WIDE)
    listed, bounds = walk_of(lists, lists_at, batch, head, tile, k_len - q_len, reach, k_len, OWN, STEP)
    total = tl.zeros((OWN, DIM), WIDE)
    for phase in PHASES:
        for step in range(bounds[phase][0], bounds[phase][1]):
            n = span(step if listed is None else tl.load(listed + step), STEP, INDEX)
            keys, values = load_matrix(k, k_at, n, d, k_len, D), load_matrix(v, v_at, n, d, k_len, D)
            scores = tl.dot(queries, keys.T, input_precision="ieee")
            d_weights = tl.dot(upstream, values.T, input_precision="ieee")
            scores, rest = adjust(
                scores, i, n[None, :], factor, slope, window, k_len, CAUSAL, phase != INTERIOR, SCALED
            )
            d_scores = tl.exp2(scores * rest - exponent[:, None]) * (d_weights - mean[:, None])
            total = tl.dot(d_scores.to(keys.dtype), keys, total, input_precision="ieee")
    store_matrix(dq + plane * q_len * D, (D, 1), m, d, q_len, D, total * tl.cast(scale, WIDE))
    tl.store(delta + plane * q_len + m, mean, mask=m < q_len)


@tw.jit(do_not_specialize_on_alignment=ANY_SIZE)
def key_gradient_kernel(
    dk: Tile, dv: Tile, delta: Tile, lse: Tile, grad: Tile, q: Tile, k: Tile, v: Tile, grad_at: Strides, q_at: Strides,
    k_at: Strides, v_at: Strides, member_stride: Tile, heads: Tile, q_len: Tile, k_len: Tile, scale: tl.float64,
    slopes: Tile, window: Tile, lists: Tile, lists_at: Strides, reach: Any, PHASES: tl.constexpr, GROUP: tl.constexpr,
    D: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr, SCALED: tl.constexpr, WIDE: tl.constexpr,
    INDEX: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Here a row of the scores is a key. Each query head of a GROUP writes its own share of the gradients."""
    tiles = tl.cdiv(k_len, OWN)
    plane, tile = (tl.program_id(0) // tiles).to(INDEX), tl.program_id(0) % tiles
    batch, head, n, d = plane // heads, plane % heads, span(tile, OWN, INDEX), span(0, DIM, INDEX)
    q += batch * q_at[0] + head * q_at[1]
    grad += batch * grad_at[0] + head * grad_at[1]
    keys = load_matrix(k + batch * k_at[0] + head // GROUP * k_at[1], k_at, n, d, k_len, D)
    values = load_matrix(v + batch * v_at[0] + head // GROUP * v_at[1], v_at, n, d, k_len, D)
    factor, slope = tl.cast(scale * LOG2_E, WIDE), slope_of(slopes, head, WIDE)
    listed, bounds = walk_of(lists, lists_at, batch, head, tile, q_len - k_len, reach, q_len, OWN, STEP)
    for_keys, for_values = tl.zeros((OWN, DIM), WIDE), tl.zeros((OWN, DIM), WIDE)
    for phase in PHASES:
        for step in range(bounds[phase][0], bounds[phase][1]):
            m = span(step if listed is None else tl.load(listed + step), STEP, INDEX)
            queries, upstream = load_matrix(q, q_at, m, d, q_len, D), load_matrix(grad, grad_at, m, d, q_len, D)
            exponent = tl.load(lse + plane * q_len + m, mask=m < q_len)
            mean = tl.load(delta + plane * q_len + m, mask=m < q_len)
            scores = tl.dot(keys, queries.T, input_precision="ieee")
            d_weights = tl.dot(values, upstream.T, input_precision="ieee")
            i = m[None, :] + (k_len - q_len)
            scores, rest = adjust(
                scores, i, n[:, None], factor, slope, window, k_len, CAUSAL, phase != INTERIOR, SCALED
            )
            weights = tl.exp2(scores * rest - exponent[None, :])
            for_values = tl.dot(weights.to(upstream.dtype), upstream, for_values, input_precision="ieee")
            d_scores = weights * (d_weights - mean[None, :])
            for_keys = tl.dot(d_scores.to(queries.dtype), queries, for_keys, input_precision="ieee")
    at = plane % GROUP * member_stride + plane // GROUP * k_len * D
    if dk is not None:
        store_matrix(dk + at, (D, 1), n, d, k_len, D, for_keys * tl.cast(scale, WIDE))
    if dv is not None:
        store_matrix(dv + at, (D, 1), n, d, k_len, D, for_values)


@operator(
    f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor grad, {RULES_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    results=lambda q, k, v, *_: tuple(empty(x, x.shape) for x in (q, k, v)),
)
def attention_gradient_op(
    dq: Array, dk: Array, dv: Array, q: Array, k: Array, v: Array, out: Array, lse: Array, grad: Array, *options: Any
) -> None:
    rules, planes, offset = Rules(*options), q.shape[0] * q.shape[1], k.shape[2] - q.shape[2]
    if turned := rules.cos is not None:
        q, k = rotated(q, rules, offset), rotated(k, rules, 0)
    common, size = score_arguments(rules, q, k), math.prod(k.shape)
    group = common["GROUP"]
    raw_dq, raw_dk = (empty(x, x.shape) if turned else x for x in (dq, dk))
    shares = [x if group == 1 else empty(k, (group, size), wide_name(k)) for x in (raw_dk, dv)]
    inputs = empty(lse, lse.shape), lse, grad, q, k, v, strides(grad), strides(q), strides(k), strides(v)
    common["INDEX"] = index_type(dq, q, k, v, grad, shares[0])

    config = tiles_for(q, rules, q.shape[2], QUERY_TILES)
    walk = walk_arguments(rules, q, k, config["OWN"], config["STEP"])
    query_gradient_kernel[(planes * cdiv(q.shape[2], config["OWN"]),)](raw_dq, out, *inputs, **common, **walk, **config)
    config = tiles_for(q, rules, k.shape[2], KEY_TILES)
    walk = walk_arguments(rules, q, k, config["OWN"], config["STEP"], from_keys=True)
    both_fit = common["DIM"] <= 128 or not machine_of(q).is_gpu  # in registers; if not, each has a launch of its own
    for outputs in [shares] if both_fit else [(shares[0], None), (None, shares[1])]:
        key_gradient_kernel[(planes * cdiv(k.shape[2], config["OWN"]),)](
            *outputs, *inputs, size, **common, **walk, **config
        )

    if group != 1:
        column_sum(raw_dk, shares[0])
        column_sum(dv, shares[1])
    if turned:
        rotated(raw_dq, rules, offset, -1, dq)
        rotated(raw_dk, rules, 0, -1, dk)
