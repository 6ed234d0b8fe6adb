"""`softmax` and `sigmoid`."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompilationError
from tilewright.language import math, reductions
from tilewright.language.builtin import builtin
from tilewright.language.context import Context
from tilewright.language.conversion import to_tensor
from tilewright.language.tensor import describe, tensor


def _floats(build: Context, value: Any, name: str) -> tensor:
    x = to_tensor(build, value)
    if not x.dtype.is_floating():
        raise CompilationError(f"{name}() takes floats, not {describe(x)}", hint="convert it with .to(tl.float32)")
    return x


@builtin
def softmax(build: Context, x: Any, dim: Any = None, keep_dims: Any = False, ieee_rounding: Any = False) -> tensor:
    """`exp(x)`, scaled to add up to one along `dim`, by default the first axis. `keep_dims` has no effect."""
    x, axis = _floats(build, x, "softmax"), 0 if dim is None else dim
    weights = math.exp(x - reductions.max(x, axis, keep_dims=True))
    return math.fdiv(weights, reductions.sum(weights, axis, keep_dims=True), ieee_rounding)


@builtin
def sigmoid(build: Context, x: Any) -> tensor:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + math.exp(-_floats(build, x, "sigmoid")))
