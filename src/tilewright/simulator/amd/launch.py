"""Checks a launch as the runtime would, and starts it."""

import functools
import random
from collections.abc import Iterable, Sequence

import numpy as np

from ..engine import scheduler
from ..engine.block import Dim3, Launch
from ..engine.lanes import Array, LaneSpace
from ..engine.memory import JUNK_BYTE, GlobalMemory, Region
from ..engine.program import Program
from ..errors import SimulationError
from .decoder import ARGUMENTS, decode
from .machine import PROCESSORS, Machine
from .parser import Module, parse

_RESIDENT_BLOCKS = 256
_ARGUMENT_PADDING = 64  # scalar loads may be widened past the last argument
_FLOAT_MODES = {"round_mode_32": 0, "round_mode_16_64": 0, "denorm_mode_32": 3, "denorm_mode_16_64": 3}


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise SimulationError("launch", message)


@functools.lru_cache(maxsize=64)
def _load(assembly: str, threads: int) -> tuple[Module, Machine, Program]:
    module = parse(assembly)
    if module.processor not in PROCESSORS:
        raise SimulationError("unsupported", f"{module.processor} is not simulated, but {', '.join(PROCESSORS)} are")
    if any(module.descriptor.get(f"float_{name}", value) != value for name, value in _FLOAT_MODES.items()):
        raise SimulationError("unsupported", "only rounding to nearest, with subnormal numbers, is simulated")
    most = module.most_threads
    _require(1 <= threads <= most, f"a block of this kernel has 1 to {most} threads, not {threads}")
    lanes = 32 if module.descriptor.get("wavefront_size32") else 64
    _require(threads % lanes == 0, f"only whole waves of {lanes} threads are simulated, and a block has {threads}")
    machine = Machine(module.processor, LaneSpace(threads, lanes))
    return module, machine, decode(module, machine)


def _argument_bytes(module: Module, params: Sequence[bytes], grid: Dim3, threads: int) -> Array:
    buffer = np.full(module.descriptor["kernarg_size"] // 4 * 4 + _ARGUMENT_PADDING, JUNK_BYTE, np.uint8)
    declared = [argument for argument in module.arguments if not argument.kind.startswith("hidden_")]
    _require(len(params) == len(declared), f"{module.name} takes {len(declared)} parameters, not {len(params)}")
    for at, (argument, value) in enumerate(zip(declared, params, strict=True)):
        _require(len(value) == argument.size, f"parameter {at} has {argument.size} bytes, not {len(value)}")
        buffer[argument.offset :][: argument.size] = list(value)
    hidden: dict[str, int] = {}
    for axis, blocks, size in zip("xyz", grid, (threads, 1, 1), strict=True):
        hidden |= {f"block_count_{axis}": blocks, f"group_size_{axis}": size, f"remainder_{axis}": 0}
    for offset, size, kind in module.arguments:
        if (number := hidden.get(kind.removeprefix("hidden_"))) is not None:
            buffer[offset:][:size] = list(number.to_bytes(size, "little"))
    return buffer


def run_amdgcn(
    assembly: str,
    grid: Sequence[int],
    threads: int,
    shared_bytes: int,
    params: Sequence[bytes],
    regions: Iterable[Region],
    *,
    seed: int = 0,
    global_races: bool = False,
) -> None:
    """Runs the one kernel in `assembly` to its end, or raises SimulationError. The rest is as for `run_ptx`."""
    module, machine, program = _load(assembly, threads)
    _require(1 <= len(grid) <= 3, f"a grid has 1 to 3 extents, not {len(grid)}")
    x, y, z = (*map(int, grid), 1, 1)[:3]
    _require(min(x, y, z) >= 0 and x * threads < 1 << 32 and max(y, z) < 1 << 16, f"no GPU has a grid of {(x, y, z)}")
    used, limit = module.descriptor["group_segment_fixed_size"] + shared_bytes, PROCESSORS[module.processor][1] << 10
    _require(0 <= used <= limit, f"{used} bytes of shared memory, but {module.processor} has {limit} for a block")
    arguments = _argument_bytes(module, params, (x, y, z), threads)
    launch = Launch(
        program,
        machine.space,
        (x, y, z),
        (1, 1, 1),
        (0, used),
        GlobalMemory([*regions, Region(ARGUMENTS, arguments.ctypes.data, len(arguments), writable=False)]),
        resident_clusters=_RESIDENT_BLOCKS,
        random=random.Random(seed) if seed else None,
        finds_global_races=global_races,
        constants={ARGUMENTS: arguments},
    )
    scheduler.run(launch)
