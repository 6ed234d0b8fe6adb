"""What NVIDIA's driver and AMD's HIP runtime do alike, under different names: memory, streams and timing by events."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.errors import TilewrightError
from tilewright.runtime.devices import gpu_abi
from tilewright.runtime.devices.protocol import Device, Timer
from tilewright.system import cached_property

_keeping = threading.RLock()


class Calls(NamedTuple):
    """One library's names for the functions whose parameters are the same in both."""

    synchronize: str
    is_capturing: str
    free: str
    fill: str
    record_event: str
    await_event: str
    await_event_on_stream: str
    time_between: str
    destroy_event: str


class Gpu(Device):
    largest_grid = gpu_abi.LARGEST_GRID
    driver: Any  # the opened library, with `call` and `query`
    calls: Calls
    property_attributes: Mapping[str, int]
    flush_bytes: int  # enough to empty the last-level cache

    @abc.abstractmethod
    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes this the device that the calling thread's calls go to, for a while."""

    @abc.abstractmethod
    def attribute(self, attribute: int) -> int: ...

    @abc.abstractmethod
    def new_event(self) -> int: ...

    @abc.abstractmethod
    def new_memory(self, size: int) -> int: ...

    @abc.abstractmethod
    def has_happened(self, event: int) -> bool: ...

    def call(self, name: str, *args: object) -> None:
        with self.current():
            self.driver.call(name, *args)

    def query(self, result_type: Any, name: str, *args: object) -> Any:
        with self.current():
            return self.driver.query(result_type, name, *args)

    def properties(self) -> dict[str, int]:
        return {name: self.attribute(attribute) for name, attribute in self.property_attributes.items()}

    def _torch(self) -> Any:
        """PyTorch, if it has begun to use this kind of GPU."""
        torch = sys.modules.get("torch")
        if torch is None or bool(torch.version.hip) != (self.place.kind == "hip"):
            return None
        return torch if torch.cuda.is_initialized() else None

    def current_stream(self) -> int:
        torch = self._torch()
        return torch._C._cuda_getCurrentRawStream(self.place.ordinal) if torch else 0

    def is_capturing(self, stream: int) -> bool:
        status = ctypes.c_int()
        self.call(self.calls.is_capturing, stream, ctypes.byref(status))
        return status.value != 0

    def _event_after(self, stream: int) -> int:
        event = self.new_event()
        self.call(self.calls.record_event, event, stream)
        return event

    def make_wait(self, stream: int, other: int) -> None:
        event = self._event_after(other)
        try:
            self.call(self.calls.await_event_on_stream, stream, event, 0)
        finally:
            self.call(self.calls.destroy_event, event)  # the driver keeps it for as long as the wait needs it

    @cached_property
    def _kept(self) -> dict[int, Sequence[object]]:
        """What unfinished launches use, by the event that follows each, oldest first."""
        return {}

    def keep_until_done(self, owners: Sequence[object], stream: int) -> None:
        if not (owners or self._kept) or self.is_capturing(stream):  # asking about an event would end a capture
            return
        with _keeping:
            while self._kept and self.has_happened(oldest := next(iter(self._kept))):
                del self._kept[oldest]
                self.call(self.calls.destroy_event, oldest)
            if owners:
                self._kept[self._event_after(stream)] = owners

    def synchronize(self) -> None:
        self.call(self.calls.synchronize)

    def allocate(self, size: int) -> tuple[object, int]:
        if torch := self._torch():  # its allocator may be holding all of the device's free memory
            tensor = torch.empty(size, dtype=torch.uint8, device=f"{self.place.torch_kind}:{self.place.ordinal}")
            return tensor, tensor.data_ptr()
        owner, address = _Allocation(), self.new_memory(max(size, 1))
        weakref.finalize(owner, self._free, address).atexit = False
        return owner, address

    def _free(self, address: int) -> None:
        with contextlib.suppress(TilewrightError):  # the device may be lost, and the memory with it
            self.call(self.calls.free, address)

    def timer(self, stream: int) -> Timer:
        return EventTimer(self, stream)


class _Allocation:
    """Frees device memory when the last reference to it goes."""


class EventTimer(Timer):
    """Times on the device, with its caches emptied before each sample.

    Emptying them also keeps the device busy while the host prepares the launch, so host time stays out of the sample.
    """

    def __init__(self, device: Gpu, stream: int) -> None:
        super().__init__()
        self.device, self.stream = device, stream
        self.flush_memory: tuple[object, int] = None, 0
        self.flush_bytes = 0
        for size in (device.flush_bytes >> shift for shift in (0, 2, 4)):  # a nearly full device must do with less
            with contextlib.suppress(RuntimeError):
                self.flush_memory, self.flush_bytes = device.allocate(size), size
                break

    def sample(self, call: Callable[[], object]) -> None:
        device, calls = self.device, self.device.calls
        start, end = device.new_event(), device.new_event()
        try:
            with device.current():
                for _ in range(self.flush_bytes and device.flush_bytes // self.flush_bytes):
                    device.driver.call(calls.fill, self.flush_memory[1], 0, self.flush_bytes, self.stream)
                device.driver.call(calls.record_event, start, self.stream)
                call()
                device.driver.call(calls.record_event, end, self.stream)
        except BaseException:
            with contextlib.suppress(TilewrightError):
                self._destroy(start, end)
            raise
        self.samples.append((start, end))

    def milliseconds(self) -> list[float]:
        events, self.samples, times = self.samples, [], []
        for start, end in events:
            self.device.call(self.device.calls.await_event, end)
            times.append(self.device.query(ctypes.c_float, self.device.calls.time_between, start, end))
            self._destroy(start, end)
        return times

    def _destroy(self, *events: int) -> None:
        for event in events:
            self.device.call(self.device.calls.destroy_event, event)
