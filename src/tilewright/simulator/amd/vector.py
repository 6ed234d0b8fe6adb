"""The vector unit's arithmetic, in all its encodings: plain, SDWA, DPP, packed and dual."""

from collections.abc import Callable

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes, where
from ..engine.program import Step
from .crossing import Crossing, crossing_of
from .instruction import Instruction, Reader, Writer, bits_as, defines, dtype_of
from .machine import enabled
from .operations import COMPARISONS, Function, Operation, accumulates, fma, integer_dot, is_of_class, operation_named

_HIGH_HALF, _LOW_HALF = (16, 16), (0, 16)

#: Given the enabled lanes, gives the values and the lanes that take them.
Compute = Callable[[Block, Lanes], tuple[Array, Lanes]]


class _Sources:
    """Reads an instruction's sources, with the parts of registers and the lanes that its modifiers choose."""

    def __init__(self, instruction: Instruction, operands: list[str], types: list[str]) -> None:
        halves = instruction.numbers("op_sel")
        self.writes_high_half = bool(halves[min(len(operands), 3)])
        self.crossing: Crossing | None = crossing_of(instruction)
        instruction.expect(len(instruction.operands) + len(types) - len(operands))
        self.readers = [
            instruction.mask_reader(operand)
            if type == "mask"
            else instruction.reader(operand, type, _HIGH_HALF if high else instruction.field(f"src{at}_sel"))
            for at, (operand, type, high) in enumerate(zip(operands, types, halves, strict=False))
        ]

    def read(self, block: Block, active: Lanes) -> tuple[list[Array], Lanes]:
        values = [read(block.registers) for read in self.readers]
        if self.crossing:
            values[0], active = self.crossing(values[0], active)
        return values, active


def _destination(instruction: Instruction, type: str, sources: _Sources) -> Writer:
    operand, field, unused = instruction.operands[0], instruction.field("dst_sel"), instruction.take("dst_unused")
    if field and unused != "UNUSED_PRESERVE":
        if unused != "UNUSED_PAD":
            raise instruction.unsupported(unused)
        write, (first, width) = instruction.writer(operand), field
        return lambda block, x, lanes: write(block, (bits_as(x, "u").astype("u4") & 2**width - 1) << first, lanes)
    if not field and type[1:] == "16":
        # CDNA clears the upper half, but for the instructions of three sources that came with op_sel.
        is_modern = len(instruction.operands) == 4 and not any(x in instruction.name for x in ("legacy", "ak_", "mk_"))
        keeps = is_modern or not instruction.machine.is_cdna
        field = _HIGH_HALF if sources.writes_high_half else _LOW_HALF if keeps else None
    return instruction.writer(operand, field)


def _clamped(instruction: Instruction, function: Function, type: str) -> Function:
    if not instruction.take("clamp"):
        return function
    if type[0] == "f":
        return lambda *sources: np.fmin(np.fmax(function(*sources), 0), 1)
    limits = np.iinfo(dtype_of(type))
    return lambda *sources: np.clip(function(*(x.astype(np.int64) for x in sources)), limits.min, limits.max)


