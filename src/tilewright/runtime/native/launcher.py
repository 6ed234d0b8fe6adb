"""Writes the plans that the native launcher follows: each repeats a launch that Python has just made."""

from __future__ import annotations

import dataclasses
import functools
import gc
import itertools
import os
import struct
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.errors import InternalError
from tilewright.language.dependencies import Dependencies
from tilewright.language.function import TileFunction
from tilewright.runtime import environment, forking, streams
from tilewright.runtime.arrays import Array
from tilewright.runtime.devices.protocol import Device, NativeCall
from tilewright.runtime.grid import check_grid
from tilewright.runtime.hooks import HookChain, diversion, hooks
from tilewright.runtime.specialize import Call

if TYPE_CHECKING:
    from tilewright.runtime.compiled import CompiledKernel

PATIENCE = 20  # launches that a process makes in Python before the native launcher is worth loading
MOST_PLANS = 1024  # for one form of call; objects that are new at every launch must not pile up
MOST_FORMS = 32
LONGEST_REST = 64  # launches for which no plan is attempted, after several attempts have been in vain

_launches_in_python = 0


Binding = tuple[dict[Any, Any], Any, Any]  # a dictionary, a key, and the very object that it gives (None if absent)
Rules = Mapping[str, Callable[..., Any]]  # of `@heuristics`


class Written(NamedTuple):
    """A call, as it was written."""

    values: Sequence[Any]  # positional arguments, then those with keywords
    keywords: tuple[str, ...]
    names: Sequence[str | None]  # the parameter that each value is for; None for a launch option
    passed: Collection[str]  # the parameters whose values may differ between launches of the same code


class Seen(NamedTuple):
    """A launch, and how it turned out."""

    written: Written
    unwritten: Mapping[str, Any]  # every parameter, with its value if the call did not give one
    call: Call
    device: Device
    kernel: CompiledKernel
    native_call: NativeCall | None = None  # if it is not the one that the kernel's program gives


class Conditions(NamedTuple):
    """What only the search for a variant finds out about its terms."""

    bindings: Sequence[Binding] = ()
    probes: Sequence[Callable[[], bool]] = ()


class Terms(NamedTuple):
    """The conditions under which a `kernel[grid]` launch may be repeated."""

    function: TileFunction | None = None
    source: Dependencies | None = None  # the function's, from before it was compiled
    exact: Collection[str] = ()  # passed parameters that must keep their values all the same
    bindings: Sequence[Binding] = ()
    assignment: Binding | tuple[()] = ()  # made before each repetition
    containers: Sequence[list[Any] | dict[Any, Any]] = ()  # lists that must keep their items, dictionaries their size

    def adding(self, more: Conditions) -> Terms:
        source = self.source.with_probes(more.probes) if self.source and more.probes else self.source
        return self._replace(source=source, bindings=[*self.bindings, *more.bindings])

    def watching(self, owner: object, *names: str) -> Terms:
        """Adds that these attributes stay what they are, wherever they are defined, and that none is edited."""
        bindings, containers = [*self.bindings], [*self.containers]
        # `vars` gives only a proxy of a class's dictionary.
        scopes = vars(owner), *(gc.get_referents(vars(kind))[0] for kind in type(owner).__mro__)
        for name in names:
            for scope in scopes:
                bindings.append((scope, name, scope.get(name)))
                if name in scope:
                    break
            held = getattr(owner, name)
            if type(held) is dict:
                bindings += [(held, key, value) for key, value in held.items()]
            if type(held) in (list, dict):
                containers.append(held)
        return self._replace(bindings=bindings, containers=containers)


class _Form(NamedTuple):
    keywords: tuple[str, ...]
    roles: bytes
    names: tuple[str | None, ...]
    plans: dict[bytes, _Plan]


