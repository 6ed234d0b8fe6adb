"""Does an access move on to fresh memory in every trip of a loop?"""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis import polynomial
from tilewright.analysis.polynomial import Polynomial, Polynomials
from tilewright.ir import Value


def advances_by_whole_tiles(box: ir.BoxAccess, loop: ir.For, polynomials: Polynomials) -> bool:
    """True if each trip moves the box by at least its own length along its outermost axis.

    Rows of different trips could then overlap only if the rows of one tile did, and that has no specified result.
    """
    axes = [axis for axis, extent in enumerate(box.shape) if extent > 1]
    strides = [polynomials.of(each) if (each := box.strides[axis]) else {} for axis in axes]
    moved = _movement(box.pointer, loop, polynomials) if not box.pointer.shape and all(strides) else None
    if not moved or len(axes) > 2:
        return False
    for axis, stride in zip(axes, strides, strict=True):
        is_outermost = len(axes) == 1 or (stride != {(): 1} and {(): 1} in strides)
        if is_outermost and len(stride) == 1 and set(stride) == set(moved):
            (factors,) = stride
            return abs(moved[factors]) >= abs(stride[factors]) * box.shape[axis]
    return False


def _movement(pointer: Value, loop: ir.For, polynomials: Polynomials) -> Polynomial | None:
    """In elements, from one trip to the next, if that is always the same."""
    inside = {value for op in (loop, *loop.body.walk()) for block in op.blocks for value in block.defined()}
    steps = {loop.index: polynomials.of(loop.step)}
    for carried, following in zip(loop.carried, loop.body.yields, strict=True):
        step = polynomial.add(polynomials.of(following), polynomials.of(carried), -1)
        if inside.isdisjoint(factor for factors in step for factor in factors):
            steps[carried] = step
    offset: Polynomial = {}
    while pointer in inside and isinstance(pointer.op, ir.AddPtr | ir.Hint):
        if isinstance(pointer.op, ir.AddPtr):
            offset = polynomial.add(offset, polynomials.of(pointer.op.offset))
        pointer = pointer.op.operands[0]
    moved: Polynomial = {}
    for factors, coefficient in offset.items():
        varying = [factor for factor in factors if factor in inside]
        if len(varying) > 1 or (varying and varying[0] not in steps):
            return None
        if varying:
            others = {tuple(factor for factor in factors if factor not in inside): coefficient}
            moved = polynomial.add(moved, polynomial.multiply(others, steps[varying[0]]))
    return None if pointer in inside else moved
