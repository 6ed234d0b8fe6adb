"""Which thread holds which element of a tile.

Pad each extent to a power of two and number the elements in row-major order: an element's *index* is then a string of
bits, a field per axis. A layout says which bit of the index each bit of the lane number and of the warp number selects.
For a 16x8 tile, the layout of a tensor core's result is

    lanes = (2, 4, 8, 16, 32)     two lane bits pick a pair of columns, and three pick a row

A basis of zero selects nothing, so the threads that differ in that bit hold copies. The bits that no thread selects
(here 1 and 64) tell a thread's registers apart, and a register is named by its part of the index: 0, 1, 64 and 65.
The element in a register is the register's name plus the thread's part. Elements in the padding hold anything.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

from tilewright.analysis.axis_info import padded
from tilewright.ir import Shape
from tilewright.ir.core import attribute


def log2(power: int) -> int:
    return power.bit_length() - 1


def bits_in(mask: int) -> list[int]:
    return [1 << at for at in range(mask.bit_length()) if mask >> at & 1]


def combinations(bits: Iterable[int]) -> list[int]:
    """Every XOR of some of `bits`, counting with the first as the lowest digit."""
    found = [0]
    for bit in bits:
        found += [earlier ^ bit for earlier in found]
    return found


class Axes:
    """The fields of the indices into one shape."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.extents = tuple(map(padded, shape))
        self.shifts = tuple(sum(map(log2, self.extents[axis + 1 :])) for axis in range(len(shape)))
        self.masks = tuple(extent - 1 << shift for extent, shift in zip(self.extents, self.shifts, strict=True))
        self.size = sum(self.masks) + 1

    def coordinate(self, index: int, axis: int) -> int:
        return (index & self.masks[axis]) >> self.shifts[axis]

    def coordinates(self, index: int) -> list[int]:
        return [(index & mask) >> shift for mask, shift in zip(self.masks, self.shifts, strict=True)]

    def index(self, *coordinates: int) -> int:
        """The index of an element, given its last few coordinates. They wrap around."""
        fields = zip(coordinates[::-1], self.shifts[::-1], self.masks[::-1], strict=False)
        return sum([coordinate << shift & mask for coordinate, shift, mask in fields])

    def bits(self, axis: int) -> list[int]:
        return bits_in(self.masks[axis])

    def axis_of(self, bit: int) -> int:
        return next(axis for axis, mask in enumerate(self.masks) if mask & bit)

    def is_live(self, index: int) -> bool:
        return all(at < extent for at, extent in zip(self.coordinates(index), self.shape, strict=True))


@functools.lru_cache(4096)
def axes_of(shape: Shape) -> Axes:
    return Axes(shape)


@functools.lru_cache(4096)
def _live_registers(shape: Shape, mask: int) -> list[int]:
    axes, registers = axes_of(shape), combinations(bits_in(mask))
    return registers if axes.extents == shape else list(filter(axes.is_live, registers))


@attribute("layout")
@dataclasses.dataclass(frozen=True, slots=True)
class Layout:
    shape: Shape
    lanes: tuple[int, ...]
    warps: tuple[int, ...]

    def describe(self) -> str:
        def spell(bases: Sequence[int]) -> str:
            return " ".join(
                f"{'ijklmnopqrstuvwxyz'[self.axes.axis_of(b) % 18]}{self.step(b)}" if b else "-" for b in bases
            )

        return f"registers {spell(bits_in(self.register_mask))} | lanes {spell(self.lanes)} | warps {spell(self.warps)}"

    @property
    def axes(self) -> Axes:
        return axes_of(self.shape)

    @property
    def threads(self) -> tuple[int, ...]:
        """A basis for each bit of the thread's number."""
        return self.lanes + self.warps

    @property
    def register_mask(self) -> int:
        return self.axes.size - 1 - sum(self.lanes) - sum(self.warps)

    @property
    def registers(self) -> list[int]:
        """The registers that hold a real element in at least one thread."""
        return _live_registers(self.shape, self.register_mask)

    @property
    def copies(self) -> int:
        """The bits of the thread's number that select nothing. A thread with none of them set owns its elements."""
        return sum(1 << at for at, basis in enumerate(self.threads) if not basis)

    def step(self, basis: int) -> int:
        """How far a basis moves along its axis."""
        return sum(self.axes.coordinates(basis))

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` one thread holds."""
        held = self.axes.coordinate(self.register_mask, axis) + 1
        return held & -held

    def mapped(self, shape: Shape, move: Callable[[int], int]) -> Layout:
        """The layout of a tile whose element `move(i)` is held wherever element i of this one is."""
        return Layout(shape, tuple(map(move, self.lanes)), tuple(map(move, self.warps)))

    def projected(self, shape: Shape) -> Layout:
        """The layout that a smaller tile needs in order to be broadcast to this one."""
        return self if shape == self.shape else self.mapped(shape, projection(self.shape, shape))

    def coalesced_within_warps(self, axis: int, run: int, reach: int) -> Layout:
        """Each warp keeps its elements, and deals them out to its lanes as `blocked` would."""
        free = [bit for bit in _in_lane_order(self.axes, axis, run, reach) if bit not in self.warps]
        return Layout(self.shape, _take(free, len(self.lanes)), self.warps)

    def without_lane_copies(self) -> Layout:
        """The lanes that held copies take over register bits instead."""
        free = bits_in(self.register_mask)[::-1]
        return Layout(self.shape, tuple(basis or (free.pop() if free else 0) for basis in self.lanes), self.warps)


def projection(full: Shape, small: Shape) -> Callable[[int], int]:
    """From the index of an element to that of the element that a broadcast puts there."""
    source, target = axes_of(full), axes_of(small)
    return (lambda index: index) if full == small else lambda index: target.index(*source.coordinates(index))


def _take(bits: list[int], count: int) -> tuple[int, ...]:
    taken, bits[:count] = bits[:count], []
    return (*taken, *[0] * (count - len(taken)))


def _in_lane_order(axes: Axes, axis: int, run: int, reach: int | None) -> list[int]:
    others = [other for other in reversed(range(len(axes.shape))) if other != axis]
    along = axes.bits(axis)
    near = len(along) if reach is None else log2(reach)
    return along[log2(run) : near] + [bit for other in others for bit in axes.bits(other)] + along[near:]


def blocked(
    shape: Shape,
    lanes: int,
    warps: int,
    axis: int = -1,
    run: int = 1,
    whole: Sequence[int] = (),
    reach: int | None = None,
) -> Layout:
    """Neighbouring lanes hold neighbouring runs along `axis`, which coalesces accesses that are contiguous along it.

    Warps divide the other axes first, and then those in `whole`, in turn. Reducing an undivided axis needs no barrier.
    Lanes go no further along `axis` than `reach`, while there are other axes for them.
    """
    axes = axes_of(shape)
    if not shape:
        return Layout(shape, (0,) * log2(lanes), (0,) * log2(warps))
    axis %= len(shape)
    free = _in_lane_order(axes, axis, run, reach)
    lane_bases = _take(free, log2(lanes))
    ranks = {each: rank for rank, each in enumerate(whole)}
    free.sort(key=lambda bit: (ranks.get(axes.axis_of(bit), -1), axes.axis_of(bit) == axis))
    return Layout(shape, lane_bases, _take(free, log2(warps)))
