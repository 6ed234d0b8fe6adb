"""Takes a typed kernel through the front end, the passes and a back end, unless the cache has the result."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import operator
import os
import re
import time
import types
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tilewright import ir, targets
from tilewright.errors import CompilationError
from tilewright.ir.feedback import Feedback
from tilewright.language.context import Settings
from tilewright.language.dependencies import Dependencies, Gaps
from tilewright.runtime import cache, forking
from tilewright.runtime.source import ASTSource
from tilewright.schedule import Schedule
from tilewright.targets.binary import Binary, Options

if TYPE_CHECKING:
    from tilewright.frontend.observations import Observations


class Interface(NamedTuple):
    """A kernel's run-time parameters, and the positions of those through which it may read and write."""

    params: tuple[ir.Element, ...]
    read: frozenset[int]
    written: frozenset[int]
    feedback: Feedback
    addressing: frozenset[int] = frozenset()  # the parameters that some address depends on
    involves_peers: bool = False  # see `peers`

    def hazards(self, overlaps: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        """Those pairs of overlapping parameters whose accesses must be kept in order."""
        return [pair for pair in overlaps if not self.written.isdisjoint(pair)]


class CompileTimes(NamedTuple):
    """In microseconds, with Triton's names."""

    ir_initialization: int
    lowering_stages: list[tuple[str, int]]
    store_results: int

    @property
    def total_lowering(self) -> int:
        return sum(taken for _, taken in self.lowering_stages)

    @property
    def total(self) -> int:
        return self.ir_initialization + self.total_lowering + self.store_results


class Built(NamedTuple):
    key: str
    interface: Interface
    binary: Binary
    times: CompileTimes | None = None  # None if it came from the cache


Front = tuple[ir.Kernel, Interface]
Lowering = Callable[[ir.Kernel, str, Options], Binary]


def gaps_of(found: Iterable[Dependencies]) -> Gaps:
    return functools.reduce(operator.or_, (dependencies.gaps for dependencies in found))


class Reading:
    """What the front end made of a kernel whose key has gaps. Its IR stands in for what the key lacks."""

    def __init__(self, source: ASTSource, settings: Settings, found: Sequence[Dependencies]) -> None:
        from tilewright.frontend.observations import Observations

        self._found = found
        self._observations = None if gaps_of(found).is_opaque else Observations(settings.shown_target)
        self._kernel, self.interface = _front_end(source, settings, self._observations)
        self.digest = cache.digest(ir.to_text(self._kernel))

    def front_end(self) -> Front:
        return self._kernel.clone(), self.interface

    def holds(self) -> bool:
        """Is it certain that the front end would give the same again?"""
        if self._observations is None or any(dependencies.changed() for dependencies in self._found):
            return False
        return self._observations.hold()


def lower(kernel: ir.Kernel, target: str, options: Options) -> Binary:
    """Everything after the front end. It needs nothing of the user's program, so another process can do it."""
    from tilewright import passes
    from tilewright.passes import bounds_checks

    stages = {"front end": ir.to_text(kernel)} if options.keep_stages else None
    passes.optimize(kernel, stages)
    if options.any_launch:  # it must serve the arguments that a forced schedule cannot
        options = dataclasses.replace(options, schedule=Schedule(), preferred_schedule=Schedule())
    else:
        passes.limit_launches(kernel)
    checks = bounds_checks.check_bounds(kernel) if options.check_bounds else None
    binary = targets.compile(kernel, target, options)
    binary.bounds_checks = checks
    binary.limits = kernel.limits
    binary.asm = {f"stage:{name}": text for name, text in (stages or {}).items()} | binary.asm
    binary.is_dependent = options.launch_pdl and binary.awaits_earlier_kernels()
    binary.is_cooperative = options.launch_cooperative_grid
    return binary


class Deferred(Exception):
    """The kernel was handed to a `Deferrer`. Building it again gives the result."""


class Deferrer(Protocol):
    def take(self, key: str) -> Built | None:
        """The result of an earlier `defer`, if there was one. It may have to be waited for."""

    def defer(self, key: str, known: str, front_end: Callable[[], Front], target: str, options: Options) -> None:
        """Raises `Deferred` if it takes the kernel on. Kernels with the same `known` have the same IR."""


deferrer: contextvars.ContextVar[Deferrer | None] = contextvars.ContextVar("deferrer", default=None)


def build(
    source: ASTSource, target: str, options: Options, settings: Settings, reading: Reading | None = None
) -> Built:
    with forking.postponed():
        known, front_end = _identify(source, settings, reading)
        if target == "interpreter":  # never stored: its IR may hold the user's own Python objects
            start = microseconds()
            kernel, interface = front_end()
            binary = Binary(target, kernel.name, b"", {"ttir": ir.to_text(kernel)}, kernel=kernel)
            return Built(cache.digest(known, target), interface, binary, CompileTimes(microseconds() - start, [], 0))
        key = _key(known, target, options)
        if batch := deferrer.get():
            if built := batch.take(key):
                return built
            batch.defer(key, known, front_end, target, options)
        return obtain(key, front_end, lower, target, options)


def begin(source: ASTSource, target: str, options: Options, settings: Settings, reading: Reading | None) -> None:
    """Offers the kernel to the deferrer, and leaves all else to `build`."""
    if (batch := deferrer.get()) and target != "interpreter":
        with forking.postponed():
            known, front_end = _identify(source, settings, reading)
            batch.defer(_key(known, target, options), known, front_end, target, options)


def _key(known: str, target: str, options: Options) -> str:
    libraries = [_library_digest(path) for _, path in options.extern_libs]
    return cache.digest(known, target, dataclasses.astuple(options), targets.toolchain(target), libraries)


def obtain(key: str, front_end: Callable[[], Front], lowering: Lowering, target: str, options: Options) -> Built:
    """Reads the entry from the cache, or compiles it and says how long that took."""
    marks: list[int] = []

    def compile_now() -> Built:
        marks.append(microseconds())
        kernel, interface = front_end()
        marks.append(microseconds())
        binary = lowering(kernel, target, options)
        marks.append(microseconds())
        return Built(key, interface, binary)

    built = cache.get_or_build(key, compile_now)
    if not marks:
        return built
    start, parsed, lowered = marks
    return built._replace(times=CompileTimes(parsed - start, [(target, lowered - parsed)], microseconds() - lowered))


def microseconds() -> int:
    return time.perf_counter_ns() // 1000


def interface_of(source: ASTSource, settings: Settings) -> Interface:
    """What `build` would find, at the cost of the front end alone."""
    with forking.postponed():
        known, front_end = _identify(source, settings)
        return cache.get_or_build(cache.digest(known, "interface"), lambda: front_end()[1])


def with_boxes(source: ASTSource, settings: Settings) -> ir.Kernel:
    """The tile IR as every back end sees it once it has recovered the boxes, for tools to read."""
    from tilewright import passes
    from tilewright.passes.boxes import recover_boxes

    kernel, _ = _front_end(source, settings)
    passes.optimize(kernel)
    passes.limit_launches(kernel)
    recover_boxes(kernel)
    return kernel


def kernel_name(source: ASTSource) -> str:
    """The function's own name, unless `@jit(repr=...)` makes another from the signature and the constants."""
    if (rename := getattr(source.fn, "repr", None)) is None:
        return source.name
    constants = {source.fn.arg_names[path[0]]: value for path, value in source.constants.items()}
    name = str(rename(types.SimpleNamespace(fn=source.fn, signature=source.signature, constants=constants)))
    return name if name == source.name else re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)


