"""Runs kernels while looking for faults: bad accesses, offsets that overflow, false promises, and races."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import ClassVar

import numpy as np

from tilewright import ir
from tilewright.errors import KernelError, Span, Suspicion, TilewrightError
from tilewright.interpreter.arithmetic import Array, bits_of, numpy_type
from tilewright.interpreter.coverage import Coverage
from tilewright.interpreter.overflow import OverflowTracker
from tilewright.interpreter.program import Launch, Program, may_write, verb
from tilewright.interpreter.promises import breach_of
from tilewright.interpreter.provenance import HalfOverflowTracker, MaskedLaneTracker, NanTracker, Source
from tilewright.interpreter.races import RaceDetector, Timeline
from tilewright.ir import Op, Value

WARNINGS = ("nan", "float16", "unwritten", "masked")

# While an autotuner's configuration is being tried, its description. Such launches take back what they write.
trial: contextvars.ContextVar[str | None] = contextvars.ContextVar("trial", default=None)


class CannotTakeBack(Exception):
    """A trial was not run, because its writes could not be undone."""


class Checker:
    """Collects faults over any number of launches, one for each kind and place in the source.

    An illegal access is left out, with a load giving its fill value, so that the run goes on to the other faults.
    `warn` names some of `WARNINGS`, and `strict` counts them as faults. `architecture` is for inline PTX.
    """

    installed: ClassVar[Checker | None] = None

    def __init__(
        self,
        on_fault: Callable[[KernelError], object] | None = None,
        warn: Collection[str] = (),
        strict: bool = False,
        architecture: str | None = None,
    ) -> None:
        if unknown := sorted(set(warn) - set(WARNINGS)):
            raise TilewrightError(f"there is no warning called {unknown[0]!r}", hint=f"some: {', '.join(WARNINGS)}")
        self.on_fault, self.warn, self.strict, self.architecture = on_fault, frozenset(warn), strict, architecture
        self.launches = 0
        self.found_elsewhere: set[tuple[str, str]] = set()  # the severity and place of what pytest has reported
        self.coverage: contextvars.ContextVar[Coverage | None] = contextvars.ContextVar("coverage", default=None)
        self._found: dict[tuple[str, frozenset[Span | None]], KernelError] = {}

    @property
    def faults(self) -> list[KernelError]:
        return [each for each in self._found.values() if each.severity == "error"]

    @property
    def warnings(self) -> list[KernelError]:
        return [each for each in self._found.values() if each.severity == "warning"]

    def clear(self) -> None:
        """Forgets what has been found, so that it is reported again."""
        self._found, self.launches = {}, 0

    @contextlib.contextmanager
    def install(self) -> Iterator[Checker]:
        """Checks every launch that the interpreter runs meanwhile, in any thread."""
        previous, Checker.installed = Checker.installed, self
        try:
            yield self
        finally:
            Checker.installed = previous

    def has_reported(self, kind: str) -> bool:
        return any(reported == kind for reported, _ in self._found)

    def report(self, kind: str, places: Sequence[Span | None], describe: Callable[[], KernelError]) -> None:
        key = (kind, frozenset(places))
        if key in self._found:
            return
        found = self._found[key] = describe()
        if self.strict:
            found.severity = "error"
        if configuration := trial.get():
            found.message += f", with the configuration {configuration}"
        if self.on_fault:
            self.on_fault(found)

    @contextlib.contextmanager
    def watch(self, launch: Launch) -> Iterator[Callable[[tuple[int, ...]], Program]]:
        """Gives the maker of the launch's programs."""
        is_opaque = any(map(may_write, launch.kernel.walk()))  # what inline PTX writes and orders cannot be followed
        if trial.get() and is_opaque:
            raise CannotTakeBack
        self.launches += 1
        launch.architecture = self.architecture or launch.architecture
        launch.memory.journal = [] if trial.get() else None
        contested = set() if is_opaque else _contested(launch)
        races = RaceDetector(min((op.pointer.pointee.size for op in contested), default=1))
        coverage = Coverage(launch.kernel, launch.memory) if "unwritten" in self.warn and not is_opaque else None
        self.coverage.set(coverage)
        try:
            yield functools.partial(_CheckedProgram, _Shared(self, races, contested, coverage), launch)
        finally:
            launch.memory.undo()


def _contested(launch: Launch) -> set[ir.Access]:
    """The accesses to memory that another program may write."""
    if launch.grid == (1, 1, 1):
        return set()
    accesses, reach = [op for op in launch.kernel.walk() if isinstance(op, ir.Access)], launch.memory.reach
    written = {extent for op in accesses if op.effects & ir.Effect.WRITE for extent in reach(op)}
    return {op for op in accesses if any(a.start < b.stop and b.start < a.stop for a in reach(op) for b in written)}


