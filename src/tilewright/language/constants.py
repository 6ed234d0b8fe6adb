"""Values that are known while a kernel is compiled.

Inside the compiler such a value is the plain Python object. `constexpr` is how users mark one, and it is taken off
wherever a value enters a kernel.
"""

from __future__ import annotations

import builtins
import enum
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class constexpr:
    """As an annotation, makes a parameter or a variable a compile-time constant. As a call, wraps such a constant."""

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, constexpr) else value

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.value)

    def __getitem__(self, index: Any) -> Any:
        return self.value[unwrap(index)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __class_getitem__(cls, _: object) -> type[constexpr]:
        return cls

    def logical_and(self, other: Any) -> constexpr:
        return constexpr(self.value and unwrap(other))

    def logical_or(self, other: Any) -> constexpr:
        return constexpr(self.value or unwrap(other))


def _forward(name: str, apply: Callable[..., Any], reflected: bool) -> None:
    setattr(constexpr, f"__{name}__", lambda self, *other: constexpr(apply(self.value, *map(unwrap, other))))
    if reflected:
        setattr(constexpr, f"__r{name}__", lambda self, other: constexpr(apply(unwrap(other), self.value)))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    _forward(_name, getattr(operator, f"__{_name}__"), reflected=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "invert", "abs"):
    _forward(_name, getattr(operator, f"__{_name}__"), reflected=False)


class Tuple(builtins.tuple[Any, ...]):
    """A kernel's tuples and lists are this one thing, so `[1] + x.shape` and `x.shape == [4, 4]` work."""

    __slots__ = ()

    def __new__(cls, values: Iterable[Any] = (), type: object = None) -> Tuple:
        return super().__new__(cls, values)

    @property
    def values(self) -> list[Any]:
        return list(self)

    def __add__(self, other: Any) -> Tuple:
        return Tuple([*self, *other]) if isinstance(other, tuple | list) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        if isinstance(other, list):
            return [*other, *self]
        return Tuple([*other, *self]) if isinstance(other, tuple) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | list) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class Specialized(int):
    """An integer argument whose value was fixed for this compilation. It remembers the type that it would have had."""

    dtype: Any

    def __new__(cls, value: int, dtype: Any) -> Specialized:
        self = super().__new__(cls, value)
        self.dtype = dtype
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Specialized, (int(self), self.dtype)


class PropagateNan(enum.Enum):
    """Whether `minimum`, `maximum` and `clamp` drop a NaN operand or give it back."""

    NONE = 0
    ALL = 0xFFFF


def rebuild(model: tuple[Any, ...] | list[Any], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, with the field names of `model` if it has any."""
    return type(model)._make(items) if hasattr(model, "_fields") else Tuple(items)  # type: ignore[union-attr]


_PLAIN = frozenset({int, float, bool, str, type(None)})


def unwrap(value: Any) -> Any:
    """`value` as a kernel holds it: with no `constexpr` at any depth, lists as tuples and NumPy scalars as numbers."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is constexpr:
        return unwrap(value.value)
    if isinstance(value, tuple | list):
        return rebuild(value, [unwrap(item) for item in value])
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return value
