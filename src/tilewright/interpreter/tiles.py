"""The pure ops without regions: each is a function of the op and of its operands' arrays, in order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright import ir
from tilewright.interpreter import arithmetic
from tilewright.interpreter.arithmetic import Array, numpy_type


def _const(op: ir.Const) -> Array:
    number = arithmetic.from_python(op.value, op.type.element)
    return np.broadcast_to(number, op.type.shape) if op.type.shape else number


def _add_pointer(op: ir.AddPtr, pointer: Array, offset: Array) -> Array:
    return pointer + offset.astype(np.int64) * op.pointer.pointee.size


def _slice(op: ir.Slice, x: Array) -> Array:
    return np.take(x, op.start + op.step * np.arange(op.length), op.axis)


def _gather(op: ir.Gather, x: Array, index: Array) -> Array:
    return np.take_along_axis(x, np.clip(index, 0, x.shape[op.axis] - 1), op.axis)


def _histogram(op: ir.Histogram, x: Array) -> Array:
    return np.bincount(x[(x >= 0) & (x < op.bins)], minlength=op.bins).astype(np.int32)


# These only move elements about, so they apply to arrays of any type.
REARRANGEMENTS: dict[type[ir.Op], Callable[..., Array]] = {
    ir.Hint: lambda op, x: x,
    ir.Broadcast: lambda op, x: np.broadcast_to(x, op.shape),
    ir.Reshape: lambda op, x: np.reshape(x, op.shape),
    ir.Permute: lambda op, x: np.transpose(x, op.order),
    ir.Slice: _slice,
    ir.Concat: lambda op, a, b: np.concatenate([a, b], op.axis),
}

PURE_OPS: dict[type[ir.Op], Callable[..., Array]] = {
    **REARRANGEMENTS,
    ir.Const: _const,
    ir.Arange: lambda op: np.arange(op.length, dtype=np.int32),
    ir.Unary: lambda op, x: arithmetic.unary(op.fn, x, op.x.dtype),
    ir.Binary: lambda op, a, b: arithmetic.binary(op.fn, a, b, op.a.dtype),
    ir.Fma: lambda op, a, b, c: arithmetic.fma(a, b, c, op.a.dtype),
    ir.Compare: lambda op, a, b: arithmetic.compare(op.fn, a, b),
    ir.Select: lambda op, condition, a, b: np.where(condition, a, b),
    ir.Cast: lambda op, x: arithmetic.cast(x, op.x.dtype, op.to, op.rounding),
    ir.Bitcast: lambda op, x: np.asarray(x).view(numpy_type(op.to)),
    ir.AddPtr: _add_pointer,
    ir.Gather: _gather,
    ir.Histogram: _histogram,
    ir.Microscaled: lambda op, x, *_: x,
    ir.Dot: lambda op, a, b, acc: arithmetic.dot(a, b, acc, op.acc.dtype),
}

Combine = Callable[[list[Array], list[Array]], list[Array]]


def reduce(inputs: list[Array], axis: int, combine: Combine) -> list[Array]:
    """Combines neighbours pairwise, which keeps rounding errors small, as they are on a GPU."""
    rows = [np.moveaxis(x, axis, 0) for x in inputs]
    while (count := len(rows[0])) > 1:
        paired = combine([x[0 : count - 1 : 2] for x in rows], [x[1::2] for x in rows])
        rows = [np.concatenate([pairs, x[-1:]]) for pairs, x in zip(paired, rows, strict=True)] if count % 2 else paired
    return [x[0] for x in rows]


def scan(inputs: list[Array], axis: int, reverse: bool, combine: Combine) -> list[Array]:
    """Each round doubles the run of elements that every position has taken in."""
    direction = slice(None, None, -1 if reverse else 1)
    rows = [np.moveaxis(x, axis, 0)[direction] for x in inputs]
    reach = 1
    while reach < len(rows[0]):
        later = combine([x[:-reach] for x in rows], [x[reach:] for x in rows])
        rows = [np.concatenate([x[:reach], rest]) for x, rest in zip(rows, later, strict=True)]
        reach *= 2
    return [np.moveaxis(x[direction], 0, axis) for x in rows]
