"""Blackwell's matrix instruction, which one thread issues and which accumulates in tensor memory.

Row r of a 128-row matrix lies in lane r. A 64-row matrix uses one band of 16 lanes in every 32, starting at lane 0 or
16. D takes a column per element, while A is packed. Operands stay in use until a `tcgen05.commit` after them has
arrived at its mbarrier and that has been waited for.
"""

from dataclasses import dataclass

import numpy as np

from ..engine.block import Block
from ..engine.clocks import ORDERED, end_of
from ..engine.lanes import Array, Lanes
from ..engine.program import Step
from ..errors import Fault
from . import mbarrier
from .descriptors import K_BYTES, multiply, read_matrix
from .instruction import Instruction, defines, each_thread
from .mma import numbers
from .parser import Address
from .symbols import RANK_SHIFT
from .tensor_memory import BAND, TensorMemory, require_blackwell
from .types import B16, B32, B64, PRED, TYPES, Type

_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}  # by the top three bits of a matrix descriptor

#: kind -> the codes of D's types, and those of A's and B's.
_KINDS = {
    "kind::f16": ({0: "f16", 1: "f32"}, {0: "f16", 1: "bf16"}),
    "kind::tf32": ({1: "f32"}, {2: "tf32"}),
    "kind::f8f6f4": ({0: "f16", 1: "f32"}, {0: "e4m3", 1: "e5m2"}),
    "kind::i8": ({2: "s32"}, {0: "u8", 1: "s8"}),
}


@dataclass(frozen=True)
class _Operation:
    """The fields of an instruction descriptor."""

    m: int
    n: int
    d_type: Type
    a_type: Type
    b_type: Type
    sign: int
    a_transposed: bool
    b_transposed: bool
    saturates: bool

    @staticmethod
    def decode(kind: str, bits: int) -> "_Operation":
        results, inputs = _KINDS[kind]
        names = results.get(bits >> 4 & 3), inputs.get(bits >> 7 & 7), inputs.get(bits >> 10 & 7)
        if None in names or bits & 4:
            raise Fault(
                "unsupported", f"the types or sparsity of the descriptor {bits:#x} are not simulated for {kind}"
            )
        m, n = (bits >> 24 & 31) << 4, (bits >> 17 & 63) << 3
        if m not in (64, 128) or not 8 <= n <= 256:
            raise Fault("illegal", f"tcgen05.mma has no shape {m}x{n} within one block")
        d_type, a_type, b_type = (TYPES[str(name)] for name in names)
        sign = -1 if (bits >> 13 ^ bits >> 14) & 1 else 1
        return _Operation(
            m, n, d_type, a_type, b_type, sign, bool(bits >> 15 & 1), bool(bits >> 16 & 1), bool(bits & 8)
        )


def _cells(memory: TensorMemory, warp: int, address: int, rows: int, columns: int, writes: bool) -> tuple[Array, ...]:
    lane, column = divmod(address, 1 << 16)
    if lane not in ((0,) if rows == 128 else (0, BAND)):
        raise Fault("illegal", f"a matrix of {rows} rows cannot start at lane {lane} of tensor memory")
    lanes = np.arange(rows) if rows == 128 else lane + np.arange(rows) // BAND * 32 + np.arange(rows) % BAND
    memory.access(warp, memory.agent("mma", warp), lanes[::BAND] // BAND, column + np.arange(columns), writes)
    return np.ix_(lanes, column + np.arange(columns))


@defines("tcgen05.mma")
def _multiply(instruction: Instruction) -> Step:
    require_blackwell(instruction)
    instruction.expect(5, 6)
    instruction.take_prefixed("collector::")  # hints
    kind, operands = instruction.need(*_KINDS), list(instruction.operands)
    masks = (
        [instruction.source(name, B32) for name in instruction.vector(operands.pop(4))]
        if isinstance(operands[4], tuple)
        else []
    )
    scale = 2.0 ** -instruction.immediate(operands[5]) if len(operands) > 5 else 1
    d, b, descriptors = (
        instruction.address(operands[0]),
        instruction.source(operands[2], B64),
        instruction.source(operands[3], B32),
    )
    a = instruction.address(operands[1]) if isinstance(operands[1], Address) else instruction.source(operands[1], B64)
    accumulates = instruction.reader(operands[4], PRED)

    def run(block: Block, lanes: Lanes) -> None:
        memory, thread, warp = block.unit(TensorMemory), lanes.first, lanes.warp_list[0]
        op = _Operation.decode(kind, int(block.registers[descriptors][thread]))
        if any(block.registers[mask][thread] for mask in masks):
            raise Fault("unsupported", "disabled output lanes are not simulated")

        def from_shared(slot: int, type: Type, rows: int, transposed: bool) -> Array:
            descriptor = int(block.registers[slot][thread])
            if descriptor >> 46 & 7 != 1:
                raise Fault("illegal", f"bits 46 to 48 of a matrix descriptor must be 1: {descriptor:#x}")
            if descriptor >> 61 not in _SWIZZLES or descriptor >> 52 & 1:
                raise Fault(
                    "unsupported", f"the swizzle or stride mode of the descriptor {descriptor:#x} is not simulated"
                )
            stamp, swizzle = memory.stamp(memory.agent("mma", warp)), _SWIZZLES[descriptor >> 61]
            return read_matrix(block, block.accessors(lanes), stamp, descriptor, swizzle, type, rows, transposed)

        if isinstance(a, int):
            left = from_shared(a, op.a_type, op.m, op.a_transposed)
        else:
            left = numbers(
                memory.words[_cells(memory, warp, int(a(block, lanes)[0]), op.m, K_BYTES // 4, False)], op.a_type
            )
        total = multiply(left * op.sign, from_shared(b, op.b_type, op.n, op.b_transposed))
        cells = _cells(memory, warp, int(d(block, lanes)[0]), op.m, op.n, True)
        if accumulates(block.registers)[thread]:
            total += numbers(memory.words[cells].astype(op.d_type.raw), op.d_type) * scale
        total = np.clip(total, -(2**31), 2**31 - 1) if op.saturates else total
        memory.words[cells] = total.astype(op.d_type.dtype).view(op.d_type.raw)

    return each_thread(run)


@defines("tcgen05.commit")
def _commit(instruction: Instruction) -> Step:
    require_blackwell(instruction)
    instruction.ignore("b64")
    instruction.need("mbarrier::arrive::one")
    multicast = bool(instruction.take("multicast::cluster"))
    instruction.expect(1 + multicast)
    instruction.space()
    address = instruction.address(instruction.operands[0])
    masks = instruction.source(instruction.operands[1], B16) if multicast else None

    def run(block: Block, lanes: Lanes) -> None:
        memory = block.unit(TensorMemory)
        agent, vector = memory.agent("mma", lanes.warp_list[0]), block.cluster.clocks.release(block.warps(lanes))
        vector[ORDERED, agent] = end_of(memory.finish_epoch(agent))
        # Triton passes a shared address where a generic one is due. The hardware only reads the low word of either.
        owner, offset = divmod(int(address(block, lanes)[0]) & 0xFFFFFFFF, 1 << RANK_SHIFT)
        mask = 1 << owner if masks is None else int(block.registers[masks][lanes.first])
        for barrier in mbarrier.find_in_each(block, lanes, mask, offset):
            barrier.release(vector)
            barrier.update(arrivals=1)

    return each_thread(run)
