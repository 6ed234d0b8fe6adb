"""Orders the ops of a block so that asynchronous products start early, and other work runs while they do.

In a recurrence, each product needs the one before it, and whatever stands between them adds to every iteration:

    store(h)                            v = w @ h               starts at once
    v = w @ h                           store(h)                these run beside it
    v = (u - v) * exp(g)        ->      decay = exp(g)
    store(v)                            v = (u - v) * decay
    h = h + k @ v                       h = h + k @ v
                                        store(v)

This only moves ops. `mma_waits` then waits for each product where its result is first needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright import ir
from tilewright.analysis.effects import Aliasing, effects_within
from tilewright.analysis.ranges import constant
from tilewright.gpu import registers
from tilewright.gpu.ir.ops import Mma, SharedLoad, Wait, is_async_product
from tilewright.gpu.ir.storage import Multibuffer, View
from tilewright.gpu.transform.operands import behind_views
from tilewright.ir import Effect


def has_statements(op: ir.Op) -> bool:
    return isinstance(op, ir.For | ir.While) or (isinstance(op, ir.If) and bool(effects_within(op)))


def _inputs(op: ir.Op) -> Sequence[ir.Value]:
    return ir.Block(ops=[op]).uses() if op.blocks else op.operands


def start_together(block: ir.Block) -> None:
    """Moves a product that needs only slots up to the like one before it, so that it runs beside that one's sequel."""
    previous: ir.Op | None = None
    for op in list(block.ops):
        for inner in op.blocks:
            start_together(inner)
        if has_statements(op):
            previous = None
        if not isinstance(op, Mma) or not op.is_async or constant(op.acc) != 0:
            continue
        local = [x.op for x in op.operands if x.op and x.op in block.ops]
        in_multibuffers = all(isinstance(view.buffer, Multibuffer) for view in op.views)
        if previous and in_multibuffers and all(isinstance(each, Wait) and each.multibuffer.in_loop for each in local):
            for each in (*local, op):
                if block.ops.index(each) > block.ops.index(previous):
                    block.ops.remove(each)
                    block.ops.insert(block.ops.index(previous) + 1, each)
                    previous = each
        previous = op


def work_beside_products(kernel: ir.Kernel, threads: int) -> None:
    aliasing = Aliasing(kernel)
    for block in kernel.blocks():
        products = [op for op in block.ops if is_async_product(op)]
        sums = [op.result for op in products if op.operands[0].op not in products]
        if registers.taken_by(*sums, threads=threads) > registers.FOR_SUMS_BESIDE_WORK:
            for store in block.ops[: block.ops.index(products[-1])]:
                if isinstance(store, ir.BoxStore):
                    text = "it does not run beside the next product: the sums leave too few registers"
                    kernel.remark(store, "store", text, declined=True)
            continue
        for first, last in reversed(_batches(block)):  # so that no store moves twice
            _delay_stores(block, first, last, aliasing, threads)
            _advance_independent(block, first, last, threads)


def _batches(block: ir.Block) -> list[tuple[ir.Op, ir.Op]]:
    """The first and last of each run of products between which nothing has to wait for one."""
    found: list[tuple[ir.Op, ir.Op]] = []
    flying: set[ir.Value] = set()
    for op in block.ops:
        if is_async_product(op):
            first = found.pop()[0] if flying else op
            found.append((first, op))
            flying.add(op.result)
        elif has_statements(op) or not flying.isdisjoint(_inputs(op)):
            flying = set()
    return found


def _delay_stores(block: ir.Block, first: ir.Op, last: ir.Op, aliasing: Aliasing, threads: int) -> None:
    """Moves the stores that come between a batch and the one before it to the batch's end."""
    start, end = block.ops.index(first), block.ops.index(last) + 1
    passed, held = block.ops[start:end], 0
    delayed: list[ir.Op] = []
    for op in reversed(block.ops[:start]):
        if is_async_product(op) or has_statements(op) or op.effects & Effect.ORDER:
            break
        if isinstance(op, ir.BoxStore) and _may_pass(op, passed, aliasing):
            held += registers.taken_by(op.value, threads=threads)
            if held <= registers.FOR_DELAYED_STORES:
                delayed.insert(0, op)
                continue
        passed.append(op)
    block.ops[:end] = [*(op for op in block.ops[:end] if op not in delayed), *delayed]


def _may_pass(store: ir.BoxStore, others: Sequence[ir.Op], aliasing: Aliasing) -> bool:
    stored = behind_views(store.value)[0]

    def is_in_the_way(op: ir.Op) -> bool:
        if isinstance(op, Mma):  # nothing may touch the registers of a product that is in flight
            return any(behind_views(x)[0] is stored for x in op.operands)
        if isinstance(op, ir.InlineAsm | ir.ExternCall):
            return bool(op.effects)
        return bool(op.effects & Effect.ORDER) or (isinstance(op, ir.Access) and aliasing.may_alias(store, op))

    return not any(map(is_in_the_way, others))


def _advance_independent(block: ir.Block, first: ir.Op, last: ir.Op, threads: int) -> None:
    """Moves up to a batch the work that follows it but does not need its results, such as gates and masks."""
    start, end = block.ops.index(first), block.ops.index(last) + 1
    unready = {op.result for op in block.ops[start:end] if is_async_product(op)}
    early: list[ir.Op] = []
    late: list[ir.Op] = []
    room = registers.FOR_EARLY_READS
    for op in itertools.takewhile(lambda op: not is_async_product(op) and not has_statements(op), block.ops[end:]):
        needed = registers.taken_by(op.result, threads=threads) if isinstance(op, SharedLoad) else 0
        if unready.isdisjoint(_inputs(op)) and (not late or (_can_advance(op) and needed <= room)):
            early.append(op)
            room -= needed
        else:
            late.append(op)
            unready.update(op.results)
    block.ops[end : end + len(early) + len(late)] = early + late


def _can_advance(op: ir.Op) -> bool:
    """A producer fills all of an iteration's slots without waiting for any, so they can be read in any order."""
    match op:
        case Wait(multibuffer) | SharedLoad(_, View(Multibuffer() as multibuffer)):
            return multibuffer.in_loop
        case ir.Load() | ir.BoxLoad():
            return op.early
    return not effects_within(op)
