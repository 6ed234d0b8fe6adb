"""mma.sync, and the register fragments that wgmma shares with it.

Call a lane's number 4g + t. With p elements to a register, a lane holds, in its r-th register of

    A   row g + 8 (r mod M/8)    columns 4p (r div M/8) + pt ... + p - 1
    B   column g                 rows 4pr + pt ... + p - 1
    C   row g + 8 (i div 2)      column 2t + i mod 2, for its i-th element

Products are exact and are summed in the accumulator's precision, or float32 if that is narrower. Tensor cores sum in
another order and truncate, so the last bits differ from theirs.
"""

import re

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes
from ..engine.program import Op
from ..errors import Fault
from .block_scales import Scaling, scaled, take_scaling, unpack_e2m1
from .instruction import Instruction, defines, uniform
from .types import B16, B32, F32, F64, TYPES, Type, as_float32
from .warp import WHOLE_WARP, require_whole_warps

#: (M, K, the type of A) -> the first architecture that has it. N is always 8.
_SHAPES = {
    (16, 8, "f16"): 75,
    (16, 16, "f16"): 80,
    (16, 8, "bf16"): 80,
    (16, 16, "bf16"): 80,
    (16, 4, "tf32"): 80,
    (16, 8, "tf32"): 80,
    (8, 4, "f64"): 80,
    **{(16, k, "f64"): 90 for k in (4, 8, 16)},
    **{(m, k, name): since for m, k, since in ((8, 16, 75), (16, 16, 80), (16, 32, 80)) for name in ("s8", "u8")},
    **{(16, k, name): 89 for k in (16, 32) for name in ("e4m3", "e5m2")},
}


def take_shape(instruction: Instruction) -> tuple[int, int, int]:
    for modifier in instruction.modifiers:
        if match := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", modifier):
            instruction.modifiers.remove(modifier)
            return int(match[1]), int(match[2]), int(match[3])
    raise Fault("syntax", f"{instruction.name} lacks a shape")


def numbers(raw: Array, type: Type) -> Array:
    """The elements in `raw`, side by side, in a type that NumPy multiplies and sums quickly."""
    if type is F64:
        return raw.view(np.float64)
    return as_float32(raw, type) if type.is_float else raw.view(type.dtype).astype(np.int64)


def stack(block: Block, slots: list[int], index: Array | slice) -> Array:
    registers = block.registers
    return np.ascontiguousarray(np.array([registers[slot] for slot in slots])[:, index])


def left_matrix(registers: Array, type: Type, rows: int) -> Array:
    """(register, thread) -> (warp, row, k). With 8 rows it also gives B, transposed."""
    warps = registers.shape[1] // 32
    values = numbers(registers, type).reshape(len(registers) * 8 // rows, rows // 8, warps, 8, -1)
    return values.transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)


