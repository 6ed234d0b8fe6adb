"""The shared memory that single ops need for passing elements between threads."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.analysis.axis_info import padded
from tilewright.analysis.identities import identity_of
from tilewright.gpu.ir.ops import Convert
from tilewright.gpu.ir.storage import Buffer, Scratch
from tilewright.gpu.layout.algebra import Layout, log2
from tilewright.gpu.layout.rearranging import to_source
from tilewright.gpu.layout.reductions import plan_reduction
from tilewright.gpu.layout.shared import BANK_ROW, WIDEST, plan_conversion
from tilewright.gpu.layout.swizzles import swizzled_conversion
from tilewright.gpu.target import GpuTarget
from tilewright.ir import Value

CONVERSION_ROOMS = 32 << 10, 16 << 10, 4 << 10  # bytes for one layout conversion, from the quickest to the leanest


def plan_scratch(kernel: ir.Kernel, target: GpuTarget, warps: int, room: int) -> None:
    """A conversion of more than `room` bytes is done in rounds."""
    used = set(kernel.body.uses())
    for op in kernel.walk():
        if isinstance(op, Convert) and not is_one_shuffle(op.x.layout, op.result.layout):
            conversion = plan_conversion(op.x.layout, op.result.layout, op.x.element.size, room)
            if target.wide_read_lanes is not None:
                conversion = swizzled_conversion(op, conversion, target.wide_read_lanes)
            buffer = Buffer(conversion.shared.size, alignment=BANK_ROW)
            op.scratch = Scratch(buffer, not conversion.within_warps, conversion)
        elif size := _bytes_needed(op, warps * target.lanes, used):
            op.scratch = Scratch(Buffer(size, alignment=BANK_ROW if size > BANK_ROW else WIDEST))


def is_one_shuffle(source: Layout, target: Layout) -> bool:
    """Do pairs of lanes only need to pool what they hold?"""
    changed = [kept for had, kept in zip(source.lanes, target.lanes, strict=True) if had != kept]
    return source.warps == target.warps and changed == [0]


def side_by_side(count: int, elements: Sequence[ir.Element]) -> list[int]:
    """The offsets of arrays of `count` of each element, and then their end."""
    offsets = [0]
    for element in elements:
        offsets.append(offsets[-1] + max(count * element.size, WIDEST))
    return offsets


def combined_elements(op: ir.Combining) -> list[ir.Element]:
    """What is combined: the inputs, and a flag for "this is a real element" where padding cannot be made neutral."""
    extent = op.inputs[0].shape[op.axis]
    harmless = identity_of(op) is not None or (isinstance(op, ir.Scan) and not op.reverse)
    return [x.element for x in op.inputs] + ([] if extent == padded(extent) or harmless else [ir.i1])


def is_collective(op: ir.Op) -> bool:
    """Is it inline PTX in which all threads of a warp or block must take part?"""
    return isinstance(op, ir.InlineAsm) and (op.uses("bar", "barrier") or ".sync" in op.text)


def is_told_to_all(op: ir.Op) -> bool:
    """Does one thread do this for all that hold the element, so that they cannot disagree about its value?"""
    if isinstance(op, ir.InlineAsm):  # on a scalar it is how users program each thread
        return bool(op.shape) and not op.pure and op.uses("atom", "red", "multimem") and not is_collective(op)
    return isinstance(op, ir.Atomic | ir.AtomicCas) or (isinstance(op, ir.Load | ir.BoxLoad) and op.volatile)


def _bytes_needed(op: ir.Op, threads: int, used: set[Value]) -> int:
    if is_told_to_all(op):
        has_copies = not op.result.shape or op.result.layout.copies
        size = op.result.layout.axes.size if op.result.shape else 1
        is_wanted = has_copies and not used.isdisjoint(op.results)
        return side_by_side(size, [result.element for result in op.results])[-1] if is_wanted else 0
    if isinstance(op, ir.Reduce):
        written = plan_reduction(op.inputs[0].layout, op.axis).written
        return side_by_side(written.axes.size, combined_elements(op))[-1] if written else 0
    if isinstance(op, ir.Scan):
        layout = op.inputs[0].layout
        along = layout.axes.masks[op.axis]
        lowest = min((basis for basis in layout.warps if basis & along), default=0)
        totals = 1 << (layout.register_mask & ~(along & lowest - 1)).bit_count()
        return side_by_side(totals << log2(threads), combined_elements(op))[-1] if lowest else 0
    if isinstance(op, ir.Histogram):
        return 4 * padded(op.bins)
    if isinstance(op, ir.Gather) or (isinstance(op, ir.Reshape | ir.Slice | ir.Concat) and to_source(op) is None):
        sources = op.operands if isinstance(op, ir.Concat) else op.operands[:1]
        return sum(max(x.layout.axes.size * x.element.size, WIDEST) for x in sources)
    return 0
