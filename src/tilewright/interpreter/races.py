"""Finds accesses by two programs to one element, one of them a write, that nothing puts in order.

Only atomics order programs. A program's life is cut into segments, each ended by an atomic that releases. A *clock* is
a set of segments, held as the bits of an integer: those known to be over. A release adds the program's clock to the
element's, and an acquire adds the element's to the program's. So a race is found even though the programs happened
to run in an order that gave the right answer.

For each element we remember the last store, two loads and two atomics. That can miss a race, but never invents one.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import NamedTuple

import numpy as np

from tilewright import ir
from tilewright.interpreter.arithmetic import Array

_PAGE_BITS = 10
_STORES, _LOADS, _ATOMICS = (0,), (1, 2), (3, 4)  # rows of the history


@dataclasses.dataclass
class Timeline:
    """What one program knows. Its clock includes its own segments; `segment` is None until it is needed."""

    program: tuple[int, ...]
    clock: int = 0
    segment: int | None = None


class Event(NamedTuple):
    op: ir.Access
    program: tuple[int, ...]
    segment: int


class Race(NamedTuple):
    position: int  # among the addresses of the later access
    earlier: Event


class RaceDetector:
    """Watches one launch. A cell is `granule` bytes, the size of the smallest element that is accessed."""

    def __init__(self, granule: int) -> None:
        self.granule, self.segments = granule, 0
        self.events: list[Event] = []  # the history holds positions in here, or -1
        self.pages: dict[int, int] = {}
        self.history = np.empty((5, 0), np.int32)
        self.clocks = np.empty(0, object)

    def cells(self, addresses: Array, size: int) -> Array:
        """Columns of the history, in a row for each address."""
        numbers = addresses[:, None] // self.granule + np.arange(size // self.granule)
        pages, which = np.unique(numbers >> _PAGE_BITS, return_inverse=True)
        places = np.array([self.pages.setdefault(page, len(self.pages)) for page in pages.tolist()])
        if len(self.clocks) < len(self.pages) << _PAGE_BITS:
            more = len(self.pages) << _PAGE_BITS
            self.history = np.concatenate([self.history, np.full((5, more), -1, np.int32)], axis=1)
            self.clocks = np.concatenate([self.clocks, np.zeros(more, object)])
        return places[which.reshape(numbers.shape)] << _PAGE_BITS | numbers & (1 << _PAGE_BITS) - 1

    def unordered(self, events: Array, timeline: Timeline) -> Array:
        """Which of these events are not known to be over?"""
        distinct = [number for number in np.unique(events).tolist() if number >= 0]
        return np.isin(events, [n for n in distinct if not timeline.clock >> self.events[n].segment & 1])

    def access(self, op: ir.Access, addresses: Array, timeline: Timeline, harmless: Array = False) -> Race | None:
        """Records an access. `harmless` marks the elements of a store that already hold the value."""
        cells = self.cells(addresses, op.pointer.pointee.size)
        is_volatile = getattr(op, "volatile", False)
        order = "acquire" if is_volatile else getattr(op, "order", "relaxed")
        if order in ("acquire", "acq_rel"):
            seen = {id(clock): clock for clock in self.clocks[cells.ravel()]}
            timeline.clock = functools.reduce(operator.or_, seen.values(), timeline.clock)
        if is_volatile:
            return None
        own = {ir.Effect.READ: _LOADS, ir.Effect.WRITE: _STORES}.get(op.own_effects, _ATOMICS)
        race = None
        for row in range(len(self.history)):
            if race is None and (row not in own or own is _STORES):
                events = self.history[row, cells]
                racing = self.unordered(events, timeline) & ~np.reshape(harmless, (-1, 1))
                if racing.any():
                    race = Race(int(racing.any(1).argmax()), self.events[events[racing][0]])
        self.record(op, cells, own, timeline)
        if order in ("release", "acq_rel"):
            self.release(cells.ravel(), timeline)
        return race

    def record(self, op: ir.Access, cells: Array, rows: tuple[int, ...], timeline: Timeline) -> None:
        if timeline.segment is None:
            timeline.segment, self.segments = self.segments, self.segments + 1
            timeline.clock |= 1 << timeline.segment
        # The first row keeps an event until a later one is ordered after it, so two programs stay on record.
        keeps_first = self.unordered(self.history[rows[0], cells], timeline)
        self.history[np.where(keeps_first, rows[-1], rows[0]), cells] = len(self.events)
        self.events.append(Event(op, timeline.program, timeline.segment))

    def release(self, cells: Array, timeline: Timeline) -> None:
        before = self.clocks[cells]
        joined = {key: clock | timeline.clock for key, clock in {id(clock): clock for clock in before}.items()}
        self.clocks[cells] = np.array([joined[id(clock)] for clock in before], object)
        timeline.segment = None
