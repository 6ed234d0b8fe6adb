"""trap, and the functions that the driver provides: vprintf and __assertfail."""

import re
import struct
import sys

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Lanes
from ..engine.program import Step
from ..errors import Fault
from . import spaces
from .instruction import Instruction, defines

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|)([diuxXoeEfFgGaAcsp%])")
_INTEGER_BITS = {"hh": 8, "h": 16, "": 32, "l": 64, "ll": 64, "z": 64}


@defines("trap", "brkpt")
def _trap(instruction: Instruction) -> Step:
    def run(block: Block, lanes: Lanes) -> None:
        raise Fault("assertion", "the kernel trapped")

    return run


class _Thread:
    """One thread's view of memory."""

    def __init__(self, block: Block, thread: int) -> None:
        self.block, self.lanes = block, block.space.only(thread)

    def read(self, space: str, address: int, size: int) -> int:
        return int(spaces.load(self.block, self.lanes, space, np.array([address], np.uint64).view(np.int64), size)[0])

    def string(self, address: int) -> str:
        known = self.block.launch.constants
        if ("string", address) in known:
            return str(known["string", address])
        text = bytearray()
        while byte := self.read("generic", address + len(text), 1):
            text.append(byte)
        if address < spaces.SHARED_WINDOW:  # formats are constants, and every thread reads them
            known["string", address] = text.decode(errors="replace")
        return text.decode(errors="replace")

    def format(self, template: str, arguments: int) -> str:
        """Each argument is aligned to its own size, and has at least 4 bytes; floats come as doubles."""

        def convert(match: re.Match[str]) -> str:
            nonlocal arguments
            options, bits, letter = match[1], _INTEGER_BITS[match[2]], match[3]
            if letter == "%":
                return "%"
            size = 4 if letter in "diuxXoc" and bits < 64 else 8
            arguments += -arguments % size + size
            value = self.read("generic", arguments - size, size)
            if letter in "sp":
                return f"%{options}s" % (self.string(value) if letter == "s" else hex(value))
            if letter in "diuxXoc":
                value %= 1 << bits
                return f"%{options}{letter}" % (value - (value >> bits - 1 << bits) if letter in "di" else value)
            (number,) = struct.unpack("<d", value.to_bytes(8, "little"))
            return str(number.hex() if letter in "aA" else f"%{options}{letter}" % number)

        return _CONVERSION.sub(convert, template)


def system_call(name: str, offsets: list[int]) -> Step:
    """`offsets` are those of the arguments, and then of the result, in local memory."""

    def print_formatted(block: Block, lanes: Lanes) -> None:
        for number in lanes.threads.tolist():
            thread = _Thread(block, number)
            template, arguments = (thread.read("local", offset, 8) for offset in offsets[:2])
            sys.stdout.write(thread.format(thread.string(template), arguments))

    def fail(block: Block, lanes: Lanes) -> None:
        thread = _Thread(block, lanes.first)
        message, file = (thread.string(thread.read("local", offset, 8)) for offset in offsets[:2])
        raise Fault("assertion", f"{message} (asserted at {file}:{thread.read('local', offsets[2], 4)})")

    if name == "vprintf" and len(offsets) >= 2:
        return print_formatted
    if name == "__assertfail" and len(offsets) == 5:
        return fail
    raise Fault("unsupported", f"the function {name} is neither defined in this module nor simulated")
