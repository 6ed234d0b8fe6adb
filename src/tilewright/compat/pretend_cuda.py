"""`tilewright run --pretend-cuda`: `torch.cuda` and `triton.runtime.driver` describe one GPU, which is the host.

All work has ended when its call returns, so streams do nothing and events read the host's clock.
"""

from __future__ import annotations

import contextlib
import os
import time
import types
from typing import Any, NoReturn

import torch

from tilewright.compat import pretend_tensors
from tilewright.compat.pretend_tensors import CARD, is_card
from tilewright.errors import UnsupportedError
from tilewright.runtime.driver import CpuDriver, driver
from tilewright.runtime.options import GPUTarget, pretended_gpu

_MEMORY_BYTES = 80 << 30  # programs size their buffers by it
_SHARED_BYTES = 227 << 10


class PretendDriver(CpuDriver):
    def get_current_target(self) -> GPUTarget:
        real = super().get_current_target()
        return pretended_gpu(real) or real

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        target = self.get_current_target()
        if target.backend != "cuda":
            raise UnsupportedError(f"--pretend-cuda stands for an NVIDIA GPU, and the target is {target.arch}")
        return divmod(int(target.arch), 10)

    def get_active_torch_device(self) -> Any:
        return CARD

    def get_device_interface(self) -> Any:
        return torch.cuda


def _nothing(*_: Any, **__: Any) -> None:
    pass


class Event:
    __init__ = synchronize = wait = _nothing
    seconds: float

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end.seconds - self.seconds)


class Stream(contextlib.nullcontext):
    __init__ = synchronize = wait_stream = wait_event = _nothing
    device, device_index, cuda_stream, enter_result = CARD, 0, 0, None

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


class DeviceGuard(contextlib.nullcontext):
    idx = 0

    def __init__(self, device: Any) -> None:
        super().__init__()
        _select(device)


def _select(device: Any) -> None:
    if device not in (None, -1):
        is_card(device)  # which refuses a second card


class _MakesHostGenerators(type):
    real = torch.Generator

    def __call__(cls, device: Any = "cpu") -> Any:
        return cls.real("cpu" if is_card(device) else device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.real)


def _refuse_graphs(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("CUDA graphs need a real GPU", hint="turn them off to run under --pretend-cuda")


class CUDAGraph:
    """A class, since libraries write `CUDAGraph | None`."""

    __init__ = _refuse_graphs


def _properties(device: Any = None) -> types.SimpleNamespace:
    pretend = PretendDriver()
    major, minor = pretend.get_device_capability()
    return types.SimpleNamespace(
        name=f"NVIDIA sm_{major}{minor}, pretended by Tilewright",
        major=major,
        minor=minor,
        multi_processor_count=pretend.get_device_properties()["multiprocessor_count"],
        total_memory=_MEMORY_BYTES,
        warp_size=pretend.get_current_target().warp_size,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block_optin=_SHARED_BYTES,
        shared_memory_per_multiprocessor=_SHARED_BYTES + 1024,
    )


_ONLY_STREAM = Stream()
_TORCH_CUDA = {
    **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), lambda *_, **__: True),
    **dict.fromkeys(("init", "synchronize", "reset_peak_memory_stats", "reset_accumulated_memory_stats"), _nothing),
    **dict.fromkeys(("current_stream", "default_stream", "stream"), lambda *_, **__: _ONLY_STREAM),
    **dict.fromkeys(("graph", "make_graphed_callables"), _refuse_graphs),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), torch.default_generator.manual_seed),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "set_device": _select,
    "device": DeviceGuard,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties().name,
    "get_device_capability": PretendDriver().get_device_capability,
    "mem_get_info": lambda device=None: (_MEMORY_BYTES, _MEMORY_BYTES),
    "is_current_stream_capturing": lambda: False,
    "set_stream": _nothing,
    "Stream": Stream,
    "Event": Event,
    "CUDAGraph": CUDAGraph,
}


def _autocast_on_the_host() -> None:
    """The host's autocast stands in for the card's, with the card's default type."""
    begin, is_enabled, dtype_of = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype

    def begin_on_host(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        begin(self, device_type, dtype, *args, **kwargs)

    def stand_in(device_type: str) -> str:
        return "cpu" if device_type == "cuda" and is_enabled("cpu") else device_type

    torch.autocast.__init__ = begin_on_host
    torch.is_autocast_enabled = lambda device_type="cuda": is_enabled(stand_in(device_type))
    torch.get_autocast_dtype = lambda device_type: dtype_of(stand_in(device_type))


def install() -> None:
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Inductor would ask the real driver
    vars(torch.cuda).update(_TORCH_CUDA)
    torch.Generator = _MakesHostGenerators("Generator", (), {})
    _autocast_on_the_host()
    pretend_tensors.install()
    driver.set_active(PretendDriver())
