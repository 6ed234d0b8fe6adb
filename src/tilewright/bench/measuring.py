"""Checks and times the experiments. Contenders take turns in one process, so they share the clock and the heat."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tilewright.bench import experiments
from tilewright.bench.experiments import Case, Contest

Row = dict[str, Any]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3}  # of the relative distance between two results
FLUSH_BYTES, FLUSHES = 1 << 30, 3  # empties the L2 cache, and keeps the GPU busy while the host prepares a launch


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


def _sample(contender: Callable[[], Any], device: str) -> Callable[[], float]:
    """Runs it once, and gives a function for the seconds that took. Calling that waits for the GPU."""
    if device == "cpu":
        time.sleep(0.02)  # lets the threads of the contender before stop spinning
        contender()
        started = time.perf_counter()
        contender()
        taken = time.perf_counter() - started
        return lambda: taken
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(FLUSHES):
        _flush_buffer().zero_()
    start.record()
    contender()
    end.record()
    return lambda: end.synchronize() or start.elapsed_time(end) / 1e3


def race(contenders: Sequence[Callable[[], Any]], device: str, rounds: int) -> list[float]:
    """The median seconds of each, run in a freshly shuffled order each round."""
    samples: list[list[Callable[[], float]]] = [[] for _ in contenders]
    for _ in range(rounds):
        for k in random.sample(range(len(contenders)), len(contenders)):
            samples[k].append(_sample(contenders[k], device))
    return [statistics.median(seconds() for seconds in column) for column in samples]


def disagreement(contest: Contest) -> str:
    got, baseline = contest.ours(), contest.baseline()
    expected = contest.expected() if contest.expected else baseline
    for ours, theirs in zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]:
        distance = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
        if not distance < TOLERANCE[ours.dtype]:
            return f"wrong result: the relative error is {distance:.3g}"
    return ""


def measure(case: Case, device: str, rounds: int) -> Row:
    """A case that fails is reported in its row, so that the others are not lost."""
    row: Row = {"experiment": case.experiment, "name": case.name, "baseline": case.baseline}
    torch.manual_seed(0)
    try:
        contest = case.build()
        if problem := disagreement(contest):
            return row | {"error": problem}
        ours, theirs = race([contest.ours, contest.baseline], device, rounds)
    except Exception as error:
        return row | {"error": f"{type(error).__name__}: {error}"}
    return row | {"operations": contest.operations, "bytes": contest.bytes, "seconds": ours, "baseline_seconds": theirs}


def roofs(device: str, rounds: int) -> dict[str, float]:
    """The rates of the vendor's large square product and of a large copy."""
    side, count = (2048, 1 << 25) if device == "cpu" else (8192, 1 << 29)
    square, source, spare = (experiments.random(device, *shape) for shape in ((side, side), (count,), (count,)))
    product, copy = race([lambda: square @ square.T, lambda: spare.copy_(source)], device, rounds)
    return {"operations_per_second": 2 * side**3 / product, "bytes_per_second": 2 * source.nbytes / copy}


def _compile(device: str, index: int) -> None:
    with contextlib.suppress(Exception):  # `measure` meets the same error, and reports it
        experiments.cases(device)[index].build().ours()
        if device != "cpu":
            torch.cuda.empty_cache()


def precompile(device: str, indices: Sequence[int], jobs: int) -> Iterator[None]:
    """Fills the disk cache from several processes, and yields once for each case."""
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        yield from pool.imap_unordered(functools.partial(_compile, device), indices)
