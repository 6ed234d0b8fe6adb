"""Fences between threads' accesses to shared memory (the generic proxy) and TMA's and wgmma's (the async proxy).

Barriers do not order the two. The PTX manual, under "Async proxy", asks for a fence in both directions:

    threads read a slot      fence, release                TMA refills it
    cp.async fills a slot    wait, fence                   an asynchronous matrix instruction reads it
    threads store a tile     fence, barrier                the same

Without the first, loads are still in flight when the slot is refilled, which corrupts results on a busy H100. A fence
stalls its warp, so there is one only where the very bytes change proxy: scales that come by cp.async and are read by
threads need none, although they share a slot with operands that come by TMA.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.gpu.ir.ops import (
    AwaitCopies,
    CopyIn,
    CopyOut,
    MmaWait,
    ProxyFence,
    Release,
    SharedStore,
    Sync,
    Wait,
    is_async_product,
    views_of,
)
from tilewright.gpu.ir.storage import Buffer, View


def insert_proxy_fences(kernel: ir.Kernel, copies: Sequence[CopyIn]) -> None:
    """`copies` are all that fill the kernel's buffers, whichever warps start them."""
    if not any(isinstance(op, Wait) or is_async_product(op) for op in kernel.walk()):
        return
    by_tma = [copy.view for copy in copies if copy.tma]
    by_threads = [copy.view for copy in copies if not copy.tma]
    _fence_reads(kernel.body, by_tma)
    _fence_arrivals(kernel.body, {view.buffer for view in _async_operands(kernel.body) if _overlaps(view, by_threads)})


def fence_stored_operands(kernel: ir.Kernel) -> None:
    """Follows the barriers, since one fence does for all the stores that come before one of those."""
    operands = {view.buffer for view in _async_operands(kernel.body)}
    for block in kernel.blocks() if operands else ():
        fences, unfenced = [], None
        for at, op in enumerate(block.ops):
            if unfenced and (op.blocks or op.scratch or isinstance(op, Sync | AwaitCopies | ir.Barrier)):
                fences.append((at, unfenced))
                unfenced = None
            if isinstance(op, ProxyFence | CopyOut):  # which has one of its own
                unfenced = None
            elif isinstance(op, SharedStore) and op.view.buffer in operands:
                unfenced = op
        for at, store in reversed([*fences, (len(block.ops), unfenced)] if unfenced else fences):
            block.ops.insert(at, ProxyFence(span=store.span))


def _async_operands(block: ir.Block) -> list[View]:
    return [view for op in block.walk() if is_async_product(op) for view in views_of(op)]


def _overlaps(view: View, others: list[View]) -> bool:
    return any(
        other.buffer is view.buffer
        and other.offset < view.offset + view.layout.unpadded_size
        and view.offset < other.offset + other.layout.unpadded_size
        for other in others
    )


def _within(op: ir.Op) -> list[ir.Op]:
    return list(ir.Block(ops=[op]).walk()) if op.blocks else [op]


def _read_by_threads(op: ir.Op, by_tma: list[View]) -> set[Buffer]:
    is_async = isinstance(op, CopyIn | MmaWait) or is_async_product(op)
    return set() if is_async else {view.buffer for view in views_of(op) if _overlaps(view, by_tma)}


def _fence_reads(block: ir.Block, by_tma: list[View]) -> set[Buffer]:
    """Gives the buffers whose reads are left for an enclosing block to fence."""
    reads = [_fence_inside(op, by_tma) | _read_by_threads(op, by_tma) for op in block.ops]
    releases = [{inner.multibuffer for inner in _within(op) if isinstance(inner, Release)} for op in block.ops]
    unfenced: set[Buffer] = set()
    ops: list[ir.Op] = []
    for at, op in enumerate(block.ops):
        # A warp that is about to wait for the tensor cores has time to spare.
        is_idle = isinstance(op, MmaWait) and not _reads_before_release(reads[at:], releases[at:])
        if unfenced and (is_idle or not unfenced.isdisjoint(releases[at])):
            ops.append(ProxyFence(span=op.span))
            unfenced = set()
        ops.append(op)
        unfenced |= reads[at]
    if not unfenced.isdisjoint(set().union(*releases)):  # the next iteration may release the slot
        ops.append(ProxyFence(span=ops[-1].span))
        unfenced = set()
    block.ops = ops
    return unfenced


def _fence_inside(op: ir.Op, by_tma: list[View]) -> set[Buffer]:
    return set().union(*(_fence_reads(block, by_tma) for block in op.blocks))


def _reads_before_release(reads: list[set[Buffer]], releases: list[set]) -> bool:
    return next((bool(read) for read, released in zip(reads, releases, strict=True) if read or released), False)


def _fence_arrivals(block: ir.Block, buffers: set[Buffer]) -> None:
    read_here = {view.buffer for view in _async_operands(block)}
    ops: list[ir.Op] = []
    for op in block.ops:
        for inner in op.blocks:
            _fence_arrivals(inner, buffers)
        ops.append(op)
        if op.multibuffer in buffers if isinstance(op, Wait) else isinstance(op, AwaitCopies) and read_here & buffers:
            ops.append(ProxyFence(span=op.span))
    block.ops = ops
