"""Moves pure ops out of the loops that they do not depend on. No op traps, so the loop need not run at all."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import Block, Kernel, Op, Value


def hoist_invariants(kernel: Kernel) -> bool:
    """Tells whether anything moved."""
    return _hoist_within(kernel.body)


def _hoist_within(block: Block) -> bool:
    ops: list[Op] = []
    moved = False
    for op in block.ops:
        for inner in op.blocks:
            moved |= _hoist_within(inner)
            if type(op) is ir.For or type(op) is ir.While:
                ops += _take_invariants(inner)
        ops.append(op)
    moved |= len(ops) > len(block.ops)
    block.ops = ops
    return moved


def _take_invariants(body: Block) -> list[Op]:
    varying = set(body.args)
    invariant, staying = [], []
    for op in body.ops:
        if _is_invariant(op, varying):
            invariant.append(op)
        else:
            staying.append(op)
            varying.update(op.results)
    body.ops = staying
    return invariant


def _is_invariant(op: Op, varying: set[Value]) -> bool:
    """Inner loops stay: one that would never have been reached might not end."""
    if op.effects or not varying.isdisjoint(op.operands):
        return False
    if op.block_fields and not isinstance(op, ir.Combining | ir.If):
        return False
    return all(
        varying.isdisjoint(block.yields) and all(_is_invariant(inner, varying) for inner in block.ops)
        for block in op.blocks
    )
