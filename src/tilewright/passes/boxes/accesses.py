"""Rewrites loads and stores as box accesses, turning what it can of their masks into bounds."""

from __future__ import annotations

from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.polynomial import FAR
from tilewright.analysis.ranges import Ranges, constant
from tilewright.analysis.runs import Runs, padded
from tilewright.analysis.views import as_scalar, is_uniform, source_axes
from tilewright.ir import Builder, Value
from tilewright.passes.boxes.forms import Forms, is_affine_step, shrunk_view, stretch_together

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class Bound(NamedTuple):
    axis: int
    is_upper: bool
    limit: Value  # an i64 scalar: the first live index, or the first dead one


class Mask(NamedTuple):
    """A conjunction. The rest are scalars, or tiles with extent one where they do not vary."""

    bounds: tuple[Bound, ...] = ()
    rest: tuple[Value, ...] = ()


def rewrite_accesses(kernel: ir.Kernel) -> None:
    _Rewriter(kernel).rewrite(kernel.body)


def unclamped(bound: Value, extent: int) -> Value:
    """A bound of a box as it was before it was clamped to 0 .. extent."""
    while True:
        match bound.op:
            case ir.Cast(x) if x.element is ir.i64:
                bound = x
            case ir.Binary("min" | "max" as fn, x, limit) if constant(limit) == (extent if fn == "min" else 0):
                bound = x
            case _:
                return bound


def _cone(roots: list[Value], through_masks: bool) -> set[Value]:
    """`roots` and what they are affine in, or conjunctions of."""
    seen = set(roots)
    while roots:
        op = roots.pop().op
        if op is not None and (is_affine_step(op) or (through_masks and _is_mask_step(op))):
            fresh = [operand for operand in op.operands if operand not in seen]
            seen.update(fresh)
            roots += fresh
    return seen


def _is_mask_step(op: ir.Op) -> bool:
    if isinstance(op, ir.Compare):
        return op.fn in _MIRRORED and op.a.element in (ir.i32, ir.i64)
    is_conjunction = isinstance(op, ir.Binary) and op.fn in ("and", "mul")
    return (is_conjunction or isinstance(op, ir.Const) or source_axes(op) is not None) and op.result.element.is_bool


