"""Chooses the axis along which each tile is contiguous, and makes every change of layout an op of its own.

A tile takes its innermost axis from the memory that it was loaded from. Where two tiles that disagree meet, or a store
or a `dot` wants another axis, a `Hold` turns one in square blocks. Only speed depends on any of this: every tile can be
read along every axis.
"""

from __future__ import annotations

import math
from collections import Counter

from tilewright import ir
from tilewright.analysis.axis_info import AxisInfoAnalysis
from tilewright.analysis.ranges import constant
from tilewright.analysis.views import source_axes
from tilewright.ir import Op, Type, Value
from tilewright.ir.core import op
from tilewright.targets.cpu.buffers import Layout, last_long_axis
from tilewright.targets.cpu.machine import Machine

SMALLEST_TURN = 4
WORD_LANES = 16  # in a vector of AVX-512, and in a row of an AMX register
_EXACT_IN_F32 = 1 << 24


@op()
class Hold(Op):
    """`x` itself, written to a buffer of the given layout. It is best read along `source_axis`."""

    x: Value
    layout: Layout
    source_axis: int

    def result_types(self) -> list[Type]:
        return [self.x.type]


Hold.mnemonic = "hold"  # set apart from the declaration, which would offer it to the parser


@op()
class PairDot(ir.Dot):
    """A product of bytes. Each i32 of an operand holds two neighbours along the inner axis, as i16."""

    def result_types(self) -> list[Type]:
        return [self.acc.type]


PairDot.mnemonic = "pair_dot"


@op()
class Pack(Hold):
    """A narrow operand of a `dot` as words: each i32 holds as many neighbours along `inner_axis` as fit."""

    inner_axis: int

    def result_types(self) -> list[Type]:
        words = self.x.shape[self.inner_axis] * self.x.dtype.size // 4
        return [Type(ir.i32, ir.with_extent(self.x.shape, self.inner_axis, words))]


Pack.mnemonic = "pack"


@op()
class WordDot(ir.Dot):
    """A product of two `Pack`s of `narrow` elements."""

    narrow: ir.DType = ir.bf16

    def result_types(self) -> list[Type]:
        return [self.acc.type]


WordDot.mnemonic = "word_dot"


