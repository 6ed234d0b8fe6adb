"""Splits integer and pointer tiles into a regular part and the rest.

    x + (start + arange(64))[:, None] * stride + rows[None, :]

has the base `x`, the offset `start * stride`, the strides (stride, none) and the term `rows[None, :]`. The parts are
ordinary IR values, computed next to the op that they describe; dead code removal takes those that no access needs.

Splitting is exact only if the sum does not wrap. That may be assumed of the final affine part of an address, and only
that part is split: under `%`, `&` or any other op a tile keeps its own arithmetic and becomes a term.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.analysis.views import source_axes
from tilewright.ir import Builder, Value


class Form(NamedTuple):
    """value[i] = base + offset + sum(strides[a] * i[a]) + sum(term[i]). None stands for zero.

    Terms, and a base that is no scalar, have extent one where they do not vary. Pointers have i64 parts.
    """

    offset: Value | None
    strides: tuple[Value | None, ...]
    terms: tuple[Value, ...] = ()
    base: Value | None = None  # pointers only

    @property
    def is_uniform(self) -> bool:
        return not self.terms and not any(self.strides)


def is_affine_step(op: ir.Op) -> bool:
    """Might the form of the result follow from those of the operands?"""
    if len(op.results) != 1 or not (op.result.element.is_pointer or op.result.element in (ir.i32, ir.i64)):
        return False
    match op:
        case ir.Binary("add" | "sub" | "mul") | ir.Unary("neg") | ir.AddPtr() | ir.Hint() | ir.Slice():
            return True
        case ir.Binary("shl", _, amount):
            return constant(amount) in range(31)
        case ir.Cast(x):
            return x.element in (ir.i32, ir.i64)
        case ir.Bitcast(x, to):
            return x.element.is_pointer and to.is_pointer and x.pointee.size == op.result.pointee.size
    return source_axes(op) is not None


def shrunk_view(build: Builder, op: ir.Op, small: Value) -> Value:
    """Applies the view `op` to a value that stretches to its operand, without stretching it."""
    axes = source_axes(op)
    assert axes is not None
    if not small.shape or isinstance(op, ir.Broadcast):
        return small
    if isinstance(op, ir.Permute):
        return build(ir.Permute(small, op.order))
    return build.reshape(small, tuple(1 if axis is None else small.shape[axis] for axis in axes))


def stretch_together(build: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    shape = tuple(map(max, a.shape, b.shape)) if a.shape and b.shape else a.shape or b.shape
    return build.broadcast(a, shape), build.broadcast(b, shape)


class Forms:
    def __init__(self, build: Builder) -> None:
        self.build = build
        self._known: dict[Value, Form] = {}

    def of(self, value: Value) -> Form:
        if value in self._known:
            return self._known[value]
        none = (None,) * len(value.shape)
        if value.element.is_pointer:
            return Form(None, none, (), value)
        return Form(None, none, (value,)) if value.shape else Form(value, none)

    def visit(self, op: ir.Op) -> None:
        """Works out the form of the result of `op`, which the builder has just passed."""
        if op.result.shape and (form := self._derive(op)):
            self._known[op.result] = form

    def _derive(self, op: ir.Op) -> Form | None:
        build, result = self.build, op.result
        if isinstance(op, ir.Const):
            return Form(build.const(op.value, result.dtype), (None,) * len(result.shape))
        if isinstance(op, ir.Arange):
            return Form(None, (build.const(1, ir.i32) if op.length > 1 else None,))
        if not is_affine_step(op):
            return None
        x = self.of(op.operands[0])
        match op:
            case ir.AddPtr():
                return self._combine("add", x, self._cast(self.of(op.offset), ir.i64))
            case ir.Binary("add" | "sub"):
                return self._combine(op.fn, x, self.of(op.b))
            case ir.Binary("shl"):
                return self._scale(x, build.const(1 << int(constant(op.b) or 0), result.dtype))
            case ir.Binary():
                tile, factor = (x, self.of(op.b)) if self.of(op.b).is_uniform else (self.of(op.b), x)
                return self._scale(tile, factor.offset or build.const(0, result.dtype)) if factor.is_uniform else None
            case ir.Unary():
                return self._scale(x, build.const(-1, result.dtype))
            case ir.Cast():
                return self._cast(x, op.to) if op.to.bits > op.x.dtype.bits or not x.terms else None
            case ir.Bitcast() if x.base is not None:
                return x._replace(base=build(ir.Bitcast(x.base, op.to)))
            case ir.Hint():
                return self._hinted(op, x)
            case ir.Slice():
                return self._sliced(op, x)
        strides = tuple(None if axis is None else x.strides[axis] for axis in source_axes(op) or ())
        terms = tuple(shrunk_view(build, op, term) for term in x.terms)
        return Form(x.offset, strides, terms, x.base and shrunk_view(build, op, x.base))

    def _join(self, fn: str, a: Value | None, b: Value | None) -> Value | None:
        if b is None:
            return a
        if a is None:
            return b if fn == "add" else self.build(ir.Unary("neg", b))
        return self.build.binary(fn, a, b)

    def _combine(self, fn: str, a: Form, b: Form) -> Form:
        terms: dict[ir.Shape, Value | None] = {term.shape: term for term in a.terms}
        for term in b.terms:
            terms[term.shape] = self._join(fn, terms.get(term.shape), term)
        strides = tuple(self._join(fn, *pair) for pair in zip(a.strides, b.strides, strict=True))
        return Form(self._join(fn, a.offset, b.offset), strides, tuple(filter(None, terms.values())), a.base)

    def _scale(self, x: Form, factor: Value) -> Form:
        def scaled(part: Value) -> Value:
            if not part.shape and constant(part) == 1:
                return factor
            if isinstance(a := constant(part), int) and isinstance(b := constant(factor), int):
                return self.build.const(a * b, part.dtype, part.shape)
            return self.build.binary("mul", part, self.build.broadcast(factor, part.shape))

        return Form(
            x.offset and scaled(x.offset), tuple(s and scaled(s) for s in x.strides), tuple(map(scaled, x.terms))
        )

    def _cast(self, x: Form, to: ir.DType) -> Form:
        def cast(part: Value) -> Value:
            number = constant(part)
            return self.build.cast(part, to) if number is None else self.build.const(number, to, part.shape)

        return Form(x.offset and cast(x.offset), tuple(s and cast(s) for s in x.strides), tuple(map(cast, x.terms)))

    def _sliced(self, op: ir.Slice, x: Form) -> Form | None:
        if x.terms or (x.base is not None and x.base.shape):
            return None
        strides, stride = list(x.strides), x.strides[op.axis]
        if stride is None:
            return x
        strides[op.axis] = self.build.binary("mul", stride, op.step) if op.length > 1 else None
        offset = self._join("add", x.offset, self.build.binary("mul", stride, op.start))
        return x._replace(offset=offset, strides=tuple(strides))

    def _hinted(self, op: ir.Hint, x: Form) -> Form | None:
        """A promise about a regular tile says something of its scalars. An irregular tile keeps it for `Runs`."""
        if x.terms or (x.base is not None and x.base.shape):
            return None
        unit_axes = [axis for axis, stride in enumerate(x.strides) if constant(stride) == 1]
        amount = op.amounts[unit_axes[-1]] if unit_axes else min(op.amounts)
        if op.kind != "multiple_of" or amount == 1:
            return x

        def promise(scalar: Value, amount: int) -> Value:
            known = constant(scalar) is not None or amount <= 1
            return scalar if known else self.build(ir.Hint(scalar, "multiple_of", (amount,)))

        if x.base is None:
            x = x._replace(offset=x.offset and promise(x.offset, amount))
        else:
            first = self.build(ir.AddPtr(x.base, x.offset)) if x.offset else x.base
            x, amount = x._replace(base=promise(first, amount), offset=None), amount // first.pointee.size
        return x._replace(strides=tuple(stride and promise(stride, amount) for stride in x.strides))
