"""The ops that make, combine and rearrange elements within each thread, and the rearrangements that cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.gpu.emit.shared import in_order, write_shared
from tilewright.gpu.emit.threads import Threads, Tile, lowers
from tilewright.gpu.emit.words import Part, from_words, join, parts, word_types
from tilewright.gpu.indexing import to_source
from tilewright.gpu.layout import Layout, axes_of
from tilewright.gpu.shared_layout import WIDEST
from tilewright.llvm.emitter import Reg, lanes_of
from tilewright.llvm.floats import narrow_code


@lowers(ir.Const)
def _const(t: Threads, op: ir.Const) -> None:
    t.tiles[op.result] = dict.fromkeys(t.layout(op.result).registers, t.arithmetic.constant(op.value, op.result.dtype))


@lowers(ir.Arange)
def _arange(t: Threads, op: ir.Arange) -> None:
    layout = t.layout(op.result)
    own = t.coordinate(layout, 0)
    t.tiles[op.result] = {register: own + register for register in layout.registers}


@lowers(ir.ProgramId, ir.NumPrograms)
def _program(t: Threads, op: ir.ProgramId | ir.NumPrograms) -> None:
    t.tiles[op.result] = {0: (t.program_ids if isinstance(op, ir.ProgramId) else t.program_counts)[op.axis]}


@lowers(ir.Hint)
def _hint(t: Threads, op: ir.Hint) -> None:
    t.tiles[op.result] = t.tiles[op.x]


@lowers(ir.Unary, ir.Binary, ir.Fma, ir.Compare, ir.Select, ir.Cast, ir.Bitcast, ir.AddPtr)
def _elementwise(t: Threads, op: ir.Elementwise) -> None:
    operands, layout = [t.tiles[x] for x in op.operands], t.layout(op.result)
    apply: Callable[[Any, Sequence[Reg]], Reg] = t.arithmetic.apply
    if isinstance(op, ir.Binary) and op.fn in ("div", "rem") and op.a.dtype.is_signed:
        is_unsigned = min(t.runs.ranges.of(op.a)[0], t.runs.ranges.of(op.b)[0]) >= 0
        apply = functools.partial(_divide_unsigned, t) if is_unsigned else apply  # which is much cheaper
    if isinstance(op, ir.Binary) and op.fn in ("min", "max") and all(_is_needlessly_wide(t, x) for x in op.operands):
        apply = functools.partial(_in_one_word, t)
    if isinstance(op, ir.Cast) and _is_small_integer(t, op):
        added = 0
        if isinstance(source := op.x.op, ir.Binary) and source.fn == "add" and op.x.dtype.bits >= 16:
            added = int(constant(source.b) or 0)
            added *= abs(added) < 1024  # it joins the constant that the conversion adds
            operands = [t.tiles[source.a]] if added else operands
        apply = functools.partial(_small_integer_to_float, t, added)
    result = t.tiles[op.result] = {}
    if partner := _pairing(t, op, layout, operands[0]):
        for register in layout.registers:
            if register & partner and register ^ partner in operands[0]:
                pair = register ^ partner, register
                both = apply(op, [join(t.out, [tile[pair[0]], tile[pair[1]]]) for tile in operands])
                result.update(zip(pair, parts(both), strict=True))
    repeats = _repeating_bits(t, op.result, layout)
    for register in layout.registers:
        if register not in result:
            result[register] = result.get(register & ~repeats) or apply(op, [tile[register] for tile in operands])


def _repeating_bits(t: Threads, value: ir.Value, layout: Layout) -> int:
    """The index bits that do not change an element, as the low ones of `i // 64` or of `i < 4096` do not."""
    axes = layout.axes
    runs = zip(t.runs.of(value), axes.extents, axes.shifts, strict=False)
    return sum(min(run.constancy, extent) - 1 << shift for run, extent, shift in runs)


def _divide_unsigned(t: Threads, op: ir.Binary, args: Sequence[Reg]) -> Reg:
    return t.arithmetic.divide(op.fn, ir.integer_type(op.a.dtype.bits, signed=False), *args)


def _is_needlessly_wide(t: Threads, value: ir.Value) -> bool:
    """Bounds are worked out in 64 bits so that they cannot wrap, though they seldom could."""
    return value.element is ir.i64 and max(map(abs, t.runs.ranges.of(value))) <= ir.i32.highest


def _in_one_word(t: Threads, op: ir.Binary, args: Sequence[Reg]) -> Reg:
    return t.out.resize(t.arithmetic.binary(op.fn, ir.i32, *(t.out.resize(x, 32) for x in args)), 64, signed=True)


def _is_small_integer(t: Threads, op: ir.Cast) -> bool:
    if not op.x.dtype.is_int or op.to.bits != 16 or op.to not in t.arithmetic.native_floats or op.x.dtype.is_bool:
        return False
    low, high = t.runs.ranges.of(op.x)
    return low >= -(1 << op.to.mantissa_bits) and high - min(low, 0) < 1 << op.to.mantissa_bits


def _small_integer_to_float(t: Threads, added: int, op: ir.Cast, args: Sequence[Reg]) -> Reg:
    """From 2**mantissa_bits on, a float's low bits count in ones. That is several times faster than converting."""
    out, x, lowest = t.out, args[0], t.runs.ranges.of(op.x)[0]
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


