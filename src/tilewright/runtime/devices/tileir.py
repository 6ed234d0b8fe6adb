"""An NVIDIA GPU that runs what NVIDIA's own tile compiler makes of our kernels."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.errors import LaunchError
from tilewright.runtime.devices.cuda import CudaDevice, CudaProgram
from tilewright.runtime.devices.protocol import Program
from tilewright.targets.binary import Binary, Options
from tilewright.targets.nvidia.driver import CudaError


class TileIrDevice(CudaDevice):
    def __init__(self, target: str, ordinal: int) -> None:
        super().__init__(None, ordinal)
        self.target = f"tileir:sm_{self.capability}"
        if target not in ("tileir", self.target):  # there is no PTX for the driver to adapt
            raise LaunchError(f"code for {target} cannot run on {self.name}, which is sm_{self.capability}")

    def adjust(self, options: Options) -> Options:
        return options

    def load(self, binary: Binary, params: Sequence[ir.Element]) -> Program:
        with self.current():
            return TileIrProgram(self, binary, params)


class TileIrProgram(CudaProgram):
    def _load_module(self) -> int:
        try:
            return self.device.driver.load_module(self.binary.image)
        except CudaError as error:
            message = f"the driver could not load {self.binary.name}: {error}"
            raise LaunchError(message, hint="CUDA Tile IR needs driver 580 or later") from None
