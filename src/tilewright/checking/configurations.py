"""Checks every configuration of an autotuner, since any of them may win on some machine.

Each is run as a *trial*, on the launch's own arguments, and takes back what it wrote. The one that is then launched for
good is the first that fits, so a checked run gives the same results each time.
"""

from __future__ import annotations

import contextlib
import numbers
import types
from collections.abc import Hashable, Iterator
from typing import Any

from tilewright.errors import KernelError, LaunchError, Suspicion
from tilewright.interpreter import Checker
from tilewright.interpreter.checker import CannotTakeBack, trial
from tilewright.runtime import Autotuner, Config
from tilewright.runtime.jit import undecorated
from tilewright.runtime.tuning import UNSUITABLE


class Configurations:
    def __init__(self, checker: Checker, tries_all: bool, once_for_each_size: bool) -> None:
        self.checker, self.tries_all, self.once_for_each_size = checker, tries_all, once_for_each_size
        self._chosen: dict[Hashable, Config] = {}
        self._tuned: set[tuple[Autotuner, str]] = set()

    def choose(self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        """Stands in for the autotuner's own choice."""
        if not self.once_for_each_size:
            return self._try_all(tuner, args, kwargs)
        sizes = tuner, tuple(kwargs), _size_of((*args, *kwargs.values()))
        if sizes not in self._chosen:
            self._chosen[sizes] = self._try_all(tuner, args, kwargs)
        return self._chosen[sizes]

    def _try_all(self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        named = dict(zip(tuner.arg_names, args, strict=False))
        only_compiles = bool(kwargs.get("warmup")) or not self.tries_all
        tried: dict[str, Config] = {}
        refusals = []
        for config in pruned(tuner, args, kwargs):
            settings = config.all_kwargs()
            parameters = repr([value for name, value in settings.items() if name in tuner.arg_names])
            if parameters in tried or (tried and only_compiles):  # warps and stages do not change what a kernel means
                continue
            try:
                with self._as_trial(tuner, config):
                    if config.pre_hook:
                        config.pre_hook(named | kwargs | settings)
                    tuner.fn.run(*args, **{**kwargs, "warmup": only_compiles}, **settings)
                tried[parameters] = config
            except UNSUITABLE as refusal:  # the autotuner would pass over it too
                refusals.append(refusal)
        if not tried:
            raise refusals[0]
        chosen = next(iter(tried.values()))
        if not kwargs.get("warmup"):
            self._reset_once(tuner, named | kwargs | chosen.all_kwargs())
        return chosen

    @contextlib.contextmanager
    def _as_trial(self, tuner: Autotuner, config: Config) -> Iterator[None]:
        token = trial.set(str(config))
        try:
            yield
        except CannotTakeBack:
            trial.set(None)
            function = undecorated(tuner)
            span = function.span if function else None
            problem = "only one configuration of this kernel is checked, as what it writes cannot be taken back"
            self.checker.report("trial", [span], lambda: Suspicion(problem, span))
        except (KernelError, LaunchError) as error:  # an assertion, a deadlock, or a grid that the device refuses
            fault = KernelError(error.message, error.span, error.hint)
            self.checker.report("trial", [fault.span], lambda: fault)
        finally:
            trial.reset(token)

    def _reset_once(self, tuner: Autotuner, named: dict[str, Any]) -> None:
        """Tuning leaves the arrays of `reset_to_zero` zeroed, once for each key, and programs come to rely on that."""
        key = tuner, repr([named.get(name) for name in tuner.keys])
        if key not in self._tuned:
            self._tuned.add(key)
            tuner.pre_hook(named, reset_only=True)


def _size_of(argument: Any) -> Hashable:
    """What decides the addresses that a launch reaches, apart from the contents of its arrays."""
    if isinstance(argument, tuple | list):
        return tuple(map(_size_of, argument))
    if hasattr(argument, "shape") and not isinstance(argument, numbers.Integral):
        strides = argument.stride() if hasattr(argument, "stride") else getattr(argument, "strides", None)
        return _size_of((argument.shape, strides or ())), str(getattr(argument, "dtype", ""))
    return type(argument).__name__ if isinstance(argument, float | types.FunctionType) else repr(argument)


def pruned(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Config]:
    """The configurations that the autotuner would try for this call."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        return tuner.prune_configs(kwargs)
    finally:
        tuner.nargs = None
