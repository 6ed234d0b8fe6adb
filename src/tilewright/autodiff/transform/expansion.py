"""Turns the arithmetic that only derivatives have into the IR's own."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from tilewright import ir
from tilewright.analysis.effects import origins
from tilewright.autodiff.transform.ops import Recurrence, Scale
from tilewright.autodiff.transform.workspaces import HISTORY, RESULT, TAPE
from tilewright.ir import Builder, Op, Value
from tilewright.ir.derivatives import FromAssembly, Routine, WithDerivative
from tilewright.language.context import Context
from tilewright.language.tensor import tensor
from tilewright.passes.rewriter import Rewriter

_BOUNDED = ("sin", "cos", "sinpi", "cospi", "tanh", "fast_tanh", "erf", "atan", "floor", "ceil", "rint", "trunc")


class Finiteness:
    """Which values may be infinite or NaN although all that the kernel reads is finite. Sums and products are not."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.suspects: set[Value] = set()
        self._kernel, self._origins = kernel, origins(kernel)
        for op in kernel.walk():
            if isinstance(op, ir.For | ir.While):
                self.suspects.update(op.carried)
            if self._is_suspect(op):
                self.suspects.update(result for result in op.results if result.element.is_float)

    def _is_record(self, param: int) -> bool:
        return self._kernel.params[param].name.startswith((HISTORY, RESULT, TAPE))

    def _is_suspect(self, op: Op) -> bool:
        match op:
            case ir.Load(pointer) if any(self._is_record(at) for at in self._origins.get(pointer) or ()):
                return True
            case ir.Const(value):
                return not math.isfinite(value)
            case ir.Binary("div" | "div_rn", a, Value(ir.Const(divisor))) if divisor:
                return a in self.suspects
            case ir.Unary("neg" | "abs") | Routine() if not isinstance(op, Routine) or op.name in _BOUNDED:
                pass
            case ir.Binary("div" | "div_rn" | "rem") | ir.Unary() | Routine() | ir.Bitcast() | ir.InlineAsm():
                return True
            case ir.For() | ir.While() | ir.If() | ir.ExternCall() | FromAssembly():
                return True
            case ir.Combining() if not op.simple_fn:
                return True
        return not self.suspects.isdisjoint(op.operands)


def erase_markers(kernel: ir.Kernel) -> None:
    rewriter = Rewriter(kernel)
    for op in rewriter.ops(WithDerivative | FromAssembly):
        rewriter.replace_uses(op.result, op.x)


def expand(kernel: ir.Kernel, context: Context, is_forward: bool) -> None:
    """In forward mode an infinite tangent, as of `-inf * scale`, may also meet a zero factor, as of `exp(-inf)`."""
    suspects, rewriter = Finiteness(kernel).suspects, Rewriter(kernel)
    guards = {op: (op.factor in suspects, is_forward and op.x in suspects) for op in rewriter.ops(Scale)}
    for op in rewriter.ops(Scale | Recurrence | Routine):
        with rewriter.replacing(op) as build:
            if isinstance(op, Scale):
                zeros = itertools.compress((op.x, op.factor), guards[op])
                results: Sequence[Value] = [_product(build, op.x, op.factor, zeros)]
            elif isinstance(op, Recurrence):
                results = _scan(build, op)
            else:
                context.block, context.span = build.block, op.span
                results = [op.expand(*(tensor(context, arg) for arg in op.args)).handle]
            for old, new in zip(op.results, results, strict=True):
                rewriter.replace_uses(old, new)


def _product(build: Builder, x: Value, factor: Value, zeros: Iterable[Value]) -> Value:
    """It is zero wherever one of `zeros` is."""
    product = build.binary("mul", x, factor)
    for each in zeros:
        product = build.select(build.compare("ne", each, 0), product, 0)
    return product


def _scan(build: Builder, op: Recurrence) -> Sequence[Value]:
    """Composes affine maps. Each element is a vector, followed by a matrix."""
    size, operands = len(op.inputs), (*op.inputs, *op.matrix)
    with build.inside(ir.Block([Value(ir.Type(x.element)) for x in operands * 2])) as combine:
        earlier, later = combine.args[: len(operands)], combine.args[len(operands) :]

        def through_later(row: int, column: Sequence[Value]) -> Value:
            factors = later[size + row * size :][:size]
            terms = [_product(build, x, factor, [x]) for x, factor in zip(column, factors, strict=True)]
            return functools.reduce(functools.partial(build.binary, "add"), terms)

        combine.yields = [build.binary("add", through_later(row, earlier[:size]), later[row]) for row in range(size)]
        combine.yields += [through_later(row, earlier[size + at :: size]) for row in range(size) for at in range(size)]
    return build.emit(ir.Scan(operands, op.axis, combine, op.reverse)).results[:size]
