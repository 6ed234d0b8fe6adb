"""Floating-point arithmetic, in all widths and packed.

Results with a rounding mode are exact to the bit, apart from the payload of a NaN. The `.approx` instructions give
the correctly rounded value, which is within the error that the manual allows but not what the hardware gives.
"""

import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from ..engine.exact import by_fractions, fma64, odd_sum
from ..engine.lanes import Array
from ..engine.program import Step
from ..errors import Fault
from .instruction import Function, Instruction, defines
from .rounding import MODES, flush, limits, narrow, widen
from .types import F32, F64, PRED, TYPES, Type, as_float32


def _exact_root(x: Fraction) -> Fraction:
    """Exact, or else strictly between the same two floats as the root."""
    scale = 1 << 1200
    square = int(max(x, Fraction(0)) * scale * scale)
    root = math.isqrt(square)
    return Fraction(2 * root + (root * root != square), 2 * scale)


#: name -> inputs, the operation rounded to nearest by NumPy, and the exact one.
_ROUNDED: dict[str, tuple[int, Function, Callable[..., Fraction]]] = {
    "add": (2, np.add, operator.add),
    "sub": (2, np.subtract, operator.sub),
    "mul": (2, np.multiply, operator.mul),
    "div": (2, np.divide, lambda a, b: a / b if b else b),
    "rcp": (1, np.reciprocal, lambda a: 1 / a if a else a),
    "sqrt": (1, np.sqrt, _exact_root),
    "fma": (3, fma64, lambda a, b, c: a * b + c),
}

_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def comparable(type: Type, flushes: bool) -> Callable[[Array], Array]:
    """Brings values to a type that NumPy computes in natively."""
    if flushes:
        return lambda x: flush(widen(x, type), type)
    return (lambda x: as_float32(x, type)) if type.dtype.itemsize < 4 else (lambda x: x)


def _fma32(a: Array, b: Array, c: Array) -> Array:
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    if (total.view(np.int64) & 0x1FFFFFFF == 0x10000000).any():  # halfway: rounding twice could differ
        total = odd_sum(product, c.astype(np.float64))
    return total.astype(np.float32)


def _rounded(name: str, type: Type, mode: str) -> Function:
    _, nearest, exact = _ROUNDED[name]
    if mode == "rn" and type.dtype.itemsize >= 4:
        return _fma32 if name == "fma" and type is not F64 else nearest
    if type is F64:
        # Rounding down, a sum that cancels is -0: the negation of what the negated sum gives.
        mirrored: dict[str, Function] = {
            "add": lambda a, b: -(-a - b),
            "sub": lambda a, b: -(b - a),
            "fma": lambda a, b, c: -fma64(-a, b, -c),
        }
        estimate = mirrored.get(name, nearest) if mode == "rm" else nearest
        return lambda *inputs: by_fractions(exact, mode, estimate(*inputs), np.array(True), *inputs)
    # Products of narrow floats are exact in float64, and their quotients and roots are never nearly exact.
    sums: dict[str, Function] = {
        "add": lambda a, b: odd_sum(a, b, mode),
        "sub": lambda a, b: odd_sum(a, -b, mode),
        "fma": lambda a, b, c: odd_sum(a * b, c, mode),
    }
    wide = sums.get(name, nearest)
    return lambda *inputs: narrow(wide(*[widen(x, type) for x in inputs]), type, mode)


def clamp_to_unit(values: Array) -> Array:
    return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)


def clamp_negative(values: Array) -> Array:
    return np.where(values <= 0, 0, values).astype(values.dtype)


def _finish(instruction: Instruction, function: Function, type: Type, inputs: int) -> Step:
    """Applies the modifiers that most of these instructions share."""
    instruction.ignore("noftz")
    flushes = instruction.take("ftz")
    clamp = {"sat": clamp_to_unit, "relu": clamp_negative, None: None}[instruction.take("sat", "relu")]

    def modified(*values: Array) -> Array:
        result = flush(function(*[flush(x, type) for x in values]), type) if flushes else function(*values)
        return clamp(result) if clamp else result

    final = modified if flushes or clamp else function
    if type is F32 and instruction.name in ("add", "sub", "fma") and (name := instruction.take("f16", "bf16")):
        half = TYPES[name]  # mixed precision: every input but the last is narrow
        sources = [half] * (inputs - 1) + [type]
        return instruction.compute(lambda *x: final(*[as_float32(a, half) for a in x[:-1]], x[-1]), type, sources)
    return instruction.compute(final, type, [type] * inputs)


@defines(*_ROUNDED, "mad", floats=True)
def _arithmetic(instruction: Instruction) -> Step:
    name, type = "fma" if instruction.name == "mad" else instruction.name, instruction.type()
    approximate = instruction.take("approx", "full")
    function = _rounded(name, type, instruction.take(*MODES) or "rn")
    if name == "div" and approximate == "approx":  # multiplies by a reciprocal, which underflows
        return _finish(instruction, lambda a, b: np.where(np.abs(b) > 2.0**126, a * (b * 0), a / b), type, 2)
    return _finish(instruction, function, type, _ROUNDED[name][0])


@defines(*_APPROXIMATE, floats=True)
def _approximation(instruction: Instruction) -> Step:
    instruction.need("approx")
    function, type = _APPROXIMATE[instruction.name], instruction.type()
    return _finish(instruction, lambda x: narrow(function(widen(x, type)), type), type, 1)


def extremum(a: Array, b: Array, greatest: bool, keeps_nan: bool) -> Array:
    """Zeros count as -0 < +0. A NaN loses to a number unless `keeps_nan`."""
    choose = (np.maximum if greatest else np.minimum) if keeps_nan else (np.fmax if greatest else np.fmin)
    result: Array = choose(a, b)
    if result.all():
        return result
    return np.where(a == b, np.where(np.signbit(a) == greatest, b, a), result)


@defines("min", "max", floats=True)
def _min_max(instruction: Instruction) -> Step:
    type, greatest, keeps_nan = instruction.type(), instruction.name == "max", bool(instruction.take("NaN"))
    prepare = comparable(type, False)

    def function(first: Array, *others: Array) -> Array:
        result = prepare(first)
        for other in others:
            result = extremum(result, prepare(other), greatest, keeps_nan)
        return result.astype(type.dtype, copy=False)

    instruction.expect(3, 4)
    return _finish(instruction, function, type, len(instruction.operands) - 1)


@defines("abs", "neg", floats=True)
def _sign(instruction: Instruction) -> Step:
    return _finish(instruction, np.abs if instruction.name == "abs" else np.negative, instruction.type(), 1)


@defines("copysign")
def _copysign(instruction: Instruction) -> Step:
    type = instruction.type()
    return instruction.compute(lambda sign, magnitude: np.copysign(magnitude, sign), type, [type, type])


@defines("testp")
def _testp(instruction: Instruction) -> Step:
    type = instruction.type()
    if type not in (F32, F64):
        raise Fault("illegal", f"testp does not take .{type.name}")
    tiny = 2.0 ** limits(type)[1]
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= tiny) | (x == 0)),
        "subnormal": lambda x: (np.abs(x) < tiny) & (x != 0),
    }
    return instruction.compute(tests[instruction.need(*tests)], PRED, [type])
