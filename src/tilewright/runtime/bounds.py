"""Launches code that was compiled with `check_bounds=True`, waits for it, and reads its report."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tilewright import ir
from tilewright.errors import KernelError, LaunchError
from tilewright.interpreter.checker import CannotTakeBack, Checker, trial
from tilewright.interpreter.program import VERBS
from tilewright.language import dtypes
from tilewright.passes.bounds_checks import Site
from tilewright.runtime import devices
from tilewright.runtime.arrays import EVERYWHERE, Array
from tilewright.runtime.devices.protocol import Device, Launch, Program

if TYPE_CHECKING:
    from tilewright.runtime.compiled import CompiledKernel

_FARTHEST = 1 << 61  # stands for the ends of an array whose size is unknown
_REPORT = "the report of the bounds checks"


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
        self.spill_bytes = self.program.spill_bytes
        self._clean_reports: list[Array] = []  # that are all zeros, and not in use

    def launch(self, launch: Launch) -> None:
        if self.home.is_capturing(launch.stream):
            raise LaunchError("a launch that checks bounds waits for its result, so no graph can capture it", self.span)
        arrays = dict(zip(self.checks.pointers, launch.arrays.items(), strict=True))
        with self._taken_back(launch.stream, arrays) if trial.get() else contextlib.nullcontext():
            words = self._run(launch)
        checker = Checker.installed
        if checker:
            checker.launches += 1
        for site, word in zip(self.checks.sites, words, strict=True):
            describe = functools.partial(_describe, site, word >> 1, *arrays[site.parameter])
            if word and checker:
                checker.report("out-of-bounds", [site.span], describe)
            elif word:
                raise describe()

    def _run(self, launch: Launch) -> list[int]:
        words = np.zeros(len(self.checks.sites) + 1, np.int64)  # never empty
        report = self._clean_report(words, launch.stream)
        ends = [end for array in launch.arrays.values() for end in _ends(array)]
        values, arrays = [*launch.values, *ends, report.address], {**launch.arrays, _REPORT: report}
        self.program.launch(launch._replace(values=values, arrays=arrays))
        self.home.copy(words.ctypes.data, report.address, words.nbytes, launch.stream)
        self.home.synchronize()
        if not words.any():
            self._clean_reports.append(report)
        return words[:-1].tolist()

    def _clean_report(self, zeros: np.ndarray, stream: int) -> Array:
        with contextlib.suppress(IndexError):
            return self._clean_reports.pop()
        owner, address = self.home.allocate(zeros.nbytes)
        self.home.copy(address, zeros.ctypes.data, zeros.nbytes, stream)
        return Array(owner, address, dtypes.int64, self.home.place, address, address + zeros.nbytes)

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


def _ends(array: Array) -> tuple[int, int]:
    low, high = array.storage()
    return (-_FARTHEST, _FARTHEST) if (low, high) == EVERYWHERE else (low - array.address, high - array.address)


def _describe(site: Site, offset: int, name: str, array: Array) -> KernelError:
    (start, end), size = _ends(array), site.element_bytes
    first, last = -(-start // size), end // size - 1
    limits = f"where only {first} to {last} exist" if first <= last else "which has no elements"
    return KernelError(f"out-of-bounds {VERBS[site.effects]} {name}[{offset // size}], {limits}", site.span)
