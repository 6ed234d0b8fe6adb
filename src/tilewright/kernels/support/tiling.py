"""Chooses tiles by rule, so that a first call costs one compilation and no timing."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tilewright import cdiv, next_power_of_2
from tilewright.kernels.support.arrays import Array, on_host
from tilewright.runtime import devices
from tilewright.runtime.arrays import HOST, Place

Config = dict[str, Any]


class Machine(NamedTuple):
    is_gpu: bool
    processors: int
    shared_bytes: int
    wide_mma: bool  # tensor cores that four warps drive together, fed straight from shared memory


@functools.cache
def _describe(device: devices.Device) -> Machine:
    facts, is_gpu = device.properties(), device.target not in ("cpu", "interpreter")
    return Machine(is_gpu, facts["multiprocessor_count"], facts["max_shared_mem"], device.target.endswith("sm_90"))


def machine_of(x: Array) -> Machine:
    place = HOST if on_host(x) else Place(x.device.type, x.device.index or 0)
    return _describe(devices.device_for(place))


def fitting(extent: int, most: int, least: int = 16) -> int:
    """The smallest power of two from `least` to `most` that covers `extent`."""
    return min(max(next_power_of_2(max(extent, 1)), least), most)


# ---- Rows

ROW_IN_REGISTERS = 16384


def row_config(x: Array) -> Config:
    """For kernels that reduce along rows: BLOCK columns of ROWS rows at a time, and whether rows are LONGer."""
    cols = x.shape[1]
    block = fitting(cols, ROW_IN_REGISTERS if x.itemsize < 8 else ROW_IN_REGISTERS // 4)
    if cols > block:
        block //= 2
    rows = max(1024 // block, 1)
    return {"ROWS": rows, "BLOCK": block, "LONG": cols > block, "num_warps": min(max(block // 1024, 4), 16)}


# ---- Products


class Plan(NamedTuple):
    TM: int
    TN: int
    TK: int
    splits: int = 1  # how many programs share one tile's reduction
    num_warps: int = 4
    num_stages: int = 3

    def config(self) -> Config:
        return {"TM": self.TM, "TN": self.TN, "TK": self.TK, "num_warps": self.num_warps, "num_stages": self.num_stages}


# A model of one multiprocessor, in cycles. The figures are an H100's; only their ratios matter.
MULTIPLY_ADDS_PER_CYCLE = 2048  # of 16-bit operands
BYTES_PER_CYCLE = 52  # from the L2 cache
TILE_CYCLES = 500  # to begin and end a tile, besides writing it
SECOND_LAUNCH_CYCLES = 4000
WIDE_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (64, 16))
NARROW_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 64), (32, 32), (64, 16), (16, 64))
SCALAR_TILES = ((64, 64), (32, 32), (64, 16), (16, 64))  # without tensor cores


def _cycles(machine: Machine, plan: Plan, batch: int, M: int, N: int, K: int, itemsize: int) -> float:
    TM, TN, TK, splits = plan[:4]
    waves = cdiv(batch * cdiv(M, TM) * cdiv(N, TN) * splits, machine.processors)
    rate = MULTIPLY_ADDS_PER_CYCLE * 2 / itemsize if itemsize <= 2 else 128
    step = TK * max(TM * TN / rate, (TM + TN) * itemsize / BYTES_PER_CYCLE)
    total = waves * (cdiv(cdiv(K, TK), splits) * step + TILE_CYCLES + TM * TN / 32)
    if splits > 1:
        total += SECOND_LAUNCH_CYCLES + 8 * splits * batch * M * N / (machine.processors * BYTES_PER_CYCLE / 2)
    return total


def candidate_plans(machine: Machine, itemsize: int, may_split: bool) -> list[Plan]:
    tiles = SCALAR_TILES if itemsize > 2 else WIDE_TILES if machine.wide_mma else NARROW_TILES
    plans = []
    for TM, TN in tiles:
        if itemsize == 1 and TM * TN > 128 * 128:  # fp8 keeps a second accumulator, for accuracy
            continue
        TK = 16 if itemsize > 2 else (256 if TM * TN <= 64 * 64 and machine.wide_mma else 128) // itemsize
        stages = max(
            min((machine.shared_bytes - 32768) // ((TM + TN) * TK * itemsize), 8 if machine.wide_mma else 4), 2
        )
        warps = 8 if TM * TN >= 128 * 128 else 4
        plans += [Plan(TM, TN, TK, splits, warps, stages) for splits in (1, 2, 3, 4, 6, 8, 16, 32, 64, 128)]
    return [plan for plan in plans if may_split or plan.splits == 1]


@functools.lru_cache(maxsize=4096)
def product_plan(machine: Machine, batch: int, M: int, N: int, K: int, itemsize: int, may_split: bool = False) -> Plan:
    """On a GPU, the tile that the model finds quickest. Large tiles load less, and small ones keep more units busy."""
    if not machine.is_gpu:
        TM, TN = fitting(M, 128), fitting(N, 256)
        while batch * cdiv(M, TM) * cdiv(N, TN) < 2 * machine.processors and TM * TN > 64 * 64:
            TM, TN = (TM, TN // 2) if TN >= TM else (TM // 2, TN)
        idle = machine.processors // max(batch * cdiv(M, TM) * cdiv(N, TN), 1)
        return Plan(TM, TN, fitting(K, 128), max(min(idle, K // 2048), 1) if may_split else 1)
    plans = candidate_plans(machine, itemsize, may_split)
    return min(plans, key=lambda plan: _cycles(machine, plan, batch, M, N, K, itemsize))
