"""Fetches what a program will touch next while it is busy with arithmetic.

A tile program works in phases: it waits for a row, computes on it, and waits again to store it. The processor's own
prefetcher sees no further than the phase. So each `dot`, or else the costliest loop nest of a block, is a *host* that
prefetches for the accesses which follow it: those of this iteration, and then those of the next iteration or the next
program. A scatter-add also prefetches for its own loads. A prefetch cannot fault, so a wrong guess costs only time.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

from tilewright import ir
from tilewright.ir import Block, Op, Value
from tilewright.llvm.emitter import Reg
from tilewright.targets.cpu.boxes import BoxPart
from tilewright.targets.cpu.buffers import loop_order
from tilewright.targets.cpu.foresight import Foresight, is_repeatable, present, sources
from tilewright.targets.cpu.fusion import Fusion
from tilewright.targets.cpu.indices import Place, at, moved
from tilewright.targets.cpu.layouts import memory_axis
from tilewright.targets.cpu.machine import CACHE_LINE
from tilewright.targets.cpu.nests import Sink, State
from tilewright.targets.cpu.peeling import Cursor, LoopPart, Window
from tilewright.targets.cpu.tiles import Tiles
from tilewright.targets.cpu.vectors import VectorEmitter

_LARGEST = 256 << 10  # bytes of one access; more would not stay in the second-level cache
_LINES_PER_PIECE = 4
_MOST_GUESTS = 32  # of one host: the nearest accesses, since those of a long unrolled loop would evict each other


class Stream(Sink):
    """The cache lines of one access. As a sink, it follows a nest of the access's own shape."""

    def __init__(self, tiles: Tiles, access: ir.BoxAccess, axis: int) -> None:
        self.tiles, self.access, self.axis = tiles, access, axis
        self.per_line = CACHE_LINE // access.pointer.pointee.size
        self.piece = min(access.shape[axis], _LINES_PER_PIECE * self.per_line)  # in elements
        self.extents = ir.with_extent(access.shape, axis, -(-access.shape[axis] // self.piece))
        self.pieces = math.prod(self.extents)

    def _fetch(self, place: Place, count: int) -> None:
        out, size = self.tiles.out, self.access.pointer.pointee.size
        pointer, (first,), _ = BoxPart(self.tiles, self.access, place).addresses(Cursor())
        for offset in range(first, first + count, self.per_line):
            into_second_level = "i32 0, i32 2, i32 1"
            out.effect("void", f"call void @llvm.prefetch({out.advance(pointer, size, offset)}, {into_second_level})")

    def fetch_piece(self, number: Reg) -> None:
        rest, indices = at(number), {}
        for axis in reversed(loop_order(self.extents, self.axis)):
            rest, indices[axis] = rest.divided(self.extents[axis], self.tiles.out)
        place = tuple([indices[axis] for axis in range(len(indices))])
        self._fetch(moved(place, self.axis, place[self.axis].times(self.piece)), self.piece)

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        if cursor.part is LoopPart.LIVE and cursor.sweeps(index := place[self.axis]):
            self._fetch(moved(place, self.axis, index.first), len(index.offsets))
        return state

    def window(self) -> Window:
        return Window(self.tiles.out.i64(0))


class Pacer:
    """Spreads the pieces of some streams evenly over a number of steps."""

    def __init__(self, out: VectorEmitter, streams: Sequence[Stream], steps: int) -> None:
        self.out, self.streams = out, streams
        self.quota = -(-sum(stream.pieces for stream in streams) // steps)
        self.fetched = out.alloca("i64")

    def start(self) -> None:
        if self.streams:
            self.out.store(self.out.i64(0), self.fetched, 8)

    def step(self) -> None:
        out = self.out
        if not self.streams:
            return
        first = out.load("i64", self.fetched, 8)
        out.store(first + self.quota, self.fetched, 8)
        for stream in self.streams:
            out.each(out.smin(first + self.quota, stream.pieces), stream.fetch_piece, out.smax(first, 0))
            first -= stream.pieces


class Prefetcher:
    """For one block: the kernel's body, or that of `loop`."""

    def __init__(self, fusion: Fusion, block: Block, loop: ir.For | None) -> None:
        self.tiles, self.plan, self.block, self.loop = fusion.tiles, fusion.plan, block, loop
        self._inside = set(block.defined())
        self._guests: dict[Op, list[tuple[ir.BoxAccess, bool]]] = {}  # and whether they are those of the next iteration
        roots = {op: fusion.reads(op) for op in block.ops if self.plan.runs_loops(op)}
        hosts: list[Op] = [op for op in roots if isinstance(op, ir.Dot)]
        has_work_to_hide_behind = len(roots) > 1 or any(op in self.plan.deferred for op in roots)
        if not hosts and has_work_to_hide_behind and not any(isinstance(op, ir.For | ir.While) for op in block.ops):
            hosts = [max(roots, key=lambda op: roots[op].cost * roots[op].size)]
        seen: set[Op] = set()
        host, is_next = (hosts[-1] if hosts else None), True
        for op, reads in roots.items():
            for access in reads.accesses:
                if host and access not in seen and (op not in hosts or op in self.plan.deferred):
                    self._guests.setdefault(host, []).append((access, is_next))
                seen.add(access)
            if op in hosts:
                host, is_next = op, False

    def streams(self, host: Op) -> list[Stream]:
        found = []
        for access, is_next in sorted(self._guests.get(host, ()), key=lambda guest: guest[1])[:_MOST_GUESTS]:
            axis = memory_axis(access, self.plan.layouts.axis_info)
            size = math.prod(access.shape) * access.pointer.pointee.size
            if axis is not None and CACHE_LINE < size <= _LARGEST and self._is_foreseeable(access, is_next):
                tiles = copy.copy(self.tiles)
                tiles.scalars = self._future(access) if is_next else present(self.tiles)
                found.append(Stream(tiles, access, axis))
        return found

    def _sources(self, values: Sequence[Value | None]) -> set[Value] | None:
        def stops(x: Value) -> bool:
            return x in self.plan.held or (not x.shape and x not in self._inside)

        each = [sources(value, stops) for value in values if value]
        return None if None in each else set().union(*filter(None, each))

    def _is_foreseeable(self, access: ir.BoxAccess, is_next: bool) -> bool:
        """Of the next iteration, also whether it differs from this one."""
        found = self._sources([access.pointer, *access.strides])
        if found is None:
            return False
        if self.loop is None:
            changing = {x for x in found if isinstance(x.op, ir.ProgramId) and x.op.axis == 0}
        else:
            changing = found.intersection(self.block.args)
            carried = zip(self.loop.carried, self.block.yields, strict=True)
            following = self._sources([after for before, after in carried if before in found])
            if following is None:
                return False
            found |= following
        return all(map(self._is_known, found)) and (bool(changing) or not is_next)

    def _is_known(self, x: Value) -> bool:
        if x.shape:
            return x in self.tiles.buffers and x not in self._inside
        return x.op is None or x not in self._inside or isinstance(x.op, ir.ProgramId | ir.NumPrograms)

    def _future(self, access: ir.BoxAccess) -> Foresight:
        now, loop, out = present(self.tiles), self.loop, self.tiles.out
        if loop is None:
            return self._next_program()

        def given(x: Value) -> Reg | None:
            if x is loop.index:
                return now[x] + now[loop.step]
            if x in loop.carried:
                return now[self.block.yields[loop.carried.index(x)]]
            return now[x] if x not in self._inside or isinstance(x.op, ir.ProgramId | ir.NumPrograms) else None

        future = Foresight(self.tiles, given)
        if not access.pointer.shape and all(sources(x) is not None for x in (access.pointer, loop.start, *loop.inits)):
            is_last = out.icmp("sge", future[loop.index], now[loop.stop]) & out.icmp("sgt", now[loop.step], 0)
            future[access.pointer] = out.select(is_last, self._next_program()[access.pointer], future[access.pointer])
        return future

    def _next_program(self) -> Foresight:
        """In a loop, its first iteration. What cannot be worked out is guessed to stay as it is."""
        now, loop = present(self.tiles), self.loop
        firsts = dict(zip(self.block.args, (loop.start, *loop.inits), strict=True)) if loop else {}

        def given(x: Value) -> Reg | None:
            if isinstance(x.op, ir.ProgramId):
                return now[x] + int(x.op.axis == 0)
            if x in firsts:
                return future[firsts[x]]
            return None if is_repeatable(x) else now[x]

        future = Foresight(self.tiles, given)
        return future
