"""mov, cvt and cvta."""

import time
from collections.abc import Callable

import numpy as np

from ..engine.block import Block
from ..engine.exact import by_fractions, odd_from_integers
from ..engine.lanes import Array, Lanes
from ..engine.program import Step
from ..errors import Fault
from .floating import clamp_negative, clamp_to_unit
from .instruction import Instruction, defines
from .rounding import MODES, TO_INTEGER, flush, narrow, widen
from .special import CLOCK_REGISTERS
from .symbols import LOCAL_WINDOW, SHARED_WINDOW, WINDOW_SHIFT
from .types import BF16, F16, F32, F64, PRED, TYPES, Type, as_float32

Conversion = Callable[[Array], Array]

_WINDOWS = {"shared": SHARED_WINDOW, "shared::cluster": SHARED_WINDOW, "local": LOCAL_WINDOW}


@defines("mov")
def _move(instruction: Instruction) -> Step:
    instruction.expect(2)
    type = instruction.type()
    targets, sources = (instruction.vector(operand) for operand in instruction.operands)
    if len(targets) > 1 or len(sources) > 1:
        return _repack(instruction, type, targets, sources)
    if sources[0] in CLOCK_REGISTERS:
        write = instruction.writer(targets, type)
        return lambda block, lanes: write(block, np.full(block.space.width, time.time_ns()).astype(type.raw), lanes)
    if sources[0][0] == "!":
        return instruction.compute(lambda a: a, type, [type])
    source, target = instruction.source(sources, type), instruction.destination(targets, type)
    instruction.is_copy = True
    return lambda block, lanes: block.write(target, block.registers[source], lanes)


def _repack(instruction: Instruction, type: Type, targets: tuple[str, ...], sources: tuple[str, ...]) -> Step:
    """Joins registers into a wider one, or splits one. The first is the least significant."""
    parts = max(len(targets), len(sources))
    part = TYPES.get(f"b{type.bits // parts}")
    if part is None or min(len(targets), len(sources)) > 1:
        raise Fault("syntax", f"a .{type.name} cannot be made of {parts} parts")
    if len(sources) > 1:
        readers, write = [instruction.reader(name, part) for name in sources], instruction.writer(targets, type)
        return lambda block, lanes: write(block, np.array([r(block.registers) for r in readers]).T.ravel(), lanes)
    read, writers = instruction.reader(sources, type), [instruction.writer(name, part) for name in targets]

    def split(block: Block, lanes: Lanes) -> None:
        for write, values in zip(
            writers, read(block.registers).view(part.raw).reshape(-1, parts).T.copy(), strict=True
        ):
            write(block, values, lanes)

    return split


@defines("cvta")
def _convert_address(instruction: Instruction) -> Step:
    inward, window, type = instruction.take("to"), _WINDOWS.get(instruction.space(), 0), instruction.type()
    if window and type.bits < 64:
        raise Fault("unsupported", "32-bit generic addresses are not simulated")
    return instruction.compute(lambda a: a - window if inward else a + window, type, [type])


@defines("isspacep")
def _is_in_space(instruction: Instruction) -> Step:
    window = _WINDOWS.get(instruction.space(), 0) >> WINDOW_SHIFT
    return instruction.compute(lambda a: a >> WINDOW_SHIFT == window, PRED, [TYPES["b64"]])


def _between_integers(instruction: Instruction, result: Type, source: Type) -> Conversion:
    if not instruction.take("sat"):
        return lambda a: a.astype(result.dtype)
    wanted, held = np.iinfo(result.dtype), np.iinfo(source.dtype)
    return lambda a: np.clip(a, max(wanted.min, held.min), min(wanted.max, held.max)).astype(result.dtype)


def _float_to_integer(instruction: Instruction, result: Type, source: Type) -> Conversion:
    to_integer = TO_INTEGER[instruction.need("rni", "rzi", "rmi", "rpi")[:2]]
    flushes, info = instruction.take("ftz"), np.iinfo(result.dtype)
    instruction.ignore("sat")  # it always saturates
    of_nan = np.array((source is F64 or result.bits == 64) << result.bits - 1, result.raw).view(result.dtype)
    greatest = np.array(info.max, result.dtype)

    def convert(a: Array) -> Array:
        whole = to_integer(flush(widen(a, source), source) if flushes else widen(a, source))
        clamped = np.where(whole >= float(info.max), greatest, np.maximum(whole, float(info.min)).astype(result.dtype))
        return np.where(np.isnan(whole), of_nan, clamped)

    return convert


def _to_float(instruction: Instruction, result: Type, source: Type) -> Conversion:
    mode, integral = instruction.take(*MODES, "rna") or "rn", instruction.take("rni", "rzi", "rmi", "rpi")
    flushes, finite = instruction.take("ftz"), bool(instruction.take("satfinite"))
    clamp = {"sat": clamp_to_unit, "relu": clamp_negative, None: None}[instruction.take("sat", "relu")]
    if mode == "rn" and not (integral or flushes or finite or clamp):
        if source is F32 and result.element in (F16, BF16):
            return lambda a: a.astype(result.dtype)
        if source in (F16, BF16) and result is F32:
            return lambda a: as_float32(a, source)

    def convert(a: Array) -> Array:
        if result is F64 and source.bits == 64 and not source.is_float:
            nearest = a.astype(np.float64)
            return nearest if mode == "rn" else by_fractions(lambda x: x, mode, nearest, np.array(True), a)
        wide = widen(a, source) if source.is_float else odd_from_integers(a)
        wide = flush(wide, F32) if flushes and source is F32 else wide
        wide = TO_INTEGER[integral[:2]](wide) if integral else wide
        wide = clamp(wide) if clamp else wide
        rounded = wide if result is F64 else narrow(wide, result, mode, finite)
        return flush(rounded, F32) if flushes and result is F32 else rounded

    return convert


@defines("cvt")
def _convert(instruction: Instruction) -> Step:
    result, source = instruction.type(), instruction.type()
    if result.is_float:
        convert = _to_float(instruction, result, source)
    else:
        convert = (_float_to_integer if source.is_float else _between_integers)(instruction, result, source)
    if result.is_packed and not source.is_packed:
        return instruction.compute(lambda high, low: convert(np.array([low, high]).T.ravel()), result, [source, source])
    return instruction.compute(convert, result, [source], wider=True)
