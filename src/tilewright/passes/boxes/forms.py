"""Splits integer and pointer tiles into a regular part and the rest.

    x + (start + arange(64))[:, None] * stride + rows[None, :]

has the base `x`, the offset `start * stride`, the strides (stride, none) and the term `rows[None, :]`. The parts are
ordinary IR values, computed next to the op that they describe; dead code removal takes those that no access needs.

Within one type the split is exact, since sums and products distribute even when they wrap. Widening does not:
`(token - first) * width` may be small although both `token * width` and `first * width` overflow. So a 32-bit offset is
widened only where it equals what the user's expression gives for a live element, which is all that we assume not to
wrap. Which elements are live is known only at the access, and until then such an offset is kept as a `Narrow` piece.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.axis_info import AxisInfoAnalysis
from tilewright.analysis.ranges import constant
from tilewright.analysis.views import is_uniform, source_axes
from tilewright.ir import Builder, Value

INDEX_TYPES = ir.i32, ir.i64, ir.u64


class Form(NamedTuple):
    """value[i] = base + offset + sum(strides[a] * i[a]) + sum(term[i]) + sum(narrow[i]). None stands for zero.

    Terms, and a base that is no scalar, have extent one where they do not vary. Pointers and u64 have i64 parts.
    """

    offset: Value | None
    strides: tuple[Value | None, ...]
    terms: tuple[Value, ...] = ()
    base: Value | None = None  # pointers only
    narrow: tuple[Narrow, ...] = ()

    @property
    def is_uniform(self) -> bool:
        return not self.terms and not any(self.strides) and not self.narrow


class Narrow(NamedTuple):
    """A 32-bit tile that might wrap along its strides, widened and then multiplied by `scale`."""

    form: Form
    scale: Value | None = None


def is_affine_step(op: ir.Op) -> bool:
    """Might the form of the result follow from those of the operands?"""
    if len(op.results) != 1 or not (op.result.element.is_pointer or op.result.element in INDEX_TYPES):
        return False
    match op:
        case ir.Binary("shr" | "div") if op.result.element is ir.u64:
            return False
        case ir.Binary("add" | "sub" | "mul") | ir.Unary("neg") | ir.AddPtr() | ir.Hint() | ir.Slice():
            return True
        case ir.Binary("shl" | "shr", _, amount):
            return constant(amount) in range(31)
        case ir.Binary("div", _, divisor):
            return (constant(divisor) or 0) > 0
        case ir.Binary("rem" | "and", _, limit):
            return op.result.element is not ir.u64 and is_uniform(limit)
        case ir.Cast(x):
            return x.element in INDEX_TYPES
        case ir.Bitcast(x, to):
            return x.element.is_pointer and to.is_pointer and x.pointee.size == op.result.pointee.size
    return source_axes(op) is not None


def _part_type(value: Value) -> ir.DType:
    return ir.i64 if value.element is ir.u64 else value.dtype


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
    def __init__(self, build: Builder, axis_info: AxisInfoAnalysis) -> None:
        self.build, self.axis_info, self.ranges = build, axis_info, axis_info.ranges
        self._known: dict[Value, Form] = {}

    def of(self, value: Value) -> Form:
        if value in self._known:
            return self._known[value]
        none = (None,) * len(value.shape)
        if value.element.is_pointer:
            return Form(None, none, (), value)
        value = self.build.cast(value, _part_type(value))
        return Form(None, none, (value,)) if value.shape else Form(value, none)

    def visit(self, op: ir.Op) -> None:
        """Works out the form of the result of `op`, which the builder has just passed."""
        if op.result.shape and (form := self._derive(op)):
            self._known[op.result] = form

    def cannot_wrap(self, value: Value, axis: int) -> bool:
        """Is an integer tile known not to wrap as its index along `axis` grows?"""
        low, high = self.ranges.of(value)
        return high - low < (1 << value.dtype.bits) - 1 or self.axis_info.of(value)[axis].aligned >= value.shape[axis]

    # ---- Widening

    def settled(
        self, form: Form, shape: ir.Shape, first_live: Sequence[Value | None] = (), ragged: Collection[int] = ()
    ) -> Form:
        """`form` without narrow pieces. Along the `ragged` axes it is not known which elements are live."""
        total = form._replace(narrow=())
        first_live = first_live or (None,) * len(shape)
        for piece, scale in form.narrow:
            late = [axis for axis, first in enumerate(first_live) if first and piece.strides[axis]]
            if piece.terms or any(piece.strides[axis] for axis in ragged):
                wide = self._widened(self._with_axes_as_terms(piece, shape, {*late, *ragged}))
            else:
                wide = self._widened_at(piece, first_live) if late else self._widened(piece)
            total = self._combine("add", total, self._scale(wide, scale) if scale else wide)
        return total

    def _widen(self, value: Value) -> Form:
        """The form of an integer tile, extended to 64 bits."""
        form = self.of(value)
        if value.element is not ir.i32:
            return self._cast(form, ir.i64)
        safe = tuple(s if s and self.cannot_wrap(value, axis) else None for axis, s in enumerate(form.strides))
        if safe == form.strides:
            return self._widened(form)
        risky = form._replace(strides=tuple(None if kept else s for s, kept in zip(form.strides, safe, strict=True)))
        return self._cast(Form(None, safe), ir.i64)._replace(narrow=(Narrow(risky),))

    def _widened(self, form: Form) -> Form:
        """Adds up the offset and the terms first. That gives the user's own values where the strides add nothing."""
        if form.terms:
            parts = sorted(filter(None, (form.offset, *form.terms)), key=lambda part: part.type.numel)
            form = Form(None, form.strides, (functools.reduce(self._sum, parts),))
        return self._cast(form, ir.i64)

    def _widened_at(self, form: Form, first_live: Sequence[Value | None]) -> Form:
        """The first element may be dead, and may have wrapped. The first live one tells by how many times 2**32."""
        build, wide = self.build, self._cast(form, ir.i64)
        own, extended = form.offset, wide.offset
        for first, stride, wide_stride in zip(first_live, form.strides, wide.strides, strict=True):
            if first and stride and wide_stride:
                own = self._join("add", own, build.binary("mul", first, stride))
                extended = self._join("add", extended, build.binary("mul", build.cast(first, ir.i64), wide_stride))
        assert own is not None and extended is not None
        wraps = build.binary("sub", build.cast(own, ir.i64), extended)
        wraps = build.binary("and", wraps, -1 << 32)  # changes nothing, but shows that alignment is kept
        return wide._replace(offset=self._join("add", wide.offset, wraps))

    def _with_axes_as_terms(self, form: Form, shape: ir.Shape, axes: Collection[int]) -> Form:
        strides, terms = list(form.strides), list(form.terms)
        for axis in sorted(axes):
            if stride := strides[axis]:
                terms.append(self._times(self.build.indices(shape, axis), stride))
                strides[axis] = None
        return Form(form.offset, tuple(strides), tuple(terms))

    def _sum(self, a: Value, b: Value) -> Value:
        return self.build.binary("add", *stretch_together(self.build, a, b))

    # ---- One op

    def _derive(self, op: ir.Op) -> Form | None:
        build, result = self.build, op.result
        if isinstance(op, ir.Const):
            return Form(build.const(op.value, _part_type(result)), (None,) * len(result.shape))
        if isinstance(op, ir.Arange):
            return Form(None, (build.const(1, ir.i32) if op.length > 1 else None,))
        if not is_affine_step(op):
            return None
        x = self.of(op.operands[0])
        match op:
            case ir.AddPtr():
                return self._combine("add", x, self._widen(op.offset))
            case ir.Binary("add" | "sub"):
                return self._combine(op.fn, x, self.of(op.b))
            case ir.Binary("shl"):
                return self._scale(x, build.const(1 << int(constant(op.b) or 0), _part_type(result)))
            case ir.Binary("div" | "shr"):
                return self._divided(op, x)
            case ir.Binary("rem" | "and"):
                return self._within_page(op, x)
            case ir.Binary():
                tile, factor = (x, self.of(op.b)) if self.of(op.b).is_uniform else (self.of(op.b), x)
                return (
                    self._scale(tile, factor.offset or build.const(0, _part_type(result)))
                    if factor.is_uniform
                    else None
                )
            case ir.Unary():
                return self._scale(x, build.const(-1, _part_type(result)))
            case ir.Cast() if op.to.bits == 64:
                return self._widen(op.x)
            case ir.Cast():  # a narrowing cast may be meant to wrap
                fits = x.is_uniform or (self.ranges.is_exact(result) and not x.terms and not x.narrow)
                return self._cast(x, op.to) if fits else None
            case ir.Bitcast() if x.base is not None:
                return x._replace(base=build(ir.Bitcast(x.base, op.to)))
            case ir.Hint():
                return self._hinted(op, x)
            case ir.Slice():
                return self._sliced(op, x)
        return self._viewed(op, x)

    def _divided(self, op: ir.Binary, x: Form) -> Form | None:
        """`(start + 8 * i) // 4` is `start // 4 + 2 * i`, unless it wraps or is rounded towards zero from below."""
        number = int(constant(op.b) or 0)
        divisor, steps = number if op.fn == "div" else 1 << number, [constant(stride) for stride in x.strides]
        if x.terms or x.narrow or self.ranges.of(op.a)[0] < 0:
            return None
        if any(stride and (step is None or step % divisor) for stride, step in zip(x.strides, steps, strict=True)):
            return None
        strides = tuple(self.build.const(step // divisor, op.a.dtype) if step else None for step in steps)
        return Form(x.offset and self.build.binary(op.fn, x.offset, number), strides)

    def _within_page(self, op: ir.Binary, x: Form) -> Form | None:
        """`(start + i) % 64` is `start % 64 + i` where the tile is known not to cross a multiple of 64."""
        shape, limit = op.result.shape, self.of(op.b)
        axis = shape.index(max(shape))
        is_one_run = self.axis_info.of(op.result)[axis].contiguity >= op.result.type.numel > 1
        if not is_one_run or x.terms or x.narrow or not (limit.is_uniform and limit.offset):
            return None
        return x._replace(offset=x.offset and self.build.binary(op.fn, x.offset, limit.offset))

    def _viewed(self, op: ir.Op, x: Form) -> Form:
        strides = tuple(None if axis is None else x.strides[axis] for axis in source_axes(op) or ())
        terms = tuple(shrunk_view(self.build, op, term) for term in x.terms)
        narrow = tuple(piece._replace(form=self._viewed(op, piece.form)) for piece in x.narrow)
        return Form(x.offset, strides, terms, x.base and shrunk_view(self.build, op, x.base), narrow)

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
        narrow = b.narrow if fn == "add" or not b.narrow else self._scale_narrow(b, self.build.const(-1, ir.i64))
        offset = self._join(fn, a.offset, b.offset)
        return Form(offset, strides, tuple(filter(None, terms.values())), a.base, a.narrow + narrow)

    def _times(self, part: Value, factor: Value) -> Value:
        if not part.shape and constant(part) == 1:
            return factor
        if isinstance(a := constant(part), int) and isinstance(b := constant(factor), int):
            return self.build.const(a * b, part.dtype, part.shape)
        return self.build.binary("mul", part, self.build.broadcast(factor, part.shape))

    def _scale(self, x: Form, factor: Value) -> Form:
        strides = tuple(stride and self._times(stride, factor) for stride in x.strides)
        terms = tuple(self._times(term, factor) for term in x.terms)
        return Form(x.offset and self._times(x.offset, factor), strides, terms, None, self._scale_narrow(x, factor))

    def _scale_narrow(self, x: Form, factor: Value) -> tuple[Narrow, ...]:
        return tuple(
            each._replace(scale=self._times(each.scale, factor) if each.scale else factor) for each in x.narrow
        )

    def _cast(self, x: Form, to: ir.DType) -> Form:
        def cast(part: Value) -> Value:
            number = constant(part)
            return self.build.cast(part, to) if number is None else self.build.const(number, to, part.shape)

        strides = tuple(stride and cast(stride) for stride in x.strides)
        return Form(x.offset and cast(x.offset), strides, tuple(map(cast, x.terms)), None, x.narrow)

    def _sliced(self, op: ir.Slice, x: Form) -> Form | None:
        pieces = [(piece, self._sliced(op, piece.form)) for piece in x.narrow]
        if x.terms or (x.base is not None and x.base.shape) or not all(form for _, form in pieces):
            return None
        x = x._replace(narrow=tuple(piece._replace(form=form) for piece, form in pieces if form))
        strides, stride = list(x.strides), x.strides[op.axis]
        if stride is None:
            return x
        strides[op.axis] = self.build.binary("mul", stride, op.step) if op.length > 1 else None
        offset = self._join("add", x.offset, self.build.binary("mul", stride, op.start))
        return x._replace(offset=offset, strides=tuple(strides))

    def _hinted(self, op: ir.Hint, x: Form) -> Form | None:
        """A promise about a regular tile says something of its scalars. An irregular one keeps it for `AxisInfo`."""
        if any(each.terms for each in (x, *(piece.form for piece in x.narrow))) or (x.base and x.base.shape):
            return None
        if op.kind != "multiple_of":
            return x
        pieces = [x, *(piece.form for piece in x.narrow if piece.scale is None)]
        unit_axes = [axis for each in pieces for axis, stride in enumerate(each.strides) if constant(stride) == 1]
        amount = op.amounts[max(unit_axes)] if unit_axes else min(op.amounts)
        if amount == 1:
            return x

        def promise(scalar: Value, amount: int) -> Value:
            known = constant(scalar) is not None or amount <= 1
            return scalar if known else self.build(ir.Hint(scalar, "multiple_of", (amount,)))

        # The promise is about the sum of the parts, and speaks for the first element whether or not that is live.
        total = self.settled(x, op.x.shape)
        if total.base is None:
            total = total._replace(offset=total.offset and promise(total.offset, amount))
        else:
            first = self.build(ir.AddPtr(total.base, total.offset)) if total.offset else total.base
            total, amount = total._replace(base=promise(first, amount), offset=None), amount // first.pointee.size
        return total._replace(strides=tuple(stride and promise(stride, amount) for stride in total.strides))
