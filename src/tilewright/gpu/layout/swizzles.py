"""Fits the swizzle of each tile in shared memory to the threads that write and read it.

`swizzled` permutes the 16-byte pieces of a row by the row's low bits, which suits a reader whose neighbouring lanes
take neighbouring rows. Where only threads touch a buffer, any permutation will do. Offsets are linear over bits, so the
lanes that are served together are free of conflicts exactly if their offsets stay independent when cut down to the bits
that choose a bank. For each higher bit of the offset, this searches for what to XOR into the piece's number.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.gpu.ir.ops import Convert, Mma, SharedStore, views_of
from tilewright.gpu.ir.storage import Buffer, View
from tilewright.gpu.layout.algebra import Layout, bits_in, log2
from tilewright.gpu.layout.shared import BANK_ROW, WIDEST, Conversion, SharedLayout
from tilewright.gpu.transform.dots import operand_layout

Swizzle = dict[int, int]  # from a bit of the offset, at or above BANK_ROW, to what it XORs into the lower ones


class _Phase(NamedTuple):
    """Lanes that are served together."""

    offsets: list[int]  # one for each bit of their number
    size: int  # bytes that each moves


def swizzled_conversion(op: Convert, conversion: Conversion, wide_reads: Sequence[int]) -> Conversion:
    """`wide_reads` spans the lanes that a 16-byte read serves together, if those are not neighbours."""
    writing, reading = (
        _phase(op.x.layout, conversion.shared, ()),
        _phase(op.result.layout, conversion.shared, wide_reads),
    )
    return dataclasses.replace(conversion, shared=_reswizzled(conversion.shared, _best_swizzle([writing, reading])))


def swizzle_operands(kernel: ir.Kernel, wide_reads: Sequence[int]) -> None:
    ops = [op for op in kernel.walk() if views_of(op)]
    fixed = {
        view.buffer
        for op in ops
        for view in views_of(op)
        if view.offset or not (isinstance(op, SharedStore) or (isinstance(op, Mma) and not op.is_async))
    }
    phases: dict[Buffer, list[_Phase]] = {}
    for op in ops:
        if isinstance(op, SharedStore):
            phases.setdefault(op.view.buffer, []).append(_phase(op.value.layout, op.view.layout, ()))
        elif isinstance(op, Mma):
            for view, layout in _operands(op, op.result.layout):
                phases.setdefault(view.buffer, []).append(_phase(layout, view.layout, wide_reads))
    swizzles = {buffer: _best_swizzle(found) for buffer, found in phases.items() if buffer not in fixed}

    def reswizzled(view: View) -> View:
        return dataclasses.replace(view, layout=_reswizzled(view.layout, swizzles.get(view.buffer, {})))

    for op in ops:
        if isinstance(op, SharedStore):
            op.view = reswizzled(op.view)
        elif isinstance(op, Mma):
            op.a_view, op.b_view = op.a_view and reswizzled(op.a_view), reswizzled(op.b_view)


def _operands(op: Mma, acc: Layout) -> Iterator[tuple[View, Layout]]:
    a, b = (op.atom.a, op.atom.b) if op.atom else (None, None)
    for view, fragment, axis in ((op.a_view, a, -1), (op.b_view, b, -2)):
        if view:
            yield view, operand_layout(acc, view.layout.shape, fragment, axis)


def _phase(layout: Layout, shared: SharedLayout, wide: Sequence[int]) -> _Phase:
    held, size = {shared.offset(bit) for bit in bits_in(layout.register_mask)}, shared.unit
    while size < WIDEST and size in held:
        size *= 2
    lanes = wide if wide and size == WIDEST else bits_in(BANK_ROW // max(size, 4) - 1)
    indices = [sum(layout.lanes[log2(bit)] for bit in bits_in(lane)) for lane in lanes]
    return _Phase([shared.offset(index) for index in indices], max(size, 4))


def _apply(swizzle: Swizzle, offset: int) -> int:
    for bit, flipped in swizzle.items():
        if offset & bit:
            offset ^= flipped
    return offset


def _reswizzled(layout: SharedLayout, swizzle: Swizzle) -> SharedLayout:
    return dataclasses.replace(layout, bases=tuple(_apply(swizzle, basis) for basis in layout.bases))


def _rank(vectors: list[int]) -> int:
    basis: list[int] = []
    for vector in vectors:
        for earlier in basis:
            vector = min(vector, vector ^ earlier)
        if vector:
            basis.append(vector)
    return len(basis)


def _cycles(phases: list[_Phase], swizzle: Swizzle) -> int:
    total = 0
    for offsets, size in phases:
        moved = [_apply(swizzle, offset) & -size for offset in offsets]
        total += 1 << _rank(moved) - _rank([offset % BANK_ROW for offset in moved])
    return total


def _best_swizzle(phases: list[_Phase]) -> Swizzle:
    """Changes one bit's share at a time, for as long as that helps."""
    bits = sorted({bit for phase in phases for offset in phase.offsets for bit in bits_in(offset & -BANK_ROW)})
    swizzle: Swizzle = {}
    while (cycles := _cycles(phases, swizzle)) > len(phases):
        choices = [swizzle | {bit: flipped} for bit in bits for flipped in range(0, BANK_ROW, WIDEST)]
        best = min(choices, key=lambda choice: _cycles(phases, choice), default=swizzle)
        if _cycles(phases, best) == cycles:
            break
        swizzle = best
    return swizzle
