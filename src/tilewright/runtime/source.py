"""A kernel with the types of its arguments: what `compile` takes."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import CompilationError
from tilewright.frontend.parameters import DescriptorParameter, Parameter
from tilewright.ir import Facts
from tilewright.language import dtypes
from tilewright.language.constants import Specialized, unwrap
from tilewright.language.function import TileFunction
from tilewright.runtime import cache, specialize

Path = tuple[int, ...]  # a parameter's position, then positions within tuples

DIVISIBILITY, NON_NEGATIVE, DISJOINT = "tt.divisibility", "tw.non_negative", "tw.disjoint"


class ASTSource:
    """`signature` gives each parameter a type such as "i32", "*fp16" or "tensordesc<fp16[64, 64]>", or "constexpr".

    `constexprs` gives the constants, by name or by path. `attrs` holds promises by path, such as
    `{(0,): [["tt.divisibility", 16]]}`; the others are "tw.non_negative" and "tw.disjoint".
    """

    ext = "ttir"
    has_independent_outputs = False  # a promise that arrays which are only written share no element, even interleaved

    def __init__(
        self,
        fn: TileFunction,
        signature: Mapping[str, Any],
        constexprs: Mapping[Any, Any] | None = None,
        attrs: Mapping[Path, Sequence[Sequence[Any]]] | None = None,
    ) -> None:
        if not isinstance(fn, TileFunction):
            raise TypeError(f"only a @jit function can be compiled, not {type(fn).__name__}")
        if not isinstance(signature, Mapping) or not all(isinstance(name, str) for name in signature):
            raise TypeError("a signature is a dictionary from parameter names to types")
        self.fn, self.name = fn, fn.__name__
        self.signature = dict(signature)
        self.constants = {self._path(key): value for key, value in (constexprs or {}).items()}
        self.attrs = {self._path(key): value for key, value in (attrs or {}).items()}
        for name in signature:
            self._path(name)
        self.arguments: dict[str, Any] = {}  # descriptions, as `specialize` has them
        for param in fn.params:
            if param.name in signature or (param.num,) in self.constants:
                self.arguments[param.name] = self._describe((param.num,), signature.get(param.name, "constexpr"))
            elif param.has_default and (param.is_constexpr or param.default is None):
                self.arguments[param.name] = unwrap(param.default)
            else:
                raise CompilationError(f"the signature has no type for {param.name}", fn.span)

    @classmethod
    def from_text(cls, fn: TileFunction, text: str) -> ASTSource:
        """From a signature such as "*fp32:16, i32, 1024". A literal is a constant, and `:16` promises divisibility."""
        entries = [entry.strip() for entry in re.split(r",(?![^\[(]*[\])])", text)] if text.strip() else []
        if len(entries) > len(fn.arg_names):
            problem = f"the signature has {len(entries)} entries, and {fn.__name__} takes {len(fn.arg_names)}"
            raise CompilationError(problem, fn.span)
        signature: dict[str, str] = {}
        constants: dict[str, Any] = {}
        attrs: dict[Path, list[list[Any]]] = {}
        for param, entry in zip(fn.params, entries, strict=False):
            spelled, _, divisor = entry.partition(":")
            try:
                constants[param.name] = ast.literal_eval(entry)
            except (ValueError, SyntaxError):
                if param.is_constexpr:
                    constants[param.name] = dtypes.parse_type(entry.removeprefix("tl."))
                elif divisor == "1":  # Triton's way to say that an integer equals one
                    constants[param.name] = Specialized(1, dtypes.parse_type(spelled))
                elif divisor and not (divisor.isdecimal() and int(divisor)):
                    raise CompilationError(f"in {entry!r}, a divisor must follow the colon", fn.span) from None
                else:
                    signature[param.name], attrs[param.num,] = spelled, [[DIVISIBILITY, int(divisor or 1)]]
        return cls(fn, signature, constants, attrs)

    @classmethod
    def from_descriptions(cls, fn: TileFunction, arguments: Mapping[str, Any]) -> ASTSource:
        source = cls.__new__(cls)
        source.fn, source.name, source.arguments = fn, fn.__name__, dict(arguments)
        source.signature = {name: specialize.map_leaves(_spell, held) for name, held in arguments.items()}
        source.constants, source.attrs = {}, {}
        for path, leaf in specialize.walk(tuple(arguments.values())):
            if isinstance(leaf, Parameter):
                facts = leaf.facts
                promises = (DIVISIBILITY, facts.divisor), (NON_NEGATIVE, facts.non_negative), (DISJOINT, facts.disjoint)
                source.attrs[path] = [[name, value] for name, value in promises if value is True or value > 1]
            elif not isinstance(leaf, DescriptorParameter):
                source.constants[path] = leaf
        return source

    def with_arguments(self, descriptions: Mapping[str, Any]) -> ASTSource:
        """The same function, for other arguments."""
        return ASTSource.from_descriptions(self.fn, descriptions)

    def hash(self) -> str:
        return cache.digest(self.fn.cache_key, specialize.identity(tuple(self.arguments.values())))

    def _path(self, key: str | int | Path) -> Path:
        if not isinstance(key, str):
            return (key,) if isinstance(key, int) else key
        if key not in self.fn.arg_names:
            raise CompilationError(f"{self.name} has no parameter called {key!r}", self.fn.span)
        return (self.fn.arg_names.index(key),)

    def _describe(self, path: Path, spelled: Any) -> Any:
        param = self.fn.params[path[0]]
        if path in self.constants:
            return unwrap(self.constants[path])
        if isinstance(spelled, tuple):
            items = [self._describe((*path, at), item) for at, item in enumerate(spelled)]
            return spelled._make(items) if hasattr(spelled, "_make") else tuple(items)
        if spelled == "constexpr":
            if len(path) > 1 or not param.has_default:
                raise CompilationError(f"{param.name} is a constexpr, and was given no value", self.fn.span)
            return unwrap(param.default)
        promises = {name: value for name, value in self.attrs.get(path, ())}  # noqa: C416
        disjoint = bool(promises.get(DISJOINT))
        if descriptor := re.fullmatch(r"tensordesc<(\w+)\[([\d, ]+)\].*>", str(spelled)):
            block_shape = tuple(int(extent) for extent in descriptor[2].split(","))
            return specialize.descriptor_of(dtypes.parse_type(descriptor[1]), block_shape, disjoint=disjoint)
        kind = spelled if isinstance(spelled, dtypes.dtype) else dtypes.parse_type(spelled)
        promised = promises.get(DIVISIBILITY, 1)
        least = kind.ir.pointee.size if kind.is_ptr() else 1
        return Parameter(kind, Facts(max(promised & -promised, least), bool(promises.get(NON_NEGATIVE)), disjoint))


def _spell(leaf: Any) -> str:
    if isinstance(leaf, DescriptorParameter):
        return f"tensordesc<{leaf.base.type.short_name[1:]}{list(leaf.block_shape)}>"
    return leaf.type.short_name if isinstance(leaf, Parameter) else "constexpr"
