"""Functions that kernels can call: those compiled from their source, and those that Python runs at compile time."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import os
import re
import typing
from collections.abc import Callable, Iterable
from typing import Any

from tilewright import ir
from tilewright.errors import CompilationError, Span
from tilewright.language import dtypes
from tilewright.language.builtin import Builtin, find_context
from tilewright.language.constants import constexpr, unwrap
from tilewright.language.context import prompt
from tilewright.language.dependencies import Dependencies, Traceable
from tilewright.language.source import Source, read_source
from tilewright.system import cached_property

_C_TYPES = {"int": "i32", "half": "fp16", "float": "fp32", "double": "fp64"}
_CONSTANTS = (int, float, str, tuple, constexpr, dtypes.dtype)


def annotation_text(annotation: Any) -> str:
    """An annotation, or the string that stands for one, as a signature would spell it."""
    if annotation is inspect.Parameter.empty:
        return ""
    if isinstance(annotation, dtypes.dtype):
        return annotation.short_name
    name = None if typing.get_origin(annotation) else getattr(annotation, "__name__", None)
    text = (name or str(annotation)).strip("'\" ")
    holds_tensors = re.search(r"[Tt]uple\[.*\btensor\b", text)
    if re.search(r"\bconstexpr\b", text) and not holds_tensors:  # as in Triton, `Optional[tl.constexpr]` counts
        return "constexpr"
    if pointer := re.fullmatch(r"(const )?(.+)\*|(?:\w+\.)*pointer_type\((.+)\)", text):
        return f"*{'k' if pointer[1] else ''}{annotation_text(pointer[2] or pointer[3])}"
    if text.startswith("torch."):  # `x: torch.float16` tells the reader what an array holds, and Triton ignores it
        return text
    text = re.sub(r"^(\w+\.)+", "", text)
    known = dtypes.find_type(_C_TYPES.get(text, text.removesuffix("_t")))
    return known.short_name if known else text


@dataclasses.dataclass
class KernelParam:
    num: int
    name: str
    annotation: str
    default: Any
    do_not_specialize: bool = False
    do_not_specialize_on_alignment: bool = False

    @property
    def is_constexpr(self) -> bool:
        return self.annotation == "constexpr"

    @property
    def is_const(self) -> bool:
        return self.annotation == "const" or self.annotation.startswith("*k")

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty

    @property
    def annotation_type(self) -> str:
        """The annotation if it names a type, and otherwise nothing."""
        return self.annotation if dtypes.find_type(self.annotation) else ""


class TileFunction(Traceable):
    """A function in the tile language. It is compiled from `src`, never from its bytecode."""

    __name__: str
    __qualname__: str
    derivative_rule: TileFunction | None = None
    is_internal = False  # the compiler's own bookkeeping, which tools leave out

    def __init__(
        self,
        fn: Callable[..., Any],
        do_not_specialize: Iterable[int | str] | None = (),
        do_not_specialize_on_alignment: Iterable[int | str] | None = (),
    ) -> None:
        inner = inspect.unwrap(fn) if callable(fn) else fn
        if not inspect.isfunction(inner) or inner.__name__ == "<lambda>":
            raise CompilationError(f"only a function made by `def` can be compiled, not {fn!r}")
        self.fn: Any = fn
        self.__name__, self.__qualname__, self.__doc__ = fn.__name__, fn.__qualname__, fn.__doc__
        self.__module__, self.__globals__ = fn.__module__, inner.__globals__
        self.cells = dict(zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True))
        self.file = inner.__code__.co_filename
        self.do_not_specialize = list(do_not_specialize or ())
        self.do_not_specialize_on_alignment = list(do_not_specialize_on_alignment or ())
        self._dependencies: Dependencies | None = None
        # Errors in a function of the language itself are reported at the user's call.
        self.in_library = self.__globals__.get("__name__", "").startswith("tilewright.language.")
        if not self.in_library:
            self.source = read_source(inner)  # now, because the user may edit the file while the program runs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__module__}:{self.__qualname__})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        build = kwargs.pop("_semantic", None) or find_context(args) or find_context(kwargs.values()) or prompt.context
        if build is None:
            raise CompilationError(
                f"{self.__name__}() is a tile function, which only other tile functions can call",
                hint=f"to launch it, give a grid: {self.__name__}[(1,)](...)",
            )
        return build.call(self, *args, **kwargs)

    @cached_property
    def source(self) -> Source:
        return read_source(inspect.unwrap(self.fn))

    @property
    def src(self) -> str:
        return self.source.text

    @src.setter
    def src(self, text: str) -> None:
        self.source = self.source.replaced(text)

    def _unsafe_update_src(self, text: str) -> None:
        self.src = text

    @property
    def span(self) -> Span:
        return self.source.span(self.definition)

    @property
    def definition(self) -> ast.FunctionDef:
        return self.source.tree

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    @cached_property
    def arg_names(self) -> list[str]:
        return list(self.signature.parameters)

    @cached_property
    def params(self) -> list[KernelParam]:
        return [
            KernelParam(
                num,
                name,
                annotation_text(parameter.annotation),
                parameter.default,
                num in self.do_not_specialize or name in self.do_not_specialize,
                num in self.do_not_specialize_on_alignment or name in self.do_not_specialize_on_alignment,
            )
            for num, (name, parameter) in enumerate(self.signature.parameters.items())
        ]

    @property
    def constexprs(self) -> list[int]:
        return [param.num for param in self.params if param.is_constexpr]

    @property
    def dependencies(self) -> Dependencies:
        if self._dependencies is None or self._dependencies.changed():
            self._dependencies = Dependencies(self)
        return self._dependencies

    @property
    def cache_key(self) -> str:
        """Changes with the source, with that of every function it can reach, and with the globals that they read."""
        return self.dependencies.key

    def get_capture_scope(self) -> dict[str, Any]:
        """The names that the function can see outside itself: its module's globals, and its closure."""
        closure = inspect.getclosurevars(inspect.unwrap(self.fn)).nonlocals if self.cells else {}
        return {**self.__globals__, **closure}

    def derivative(self, rule: TileFunction) -> TileFunction:
        """Decorates a `@jit` function that gives the tangent of this one's result, in place of the derived one.

        The rule takes, by name, any of this function's arguments `x`, their tangents `dx`, and the `result`.
        """
        if not isinstance(rule, TileFunction):
            raise TypeError(f"@{self.__name__}.derivative goes above @jit")
        offered = [*self.arg_names, *(f"d{name}" for name in self.arg_names), "result"]
        if unknown := [name for name in rule.arg_names if name not in offered]:
            problem = f"the derivative of {self.__name__}() has a parameter `{unknown[0]}`, which it cannot be given"
            raise CompilationError(problem, rule.span, f"it may take {', '.join(offered)}")
        self.derivative_rule = rule
        return rule

    def trace(self, found: Dependencies) -> None:
        if self.in_library:
            found.note(self.__globals__["__name__"], self.__qualname__)
            return
        found.functions.append(self)
        found.bindings.append((vars(self), "source", self.source))
        found.note(self.source.text, os.path.basename(self.file), self.source.first_line)  # assertions cite their line
        for parameter in self.signature.parameters.values():
            if parameter.default is not parameter.empty:
                found.add(parameter.default)
        visible = [path for path in self.source.dotted_names if self.sees_global(path[0])]
        found.add_reads(visible, self.__globals__ or {}, self.cells)
        found.add_names(self.source.attributes)
        if isinstance(rule := found.watch(vars(self), "derivative_rule"), TileFunction):
            found.add(rule)
        for name, value in list(vars(self).items()):  # constants that the user has hung on the function
            if isinstance(value, _CONSTANTS) and not name.startswith("_") and name not in ("file", "in_library"):
                found.add(name, found.watch(vars(self), name))

    def fill(self, kernel: ir.Kernel, inline: Callable[[], object]) -> None:
        """Gives a body to `kernel`, which has its parameters. Other front ends do more than inline the source."""
        inline()

    def sees_global(self, name: str) -> bool:
        """A variable hides a global of its name, such as a script's own `x`. Triton lets marked constants through."""
        if name not in self.source.variables:
            return True
        return isinstance((self.__globals__ or {}).get(name), constexpr | dtypes.dtype | Traceable | Builtin)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cells": {}, "_dependencies": None}


class ConstexprFunction(Traceable):
    """A plain Python function that kernels may call on compile-time values. It works outside kernels too."""

    __name__: str

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn)
        self.fn = fn

    def __repr__(self) -> str:
        return f"ConstexprFunction({self.__module__}:{self.__name__})"

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else ConstexprFunction(self.fn.__get__(instance))

    def __call__(self, *args: Any, _semantic: object = None, **kwargs: Any) -> Any:
        return self.fn(*map(_bare, args), **{name: _bare(arg) for name, arg in kwargs.items()})

    @property
    def src(self) -> str:
        return read_source(inspect.unwrap(self.fn)).text

    @property
    def cache_key(self) -> str:
        return Dependencies(self).key

    def trace(self, found: Dependencies) -> None:
        found.add(self.fn)


def _bare(value: Any) -> Any:
    return value if type(value) in (int, list) else unwrap(value)


def constexpr_function(fn: Callable[..., Any]) -> ConstexprFunction:
    """Lets kernels call `fn`, which Python runs while the kernel is compiled."""
    return ConstexprFunction(fn)
