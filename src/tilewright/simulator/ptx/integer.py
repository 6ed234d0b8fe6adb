"""Integer arithmetic, logic, bit manipulation, comparison and selection."""

from collections.abc import Callable

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes, where
from ..engine.program import Step
from .floating import COMPARISONS, comparable
from .instruction import Instruction, defines
from .types import B32, B64, PRED, S32, TYPES, Type

Function = Callable[..., Array]

_LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_SIGN_BLIND: dict[str, Function] = {"add": np.add, "sub": np.subtract, **_LOGIC}
_INTEGER_COMPARISONS: dict[str, Function] = {
    **{name: COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}

#: The selectors of prmt's named modes, for each value of the low two bits of `c`.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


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
        return _INTEGER_COMPARISONS[instruction.need(*_INTEGER_COMPARISONS)]
    compare, prepare = COMPARISONS[instruction.need(*COMPARISONS)], comparable(type, bool(instruction.take("ftz")))
    return lambda a, b: compare(prepare(a), prepare(b))


@defines("setp")
def _set_predicate(instruction: Instruction) -> Step:
    type = instruction.type()
    compare, logic = _comparison(instruction, type), instruction.take(*_LOGIC)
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
            results = [_LOGIC[logic](result, c(block.registers)) for result in results]
        for write, result in zip(writers, results, strict=True):
            write(block, result, lanes)

    return run


@defines("set")
def _set(instruction: Instruction) -> Step:
    result, type = instruction.type(), instruction.type()
    compare, logic = _comparison(instruction, type), instruction.take(*_LOGIC)
    true = (
        np.array(1, result.dtype)
        if result.is_float
        else np.array(-1, np.int16 if type.is_packed else f"i{result.size}")
    )

    def function(a: Array, b: Array, c: Array | None = None) -> Array:
        outcome = compare(a, b)
        if logic and c is not None:
            outcome = _LOGIC[logic](outcome, c.repeat(len(outcome) // len(c)))
        return np.where(outcome, true, np.zeros_like(true))

    return instruction.compute(function, result, [type, type, PRED] if logic else [type, type])


@defines("createpolicy")
def _create_policy(instruction: Instruction) -> Step:
    """A cache policy is only a hint, so any value will do."""
    instruction.ignore("fractional", "range", "cvt", "global", "L2", "b64")
    instruction.take_prefixed("L2::")
    write = instruction.writer(instruction.operands[0], B64)
    return lambda block, lanes: write(block, np.zeros(block.space.width, np.uint64), lanes)
