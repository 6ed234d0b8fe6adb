"""Runs kernels while looking for accesses out of bounds, offsets that overflow, and races between programs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from tilewright import ir
from tilewright.errors import KernelError, Span
from tilewright.interpreter.arithmetic import Array, bits_of
from tilewright.interpreter.overflow import OverflowTracker
from tilewright.interpreter.program import Launch, Program, verb
from tilewright.interpreter.races import RaceDetector, Timeline
from tilewright.ir import Op, Value


class Checker:
    """Collects faults over any number of launches, one for each kind and place in the source.

    An illegal access is left out, with a load giving its fill value, so that the run goes on to the other faults.
    """

    installed: ClassVar[Checker | None] = None

    def __init__(self, on_fault: Callable[[KernelError], object] | None = None) -> None:
        self.on_fault, self.launches = on_fault, 0
        self._faults: dict[object, KernelError] = {}

    @property
    def faults(self) -> list[KernelError]:
        return list(self._faults.values())

    @contextlib.contextmanager
    def install(self) -> Iterator[Checker]:
        """Checks every launch that the interpreter runs meanwhile, in any thread."""
        previous, Checker.installed = Checker.installed, self
        try:
            yield self
        finally:
            Checker.installed = previous

    def report(self, kind: str, places: Sequence[Span | None], describe: Callable[[], KernelError]) -> None:
        key = (kind, frozenset(places))
        if key not in self._faults:
            self._faults[key] = describe()
            if self.on_fault:
                self.on_fault(self._faults[key])

    def watch(self, launch: Launch) -> Callable[[tuple[int, ...]], Program]:
        """Gives the maker of the launch's programs."""
        self.launches += 1
        accesses = [op for op in launch.kernel.walk() if isinstance(op, ir.Access)]
        written = {extent for op in accesses if op.effects & ir.Effect.WRITE for extent in launch.memory.reach(op)}
        contested = {
            op
            for op in accesses
            if launch.grid != (1, 1, 1)
            and any(a.start < b.stop and b.start < a.stop for a in launch.memory.reach(op) for b in written)
        }
        races = RaceDetector(min((op.pointer.pointee.size for op in contested), default=1))
        return functools.partial(_CheckedProgram, self, races, contested, launch)


class _CheckedProgram(Program):
    def __init__(
        self,
        checker: Checker,
        races: RaceDetector,
        contested: set[ir.Access],
        launch: Launch,
        program_id: tuple[int, ...],
    ) -> None:
        super().__init__(launch, program_id)
        self.checker, self.races, self.contested = checker, races, contested
        self.timeline, self.overflows = Timeline(program_id), OverflowTracker(self.values)

    def execute(self, op: Op) -> None:
        super().execute(op)
        self.overflows.follow(op)

    def hand_over(self, sources: Sequence[Value], destinations: Sequence[Value]) -> None:
        super().hand_over(sources, destinations)
        self.overflows.hand_over(sources, destinations)

    def touch(self, op: ir.Access) -> tuple[Array, Array]:
        addresses, live = self.locate(op)
        overflowed = self.check_overflow(op, live)
        live = np.array(live)
        while live.any() and (violation := self.memory.violation(op, addresses[live])):
            if not overflowed:
                describe = functools.partial(self.access_error, op, addresses[live], live, violation)
                self.checker.report(violation.problem, [op.span], describe)
            live[live.copy()] = ~violation.wrong
        if op in self.contested and live.any():
            self.check_races(op, addresses[live], live)
        return addresses[live], live

    def check_overflow(self, op: ir.Access, live: Array) -> bool:
        unwrapped = self.overflows.wrapped.get(op.pointer)
        if unwrapped is None:
            return False
        meant, actual, live = np.broadcast_arrays(unwrapped.exact, self.values[op.pointer], live)
        wrong = live & (meant != actual)
        if not wrong.any():
            return False
        intended, reached = (self.memory.name(op, int(addresses[wrong][0])) for addresses in (meant, actual))
        message = f"32-bit overflow: the {verb(op)} {intended} at {op.span} goes to {reached} ({self.place(wrong)})"
        error = KernelError(message, unwrapped.culprit.span, "convert an operand with .to(tl.int64) first")
        self.checker.report("overflow", [error.span], lambda: error)
        return True

    def check_races(self, op: ir.Access, addresses: Array, live: Array) -> None:
        harmless = False
        if isinstance(op, ir.Store | ir.BoxStore):
            held = self.memory.read(addresses, op.pointer.pointee)
            harmless = bits_of(held) == bits_of(np.asarray(self.values[op.value])[live])
        race = self.races.access(op, addresses, self.timeline, harmless)
        if race is None:
            return

        def describe() -> KernelError:
            element, other = self.memory.name(op, int(addresses[race.position])), race.earlier
            message = (
                f"race: nothing orders this {verb(op)} {element} ({self.place(live, race.position)}) "
                f"and the {verb(other.op)} it by program {other.program} at {other.op.span}"
            )
            return KernelError(message, op.span, "programs run in any order, and only atomics can order them")

        self.checker.report("race", [op.span, race.earlier.op.span], describe)
