"""Turns small integers into floats without converting, and takes them out of packed words on the way.

From 1024 on, the low bits of an f16 count in ones. So `(word >> 4) & 15` becomes a float by

    ((word & 0xF0) | bits_of(64.0)) - 64.0          from 64 on, bit 4 counts in ones

which is one logic instruction and one subtraction, for two elements at once, where a conversion takes four each.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.gpu.emit.threads import Threads, Tile
from tilewright.gpu.emit.words import Part, Recipe, on_vectors, parts
from tilewright.gpu.transform.unpacking import is_small_integer
from tilewright.llvm.emitter import Reg, bits_of, lanes_of
from tilewright.llvm.floats import narrow_code

LARGEST_ADDED = 127  # for the sum with a power of two to be exact in any float


class _Field(NamedTuple):
    """`(word >> shift) & mask`, where no field crosses from one byte to the next."""

    word: ir.Value
    shift: ir.Value | None
    mask: int


def is_by_bits(t: Threads, op: ir.Cast) -> bool:
    return op.to in t.arithmetic.native_floats and is_small_integer(op.x, op.to, t.axis_info.ranges)


def recipe_for(t: Threads, op: ir.Cast) -> tuple[Recipe, list[Tile]] | None:
    """A constant that is added to the integer joins the one that the float needs."""
    x, added = op.x, 0
    if isinstance(x.op, ir.Binary) and x.op.fn == "add" and x.dtype.bits >= 16:
        number = int(constant(x.op.b) or 0)
        x, added = (x.op.a, number) if 0 < abs(number) <= LARGEST_ADDED else (x, 0)
    if not is_by_bits(t, op):
        return None
    if t.arithmetic.pairs and (field := _field(t, x)):
        shifts = t.tiles[field.shift] if field.shift else dict.fromkeys(t.tiles[x], t.out.i32(0))
        places = {register: _place(t, t.tiles[field.word][register], shifts[register]) for register in t.tiles[x]}
        tiles = [{register: place[at] for register, place in places.items()} for at in (0, 1)]
        return functools.partial(_from_fields, t, op.to, field.mask, added), tiles
    return (on_vectors(functools.partial(_from_integers, t, op, added)), [t.tiles[x]]) if op.to.bits == 16 else None


def _field(t: Threads, x: ir.Value) -> _Field | None:
    while isinstance(x.op, ir.Cast) and x.op.x.dtype.is_int and x.dtype.bits > 1:
        x = x.op.x
    mask = constant(x.op.b) if isinstance(x.op, ir.Binary) and x.op.fn == "and" else None
    if x.op is None or mask not in (1, 3, 15) or not 8 <= x.dtype.bits <= 32:
        return None
    word, width = x.op.operands[0], int(mask or 0).bit_length()
    if isinstance(word.op, ir.Binary) and word.op.fn == "shr":
        low, high = t.axis_info.ranges.of(word.op.b)
        if low >= 0 and high + width <= x.dtype.bits and t.axis_info.divisor(word.op.b) >= width:
            return _Field(word.op.a, word.op.b, (1 << width) - 1)
    return _Field(word, None, (1 << width) - 1)


def _place(t: Threads, word: Reg, shift: Reg) -> tuple[Reg, Reg]:
    """The register that holds a field, and the number of its first bit there. Bytes stay as they were loaded."""
    shift = t.out.resize(shift, 32)
    if isinstance(word, Part) and lanes_of(word.whole.type) * bits_of(word.type) == 32:
        return t.out.bitcast(word.whole, "i32"), shift + word.at * bits_of(word.type)
    return t.out.resize(word, 32), shift


def _from_fields(t: Threads, to: ir.DType, mask: int, added: int, *elements: Sequence[Reg]) -> Reg:
    """All but the words is the same in each iteration of a loop, and mostly a constant."""
    out, lanes = t.out, len(elements) & 2
    words, starts = [word for word, _ in elements], [start for _, start in elements]
    if to.mantissa_bits < 8:  # it has no room for a whole byte
        words = [word >> (start & 7) for word, start in zip(words, starts, strict=True)]
        starts = [start & -8 for start in starts]
    if to.bits == 32:
        near, offsets = words[0] >> (starts[0] & 16), [starts[0] & 15]
    else:
        near = t.arithmetic.pick_bytes(words[0], words[-1], starts[0] >> 3 | (starts[-1] >> 3) + 4 << 8)
        offsets = [start & 7 for start in starts]
    masks = powers = out.i32(0)
    for half, offset in enumerate(offsets):
        exponent = out.i32(to.mantissa_bits + (1 << to.bits - to.mantissa_bits - 2) - 1) - offset
        masks |= out.i32(mask << 16 * half) << offset
        powers |= exponent << to.mantissa_bits + 16 * half
    biased, power = (
        out.bitcast(out.resize(bits, to.bits * len(offsets)), t.arithmetic.type(to, lanes))
        for bits in (t.arithmetic.merge_bits(near, masks, powers), powers)
    )
    return out.arith("fsub", biased, out.arith("fsub", power, t.arithmetic.constant(added, to, lanes)))


def _from_integers(t: Threads, op: ir.Cast, added: int, args: Sequence[Reg]) -> Reg:
    out, x, lowest = t.out, args[0], t.axis_info.ranges.of(op.x)[0]
    start, lanes, low = 1 << op.to.mantissa_bits, lanes_of(x.type), min(lowest, 0)
    bias = narrow_code(start, op.to) - low + added
    # Never `add <2 x i16>`: ptxas 13.0 can lose the constant of the instruction that it becomes.
    if lanes and lowest >= added:
        shifted = out.bitcast(out.resize(x, 16), "i32") + bias * 0x10001
    else:
        halves = [out.resize(each, 16, op.x.dtype.is_signed) + bias for each in (parts(x) if lanes else [x])]
        shifted = out.vector(halves) if lanes else halves[0]
    biased = out.bitcast(shifted, t.arithmetic.type(op.to, lanes))
    return out.arith("fsub", biased, t.arithmetic.constant(start - low, op.to, lanes))
