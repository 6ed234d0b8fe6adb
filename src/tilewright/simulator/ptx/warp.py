"""Instructions that the lanes of a warp run together, and the gates that make them wait for one another.

Each also orders the warp's accesses to shared memory. The manual promises that only of `bar.warp.sync`, but a lane
cannot hand over a value before it has loaded it, and real code relies on that.
"""

from collections.abc import Callable

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes
from ..engine.program import Gate, Op, Step
from ..errors import Fault
from .instruction import Instruction, defines
from .parser import Operand
from .special import WARP_SIZE
from .types import B32, PRED

WARPGROUP = 4  # warps

_FULL_MASK = 0xFFFFFFFF
_LANE_BITS = np.uint32(1) << np.arange(WARP_SIZE, dtype=np.uint32)


def _ballot(mask: Array) -> Array:
    """For every thread, the lanes of its warp for which `mask` holds."""
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(WARP_SIZE)


def _missing(block: Block, lanes: Lanes, warps: int) -> Array:
    """For every thread, whether its group of warps has a live thread that is not among `lanes`."""
    absent = (block.live.mask > lanes.mask).reshape(-1, WARP_SIZE).any(axis=1)
    groups = np.arange(block.space.warps) // warps
    return np.isin(groups, groups[absent]).repeat(WARP_SIZE)


def _whole_warps(block: Block, lanes: Lanes) -> Lanes:
    return lanes if lanes.whole_warps else lanes.where(~_missing(block, lanes, 1))


