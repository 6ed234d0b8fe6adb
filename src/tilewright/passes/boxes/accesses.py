"""Rewrites loads and stores as box accesses, from the forms of their pointers and the bounds in their masks."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewright import ir
from tilewright.analysis.axis_info import analyse_axes
from tilewright.analysis.ranges import Ranges, constant
from tilewright.analysis.views import as_scalar
from tilewright.ir import Builder, Value
from tilewright.passes.boxes.forms import INDEX_TYPES, Forms, is_affine_step, stretch_together
from tilewright.passes.boxes.masks import Bound, Mask, Masks, is_mask_step, progression_of


def rewrite_accesses(kernel: ir.Kernel) -> None:
    _Rewriter(kernel).rewrite(kernel.body)


def is_sum_or_product(op: ir.Op) -> bool:
    return is_affine_step(op) and not (isinstance(op, ir.Binary) and op.fn in ("div", "shr", "rem", "and"))


def cone(roots: list[Value], follows: Callable[[ir.Op], bool] = is_sum_or_product) -> set[Value]:
    """`roots`, and what they are made of by the ops that are followed."""
    seen = set(roots)
    while roots:
        op = roots.pop().op
        if op is not None and follows(op):
            fresh = [operand for operand in op.operands if operand not in seen]
            seen.update(fresh)
            roots += fresh
    return seen


def _for_access(mask: Mask, pointer: Value, forms: Forms) -> Mask:
    """Settles the trusting bounds."""
    if not any(bound.trusts for bound in mask.bounds):
        return mask
    in_address = {progression_of(forms.of(value)) for value in cone([pointer])}
    ended = {bound.trusts for bound in mask.bounds if bound.is_upper}
    bounds, rest = [], list(mask.rest)
    for bound in mask.bounds:
        if bound.condition and bound.trusts not in in_address:
            rest.append(bound.condition)
            continue
        bounds.append(bound)
        if bound.wraps_at and bound.trusts not in ended:
            bounds.append(Bound(bound.axis, True, bound.wraps_at))
    return Mask(tuple(bounds), tuple(rest))


class _Rewriter:
    def __init__(self, kernel: ir.Kernel) -> None:
        accesses = [op for op in kernel.walk() if isinstance(op, ir.Load | ir.Store) and op.pointer.shape]
        roots = [x for op in accesses for x in (op.pointer, op.mask) if x]
        self.wanted = cone(roots, lambda op: is_affine_step(op) or is_mask_step(op))
        self.build = Builder()
        self.forms = Forms(self.build, analyse_axes(kernel))
        self.masks = Masks(self.forms)

    def rewrite(self, block: ir.Block) -> None:
        ops = block.take_ops()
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
                if op.result.element in INDEX_TYPES or op.result.element.is_pointer:
                    self.forms.visit(op)
                else:
                    self.masks.visit(op)

    def _rewrite_access(self, op: ir.Load | ir.Store) -> None:
        build, shape = self.build, op.pointer.shape
        mask = _for_access(self.masks.of(op.mask), op.pointer, self.forms)
        lower = [self._bound(mask, axis, False, extent) for axis, extent in enumerate(shape)]
        upper = [self._bound(mask, axis, True, extent) for axis, extent in enumerate(shape)]
        rest = None
        for part in sorted(mask.rest, key=lambda part: part.type.numel):
            if not part.shape:  # a scalar condition empties the box
                upper[0] = build.select(part, upper[0] or build.const(shape[0], ir.i32), 0)
            else:
                rest = part if rest is None else build.binary("and", *stretch_together(build, rest, part))

        ragged = [axis for axis, extent in enumerate(rest.shape) if extent > 1] if rest else []
        form = self.forms.settled(self.forms.of(op.pointer), shape, lower, ragged)
        assert form.base is not None
        pointer = form.base
        for part in sorted(filter(None, (form.offset, *form.terms)), key=lambda part: part.type.numel):
            pointer = build(ir.AddPtr(*stretch_together(build, pointer, part)))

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
        build = self.build
        limits = [bound.limit for bound in mask.bounds if (bound.axis, bound.is_upper) == (axis, is_upper)]
        if not limits:
            return None
        tightest = functools.reduce(functools.partial(build.binary, "min" if is_upper else "max"), limits)
        return build.cast(build.binary("min", build.binary("max", tightest, 0), extent), ir.i32)


def drop_idle_bounds(kernel: ir.Kernel) -> None:
    """Removes the bounds that exclude nothing."""
    ranges = Ranges(kernel)
    for op in kernel.walk():
        if isinstance(op, ir.BoxAccess):
            op.lower = tuple(b if b and ranges.of(b)[1] > 0 else None for b in op.lower)
            op.upper = tuple(b if b and ranges.of(b)[0] < n else None for b, n in zip(op.upper, op.shape, strict=True))
            if isinstance(op, ir.BoxLoad) and op.mask is None and not any(op.lower + op.upper):
                op.other = None
