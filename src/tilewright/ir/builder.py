"""Appends checked ops to a block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tilewright.errors import Span
from tilewright.ir.core import Block, Op, OpT, Value
from tilewright.ir.ops import Arange, Binary, Broadcast, Cast, Compare, Const, Reshape, Select, with_extent
from tilewright.ir.types import DType, Shape, Type


class Builder:
    """`build(Unary("neg", x))` gives the one result of a new op, and `build.emit(op)` gives the op."""

    def __init__(self, block: Block | None = None, span: Span | None = None) -> None:
        self.block, self.span = block or Block(), span

    def emit(self, op: OpT) -> OpT:
        op.span = op.span or self.span
        op.results = tuple([Value(type, op) for type in op.result_types()])
        self.block.ops.append(op)
        return op

    def __call__(self, op: Op) -> Value:
        return self.emit(op).results[0]

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def const(self, number: float, dtype: DType, shape: Shape = ()) -> Value:
        return self(Const(float(number) if dtype.is_float else dtype.wrap(int(number)), Type(dtype, shape)))

    def like(self, model: Value, x: Value | float) -> Value:
        """`x` as it is, or a number as a constant of the type of `model`."""
        return x if isinstance(x, Value) else self.const(x, model.dtype, model.shape)

    def binary(self, fn: str, a: Value, b: Value | float) -> Value:
        return self(Binary(fn, a, self.like(a, b)))

    def compare(self, fn: str, a: Value, b: Value | float) -> Value:
        return self(Compare(fn, a, self.like(a, b)))

    def select(self, condition: Value, if_true: Value, if_false: Value | float) -> Value:
        return self(Select(self.broadcast(condition, if_true.shape), if_true, self.like(if_true, if_false)))

    def cast(self, x: Value, to: DType) -> Value:
        return x if x.element is to else self(Cast(x, to))

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self(Broadcast(x, shape))

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self(Reshape(x, shape))

    def indices(self, shape: Shape, axis: int) -> Value:
        """Each element's index along `axis`, with extent one on the other axes."""
        return self.reshape(self(Arange(shape[axis])), with_extent((1,) * len(shape), axis, shape[axis]))
