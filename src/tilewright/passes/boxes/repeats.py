"""Loads each element once where a tile's addresses repeat, and repeats it in registers.

Packed weights and their scales are addressed as `k // 2` and `k // 128`. Only every second or 128th index is kept, and
the address is computed again for those: `(2 * j) // 2` is `j`, so the load is a box after all.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright import ir
from tilewright.analysis.axis_info import padded
from tilewright.analysis.sources import dot_inputs
from tilewright.analysis.views import is_uniform, source_axes
from tilewright.ir import Builder, Value
from tilewright.passes.rewriter import Rewriter

_DEEPEST = 64  # of an address's ops, beyond which its elements are picked rather than computed again


def load_repeats_once(kernel: ir.Kernel) -> bool:
    """Tells whether there were any."""
    if not any(isinstance(op, ir.Dot) for op in kernel.walk()):
        return False
    rewriter, changed = Rewriter(kernel), False
    beside_dots = [
        op for dot in rewriter.ops(ir.Dot) if rewriter.loops_around(dot) for op in rewriter.block_of(dot).ops
    ]
    wanted = dot_inputs(kernel).union(beside_dots)
    for load in rewriter.ops(ir.Load):
        shape = load.pointer.shape
        if load not in wanted or load.volatile or not shape or shape != tuple(map(padded, shape)):
            continue
        operands = [x for x in load.operands if not is_uniform(x)]
        repeats = [
            min([n, *(rewriter.axis_info.along(x, axis).constancy for x in operands)]) for axis, n in enumerate(shape)
        ]
        if max(repeats) > 1:
            _load_once(rewriter, load, repeats)
            kernel.remark(load, "load", f"each element is wanted {math.prod(repeats)} times, and loaded once")
            changed = True
    return changed


def _load_once(rewriter: Rewriter, load: ir.Load, repeats: list[int]) -> None:
    with rewriter.replacing(load) as build:
        thinned = load.clone({})
        for axis, times in enumerate(repeats):
            thinned.map_operands(_Thinner(build, times).along(axis))
        if thinned.pointer.type.numel == 1:  # such as the number of a page, which then is part of a box's base
            thinned.map_operands(lambda x: build.reshape(x, ()))
        tile = build(thinned)
        for axis, times in enumerate(repeats if tile.shape else ()):
            before, kept, after = tile.shape[:axis], tile.shape[axis], tile.shape[axis + 1 :]
            if kept > 1:
                tile = build.broadcast(build.reshape(tile, (*before, kept, 1, *after)), (*before, kept, times, *after))
                tile = build.reshape(tile, (*before, kept * times, *after))
        rewriter.replace_uses(load.result, build.broadcast(tile, load.result.shape))


class _Thinner:
    """Computes every so many elements of a tile."""

    def __init__(self, build: Builder, step: int) -> None:
        self.build, self.step = build, step
        self.known: dict[tuple[Value, int], Value] = {}

    def along(self, axis: int, depth: int = 0) -> Callable[[Value], Value]:
        return lambda value: self.thinned(value, axis, depth)

    def thinned(self, value: Value, axis: int, depth: int) -> Value:
        if self.step == 1 or not value.shape or value.shape[axis] == 1:
            return value
        if (value, axis) not in self.known:
            self.known[value, axis] = self.computed(value, axis, depth + 1)
        return self.known[value, axis]

    def computed(self, value: Value, axis: int, depth: int) -> Value:
        build, op, length = self.build, value.op, value.shape[axis] // self.step
        shape = ir.with_extent(value.shape, axis, length)
        if isinstance(op, ir.Const):
            return build.const(op.value, value.dtype, shape)
        if isinstance(op, ir.Arange):
            return build.binary("mul", build(ir.Arange(length)), self.step)
        if isinstance(op, ir.Hint):
            return self.thinned(op.x, axis, depth)
        if depth < _DEEPEST and op is not None and (axes := source_axes(op)) is not None:
            source = axes[axis]
            x = op.operands[0] if source is None else self.thinned(op.operands[0], source, depth)
            if isinstance(op, ir.Permute):
                return build(ir.Permute(x, op.order))
            return build.broadcast(x, shape) if isinstance(op, ir.Broadcast) else build.reshape(x, shape)
        if depth < _DEEPEST and isinstance(op, ir.Elementwise) and not isinstance(op, ir.InlineAsm | ir.ExternCall):
            copy = op.clone({})
            copy.map_operands(self.along(axis, depth))
            return build(copy)
        return build(ir.Slice(value, axis, 0, length, self.step))
