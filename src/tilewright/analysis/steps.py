"""How far apart neighbouring elements of an address tile usually are.

This is a guess, fit only for choosing which axis the lanes of a warp lie along: `x % 49` usually steps by one, and
`x // 49` by nothing, although neither has a run that could be relied on.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.analysis.views import source_axes
from tilewright.ir import Value

FAR = float(1 << 20)  # stands for any step that is unknown
_MOST_VISITS = 200


def closest_axis(box: ir.BoxAccess) -> int | None:
    """The axis along which neighbours are usually nearest in memory, if they are near along any."""
    steps = []
    for axis, (stride, extent) in enumerate(zip(box.strides, box.shape, strict=True)):
        regular = 0.0 if stride is None else abs(constant(stride) or FAR)
        step = regular + _Guess().step(box.pointer, axis)
        if extent > 1 and 0 < step < FAR:
            steps.append((step, -axis))
    return -min(steps)[1] if steps else None


class _Guess:
    def __init__(self) -> None:
        self.visits = 0

    def step(self, value: Value, axis: int) -> float:
        op, self.visits = value.op, self.visits + 1
        if not value.shape or value.shape[axis] == 1 or isinstance(op, ir.Const):
            return 0
        if op is None or self.visits > _MOST_VISITS:
            return FAR
        if (axes := source_axes(op)) is not None:
            source = axes[axis]
            return 0 if source is None else self.step(op.operands[0], source)
        match op:
            case ir.Arange():
                return 1
            case ir.Binary("mul" | "div" as fn, x, factor) if number := constant(factor):
                return self.step(x, axis) * abs(number if fn == "mul" else 1 / number) // 1
            case ir.Binary("div", x, _):
                return 0
            case ir.Binary("mul", a, b):
                return FAR if self.step(a, axis) or self.step(b, axis) else 0
            case ir.Binary("rem" | "and" | "min" | "max", x, _) | ir.Cast(x) | ir.Hint(x):
                return self.step(x, axis)
            case ir.Binary("add" | "sub", a, b) | ir.AddPtr(a, b):
                return self.step(a, axis) + self.step(b, axis)
        return FAR
