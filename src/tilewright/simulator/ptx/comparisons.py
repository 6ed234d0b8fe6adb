"""Comparison and selection, of integers and of floats."""

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes, where
from ..engine.program import Step
from .floating import comparable
from .instruction import Function, Instruction, defines
from .integer import LOGIC
from .types import PRED, Type

_ORDERED = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_OF_FLOATS: dict[str, Function] = {
    **_ORDERED,
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": np.not_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_OF_INTEGERS: dict[str, Function] = {
    **_ORDERED,
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}


@defines("selp")
def _select(instruction: Instruction) -> Step:
    type = instruction.type()
    return instruction.compute(lambda a, b, condition: where(condition, a, b), type, [type, type, PRED])


@defines("slct")
def _select_by_sign(instruction: Instruction) -> Step:
    type, tested = instruction.type(), instruction.type()
    return instruction.compute(lambda a, b, c: where(c >= 0, a, b), type, [type, type, tested])


def _comparison(instruction: Instruction, type: Type) -> Function:
    if not type.is_float:
        return _OF_INTEGERS[instruction.need(*_OF_INTEGERS)]
    compare, prepare = _OF_FLOATS[instruction.need(*_OF_FLOATS)], comparable(type, bool(instruction.take("ftz")))
    return lambda a, b: compare(prepare(a), prepare(b))


@defines("setp")
def _set_predicate(instruction: Instruction) -> Step:
    type = instruction.type()
    compare, logic = _comparison(instruction, type), instruction.take(*LOGIC)
    first, second = instruction.pair(instruction.operands[0])
    if not logic and second == "_" and not type.is_packed:
        return instruction.compute(compare, PRED, [type, type])
    instruction.expect(4 if logic else 3)
    a, b = (instruction.reader(operand, type) for operand in instruction.operands[1:3])
    c = instruction.reader(instruction.operands[3], PRED) if logic else None
    writers = instruction.writer(first, PRED), instruction.writer(second, PRED)

    def run(block: Block, lanes: Lanes) -> None:
        outcome = compare(a(block.registers), b(block.registers))
        results = [outcome[0::2].copy(), outcome[1::2].copy()] if type.is_packed else [outcome, ~outcome]
        if logic and c:
            results = [LOGIC[logic](result, c(block.registers)) for result in results]
        for write, result in zip(writers, results, strict=True):
            write(block, result, lanes)

    return run


@defines("set")
def _set(instruction: Instruction) -> Step:
    result, type = instruction.type(), instruction.type()
    compare, logic = _comparison(instruction, type), instruction.take(*LOGIC)
    true = (
        np.array(1, result.dtype)
        if result.is_float
        else np.array(-1, np.int16 if type.is_packed else f"i{result.size}")
    )

    def function(a: Array, b: Array, c: Array | None = None) -> Array:
        outcome = compare(a, b)
        if logic and c is not None:
            outcome = LOGIC[logic](outcome, c.repeat(len(outcome) // len(c)))
        return np.where(outcome, true, np.zeros_like(true))

    return instruction.compute(function, result, [type, type, PRED] if logic else [type, type])
