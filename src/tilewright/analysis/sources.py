"""Which loads and dots a tile is computed from."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright import ir
from tilewright.ir import Value

_BY_ELEMENT = ir.Elementwise | ir.Permute | ir.Reshape | ir.Concat | ir.Slice | ir.Broadcast | ir.Microscaled


def sources_of(values: Iterable[Value]) -> set[ir.Op]:
    """The loads and dots from which some tiles are computed, element by element."""
    pending = list(values)
    seen, found = set(pending), set[ir.Op]()
    while pending:
        op = pending.pop().op
        if isinstance(op, ir.Load | ir.BoxLoad | ir.Dot):
            found.add(op)
        elif isinstance(op, _BY_ELEMENT):
            pending += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return found


def dot_inputs(kernel: ir.Kernel) -> set[ir.Op]:
    """The loads from which the operands of dots are computed."""
    operands = [x for op in kernel.walk() if isinstance(op, ir.Dot) for x in (*op.left, *op.right)]
    return {op for op in sources_of(operands) if not isinstance(op, ir.Dot) and op.result.shape}


def common_values(kernel: ir.Kernel) -> set[ir.Value]:
    """Those that are the same in every program and iteration."""
    found = set(kernel.params)
    for op in kernel.walk():
        if not op.blocks and not isinstance(op, ir.ProgramId) and found.issuperset(op.operands):
            found.update(op.results)
    return found
