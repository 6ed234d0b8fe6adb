"""Matrix products, by a micro-kernel that keeps a block of the result in registers along the inner axis.

Each step loads one row of a panel of the right operand, broadcasts one element per row of the left, and multiplies
and adds: with AVX2 that is 2 + 6 loads for 12 fused instructions on a block of 6 by 16.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tilewright import ir
from tilewright.llvm.emitter import Reg
from tilewright.targets.cpu.buffers import Buffer
from tilewright.targets.cpu.indices import Index, Place, at
from tilewright.targets.cpu.layouts import PairDot
from tilewright.targets.cpu.peeling import Cursor
from tilewright.targets.cpu.prefetch import Pacer, Stream
from tilewright.targets.cpu.tiles import Tiles

_SHORTEST_CHUNK = 16


def strips(rows: int, most: int) -> list[tuple[int, int, int]]:
    """Ranges (start, stop, height) that cover the rows with at most two heights, the second as great as it can be."""
    if rows <= most:
        return [(0, rows, rows)]
    for height in range(most - 1, 0, -1):
        for count in range(most):
            split = rows - count * height
            if split >= 0 and split % most == 0:
                return [strip for strip in ((0, split, most), (split, rows, height)) if strip[0] < strip[1]]
    return [(0, rows, 1)]


def describe_skips(limits: Sequence[Reg | None], streams: Sequence[Stream]) -> str:
    padded = [name for name, limit in zip(("rows", "columns", "inner steps"), limits, strict=True) if limit]
    skips = f"; skips {', '.join(padded)} that are padding" if padded else ""
    return f"{skips}; prefetches {len(streams)} of the accesses that follow"


class Product:
    """`limits` are the run-time ends of the rows, the columns and the inner axis, where those have padding."""

    def __init__(
        self, tiles: Tiles, op: ir.Dot, result: Buffer, limits: Sequence[Reg | None], streams: Sequence[Stream]
    ) -> None:
        self.tiles, self.out, self.op, self.result, self.streams = tiles, tiles.out, op, result, streams
        self.a, self.b = tiles.buffers[op.a], tiles.buffers[op.b]
        self.row_limit, self.column_limit, self.depth_limit = limits
        machine = tiles.arithmetic.machine
        self.lanes, self.panel = machine.vector_bytes // op.a.dtype.size, self.b.layout.panel
        vectors = self.panel // self.lanes
        spare = vectors + (2 if machine.has_fma else 3)
        (*_, rows, depth), columns = op.a.shape, op.b.shape[-1]
        self.strips = strips(rows, min((machine.vector_registers - spare) // vectors, 8))
        self.unroll = 4 if machine.vector_registers == 16 else 2
        if isinstance(op, PairDot):
            self.unroll = 1  # LLVM would regroup a chain of integer sums, and spill them
        self.whole_depth = depth - depth % self.unroll

        # The inner loop stops every `chunk` steps to prefetch a few pieces.
        row_blocks, column_blocks = sum(len(range(*strip)) for strip in self.strips), -(-columns // self.panel)
        blocks = math.prod(op.a.shape[:-2]) * row_blocks * column_blocks
        self.pieces, self.chunk = sum(stream.pieces for stream in streams), max(self.whole_depth, 1)
        while self.chunk % (2 * _SHORTEST_CHUNK) == 0 and self.pieces > 2 * blocks * (depth // self.chunk):
            self.chunk //= 2
        self.pacer = Pacer(self.out, streams, blocks * max(depth // self.chunk, 1))
        self.cycles = op.result.type.numel * depth // (machine.vector_bytes // 2)

    def summary(self) -> str:
        text = f"blocks of {self.strips[0][2]}x{self.panel} {self.op.acc.dtype} in registers"
        return text + describe_skips((self.row_limit, self.column_limit, self.depth_limit), self.streams)

    def emit(self) -> None:
        out = self.out
        self.pacer.start()
        with out.scope(), out.region():
            if len(self.op.a.shape) == 2:
                self._matrix(())
            else:
                out.each(self.op.a.shape[0], lambda batch: self._matrix((at(batch),)))

    def _end(self, end: int, limit: Reg | None) -> Reg | int:
        return self.out.smin(limit, end) if limit else end

    def _matrix(self, batch: Place) -> None:
        self._rows(lambda *strip: self._columns(lambda *part: self._block(batch, *strip, *part)))

    def _rows(self, body: Callable[[int, Reg], None]) -> None:
        for start, stop, height in self.strips:
            self.out.each(self._end(stop, self.row_limit), partial(body, height), start, height)

    def _columns(self, body: Callable[[int, Reg], None]) -> None:
        panel, columns = self.panel, self.op.b.shape[-1]
        whole = columns - columns % panel
        for start, stop in ((0, whole), (whole, columns)):
            if start < stop:
                self.out.each(self._end(stop, self.column_limit), partial(body, min(panel, stop - start)), start, panel)

    def _block(self, batch: Place, height: int, row: Reg, width: int, column: Reg) -> None:
        tiles, out, lanes, arithmetic = self.tiles, self.out, self.lanes, self.tiles.arithmetic
        multiply_add = arithmetic.multiply_add_pairs if isinstance(self.op, PairDot) else arithmetic.multiply_add
        unroll = self.unroll if height == self.strips[0][2] else -(-self.unroll // 2)  # less code for the last rows
        rows = [at(row, (offset,)) for offset in range(height)]

        def columns(start: int, stop: int) -> Index:
            return at(column, range(start, stop), self.panel)

        starts = range(0, width, lanes)
        places = [(*batch, index, columns(start, min(start + lanes, width))) for index in rows for start in starts]

        def steps(count: int, first: Reg, sums: list[Reg]) -> list[Reg]:
            for offset in range(count):
                k = at(first, (offset,))
                right = [tiles.fetch(self.b, (*batch, k, columns(start, start + lanes))) for start in starts]
                left = (out.splat(tiles.fetch(self.a, (*batch, index, k)), lanes) for index in rows)
                pairs = ((x, y) for x in left for y in right)
                sums = [multiply_add(x, y, total) for (x, y), total in zip(pairs, sums, strict=True)]
            return sums

        def chunk(first: Reg, sums: list[Reg]) -> list[Reg]:
            self.pacer.step()
            stop = first + self.chunk
            with out.region():
                stop = out.smin(stop, self.depth_limit) if self.depth_limit else stop
                return out.count(first, stop, unroll, sums, partial(steps, unroll))

        cursor = Cursor()
        sums = [out.widened(tiles.read(self.op.acc, place, cursor), lanes) for place in places]
        if self.chunk < self.whole_depth:
            sums = out.count(out.i64(0), self.whole_depth, self.chunk, sums, chunk)
        elif self.whole_depth:
            sums = chunk(out.i64(0), sums)
        sums = steps(self.op.a.shape[-1] - self.whole_depth, out.i64(self.whole_depth), sums)
        for place, total in zip(places, sums, strict=True):
            tiles.put(self.result, place, out.part(total, 0, len(place[-1].offsets)))
