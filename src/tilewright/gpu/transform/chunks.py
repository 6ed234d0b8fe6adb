"""Writes one pass over a long tile, as a loop over its chunks.

Chunks need not start where the tile does. If a row's address is not aligned, they start a few elements before it, so
that all but the first and last chunk use wide accesses without masks.

The first pass over a row keeps the chunks that fit in shared memory. Later passes read the others from the cache.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis import polynomial
from tilewright.analysis.axis_info import analyse_axes
from tilewright.analysis.identities import identity_of
from tilewright.analysis.polynomial import OffsetPolynomials, Polynomial
from tilewright.analysis.ranges import constant
from tilewright.gpu.ir.ops import SharedLoad, SharedStore
from tilewright.gpu.ir.storage import Buffer, View
from tilewright.gpu.layout.algebra import log2
from tilewright.gpu.layout.shared import WIDEST, swizzled
from tilewright.ir import Builder, Value

Sink = ir.Reduce | ir.BoxStore


class _Cut(NamedTuple):
    """Where the chunks of a pass lie."""

    early: Value  # how many elements before the tile the first one starts
    aligned: list[ir.BoxAccess]  # the accesses which that aligns
    stop: Value  # the end of the last one, counted from the start of the first

    @property
    def lead(self) -> Value | None:
        return self.aligned[0].pointer if self.aligned else None


class _Chunk(NamedTuple):
    cut: _Cut
    passed: Value  # the elements in the chunks before it
    start: Value  # the index of its first element
    at_edge: bool
    in_last_pass: bool


def longest_tile(kernel: ir.Kernel) -> Value | None:
    return max((result for op in kernel.walk() for result in op.results), key=lambda x: x.type.numel, default=None)


def _cut(shape: ir.Shape, extent: int, length: int) -> ir.Shape:
    return tuple(length if each == extent else each for each in shape)


def cut_down(op: ir.Op, extent: int, length: int) -> None:
    """Makes the op's long axis shorter."""
    if isinstance(op, ir.Broadcast | ir.Reshape | ir.InlineAsm):
        op.shape = _cut(op.shape, extent, length)
    elif isinstance(op, ir.Const | ir.ExternCall):
        op.type = ir.Type(op.type.element, _cut(op.type.shape, extent, length))
    for result in op.results:
        result.type = ir.Type(result.element, _cut(result.shape, extent, length))


def narrow_box(
    build: Builder, box: ir.BoxAccess, axis: int, start: Value, length: int, is_inside: bool = False
) -> None:
    """Leaves `length` elements from `start` on. Unless they are known to be inside its bounds, it keeps those."""
    if stride := box.strides[axis]:
        distance = build.binary("mul", build.cast(start, ir.i64), stride)
        box.pointer = build(ir.AddPtr(box.pointer, build.broadcast(distance, box.pointer.shape)))

    def moved(bounds: tuple[Value | None, ...]) -> tuple[Value | None, ...]:
        bound = None if is_inside else bounds[axis]
        if bound:
            bound = build.binary("min", build.binary("max", build.binary("sub", bound, start), 0), length)
        return (*bounds[:axis], bound, *bounds[axis + 1 :])

    box.lower, box.upper, box.shape = moved(box.lower), moved(box.upper), ir.with_extent(box.shape, axis, length)


