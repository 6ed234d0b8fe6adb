"""Runs the interpreter or a simulator on a GPU's arrays, by copying them to the host and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy

from tilewright import ir
from tilewright.errors import LaunchError
from tilewright.runtime.arrays import EVERYWHERE, HOST
from tilewright.runtime.devices.protocol import Device, Launch, Program
from tilewright.targets.binary import Binary, Options

ALIGNMENT = 256  # copies keep their addresses modulo this, since the code was specialised on alignment


class Staged(Device):
    has_real_timing = False

    def __init__(self, runner: Device, home: Device) -> None:
        self.runner, self.home = runner, home
        self.name, self.target, self.place = runner.name, runner.target, home.place
        self.largest_grid = runner.largest_grid

    @property
    def launch_target(self) -> str:
        return self.runner.launch_target

    def adjust(self, options: Options) -> Options:
        return self.runner.adjust(options)

    def current_stream(self) -> int:
        return self.home.current_stream()

    def load(self, binary: Binary, params: Sequence[ir.Element]) -> Program:
        return StagedProgram(self.runner.load(binary, params), params, self.home)


class StagedProgram(Program):
    def __init__(self, program: Program, params: Sequence[ir.Element], home: Device) -> None:
        self.program, self.params, self.home = program, params, home

    def launch(self, launch: Launch) -> None:
        storages = sorted({array.storage() for array in launch.arrays.values()})
        if EVERYWHERE in storages:
            raise LaunchError("an array of unknown size cannot be copied to the host")
        copies: dict[int, numpy.ndarray] = {}  # by address on the device
        for low, high in _merged(storages):
            block = numpy.empty(high - low + ALIGNMENT, numpy.uint8)
            copies[low] = block[(low - block.ctypes.data) % ALIGNMENT :][: high - low]
            self.home.copy(copies[low].ctypes.data, low, high - low, launch.stream)
        self.home.synchronize()

        arrays, moved = {}, {}
        for name, array in launch.arrays.items():
            low = max(start for start in copies if start <= array.storage()[0])
            copy = copies[low]
            shift = copy.ctypes.data - low
            moved[array.address] = array.address + shift
            bounds = {"address": array.address + shift, "low": low + shift, "high": low + shift + copy.size}
            arrays[name] = dataclasses.replace(array, owner=None, place=HOST, **bounds)  # type: ignore[arg-type]
        pairs = zip(self.params, launch.values, strict=True)
        values = [moved.get(int(value), value) if element.is_pointer else value for element, value in pairs]
        try:
            self.program.launch(Launch(launch.grid, values, arrays))
        finally:
            for low, copy in copies.items():
                self.home.copy(low, copy.ctypes.data, copy.size, launch.stream)
            self.home.synchronize()


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in ranges:
        if merged and (low < merged[-1][1] or low == merged[-1][0]):
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    return merged
