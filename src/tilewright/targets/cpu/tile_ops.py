"""Gives each op that works on tiles its loops: a sink in a nest that it may share, or loops of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from tilewright import ir
from tilewright.analysis.effects import Aliasing
from tilewright.errors import UnsupportedError
from tilewright.ir import Effect, Op, Value
from tilewright.llvm.emitter import Reg
from tilewright.targets.cpu.atomics import Update
from tilewright.targets.cpu.buffers import Buffer
from tilewright.targets.cpu.combining import CombiningUpdate
from tilewright.targets.cpu.dot import Product
from tilewright.targets.cpu.foresight import present
from tilewright.targets.cpu.fusion import Fusion, Reads
from tilewright.targets.cpu.layouts import Hold, Pack, WordDot
from tilewright.targets.cpu.nests import Nest
from tilewright.targets.cpu.packing import Packer
from tilewright.targets.cpu.padding import Padding
from tilewright.targets.cpu.peeling import Cursor
from tilewright.targets.cpu.plan import is_pointwise
from tilewright.targets.cpu.pool_calls import PoolCalls
from tilewright.targets.cpu.prefetch import Stream
from tilewright.targets.cpu.reductions import Count, ReduceAcross, ReduceAlong
from tilewright.targets.cpu.scans import scan
from tilewright.targets.cpu.sinks import Fill, Turn, Write
from tilewright.targets.cpu.word_dot import WordProduct

_BEYOND_CACHES = 32 << 20  # bytes
_SHORTEST_BYPASS = 1024  # bytes in a row


def _pure_outputs(kernel: ir.Kernel, aliasing: Aliasing) -> set[Op]:
    """The stores to memory that the kernel does not read, if nothing in it orders memory accesses."""
    accesses = [op for op in kernel.walk() if isinstance(op, ir.Access | ir.Barrier)]
    if any(op.effects & Effect.ORDER for op in accesses):
        return set()
    loads = {aliasing.origin(op): op for op in accesses if op.effects & Effect.READ}.values()
    return {op for op in accesses if isinstance(op, ir.BoxStore) and not any(aliasing.may_alias(op, x) for x in loads)}


class TileOps:
    def __init__(self, fusion: Fusion, calls: PoolCalls, grid: Sequence[Reg]) -> None:
        self.fusion, self.calls, self.grid, self.tiles, self.plan = fusion, calls, grid, fusion.tiles, fusion.plan
        self.out, self.machine, self.kernel = self.tiles.out, self.tiles.arithmetic.machine, self.plan.kernel
        self.padding = Padding(self.kernel, self.plan)
        self.bypasses_caches = False  # may any store so far? Then a fence must follow
        self._pure_outputs = _pure_outputs(self.kernel, self.plan.aliasing)
        self.deferred: dict[Op, CombiningUpdate] = {}

    def begin_chunk(self, programs: Reg) -> None:
        layouts, aliasing = self.plan.layouts, self.plan.aliasing
        for op in self.plan.deferred:
            contiguity = layouts.axis_info.along(op.pointer, layouts.axis(op.result)).contiguity
            array = self.tiles.scalars[self.kernel.params[min(aliasing.origin(op) or ())]]
            self.deferred[op] = CombiningUpdate(self.tiles, op, contiguity, array, programs, self.fusion.scratch)
            self.kernel.remark(op, "atomics", "each thread sums its additions to one address before it makes them")

    def end_chunk(self) -> None:
        for update in self.deferred.values():
            update.finish()
        if self.bypasses_caches:
            self.out.effect("void", "call void @llvm.x86.sse.sfence()")

    def emit(self, op: Op, streams: Sequence[Stream]) -> None:
        fusion, tiles, layouts = self.fusion, self.tiles, self.plan.layouts
        reads = fusion.reads(op)
        if isinstance(op, ir.BoxStore):
            fusion.add(Write(tiles, op, self._bypass(op)), op.shape, layouts.store_axis(op), reads)
        elif isinstance(op, ir.Reduce) and not is_pointwise(op):
            shape, axis = op.inputs[0].shape, layouts.axis(op.inputs[0])
            buffers = [fusion.buffer_for(x) for x in op.results if x.shape]
            sink = (ReduceAlong if axis == op.axis else ReduceAcross)(tiles, op, buffers)
            fusion.add(sink, shape, axis, reads, op.results)
            tiles.buffers.update(zip(op.results, buffers, strict=False))
        elif (is_pointwise(op) and op.result.shape) or (type(op) is Hold and op.source_axis == op.layout.axis):
            if op.effects & Effect.ORDER:
                fusion.flush()
            buffer = fusion.buffer_for(op.result, reads)
            fusion.add(Fill(tiles, op.result, buffer), buffer.shape, buffer.layout.axis, reads, op.results)
            if op.effects & Effect.ORDER:
                fusion.flush()
                self.out.effect("void", "fence acquire")
        else:
            fusion.flush()
            fusion.release(self.plan.start[op] - 1)
            self._unfused(op, reads, streams)
        for stream in streams:
            fusion.accompany(stream, stream.access.shape)

    def _bypass(self, store: ir.BoxStore) -> Reg | None:
        """Whether the launch stores so much here that none of it would still be cached at its end."""
        row_bytes = store.shape[self.plan.layouts.store_axis(store)] * store.pointer.pointee.size
        if not self.machine.is_x86 or row_bytes < _SHORTEST_BYPASS or store not in self._pure_outputs:
            return None
        self.bypasses_caches = True
        enough_programs = -(-_BEYOND_CACHES // (store.value.type.numel * store.pointer.pointee.size))
        return self.out.icmp("sge", self.grid[0] * self.grid[1] * self.grid[2], enough_programs)

    def _unfused(self, op: Op, reads: Reads, streams: Sequence[Stream]) -> None:
        """An op that has loops of its own, and so shares them with no other."""
        fusion, tiles, out = self.fusion, self.tiles, self.out
        lanes = self.machine.vector_bytes // 4
        if not op.results or not op.result.shape:
            buffers = []
        elif isinstance(op, ir.Scan):
            buffers = [fusion.buffer_for(x, reads if len(op.inputs) == 1 else None) for x in op.results]
        else:
            buffers = [fusion.buffer_for(op.result, reads if isinstance(op, ir.Dot) else None)]
        match op:
            case ir.Dot():
                self._dot(op, buffers[0], streams)
            case Pack():
                Packer(tiles, op, buffers[0]).emit()
                fusion.work += op.result.type.numel // 4
            case Hold():
                shape, axis = op.x.shape, op.layout.axis
                size = math.gcd(shape[axis], shape[op.source_axis], max(lanes * 4 // max(op.x.element.size, 4), 4))
                turn = Turn(tiles, op.x, buffers[0], op.source_axis, size)
                Nest(tiles, [turn], shape, op.source_axis, size, steps={axis: size}).emit()
                fusion.work += op.x.type.numel // 2
            case ir.Scan():
                for x, buffer in zip(op.inputs, buffers, strict=True):
                    if tiles.buffers.get(x) is not buffer:
                        fusion.copy(x, buffer)
                scan(tiles, op, buffers, lanes)
                fusion.work += op.result.type.numel
            case ir.Concat():
                fusion.copy(op.a, buffers[0])
                fusion.copy(op.b, buffers[0], op.axis, op.a.shape[op.axis])
            case ir.Histogram():
                fusion.copy(ir.Builder().const(0, ir.i32, (op.bins,)), buffers[0])
                fusion.run([Count(tiles, op, buffers[0])], op.x.shape, 0, reads, lanes=1)
            case ir.Atomic() | ir.AtomicCas():
                olds = buffers[0] if self.plan.last_read(op.result) >= 0 else None
                update = self.deferred.get(op) or Update(tiles, op, olds)
                guests = [each for each in streams if op in self.deferred and each.access.shape == op.result.shape]
                fusion.run([update, *guests], op.result.shape, buffers[0].layout.axis, reads, update.lanes)
            case ir.Assert():
                self.calls.assertion(op)
            case ir.Print():
                self.calls.print(op)
            case ir.Reshape() | ir.Reduce():  # a tile of a few elements becomes a scalar
                with out.scope():
                    tiles.scalars[op.result] = tiles.compute(op, (), Cursor())
            case _:
                raise UnsupportedError(f"the CPU cannot run `{op.mnemonic}` on tiles", op.span)
        for result, buffer in zip(op.results, buffers, strict=False):
            tiles.buffers[result], buffer.padding = buffer, None

    def _dot(self, op: ir.Dot, result: Buffer, streams: Sequence[Stream]) -> None:
        product: Product | WordProduct
        with self.out.scope():
            limits = [self._greatest(limit) for limit in self.padding.limits(op)]
            if isinstance(op, WordDot):
                product = WordProduct(self.fusion, op, result, limits, streams)
            else:
                product = Product(self.tiles, op, result, limits, streams)
            product.emit()
        self.kernel.remark(op, "dot", product.summary())
        self.fusion.work += product.cycles

    def _greatest(self, bounds: Iterable[Value] | None) -> Reg | None:
        if bounds is None:
            return None
        out, now = self.out, present(self.tiles)
        ordered = sorted(bounds, key=lambda bound: self.plan.start[bound.op] if bound.op else -1)
        return functools.reduce(out.smax, [out.resize(now[bound], 64) for bound in ordered], out.i64(0))
