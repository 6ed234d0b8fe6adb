"""The scalar unit's arithmetic. It ignores EXEC, and most of it sets the condition code SCC."""

import re
from collections.abc import Callable

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes, where
from ..engine.program import Step
from . import operations
from .instruction import Instruction, defines, dtype_of
from .machine import SCC
from .operations import COMPARISONS, Function, Operation

#: From the result and the sources to SCC.
Condition = Callable[..., Array]

_SCALAR: dict[str, tuple[Operation, Condition | None]] = {}
_LOGIC: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
    **dict.fromkeys(("andn1", "and_not0"), lambda a, b: ~a & b),
    **dict.fromkeys(("orn1", "or_not0"), lambda a, b: ~a | b),
}


def _define(names: str, types: str, signature: str, function: Function, condition: Condition | None = None) -> None:
    """As `operations.define`. A source of type "scc" is implicit."""
    for type in types.split():
        result, *sources = (type if each == "t" else each for each in signature.split())
        _SCALAR.update(
            {f"s_{name}_{type}": (Operation(result, sources, function), condition) for name in names.split()}
        )


def _nonzero(result: Array, *sources: Array) -> Array:
    return result != 0


def _exact(name: str, types: str, signature: str, function: Function) -> None:
    """SCC tells whether the result is not the exact one: a carry, a borrow or an overflow."""

    def overflowed(result: Array, *sources: Array) -> Array:
        return function(*(x.astype(np.int64) for x in sources)) != result

    _define(name, types, signature, function, overflowed)


def _position(amount: Array, x: Array) -> Array:
    return (amount & 8 * x.itemsize - 1).astype(x.dtype)


def _shift_and_add(amount: int) -> Function:
    return lambda a, b: (a << amount) + b


def _pack(low_shift: int, high_shift: int) -> Function:
    return lambda a, b: a >> low_shift & 0xFFFF | b >> high_shift << 16


for _name, _function in _LOGIC.items():
    _define(_name, "b32 b64", "t t t", _function, _nonzero)
_define("mov", "b32 b64", "t t", lambda x: x)
_define("not", "b32 b64", "t t", np.invert, _nonzero)
_define("cselect", "b32 b64", "t t t scc", lambda a, b, scc: where(scc != 0, a, b))
_exact("add add_co", "i32 u32", "t t t", np.add)
_exact("sub sub_co", "i32 u32", "t t t", np.subtract)
_exact("addc add_co_ci", "u32", "t t t scc", lambda a, b, carry: a + b + carry)
_exact("subb sub_co_ci", "u32", "t t t scc", lambda a, b, borrow: a - b - borrow)
for _amount in (1, 2, 3, 4):
    _exact(f"lshl{_amount}_add", "u32", "t t t", _shift_and_add(_amount))
_define("add_nc", "u64", "t t t", np.add)
_define("sub_nc", "u64", "t t t", np.subtract)
_define("mul", "i32 u64", "t t t", np.multiply)
_define("mul_hi", "i32 u32", "t t t", operations.OPERATIONS["mul_hi_i32"].function)
_define("min", "i32 u32", "t t t", np.minimum, lambda _, a, b: a < b)
_define("max", "i32 u32", "t t t", np.maximum, lambda _, a, b: a >= b)
_define("abs", "i32", "t t", np.abs, _nonzero)
_define("absdiff", "i32", "t t t", lambda a, b: np.abs(a - b), _nonzero)
_define("lshl", "b32 b64", "t t u32", lambda x, amount: x << _position(amount, x), _nonzero)
_define("lshr", "b32 b64", "t t u32", lambda x, amount: x >> _position(amount, x), _nonzero)
_define("ashr", "i32 i64", "t t u32", lambda x, amount: x >> _position(amount, x), _nonzero)
_define(
    "bfe",
    "i32 u32 i64 u64",
    "t t u32",
    lambda x, field: operations.bit_field(x, _position(field, x), field >> 16 & 127),
    _nonzero,
)
_define("bfm", "b32", "t t t", operations.OPERATIONS["bfm_b32"].function)
_define("bfm", "b64", "t t t", lambda width, first: operations.ones(width & 63, width) << (first & 63))
_define("flbit_i32 cls_i32", "i64", "i32 t", lambda x: operations.leading_zeros(x ^ x >> 63))
_define("brev", "b32 b64", "t t", operations.reverse_bits)
_define("bcnt1_i32", "b32 b64", "u32 t", operations.count_ones, _nonzero)
_define("bcnt0_i32", "b32 b64", "u32 t", lambda x: operations.count_ones(~x), _nonzero)
_define("ff1_i32 ctz_i32", "b32 b64", "i32 t", operations.trailing_zeros)
_define("flbit_i32 clz_i32", "b32 b64 u32 u64", "i32 t", operations.leading_zeros)
_define("flbit cls", "i32", "t t", operations.OPERATIONS["cls_i32"].function)
_define("sext_i32", "i8", "i32 i32", lambda x: x << 24 >> 24)
_define("sext_i32", "i16", "i32 i32", lambda x: x << 16 >> 16)
_define("bitset0", "b32 b64", "t u32 t", lambda at, x: x & ~(np.ones_like(x) << _position(at, x)))
_define("bitset1", "b32 b64", "t u32 t", lambda at, x: x | np.ones_like(x) << _position(at, x))
for _name, _shifts in {"ll": (0, 0), "lh": (0, 16), "hl": (16, 0), "hh": (16, 16)}.items():
    _define(f"pack_{_name}_b32", "b16", "b32 b32 b32", _pack(*_shifts))


