"""Lets one iteration deposit for the next few as well, so that an exchanged kernel has large tiles.

A matmul's loop gives A's gradient in boxes that are as narrow as its step:

    for i in range(n):
        k = arange(64)
        deposit a + i * 64 + k, dot(g, load(b + (i * 64 + k) * stride, k < K - i * 64))

Iteration i + 1 gives at k what iteration i would give at k + 64, so with `arange(256)` one stands for four. That is
proved by each value's *drift*: how much more it is in the next iteration than one tile further on. Here `i * 64` drifts
by 64 and `k` by -64, so their sum stays still. A deposit can be widened if all that it is given stays still.
"""

from __future__ import annotations

from collections.abc import Mapping

from tilewright import ir
from tilewright.analysis import polynomial
from tilewright.analysis.polynomial import Polynomial
from tilewright.analysis.ranges import constant
from tilewright.analysis.views import scalar_behind, source_axes
from tilewright.autodiff.placement.exchange import Item
from tilewright.autodiff.placement.slices import Slicer, operand_axes, ops_along
from tilewright.autodiff.transform.loops import values_inside
from tilewright.autodiff.transform.ops import Deposit
from tilewright.ir import Value
from tilewright.passes.rewriter import Rewriter

_INDICES = ir.i32, ir.i64


class _Drifts:
    def __init__(self, rewriter: Rewriter, loop: ir.For, step: int) -> None:
        self._offsets, self._inside = rewriter.offsets, values_inside(loop)
        self._known: dict[tuple[Value, int | None], Polynomial | None] = {(loop.index, None): {(): step}}

    def of(self, x: Value, axis: int | None) -> Polynomial | None:
        """None if it is not the same for all elements and iterations. `axis` is None if `x` is not widened."""
        if (x, axis) not in self._known:
            self._known[x, axis] = {} if axis is None and x not in self._inside else self._of_result(x, axis)
        return self._known[x, axis]

    def _of_result(self, x: Value, axis: int | None) -> Polynomial | None:
        if (op := x.op) is None or (op.blocks and not (isinstance(op, ir.Reduce) and op.simple_fn)):
            return None
        if isinstance(op, ir.Arange) and axis is not None:
            return {(): -op.length}
        axes = [None] * len(op.operands) if axis is None else operand_axes(op, axis)
        if axes is None:
            return None
        drifts = [drift for each in zip(op.operands, axes, strict=True) if (drift := self.of(*each)) is not None]
        if len(drifts) < len(axes):
            return None
        if not any(drifts):
            return {}
        if not all(each.element.is_pointer or each.element in _INDICES for each in op.operands):
            return None
        match op:
            case ir.Binary("add") | ir.AddPtr():
                return polynomial.add(drifts[0], drifts[1])
            case ir.Binary("sub"):
                return polynomial.add(drifts[0], drifts[1], -1)
            case ir.Binary("mul", a, b) if not all(drifts):
                return self._times(drifts[0], b) if drifts[0] else self._times(drifts[1], a)
            case ir.Compare():
                return {} if drifts[0] == drifts[1] else None
            case ir.Hint() | ir.Cast(to=ir.i32 | ir.i64):
                return drifts[0]
        return drifts[0] if source_axes(op) is not None else None

    def _times(self, drift: Polynomial, factor: Value) -> Polynomial | None:
        scalar = factor if constant(factor) is not None else scalar_behind(factor)
        return polynomial.multiply(drift, self._offsets.of(scalar)) if scalar else None


def step_of(item: Item) -> int:
    """That of the innermost loop, or 0 unless it is a positive constant."""
    return max(int(constant(item.loops[-1].step) or 0), 0) if item.loops else 0


def axis_to_widen(item: Item) -> int | None:
    """For an item of one deposit."""
    if not (step := step_of(item)):
        return None
    (deposit,), drifts = item.deposits, _Drifts(item.rewriter, item.loops[-1], step)
    for axis, extent in enumerate(deposit.value.shape):
        if extent > 1 and all(drifts.of(x, axis) == {} for x in deposit.operands):
            repeated = ops_along((x, axis) for x in deposit.operands)
            return axis if repeated is not None and repeated <= item.ops else None
    return None


def widen(kernel: ir.Kernel, axis_of: Mapping[int, int], factor: int) -> None:
    """For sites in one block, which an exchange will then run only in the first of each `factor` iterations."""
    rewriter = Rewriter(kernel)
    deposits = [op for op in rewriter.ops(Deposit) if op.site in axis_of]
    with rewriter.after(deposits[-1]) as build:
        slicer = Slicer(build, lambda extent: (0, extent * factor))
        for op in deposits:
            build.emit(op.clone({x: slicer.part(x, axis_of[op.site]) for x in op.operands}))
    for op in deposits:
        rewriter.erase(op)
