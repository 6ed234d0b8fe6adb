"""mbarrier objects.

A phase completes when its arrivals and its bytes are all in. Each mbarrier is an agent (see engine/clocks.py) whose
epochs are its phases: a copy stamps what it writes with the phase that it counts towards, and a thread may touch that
data only if it has seen that phase complete, or has heard from one that has.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ..engine.block import Block, Unit
from ..engine.clocks import AGENT_MASK, ORDERED, end_of, join
from ..engine.lanes import Array, Lanes
from ..engine.memory import check_alignment
from ..engine.program import Gate, Op, Step
from ..errors import Fault
from . import spaces
from .instruction import Instruction, by_value, defines
from .parser import Operand
from .types import B32, B64, PRED

_LIMIT = (1 << 20) - 1  # of both counts


class Mbarrier:
    def __init__(self, owner: Block, offset: int, count: int) -> None:
        self.owner, self.offset = owner, offset
        self.name = f"the mbarrier at byte offset {offset - owner.shared.start}{owner.suffix}"
        self.agent = owner.cluster.clocks.agent((owner.rank, offset), f"an operation that completes on {self.name}")
        self.expected = self.pending = count
        self.bytes = self.phase = 0
        self.epoch = 1  # unlike the phase, it goes on counting if the object is initialised again
        self.initialised = owner.shared.last_write(offset)
        self.valid = True
        self.released: Array | None = None  # by all arrivals so far
        self.completed: Array | None = None  # by those of completed phases

    def stamp(self, block: Block) -> int:
        """For data that is complete when the current phase is."""
        return block.stamp(self.agent, self.epoch)

    def release(self, vector: Array) -> None:
        self.released = join(self.released, vector)

    def update(self, arrivals: int = 0, bytes: int = 0) -> None:
        if arrivals > self.pending:
            raise Fault("illegal", f"{arrivals} more arrivals at {self.name}, which {self.state()}")
        self.pending -= arrivals
        self.bytes += bytes
        if abs(self.bytes) > _LIMIT:
            raise Fault("illegal", f"the byte count of {self.name} overflows: {self.bytes}")
        if self.pending == 0 and self.bytes == 0:
            self.completed = join(self.released, np.zeros_like(self.owner.cluster.clocks.known[0])).copy()
            self.completed[ORDERED, self.agent] = end_of(self.epoch)
            self.pending, self.phase, self.epoch = self.expected, self.phase + 1, self.epoch + 1
            self.owner.cluster.events += 1

    def state(self) -> str:
        return f"in phase {self.phase} still expects {self.pending} of {self.expected} arrivals and {self.bytes} bytes"


class _Mbarriers(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.at: dict[int, Mbarrier] = {}


def find(block: Block, lanes: Lanes, owner: Block, offset: int) -> Mbarrier:
    """The mbarrier at an offset of `owner`'s shared memory, which `lanes` of `block` are about to use."""
    barrier = owner.unit(_Mbarriers).at.get(offset)
    if barrier is None or not barrier.valid:
        place = f"byte offset {offset - owner.shared.start} of shared memory{owner.suffix}"
        message = f"no mbarrier has been initialised at {place}; is a barrier missing after mbarrier.init?"
        raise Fault("illegal" if barrier else "race", message, lanes.first)
    initialised, cluster = barrier.initialised, block.cluster
    if (stamp := owner.shared.last_write(offset)) != initialised:
        raise Fault("illegal", f"{barrier.name} was overwritten by {cluster.describe(stamp)}", lanes.first)
    author = initialised & AGENT_MASK
    for warp in lanes.warp_list:
        if warp + block.first_warp != author and cluster.clocks.known[warp + block.first_warp, 0, author] < initialised:
            message = (
                f"use of {barrier.name}, with no barrier after its initialisation by {cluster.describe(initialised)}"
            )
            raise Fault("race", message, lanes.in_warps([warp]).first)
    return barrier


def find_in_each(block: Block, lanes: Lanes, ranks: int, offset: int) -> list[Mbarrier]:
    """The mbarriers of a multicast: one in every block whose bit is set in `ranks`."""
    blocks = block.cluster.blocks
    if ranks >> len(blocks):
        raise Fault("illegal", f"the mask {ranks:#x} names blocks beyond the cluster's {len(blocks)}", lanes.first)
    return [find(block, lanes, peer, offset) for peer in blocks if ranks >> peer.rank & 1]


Locator = Callable[[Block, Lanes], Iterator[tuple[Mbarrier, Lanes]]]


def locator(instruction: Instruction, operand: Operand, space: str) -> Locator:
    """Reads an mbarrier operand: each barrier that is named, with the threads that name it."""
    address = instruction.address(operand)

    def locate(block: Block, lanes: Lanes) -> Iterator[tuple[Mbarrier, Lanes]]:
        for part in spaces.route_shared(block, lanes, space, address(block, lanes)):
            for offset, group in by_value(part.addresses, part.lanes):
                yield find(block, group, part.owner, offset), group

    return locate


