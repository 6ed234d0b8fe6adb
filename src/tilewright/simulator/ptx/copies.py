"""cp.async: each thread copies 4 to 16 bytes from global to shared memory.

The bytes move at once, but are stamped as in flight, so any access to them is reported. Waiting for the copy's group
turns it into an ordinary write by the waiting thread, which other threads need a barrier to see.
"""

from dataclasses import dataclass

import numpy as np

from ..engine.block import Block, Unit
from ..engine.clocks import EPOCH, IN_FLIGHT, NEEDS_FENCE
from ..engine.global_races import GlobalRaces, note_global_access
from ..engine.lanes import Array, Lanes
from ..engine.memory import CELL, check_alignment
from ..engine.program import Step
from ..errors import Fault
from . import spaces
from .instruction import Instruction, defines
from .mbarrier import locator
from .types import B32, PRED


@dataclass
class _Copy:
    """One instruction's copies that nobody has waited for. Each array has an entry per thread."""

    threads: Array
    groups: Array
    rows: Array
    stamps: Array
    size: int


class _Queue(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.committed = np.zeros(block.space.width, int)
        self.copies: list[_Copy] = []

    def complete(self, lanes: Lanes, groups_left: int, stamp: int | None = None) -> None:
        """Completes all but the last few groups (or with -1, everything), by default as the threads' own writes."""
        limits = np.where(lanes.mask, self.committed - groups_left, 0)
        now = self.block.cluster.clocks.now[self.block.first_warp :]
        for copy in self.copies:
            done = copy.groups < limits[copy.threads]
            if not done.any():
                continue
            stamps = copy.stamps[done] % EPOCH + now[copy.threads[done] >> 5] if stamp is None else np.array([stamp])
            self.block.shared.restamp(copy.rows[done], copy.size, stamps | NEEDS_FENCE * self.block.launch.is_strict)
            left = ~done
            copy.threads, copy.groups = copy.threads[left], copy.groups[left]
            copy.rows, copy.stamps = copy.rows[left], copy.stamps[left]
        self.copies = [copy for copy in self.copies if len(copy.threads)]


def _read_prefixes(block: Block, lanes: Lanes, addresses: Array, lengths: Array, size: int) -> Array:
    """The first `lengths` bytes at each address, padded with zeros. The rest need not exist."""
    memory, whole = block.launch.memory, lengths == size
    if whole.all():
        return memory.load(addresses, size, lanes.threads)
    if (lengths > size).any():
        at = lengths.argmax()
        raise Fault("illegal", f"a source size of {lengths[at]} in a copy of {size} bytes", int(lanes.threads[at]))
    values = np.zeros(lanes.count, CELL[size])
    if whole.any():
        values[whole] = memory.load(addresses[whole], size, lanes.threads[whole])
    at, byte = (np.arange(size) < (lengths * ~whole)[:, None]).nonzero()
    if len(at):
        check_alignment(addresses[at], size, f"global read of {size} bytes", lanes.threads[at])
        values.view(np.uint8)[at * size + byte] = memory.load(addresses[at] + byte, 1, lanes.threads[at])
    return values


@defines("cp.async", since=80)
def _copy(instruction: Instruction) -> Step:
    level = instruction.need("ca", "cg")
    instruction.need("shared", "shared::cta")
    instruction.need("global")
    hinted = "L2::cache_hint" in instruction.take_prefixed("L2::")
    instruction.expect(3 + hinted, 4 + hinted)
    operands = instruction.operands[: len(instruction.operands) - hinted]
    target, source = (instruction.address(operand) for operand in operands[:2])
    size = instruction.immediate(operands[2])
    if size not in ((16,) if level == "cg" else (4, 8, 16)):
        raise Fault("illegal", f"cp.async.{level} cannot copy {size} bytes")
    ignores = instruction.register_type(str(operands[-1]).lstrip("!")) is PRED
    read_length = instruction.reader(operands[-1], PRED if ignores else B32)

    def run(block: Block, lanes: Lanes) -> None:
        lengths = read_length(block.registers)[lanes.index]
        lengths, addresses = ~lengths * size if ignores else lengths, source(block, lanes)
        values = _read_prefixes(block, lanes, addresses, lengths, size)
        if (whole := lengths == size).any():
            note_global_access(
                block, "read", block.space.only(lanes.threads[whole]), addresses[whole], size, is_copy=True
            )
        who, queue = block.accessors(lanes), block.unit(_Queue)
        rows = block.shared.store(spaces.own_offsets(block, target(block, lanes)), values, who, who.stamps | IN_FLIGHT)
        queue.copies.append(_Copy(lanes.threads, queue.committed[lanes.threads], rows, who.stamps, size))

    return run


@defines("cp.async.commit_group", since=80)
def _commit(instruction: Instruction) -> Step:
    def run(block: Block, lanes: Lanes) -> None:
        block.unit(_Queue).committed[lanes.index] += 1

    return run


@defines("cp.async.wait_group", "cp.async.wait_all", since=80)
def _wait(instruction: Instruction) -> Step:
    groups_left = -1 if instruction.name.endswith("all") else instruction.immediate(instruction.operands[0])
    return lambda block, lanes: block.unit(_Queue).complete(lanes, groups_left)


@defines("cp.async.mbarrier.arrive", since=80)
def _arrive_when_done(instruction: Instruction) -> Step:
    instruction.ignore("b64")
    counts, locate = instruction.take("noinc"), locator(instruction, instruction.operands[0], instruction.space())

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, group in locate(block, lanes):
            block.unit(_Queue).complete(group, -1, barrier.stamp(block))
            block.unit(GlobalRaces).complete_copies(group, barrier.stamp(block))
            for _ in range(group.count if counts else 0):
                barrier.update(arrivals=1)

    return run
