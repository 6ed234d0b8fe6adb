"""What the definition of an instruction works with.

A definition is a function from an `Instruction` to the closure that runs it. It must *take* every modifier that it
understands: one that is left over makes the instruction unsupported, so nothing is ever half simulated.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes
from ..engine.program import Op, Step
from ..errors import Fault
from .parser import Address, Operand, Statement, Variable, parse_integer
from .symbols import Frame, Symbols
from .types import B32, B64, PRED, TYPES, Type, is_literal

Function = Callable[..., Array]
Reader = Callable[[list[Array]], Array]
Writer = Callable[[Block, Array, Lanes], None]
Definition = Callable[["Instruction"], Step | Op | list[Op]]
D = TypeVar("D", bound=Definition)

#: Leading words of an opcode -> its definitions, each with the least architecture and the types it is for.
DEFINITIONS: dict[str, list[tuple[Definition, int, bool | None]]] = {}

_SPACES = (
    "global",
    "shared",
    "shared::cta",
    "shared::cluster",
    "local",
    "const",
    "param",
    "param::entry",
    "param::func",
)


def defines(*names: str, since: int = 0, floats: bool | None = None) -> Callable[[D], D]:
    """Registers a definition, perhaps only for opcodes whose last type is (or is not) a float."""

    def register(definition: D) -> D:
        for name in names:
            DEFINITIONS.setdefault(name, []).append((definition, since, floats))
        return definition

    return register


class Instruction:
    def __init__(self, name: str, modifiers: list[str], statement: Statement, symbols: Symbols, frame: Frame) -> None:
        self.name, self.modifiers, self.operands = name, modifiers, statement.operands
        self.symbols, self.scope, self.frame = symbols, statement.scope, frame
        self.reads: list[int] = []  # slots
        self.writes: list[int] = []
        self.is_copy = False  # a plain move between registers
        self.is_asynchronous = False  # its destinations are only written later

    # Modifiers

    def take(self, *choices: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        modifier = self.take(*choices)
        if modifier is None:
            raise Fault("unsupported", f"{self.name} is only simulated with .{' or .'.join(choices)}")
        return modifier

    def take_prefixed(self, *prefixes: str) -> list[str]:
        taken = [modifier for modifier in self.modifiers if modifier.startswith(prefixes)]
        self.modifiers[:] = [modifier for modifier in self.modifiers if modifier not in taken]
        return taken

    def ignore(self, *modifiers: str) -> None:
        self.modifiers[:] = [modifier for modifier in self.modifiers if modifier not in modifiers]

    def type(self) -> Type:
        """Takes the first type that is left."""
        for modifier in self.modifiers:
            if modifier in TYPES:
                self.modifiers.remove(modifier)
                return TYPES[modifier]
        raise Fault("unsupported", f"{self.name} lacks a type that the simulator knows")

    def space(self) -> str:
        """Takes the first state space that is left: 'shared::cta' becomes 'shared', and none 'generic'."""
        space = self.take(*_SPACES) or "generic"
        return space if space == "shared::cluster" else space.partition("::")[0]

    # Operands

    def expect(self, *counts: int) -> None:
        if len(self.operands) not in counts:
            expected = " or ".join(map(str, counts))
            raise Fault("syntax", f"{self.name} takes {expected} operands here, not {len(self.operands)}")

    def vector(self, operand: Operand, length: int | None = None) -> tuple[str, ...]:
        if isinstance(operand, Address):
            raise Fault("syntax", "expected a value, not an address")
        names = (operand,) if isinstance(operand, str) else operand
        if length is not None and len(names) != length:
            raise Fault("syntax", f"expected {length} registers in this operand, not {len(names)}")
        return names

    def pair(self, operand: Operand) -> tuple[str, str]:
        """Splits `d|p`. An absent half is the sink `_`."""
        first, _, second = self.vector(operand, 1)[0].partition("|")
        return first.strip(), second.strip() or "_"

    def immediate(self, operand: Operand) -> int:
        (text,) = self.vector(operand, 1)
        if not is_literal(text):
            raise Fault("syntax", f"expected an integer constant, not {text}")
        return parse_integer(text)

    def variable(self, operand: Operand) -> Variable | None:
        name = operand.base if isinstance(operand, Address) else self.vector(operand, 1)[0]
        return self.symbols.variable(name, self.scope)

    def register_type(self, name: str) -> Type | None:
        slot = self.symbols.register(name, self.scope, self.frame)
        return None if slot is None else self.symbols.types[slot]

    def source(self, operand: Operand, type: Type, wider: bool = False) -> int:
        """The slot to read an operand from."""
        (text,) = self.vector(operand, 1)
        slot = self.symbols.value(text, type, self.scope, self.frame)
        self._check_width(text, slot, type, wider)
        self.reads.append(slot)
        return slot

    def destination(self, operand: Operand, type: Type, wider: bool = False) -> int:
        (text,) = self.vector(operand, 1)
        slot = self.symbols.register(text, self.scope, self.frame)
        if slot is None:
            raise Fault("syntax", f"{text} is not a declared register")
        self._check_width(text, slot, type, wider)
        self.writes.append(slot)
        return slot

    def _check_width(self, name: str, slot: int, type: Type, wider: bool) -> None:
        bits = self.symbols.types[slot].bits
        if bits != type.bits and not (wider and bits > type.bits > 1):
            raise Fault("syntax", f"{name} has {bits} bits, but is used as .{type.name}")

    def reader(self, operand: Operand, type: Type, wider: bool = False) -> Reader:
        """Reads an operand of every thread as `type.dtype`. Packed types give twice as many elements."""
        if type is PRED and isinstance(operand, str) and operand[0] == "!":
            negated = self.source(operand[1:], type)
            return lambda registers: ~registers[negated]
        slot, raw, dtype = self.source(operand, type, wider), type.raw, type.dtype
        if self.symbols.types[slot].bits != type.bits:
            return lambda registers: registers[slot].astype(raw).view(dtype)
        if dtype == raw:
            return lambda registers: registers[slot]
        return lambda registers: registers[slot].view(dtype)

    def writer(self, operand: Operand, type: Type, wider: bool = False, packed: bool = False) -> Writer:
        """Writes values of `type`'s size: one per thread of the block or, if `packed`, one per active thread."""
        if operand == "_":
            return lambda block, values, lanes: None
        slot, raw = self.destination(operand, type, wider), type.raw
        held, put = self.symbols.types[slot].raw, Block.scatter if packed else Block.write
        if held == raw:
            return lambda block, values, lanes: put(block, slot, values.view(raw), lanes)
        extended = type.dtype if type.is_signed else raw
        return lambda block, values, lanes: put(block, slot, values.view(extended).astype(held), lanes)

    def address(self, operand: Operand) -> Callable[[Block, Lanes], Array]:
        """Reads the addresses of the active threads, as int64."""
        if not isinstance(operand, Address):
            raise Fault("syntax", "expected an address in square brackets")
        narrow = self.register_type(operand.base) is B32
        slot = self.source(operand.base, B32 if narrow else B64)
        if narrow:
            offset32 = np.uint32(operand.offset % (1 << 32))
            return lambda block, lanes: (block.registers[slot][lanes.index] + offset32).astype(np.int64)
        offset = operand.offset
        return lambda block, lanes: block.registers[slot][lanes.index].view(np.int64) + offset

    def compute(
        self, function: Callable[..., Array], result: Type, sources: Sequence[Type], wider: bool = False
    ) -> Step:
        """`d = function(a, b, ...)`, worked out for every thread of the block and kept for the active ones."""
        self.expect(1 + len(sources))
        readers = [self.reader(operand, type, wider) for operand, type in zip(self.operands[1:], sources, strict=True)]
        if wider or self.operands[0] == "_":
            write = self.writer(self.operands[0], result, wider)
            return lambda block, lanes: write(block, function(*[read(block.registers) for read in readers]), lanes)
        slot, raw = self.destination(self.operands[0], result), result.raw
        if len(readers) == 2:  # most instructions; spelling it out saves a tenth of the time
            a, b = readers
            return lambda block, lanes: block.write(
                slot, function(a(block.registers), b(block.registers)).view(raw), lanes
            )
        return lambda block, lanes: block.write(
            slot, function(*[read(block.registers) for read in readers]).view(raw), lanes
        )


def uniform(values: Array, lanes: Lanes, what: str) -> int:
    """The one value that all of `lanes` must give."""
    differs = values != values[0]
    if differs.any():
        at = differs.argmax()
        message = f"{what} must be the same in all threads, but is both {int(values[0]):#x} and {int(values[at]):#x}"
        raise Fault("illegal", message, int(lanes.threads[at]))
    return int(values[0])


def by_value(values: Array, lanes: Lanes) -> list[tuple[int, Lanes]]:
    """Groups `lanes`, each of which has one of `values`."""
    if lanes.count == 1 or (values == values[0]).all():
        return [(int(values[0]), lanes)]
    return [(value, lanes.space.only(lanes.threads[values == value])) for value in np.unique(values).tolist()]


def each_thread(step: Step) -> Step:
    """Runs a step that is written for one thread."""

    def run(block: Block, lanes: Lanes) -> None:
        for thread in lanes.threads.tolist():
            try:
                step(block, lanes if lanes.count == 1 else block.space.only(thread))
            except Fault as fault:
                raise Fault(fault.kind, fault.message, thread) from None

    return run


def nothing(block: Block, lanes: Lanes) -> None:
    """The step of an instruction that has no effect here."""
