"""Which arguments a kernel reads and writes, for a call that is being traced rather than run."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.errors import CompileTimeAssertionFailure
from tilewright.runtime import ASTSource, Autotuner, JITFunction, compiler, driver, options, specialize

_tuned: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Autotuner]] = weakref.WeakKeyDictionary()


class Unknown(NamedTuple):
    """A number whose value will be known only at run time."""

    kind: type


class Accesses(NamedTuple):
    kernel_name: str
    parameters: list[str]
    reads: list[str]
    writes: list[str]


def accesses(kernel: JITFunction | Autotuner, arguments: Mapping[str, Any]) -> Accesses:
    """An autotuned kernel may do whatever any of its configurations does."""
    function: Any = kernel.fn if isinstance(kernel, Autotuner) else kernel
    calls = _configurations(kernel, arguments)
    reads: set[str] = set()
    writes: set[str] = set()
    refusals = []
    for chosen in calls or [{}]:
        try:
            read, written = _of_one_call(function, {**arguments, **chosen})
        except CompileTimeAssertionFailure as refusal:  # such a configuration is never run
            refusals.append(refusal)
        else:
            reads, writes = reads | read, writes | written
    if len(refusals) == max(len(calls), 1):
        raise refusals[0]
    return Accesses(function.__name__, function.arg_names, sorted(reads), sorted(writes))


def _configurations(kernel: JITFunction | Autotuner, arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    """PyTorch asks about the autotuner first. Later it asks about the bare function, with the first configuration."""
    if isinstance(kernel, Autotuner):
        _tuned.setdefault(kernel.fn, weakref.WeakSet()).add(kernel)
        return [config.all_kwargs() for config in kernel.configs]
    tuners = [tuner for tuner in _tuned.get(kernel, ()) if tuner.configs]
    return [
        config.all_kwargs()
        for tuner in tuners
        if all(name in arguments and arguments[name] == value for name, value in tuner.configs[0].kwargs.items())
        for config in tuner.configs
    ]


def _of_one_call(function: JITFunction, given: dict[str, Any]) -> tuple[set[str], set[str]]:
    arguments, launch_options = function.bind((), given)
    unknown = {name: value.kind(2) for name, value in arguments.items() if isinstance(value, Unknown)}  # 1 is special
    call = specialize.specialize(function.params, arguments | unknown)
    if any(param.is_constexpr and param.name in unknown for param in function.params):
        every_array = {leaf.argument for leaf in call.leaves if leaf.name in call.arrays}
        return every_array, every_array  # there is no telling which branches will be compiled
    target = options.target_name(driver.active.get_current_target())
    _, settings = options.parse_options(launch_options, target)
    interface = compiler.interface_of(ASTSource.from_descriptions(function, call.descriptions), settings)
    return {call.leaves[at].argument for at in interface.read}, {call.leaves[at].argument for at in interface.written}
