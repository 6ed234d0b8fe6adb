"""Drops the ordering of atomics that have nothing to order. The default, `acq_rel`, costs a fence on each side."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import Effect


def relax_accumulations(kernel: ir.Kernel) -> None:
    """A float sum that nobody reads back, with no store before it, has nothing to publish and needs no fence."""
    used = set(kernel.body.uses())

    def is_sum(op: ir.Op) -> bool:
        return isinstance(op, ir.Atomic) and op.fn == "add" and op.value.dtype.is_float and op.result not in used

    def visit(block: ir.Block, stored: bool) -> bool:
        for op in block.ops:
            if isinstance(op, ir.For | ir.While):
                stored |= any(x.effects & Effect.WRITE and not is_sum(x) for inner in op.blocks for x in inner.walk())
            stored = any([visit(inner, stored) for inner in op.blocks]) or stored  # noqa: C419
            if isinstance(op, ir.Atomic) and is_sum(op):
                op.order = op.order if stored else "relaxed"
            else:
                stored |= bool(op.effects & Effect.WRITE)
        return stored

    visit(kernel.body, False)
