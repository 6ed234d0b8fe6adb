"""An AMD GPU, through the HIP runtime that a ROCm build of PyTorch uses too."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_void_p
from typing import Any

from tilewright import ir
from tilewright.errors import LaunchError, OutOfResources, TilewrightError
from tilewright.gpu import log
from tilewright.runtime.arrays import Place
from tilewright.runtime.devices import gpu_abi
from tilewright.runtime.devices.protocol import Device, Grid, Launch, NativeCall, Program, Timer, argument_bytes
from tilewright.targets.amd import driver
from tilewright.targets.amd.driver import DeviceAttribute
from tilewright.targets.binary import Binary, Options

MOST_THREADS = 2**32 - 1  # along one axis of a launch
_PROPERTIES = {
    "multiprocessor_count": DeviceAttribute.MultiprocessorCount,
    "max_shared_mem": DeviceAttribute.MaxSharedMemoryPerBlock,
    "max_num_regs": DeviceAttribute.MaxRegistersPerBlock,
    "warpSize": DeviceAttribute.WarpSize,
    "sm_clock_rate": DeviceAttribute.ClockRate,
    "mem_clock_rate": DeviceAttribute.MemoryClockRate,
    "mem_bus_width": DeviceAttribute.MemoryBusWidth,
}


def check_grid(grid: Grid, threads: int) -> None:
    if grid[0] > (most := MOST_THREADS // threads):
        raise LaunchError(f"an AMD GPU runs at most {most} programs of {threads} threads along axis 0, not {grid[0]}")


class HipDevice(Device):
    largest_grid = gpu_abi.LARGEST_GRID

    def __init__(self, target: str | None, ordinal: int) -> None:
        self.runtime, self.place = driver.open_runtime(), Place("hip", ordinal)
        model, self.target = self.runtime.names(ordinal)
        self.name = model or self.target
        if target not in (None, self.target):
            raise LaunchError(f"code for {target} cannot run on {self.name}, which is {self.target}")
        self.shared_limit = self.attribute(DeviceAttribute.MaxSharedMemoryPerBlock)

    def attribute(self, attribute: DeviceAttribute) -> int:
        return self.runtime.query(c_int, "hipDeviceGetAttribute", attribute, self.place.ordinal)

    def call(self, name: str, *args: object) -> None:
        with self.runtime.on(self.place.ordinal):
            self.runtime.call(name, *args)

    def query(self, result_type: Any, name: str, *args: object) -> Any:
        with self.runtime.on(self.place.ordinal):
            return self.runtime.query(result_type, name, *args)

    def adjust(self, options: Options) -> Options:
        return dataclasses.replace(options, shared_limit=self.shared_limit)

    def properties(self) -> dict[str, int]:
        return {name: self.attribute(attribute) for name, attribute in _PROPERTIES.items()}

    def load(self, binary: Binary, params: Sequence[ir.Element]) -> Program:
        return HipProgram(self, binary, params)

    def current_stream(self) -> int:
        torch = _torch_on_hip()
        return torch._C._cuda_getCurrentRawStream(self.place.ordinal) if torch else 0

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self.call("hipStreamIsCapturing", stream, ctypes.byref(status))
        return status.value != 0

    def synchronize(self) -> None:
        self.call("hipDeviceSynchronize")

    def allocate(self, size: int) -> tuple[object, int]:
        if torch := _torch_on_hip():  # its allocator may be holding all of the device's free memory
            tensor = torch.empty(size, dtype=torch.uint8, device=f"cuda:{self.place.ordinal}")
            return tensor, tensor.data_ptr()
        owner, address = _Allocation(), self.query(c_void_p, "hipMalloc", max(size, 1))
        weakref.finalize(owner, self._free, address).atexit = False
        return owner, address

    def _free(self, address: int) -> None:
        with contextlib.suppress(TilewrightError):  # the device may be lost, and the memory with it
            self.call("hipFree", address)

    def copy(self, destination: int, source: int, size: int, stream: int = 0) -> None:
        """Waits for the copy, since HIP does not promise to have finished with the host's memory otherwise."""
        if size:
            self.call("hipMemcpyAsync", destination, source, size, driver.COPY_BY_ADDRESS, stream)
            self.call("hipStreamSynchronize", stream)

    def timer(self, stream: int) -> Timer:
        return EventTimer(self, stream)