class Chunker:
    def __init__(self, kernel: ir.Kernel, extent: int, length: int) -> None:
        self.extent, self.length = extent, length  # of the long axis, and of a chunk
        self.params, self.axis_info = kernel.params, analyse_axes(kernel)
        self.polynomials = OffsetPolynomials(self.axis_info.ranges)
        self.kept: dict[ir.BoxLoad, View] = {}
        self.filled: dict[ir.Op, _Cut] = {}  # by the pass that kept them

    def is_row(self, box: ir.BoxAccess) -> bool:
        return not box.pointer.shape and math.prod(box.shape) == self.extent and 1 in map(constant, box.strides)

    def cut_to(self, length: int, shape: ir.Shape) -> ir.Shape:
        return _cut(shape, self.extent, length)

    def keep(self, loads: list[ir.BoxLoad], room: int) -> None:
        layouts = {
            row: swizzled(self.cut_to(self.length, row.shape), row.result.element.size, row.shape.index(self.extent))
            for row in filter(self.is_row, loads)
        }
        slot_bytes = sum(layout.size for layout in layouts.values())
        if layouts and (depth := min(room // slot_bytes, self.extent // self.length + 1)):
            self.kept = {row: View(Buffer(layout.size, depth), layout) for row, layout in layouts.items()}

    def write_pass(self, build: Builder, ops: list[ir.Op], is_last: bool) -> dict[Value, Value]:
        """`ops` end with some reductions or a store. Gives the new value of each reduction."""
        reductions = [op for op in ops if isinstance(op, ir.Reduce)]
        accesses = [op for op in ops if isinstance(op, ir.BoxAccess)]
        early, aligned = self.misalignment(build, accesses)
        cut = _Cut(early, aligned, build.binary("add", self.end_of_work(build, ops), early))
        first, end = build.const(0, ir.i32), build.const(self.extent, ir.i32)
        for box in accesses:
            lower, upper = (bounds[box.shape.index(self.extent)] for bounds in (box.lower, box.upper))
            first, end = build.binary("max", first, lower or first), build.binary("min", end, upper or end)
        inits = [_identity(build, op, self.cut_to(self.length, op.inputs[0].shape)) for op in reductions]
        with build.inside(ir.Block([Value(ir.Type(ir.i32)), *(Value(init.type) for init in inits)])) as body:
            passed, *sums = body.args
            start = build.binary("sub", passed, early)
            past = build.binary("add", start, self.length)
            inside = build.binary("and", build.compare("ge", start, first), build.compare("le", past, end))
            sides = [ir.Block(), ir.Block()]
            for side, at_edge in zip(sides, (False, True), strict=True):
                with build.inside(side):
                    side.yields = self.one_chunk(build, ops, _Chunk(cut, passed, start, at_edge, is_last), sums)
            body.yields = list(build.emit(ir.If(inside, *sides)).results)
        bounds = build.const(0, ir.i32), cut.stop, build.const(self.length, ir.i32)
        loop = build.emit(ir.For(*bounds, tuple(inits), body, independent=True))
        self.filled = {op: cut for op in ops if op in self.kept} | self.filled
        return {
            op.result: build(ir.Reduce((partial,), op.axis, op.combine, span=op.span))
            for op, partial in zip(reductions, loop.results, strict=True)
        }

    # ---- Where a pass starts and ends

    def misalignment(self, build: Builder, accesses: list[ir.BoxAccess]) -> tuple[Value, list[ir.BoxAccess]]:
        rows = list(filter(self.is_row, accesses))
        lead = next((box for box in rows if self.axis_info.divisor(box.pointer) < WIDEST <= self.length), None)
        if lead is None:
            return build.const(0, ir.i32), []
        unit, offset = lead.pointer.pointee.size, self.offset(lead.pointer)
        address = build.cast(build(ir.Bitcast(lead.pointer, ir.i64)), ir.i32)
        early = build.binary("shr", build.binary("and", address, WIDEST - 1), log2(unit))
        return early, [box for box in rows if box.pointer.pointee.size == unit and self.offset(box.pointer) == offset]

    def offset(self, pointer: Value) -> Polynomial:
        """In elements, from some aligned address."""
        if self.axis_info.divisor(pointer) >= WIDEST:
            return {}
        if isinstance(pointer.op, ir.AddPtr):
            return polynomial.add(self.offset(pointer.op.pointer), self.polynomials.of(pointer.op.offset))
        return {(pointer,): 1}

    def end_of_work(self, build: Builder, ops: list[ir.Op]) -> Value:
        """Past the loads' bounds all elements may be alike. One of them then does for all, unless they add up."""
        whole = build.const(self.extent, ir.i32)
        ends = [op.upper[op.shape.index(self.extent)] for op in ops if isinstance(op, ir.BoxAccess)]
        if isinstance(ops[-1], ir.BoxStore):
            return ends[-1] or whole
        tiles = [x for op in ops for x in op.operands if self.extent in x.shape]
        if not ends or None in ends or any(isinstance(x.op, ir.Arange) or x.type.numel > self.extent for x in tiles):
            return whole
        dead: dict[Value, Value] = {}
        is_idle = build.const(1, ir.i1)
        for op in ops:
            if isinstance(op, ir.BoxLoad):
                fill = dead.get(op.other, op.other) if op.other else build.const(0, op.result.dtype)
                dead[op.result] = build.broadcast(fill, self.cut_to(1, op.shape))
            elif not isinstance(op, ir.Reduce):
                dead[op.result] = self.shortened(build, op.clone(dead), 1)
            elif op.simple_fn in ("add", "mul", "xor"):
                element = build.reshape(dead[op.inputs[0]], ())
                is_idle = build.binary("and", is_idle, build.compare("eq", element, _identity(build, op, ())))
        end = functools.reduce(functools.partial(build.binary, "max"), filter(None, ends))
        return build.select(is_idle, build.binary("min", build.binary("add", end, 1), whole), whole)

    # ---- One chunk

    def one_chunk(self, build: Builder, ops: list[ir.Op], chunk: _Chunk, sums: list[Value]) -> list[Value]:
        pieces: dict[Value, Value] = {}
        following: list[Value] = []
        indices = build.binary("add", build(ir.Arange(self.length)), build.broadcast(chunk.start, (self.length,)))
        for original in ops:
            op = original.clone(pieces)
            if isinstance(op, ir.Reduce):
                x, shape = op.inputs[0], op.inputs[0].shape
                if chunk.at_edge:
                    real = build.compare("lt", build.cast(indices, ir.u32), self.extent)
                    real = build.reshape(real, ir.with_extent((1,) * len(shape), op.axis, self.length))
                    x = build.select(real, x, _identity(build, op, shape))
                following.append(build.binary(op.simple_fn or "", sums[len(following)], x))
            elif isinstance(op, ir.BoxLoad | ir.BoxStore):
                self.move_box(build, op, chunk, original in chunk.cut.aligned)
                loaded = (
                    [self.load_kept(build, original, op, chunk)] if original in self.kept else build.emit(op).results
                )
                pieces.update(zip(original.results, loaded, strict=True))
            else:
                pieces[original.result] = (
                    indices if isinstance(op, ir.Arange) else self.shortened(build, op, self.length)
                )
        return following

    def shortened(self, build: Builder, op: ir.Op, length: int) -> Value:
        cut_down(op, self.extent, length)
        return op.x if isinstance(op, ir.Hint) else build(op)

    def move_box(self, build: Builder, box: ir.BoxLoad | ir.BoxStore, chunk: _Chunk, is_aligned: bool) -> None:
        # The last pass leaves the cache to rows that are still in use, and to what every program reads.
        if chunk.in_last_pass and not (box.evict or box.cache or box.pointer in self.params):
            box.cache = "cs"
        axis = box.shape.index(self.extent)

        def explicit(bounds: tuple[Value | None, ...], end: int) -> tuple[Value | None, ...]:
            return (*bounds[:axis], bounds[axis] or build.const(end, ir.i32), *bounds[axis + 1 :])

        box.lower, box.upper = explicit(box.lower, 0), explicit(box.upper, self.extent)  # a chunk may pass both ends
        narrow_box(build, box, axis, chunk.start, self.length, is_inside=not chunk.at_edge)
        if is_aligned:
            box.pointer = build(ir.Hint(box.pointer, "multiple_of", (WIDEST,)))

    def load_kept(self, build: Builder, original: ir.BoxLoad, load: ir.Op, chunk: _Chunk) -> Value:
        view, filled, then, otherwise = self.kept[original], self.filled.get(original), ir.Block(), ir.Block()
        slot = build.binary("shr", chunk.passed, log2(self.length))
        fits = build.compare("lt", slot, view.buffer.depth)
        if filled is None:
            tile = build(load)
            with build.inside(then):
                build.emit(SharedStore(tile, view, slot))
            build.emit(ir.If(fits, then, otherwise))
            return tile
        if filled.lead is not chunk.cut.lead:  # its chunks were cut elsewhere
            return build(load)
        for side, op in ((then, SharedLoad(slot, view, original.result.dtype)), (otherwise, load)):
            with build.inside(side):
                side.yields = [build(op)]
        return build(ir.If(build.binary("and", fits, build.compare("lt", chunk.passed, filled.stop)), then, otherwise))


def _identity(build: Builder, op: ir.Reduce, shape: ir.Shape) -> Value:
    number = identity_of(op)
    assert number is not None
    return build.broadcast(build.const(number, op.result.dtype), shape)
