"""Runs tiles that are too long for registers in chunks.

Each reduction along the long axis, and each store, becomes a loop over chunks that computes its input afresh. A softmax
thus makes three passes over its row, and nothing is spilled. The first pass keeps the chunks that fit in shared memory,
and the others are read again from the cache.

Chunks need not start where the tile does. If a row's address is not aligned, they start a few elements before it, so
that all but the first and last chunk use wide accesses without masks.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis import polynomial
from tilewright.analysis.effects import Aliasing
from tilewright.analysis.polynomial import Polynomial, Polynomials
from tilewright.analysis.ranges import constant
from tilewright.analysis.runs import analyse_runs
from tilewright.gpu.ops import Buffer, SharedLoad, SharedStore, Touch, View
from tilewright.gpu.scratch import neutral_element
from tilewright.gpu.shared_layout import WIDEST, panels
from tilewright.ir import Builder, Effect, Value

Sink = ir.Reduce | ir.BoxStore

# Measured on Hopper. With more blocks, the rows that are in progress push one another out of the cache.
STREAMING_THREADS, STREAMING_BLOCKS = 512, 2
CHUNK_ELEMENTS = 16 * STREAMING_THREADS


def stream_long_tiles(kernel: ir.Kernel, room: int) -> bool:
    """Chunks the longest axis of the largest tile, if everything that has that axis allows it."""
    tiles = [result for op in kernel.walk() for result in op.results if result.shape]
    largest = max(tiles, key=lambda tile: tile.type.numel)
    extent = max(largest.shape)
    chunk = 1 << max(CHUNK_ELEMENTS * extent // largest.type.numel, 1).bit_length() - 1
    streamer = _Streamer(kernel, extent, chunk)
    if reason := streamer.obstacle(kernel.body) if chunk > 1 else "its other axes are too long as well":
        kernel.remark(largest.op, "registers", f"{largest.type} is held whole, not in chunks: {reason}", declined=True)
        return False
    streamer.choose_kept(room)
    streamer.rewrite(kernel.body)
    kernel.remark(largest.op, "registers", f"{largest.type} is too long for registers, and runs in chunks of {chunk}")
    return True


class _Chunk(NamedTuple):
    start: Value  # its first index, which is negative if it starts early
    slot: Value
    aligned: list[ir.BoxAccess]
    lead: Value | None  # the pointer that decides how early
    at_edge: bool


class _Streamer:
    def __init__(self, kernel: ir.Kernel, extent: int, chunk: int) -> None:
        self.extent, self.chunk = extent, chunk
        self.aliasing, self.runs, self.polynomials = Aliasing(kernel), analyse_runs(kernel), Polynomials()
        self.position = {op: at for at, op in enumerate(kernel.walk())}
        self.effectful = [op for op in self.position if op.effects & (Effect.WRITE | Effect.ORDER)]
        self.params = kernel.params
        self.renamed: dict[Value, Value] = {}
        self.kept: dict[ir.Op, View] = {}  # for the loads that several passes need
        self.filled: dict[ir.Op, Value | None] = {}  # those that a pass has kept, with the pointer that it aligned

    def is_long(self, value: Value) -> bool:
        return self.extent in value.shape

    def is_sink(self, op: ir.Op) -> bool:
        return isinstance(op, ir.Reduce | ir.BoxStore) and any(map(self.is_long, op.operands))

    def is_row(self, box: ir.BoxAccess) -> bool:
        return not box.pointer.shape and math.prod(box.shape) == self.extent and 1 in map(constant, box.strides)

    def cone(self, sinks: list[Sink]) -> list[ir.Op]:
        """The ops on long tiles that the sinks need, in order."""
        pending, found = [x for sink in sinks for x in sink.operands], set()
        while pending:
            value = pending.pop()
            if self.is_long(value) and value.op and value.op not in found:
                found.add(value.op)
                pending += value.op.operands
        return sorted(found, key=self.position.__getitem__)

    def obstacle(self, block: ir.Block) -> str | None:
        for op in block.ops:
            if reason := next(filter(None, map(self.obstacle, op.blocks)), None):
                return reason
            values = [x for x in (*op.operands, *op.results) if self.is_long(x)]
            if values and (not self.can_chunk(op) or any(x.shape.count(self.extent) > 1 for x in values)):
                return f"the {op.mnemonic} needs all of it"
            if isinstance(op, Sink) and values:
                for load in self.cone([op]):
                    if isinstance(load, ir.BoxLoad) and not (load in block.ops and self.can_repeat(load, op)):
                        return "it may be overwritten before it is read again"
        return None

    def can_chunk(self, op: ir.Op) -> bool:
        if isinstance(op, ir.Reduce):
            return not self.is_long(op.result) and neutral_element(op.simple_fn, op.inputs[0].element) is not None
        if isinstance(op, ir.Reshape):
            return op.keeps_axes
        plain = ir.Const | ir.Arange | ir.Broadcast | ir.Permute | ir.Elementwise | ir.BoxAccess
        return (
            isinstance(op, plain) and not isinstance(op, ir.InlineAsm | ir.ExternCall) and not op.effects & Effect.ORDER
        )

    def can_repeat(self, load: ir.BoxLoad, sink: Sink) -> bool:
        for op in self.effectful:
            if self.position[load] < self.position[op] <= self.position[sink] and self.aliasing.may_alias(op, load):
                in_place = (
                    op is sink
                    and isinstance(op, ir.BoxStore)
                    and not op.pointer.shape
                    and 1 in map(constant, op.strides)
                )
                if not (
                    in_place
                    and isinstance(op, ir.BoxStore)
                    and (op.pointer, op.strides) == (load.pointer, load.strides)
                ):
                    return False
        return True

    def choose_kept(self, room: int) -> None:
        sinks = [op for op in self.position if isinstance(op, Sink) and self.is_sink(op)]
        needs = Counter(op for sink in sinks for op in self.cone([sink]) if isinstance(op, ir.BoxLoad))
        rows = [load for load, count in needs.items() if count > 1 and self.is_row(load)]
        layouts = [panels(self.short(x.shape), x.result.element.size, x.shape.index(self.extent)) for x in rows]
        depth = min(room // max(sum(layout.size for layout in layouts), 1), self.extent // self.chunk + 1)
        if depth:
            self.kept = {x: View(Buffer(layout.size, depth), layout) for x, layout in zip(rows, layouts, strict=True)}

    def rewrite(self, block: ir.Block) -> None:
        build, ops, block.ops = Builder(block), block.ops, []
        waiting: list[Sink] = []  # reductions that can share one pass
        for op in ops:
            if (
                op.effects & ~Effect.READ
                or op.blocks
                and not self.is_sink(op)
                or any(x.op in waiting for x in op.operands)
            ):
                self.one_pass(build, waiting)
            op.substitute(self.renamed)
            if isinstance(op, Sink) and self.is_sink(op):
                waiting.append(op)
                if isinstance(op, ir.BoxStore):
                    self.one_pass(build, waiting)
            elif isinstance(op, ir.BoxLoad) and self.is_row(op) and not (op.mask or any(op.lower)):
                count = op.upper[op.shape.index(self.extent)] or build.const(self.extent, ir.i32)
                if sum(map(bool, op.upper)) == bool(op.upper[op.shape.index(self.extent)]):
                    build.emit(Touch(op.pointer, count, span=op.span))
            elif not any(map(self.is_long, op.results)):
                for inner in op.blocks:
                    self.rewrite(inner)
                block.ops.append(op)
        self.one_pass(build, waiting)
        block.yields = [self.renamed.get(value, value) for value in block.yields]

    # ---- One pass over the chunks

    def short(self, shape: ir.Shape) -> ir.Shape:
        return tuple(self.chunk if extent == self.extent else extent for extent in shape)

    def one_pass(self, build: Builder, sinks: list[Sink]) -> None:
        if not sinks:
            return
        build.span, ops = sinks[0].span, [*self.cone(sinks), *sinks]
        reductions = [sink for sink in sinks if isinstance(sink, ir.Reduce)]
        accesses = [op for op in ops if isinstance(op, ir.BoxAccess)]
        early, aligned = self.misalignment(build, accesses)
        lead = aligned[0].pointer if aligned else None
        first, end = build.const(0, ir.i32), build.const(self.extent, ir.i32)
        stop = end
        for box in accesses:
            lower, upper = (bounds[box.shape.index(self.extent)] for bounds in (box.lower, box.upper))
            first, end = build.binary("max", first, lower or first), build.binary("min", end, upper or end)
            stop = upper if upper and isinstance(box, ir.BoxStore) else stop
        inits = [build.broadcast(self.neutral(build, op), self.short(op.inputs[0].shape)) for op in reductions]
        with build.inside(ir.Block([Value(ir.Type(ir.i32)), *(Value(init.type) for init in inits)])) as body:
            start = build.binary("sub", body.args[0], early)
            past = build.binary("add", start, self.chunk)
            inside = build.binary("and", build.compare("ge", start, first), build.compare("le", past, end))
            slot = build.binary("shr", body.args[0], self.chunk.bit_length() - 1)
            sides = [ir.Block(), ir.Block()]
            for side, at_edge in zip(sides, (False, True), strict=True):
                with build.inside(side):
                    side.yields = self.one_chunk(build, ops, _Chunk(start, slot, aligned, lead, at_edge), body.args[1:])
            body.yields = list(build.emit(ir.If(inside, *sides)).results)
        bounds = build.const(0, ir.i32), build.binary("add", stop, early), build.const(self.chunk, ir.i32)
        loop = build.emit(ir.For(*bounds, tuple(inits), body, independent=True))
        for op, partial in zip(reductions, loop.results, strict=True):
            self.renamed[op.result] = build(ir.Reduce((partial,), op.axis, op.combine, span=op.span))
        if len(reductions) == len(sinks):  # a pass that stores may stop early
            self.filled = dict.fromkeys(self.kept.keys() & ops, lead) | self.filled
        sinks.clear()

    @staticmethod
    def neutral(build: Builder, op: ir.Reduce) -> Value:
        number = neutral_element(op.simple_fn, op.result.element)
        assert number is not None
        return build.const(number, op.result.dtype)

    def misalignment(self, build: Builder, accesses: list[ir.BoxAccess]) -> tuple[Value, list[ir.BoxAccess]]:
        """How many elements early the chunks start, and the accesses which that aligns."""
        rows = list(filter(self.is_row, accesses))
        lead = next((box for box in rows if self.runs.divisor(box.pointer) < WIDEST <= self.chunk), None)
        if lead is None:
            return build.const(0, ir.i32), []
        unit = lead.pointer.pointee.size
        address = build.cast(build(ir.Bitcast(lead.pointer, ir.i64)), ir.i32)
        early = build.binary("shr", build.binary("and", address, WIDEST - 1), unit.bit_length() - 1)
        same = [
            box
            for box in rows
            if box.pointer.pointee.size == unit and self.offset(box.pointer) == self.offset(lead.pointer)
        ]
        return early, same

    def offset(self, pointer: Value) -> Polynomial:
        """In elements, from some aligned address."""
        if self.runs.divisor(pointer) >= WIDEST:
            return {}
        if isinstance(pointer.op, ir.AddPtr):
            return polynomial.add(self.offset(pointer.op.pointer), self.polynomials.of(pointer.op.offset))
        return {(pointer,): 1}

    def one_chunk(self, build: Builder, ops: list[ir.Op], chunk: _Chunk, sums: list[Value]) -> list[Value]:
        start, _, aligned, _, at_edge = chunk
        chunks: dict[Value, Value] = {}
        following: list[Value] = []
        indices = build.binary("add", build(ir.Arange(self.chunk)), build.broadcast(start, (self.chunk,)))
        for original in ops:
            op = original.clone(chunks)
            if isinstance(op, ir.Reduce):
                x, shape = op.inputs[0], op.inputs[0].shape
                if at_edge:
                    real = build.compare("lt", build.cast(indices, ir.u32), self.extent)
                    real = build.reshape(real, ir.with_extent((1,) * len(shape), op.axis, self.chunk))
                    x = build.select(real, x, build.broadcast(self.neutral(build, op), shape))
                following.append(build.binary(op.simple_fn or "", sums[len(following)], x))
                continue
            if isinstance(op, ir.Arange | ir.Hint):
                chunks[original.result] = op.x if isinstance(op, ir.Hint) else indices
                continue
            if isinstance(op, ir.BoxAccess):
                self.move_box(build, op, start, original in aligned, at_edge)
            # The last pass leaves the cache to rows that are still in use, and to what every program reads.
            if isinstance(op, ir.BoxLoad | ir.BoxStore) and ops[-1] is self.effectful[-1] and not op.evict:
                op.cache = op.cache or ("" if original.operands[0] in self.params else "cs")
            if isinstance(op, ir.Broadcast | ir.Reshape | ir.BoxAccess):
                op.shape = self.short(op.shape)
            elif isinstance(op, ir.Const):
                op.type = ir.Type(op.type.element, self.short(op.type.shape))
            results = [self.load_kept(build, original, op, chunk)] if original in self.kept else build.emit(op).results
            chunks.update(zip(original.results, results, strict=True))
        return following

    def load_kept(self, build: Builder, original: ir.Op, load: ir.Op, chunk: _Chunk) -> Value:
        view = self.kept[original]
        fits, then, otherwise = build.compare("lt", chunk.slot, view.buffer.depth), ir.Block(), ir.Block()
        if original not in self.filled:
            tile = build(load)
            with build.inside(then):
                build.emit(SharedStore(tile, view, chunk.slot))
            build.emit(ir.If(fits, then, otherwise))
            return tile
        if self.filled[original] is not chunk.lead:  # its chunks were cut elsewhere
            return build(load)
        for side, op in ((then, SharedLoad(chunk.slot, view, original.result.dtype)), (otherwise, load)):
            with build.inside(side):
                side.yields = [build(op)]
        return build(ir.If(fits, then, otherwise))

    def move_box(self, build: Builder, box: ir.BoxAccess, start: Value, is_aligned: bool, at_edge: bool) -> None:
        axis = box.shape.index(self.extent)
        if stride := box.strides[axis]:
            distance = build.binary("mul", build.cast(start, ir.i64), stride)
            box.pointer = build(ir.AddPtr(box.pointer, build.broadcast(distance, box.pointer.shape)))
        if is_aligned:
            box.pointer = build(ir.Hint(box.pointer, "multiple_of", (WIDEST,)))

        def moved(bounds: tuple[Value | None, ...], default: int) -> tuple[Value | None, ...]:
            bound = build.binary("sub", bounds[axis] or build.const(default, ir.i32), start)
            bound = build.binary("min", build.binary("max", bound, 0), self.chunk)
            return (*bounds[:axis], bound if at_edge else None, *bounds[axis + 1 :])

        box.lower, box.upper = moved(box.lower, 0), moved(box.upper, self.extent)
