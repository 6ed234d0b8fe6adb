"""Writes an operand of a narrow `dot` as *words*: 32 bits that hold neighbours along the inner axis.

A row-major left operand is in that form already, and the rows of a right one are interleaved. For bf16:

    b00 b01 b02 ...
    b10 b11 b12 ...    ->    (b00 b10) (b01 b11) (b02 b12) ...

An operand that is contiguous along its other axis makes its words the opposite way, and they are transposed in squares.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.llvm.emitter import Reg, bits_of, lanes_of, vector_of
from tilewright.targets.cpu.buffers import Buffer
from tilewright.targets.cpu.indices import Place, at, moved
from tilewright.targets.cpu.layouts import WORD_LANES, Pack
from tilewright.targets.cpu.nests import Nest, Sink, State
from tilewright.targets.cpu.peeling import Cursor
from tilewright.targets.cpu.tiles import Tiles

_MAGNITUDE = 0x7FFF  # of a bf16


class Packer(Sink):
    """For bf16 it also finds `buffer.least_exponent`, while the data is in registers anyway."""

    needs_one_axis = True

    def __init__(self, tiles: Tiles, op: Pack, buffer: Buffer) -> None:
        self.tiles, self.out, self.op, self.buffer = tiles, tiles.out, op, buffer
        shape, last = op.x.shape, len(op.x.shape) - 1
        self.group, self.is_turned = 4 // op.x.dtype.size, op.source_axis != last
        self.across = last if self.is_turned else last - 1
        # What one step reads, in words: so many vectors, of so many lanes.
        self.width = math.gcd(buffer.shape[op.inner_axis], WORD_LANES)
        self.height = self.width if self.is_turned else 1
        if op.source_axis == op.inner_axis:
            self.lanes, self.rows = self.width * self.group, self.height
        else:
            self.lanes = self.width if self.is_turned else math.gcd(shape[last], WORD_LANES * self.group)
            self.rows = self.height * self.group
        self.none_yet = self.out.const(vector_of("i16", self.lanes), _MAGNITUDE)
        self.least = self.out.alloca(self.none_yet.type, 16) if op.x.dtype.is_float else None

    def emit(self) -> None:
        out, op = self.out, self.op
        if self.least:
            out.store(self.none_yet, self.least, 16)
        Nest(self.tiles, [self], op.x.shape, op.source_axis, self.lanes, steps={self.across: self.rows}).emit()
        if self.least:
            least = out.intrinsic("i16", "vector.reduce.umin", out.load(self.none_yet.type, self.least, 16))
            self.buffer.least_exponent = out.resize(least, 32) + 1 >> 7

    def begin(self, lanes: int) -> State:
        return [self.out.load(self.none_yet.type, self.least, 16)] if self.least else []

    def end(self, place: Place, state: State) -> None:
        if self.least:
            self.out.store(state[0], self.least, 16)

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        tiles, out, op, group = self.tiles, self.out, self.op, self.group
        places = [moved(place, self.across, place[self.across].shifted(row)) for row in range(self.rows)]
        rows = [out.splat(tiles.read(op.x, each, cursor), self.lanes) for each in places]
        for row in rows if self.least else ():  # less one, so that zeros come last
            state = [out.intrinsic(row.type, "umin", state[0], row - 1 & _MAGNITUDE)]
        if op.source_axis != op.inner_axis:
            rows = [self._interleaved(rows[first : first + group]) for first in range(0, self.rows, group)]
        words = [out.bitcast(row, vector_of("i32", lanes_of(row.type) // group)) for row in rows]

        corner = tuple([index.first for index in place])
        *batch, top, left = moved(corner, op.inner_axis, corner[op.inner_axis].divided(group, out)[0])
        for offset, data in enumerate(out.transposed(words) if self.is_turned else words):
            count = min(lanes_of(data.type), WORD_LANES)
            for first in range(0, lanes_of(data.type), count):
                columns = left.plus(at(out.i64(0), range(first, first + count)), out)
                tiles.put(self.buffer, (*batch, top.shifted(offset), columns), out.part(data, first, count))
        return state

    def _interleaved(self, rows: Sequence[Reg]) -> Reg:
        if len(rows) == 1:
            return rows[0]
        out, half, lanes = self.out, len(rows) // 2, self.lanes
        unit = vector_of(f"i{half * bits_of(rows[0].type)}", lanes)
        first, second = (out.bitcast(self._interleaved(part), unit) for part in (rows[:half], rows[half:]))
        both = out.shuffle(first, second, [lane // 2 + lanes * (lane % 2) for lane in range(2 * lanes)])
        return out.bitcast(both, vector_of(f"i{bits_of(rows[0].type)}", lanes * len(rows)))
