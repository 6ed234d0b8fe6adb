"""What loop nests do with the vectors that they compute: keep them, store them, or combine them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tilewright import ir
from tilewright.ir import DType, Value
from tilewright.llvm.emitter import Reg, lanes_of
from tilewright.targets.cpu.buffers import Buffer
from tilewright.targets.cpu.indices import Place, at, moved
from tilewright.targets.cpu.memory import Addresses
from tilewright.targets.cpu.nests import Sink, State
from tilewright.targets.cpu.tiles import Cursor, Tiles, Window, Zone


class Fill(Sink):
    """Writes a tile to a buffer, or to the part of one that starts at `shift` along `axis`."""

    def __init__(self, tiles: Tiles, value: Value, buffer: Buffer, axis: int = 0, shift: int = 0) -> None:
        self.tiles, self.value, self.buffer, self.axis, self.shift = tiles, value, buffer, axis, shift
        self.padding: tuple[Reg, Reg] | None = None
        self._dead_value: Reg | None = None
        self._dead_lanes = 1

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        data = self.tiles.read(self.value, place, cursor)
        self.tiles.put(self.buffer, moved(place, self.axis, place[self.axis].shifted(self.shift)), data)
        if self.value.shape == self.buffer.shape:
            cursor.filled[self.value] = self.buffer
        if cursor.zone is Zone.DEAD and cursor.sweeps(place[self.buffer.layout.axis]):
            self._dead_value = data if not lanes_of(data.type) and self.tiles.out.is_outside(data) else None
            self._dead_lanes = len(place[self.buffer.layout.axis].offsets)
        return state

    def pad(self, start: Reg, count: Reg, state: State) -> State:
        out, extent = self.tiles.out, self.value.shape[self.buffer.layout.axis]
        if self._dead_value and out.is_outside(start) and extent % self._dead_lanes == 0:
            self.padding = start, self._dead_value
        return state


class Turn(Sink):
    """Fills a buffer from a tile that is contiguous along another axis, in square blocks."""

    needs_one_axis = True

    def __init__(self, tiles: Tiles, value: Value, buffer: Buffer, source_axis: int, size: int) -> None:
        self.tiles, self.value, self.buffer, self.source_axis, self.size = tiles, value, buffer, source_axis, size

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        tiles, out, size = self.tiles, self.tiles.out, self.size
        axis, row, column = self.buffer.layout.axis, place[self.buffer.layout.axis], place[self.source_axis]
        rows = [tiles.read(self.value, moved(place, axis, row.shifted(k)), cursor) for k in range(size)]
        if self.value.element.is_bool:
            rows = [out.resize(data, 8) for data in rows]
        along = moved(place, axis, at(row.base, [row.offsets[0] + k for k in range(size)], row.multiple))
        for offset, data in zip(column.offsets, out.transposed([out.splat(data, size) for data in rows]), strict=True):
            tiles.put(self.buffer, moved(along, self.source_axis, at(column.base, (offset,), column.multiple)), data)
        return state


class Write(Sink):
    """If the run-time flag `bypass` is set, whole aligned vectors go straight to memory, past the caches."""

    def __init__(self, tiles: Tiles, store: ir.BoxStore, bypass: Reg | None) -> None:
        self.tiles, self.store, self.bypass = tiles, store, bypass
        self._window: Window | None = None

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        tiles, store = self.tiles, self.store
        data = tiles.read(store.value, place, cursor) if cursor.zone is not Zone.DEAD else None

        def write(where: Addresses, mask: Reg | None) -> list[Reg]:
            own = data or tiles.read(store.value, place, dataclasses.replace(cursor, known=dict(cursor.known)))
            if self.bypass and mask is None and cursor.zone is Zone.LIVE:
                tiles.memory.stream(store.pointer.pointee, where, own, self.bypass)
            else:
                tiles.memory.store(store.pointer.pointee, where, own, mask)
            return []

        _, window = tiles.touch(store, place, cursor, write)
        if cursor.zone is Zone.LIVE and not (store.mask and cursor.assumes_values):
            self._window = window
        return state

    def window(self) -> Window | None:
        return self._window


def identity(op: ir.Combining) -> float | None:
    """What changes nothing when combined with any element, if the function is one of the usual ones."""
    dtype = op.inputs[0].element
    if not isinstance(dtype, DType):
        return None
    if dtype.is_float:
        known = {"add": -0.0, "mul": 1.0, "min": math.nan, "max": math.nan, "min_nan": math.inf, "max_nan": -math.inf}
    else:
        known = {"add": 0, "mul": 1, "or": 0, "xor": 0, "and": -1, "min": dtype.highest, "max": dtype.lowest}
    return known.get(op.simple_fn or "")


class ReduceAlong(Sink):
    """Reduces the innermost axis: lane by lane through the loop, and across the lanes after it."""

    needs_one_axis = True

    def __init__(self, tiles: Tiles, op: ir.Reduce, buffers: Sequence[Buffer]) -> None:
        self.tiles, self.op, self.buffers, self.identity = tiles, op, buffers, identity(op)
        self._dead_value: Reg | None = None

    def begin(self, lanes: int) -> State:
        arithmetic, out, lanes = self.tiles.arithmetic, self.tiles.out, lanes if lanes > 1 else 0
        if self.identity is not None:
            return [arithmetic.constant(self.identity, self.op.inputs[0].dtype, lanes)]
        started = out.const("i1", 0)
        return [*(out.const(arithmetic.type(x.element, lanes), 0) for x in self.op.inputs), started]

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        tiles, out, op = self.tiles, self.tiles.out, self.op
        totals, lanes, count = state[: len(op.inputs)], lanes_of(state[0].type), len(place[op.axis].offsets)
        data = [tiles.read(x, place, cursor) for x in op.inputs]
        has_closed_form = self.identity is not None and op.simple_fn not in ("mul", "xor")
        if cursor.zone is Zone.DEAD and has_closed_form and not lanes_of(data[0].type) and out.is_invariant(data[0]):
            self._dead_value = data[0]
            return state
        if count < lanes:  # never the first step, unless there is an identity
            heads = tiles.combine(op, [out.part(total, 0, count) for total in totals], data)
            picks = [lanes + lane if lane < count else lane for lane in range(lanes)]
            merged = [
                out.shuffle(total, out.widened(head, lanes), picks) for total, head in zip(totals, heads, strict=True)
            ]
            return merged + state[len(totals) :]
        combined = [out.splat(total, lanes) for total in tiles.combine(op, totals, data)]
        if self.identity is not None:
            return combined
        return [*(out.choose(state[-1], a, b) for a, b in zip(combined, data, strict=True)), out.const("i1", 1)]

    def pad(self, start: Reg, count: Reg, state: State) -> State:
        """Takes in all the padding at once."""
        if not self._dead_value or self.identity is None:
            return state
        tiles, out, dtype, value = self.tiles, self.tiles.out, self.op.inputs[0].dtype, self._dead_value
        if self.op.simple_fn == "add":
            arithmetic, wide = tiles.arithmetic, ir.f32 if dtype.is_float and dtype.bits < 32 else dtype
            times = arithmetic.cast(count, ir.i64, wide) if dtype.is_float else out.resize(count, dtype.bits)
            value = arithmetic.cast(
                arithmetic.binary("mul", wide, arithmetic.cast(value, dtype, wide), times), wide, dtype
            )
        neutral = tiles.arithmetic.constant(self.identity, dtype)
        value = out.select(out.icmp("sgt", count, 0), value, neutral)
        lanes = lanes_of(state[0].type)
        first_lane = out.shuffle(out.splat(value, lanes), out.splat(neutral, lanes), [0, *range(lanes + 1, 2 * lanes)])
        return tiles.combine(self.op, state, [first_lane])

    def end(self, place: Place, state: State) -> None:
        tiles, out, op = self.tiles, self.tiles.out, self.op
        totals, lanes = state[: len(op.inputs)], lanes_of(state[0].type)
        while lanes > 1:
            lanes //= 2
            totals = tiles.combine(op, *([out.part(total, start, lanes) for total in totals] for start in (0, lanes)))
        if not self.buffers:
            tiles.scalars.update(zip(op.results, totals, strict=True))
        for buffer, total in zip(self.buffers, totals, strict=False):
            tiles.put(buffer, place[: op.axis] + place[op.axis + 1 :], total)


class ReduceAcross(Sink):
    """Reduces an outer axis, into the results' buffers."""

    needs_one_axis = True

    def __init__(self, tiles: Tiles, op: ir.Reduce, buffers: Sequence[Buffer]) -> None:
        self.tiles, self.op, self.buffers = tiles, op, buffers

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        tiles, out, op = self.tiles, self.tiles.out, self.op
        rest, is_first = place[: op.axis] + place[op.axis + 1 :], out.icmp("eq", place[op.axis].value(out), 0)
        data = [tiles.read(x, place, cursor) for x in op.inputs]
        lanes = max(len(index.offsets) for index in place)
        data = [out.splat(x, lanes if lanes > 1 else 0) for x in data]

        def combined() -> list[Reg]:
            totals = tiles.combine(op, [tiles.fetch(buffer, rest) for buffer in self.buffers], data)
            return [out.splat(total, lanes_of(x.type)) for total, x in zip(totals, data, strict=True)]

        for buffer, total in zip(self.buffers, out.branch(is_first, lambda: data, combined), strict=True):
            tiles.put(buffer, rest, total)
        return state


class Count(Sink):
    """A histogram, one element at a time, into a buffer of zeros."""

    def __init__(self, tiles: Tiles, op: ir.Histogram, buffer: Buffer) -> None:
        self.tiles, self.op, self.buffer = tiles, op, buffer

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        tiles, out = self.tiles, self.tiles.out
        x = tiles.read(self.op.x, place, cursor)
        with out.when(out.icmp("ult", x, self.op.bins)):
            bin = (at(out.resize(x, 64)),)
            tiles.put(self.buffer, bin, tiles.fetch(self.buffer, bin) + 1)
        return state
