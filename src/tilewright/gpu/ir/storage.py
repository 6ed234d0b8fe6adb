"""The pieces of shared and tensor memory that ops name. Two ops that name the same object touch the same bytes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.gpu.layout.algebra import axes_of
from tilewright.gpu.layout.shared import Conversion, SharedLayout
from tilewright.gpu.target import MmaAtom
from tilewright.ir import Element, Type
from tilewright.ir.core import attribute

TILE_ALIGNMENT = 1024  # the period of the widest swizzle
TENSOR_LANES, TENSOR_COLUMNS = 128, 512  # of tensor memory, with 32 bits in each cell
FEWEST_COLUMNS = 32
MAILBOX_CELL = 8  # bytes


@attribute("buffer")
@dataclasses.dataclass(eq=False)
class Buffer:
    """`depth` slots of shared memory. `allocate` gives it its offset."""

    slot_bytes: int
    depth: int = 1
    alignment: int = TILE_ALIGNMENT
    offset: int = 0
    gap: int = 0  # bytes between slots, which other buffers have

    @property
    def size(self) -> int:
        return self.slot_bytes * self.depth

    @property
    def pitch(self) -> int:
        return self.slot_bytes + self.gap


@attribute("multibuffer")
@dataclasses.dataclass(eq=False)
class Multibuffer(Buffer):
    """Slots that a producer fills and the consumers drain, round and round.

    Each slot has an mbarrier that says it is full and one that says it is empty. Both sides count their own position.
    """

    by_tma: bool = False  # TMA fills it,
    by_threads: bool = False  # or the producer's threads do, or both
    in_loop: bool = False
    multicast: bool = False  # the cluster's other block fills it too, and so must see each slot released
    barriers: int = 0  # their offset
    spare_depth: int = 0  # more slots, which exist if the launcher has added the spare shared memory

    @property
    def greatest_depth(self) -> int:
        return self.depth + self.spare_depth


@attribute("mailbox")
@dataclasses.dataclass(eq=False)
class Mailbox(Buffer):
    """Where the blocks of a cluster leave one another some scalars, once. An mbarrier counts the bytes that arrive.

    That comes first, and then each scalar has a row with a cell for each block.
    """

    expected: int = 0  # bytes

    @classmethod
    def holding(cls, elements: Sequence[Element], blocks: int) -> Mailbox:
        sent = blocks * sum(max(element.size, 4) for element in elements)
        return cls(MAILBOX_CELL * (1 + blocks * len(elements)), alignment=MAILBOX_CELL, expected=sent)


@attribute("view", is_inline=True)
@dataclasses.dataclass(frozen=True)
class View:
    """A tile at a place within each slot of a buffer."""

    buffer: Buffer
    layout: SharedLayout
    offset: int = 0


@attribute("scratch", is_inline=True)
class Scratch(NamedTuple):
    """The shared memory through which one op passes elements between threads."""

    buffer: Buffer
    has_barrier: bool = True  # do all threads meet between writing it and reading it?
    conversion: Conversion | None = None


@attribute("area")
@dataclasses.dataclass(eq=False)
class Area:
    """A matrix in tensor memory: a row to a lane, and each further 128 rows in further columns."""

    type: Type
    atom: MmaAtom
    first: int = 0  # column
    multibuffer: Multibuffer | None = None  # with an MMA warp: the area has a slot for each of its pairs of mbarriers

    @property
    def _width(self) -> int:
        return axes_of(self.type.shape).extents[1] * self.type.element.size // 4

    @property
    def columns(self) -> int:
        return max(self._width * -(-axes_of(self.type.shape).extents[0] // TENSOR_LANES), FEWEST_COLUMNS)

    def offset(self, row: int, column: int) -> int:
        """The lane is in the upper half of an address. A matrix of 64 rows has 16 in each warp's 32 lanes."""
        lane = row % TENSOR_LANES if self.atom.rows == TENSOR_LANES else row // 16 * 32 + row % 16
        return lane << 16 | row // TENSOR_LANES * self._width + column * self.type.element.size // 4
