"""Correct rounding of float64 values to every narrower float format, in every mode."""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from ..engine.lanes import Array
from .types import F64, Type, as_float32

MODES = ("rn", "rz", "rm", "rp")

TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}

_TF32_MANTISSA = 10


@functools.cache
def limits(type: Type) -> tuple[int, int, float]:
    """Stored mantissa bits, least normal exponent and greatest finite value."""
    info = ml_dtypes.finfo(type.dtype)
    if type.name == "tf32":
        return _TF32_MANTISSA, info.minexp, (2 - 2.0**-_TF32_MANTISSA) * 2.0**127
    return info.nmant, info.minexp, float(info.max)


def widen(values: Array, type: Type) -> Array:
    return values if type is F64 else as_float32(values, type).astype(np.float64)


def flush(values: Array, type: Type) -> Array:
    """Turns subnormal numbers into zeros of the same sign."""
    small = np.abs(values) < 2.0 ** limits(type)[1]
    return np.where(small, values * 0, values).astype(values.dtype, copy=False)


def narrow(values: Array, type: Type, mode: str = "rn", saturate: bool = False) -> Array:
    """Rounds float64 values to `type`. With `saturate`, what would be infinite becomes the greatest finite value."""
    if mode == "rn" and not saturate and type.element.name in ("f16", "f32", "f64"):
        return values.astype(type.dtype)
    mantissa, least_exponent, greatest = limits(type)
    exponent = np.maximum(np.frexp(values)[1] - 1, least_exponent) - mantissa
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -exponent)), exponent)
    finite = np.isfinite(values)
    high = np.where(saturate | (finite & (mode in ("rz", "rm"))), greatest, np.inf)
    low = np.where(saturate | (finite & (mode in ("rz", "rp"))), -greatest, -np.inf)
    return np.where(rounded > greatest, high, np.where(rounded < -greatest, low, rounded)).astype(type.dtype)
