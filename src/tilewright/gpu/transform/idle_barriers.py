"""Removes the `debug_barrier`s that no program could notice.

A program's own accesses are kept in order anyway. Beyond that, a barrier matters only beside a way of signalling to
another program, or of polling. Without one it would only hold back prefetching and persistence.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import Effect
from tilewright.passes.rewriter import Rewriter


def remove_idle_barriers(kernel: ir.Kernel) -> None:
    if any(_may_communicate(op) for op in kernel.walk()):
        return
    rewriter, ops = Rewriter(kernel), list(kernel.walk())
    for barrier in rewriter.ops(ir.Barrier):
        first = (*rewriter.loops_around(barrier), barrier)[0]
        if not any(map(_may_be_a_flag, ops[ops.index(first) :])):
            rewriter.erase(barrier)
            kernel.remark(barrier, "barrier", "left to the compiler, since no other program could notice it")


def _may_be_a_flag(op: ir.Op) -> bool:
    return isinstance(op, ir.Store | ir.BoxStore) and (op.value.type.numel == 1 or not op.value.element.is_float)


def _may_communicate(op: ir.Op) -> bool:
    if isinstance(op, ir.While):
        return any(inner.effects for block in op.blocks for inner in block.walk())
    if isinstance(op, ir.Load | ir.BoxLoad | ir.Store | ir.BoxStore) and op.cache in ("cv", "cg", "wt"):
        return True
    if isinstance(op, ir.InlineAsm | ir.ExternCall):
        return bool(op.effects) or any(x.element.bits == 64 for x in op.operands)
    return bool(op.effects & Effect.ORDER) and not isinstance(op, ir.Barrier)
