"""Launches code that was compiled with `check_bounds=True`, waits for it, and reads its report.

A repeated launch meets the native launcher twice, with only the arrays' ends worked out in between:

    kernel[grid](x, n)  ->  the kernel's launcher, which knows this kind of call  ->  _Repeater
                        ->  the program's launcher, as (grid, x, n, (start, end, report))  ->  the device
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright import ir
from tilewright.errors import KernelError, LaunchError
from tilewright.interpreter.checker import CannotTakeBack, Checker, trial
from tilewright.interpreter.program import VERBS
from tilewright.language import dtypes
from tilewright.passes.bounds_checks import Site
from tilewright.runtime import devices, native, specialize, streams
from tilewright.runtime.arrays import EVERYWHERE, Array
from tilewright.runtime.devices.protocol import Device, Grid, Launch, Program
from tilewright.runtime.grid import check_grid

if TYPE_CHECKING:
    from tilewright.runtime.compiled import CompiledKernel

Words = ctypes.Array[ctypes.c_int64]

_FARTHEST = 1 << 61  # stands for the ends of an array whose size is unknown
_REPORT = "the report of the bounds checks"
_ADDED = "the numbers of the bounds checks"


class BoundsCheckedProgram(Program):
    """Gives faults to the checker if one is installed, and otherwise raises the first."""

    def __init__(self, kernel: CompiledKernel, device: Device) -> None:
        self.interface, self.span = kernel.interface, kernel.src.fn.span
        assert kernel.binary.bounds_checks
        self.checks = kernel.binary.bounds_checks
        self.home = devices.open_device(device.place, None)  # which owns the memory, even for a simulator
        added: list[ir.Element] = [*[ir.i64] * (2 * len(self.checks.pointers)), ir.Pointer(ir.i64)]
        self.program = device.load(kernel.binary, [*self.interface.params, *added])
        self.handle, self.registers = self.program.handle, self.program.registers
        self.spill_bytes, self.is_repeatable = self.program.spill_bytes, self.program.is_repeatable
        self.launcher = native.Launcher(lambda *_: None)  # given every run-time argument, and then the added numbers
        self._clean_reports: list[Array] = []  # that are all zeros, and not in use
        self._last_report = 0  # its address

    def launch(self, launch: Launch) -> None:
        ends = [end for array in launch.arrays.values() for end in _ends(array)]

        def start(report: Array) -> bool:
            values, arrays = [*launch.values, *ends, report.address], {**launch.arrays, _REPORT: report}
            self.program.launch(launch._replace(values=values, arrays=arrays))
            return True

        self.refuse_capture(launch.stream)
        arrays = dict(zip(self.checks.pointers, launch.arrays.items(), strict=True))
        with self._taken_back(launch.stream, arrays) if trial.get() else contextlib.nullcontext():
            words = self.run(start, launch.stream)
        assert words is not None
        self.announce(words, list(launch.arrays), ends)

    def detour(self, seen: native.Seen, slow: Callable[..., Any]) -> Callable[..., Any] | None:
        native_call, repeater = self.program.native_call(), _Repeater(self, seen, slow)
        arguments = repeater.arguments_of(seen.written.values)
        ends = [end for array in seen.call.arrays.values() for end in _ends(array)]
        if native_call is None or repeater.ends_of(arguments) != ends or not self.launcher.go_native():
            return None
        passed = {name: arguments[name] for name in repeater.passed} | {_ADDED: (*ends, self._last_report)}
        call = seen.call
        call = dataclasses.replace(call, values=[*call.values], leaves=[*call.leaves], counts={**call.counts})
        for number in passed[_ADDED]:
            call.take(_ADDED, _ADDED, number)
        written = native.Written(list(passed.values()), (), list(passed), passed.keys())
        native_call = native_call._replace(added=[ir.i64] * len(passed[_ADDED]))
        self.launcher.remember(native.Seen(written, {}, call, seen.device, seen.kernel, native_call), native.Terms())
        return repeater

    def refuse_capture(self, stream: int) -> None:
        if self.home.is_capturing(stream):
            raise LaunchError("a launch that checks bounds waits for its result, so no graph can capture it", self.span)

    def run(self, start: Callable[[Array], object], stream: int) -> list[int] | None:
        """Gives the report's words, or None if `start`, given a report, says that it launched nothing."""
        words = self._zeros()
        report = self._clean_report(words, stream)
        self._last_report = report.address
        if is_launched := start(report):
            self.home.copy(ctypes.addressof(words), report.address, ctypes.sizeof(words), stream)
            self.home.synchronize()
        if not any(words):
            self._clean_reports.append(report)
        return words[:-1] if is_launched else None

    def announce(self, words: list[int], names: list[str], ends: list[int]) -> None:
        checker = Checker.installed
        if checker:
            checker.launches += 1
        for site, word in zip(self.checks.sites, words, strict=True):
            if not word:
                continue
            at = self.checks.pointers.index(site.parameter)
            describe = functools.partial(_describe, site, word >> 1, names[at], ends[2 * at], ends[2 * at + 1])
            if not checker:
                raise describe()
            checker.report("out-of-bounds", [site.span], describe)

    def _zeros(self) -> Words:
        return (ctypes.c_int64 * (len(self.checks.sites) + 1))()  # never empty

    def _clean_report(self, zeros: Words, stream: int) -> Array:
        with contextlib.suppress(IndexError):
            return self._clean_reports.pop()
        size = ctypes.sizeof(zeros)
        owner, address = self.home.allocate(size)
        self.home.copy(address, ctypes.addressof(zeros), size, stream)
        return Array(owner, address, dtypes.int64, self.home.place, address, address + size)

    @contextlib.contextmanager
    def _taken_back(self, stream: int, arrays: dict[int, tuple[str, Array]]) -> Iterator[None]:
        storages = {arrays[at][1].storage() for at in self.interface.written}
        if self.interface.feedback.strays or self.interface.involves_peers or EVERYWHERE in storages:
            raise CannotTakeBack
        saved = {low: np.empty(high - low, np.uint8) for low, high in sorted(storages) if low < high}
        for low, copy in saved.items():
            self.home.copy(copy.ctypes.data, low, copy.nbytes, stream)
        try:
            yield
        finally:
            for low, copy in saved.items():
                self.home.copy(low, copy.ctypes.data, copy.nbytes, stream)
            self.home.synchronize()