class _Allocation:
    pass


def _torch_on_hip() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.version.hip and torch.cuda.is_initialized() else None


class HipProgram(Program):
    """Modules are never unloaded, and keep their image: a captured graph may hold their kernels for ever."""

    _images: list[bytes] = []  # noqa: RUF012

    def __init__(self, device: HipDevice, binary: Binary, params: Sequence[ir.Element]) -> None:
        self.device, self.binary, self.params, self.messages = device, binary, params, log.messages_of(binary)
        if binary.shared_bytes > device.shared_limit:
            raise OutOfResources(binary.shared_bytes, device.shared_limit, "shared memory")
        module = device.query(c_void_p, "hipModuleLoadData", binary.image)
        self._images.append(binary.image)
        self.handle = device.query(c_void_p, "hipModuleGetFunction", module, binary.name.encode())
        self.registers, self.spill_bytes = binary.registers, binary.spill_bytes
        self._log_lock = threading.Lock()

    def launch(self, launch: Launch) -> None:
        check_grid(launch.grid, self.binary.threads)
        parameters = [argument_bytes(*pair) for pair in zip(self.params, launch.values, strict=True)]
        if not self.messages:
            self._start(launch, parameters)
            return
        with self._log_lock:
            address = self._log[1]
            self.device.call("hipMemsetD8Async", address, 0, log.HEADER.size, launch.stream)
            self._start(launch, [*parameters, argument_bytes(ir.i64, address)])
            if not self.device.is_capturing(launch.stream):
                log.report(self.messages, functools.partial(self._read, address, launch.stream))

    def _start(self, launch: Launch, parameters: list[bytes]) -> None:
        pointers = ctypes.cast((ctypes.c_char_p * len(parameters))(*parameters), ctypes.POINTER(c_void_p))
        args = self.handle, *launch.grid, self.binary.threads, 1, 1, self.binary.shared_bytes, launch.stream, pointers
        if self.binary.extra.get("launch_cooperative_grid"):
            self.device.call("hipModuleLaunchCooperativeKernel", *args)
        else:
            self.device.call("hipModuleLaunchKernel", *args, None)

    def native_call(self) -> NativeCall | None:
        runtime, binary = self.device.runtime, self.binary
        if self.messages or binary.extra.get("launch_cooperative_grid"):
            return None
        words = [*map(runtime.address, ("hipModuleLaunchKernel", "hipGetDevice")), self.device.place.ordinal]
        words += self.handle, binary.threads, binary.shared_bytes, MOST_THREADS // binary.threads
        return NativeCall("hip", words, functools.partial(runtime.check, "hipModuleLaunchKernel"))

    @functools.cached_property
    def _log(self) -> tuple[object, int]:
        return self.device.allocate(log.size_for(self.messages))

    def _read(self, address: int, stream: int, offset: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self.device.copy(ctypes.addressof(buffer), address + offset, size, stream)
        return buffer.raw


class EventTimer(Timer):
    """Times on the device, with its caches emptied before each sample."""

    FLUSH_BYTES = 512 << 20  # twice the last-level cache of an MI300X

    def __init__(self, device: HipDevice, stream: int) -> None:
        super().__init__()
        self.device, self.stream = device, stream
        self.flush_memory = device.allocate(self.FLUSH_BYTES)

    def sample(self, call: Callable[[], object]) -> None:
        device = self.device
        start, end = (device.query(c_void_p, "hipEventCreate") for _ in range(2))
        try:
            device.call("hipMemsetD8Async", self.flush_memory[1], 0, self.FLUSH_BYTES, self.stream)
            device.call("hipEventRecord", start, self.stream)
            call()
            device.call("hipEventRecord", end, self.stream)
        except BaseException:
            with contextlib.suppress(TilewrightError):
                self._destroy(start, end)
            raise
        self.samples.append((start, end))

    def milliseconds(self) -> list[float]:
        events, self.samples, times = self.samples, [], []
        for start, end in events:
            self.device.call("hipEventSynchronize", end)
            times.append(self.device.query(c_float, "hipEventElapsedTime", start, end))
            self._destroy(start, end)
        return times

    def _destroy(self, *events: int) -> None:
        for event in events:
            self.device.call("hipEventDestroy", event)
