"""Matrix products, by a micro-kernel that keeps a block of the result in registers while it runs through the inner axis.

Each step loads one row of a panel of the right operand, broadcasts one element per row of the left, and multiplies
and adds: with AVX2 that is 2 + 6 loads for 12 fused instructions on a block of 6 by 16.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.llvm.emitter import Reg, lanes_of
from tilewright.targets.cpu.buffers import Buffer
from tilewright.targets.cpu.indices import Index, Place, at
from tilewright.targets.cpu.tiles import Cursor, Tiles

_UNROLL = 4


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


class Product:
    def __init__(self, tiles: Tiles, op: ir.Dot, result: Buffer) -> None:
        self.tiles, self.out, self.op, self.result = tiles, tiles.out, op, result
        self.a, self.b = tiles.buffers[op.a], tiles.buffers[op.b]
        machine = tiles.arithmetic.machine
        self.lanes, self.panel = machine.vector_bytes // op.a.dtype.size, self.b.layout.panel
        vectors = self.panel // self.lanes
        spare = vectors + (2 if machine.has_fma else 3)
        self.strips = strips(op.a.shape[-2], min((machine.vector_registers - spare) // vectors, 8))

    def emit(self) -> None:
        if len(self.op.a.shape) == 2:
            self._matrix(())
        else:
            self.out.each(self.op.a.shape[0], lambda batch: self._matrix((at(batch),)))

    def _matrix(self, batch: Place) -> None:
        out, panel, columns = self.out, self.panel, self.op.b.shape[-1]
        whole = columns - columns % panel

        def strip(row: Reg, height: int) -> None:
            out.each(whole, lambda column: self._block(batch, row, height, column, panel), step=panel)
            if whole < columns:
                self._block(batch, row, height, out.i64(whole), columns - whole)

        for start, stop, height in self.strips:
            out.each(stop, lambda row, height=height: strip(row, height), start, height)  # type: ignore[misc]

    def _block(self, batch: Place, row: Reg, height: int, column: Reg, width: int) -> None:
        tiles, out, lanes, depth = self.tiles, self.out, self.lanes, self.op.a.shape[-1]
        rows = [at(row, (offset,)) for offset in range(height)]

        def columns(start: int, stop: int) -> Index:
            return at(column, range(start, stop), self.panel)

        starts = range(0, width, lanes)
        places = [(*batch, index, columns(start, min(start + lanes, width))) for index in rows for start in starts]

        def steps(first: Reg, count: int, sums: list[Reg]) -> list[Reg]:
            for offset in range(count):
                k = at(first, (offset,))
                right = [tiles.fetch(self.b, (*batch, k, columns(start, start + lanes))) for start in starts]
                left = (out.splat(tiles.fetch(self.a, (*batch, index, k)), lanes) for index in rows)
                pairs = ((x, y) for x in left for y in right)
                sums = [self._multiply_add(x, y, total) for (x, y), total in zip(pairs, sums, strict=True)]
            return sums

        cursor = Cursor()
        sums = [out.widened(tiles.read(self.op.acc, place, cursor), lanes) for place in places]
        unroll = _UNROLL if len(sums) <= 12 else _UNROLL // 2
        whole = depth - depth % unroll
        if whole:
            with out.region():
                sums = out.count(out.i64(0), whole, unroll, sums, lambda k, own: steps(k, unroll, own))
        for place, total in zip(places, steps(out.i64(whole), depth - whole, sums), strict=True):
            tiles.put(self.result, place, out.part(total, 0, len(place[-1].offsets)))

    def _multiply_add(self, a: Reg, b: Reg, total: Reg) -> Reg:
        return total + a * b if self.op.a.dtype.is_int else self.tiles.arithmetic.multiply_add(a, b, total)