class _Plan(NamedTuple):
    """The order is that of `program.PLAN_*`."""

    words: bytes
    result: Any
    guards: tuple[Any, ...]  # bindings, flattened
    probe: Callable[[], bool] | None = None
    stream: Callable[[int], int] | None = None
    ordinal: int = 0
    raise_error: Callable[[int], object] | None = None
    defaults: dict[str, Any] | None = None
    assignment: Binding | tuple[()] = ()
    keep: tuple[Any, list[Any]] = (None, [])  # what the plan is for, and the objects whose addresses are in its key
    containers: tuple[tuple[object, tuple[Any, ...]], ...] = ()


class _Identity(NamedTuple):
    """What tells a kind of call from others, and what must stay as it is for the outcome to be the same."""

    form: _Form
    key: bytes
    keep: list[Any]  # the objects whose addresses are in the key
    bindings: list[Binding]
    probes: list[Callable[[], bool]]


@functools.cache
def _usable() -> bool:
    laid_out_as_assumed = sys.implementation.name == "cpython" and object.__basicsize__ == 16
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
        self.entry: Callable[..., Any] = self._forward
        self._slow = slow
        self._has_preamble = has_preamble
        self._forms: list[_Form] = []  # the builtin reads this very list, so it only ever grows
        self._describe: Callable[..., int] | None = None
        self._kernels: dict[tuple[int, bytes], tuple[_Identity, CompiledKernel]] = {}
        self._rest = self._next_rest = 0

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """The first `entry`, which callers may keep, as in `launch = kernel[grid]`."""
        return (self._slow if self._describe is None else self.entry)(*args, **kwargs)

    @forking.postponed()
    def go_native(self) -> bool:
        if self._describe is None and _usable():
            from tilewright.runtime.native import builtins, readers

            state = self._slow, self._forms, readers.READERS, check_grid, self._has_preamble, diversion, HookChain
            self.entry, self._describe = builtins.bind("launch", state), builtins.bind("describe", state)
        return self._describe is not None

    def wants_plans(self) -> bool:
        """Counts a call made in Python, and says whether to `remember` it."""
        global _launches_in_python
        _launches_in_python += 1
        if self._rest > 0:
            self._rest -= 1
            return False
        if environment.tuning_schedules():  # which must see every launch
            return False
        return (self._describe is not None or _launches_in_python >= PATIENCE) and self.go_native()

    @forking.postponed()
    def remember(self, seen: Seen, terms: Terms | None = None) -> None:
        """Leaves a plan, if the launch can be repeated natively. `CompiledKernel.run` has no terms."""
        self._note_outcome(self._add_plan(seen, terms))

    def _note_outcome(self, was_useful: bool) -> None:
        """Trying costs as much as a launch in Python, so a caller that cannot be helped is seldom tried."""
        self._rest = 0 if was_useful else self._next_rest
        self._next_rest = 0 if was_useful else min(2 * self._next_rest + 1, LONGEST_REST)

    def _add_plan(self, seen: Seen, terms: Terms | None) -> bool:
        from tilewright.runtime.native import program

        device, arrays = seen.device, seen.call.arrays.values()
        if terms is None and any(array.ready_on is not None for array in arrays):
            return False  # the caller chooses a stream at each launch, and it may have to wait for the array's
        if not _decides_its_device(seen):
            return False
        loaded = seen.kernel.program(device)
        result: object = seen.kernel if terms else None
        if native_call := seen.native_call or loaded.native_call():
            words = _words_of(seen, native_call)
        else:
            result = terms and loaded.detour(seen, self._slow)
            words = [program.PYTHON_CALL] if result else None
        if words is None or (known := self._identify(seen, terms)) is None:
            return False
        form, key, keep, bindings, probes = known
        containers: list[tuple[object, tuple[Any, ...]]] = []
        if terms:
            watchers = {name: vars(hooks)[name] for name in ("launch_enter_hook", "launch_exit_hook")}
            if not all(hook is None or (type(hook) is HookChain and not hook) for hook in watchers.values()):
                return False
            bindings += [(vars(hooks), name, hook) for name, hook in watchers.items()]
            containers += [(hook, ()) for hook in watchers.values() if hook is not None]
            containers += [(held, tuple(held)) for held in terms.containers]
        plan = _Plan(
            _packed(words),
            result,
            tuple(itertools.chain(*bindings)),
            (lambda: all(probe() for probe in probes)) if probes else None,
            _stream_finder(arrays, device),
            device.place.ordinal,
            native_call.raise_error if native_call else None,
            dict(seen.unwritten),
            terms.assignment if terms else (),
            (seen.kernel, keep),
            tuple(containers),
        )
        return _store(form, key, plan)

    @forking.postponed()
    def remember_shortcut(self, written: Written, terms: Terms, shortcut: Callable[..., Any], purpose: object) -> None:
        """Sends calls like this one to `shortcut` instead, for as long as the terms hold."""
        from tilewright.runtime.native import program

        if (found := self._key(written, terms.exact)) is None:
            return self._note_outcome(False)
        form, key, keep, _ = found
        plan = _handing_on(program.PYTHON_CALL, shortcut, terms)
        return self._note_outcome(_store(form, key, plan._replace(keep=(purpose, keep))))

    @forking.postponed()
    def remember_rules(
        self, positional: Sequence[str], keywords: Sequence[str], rules: Rules, below: Launcher, terms: Terms
    ) -> None:
        """Sends calls of this form on to `below`, with a keyword more for each rule. No value matters, so no key."""
        from tilewright.runtime.native import keys, program

        names, extended = (*positional, *keywords), tuple(dict.fromkeys((*keywords, *rules)))
        form = self._add_form(_Form(tuple(keywords), _packed([0] * len(names)), names, {}))
        if form is None or len(names) + len(rules) >= keys.MOST_ITEMS:
            return self._note_outcome(False)
        listed = tuple((name, rule, 1 + len(positional) + extended.index(name)) for name, rule in rules.items())
        plan = _handing_on(program.RULES_CALL, (below.entry, extended, "grid", listed), terms.watching(below, "entry"))
        named = dict.fromkeys((*positional, "grid", *keywords)) | {"warmup": False}
        return self._note_outcome(_store(form, b"", plan._replace(defaults=named, keep=(below.entry, []))))

    @forking.postponed()
    def remember_kernel(self, seen: Seen, terms: Terms) -> None:
        """Lets `recall` find the kernel for a call like this one. Nothing is loaded or launched."""
        known = self._identify(seen, terms) if _is_all_on_its_device(seen) else None
        if known is not None:
            if len(self._kernels) >= MOST_PLANS:
                self._kernels.clear()
            self._kernels[id(known.form), known.key] = known, seen.kernel
        self._note_outcome(known is not None)

    def recall(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CompiledKernel | None:
        if not self._kernels or self._describe is None:
            return None
        keywords, count, keep = tuple(kwargs), len(args) + len(kwargs), list[Any]()
        form = next((form for form in self._forms if form.keywords == keywords and len(form.names) == count), None)
        if form is None or self._describe(form, keep, *args, *kwargs.values()) < 0:
            return None
        if (found := self._kernels.get((id(form), keep[-1]))) is None:
            return None
        known, kernel = found
        holds = all(held.get(name) is value for held, name, value in known.bindings)
        return kernel if holds and all(probe() for probe in known.probes) else None

    def _key(self, written: Written, exact: Collection[str]) -> tuple[_Form, bytes, list[Any], int] | None:
        """The form and key of a call, the objects whose addresses are in that key, and the number of its items."""
        from tilewright.runtime.native import readers

        if (form := self._form(written, exact)) is None or self._describe is None:
            return None
        keep: list[Any] = []
        readers.learn(tuple(written.values))
        items = self._describe(form, keep, *written.values)
        return (form, keep.pop(), keep, items) if items >= 0 else None

    def _identify(self, seen: Seen, terms: Terms | None) -> _Identity | None:
        from tilewright.runtime.native import readers

        if (found := self._key(seen.written, terms.exact if terms else ())) is None:
            return None
        form, key, keep, items = found
        if items != sum(seen.call.counts.get(name or "", 0) for name in seen.written.names):
            return None
        if not (terms and terms.source):
            return _Identity(form, key, keep, [], [])
        held = [value for value in (*keep, *seen.unwritten.values()) if not readers.never_changes(value)]
        source, constants = terms.source, Dependencies(*held)
        bindings = [*_surroundings(), *terms.bindings, *source.bindings, *constants.bindings]
        bindings.append((vars(terms.function), "debug", vars(terms.function).get("debug")))
        return _Identity(form, key, keep, bindings, source.probes + constants.probes)

    def _form(self, written: Written, exact: Collection[str]) -> _Form | None:
        from tilewright.runtime.native.keys import ROLE_FIXED, ROLE_PASSED

        _, keywords, names, passed = written
        roles = [ROLE_PASSED | ROLE_FIXED * (name in exact) if name in passed else ROLE_FIXED for name in names]
        return self._add_form(_Form(keywords, _packed(roles), tuple(names), {}))

    def _add_form(self, new: _Form) -> _Form | None:
        for form in self._forms:
            if form.keywords == new.keywords and len(form.names) == len(new.names):
                return form if form.roles == new.roles else None
        if len(self._forms) == MOST_FORMS:
            return None
        self._forms.append(new)
        return new


def _words_of(seen: Seen, native_call: NativeCall) -> list[int] | None:
    from tilewright.runtime.native import program, sources

    if (found := sources.find(seen, native_call)) is None:
        return None
    kind = {"host": program.HOST_CALL, "cuda": program.CUDA_CALL, "hip": program.HIP_CALL}[native_call.kind]
    largest_grid = map(min, seen.device.largest_grid, seen.kernel.binary.limits.grid)
    return [kind, *largest_grid, len(found), *itertools.chain(*found), *native_call.words]


def _handing_on(kind: int, result: object, terms: Terms) -> _Plan:
    guards, containers = itertools.chain(*terms.bindings), [(held, tuple(held)) for held in terms.containers]
    return _Plan(_packed([kind]), result, tuple(guards), assignment=terms.assignment, containers=tuple(containers))


def _store(form: _Form, key: bytes, plan: _Plan) -> bool:
    """Tells whether that was of use. If it replaces a plan for the same end, it may well be declined as that was."""
    if len(form.plans) >= MOST_PLANS:
        form.plans.clear()
    replaced, form.plans[key] = form.plans.get(key), plan
    return replaced is None or replaced.keep[0] is not plan.keep[0]


def _stream_finder(arrays: Collection[Array], device: Device) -> Callable[[int], int]:
    """Gives a repeated launch its stream. The streams that arrays name are part of the key, and PyTorch's is not."""
    if all(array.ready_on is None for array in arrays):
        return next((array.stream for array in arrays if array.stream), lambda _: device.current_stream())
    kinds = {(array.stream, array.ready_on): dataclasses.replace(array, owner=None) for array in arrays}

    def only_stream(_: int) -> int:
        (stream,) = streams.streams_of(kinds.values(), device)  # with several this raises, and Python orders them
        return stream

    return only_stream


def _is_all_on_its_device(seen: Seen) -> bool:
    return {array.place for array in seen.call.arrays.values()} == {seen.device.place}


def _decides_its_device(seen: Seen) -> bool:
    """With no array on it, the device was the current one, which the key does not tell."""
    return any(array.place == seen.device.place for array in seen.call.arrays.values())


def _packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}Q", *[word % 2**64 for word in words])


def _surroundings() -> list[Binding]:
    # os.environ keeps its contents in this dictionary. Asking libc instead would cost more than the rest of a launch.
    variables = os.environ._data  # type: ignore[attr-defined]
    return [(variables, key, variables.get(key)) for key in environment.LAUNCH_KEYS]
