"""Promises that a kernel makes to the compiler. A false one gives wrong results."""

from __future__ import annotations

from typing import Any

from tilewright import ir
from tilewright.errors import CompilationError
from tilewright.language.arguments import as_int, as_sequence
from tilewright.language.builtin import builtin
from tilewright.language.context import Context
from tilewright.language.conversion import as_condition
from tilewright.language.tensor import tensor

_RECENT_OPS = 256  # how far back to look for the op that made a value, so that compile time stays linear


def _promise(build: Context, x: Any, kind: str, values: Any) -> Any:
    if not isinstance(x, tensor) or x.known is not None:
        return x
    amounts = [as_int(value, "the amount of a hint") for value in as_sequence(values)]
    if len(amounts) != max(len(x.shape), 1) or min(amounts) < 1:
        raise CompilationError(f"a hint takes one positive amount for each axis of {x}, not {amounts}")
    if x.dtype.is_floating():
        return x
    # Kernels often drop the result and expect the promise to stick. It can, if `x` is not visible outside this block.
    local = x.handle in build.block.args or x.handle.op in build.block.ops[-_RECENT_OPS:]
    hinted = x.derive(ir.Hint(x.handle, kind, tuple(amount & -amount for amount in amounts)))
    if local:
        x.handle = hinted.handle
    return hinted


@builtin
def multiple_of(build: Context, input: Any, values: Any) -> Any:
    """Promises, for each axis, that every run of consecutive values starts at a multiple of this."""
    return _promise(build, input, "multiple_of", values)


@builtin
def max_contiguous(build: Context, input: Any, values: Any) -> Any:
    """Promises, for each axis, that the values count up by one within groups of this many."""
    return _promise(build, input, "contiguous", values)


@builtin
def max_constancy(build: Context, input: Any, values: Any) -> Any:
    """Promises, for each axis, that the values are equal within groups of this many."""
    return _promise(build, input, "constant", values)


@builtin
def assume(build: Context, cond: Any) -> None:
    """Promises that `cond` holds. The interpreter checks it, and the compiler makes no use of it."""
    condition = as_condition(build, cond)
    if build.settings.interpreter:
        build.emit(ir.Assert(condition.handle, "an assumption does not hold"))
