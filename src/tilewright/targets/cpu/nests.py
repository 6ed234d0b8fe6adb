"""Loop nests over a tile's shape. Each drives some sinks, which read whatever tiles they need one vector at a time.

The innermost loop is split by the bounds of the accesses in it. For a row of 781 elements in a tile of 1024:

    0 .. 776       live: plain loads and stores
    776 .. 784     edge: masked ones
    784 .. 1024    dead: loads are their fill values, so what depends only on those is computed once; stores are dropped

The bounds are found while the body is written, and computed in front of the loops afterwards. What is left of an
extent that is no multiple of the vector gets a narrower vector, so no lane is ever outside its tile.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from tilewright.ir import Shape
from tilewright.llvm.emitter import Reg
from tilewright.targets.cpu.buffers import loop_order
from tilewright.targets.cpu.indices import Index, Place, at
from tilewright.targets.cpu.tiles import Cursor, Tiles, Zone

State = list[Reg]


class Sink:
    """Something done at every position of a nest. It may carry a state along the innermost loop."""

    needs_one_axis = False  # must the lanes all lie along the innermost axis?

    def begin(self, lanes: int) -> State:
        return []

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        raise NotImplementedError

    def end(self, place: Place, state: State) -> None:
        """After the innermost loop."""

    def limit(self) -> Reg | None:
        """Once the live zone is written: an index along the innermost loop from which there is nothing to do."""
        return None

    def pad(self, start: Reg) -> None:
        """Tells that the dead zone just written runs from `start` to the end of every row."""


def floor_power(number: int) -> int:
    return 1 << number.bit_length() - 1


class Nest:
    """`steps` are those of the outer loops, where they are not 1. With `spread`, a short axis shares its vector with others."""

    def __init__(
        self,
        tiles: Tiles,
        sinks: Sequence[Sink],
        shape: Shape,
        axis: int,
        lanes: int,
        spread: bool = False,
        steps: dict[int, int] | None = None,
    ) -> None:
        self.out, self.sinks, self.shape, self.steps = tiles.out, sinks, shape, steps or {}
        self.outer = loop_order(shape, axis)
        self.axis = self.outer.pop()
        self.covered: list[int] = []  # axes that lie whole within each vector, innermost first
        spread &= not any(sink.needs_one_axis for sink in sinks)
        while spread and self.outer and shape[self.axis] == floor_power(shape[self.axis]) < lanes:
            lanes //= shape[self.axis]
            self.covered.append(self.axis)
            self.axis = self.outer.pop()
        self.step = min(lanes, floor_power(shape[self.axis]))

    def emit(self) -> None:
        with self.out.scope(), self.out.region():
            self._loops(self.outer, {})

    def _loops(self, axes: Sequence[int], indices: dict[int, Index]) -> None:
        if not axes:
            self._sweep(indices)
            return
        axis, step = axes[0], self.steps.get(axes[0], 1)
        self.out.each(
            self.shape[axis], lambda i: self._loops(axes[1:], {**indices, axis: at(i, (0,), step)}), step=step
        )

    def _place(self, indices: dict[int, Index], first: Reg, count: int) -> Place:
        axes = [self.axis, *reversed(self.covered)]
        lanes = itertools.product(range(count), *[range(self.shape[axis]) for axis in axes[1:]])
        own = {
            axis: at(first if axis == self.axis else self.out.i64(0), offsets, self.step)
            for axis, offsets in zip(axes, zip(*lanes, strict=True), strict=True)
        }
        return tuple([own.get(axis) or indices[axis] for axis in range(len(self.shape))])

    def _sweep(self, indices: dict[int, Index]) -> None:
        out, step, extent = self.out, self.step, self.shape[self.axis]
        whole = extent - extent % step
        states = [sink.begin(step) for sink in self.sinks]
        self._sizes = [len(state) for state in states]
        state = [reg for each in states for reg in each]
        with out.region():
            if whole == step:
                state = self._body(indices, Cursor(), out.i64(0), step, state)
            else:
                state = self._zones(indices, whole, state)
            if whole < extent:
                state = self._body(indices, Cursor(), out.i64(whole), extent - whole, state)
        place = self._place(indices, out.i64(0), 1)
        for sink, own in zip(self.sinks, self._split(state), strict=True):
            sink.end(place, own)

    def _split(self, state: State) -> list[State]:
        ends = itertools.accumulate(self._sizes)
        return [state[end - size : end] for end, size in zip(ends, self._sizes, strict=True)]

    def _body(self, indices: dict[int, Index], cursor: Cursor, first: Reg, count: int, state: State) -> State:
        cursor.index = None if self.covered else first
        place = self._place(indices, first, count)
        return [
            reg
            for sink, own in zip(self.sinks, self._split(state), strict=True)
            for reg in sink.step(place, cursor, own)
        ]

    def _zones(self, indices: dict[int, Index], whole: int, state: State) -> State:
        out, step = self.out, self.step

        def loop(cursor: Cursor, start: Reg, stop: Reg, state: State) -> State:
            return out.count(start, stop, step, state, lambda i, own: self._body(indices, cursor, i, step, own))

        def boundary(bounds: Sequence[Reg]) -> Reg:
            """The first vector that lies wholly at or after all of `bounds`."""
            return out.smin(functools.reduce(out.smax, bounds, out.i64(0)) + (step - 1) & -step, whole)

        live, live_start, live_stop = Cursor(Zone.LIVE, extent=whole), out.promise(), out.promise()
        state = loop(live, live_start, live_stop, state)
        start = boundary(live.lows)
        stop = out.smax(functools.reduce(out.smin, live.highs, out.i64(whole)) & -step, start)
        out.keep(live_start, start)
        out.keep(live_stop, stop)
        if not live.highs:
            return state

        def edge(position: Reg, own: State) -> State:
            """Those before the live zone and those after it share one loop."""
            index = (
                out.select(out.icmp("slt", position, start), position, position + (stop - start))
                if live.lows
                else position
            )
            return self._body(indices, Cursor(), index, step, own)

        dead_start, limits = out.promise(), [sink.limit() for sink in self.sinks]
        if live.lows:
            state = out.count(out.i64(0), dead_start - (stop - start), step, state, edge)
        else:
            state = out.count(stop, dead_start, step, state, edge)
        if all(limits):
            out.keep(dead_start, out.smax(boundary([limit for limit in limits if limit]), stop))
            return state
        dead = Cursor(Zone.DEAD, extent=whole)
        state = loop(dead, dead_start, out.i64(whole), state)
        padding = out.smax(boundary(dead.highs), stop)
        out.keep(dead_start, padding)
        if whole == self.shape[self.axis] and out.is_outside(padding):
            for sink in self.sinks:
                sink.pad(padding)
        return state
