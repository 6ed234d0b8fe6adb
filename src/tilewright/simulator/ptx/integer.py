"""Integer arithmetic and logic."""

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes
from ..engine.program import Step
from .instruction import Function, Instruction, defines
from .types import B32, S32, TYPES, Type

LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_SIGN_BLIND: dict[str, Function] = {"add": np.add, "sub": np.subtract, **LOGIC}


def _doubled(type: Type) -> Type:
    return TYPES[f"{type.name[0]}{2 * type.bits}"]


def _saturate32(values: Array) -> Array:
    return np.clip(values, -(2**31), 2**31 - 1).astype(np.int32)


@defines(*_SIGN_BLIND, floats=False)
def _binary(instruction: Instruction) -> Step:
    type, function = instruction.type(), _SIGN_BLIND[instruction.name]
    if type is S32 and instruction.take("sat"):
        return instruction.compute(lambda a, b: _saturate32(function(a, b, dtype=np.int64)), type, [type, type])
    if instruction.name in ("add", "sub") and instruction.take("cc"):
        return _with_carry(instruction, type, carries_in=False, carries_out=True)
    type = type if type.is_packed else type.as_bits
    return instruction.compute(function, type, [type, type])


@defines("addc", "subc")
def _carry_in(instruction: Instruction) -> Step:
    return _with_carry(instruction, instruction.type(), carries_in=True, carries_out=bool(instruction.take("cc")))


def _with_carry(
    instruction: Instruction, type: Type, carries_in: bool, carries_out: bool, product: Function | None = None
) -> Step:
    """a + b or a - b, where a is the `product` of two operands if there is one."""
    instruction.expect(4 if product else 3)
    adds, flag = not instruction.name.startswith("sub"), instruction.symbols.carry_flag()
    readers = [instruction.reader(operand, type) for operand in instruction.operands[1:]]
    write = instruction.writer(instruction.operands[0], type)

    def run(block: Block, lanes: Lanes) -> None:
        *first, last = (read(block.registers) for read in readers)
        a, b = (product(*first) if product else first[0]).view(type.raw), last.view(type.raw)
        carry = block.registers[flag] & carries_in
        result = a + b + carry if adds else a - b - carry
        write(block, result, lanes)
        if carries_out:
            low, high = (result, a) if adds else (a, b)
            block.write(flag, (low < high) | (carry & (low == high)), lanes)

    return run


def _high_half(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (np.multiply(a, b, dtype=f"{a.dtype.kind}8") >> 8 * a.itemsize).astype(a.dtype)
    x, y, mask = a.view(np.uint64), b.view(np.uint64), 0xFFFFFFFF
    first = (x >> 32) * (y & mask) + ((x & mask) * (y & mask) >> 32)
    second = (x & mask) * (y >> 32) + (first & mask)
    high = (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@defines("mul", "mad", "madc", floats=False)
def _multiply(instruction: Instruction) -> Step:
    half, type = instruction.need("lo", "hi", "wide"), instruction.type()
    type = type.as_bits if half == "lo" else type
    result = _doubled(type) if half == "wide" else type
    products: dict[str, Function] = {
        "lo": np.multiply,
        "hi": _high_half,
        "wide": lambda a, b: np.multiply(a, b, dtype=result.dtype),
    }
    product = products[half]
    if instruction.name == "mul":
        return instruction.compute(product, result, [type, type])
    if (carries_out := bool(instruction.take("cc"))) or instruction.name == "madc":
        return _with_carry(instruction, type, instruction.name == "madc", carries_out, product)
    return instruction.compute(lambda a, b, c: product(a, b) + c, result, [type, type, result])


@defines("mul24", "mad24")
def _multiply24(instruction: Instruction) -> Step:
    shift, type = 16 * (instruction.need("lo", "hi") == "hi"), instruction.type()

    def function(a: Array, b: Array, c: Array | int = 0) -> Array:
        return (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=np.int64) >> shift).astype(type.dtype) + c

    return instruction.compute(function, type, [type] * (2 + (instruction.name == "mad24")))


@defines("div", "rem", floats=False)
def _divide(instruction: Instruction) -> Step:
    """Division by zero is not a fault on a GPU. It gives all ones."""
    type, wants_quotient = instruction.type(), instruction.name == "div"

    def function(a: Array, b: Array) -> Array:
        remainder = np.fmod(a, b)
        return np.where(b == 0, ~b, (a - remainder) // b if wants_quotient else remainder)

    return instruction.compute(function, type, [type, type])


@defines("min", "max", floats=False)
def _min_max(instruction: Instruction) -> Step:
    type, choose = instruction.type(), np.minimum if instruction.name == "min" else np.maximum
    function: Function = (lambda a, b: np.maximum(choose(a, b), 0)) if instruction.take("relu") else choose
    return instruction.compute(function, type, [type, type])


@defines("abs", "neg", "not", "cnot", floats=False)
def _unary(instruction: Instruction) -> Step:
    type = instruction.type()
    functions: dict[str, Function] = {
        "abs": np.abs,
        "neg": np.negative,
        "not": np.invert,
        "cnot": lambda a: (a == 0).astype(a.dtype),
    }
    return instruction.compute(functions[instruction.name], type, [type])


@defines("sad")
def _sum_of_difference(instruction: Instruction) -> Step:
    type = instruction.type()
    return instruction.compute(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, type, [type] * 3)


@defines("dp4a", "dp2a")
def _dot(instruction: Instruction) -> Step:
    a_kind, b_kind = instruction.type().dtype.kind, instruction.type().dtype.kind
    pairs = instruction.name == "dp2a"
    used = {"lo": slice(0, 2), "hi": slice(2, 4)}[instruction.need("lo", "hi")] if pairs else slice(None)

    def function(a: Array, b: Array, c: Array) -> Array:
        left, right = a.view(f"{a_kind}{1 + pairs}").reshape(len(a), -1), b.view(f"{b_kind}1").reshape(-1, 4)[:, used]
        return np.multiply(left, right, dtype=np.int64).sum(axis=1).astype(np.uint32) + c

    return instruction.compute(function, B32, [B32] * 3)
