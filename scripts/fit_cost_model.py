#!/usr/bin/env python3
"""Fit gpu/costs.py's `Costs` to timings from benchmarks/field/schedules.py, and print them.

Kernels are split in two by a hash of their names. A fit to each half chooses schedules for the other, which shows how
good the choices are. The costs that are printed come from both. Only ratios between schedules of one kernel count,
since the model does not know how long most loops are.
"""

import argparse
import dataclasses
import gzip
import json
import math
import statistics
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from tilewright.gpu.costs import Costs
from tilewright.gpu.schedule.cost import expected, predict
from tilewright.gpu.schedule.work import Work
from tilewright.gpu.target import GpuTarget
from tilewright.targets.nvidia.facts import target_named

TARGET = target_named("sm_90")
MULTIPROCESSORS = 132
FITTED = [name for name in Costs._fields if name not in ("wgmma", "mma", "shared_byte")]
SHORTEST = 8  # microseconds: below this, the launch is most of the time
EVENTS = 3  # microseconds that timing by events adds
PULL = 0.15  # towards today's costs, so that one which the timings say little about stays where it is


class Timing(NamedTuple):
    us: float
    planned: Work
    assembled: Work
    is_candidate: bool


class Kernel(NamedTuple):
    programs: float  # for each SM
    timings: list[Timing]


def timing_of(row: dict[str, Any]) -> Timing:
    planned = Work(**row["work"])
    figures = {name: row[name] for name in ("registers", "spill_bytes", "is_serialized") if row[name] is not None}
    return Timing(row["us"], planned, dataclasses.replace(planned, is_assembled=True, **figures), row["is_candidate"])


def errors(kernel: Kernel, target: GpuTarget) -> list[float]:
    """Of each schedule's logarithm, beside the kernel's others. Candidates and near misses count for most."""
    times = np.array([each.us - EVENTS for each in kernel.timings])
    weights = np.where(times < 1.35 * times.min(), 1, 0.4) * [
        1 if each.is_candidate else 0.5 for each in kernel.timings
    ]
    found = []
    for works in [each.planned for each in kernel.timings], [each.assembled for each in kernel.timings]:
        misses = np.log([predict(work, target, kernel.programs) for work in works] / times)
        found += list((misses - misses @ weights / weights.sum()) * weights)
    return found


def fit(kernels: list[Kernel]) -> GpuTarget:
    def scaled(logarithms: np.ndarray) -> GpuTarget:
        costs = {name: getattr(TARGET.costs, name) * math.exp(x) for name, x in zip(FITTED, logarithms, strict=True)}
        return dataclasses.replace(TARGET, costs=TARGET.costs._replace(**costs))

    def residuals(logarithms: np.ndarray) -> list[float]:
        target = scaled(logarithms)
        return [*(error for kernel in kernels for error in errors(kernel, target)), *(PULL * logarithms)]

    start = np.zeros(len(FITTED))
    return scaled(least_squares(residuals, start, bounds=(-2.5, 2.5), loss="soft_l1", f_scale=0.06, max_nfev=8).x)


def losses(kernels: list[Kernel], target: GpuTarget) -> list[float]:
    """The time of the model's choice over that of the fastest candidate, where there is a choice."""
    found = []
    for kernel in kernels:
        if len(candidates := [each for each in kernel.timings if each.is_candidate]) > 1:
            chosen = min(candidates, key=lambda each: expected(each.planned, target))
            found.append(chosen.us / min(each.us for each in candidates))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", nargs="+", type=Path)
    halves: tuple[list[Kernel], ...] = [], []
    for path in parser.parse_args().timings:
        for row in json.loads(gzip.decompress(path.read_bytes()))["kernels"]:
            kernel = Kernel(math.prod(row["grid"]) / MULTIPROCESSORS, list(map(timing_of, row["timings"])))
            if len(kernel.timings) > 1 and min(each.us for each in kernel.timings) >= SHORTEST:
                halves[zlib.crc32(row["name"].encode()) % 2].append(kernel)
    for fitted, other in halves, halves[::-1]:
        found = losses(other, fit(fitted))
        mean = statistics.geometric_mean(found)
        print(f"# {len(found)} unseen kernels take {mean:.3f} of their fastest candidate, at worst {max(found):.2f}")
    costs = fit(halves[0] + halves[1]).costs
    print(*(f"{name}: float = {getattr(costs, name):.3g}" for name in FITTED), sep="\n")


if __name__ == "__main__":
    main()
