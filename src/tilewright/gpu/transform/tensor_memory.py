"""Gives the products that the consumers issue their areas of Blackwell's tensor memory.

An asynchronous `Mma` takes a tile and gives one, which nothing may look at before its `MmaWait`. Here those unfinished
tiles stop being values, so they get no layouts and no registers:

    sum = for (...) carrying acc = init:            tensor_store init -> area
        next = mma acc, a, b                        for (...):
        mma_wait pending=1                 ->           tensor_mma a, b -> area
        yield next                                      mma_wait pending=1
    result = mma_wait sum, pending=0                mma_wait pending=0
                                                    result = tensor_load area

So a loop that only accumulates never brings its sum to registers. An A operand in registers gets an area too. Scales go
after all areas, in two slots that products use in turn, so that one's can be stored while the one before is running.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.axis_info import padded
from tilewright.analysis.ranges import constant
from tilewright.errors import ScheduleError
from tilewright.gpu.ir.ops import Mma, MmaWait, TensorLoad, TensorMma, TensorStore
from tilewright.gpu.ir.plan import Columns
from tilewright.gpu.ir.storage import TENSOR_COLUMNS, TENSOR_LANES, Area, View
from tilewright.ir import Op, Value
from tilewright.passes.dead_code import keep_carried

SCALES_IN_WORD = 4


class TensorMemoryFull(ScheduleError):
    pass


class ScaleArea(NamedTuple):
    """The scales of A's rows or B's columns: one of those to each of 32 lanes, and each further 32 in the next column.

    A word holds four along K, and the next four follow all rows. Every 32 lanes hold a copy.
    """

    first: int  # column, within a slot
    rows: int
    depth: int

    @property
    def _height(self) -> int:
        return max(self.rows, TENSOR_LANES) // 32

    @property
    def end(self) -> int:
        return self.first + self._height * -(-self.depth // SCALES_IN_WORD)

    def offset(self, row: int, index: int) -> int:
        return row // 32 + index // SCALES_IN_WORD * self._height


def scale_areas(a_scales: Value, b_scales: Value) -> tuple[ScaleArea, ScaleArea]:
    (m, depth), n = a_scales.shape, b_scales.shape[1]
    a = ScaleArea(0, padded(m), depth)
    return a, ScaleArea(a.end, padded(n), depth)


def use_tensor_memory(kernel: ir.Kernel) -> Columns:
    rewriter = _Rewriter()
    rewriter.rewrite(kernel.body)
    live: list[Area] = []
    end = 0
    for area, (start, _) in rewriter.lives.items():
        live = sorted((other for other in live if rewriter.lives[other][1] >= start), key=lambda other: other.first)
        for other in live:
            if area.first + area.columns > other.first:
                area.first = max(area.first, other.first + other.columns)
        live.append(area)
        end = max(end, area.first + area.columns)
    scaled = [op for op in kernel.walk() if isinstance(op, TensorMma) and op.scales]
    columns = Columns(end, max((scale_areas(*op.scales)[1].end for op in scaled), default=0))
    if columns.total > TENSOR_COLUMNS:
        tiles = "the tiles and their scales" if scaled else "the tiles"
        raise TensorMemoryFull(f"{tiles} need more than {TENSOR_COLUMNS} columns", kernel.span)
    return columns


class _Rewriter:
    def __init__(self) -> None:
        self.homes: dict[Value, Area] = {}
        self.lives: dict[Area, list[int]] = {}  # first and last position, in the order of the first
        self.flying: list[TensorMma] = []
        self.position = 0

    def use(self, area: Area) -> Area:
        self.lives.setdefault(area, [self.position] * 2)[1] = self.position
        return area

    def rewrite(self, block: ir.Block) -> None:
        ops = block.take_ops()
        for each in ops:
            self.position += 1
            if isinstance(each, Mma) and each.is_async:
                block.ops += self.product(each)
            elif isinstance(each, MmaWait):
                block.ops += self.wait(each)
            elif isinstance(each, ir.For):
                block.ops += self.loop(each)
            else:
                for inner in each.blocks:
                    self.rewrite(inner)
                block.ops.append(each)

    def product(self, mma: Mma) -> list[Op]:
        assert mma.atom is not None
        build = ir.Builder(span=mma.span)
        continues, sums = mma.acc in self.homes, self.homes.get(mma.acc) or Area(mma.acc.type, mma.atom)
        accumulates = continues or constant(mma.acc) != 0
        if accumulates and not continues:
            build.emit(TensorStore(mma.acc, sums, False))
        self.homes[mma.result] = self.use(sums)
        a: View | Area | None = mma.a_view
        if mma.a is not None:
            a = self.use(Area(mma.a.type, mma.atom))
            build.emit(TensorStore(mma.a, a, True))
        assert a is not None
        flag = build.const(accumulates, ir.i1)
        self.flying.append(TensorMma(mma.a_slot, mma.b_slot, a, mma.b_view, sums, flag, mma.atom, mma.scales))
        build.emit(self.flying[-1])
        return build.block.ops

    def wait(self, wait: MmaWait) -> list[Op]:
        for mma in self.flying:
            self.use(mma.sums)
            if isinstance(mma.a, Area):
                self.use(mma.a)
        del self.flying[: max(len(self.flying) - wait.pending, 0)]
        ops: list[Op] = [MmaWait((), wait.pending, wait.views, span=wait.span)]
        for value, result in zip(wait.values, wait.results, strict=True):
            result.op = TensorLoad(self.use(self.homes[value]), results=(result,), span=wait.span)
            ops.append(result.op)
        return ops

    def loop(self, loop: ir.For) -> list[Op]:
        """A sum that is still unfinished at the end of an iteration stays where it is."""
        stores: list[Op] = []
        for init, carried, following, result in zip(
            loop.inits, loop.carried, loop.body.yields, loop.results, strict=True
        ):
            if isinstance(following.op, Mma) and following.op.atom and following.op.is_async:
                area = self.homes[carried] = self.homes[result] = self.use(Area(init.type, following.op.atom))
                stores.append(TensorStore(init, area, False, span=loop.span))
        self.rewrite(loop.body)
        keep_carried(loop, [result not in self.homes for result in loop.results])
        return [*stores, loop]
