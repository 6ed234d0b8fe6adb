"""Hands a dot's result to TMA, so that the warps can go on to the next program while it is written."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from tilewright import ir
from tilewright.analysis.axis_info import padded
from tilewright.analysis.overlap import Overlap
from tilewright.gpu.ir.ops import CopyOut, Product, TmaPlan
from tilewright.gpu.ir.storage import TILE_ALIGNMENT, Buffer
from tilewright.gpu.layout.algebra import Layout
from tilewright.gpu.layout.shared import BANK_ROW, SECTOR
from tilewright.gpu.transform.tensor_maps import TmaPlanner, tma_coordinates
from tilewright.passes.rewriter import Rewriter

PIECE_ROWS = 16
MOST_STAGED_APART = 32 << 10  # bytes, for the stores of one loop


def _has_pieces(shape: ir.Shape, unit: int) -> bool:
    return len(shape) == 2 and shape[0] >= PIECE_ROWS and shape[1] * unit >= SECTOR


def _piece_shape(shape: ir.Shape, unit: int) -> ir.Shape:
    return PIECE_ROWS, min(padded(shape[1]), BANK_ROW // unit)


def piece_of(layout: Layout, unit: int) -> Layout | None:
    """The piece of a tile that one warp stages at a time, if each warp holds whole pieces."""
    if not _has_pieces(layout.shape, unit) or layout.copies:
        return None
    shape = _piece_shape(layout.shape, unit)
    piece = layout.projected(shape)
    if piece.copies & (1 << len(layout.lanes)) - 1 or any(piece.warps):
        return None
    return Layout(shape, piece.lanes, ())


def pieces_of(layout: Layout, piece: Layout) -> list[int]:
    """The register that holds the first element of each of a warp's pieces."""
    within = layout.axes.index(piece.shape[0] - 1, piece.shape[1] - 1)
    return [register for register in layout.registers if not register & within]


def choose_stores(kernel: ir.Kernel) -> list[ir.BoxStore]:
    """Those that TMA could write. They need no coalesced layout, if theirs has whole pieces."""
    if ordered := next((op for op in kernel.walk() if op.effects & ir.Effect.ORDER), None):
        kernel.remark(ordered, "store", f"no TMA for stores: they must be ordered with this {ordered.mnemonic}", True)
        return []
    rewriter, chosen = Rewriter(kernel), []
    planner = TmaPlanner(kernel, rewriter.axis_info)
    for store in sorted(rewriter.ops(ir.BoxStore), key=lambda op: len(rewriter.around(op))):
        unit = store.value.dtype.size
        if not _has_pieces(store.shape, unit) or store.value.dtype.is_bool:
            continue
        if rewriter.axis_info.contiguous_axis(store) != 1:
            continue
        plan = _plan(planner, store)
        if _would_stall(rewriter, store):
            plan = "each iteration would have to wait until its stores are complete"
        if isinstance(plan, str):
            kernel.remark(store, "store", f"no TMA: {plan}", declined=True)
        else:
            chosen.append(store)
    return chosen


def _plan(planner: TmaPlanner, store: ir.BoxStore) -> TmaPlan | str:
    unit = store.value.dtype.size
    return planner.plan(store, _piece_shape(store.shape, unit)[1] * unit, PIECE_ROWS)


def store_by_tma(kernel: ir.Kernel, chosen: Sequence[ir.BoxStore], warps: int) -> tuple[Buffer, int]:
    """Gives the common staging buffer, with one piece a warp in each slot, and how many slots would be of use."""
    rewriter, staging = Rewriter(kernel), Buffer(0)
    planner = TmaPlanner(kernel, rewriter.axis_info)
    for store in chosen:
        plan = _plan(planner, store)
        if isinstance(plan, TmaPlan) and piece_of(store.value.layout, store.value.dtype.size):
            with rewriter.replacing(store) as build:
                _copy_out(build, dataclasses.replace(store), staging, plan, kernel.params)
            kernel.remark(store, "store", "stored with TMA")
        else:
            reason = plan if isinstance(plan, str) else f"no warp holds {PIECE_ROWS} whole rows of a panel"
            kernel.remark(store, "store", f"no TMA: {reason}", declined=True)
    for loop in rewriter.ops(ir.For):
        _stage_apart(loop, warps)
    sharing = [_own_staging(op, warps) for op in rewriter.ops(CopyOut) if op.staging is staging]
    staging.slot_bytes = max((own.slot_bytes for own in sharing), default=0)
    return staging, max((own.depth for own in sharing), default=0)


def _own_staging(copy: CopyOut, warps: int) -> Buffer:
    layout, unit = copy.value.layout, copy.value.dtype.size
    piece = piece_of(layout, unit)
    assert piece is not None
    return Buffer(warps * max(piece.axes.size * unit, TILE_ALIGNMENT), len(pieces_of(layout, piece)))


def _stage_apart(loop: ir.For, warps: int) -> None:
    """With common slots, each of an iteration's stores would wait for TMA to read the one just before it."""
    copies = [op for op in loop.body.ops if isinstance(op, CopyOut)]
    buffers = [_own_staging(copy, warps) for copy in copies]
    if len(copies) > 1 and sum(buffer.size for buffer in buffers) <= MOST_STAGED_APART:
        for copy, buffer in zip(copies, buffers, strict=True):
            copy.staging, copy.pending = buffer, len(copies) - 1


def _would_stall(rewriter: Rewriter, store: ir.BoxStore) -> bool:
    loop = rewriter.owner_of(rewriter.block_of(store))
    if not isinstance(loop, ir.For) or not any(isinstance(op, Product) for op in loop.body.ops):
        return False
    overlap = Overlap(rewriter.ranges)
    for other in loop.body.walk():
        if not isinstance(other, ir.Access) or not rewriter.aliasing.may_alias(store, other):
            continue
        if not isinstance(other, ir.BoxAccess) or not overlap.are_apart_in_later_iterations(store, other, loop):
            return True
        if other is not store and not overlap.are_apart(store, other):
            return True
    return False


def _copy_out(build: ir.Builder, store: ir.BoxStore, staging: Buffer, plan: TmaPlan, params: list[ir.Value]) -> None:
    box = store.pointer, store.shape, store.strides, store.lower, store.upper, None
    with build.inside(ir.Block() if any(store.lower) else build.block) as by_tma:
        build.emit(CopyOut(*box, store.value, staging, plan, tma_coordinates(build, store, plan, params)))
    if any(store.lower):  # TMA refuses to store a box that starts before its array
        hidden = functools.reduce(functools.partial(build.binary, "or"), filter(None, store.lower))
        build.emit(ir.If(build.compare("eq", hidden, 0), by_tma, ir.Block(ops=[store])))