def warpgroups(lanes: Lanes) -> list[int]:
    return sorted({warp // WARPGROUP for warp in lanes.warp_list})


def _whole_warpgroups(block: Block, lanes: Lanes) -> Lanes:
    if lanes.count == len(warpgroups(lanes)) * WARPGROUP * WARP_SIZE:
        return lanes
    return lanes.where(~_missing(block, lanes, WARPGROUP))


WHOLE_WARP = Gate(_whole_warps, lambda block, lanes: "waiting for the other lanes of the warp to get here")
WHOLE_WARPGROUP = Gate(_whole_warpgroups, lambda block, lanes: "waiting for the rest of the warpgroup to get here")


def require_whole_warps(lanes: Lanes) -> None:
    if not lanes.whole_warps:
        raise Fault("illegal", f"all 32 lanes of a warp must run this instruction, but some have exited ({lanes})")


def require_whole_warpgroups(lanes: Lanes) -> list[int]:
    groups = warpgroups(lanes)
    if lanes.count != len(groups) * WARPGROUP * WARP_SIZE:
        raise Fault("illegal", f"all 128 threads of a warpgroup must run this instruction, not only {lanes}")
    return groups


def _collective(instruction: Instruction, membermask: Operand, step: Callable[[Block, Lanes, Array], None]) -> Op:
    """Runs `step` once the lanes named by `membermask` are there. It gets each thread's fellows as a mask of lanes."""
    instruction.need("sync")
    slot = instruction.source(membermask, B32)
    everyone = slot == instruction.symbols.constant(_FULL_MASK, B32)

    def ready(block: Block, lanes: Lanes) -> Lanes:
        members = block.registers[slot]
        outsiders = members[lanes.index] >> lanes.lane_of & 1 == 0
        if outsiders.any():
            thread = int(lanes.threads[outsiders.argmax()])
            raise Fault("illegal", f"the lane is not in its own member mask, {int(members[thread]):#x}", thread)
        return lanes.where(members & _ballot(block.live.mask > lanes.mask) == 0)

    def run(block: Block, lanes: Lanes) -> None:
        block.converge(lanes)
        members = block.registers[slot]
        step(block, lanes, members if lanes.whole_warps else members & _ballot(lanes.mask))

    return Op(run, WHOLE_WARP if everyone else Gate(ready, WHOLE_WARP.explain))


@defines("bar.warp")
def _warp_barrier(instruction: Instruction) -> Op:
    instruction.expect(1)
    return _collective(instruction, instruction.operands[0], lambda block, lanes, members: None)


@defines("shfl")
def _shuffle(instruction: Instruction) -> Op:
    instruction.expect(5)
    mode, type = instruction.need("up", "down", "bfly", "idx"), instruction.type()
    target, flag = instruction.pair(instruction.operands[0])
    write, write_flag = instruction.writer(target, type), instruction.writer(flag, PRED)
    value, b, c = (instruction.source(operand, B32) for operand in instruction.operands[1:4])
    fixed = instruction.symbols.is_constant(b) and instruction.symbols.is_constant(c)
    routes: dict[int, tuple[Array, Array]] = {}

    def route(block: Block) -> tuple[Array, Array]:
        """Which thread each one reads, and whether that is the one it asked for."""
        threads = block.space.thread_ids
        lane, operand, bounds = threads & 31, block.registers[b] & 31, block.registers[c]
        segment = bounds >> 8 & 31
        limit = lane & segment | bounds & 31 & ~segment
        sources = {"up": lane - operand, "down": lane + operand, "bfly": lane ^ operand}
        source = sources.get(mode, lane & segment | operand & ~segment)
        valid = source >= limit if mode == "up" else source <= limit
        return threads - lane + np.where(valid, source, lane), valid

    def step(block: Block, lanes: Lanes, members: Array) -> None:
        if not fixed or block.space.width not in routes:
            routes[block.space.width] = route(block)
        source, valid = routes[block.space.width]
        values = block.registers[value].take(source)
        if not lanes.whole_warps:
            values = np.where(lanes.mask[source], values, np.uint32(_FULL_MASK))  # junk, from a lane that is not here
        write(block, values, lanes)
        write_flag(block, valid, lanes)

    return _collective(instruction, instruction.operands[4], step)


@defines("vote")
def _vote(instruction: Instruction) -> Op:
    instruction.expect(3)
    mode, type = instruction.need("all", "any", "uni", "ballot"), instruction.type()
    write, read = instruction.writer(instruction.operands[0], type), instruction.reader(instruction.operands[1], PRED)

    def step(block: Block, lanes: Lanes, members: Array) -> None:
        ayes = _ballot(read(block.registers)) & members
        results = {"ballot": ayes, "any": ayes != 0, "all": ayes == members, "uni": (ayes == 0) | (ayes == members)}
        write(block, results[mode], lanes)

    return _collective(instruction, instruction.operands[2], step)


def _across_warp(values: Array) -> Array:
    """For every thread, the values of all the lanes of its warp."""
    return values.reshape(-1, WARP_SIZE).repeat(WARP_SIZE, axis=0)


@defines("redux", since=80)
def _reduce(instruction: Instruction) -> Op:
    instruction.expect(3)
    name, type = instruction.need("add", "min", "max", "and", "or", "xor"), instruction.type()
    write, read = instruction.writer(instruction.operands[0], type), instruction.reader(instruction.operands[1], type)
    skips_nan = type.is_float and not instruction.take("NaN")
    function: np.ufunc = {
        "add": np.add,
        "min": np.fmin if skips_nan else np.minimum,
        "max": np.fmax if skips_nan else np.maximum,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }[name]

    def step(block: Block, lanes: Lanes, members: Array) -> None:
        own = read(block.registers)
        neutral = np.zeros_like(own) if name in ("add", "xor") else own
        values = np.where(members[:, None] & _LANE_BITS, _across_warp(own), neutral[:, None])
        write(block, function.reduce(values, axis=1, dtype=type.dtype), lanes)

    return _collective(instruction, instruction.operands[2], step)


@defines("match", since=70)
def _match(instruction: Instruction) -> Op:
    instruction.expect(3)
    needs_all, type = instruction.need("any", "all") == "all", instruction.type()
    target, flag = instruction.pair(instruction.operands[0])
    write, write_flag = instruction.writer(target, B32), instruction.writer(flag, PRED)
    read = instruction.reader(instruction.operands[1], type)

    def step(block: Block, lanes: Lanes, members: Array) -> None:
        own = read(block.registers)
        same = np.packbits(_across_warp(own) == own[:, None], bitorder="little").view(np.uint32) & members
        write(block, same * (same == members) if needs_all else same, lanes)
        write_flag(block, same == members, lanes)

    return _collective(instruction, instruction.operands[2], step)


@defines("elect", since=90)
def _elect(instruction: Instruction) -> Op:
    instruction.expect(2)
    target, flag = instruction.pair(instruction.operands[0])
    write, write_flag = instruction.writer(target, B32), instruction.writer(flag, PRED)

    def step(block: Block, lanes: Lanes, members: Array) -> None:
        leader = (np.frexp(members & -members)[1] - 1).astype(np.uint32)
        write(block, leader, lanes)
        write_flag(block, leader == block.space.thread_ids & 31, lanes)

    return _collective(instruction, instruction.operands[1], step)


@defines("activemask")
def _active_mask(instruction: Instruction) -> Step:
    write = instruction.writer(instruction.operands[0], instruction.type())
    return lambda block, lanes: write(block, _ballot(lanes.mask), lanes)
