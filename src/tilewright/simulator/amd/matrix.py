"""MFMA and WMMA: D = A B + C, on matrices that are spread over a wave's registers. They ignore EXEC.

Lane l holds part of row l % M of A, and of column l % M of B, C and D. The groups of M lanes divide K between them in
runs, except on gfx11, where each group holds all of K. What rows of D a lane has depends on the instruction.
"""

import re

import ml_dtypes
import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes
from ..engine.program import Step
from ..errors import Fault
from .instruction import Instruction, defines, dtype_of

_NAME = re.compile(r"v_(mfma|wmma)_(f32|f64|i32)_(16x16|32x32)x(\d+)_?(f16|bf16|f32|xf32|f64|i8|iu8|fp8|bf8)_?(\w*)")
_TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "xf32": np.float32, "f64": np.float64}
_FP8 = {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2}
_FP8_OF_GFX942 = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
_XF32_BITS = 0xFFFFE000


def _rows_of_result(processor: str, side: int, groups: int, is_f64: bool) -> Array:
    """By group of lanes and element."""
    group, element = np.ogrid[:groups, : side // groups]
    if processor == "gfx1100" or is_f64:
        return element * groups + group
    run = 8 if processor == "gfx1201" else 4
    return element // run * run * groups + group * run + element % run


@defines(_NAME.pattern)
def _multiply(instruction: Instruction) -> Step:
    instruction.expect(4)
    machine, name = instruction.machine, _NAME.fullmatch(instruction.name)
    assert name is not None
    if (name[1] == "mfma") != machine.is_cdna:
        raise Fault("illegal", f"{machine.processor} has no {name[1]} instructions")
    side, depth, total = int(name[3][:2]), int(name[4]), dtype_of(name[2])
    groups, copies = machine.lanes // side, machine.processor == "gfx1100"
    if name[5] == "iu8":
        dtypes = [np.dtype("i1" if signed else "u1") for signed in instruction.numbers("neg_lo")[:2]]
    else:
        known = _TYPES | {"i8": np.int8} | (_FP8_OF_GFX942 if machine.processor == "gfx942" else _FP8)
        dtypes = [np.dtype(known[type]) for type in (name[5], name[6] if name[6] in _FP8 else name[5])]
    rows = _rows_of_result(machine.processor, side, groups, name[2] == "f64")
    words = depth // (1 if copies else groups) * dtypes[0].itemsize // 4
    sizes = [side // groups * total.itemsize // 4, words, words, side // groups * total.itemsize // 4]
    slots = [instruction.slots(operand) for operand in instruction.operands]
    if any(len(own) not in (0, size) for own, size in zip(slots, sizes, strict=True)):
        raise instruction.unsupported(f"{instruction.name} on operands of these sizes")

    def constant(operand: str, type: str, count: int) -> Array:
        words = instruction.filled(instruction.constant(operand, type), type).view(np.uint32)
        return np.resize(words, (machine.space.width, count))

    types = [name[2], *["f64" if name[5] == "f64" else "f16" if name[5] == "f16" else "b32"] * 2, name[2]]
    constants = [None if slots[at] else constant(instruction.operands[at], types[at], sizes[at]) for at in range(4)]

    def read(block: Block, lanes: Lanes, at: int, dtype: np.dtype) -> Array:
        """By wave, group, lane and element."""
        words = constants[at]
        if words is None:
            words = np.array([block.registers[slot] for slot in slots[at]]).T
        words = np.ascontiguousarray(words[lanes.index])
        if name[5] == "xf32" and at < 3:
            words = words & _XF32_BITS
        return words.view(dtype).astype(np.float64).reshape(len(lanes.warp_list), groups, side, -1)

    def run(block: Block, lanes: Lanes) -> None:
        a, b = read(block, lanes, 1, dtypes[0]), read(block, lanes, 2, dtypes[1])
        if copies:  # each half of the wave works from its own copy
            products = (b @ a.swapaxes(2, 3))[:, np.arange(groups)[:, None], :, rows].transpose(2, 0, 3, 1)
        else:
            a, b = (x.swapaxes(1, 2).reshape(len(x), side, depth) for x in (a, b))
            products = (b @ a.swapaxes(1, 2))[:, :, rows].swapaxes(1, 2)
        exact = products + read(block, lanes, 3, total)
        result = np.ascontiguousarray((exact.astype(np.int64) if total.kind == "i" else exact).astype(total))
        block.scatter_all(slots[0], result.view(np.uint32).reshape(lanes.count, -1).T.copy(), lanes)

    return run
