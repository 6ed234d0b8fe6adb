"""Runs index arithmetic at a few sample points, for choices that need a trend and not a proof.

`x % 49` usually steps by one and `x // 49` by nothing, although neither has a run that could be relied on. A sample
shows that for any spelling. What only the launch knows is given a large number, and a gathered tile is scattered far.
Nothing but speed may depend on a sample.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis.views import source_axes
from tilewright.gpu.layout.shared import SECTOR
from tilewright.ir import Value
from tilewright.passes import folding

Index = tuple[int, ...]

UNKNOWN = 4099
EARLY_PROGRAM, LATE_PROGRAM = 0, 47  # a prime, so that remainders of it are not zero
NEIGHBOURS = 16  # elements along an axis
DEEPEST = 48


def closest_axis(box: ir.BoxAccess) -> int | None:
    """The axis along which different elements share sectors most often, if they do along any."""
    sample, unit, found = _Sample(), box.pointer.pointee.size, []
    for axis, extent in enumerate(box.shape):
        indices = [ir.with_extent((0,) * len(box.shape), axis, at) for at in range(min(extent, NEIGHBOURS))]
        offsets = {sample.offset(box, index) for index in indices}
        sectors = {offset * unit // SECTOR for offset in offsets}
        if len(offsets) > 1 and len(sectors) < len(indices):
            found.append((len(sectors) / len(indices), -axis))
    return -min(found)[1] if found else None


def trends(loop: ir.For) -> list[int]:
    """For each axis of the grid, how much further a late program runs a loop than an early one."""

    def length(sample: _Sample) -> int:
        return sample.of(loop.stop) - sample.of(loop.start)

    early = length(_Sample())
    return [length(_Sample(late_axis=axis)) - early for axis in range(3)]


class _Sample:
    def __init__(self, late_axis: int | None = None) -> None:
        self.late_axis = late_axis
        self.known: dict[tuple[Value, Index], int] = {}

    def offset(self, box: ir.BoxAccess, index: Index) -> int:
        regular = sum(at * self.of(stride) for at, stride in zip(index, box.strides, strict=True) if stride)
        own = tuple(at % extent for at, extent in zip(index, box.pointer.shape, strict=False))
        return self.of(box.pointer, own) + regular

    def of(self, value: Value, index: Index = (), depth: int = 0) -> int:
        """One element. That of a pointer counts elements."""
        if (value, index) not in self.known:
            number = self._compute(value, index, depth + 1) if depth < DEEPEST and not value.element.is_float else None
            self.known[value, index] = UNKNOWN * (1 + sum(index)) if number is None else number
        return self.known[value, index]

    def _compute(self, value: Value, index: Index, depth: int) -> int | None:
        op = value.op
        if op is not None and (axes := source_axes(op)) is not None:
            source = op.operands[0]
            moved = dict(zip(axes, index, strict=True))
            return self.of(source, tuple(moved.get(axis, 0) for axis in range(len(source.shape))), depth)
        args = [self.of(x, index, depth) for x in op.operands] if isinstance(op, ir.Elementwise | ir.Hint) else []
        match op:
            case ir.Const(number):
                return int(number)
            case ir.Arange():
                return index[0]
            case ir.ProgramId(axis):
                return LATE_PROGRAM if axis == self.late_axis else EARLY_PROGRAM
            case ir.Binary("min" | "max"):  # either side may be the one that counts
                return sum(args) // 2
            case ir.Binary(fn):
                return folding.integer_result(fn, args[0], args[1], value.dtype.bits)
            case ir.Compare(fn):
                return int(folding.COMPARISONS[fn](*args))
            case ir.Select():
                return args[1] if args[0] else args[2]
            case ir.AddPtr():
                return sum(args)
            case ir.Cast() | ir.Hint():
                return args[0]
        return None
