"""The identities of the usual combining functions."""

from __future__ import annotations

import math

from tilewright import ir

_OF_FLOATS = {"add": -0.0, "mul": 1.0, "min": math.nan, "max": math.nan, "min_nan": math.inf, "max_nan": -math.inf}


def identity_of(op: ir.Combining) -> float | None:
    """What changes no element that it is combined with, if that is known. Such functions are all commutative."""
    dtype, fn = op.inputs[0].element, op.simple_fn
    if fn is None or isinstance(dtype, ir.Pointer):
        return None
    if dtype.is_float:
        return _OF_FLOATS.get(fn)
    return {"add": 0, "mul": 1, "and": -1, "or": 0, "xor": 0, "min": dtype.highest, "max": dtype.lowest}.get(fn)
