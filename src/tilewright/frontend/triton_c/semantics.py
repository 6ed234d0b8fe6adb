"""What Triton-C's constructs do. The typing rules are the tile language's, after C's promotion of narrow integers.

`guard` is the predicate under which a construct stands, or None.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from tilewright import ir
from tilewright.errors import CompilationError
from tilewright.frontend.triton_c.predicates import Guarded, ICmpP, Psi
from tilewright.language import atomics, creation, dtypes, elementwise, hints, loops, math, memory, operators
from tilewright.language.arguments import as_int, as_shape
from tilewright.language.builtin import Builtin, builtin
from tilewright.language.constants import Specialized
from tilewright.language.context import Context
from tilewright.language.conversion import (
    as_condition,
    broadcast,
    broadcast_all,
    constant,
    convert,
    fit,
    literal_type,
    promote,
    reshaped,
    shape_of,
    to_tensor,
)
from tilewright.language.products import dot
from tilewright.language.reductions import sum as sum_along
from tilewright.language.shapes import trans
from tilewright.language.tensor import describe, tensor

_NAMES = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "%": "mod", "&": "and", "|": "or", "^": "xor",
    "<<": "lshift", ">>": "rshift", "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge",
}  # fmt: skip


def _operand(value: Any) -> Any:
    if value is None:
        raise CompilationError("a function that returns `void` gives no value")
    return value


def _promoted(value: Any) -> Any:
    if isinstance(value, tensor) and value.dtype.is_int() and value.dtype.int_bitwidth < 32:
        return convert(value, dtypes.int32)
    return int(value) if isinstance(value, bool) else _operand(value)


def _is_integer(value: Any) -> bool:
    return value.dtype.is_int() if isinstance(value, tensor) else isinstance(value, int)


def _is_flag(value: Any) -> bool:
    return value.dtype.is_bool() if isinstance(value, tensor) else isinstance(value, bool)


@builtin
def binary(build: Context, op: str, a: Any, b: Any) -> Any:
    name = _NAMES[op]
    if not (op in "&|^" and _is_flag(a) and _is_flag(b)):
        a, b = _promoted(a), _promoted(b)
    if name in operators.COMPARISONS:
        return operators.COMPARISONS[name](build, a, b)
    if _is_integer(a) and _is_integer(b):
        return _integer_binary(build, op, to_tensor(build, a), to_tensor(build, b))
    if not isinstance(a, tensor) and not isinstance(b, tensor) and (op in "+-*" or (op == "/" and b)):
        return getattr(operator, name)(a, b)  # still a literal, which takes the type of what it meets
    return operators.BINARY[name](build, a, b)


def _integer_binary(build: Context, op: str, a: tensor, b: tensor) -> tensor:
    if op in ("/", "%") and b.known == 0:
        raise CompilationError("division by zero")
    if op in ("<<", ">>"):
        b = convert(b, a.dtype)  # a shift has the type of its left operand
    return operators.BINARY["floordiv" if op == "/" else _NAMES[op]](build, *promote(build, a, b))


@builtin
def unary(build: Context, op: str, x: Any) -> Any:
    if op == "!":
        return operators.logical_not(build, _operand(x))
    x = _promoted(x)
    if op == "~":
        return operators.invert(build, to_tensor(build, x))
    return x if op == "+" else -x


@builtin
def axes(build: Context, x: Any, is_new: tuple[bool, ...]) -> tensor:
    x = to_tensor(build, _operand(x))
    if is_new.count(False) > len(x.shape):
        raise CompilationError(f"there are more `:` than {describe(x)} has axes")
    return x[tuple(None if new else slice(None) for new in is_new)]


@builtin
def pick(build: Context, index: int, *values: Any) -> Any:
    """All of `values` have been computed, in order, for their effects."""
    return values[index]


# ---- Variables


@builtin
def cast(build: Context, type: dtypes.dtype, x: Any) -> tensor | None:
    return None if type is dtypes.void else fit(build, _operand(x), type, shape_of(x))


def _converted(build: Context, value: Any, type: Any, shape: ir.Shape) -> tensor:
    """C's implicit conversion, and broadcasting."""
    own: Any = value.dtype if isinstance(value, tensor) else literal_type(_operand(value))
    is_null = not isinstance(value, tensor) and value == 0 and own.is_int()
    pointees = [one.element_ty if one.is_ptr() else None for one in (own, type)]
    if pointees[0] != pointees[1] and not is_null and type is not dtypes.int1:
        raise CompilationError(f"cannot convert {own} to {type} without a cast")
    if isinstance(value, tensor) and value.numel == 1 and not shape:
        value = reshaped(value, ())
    return fit(build, value, type, shape)


