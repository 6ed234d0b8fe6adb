"""An NVIDIA GPU.

Work goes to the calling thread's context if that is on this device, as one of PyTorch's green contexts may be, and
otherwise to the device's primary context, which PyTorch and CuPy use too.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import re
import threading
from collections.abc import Callable, Sequence
from ctypes import c_int, c_uint64, c_void_p
from typing import Any

from tilewright import ir
from tilewright.errors import LaunchError, OutOfResources, PTXASError
from tilewright.runtime import forking
from tilewright.runtime.arrays import Place
from tilewright.runtime.devices import gpu_abi
from tilewright.runtime.devices.gpu import Calls, Gpu
from tilewright.runtime.devices.protocol import Launch, NativeCall, Program
from tilewright.system import cached_property
from tilewright.targets.binary import Binary, Options
from tilewright.targets.nvidia import driver as cuda
from tilewright.targets.nvidia import generations
from tilewright.targets.nvidia.driver import DeviceAttribute, FunctionAttribute, LaunchAttributeId
from tilewright.targets.recipe import FIRST_STEP, MOST_CELLS

DEFAULT_SHARED_LIMIT = 48 << 10  # a kernel must ask for more than this
_PROPERTIES = {
    "multiprocessor_count": DeviceAttribute.MULTIPROCESSOR_COUNT,
    "max_shared_mem": DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    "max_num_regs": DeviceAttribute.MAX_REGISTERS_PER_BLOCK,
    "warpSize": DeviceAttribute.WARP_SIZE,
    "sm_clock_rate": DeviceAttribute.CLOCK_RATE,
    "mem_clock_rate": DeviceAttribute.MEMORY_CLOCK_RATE,
    "mem_bus_width": DeviceAttribute.GLOBAL_MEMORY_BUS_WIDTH,
}


class CudaDevice(Gpu):
    driver: cuda.Driver
    calls = Calls(
        synchronize="cuCtxSynchronize",
        is_capturing="cuStreamIsCapturing",
        free="cuMemFree_v2",
        fill="cuMemsetD8Async",
        record_event="cuEventRecord",
        await_event="cuEventSynchronize",
        await_event_on_stream="cuStreamWaitEvent",
        time_between="cuEventElapsedTime",
        destroy_event="cuEventDestroy_v2",
    )
    property_attributes = _PROPERTIES
    flush_bytes = 256 << 20

    def __init__(self, target: str | None, ordinal: int) -> None:
        self.driver, self.place = cuda.open_driver(), Place("cuda", ordinal)
        self.handle = self.driver.query(c_int, "cuDeviceGet", ordinal)
        self.name = self.driver.device_name(self.handle)
        major, minor = DeviceAttribute.COMPUTE_CAPABILITY_MAJOR, DeviceAttribute.COMPUTE_CAPABILITY_MINOR
        self.capability = 10 * self.attribute(major) + self.attribute(minor)
        self.own_target = f"sm_{generations.best_for(self.capability)}"
        self.target = target or self.own_target
        if not generations.runs_on(int(self.target.rpartition("_")[2]), self.capability):
            problem = f"code for {self.target} cannot run on {self.name}, which is sm_{self.capability}"
            raise LaunchError(problem, hint=f"its target is {self.own_target}")
        self.multiprocessors = self.attribute(DeviceAttribute.MULTIPROCESSOR_COUNT)
        self.shared_limit = self.attribute(DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        is_blackwell = self.capability >= generations.FIRST_BLACKWELL
        self.cleared_map_bits = is_blackwell << cuda.TENSOR_MAP_OVERREAD_BIT

    @cached_property
    def primary_context(self) -> int:
        return self.driver.query(c_void_p, "cuDevicePrimaryCtxRetain", self.handle)

    def current(self) -> contextlib.AbstractContextManager[None]:
        return self.driver.on(self.handle, self.primary_context)

    def attribute(self, attribute: int) -> int:
        return self.driver.query(c_int, "cuDeviceGetAttribute", attribute, self.handle)

    def new_event(self) -> int:
        return self.query(c_void_p, "cuEventCreate", 0)

    def has_happened(self, event: int) -> bool:
        with self.current():
            return self.driver.function("cuEventQuery")(event) != cuda.NOT_READY

    def new_memory(self, size: int) -> int:
        return self.query(c_uint64, "cuMemAlloc_v2", size)

    def adjust(self, options: Options) -> Options:
        if self.target != self.own_target:
            return options  # older code keeps its own target's limits, and `load` checks them
        return dataclasses.replace(options, shared_limit=self.shared_limit)

    def load(self, binary: Binary, params: Sequence[ir.Element]) -> Program:
        with self.current():
            return CudaProgram(self, binary, params)

    def copy(self, destination: int, source: int, size: int, stream: int = 0) -> None:
        if size:
            self.call("cuMemcpyAsync", destination, source, size, stream)

    def encode_tensor_map(self, element_bytes: int, address: int, *layout: Any) -> bytes:
        space = ctypes.create_string_buffer(cuda.TENSOR_MAP_BYTES + cuda.TENSOR_MAP_ALIGNMENT)
        aligned = ctypes.addressof(space) + -ctypes.addressof(space) % cuda.TENSOR_MAP_ALIGNMENT
        self.driver.encode_tensor_map(aligned, element_bytes, address, *layout)
        bits = int.from_bytes(ctypes.string_at(aligned, cuda.TENSOR_MAP_BYTES), "little")
        return (bits & ~self.cleared_map_bits).to_bytes(cuda.TENSOR_MAP_BYTES, "little")


class _InContext(ctypes.Structure):
    """A kernel's function in one context. The native launcher walks a list of these."""

    _fields_ = [("next", c_uint64), ("context_id", c_uint64), ("function", c_uint64)]


