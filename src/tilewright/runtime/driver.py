"""`runtime.driver.active`: how libraries written for Triton ask about the current device."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from tilewright.language import target_info
from tilewright.runtime import devices
from tilewright.runtime.arrays import HOST, Place
from tilewright.runtime.devices import Device
from tilewright.runtime.options import GPUTarget, gpu_target


class DriverBase:
    """A kind of device. Launches do not consult it: they go where their arrays are."""

    @staticmethod
    def is_active() -> bool:
        return False

    def device(self, ordinal: int | None = None) -> Device:
        raise NotImplementedError

    @property
    def utils(self) -> DriverBase:
        return self

    def get_device_properties(self, device: int | None = None) -> dict[str, int]:
        return self.device(device).properties()

    def get_current_target(self) -> GPUTarget:
        return gpu_target(self.device().target)

    def get_current_device(self) -> int:
        return self.device().place.ordinal

    def get_current_stream(self, device: int | None = None) -> int:
        return self.device(device).current_stream()

    def get_active_torch_device(self) -> Any:
        place = self.device().place
        return importlib.import_module("torch").device(place.torch_kind, None if place == HOST else place.ordinal)

    def get_device_interface(self) -> Any:
        return getattr(importlib.import_module("torch"), self.device().place.torch_kind)

    def get_benchmarker(self) -> Callable[..., Any]:
        from tilewright.runtime.timing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        torch = importlib.import_module("torch")
        return torch.empty(64 << 20, dtype=torch.int32, device=self.get_active_torch_device())

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()


class CpuDriver(DriverBase):
    """Whatever runs kernels on host arrays: the CPU, the interpreter or a simulator."""

    @staticmethod
    def is_active() -> bool:
        return True

    def device(self, ordinal: int | None = None) -> Device:
        return devices.device_for(HOST)


class GpuDriver(DriverBase):
    kind: str

    def device(self, ordinal: int | None = None) -> Device:
        ordinal = getattr(ordinal, "index", ordinal)  # a torch.device will do
        return devices.device_for(Place(self.kind, devices.current_gpu().ordinal if ordinal is None else ordinal))

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)


class CudaDriver(GpuDriver):
    kind = "cuda"

    @staticmethod
    def is_active() -> bool:
        return devices.current_gpu().kind == "cuda"

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return divmod(int(gpu_target(self.device(device).target).arch), 10)


class HipDriver(GpuDriver):
    kind = "hip"

    @staticmethod
    def is_active() -> bool:
        return devices.current_gpu().kind == "hip"


class DriverConfig:
    def __init__(self) -> None:
        self._chosen: DriverBase | None = None
        self._drivers: dict[str, DriverBase] = {"cpu": CpuDriver(), "cuda": CudaDriver(), "hip": HipDriver()}

    @property
    def default(self) -> DriverBase:
        return self._drivers.get(devices.current_place().kind, self._drivers["cpu"])

    @property
    def active(self) -> DriverBase:
        return self._chosen or self.default

    def set_active(self, driver: DriverBase) -> None:
        self._chosen = driver

    def reset_active(self) -> None:
        self._chosen = None


driver = DriverConfig()
target_info.host_target = lambda: driver.active.get_current_target()
