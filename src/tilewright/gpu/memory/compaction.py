"""Takes the padding out of slots that only TMA and asynchronous products touch: 192 columns then cost 192, not 256.

Threads may read and write a tile's padding, so a slot that they use keeps it.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from tilewright import ir
from tilewright.gpu.ir.ops import CopyIn, Mma, MmaWait, views_of
from tilewright.gpu.ir.storage import TILE_ALIGNMENT, Buffer, Multibuffer, View
from tilewright.gpu.transform.tensor_maps import MAX_BOX_EXTENT


def compact_slots(kernels: Sequence[ir.Kernel], warps: int) -> None:
    ops = [op for kernel in kernels for op in kernel.walk() if views_of(op)]
    in_use: defaultdict[Buffer, set[int]] = defaultdict(set)  # the offsets of whole periods of the swizzle
    for op in ops:
        for view in views_of(op):
            size = view.layout.size if _may_touch_padding(op, warps) else view.layout.unpadded_size
            in_use[view.buffer].update(range(view.offset, view.offset + size, TILE_ALIGNMENT))

    def moved(view: View) -> View:
        kept = sum(offset < view.offset for offset in in_use[view.buffer])
        return dataclasses.replace(view, offset=kept * TILE_ALIGNMENT)

    for op in ops:
        if isinstance(op, MmaWait):
            op.views = tuple(map(moved, op.views))
            continue
        for name in op.attribute_fields:
            if isinstance(view := getattr(op, name), View):
                setattr(op, name, moved(view))
    for buffer, offsets in in_use.items():
        if isinstance(buffer, Multibuffer):
            buffer.slot_bytes = len(offsets) * TILE_ALIGNMENT


def _may_touch_padding(op: ir.Op, warps: int) -> bool:
    if isinstance(op, Mma) and op.is_async:
        layout = op.result.layout
        firsts = [sum(basis for at, basis in enumerate(layout.warps) if warp >> at & 1) for warp in range(0, warps, 4)]
        splits_columns = sum(layout.warps) & layout.axes.masks[1]
        last = max(register for register in layout.registers if not register & layout.axes.index(63, -1))
        return bool(splits_columns) or not all(layout.axes.is_live(first | last) for first in firsts)
    return not (isinstance(op, MmaWait) or (isinstance(op, CopyIn) and op.tma and max(op.shape) <= MAX_BOX_EXTENT))
