"""Puts a barrier wherever one thread might otherwise overtake another's access to the same memory.

A forward analysis carries the accesses made since the last barrier. A new one that conflicts with any of them (the
bytes may be the same, and one of the two writes) gets a barrier first. This covers global memory too, and so makes
a program's accesses appear to happen in order. Multibuffers have barriers of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.effects import Aliasing
from tilewright.analysis.overlap import Overlap
from tilewright.analysis.ranges import Ranges
from tilewright.gpu.ir.ops import (
    AwaitCopies,
    CopyIn,
    CopyOut,
    PrefetchBox,
    Programs,
    SharedStore,
    Sync,
    layout_of,
    views_of,
    writes_global,
)
from tilewright.gpu.ir.storage import Buffer, Multibuffer
from tilewright.gpu.transform.atomics import is_only_an_update


class SharedAccess(NamedTuple):
    start: int
    end: int
    writes: bool
    moves_on: bool = False  # to another slot in the next iteration


class GlobalAccess(NamedTuple):
    op: ir.Op
    this_iteration: bool = True  # its operands still have the values that they had then
    loop: ir.For | None = None  # it was in an earlier iteration of this loop, and directly in its body


Pending = frozenset[SharedAccess | GlobalAccess]
NOTHING: Pending = frozenset()


def insert_barriers(kernel: ir.Kernel) -> None:
    _Hazards(kernel).visit(kernel.body, NOTHING)


def _shared_only(pending: Pending) -> Pending:
    return frozenset(access for access in pending if isinstance(access, SharedAccess) and not access.moves_on)


def _past_barrier(pending: Pending) -> Pending:
    """TMA's stores outlast a barrier, unless it drains them."""
    return frozenset(a for a in pending if isinstance(a, GlobalAccess) and isinstance(a.op, CopyOut))


def _touching(buffer: Buffer, writes: bool) -> SharedAccess:
    return SharedAccess(buffer.offset, buffer.offset + buffer.size, writes)