def _immediate(operand: str, signed: bool) -> str:
    number = int(operand, 0) & 0xFFFF
    return str(number - (number >> 15 << 16) if signed else number)


@defines(r"s_(cmpk?_[a-z]+_[iuf]\d+|bitcmp[01]_b\d+)")
def _compare(instruction: Instruction) -> Step:
    instruction.expect(2)
    (_, kind, *_, type), (a, b) = instruction.name.split("_"), instruction.operands
    left = instruction.reader(a, type)
    if kind.startswith("bitcmp"):
        right, wanted = instruction.reader(b, "u32"), int(kind[-1])
        test: Function = lambda x, at: x >> _position(at, x) & 1 == wanted  # noqa: E731
    else:
        right = instruction.reader(_immediate(b, type[0] == "i") if kind == "cmpk" else b, type)
        test = COMPARISONS[instruction.name.split("_")[2]]

    def run(block: Block, lanes: Lanes) -> None:
        block.write(SCC, test(left(block.registers), right(block.registers)).astype(np.uint32), lanes)

    return run


@defines(r"s_\w+_saveexec_b(32|64)")
def _save_exec(instruction: Instruction) -> Step:
    instruction.expect(2)
    name, type = instruction.name[2:].split("_saveexec_")
    function, mask = _LOGIC[name], "exec" if type == "b64" else "exec_lo"
    source, old = instruction.readers([instruction.operands[1], mask], [type, type])
    save, change = instruction.writer(instruction.operands[0]), instruction.writer(mask)

    def run(block: Block, lanes: Lanes) -> None:
        before = old(block.registers)
        after = function(source(block.registers), before)
        save(block, before, lanes)
        change(block, after, lanes)
        block.write(SCC, (after != 0).astype(np.uint32), lanes)

    return run


@defines(r"(s|v_s)_\w+", fallback=True)
def _arithmetic(instruction: Instruction) -> Step:
    name, (target, *operands) = instruction.name, instruction.operands or [""]
    if short := re.fullmatch(r"s_(mov|add|mul)k(_co)?_i32", name):
        name = "s_mov_b32" if short[1] == "mov" else f"s_{short[1]}_i32"
        operands = [target] * (short[1] != "mov") + [_immediate(operands[0], signed=True)]
    stem = name.removeprefix("v_").removeprefix("s_")
    operation, condition = _SCALAR.get(name) or (operations.operation_named(stem) if "_f" in name else None, None)
    if operation is None:
        raise instruction.unsupported()
    operands += [target] * (stem.startswith("bitset") or operations.accumulates(stem))
    operands += ["scc"] * ("scc" in operation.sources)
    readers = instruction.readers(operands, [type.replace("scc", "u32") for type in operation.sources])
    write, function, dtype = instruction.writer(target), operation.function, dtype_of(operation.result)

    def run(block: Block, lanes: Lanes) -> None:
        sources = [read(block.registers) for read in readers]
        result = function(*sources).astype(dtype, copy=False)
        write(block, result, lanes)
        if condition:
            block.write(SCC, condition(result, *sources).astype(np.uint32), lanes)

    return run
