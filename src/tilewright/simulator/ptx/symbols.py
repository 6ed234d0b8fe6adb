"""Where each name of a kernel lives: register slots, and addresses in the state spaces.

Global, constant and parameter addresses are host addresses. A shared address is the block's rank in its cluster times
2^24 plus an offset, as on the hardware. Generic addresses of shared and local memory lie in windows above all of these.
"""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, LaneSpace
from ..engine.memory import JUNK_BYTE, Region
from ..errors import Fault
from .parser import Function, Module, Scope, Variable, parse_integer
from .special import SPECIAL_REGISTERS
from .types import B64, PRED, TYPES, Type, is_literal, literal_bits

WINDOW_SHIFT = 60
SHARED_WINDOW, LOCAL_WINDOW = 1 << WINDOW_SHIFT, 2 << WINDOW_SHIFT
RANK_SHIFT = 24
SHARED_START = 1024  # the hardware keeps the first KiB for itself
PARAMETERS = "address of the parameters"  # a key of Launch.constants

_NUMBERED = re.compile(r"(.*?)(\d+)")
_SYMBOL = re.compile(r"(?:generic\()?([^\s+()]+)\)?\s*(?:\+\s*(-?\w+))?")


def size_of(variable: Variable) -> int:
    return TYPES[variable.type].size * variable.count


