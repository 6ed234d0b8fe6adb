"""Runs tiles that are too long for registers in chunks.

Each reduction along the long axis, and each store, becomes a loop over chunks that computes its input afresh. A softmax
thus makes three passes over its row, and nothing is spilled. This decides whether that is possible and what each pass
does; `chunks` writes the loops.
"""

from __future__ import annotations

from collections import Counter

from tilewright import ir
from tilewright.analysis.effects import Aliasing
from tilewright.analysis.identities import identity_of
from tilewright.analysis.overlap import Overlap
from tilewright.gpu.ir.ops import Multiprocessors, Touch
from tilewright.gpu.transform.chunks import Chunker, Sink, longest_tile
from tilewright.ir import Builder, Effect, Value
from tilewright.passes.dead_code import live_ops
from tilewright.passes.rewriter import Rewriter

CHUNK_ELEMENTS = 8192
RESIDENT_BLOCKS = 2


def usual_chunk(kernel: ir.Kernel) -> int:
    largest = longest_tile(kernel)
    assert largest is not None
    return 1 << max(CHUNK_ELEMENTS * max(largest.shape) // largest.type.numel, 2).bit_length() - 1


def chunk_long_rows(kernel: ir.Kernel, chunk: int, room: int) -> str | None:
    """Chunks the longest axis of the largest tile, or says why it cannot.

    Rows that several passes need may take `room` bytes of shared memory.
    """
    largest = longest_tile(kernel)
    if largest is None or max(largest.shape, default=1) <= chunk:
        return f"no tile is longer than {chunk}"
    _flatten_branches(kernel, max(largest.shape))
    streamer = _Streamer(kernel, Chunker(kernel, max(largest.shape), chunk))
    if reason := streamer.obstacle(kernel.body, []):
        return reason
    streamer.chunker.keep(streamer.shared_loads(), room)
    streamer.rewrite(kernel.body)
    kernel.remark(largest.op, "chunk", f"{largest.type} is too long for registers, and runs in chunks of {chunk}")
    return None


def _flatten_branches(kernel: ir.Kernel, extent: int) -> None:
    """A branch that only computes a long tile becomes a choice between its two sides, which each chunk can make."""
    rewriter = Rewriter(kernel)
    for branch in reversed(rewriter.ops(ir.If)):
        sides = [*branch.then.ops, *branch.otherwise.ops]
        if not any(extent in result.shape for result in branch.results):
            continue
        if any(op.effects or isinstance(op, ir.If | ir.For | ir.While | ir.InlineAsm | ir.ExternCall) for op in sides):
            continue
        with rewriter.replacing(branch) as build:
            copies: dict[Value, Value] = {}
            build.block.ops += [op.clone(copies) for op in sides]
            for result, *yields in zip(branch.results, branch.then.yields, branch.otherwise.yields, strict=True):
                taken = build.broadcast(branch.condition, result.shape)
                rewriter.replace_uses(result, build.select(taken, *(copies.get(x, x) for x in yields)))


class _Streamer:
    def __init__(self, kernel: ir.Kernel, chunker: Chunker) -> None:
        self.chunker, self.extent, self.aliasing = chunker, chunker.extent, Aliasing(kernel)
        self.position = {op: at for at, op in enumerate(kernel.walk())}
        self.effectful = [op for op in self.position if op.effects & (Effect.WRITE | Effect.ORDER)]
        self.body = kernel.body
        self.renamed: dict[Value, Value] = {}

    def is_long(self, value: Value) -> bool:
        return self.extent in value.shape

    def is_sink(self, op: ir.Op) -> bool:
        return isinstance(op, Sink) and any(map(self.is_long, op.operands))

    def cone(self, sinks: list[Sink]) -> list[ir.Op]:
        """The ops on long tiles that the sinks need, in order."""
        pending, found = [x for sink in sinks for x in sink.operands], set()
        while pending:
            value = pending.pop()
            if self.is_long(value) and value.op and value.op not in found:
                found.add(value.op)
                pending += value.op.operands
        return sorted(found, key=self.position.__getitem__)

    def shared_loads(self) -> list[ir.BoxLoad]:
        sinks = [op for op in self.position if isinstance(op, Sink) and self.is_sink(op)]
        needs = Counter(op for sink in sinks for op in self.cone([sink]) if isinstance(op, ir.BoxLoad))
        return [load for load, count in needs.items() if count > 1]

    # ---- Whether it can be done

    def obstacle(self, block: ir.Block, around: list[ir.Op]) -> str | None:
        """`around` are the ops outside `block` from which no loop separates it."""
        near = around + block.ops
        for op in block.ops:
            for inner in op.blocks:
                if reason := self.obstacle(inner, near if isinstance(op, ir.If) else []):
                    return reason
            values = [x for x in (*op.operands, *op.results) if self.is_long(x)]
            if values and (not self.can_chunk(op) or any(x.shape.count(self.extent) > 1 for x in values)):
                return f"the {op.mnemonic} needs all of it"
            if isinstance(op, Sink) and values:
                for load in self.cone([op]):
                    if isinstance(load, ir.BoxLoad) and not (load in near and self.can_repeat(load, op)):
                        return "it may be overwritten before it is read again"
        return None

    def can_chunk(self, op: ir.Op) -> bool:
        if isinstance(op, ir.Reduce):
            return not self.is_long(op.result) and identity_of(op) is not None
        if isinstance(op, ir.Reshape):
            return op.keeps_axes
        if isinstance(op, ir.InlineAsm | ir.ExternCall) or op.effects & Effect.ORDER:
            return False
        return isinstance(op, ir.Const | ir.Arange | ir.Broadcast | ir.Permute | ir.Elementwise | ir.BoxAccess)

    def can_repeat(self, load: ir.BoxLoad, sink: Sink) -> bool:
        between = [op for op in self.effectful if self.position[load] < self.position[op] <= self.position[sink]]
        writes = [op for op in between if op.effects & Effect.ORDER or self.aliasing.may_alias(op, load)]
        return not writes or (writes == [sink] and self.is_in_place(load, sink))

    def is_in_place(self, load: ir.BoxLoad, store: Sink) -> bool:
        """Does each chunk overwrite only what it has just read?"""
        if not isinstance(store, ir.BoxStore) or (store.pointer, store.strides) != (load.pointer, load.strides):
            return False
        return load.shape == store.shape and Overlap(self.chunker.axis_info.ranges).has_distinct_cells([load, store])

    # ---- The passes

    def rewrite(self, block: ir.Block) -> None:
        build = Builder(block)
        ops = block.take_ops()
        waiting: list[Sink] = []  # reductions that can share one pass
        for op in ops:
            is_boundary = op.effects & ~Effect.READ or (op.blocks and not self.is_sink(op))
            if is_boundary or any(x.op in waiting for x in op.operands):
                self.one_pass(build, waiting)
            op.substitute(self.renamed)
            if isinstance(op, Sink) and self.is_sink(op):
                waiting.append(op)
                if isinstance(op, ir.BoxStore):
                    self.one_pass(build, waiting)
            elif not any(map(self.is_long, op.results)):
                for inner in op.blocks:
                    filled = self.chunker.filled
                    self.rewrite(inner)
                    self.chunker.filled = filled  # the block may not have run
                block.ops.append(op)
        self.one_pass(build, waiting)
        block.yields = [self.renamed.get(value, value) for value in block.yields]

    def one_pass(self, build: Builder, sinks: list[Sink]) -> None:
        if not sinks:
            return
        build.span, is_last = sinks[0].span, sinks[-1:] == self.effectful[-1:]
        for row, view in self.chunker.kept.items() if is_last and build.block is self.body else ():
            _fetch_for_successor(build, row, view.buffer.size // row.result.element.size)
        self.renamed |= self.chunker.write_pass(build, [*self.cone(sinks), *sinks], is_last)
        sinks.clear()


def _fetch_for_successor(build: Builder, row: ir.BoxLoad, most: int) -> None:
    """Asks the cache for the row of the program that will probably follow this one on its multiprocessor.

    This program's own row is in shared memory by now, and the memory has only its stores to do.
    """
    axis = row.shape.index(max(row.shape))
    end = row.upper[axis] or build.const(row.shape[axis], ir.i32)
    needed = live_ops(build.block, [row.pointer, end])
    if row.mask or row.lower[axis] or any(op.effects or op.blocks for op in needed):
        return
    wave = build.binary("mul", build(Multiprocessors()), RESIDENT_BLOCKS)
    successor, theirs = build.binary("add", build(ir.ProgramId(0)), wave), dict[Value, Value]()
    ops = [op for op in build.block.ops if op in needed]
    with build.inside(ir.Block()) as then:
        for op in ops:
            if isinstance(op, ir.ProgramId) and op.axis == 0:
                theirs[op.result] = successor
            elif any(operand in theirs for operand in op.operands):
                then.ops.append(op.clone(theirs))
        if row.pointer not in theirs:
            return
        build.emit(Touch(theirs[row.pointer], build.binary("min", theirs.get(end, end), most)))
    exists = build.compare("lt", build.cast(successor, ir.u32), build.cast(build(ir.NumPrograms(0)), ir.u32))
    build.emit(ir.If(exists, then, ir.Block()))