class _Hazards:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.aliasing = Aliasing(kernel)
        ops = list(kernel.walk())
        self.used = set(kernel.body.uses())
        self.writes = [op for op in ops if writes_global(op)]
        self.has_fences = any(isinstance(op, ir.Atomic | ir.AtomicCas) for op in ops)
        self.overlap = Overlap(Ranges(kernel))
        self.awaited: set[Buffer] = set()  # the buffers that are prefetched in the loop being visited
        self.entering: dict[ir.Op, Pending] = {}  # for each loop, what has reached the top of its body so far

    @staticmethod
    def is_global(op: ir.Op) -> bool:
        return writes_global(op) or (isinstance(op, ir.Access) and not isinstance(op, PrefetchBox))

    def visit(self, block: ir.Block, pending: Pending) -> Pending:
        ops: list[ir.Op] = []  # the block stays whole meanwhile, since analyses of a loop look at all of it
        for op in block.ops:
            if isinstance(op, ir.For | ir.While):
                pending = self.visit_loop(op, self.enter_loop(ops, op, pending))
            elif isinstance(op, Programs):
                pending = self.visit(op.body, pending)
                if op.order == "persistent":  # programs share shared memory, and are otherwise unordered
                    pending = self.visit(op.body, _shared_only(pending))
            elif isinstance(op, ir.If):
                pending = self.visit(op.then, pending) | self.visit(op.otherwise, pending)
            elif op.effects or op.scratch:
                pending = self.visit_op(ops, op, pending)
            ops.append(op)
        block.ops = ops
        return pending

    def enter_loop(self, ops: list[ir.Op], loop: ir.For | ir.While, pending: Pending) -> Pending:
        """Waits once for the global accesses that came before, so that the loop's own are free to move within it."""
        earlier = [access for access in pending if isinstance(access, GlobalAccess)]
        inner = [op for op in ir.Block(ops=[loop]).walk() if self.is_global(op)] if earlier else []
        conflicts = [access for access in earlier if any(self.conflict(access, op, []) for op in inner)]
        return self.synchronize(ops, loop, conflicts, pending)

    def synchronize(
        self, ops: list[ir.Op], op: ir.Op, conflicts: Sequence[SharedAccess | GlobalAccess], pending: Pending
    ) -> Pending:
        if not conflicts:
            return pending
        drain = bool(_past_barrier(frozenset(conflicts))) or isinstance(op, CopyOut)
        ops.append(Sync(drain, span=op.span))
        return NOTHING if drain else _past_barrier(pending)

    def visit_loop(self, loop: ir.For | ir.While, before: Pending) -> Pending:
        entering, outer = before | self.entering.get(loop, NOTHING), self.awaited
        if any(isinstance(op, AwaitCopies) for op in loop.body.ops):
            self.awaited = {op.view.buffer for op in loop.body.walk() if isinstance(op, CopyIn)}
        inside = {op for block in loop.blocks for op in block.walk()}
        while True:
            tested = self.visit(loop.test, entering) if isinstance(loop, ir.While) else entering
            left = self.visit(loop.body, tested)
            again = frozenset(
                self.next_iteration(a, loop) if isinstance(a, GlobalAccess) and a.op in inside else a for a in left
            )
            carried = _shared_only(left) if isinstance(loop, ir.For) and loop.independent else again
            if carried <= entering:
                self.entering[loop], self.awaited = entering, outer
                return tested | again
            entering |= carried

    def next_iteration(self, access: GlobalAccess, loop: ir.For | ir.While) -> GlobalAccess:
        op = access.op
        is_tracked = (access.this_iteration or access.loop is loop) and op in loop.body.ops
        return GlobalAccess(op, False, loop if is_tracked and isinstance(loop, ir.For) else None)

    def visit_op(self, ops: list[ir.Op], op: ir.Op, pending: Pending) -> Pending:
        if isinstance(op, ir.Barrier | AwaitCopies | Sync):
            return NOTHING if isinstance(op, Sync) and op.drain else _past_barrier(pending)
        buffers = [view.buffer for view in views_of(op) if not isinstance(view.buffer, Multibuffer)]
        shared = [_touching(buffer, isinstance(op, SharedStore | CopyIn)) for buffer in buffers]
        if isinstance(op, SharedStore) and op.slot:
            shared = [access._replace(moves_on=True) for access in shared]
        scratch = op.scratch
        if scratch:
            shared.append(_touching(scratch.buffer, True))
        # A prefetch is kept by the schedule from the slot that is being read.
        own = {_touching(op.view.buffer, False)} if isinstance(op, CopyIn) and op.view.buffer in self.awaited else set()
        conflicts = [earlier for earlier in pending - own if self.conflict(earlier, op, shared)]
        pending = self.synchronize(ops, op, conflicts, pending)
        if isinstance(op, CopyIn):  # its writes are ordered by `AwaitCopies`
            shared = []
        if scratch and scratch.has_barrier:
            return _past_barrier(pending) | {_touching(scratch.buffer, False)}
        matters = self.is_global(op) and (self.has_fences or any(self.aliasing.may_alias(op, w) for w in self.writes))
        return pending.union(shared, [GlobalAccess(op)] if matters else [])

    def conflict(self, earlier: SharedAccess | GlobalAccess, op: ir.Op, shared: list[SharedAccess]) -> bool:
        if isinstance(earlier, SharedAccess):
            return any((a.writes or earlier.writes) and a.start < earlier.end and earlier.start < a.end for a in shared)
        if not self.is_global(op):
            return False
        first = earlier.op
        if self.orders(first, ("acquire", "acq_rel")) and not is_only_an_update(first, self.used):
            return True
        if self.orders(op, ("release", "acq_rel")):
            return True
        if not (writes_global(first) or writes_global(op)) or not self.aliasing.may_alias(first, op):
            return False
        if isinstance(first, ir.Atomic) and isinstance(op, ir.Atomic) and first.fn == op.fn != "xchg":
            return first.result in self.used or op.result in self.used  # otherwise they commute
        if isinstance(first, ir.BoxAccess) and isinstance(op, ir.BoxAccess):
            if earlier.loop:
                return not self.overlap.are_apart_in_later_iterations(first, op, earlier.loop)
            if earlier.this_iteration and self.overlap.are_apart(first, op):
                return False
        return not (earlier.this_iteration and self.same_thread(first, op))

    @staticmethod
    def orders(op: ir.Op, orders: tuple[str, ...]) -> bool:
        return isinstance(op, ir.Atomic | ir.AtomicCas) and op.order in orders

    def same_thread(self, a: ir.Op, b: ir.Op) -> bool:
        """Is each address that both touch touched by one thread only?"""
        if isinstance(a, ir.Store) and isinstance(b, ir.Store):
            return True
        if not isinstance(a, ir.BoxLoad | ir.BoxStore) or not isinstance(b, ir.BoxLoad | ir.BoxStore):
            return False
        layout = layout_of(a)
        if (a.pointer, a.strides) != (b.pointer, b.strides) or layout is None or layout != layout_of(b):
            return False
        return not layout.copies and self.overlap.has_distinct_cells([a, b])
