"""Which cells of an array a launch touches, and from how many programs, worked out from all its boxes.

The boxes' strides serve as a radix. With strides of 1 and 100, the box at offset 532 with extents 4 x 8 is rows 5 to 9
and columns 32 to 40. The edges of all such rectangles cut the array into a few blocks, in which boxes are counted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

MOST_BLOCKS = 1 << 24


def are_nested(axes: Iterable[tuple[int, int]]) -> bool:
    """Does each axis, given as a stride and an extent, step over all that the shorter ones reach?"""
    reach = 0
    for stride, extent in sorted(axes):
        if extent > 1 and stride <= reach:
            return False
        reach += stride * (extent - 1)
    return True


class Boxes(NamedTuple):
    """All that one access touches in a launch, with a row for each time that it runs. No box is empty."""

    items: Numbers  # the three program ids, and then the index of each loop around the access
    programs: Numbers
    origins: Numbers  # of each tile, in elements from the start of the storage
    lower: Numbers
    upper: Numbers
    strides: tuple[int, ...]
    is_exact: bool  # if not, a mask may leave out some of the cells

    @staticmethod
    def joined(accesses: Sequence[Boxes]) -> Boxes:
        """Of accesses with the same strides. Their loops may differ, so the items keep only the program ids."""
        columns = zip(*((each.items[:, :3], *each[1:5]) for each in accesses), strict=True)
        items, programs, origins, lower, upper = map(np.concatenate, columns)
        return Boxes(items, programs, origins, lower, upper, accesses[0].strides, all(x.is_exact for x in accesses))

    def taking(self, rows: Numbers) -> Boxes:
        arrays = (self.items, self.programs, self.origins, self.lower, self.upper)
        items, programs, origins, lower, upper = (array[rows] for array in arrays)
        return Boxes(items, programs, origins, lower, upper, self.strides, self.is_exact)

    def equals(self, other: Boxes) -> bool:
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in self._fields)

    def corners(self) -> tuple[Numbers, Numbers]:
        """The lowest and the highest offset in each box."""
        strides = np.array(self.strides, np.int64)
        ends = self.lower * strides, (self.upper - 1) * strides
        return self.origins + np.minimum(*ends).sum(1), self.origins + np.maximum(*ends).sum(1)

    def long_axes(self) -> list[tuple[int, Numbers]]:
        """The magnitude of the stride and the extents, where some extent exceeds one."""
        extents = (self.upper - self.lower).T
        return [(abs(stride), each) for stride, each in zip(self.strides, extents, strict=True) if (each > 1).any()]

    def has_distinct_cells(self) -> bool:
        """Within each box."""
        return are_nested((stride, int(extents.max())) for stride, extents in self.long_axes())

    def labels(self) -> Numbers:
        """Equal for equal boxes, and rising with their addresses."""
        keys = np.column_stack([self.origins, self.lower, self.upper])
        order = np.lexsort(keys.T[::-1])
        labels = np.zeros(len(keys), np.int64)
        labels[order[1:]] = np.cumsum((keys[order[1:]] != keys[order[:-1]]).any(1))
        return labels

    def distinct(self) -> Boxes:
        return self.taking(np.unique(self.labels(), return_index=True)[1])


class Overlay(NamedTuple):
    is_once: bool = False  # no cell is touched twice
    is_owned: bool = False  # no cell is touched by two programs, or twice by one box
    cells: int = 0  # at least this many are touched


def overlay(accesses: Sequence[Boxes | None]) -> Overlay:
    """Where it cannot tell, it claims nothing."""
    known = [boxes for boxes in accesses if boxes and boxes.has_distinct_cells()]
    if len(known) < len(accesses):
        return Overlay()
    if not (known := [boxes for boxes in known if len(boxes.origins)]):
        return Overlay(True, True)
    radix = sorted({1, *(stride for boxes in known for stride, _ in boxes.long_axes())})
    starts, stops = (np.concatenate(each) for each in zip(*(_rectangles(boxes, radix) for boxes in known), strict=True))
    edges = [np.unique([starts[:, axis], stops[:, axis]]) for axis in range(len(radix))]
    reaches = np.cumsum((stops - 1) * radix, axis=1)
    if (reaches[:, :-1] >= radix[1:]).any() or math.prod(map(len, edges)) > MOST_BLOCKS:
        return Overlay()
    programs = np.concatenate([boxes.programs for boxes in known])
    sides = [[np.searchsorted(at, x[:, axis]) for x in (starts, stops)] for axis, at in enumerate(edges)]
    counts = _sums(sides, edges, np.ones_like(programs))
    sizes = math.prod(np.ix_(*(np.diff(at, append=at[-1]) for at in edges)))
    cells = int((sizes * (counts > 0)).sum()) if all(boxes.is_exact for boxes in known) else 0
    if counts.max() <= 1 or int(counts.max()) * int(programs.max()) >= 1 << 31:
        return Overlay(counts.max() <= 1, counts.max() <= 1, cells)
    # The programs that touch a block are all one if their numbers have no variance.
    is_owned = (counts * _sums(sides, edges, programs**2) == _sums(sides, edges, programs) ** 2).all()
    return Overlay(False, bool(is_owned), cells)


def _rectangles(boxes: Boxes, radix: list[int]) -> tuple[Numbers, Numbers]:
    rest, starts = boxes.corners()[0], np.zeros((len(boxes.origins), len(radix)), np.int64)
    for axis in reversed(range(len(radix))):
        starts[:, axis], rest = np.divmod(rest, radix[axis])
    stops = starts + 1
    for stride, extents in boxes.long_axes():
        stops[:, radix.index(stride)] += extents - 1
    return starts, stops


def _sums(sides: list[list[Numbers]], edges: list[Numbers], weights: Numbers) -> Numbers:
    """For each block, the sum of the weights of the rectangles over it."""
    sums = np.zeros([len(at) for at in edges], np.int64)
    for corner in itertools.product((0, 1), repeat=len(edges)):
        np.add.at(
            sums, tuple(side[end] for side, end in zip(sides, corner, strict=True)), (-1) ** sum(corner) * weights
        )
    for axis in range(len(edges)):
        np.cumsum(sums, axis, out=sums)
    return sums
