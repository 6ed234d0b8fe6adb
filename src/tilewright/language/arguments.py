"""Checks on the compile-time arguments of builtins."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

from tilewright.errors import CompilationError
from tilewright.language import dtypes
from tilewright.language.limits import check_shape
from tilewright.language.tensor import describe, tensor

T = TypeVar("T")

_MAKE_CONSTANT = "annotate the parameter or variable that it comes from with `: tl.constexpr`"


def as_constant(value: Any, what: str) -> Any:
    if not isinstance(value, tensor):
        return value
    if value.known is None:
        raise CompilationError(f"{what} must be known at compile time, but is {describe(value)}", hint=_MAKE_CONSTANT)
    return value.known


def as_int(value: Any, what: str) -> int:
    value = as_constant(value, what)
    if not isinstance(value, int):
        raise CompilationError(f"{what} must be an integer, not {describe(value)}")
    return int(value)


def as_flag(value: Any, what: str) -> bool:
    return bool(as_constant(value, what))


def as_axis(value: Any, rank: int, what: str = "the axis") -> int:
    axis = as_int(value, what)
    if not -rank <= axis < rank:
        raise CompilationError(f"invalid axis {axis}: the tile has {rank} {'axis' if rank == 1 else 'axes'}")
    return axis % rank


def as_sequence(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def spread(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The items of `f(a, b)` or of `f((a, b))`."""
    return as_sequence(values[0]) if len(values) == 1 else values


def as_shape(value: Any) -> tuple[int, ...]:
    shape = tuple([as_int(extent, "each extent of a shape") for extent in as_sequence(value)])
    if any(extent < 1 for extent in shape):
        raise CompilationError(f"a tile's extents must be positive, but the shape is {list(shape)}")
    return check_shape(shape)


def as_dtype(value: Any) -> dtypes.dtype:
    if not isinstance(value, dtypes.dtype) or value is dtypes.void:
        raise CompilationError(f"expected a type such as tl.float32, not {describe(value)}")
    return value.scalar


def choose(value: Any, choices: Mapping[Any, T], what: str) -> T:
    if isinstance(value, tensor) or not isinstance(value, Hashable) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice)
        raise CompilationError(f"{what} cannot be {describe(value)}: the choices are {listed}")
    return choices[value]