class _Rewriter:
    def __init__(self, kernel: ir.Kernel) -> None:
        accesses = [op for op in kernel.walk() if isinstance(op, ir.Load | ir.Store) and op.pointer.shape]
        self.in_addresses = _cone([op.pointer for op in accesses], through_masks=False)
        self.wanted = self.in_addresses | _cone([op.mask for op in accesses if op.mask], through_masks=True)
        self.ranges = Ranges(kernel)
        self.runs = Runs(kernel, self.ranges)
        self.maybe_negative = self.ranges.maybe_negative()
        self.build = Builder()
        self.forms = Forms(self.build)
        self.masks: dict[Value, Mask] = {}

    def rewrite(self, block: ir.Block) -> None:
        ops, block.ops = block.ops, []
        with self.build.inside(block):
            for op in ops:
                for inner in op.blocks:
                    self.rewrite(inner)
                self.build.span = op.span
                if isinstance(op, ir.Load | ir.Store) and op.pointer.shape:
                    self._rewrite_access(op)
                    continue
                block.ops.append(op)
                if len(op.results) != 1 or op.result not in self.wanted:
                    continue
                if op.result.element in (ir.i32, ir.i64) or op.result.element.is_pointer:
                    self.forms.visit(op)
                elif op.result.shape and _is_mask_step(op) and (mask := self._derive_mask(op)) is not None:
                    self.masks[op.result] = mask

    # ---- Masks

    def _mask(self, value: Value | None) -> Mask:
        return Mask() if value is None else self.masks.get(value, Mask((), (value,)))

    def _derive_mask(self, op: ir.Op) -> Mask | None:
        if isinstance(op, ir.Const):
            return Mask() if op.value else None
        if isinstance(op, ir.Compare):
            return self._compare(op.fn, op.a, op.b) or self._compare(_MIRRORED[op.fn], op.b, op.a)
        if isinstance(op, ir.Binary):
            a, b = self._mask(op.a), self._mask(op.b)
            return Mask(tuple(dict.fromkeys(a.bounds + b.bounds)), tuple(dict.fromkeys(a.rest + b.rest)))
        inner, axes = self._mask(op.operands[0]), source_axes(op) or ()
        bounds = tuple(bound._replace(axis=axes.index(bound.axis)) for bound in inner.bounds)
        return Mask(bounds, tuple(shrunk_view(self.build, op, part) for part in inner.rest))

    def _compare(self, fn: str, index: Value, limit: Value) -> Mask | None:
        """`start + step * i  fn  limit` as a bound on i, for a step that is plus or minus a power of two."""
        build, form, other = self.build, self.forms.of(index), self.forms.of(limit)
        axes = [axis for axis, stride in enumerate(form.strides) if stride is not None]
        if form.terms or len(axes) != 1 or not other.is_uniform or not self._cannot_wrap(index, axes[0]):
            return None
        step = int(constant(form.strides[axes[0]]) or 0)
        if not step or abs(step) != padded(abs(step)):
            return None
        if fn == "ge" and constant(limit) == 0 and index in self.in_addresses and index not in self.maybe_negative:
            return Mask()
        start, end = (build.cast(x, ir.i64) if x else build.const(0, ir.i64) for x in (form.offset, other.offset))
        if limit.element is ir.i64 and max(map(abs, self.ranges.of(limit))) >= FAR:
            end = _saturated(build, end)
        if step < 0:
            fn, step, start, end = _MIRRORED[fn], -step, end, start
        room = build.binary("add", build.binary("sub", end, start), step - 1 + (fn in ("le", "gt")))
        return Mask((Bound(axes[0], fn in ("lt", "le"), build.binary("shr", room, step.bit_length() - 1)),))

    def _cannot_wrap(self, index: Value, axis: int) -> bool:
        """Is `index` known not to wrap within the tile, or allowed to be taken so because an address holds it?"""
        low, high = self.ranges.of(index)
        if high - low < 1 << 31:
            return True
        if self.runs.of(index)[axis].aligned >= index.shape[axis]:
            return True
        while index not in self.in_addresses:
            match index.op:
                case ir.Binary("add" | "sub", a, b) if is_uniform(a) or is_uniform(b):
                    index, shift = (b, a) if is_uniform(a) else (a, b)
                    scalar = as_scalar(self.build, shift)
                    if scalar not in self.in_addresses and max(map(abs, self.ranges.of(shift))) > 1 << 24:
                        return False
                case ir.Arange():
                    return True
                case ir.Broadcast(x) | ir.Reshape(x) | ir.Permute(x) | ir.Hint(x) | ir.Cast(x):
                    index = x
                case _:
                    return False
        return True

    # ---- Accesses

    def _rewrite_access(self, op: ir.Load | ir.Store) -> None:
        build, shape, form, mask = self.build, op.pointer.shape, self.forms.of(op.pointer), self._mask(op.mask)
        assert form.base is not None
        pointer = form.base
        for part in sorted(filter(None, (form.offset, *form.terms)), key=lambda part: part.type.numel):
            pointer = build(ir.AddPtr(*stretch_together(build, pointer, part)))
        lower, upper = (
            [self._bound(mask, axis, is_upper, extent) for axis, extent in enumerate(shape)]
            for is_upper in (False, True)
        )
        rest = None
        for part in sorted(mask.rest, key=lambda part: part.type.numel):
            if not part.shape:  # a scalar condition empties the box
                upper[0] = build.select(part, upper[0] or build.const(shape[0], ir.i32), 0)
            else:
                rest = part if rest is None else build.binary("and", *stretch_together(build, rest, part))
        box = pointer, shape, form.strides, tuple(lower), tuple(upper), rest
        if isinstance(op, ir.Store):
            build.emit(ir.BoxStore(*box, op.value, op.cache, op.evict))
            return
        other = op.other and (as_scalar(build, op.other) or op.other)
        if other is not None and str(constant(other)) in ("0", "0.0"):  # as text, to keep minus zero apart
            other = None
        load = build.emit(ir.BoxLoad(*box, other, op.cache, op.evict, op.volatile))
        load.results, op.result.op = op.results, load

    def _bound(self, mask: Mask, axis: int, is_upper: bool, extent: int) -> Value | None:
        build, tightest = self.build, None
        for bound in mask.bounds:
            if (bound.axis, bound.is_upper) == (axis, is_upper):
                fn = "min" if is_upper else "max"
                tightest = bound.limit if tightest is None else build.binary(fn, tightest, bound.limit)
        return tightest and build.cast(build.binary("min", build.binary("max", tightest, 0), extent), ir.i32)


def _saturated(build: Builder, limit: Value) -> Value:
    """Keeps a 64-bit limit far enough from the ends of its type for an index to be subtracted from it."""
    return build.binary("min", build.binary("max", limit, -FAR), FAR)


def drop_idle_bounds(kernel: ir.Kernel) -> None:
    """Removes the bounds that exclude nothing."""
    ranges = Ranges(kernel)
    for op in kernel.walk():
        if isinstance(op, ir.BoxAccess):
            op.lower = tuple(b if b and ranges.of(b)[1] > 0 else None for b in op.lower)
            op.upper = tuple(b if b and ranges.of(b)[0] < n else None for b, n in zip(op.upper, op.shape, strict=True))
            if isinstance(op, ir.BoxLoad) and op.mask is None and not any(op.lower + op.upper):
                op.other = None
