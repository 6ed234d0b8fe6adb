"""Measures how long calls take on a device."""

from __future__ import annotations

import importlib
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tilewright.runtime import devices, native
from tilewright.runtime.devices.protocol import Device, Timer

K = TypeVar("K", bound=Hashable)

MOST_SAMPLES = 100_000
_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min, "max": max, "mean": statistics.fmean, "median": statistics.median, "all": list,
}  # fmt: skip


def quantile(samples: Sequence[float], fraction: float) -> float:
    """With linear interpolation between neighbours."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"a quantile lies between 0 and 1, not at {fraction}")
    ordered = sorted(samples)
    below, weight = divmod(fraction * (len(ordered) - 1), 1)
    return ordered[int(below)] + (weight and weight * (ordered[int(below) + 1] - ordered[int(below)]))


def _summary(quantiles: Sequence[float] | None, return_mode: str) -> Callable[[list[float]], Any]:
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    if quantiles is None:
        return _SUMMARIES[return_mode]
    if len(quantiles) == 1:
        return lambda samples: quantile(samples, quantiles[0])
    return lambda samples: [quantile(samples, fraction) for fraction in quantiles]


def _forget_gradients(tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        tensor.grad = None


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Milliseconds that `fn` takes on the current device, after `warmup` milliseconds of calls, over `rep` more.

    A GPU's L2 cache is emptied before each call. The result is the given quantiles, or else as `return_mode` says:
    "min", "max", "mean", "median" or "all". Tensors in `grad_to_none` lose their gradients before each call.
    """
    summarise, device = _summary(quantiles, return_mode), devices.open_device(devices.current_place(), None)
    return summarise(samples_on(device, fn, warmup, rep, list(grad_to_none or ())))


def samples_on(
    device: Device, fn: Callable[[], object], warmup: float = 25, rep: float = 100, grad_to_none: Sequence[Any] = ()
) -> list[float]:
    """The milliseconds of each call that `do_bench` would time."""
    native.expect_many_launches()
    fn()
    timer = device.timer(device.current_stream())
    device.synchronize()

    def sample(count: float) -> list[float]:
        for _ in range(min(max(int(count), 1), MOST_SAMPLES)):
            _forget_gradients(grad_to_none)
            timer.sample(fn)
        return timer.milliseconds()

    start = time.perf_counter()
    trials = len(sample(1))
    if time.perf_counter() - start < 0.02:
        start = time.perf_counter()
        trials = len(sample(5))
    estimate = (time.perf_counter() - start) * 1e3 / trials
    sample(warmup / estimate)
    return sample(rep / estimate)


def do_bench_cudagraph(
    fn: Callable[[], object],
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """As `do_bench`, but replays about `rep` milliseconds of calls as a CUDA graph. Needs PyTorch."""
    summarise, cuda = _summary(quantiles, return_mode), importlib.import_module("torch").cuda
    grad_to_none = list(grad_to_none or ())

    def elapsed(work: Callable[[], object]) -> float:
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    stream, graph = cuda.Stream(), cuda.CUDAGraph()
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        fn()
        calls = min(max(int(rep / max(min(elapsed(fn) for _ in range(5)), 1e-3)), 1), 2000)
        with cuda.graph(graph):
            for _ in range(calls):
                _forget_gradients(grad_to_none)
                fn()
        graph.replay()
        return summarise([elapsed(graph.replay) / calls for _ in range(10)])


# Samples that each remaining contender adds, and how much slower than the leader it may then be and still stay in.
HEATS = ((1, 3.0), (3, 1.3), (6, 1.1), (12, 1.04), (24, 1.0))
LONG_ENOUGH = 1000  # milliseconds of samples, per contender, after which more would change little


def race(
    contenders: Mapping[K, Callable[[Timer], object]], timer: Timer, report: Callable[[int, int], object]
) -> tuple[K, dict[K, list[float]]]:
    """The fastest contender, and everybody's samples. Each contender takes one sample when it is called.

    They take turns, so that a drift in clock speed touches all alike. One drops out when even its best sample is
    well behind the leader's median: noise only ever adds time, so that errs towards keeping it.
    """
    samples: dict[K, list[float]] = {name: [] for name in contenders}
    remaining = list(contenders)
    for heat, (count, margin) in enumerate(HEATS):
        report(heat, len(HEATS))
        turns = remaining * count
        for name in turns:
            contenders[name](timer)
        for name, taken in zip(turns, timer.milliseconds(), strict=True):
            samples[name].append(taken)
        remaining.sort(key=lambda name: statistics.median(samples[name]))
        lead = samples[remaining[0]]
        remaining = [name for name in remaining if min(samples[name]) <= margin * statistics.median(lead)]
        if (heat and len(remaining) == 1) or sum(lead) > LONG_ENOUGH:
            break
        if not heat and max(times[0] for times in samples.values()) < 10:
            remaining = list(contenders)  # one sample is thin evidence, and here more are cheap
    return remaining[0], samples
