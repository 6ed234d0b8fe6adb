"""What a kernel's code depends on outside its own text: callees, globals, closures and constant arguments.

The walk is static, so a cached kernel is found without running the front end. It follows every dotted name in every
reachable function, dead branches included. It yields a key, which is the same in any process where those things are
equal, a list of cheap checks that tell whether any has changed since, and the `Gaps`: what it could not see.

    SCALE, TABLE = 2, {"a": 1}
    @constexpr_function
    def from_file(): return int(open("n.txt").read())

    tl.store(out, SCALE * TABLE["a"])    no gap: the key alone finds the code
    tl.store(out, from_file())           CALLS: the front end notes the answer, and each launch asks again
    tl.store(out, int(os.environ["N"]))  OBJECTS: each launch runs the front end

Whatever the walk does not know to be harmless is a gap. Code for a kernel with gaps is found by its IR.
"""

from __future__ import annotations

import builtins
import collections
import copy
import dis
import enum
import functools
import hashlib
import logging
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.language import purity
from tilewright.language.builtin import Builtin
from tilewright.language.constants import Specialized, constexpr
from tilewright.language.dtypes import dtype
from tilewright.system import cached_property

_MISSING: Any = object()
ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_CONTAINERS = (list, tuple, dict, set, frozenset, bytearray, collections.deque, types.MappingProxyType)
_CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)
_MEMOIZED = type(functools.cache(len))
_MAX_OBJECTS = 10_000  # a walk that meets more has strayed into the rest of the program
_BOOKKEEPING = frozenset({
    "__abstractmethods__", "__annotations__", "__dataclass_fields__", "__dataclass_params__", "__dict__",
    "__firstlineno__", "__hash__", "__objclass__", "__orig_bases__", "__parameters__", "__slotnames__", "__weakref__",
    "_abc_impl", "_value2member_map_",
})  # fmt: skip
_CALLED_OPENLY = frozenset({"__call__", "__getattr__", "__init__", "__new__", "__post_init__"})


class Gaps(enum.Flag):
    NONE = 0
    CALLS = enum.auto()  # calls and attributes that may give another answer next time
    OBJECTS = enum.auto()  # an object whose state is hidden, and which the kernel may use in any way
    OPERATORS = enum.auto()  # users' methods that run without a call being written; a gap only together with CALLS

    @property
    def is_closed(self) -> bool:
        """Does the key say everything?"""
        return self is Gaps.NONE or self is Gaps.OPERATORS

    @property
    def is_opaque(self) -> bool:
        """Can something be observed other than through a call or an attribute?"""
        return Gaps.OBJECTS in self or (Gaps.CALLS | Gaps.OPERATORS) in self


class Traceable:
    """Something that knows what it depends on."""

    def trace(self, found: Dependencies) -> None:
        raise NotImplementedError