class CudaProgram(Program):
    """Modules are never unloaded: a captured graph may hold their kernels for as long as the process lives."""

    def __init__(self, device: CudaDevice, binary: Binary, params: Sequence[ir.Element]) -> None:
        self.device, self.binary, self.params = device, binary, params
        if binary.shared_bytes > device.shared_limit:
            raise OutOfResources(binary.shared_bytes, device.shared_limit, "shared memory")
        self.module, self.handle = self._load_function()
        self.registers = self._attribute(FunctionAttribute.NUM_REGS)
        self.spill_bytes = self._attribute(FunctionAttribute.LOCAL_SIZE_BYTES)
        if binary.threads > (most := self._attribute(FunctionAttribute.MAX_THREADS_PER_BLOCK)):
            raise OutOfResources(binary.threads, most, "threads")
        static_bytes = self._attribute(FunctionAttribute.SHARED_SIZE_BYTES)
        if static_bytes + binary.shared_bytes > device.shared_limit:
            raise OutOfResources(static_bytes + binary.shared_bytes, device.shared_limit, "shared memory")
        self.card = gpu_abi.Card(device.multiprocessors, device.shared_limit - static_bytes, device.encode_tensor_map)
        self._most_shared_bytes = min(binary.most_shared_bytes, self.card.shared_limit)
        self._asks_for_shared = static_bytes + self._most_shared_bytes > DEFAULT_SHARED_LIMIT
        self._functions: dict[int, _InContext] = {}  # by the context's id
        self._newest, self._loading = c_uint64(), threading.Lock()  # the head of their list
        self._adopt(self.handle)

        wanted = [LaunchAttributeId.COOPERATIVE] if binary.is_cooperative else []
        if binary.is_dependent:
            wanted.append(LaunchAttributeId.PROGRAMMATIC_STREAM_SERIALIZATION)
        self.attributes = (cuda.LaunchAttribute * len(wanted))(*[cuda.LaunchAttribute(name, (1,)) for name in wanted])

    def _load_function(self) -> tuple[int, int]:
        module = self._load_module()
        return module, self.device.driver.query(c_void_p, "cuModuleGetFunction", module, self.binary.name.encode())

    def _adopt(self, function: int) -> None:
        """Makes `function` the one that launches in the current context use."""
        driver = self.device.driver
        if self._asks_for_shared:
            more = FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", function, more, self._most_shared_bytes)
        entry = _InContext(self._newest.value, driver.context_id(), function)
        self._functions[entry.context_id] = entry
        self._newest.value = ctypes.addressof(entry)

    def _function_here(self) -> int:
        """A function belongs to the context that loaded it."""
        context = self.device.driver.context_id()
        if context not in self._functions:
            with forking.postponed(), self._loading:
                if context not in self._functions:
                    self._adopt(self._load_function()[1])
        return self._functions[context].function

    def _load_module(self) -> int:
        if self.binary.image:
            with contextlib.suppress(cuda.CudaError):  # made by too new an assembler, or for an older card
                return self.device.driver.load_module(self.binary.image)
        try:
            return self.device.driver.load_module(self.binary.asm["ptx"].encode())
        except cuda.CudaError as error:
            raise PTXASError(f"the driver could not load {self.binary.name}: {error}", hint=self._hint()) from None

    def _hint(self) -> str:
        found, ptx = self.device.driver.version, re.search(r"(?m)^\.version (\d+)\.(\d+)", self.binary.asm["ptx"])
        if ptx is None or (needed := generations.cuda_for_ptx(int(ptx[1]), int(ptx[2]))) <= found:
            return ""
        return f"it needs a driver for CUDA {cuda.spell_version(needed)}, and this is for {cuda.spell_version(found)}"

    def _attribute(self, attribute: FunctionAttribute) -> int:
        return self.device.driver.query(c_int, "cuFuncGetAttribute", attribute, self.handle)

    def launch(self, launch: Launch) -> None:
        self.bound(launch)(launch.stream)

    def bound(self, launch: Launch) -> Callable[[int], None]:
        device, binary = self.device, self.binary
        with device.current():
            blocks, shared_bytes, parameters = gpu_abi.arrange(binary, self.params, launch, self.card)
        pointers = ctypes.cast((ctypes.c_char_p * len(parameters))(*parameters), ctypes.POINTER(c_void_p))
        shape = blocks, (binary.threads, 1, 1), shared_bytes

        def start(stream: int) -> None:
            config = cuda.LaunchConfig(*shape, stream, self.attributes, len(self.attributes))
            with device.current():
                device.driver.call("cuLaunchKernelEx", config, self._function_here(), pointers, None)

        return start

    def native_call(self) -> NativeCall | None:
        device, binary, driver = self.device, self.binary, self.device.driver
        if len(binary.recipe.steps) > MOST_CELLS - FIRST_STEP:
            return None
        contexts = "cuCtxGetId", "cuCtxGetCurrent", "cuCtxSetCurrent", "cuCtxGetDevice"
        words = [*map(driver.address, ("cuLaunchKernelEx", "cuTensorMapEncodeTiled", *contexts))]
        words += device.handle, device.primary_context, ctypes.addressof(self._newest)
        words += ctypes.addressof(self.attributes), len(self.attributes), device.cleared_map_bits >> 64
        words += gpu_abi.recipe_words(binary, self.card)
        for tensor_map, address, extents, strides in binary.recipe.maps:
            words += len(tensor_map.box), cuda.TENSOR_MAP_TYPES[tensor_map.element_bytes]
            words += cuda.TENSOR_MAP_SWIZZLES[tensor_map.swizzle_bytes], cuda.TENSOR_MAP_L2_128_BYTES
            words += address, *tensor_map.box, *extents, *strides

        def raise_error(status: int) -> None:
            raise driver.error("cuLaunchKernelEx", status)

        return NativeCall("cuda", words, raise_error, driver.address("cuPointerGetAttribute"))
