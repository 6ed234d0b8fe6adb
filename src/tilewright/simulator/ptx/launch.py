"""Checks a launch as the driver would, and starts it."""

import functools
import math
import random
from collections.abc import Iterable, Sequence

from ..engine import scheduler
from ..engine.block import Dim3, Launch
from ..engine.lanes import LaneSpace
from ..engine.memory import GlobalMemory, Region
from ..errors import SimulationError
from .decoder import Kernel, decode
from .parser import parse
from .register_pool import ENTRY_REGISTERS
from .special import DYNAMIC_SHARED_BYTES, MULTIPROCESSORS, WARP_SIZE
from .symbols import PARAMETERS, SHARED_START, aligned_bytes, size_of

# CUDA C++ Programming Guide, "Technical Specifications per Compute Capability".
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 120: 99, 121: 99}
_SHARED_KIB_OTHERWISE = 227
_MOST_THREADS, _RESIDENT_THREADS, _RESIDENT_BLOCKS, _REGISTER_FILE = 1024, 2048, 32, 65536
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_LARGEST_CLUSTER = 16


@functools.lru_cache(maxsize=64)
def _load(ptx: str, name: str) -> Kernel:
    return decode(parse(ptx), name)


@functools.lru_cache(maxsize=8)
def _lane_space(threads: int) -> LaneSpace:
    return LaneSpace(threads, WARP_SIZE)


def _three(extents: Sequence[int]) -> Dim3:
    _require(1 <= len(extents) <= 3, f"a grid or cluster has 1 to 3 extents, not {len(extents)}")
    x, y, z = (*map(int, extents), 1, 1)[:3]
    return x, y, z


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise SimulationError("launch", message)


def _cluster_shape(kernel: Kernel, grid: Dim3, asked: Dim3) -> Dim3:
    shape = _three(kernel.entry.directives.get("reqnctapercluster", asked))
    _require(asked in ((1, 1, 1), shape), f"the kernel needs clusters of {shape}, not {asked}")
    _require(min(shape) > 0 and math.prod(shape) <= _LARGEST_CLUSTER, f"a cluster of {shape} blocks is not possible")
    _require(shape == (1, 1, 1) or kernel.module.architecture >= 90, "clusters need sm_90 or later")
    _require(not any(n % c for n, c in zip(grid, shape, strict=True)), f"clusters of {shape} do not divide {grid}")
    return shape


def _check_threads(kernel: Kernel, threads: int) -> None:
    directives = kernel.entry.directives
    most = min(_MOST_THREADS, math.prod(directives.get("maxntid", [_MOST_THREADS])))
    _require(1 <= threads <= most, f"a block of this kernel has 1 to {most} threads, not {threads}")
    needed = math.prod(directives.get("reqntid", [threads]))
    _require(threads == needed, f"the kernel needs {needed} threads in a block, not {threads}")


def _entry_registers(kernel: Kernel) -> int | None:
    """The registers per thread that ptxas gives a kernel which uses setmaxnreg: all that its bounds allow."""
    directives = kernel.entry.directives
    bound = directives.get("reqntid") or directives.get("maxntid")
    limits = list(directives.get("maxnreg", []))
    if bound:
        limits.append(_REGISTER_FILE // (math.prod(bound) * directives.get("minnctapersm", [1])[0]))
    return min(*limits, 256) // 8 * 8 if limits else None


def run_ptx(
    ptx: str,
    kernel_name: str,
    grid: Sequence[int],
    threads: int,
    shared_bytes: int,
    params: Sequence[bytes],
    regions: Iterable[Region],
    *,
    cluster: Sequence[int] = (1, 1, 1),
    seed: int = 0,
    global_races: bool = False,
    strict: bool = False,
) -> None:
    """Runs one kernel to its end, or raises SimulationError.

    `grid` counts blocks, `shared_bytes` is the dynamic shared memory of each, and `params` holds the bytes of each
    kernel parameter. Global addresses are host addresses, and must lie in one of `regions`. With `seed` 0, blocks run
    in order and warps stay in step, which is fastest; any other seed shuffles both, and the order of atomics.
    Races in shared memory are always reported; `global_races` adds those in global memory within a block.
    `strict` also enforces the rules of the manual that Triton's code breaks.
    """
    kernel, grid = _load(ptx, kernel_name), _three(grid)
    symbols, parameters = kernel.symbols, kernel.entry.parameters
    _require(all(0 <= n <= most for n, most in zip(grid, _MOST_BLOCKS, strict=True)), f"no GPU has a grid of {grid}")
    _check_threads(kernel, threads)
    cluster = _cluster_shape(kernel, grid, _three(cluster))
    shared_end = symbols.dynamic_shared_start + shared_bytes if shared_bytes else symbols.static_shared_end
    used, limit = shared_end - SHARED_START, 1024 * _SHARED_KIB.get(kernel.module.architecture, _SHARED_KIB_OTHERWISE)
    _require(0 <= used <= limit, f"{used} bytes of shared memory, but {kernel.module.target} has {limit} for a block")

    _require(len(params) == len(parameters), f"{kernel_name} takes {len(parameters)} parameters, not {len(params)}")
    buffer = aligned_bytes(symbols.parameter_bytes)
    for parameter, value in zip(parameters, params, strict=True):
        size = size_of(parameter)
        _require(len(value) == size, f"the parameter {parameter.name} has {size} bytes, not {len(value)}")
        buffer[symbols.parameter_offsets[parameter.name] :][:size] = list(value)
    own = [Region("the kernel's parameters", buffer.ctypes.data, len(buffer), writable=False)] if parameters else []

    per_multiprocessor = min(_RESIDENT_BLOCKS, _RESIDENT_THREADS // threads, (limit + SHARED_START) // shared_end)
    launch = Launch(
        kernel.program,
        _lane_space(threads),
        grid,
        cluster,
        (SHARED_START, shared_end),
        GlobalMemory([*regions, *symbols.regions, *own]),
        resident_clusters=MULTIPROCESSORS * per_multiprocessor // math.prod(cluster),
        random=random.Random(seed) if seed else None,
        finds_global_races=global_races,
        is_strict=strict,
        constants={
            DYNAMIC_SHARED_BYTES: shared_bytes,
            PARAMETERS: buffer.ctypes.data,
            ENTRY_REGISTERS: _entry_registers(kernel),
        },
    )
    scheduler.run(launch)
