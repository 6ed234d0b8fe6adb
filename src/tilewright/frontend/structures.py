"""Variables hold tensors, constants, and tuples and records of those. Control flow deals with the tensors inside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import ir
from tilewright.frontend.frame import ABSENT
from tilewright.language.constants import constexpr, rebuild
from tilewright.language.context import Context
from tilewright.language.conversion import constant, literal_type, to_tensor
from tilewright.language.tensor import Composite, describe, tensor


class Mismatch(Exception):
    """Two values that meet cannot be held in the same run-time variables."""

    def __init__(self, a: Any, b: Any) -> None:
        self.a, self.b = describe(a), describe(b)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return rebuild(value, [map_leaves(item, change) for item in value])
    if isinstance(value, Composite):
        return value.with_parts({name: map_leaves(part, change) for name, part in value.parts().items()})
    return change(value)


def map_tensors(value: Any, change: Callable[[tensor], Any]) -> Any:
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, tensor) else leaf)


def tensors_in(value: Any) -> list[tensor]:
    found: list[tensor] = []
    map_tensors(value, found.append)
    return found


def at_run_time(build: Context, value: Any) -> Any:
    """What assignment and `return` do: numbers become scalars, in tuples too."""
    if isinstance(value, int | float):
        return to_tensor(build, value) if isinstance(value, float) or value.bit_length() <= 64 else value
    return rebuild(value, [at_run_time(build, item) for item in value]) if isinstance(value, tuple) else value


def at_compile_time(value: Any) -> Any:
    """Undoes `at_run_time`, where nothing else has happened to the number."""
    if isinstance(value, tuple):
        return rebuild(value, map(at_compile_time, value))
    if isinstance(value, tensor) and (known := value.known) is not None:
        number = bool(known) if value.dtype.is_bool() else known
        return number if literal_type(number) is value.dtype else value
    return value


def same_constant(a: Any, b: Any) -> bool:
    if isinstance(a, tensor) or isinstance(b, tensor):
        return False
    if isinstance(a, constexpr) and isinstance(b, constexpr):
        return same_constant(a.value, b.value)
    return a is b or (type(a) is type(b) and (repr(a) == repr(b) if isinstance(a, float) else (a == b) is True))


def zip_leaves(a: Any, b: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Walks two values of one structure. `combine` gets each pair of tensors or numbers, but for equal numbers."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return rebuild(a, [zip_leaves(x, y, combine) for x, y in zip(a, b, strict=True)])
    if isinstance(a, Composite) and type(a) is type(b):
        if getattr(a, "block_shape", None) != getattr(b, "block_shape", None):
            raise Mismatch(a, b)
        return a.with_parts({name: zip_leaves(part, b.parts()[name], combine) for name, part in a.parts().items()})
    if same_constant(a, b):
        return a
    if isinstance(a, tensor | int | float) and isinstance(b, tensor | int | float):
        return combine(a, b)
    raise Mismatch(a, b)


def matching(build: Context, value: Any, model: Any) -> tensor:
    """`value` as a tensor. A number takes the type of `model`, if that is a scalar which can hold it."""
    if isinstance(value, tensor):
        return value
    same_kind = isinstance(model, tensor) and not model.shape and literal_type(value).family is model.dtype.family
    if same_kind and (isinstance(value, float) or model.dtype.ir.lowest <= value <= model.dtype.ir.highest):
        return constant(build, value, model.dtype)
    return to_tensor(build, value)


def check_same_type(a: tensor, b: tensor) -> None:
    if a.handle.type != b.handle.type or a.dtype != b.dtype:
        raise Mismatch(a, b)


def placeholder(build: Context, model: tensor) -> tensor:
    """A value of the right type, for a path on which it is never read."""
    return constant(build, 0, model.dtype, model.shape)


class Junction:
    """Where the two branches of a run-time `if` meet. Values that differ become results of the `If`."""

    def __init__(self, build: Context, then: ir.Block, otherwise: ir.Block) -> None:
        self.build, self.then, self.otherwise = build, then, otherwise
        self.results: dict[tuple[ir.Value, ir.Value], ir.Value] = {}

    def merge(self, a: Any, b: Any) -> Any:
        """One of them may be `ABSENT`, if nothing reads it on that side."""
        if a is b:
            return a
        if a is ABSENT or b is ABSENT:
            with self.build.inside(self.then if a is ABSENT else self.otherwise):
                filler = map_tensors(b if a is ABSENT else a, lambda model: placeholder(self.build, model))
            a, b = (filler, b) if a is ABSENT else (a, filler)
        return zip_leaves(a, b, self._merge_leaves)

    def _merge_leaves(self, a: Any, b: Any) -> tensor:
        with self.build.inside(self.then):
            left = matching(self.build, a, b)
        with self.build.inside(self.otherwise):
            right = matching(self.build, b, a)
        check_same_type(left, right)
        if left.handle is right.handle:
            return left
        fresh = ir.Value(left.handle.type, None, left.handle.name or right.handle.name)
        return tensor(self.build, self.results.setdefault((left.handle, right.handle), fresh), left.dtype)

    def close(self, condition: tensor) -> None:
        self.then.yields, self.otherwise.yields = ([pair[side] for pair in self.results] for side in (0, 1))
        if self.results or self.then.ops or self.otherwise.ops:
            op = self.build.emit(ir.If(condition.handle, self.then, self.otherwise))
            op.results = tuple(self.results.values())
            for result in op.results:
                result.op = op
