"""Ops that move elements about. Every element is different, so none can stand in for another."""

import math

import numpy as np
from support.arrays import blank, each, same, whole
from support.sources import load
from support.tiles import get, put

import tilewright as tw
import tilewright.language as tl


def distinct(shape, dtype):
    return np.random.default_rng(0).permutation(math.prod(shape)).reshape(shape).astype(dtype)


def check(launch, x, expression, want, warps=4):
    source = f"""
    from support.tiles import get, put

    @tw.jit
    def kernel(source, out):
        x = get(source, {x.shape})
        put(out, {expression})
    """
    out = blank(want.shape, x.dtype)
    launch(load(source)["kernel"], 1, x, out, num_warps=warps)
    same(out, want)


@each(
    "shape,order,dtype,warps",
    [
        ((32, 32), (1, 0), np.float32, 4),
        ((128, 64), (1, 0), np.float16, 8),
        ((16, 64), (1, 0), np.int8, 1),
        ((64, 2), (1, 0), np.float64, 2),
        ((5, 13), (1, 0), np.int16, 4),
        ((4, 8, 16), (2, 0, 1), np.int32, 4),
        ((3, 6, 10), (1, 2, 0), np.int64, 2),
        ((2, 4, 1, 8), (3, 2, 0, 1), np.uint8, 4),
    ],
)
def test_permute(launch, shape, order, dtype, warps):
    x = distinct(shape, dtype)
    check(launch, x, f"tl.permute(x, {order})", x.transpose(order), warps)


@each(
    "before,after",
    [((8, 32), (256,)), ((512,), (4, 16, 8)), ((6, 10), (60,)), ((6, 10), (4, 15)), ((3, 64), (3, 8, 8)), ((1, 1), ())],
)
def test_reshape_between_transposes(launch, before, after):
    x = distinct(before, np.int32)
    flip = [tuple(reversed(range(len(shape)))) for shape in (before, after)]
    reshaped = f"tl.reshape(tl.permute(x, {flip[0]}), {after})"
    check(launch, x, f"tl.permute({reshaped}, {flip[1]})" if after else reshaped, x.T.reshape(after).T)


@each("shape,full", [((1, 64), (32, 64)), ((32, 1), (32, 16)), ((3, 1, 5), (3, 7, 5)), ((1,), (100,))])
def test_broadcast(launch, shape, full):
    x = distinct(shape, np.float32)
    check(launch, x, f"tl.broadcast_to(x, {full})", np.broadcast_to(x, full))


@each("shape", [(64,), (16, 32), (5, 6)])
def test_join_and_interleave(launch, shape):
    x = distinct(shape, np.int16)
    check(launch, x, "tl.join(x, -x)", np.stack([x, -x], -1))
    check(launch, x, "tl.interleave(x, -x)", np.stack([x, -x], -1).reshape(*shape[:-1], -1))


@each("shape", [(2,), (256, 2), (8, 16, 2), (7, 2)])
def test_split(launch, shape):
    x = distinct(shape, np.float32)
    check(launch, x, "tl.split(x)[0] * 1000 + tl.split(x)[1]", x[..., 0] * 1000 + x[..., 1])


@each("shape,axis", [((64,), 0), ((8, 32), 0), ((8, 32), 1), ((3, 5), 1)])
def test_cat_and_flip(launch, shape, axis):
    x = distinct(shape, np.int32)
    check(launch, x, f"tl.cat(x, -tl.flip(x, {axis}), dim={axis})", np.concatenate([x, -np.flip(x, axis)], axis))


@each("index", ["3", ":, 17", "8:, :32", "1:14:3, 5:", "::-1, ::2", "-1, -1"])
def test_slices(launch, index):
    x = distinct((16, 64), np.float32)
    check(launch, x, f"x[{index}]", eval(f"x[{index}]"))


@each("shape,descending", [((64,), False), ((4, 32), True), ((512,), True)])
def test_sort(launch, shape, descending):
    x = distinct(shape, np.float32)
    check(launch, x, f"tl.sort(x, descending={descending})", np.sort(x)[..., :: -1 if descending else 1])


def test_top_k(launch):
    x = distinct((4, 64), np.int32)
    check(launch, x, "tl.topk(x, 8)", np.sort(x)[:, :-9:-1])


@tw.jit
def gather(x, index, out, HAVE: tl.constexpr, WANT: tl.constexpr, AXIS: tl.constexpr):
    put(out, tl.gather(get(x, HAVE), get(index, WANT), AXIS))


@each(
    "have,want,axis,dtype",
    [((256,), (64,), 0, np.float32), ((16, 32), (64, 32), 0, np.int8), ((5, 12), (5, 7), 1, np.float64)],
)
def test_gather(launch, have, want, axis, dtype):
    x, index, out = distinct(have, dtype), whole(want, np.int32, 0, have[axis] - 1), blank(want, dtype)
    launch(gather, 1, x, index, out, have, want, axis)
    same(out, np.take_along_axis(x, index, axis))


@tw.jit
def turn_pointers_and_masks(x, out, n, M: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
    keep = tl.load(x + at) % 3 != 0
    put(out, tl.load(tl.trans(x + at), mask=tl.trans(keep & (at < n)), other=-1))


@each("m,n", [(16, 32), (6, 10)])
def test_pointers_and_booleans_can_be_rearranged(launch, m, n):
    x, out = distinct((m, n), np.int32), blank((n, m), np.int32)
    launch(turn_pointers_and_masks, 1, x, out, 50, m, n)
    same(out, np.where((x % 3 != 0) & (np.arange(m * n).reshape(m, n) < 50), x, -1).T)


def test_a_tile_meets_its_own_transpose(launch):
    x = distinct((64, 64), np.float32)
    check(launch, x, "x - 2 * x.T", x - 2 * x.T)
