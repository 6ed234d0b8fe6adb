"""Where each element of a tile lies in shared memory: the XOR of one byte offset for each bit of its index."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from tilewright.gpu.layout.algebra import Layout, axes_of, bits_in, log2
from tilewright.ir import Shape, with_extent
from tilewright.ir.core import attribute

BANK_ROW = 128  # bytes that shared memory serves at once, from 32 banks of 4
SECTOR = 32  # bytes: the unit in which global memory is read and written
WIDEST = 16  # bytes in one thread's access
BETWEEN_GAPS = 8  # bytes: see `swizzled_with_gaps`


@attribute("shared")
@dataclasses.dataclass(frozen=True, slots=True)
class SharedLayout:
    shape: Shape
    unit: int  # bytes per element
    bases: tuple[int, ...]
    width: int = 0  # bytes in a row of a panel, for the layouts that `swizzled` makes

    def offset(self, index: int) -> int:
        offset = 0
        for basis in self.bases:
            if not index:
                break
            if index & 1:
                offset ^= basis
            index >>= 1
        return offset

    @property
    def size(self) -> int:
        return 1 << max(self.bases, default=self.unit - 1).bit_length()

    @property
    def unpadded_size(self) -> int:
        """Up to the end of the last 64 rows and columns that hold an element."""
        axes = axes_of(self.shape)
        last = axes.index(
            *(min(extent - 1 | 63, whole - 1) for extent, whole in zip(self.shape, axes.extents, strict=True))
        )
        return min((self.offset(last) | BANK_ROW - 1) + 1, self.size)

    @property
    def has_gaps(self) -> bool:
        return self.size > axes_of(self.shape).size * self.unit

    @property
    def inner_axis(self) -> int:
        return axes_of(self.shape).axis_of(1 << self.bases.index(self.unit)) if self.bases else 0

    def viewed(self, shape: Shape, to_source: Callable[[int], int]) -> SharedLayout:
        """The same bytes as a tile whose element i is element `to_source(i)` of this one."""
        bases = tuple(self.offset(to_source(bit)) for bit in bits_in(axes_of(shape).size - 1))
        return SharedLayout(shape, self.unit, bases, self.width)


def swizzled(shape: Shape, unit: int, inner_axis: int) -> SharedLayout:
    """The layout that TMA writes and tensor cores read.

    The tile is cut along `inner_axis` into panels up to 128 bytes wide, stored one after another. Within a panel the
    16-byte pieces of a row are permuted by the row's number, so that a column of pieces lies in different banks.
    """
    axes = axes_of(shape)
    width = min(axes.extents[inner_axis] * unit, BANK_ROW)
    inner = axes.bits(inner_axis)
    rows = [bit for axis in reversed(range(len(shape))) if axis != inner_axis for bit in axes.bits(axis)]
    order = inner[: log2(width // unit)] + rows + inner[log2(width // unit) :]
    pieces = max(width // WIDEST, 1) if rows else 1
    plain = {bit: unit << at for at, bit in enumerate(order)}
    bases = tuple(plain[bit] ^ plain[bit] // BANK_ROW % pieces * WIDEST for bit in sorted(plain))
    return SharedLayout(shape, unit, bases, width if rows else 0)


def swizzled_with_gaps(shape: Shape, inner_axis: int) -> SharedLayout:
    """For bytes that hold two elements each but must take a byte's room for each: only half of every piece is used."""
    axes, roomy = axes_of(shape), with_extent(shape, inner_axis, 2 * shape[inner_axis])

    def spread(index: int) -> int:
        at = axes.coordinates(index)
        at[inner_axis] += at[inner_axis] & -BETWEEN_GAPS
        return axes_of(roomy).index(*at)

    return swizzled(roomy, 1, inner_axis).viewed(shape, spread)


@attribute("conversion")
@dataclasses.dataclass(frozen=True, slots=True)
class Conversion:
    """How a tile changes layout through shared memory."""

    shared: SharedLayout
    rounds: tuple[int, ...]  # register bits that are taken one combination at a time, to need less room
    within_warps: bool


def _matrix_row(fragments: Layout, other: Layout, unit: int) -> list[int]:
    """The index bits of 16 bytes that one thread holds in `other`, if a quad of `fragments` holds a word of them each.

    That is a row of the matrices that `ldmatrix` and `stmatrix` move.
    """
    first, second = fragments.lanes[:2]
    in_word = [first >> at for at in range(log2(max(4 // unit, 1)), 0, -1)]
    row = [*in_word, first, second]
    is_held = fragments.register_mask & sum(in_word) == sum(in_word) and other.register_mask & sum(row) == sum(row)
    return row if unit <= 4 and all(row) and is_held else []


def plan_conversion(source: Layout, target: Layout, unit: int, room: int) -> Conversion:
    """Both sides get the widest accesses that they have in common, and neither has bank conflicts."""
    common = bits_in(source.register_mask & target.register_mask)
    vector = _matrix_row(source, target, unit) or _matrix_row(target, source, unit) or common[: log2(WIDEST // unit)]
    size = source.axes.size * unit
    rounds = [bit for bit in reversed(common) if bit not in vector][: max(log2(size) - log2(room), 0)]
    rest = [bit for bit in bits_in(source.axes.size - 1) if bit not in vector and bit not in rounds]
    served = log2(BANK_ROW // max(unit << len(vector), 4))  # lane bits that are served together
    writers, readers = (
        list(filter(None, [bit for bit in layout.lanes if bit not in vector][:served])) for layout in (source, target)
    )
    in_word = [bit for bit in rest if bit not in writers + readers][: max(log2(4 // min(unit, 4)) - len(vector), 0)]
    order = list(dict.fromkeys(vector + in_word + writers + readers + rest))
    offsets = {bit: unit << at for at, bit in enumerate(order)}
    spare_banks = [offsets[bit] for bit in writers if bit not in readers]
    for bit in readers:
        if offsets[bit] >= BANK_ROW and spare_banks:
            offsets[bit] ^= spare_banks.pop()
    bases = tuple(offsets.get(bit, 0) for bit in bits_in(source.axes.size - 1))
    within_warps = source.warps == target.warps and all(source.warps)
    return Conversion(SharedLayout(source.shape, unit, bases), tuple(rounds), within_warps)
