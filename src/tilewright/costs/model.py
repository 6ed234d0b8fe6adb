"""Occupancy, and what the compiler's cost model makes of a finished kernel. Nothing else here reads that model."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from tilewright.costs.workload import Workload
from tilewright.gpu.memory.multibuffering import RESERVED
from tilewright.gpu.schedule import cost
from tilewright.gpu.schedule.work import Work
from tilewright.targets.binary import Binary
from tilewright.targets.nvidia.facts import target_named

_REGISTER_GRANULE = 8
# The card that the model's costs were fitted on.
CARD, CARD_TARGET, CARD_MULTIPROCESSORS, CARD_HERTZ, CARD_BYTES_PER_SECOND = "an H100", "sm_90", 132, 1.755e9, 3.35e12


class Occupancy(NamedTuple):
    blocks: int  # on a multiprocessor
    share: float  # of the threads that it could hold
    limit: str


class Prediction(NamedTuple):
    cycles: float  # of a multiprocessor, for each program
    bound: str
    rate: str  # of the whole card, with its unit; empty for any other
    seconds: float | None  # of the launch, if it is known


def occupancy_of(binary: Binary) -> Occupancy | None:
    if not binary.target.startswith("sm_") or binary.registers is None:
        return None
    sm, registers = target_named(binary.target), math.ceil(binary.registers / _REGISTER_GRANULE) * _REGISTER_GRANULE
    room = {
        "threads": sm.sm_threads // binary.threads,
        "the most blocks allowed": sm.sm_blocks,
        "registers": sm.registers // (registers * binary.threads),
        "shared memory": (sm.shared_bytes + RESERVED) // (binary.shared_bytes + RESERVED),
    }
    limit = min(room, key=room.__getitem__)
    return Occupancy(room[limit], room[limit] * binary.threads / sm.sm_threads, limit)


def predict(binary: Binary, programs: int = 0, workload: Workload | None = None) -> Prediction | None:
    if not binary.work or not binary.target.startswith("sm_"):
        return None
    work = cost.as_assembled(Work(**binary.work), binary)  # type: ignore[arg-type]
    is_known = bool(programs and workload and workload.is_complete)
    if workload and is_known and work.global_traffic:
        if work.iterations:
            work = _stretched(work, workload.unmasked / programs / work.global_traffic)
        work = _masked(work, workload.requested / (workload.unmasked or 1))
    target = target_named(binary.target)
    cycles, bounds = cost.predict(work, target), cost.bounds(work, target)
    bound = max(bounds, key=bounds.__getitem__)
    if binary.target != CARD_TARGET:
        return Prediction(cycles, bound, "", None)
    per_second = CARD_MULTIPROCESSORS * CARD_HERTZ / cycles
    flops, traffic = 2 * (work.wgmma + work.mma) * per_second, work.global_traffic * per_second
    if not (workload and is_known) or programs < CARD_MULTIPROCESSORS:  # the model is of a card that is kept busy
        if not flops and traffic > CARD_BYTES_PER_SECOND:  # the model takes much of the traffic to come from L2
            bound, traffic = "global memory", CARD_BYTES_PER_SECOND
        return Prediction(cycles, bound, _rate(flops, traffic), None)
    seconds = math.ceil(programs / CARD_MULTIPROCESSORS) * cycles / CARD_HERTZ
    if workload.distinct / CARD_BYTES_PER_SECOND > seconds:
        bound, seconds = "global memory", workload.distinct / CARD_BYTES_PER_SECOND
    return Prediction(
        cycles, bound, _rate(sum(workload.flops.values()) / seconds, workload.distinct / seconds), seconds
    )


def _stretched(work: Work, factor: float) -> Work:
    """The model guesses how long run-time loops are. A launch's true traffic says how far off that was."""
    counts = [field.name for field in dataclasses.fields(work) if field.type == "float"]
    return dataclasses.replace(work, **{name: getattr(work, name) * factor for name in counts})


def _masked(work: Work, live: float) -> Work:
    """Lanes that are masked off take their instructions, but move nothing."""
    return dataclasses.replace(work, global_traffic=work.global_traffic * live, own_bytes=work.own_bytes * live)


def _rate(flops: float, traffic: float) -> str:
    return f"{flops / 1e12:,.0f} TFLOP/s" if flops else f"{traffic / 1e9:,.0f} GB/s"
