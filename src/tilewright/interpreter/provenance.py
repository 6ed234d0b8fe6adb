"""Follows single elements through a program, so that a bad result can be traced to where it began.

Beside a value lies a tile of *marks*: zero for a clean element, and otherwise the number of a `Source`. A value with no
marked element has no such tile, so a healthy kernel costs little.

    x = load(p, mask, other=0)      1  2  3  0      0 0 0 1     the last lane is masked off
    d = x - 2                      -1  0  1 -2      0 0 0 1
    sum(d * d)                      6               reported: without that lane the sum is 2

Only what is stored is reported: a NaN or a masked-off lane that `where` or a mask throws away does no harm.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright import ir
from tilewright.interpreter.arithmetic import Array
from tilewright.interpreter.tiles import PURE_OPS, REARRANGEMENTS
from tilewright.ir import Op, Value

_CLEAN = np.int32(0)
_SPELLINGS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"}


class Source(NamedTuple):
    op: Op
    detail: str = ""
    load: Op | None = None  # of the masked-off lanes that `op` mixed with live ones


class Tracker:
    def __init__(self, values: dict[Value, Array]) -> None:
        self.values = values
        self.marks: dict[Value, Array] = {}
        self.sources: list[Source] = []
        self._numbers: dict[tuple[Op, Op | None], int] = {}

    def follow(self, op: Op) -> None:
        """To be called once `op` has run."""
        for result in op.results:
            marks = self.marks_of_result(op, result)
            self.marks.pop(result, None)
            if marks is not None and marks.any():
                self.marks[result] = np.broadcast_to(marks, result.shape)

    def marks_of_result(self, op: Op, result: Value) -> Array | None:
        raise NotImplementedError

    def hand_over(self, sources: Sequence[Value], destinations: Sequence[Value]) -> None:
        for destination, marks in zip(destinations, list(map(self.marks.get, sources)), strict=True):
            self.marks.pop(destination, None)
            if marks is not None:
                self.marks[destination] = marks

    def of(self, value: Value) -> Array:
        return self.marks[value] if value in self.marks else np.broadcast_to(_CLEAN, value.shape)

    def number(self, source: Source) -> int:
        if (key := (source.op, source.load)) not in self._numbers:
            self.sources.append(source)
            self._numbers[key] = len(self.sources)
        return self._numbers[key]

    def inherited(self, op: Op) -> Array | None:
        """For each element of the result, the highest mark of the elements that it is made from."""
        if not any(operand in self.marks for operand in op.operands):
            return None
        marks = [self.of(operand) for operand in op.operands]
        match op:
            case _ if type(op) in REARRANGEMENTS or isinstance(op, ir.Microscaled):
                return PURE_OPS[type(op)](op, *marks)
            case ir.Select():
                return np.maximum(marks[0], np.where(self.values[op.condition], marks[1], marks[2]))
            case ir.Elementwise():
                return functools.reduce(np.maximum, marks)
            case ir.Gather():
                return np.maximum(PURE_OPS[ir.Gather](op, marks[0], self.values[op.index]), marks[1])
            case ir.Reduce():
                return functools.reduce(np.maximum, marks).max(op.axis)
            case ir.Scan():
                order = slice(None, None, -1 if op.reverse else 1)
                rows = np.moveaxis(functools.reduce(np.maximum, marks), op.axis, 0)[order]
                return np.moveaxis(np.maximum.accumulate(rows)[order], 0, op.axis)
            case ir.Dot():
                a, b, acc = marks
                return np.maximum(acc, np.maximum(a.max(-1, keepdims=True), b.max(-2, keepdims=True)))
        return None


class NanTracker(Tracker):
    """Marks each NaN with the op that made it out of numbers. Integers pass marks on: the maths library uses them."""

    FIRST = 1 << 20  # marks count down from here, so that where two NaNs meet, the earlier one goes on

    def marks_of_result(self, op: Op, result: Value) -> Array | None:
        if not result.element.is_float:
            return self.inherited(op)
        is_nan = np.isnan(self.values[result])
        if not is_nan.any():
            return None
        inherited = self.inherited(op)
        marks = np.where(is_nan, _CLEAN if inherited is None else inherited, _CLEAN)
        fresh = is_nan & (marks == 0)
        if not fresh.any():
            return marks
        return np.where(fresh, self.FIRST - self.number(Source(op, self._describe(op, fresh))), marks)

    def _describe(self, op: Op, fresh: Array) -> str:
        if not isinstance(op, ir.Binary | ir.Unary):
            return ""
        numbers = [f"{float(np.asarray(self.values[x])[fresh][0]):g}" for x in op.operands]
        symbol = _SPELLINGS.get(op.fn.removesuffix("_rn"))
        return f" {symbol} ".join(numbers) if symbol else f"{op.fn}({', '.join(numbers)})"

    def stored(self, op: ir.Store | ir.Atomic, live: Array) -> tuple[Source, Array] | None:
        """The earliest source of the NaNs that `op` writes, and the elements that have it."""
        if op.value not in self.marks or not op.value.element.is_float:
            return None
        marks = np.where(live, self.marks[op.value], 0)
        if not marks.any():
            return None
        return self.sources[self.FIRST - int(marks.max()) - 1], marks == marks.max()


class HalfOverflowTracker(Tracker):
    """Marks what float16 could not hold, and all that is made from it: 1 / sqrt(inf) is an innocent-looking zero."""

    def marks_of_result(self, op: Op, result: Value) -> Array | None:
        marks = self.inherited(op)
        if marks is not None:
            marks = self._unless_dropped(op, marks)
        is_arithmetic = isinstance(op, ir.Binary | ir.Reduce | ir.Scan | ir.Dot | ir.Cast)
        if not is_arithmetic or result.element is not ir.f16:
            return marks
        # A hugely negative number that becomes -inf still hides what it was meant to.
        fresh = (np.isposinf if isinstance(op, ir.Cast) else np.isinf)(self.values[result])
        if fresh.any():
            fresh = fresh & self._has_finite_operands(op)
        if not fresh.any():
            return marks
        inherited = _CLEAN if marks is None else marks
        return np.where(fresh & (inherited == 0), self.number(Source(op)), inherited)

    def _has_finite_operands(self, op: Op) -> Array:
        finite = [np.isfinite(self.values[x]) for x in op.operands]
        if not isinstance(op, ir.Elementwise):
            return np.bool_(all(each.all() for each in finite))
        if isinstance(op, ir.Binary) and op.fn.startswith("div"):
            finite.append(self.values[op.b] != 0)
        return functools.reduce(np.logical_and, finite)

    def _unless_dropped(self, op: Op, marks: Array) -> Array:
        """A clamp gives the same for an infinity as for the number that was meant."""
        if not isinstance(op, ir.Binary) or not op.fn.startswith(("min", "max")):
            return marks
        chosen = [np.where(self.values[x] == self.values[op.result], self.of(x), _CLEAN) for x in op.operands]
        return np.maximum(*chosen)

    def stored(self, op: ir.Store | ir.Atomic, live: Array) -> tuple[Source, Array] | None:
        if op.value not in self.marks or not (marks := np.where(live, self.marks[op.value], 0)).any():
            return None
        first = int(marks[marks > 0].min())
        return self.sources[first - 1], marks == first


class MaskedLaneTracker(Tracker):
    """Marks the lanes that a load's mask left out, and the results that such lanes have changed.

    A lane that changes nothing, as a zero in a sum, loses its mark there. A whole row of them stays a masked-off lane.
    """

    CHANGED = 1 << 20  # added to the marks of changed results, so that they outrank those of lanes

    def marks_of_result(self, op: Op, result: Value) -> Array | None:
        if isinstance(op, ir.Load):
            if op.mask is None or (live := self.values[op.mask]).all():
                return None
            return np.where(live, _CLEAN, self.number(Source(op)))
        marks = self.inherited(op)
        if marks is None:
            return None
        match op:
            case ir.Binary():
                return np.where(self._is_absorbed(op) & (marks < self.CHANGED), _CLEAN, marks)
            case ir.Reduce():
                is_all_masked = functools.reduce(np.maximum, map(self.of, op.inputs)).all(op.axis)
                return self._mixed(op, marks, is_all_masked, self._changes_reduction(op))
            case ir.Dot():
                a, b = (self.of(x) != 0 for x in (op.a, op.b))
                is_all_masked = a.all(-1, keepdims=True) | b.all(-2, keepdims=True) | (self.of(op.acc) != 0)
                return self._mixed(op, marks, is_all_masked, self._changes_product(op))
            case ir.Scan():
                return np.where(marks >= self.CHANGED, marks, functools.reduce(np.maximum, map(self.of, op.inputs)))
        return marks

    def _mixed(self, op: Op, marks: Array, is_all_masked: Array, is_changed: Array) -> Array:
        keeps = is_all_masked | (marks >= self.CHANGED)
        fresh = is_changed & ~keeps
        mixed = np.where(keeps, marks, _CLEAN)
        if not fresh.any():
            return mixed
        load = self.sources[int(np.asarray(marks)[fresh][0]) - 1].op
        return np.where(fresh, self.CHANGED + self.number(Source(op, load=load)), mixed)

    def _is_absorbed(self, op: ir.Binary) -> Array:
        """`acc + x` leaves a lane of `acc` as it was. `x - mean` makes something of the lane, though it looks alike."""
        absorbed = np.False_
        for kept in (op.a, op.b):
            if not isinstance(kept.op, ir.Broadcast | ir.Const):
                absorbed = absorbed | ((self.of(kept) == 0) & (self.values[op.result] == self.values[kept]))
        return absorbed

    def _changes_reduction(self, op: ir.Reduce) -> Array:
        fn = (op.simple_fn or "").removesuffix("_nan")
        if op.inputs[0].shape[op.axis] == 2:  # a step of `sort`, which moves lanes and does not mix them
            return np.False_
        x, is_masked = np.asarray(self.values[op.inputs[0]]).astype(np.float64), self.of(op.inputs[0]) != 0
        if fn in ("add", "or", "xor", "mul"):
            return (is_masked & (x != (fn == "mul"))).any(op.axis)
        if fn not in ("max", "min"):
            return np.False_
        x = x if fn == "max" else -x
        return np.where(is_masked, x, -np.inf).max(op.axis) > np.where(is_masked, -np.inf, x).max(op.axis)

    def _changes_product(self, op: ir.Dot) -> Array:
        a, b = ((self.values[x] != 0).astype(np.float32) for x in (op.a, op.b))
        return (a * (self.of(op.a) != 0)) @ b + a @ (b * (self.of(op.b) != 0)) > 0

    def stored(self, op: ir.Store | ir.Atomic, live: Array) -> tuple[Source, Array] | None:
        """A lane that is stored as it is counts only if its load has no `other`: with one, it is padding."""
        if op.value not in self.marks:
            return None
        marks = np.where(live, self.marks[op.value], 0)
        for mark in np.unique(marks[marks > 0])[::-1].tolist():
            source = self.sources[mark % self.CHANGED - 1]
            if mark >= self.CHANGED or getattr(source.op, "other", None) is None:
                return source, marks == mark
        return None