def _pairing(t: Threads, op: ir.Elementwise, layout: Layout, first: Tile) -> int:
    """The register bit along which `op` is better done two elements at a time, or zero."""
    if not t.arithmetic.pairs or not layout.register_mask:
        return 0
    if isinstance(op, ir.Cast):
        floats = op.x.dtype.is_float and op.to.is_float
        gains = (
            floats and op.rounding == "rtne" and (op.x.dtype.bits, op.to.bits) in ((32, 16), (32, 8), (8, 16), (8, 32))
        )
        gains |= _is_small_integer(t, op)
    else:
        gains = isinstance(op, ir.Binary | ir.Fma) and op.result.element in (ir.f16, ir.bf16)
    if not gains:
        return 0
    if isinstance(head := first[0], Part):
        for register, reg in first.items():
            if (
                isinstance(reg, Part)
                and reg.whole is head.whole
                and reg.at == head.at + 1
                and register.bit_count() == 1
            ):
                return register
    return layout.register_mask & -layout.register_mask


@lowers(ir.InlineAsm)
def _inline_asm(t: Threads, op: ir.InlineAsm) -> None:
    registers = t.layout(op.results[0]).registers
    results: list[Tile] = [{} for _ in op.results]
    for at in range(0, len(registers), op.pack):
        group = registers[at : at + op.pack]
        filled = group + group[-1:] * (op.pack - len(group))
        made = t.gpu.inline_asm(op, [[t.tiles[arg][register] for register in filled] for arg in op.args])
        for tile, elements in zip(results, made, strict=True):
            tile.update(zip(group, elements, strict=False))
    t.tiles.update(zip(op.results, results, strict=True))


@lowers(ir.ExternCall)
def _extern_call(t: Threads, op: ir.ExternCall) -> None:
    registers = t.layout(op.result).registers
    t.tiles[op.result] = {r: t.gpu.extern_call(op, [t.tiles[arg][r] for arg in op.args]) for r in registers}


@lowers(ir.Broadcast, ir.Permute, ir.Reshape, ir.Slice, ir.Concat, ir.Gather)
def _rearrange(t: Threads, op: ir.Op) -> None:
    backwards, layout, source = to_source(op), t.layout(op.result), t.tiles[op.operands[0]]
    if backwards is None:
        t.tiles[op.result] = _through_shared(t, op, layout)
    elif isinstance(op, ir.Concat):
        second, bit = t.tiles[op.b], op.a.shape[op.axis] << layout.axes.shifts[op.axis]
        in_second = t.out.icmp("ne", t.thread & sum(1 << at for at, b in enumerate(layout.threads) if b == bit), 0)
        t.tiles[op.result] = {
            r: second[backwards(r)] if r & bit else t.out.select(in_second, second[backwards(r)], source[backwards(r)])
            for r in layout.registers
        }
    else:
        start = op.start << axes_of(op.x.shape).shifts[op.axis] if isinstance(op, ir.Slice) else 0
        t.tiles[op.result] = {register: source[backwards(register) + start] for register in layout.registers}


def _through_shared(t: Threads, op: ir.Op, layout: Layout) -> Tile:
    """Writes the sources out in order. Each thread then works out where its own elements come from."""
    sources = op.operands if isinstance(op, ir.Concat) else op.operands[:1]
    unit, start = op.result.element.size, t.address(t.scratch[op].buffer)
    second = max(axes_of(sources[0].shape).size * unit, WIDEST)
    for x, offset in zip(sources, (0, second), strict=False):
        write_shared(t, in_order(start + offset, t.layout(x), unit), t.layout(x), t.tiles[x])
    t.barrier()

    def offset_in(x: ir.Value, coordinates: list[Reg]) -> Reg:
        axes, index = axes_of(x.shape), t.out.i32(0)
        for coordinate, extent, shift in zip(coordinates, axes.extents, axes.shifts, strict=True):
            index |= (coordinate & extent - 1) << shift  # padding stays inside the buffer
        return index * unit

    result = {}
    for register in layout.registers:
        at = [t.coordinate(layout, axis) + own for axis, own in enumerate(layout.axes.coordinates(register))]
        if isinstance(op, ir.Gather):
            at[op.axis] = t.tiles[op.index][register]
        elif isinstance(op, ir.Slice):
            at[op.axis] = at[op.axis] * op.step + op.start
        elif isinstance(op, ir.Reshape):
            at = _unflattened(t, at, op.shape, op.x.shape)
        address = offset_in(sources[0], at)
        if isinstance(op, ir.Concat):
            at[op.axis] -= op.a.shape[op.axis]
            address = t.out.select(t.out.icmp("slt", at[op.axis], 0), address, offset_in(op.b, at) + second)
        result[register] = from_words(
            t.out, t.gpu.load_shared(start + address, 0, word_types(unit)), t.type(op.result)
        )[0]
    return result


def _unflattened(t: Threads, coordinates: list[Reg], shape: ir.Shape, other: ir.Shape) -> list[Reg]:
    """The coordinates in `other` of the element that has the same place in row-major order."""
    flat, found = t.out.i32(0), []
    for coordinate, extent in zip(coordinates, shape, strict=True):
        flat = flat * extent + coordinate
    for extent in reversed(other):
        found.append(t.out.arith("urem", flat, extent))
        flat = t.out.arith("udiv", flat, extent)
    return found[::-1]
