"""One instruction while it is decoded: its operands become functions that read and write registers."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes
from ..engine.program import Step
from ..errors import Fault
from .machine import BANKS, FIRST_SCALAR, M0, NULL, PAIRS, SCC, Machine

Reader = Callable[[list[Array]], Array]
Writer = Callable[[Block, Array, Lanes], None]
Decoder = Callable[["Instruction"], Step]
D = TypeVar("D", bound=Decoder)

DECODERS: list[tuple[re.Pattern[str], Decoder]] = []

_TOKEN = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|[^\s,\[(])+")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])")
_ENCODING = re.compile(r"(_e32|_e64)?(_sdwa|_dpp)?$")
_FLAGS = {"clamp", "glc", "slc", "dlc", "nt", "sc0", "sc1", "offen", "row_mirror", "row_half_mirror"}
_SELECTS = {f"BYTE_{at}": (8 * at, 8) for at in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)}


def defines(pattern: str, fallback: bool = False) -> Callable[[D], D]:
    """Registers the decoder of the names that match. A `fallback` gets only those that no other pattern takes."""

    def register(decoder: D) -> D:
        DECODERS.insert(len(DECODERS) if fallback else 0, (re.compile(pattern), decoder))
        return decoder

    return register


def dtype_of(type: str) -> np.dtype:
    """For the ISA's type names, such as b32, i16 and f64."""
    return np.dtype(f"{type[0].replace('b', 'u')}{int(type[1:]) // 8}")


def bits_as(values: Array, kind: str) -> Array:
    """The same bits as signed ("i"), unsigned ("u") or floating-point ("f") numbers."""
    return values.view(f"{kind}{values.itemsize}")


