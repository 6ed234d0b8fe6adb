"""About how many instructions one thread issues for an op that works on its registers."""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis.axis_info import AxisInfoAnalysis
from tilewright.analysis.ranges import constant
from tilewright.ir import Value

SPECIAL_FUNCTIONS = frozenset({"exp", "exp2", "sqrt", "rsqrt"})

FLOAT_DIVISION = 6
DIVISION_BY_CONSTANT = 3
INTEGER_DIVISION = 12  # half of what it takes alone: a divisor is mostly common to many
WIDE_PRODUCT = 4


def held(value: Value) -> int:
    """Elements in each thread."""
    return len(value.layout.registers) if value.shape else 1


def computed(value: Value, axis_info: AxisInfoAnalysis) -> float:
    """Of a run of indices that are equal, or that count up as those of a wide access do, only the first is computed."""
    count: float = held(value)
    if not value.element.is_float:
        for axis, info in enumerate(axis_info.of(value)[: len(value.shape)]):
            count /= min(max(info.constancy, info.contiguity), value.layout.run(axis))
    return max(count, 1)


def for_each_element(op: ir.Op) -> float:
    match op:
        case ir.Binary("div" | "div_rn" | "rem", _, divisor) if divisor.dtype.is_float:
            return FLOAT_DIVISION if constant(divisor) is None else 1
        case ir.Binary("div" | "rem", _, divisor):
            return INTEGER_DIVISION if constant(divisor) is None else DIVISION_BY_CONSTANT
        case ir.Binary("mul", a) if a.element is ir.i64:
            return WIDE_PRODUCT
        case ir.Binary() | ir.Fma() | ir.Cast() if op.result.element in (ir.f16, ir.bf16):
            return 1 / 2
        case ir.Unary("neg" | "abs", x) if x.dtype.is_float:
            return 0
        case ir.Unary("exp"):
            return 2
        case ir.InlineAsm():
            return max(op.text.count(";"), 1) / op.pack
        case ir.Combining():
            return len(op.combine.ops)
    return 2 if op.results and op.result.element.bits == 64 else 1


def is_special(op: ir.Op) -> bool:
    """Does it need the unit for special functions, which serves fewer lanes at a time?"""
    if isinstance(op, ir.Binary):
        return op.fn == "div" and op.b.dtype.is_float and constant(op.b) is None
    return isinstance(op, ir.Unary) and op.fn in SPECIAL_FUNCTIONS