def _truth_table(table: int) -> Function:
    def function(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return function


def _operation(instruction: Instruction, name: str) -> Operation:
    stem, _, type = name.rpartition("_")
    if stem == "cndmask":
        return Operation(type, [type, type, "mask"], lambda a, b, chosen: where(chosen, b, a))
    if stem == "bitop3":
        return Operation(type, [type] * 3, _truth_table(instruction.number("bitop3")))
    if name == "dot4_i32_iu8":
        types = ["i32" if signed else "u32" for signed in instruction.numbers("neg_lo")[:2]]
        return Operation("i32", [*types, "i32"], lambda a, b, c: integer_dot(4, a, b, c))
    operation = operation_named(name)
    if operation is None:
        raise instruction.unsupported()
    return operation


def _plain(instruction: Instruction) -> tuple[Compute, Writer]:
    name = instruction.name.removeprefix("v_").removeprefix("dual_")
    (target, *operands), operation = instruction.operands, _operation(instruction, name)
    operands += [target] * accumulates(name) + ["vcc_lo"] * (instruction.name == "v_dual_cndmask_b32")
    sources, dtype = _Sources(instruction, operands, operation.sources), dtype_of(operation.result)
    function = _clamped(instruction, operation.function, operation.result)

    def compute(block: Block, active: Lanes) -> tuple[Array, Lanes]:
        values, active = sources.read(block, active)
        return function(*values).astype(dtype, copy=False), active

    return compute, _destination(instruction, operation.result, sources)


@defines(r"v_dual_\w+")
def _dual(instruction: Instruction) -> Step:
    """Two instructions, which both read before either writes."""
    machine = instruction.machine
    halves = [Instruction(text.strip(), machine) for text in instruction.text.split("::")]
    (first, write_first), (second, write_second) = map(_plain, halves)
    instruction.touched |= halves[0].touched | halves[1].touched

    def run(block: Block, lanes: Lanes) -> None:
        active = enabled(machine, block, lanes)
        x, y = first(block, active), second(block, active)
        write_first(block, *x)
        write_second(block, *y)

    return run


@defines(r"v_cmpx?_[a-z]+_[iuf]\d+")
def _compare(instruction: Instruction) -> Step:
    machine, (_, kind, test, type) = instruction.machine, instruction.name.split("_")
    function, types = (is_of_class, [type, "u32"]) if test == "class" else (COMPARISONS[test], [type, type])
    sources = _Sources(instruction, instruction.operands[-2:], types)
    writers = [instruction.mask_writer(operand) for operand in instruction.operands[:-2] + ["exec"] * (kind == "cmpx")]

    def run(block: Block, lanes: Lanes) -> None:
        values, active = sources.read(block, enabled(machine, block, lanes))
        bits = function(*values) & active.mask
        for write in writers:
            write(block, bits, lanes)

    return run


def _two_results(instruction: Instruction, types: list[str], function: Callable[..., tuple[Array, Array]]) -> Step:
    """A value and a lane mask."""
    machine, sources = instruction.machine, _Sources(instruction, instruction.operands[2:], types)
    write, write_mask = _destination(instruction, "b32", sources), instruction.mask_writer(instruction.operands[1])
    discards_mask = instruction.operands[1] == "null"

    def run(block: Block, lanes: Lanes) -> None:
        values, active = sources.read(block, enabled(machine, block, lanes))
        result, bits = function(*values)
        write(block, result, active)
        if not discards_mask:
            write_mask(block, bits & active.mask, lanes)

    return run


@defines(r"v_(addc?|subb?|subb?rev)_co(_ci)?_u32")
def _with_carry(instruction: Instruction) -> Step:
    adds, reverses = instruction.name.startswith("v_add"), "rev" in instruction.name

    def function(a: Array, b: Array, carry: Array | int = 0) -> tuple[Array, Array]:
        a, b = (b, a) if reverses else (a, b)
        exact = a.astype(np.int64) + b + carry if adds else a.astype(np.int64) - b - carry
        return exact.astype(np.uint32), exact >> 32 != 0

    return _two_results(instruction, ["u32", "u32", "mask"][: len(instruction.operands) - 2], function)


@defines(r"v_mad(_co)?_(u64_u32|i64_i32)")
def _wide_multiply_add(instruction: Instruction) -> Step:
    def function(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
        product = a.astype(c.dtype) * b
        total = product + c
        if c.dtype.kind == "u":
            return total, total < c
        return total, (product & c | (product | c) & ~total) < 0  # bit 64 of the sum

    wide, narrow = instruction.name.split("_")[-2:]
    return _two_results(instruction, [narrow, narrow, wide], function)


@defines(r"v_div_scale_f(32|64)")
def _division_scale(instruction: Instruction) -> Step:
    """Never scales: `div_fixup` gives the quotient by itself."""
    return _two_results(instruction, [instruction.name[-3:]] * 3, lambda x, *_: (x, np.zeros(len(x), bool)))


def _on_enabled(instruction: Instruction, values: Reader, write: Writer) -> Step:
    machine = instruction.machine
    return lambda block, lanes: write(block, values(block.registers), enabled(machine, block, lanes))


@defines(r"v_fma_mix(_f32|lo_f16|hi_f16)")
def _mixed_fma(instruction: Instruction) -> Step:
    instruction.expect(4)
    target, *operands = instruction.operands
    choices = zip(operands, instruction.numbers("op_sel_hi"), instruction.numbers("op_sel"), strict=False)
    readers = [
        instruction.reader(operand, "f16" if is_half else "f32", _HIGH_HALF if is_half and high else None)
        for operand, is_half, high in choices
    ]
    type, function = instruction.name[-3:], _clamped(instruction, fma, "f32")
    field = None if type == "f32" else _HIGH_HALF if "hi" in instruction.name else _LOW_HALF

    def values(registers: list[Array]) -> Array:
        return function(*(read(registers).astype(np.float32) for read in readers)).astype(dtype_of(type))

    return _on_enabled(instruction, values, instruction.writer(target, field))


def _half_reader(instruction: Instruction, operand: str, type: str, high: int, negated: int) -> Reader:
    """One half of a packed operand: of a register for 16 bits, and of a pair for 32."""
    slots = instruction.slots(operand)
    if type[1:] == "16":
        read = instruction.reader(operand, type, _HIGH_HALF if high else _LOW_HALF)
    elif slots:
        slot, dtype = slots[high], dtype_of(type)
        read = lambda registers: registers[slot].view(dtype)  # noqa: E731
    else:
        read = instruction.reader("0" if high else operand, type)
    return (lambda registers: -read(registers)) if negated else read


@defines(r"v_pk_\w+")
def _packed(instruction: Instruction) -> Step:
    name, (target, *operands) = instruction.name.removeprefix("v_pk_"), instruction.operands
    choices = instruction.numbers("op_sel"), instruction.numbers("op_sel_hi", 1)
    signs = instruction.numbers("neg_lo"), instruction.numbers("neg_hi")
    if name == "mov_b32":  # takes one word of each source
        functions: list[Function] = [lambda a, b: a, lambda a, b: b]
        type, choices = "b32", (choices[0], choices[0])
    else:
        operation = _operation(instruction, name)
        type, functions = operation.result, [_clamped(instruction, operation.function, operation.result)] * 2
        operands += [target] * accumulates(name)
    halves = [
        [_half_reader(instruction, *each) for each in zip(operands, [type] * 3, choice, sign, strict=False)]
        for choice, sign in zip(choices, signs, strict=True)
    ]
    dtype, bits = dtype_of(type), int(type[1:])

    def values(registers: list[Array]) -> Array:
        low, high = (
            bits_as(function(*(read(registers) for read in readers)).astype(dtype, copy=False), "u")
            for function, readers in zip(functions, halves, strict=True)
        )
        return high.astype(f"u{bits // 4}") << bits | low

    return _on_enabled(instruction, values, instruction.writer(target))


@defines(r"v_(?!s_)\w+", fallback=True)
def _arithmetic(instruction: Instruction) -> Step:
    machine, (compute, write) = instruction.machine, _plain(instruction)

    def run(block: Block, lanes: Lanes) -> None:
        if active := enabled(machine, block, lanes):
            write(block, *compute(block, active))

    return run
