"""Positions along one axis of a tile, for all the lanes of a vector at once.

The usual position is a run-time scalar plus a constant per lane: `j + (0, 1, ..., 7)` on the axis that a loop sweeps,
and `i + (0,)` along the others. Slices, reshapes and transposes keep that form, so that an access can be seen to be
contiguous, or a shuffle of something contiguous. Only where they cannot does the position become a run-time vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import Shape
from tilewright.llvm.emitter import Reg, lanes_of
from tilewright.targets.cpu.vectors import VectorEmitter


class Index(NamedTuple):
    """`base + offsets[lane]`. A single offset holds for every lane."""

    base: Reg  # i64
    offsets: tuple[int, ...] = (0,)
    multiple: int = 1  # divides `base`; 0 if that is zero

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        return self.base.ref, self.offsets

    @property
    def is_uniform(self) -> bool:
        return len(self.offsets) == 1 and not lanes_of(self.base.type)

    @property
    def is_constant(self) -> bool:
        return self.base.number == 0

    @property
    def first(self) -> Index:
        """That of lane 0, if `base` is a scalar."""
        return Index(self.base, self.offsets[:1], self.multiple)

    def shifted(self, amount: int) -> Index:
        return Index(self.base, tuple([offset + amount for offset in self.offsets]), self.multiple)

    def times(self, factor: int) -> Index:
        return at(self.base * factor, [offset * factor for offset in self.offsets], self.multiple * abs(factor))

    def plus(self, other: Index, out: VectorEmitter) -> Index:
        a, b = out.matched(self.base, other.base)
        return at(a + b, add_offsets(self.offsets, other.offsets), math.gcd(self.multiple, other.multiple))

    def value(self, out: VectorEmitter, bits: int = 64) -> Reg:
        base = out.resize(self.base, bits)
        if len(self.offsets) == 1:
            return base + self.offsets[0]
        offsets = out.numbers(f"i{bits}", self.offsets)
        return offsets if self.is_constant else out.splat(base, len(self.offsets)) + offsets

    def divided(self, divisor: int, out: VectorEmitter) -> tuple[Index, Index]:
        """The quotient and the remainder."""
        group = math.gcd(self.multiple, divisor)
        quotients, remainders = zip(*[divmod(offset, divisor) for offset in self.offsets], strict=True)
        least, start = min(quotients), min(remainders) // group * group
        if lanes_of(self.base.type) or max(remainders) >= start + group:  # where the lanes carry depends on the base
            whole = self.value(out, 32)
            quotient, remainder = (out.resize(out.arith(opcode, whole, divisor), 64) for opcode in ("udiv", "urem"))
            return Index(quotient), Index(remainder)
        if self.is_constant:
            return at(self.base, quotients), at(self.base, remainders)
        base = self.base + (least * divisor + start)
        quotient, steps = out.arith("udiv", base, divisor), [q - least for q in quotients]
        if group == divisor:
            return at(quotient, steps, math.gcd(self.multiple // divisor, least)), at(out.i64(0), remainders)
        return at(quotient, steps), at(out.arith("urem", base, divisor), [r - start for r in remainders], group)


Place = tuple[Index, ...]  # one index per axis


def at(base: Reg, offsets: Sequence[int] = (0,), multiple: int = 1) -> Index:
    """An index in its plainest form."""
    if base.number is not None:
        number = base.number
        base, offsets, multiple = base.out.const("i64", 0), [offset + number for offset in offsets], 0
    return Index(base, tuple(offsets) if min(offsets) < max(offsets) else (offsets[0],), multiple)


def add_offsets(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [a[lane % len(a)] + b[lane % len(b)] for lane in range(max(len(a), len(b)))]


def counts_up(offsets: Sequence[int]) -> bool:
    return all(offset == offsets[0] + lane for lane, offset in enumerate(offsets))


def moved(place: Place, axis: int, index: Index) -> Place:
    return (*place[:axis], index, *place[axis + 1 :])


def lane_count(place: Place) -> int:
    return max(len(index.offsets) for index in place)


def lane_axis(place: Place) -> int | None:
    """The axis along which the lanes count up, if they differ along no other."""
    axes = [axis for axis, index in enumerate(place) if not index.is_uniform]
    if len(axes) != 1 or lanes_of(place[axes[0]].base.type) or not counts_up(place[axes[0]].offsets):
        return None
    return axes[0]


def stretched(place: Place, shape: Shape, out: VectorEmitter) -> Place:
    """Where a value of `shape` that is broadcast holds the element at `place`."""
    return tuple([index if extent > 1 else at(out.i64(0)) for index, extent in zip(place, shape, strict=False)])


def flattened(place: Place, shape: Shape, out: VectorEmitter) -> Index:
    flat = at(out.i64(0))
    for axis, index in enumerate(place):
        flat = flat.plus(index.times(math.prod(shape[axis + 1 :])), out)
    return flat


def reshaped(place: Place, shape: Shape, source: Shape, out: VectorEmitter) -> Place:
    """Where a tile of shape `source` holds the element at `place` of its reshaping."""
    found = [at(out.i64(0))] * len(source)
    axes, source_axes = ([axis for axis, extent in enumerate(extents) if extent > 1] for extents in (shape, source))
    while axes:
        group, source_group = [axes.pop(0)], [source_axes.pop(0)]
        while excess := math.prod(shape[a] for a in group) - math.prod(source[a] for a in source_group):
            if excess < 0:
                group.append(axes.pop(0))
            else:
                source_group.append(source_axes.pop(0))
        rest = flattened(tuple(place[axis] for axis in group), tuple(shape[axis] for axis in group), out)
        for axis in reversed(source_group[1:]):
            rest, found[axis] = rest.divided(source[axis], out)
        found[source_group[0]] = rest
    return tuple(found)
