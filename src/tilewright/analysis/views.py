"""Broadcasts, permutes and reshapes that keep their axes are views: they only rename and repeat axes."""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import Value


def source_axes(op: ir.Op | None) -> tuple[int | None, ...] | None:
    """For each axis of a view's result, the axis of its operand that varies along it. None if `op` is no view."""
    match op:
        case ir.Broadcast(x, shape):
            return tuple(axis if x.shape and x.shape[axis] > 1 else None for axis in range(len(shape)))
        case ir.Permute(x, order):
            return tuple(axis if x.shape[axis] > 1 else None for axis in order)
        case ir.Reshape(x, shape) if op.keeps_axes:
            long_axes = (axis for axis, extent in enumerate(x.shape) if extent > 1)
            return tuple(next(long_axes) if extent > 1 else None for extent in shape)
    return None


def varying_source(value: Value, axis: int) -> tuple[Value, int] | None:
    """The value and axis behind all views and hints, or None if `value` is only repeated along `axis`."""
    while True:
        if (axes := source_axes(value.op)) is not None:
            source = axes[axis]
            if source is None:
                return None
            axis = source
        elif not isinstance(value.op, ir.Hint):
            return value, axis
        assert value.op is not None
        value = value.op.operands[0]


def is_uniform(value: Value) -> bool:
    return not value.shape or isinstance(value.op, ir.Const) or scalar_behind(value) is not None


def scalar_behind(value: Value) -> Value | None:
    """The scalar of which `value` is a view."""
    while value.shape:
        if not isinstance(value.op, ir.Broadcast | ir.Reshape | ir.Permute):
            return None
        value = value.op.x
    return value


def as_scalar(build: ir.Builder, value: Value) -> Value | None:
    """A scalar equal to every element of `value`, if it is uniform."""
    if value.shape and isinstance(value.op, ir.Const):
        return build.const(value.op.value, value.dtype)
    return scalar_behind(value)