def accumulator_matrix(registers: Array, type: Type, rows: int) -> Array:
    """(register, thread) -> (warp, row, column)."""
    warps, values = registers.shape[1] // 32, numbers(registers, type)
    if type.size == 2:
        return values.reshape(-1, rows // 8, warps, 8, 8).transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)
    return values.reshape(-1, rows // 8, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, rows, -1)


def accumulator_registers(matrix: Array, type: Type, saturates: bool) -> Array:
    """The inverse of `accumulator_matrix`."""
    warps, rows, _ = matrix.shape
    values = (np.clip(matrix, -(2**31), 2**31 - 1) if saturates else matrix).astype(type.dtype, copy=False)
    if type.size == 2:
        pairs = values.reshape(warps, rows // 8, 8, -1, 8).transpose(3, 1, 0, 2, 4).ravel()
        return pairs.view(np.uint32).reshape(-1, 32 * warps)
    singles = values.reshape(warps, rows // 8, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).ravel()
    return singles.view(type.raw).reshape(-1, 32 * warps)


def register_type(type: Type) -> Type:
    return type if type.size >= 4 else B32


@defines("mma")
def _multiply(instruction: Instruction) -> Op:
    instruction.ignore("sync", "aligned", "rn")
    if scaling := take_scaling(instruction):
        return _multiply_with_scales(instruction, scaling)
    instruction.expect(4)
    (m, n, k), saturates = take_shape(instruction), bool(instruction.take("satfinite"))
    layouts = instruction.need("row", "col"), instruction.need("row", "col")
    d_type, a_type, b_type, c_type = types = [instruction.type() for _ in range(4)]
    if (m, n, k, a_type.name) == (8, 8, 4, "f16"):
        return _multiply_in_quad_pairs(instruction, layouts, d_type, a_type, c_type)
    if n != 8 or layouts != ("row", "col") or (m, k, a_type.name) not in _SHAPES or a_type.size != b_type.size:
        raise Fault("unsupported", f"mma of shape m{m}n{n}k{k} with these types and layouts is not simulated")
    if (since := _SHAPES[m, k, a_type.name]) > instruction.symbols.module.architecture:
        raise Fault("illegal", f"mma of shape m{m}n{n}k{k} and type {a_type.name} needs sm_{since} or later")
    names = [
        instruction.vector(operand, elements * type.size // register_type(type).size // 32)
        for operand, type, elements in zip(instruction.operands, types, (m * n, m * k, n * k, m * n), strict=True)
    ]
    d = [instruction.destination(name, register_type(d_type)) for name in names[0]]
    a, b, c = ([instruction.source(name, register_type(types[i])) for name in names[i]] for i in (1, 2, 3))

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(lanes)
        left = left_matrix(stack(block, a, lanes.index), a_type, m)
        right = left_matrix(stack(block, b, lanes.index), b_type, 8)
        total = np.einsum("wmk,wnk->wmn", left, right) + accumulator_matrix(stack(block, c, lanes.index), c_type, m)
        block.scatter_all(d, accumulator_registers(total, d_type, saturates), lanes)

    return Op(run, WHOLE_WARP)


def _multiply_with_scales(instruction: Instruction, scaling: Scaling) -> Op:
    """Lane 4g + s of a quad holds the scales of B's column g, and lanes 4g + 2s and the next those of rows g and g + 8.

    Each operand's own s follows its scales, after the number of their first byte.
    """
    instruction.expect(8)
    module, dense = instruction.symbols.module, scaling.packs_densely
    if module.architecture // 10 != 12:
        raise Fault("illegal", f"{module.target} has no block-scaled mma")
    for modifier in ("m16n8k64" if dense else "m16n8k32", "row", "col", "f32", "f32"):
        instruction.need(modifier)
    types = [instruction.need("e2m1") if dense else instruction.need("e4m3", "e5m2") for _ in "ab"]
    scale_type, operands = instruction.need("ue8m0", "ue4m3"), instruction.operands
    d = [instruction.destination(name, F32) for name in instruction.vector(operands[0], 4)]
    a, b, c = (
        [instruction.source(name, B32) for name in instruction.vector(operand, count)]
        for operand, count in zip(operands[1:4], (4, 2, 4), strict=True)
    )
    scales = [instruction.source(operand, B32) for operand in operands[4::2]]
    selectors = [[instruction.source(name, B16) for name in instruction.vector(pair, 2)] for pair in operands[5::2]]

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(lanes)

        def matrix(side: int, slots: list[int], rows: int) -> Array:
            byte, chosen = (
                uniform(block.registers[slot][lanes.index], lanes, "a selector") for slot in selectors[side]
            )
            if chosen >= 32 // rows:
                raise Fault("illegal", f"the lanes that hold the scales of {'AB'[side]} cannot be number {chosen}")
            row, registers = np.arange(rows), stack(block, slots, lanes.index)
            words = block.registers[scales[side]][lanes.index].reshape(-1, 32)
            factors = scaling.factors(words[:, row % 8 * 4 + chosen * rows // 8 + row // 8], scale_type, byte)
            values = left_matrix(registers, TYPES["u8" if dense else types[side]], rows)
            return scaled(unpack_e2m1(values) if dense else values, factors)

        total = np.einsum("wmk,wnk->wmn", matrix(0, a, 16), matrix(1, b, 8))
        total += accumulator_matrix(stack(block, c, lanes.index), F32, 16)
        block.scatter_all(d, accumulator_registers(total, F32, False), lanes)

    return Op(run, WHOLE_WARP)


def _multiply_in_quad_pairs(
    instruction: Instruction, layouts: tuple[str, str], d_type: Type, a_type: Type, c_type: Type
) -> Op:
    """Volta's m8n8k4: lanes 4q to 4q + 3 and the four that are 16 above them work on product q of four."""
    lane, i4, i8 = np.arange(32)[:, None], np.arange(4), np.arange(8)
    product, low, high = lane >> 2 & 3, lane & 3, (lane >> 4) * 4
    along_k, across_k = (product, low + high, i4), (product, i4 + high, low)  # product, row or column, k
    a_places, b_places = along_k if layouts[0] == "row" else across_k, along_k if layouts[1] == "col" else across_k
    accumulator_places = {
        2: (product, low + high, i8),
        4: (product, (lane & 1) + (i8 & 2) + high, (i8 & 4) + (lane & 2) + (i8 & 1)),
    }
    d = [
        instruction.destination(name, register_type(d_type))
        for name in instruction.vector(instruction.operands[0], 2 * d_type.size)
    ]
    a, b = (
        [instruction.source(name, B32) for name in instruction.vector(operand, 2)]
        for operand in instruction.operands[1:3]
    )
    c = [
        instruction.source(name, register_type(c_type))
        for name in instruction.vector(instruction.operands[3], 2 * c_type.size)
    ]

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(lanes)

        def matrices(slots: list[int], type: Type, places: tuple[Array, Array, Array]) -> Array:
            values = numbers(stack(block, slots, lanes.index).T.copy(), type).reshape(len(lanes.warps), 32, -1)
            result = np.empty((len(values), 4, 8, values.shape[2]), np.float32)
            result[:, *places] = values
            return result

        total = np.einsum("wpmk,wpnk->wpmn", matrices(a, a_type, a_places), matrices(b, a_type, b_places))
        total += matrices(c, c_type, accumulator_places[c_type.size])
        words = total[:, *accumulator_places[d_type.size]].astype(d_type.dtype).ravel().view(np.uint32)
        block.scatter_all(d, words.reshape(lanes.count, -1).T.copy(), lanes)

    return Op(run, WHOLE_WARP)


@defines("movmatrix", since=75)
def _transpose(instruction: Instruction) -> Op:
    instruction.ignore("sync", "aligned", "m8n8", "trans", "b16")
    step = instruction.compute(lambda a: a.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).ravel(), B32, [B32])
    return Op(step, WHOLE_WARP)
