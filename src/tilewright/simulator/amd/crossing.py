"""Moves between the lanes of a wave."""

import re
from collections.abc import Callable

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes, where
from ..engine.program import Step
from .instruction import Instruction, Reader, defines
from .machine import enabled
from .operations import count_ones
from .waits import SHARED, issuing

#: From a source and the enabled lanes, to the source after the move and the lanes that go on to write.
Crossing = Callable[[Array, Lanes], tuple[Array, Lanes]]

_NONE = -1
_ROW = 16

# For each control of the data-parallel primitives (DPP): the lane that each lane reads, given the control's number.
_CONTROLS: dict[str, Callable[[Array, int], Array]] = {
    "row_shl": lambda lane, n: np.where(lane % _ROW + n < _ROW, lane + n, _NONE),
    "row_shr": lambda lane, n: np.where(lane % _ROW >= n, lane - n, _NONE),
    "row_ror": lambda lane, n: lane & -_ROW | (lane - n) % _ROW,
    "row_xmask": lambda lane, n: lane ^ n,
    "row_share": lambda lane, n: lane & -_ROW | n,
    "row_newbcast": lambda lane, n: lane & -_ROW | n,
    "row_mirror": lambda lane, n: lane ^ 15,
    "row_half_mirror": lambda lane, n: lane ^ 7,
    "row_bcast": lambda lane, n: (lane & -(n + 1)) - 1,
    "wave_shr": lambda lane, n: lane - 1,
}


def crossing_of(instruction: Instruction) -> Crossing | None:
    """What an instruction's DPP modifiers do to its first source."""
    if "row_mask" not in instruction.modifiers:
        return None
    machine, lane = instruction.machine, instruction.machine.lane
    if control := next((name for name in _CONTROLS if name in instruction.modifiers), None):
        source = _CONTROLS[control](lane, instruction.number(control))
    else:
        source = lane & -4 | np.array(instruction.numbers("quad_perm"))[lane % 4]
    rows, banks = instruction.number("row_mask"), instruction.number("bank_mask")
    writes = (rows >> lane // _ROW) & (banks >> lane % _ROW // 4) & 1 != 0
    gives_zero, reads_disabled = instruction.number("bound_ctrl"), instruction.number("fi")
    exists, threads = source != _NONE, machine.first_of_wave + np.maximum(source, 0)

    def cross(values: Array, active: Lanes) -> tuple[Array, Lanes]:
        valid = exists if reads_disabled else exists & active.mask[threads]
        return where(valid, values[threads], np.zeros_like(values)), active.where(writes & (valid | bool(gives_zero)))

    return cross


def _gather(instruction: Instruction, operand: str, source: Reader, reads_disabled: bool = False) -> Step:
    """Each lane takes `operand` from the lane that `source` gives it. A disabled lane gives zero."""
    machine, read = instruction.machine, instruction.reader(operand, "b32")
    write = instruction.writer(instruction.operands[0])

    def run(block: Block, lanes: Lanes) -> None:
        active, threads = enabled(machine, block, lanes), machine.first_of_wave + source(block.registers)
        values = read(block.registers)
        write(block, (values if reads_disabled else values * active.mask)[threads], active)

    return run


@defines(r"ds_bpermute_b32")
def _backward_permute(instruction: Instruction) -> Step:
    target, address, data = instruction.operands
    read, offset, lanes = instruction.reader(address, "u32"), instruction.number("offset"), instruction.machine.lanes
    step = _gather(instruction, data, lambda registers: (read(registers) + offset >> 2) % lanes)
    return issuing(instruction, SHARED, [target], [address, data], step)


@defines(r"ds_swizzle_b32")
def _swizzle(instruction: Instruction) -> Step:
    (target, data), lane = instruction.operands, instruction.machine.lane
    mode, *given = re.findall(r"\w+", instruction.take("offset"))[1:]
    if mode == "QUAD_PERM":
        source = lane & -4 | np.array(given, int)[lane % 4]
    elif mode == "BITMASK_PERM":  # each of five bits is preserved, inverted, 0 or 1
        keep, flip = (int("".join(str(int(c in wanted)) for c in given[0]), 2) for wanted in ("pi", "i1"))
        source = lane & (keep | 32) ^ flip
    elif mode == "BROADCAST":
        source = lane & -int(given[0]) | int(given[1])
    else:
        source = lane ^ {"SWAP": int(given[0]), "REVERSE": int(given[0]) - 1}[mode]
    return issuing(instruction, SHARED, [target], [data], _gather(instruction, data, lambda registers: source))


@defines(r"v_permlanex?16_b32")
def _permute_rows(instruction: Instruction) -> Step:
    lane, (_, data, *selectors) = instruction.machine.lane, instruction.operands
    low, high = instruction.readers(selectors, ["u32", "u32"])
    row = lane & -_ROW ^ _ROW * ("x" in instruction.name)

    def source(registers: list[Array]) -> Array:
        return row | where(lane & 8 != 0, high(registers), low(registers)) >> 4 * (lane % 8) & 15

    return _gather(instruction, data, source, reads_disabled=bool(instruction.numbers("op_sel")[0]))


@defines(r"v_permlane(16|32)_swap_b32|v_swap_b32")
def _swap(instruction: Instruction) -> Step:
    """The upper lanes of the first register change places with the lower lanes of the second."""
    machine, (first,), (second,) = instruction.machine, *map(instruction.slots, instruction.operands)
    distance = int(instruction.name[10:12]) if "permlane" in instruction.name else 0
    partner = machine.space.thread_ids ^ distance
    upper, lower = machine.lane & distance == distance, machine.lane & distance == 0

    def run(block: Block, lanes: Lanes) -> None:
        active, a, b = enabled(machine, block, lanes), block.registers[first], block.registers[second]
        block.write(first, where(upper, b[partner], a), active)
        block.write(second, where(lower, a[partner], b), active)

    return run


@defines(r"v_read(first)?lane_b32")
def _read_lane(instruction: Instruction) -> Step:
    machine, (target, data, *which) = instruction.machine, instruction.operands
    read, write = instruction.reader(data, "b32"), instruction.writer(target)
    chosen = instruction.reader(which[0], "u32") if which else None

    def run(block: Block, lanes: Lanes) -> None:
        if chosen:
            lane = chosen(block.registers) % machine.lanes
        else:
            lane = enabled(machine, block, lanes).mask.reshape(-1, machine.lanes).argmax(axis=1).repeat(machine.lanes)
        write(block, read(block.registers)[machine.first_of_wave + lane], lanes)

    return run


@defines(r"v_writelane_b32")
def _write_lane(instruction: Instruction) -> Step:
    machine, write = instruction.machine, instruction.writer(instruction.operands[0])
    old, new, chosen = instruction.readers(instruction.operands, ["b32"] * 3)

    def run(block: Block, lanes: Lanes) -> None:
        registers = block.registers
        write(block, where(chosen(registers) % machine.lanes == machine.lane, new(registers), old(registers)), lanes)

    return run


@defines(r"v_mbcnt_(lo|hi)_u32_b32")
def _count_below(instruction: Instruction) -> Step:
    machine, write = instruction.machine, instruction.writer(instruction.operands[0])
    mask, more = instruction.readers(instruction.operands[1:], ["b32", "u32"])
    below = ((1 << np.clip(machine.lane - 32 * ("hi" in instruction.name), 0, 32)) - 1).astype(np.uint32)

    def run(block: Block, lanes: Lanes) -> None:
        write(block, count_ones(mask(block.registers) & below) + more(block.registers), enabled(machine, block, lanes))

    return run
