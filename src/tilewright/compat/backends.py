"""Triton's table of back ends, and its `compile`, as PyTorch's Inductor uses them."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright import runtime, targets
from tilewright.runtime import cache, options
from tilewright.runtime.driver import CpuDriver, CudaDriver, DriverBase


class BaseBackend:
    def __init__(self, target: runtime.GPUTarget) -> None:
        self.target, self._name = target, options.target_name(target)

    def hash(self) -> str:
        return cache.digest(self._name, targets.toolchain(self._name))

    def parse_options(self, given: Mapping[str, Any]) -> types.SimpleNamespace:
        """An object with one attribute for each launch option."""
        parsed, _ = options.parse_options(given, self._name)
        values = dict.fromkeys(options.OPTION_NAMES) | dataclasses.asdict(parsed)
        values["supported_fp8_dtypes"] = "fp8e4b15", "fp8e4b8", "fp8e4nv", "fp8e5", "fp8e5b16"
        return types.SimpleNamespace(**{name: values[name] for name in sorted(options.OPTION_NAMES)})


class Backend(NamedTuple):
    compiler: type[BaseBackend]
    driver: type[DriverBase]


backends = {"nvidia": Backend(BaseBackend, CudaDriver), "cpu": Backend(BaseBackend, CpuDriver)}
make_backend = BaseBackend
compile = runtime.compile
