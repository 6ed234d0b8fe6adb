"""Products of bf16 and of bytes, on operands that `packing.py` has made words of: by AMX, AVX-512 bf16 or VNNI.

The bf16 instructions take subnormals for zeros, both in what they read and in what they write. So they sum from zero,
a plain addition brings in the accumulator, and operands so small that a sum could be subnormal go to plain fused
multiply-adds. Those keep the instruction's order, and so round as it does: a tiny number in one row changes no bit of
another. The same code runs where the system refuses AMX.

VNNI multiplies unsigned bytes by signed ones. Flipping the sign bit gives the left operand the other signedness, and
the product of the flipped bits alone is taken off each column. For signed bytes, a b = (a + 128) b - 128 b.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tilewright.ir import Type
from tilewright.llvm.emitter import Reg, vector_of
from tilewright.targets.cpu import amx
from tilewright.targets.cpu.buffers import Buffer, Layout
from tilewright.targets.cpu.dot import describe_skips
from tilewright.targets.cpu.fusion import Fusion
from tilewright.targets.cpu.indices import Index, Place, at
from tilewright.targets.cpu.layouts import WORD_LANES, WordDot
from tilewright.targets.cpu.peeling import Cursor
from tilewright.targets.cpu.prefetch import Pacer, Stream

_WORDS, _FLOATS = vector_of("i32", WORD_LANES), vector_of("float", WORD_LANES)
_SIGN_BITS = 0x80808080
# A bf16 of biased exponent e is a multiple of 2^(e - 134), and no multiple of 2^-126 is subnormal.
_LEAST_EXPONENT_SUM = 2 * 134 - 126
_FALLBACK_BLOCK = 4, WORD_LANES  # small, since it is compiled more often than it runs

Step = Callable[[Reg, Reg, Reg], Reg]  # from a left word in every lane, the right words and the sums, to the new sums


def _vector(column: Reg, first: int) -> Index:
    return at(column, range(first, first + WORD_LANES), WORD_LANES)


class WordProduct:
    """`limits` are as for `dot.Product`. A *span* is the words of the inner axis that one AMX instruction takes."""

    def __init__(
        self, fusion: Fusion, op: WordDot, result: Buffer, limits: Sequence[Reg | None], streams: Sequence[Stream]
    ) -> None:
        self.tiles, self.out, self.scratch = fusion.tiles, fusion.tiles.out, fusion.scratch
        self.op, self.result, self.limits, self.streams = op, result, limits, streams
        self.a, self.b = self.tiles.buffers[op.a], self.tiles.buffers[op.b]
        self.uses_amx, self.is_float = self.tiles.arithmetic.machine.has_amx, op.narrow.is_float
        self.zero = self.out.const(_FLOATS if self.is_float else _WORDS, 0)

        out, (*_, rows, columns), words, group = self.out, op.acc.shape, op.a.shape[-1], 4 // op.narrow.size
        self.height = math.gcd(rows, 2 * amx.ROWS if self.uses_amx else 8)
        self.width, self.span = math.gcd(columns, 2 * WORD_LANES), self.a.layout.panel
        ends = zip(map(out.i64, (rows, columns, words * group)), limits, strict=True)
        self.rows, self.columns, depth = (out.smin(end, limit or end) for end, limit in ends)
        self.words = depth + (group - 1) >> group.bit_length() - 1

        blocks = op.acc.type.numel // (self.height * self.width)
        self.pacer = Pacer(out, streams, blocks * words // self.span)
        self.cycles = op.acc.type.numel * words // (128 if self.uses_amx else 32)

    def summary(self) -> str:
        unit = "AMX" if self.uses_amx else "AVX-512 bf16" if self.is_float else "VNNI"
        text = f"blocks of {self.height}x{self.width} {self.op.acc.dtype} by {unit}"
        return text + describe_skips(self.limits, self.streams)

    def emit(self) -> None:
        out = self.out
        self.pacer.start()
        by_vectors = partial(self._by_vectors, self.height, self.width, self._pairs if self.is_float else self._bytes)
        fallback = partial(self._by_vectors, *_FALLBACK_BLOCK, self._plain_pairs if self.is_float else self._bytes)
        is_safe = amx.is_permitted(out) if self.uses_amx else out.const("i1", 1)
        if (a := self.a.least_exponent) and (b := self.b.least_exponent):
            is_safe &= out.icmp("sgt", out.smin(a, b), 0) & out.icmp("sge", a + b, _LEAST_EXPONENT_SUM)
        usual = self._by_amx if self.uses_amx else by_vectors
        with out.region():  # both sides prefetch, and share the scalars that say where
            out.either(is_safe, partial(self._each_matrix, usual), partial(self._each_matrix, fallback))

    def _each_matrix(self, body: Callable[[Place], None]) -> None:
        batches = self.op.acc.shape[:-2]
        self.out.each(math.prod(batches), lambda number: body((at(number),) if batches else ()))

    def _address(self, buffer: Buffer, *place: Index) -> Reg:
        where = self.tiles.locate(buffer, place)
        return self.out.advance(where.pointer, 4, where.offsets[0])

    def _add(self, a: Reg, b: Reg) -> Reg:
        return self.out.arith("fadd" if self.is_float else "add", a, b)

    def _add_to_result(self, place: Place, sums: Reg, cursor: Cursor) -> None:
        before = self.out.splat(self.tiles.read(self.op.acc, place, cursor), WORD_LANES)
        self.tiles.put(self.result, place, self._add(before, sums))

    # ---- AMX

    def _by_amx(self, batch: Place) -> None:
        tiles, out, height, width = self.tiles, self.out, self.height, self.width
        registers = amx.Block(out, self.op.narrow, height // amx.ROWS, width // WORD_LANES, self.span)
        staging = self.scratch.allocate(Type(self.op.acc.dtype, (height, width)), Layout(1))
        starts = range(0, width, WORD_LANES)

        def block(row: Reg, column: Reg) -> None:
            def multiply(first: Reg) -> None:
                k = at(first, (0,), self.span)
                lefts = [self._address(self.a, *batch, at(row, (i,)), k) for i in range(0, height, amx.ROWS)]
                rights = [self._address(self.b, *batch, k, _vector(column, start)) for start in starts]
                registers.multiply_add(lefts, rights)
                self.pacer.step()

            def add_row(offset: Reg) -> None:
                cursor = Cursor()
                for start in starts:
                    sums = tiles.fetch(staging, (at(offset), _vector(out.i64(0), start)))
                    self._add_to_result((*batch, at(row + offset), _vector(column, start)), sums, cursor)

            registers.clear()
            out.each(self.words, multiply, 0, self.span)
            registers.store(tiles.start_of(staging))
            out.each(height, add_row)

        with registers.configured():
            out.each(self.rows, lambda row: out.each(self.columns, partial(block, row), 0, width), 0, height)
        self.scratch.release(staging)

    # ---- Vectors

    def _by_vectors(self, height: int, width: int, step: Step, batch: Place) -> None:
        out, starts = self.out, range(0, width, WORD_LANES)

        def strip(column: Reg) -> None:
            vectors = [_vector(column, start) for start in starts]
            first_sums = [self.zero] * len(starts) if self.is_float else self._corrections(batch, vectors)

            def block(row: Reg) -> None:
                rows, cursor = [at(row, (i,)) for i in range(height)], Cursor()
                one_span = partial(self._span, step, batch, rows, vectors)
                sums = out.count(out.i64(0), self.words, self.span, first_sums * height, one_span)
                places = [(*batch, index, vector) for index in rows for vector in vectors]
                for place, total in zip(places, sums, strict=True):
                    self._add_to_result(place, total, cursor)

            out.each(self.rows, block, 0, height)

        out.each(self.columns, strip, 0, width)

    def _span(
        self, step: Step, batch: Place, rows: list[Index], vectors: list[Index], first: Reg, sums: list[Reg]
    ) -> list[Reg]:
        out = self.out
        self.pacer.step()
        corner = self._address(self.a, *batch, rows[0], at(first, (0,), self.span))

        def word(steps: Sequence[Step], k: Reg, sums: list[Reg]) -> list[Reg]:
            lefts = [out.load("i32", out.advance(corner, 4, k, i * self.span), 4) for i in range(len(rows))]
            if self.uses_amx and not self.is_float:  # otherwise they were flipped as they were packed
                lefts = [left ^ _SIGN_BITS for left in lefts]
            rights = [self.tiles.fetch(self.b, (*batch, at(first + k), vector)) for vector in vectors]
            terms = [(each, out.splat(x, WORD_LANES), y) for x in lefts for y in rights for each in steps]
            return [each(x, y, total) for (each, x, y), total in zip(terms, sums, strict=True)]

        def summed(steps: Sequence[Step], start: list[Reg]) -> list[Reg]:
            with out.region():
                return out.count(out.i64(0), self.span, 1, start, partial(word, steps))

        if not (self.uses_amx and self.is_float):
            return summed([step], sums)
        # TDPBF16PS sums the even and the odd products apart, and adds the two before it adds them to the rest.
        apart = summed([partial(self._half, 0), partial(self._half, 1)], [self.zero] * 2 * len(sums))
        return list(map(self._add, sums, map(self._add, apart[::2], apart[1::2])))

    def _corrections(self, batch: Place, vectors: list[Index]) -> list[Reg]:
        out = self.out

        def word(k: Reg, sums: list[Reg]) -> list[Reg]:
            rights = [self.tiles.fetch(self.b, (*batch, at(k), vector)) for vector in vectors]
            return list(map(partial(self._bytes, out.const(_WORDS, _SIGN_BITS)), rights, sums))

        return [self.zero - each for each in out.count(out.i64(0), self.words, 1, [self.zero] * len(vectors), word)]

    def _bytes(self, left: Reg, right: Reg, sums: Reg) -> Reg:
        out, operands = self.out, (left, right) if self.op.narrow.is_signed else (right, left)
        unsigned, signed = (out.bitcast(x, vector_of("i8", 4 * WORD_LANES)) for x in operands)
        return out.intrinsic(_WORDS, "x86.avx512.vpdpbusd.512", sums, unsigned, signed)

    def _pairs(self, left: Reg, right: Reg, sums: Reg) -> Reg:
        pairs = [self.out.bitcast(x, vector_of("bfloat", 2 * WORD_LANES)) for x in (right, left)]
        return self.out.intrinsic(_FLOATS, "x86.avx512bf16.dpbf16ps.512", sums, *pairs)

    def _plain_pairs(self, left: Reg, right: Reg, sums: Reg) -> Reg:
        """VDPBF16PS adds the odd product first."""
        return self._half(0, left, right, self._half(1, left, right, sums))

    def _half(self, half: int, left: Reg, right: Reg, sums: Reg) -> Reg:
        a, b = (self.out.bitcast(x & 0xFFFF0000 if half else x << 16, _FLOATS) for x in (left, right))
        return self.tiles.arithmetic.multiply_add(a, b, sums)
