"""Holds a row that is too long for one SM in the registers of a cluster of blocks, so that it is read once.

Each block runs the whole program on its own part of the row. With eight blocks:

    x = load(row, 131072)                   x = load(row + rank * 16384, 16384)
    top = max(x)                    ->      top = max(all_gather(max(x)))
    store(out, exp(x - top))                store(out + rank * 16384, exp(x - top))
    store(tops, top)                        store(tops, top) if rank == 0

All blocks combine the same parts in the same order, so they agree on every scalar, and take the same branches.
"""

from __future__ import annotations

import itertools

from tilewright import ir
from tilewright.analysis.overlap import Overlap
from tilewright.gpu.ir.ops import AllGather, AwaitCluster, ClusterRank, JoinCluster
from tilewright.gpu.ir.storage import Mailbox
from tilewright.gpu.transform.chunks import cut_down, longest_tile, narrow_box
from tilewright.ir import Builder, Effect, Value
from tilewright.passes.rewriter import Rewriter


def split_rows(kernel: ir.Kernel, blocks: int) -> str | None:
    """Or says why it cannot."""
    row, rewriter = longest_tile(kernel), Rewriter(kernel)
    if row is None or row.type.numel % blocks or row.type.numel == blocks:
        return f"no tile has a length that {blocks} blocks can share"
    extent = row.type.numel
    long_ops = [op for op in kernel.walk() if any(extent in x.shape for x in (*op.operands, *op.results))]
    if reason := _obstacle(rewriter, long_ops, extent) or _race(rewriter, long_ops):
        return reason

    with rewriter.before(kernel.body.ops[0]) as build:
        rank = build(ir.Hint(build(ClusterRank()), "between", (0, blocks - 1)))
        start, is_first = build.binary("mul", rank, extent // blocks), build.compare("eq", rank, 0)
    for store in rewriter.ops(ir.Store | ir.BoxStore):
        if store not in long_ops:
            with rewriter.before(store) as build:
                store.mask = build.select(is_first, store.mask, 0) if store.mask else is_first
    for op in long_ops:
        _take_part(rewriter, op, start, extent, extent // blocks)
    gathers = [_combine_parts(rewriter, op, blocks) for op in long_ops if isinstance(op, ir.Reduce)]
    if gathers:
        with rewriter.before((*rewriter.around(gathers[0]), gathers[0])[0]) as build:
            build.emit(AwaitCluster())
        kernel.body.ops.insert(0, JoinCluster(tuple(op.mailbox for op in gathers), span=kernel.span))
    kernel.remark(row.op, "cluster", f"a cluster of {blocks} blocks holds this row of {extent} in its registers")
    return None


def _obstacle(rewriter: Rewriter, long_ops: list[ir.Op], extent: int) -> str | None:
    if not long_ops:
        return "the largest tile is not one row"
    if opaque := next((op for op in rewriter.ops() if op.effects & Effect.ORDER), None):
        return f"each block would repeat the {opaque.mnemonic}"
    for op in long_ops:
        if rewriter.loops_around(op):
            return "the row is used in a loop"
        if isinstance(op, ir.InlineAsm) and op.pack > 1:
            return "inline assembly takes several elements at once"
        is_divisible = isinstance(op, ir.Const | ir.Arange | ir.Broadcast | ir.Permute | ir.Elementwise | ir.BoxAccess)
        if isinstance(op, ir.Reduce):
            is_divisible = op.inputs[0].shape[op.axis] == extent
        if not (is_divisible or isinstance(op, ir.If) or (isinstance(op, ir.Reshape) and op.keeps_axes)):
            return f"the {op.mnemonic} needs all of it"
    return None


def _race(rewriter: Rewriter, long_ops: list[ir.Op]) -> str | None:
    """Nothing orders the blocks' accesses to global memory, so a cell that is written must be one block's alone."""
    overlap = Overlap(rewriter.ranges)
    for a, b in itertools.combinations(rewriter.ops(ir.Access), 2):
        if not (a.effects | b.effects) & Effect.WRITE or not rewriter.aliasing.may_alias(a, b):
            continue
        if a in long_ops and b in long_ops:
            is_same_box = (a.pointer, a.shape, a.strides) == (b.pointer, b.shape, b.strides)
            is_safe = is_same_box and overlap.has_distinct_cells([a, b])
        else:
            is_safe = a not in long_ops and b not in long_ops and bool(a.effects & b.effects & Effect.WRITE)
        if not is_safe:
            return "one block might overwrite what another uses"
    return None


def _take_part(rewriter: Rewriter, op: ir.Op, start: Value, extent: int, length: int) -> None:
    if isinstance(op, ir.Hint):  # its runs may be longer than a part
        rewriter.replace_uses(op.result, op.x)
        rewriter.erase(op)
    elif isinstance(op, ir.Arange):
        with rewriter.replacing(op) as build:
            indices = build.binary("add", build(ir.Arange(length)), build.broadcast(start, (length,)))
            rewriter.replace_uses(op.result, indices)
    else:
        if isinstance(op, ir.BoxAccess):
            with rewriter.before(op) as build:
                narrow_box(build, op, op.shape.index(extent), start, length)
        cut_down(op, extent, length)


def _combine_parts(rewriter: Rewriter, own: ir.Reduce, blocks: int) -> AllGather:
    build = Builder(span=own.span)
    parts = build.emit(ir.Reduce(own.inputs, own.axis, own.combine))
    mailbox = Mailbox.holding([x.element for x in own.inputs], blocks)
    gather = build.emit(AllGather(tuple(build.reshape(x, ()) for x in parts.results), blocks, mailbox))
    whole = build.emit(ir.Reduce(gather.results, 0, own.combine.clone({})))
    totals = [build.reshape(total, own.result.shape) for total in whole.results]
    with rewriter.before(own) as before:
        before.block.ops += build.block.ops
    for old, new in zip(own.results, totals, strict=True):
        rewriter.replace_uses(old, new)
    rewriter.block_of(own).ops.remove(own)
    return gather
