"""One search for the best configuration: compile the candidates together, time them, and leave the arrays as found."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileTimeAssertionFailure, OutOfResources, PTXASError, TilewrightError
from tilewright.runtime import devices, native, specialize, timing
from tilewright.runtime.arrays import EVERYWHERE, HOST, Array
from tilewright.runtime.compiled import CompiledKernel, stream_for
from tilewright.runtime.config import Config
from tilewright.runtime.devices.protocol import Timer
from tilewright.runtime.jit import JITFunction

if TYPE_CHECKING:
    from tilewright.runtime.autotuner import Autotuner

UNSUITABLE = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # these rule a configuration out
QUANTILES = (0.5, 0.2, 0.8)


class Snapshot:
    """The bytes of an array, kept on its own device."""

    def __init__(self, array: Array, stream: int) -> None:
        self.array, self.stream, self.size = array, stream, array.high - array.low
        self.device = devices.open_device(array.place or HOST, None)
        self.owner, self.address = self.device.allocate(self.size)
        self.device.copy(self.address, array.low, self.size, stream)

    def restore(self) -> None:
        self.device.copy(self.array.low, self.address, self.size, self.stream)


class Search:
    """Holds one call's arguments while the autotuner tries configurations on them."""

    def __init__(self, tuner: Autotuner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.tuner, self.args, self.kwargs = tuner, args, kwargs
        self.named = dict(zip(tuner.arg_names, args, strict=False)) | dict(kwargs)
        self.arrays = {name: list(specialize.arrays_in(self.named.get(name))) for name in tuner.arg_names}
        call = specialize.Call()
        for name, arrays in self.arrays.items():
            call.arrays |= {f"{name}[{at}]" if at else name: array for at, array in enumerate(arrays)}
        self.device = JITFunction.device_for(call, None if "target" in tuner.arg_names else kwargs.get("target"))
        self.stream = stream_for(call, self.device)
        self.kernels: dict[Config, Any] = {}  # the configurations that compile and fit
        self.refusals: list[TilewrightError] = []
        self._inputs: list[Snapshot] = []

    def _settings(self, config: Config) -> dict[str, Any]:
        if not hasattr(config, "all_kwargs"):
            raise TypeError(f"an autotuner chooses among Config objects, not {config!r}")
        settings = config.all_kwargs()
        if both := settings.keys() & self.named.keys():
            raise ValueError(f"the autotuner chooses {', '.join(sorted(both))}, so the call must not give it as well")
        return settings

    def _compile(self, config: Config) -> Any:
        settings = self._settings(config)
        if config.pre_hook:  # it may change what is compiled, such as a descriptor's block shape
            config.pre_hook(self.named | settings)
        return self.tuner.fn.run(*self.args, **{**self.kwargs, **settings, "warmup": True})

    def admits(self, config: Config) -> bool:
        """Does the configuration compile, and fit the device?"""
        try:
            kernel = self._compile(config)
            if isinstance(kernel, CompiledKernel):
                kernel.program(self.device)
        except UNSUITABLE as error:
            self.refusals.append(error)
            return False
        self.kernels[config] = kernel
        return True

    def first_that_fits(self, configs: Sequence[Config]) -> Config:
        for config in configs:
            if self.admits(config):
                return config
        raise self.refusals[0]

    def trial(self, config: Config, timer: Timer | None = None) -> None:
        """One launch, on the arrays as they were given, with the hooks around it but outside the timing."""
        tuner, settings = self.tuner, self._settings(config)
        everything = self.named | settings
        launch = functools.partial(tuner.fn.run, *self.args, **self.kwargs, **settings)
        for snapshot in self._inputs:
            snapshot.restore()
        if config.pre_hook:
            config.pre_hook(everything)
        tuner.pre_hook(everything)
        try:
            timer.sample(launch) if timer else launch()
        except Exception as error:
            tuner.post_hook(everything, exception=error)
            raise
        tuner.post_hook(everything, exception=None)

    def best(
        self, configs: Sequence[Config], measure: Callable[[Config], Any] | None
    ) -> tuple[Config, dict[Config, Any]]:
        """The winner, and the times of all. `measure` replaces the race."""
        from tilewright.runtime.workers import Batch

        with _progress(self.tuner.base_fn.__name__) as report:
            with Batch() as batch:
                for config in configs:
                    batch.start(functools.partial(self._compile, config))
                for done, total in batch.finish():
                    report("compiling", done, total)
                usable = [config for config in configs if self.admits(config)]
            if not usable and not measure:
                raise self.refusals[0]
            native.expect_many_launches()
            times: dict[Config, Any] = {config: [math.inf] * len(QUANTILES) for config in configs}
            with self._arrays_protected():
                if measure:
                    for at, config in enumerate(configs):
                        report("timing", at, len(configs))
                        times[config] = measure(config)
                    return min(times, key=lambda config: _leading(times[config])), times
                for config in usable:
                    self.trial(config)
                contenders = {config: functools.partial(self.trial, config) for config in usable}
                timer = self.device.timer(self.stream)
                winner, samples = timing.race(contenders, timer, functools.partial(report, "timing"))
        return winner, times | {c: [timing.quantile(taken, q) for q in QUANTILES] for c, taken in samples.items()}

    @contextlib.contextmanager
    def _arrays_protected(self) -> Iterator[None]:
        """What the kernel both reads and writes is put back before each trial, and all that it writes at the end."""
        kernels = [kernel for kernel in self.kernels.values() if isinstance(kernel, CompiledKernel)]
        read = [array for name in set().union(*(k.reads for k in kernels)) for array in self.arrays[name]]
        written = [array for name in set().union(*(k.writes for k in kernels)) for array in self.arrays[name]]
        written = [a for a in written if a.has_memory and not a.read_only and (a.low, a.high) != EVERYWHERE]
        inputs = [array for array in written if any(map(array.overlaps, read))]
        self._inputs = [Snapshot(array, self.stream) for array in inputs]
        outputs: list[Snapshot] = []
        # A loser may write where the winner does not. Guarding against that is not worth running out of memory for.
        with contextlib.suppress(MemoryError, RuntimeError):
            outputs.extend(Snapshot(array, self.stream) for array in written if not any(array is a for a in inputs))
        try:
            yield
        finally:
            for snapshot in self._inputs + outputs:
                snapshot.restore()
            self._inputs = []


def _leading(measured: Any) -> float:
    """A user's `do_bench` may give one time, or quantiles that begin with the median."""
    return measured[0] if isinstance(measured, Sequence) else measured


def median_times(times: Mapping[Config, Any]) -> dict[str, float]:
    return {str(config): float(_leading(measured)) for config, measured in times.items()}


@contextlib.contextmanager
def _progress(kernel: str) -> Iterator[Callable[[str, int, int], object]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import Progress

    quiet = {"transient": True, "auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(console=Console(stderr=True), **quiet) as bar:
        task = bar.add_task(f"Tuning {kernel}", total=None)
        yield lambda stage, done, total: bar.update(
            task, description=f"Tuning {kernel}: {stage}", completed=done, total=total, refresh=True
        )
