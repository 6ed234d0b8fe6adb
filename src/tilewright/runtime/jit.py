"""`@jit`, and what `kernel[grid](...)` does the first time that it meets a kind of call.

Later calls of the same kind never come here: `native` remembers the outcome and repeats it without Python.
"""

from __future__ import annotations

import ast
import collections
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import MethodType
from typing import Any, overload

from tilewright.errors import TilewrightError
from tilewright.language.constants import unwrap
from tilewright.language.function import ConstexprFunction, KernelParam, TileFunction, constexpr_function
from tilewright.runtime import (
    binder,
    compiled,
    devices,
    environment,
    forking,
    native,
    preloading,
    specialize,
    tuned_schedules,
)
from tilewright.runtime.arrays import MockTensor, TensorWrapper, reinterpret
from tilewright.runtime.binder import compute_cache_key
from tilewright.runtime.compiled import CompiledKernel, Prepared
from tilewright.runtime.compiler import Interface
from tilewright.runtime.devices import Device
from tilewright.runtime.hooks import diversion, diverted, hooks
from tilewright.runtime.options import OPTION_NAMES, ArgumentError, options_given, parse_options, unknown_keyword
from tilewright.runtime.preloading import serialize_specialization_data
from tilewright.runtime.reports import JitFunctionInfo
from tilewright.runtime.source import ASTSource
from tilewright.runtime.variants import Request, Variant, Variants, Vetoed, Wanted
from tilewright.system import cached_property

__all__ = [
    "ConstexprFunction", "JITFunction", "JitFunctionInfo", "KernelInterface", "KernelParam", "MockTensor",
    "TensorWrapper", "compute_cache_key", "constexpr_function", "jit", "reinterpret", "serialize_specialization_data",
]  # fmt: skip

_ALSO_OPTIONS = ("num_warps", "num_stages", "num_ctas")  # a parameter with such a name sets the option as well