@builtin
def declare(build: Context, type: Any, shape: Any, value: Any, multiple_of: int) -> tensor:
    """With no shape, as for a helper's parameter, the value keeps its own. A pointer stays read-only."""
    if type.is_ptr() and isinstance(value, tensor) and value.dtype.is_const():
        type = dtypes.pointer_type(type.element_ty, const=True)
    x = _converted(build, value, type, shape_of(value) if shape is None else as_shape(shape))
    if multiple_of == 1:
        return x
    return hints.multiple_of(tensor(build, x.handle, x.dtype), (multiple_of,) * max(len(x.shape), 1))


@builtin
def argument(build: Context, name: str, type: Any, value: Any) -> Any:
    """Checks what the host passed against a kernel's parameter."""
    own: Any = value.dtype if isinstance(value, tensor | Specialized) else dtypes.void
    if type.is_ptr() and own.is_ptr():
        if own.element_ty != type.element_ty:
            raise CompilationError(f"`{name}` points to {type.element_ty}, but was given an array of {own.element_ty}")
    elif not dtypes.Family.OTHER < own.family <= type.family or own.primitive_bitwidth > type.primitive_bitwidth:
        given = "an array" if own.is_ptr() else describe(value)
        raise CompilationError(f"`{name}` is declared as {type}, which cannot hold {given}")
    return value


@builtin
def assigned(build: Context, old: tensor, value: Any, guard: tuple[tensor, tensor] | None) -> tensor:
    new = _converted(build, value, old.dtype, old.handle.shape)
    if guard is not None and shape_of(old, guard[0]) != old.shape:
        raise CompilationError(f"a predicate of shape {list(guard[0].shape)} cannot guard {describe(old)}")
    return new if guard is None else psi.body(build, guard, new, old)


# ---- Predicates


@builtin
def icmpp(build: Context, test: Any, guard: tuple[tensor, tensor] | None) -> tuple[tensor, ...]:
    holds = as_condition(build, _operand(test))
    if holds.known is not None and guard is None:
        return holds, ~holds
    holds, *outer = broadcast_all(holds, *(guard or ())[:1])
    made = holds.handle.op
    fn, a, b = (made.fn, made.a, made.b) if isinstance(made, ir.Compare) else ("ne", holds.handle, 0)
    op = build.emit(ICmpP(fn, a, build.like(a, b), outer[0].handle if outer else None))
    return tuple(tensor(build, result) for result in op.results)


@builtin
def psi(build: Context, predicates: tuple[tensor, tensor], a: Any, b: Any) -> tensor:
    if all(isinstance(x, tensor) and x.dtype.is_ptr() for x in (a, b)) and a.dtype.element_ty == b.dtype.element_ty:
        a, b = (convert(x, a.dtype if a.dtype.const else b.dtype) for x in (a, b))
    elif _is_integer(a) and _is_integer(b) and not (isinstance(a, tensor) and isinstance(b, tensor)):
        a, b = to_tensor(build, a), to_tensor(build, b)  # in C, an integer literal is an `int`
    a, b = promote(build, _operand(a), _operand(b))
    if predicates[0].known is not None:
        return a if predicates[0].known else b
    true, false, a, b = broadcast_all(*predicates, a, b)
    return a.derive(Psi((true.handle, false.handle), (a.handle, b.handle)))


@builtin
def logical(build: Context, op: str, a: Any, b: Any) -> tensor:
    return (operators.logical_and if op == "&&" else operators.logical_or)(build, _operand(a), _operand(b))