def _qualifiers(instruction: Instruction) -> str:
    instruction.ignore("b64", "release", "acquire", "relaxed", "cta", "cluster")
    return instruction.space()


@defines("mbarrier.init", since=80)
def _initialise(instruction: Instruction) -> Step:
    instruction.expect(2)
    space, address = _qualifiers(instruction), instruction.address(instruction.operands[0])
    counts = instruction.source(instruction.operands[1], B32)

    def run(block: Block, lanes: Lanes) -> None:
        for part in spaces.route_shared(block, lanes, space, address(block, lanes)):
            check_alignment(part.addresses, 8, "an mbarrier", part.lanes.threads)
            values, barriers = block.registers[counts][part.lanes.index], part.owner.unit(_Mbarriers).at
            part.owner.shared.store(part.addresses, ~values.astype(np.uint64), part.accessors(block))
            for offset, count in dict(zip(part.addresses.tolist(), values.tolist(), strict=True)).items():
                if not 1 <= count <= _LIMIT:
                    raise Fault("illegal", f"an mbarrier counts 1 to {_LIMIT} arrivals, not {count}")
                old, barriers[offset] = barriers.get(offset), Mbarrier(part.owner, offset, count)
                barriers[offset].epoch += old.epoch if old else 0

    return run


@defines("mbarrier.inval", since=80)
def _invalidate(instruction: Instruction) -> Step:
    instruction.expect(1)
    locate = locator(instruction, instruction.operands[0], _qualifiers(instruction))

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, _ in locate(block, lanes):
            barrier.valid = False

    return run


@defines("mbarrier.arrive", "mbarrier.arrive_drop", since=80)
def _arrive(instruction: Instruction) -> Step:
    instruction.expect(2, 3)
    instruction.ignore("noComplete")
    expects_bytes, drops = instruction.take("expect_tx"), instruction.name.endswith("drop")
    locate = locator(instruction, instruction.operands[1], _qualifiers(instruction))
    amounts = instruction.source(instruction.operands[2] if len(instruction.operands) > 2 else "1", B32)
    write_state = instruction.writer(instruction.operands[0], B64, packed=True)

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, group in locate(block, lanes):
            if barrier.owner is not block:
                barrier.owner.visit(block.accessors(group).stamps)
            write_state(block, np.full(group.count, barrier.phase, np.uint64), group)
            barrier.release(block.cluster.clocks.release(block.warps(group)))
            for amount in block.registers[amounts][group.index].tolist():
                arrivals = 1 if expects_bytes else amount
                barrier.expected -= arrivals * drops
                barrier.update(arrivals, amount if expects_bytes else 0)

    return run


@defines("mbarrier.expect_tx", "mbarrier.complete_tx", since=90)
def _count_bytes(instruction: Instruction) -> Step:
    instruction.expect(2)
    locate = locator(instruction, instruction.operands[0], _qualifiers(instruction))
    amounts, sign = instruction.source(instruction.operands[1], B32), 1 if "expect" in instruction.name else -1

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, group in locate(block, lanes):
            barrier.update(bytes=sign * int(block.registers[amounts][group.index].sum()))

    return run


@defines("mbarrier.test_wait", since=80)
@defines("mbarrier.try_wait", since=90)
def _wait(instruction: Instruction) -> Op:
    """try_wait may suspend a thread for as long as the system likes. Here it does until the phase completes."""
    instruction.expect(3, 4)
    by_parity = instruction.take("parity")
    locate = locator(instruction, instruction.operands[1], _qualifiers(instruction))
    phases = instruction.source(instruction.operands[2], B32 if by_parity else B64)
    write = instruction.writer(instruction.operands[0], PRED)

    def ready(block: Block, lanes: Lanes) -> Lanes:
        """Also acquires, since the gate may be the last to see this phase."""
        passed = block.space.none
        for barrier, group in locate(block, lanes):
            group = group.where(block.registers[phases] & 1 != barrier.phase & 1)
            if group and barrier.completed is not None:
                block.cluster.clocks.acquire(block.warps(group), barrier.completed)
            passed = passed | group if passed else group
        return passed

    def explain(block: Block, lanes: Lanes) -> str:
        barrier, _ = next(locate(block, lanes))
        return f"waiting for {barrier.name}, which {barrier.state()}"

    def test(block: Block, lanes: Lanes) -> None:
        passed = ready(block, lanes)
        write(block, passed.mask, lanes)
        block.polled_in_vain |= passed.count < lanes.count

    if instruction.name.endswith("test_wait"):
        return Op(test)
    return Op(lambda block, lanes: write(block, lanes.mask, lanes), Gate(ready, explain))
