"""Lower bounds of floats, such as 1 for the divisor in `x / (1 + exp(-x))`."""

from __future__ import annotations

import math

from tilewright import ir
from tilewright.analysis.views import source_axes
from tilewright.ir import Value

SMALLEST = 2.0**-100  # what is less counts as zero, since some ops flush it
_DEEPEST = 8


def floor_of(value: Value, depth: int = 0) -> float:
    """No element is less, give or take rounding, though any may be NaN. It is at least 0, or else minus infinity."""
    floor = _of_result(value.op, depth + 1) if value.op and depth < _DEEPEST else -math.inf
    if not floor >= 0:
        return -math.inf
    return min(floor, 1 / SMALLEST) if floor >= SMALLEST and value.element is ir.f32 else 0


def _of_result(op: ir.Op, depth: int) -> float:
    match op:
        case ir.Const(number):
            return number
        case ir.Unary("exp" | "exp2" | "abs") if op.x.element.is_float:
            return 0
        case ir.Unary("sqrt", x):  # of a negative number it is NaN
            return math.sqrt(max(floor_of(x, depth), 0))
        case ir.Binary("mul" | "mul_rn", a, b) if a is b and a.element.is_float:
            return 0
        case ir.Binary("add" | "add_rn", a, b) if a.element.is_float:
            return floor_of(a, depth) + floor_of(b, depth)
        case ir.Binary("max_nan", a, b):
            return max(floor_of(a, depth), floor_of(b, depth))
        case ir.Binary("max", a, Value(ir.Const(number))) if a.element.is_float:
            return number
        case ir.Cast(x) if x.element.is_float and op.to.is_float:
            return floor_of(x, depth)
    return floor_of(op.operands[0], depth) if source_axes(op) is not None else -math.inf
