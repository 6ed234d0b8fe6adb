"""The register file, and the lanes that EXEC enables.

The engine only ever sees whole waves: divergence is the program's own business, through EXEC. A scalar register is kept
once for every thread, the same throughout a wave, so that scalar and vector operands are read alike.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..engine.block import Block, Unit
from ..engine.lanes import Array, Lanes, LaneSpace

BANKS = {"v": (0, 256), "a": (256, 256), "s": (512, 106), "ttmp": (618, 16)}  # first slot, and count
FIRST_SCALAR = BANKS["s"][0]
VCC, EXEC, FLAT_SCRATCH, M0, SCC, NULL, SLOTS = 634, 636, 638, 640, 641, 642, 644
PAIRS = {"vcc": VCC, "exec": EXEC, "flat_scratch": FLAT_SCRATCH, "null": NULL}

# Name: (generation, KiB of shared memory for a block). The ISA guides' overviews.
PROCESSORS = {"gfx90a": (9, 64), "gfx942": (9, 64), "gfx950": (9, 160), "gfx1100": (11, 64), "gfx1201": (12, 64)}


@dataclass(frozen=True)
class Machine:
    processor: str
    space: LaneSpace

    @property
    def is_cdna(self) -> bool:
        return PROCESSORS[self.processor][0] == 9

    @property
    def lanes(self) -> int:
        return self.space.warp_size

    @cached_property
    def lane(self) -> Array:
        return self.space.thread_ids % self.lanes

    @cached_property
    def first_of_wave(self) -> Array:
        return self.space.thread_ids - self.lane

    @cached_property
    def _bit(self) -> Array:
        return (1 << self.lane % 32).astype(np.uint32)

    @cached_property
    def _in_low_word(self) -> Array:
        return self.lane < 32

    def unpack(self, low: Array, high: Array) -> Array:
        """Each thread's own bit of a lane mask."""
        return (low if self.lanes == 32 else np.where(self._in_low_word, low, high)) & self._bit != 0

    def pack(self, bits: Array) -> Array:
        """The words of the lane mask, as rows."""
        words = np.packbits(bits, bitorder="little").view(np.uint32)
        return words.reshape(self.space.warps, -1).T.repeat(self.lanes, axis=1)


class _Enabled(Unit):
    """Remembers the last answer. Registers are never changed in place, so their identity tells."""

    given: Lanes | None = None
    low: Array | None = None
    high: Array | None = None
    answer: Lanes


def enabled(machine: Machine, block: Block, lanes: Lanes) -> Lanes:
    known, low, high = block.unit(_Enabled), block.registers[EXEC], block.registers[EXEC + 1]
    if known.given is not lanes or known.low is not low or known.high is not high:
        known.given, known.low, known.high, known.answer = lanes, low, high, lanes.where(machine.unpack(low, high))
    return known.answer
