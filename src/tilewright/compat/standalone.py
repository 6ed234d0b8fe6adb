"""A kernel as text that needs nothing from the module it was written in, for Inductor to paste into its own files.

The text follows a decorator, so the kernel comes first and the globals that it reads come after. Each function that it
calls is defined in a scope of its own, since two modules may well mean different things by `BLOCK`:

    def kernel(x): ...
    def _scope_0():
        BLOCK = tl.constexpr(4)
        @triton.jit
        def helper(x): ...
        return helper
    _function_0 = _scope_0()
    helper = _function_0
"""

from __future__ import annotations

import ast
import enum
import inspect
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from tilewright.language.constants import constexpr
from tilewright.language.dtypes import dtype
from tilewright.language.function import ConstexprFunction, TileFunction, annotation_text
from tilewright.language.source import Source, read_source

_PRESENT = ("tl", "triton")  # Inductor's files import these
_INSTALLED = frozenset((*sys.stdlib_module_names, "tilewright", "triton", "numpy", "torch"))  # so imported by name


class _Unspellable(Exception):
    """No text gives this value. Its name is left undefined, which is an error only if the kernel really reads it."""


def standalone_source(kernel: TileFunction, text: str) -> str:
    """`text` is the kernel's source, or an edited form of it."""
    writer = _Writer()
    bindings = writer.bindings(kernel.source, kernel.fn, skip=kernel.__name__)
    imports = "import collections as _collections, importlib as _importlib, types as _types"
    parts = [writer.plain_heading(text, kernel.fn), imports, *writer.scopes, *writer.late, *bindings]
    # The key covers what text cannot, such as the code of a function that is imported by name.
    return "\n".join([*parts, f"# {kernel.cache_key}\n"])


class _Writer:
    def __init__(self) -> None:
        self.scopes: list[str] = []
        self.late: list[str] = []  # globals through which functions that call each other find each other
        self._names: dict[int, str] = {}
        self._unfinished: set[int] = set()

    def bindings(self, source: Source, function: Any, skip: str) -> list[str]:
        function = inspect.unwrap(function)
        visible = function.__globals__ | inspect.getclosurevars(function).nonlocals
        lines: list[str] = []
        for name, attributes in _grouped(source.dotted_names).items():
            value = visible.get(name)
            if name == skip or name not in visible or (name in _PRESENT and isinstance(value, ModuleType)):
                continue
            if name in source.variables and not isinstance(value, constexpr | dtype | TileFunction):
                continue  # a variable of the function's own
            try:
                is_unfinished = id(value) in self._unfinished
                (self.late if is_unfinished else lines).append(f"{name} = {self.spell(value, attributes)}")
            except _Unspellable:
                continue
        return lines

    def spell(self, value: Any, attributes: Iterable[tuple[str, ...]] = ()) -> str:
        """An expression for `value`, or for an object with those of its attributes that are read."""
        if type(value) in (type(None), bool, int, str, bytes, range):
            return repr(value)
        if type(value) is float:
            return f"float('{value!r}')"
        if isinstance(value, constexpr):
            return f"tl.constexpr({self.spell(value.value, attributes)})"
        if isinstance(value, dtype):
            return f"tl.str_to_ty({value.short_name!r})"
        if isinstance(value, tuple | list):
            items = "".join(f"{self.spell(item)}, " for item in value)
            if fields := getattr(value, "_fields", None):
                return f"_collections.namedtuple({type(value).__name__!r}, {fields!r})({items})"
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, ModuleType) and _is_installed(value.__name__):
            return f"_importlib.import_module({value.__name__!r})"
        if isinstance(value, TileFunction | ConstexprFunction) and not _is_installed(value.__module__):
            return self._function(value)
        if isinstance(value, enum.Enum):
            return f"{self._imported(type(value))}[{value.name!r}]"
        if not isinstance(value, type) and (read := _grouped(attributes)):
            return self._namespace(value, read)
        return self._imported(value)

    def _namespace(self, value: object, read: dict[str, list[tuple[str, ...]]]) -> str:
        fields = []
        for name, attributes in read.items():
            try:
                fields.append(f"{name}={self.spell(getattr(value, name), attributes)}")
            except (AttributeError, _Unspellable):
                continue
        return f"_types.SimpleNamespace({', '.join(fields)})"

    @staticmethod
    def _imported(value: Any) -> str:
        home = sys.modules.get(getattr(value, "__module__", None) or "")
        names = [name for name, held in vars(home).items() if held is value] if home else []
        if home is None or not names:
            raise _Unspellable
        return f"_importlib.import_module({home.__name__!r}).{names[0]}"

    def _function(self, function: TileFunction | ConstexprFunction) -> str:
        if id(function) in self._names:
            return self._names[id(function)]
        number = len(self._names)
        self._names[id(function)] = name = f"_function_{number}"
        is_tile = isinstance(function, TileFunction)
        source = function.source if isinstance(function, TileFunction) else read_source(inspect.unwrap(function.fn))
        self._unfinished.add(id(function))
        body = self.bindings(source, function.fn, skip=source.tree.name)
        self._unfinished.remove(id(function))
        body += "@triton.jit" if is_tile else "@triton.constexpr_function", self.plain_heading(source.text, function.fn)
        indented = textwrap.indent("\n".join([*body, f"return {source.tree.name}"]), "    ")
        self.scopes.append(f"def _scope_{number}():\n{indented}\n{name} = _scope_{number}()")
        return name

    def plain_heading(self, text: str, function: Any) -> str:
        """The definition, with no name in its annotations and defaults that could be undefined when it is run."""
        tree = ast.parse(text).body[0]
        assert isinstance(tree, ast.FunctionDef)
        heading = [*ast.walk(tree.args), *(ast.walk(tree.returns) if tree.returns else ())]
        if all(node.id in _PRESENT for node in heading if isinstance(node, ast.Name)):
            return text.rstrip()
        parameters = inspect.signature(function).parameters
        for node in heading:
            if isinstance(node, ast.arg) and node.annotation:
                is_constant = (spelled := annotation_text(parameters[node.arg].annotation)) == "constexpr"
                node.annotation = ast.parse("tl.constexpr" if is_constant else repr(spelled), mode="eval").body
        positional = [*tree.args.posonlyargs, *tree.args.args]
        defaulted = positional[len(positional) - len(tree.args.defaults) :]
        tree.args.defaults = [self._default(parameters[node.arg].default) for node in defaulted]
        tree.returns = None
        return ast.unparse(tree)

    def _default(self, value: Any) -> ast.expr:
        return ast.parse(self.spell(value).replace("_importlib.", "__import__('importlib')."), mode="eval").body


def _is_installed(module: str) -> bool:
    return module.partition(".")[0] in _INSTALLED


def _grouped(paths: Iterable[tuple[str, ...]]) -> dict[str, list[tuple[str, ...]]]:
    groups = defaultdict(list)
    for path in sorted(filter(None, paths)):
        groups[path[0]].append(path[1:])
    return groups
