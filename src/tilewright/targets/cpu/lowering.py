"""Walks a kernel and writes its LLVM function: scalars and control flow as they come, tiles through `Fusion`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from tilewright import ir
from tilewright.analysis.effects import Aliasing
from tilewright.errors import UnsupportedError
from tilewright.ir import Block, Effect, Op, Value
from tilewright.llvm.emitter import Reg
from tilewright.targets.cpu import abi
from tilewright.targets.cpu.arithmetic import CpuArithmetic
from tilewright.targets.cpu.atomics import Update, atomic, atomic_lanes
from tilewright.targets.cpu.buffers import Buffer, Layout, last_long_axis
from tilewright.targets.cpu.dot import Product
from tilewright.targets.cpu.foresight import present
from tilewright.targets.cpu.fusion import Fusion, Reads
from tilewright.targets.cpu.indices import Place, at
from tilewright.targets.cpu.layouts import Hold
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.memory import Addresses
from tilewright.targets.cpu.nests import Nest, Sink, State
from tilewright.targets.cpu.padding import Padding
from tilewright.targets.cpu.plan import Plan, is_pointwise
from tilewright.targets.cpu.prefetch import Prefetcher, Stream
from tilewright.targets.cpu.scans import scan
from tilewright.targets.cpu.sinks import Count, Fill, ReduceAcross, ReduceAlong, Turn, Write
from tilewright.targets.cpu.tiles import Cursor, Tiles
from tilewright.targets.cpu.vectors import VectorEmitter

_SPIN_WORK = abi.FUEL // 256  # a loop that waits stands aside this often
_BEYOND_CACHES = 32 << 20  # bytes
_SHORTEST_BYPASS = 1024  # bytes in a row


def pure_outputs(kernel: ir.Kernel, aliasing: Aliasing) -> set[Op]:
    """The stores to memory that the kernel does not read, if nothing in it orders memory accesses."""
    accesses = [op for op in kernel.walk() if isinstance(op, ir.Access | ir.Barrier)]
    if any(op.effects & Effect.ORDER for op in accesses):
        return set()
    loads = {aliasing.origin(op): op for op in accesses if op.effects & Effect.READ}.values()
    return {op for op in accesses if isinstance(op, ir.BoxStore) and not any(aliasing.may_alias(op, x) for x in loads)}


def is_spin_loop(op: Op) -> bool:
    """Could it be waiting for another program?"""
    if not isinstance(op, ir.While):
        return False
    ops = [inner for block in op.blocks for inner in block.walk()]
    synchronises = any(isinstance(inner, ir.Access) and inner.effects & Effect.ORDER for inner in ops)
    only_looks = any(isinstance(inner, ir.Access) for inner in ops) and not any(i.effects & Effect.WRITE for i in ops)
    return synchronises or (only_looks and all(a is b for a, b in zip(op.body.args, op.body.yields, strict=True)))


class Lowering:
    def __init__(self, kernel: ir.Kernel, plan: Plan, machine: Machine, fuse: bool) -> None:
        self.kernel, self.plan, self.machine = kernel, plan, machine
        out = self.out = VectorEmitter()
        self.worker = Reg(out, "ptr", "%worker")
        self.tiles = Tiles(CpuArithmetic(out, machine, fuse), plan.layouts.runs, Reg(out, "ptr", "%scratch"))
        self.scalars, self.buffers = self.tiles.scalars, self.tiles.buffers
        self.fusion = Fusion(self.tiles, plan)
        self.padding = Padding(kernel, plan)
        self._pure_outputs, self._has_bypass = pure_outputs(kernel, plan.aliasing), False
        self.sites: list[abi.Site] = []
        self.grid: list[Reg] = []
        self.program: list[Reg] = []

    def module(self) -> str:
        out = self.out
        for position, param in enumerate(self.kernel.params):
            slot = out.advance(Reg(out, "ptr", "%slots"), 8, position)
            self.scalars[param] = self.tiles.memory.load(param.element, Addresses(slot))
        self.grid = [out.load("i64", out.advance(Reg(out, "ptr", "%grid"), 8, axis), 8) for axis in range(3)]
        first, last = Reg(out, "i64", "%first"), Reg(out, "i64", "%last")
        rest = out.arith("udiv", first, self.grid[0])
        z = out.arith("udiv", rest, self.grid[1])
        out.count(first, last, 1, [first - rest * self.grid[0], rest - z * self.grid[1], z], self._program)
        if self._has_bypass:
            out.effect("void", "call void @llvm.x86.sse.sfence()")
        parameters = "ptr %worker, ptr %slots, ptr %scratch, ptr %grid, i64 %first, i64 %last"
        bits = 8 * self.machine.vector_bytes
        attributes = f'nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        start = f"define i64 @{abi.ENTRY}({parameters}) {attributes} {{"
        return "\n".join([*out.header, start, out.body(), "ret i64 0", "stop:", "ret i64 1", "}", ""])

    def profile(self) -> abi.Profile:
        loops = [op for op in self.kernel.walk() if isinstance(op, ir.For | ir.While)]
        waits = any(map(is_spin_loop, loops))
        return abi.Profile(self.fusion.scratch.size, self.fusion.work, bool(loops), waits, tuple(self.sites))

    def _program(self, _: Reg, program: list[Reg]) -> list[Reg]:
        out, self.program = self.out, program
        for op in self.kernel.walk():  # so that they are there for whatever looks ahead
            if isinstance(op, ir.ProgramId | ir.NumPrograms):
                self.scalars[op.result] = out.resize((program if type(op) is ir.ProgramId else self.grid)[op.axis], 32)
        self._block(self.kernel.body, Prefetcher(self.fusion, self.kernel.body, None))
        self._burn(self.fusion.work)
        following, carry = [], out.const("i1", 1)
        for index, extent in zip(program, self.grid, strict=True):
            index = index + out.resize(carry, 64)
            carry = out.icmp("eq", index, extent)
            following.append(out.select(carry, out.i64(0), index))
        return following

    def _stop_if(self, condition: Reg) -> None:
        onwards = self.out.fresh("onwards")
        self.out.lines.append(f"br {condition}, label %stop, label %{onwards}")
        self.out.start(onwards)

    def _burn(self, work: int, waiting: bool = False) -> None:
        """Counts down the worker's fuel, so that no loop runs for long without a look at the outside world."""
        out = self.out
        fuel = out.load("i64", self.worker, 8) - max(work, 1)
        out.store(fuel, self.worker, 8)
        out.declare(f"declare i64 @{abi.POLL}(ptr, i64) cold nounwind")
        with out.when(out.icmp("slt", fuel, 0)):
            self._stop_if(out.icmp("ne", out.call("i64", f"@{abi.POLL}", self.worker, out.i64(waiting)), 0))

    # ---- Blocks and control flow

    def _block(self, block: Block, prefetcher: Prefetcher | None) -> None:
        for op in block.ops:
            self.fusion.release(self.plan.start[op] - 1)
            if isinstance(op, ir.For | ir.While | ir.If):
                self.fusion.flush()
                self._control_flow(op)
            elif self.plan.runs_loops(op):
                self._tile_op(op, prefetcher.streams(op) if prefetcher else [])
            elif not (op.results and op.result.shape):
                if op.effects or self.fusion.awaits(op.operands):
                    self.fusion.flush()
                self._scalar_op(op)
        self.fusion.flush()

    def _hand_over(self, values: Sequence[Value], homes: Sequence[Buffer | None]) -> list[Reg]:
        """Copies the tiles to their homes, all at the same moment, and gives the scalars."""
        fusion = self.fusion
        moves = [(x, home) for x, home in zip(values, homes, strict=True) if home and self.buffers.get(x) is not home]
        written, staged = {home for _, home in moves}, []
        for x, home in moves:
            if any(self.buffers.get(source) in written for source in fusion.reads(None, [x]).values):
                stand_in = Value(x.type)
                self.plan.held.add(stand_in)
                self.buffers[stand_in] = fusion.scratch.allocate(x.type, home.layout)
                fusion.copy(x, self.buffers[stand_in])
                x = stand_in
            staged.append((x, home))
        for (x, home), (original, _) in zip(staged, moves, strict=True):
            fusion.copy(x, home)
            if x is not original:
                fusion.scratch.release(self.buffers.pop(x))
        for home in filter(None, homes):
            home.padding = None
        return [self.scalars[x] for x in values if not x.shape]

    def _bind(self, values: Sequence[Value], homes: Sequence[Buffer | None], scalars: Sequence[Reg]) -> None:
        self.scalars.update(zip([x for x in values if not x.shape], scalars, strict=True))
        self.buffers.update((x, home) for x, home in zip(values, homes, strict=True) if home)

    def _run(
        self, block: Block, homes: Sequence[Buffer | None], carried: Sequence[Value] = (), loop: ir.For | None = None
    ) -> list[Reg]:
        with self.fusion.inner_block({x: home for x, home in zip(carried, homes, strict=False) if home}):
            self._block(block, Prefetcher(self.fusion, block, loop) if loop else None)
            return self._hand_over(block.yields, homes)

    def _control_flow(self, op: ir.For | ir.While | ir.If) -> None:
        homes = [self.fusion.buffer_for(x) if x.shape else None for x in op.results]
        if isinstance(op, ir.If):
            sides = (lambda: self._run(op.then, homes)), (lambda: self._run(op.otherwise, homes))
            results = self.out.branch(self.scalars[op.condition], *sides)
        else:
            inits = self._hand_over(op.inits, homes)
            results = self._for(op, homes, inits) if isinstance(op, ir.For) else self._while(op, homes, inits)
        self._bind(op.results, homes, results)

    def _for(self, op: ir.For, homes: Sequence[Buffer | None], inits: list[Reg]) -> list[Reg]:
        out, compare, dtype = self.out, self.tiles.arithmetic.compare, op.start.dtype
        start, stop, step = (self.scalars[x] for x in (op.start, op.stop, op.step))
        rises = compare("gt", dtype, step, out.like(step, 0))
        falls = compare("lt", dtype, step, out.like(step, 0))
        enter = out.select(rises, compare("lt", dtype, start, stop), falls & compare("gt", dtype, start, stop))
        stride = out.select(rises, step, out.like(step, 0) - step)

        def trip(state: list[Reg]) -> tuple[Reg, list[Reg]]:
            index, work = state[0], self.fusion.work
            self.scalars[op.index] = index
            self._bind(op.carried, homes, state[1:])
            following = self._run(op.body, homes, op.carried, op)
            self._burn(self.fusion.work - work)
            left = stop - index if rises.number else out.select(rises, stop - index, index - stop)
            return out.icmp("ugt", left, stride), [index + step, *following]  # unlike a test of the sum, cannot wrap

        return out.repeat(enter, [start, *inits], trip)[1:]

    def _while(self, op: ir.While, homes: Sequence[Buffer | None], inits: list[Reg]) -> list[Reg]:
        out, waits = self.out, is_spin_loop(op)

        def trip(state: list[Reg]) -> tuple[Reg, list[Reg]]:
            work = self.fusion.work
            self._bind(op.test.args, homes, state)
            (again,) = self._run(op.test, [None])

            def body() -> list[Reg]:
                self._bind(op.body.args, homes, state)
                following = self._run(op.body, homes, op.body.args)
                self._burn(max(self.fusion.work - work, waits * _SPIN_WORK), waits)
                return following

            return again, out.branch(again, body, lambda: state)

        return out.repeat(out.const("i1", 1), inits, trip)

    # ---- Scalars

    def _scalar_op(self, op: Op) -> None:
        out, tiles, scalars = self.out, self.tiles, self.scalars
        self.fusion.work += 1
        match op:
            case ir.Load():
                scalars[op.result] = self._load(op)
            case ir.Store():
                where = Addresses(out.as_pointer(scalars[op.pointer]))
                tiles.memory.store(op.value.element, where, scalars[op.value], scalars[op.mask] if op.mask else None)
            case ir.Atomic() | ir.AtomicCas():
                scalars[op.result] = atomic(tiles, op, (), Cursor())
                self.fusion.work += 20
            case ir.Barrier():
                out.effect("void", "fence acq_rel")
            case ir.Assert():
                self.check(self._site(abi.Site(op.span, op.message)), scalars[op.condition])
            case ir.Print():
                self._print(op)
            case ir.GridDependency() | ir.ProgramId() | ir.NumPrograms():
                pass
            case _:
                scalars[op.result] = tiles.compute(op, (), Cursor())

    def _load(self, op: ir.Load) -> Reg:
        scalars = self.scalars
        mask, other = (scalars[x] if x else None for x in (op.mask, op.other))
        where = Addresses(self.out.as_pointer(scalars[op.pointer]))
        data = self.tiles.memory.load(op.result.element, where, mask, other)
        if op.volatile:
            self.out.effect("void", "fence acquire")
        return data

    def _site(self, site: abi.Site) -> Reg:
        self.sites.append(site)
        return self.out.i64(len(self.sites) - 1)

    def check(self, site: Reg, condition: Reg) -> None:
        out = self.out
        out.declare(f"declare void @{abi.FAIL}(ptr, i64, i64, i64, i64) cold nounwind")
        with out.when(~out.all_of(condition)):
            out.call("void", f"@{abi.FAIL}", self.worker, site, *self.program)
            self._stop_if(out.const("i1", 1))

    def _print(self, op: ir.Print) -> None:
        out, scratch = self.out, self.fusion.scratch
        out.declare(f"declare void @{abi.PRINT}(i64, ptr, i64, i64, i64) nounwind")
        if not op.values:
            out.call("void", f"@{abi.PRINT}", self._site(abi.Site(op.span, op.prefix)), self.worker, *self.program)
        for x in op.values:
            shape = x.shape or (1,)
            buffer = scratch.allocate(ir.Type(x.element, shape), Layout(last_long_axis(shape)))
            if x.shape:
                self.fusion.copy(x, buffer)
            else:
                self.tiles.put(buffer, (at(out.i64(0)),), self.scalars[x])
            site = self._site(abi.Site(op.span, op.prefix, x.type, op.hex))
            out.call("void", f"@{abi.PRINT}", site, self.tiles.start_of(buffer), *self.program)
            scratch.release(buffer)

    # ---- Tiles

    def _tile_op(self, op: Op, streams: Sequence[Stream]) -> None:
        fusion, tiles, layouts = self.fusion, self.tiles, self.plan.layouts
        reads = fusion.reads(op)
        if isinstance(op, ir.BoxStore):
            fusion.add(Write(tiles, op, self._bypass(op)), op.shape, layouts.store_axis(op), reads)
        elif isinstance(op, ir.Reduce) and not is_pointwise(op):
            shape, axis = op.inputs[0].shape, layouts.axis(op.inputs[0])
            buffers = [fusion.buffer_for(x) for x in op.results if x.shape]
            sink = (ReduceAlong if axis == op.axis else ReduceAcross)(tiles, op, buffers)
            fusion.add(sink, shape, axis, reads, op.results)
            self.buffers.update(zip(op.results, buffers, strict=False))
        elif (is_pointwise(op) and op.result.shape) or (isinstance(op, Hold) and op.source_axis == op.layout.axis):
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
        self._has_bypass = True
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
                with out.scope():
                    limits = [self._greatest(limit) for limit in self.padding.limits(op)]
                    product = Product(tiles, op, buffers[0], limits, streams)
                    product.emit()
                self.kernel.remark(op, "dot", product.summary())
                fusion.work += op.result.type.numel * op.a.shape[-1] // (2 * lanes)
            case Hold():
                shape, axis = op.x.shape, op.layout.axis
                size = math.gcd(shape[axis], shape[op.source_axis], max(lanes * 4 // max(op.x.element.size, 4), 4))
                turn = Turn(tiles, op.x, buffers[0], op.source_axis, size)
                Nest(tiles, [turn], shape, op.source_axis, size, steps={axis: size}).emit()
                fusion.work += op.x.type.numel // 2
            case ir.Scan():
                for x, buffer in zip(op.inputs, buffers, strict=True):
                    if self.buffers.get(x) is not buffer:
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
                update = Update(tiles, op, buffers[0] if self.plan.last_read(op.result) >= 0 else None)
                fusion.run([update], op.result.shape, buffers[0].layout.axis, reads, atomic_lanes(op, self.machine))
            case ir.Assert():
                check = _Check(self, op.condition, self._site(abi.Site(op.span, op.message)))
                fusion.run([check], op.condition.shape, self.plan.layouts.axis(op.condition), reads)
            case ir.Print():
                self._print(op)
            case ir.Reshape() | ir.Reduce():  # a tile of a few elements becomes a scalar
                with out.scope():
                    self.scalars[op.result] = tiles.compute(op, (), Cursor())
            case _:
                raise UnsupportedError(f"the CPU cannot run `{op.mnemonic}` on tiles", op.span)
        for result, buffer in zip(op.results, buffers, strict=False):
            self.buffers[result], buffer.padding = buffer, None

    def _greatest(self, bounds: Iterable[Value] | None) -> Reg | None:
        if bounds is None:
            return None
        out, now = self.out, present(self.tiles)
        ordered = sorted(bounds, key=lambda bound: self.plan.start[bound.op] if bound.op else -1)
        return functools.reduce(out.smax, [out.resize(now[bound], 64) for bound in ordered], out.i64(0))


class _Check(Sink):
    def __init__(self, lowering: Lowering, condition: Value, site: Reg) -> None:
        self.lowering, self.condition, self.site = lowering, condition, site

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        self.lowering.check(self.site, self.lowering.tiles.read(self.condition, place, cursor))
        return state
