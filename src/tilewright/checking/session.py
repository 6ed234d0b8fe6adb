"""Sends every launch to the checker, along with what the interpreter alone does not see: configurations and targets."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

from tilewright import targets
from tilewright.checking.configurations import Configurations
from tilewright.checking.target_limits import TargetLimits
from tilewright.errors import KernelError
from tilewright.interpreter import Checker
from tilewright.runtime.hooks import LaunchMetadata, hooks, watching_launches


@contextlib.contextmanager
def checked(
    target: str | None = None,
    *,
    on_device: bool = False,
    warn: Collection[str] = ("nan",),
    strict: bool = False,
    every_configuration: bool = True,
    on_fault: Callable[[KernelError], object] | None = None,
) -> Iterator[Checker]:
    """Checks every launch that is made meanwhile, in any thread. The parameters are the command's flags."""
    if target:
        targets.back_end(target)  # refuses an unknown name now
    checker = Checker(on_fault, warn, strict, target if target and target.startswith("sm_") else None)
    watchers = TargetLimits(checker, target).check, functools.partial(_check_coverage, checker)
    with (
        checker.install(),
        _setting(os.environ, _environment(target, on_device)),
        _setting(vars(hooks), {"autotuner_hook": Configurations(checker, every_configuration, on_device).choose}),
        contextlib.nullcontext() if on_device else watching_launches(*watchers),  # which keep launches in Python
    ):
        yield checker


@contextlib.contextmanager
def _setting(held: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    before = {name: held[name] for name in values if name in held}
    held.update(values)
    try:
        yield
    finally:
        for name in values:
            held.pop(name, None)
        held.update(before)


def _environment(target: str | None, on_device: bool) -> Mapping[str, str]:
    if on_device:
        return {"TILEWRIGHT_CHECK_BOUNDS": "1"}
    everywhere = dict.fromkeys(("TILEWRIGHT_TARGET", "TILEWRIGHT_GPU_TARGET"), "interpreter")
    return everywhere | {"TILEWRIGHT_INTERPRET_AS": target or ""}


def _check_coverage(checker: Checker, metadata: LaunchMetadata) -> None:
    coverage = checker.coverage.get()
    checker.coverage.set(None)
    if coverage is None or metadata.launched is None:
        return
    call = metadata.launched.call
    for position, store in coverage.stores.items():
        name = call.leaves[position].name
        if (view := _view_of(call.arrays[name].owner)) and (gap := coverage.gap(position, name, *view)):
            checker.report("unwritten", [store.span], lambda: gap)  # noqa: B023  (it is called at once)


def _view_of(array: Any) -> tuple[tuple[int, ...], list[int]] | None:
    """The shape, and the strides in bytes, of an array of PyTorch or NumPy that has elements."""
    if 0 in getattr(array, "shape", (0,)):
        return None
    if hasattr(array, "element_size"):
        return tuple(array.shape), [stride * array.element_size() for stride in array.stride()]
    return (array.shape, list(array.strides)) if hasattr(array, "__array_interface__") else None
