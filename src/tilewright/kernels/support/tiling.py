"""Chooses tiles by rule, so that a first call costs one compilation and no timing."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tilewright.gpu.schedule import cost
from tilewright.gpu.schedule.work import Work
from tilewright.kernels.support.arrays import Array, on_host
from tilewright.runtime import devices
from tilewright.runtime.arrays import HOST, torch_place
from tilewright.targets.nvidia.facts import target_named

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
    place = HOST if on_host(x) else torch_place(x.device)
    return _describe(devices.device_for(place))


def cdiv(a: int, b: int) -> int:
    """`tilewright.cdiv` also takes constexprs, which makes it several times slower."""
    return -(-a // b)


def fitting(extent: int, most: int, least: int = 16) -> int:
    """The smallest power of two from `least` to `most` that covers `extent`."""
    return min(max(1 << max(extent - 1, 0).bit_length(), least), most)


# ---- Rows


def row_config(x: Array, held: int = 1) -> Config:
    """For kernels that reduce along rows: BLOCK columns of ROWS rows at a time, and whether rows are LONGer.

    `held` arrays of BLOCK sums stay in registers, of which they may take half.
    """
    cols, room = x.shape[1], 32768 // held // (1 if x.itemsize < 8 else 8)
    block = fitting(cols, room)
    warps = min(max(block // 1024, 4), 16)
    return {"ROWS": max(1024 // block, 1), "BLOCK": block, "LONG": cols > block, "num_warps": warps}


# ---- Products


class Plan(NamedTuple):
    TM: int
    TN: int
    TK: int
    splits: int = 1  # how many programs share one tile's reduction
    num_warps: int = 4
    num_stages: int = 3

    def with_step(self, TK: int) -> Plan:
        """Shorter steps, and more of them in flight."""
        return self._replace(TK=TK, num_stages=min(self.num_stages * self.TK // TK, 8))

    def config(self) -> Config:
        return {"TM": self.TM, "TN": self.TN, "TK": self.TK, "num_warps": self.num_warps, "num_stages": self.num_stages}


MODELLED = target_named("sm_90")  # whose costs were measured; only the ratios matter
SLOW_PRODUCTS = 16  # times the cycles, for a multiply-add that tensor cores do not make
SECOND_LAUNCH_CYCLES = 5000

# A width of 224 fills whole waves for some shapes that 256 does not. Other odd widths were measured, and did not pay.
WIDE_TILES = (*((128, n) for n in (256, 224, 128, 64)), *((64, n) for n in (128, 64, 32, 16, 8)), (256, 128))
NARROW_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (64, 32), (32, 64), (32, 32), (64, 16), (16, 64))
SPLITS = (1, 2, 4, 8, 16, 32, 64, 128)
SINGLE_TILES = ((128, 128), (128, 64), (64, 64), (32, 32), (64, 16), (16, 64))  # of float32; float64 starts at 64x64


def _cycles(machine: Machine, plan: Plan, batch: int, M: int, N: int, K: int, itemsize: int, gathered: bool) -> float:
    """What the compiler's cost model makes of the work that a plan will become."""
    tiles = batch * cdiv(M, plan.TM) * cdiv(N, plan.TN) * plan.splits
    waves = cdiv(tiles, machine.processors)
    work = _product_work(plan, cdiv(cdiv(K, plan.TK), plan.splits), itemsize, gathered)
    work.own_bytes = batch * (M + N) * K * itemsize / (waves * machine.processors)
    total = waves * cost.predict(work, MODELLED)
    if plan.splits > 1:
        total += (
            SECOND_LAUNCH_CYCLES + 4 * plan.splits * batch * M * N * MODELLED.costs.memory_byte / machine.processors
        )
    return total * (1.02 if plan.TN & (plan.TN - 1) else 1)  # an odd width must earn its compilation


def _product_work(plan: Plan, steps: int, itemsize: int, gathered: bool) -> Work:
    """Of one tile, in a persistent block with a producer."""
    TM, TN, TK, _, warps, stages = plan
    threads = warps * MODELLED.lanes
    work = Work(
        warps, threads, 0, 0, stages, has_producer=True, is_persistent=True, is_overlapped=True, blocks_per_sm=1
    )
    work.iterations = work.fetches = work.meetings = steps
    work.wgmma = steps * TM * TN * TK * (itemsize / 2 if itemsize <= 2 else SLOW_PRODUCTS)
    work.global_traffic = steps * (TM + TN) * TK * itemsize
    work.shared_traffic = work.global_traffic + steps * TK * itemsize * (TM + TN * cdiv(TM, 64))
    work.instructions = 2 * TM * TN / threads + 16 * steps
    work.producer_instructions = steps * (16 + gathered * TM * TK * itemsize / 256)
    return work


def candidate_plans(machine: Machine, itemsize: int, may_split: bool) -> list[Plan]:
    halves = WIDE_TILES if machine.wide_mma else NARROW_TILES
    tiles = {4: SINGLE_TILES, 8: SINGLE_TILES[2:]}.get(itemsize, halves)
    plans = []
    for TM, TN in tiles:
        if itemsize == 1 and TM * TN > 128 * 128:  # fp8 keeps a second accumulator, for accuracy
            continue
        TK = (256 if TM * TN <= 64 * 64 and machine.wide_mma and itemsize <= 2 else 128) // itemsize
        room = (machine.shared_bytes - 32768) // ((TM + fitting(TN, 256)) * TK * itemsize)
        stages, warps = max(min(room, 8 if machine.wide_mma and itemsize <= 2 else 3), 2), 8 if TM >= 128 else 4
        plans += [Plan(TM, TN, TK, splits, warps, stages) for splits in (SPLITS if may_split else [1])]
    return plans


@functools.lru_cache(maxsize=4096)
def product_plan(
    machine: Machine, batch: int, M: int, N: int, K: int, itemsize: int, may_split: bool = False, gathered: bool = False
) -> Plan:
    """On a GPU, the tile that the model finds quickest. Large tiles load less, and small ones keep more units busy."""
    if not machine.is_gpu:
        TM, TN = fitting(M, 128), fitting(N, 256)
        while batch * cdiv(M, TM) * cdiv(N, TN) < 2 * machine.processors and TM * TN > 64 * 64:
            TM, TN = (TM, TN // 2) if TN >= TM else (TM // 2, TN)
        idle = machine.processors // max(batch * cdiv(M, TM) * cdiv(N, TN), 1)
        return Plan(TM, TN, fitting(K, 128), max(min(idle, K // 2048), 1) if may_split else 1)
    plans = candidate_plans(machine, itemsize, may_split and batch * M * N < machine.processors * 128 * 128)
    return min(plans, key=lambda plan: _cycles(machine, plan, batch, M, N, K, itemsize, gathered))