def panel_width(machine: Machine, columns: int, element_bytes: int) -> int:
    """How many columns of a product the micro-kernel keeps in registers."""
    lanes = machine.vector_bytes // element_bytes
    vectors = min(-(-columns // lanes), machine.vector_registers // 8)
    return lanes * (2 if vectors == 3 else vectors)


def memory_axis(access: ir.BoxAccess, axis_info: AxisInfoAnalysis) -> int | None:
    """The axis along which an access is contiguous, if there is one."""
    long_axes = [axis for axis in reversed(range(len(access.shape))) if access.shape[axis] > 1]
    for axis in long_axes:
        if constant(access.strides[axis]) in (1, -1) and axis_info.along(access.pointer, axis).constancy > 1:
            return axis
    return next((axis for axis in long_axes if axis_info.along(access.pointer, axis).contiguity > 1), None)


class Layouts:
    def __init__(self, kernel: ir.Kernel, machine: Machine, axis_info: AxisInfoAnalysis) -> None:
        self.machine, self.axis_info, self.kernel = machine, axis_info, kernel
        self.axes: dict[Value, int] = {}  # only for tiles that have a preference
        self.added_ops = False
        self._build = ir.Builder()
        self._visit(kernel.body)
        for user in reversed(list(kernel.walk())):
            self._pass_back(user)

    def axis(self, value: Value) -> int:
        return self.axes.get(value, last_long_axis(value.shape))

    def of(self, value: Value) -> Layout:
        return value.op.layout if isinstance(value.op, Hold) else Layout(self.axis(value))

    def store_axis(self, store: ir.BoxStore) -> int:
        axis = memory_axis(store, self.axis_info)
        return self.axis(store.value) if axis is None else axis

    def _prefer(self, value: Value, axis: int | None) -> None:
        if axis is not None and sum(extent > 1 for extent in value.shape) > 1 and value.shape[axis] > 1:
            self.axes.setdefault(value, axis)

    def _visit(self, block: ir.Block) -> None:
        ops = block.take_ops()
        with self._build.inside(block):
            for current in ops:
                self._build.span = current.span
                if isinstance(current, ir.Dot) and self._takes_words(current):
                    self._word_dot(current)
                elif isinstance(current, ir.Dot) and self._takes_pairs(current):
                    self._pair_dot(current)
                elif isinstance(current, ir.Dot):
                    self._dot(current)
                else:
                    self._choose(current)
                    block.ops.append(current)

    def _choose(self, op: Op) -> None:
        axes = self.axes
        match op:
            case ir.For() | ir.While() | ir.If():
                self._control_flow(op)
            case ir.BoxLoad():
                self._prefer(op.result, self._contiguous_axis(op))
            case ir.BoxStore():
                op.value = self._turned(op.value, self._contiguous_axis(op))
            case ir.Elementwise() | ir.Scan() | ir.Reduce() | ir.Concat():
                votes = Counter(axes[x] for x in op.operands if x in axes)
                if votes:
                    axis = max(votes, key=lambda axis: (votes[axis], axis))
                    op.map_operands(lambda x: self._turned(x, axis))
                    if not isinstance(op, ir.Reduce) or axis != op.axis:
                        for result in op.results:
                            self._prefer(result, axis - (isinstance(op, ir.Reduce) and axis > op.axis))
            case ir.Atomic() | ir.AtomicCas() if op.pointer.shape:
                contiguous = (axis for axis, run in enumerate(self.axis_info.of(op.pointer)) if run.contiguity > 1)
                self._prefer(op.result, next(contiguous, None))
            case ir.Slice():
                self._prefer(op.result, axes.get(op.x))
            case ir.Reshape() if not op.keeps_axes:
                op.x = self._turned(op.x, last_long_axis(op.x.shape))
                self._prefer(op.result, last_long_axis(op.shape))
            case ir.Reshape() | ir.Broadcast() | ir.Permute() if op.x in axes:
                self._prefer(op.result, (source_axes(op) or ()).index(axes[op.x]))

    def _contiguous_axis(self, access: ir.BoxAccess) -> int | None:
        axis = memory_axis(access, self.axis_info)
        if axis is None and max(access.shape) > 1:
            reason = "no axis is known to be contiguous, so vectors are gathered unless they turn out to be"
            self.kernel.remark(access, "vectors", reason, declined=True)
        return axis

    def _control_flow(self, op: ir.For | ir.While | ir.If) -> None:
        for block in op.blocks:
            self._visit(block)
        for position, result in enumerate(op.results):
            if isinstance(op, ir.If):
                sources, sharers = [block.yields[position] for block in op.blocks], []
            else:
                sources = [op.body.yields[position], op.inits[position]]
                sharers = [block.args[position - len(op.results)] for block in op.blocks]
            for value in (result, *sharers):
                self._prefer(value, next((self.axes[x] for x in sources if x in self.axes), None))

    def _pass_back(self, user: Op) -> None:
        """A tile with no preference of its own takes that of what reads it."""
        if isinstance(user, ir.BoxAccess):
            axis = memory_axis(user, self.axis_info)
        elif isinstance(user, ir.Elementwise) and user.results:
            axis = self.axes.get(user.result)
        else:
            return
        for operand in user.operands:
            if operand.op and not operand.op.blocks:
                self._prefer(operand, axis)

    def _hold(self, x: Value, layout: Layout) -> Value:
        source = self.axes.get(x, layout.axis)
        if x.shape[source] % SMALLEST_TURN or x.shape[layout.axis] % SMALLEST_TURN:
            source = layout.axis
        held = self._build(Hold(x, layout, source))
        self._prefer(held, layout.axis)
        self.added_ops = True
        if source != layout.axis:
            self.kernel.remark(held.op, "layout", f"a {x.type} tile is transposed in blocks")
        return held

    def _turned(self, x: Value, axis: int | None) -> Value:
        if axis is None or self.axes.get(x, axis) == axis:
            return x
        if x.shape[axis] % SMALLEST_TURN or x.shape[self.axes[x]] % SMALLEST_TURN:
            cause = f"its extents are not multiples of {SMALLEST_TURN}"
            reason = f"a {x.type} tile is transposed element by element: {cause}"
            self.kernel.remarks.append(ir.Remark(self._build.span, "layout", reason, declined=True))
            return x
        return self._hold(x, Layout(axis))

    def _cast(self, x: Value, to: ir.DType) -> Value:
        result = self._build.cast(x, to)
        self._prefer(result, self.axes.get(x))
        return result

    def _takes_words(self, dot: ir.Dot) -> bool:
        machine, dtype = self.machine, dot.a.dtype
        if not (machine.multiplies_bytes if dtype.is_int else dtype is ir.bf16 and machine.multiplies_bf16):
            return False
        fits = all(extent % WORD_LANES == 0 for extent in (*dot.a.shape[-2:], dot.b.shape[-1]))
        if not fits:
            reason = f"the {dtype} instructions need extents that are multiples of {WORD_LANES}"
            self.kernel.remark(dot, "dot", reason, declined=True)
        return fits

    def _pack(self, x: Value, inner_axis: int, panel: int) -> Value:
        last = len(x.shape) - 1
        source = last - 1 if self.axes.get(x) == last - 1 else last
        self.added_ops = True
        return self._build(Pack(x, Layout(last, panel), source, inner_axis))

    def _word_dot(self, dot: ir.Dot) -> None:
        a, last, narrow = dot.a, len(dot.acc.shape) - 1, dot.a.dtype
        if narrow.is_int and not self.machine.has_amx:  # VNNI needs it: see `word_dot.py`
            a = self._build.binary("xor", a, narrow.lowest or 0x80)
            self._prefer(a, self.axes.get(dot.a))
        a = self._pack(a, last, math.gcd(a.shape[-1] * narrow.size // 4, WORD_LANES))
        b = self._pack(dot.b, last - 1, WORD_LANES)
        self._replace(dot, WordDot(a, b, self._turned(dot.acc, last), narrow=narrow))

    def _replace(self, dot: ir.Dot, product: ir.Dot) -> None:
        self._build.emit(product)
        product.results, dot.result.op = dot.results, product
        self._prefer(dot.result, len(dot.acc.shape) - 1)

    def _takes_pairs(self, dot: ir.Dot) -> bool:
        """One x86 instruction makes two products for each lane, and LLVM fuses it with the sum where there is VNNI."""
        return dot.a.dtype.is_int and self.machine.is_x86 and dot.a.shape[-1] % 2 == 0

    def _pairs(self, x: Value, axis: int) -> Value:
        build, count = self._build, x.shape[axis] // 2
        even, odd = (build.cast(build(ir.Slice(x, axis, start, count, 2)), ir.i32) for start in (0, 1))
        pairs = build.binary("or", build.binary("and", even, 0xFFFF), build.binary("shl", odd, 16))
        self._prefer(pairs, self.axes.get(x))
        return pairs

    def _pair_dot(self, dot: ir.Dot) -> None:
        last = len(dot.acc.shape) - 1
        layout = Layout(last, panel_width(self.machine, dot.acc.shape[-1], 4))
        a, b = self._pairs(dot.a, last), self._hold(self._pairs(dot.b, last - 1), layout)
        self._replace(dot, PairDot(a, b, self._turned(dot.acc, last)))

    def _dot(self, dot: ir.Dot) -> None:
        """Leaves a product whose operands and sum all have one float type, with the right operand in panels."""
        build, acc, result, last = self._build, dot.acc, dot.result, len(dot.acc.shape) - 1
        dtype = ir.f64 if acc.dtype is ir.f64 else ir.f32
        if acc.dtype.is_int and dot.a.shape[-1] * max(dot.a.dtype.highest, -dot.a.dtype.lowest) ** 2 > _EXACT_IN_F32:
            dtype = ir.f64  # exact at any depth that a tile can have
        layout = Layout(last, panel_width(self.machine, acc.shape[-1], dtype.size))
        a, b = self._cast(dot.a, dtype), self._hold(self._cast(dot.b, dtype), layout)
        acc = self._turned(acc, last)
        adds_later = acc.dtype.is_int
        start = build.const(0, dtype, acc.shape) if adds_later else self._cast(acc, dtype)
        product = build(ir.Dot(a, b, start, dot.precision))
        if adds_later and dtype is ir.f64:
            product = build.cast(product, ir.i64)  # so that a sum beyond 32 bits wraps, and does not saturate
        product = build.cast(product, acc.dtype)
        final = (build.binary("add", acc, product) if adds_later else product).op
        assert final is not None
        final.results, result.op = (result,), final
        self._prefer(result, last)
