"""Computes a tile again for other positions along one axis, from the same positions of what it is made of.

    k = arange(256)                            k = start + arange(64)
    x = exp(load(p + k)[None, :] + y)    ->    x = exp(load(p + k)[None, :] + y)       (y has one column, and stays)

The positions may also run past the tile's end, which makes it wider.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tilewright import ir
from tilewright.analysis.views import source_axes
from tilewright.autodiff.transform.ops import Take
from tilewright.ir import Builder, Op, Value

Along = tuple[Value, int]  # a tile, and one of its axes
Window = Callable[[int], tuple[Value | int, int]]  # from an extent to the first position and the number of positions

BY_ELEMENT = ir.Unary | ir.Binary | ir.Fma | ir.Compare | ir.Select | ir.Cast | ir.Bitcast | ir.AddPtr


def operand_axes(op: Op | None, axis: int) -> Sequence[int | None] | None:
    """For each operand, its axis that runs along `axis` of the result. None if `op` may mix the positions on that."""
    if (sources := source_axes(op)) is not None:
        return [sources[axis]]
    match op:
        case ir.Dot(a):
            rows, columns = len(a.shape) - 2, len(a.shape) - 1
            return None if axis == columns else axis, None if axis == rows else axis, axis
        case ir.Reduce((_,), summed) if op.simple_fn:
            return [axis + (axis >= summed)]
    is_by_element = isinstance(op, BY_ELEMENT | ir.Const | ir.Arange | ir.Hint | ir.Load | Take)
    return [axis] * len(op.operands) if op and is_by_element else None


def ops_along(tiles: Iterable[Along]) -> set[Op] | None:
    """Those that a `Slicer` would repeat. None if it would have to cut a finished tile."""
    pending, seen, found = list(tiles), set[Along](), set[Op]()
    while pending:
        if (tile := pending.pop()) not in seen:
            seen.add(tile)
            op, axes = tile[0].op, operand_axes(tile[0].op, tile[1])
            if op is None or axes is None:
                return None
            found.add(op)
            pending += [(x, axis) for x, axis in zip(op.operands, axes, strict=True) if axis is not None]
    return found


class Slicer:
    def __init__(self, build: Builder, window: Window, may_repeat: Callable[[Op], bool] = lambda op: True) -> None:
        self._build, self._window, self._may_repeat = build, window, may_repeat
        self._parts: dict[Along, Value] = {}

    def part(self, x: Value, axis: int | None) -> Value:
        if axis is None:
            return x
        if (x, axis) not in self._parts:
            self._parts[x, axis] = self._computed(x, axis)
        return self._parts[x, axis]

    def _computed(self, x: Value, axis: int) -> Value:
        build, op, (start, length) = self._build, x.op, self._window(x.shape[axis])
        shape, axes = ir.with_extent(x.shape, axis, length), operand_axes(op, axis)
        if op is None or axes is None or not self._may_repeat(op):
            assert isinstance(start, int)
            return build(ir.Slice(x, axis, start, length))
        parts = [self.part(*each) for each in zip(op.operands, axes, strict=True)]
        match op:
            case ir.Const(number):
                return build(ir.Const(number, ir.Type(x.element, shape)))
            case ir.Arange():
                first = build.broadcast(start, shape) if isinstance(start, Value) else start
                return build.binary("add", build(ir.Arange(length)), first)
            case ir.Broadcast():
                return build.broadcast(parts[0], shape)
            case ir.Reshape():
                return build.reshape(parts[0], shape)
            case ir.Hint():  # it speaks of the whole tile
                return parts[0]
        return build(with_operands(op, parts))


def with_operands(op: Op, operands: Iterable[Value]) -> Op:
    copy, remaining = op.clone({}), iter(operands)
    copy.map_operands(lambda _: next(remaining))
    return copy
