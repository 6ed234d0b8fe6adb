"""Hopper's asynchronous matrix instruction, issued by four warps together.

All the instructions of one product go in one asm statement, with their fence and commit. LLVM then cannot put anything
between them, which would make ptxas run them one at a time, and has far fewer operands to look at.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.analysis.ranges import constant
from tilewright.gpu.emit import products
from tilewright.gpu.emit.threads import Threads, lowers
from tilewright.gpu.emit.words import to_words
from tilewright.gpu.ir.ops import Mma, MmaWait
from tilewright.gpu.ir.storage import View
from tilewright.gpu.layout.algebra import Layout
from tilewright.gpu.memory.allocation import align
from tilewright.gpu.transform.dots import operand_layout
from tilewright.ir import Value
from tilewright.llvm.emitter import Reg
from tilewright.targets.nvidia.facts import PTX_TYPES
from tilewright.targets.nvidia.hopper import Hopper, hopper_of
from tilewright.targets.nvidia.ptx import asm, operands

WIDEST_N = 256
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


class _Descriptor(NamedTuple):
    """The matrix descriptor of an operand's first element. Only the low word differs for the others."""

    low: Reg
    high: int
    view: View
    layout: Layout
    transposed: bool  # contiguous along M or N

    def at(self, name: str, operand: int, row: int, column: int) -> str:
        offset = self.view.layout.offset(self.layout.axes.index(row, column)) >> 4
        return f"add.s32 t, ${operand}, {offset}; mov.b64 {name}, {{t, {self.high}}}; "


def _describe(t: Threads, view: View, slot: Value | None, layout: Layout, summed_axis: int) -> _Descriptor:
    shared, group = view.layout, hopper_of(t).warp >> 2
    transposed = shared.inner_axis != summed_axis
    start = products.place_of(t, view, slot).start + t.linear(
        [shared.offset(basis) for basis in layout.warps[2:]], group
    )
    next_panel = layout.axes.extents[summed_axis] * shared.width if transposed else 16
    start &= 0x3FFFF if hopper_of(t).plan.is_clustered else -1  # higher bits number the block within its cluster
    low = (start >> 4) + (next_panel >> 4 << 16)
    return _Descriptor(low, 8 * shared.width >> 4 | _SWIZZLE_CODES[shared.width] << 30, view, layout, transposed)


def _touch(numbers: range) -> str:
    """Rewrites these operands with their own values, in a way that ptxas cannot see through.

    If nothing in a loop writes a fragment of A, ptxas 12.8 and 13.0 give its registers to a later product as well.
    """
    return " mov.u32 t, %dynamic_smem_size; shr.u32 t, t, 24;" + "".join(f" xor.b32 ${n}, ${n}, t;" for n in numbers)


@lowers(Mma, table=Hopper.lowerings)
def _multiply(t: Threads, op: Mma) -> None:
    if op.atom is None or not op.is_async:
        products.multiply(t, op)
        return
    out, atom, layout, acc, depth = t.out, op.atom, t.layout(op), t.tiles[op.acc], op.depth
    axes, dtype = layout.axes, op.dtypes[0]
    a_layout = operand_layout(layout, (op.first_m + layout.shape[0], depth), atom.a, -1)
    b = _describe(t, op.b_view, op.b_slot, operand_layout(layout, op.b_view.layout.shape, atom.b, -2), 0)
    a = op.a_view and _describe(t, op.a_view, op.a_slot, a_layout, 1)

    # Each instruction covers 64 rows, and the columns that one group of warps holds.
    split = [axes.coordinate(basis, 1) for basis in layout.warps if axes.coordinate(basis, 1)]
    columns = min(split, default=align(layout.shape[1], 16 if dtype.is_int and layout.shape[1] > 32 else 8))
    rows = [axes.coordinate(r, 0) for r in layout.registers if not r & axes.index(63, -1)]
    blocks = [(m, n, min(columns - n, WIDEST_N)) for m in rows for n in range(0, columns, WIDEST_N)]
    in_acc, in_a = products.elements_of(layout, atom.acc), products.elements_of(a_layout, atom.a)
    names = [axes.index(m, n + at) | member for m, n, width in blocks for at in range(0, width, 8) for member in in_acc]

    starts_at_zero, args, text = constant(op.acc) == 0, [b.low, *([a.low] if a else [])], ""
    types = f"{'s32' if dtype.is_int else 'f32'}.{PTX_TYPES[dtype]}.{PTX_TYPES[op.dtypes[1]]}"
    flags = [int(each.transposed) for each in (a, b) if each] if dtype.bits == 16 else []
    tail = "".join(f", {flag}" for flag in ([] if dtype.is_int else [1, 1]) + flags)
    for k in range(0, depth, atom.k):
        first = 0
        for m, n, width in blocks:
            text += b.at("b", len(names), op.first_k + k, op.first_n + n)
            if a:
                text, left = text + a.at("a", len(names) + 1, op.first_m + m, k), "a"
            else:
                assert op.a is not None
                tile, head = t.tiles[op.a], a_layout.axes.index(m, k)
                left = operands(len(names) + len(args), 4)
                args += to_words(out, [tile.get(head | member, tile[head]) for member in in_a])
            keep = "no" if starts_at_zero and not k else "yes"
            sums = operands(first, width // 2)
            text += f"wgmma.mma_async.sync.aligned.m64n{width}k{atom.k}.{types} {sums}, {left}, b, {keep}{tail};\n"
            first += width // 2
    opening = "{ .reg .b32 t; .reg .b64 a, b; .reg .pred yes, no; setp.eq.b32 yes, 0, 0; setp.ne.b32 no, 0, 0;"
    if op.holds_a:
        opening += _touch(range(len(names) + 1, len(names) + len(args), 4))
    text = f"{opening}\nwgmma.fence.sync.aligned;\n{text}wgmma.commit_group.sync.aligned; }}"
    type = t.type(op.acc)
    if starts_at_zero:
        sums_now = asm(out, text, *args, results=[type] * len(names))
    else:
        sums_now = asm(out, text, *args, tied=[acc.get(name) or out.undefined(type) for name in names])
    t.tiles[op.result] = dict(zip(names, sums_now, strict=True))


@lowers(MmaWait, table=Hopper.lowerings)
def _wait(t: Threads, op: MmaWait) -> None:
    """Passing the results through the wait is what tells LLVM that they depend on it."""
    tiles = [t.tiles[value] for value in op.values]
    ready = asm(
        t.out, f"wgmma.wait_group.sync.aligned {op.pending};", tied=[reg for tile in tiles for reg in tile.values()]
    )
    for result, tile in zip(op.results, tiles, strict=True):
        t.tiles[result], ready = dict(zip(tile, ready, strict=False)), ready[len(tile) :]
