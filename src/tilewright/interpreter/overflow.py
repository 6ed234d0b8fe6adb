"""Follows what 32-bit arithmetic would have given had it not wrapped, as far as that stays affine.

Wrapping is legal, and hashes rely on it. It is a fault only if it reaches an address through nothing but sums,
products and changes of shape: a `%`, `&` or `>>` on the way ends the trail.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright import ir
from tilewright.interpreter.arithmetic import Array
from tilewright.interpreter.tiles import PURE_OPS, REARRANGEMENTS
from tilewright.ir import Op, Value

_AFFINE: dict[str, Callable[..., Array]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "shl": np.left_shift, "neg": np.negative,
}  # fmt: skip


class Unwrapped(NamedTuple):
    exact: Array  # as i64
    culprit: Op  # where it first differed


class OverflowTracker:
    def __init__(self, values: dict[Value, Array]) -> None:
        self.values = values
        self.wrapped: dict[Value, Unwrapped] = {}  # only the values that differ from their exact selves

    def follow(self, op: Op) -> None:
        """To be called once `op` has run."""
        if len(op.results) != 1 or op.result.element.is_float or op.result.element.bits < 32:
            return
        self.wrapped.pop(op.result, None)
        causes = [self.wrapped[operand].culprit for operand in op.operands if operand in self.wrapped]
        if isinstance(op, ir.Binary | ir.Unary) and op.fn in _AFFINE and (causes or op.result.element.bits == 32):
            exact = _AFFINE[op.fn](*map(self.exact, op.operands))
        elif causes and (type(op) in REARRANGEMENTS or isinstance(op, ir.AddPtr | ir.Select)):
            exact = PURE_OPS[type(op)](op, *map(self.exact, op.operands))
        elif causes and isinstance(op, ir.Cast) and op.to.bits > op.x.element.bits:
            exact = self.exact(op.x)
        else:
            return
        if (exact != self.values[op.result]).any():
            self.wrapped[op.result] = Unwrapped(exact, causes[0] if causes else op)

    def exact(self, value: Value) -> Array:
        return self.wrapped[value].exact if value in self.wrapped else self.values[value].astype(np.int64)

    def hand_over(self, sources: Sequence[Value], destinations: Sequence[Value]) -> None:
        for destination, unwrapped in zip(destinations, list(map(self.wrapped.get, sources)), strict=True):
            self.wrapped.pop(destination, None)
            if unwrapped:
                self.wrapped[destination] = unwrapped
