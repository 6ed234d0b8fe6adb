"""What the runtime needs from a kind of device. A new kind subclasses these, and adds a row to `KINDS`."""

from __future__ import annotations

import abc
import ctypes
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import ir
from tilewright.runtime.arrays import HOST, Array
from tilewright.system import cached_property
from tilewright.targets.binary import Binary, Options

Grid = tuple[int, int, int]
Number = int | float  # a run-time argument; a pointer is its address


class Launch(NamedTuple):
    grid: Grid  # never empty
    values: Sequence[Number]  # in the order of `Kernel.params`
    arrays: Mapping[str, Array]  # by parameter name, for devices that check accesses or must translate addresses
    stream: int = 0


class NativeCall(NamedTuple):
    """How the native launcher starts a program without Python. `runtime.native.launcher` gives the words' layout."""

    kind: str  # "host", "cuda" or "hip"
    words: Sequence[int]
    raise_error: Callable[[int], object]  # given the status that the call returned, if it was not zero
    pointer_query: int = 0  # the address of cuPointerGetAttribute, which tells whether host memory is pinned
    added: Sequence[ir.Element] = ()  # parameters that the program takes after the kernel's own


class Program(abc.ABC):
    """A kernel that has been loaded on a device."""

    handle = 0
    registers: int | None = None
    spill_bytes: int | None = None

    @abc.abstractmethod
    def launch(self, launch: Launch) -> None: ...

    def bound(self, launch: Launch) -> Callable[[int], None]:
        """The launch as a function of its stream, with as little as possible left to do on the host."""
        return lambda stream: self.launch(launch._replace(stream=stream))

    def native_call(self) -> NativeCall | None:
        return None

    def detour(self, seen: Any, slow: Callable[..., Any]) -> Callable[..., Any] | None:
        """With no native call: what takes over calls like a `native.Seen`, and gives `slow` those that it cannot."""
        return None

    @cached_property
    def is_repeatable(self) -> bool:
        return self.native_call() is not None


class Device(abc.ABC):
    """A processor, together with the target that code for it is compiled for. The defaults suit the host."""

    name: str  # the model, as tuning results record it
    target: str
    place = HOST
    largest_grid: Grid = (2**31 - 1,) * 3
    has_real_timing = True  # False where time says nothing about the kernel, as in a simulator

    @property
    def launch_target(self) -> str:
        """The name that selects this device in `target=`."""
        return self.target

    @abc.abstractmethod
    def load(self, binary: Binary, params: Sequence[ir.Element]) -> Program:
        """Raises OutOfResources if the kernel does not fit."""

    def adjust(self, options: Options) -> Options:
        """Adds the device's limits, and drops what makes no difference here so that fewer variants are compiled."""
        return options

    def properties(self) -> dict[str, int]:
        """In Triton's names. A host reports the figures of a plausible GPU, since callers divide by them."""
        return {
            "multiprocessor_count": 1,
            "max_shared_mem": 232448,
            "max_num_regs": 65536,
            "warpSize": 32,
            "sm_clock_rate": 0,
            "mem_clock_rate": 0,
            "mem_bus_width": 0,
        }

    def current_stream(self) -> int:
        return 0

    def is_capturing(self, stream: int) -> bool:
        """Is work on `stream` being recorded into a graph rather than run?"""
        return False

    def make_wait(self, stream: int, other: int) -> None:
        """What `stream` is given from now on starts after all that `other` has been given."""
        return

    def keep_until_done(self, owners: Sequence[object], stream: int) -> None:
        """Holds `owners` until the work that is on `stream` has finished, and drops earlier ones that may go."""
        return

    def synchronize(self) -> None:
        return None

    def allocate(self, size: int) -> tuple[object, int]:
        """Uninitialised memory: an object that frees it when it goes, and the address."""
        import numpy

        block = numpy.empty(size, numpy.uint8)
        return block, block.ctypes.data

    def copy(self, destination: int, source: int, size: int, stream: int = 0) -> None:
        """Either address may be on the device or on the host."""
        ctypes.memmove(destination, source, size)

    def timer(self, stream: int) -> Timer:
        return Timer()


class Timer:
    """Times calls on a device. `sample` need not wait for the device; `milliseconds` does."""

    def __init__(self) -> None:
        self.samples: list[Any] = []

    def sample(self, call: Callable[[], object]) -> None:
        start = time.perf_counter()
        call()
        self.samples.append((time.perf_counter() - start) * 1e3)

    def milliseconds(self) -> list[float]:
        """The samples taken since the last call."""
        samples, self.samples = self.samples, []
        return samples


def argument_bytes(element: ir.Element, value: Number) -> bytes:
    """A run-time argument as the kernel takes it."""
    if not element.is_float:
        return (int(value) % (1 << 8 * element.size)).to_bytes(element.size, "little")
    if element is ir.f64:
        return struct.pack("<d", value)
    if element is ir.f32:
        return bytes(ctypes.c_float(value))
    import numpy

    from tilewright.interpreter.arithmetic import from_python  # which rounds and saturates as the language does

    with numpy.errstate(all="ignore"):
        return from_python(value, element).tobytes()


def argument_slots(params: Sequence[ir.Element], values: Sequence[Number]) -> bytes:
    """Eight bytes for each argument, with the value in the low ones."""
    return b"".join([argument_bytes(*pair).ljust(8, b"\0") for pair in zip(params, values, strict=True)])
