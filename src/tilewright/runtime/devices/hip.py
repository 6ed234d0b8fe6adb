"""An AMD GPU, through the HIP runtime that a ROCm build of PyTorch uses too."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import threading
from collections.abc import Sequence
from ctypes import c_int, c_void_p

from tilewright import ir
from tilewright.errors import LaunchError, OutOfResources
from tilewright.gpu import log
from tilewright.runtime.arrays import Place
from tilewright.runtime.devices import gpu_abi
from tilewright.runtime.devices.gpu import Calls, Gpu
from tilewright.runtime.devices.protocol import Grid, Launch, NativeCall, Program
from tilewright.system import cached_property
from tilewright.targets.amd import driver as hip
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


class HipDevice(Gpu):
    driver: hip.Runtime
    calls = Calls(
        synchronize="hipDeviceSynchronize",
        is_capturing="hipStreamIsCapturing",
        free="hipFree",
        fill="hipMemsetD8Async",
        record_event="hipEventRecord",
        await_event="hipEventSynchronize",
        await_event_on_stream="hipStreamWaitEvent",
        time_between="hipEventElapsedTime",
        destroy_event="hipEventDestroy",
    )
    property_attributes = _PROPERTIES
    flush_bytes = 512 << 20  # twice the last-level cache of an MI300X

    def __init__(self, target: str | None, ordinal: int) -> None:
        self.driver, self.place = hip.open_runtime(), Place("hip", ordinal)
        model, self.target = self.driver.names(ordinal)
        self.name = model or self.target
        if target not in (None, self.target):
            raise LaunchError(f"code for {target} cannot run on {self.name}, which is {self.target}")
        self.shared_limit = self.attribute(DeviceAttribute.MaxSharedMemoryPerBlock)

    def current(self) -> contextlib.AbstractContextManager[None]:
        return self.driver.on(self.place.ordinal)

    def attribute(self, attribute: int) -> int:
        return self.driver.query(c_int, "hipDeviceGetAttribute", attribute, self.place.ordinal)

    def new_event(self) -> int:
        return self.query(c_void_p, "hipEventCreate")

    def has_happened(self, event: int) -> bool:
        with self.current():
            if status := self.driver.function("hipEventQuery")(event):
                self.driver.function("hipGetLastError")()  # or PyTorch's next check would find it
        return status != hip.NOT_READY

    def new_memory(self, size: int) -> int:
        return self.query(c_void_p, "hipMalloc", size)

    def adjust(self, options: Options) -> Options:
        return dataclasses.replace(options, shared_limit=self.shared_limit)

    def load(self, binary: Binary, params: Sequence[ir.Element]) -> Program:
        return HipProgram(self, binary, params)

    def copy(self, destination: int, source: int, size: int, stream: int = 0) -> None:
        """Waits for the copy, since HIP does not promise to have finished with the host's memory otherwise."""
        if size:
            self.call("hipMemcpyAsync", destination, source, size, hip.COPY_BY_ADDRESS, stream)
            self.call("hipStreamSynchronize", stream)


class HipProgram(Program):
    """Modules are never unloaded, and keep their image: a captured graph may hold their kernels for ever."""

    _images: list[bytes] = []  # noqa: RUF012

    def __init__(self, device: HipDevice, binary: Binary, params: Sequence[ir.Element]) -> None:
        self.device, self.binary, self.params, self.messages = device, binary, params, binary.messages
        if binary.shared_bytes > device.shared_limit:
            raise OutOfResources(binary.shared_bytes, device.shared_limit, "shared memory")
        module = device.query(c_void_p, "hipModuleLoadData", binary.image)
        self._images.append(binary.image)
        self.handle = device.query(c_void_p, "hipModuleGetFunction", module, binary.name.encode())
        self.registers, self.spill_bytes = binary.registers, binary.spill_bytes
        self._log_lock = threading.Lock()

    def launch(self, launch: Launch) -> None:
        check_grid(launch.grid, self.binary.threads)
        if not self.messages:
            self._start(launch)
            return
        with self._log_lock:
            address = self._log[1]
            self.device.call("hipMemsetD8Async", address, 0, log.HEADER.size, launch.stream)
            self._start(launch)
            if not self.device.is_capturing(launch.stream):
                log.report(self.messages, functools.partial(self._read, address, launch.stream))

    def _start(self, launch: Launch) -> None:
        card = gpu_abi.Card(provide=lambda size: self._log[1])
        blocks, shared_bytes, parameters = gpu_abi.arrange(self.binary, self.params, launch, card)
        pointers = ctypes.cast((ctypes.c_char_p * len(parameters))(*parameters), ctypes.POINTER(c_void_p))
        args = self.handle, *blocks, self.binary.threads, 1, 1, shared_bytes, launch.stream, pointers
        if self.binary.is_cooperative:
            self.device.call("hipModuleLaunchCooperativeKernel", *args)
        else:
            self.device.call("hipModuleLaunchKernel", *args, None)

    def native_call(self) -> NativeCall | None:
        runtime, binary = self.device.driver, self.binary
        if binary.workspace_bytes or binary.is_cooperative:
            return None
        words = [*map(runtime.address, ("hipModuleLaunchKernel", "hipGetDevice")), self.device.place.ordinal]
        words += self.handle, MOST_THREADS // binary.threads, *gpu_abi.recipe_words(binary, gpu_abi.Card())
        return NativeCall("hip", words, functools.partial(runtime.check, "hipModuleLaunchKernel"))

    @cached_property
    def _log(self) -> tuple[object, int]:
        return self.device.allocate(self.binary.workspace_bytes)

    def _read(self, address: int, stream: int, offset: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self.device.copy(ctypes.addressof(buffer), address + offset, size, stream)
        return buffer.raw
