"""Builtins that work on each element alone, other than the mathematical functions."""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompilationError
from tilewright.language import conversion, operators
from tilewright.language.arguments import as_dtype, as_flag, choose
from tilewright.language.builtin import builtin
from tilewright.language.constants import PropagateNan
from tilewright.language.context import Context
from tilewright.language.conversion import as_condition, convert, promote, reinterpret
from tilewright.language.dtypes import bfloat16, float32
from tilewright.language.tensor import tensor

_NAN_SUFFIXES = {PropagateNan.NONE: "", PropagateNan.ALL: "_nan"}


@builtin
def to_tensor(build: Context, x: Any) -> tensor:
    """A number as a run-time scalar."""
    return conversion.to_tensor(build, x)


@builtin
def cast(build: Context, input: Any, dtype: Any, fp_downcast_rounding: Any = None, bitcast: Any = False) -> tensor:
    """Converts to `dtype`, or with `bitcast` keeps the bits. A narrower float is rounded by "rtne" or "rtz"."""
    x, to = conversion.to_tensor(build, input), as_dtype(dtype)
    if as_flag(bitcast, "`bitcast`"):
        return reinterpret(x, to)
    rounding = choose(fp_downcast_rounding, {None: "rtne", "rtne": "rtne", "rtz": "rtz"}, "`fp_downcast_rounding`")
    narrows = x.dtype.is_floating() and to.is_floating() and to.primitive_bitwidth < x.dtype.primitive_bitwidth
    if fp_downcast_rounding and not narrows and x.dtype is not to:
        raise CompilationError(f"`fp_downcast_rounding` is for narrowing a float, but this turns {x.dtype} into {to}")
    return convert(x, to, rounding)


@builtin
def where(build: Context, condition: Any, x: Any, y: Any) -> tensor:
    """`x` where `condition` holds and `y` elsewhere. Both are always computed."""
    return operators.select(as_condition(build, condition), x, y)


@builtin
def add(build: Context, x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    """`x + y`. Without `sanitize_overflow`, debugging does not report a sum that wraps."""
    return operators.add(build, x, y, sanitize_overflow)


@builtin
def sub(build: Context, x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    """`x - y`. Without `sanitize_overflow`, debugging does not report a difference that wraps."""
    return operators.subtract(build, x, y, sanitize_overflow)


@builtin
def mul(build: Context, x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    """`x * y`. Without `sanitize_overflow`, debugging does not report a product that wraps."""
    return operators.multiply(build, x, y, sanitize_overflow)


def without_bfloat16(x: tensor) -> tensor:
    return convert(x, float32) if x.dtype is bfloat16 else x


def _extreme(build: Context, fn: str, x: Any, y: Any, propagate_nan: Any) -> tensor:
    suffix = choose(propagate_nan, _NAN_SUFFIXES, "`propagate_nan`")
    x, y = (without_bfloat16(conversion.to_tensor(build, value)) for value in (x, y))
    x, y = promote(build, x, y)
    return operators.binary(fn + suffix if x.dtype.is_floating() else fn, x, y)


@builtin
def minimum(build: Context, x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The smaller of each pair. A NaN loses, unless `propagate_nan` is `ALL`."""
    return _extreme(build, "min", x, y, propagate_nan)


@builtin
def maximum(build: Context, x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """The larger of each pair. A NaN loses, unless `propagate_nan` is `ALL`."""
    return _extreme(build, "max", x, y, propagate_nan)


@builtin
def clamp(build: Context, x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """`x`, raised to `min` and then lowered to `max`."""
    low, high = (without_bfloat16(conversion.to_tensor(build, bound)) for bound in (min, max))
    low, high = promote(build, low, high)
    return _extreme(build, "min", _extreme(build, "max", x, low, propagate_nan), high, propagate_nan)


@builtin
def cdiv(build: Context, x: Any, div: Any) -> Any:
    """`x / div` rounded up, for positive integers. Two constants give a constant."""
    return (x + (div - 1)) // div


@builtin
def swizzle2d(build: Context, i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[Any, Any]:
    """Renumbers the cell (i, j) of a grid so that row-major order walks down bands of `size_g` rows."""
    place, band_cells = conversion.to_tensor(build, i * size_j + j), size_g * size_j
    place = maximum(place, 0)  # as for any cell of the grid: saying so lets later divisions be unsigned
    top = place // band_cells * size_g
    height, within = maximum(minimum(size_i - top, size_g), 1), place % band_cells
    return top + within % height, within // height
