"""`tl.core`: the language again, with the semi-private names that libraries import from Triton's module."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tilewright.language as _language
from tilewright.errors import CompilationError
from tilewright.language.aggregates import aggregate
from tilewright.language.builtin import find_context, must_use_result
from tilewright.language.constants import constexpr, unwrap
from tilewright.language.descriptors import tensor_descriptor
from tilewright.language.dtypes import get_int_dtype
from tilewright.language.foreign import extern_elementwise
from tilewright.language.shapes import item

globals().update(
    {name: getattr(_language, name) for name in _language.__all__ if name not in ("core", "extra", "standard")}
)

__all__ = [
    "CONSTEXPR_0",
    "builtin",
    "extern",
    "extern_elementwise",
    "get_int_dtype",
    "is_builtin",
    "item",
    "must_use_result",
]

CONSTEXPR_0 = constexpr(0)
TRITON_BUILTIN = "__triton_builtin__"
tensor_descriptor_base = tensor_descriptor
_aggregate = aggregate
_unwrap_if_constexpr = _constexpr_to_value = _unwrap_shape = unwrap


def builtin(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Lets kernels call a Python function that calls other builtins, handing them its `_semantic` argument."""

    @functools.wraps(fn)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not any(kwargs.get(name) for name in ("_semantic", "_builder")) and not find_context(args):
            raise CompilationError(f"{fn.__name__}() can be called only inside a @jit function")
        return fn(*args, **kwargs)

    setattr(checked, TRITON_BUILTIN, True)
    return checked


extern = builtin


def is_builtin(fn: object) -> bool:
    return getattr(fn, TRITON_BUILTIN, False)
