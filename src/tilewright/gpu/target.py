"""What the shared passes may ask about a GPU. They ask what it can do, never what it is called."""

from __future__ import annotations

import dataclasses

from tilewright.gpu.costs import Costs
from tilewright.ir import DType
from tilewright.ir.core import attribute
from tilewright.schedule import MMA_FAMILIES

Steps = tuple[tuple[int, int], ...]  # the (row, column) step that each bit of a number selects


@attribute("fragment", is_inline=True)
@dataclasses.dataclass(frozen=True)
class Fragment:
    """How a matrix instruction spreads one operand over a warp. Elements are in the instruction's order."""

    elements: Steps
    lanes: Steps


@attribute("scaling", is_inline=True)
@dataclasses.dataclass(frozen=True)
class Scaling:
    """The scales that a matrix instruction applies. Its operands in u8 are then pairs of 4-bit floats."""

    dtype: DType
    block: int  # elements along K that share a scale
    count: int  # scales for each row of A or column of B
    a: Fragment
    b: Fragment


@attribute("atom")
@dataclasses.dataclass(frozen=True)
class MmaAtom:
    """One matrix instruction, from the point of view of one warp."""

    name: str
    dtypes: tuple[DType, DType]
    m: int
    n: int
    k: int
    a: Fragment
    b: Fragment
    acc: Fragment
    warps: int = 1  # how many work together, on consecutive rows; more than one read shared memory, asynchronously
    either_major: bool = True  # may an operand in shared memory be contiguous along M or N, and not only along K?
    tf32: bool = False
    warp_rows: tuple[int, ...] = ()  # the row that each bit of those warps' number selects, if they are not consecutive
    scaling: Scaling | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def family(self) -> str:
        """As a `Schedule` names it."""
        return self.name.partition(".")[0] if self.is_async else "mma"

    def takes(self, dtypes: tuple[DType, DType], scales: tuple[DType, int] | None) -> bool:
        """`scales` are their type, and the elements that share one."""
        return self.dtypes == dtypes and scales == (self.scaling and (self.scaling.dtype, self.scaling.block))

    @property
    def depths(self) -> tuple[int, int]:
        """The extents of A and B along K. Pairs that meet single elements are half as many."""
        a, b = (dtype.is_int for dtype in self.dtypes)
        return self.k >> (a > b), self.k >> (b > a)

    @property
    def rows(self) -> int:
        """Of all the warps that work together."""
        return 2 * max(self.warp_rows) if self.warp_rows else self.m * self.warps

    @property
    def is_async(self) -> bool:
        return self.warps > 1


@dataclasses.dataclass(frozen=True)
class GpuTarget:
    name: str
    lanes: int
    shared_bytes: int  # the most that one block may have
    atoms: tuple[MmaAtom, ...] = ()  # best first
    max_threads: int = 1024
    registers: int = 65536  # 32-bit registers in a multiprocessor
    thread_registers: int = 255
    sm_threads: int = 2048
    sm_blocks: int = 32
    costs: Costs = Costs()
    has_measured_costs: bool = False  # so the user's warps and stages may be left for a predicted gain
    predicated_loads: bool = False  # a masked load needs no branch
    l2_prefetch: bool = False
    async_copy: bool = False  # threads can copy from global to shared memory without waiting
    async_from_registers: bool = False  # asynchronous atoms read A from registers, where it can stay for a whole loop
    multicast: bool = False  # TMA can fill the shared memory of two blocks at once
    warp_specialization: bool = False  # it has TMA, mbarriers, and registers that warpgroups can reallocate
    # Where threads read all operands, any swizzle will do. These span the lanes that a 16-byte read serves together,
    # if they are not neighbours.
    wide_read_lanes: tuple[int, ...] | None = None

    def with_mma(self, family: str | None) -> GpuTarget:
        """Without the matrix instructions that are newer than `family`."""
        allowed = MMA_FAMILIES[MMA_FAMILIES.index(family) :] if family else MMA_FAMILIES
        return dataclasses.replace(self, atoms=tuple(atom for atom in self.atoms if atom.family in allowed))
