"""Blackwell's tensor memory: 128 lanes by 512 columns of 32 bits in each block, with its allocation, loads and stores.

Every access is asynchronous, and belongs to an agent (see engine/clocks.py): a warp's loads, its stores, or a thread's
products and copies. Accesses always cover whole bands of 16 lanes, so stamps are kept by band and column.

In a strict launch, barriers order these accesses only between the two `tcgen05.fence`s. A warp passes its own on at the
first, and takes in those of others at the second.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from ..engine.block import Block, Unit
from ..engine.clocks import AGENT_MASK, ORDERED, end_of
from ..engine.lanes import Array, Lanes
from ..engine.program import Gate, Op, Step
from ..errors import Fault
from . import spaces
from .instruction import Instruction, defines, uniform
from .types import B32
from .warp import WARPGROUP, WHOLE_WARP, require_whole_warps

LANES, COLUMNS, BAND = 128, 512, 16

#: shape -> registers for each `.x1`, and the lane and column of thread t's register i.
_SHAPES: dict[str, tuple[int, Callable[[Array, Array], tuple[Array, Array]]]] = {
    "32x32b": (1, lambda t, i: (t, i)),
    "16x32bx2": (1, lambda t, i: (t % 16, i)),
    "16x64b": (1, lambda t, i: (t // 4 + t % 2 * 8, t // 2 % 2 + 2 * i)),
    "16x128b": (2, lambda t, i: (t // 4 + i % 2 * 8, t % 4 + i // 2 * 4)),
    "16x256b": (4, lambda t, i: (t // 4 + i // 2 % 2 * 8, t % 4 * 2 + i % 2 + i // 4 * 8)),
}


class TensorMemory(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.words = np.full((LANES, COLUMNS), 0xFFFFFFFF, np.uint32)
        self.allocations: dict[int, int] = {}  # first column -> columns
        self.may_allocate = True
        self._allocated = np.zeros(COLUMNS, bool)
        self._writes = np.zeros((LANES // BAND, COLUMNS), np.int64)
        self._reads: dict[int, Array] = {}  # by agent
        self._finished_epochs: dict[int, int] = {}
        self._fenced: dict[int, Array] = defaultdict(lambda: np.zeros(AGENT_MASK + 1, np.int64))  # what each warp knows

    def agent(self, what: str, warp: int) -> int:
        name = f"a tcgen05.{what} of warp {warp}{self.block.suffix}"
        return self.block.cluster.clocks.agent((what, self.block.rank, warp), name)

    def stamp(self, agent: int) -> int:
        return self.block.stamp(agent, self._finished_epochs.get(agent, 0) + 1)

    def finish_epoch(self, agent: int) -> int:
        self._finished_epochs[agent] = self._finished_epochs.get(agent, 0) + 1
        return self._finished_epochs[agent]

    def wait(self, warp: int, what: str) -> None:
        agent = self.agent(what, warp)
        self._fenced[warp][agent] = end_of(self.finish_epoch(agent))
        if not self.block.launch.is_strict:
            self.pass_on(warp)

    def pass_on(self, warp: int) -> None:
        clocks, warps = self.block.cluster.clocks, np.array([self.block.first_warp + warp])
        for agent in self.agent("ld", warp), self.agent("st", warp):
            clocks.learn(warps, agent, self._finished_epochs.get(agent, 0))

    def take_in(self, warp: int) -> None:
        known = self.block.cluster.clocks.known[self.block.first_warp + warp, ORDERED]
        fenced = self._fenced[warp][: len(known)]
        np.maximum(fenced, known, out=fenced)

    def access(self, warp: int, agent: int, bands: Array, columns: Array, writes: bool) -> None:
        """An agent's own operations run in order; it must know that all others have finished."""
        if columns.max() >= COLUMNS or not self._allocated[columns].all():
            span = f"columns {columns.min()} to {columns.max()}"
            raise Fault("out-of-bounds", f"access to {span} of tensor memory, which are not all allocated", 32 * warp)
        cells, cluster = np.ix_(bands, columns), self.block.cluster
        if not self.block.launch.is_strict:
            self.take_in(warp)
        known = self._fenced[warp]
        for table in [self._writes, *self._reads.values()] if writes else [self._writes]:
            earlier = table[cells]
            late = (earlier > known[earlier & AGENT_MASK]) & (earlier & AGENT_MASK != agent)
            if late.any():
                message = (
                    f"{'write' if writes else 'read'} of column {columns[late.nonzero()[1][0]]} of tensor memory, "
                    "with no wait, or no barrier between tcgen05's fences after the wait, "
                    f"for {cluster.describe(int(earlier[late][0]))}"
                )
                raise Fault("missing-wait", message, 32 * warp)
        if not writes and agent not in self._reads:
            self._reads[agent] = np.zeros_like(self._writes)
        (self._writes if writes else self._reads[agent])[cells] = self.stamp(agent)

    def room_for(self, columns: int) -> int | None:
        if columns not in (32, 64, 128, 256, 512):
            raise Fault("illegal", f"tensor memory comes in 32, 64, 128, 256 or 512 columns, not {columns}")
        return next((c for c in range(0, COLUMNS, columns) if not self._allocated[c : c + columns].any()), None)

    def allocate(self, columns: int) -> int:
        first = self.room_for(columns)
        if not self.may_allocate or first is None:
            reason = "there is no room" if self.may_allocate else "the block has given up its permit"
            raise Fault("illegal", f"cannot allocate {columns} columns of tensor memory: {reason}")
        self.allocations[first], self._allocated[first : first + columns] = columns, True
        return first

    def free(self, warp: int, first: int, columns: int) -> None:
        if self.allocations.pop(first, None) != columns:
            raise Fault("illegal", f"no allocation of tensor memory has {columns} columns from column {first}")
        self.access(warp, self.agent("dealloc", warp), np.arange(LANES // BAND), first + np.arange(columns), True)
        for table in self._writes, *self._reads.values():
            table[:, first : first + columns] = 0
        self._allocated[first : first + columns], self.words[:, first : first + columns] = False, 0xFFFFFFFF
        self.block.cluster.events += 1

    def threads_exited(self, lanes: Lanes) -> None:
        if not self.block.live and self.allocations:
            raise Fault("illegal", "the block exits without freeing its tensor memory")


def require_blackwell(instruction: Instruction) -> None:
    instruction.ignore("sync", "aligned", "cta_group::1")
    module = instruction.symbols.module
    if not 100 <= module.architecture < 120:
        raise Fault("illegal", f"{module.target} has no tensor memory")


def _each_warp(step: Callable[[Block, Lanes, int], None]) -> Step:
    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(lanes)
        for warp in lanes.warp_list:
            step(block, lanes.in_warps([warp]), warp)

    return run


@defines("tcgen05.alloc")
def _allocate(instruction: Instruction) -> list[Op]:
    require_blackwell(instruction)
    instruction.expect(2)
    instruction.ignore("b32")
    space, address = instruction.space(), instruction.address(instruction.operands[0])
    counts = instruction.source(instruction.operands[1], B32)

    def columns(block: Block, lanes: Lanes) -> int:
        return uniform(block.registers[counts][lanes.index], lanes, "the number of columns")

    def step(block: Block, lanes: Lanes, warp: int) -> None:
        first = block.unit(TensorMemory).allocate(columns(block, lanes))
        spaces.store(block, lanes, space, address(block, lanes), np.full(lanes.count, first, np.uint32))

    def ready(block: Block, lanes: Lanes) -> Lanes:
        return block.space.none if block.unit(TensorMemory).room_for(columns(block, lanes)) is None else lanes

    gate = Gate(ready, lambda block, lanes: f"waiting for {columns(block, lanes)} free columns of tensor memory")
    return [Op(gate=WHOLE_WARP), Op(_each_warp(step), gate)]


@defines("tcgen05.dealloc")
def _free(instruction: Instruction) -> Op:
    require_blackwell(instruction)
    instruction.expect(2)
    instruction.ignore("b32")
    slots = [instruction.source(operand, B32) for operand in instruction.operands]

    def step(block: Block, lanes: Lanes, warp: int) -> None:
        first, columns = (uniform(block.registers[slot][lanes.index], lanes, "each operand") for slot in slots)
        block.unit(TensorMemory).free(warp, first, columns)

    return Op(_each_warp(step), WHOLE_WARP)


@defines("tcgen05.relinquish_alloc_permit")
def _relinquish(instruction: Instruction) -> Step:
    require_blackwell(instruction)

    def run(block: Block, lanes: Lanes) -> None:
        block.unit(TensorMemory).may_allocate = False

    return run


@defines("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def _fence(instruction: Instruction) -> Step:
    require_blackwell(instruction)
    order = TensorMemory.pass_on if "before" in instruction.name else TensorMemory.take_in

    def run(block: Block, lanes: Lanes) -> None:
        for warp in lanes.warp_list:
            order(block.unit(TensorMemory), warp)

    return run


@defines("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(instruction: Instruction) -> Op:
    require_blackwell(instruction)
    what = instruction.name[-2:]
    return Op(_each_warp(lambda block, lanes, warp: block.unit(TensorMemory).wait(warp, what)), WHOLE_WARP)


@defines("tcgen05.ld", "tcgen05.st")
def _transfer(instruction: Instruction) -> Op:
    """The hardware tracks the registers of a load, so using them needs no wait; reusing the columns does."""
    require_blackwell(instruction)
    instruction.need("b32")
    what, shape = instruction.name[-2:], instruction.need(*_SHAPES)
    loads, splits = what == "ld", shape == "16x32bx2"
    halves = bool(instruction.take("pack::16b" if loads else "unpack::16b"))
    instruction.expect(2 + splits)
    count = _SHAPES[shape][0] * int(instruction.need(*(f"x{1 << n}" for n in range(8)))[1:])
    names = instruction.vector(instruction.operands[0 if loads else -1], count)
    address = instruction.address(instruction.operands[loads])
    slots = [instruction.destination(name, B32) if loads else instruction.source(name, B32) for name in names]
    thread = np.arange(32)
    lane_of, column_of = np.broadcast_arrays(*_SHAPES[shape][1](thread, np.arange(count)[:, None]))
    if halves:  # each register is spread over the low halves of two columns
        thread, lane_of = thread.repeat(2), lane_of.repeat(2, 1)
        column_of = 2 * column_of.repeat(2, 1) + np.arange(64) % 2
    if splits:
        column_of = column_of + thread // 16 * instruction.immediate(instruction.operands[1 + loads])
    height, columns = int(lane_of.max()) + 1, np.unique(column_of)

    def step(block: Block, lanes: Lanes, warp: int) -> None:
        memory = block.unit(TensorMemory)
        lane, column = divmod(uniform(address(block, lanes), lanes, "the address in tensor memory"), 1 << 16)
        own = warp % WARPGROUP * 32
        if lane % BAND or not own <= lane <= own + 32 - height:
            message = f"{height} lanes of tensor memory from lane {lane}, but this warp has lanes {own} to {own + 31}"
            raise Fault("out-of-bounds", message, lanes.first)
        memory.access(
            warp, memory.agent(what, warp), np.arange(lane, lane + height, BAND) // BAND, column + columns, not loads
        )
        cells, element = (lane + lane_of, column + column_of), np.uint16 if halves else np.uint32
        if loads:
            block.scatter_all(slots, memory.words[cells].astype(element, order="C").view(np.uint32), lanes)
        else:
            memory.words[cells] = np.array([block.registers[slot][lanes.index] for slot in slots]).view(element)

    return Op(_each_warp(step), WHOLE_WARP)