class Dependencies:
    def __init__(self, *roots: object) -> None:
        self.roots = roots
        self.bindings: list[tuple[dict[str, Any], str, Any]] = []  # each holds while `dict.get(name) is value`
        self.probes: list[Callable[[], bool]] = []  # each gives True while what it watches is unchanged
        self.gaps = Gaps.NONE
        self.functions: list[Any] = []  # the user's, tile functions and plain ones
        self._digest = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}
        self._watched: set[tuple[int, str]] = set()
        self._pending = list(reversed(roots))
        self._callables: list[Any] = []
        self._in_python = False  # first comes what the kernel can hold, then what only plain functions can
        self._walk()
        self._in_python, self._pending = True, []
        for function in self._callables:
            self._visit_callable(function)
        self._walk()
        self.key = self._digest.hexdigest()
        self._seen.clear()

    def changed(self) -> bool:
        for namespace, name, value in self.bindings:
            if namespace.get(name) is not value:
                return True
        return bool(self.probes) and not all(probe() for probe in self.probes)

    def with_probes(self, probes: Sequence[Callable[[], bool]]) -> Dependencies:
        extended = copy.copy(self)
        extended.probes = [*self.probes, *probes]
        return extended

    def note(self, *facts: object) -> None:
        self._digest.update(ascii(facts).encode())

    def add(self, *values: object) -> None:
        self.note(len(values))
        self._pending.extend(reversed(values))

    def add_reads(self, paths: Iterable[tuple[str, ...]], namespace: dict[str, Any], cells: Mapping[str, Any]) -> None:
        for name, *attributes in paths:
            self.note(name, attributes)
            value = self._cell(cells[name]) if name in cells else self._global(namespace, name)
            while attributes and value is not _MISSING and self._has_own_attribute(value, attributes[0]):
                value = self._attribute(value, attributes.pop(0))
            if value is _MISSING:
                self.add()
            elif attributes and (isinstance(value, types.ModuleType) or _is_hidden(value)):
                self.gaps |= Gaps.CALLS
            else:
                self.add(value)

    def add_names(self, names: Iterable[str]) -> None:
        """The attributes that some code reads, of whatever objects."""
        if not purity.REFLECTION.isdisjoint(names):
            self.gaps |= Gaps.CALLS

    def watch(self, namespace: dict[str, Any], name: str) -> Any:
        if (id(namespace), name) not in self._watched:
            self._watched.add((id(namespace), name))
            self.bindings.append((namespace, name, namespace.get(name)))
        return namespace.get(name, _MISSING)

    def _walk(self) -> None:
        while self._pending and len(self._seen) < _MAX_OBJECTS:
            self._visit(self._pending.pop())
        if self._pending:
            self._note_hidden()

    def _note_hidden(self) -> None:
        self.gaps |= Gaps.CALLS if self._in_python else Gaps.OBJECTS

    def _has_own_attribute(self, value: object, name: str) -> bool:
        """Is it enough to follow one attribute? Not for a method or a property, which can read the others."""
        if _is_ours(value):
            return True
        if type(value) is types.ModuleType:
            return name in vars(value) or "__getattr__" not in vars(value)
        if isinstance(value, (*ATOMS, constexpr, dtype, tuple, enum.Enum)) or name in purity.REFLECTION:
            return False
        namespace = getattr(value, "__dict__", {})
        if name not in namespace:
            if isinstance(value, Traceable) and not hasattr(type(value), name):
                self.watch(namespace, name)
            return False
        if isinstance(value, type):
            return isinstance(namespace[name], types.FunctionType) or not hasattr(namespace[name], "__get__")
        is_intercepted = _is_hidden(value) or isinstance(type(value).__getattribute__, types.FunctionType)
        return not is_intercepted and not hasattr(getattr(type(value), name, None), "__set__")

    def _global(self, namespace: dict[str, Any], name: str) -> Any:
        if (value := self.watch(namespace, name)) is not _MISSING:
            return value
        value = vars(builtins).get(name)
        is_standard = getattr(value, "__module__", None) == "builtins"
        return value if is_standard else self.watch(vars(builtins), name)

    def _cell(self, cell: types.CellType) -> Any:
        value = _contents(cell)
        if (id(cell), "") not in self._watched:
            self._watched.add((id(cell), ""))
            self.probes.append(lambda: _contents(cell) is value)
        return value

    def _attribute(self, owner: object, name: str) -> Any:
        namespace = vars(owner)
        if type(namespace) is not dict:
            value = namespace.get(name, _MISSING)
            self.probes.append(lambda: namespace.get(name, _MISSING) is value)
            return value
        if not isinstance(owner, types.ModuleType):
            self.probes.append(lambda: vars(owner) is namespace)
        lazy = getattr(owner, name, _MISSING) if name not in namespace and _is_ours(owner) else _MISSING
        value = self.watch(namespace, name)
        return lazy if value is _MISSING else value

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in ATOMS:
            self.note(value)
        elif kind is constexpr:
            self.add(self.watch(vars(value), "value"))
        elif isinstance(value, dtype):
            self.note("dtype", value.name)
        elif kind is Specialized:
            self.note(int(value), value.dtype.name)
        elif kind is tuple:
            self.note("tuple")
            self.add(*value)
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
        elif isinstance(value, types.ModuleType):  # passed around whole, so there is no telling what is read from it
            self.note(value.__name__)
            self.gaps |= Gaps.CALLS
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, (*_CALLABLES, _MEMOIZED, functools.partial)):
            (self._visit_callable if self._in_python else self._callables.append)(value)
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif isinstance(value, property):
            self.add(value.fget)
        elif isinstance(value, cached_property):
            self.add(value.func)
        elif isinstance(value, logging.Logger) or type(value).__name__ == "_tuplegetter":
            pass  # neither has anything to say that could reach the code
        elif purity.is_value(value):
            self.note(repr(value))
        elif _is_numbers(value):
            held = _numbers(value)
            self.note(*held[:-1], hashlib.sha256(held[-1]).digest())
            self.probes.append(lambda: _numbers(value) == held)
        elif _is_hidden(value):
            self._note_hidden()
        else:
            self._visit_instance(value)

    def _visit_instance(self, value: Any) -> None:
        """Its class, what it holds as a number, a string or a container, and its fields."""
        self.add(type(value))
        if (base := purity.native_base(type(value))) in ATOMS:
            self.note(base.__repr__(value))  # type: ignore[call-arg]
        state = _state(value)
        self.add(*state)
        if not isinstance(value, enum.Enum) and (hasattr(value, "__dict__") or not isinstance(value, tuple)):
            self.probes.append(lambda: len(now := _state(value)) == len(state) and all(map(_same, now, state)))

    def _visit_class(self, cls: type) -> None:
        self.note(cls.__module__, cls.__qualname__)
        if purity.is_installed_class(cls):
            is_number = any(base.__module__ == "numpy" and base.__name__ == "generic" for base in cls.__mro__)
            if not is_number and not purity.is_pure(cls.__module__, cls.__qualname__):
                self.gaps |= Gaps.CALLS
            return
        members = _members(cls)
        self.add(type(cls), *cls.__bases__, *members)
        self.probes.append(lambda: len(now := _members(cls)) == len(members) and all(map(_same, now, members)))
        if not self._in_python and any(_runs_unseen(cls, *member) for member in vars(cls).items()):
            self.gaps |= Gaps.OPERATORS

    def _visit_callable(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self.add(value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            self.add(value.func, value.args, value.keywords)
        elif isinstance(value, _MEMOIZED):  # it may remember what the function gave before its globals changed
            self.note(getattr(value, "__qualname__", ""))
            self.gaps |= Gaps.CALLS
        elif value.__self__ is None or isinstance(value.__self__, types.ModuleType):
            self.note(value.__module__, value.__qualname__)
            is_constructor = value.__name__ == "__new__"
            if not is_constructor and not purity.is_pure(value.__module__, value.__name__):
                self.gaps |= Gaps.CALLS
        else:
            self.add(value.__name__, value.__self__)

    def _visit_function(self, fn: types.FunctionType) -> None:
        self.note(fn.__qualname__)
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        if purity.is_installed(fn.__globals__):
            self.note(home := fn.__globals__["__name__"])
            if not purity.is_pure(home, fn.__qualname__):
                self.gaps |= Gaps.CALLS
                return
            held = list(map(_contents, cells.values()))
            if home.startswith("tilewright."):  # our own closures hold tables that never change
                held = [value for value in held if isinstance(value, ATOMS) or callable(value)]
            self.add(*held)
            return
        self.functions.append(fn)
        parts = _function_parts(fn)
        self.add(*parts[1:])
        self.probes.append(lambda: len(now := _function_parts(fn)) == len(parts) and all(map(_same, now, parts)))
        codes = [fn.__code__]
        while codes:
            code = codes.pop()
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            self.note(code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, code.co_argcount)
            self.add(*[constant for constant in code.co_consts if not isinstance(constant, types.CodeType)])
            instructions = list(dis.get_instructions(code))
            self.add_reads(_names_read(instructions), fn.__globals__, cells)
            self.add_names(code.co_names)
            if any(instruction.opname == "IMPORT_NAME" for instruction in instructions):
                self.gaps |= Gaps.CALLS


def _names_read(instructions: Iterable[dis.Instruction]) -> list[tuple[str, ...]]:
    paths: list[tuple[str, ...]] = []
    in_path = False
    for instruction in instructions:
        in_path &= not instruction.is_jump_target  # in `(a if c else b).x`, the attribute is not `b`'s alone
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


def _is_ours(value: object) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in ("tilewright", "triton")


def _is_numbers(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy is None or not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        return False
    return not value.dtype.hasobject


def _numbers(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    return str(array.dtype), array.shape, array.tobytes()


def _is_hidden(value: Any) -> bool:
    """Does it have state that `_state` does not show, as a file, a tensor or `os.environ` does?"""
    known = Traceable, Builtin, constexpr, dtype, type, functools.partial, logging.Logger, *_CALLABLES
    if isinstance(value, known) or purity.is_value(value) or _is_numbers(value):
        return False
    kind = type(value)
    installed = [cls for cls in kind.__mro__ if purity.is_installed_class(cls)]
    if not all(purity.is_pure(cls.__module__, cls.__qualname__) for cls in installed):
        return True
    base = purity.native_base(kind)
    return not isinstance(value, _CONTAINERS) and base not in (object, types.SimpleNamespace, *ATOMS)


def _runs_unseen(cls: type, name: str, member: object) -> bool:
    """Can this method run where the front end sees no call of constants? Those that `dataclass` writes are harmless."""
    function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
    if not isinstance(function, types.FunctionType) or function.__code__.co_filename == "<string>":
        return False
    if purity.is_installed(function.__globals__) or isinstance(member, Traceable | Builtin):
        return False
    return hasattr(cls, "__triton_aggregate__") or (name.startswith("__") and name not in _CALLED_OPENLY)


def _flat(mapping: Mapping[Any, Any]) -> list[Any]:
    return [part for item in list(mapping.items()) for part in item]


def _members(owner: object) -> list[Any]:
    fields = getattr(owner, "__dict__", {})
    return _flat({name: held for name, held in list(fields.items()) if name not in _BOOKKEEPING})


def _function_parts(fn: types.FunctionType) -> list[Any]:
    return [fn.__code__, fn.__defaults__, *_flat(fn.__kwdefaults__ or {}), *_members(fn)]


def _state(value: Any) -> list[Any]:
    items: list[Any] = []
    if isinstance(value, dict | types.MappingProxyType):
        items = [getattr(value, "default_factory", None) if type(value) is not dict else None, *_flat(value)]
    elif isinstance(value, set | frozenset):
        items = sorted(value, key=repr)
    elif isinstance(value, _CONTAINERS):
        items = list(value)
    if type(value) in _CONTAINERS:
        return items
    descriptors = [member for cls in type(value).__mro__ for member in vars(cls).values() if "__slots__" in vars(cls)]
    slots = [member.__name__ for member in descriptors if isinstance(member, types.MemberDescriptorType)]
    return [len(items), *items, *_members(value), *(getattr(value, name, None) for name in slots)]
