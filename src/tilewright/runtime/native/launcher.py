"""Writes the plans that the native launcher follows: each repeats a launch that Python has just made."""

from __future__ import annotations

import functools
import os
import struct
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright import ir
from tilewright.errors import InternalError
from tilewright.language.dependencies import Dependencies
from tilewright.language.function import TileFunction
from tilewright.runtime import environment
from tilewright.runtime.arrays import Array
from tilewright.runtime.devices.protocol import Device, argument_bytes
from tilewright.runtime.grid import check_grid
from tilewright.runtime.hooks import hooks
from tilewright.runtime.specialize import Call

if TYPE_CHECKING:
    from tilewright.runtime.compiled import CompiledKernel

PATIENCE = 20  # launches that a process makes in Python before the native launcher is worth loading
MOST_PLANS = 1024  # for one form of call; objects that are new at every launch must not pile up
MOST_FORMS = 32

_launches_in_python = 0


class Seen(NamedTuple):
    """A launch, as it was written and as it turned out."""

    values: Sequence[Any]  # positional arguments, then those with keywords
    keywords: tuple[str, ...]
    names: Sequence[str | None]  # the parameter that each value is for; None for a launch option
    constants: Sequence[bool]  # whether each value is fixed in the compiled code
    defaults: Mapping[str, Any]  # every parameter, with its default if it has one
    call: Call
    device: Device
    kernel: CompiledKernel


class _Form(NamedTuple):
    keywords: tuple[str, ...]
    constants: tuple[bool, ...]
    names: tuple[str | None, ...]
    defaults: dict[str, Any]
    plans: dict[bytes, tuple[Any, ...]]


@functools.cache
def _usable() -> bool:
    laid_out_as_assumed = sys.implementation.name == "cpython" and object.__basicsize__ == 16 and os.name == "posix"
    if not laid_out_as_assumed or sys.byteorder != "little" or not environment.flag("NATIVE_LAUNCHER", True):
        return False
    from tilewright.runtime.native import builtins

    try:
        builtins.bind("launch", ())
    except (OSError, ValueError, InternalError) as error:
        warnings.warn(f"launches will be slower, since the native launcher did not load: {error}", stacklevel=1)
        return False
    return True


def expect_many_launches() -> None:
    """Loads the native launcher at the next launch, without waiting to see whether that pays."""
    global _launches_in_python
    _launches_in_python = PATIENCE


class Launcher:
    """`entry` behaves as `slow` does. It becomes a builtin that calls `slow` only for what it has not seen."""

    def __init__(self, slow: Callable[..., Any], has_preamble: bool = False) -> None:
        self.entry = self._slow = slow
        self._has_preamble = has_preamble
        self._forms: list[_Form] = []  # the builtin reads this very list, so it only ever grows
        self._describe: Callable[..., int] | None = None

    def go_native(self) -> bool:
        if self._describe is None and _usable():
            from tilewright.runtime.native import builtins, readers

            state = self._slow, self._forms, readers.READERS, check_grid, self._has_preamble
            self.entry, self._describe = builtins.bind("launch", state), builtins.bind("describe", state)
        return self._describe is not None

    def remember(self, seen: Seen, function: TileFunction | None = None, source_key: str = "") -> None:
        """Leaves a plan if the launch can be repeated natively. It holds while `function` keeps `source_key`."""
        global _launches_in_python
        native_call = seen.kernel.program(seen.device).native_call()
        places = {array.place for array in seen.call.arrays.values()}
        if native_call is None or places != {seen.device.place}:
            return
        _launches_in_python += 1
        if (self._describe is None and _launches_in_python < PATIENCE) or not self.go_native():
            return
        from tilewright.runtime.native import program, readers

        form, sources = self._form(seen), _sources(seen)
        if form is None or sources is None or self._describe is None:
            return
        keep: list[Any] = []
        readers.learn(tuple(seen.values))
        items = self._describe(form, keep, *seen.values)
        if items != sum(seen.call.counts.get(name, 0) for name in seen.names if name):
            return
        key = keep.pop()
        watched = [Dependencies(function), Dependencies(*keep)] if function else []
        if watched and watched[0].key != source_key:
            return
        probes = [probe for found in watched for probe in found.probes]
        kind = {"host": program.HOST_CALL, "cuda": program.CUDA_CALL}[native_call.kind]
        words = [kind, *seen.device.largest_grid, len(sources) // 2, *sources, *native_call.words]
        device = seen.device
        stream = next((array.stream for array in seen.call.arrays.values() if array.stream), None)
        if len(form.plans) >= MOST_PLANS:
            form.plans.clear()
        form.plans[key] = (
            struct.pack(f"{len(words)}Q", *[word % 2**64 for word in words]),
            seen.kernel if function else None,
            _guards(watched) if function else (),
            (lambda: all(probe() for probe in probes)) if probes else None,
            stream or (lambda _: device.current_stream()),
            device.place.ordinal,
            native_call.raise_error,
            (keep, seen.kernel),
        )

    def _form(self, seen: Seen) -> _Form | None:
        for form in self._forms:
            if form.keywords == seen.keywords and len(form.names) == len(seen.names):
                return form
        if len(self._forms) == MOST_FORMS:
            return None
        form = _Form(seen.keywords, tuple(seen.constants), tuple(seen.names), dict(seen.defaults), {})
        self._forms.append(form)
        return form


def _sources(seen: Seen) -> list[int] | None:
    """Where the launcher finds each of the kernel's parameters, or None if one needs a conversion that it lacks."""
    from tilewright.runtime.native import program

    call, first_item, items = seen.call, {}, 0
    for name in filter(None, seen.names):
        first_item[name] = items
        items += call.counts.get(name, 0)
    sources: list[int] = []
    for leaf, element, value in zip(call.leaves, seen.kernel.interface.params, call.values, strict=True):
        if leaf.argument not in first_item:
            if leaf.given is Array:
                return None
            bits = int.from_bytes(argument_bytes(element, value), "little") if element.is_float else int(value)
            sources += program.FROM_LITERAL, bits
            continue
        # The key tells integers apart only as far as 32-bit and 64-bit types need.
        as_it_is = {Array: element.is_pointer, bool: element.is_int, int: element.bits >= 32 and not element.is_float}
        if as_it_is.get(leaf.given, element is ir.f64):
            sources += program.FROM_ITEM, first_item[leaf.argument] + leaf.ordinal
        elif leaf.given is float and element is ir.f32:
            sources += program.FROM_DOUBLE_ITEM, first_item[leaf.argument] + leaf.ordinal
        else:
            return None
    return sources if len(call.leaves) <= program.MOST_ITEMS else None


def _guards(watched: Sequence[Dependencies]) -> tuple[Any, ...]:
    """Triples of a dictionary, a key, and the very object that it must still give (None if it is absent)."""
    # os.environ keeps its contents in this dictionary. Asking libc instead would cost more than the rest of a launch.
    variables = os.environ._data  # type: ignore[attr-defined]
    guards = [(variables, name, variables.get(name)) for name in map(os.fsencode, environment.LAUNCH_VARIABLES)]
    guards += [(vars(hooks), name, None) for name in ("launch_enter_hook", "launch_exit_hook")]
    guards += [binding for found in watched for binding in found.bindings]
    return tuple(part for guard in guards for part in guard)
