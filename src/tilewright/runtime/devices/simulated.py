"""An NVIDIA GPU simulated on the host, for targets such as "sim:sm_90"."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence

from tilewright import ir, simulator
from tilewright.errors import KernelError, LaunchError, Span
from tilewright.runtime.devices import gpu_abi
from tilewright.runtime.devices.protocol import Device, Launch, Program
from tilewright.runtime.devices.tables import reachable_regions
from tilewright.targets.binary import Binary, Options

MULTIPROCESSORS = 2  # few, so that persistent kernels go round their loops even on small grids


class SimulatedGpu(Device):
    largest_grid = gpu_abi.LARGEST_GRID
    has_real_timing = False

    def __init__(self, target: str, ordinal: int) -> None:
        self.name, self.target = target, target.removeprefix("sim:")

    @property
    def launch_target(self) -> str:
        return self.name

    def adjust(self, options: Options) -> Options:
        return dataclasses.replace(options, assemble=False)

    def properties(self) -> dict[str, int]:
        return super().properties() | {"multiprocessor_count": MULTIPROCESSORS}

    def load(self, binary: Binary, params: Sequence[ir.Element]) -> Program:
        return SimulatedProgram(binary, params)


class SimulatedProgram(Program):
    def __init__(self, binary: Binary, params: Sequence[ir.Element]) -> None:
        self.binary, self.params = binary, params
        self.spill_bytes = binary.spill_bytes
        self.registers = binary.registers or int(binary.work["registers"])  # libraries size their grids by it

    def launch(self, launch: Launch) -> None:
        binary, memory = self.binary, [simulator.Region(*region) for region in reachable_regions(launch)]
        with faults_reported():
            card = gpu_abi.Card(MULTIPROCESSORS, binary.most_shared_bytes, simulator.encode_tensor_map)
            blocks, shared_bytes, parameters = gpu_abi.arrange(binary, self.params, launch, card)
            simulator.run_ptx(
                binary.asm["ptx"],
                binary.name,
                blocks,
                binary.threads,
                shared_bytes,
                parameters,
                memory,
                cluster=(binary.cluster, 1, 1),
                seed=chosen_seed(),
                global_races=True,
                strict=True,
            )


def chosen_seed() -> int:
    text = os.environ.get("TILEWRIGHT_SIM_SEED") or "0"
    if not text.isdecimal():
        raise LaunchError(f"TILEWRIGHT_SIM_SEED must be a whole number from 0 up, not {text!r}")
    return int(text)


@contextlib.contextmanager
def faults_reported() -> Iterator[None]:
    try:
        yield
    except simulator.SimulationError as error:
        span = Span(error.file, error.line) if error.file and error.line else None
        raise KernelError(f"{error.kind}: {error.message}", span) from error
