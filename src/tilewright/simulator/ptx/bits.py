"""Shifts, bit fields, bit counts and permutations of bytes."""

import numpy as np

from ..engine.lanes import Array
from ..engine.program import Step
from .instruction import Function, Instruction, defines
from .types import B32, Type

#: The selectors of prmt's named modes, for each value of the low two bits of `c`.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@defines("shl", "shr")
def _shift(instruction: Instruction) -> Step:
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    type, shift = instruction.type(), np.left_shift if instruction.name == "shl" else np.right_shift
    if type.dtype == np.uint32:
        return instruction.compute(shift, type, [type, B32])
    return instruction.compute(lambda a, n: shift(a, np.minimum(n, type.bits).astype(type.dtype)), type, [type, B32])


def _concatenate(low: Array, high: Array) -> Array:
    return high.astype(np.uint64) << 32 | low


@defines("shf")
def _funnel_shift(instruction: Instruction) -> Step:
    left, clamps = instruction.need("l", "r") == "l", instruction.need("clamp", "wrap") == "clamp"

    def function(a: Array, b: Array, amount: Array) -> Array:
        amount = np.minimum(amount, 32) if clamps else amount & 31
        return (_concatenate(a, b) >> (32 - amount if left else amount)).astype(np.uint32)

    return instruction.compute(function, instruction.type(), [B32] * 3)


def _low_bits(count: Array, type: Type) -> Array:
    return ~(~type.raw.type(0) << count.astype(type.raw))


@defines("bfe")
def _extract_field(instruction: Instruction) -> Step:
    type = instruction.type()

    def function(a: Array, start: Array, length: Array) -> Array:
        shifted = (a >> (start & 0xFF).astype(type.dtype)).view(type.raw)
        mask = _low_bits(length & 0xFF, type)
        negative = type.is_signed and shifted & (mask ^ mask >> 1) != 0
        return np.where(negative, shifted | ~mask, shifted & mask)

    return instruction.compute(function, type, [type, B32, B32])


@defines("bfi")
def _insert_field(instruction: Instruction) -> Step:
    type = instruction.type()

    def function(field: Array, into: Array, start: Array, length: Array) -> Array:
        start = (start & 0xFF).astype(type.raw)
        mask = _low_bits(length & 0xFF, type) << start
        return into & ~mask | field << start & mask

    return instruction.compute(function, type, [type, type, B32, B32])


@defines("bmsk")
def _bit_mask(instruction: Instruction) -> Step:
    limit = 31 if instruction.need("clamp", "wrap") == "wrap" else 0xFFFFFFFF
    return instruction.compute(lambda a, n: _low_bits(n & limit, B32) << (a & limit), instruction.type(), [B32, B32])


@defines("szext")
def _extend(instruction: Instruction) -> Step:
    wraps, type = instruction.need("clamp", "wrap") == "wrap", instruction.type()

    def function(a: Array, bits: Array) -> Array:
        unused = (32 - (bits & 31 if wraps else np.minimum(bits, 32))).view(type.dtype)
        return a << unused >> unused

    return instruction.compute(function, type, [type, B32])


def _bit_length(a: Array) -> Array:
    for shift in 1, 2, 4, 8, 16, 32:
        a = a | a >> shift
    return _population(a)


def _population(a: Array) -> Array:
    return np.unpackbits(a.view(np.uint8)).reshape(len(a), -1).sum(axis=1, dtype=np.uint32)


@defines("popc", "clz")
def _count_bits(instruction: Instruction) -> Step:
    type = instruction.type()
    function: Function = _population if instruction.name == "popc" else lambda a: type.bits - _bit_length(a)
    return instruction.compute(function, B32, [type])


@defines("bfind")
def _find_bit(instruction: Instruction) -> Step:
    as_shift, type = instruction.take("shiftamt"), instruction.type()

    def function(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a).view(type.raw))
        return np.where(length == 0, length - 1, type.bits - length if as_shift else length - 1)

    return instruction.compute(function, B32, [type])


@defines("brev")
def _reverse_bits(instruction: Instruction) -> Step:
    type = instruction.type()
    return instruction.compute(
        lambda a: np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little"), type, [type]
    )


@defines("lop3")
def _lookup_logic(instruction: Instruction) -> Step:
    instruction.expect(5)
    table = instruction.immediate(instruction.operands[4])

    def function(a: Array, b: Array, c: Array, _table: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return instruction.compute(function, instruction.type(), [B32] * 4)


@defines("prmt")
def _permute_bytes(instruction: Instruction) -> Step:
    type, mode = instruction.type(), instruction.take(*_PERMUTE_MODES)
    nibbles = np.array([0, 4, 8, 12], np.uint32)

    def function(a: Array, b: Array, c: Array) -> Array:
        selectors = (np.array(_PERMUTE_MODES[mode], np.uint32)[c & 3] if mode else c)[:, None] >> nibbles
        chosen = (_concatenate(a, b)[:, None] >> (selectors & 7) * 8).astype(np.int8)
        return np.where(selectors & 8, chosen >> 7, chosen).reshape(-1)

    return instruction.compute(function, type, [B32] * 3)
