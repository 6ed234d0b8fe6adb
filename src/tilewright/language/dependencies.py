"""What a kernel's code depends on outside its own text: callees, globals, closures and constant arguments.

The walk is static, so a cached kernel is found without running the front end. It follows every dotted name in every
reachable function, dead branches included. It yields a key, which is the same in any process where those things are
equal, and a list of cheap checks that tell whether any has changed since.
"""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilewright.language.builtin import Builtin
from tilewright.language.constants import Specialized, constexpr
from tilewright.language.dtypes import dtype

_MISSING: Any = object()
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_MAX_OBJECTS = 10_000  # a walk that meets more has strayed into the rest of the program
_STABLE_PACKAGES = sys.stdlib_module_names | {"numpy", "torch", "ml_dtypes"}


class Traceable:
    """Something that knows what it depends on."""

    def trace(self, found: Dependencies) -> None:
        raise NotImplementedError


def _is_stable(module: object) -> bool:
    """Does the code in this module stay as it is while one version of Tilewright is installed?"""
    name = module if isinstance(module, str) else ""
    package = name.partition(".")[0]
    if package == "tilewright":
        return not name.startswith("tilewright.kernels")
    return package in _STABLE_PACKAGES and not name.startswith("torch._inductor")


class Dependencies:
    def __init__(self, *roots: object) -> None:
        self.bindings: list[tuple[dict[str, Any], str, Any]] = []  # each holds while `dict.get(name) is value`
        self.probes: list[Callable[[], bool]] = []  # each gives True while what it watches is unchanged
        self._digest = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}
        self._watched: set[tuple[int, str]] = set()
        self._pending = list(reversed(roots))
        while self._pending and len(self._seen) < _MAX_OBJECTS:
            self._visit(self._pending.pop())
        if self._pending:
            self.note(os.urandom(16))  # not all of it is in the key, so no other process may match it
        self.key = self._digest.hexdigest()
        self._seen.clear()

    def changed(self) -> bool:
        for namespace, name, value in self.bindings:
            if namespace.get(name) is not value:
                return True
        return bool(self.probes) and not all(probe() for probe in self.probes)

    def note(self, *facts: object) -> None:
        self._digest.update(ascii(facts).encode())

    def add(self, *values: object) -> None:
        self.note(len(values))
        self._pending.extend(reversed(values))

    def add_reads(self, paths: Iterable[tuple[str, ...]], namespace: dict[str, Any], cells: Mapping[str, Any]) -> None:
        for name, *attributes in paths:
            value = self._cell(cells[name]) if name in cells else self._entry(namespace, name)
            while attributes and value is not _MISSING and self._has_own_attributes(value, attributes[0]):
                value = self._attribute(value, attributes.pop(0))
            if value is not _MISSING:
                self.note(name, attributes)
                self.add(value)

    @staticmethod
    def _has_own_attributes(value: object, name: str) -> bool:
        """Is it enough to follow one attribute? Not for a method, which can read the others."""
        if isinstance(value, types.ModuleType):
            return not _is_stable(value.__name__)
        if isinstance(value, (*_ATOMS, constexpr, dtype, tuple, enum.Enum)):
            return False
        return name in getattr(value, "__dict__", ()) and not isinstance(vars(value)[name], classmethod)

    def _entry(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace.get(name, _MISSING)
        may_be_read = value is not _MISSING or hasattr(builtins, name)  # a global can come to hide a builtin
        if may_be_read and (id(namespace), name) not in self._watched:
            self._watched.add((id(namespace), name))
            self.bindings.append((namespace, name, namespace.get(name)))
        return value

    def _cell(self, cell: types.CellType) -> Any:
        value = _contents(cell)
        if (id(cell), "") not in self._watched:
            self._watched.add((id(cell), ""))
            self.probes.append(lambda: _contents(cell) is value)
        return value

    def _attribute(self, owner: object, name: str) -> Any:
        namespace = vars(owner)
        if type(namespace) is dict and name in namespace:
            return self._entry(namespace, name)
        value = namespace.get(name, _MISSING)
        self.probes.append(lambda: namespace.get(name, _MISSING) is value)
        return getattr(owner, name, _MISSING) if value is _MISSING else value

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS:
            self.note(value)
        elif kind is constexpr:
            self.add(self._entry(vars(value), "value"))
        elif isinstance(value, dtype):
            self.note("dtype", value.name)
        elif kind is Specialized:
            self.note(int(value), value.dtype.name)
        elif isinstance(value, tuple):
            self.note("tuple", getattr(value, "_fields", None))
            self.add(*value, *([kind] if hasattr(value, "_fields") else []))
        elif id(value) in self._seen:
            self.note("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        self.note(type(value).__qualname__)
        if isinstance(value, Traceable):
            value.trace(self)
        elif isinstance(value, Builtin):
            self.add(value.body)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, enum.Enum):
            self.add(value.name, value.value, type(value))
        elif isinstance(value, types.MethodType):
            self.add(value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif isinstance(value, property):
            self.add(value.fget)
        elif isinstance(value, functools.partial):
            self.add(value.func, value.args, value.keywords)
        elif isinstance(value, list | dict | set | frozenset):
            self._watch_items(functools.partial(_items, value))
        elif hasattr(value, "tobytes"):
            data = value.tobytes()
            self.note(str(getattr(value, "dtype", "")), getattr(value, "shape", ()), hashlib.sha256(data).digest())
            self.probes.append(lambda: value.tobytes() == data)
        elif hasattr(value, "data_ptr") and hasattr(value, "_version"):  # a PyTorch tensor, which may be on a device
            version = value._version
            self.note(os.urandom(16))
            self.probes.append(lambda: value._version == version)
        elif _is_stable(type(value).__module__) and " at 0x" not in repr(value) and not _is_namespace(value):
            self.note(repr(value))
        else:
            self.add(type(value))
            self._watch_items(functools.partial(_fields, value))

    def _watch_items(self, read: Callable[[], list[Any]]) -> None:
        items = read()
        self.probes.append(lambda: len(now := read()) == len(items) and all(map(_same, now, items)))
        self.add(*items)

    def _visit_module(self, module: types.ModuleType) -> None:
        """A module that is passed around whole: any of its constants and tile functions may be read."""
        self.note(module.__name__)
        if not _is_stable(module.__name__):
            for name, member in list(vars(module).items()):
                if not name.startswith("__") and isinstance(member, (*_ATOMS, tuple, constexpr, dtype, Traceable)):
                    self.add(name, self._entry(vars(module), name))

    def _visit_class(self, cls: type) -> None:
        self.note(cls.__module__, cls.__qualname__)
        if not _is_stable(cls.__module__):
            self.add(*cls.__bases__)
            for name, member in list(vars(cls).items()):
                if isinstance(member, Traceable | types.FunctionType) or not name.startswith("__"):
                    self.add(name, member if issubclass(cls, enum.Enum | tuple) else self._attribute(cls, name))

    def _visit_function(self, fn: types.FunctionType) -> None:
        self.note(fn.__qualname__)
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        if _is_stable(home := fn.__globals__.get("__name__")):
            self.note(home)
            self.add(*[held for held in map(_contents, cells.values()) if isinstance(held, _ATOMS) or callable(held)])
            return
        self.add(fn.__defaults__, tuple((fn.__kwdefaults__ or {}).items()))
        codes = [fn.__code__]
        while codes:
            code = codes.pop()
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            self.note(code.co_code, code.co_names)
            self.add(*[constant for constant in code.co_consts if not isinstance(constant, types.CodeType)])
            self.add_reads(_names_read(code), fn.__globals__, cells)


def _names_read(code: types.CodeType) -> list[tuple[str, ...]]:
    paths: list[tuple[str, ...]] = []
    in_path = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"):
            paths.append((instruction.argval,))
            in_path = True
        elif in_path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            in_path = False
    return paths


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, str) and a == b)


def _is_namespace(value: object) -> bool:
    return type(value).__name__.endswith("Namespace")


def _items(container: list[Any] | dict[Any, Any] | set[Any] | frozenset[Any]) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container) if isinstance(container, list) else sorted(container, key=repr)


def _fields(value: object) -> list[Any]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__"]
    return _items(dict(getattr(value, "__dict__", {})) | {name: getattr(value, name, None) for name in slots})