class Instruction:
    """A decoder must take every modifier, or the instruction is refused. `touched` collects the registers in use."""

    def __init__(self, text: str, machine: Machine) -> None:
        self.text, self.machine = text, machine
        mnemonic, *tokens = _TOKEN.findall(text)
        self.name = _ENCODING.sub("", mnemonic, count=1)
        self.operands: list[str] = []
        self.modifiers: dict[str, str] = {}
        for token in tokens:
            if found := re.fullmatch(r"(\w+):(.*)", token):
                self.modifiers[found[1]] = found[2]
            elif token in _FLAGS:
                self.modifiers[token] = "1"
            else:
                self.operands.append(token)
        self.touched: set[int] = set()
        self.loaded: set[int] = set()  # what it fills later
        self.counter = ""  # that tells when

    def unsupported(self, what: str = "") -> Fault:
        return Fault("unsupported", f"{what or self.name} is not simulated")

    def expect(self, count: int) -> None:
        if len(self.operands) != count:
            raise Fault("syntax", f"{self.name} takes {count} operands, not {len(self.operands)}")

    # ---- Modifiers

    def take(self, name: str, default: str = "") -> str:
        return self.modifiers.pop(name, default)

    def number(self, name: str, default: int = 0) -> int:
        return int(self.take(name, str(default)), 0)

    def numbers(self, name: str, default: int = 0) -> list[int]:
        """A list in brackets, filled up to four."""
        given = [int(number) for number in re.findall(r"\d+", self.take(name))]
        return given + [default] * (4 - len(given))

    def field(self, name: str) -> tuple[int, int] | None:
        """The first bit and the width that an SDWA selector names."""
        return _SELECTS[self.take(name)] if name in self.modifiers else None

    # ---- Operands

    def slots(self, operand: str) -> list[int]:
        """Nothing, for a constant."""
        stem, _, half = operand.rpartition("_")
        if found := _REGISTER.fullmatch(operand):
            (start, count), first, last = BANKS[found[1]], int(found[2] or found[3]), int(found[2] or found[4])
            if not first <= last < count:
                raise Fault("illegal", f"there is no register {operand}")
            slots = list(range(start + first, start + last + 1))
        elif operand in PAIRS:
            slots = [PAIRS[operand], PAIRS[operand] + 1]
        elif stem in PAIRS and half in ("lo", "hi"):
            slots = [PAIRS[stem] + (half == "hi")]
        elif operand in ("m0", "scc", "src_scc"):
            slots = [M0 if operand == "m0" else SCC]
        elif re.fullmatch(r"-?(\d+(\.\d+)?|0x[0-9a-f]+)", operand):
            slots = []
        else:
            raise self.unsupported(f"the operand {operand}")
        self.touched.update(slots)
        return slots

    def constant(self, operand: str, type: str) -> int:
        """Its bits."""
        bits = int(type[1:])
        if "." in operand:
            size = bits // 8 if type[0] == "f" else max(bits // 8, 4)
            return int(bits_as(np.array(float(operand), f"f{size}"), "u")) % (1 << bits)
        number = int(operand, 0)
        is_high_word = type == "f64" and operand.startswith("0x") and number < 1 << 32
        return number << 32 if is_high_word else number % (1 << bits)

    def filled(self, bits: int, type: str) -> Array:
        return np.full(self.machine.space.width, bits, f"u{int(type[1:]) // 8}").view(dtype_of(type))

    def reader(self, operand: str, type: str, field: tuple[int, int] | None = None) -> Reader:
        """Applies the operand's negation and absolute value. `field` picks part of a 32-bit register."""
        if (negated := re.fullmatch(r"-([^\d].*)|neg\((.*)\)", operand)) or operand[0] == "|":
            inner = self.reader(negated[1] or negated[2] if negated else operand[1:-1], type, field)
            sign, dtype = 1 << int(type[1:]) - 1, dtype_of(type)
            if negated:
                return lambda registers: (bits_as(inner(registers), "u") ^ sign).view(dtype)
            return lambda registers: (bits_as(inner(registers), "u") & sign - 1).view(dtype)
        extends = operand.startswith("sext(")
        operand, dtype = operand[5:-1] if extends else operand, dtype_of(type)
        if field:
            whole, (first, width) = self.reader(operand, "i32" if extends else "u32"), field
            if "." in operand and type == "f16":
                whole = self.reader(hex(self.constant(operand, type)), "u32")
            raw = np.dtype(f"u{dtype.itemsize}")
            return lambda registers: (whole(registers) << 32 - first - width >> 32 - width).astype(raw).view(dtype)
        slots = self.slots(operand)
        if not slots or slots[0] == NULL:
            values = self.filled(0 if slots else self.constant(operand, type), type)
            return lambda registers: values
        low = slots[0]
        if len(slots) != max(dtype.itemsize // 4, 1):
            raise Fault("illegal", f"{operand} is not the size of a {type}")
        if dtype.itemsize == 8:
            return lambda registers: (registers[low + 1].astype(np.uint64) << 32 | registers[low]).view(dtype)
        if dtype.itemsize == 2:
            return lambda registers: registers[low].astype(np.uint16).view(dtype)
        return lambda registers: registers[low].view(dtype)

    def writer(self, operand: str, field: tuple[int, int] | None = None) -> Writer:
        """Takes values of 32 or 64 bits, or of 16, which are padded with zeros. Bits outside `field` are kept."""
        slots = self.slots(operand)
        if not slots:
            raise Fault("illegal", f"{operand} cannot be written")
        low, (first, width) = slots[0], field or (0, 32)
        mask = (1 << width) - 1 << first

        def write(block: Block, values: Array, lanes: Lanes) -> None:
            bits = bits_as(values, "u")
            if bits.itemsize == 8:
                block.write(low + 1, (bits >> 32).astype(np.uint32), lanes)
            word: Array = bits.astype(np.uint32, copy=False)
            if field:
                word = block.registers[low] & (mask ^ 0xFFFFFFFF) | word << first & mask
            block.write(low, word, lanes)

        return write

    def mask_reader(self, operand: str) -> Reader:
        machine, slots = self.machine, self.slots(operand)
        if slots and slots[0] != NULL:
            return lambda registers: machine.unpack(registers[slots[0]], registers[slots[-1]])
        bits = np.uint64(0 if slots else self.constant(operand, "b64")) >> machine.lane.astype(np.uint64) & 1 != 0
        return lambda registers: bits

    def mask_writer(self, operand: str) -> Callable[[Block, Array, Lanes], None]:
        """Takes a boolean for each thread, and the whole waves."""
        machine, slots = self.machine, self.slots(operand)
        if not slots or slots[0] < FIRST_SCALAR:
            raise Fault("illegal", f"{operand} cannot hold a lane mask")

        def write(block: Block, bits: Array, lanes: Lanes) -> None:
            for slot, word in zip(slots, machine.pack(bits), strict=False):
                block.write(slot, word, lanes)

        return write

    def readers(self, operands: Sequence[str], types: Sequence[str]) -> list[Reader]:
        if len(operands) != len(types):
            raise Fault("syntax", f"{self.name} has {len(types)} sources, not {len(operands)}")
        return [self.reader(operand, type) for operand, type in zip(operands, types, strict=True)]