class KernelInterface:
    """Whatever is launched as `kernel[grid](...)`. Subclasses define `run`."""

    def __class_getitem__(cls, _: object) -> type:
        return cls

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define run")

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        """Compiles without launching, for all calls that Triton would take for this one. A dtype may be an array."""
        return self.run(*map(MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)


class _Derived:
    """An attribute that is worked out when it is read, unless somebody has assigned to it."""

    def __init__(self, derive: Callable[[Any], Any]) -> None:
        self._derive = derive

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else self._derive(owner)


class JITFunction(TileFunction, KernelInterface):
    """A tile function that can be launched. Each kind of call compiles its own variant."""

    ASTSource, CompiledKernel = ASTSource, CompiledKernel
    module = _Derived(lambda self: self.__module__)
    hash = _Derived(lambda self: self.cache_key)
    raw_src = _Derived(lambda self: inspect.getsourcelines(self.fn)[0])  # with the decorators
    starting_line_number = _Derived(lambda self: inspect.unwrap(self.fn).__code__.co_firstlineno)
    _fn_name = _Derived(preloading.full_name)

    def __init__(
        self,
        fn: Callable[..., Any],
        version: object = None,
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[[Any], str] | None = None,
        launch_metadata: Callable[..., dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(fn, do_not_specialize, do_not_specialize_on_alignment)
        self.version, self.debug, self.noinline = version, debug, noinline
        self._repr, self.launch_metadata = repr, launch_metadata
        self.pre_run_hooks: list[Callable[..., object]] = []
        self.used_global_vals: dict[Any, Any] | None = {}  # Inductor saves, clears and restores these two
        self._hash_lock: object = None
        self.forget()

    def forget(self) -> None:
        """Drops the variants that this process holds. The disk cache keeps them."""
        self.variants = Variants(self)
        self.device_caches: dict[Any, binder.DeviceCache] = collections.defaultdict(self.create_binder)
        self._launcher = native.Launcher(functools.partial(self._launch, False))  # what `run` ends in
        self._direct_launcher = native.Launcher(self._launch_directly)  # what `kernel[grid]` is, to spare it `run`

    def __getstate__(self) -> dict[str, Any]:
        forgotten = "variants", "device_caches", "_launcher", "_direct_launcher"
        return super().__getstate__() | dict.fromkeys(forgotten)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.forget()

    def __deepcopy__(self, memo: object) -> JITFunction:
        return self  # as with any function

    def repr(self, specialization: object) -> str:
        """The name that the compiled code gets."""
        return self._repr(specialization) if self._repr else self.__name__

    def parse(self) -> ast.Module:
        return ast.parse(self.src)

    def is_gluon(self) -> bool:
        return False

    def create_binder(self) -> binder.DeviceCache:
        """A new entry of `device_caches`, for the current device."""
        return binder.new_cache(self, devices.device_for(devices.current_place()))

    def _pack_args(
        self, backend: binder.Backend, kwargs: Mapping[str, Any], arguments: Mapping[str, Any], *_: object
    ) -> tuple[Any, ...]:
        """The options, signature, constants and attributes with which `compile` makes what a launch would."""
        source = ASTSource.from_descriptions(self, specialize.specialize(self.params, arguments).descriptions)
        given = {name: value for name, value in kwargs.items() if name in _ALSO_OPTIONS or name not in arguments}
        return backend.parse_options({"debug": self.debug} | given), source.signature, source.constants, source.attrs

    def compile(self, src: Any, target: Any = None, options: Any = None) -> Any:
        """Given a target from `device_caches`, it asks no driver, and so works in a forked process."""
        for _, _, listed, backend, _ in self.device_caches.values():
            if listed is target:
                device = backend.device
                parsed = parse_options(options_given(options), device.target)
                return CompiledKernel(src, device.launch_target, *parsed, device)
        return compiled.compile(src, target, options)

    @forking.postponed()
    def preload(self, specialization_data: str) -> Any:
        """Warms up, on the current device, the variant that a compile hook was told about."""
        source, given = preloading.parse(self, specialization_data)
        device = devices.device_for(devices.current_place())
        request = Request(source.arguments, *parse_options(given, device.target), device)
        try:
            return self.variants.warm_up(self.variants.identify(request))
        except Vetoed:
            return None

    def add_pre_run_hook(self, hook: Callable[..., object]) -> None:
        """`hook` is called before each launch, with the launch's arguments."""
        self.pre_run_hooks.append(hook)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if grid is None or type(self).run is not _plain_run:
            return super().__getitem__(grid)
        return MethodType(self._direct_launcher.entry, grid)  # the cheapest way to bind a first argument

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        if (divert := diversion.get()) and (kernel := divert(self, grid, warmup, args, kwargs)):
            return kernel
        return self._warm_up(args, kwargs) if warmup else self._launcher.entry(grid, *args, **kwargs)

    def launch_undiverted(self, grid: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """For a diversion that lets a launch go ahead: the rest of `run`, by the native launcher if it can be."""
        with diverted(None):
            return self._launcher.entry(grid, *args, **kwargs)

    def _warm_up(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Some programs warm up before every launch, to read the kernel's needs. So repeats are remembered too."""
        if recalled := self._launcher.recall(args, kwargs):
            return recalled
        terms, known = self.terms(), len(self.variants)
        try:
            with forking.postponed():
                arguments, call, wanted = self._examine(args, kwargs)
                kernel = self.variants.warm_up(wanted)
        except Vetoed:
            return None
        is_repeat = len(self.variants) == known and isinstance(kernel, CompiledKernel)
        if is_repeat and (variant := self.variants.find(wanted)) and self._launcher.wants_plans():
            prepared = _prepared(arguments, call, wanted, variant)
            self._launcher.remember_kernel(self.seen(args, kwargs, prepared), terms.adding(prepared.conditions))
        return kernel

    def _launch_directly(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Callers may keep `kernel[grid]`, so whether it must pass through `run` is decided at each launch."""
        if self.is_intercepted() or diversion.get():
            return self.run(*args, grid=grid, warmup=False, **kwargs)
        return self._launch(True, grid, *args, **kwargs)

    def _launch(self, is_direct: bool, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        launcher, terms = (self._direct_launcher, self.direct_terms()) if is_direct else (self._launcher, self.terms())
        try:
            arguments, call, device, kernel, _ = prepared = self.prepare(args, kwargs)
        except Vetoed:
            return None
        extents = prepared.extents(grid)
        if environment.tuning_schedules():
            tuned_schedules.tune(self, prepared, grid, args, kwargs)
        enter, leave = hooks.launch_enter_hook, hooks.launch_exit_hook
        if enter or leave:
            metadata = kernel.launch_metadata(extents, device.current_stream(), *arguments.values())
            kernel.launch(device, extents, call, None, metadata, enter, leave)
            return kernel
        kernel.launch(device, extents, call, None)
        if kernel.is_repeatable and not (is_direct and self.is_intercepted()) and launcher.wants_plans():
            launcher.remember(self.seen(args, kwargs, prepared), terms.adding(prepared.conditions))
        return kernel

    def terms(self) -> native.Terms:
        """What must stay as it now is, for a launch that follows to be repeated."""
        return native.Terms(self, self.dependencies)

    def direct_terms(self) -> native.Terms:
        """The terms of a launch that leaves `run` out."""
        return self.terms().watching(self, "run", "pre_run_hooks")

    def seen(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], prepared: Prepared) -> native.Seen:
        arguments, call, device, kernel, _ = prepared
        written = self.written(args, kwargs)
        return native.Seen(written, arguments | dict.fromkeys(filter(None, written.names)), call, device, kernel)

    def written(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> native.Written:
        parameters = self.signature.parameters
        names = [name if name in parameters else None for name in (*self.arg_names[: len(args)], *kwargs)]
        return native.Written((*args, *kwargs.values()), tuple(kwargs), names, self._passed)

    def is_intercepted(self) -> bool:
        """Must every launch go through `run`?"""
        return type(self).run is not _plain_run or "run" in self.__dict__ or bool(self.pre_run_hooks)

    @forking.postponed()
    def prepare(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Prepared:
        """Finds or compiles the variant that suits these arguments."""
        arguments, call, wanted = self._examine(args, kwargs)
        return _prepared(arguments, call, wanted, self.variants.for_launch(wanted))

    def interface_for(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[specialize.Call, Interface]:
        """What a launch would read and write, at the cost of the front end alone."""
        _, call, wanted = self._examine(args, kwargs)
        return call, self.variants.interface(wanted)

    def _examine(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], specialize.Call, Wanted]:
        try:
            arguments, given = self.bind(args, kwargs)
            call = specialize.specialize(self.params, arguments)
            device = self.device_for(call, given.pop("target", None))
            usual = {"debug": self.debug, "check_bounds": environment.flag("CHECK_BOUNDS")}
            options, settings = parse_options(usual | given, device.target)
        except TilewrightError as error:
            error.span = error.span or self.span
            raise
        return arguments, call, self.variants.wanted_by(call, options, settings, device)

    @staticmethod
    def device_for(call: specialize.Call, target: Any) -> Device:
        target = unwrap(target)
        if not isinstance(target, str | None):
            raise ArgumentError(f'a target is a name such as "cpu" or "sm_90", not {target!r}')
        return devices.device_for(call.place() or devices.current_place(target), target)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments by name, in the parameters' order, and the launch options."""
        names = self.arg_names
        if len(args) > len(names):
            raise ArgumentError(f"{self.__name__} takes {len(names)} arguments, and was given {len(args)}")
        given, options = dict(zip(names, args, strict=False)), {}
        for name, value in kwargs.items():
            if name in given:
                raise ArgumentError(f"{self.__name__} was given {name} twice")
            if name in self.signature.parameters:
                given[name] = value
            elif name == "target":
                options[name] = value
            elif name not in OPTION_NAMES:
                raise unknown_keyword(name, names)
            if name in OPTION_NAMES and (name not in given or name in _ALSO_OPTIONS):
                options[name] = value
        given = self._defaults | given
        if missing := [name for name in names if name not in given]:
            raise ArgumentError(f"{self.__name__} was not given {', '.join(missing)}")
        return {name: given[name] for name in names}, options

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {param.name: param.default for param in self.params if param.has_default}

    @cached_property
    def _passed(self) -> frozenset[str]:
        """The parameters whose values may change from one launch of a variant to the next."""
        fixed = {*(param.name for param in self.params if param.is_constexpr), *_ALSO_OPTIONS}
        return frozenset(name for name in self.arg_names if name not in fixed)


_plain_run = JITFunction.run


def _prepared(arguments: dict[str, Any], call: specialize.Call, wanted: Wanted, variant: Variant) -> Prepared:
    conditions = native.Conditions(variant.family.listing, [wanted.reading.holds] if wanted.reading else ())
    return Prepared(arguments, call, wanted.request.device, variant.kernel, conditions)


def undecorated(kernel: object) -> JITFunction | None:
    """The function under any `@autotune` and `@heuristics`, or None if `kernel` is not a kernel."""
    while isinstance(kernel, KernelInterface) and not isinstance(kernel, JITFunction):
        kernel = getattr(kernel, "fn", None)
    return kernel if isinstance(kernel, JITFunction) else None


@overload
def jit(fn: Callable[..., Any]) -> JITFunction: ...
@overload
def jit(fn: None = None, **options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    version: object = None,
    repr: Callable[[Any], str] | None = None,
    launch_metadata: Callable[..., dict[str, Any]] | None = None,
    do_not_specialize: Iterable[int | str] | None = None,
    do_not_specialize_on_alignment: Iterable[int | str] | None = None,
    debug: bool | None = None,
    noinline: bool | None = None,
) -> Any:
    """Makes a function a kernel, which is compiled when it is first launched.

    `do_not_specialize` lists parameters, by name or position, whose values are not to select a variant;
    `do_not_specialize_on_alignment` those whose divisibility is not to. `debug` keeps the kernel's assertions.
    """

    def decorate(fn: Callable[..., Any]) -> JITFunction:
        unspecialized = do_not_specialize, do_not_specialize_on_alignment
        return JITFunction(fn, version, *unspecialized, debug, noinline, repr, launch_metadata)

    return decorate if fn is None else decorate(fn)
