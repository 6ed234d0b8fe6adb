"""How a grid and some arguments become a GPU launch. It is data, which the Python, native and C launchers all follow.

A recipe is a straight-line program over 64-bit *cells*. The first five hold the user's grid and two facts about the
device, and each step adds one more. For a persistent kernel with two blocks on each SM:

    5 = multiply 0, 1       the programs,
    6 = multiply 5, 2
    7 = constant 2**31 - 1
    8 = require 6, 7        which the kernel counts in 32 bits
    9 = constant 2
    10 = multiply 3, 9
    11 = min 6, 10          the blocks

A launch is *refused* if a `require` fails or a step overflows. It then goes to code that was compiled for
`any_launch`, whose recipe refuses nothing.

The kernel takes its own parameters (i1 as one byte, the rest at their own size), then each of `maps` by value, then
each of `numbers` as an i32, and then the address of its workspace if it has one.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tilewright.targets.binary import Binary, HostNumber, TensorMap

Cell = int
GRID_X, GRID_Y, GRID_Z, MULTIPROCESSORS, SHARED_LIMIT, FIRST_STEP = range(6)
MOST_CELLS = 2048  # the native launcher has them on its stack

LARGEST_INT32 = 2**31 - 1
# What a tensor map can hold. The driver takes extents up to 2**32, but coordinates are 32-bit and must reach past them.
LARGEST_MAP_EXTENT = 2**30
LARGEST_MAP_STRIDE = 2**40 - 16  # bytes: cuTensorMapEncodeTiled
LARGEST_COMPUTED_STRIDE = 2**31 - 16  # the kernel works such a stride out too, perhaps in 32 bits, and must agree


class Fn(enum.IntEnum):
    CONSTANT = 0  # `a` itself
    ARGUMENT = 1  # the integer or address at position `a` of the kernel's parameters
    ADD = 2
    MULTIPLY = 3
    MIN = 4
    AND = 5
    AT_MOST = 6  # 1 or 0
    REQUIRE = 7  # refuses the launch unless a <= b


_ARITHMETIC: dict[Fn, Callable[[int, int], int]] = {
    Fn.ADD: operator.add,
    Fn.MULTIPLY: operator.mul,
    Fn.MIN: min,
    Fn.AND: operator.and_,
    Fn.AT_MOST: operator.le,
    Fn.REQUIRE: operator.le,
}


class Step(NamedTuple):
    fn: Fn
    a: int
    b: int = 0


class MapCells(NamedTuple):
    map: TensorMap
    address: Cell
    extents: tuple[Cell, ...]
    strides: tuple[Cell, ...]


@dataclasses.dataclass(frozen=True)
class Recipe:
    steps: tuple[Step, ...]
    blocks: tuple[Cell, Cell, Cell]
    shared_bytes: Cell
    maps: tuple[MapCells, ...]
    numbers: tuple[Cell, ...]
    workspace_bytes: Cell | None  # of device memory, which the launcher provides

    def follow(
        self, grid: Sequence[int], args: Sequence[int], multiprocessors: int, shared_limit: int
    ) -> list[int] | None:
        """The value of every cell, or None if the launch is refused."""
        cells = [*grid, multiprocessors, shared_limit]
        for fn, a, b in self.steps:
            value = a if fn is Fn.CONSTANT else args[a] if fn is Fn.ARGUMENT else _ARITHMETIC[fn](cells[a], cells[b])
            if not _fits(value) or (fn is Fn.REQUIRE and not value):
                return None
            cells.append(int(value))
        return cells


def _fits(value: int) -> bool:
    return abs(value) < 2**63


def write_recipe(binary: Binary) -> Recipe:
    writer = _Writer()
    maps = tuple(map(writer.tensor_map, binary.tensor_maps))
    blocks = GRID_X, GRID_Y, GRID_Z
    numbers = blocks if binary.resident_blocks else ()
    if binary.resident_blocks:
        one = writer.constant(1)
        blocks = writer.persistent_blocks(binary.resident_blocks, binary.cluster), one, one
    elif binary.cluster > 1:
        blocks = writer.step(Fn.MULTIPLY, GRID_X, writer.constant(binary.cluster)), GRID_Y, GRID_Z
        writer.step(Fn.REQUIRE, blocks[0], writer.constant(LARGEST_INT32))
    shared_bytes = writer.shared_bytes(binary, blocks)
    workspace_bytes = writer.constant(binary.workspace_bytes) if binary.workspace_bytes else None
    return Recipe(tuple(writer.cells), blocks, shared_bytes, maps, numbers, workspace_bytes)


class _Writer:
    def __init__(self) -> None:
        self.cells: dict[Step, Cell] = {}  # so that no step is taken twice

    def step(self, fn: Fn, a: int, b: int = 0) -> Cell:
        return self.cells.setdefault(Step(fn, a, b), FIRST_STEP + len(self.cells))

    def fold(self, fn: Fn, cells: Sequence[Cell]) -> Cell:
        return functools.reduce(functools.partial(self.step, fn), cells)

    def constant(self, value: int) -> Cell:
        if not _fits(value):
            return self.step(Fn.REQUIRE, self.constant(1), self.constant(0))
        return self.step(Fn.CONSTANT, value)

    def persistent_blocks(self, blocks_per_sm: int, cluster: int) -> Cell:
        programs = self.fold(Fn.MULTIPLY, (GRID_X, GRID_Y, GRID_Z))
        self.step(Fn.REQUIRE, programs, self.constant(LARGEST_INT32))
        resident = self.step(Fn.MULTIPLY, MULTIPROCESSORS, self.constant(blocks_per_sm))
        blocks = self.step(Fn.MIN, programs, resident)
        if cluster == 1:
            return blocks
        return self.step(Fn.AND, self.step(Fn.ADD, blocks, self.constant(cluster - 1)), self.constant(-cluster))

    def shared_bytes(self, binary: Binary, blocks: Sequence[Cell]) -> Cell:
        """A block that has an SM to itself may as well have all of its shared memory."""
        usual = self.constant(binary.shared_bytes)
        if not binary.spare_shared_bytes:
            return usual
        is_alone = self.step(Fn.AT_MOST, self.fold(Fn.MULTIPLY, blocks), MULTIPROCESSORS)
        has_room = self.step(Fn.AT_MOST, self.constant(binary.most_shared_bytes), SHARED_LIMIT)
        spare = self.fold(Fn.MULTIPLY, (is_alone, has_room, self.constant(binary.spare_shared_bytes)))
        return self.step(Fn.ADD, usual, spare)

    def tensor_map(self, tensor_map: TensorMap) -> MapCells:
        address = self.positive(tensor_map.address, 2**63 - 1)
        extents = [self.positive(extent, LARGEST_MAP_EXTENT) for extent in tensor_map.extents]
        strides = [
            self.positive(stride, LARGEST_MAP_STRIDE if stride.is_constant else LARGEST_COMPUTED_STRIDE)
            for stride in tensor_map.strides
        ]
        return MapCells(tensor_map, address, tuple(extents), tuple(strides))

    def positive(self, number: HostNumber, largest: int) -> Cell:
        """Refuses the launch unless `number` is from 1 to `largest`."""
        terms = []
        for coefficient, positions in number.terms or ((0, ()),):
            factors = [self.step(Fn.ARGUMENT, position) for position in positions]
            if coefficient != 1 or not factors:
                factors.append(self.constant(coefficient))
            terms.append(self.fold(Fn.MULTIPLY, factors))
        total = self.fold(Fn.ADD, terms)
        if not (number.is_constant and 0 < sum(coefficient for coefficient, _ in number.terms) <= largest):
            self.step(Fn.REQUIRE, self.constant(1), total)
            self.step(Fn.REQUIRE, total, self.constant(largest))
        return total