def _front_end(source: ASTSource, settings: Settings, observations: Observations | None = None) -> Front:
    from tilewright import frontend
    from tilewright.analysis.effects import accessed
    from tilewright.passes import dry_run
    from tilewright.passes.dead_code import backward_slice
    from tilewright.runtime.peers import involves_peers

    kernel = frontend.build_kernel(source.fn, source.arguments, settings, observations)
    if (name := kernel_name(source)) != source.name:
        kernel.name = name
    if source.is_dry:
        dry_run.make_dry(kernel)
    elements = tuple(param.element for param in kernel.params)
    needed = backward_slice(kernel.body, [op.pointer for op in kernel.walk() if isinstance(op, ir.Access)])
    addressing = frozenset(at for at, param in enumerate(kernel.params) if param in needed)
    return kernel, Interface(elements, *accessed(kernel), dry_run.feedback(kernel), addressing, involves_peers(kernel))


def _identify(source: ASTSource, settings: Settings, reading: Reading | None = None) -> tuple[str, Callable[[], Front]]:
    """A hash of all that decides the kernel's IR, and a function that gives that IR."""
    found: list[Dependencies] = []
    # Messages and line tables name the source's place. Its folder stays out, so that caches can move between machines.
    span = source.fn.span
    place = os.path.basename(span.file), span.line, kernel_name(source)
    known = cache.digest(cache.compiler_fingerprint(), source.hash(found), place, settings)
    if reading is None and gaps_of(found).is_closed:
        return known, lambda: _front_end(source, settings)
    reading = reading or Reading(source, settings, found)
    return cache.digest(known, reading.digest), reading.front_end


def _library_digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return cache.digest(file.read())
    except OSError as error:
        raise CompilationError(f"cannot read {path}, which extern_libs names: {error.strerror}") from None