def place(variable: Variable, after: int) -> int:
    alignment = variable.alignment or TYPES[variable.type].size
    return -(-after // alignment) * alignment


def aligned_bytes(size: int, alignment: int = 256) -> Array:
    storage = np.zeros(size + alignment, np.uint8)
    return storage[-storage.ctypes.data % alignment :][:size]


@dataclass(eq=False)
class Frame:
    """One activation of a function. Calls are expanded in place, so each has registers of its own."""

    function: Function
    caller: "Frame | None" = None
    #: Formal parameter -> the local-memory offset of the caller's argument.
    arguments: dict[str, int] = field(default_factory=dict)
    #: The address of each statement's first op, and last of all the address to return to.
    addresses: list[int] = field(default_factory=list)


class Symbols:
    def __init__(self, module: Module, entry: Function) -> None:
        self.module, self.entry = module, entry
        self.types: list[Type] = []  # by slot
        self.block_values: list[tuple[int, Callable[[Block], Array]]] = []
        self.regions: list[Region] = []
        self.local_bytes = 0
        self._slots: dict[Hashable, int] = {}
        self._constants: dict[int, int] = {}
        self._addresses: dict[Hashable, int] = {}
        self._storage: list[Array] = []
        self._first_registers: dict[int, list[Array]] = {}
        self.parameter_offsets: dict[str, int] = {}
        self.parameter_bytes = 0
        for parameter in entry.parameters:
            self.parameter_offsets[parameter.name] = place(parameter, self.parameter_bytes)
            self.parameter_bytes = self.parameter_offsets[parameter.name] + size_of(parameter)
        self.static_shared_end = SHARED_START
        self._dynamic_alignment = 16

    @property
    def dynamic_shared_start(self) -> int:
        return -(-self.static_shared_end // self._dynamic_alignment) * self._dynamic_alignment

    def first_registers(self, space: LaneSpace) -> list[Array]:
        if space.width not in self._first_registers:
            junk = {t.name: np.full(space.width * t.size, JUNK_BYTE, np.uint8).view(t.raw) for t in set(self.types)}
            junk["pred"] = np.zeros(space.width, bool)
            registers = [junk[type.name] for type in self.types]
            for slot, bits in self._constants.items():
                registers[slot] = np.full(space.width, bits, self.types[slot].raw)
            self._first_registers[space.width] = registers
        return self._first_registers[space.width].copy()

    def _slot(self, key: Hashable, type: Type) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.types)
            self.types.append(type.as_bits)
        return self._slots[key]

    def constant(self, bits: int, type: Type) -> int:
        slot = self._slot((bits, type.bits), type)
        self._constants[slot] = bits
        return slot

    def carry_flag(self) -> int:
        return self._slot("CC.CF", PRED)

    def is_constant(self, slot: int) -> bool:
        return slot in self._constants

    def _per_block(self, name: Hashable, type: Type, value: Callable[[Block], Array | int]) -> int:
        if (name, type.bits) not in self._slots:
            slot = self._slot((name, type.bits), type)
            self.block_values.append((slot, lambda block: np.full(block.space.width, value(block), type.raw)))
        return self._slots[name, type.bits]

    def register(self, name: str, scope: Scope | None, frame: Frame) -> int | None:
        while scope:
            if (key := (frame, scope, name)) in self._slots:
                return self._slots[key]
            kind = scope.registers.get(name)
            if kind is None and scope.families and (match := _NUMBERED.fullmatch(name)):
                family, count = scope.families.get(match[1], (None, 0))
                kind = family if int(match[2]) < count else None
            if kind is not None:
                if kind not in TYPES:
                    raise Fault("unsupported", f"registers of type .{kind} are not simulated")
                return self._slot(key, TYPES[kind])
            scope = scope.parent
        return None

    def variable(self, name: str, scope: Scope | None) -> Variable | None:
        while scope and name not in scope.variables:
            scope = scope.parent
        return scope.variables[name] if scope else None

    def is_kernel_parameter(self, variable: Variable) -> bool:
        return any(variable is parameter for parameter in self.entry.parameters)

    def value(self, text: str, type: Type, scope: Scope, frame: Frame) -> int:
        """The slot that holds an operand: a register, a literal, a special register or the address of a variable."""
        if is_literal(text):
            return self.constant(literal_bits(text, type), type)
        if (slot := self.register(text, scope, frame)) is not None:
            return slot
        if text in SPECIAL_REGISTERS:
            return self._per_block(text, type, SPECIAL_REGISTERS[text])
        match = _SYMBOL.fullmatch(text)
        variable = self.variable(match[1], scope) if match else None
        if not match or variable is None or type is PRED:
            raise Fault("unsupported" if text[0] == "%" else "syntax", f"{text} is neither declared nor simulated")
        offset = parse_integer(match[2] or "0")
        if self.is_kernel_parameter(variable):
            offset += self.parameter_offsets[variable.name]
            return self._per_block(text, type, lambda block: block.launch.constants[PARAMETERS] + offset)
        if variable.space != "shared":
            return self.constant(self.address(variable, frame) + offset, type)
        if variable.count:
            offset += self.address(variable, frame)
            return self._per_block((id(variable), offset), type, lambda block: (block.rank << RANK_SHIFT) + offset)
        self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment or 1)
        return self._per_block(
            text, type, lambda block: (block.rank << RANK_SHIFT) + self.dynamic_shared_start + offset
        )

    def address(self, variable: Variable, frame: Frame | None) -> int:
        """Allocates a variable on first use. The arguments of calls live in local memory."""
        private = variable.space in ("local", "param")
        formal = frame and variable is frame.function.scope.variables.get(variable.name)
        if frame and formal and variable.name in frame.arguments:
            return frame.arguments[variable.name]
        key = id(variable), frame if private else None
        if key in self._addresses:
            return self._addresses[key]
        if private:
            self._addresses[key] = place(variable, self.local_bytes)
            self.local_bytes = self._addresses[key] + size_of(variable)
        elif variable.space == "shared":
            self._addresses[key] = place(variable, self.static_shared_end)
            self.static_shared_end = self._addresses[key] + size_of(variable)
        else:
            storage = aligned_bytes(size_of(variable))
            self._storage.append(storage)
            self._addresses[key] = storage.ctypes.data
            self.regions.append(Region(variable.name, storage.ctypes.data, len(storage), variable.space == "global"))
            type = TYPES[variable.type]
            storage.view(type.raw)[: len(variable.initial)] = [self._initial(text, type) for text in variable.initial]
        return self._addresses[key]

    def _initial(self, text: str, type: Type) -> int:
        if is_literal(text):
            return literal_bits(text, type)
        match = _SYMBOL.fullmatch(text)
        variable = self.variable(match[1], self.module.scope) if match else None
        if not match or variable is None or type.as_bits is not B64:
            raise Fault("unsupported", f"the initialiser {text} is not simulated")
        return self.address(variable, None) + parse_integer(match[2] or "0")
