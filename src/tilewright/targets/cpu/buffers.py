"""Tiles that are held in memory, in the scratch space that each thread gets from the heap."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from tilewright.ir import Element, Shape, Type
from tilewright.llvm.emitter import Reg
from tilewright.targets.cpu.machine import CACHE_LINE


class Layout(NamedTuple):
    """Dense, with `axis` innermost and the other axes in order.

    With a `panel`, the last axis is cut into pieces of that width, each with all its rows together: what `dot` reads.
    """

    axis: int
    panel: int = 0


def last_long_axis(shape: Shape) -> int:
    return max([axis for axis, extent in enumerate(shape) if extent > 1], default=len(shape) - 1)


def loop_order(shape: Shape, axis: int) -> list[int]:
    return [*(other for other in range(len(shape)) if other != axis), axis]


@dataclasses.dataclass(eq=False)
class Buffer:
    element: Element
    shape: Shape
    layout: Layout
    offset: int = 0
    padding: tuple[Reg, Reg] | None = None  # from the first along the innermost axis, every element is the second
    least_exponent: Reg | None = None  # of packed bf16: the least biased one, zeros apart

    @property
    def stored_shape(self) -> Shape:
        panel = self.layout.panel
        if not panel:
            return self.shape
        # An odd number of rows spreads the panels over the cache's sets.
        return (*self.shape[:-2], self.shape[-2] | 1, -(-self.shape[-1] // panel) * panel)

    @property
    def size(self) -> int:
        return -(-math.prod(self.stored_shape) * self.element.size // CACHE_LINE) * CACHE_LINE

    @property
    def strides(self) -> list[int]:
        """In elements. Those of the last two axes of a panelled buffer hold within a panel."""
        strides, stride = [0] * len(self.shape), 1
        for axis in reversed(loop_order(self.shape, self.layout.axis)):
            strides[axis], stride = stride, stride * self.stored_shape[axis]
        if self.layout.panel:
            strides[-2] = self.layout.panel
        return strides

    @property
    def is_row_major(self) -> bool:
        return self.layout == Layout(last_long_axis(self.shape))


class Scratch:
    """First fit, so that a kernel keeps reusing the same few cache lines."""

    def __init__(self) -> None:
        self.size = 0
        self._used: list[Buffer] = []  # by offset

    def allocate(self, type: Type, layout: Layout) -> Buffer:
        buffer, position = Buffer(type.element, type.shape, layout), 0
        for used in self._used:
            if buffer.offset + buffer.size <= used.offset:
                break
            # The gap keeps buffers from being a multiple of 4 KiB apart, where loads wait for unrelated stores.
            buffer.offset, position = used.offset + used.size + (CACHE_LINE if used.size >= 4096 else 0), position + 1
        self._used.insert(position, buffer)
        self.size = max(self.size, buffer.offset + buffer.size)
        return buffer

    def release(self, buffer: Buffer) -> None:
        self._used.remove(buffer)
