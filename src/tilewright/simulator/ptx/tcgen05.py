"""Blackwell's matrix instruction, which one thread issues and which accumulates in tensor memory.

Row r of a 128-row matrix lies in lane r. A 64-row matrix uses one band of 16 lanes in every 32, starting at lane 0 or
16. D takes a column per element, while A is packed. The scales of row r of A, or column r of B, are in lane r mod 32
of column r div 32, with a copy in every 32 lanes. Operands stay in use until a `tcgen05.commit` after them has arrived
at its mbarrier and that has been waited for.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ..engine.block import Block
from ..engine.clocks import ORDERED, end_of
from ..engine.lanes import Array, Lanes
from ..engine.program import Step
from ..errors import Fault
from . import mbarrier
from .block_scales import scaled, take_scaling, unpack_e2m1
from .descriptors import K_BYTES, multiply, read_matrix
from .instruction import Instruction, defines, each_thread
from .mma import numbers
from .parser import Address
from .symbols import RANK_SHIFT
from .tensor_memory import BAND, LANES, TensorMemory, require_blackwell
from .types import B16, B32, B64, PRED, TYPES, Type

_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}  # by the top three bits of a matrix descriptor
_BYTES = TYPES["u8"]

#: kind -> the codes of D's types, and those of A's and B's.
_KINDS = {
    "kind::f16": ({0: "f16", 1: "f32"}, {0: "f16", 1: "bf16"}),
    "kind::tf32": ({1: "f32"}, {2: "tf32"}),
    "kind::f8f6f4": ({0: "f16", 1: "f32"}, {0: "e4m3", 1: "e5m2"}),
    "kind::i8": ({2: "s32"}, {0: "u8", 1: "s8"}),
}
_SCALED_INPUTS = {
    "kind::mxf8f6f4": {0: "e4m3", 1: "e5m2", 5: "e2m1"},
    "kind::mxf4": {1: "e2m1"},
    "kind::mxf4nvf4": {1: "e2m1"},
}


@dataclass(frozen=True)
class _Operand:
    """What an instruction descriptor says about A or B."""

    rows: int  # M or N
    type: str
    sign: int
    transposed: bool
    first_scale: int  # a byte within the word


@dataclass(frozen=True)
class _Operation:
    """The fields of an instruction descriptor."""

    a: _Operand
    b: _Operand
    d_type: Type
    saturates: bool
    scale_type: str


@functools.lru_cache(maxsize=256)
def _decode(kind: str, bits: int) -> _Operation:
    is_scaled = kind in _SCALED_INPUTS
    inputs = _SCALED_INPUTS[kind] if is_scaled else _KINDS[kind][1]
    d_type = "f32" if is_scaled else _KINDS[kind][0].get(bits >> 4 & 3)
    a_type, b_type = inputs.get(bits >> 7 & 7), inputs.get(bits >> 10 & 7)
    if not (d_type and a_type and b_type) or bits & 4 or bits >> 31:
        raise Fault("unsupported", f"the types, sparsity or K of the descriptor {bits:#x} are not simulated for {kind}")
    m, n = (bits >> 24 & 31) << 4, (bits >> 17 & 63) << 3
    if m not in ((128,) if is_scaled else (64, 128)) or not 8 <= n <= 256:
        raise Fault("illegal", f"tcgen05.mma.{kind} has no shape {m}x{n} within one block")
    a = _Operand(m, a_type, -1 if bits >> 13 & 1 else 1, bool(bits >> 15 & 1), bits >> 29 & 3)
    b = _Operand(n, b_type, -1 if bits >> 14 & 1 else 1, bool(bits >> 16 & 1), bits >> 4 & 3)
    if any(each.transposed and each.type == "e2m1" for each in (a, b)):
        raise Fault("illegal", "a matrix of 4-bit elements must be contiguous along K")
    return _Operation(a, b, TYPES[d_type], bool(bits & 8), "ue8m0" if bits >> 23 & 1 else "ue4m3")


class _Issue:
    """The accesses of one instruction. They join the others that its thread has issued, which run in order."""

    def __init__(self, block: Block, lanes: Lanes) -> None:
        self.block, self.lanes, self.memory = block, lanes, block.unit(TensorMemory)
        self.agent = self.memory.agent("mma", lanes.warp_list[0])

    def cells(self, lanes: Array, columns: Array, writes: bool) -> tuple[Array, ...]:
        self.memory.access(self.lanes.warp_list[0], self.agent, np.unique(lanes // BAND), columns, writes)
        return np.ix_(lanes, columns)

    def matrix_cells(self, address: int, rows: int, columns: int, writes: bool) -> tuple[Array, ...]:
        lane, column = divmod(address, 1 << 16)
        if lane not in ((0,) if rows == LANES else (0, BAND)):
            raise Fault("illegal", f"a matrix of {rows} rows cannot start at lane {lane} of tensor memory")
        row = np.arange(rows)
        lanes = row if rows == LANES else lane + row // BAND * 32 + row % BAND
        return self.cells(lanes, column + np.arange(columns), writes)

    def read_shared(self, descriptor: int, type: Type, rows: int, transposed: bool, width: int = K_BYTES) -> Array:
        if descriptor >> 46 & 7 != 1:
            raise Fault("illegal", f"bits 46 to 48 of a matrix descriptor must be 1: {descriptor:#x}")
        if descriptor >> 61 not in _SWIZZLES or descriptor >> 52 & 1:
            raise Fault("unsupported", f"the swizzle or stride mode of the descriptor {descriptor:#x} is not simulated")
        who, stamp = self.block.accessors(self.lanes), self.memory.stamp(self.agent)
        swizzle = _SWIZZLES[descriptor >> 61]
        return read_matrix(self.block, who, stamp, descriptor, swizzle, type, rows, transposed, width)

    def operand(self, place: int, in_shared: bool, fields: _Operand, dense: bool) -> Array:
        """Returns (rows, k). Unless they are `dense`, 4-bit elements fill the first half of every 16 bytes."""
        is_narrow = fields.type == "e2m1"
        type = _BYTES if is_narrow else TYPES[fields.type]
        if in_shared:
            values = self.read_shared(place, type, fields.rows, fields.transposed)
        elif is_narrow and not dense:
            raise Fault("unsupported", "4-bit elements that take a byte each in tensor memory are not simulated")
        else:
            values = numbers(self.memory.words[self.matrix_cells(place, fields.rows, K_BYTES // 4, False)], type)
        if is_narrow:
            values = unpack_e2m1(values if dense else values[:, np.arange(K_BYTES) % 16 < 8])
        return values * fields.sign

    def scale_words(self, address: int, rows: int) -> Array:
        """One for each row. Where the four copies differ, the word is that of memory that was never written."""
        if address >> 16:
            raise Fault("illegal", f"scales cannot start at lane {address >> 16} of tensor memory")
        lanes = np.flatnonzero(np.arange(LANES) % 32 < rows)
        words = self.memory.words[self.cells(lanes, address + np.arange(-(-rows // 32)), False)]
        copies = words.reshape(4, len(lanes) // 4, -1).transpose(0, 2, 1).reshape(4, -1)[:, :rows].copy()
        differ = (copies.view(np.uint8) != copies[0].view(np.uint8)).any(axis=0)
        return np.where(differ, np.uint8(0xFF), copies[0].view(np.uint8)).view(np.uint32)


@defines("tcgen05.mma")
def _multiply(instruction: Instruction) -> Step:
    require_blackwell(instruction)
    instruction.take_prefixed("collector::")  # hints
    scaling = take_scaling(instruction)
    instruction.expect(*((7,) if scaling else (5, 6, 7)))
    kind, dense = (scaling.kind, scaling.packs_densely) if scaling else (instruction.need(*_KINDS), False)
    d_operand, a_operand, b_operand, descriptor_operand, *rest = instruction.operands
    scales = [instruction.address(rest.pop(0)) for _ in range(2 if scaling else 0)]
    mask_names = instruction.vector(rest.pop(0)) if isinstance(rest[0], tuple) else ()
    masks = [instruction.source(name, B32) for name in mask_names]
    accumulates = instruction.reader(rest[0], PRED)
    d_factor = 2.0 ** -instruction.immediate(rest[1]) if rest[1:] else 1
    d, descriptor = instruction.address(d_operand), instruction.source(descriptor_operand, B32)
    a = instruction.address(a_operand) if isinstance(a_operand, Address) else instruction.source(a_operand, B64)
    b = instruction.source(b_operand, B64)

    def run(block: Block, lanes: Lanes) -> None:
        issue, registers, thread = _Issue(block, lanes), block.registers, lanes.first
        op = _decode(kind, int(registers[descriptor][thread]))
        if any(registers[mask][thread] for mask in masks):
            raise Fault("unsupported", "disabled output lanes are not simulated")
        a_place = int(registers[a][thread] if isinstance(a, int) else a(block, lanes)[0])
        matrices = [
            issue.operand(a_place, isinstance(a, int), op.a, dense),
            issue.operand(int(registers[b][thread]), True, op.b, dense),
        ]
        if scaling:
            for at, (fields, address) in enumerate(zip((op.a, op.b), scales, strict=True)):
                words = issue.scale_words(int(address(block, lanes)[0]), fields.rows)
                matrices[at] = scaled(matrices[at], scaling.factors(words, op.scale_type, fields.first_scale))
        total, words = multiply(*matrices), issue.memory.words
        cells = issue.matrix_cells(int(d(block, lanes)[0]), op.a.rows, op.b.rows, True)
        if accumulates(registers)[thread]:
            total += numbers(words[cells].astype(op.d_type.raw), op.d_type) * d_factor
        total = np.clip(total, -(2**31), 2**31 - 1) if op.saturates else total
        words[cells] = total.astype(op.d_type.dtype).view(op.d_type.raw)

    return each_thread(run)


@defines("tcgen05.cp")
def _copy(instruction: Instruction) -> Step:
    """Only the form that moves scales: 32 rows of 16 bytes go to every 32 lanes."""
    require_blackwell(instruction)
    instruction.expect(2)
    instruction.need("32x128b")
    instruction.need("warpx4")
    target, source = instruction.address(instruction.operands[0]), instruction.source(instruction.operands[1], B64)

    def run(block: Block, lanes: Lanes) -> None:
        issue = _Issue(block, lanes)
        words = issue.read_shared(int(block.registers[source][lanes.first]), B32, 32, False, width=16)
        issue.memory.words[issue.matrix_cells(int(target(block, lanes)[0]), LANES, 4, True)] = np.tile(words, (4, 1))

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
