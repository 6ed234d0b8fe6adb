"""How integers and pointers move from one iteration of a loop to the next."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.polynomial import Polynomial, Polynomials, add, multiply
from tilewright.analysis.ranges import Ranges
from tilewright.ir import Value


def most_iterations(loop: ir.For, ranges: Ranges) -> float:
    """Of a loop that counts up."""
    step = ranges.of(loop.step)[0]
    if step <= 0:
        return math.inf
    return max(math.ceil((ranges.of(loop.stop)[1] - ranges.of(loop.start)[0]) / step), 0)


class Progression(NamedTuple):
    """In terms of values from outside the loop."""

    first: Polynomial
    step: Polynomial


class Iterations:
    def __init__(self, loop: ir.For, polynomials: Polynomials) -> None:
        self.loop, self.polynomials = loop, polynomials
        self.inside = {value for op in (loop, *loop.body.walk()) for block in op.blocks for value in block.defined()}

    def of(self, value: Value) -> Progression | None:
        """None unless every iteration adds the same."""
        first: Polynomial = {}
        step: Polynomial = {}
        for factors, coefficient in self.polynomials.of(value).items():
            moving = [factor for factor in factors if factor in self.inside]
            scale = {tuple(factor for factor in factors if factor not in self.inside): coefficient}
            if not moving:
                first = add(first, scale)
            elif len(moving) == 1 and (counter := self._of_counter(moving[0])):
                first = add(first, multiply(scale, counter.first))
                step = add(step, multiply(scale, counter.step))
            else:
                return None
        return Progression(first, step)

    def of_pointer(self, pointer: Value) -> tuple[Value, Progression] | None:
        """A pointer from outside the loop, and the offset from that in elements."""
        offset = Progression({}, {})
        while pointer in self.inside:
            if isinstance(pointer.op, ir.Hint):
                pointer = pointer.op.x
            elif isinstance(pointer.op, ir.AddPtr) and (part := self.of(pointer.op.offset)):
                pointer = pointer.op.pointer
                offset = Progression(add(offset.first, part.first), add(offset.step, part.step))
            else:
                return None
        return pointer, offset

    def _of_counter(self, value: Value) -> Progression | None:
        loop, of = self.loop, self.polynomials.of
        if value is loop.index:
            return Progression(of(loop.start), of(loop.step))
        if value not in loop.carried:
            return None
        slot = loop.carried.index(value)
        step = self.polynomials.difference(loop.body.yields[slot], value)
        is_steady = self.inside.isdisjoint(factor for factors in step for factor in factors)
        return Progression(of(loop.inits[slot]), step) if is_steady else None
