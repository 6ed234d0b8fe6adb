#!/usr/bin/env python3
"""Measure how the CPU back end scales with threads and with the size of the problem, and what a launch costs.

    cpu_scaling.py [sizes] [threads] [overheads]

The kernels are those of `kernels.py`. Each ratio comes from contenders that take turns in this process.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from run import HERE, TOLERANCE, load, race

COLD_START = """
import sys, time
import numpy as np
import tilewright as tw, tilewright.language as tl

@tw.jit
def softmax(x, out, cols, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * cols + j, mask=j < cols, other=-float("inf"))
    e = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + tl.program_id(0) * cols + j, e / tl.sum(e, axis=0), mask=j < cols)

x, out = np.ones((2, 781), np.float32), np.empty((2, 781), np.float32)
for block in (1024, 2048):
    start = time.perf_counter()
    softmax[(2,)](x, out, 781, block)
    print(time.perf_counter() - start)
"""


def checked(launch: Callable[[], torch.Tensor], exact: torch.Tensor) -> Callable[[], torch.Tensor]:
    if not (launch() - exact).norm() / exact.norm() < TOLERANCE[torch.float32]:
        raise AssertionError("wrong result")
    return launch


def threads(kernels: ModuleType) -> None:
    size, most = 2048, torch.get_num_threads()
    launch, vendor, exact, work = kernels.matmul_case("cpu", torch.float32, size, size, size)
    ours, alone = checked(partial(launch, kernels.HOST[-1]), exact()), 0.0
    for count in sorted({most, *(1 << k for k in range(most.bit_length()))}):
        torch.set_num_threads(count)
        seconds = race({"ours": ours, "vendor": vendor}, "cpu", 3 if count < 4 else 7)
        alone = alone or seconds["ours"]
        print(
            f"matmul f32 {size}, {count:3} threads: {work / seconds['ours'] / 1e9:6.0f} GFLOP/s,",
            f"{alone / seconds['ours']:5.2f}x one thread, {seconds['vendor'] / seconds['ours']:.2f}x PyTorch",
        )


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def sizes(kernels: ModuleType) -> None:
    """This part runs first, or the peak of memory would be that of another."""
    x, out = torch.ones(20480, 4096), torch.zeros(20480, 4096)

    def softmax(rows: int) -> None:
        kernels.softmax[(rows,)](x, out, 4096, BLOCK=4096)

    for _ in range(5):  # the native launcher is built once a kernel has repeated
        softmax(2048)
    before = peak_bytes()
    seconds = race({rows: partial(softmax, rows) for rows in (2048, 20480)}, "cpu", 5)
    print(
        f"softmax of 20480 rows of 4096, against 2048: {seconds[20480] / seconds[2048]:.1f}x the time,",
        f"{(peak_bytes() - before) / 1024:.0f} KiB more memory at the peak",
    )


def overheads(kernels: ModuleType) -> None:
    x, y, out = (torch.ones(16) for _ in range(3))
    ours, theirs = [], []
    for _ in range(31):
        start = time.perf_counter()
        for _ in range(1000):
            kernels.add[(1,)](x, y, out, 16, BLOCK=16)
        middle = time.perf_counter()
        for _ in range(1000):
            torch.add(x, y, out=out)
        ours.append(middle - start)
        theirs.append(time.perf_counter() - middle)
    launch, add = statistics.median(ours), statistics.median(theirs)
    print(f"a tiny launch: {launch * 1e3:.2f} us, {launch / add:.2f}x the time of torch.add(out=)")

    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "cold.py")
        script.write_text(COLD_START)
        environment = dict(os.environ, TILEWRIGHT_CACHE_DIR=folder)
        for cache in ("empty", "filled"):
            first, second = map(float, subprocess.check_output([sys.executable, script], env=environment).split())
            print(f"softmax, cache {cache}: {first:.3f} s as a process's first kernel, {second:.3f} s as a later one")


def main() -> None:
    parts = {"sizes": sizes, "threads": threads, "overheads": overheads}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TILEWRIGHT_CACHE_DIR"] = scratch
        kernels = load(HERE / "kernels.py", "tilewright", Path(scratch))
        for name, part in parts.items():
            if name in (sys.argv[1:] or parts):
                part(kernels)


if __name__ == "__main__":
    main()