@dataclasses.dataclass
class _Shared:
    """What the programs of one checked launch have in common."""

    checker: Checker
    races: RaceDetector
    contested: set[ir.Access]
    coverage: Coverage | None


class _CheckedProgram(Program):
    def __init__(self, shared: _Shared, launch: Launch, program_id: tuple[int, ...]) -> None:
        super().__init__(launch, program_id)
        self.checker, self.races, self.contested = shared.checker, shared.races, shared.contested
        self.coverage, self.timeline = shared.coverage, Timeline(program_id)
        self.overflows = OverflowTracker(self.values)
        self.nans = NanTracker(self.values) if "nan" in self.checker.warn else None
        self.masked_lanes = MaskedLaneTracker(self.values) if "masked" in self.checker.warn else None
        self.halves = HalfOverflowTracker(self.values) if "float16" in self.checker.warn else None
        self.trackers = [each for each in (self.overflows, self.nans, self.masked_lanes, self.halves) if each]
        self.has_made_up_values = False  # for an illegal load. What comes of them says nothing about the kernel

    def execute(self, op: Op) -> None:
        super().execute(op)
        for tracker in self.trackers:
            tracker.follow(op)
        if type(op) is ir.Hint and (breach := breach_of(op, self.values[op.x])):
            message = f"false promise that {breach.problem} ({self.place(breach.wrong)})"
            error = KernelError(message, op.span, "the compiler relies on it, and may give wrong results")
            self.checker.report("promise", [op.span], lambda: error)

    def hand_over(self, sources: Sequence[Value], destinations: Sequence[Value]) -> None:
        super().hand_over(sources, destinations)
        for tracker in self.trackers:
            tracker.hand_over(sources, destinations)

    def inline_ptx(self, op: ir.InlineAsm) -> list[Array]:
        try:
            return super().inline_ptx(op)
        except KernelError as error:
            fault = KernelError(f"{error.message} (program {self.id})", op.span)
            self.checker.report("inline PTX", [op.span], lambda: fault)
            return [np.zeros(op.shape, numpy_type(dtype)) for dtype in op.dtypes]

    def touch(self, op: ir.Access) -> tuple[Array, Array]:
        addresses, live = self.locate(op)
        overflowed = self.check_overflow(op, live)
        live = np.array(live)
        while live.any() and (violation := self.memory.violation(op, addresses[live])):
            if not overflowed:
                describe = functools.partial(self.access_error, op, addresses[live], live, violation)
                self.checker.report(violation.problem, [op.span], describe)
            live[live.copy()] = ~violation.wrong
            self.has_made_up_values |= isinstance(op, ir.Load | ir.BoxLoad)
        if op in self.contested and live.any():
            self.check_races(op, addresses[live], live)
        if isinstance(op, ir.Store | ir.Atomic):
            self.check_stored(op, addresses, live)
        return addresses[live], live

    def check_stored(self, op: ir.Store | ir.Atomic, addresses: Array, live: Array) -> None:
        def destination(among: Array) -> str:
            return f"{self.memory.name(op, int(addresses[among][0]))} at {op.span} ({self.place(among)})"

        if self.coverage:
            self.coverage.record(op, addresses[live])
        if self.has_made_up_values:
            return
        if self.halves and (found := self.halves.stored(op, live)):
            self.report_half_overflow(found[0], destination(found[1]))
        if self.nans and (found := self.nans.stored(op, live)):
            self.report_nan(found[0], destination(found[1]))
        if self.masked_lanes and (found := self.masked_lanes.stored(op, live)):
            self.report_masked_lane(found[0], destination(found[1]))

    def report_nan(self, source: Source, destination: str) -> None:
        if not isinstance(source.op, ir.Access):
            cause = f" from {source.detail}" if source.detail else ""
            warning = Suspicion(f"a NaN arises here{cause}, and reaches {destination}", source.op.span)
        elif self.checker.has_reported("nan"):  # an earlier kernel may well have left it there
            return
        else:
            hint = "it was in memory before the launch, or is the load's `other`"
            warning = Suspicion(f"a NaN is loaded here, and reaches {destination}", source.op.span, hint)
        self.checker.report("nan", [warning.span], lambda: warning)

    def report_half_overflow(self, source: Source, destination: str) -> None:
        message = f"this result is too large for float16, and its infinity changes {destination}"
        warning = Suspicion(message, source.op.span, "float16 ends at 65504: compute in float32")
        self.checker.report("float16", [warning.span], lambda: warning)

    def report_masked_lane(self, source: Source, destination: str) -> None:
        if source.load:
            message = f"lanes that the load at {source.load.span} masked off change this result, and so {destination}"
            hint = "give them a value that changes nothing, with `other=` or tl.where"
        else:
            message = f"a lane that this load masked off reaches {destination}"
            hint = "mask the store alike, or say with `other=` what the lane holds"
        self.checker.report("masked", [source.op.span], lambda: Suspicion(message, source.op.span, hint))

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
