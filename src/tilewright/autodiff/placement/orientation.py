"""Turns a chain of products round, so that each result is the left operand of the next and can stay in registers.

p = exp(dot(q, k.T))                 p_t = exp(dot(k, q.T))
dv += dot(p.T, g)            ->      dv += dot(p_t, g)
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewright import ir
from tilewright.analysis.sources import sources_of
from tilewright.autodiff.placement.slices import BY_ELEMENT, with_operands
from tilewright.ir import Builder, Value
from tilewright.passes import optimize
from tilewright.passes.rewriter import Rewriter


def follows_dot(x: Value) -> bool:
    return any(isinstance(source, ir.Dot) for source in sources_of([x]))


def is_better_transposed(x: Value) -> bool:
    """Is it a product of which only the right operand comes from another?"""
    return isinstance(x.op, ir.Dot) and len(x.shape) == 2 and follows_dot(x.op.b) and not follows_dot(x.op.a)


def transposer(build: Builder) -> Callable[[Value], Value]:
    """Its function computes the transpose of a matrix from those of the loads and indices that it is made of."""

    @functools.cache
    def transposed(x: Value) -> Value:
        match op := x.op:
            case ir.Dot(a, b, acc):
                return build(with_operands(op, map(transposed, (b, a, acc))))
            case ir.Broadcast(small, shape):
                return build.broadcast(transposed(small) if small.shape else small, shape[::-1])
        if op and isinstance(op, BY_ELEMENT):
            return build(with_operands(op, map(transposed, op.operands)))
        return build(ir.Permute(x, (1, 0)))

    return transposed


def oriented(kernel: ir.Kernel) -> ir.Kernel:
    """The kernel as it is, if some product would be needed both ways round."""
    optimize(kernel)
    turned = kernel.clone()
    rewriter = Rewriter(turned)
    for dot in rewriter.ops(ir.Dot):
        if isinstance(dot.a.op, ir.Permute) and len(dot.a.shape) == 2 and follows_dot(dot.a):
            with rewriter.before(dot) as build:
                left = transposer(build)(dot.a.op.x)
            with rewriter.changing(dot):
                dot.a = left
    optimize(turned)
    return turned if _work(turned) <= _work(kernel) else kernel


def _work(kernel: ir.Kernel) -> tuple[int, int]:
    """The dots in loops, and then all of them."""
    rewriter = Rewriter(kernel)
    dots = rewriter.ops(ir.Dot)
    return sum(bool(rewriter.loops_around(dot)) for dot in dots), len(dots)
