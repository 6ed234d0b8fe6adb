"""`@autotune` and `@heuristics`: kernels whose parameters are chosen by measurement, or by rule."""

from __future__ import annotations

import functools
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any

from tilewright.errors import AutotunerError, LaunchError, OutOfResources, PTXASError
from tilewright.runtime import environment, native, timing, tuning, tuning_records, warming
from tilewright.runtime.config import Config
from tilewright.runtime.hooks import diversion, hooks
from tilewright.runtime.jit import JITFunction, KernelInterface, undecorated
from tilewright.runtime.tuned_schedules import parse_saved
from tilewright.runtime.tuning import Outcome, Search
from tilewright.runtime.variants import Vetoed
from tilewright.schedule import Schedule

__all__ = ["Autotuner", "Config", "Heuristics", "OutOfResources", "PTXASError", "autotune", "heuristics"]

_NO_DTYPE = frozenset({int, float, bool, str, type(None)})
_searching = threading.local()  # `.searches`: this thread's search under way, by the id of its autotuner


def _searches() -> dict[int, Search]:
    return vars(_searching).setdefault("searches", {})


class Autotuner(KernelInterface):
    """Launches `fn` with whichever of `configs` was fastest for the values of the arguments named in `key`."""

    def __init__(
        self,
        fn: Any,
        arg_names: Sequence[str],
        configs: Iterable[Config],
        key: Sequence[str],
        reset_to_zero: Iterable[str] | None = None,
        restore_value: Iterable[str] | None = None,
        pre_hook: Callable[..., object] | None = None,
        post_hook: Callable[..., object] | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: float | None = None,
        rep: float | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = False,
    ) -> None:
        self.fn = self.base_fn = fn
        while hasattr(self.base_fn, "fn"):
            self.base_fn = self.base_fn.fn
        self.arg_names, self.keys = arg_names, () if key is None else key
        listed = configs if isinstance(configs, list) else list(configs or ())  # its owner may still edit a list
        self.configs = listed or [Config({})]
        self.reset_to_zero, self.restore_value = list(reset_to_zero or ()), list(restore_value or ())
        self.restore_copies: dict[str, Any] = {}
        self.user_defined_pre_hook, self.user_defined_post_hook = pre_hook is not None, post_hook is not None
        self.pre_hook: Callable[..., object] = pre_hook or self._reset_and_save
        self.post_hook: Callable[..., object] = post_hook or self._put_back
        pruning = prune_configs_by or {}
        self.early_config_prune, self.perf_model = pruning.get("early_config_prune"), pruning.get("perf_model")
        self.configs_top_k = pruning.get("top_k", 1.0)
        self.num_warmups, self.num_reps, self.use_cuda_graph = warmup, rep, use_cuda_graph
        self.do_bench = do_bench or (timing.do_bench_cudagraph if use_cuda_graph else timing.do_bench)
        self.cache_results = cache_results
        self.cache: dict[tuple[Any, ...], Config] = {}
        self.nargs: dict[str, Any] | None = None
        self._keys: dict[Hashable, tuple[Any, ...]] = {}  # from a cheap form of a key to the key itself
        self._schedules: dict[tuple[Any, ...], tuple[Config, Schedule]] = {}  # by key, where one beat the compiler's
        self._first_device: str | None = None
        self._direct_launcher = native.Launcher(self._launch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_direct_launcher": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _direct_launcher=native.Launcher(self._launch))

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if grid is None or type(self).run is not _plain_run:
            return super().__getitem__(grid)
        return MethodType(self._direct_launcher.entry, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Launches through `run`, and where no Python needs to run for it, leaves the launcher a plan for next time."""
        kernel = self.run(*args, grid=grid, warmup=False, **kwargs)
        if type(self).run is not _plain_run or "run" in self.__dict__:
            return kernel
        if getattr(kernel, "is_repeatable", False) and self._direct_launcher.wants_plans():
            self._leave_plan(self.best_config, args, kwargs)
        return kernel

    def _leave_plan(self, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For the whole launch, or if hooks or heuristics have to run, for the choice of `config` alone."""
        function = undecorated(self.fn)
        if function is None or list(self.arg_names) != function.arg_names or not _has_launcher(self.fn):
            return
        is_plain = function is self.fn and not function.is_intercepted() and config.pre_hook is None
        is_plain &= type(config).all_kwargs is Config.all_kwargs and type(config.kwargs) is dict
        terms = function.direct_terms().watching(config, *vars(config)) if is_plain else native.Terms()
        if (choice := self._terms_of_choice(terms, config, args, kwargs)) is None:
            return
        scheduled = self._scheduled(config, args, kwargs)
        if is_plain:
            prepared = function.prepare(args, kwargs | config.all_kwargs() | scheduled)
            self._direct_launcher.remember(function.seen(args, kwargs, prepared), choice.adding(prepared.conditions))
        else:
            shortcut = functools.partial(self._launch_with, config, scheduled)
            self._direct_launcher.remember_shortcut(function.written(args, kwargs), choice, shortcut, config)

    def _terms_of_choice(
        self, terms: native.Terms, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> native.Terms | None:
        """Adds what must stay as it is for such a call to get `config` again."""
        if type(self.configs) not in (list, tuple) or type(self.cache) is not dict:
            return None  # the launcher could not tell when they change
        terms = terms.watching(self, "run", "configs", "fn", "keys")
        bindings = [*terms.bindings, (vars(self), "cache", self.cache), (vars(hooks), "autotuner_hook", None)]
        if len(self.configs) > 1:
            quick, values, _ = self._quick_key(args, kwargs)
            if (key := self._keys.get(quick)) is None or self.cache.get(key) is not config:
                return None
            if any(hasattr(value, "data_ptr") for value in values):
                return None  # no plan can be keyed on a tensor's identity
            bindings.append((self.cache, key, config))
        return terms._replace(exact=self.keys, bindings=bindings, assignment=(vars(self), "best_config", config))

    def _launch_with(self, config: Config, scheduled: dict[str, Any], grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What `run` does once it has chosen."""
        settings = config.all_kwargs()
        if config.pre_hook is not None:
            named = dict(zip(self.arg_names, args, strict=False), grid=grid, warmup=False)
            config.pre_hook(named | kwargs | settings)
        return self.fn._direct_launcher.entry(grid, *args, **kwargs, **settings, **scheduled)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        config = self.best_config = self._choose(args, kwargs) if len(self.configs) > 1 else self.configs[0]
        settings = config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(dict(zip(self.arg_names, args, strict=False)) | kwargs | settings)
        return self.fn.run(*args, **kwargs, **settings, **self._scheduled(config, args, kwargs))

    def _scheduled(self, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The launch option for a schedule that was measured. The user's configurations stay as they are."""
        if not self._schedules or "schedule" in kwargs:
            return {}
        measured_for, schedule = self._schedules.get(self._keys.get(self._quick_key(args, kwargs)[0], ()), (None, None))
        return {"preferred_schedule": schedule} if measured_for is config else {}

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Compiles every configuration that survives pruning."""
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        try:
            configs = self.prune_configs(kwargs)
        finally:
            self.nargs = None
        jobs = [functools.partial(self.fn.warmup, *args, **kwargs, **config.all_kwargs()) for config in configs]
        return warming.together(jobs)

    def prune_configs(self, kwargs: Mapping[str, Any]) -> list[Config]:
        search = _searches().get(id(self))  # `nargs` is shared, and another thread may be tuning too
        named = dict(zip(self.arg_names, search.args, strict=False)) if search else self.nargs or {}
        configs = self.configs
        if self.early_config_prune:
            configs = list(self.early_config_prune(configs, named, **kwargs) or ())
            if not configs:
                raise AutotunerError(f"early_config_prune left no configuration of {self.base_fn.__name__} to try")
        if model := self.perf_model:
            keep = self.configs_top_k
            if not isinstance(keep, int) and not (isinstance(keep, float) and 0 < keep <= 1):
                raise TypeError(f"top_k must be a count, or a fraction up to 1.0, not {keep!r}")
            keep = max(keep if isinstance(keep, int) else int(keep * len(self.configs)), 1)
            if len(configs) > keep:
                configs = sorted(configs, key=lambda config: model(**named, **kwargs, **config.all_kwargs()))[:keep]
        return configs

    def _quick_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any], list[Any]]:
        """What decides the choice, without the cost of spelling dtypes; then the key's values, and the dtypes."""
        named = dict(zip(self.arg_names, args, strict=False))
        named.update(kwargs)
        values = [named[name] for name in self.keys if name in named]
        arrays = [value for value in named.values() if type(value) not in _NO_DTYPE and hasattr(value, "dtype")]
        dtypes = [array.dtype for array in arrays]
        target, place = kwargs.get("target"), getattr(arrays[0], "device", None) if arrays else None
        where = target if type(target) is str else None, str(place) if type(place).__hash__ is None else place
        return (*values, *dtypes, where), values, dtypes

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        if hooks.autotuner_hook and (imposed := hooks.autotuner_hook(self, args, kwargs)):
            return imposed
        quick, values, dtypes = self._quick_key(args, kwargs)
        try:
            return self.cache[self._keys[quick]]
        except KeyError:
            pass
        except TypeError:
            raise LaunchError(f"the autotuner's key, {list(self.keys)}, has values that cannot be hashed") from None
        search = Search(self, args, kwargs)
        key = (*values, *map(str, dtypes))
        device = f"{search.device.name} {search.device.target}"
        self._first_device = self._first_device or device
        self._keys[quick] = cache_key = key if device == self._first_device else (*key, device)
        if cache_key in self.cache:
            return self.cache[cache_key]
        _searches()[id(self)], self.nargs = search, dict(zip(self.arg_names, args, strict=False))
        try:
            configs = self.prune_configs(kwargs)
            if kwargs.get("warmup"):
                if diversion.get() is None:  # the launch will try them all
                    warming.together([functools.partial(search.warm_up, each) for each in configs], ignore_errors=True)
                return search.first_that_fits(configs)
            if search.device.is_capturing(search.stream):
                name = self.base_fn.__name__
                warnings.warn(f"{name} is captured untuned; launch it once before the capture", stacklevel=3)
                return search.first_that_fits(configs)
            config, _, schedule = self._tune(search, key, configs)
            self._schedules.pop(cache_key, None)
            if schedule:
                self._schedules[cache_key] = config, schedule
            self.cache[cache_key] = config
            self.pre_hook(search.named | config.all_kwargs(), reset_only=True)
        except Vetoed:
            return configs[0]
        finally:
            _searches().pop(id(self), None)
            self.nargs = None
        return config

    def _tune(self, search: Search, key: tuple[Any, ...], configs: list[Config]) -> Outcome:
        own_timing = self.has_own_timing()
        if not own_timing and (len(configs) == 1 or not search.device.has_real_timing):
            return Outcome(search.first_that_fits(configs), {})
        # Whoever brought their own timer or hooks expects them to run, unless they asked for saved results.
        plain = not (own_timing or self.user_defined_pre_hook or self.user_defined_post_hook)
        saving = self.cache_results or environment.flag("CACHE_AUTOTUNING", plain)
        question = self._question(search, key, configs) if saving else None
        if question and (record := tuning_records.load(question)):
            best = next(config for config in configs if str(config) == record[0])
            if search.admits(best) and not search.involves_peers():  # the other ranks may have no record
                self.configs_timings = {config: [record[1].get(str(config), math.inf)] for config in configs}
                is_scheduled = record[2] and not search.is_warmed_up(best)
                return Outcome(best, self.configs_timings, parse_saved(record[2]) if is_scheduled else None)
        start = time.perf_counter()
        measure = (lambda config: self._bench(*search.args, config=config, **search.kwargs)) if own_timing else None
        try:
            best, self.configs_timings, schedule = outcome = search.best(configs, measure)
        except tuning.UntimableError as error:
            warnings.warn(f"{error.message}; it runs untuned. To tune it, {error.hint}", stacklevel=4)
            return Outcome(search.first_that_fits(configs), {})
        self.bench_time = time.perf_counter() - start
        if question:
            tuning_records.save(question, str(best), tuning.median_times(self.configs_timings), str(schedule or ""))
        if environment.flag("PRINT_AUTOTUNING"):
            print(f"Tuned {self.base_fn.__name__} for {key} in {self.bench_time:.2f} s; best config selected: {best}")
        return outcome

    def has_own_timing(self) -> bool:
        return self.do_bench is not timing.do_bench or type(self)._bench is not Autotuner._bench

    def _question(self, search: Search, key: tuple[Any, ...], configs: list[Config]) -> tuning_records.Question | None:
        function = self.fn
        while not hasattr(function, "src") and hasattr(function, "fn"):
            function = function.fn
        values, candidates = [str(value) for value in key], sorted(map(str, configs))
        if " at 0x" in repr((values, candidates)) or len(set(candidates)) < len(candidates):
            return None  # another process could not tell these apart
        device, source = search.device, getattr(function, "src", "")
        given = [*search.named.values(), *(value for config in configs for value in config.all_kwargs().values())]
        callees = tuning_records.callees_of(function, given)
        name = self.base_fn.__name__
        return tuning_records.Question(name, source, device.name, device.target, values, candidates, callees)

    def _bench(self, *args: Any, config: Config, **meta: Any) -> Any:
        """Times one configuration with `do_bench`."""
        search = _searches().get(id(self))
        if search is None or any(a is not b for a, b in zip(args, search.args, strict=False)) or _differ(meta, search):
            search = Search(self, args, meta)
        try:
            return self.do_bench(functools.partial(search.trial, config), quantiles=tuning.QUANTILES)
        except tuning.UNSUITABLE:
            return [math.inf] * len(tuning.QUANTILES)
        except tuning.UntimableError as error:  # for a subclass that has its own `run`
            warnings.warn(f"{error.message}; it runs untuned. To tune it, {error.hint}", stacklevel=2)
            return [sys.float_info.max] * len(tuning.QUANTILES)

    def before_trial(self, arguments: Mapping[str, Any]) -> None:
        """A trial changes nothing, so the copies that `restore_value` asks for would be wasted."""
        if self.pre_hook == self._reset_and_save:
            self.pre_hook(arguments, reset_only=True)
        else:
            self.pre_hook(arguments)

    def _reset_and_save(self, arguments: Mapping[str, Any], reset_only: bool = False) -> None:
        if unknown := [name for name in self.reset_to_zero if name not in self.arg_names]:
            raise LaunchError(f"reset_to_zero names {unknown[0]!r}, which {self.base_fn.__name__} does not take")
        for array in self._present(arguments, self.reset_to_zero).values():
            if hasattr(array, "zero_"):
                array.zero_()
            else:
                array.fill(0)
        if not reset_only:
            saved = self._present(arguments, self.restore_value).items()
            self.restore_copies = {name: x.clone() if hasattr(x, "clone") else x.copy() for name, x in saved}

    def _put_back(self, arguments: Mapping[str, Any], exception: BaseException | None = None) -> None:
        copies, self.restore_copies = self.restore_copies, {}
        for name, array in self._present(arguments, copies).items():
            if hasattr(array, "copy_"):
                array.copy_(copies[name])
            else:
                array[...] = copies[name]

    @staticmethod
    def _present(arguments: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """The named arrays, detached so that autograd neither records nor refuses what is done to them."""
        arrays = {name: arguments[name] for name in names if arguments.get(name) is not None}
        return {name: array.data if hasattr(array, "requires_grad") else array for name, array in arrays.items()}


_plain_run = Autotuner.run


def _differ(kwargs: Mapping[str, Any], search: Search) -> bool:
    return kwargs.keys() != search.kwargs.keys() or any(kwargs[name] is not search.kwargs[name] for name in kwargs)


def autotune(
    configs: Iterable[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Iterable[str] | None = None,
    restore_value: Iterable[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Any], Autotuner]:
    """Tries each of `configs` whenever the arguments named in `key`, or the arrays' types, have new values.

    The trials leave the arrays as they were, and the result is saved for later runs. docs/autotuning.md describes
    the other parameters.
    """

    def decorate(fn: Any) -> Autotuner:
        if not hasattr(fn, "arg_names"):
            raise TypeError("@autotune goes above @jit")
        return Autotuner(
            fn, fn.arg_names, configs, key, reset_to_zero, restore_value, pre_hook, post_hook, prune_configs_by,
            warmup, rep, use_cuda_graph, do_bench, cache_results,
        )  # fmt: skip

    return decorate


class Heuristics(KernelInterface):
    """Launches `fn` with the parameters in `values` computed from the other arguments."""

    def __init__(self, fn: Any, arg_names: Sequence[str], values: Mapping[str, Callable[..., Any]]) -> None:
        self.fn, self.arg_names, self.values = fn, arg_names, values
        self._direct_launcher = native.Launcher(self._launch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_direct_launcher": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _direct_launcher=native.Launcher(self._launch))

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if grid is None or type(self).run is not _run_with_rules:
            return super().__getitem__(grid)
        return MethodType(self._direct_launcher.entry, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Launches through `run`, and leaves the launcher a plan to do the same itself."""
        kernel = self.run(*args, grid=grid, warmup=False, **kwargs)
        if type(self).run is not _run_with_rules or "run" in self.__dict__ or not _has_launcher(self.fn):
            return kernel
        can_watch = type(self.values) is dict and type(self.arg_names) in (list, tuple)
        if can_watch and len(args) <= len(self.arg_names) and self._direct_launcher.wants_plans():
            terms = native.Terms().watching(self, "run", "fn", "values", "arg_names")
            terms, below = terms.watching(self.fn, "_direct_launcher"), self.fn._direct_launcher
            self._direct_launcher.remember_rules(self.arg_names[: len(args)], list(kwargs), self.values, below, terms)
        return kernel

    def run(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.arg_names, args, strict=False))
        named.update(kwargs)
        for name, rule in self.values.items():
            named[name] = kwargs[name] = rule(named)
        return self.fn.run(*args, **kwargs)


_run_with_rules = Heuristics.run


def _has_launcher(kernel: object) -> bool:
    """If so, its `entry` does what `run` would for a launch, whoever has replaced that."""
    return isinstance(kernel, JITFunction | Autotuner | Heuristics) and "_direct_launcher" in vars(kernel)


def heuristics(values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> Callable[[Any], Heuristics]:
    """Computes each parameter in `values` from the other arguments, which its function is given by name."""

    def decorate(fn: Any) -> Heuristics:
        if not hasattr(fn, "arg_names"):
            raise TypeError("@heuristics goes above @jit")
        return Heuristics(fn, fn.arg_names, values)

    return decorate