@builtin
def scalar_test(build: Context, test: Any) -> Any:
    if isinstance(_operand(test), tensor) and test.numel != 1:
        hint = "elements cannot branch: use `@predicate statement` or `predicate ? a : b`"
        raise CompilationError(f"a condition must be a single value, not {describe(test)}", hint=hint)
    return test


@builtin
def counted(build: Context, start: Any, stop: Any, step: Any, comparison: str) -> loops.range:
    """The range of `for (int i = start; i < stop; i += step)` and its kin. The step is given without its sign."""
    step = elementwise.maximum(to_tensor(build, _promoted(step)), 0)  # where C would never end, there are no trips
    direction = 1 if "<" in comparison else -1
    if direction < 0 and start.dtype.is_int_unsigned():
        start = convert(start, dtypes.int64)
    stop = binary.body(build, "+", stop, direction) if "=" in comparison else _promoted(stop)
    return loops.range(_promoted(start), stop, step if direction > 0 else -step)


# ---- Memory


def _access(build: Context, guard: Any, action: Callable[..., Any], pointer: Any, *values: Any) -> Any:
    if not isinstance(pointer, tensor) or not pointer.dtype.is_ptr():
        raise CompilationError(
            f"expected a pointer, not {describe(pointer)}", hint="a tile's elements cannot be indexed"
        )
    if values and pointer.dtype.const:
        raise CompilationError("cannot write through a pointer that is read-only")
    if guard is None:
        return action(pointer, *values)
    pointer = pointer if values else broadcast(pointer, shape_of(pointer, guard[0]))
    predicate = memory.mask_for(build, guard[0], pointer)
    assert predicate is not None
    with build.inside(ir.Block()) as body:
        result = action(pointer, *values)
    body.yields = [] if result is None else [result.handle]
    op = build.emit(Guarded(predicate, body))
    return None if result is None else tensor(build, op.result, result.dtype)


@builtin
def load(build: Context, pointer: Any, guard: Any) -> tensor:
    return _access(build, guard, memory.load, pointer)


@builtin
def store(build: Context, op: str, pointer: Any, value: Any, gives_old: bool, guard: Any) -> Any:
    old = load.body(build, pointer, guard) if op else None
    new = binary.body(build, op, old, value) if op else value
    if isinstance(pointer, tensor) and pointer.dtype.is_ptr():
        new = _converted(build, new, pointer.dtype.element_ty, shape_of(new))
    _access(build, guard, memory.store, pointer, new)
    return old if gives_old else new


@builtin
def atomic(build: Context, function: Builtin, guard: Any, pointer: Any, *values: Any) -> tensor:
    return _access(build, guard, function, pointer, *map(_operand, values))


# ---- Functions


@builtin
def global_range(build: Context, length: Any, axis: Any) -> tensor:
    length = as_int(length, "the length of a range")
    return creation.program_id.body(build, axis) * length + creation.arange.body(build, 0, length)


@builtin
def typed(build: Context, value: int, type: dtypes.dtype) -> tensor:
    return constant(build, value, type)


# name: (what it does, the fewest arguments, the most)
FUNCTIONS: dict[str, tuple[Builtin, int, int]] = {
    "dot": (dot, 2, 3),
    "trans": (trans, 1, 1),
    "sum": (sum_along, 1, 2),
    "get_program_id": (creation.program_id, 1, 1),
    "get_num_programs": (creation.num_programs, 1, 1),
    "min": (elementwise.minimum, 2, 2),
    "max": (elementwise.maximum, 2, 2),
    **{name: (getattr(math, name), 1, 1) for name in ("abs", "ceil", "floor", "sqrt", "rsqrt", "erf")},
    **{name: (getattr(math, name), 1, 1) for name in ("exp", "exp2", "log", "log2", "sin", "cos")},
}
ATOMICS: dict[str, tuple[Builtin, int, int]] = {
    "atomic_add": (atomics.atomic_add, 2, 2),
    "atomic_xchg": (atomics.atomic_xchg, 2, 2),
    "atomic_cas": (atomics.atomic_cas, 3, 3),
}
