"""The derivatives of one compiled variant of a kernel. Each is made when it is first wanted."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright import frontend, ir
from tilewright.autodiff.derived import DerivedFunction
from tilewright.autodiff.placement.census import counting_kernel
from tilewright.autodiff.placement.kernels import build_kernels
from tilewright.autodiff.placement.lowering import lower_accesses
from tilewright.autodiff.placement.plan import Plan, Shadow
from tilewright.autodiff.placement.planner import Sites
from tilewright.autodiff.placement.shrinking import split_deep_loops
from tilewright.autodiff.placement.survey import Survey
from tilewright.autodiff.transform import stages
from tilewright.autodiff.transform.memory import Buffers, Memory, Question
from tilewright.autodiff.transform.ops import ShadowAccess, Tally
from tilewright.autodiff.transform.results import can_stand_for
from tilewright.autodiff.transform.workspaces import Workspace
from tilewright.language.function import TileFunction
from tilewright.passes.dead_code import is_observable, prune
from tilewright.runtime.compiled import CompiledKernel
from tilewright.system import cached_property


class Forward(NamedTuple):
    function: DerivedFunction
    shadowed: Buffers
    rewritten: Buffers  # it must be given copies of these


class Saving(NamedTuple):
    function: DerivedFunction  # it is launched in place of the kernel
    results: list[Workspace]


class BackwardFunctions(NamedTuple):
    main: DerivedFunction
    has_workers: bool
    exchanges: list[DerivedFunction]
    residuals: list[Workspace]


class Reverse:
    def __init__(self, derived: stages.Reversed, question: Question, original: TileFunction, backend: str) -> None:
        self.derived, self._question, self._original, self._backend = derived, question, original, backend
        self.sites, self.census = Sites(derived, question.buffer_of), functools.cache(self._census)
        self.survey, self.functions = functools.cache(self._survey), functools.cache(self._functions)
        self.reads, self.replay = Memory(derived.kernel, question.buffer_of).reached_by(ir.Load), None
        if derived.replay:
            replay = derived.replay.clone()
            prune(replay.body, lambda op: is_observable(op) and not isinstance(op, Tally))
            self.reads |= Memory(replay, question.buffer_of).reached_by(ir.Load)
            self.replay = DerivedFunction(replay, original)

    def _survey(self, readable: frozenset[int], of_replay: bool) -> Survey:
        kernel = self.derived.replay if of_replay else self.derived.kernel
        assert kernel is not None
        return Survey(kernel, readable, self._original)

    def _census(self, shadow: Shadow) -> DerivedFunction | None:
        sites = {op.site for op in self.sites.by_shadow[shadow]}
        kernel = counting_kernel(self.derived.kernel, self._question.buffer_of, shadow.buffer, sites)
        return DerivedFunction(kernel, self._original, is_internal=True) if kernel else None

    def _functions(self, plan: Plan) -> BackwardFunctions:
        buffer_of = self._question.buffer_of
        main, has_workers, exchanges, residuals = build_kernels(self.derived, buffer_of, plan, self._backend)
        main_function, *others = (DerivedFunction(kernel, self._original) for kernel in (main, *exchanges))
        return BackwardFunctions(main_function, has_workers, others, residuals)


class Derivatives:
    def __init__(self, compiled: CompiledKernel, names: tuple[str, ...], is_limited: bool) -> None:
        source = compiled.src
        self._original, self._arguments, self._usual = source.fn, source.arguments, compiled.settings
        self._settings = dataclasses.replace(compiled.settings, differentiating=True, debug=False, stepping=False)
        self._kernel = frontend.build_kernel(source.fn, source.arguments, self._settings)
        for param, name in zip(self._kernel.params, names, strict=True):
            param.name = name
        stages.prepare(self._kernel, is_limited)
        self.limits = self._kernel.limits
        self.needed, self.saving = functools.cache(self._needed), functools.cache(self._saving)
        self.forward, self.reverse = functools.cache(self._forward), functools.cache(self._reverse)

    def _needed(self, question: Question) -> Buffers:
        return stages.buffers_needed(self._kernel, question, self._settings)

    def _saving(self, question: Question) -> Saving | None:
        wanted = stages.results_needed(self._kernel, question, self._settings)
        if not wanted or not self._is_faithful:
            return None
        kernel = stages.saving(self._kernel, wanted, self._settings)
        kernel.name += "_saving"
        return Saving(DerivedFunction(kernel, self._original), wanted)

    @cached_property
    def _is_faithful(self) -> bool:
        kernels = (frontend.build_kernel(self._original, self._arguments, x) for x in (self._settings, self._usual))
        return can_stand_for(*(stages.as_ordinary(kernel, self._settings) for kernel in kernels))

    def _forward(self, question: Question, dtypes: tuple[ir.DType, ...]) -> Forward:
        kernel, reread = stages.forward_mode(self._kernel, question, self._settings)
        shadowed = Memory(kernel, question.buffer_of).reached_by(ShadowAccess)
        lower_accesses(kernel, question.buffer_of, reread, {Shadow(at, True): dtypes[at] for at in shadowed}, {})
        split_deep_loops(kernel, self._settings.target.backend)
        kernel.name += "_tangent"
        return Forward(DerivedFunction(kernel, self._original), shadowed, reread)

    def _reverse(self, question: Question) -> Reverse:
        derived = stages.reverse_mode(self._kernel, question, self._settings)
        derived.kernel.name += "_backward"
        if derived.replay:
            derived.replay.name += "_replay"
        return Reverse(derived, question, self._original, self._settings.target.backend)


_known: weakref.WeakKeyDictionary[CompiledKernel, dict[bool, Derivatives]] = weakref.WeakKeyDictionary()


def derivatives_of(compiled: CompiledKernel, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> Derivatives:
    """As with the kernel itself, launches in which an index might wrap get code of their own."""
    made = _known.setdefault(compiled, {})

    def variant(is_limited: bool) -> Derivatives:
        if is_limited not in made:
            made[is_limited] = Derivatives(compiled, tuple(arguments), is_limited)
        return made[is_limited]

    return variant(variant(True).limits.admit(grid, list(arguments.values())))