class _Repeater:
    """Takes the calls that the native launcher has found to be like one that was seen. It holds none of its arrays."""

    def __init__(self, program: BoundsCheckedProgram, seen: native.Seen, slow: Callable[..., Any]) -> None:
        self.program, self.slow, self.kernel, self.device = program, slow, seen.kernel, seen.device
        self.names, self.unwritten = seen.written.names, dict(seen.unwritten)
        self.passed = list(dict.fromkeys(leaf.argument for leaf in seen.call.leaves))
        self.holders = list(dict.fromkeys(leaf.argument for leaf in seen.call.leaves if leaf.given is Array))
        self.arrays = {name: dataclasses.replace(array, owner=None) for name, array in seen.call.arrays.items()}

    def __call__(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        program, arguments = self.program, self.arguments_of((*args, *kwargs.values()))
        stream, *others = streams.streams_of(self.arrays.values(), self.device)
        extents = self._extents(grid, arguments)
        if others or trial.get() or not all(extents):
            return self.slow(grid, *args, **kwargs)
        program.refuse_capture(stream)
        passed, ends = [arguments[name] for name in self.passed], self.ends_of(arguments)
        words = program.run(lambda report: program.launcher.entry(extents, *passed, (*ends, report.address)), stream)
        if words is None:
            return self.slow(grid, *args, **kwargs)
        program.announce(words, list(self.arrays), ends)
        return self.kernel

    def _extents(self, grid: Any, arguments: dict[str, Any]) -> Grid:
        """No programs, for a bad grid: the slow path says what is wrong with it."""
        try:
            return check_grid(grid(dict(arguments)) if callable(grid) else grid)
        except LaunchError:
            return 0, 0, 0

    def arguments_of(self, values: Sequence[Any]) -> dict[str, Any]:
        return self.unwritten | {name: value for name, value in zip(self.names, values, strict=True) if name}

    def ends_of(self, arguments: dict[str, Any]) -> list[int]:
        return [end for name in self.holders for end in _ends_inside(arguments[name])]


def _ends_inside(value: Any) -> list[int]:
    if hasattr(value, "untyped_storage"):  # far quicker than describing the tensor
        storage = value.untyped_storage()
        start = storage.data_ptr() - value.data_ptr()
        return [start, start + storage.nbytes()]
    return [end for array in specialize.arrays_in(value) for end in _ends(array)]


def _ends(array: Array) -> tuple[int, int]:
    low, high = array.storage()
    return (-_FARTHEST, _FARTHEST) if (low, high) == EVERYWHERE else (low - array.address, high - array.address)


def _describe(site: Site, offset: int, name: str, start: int, end: int) -> KernelError:
    size = site.element_bytes
    first, last = -(-start // size), end // size - 1
    limits = f"where only {first} to {last} exist" if first <= last else "which has no elements"
    return KernelError(f"out-of-bounds {VERBS[site.effects]} {name}[{offset // size}], {limits}", site.span)
