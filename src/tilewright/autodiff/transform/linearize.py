"""Forward mode: beside each op, the ops that give its results' tangents.

    x = load p                  dx = tangent_load p
    y = x * w            ->     dy = scale(dx, w)          (and + scale(dw, x), if w varies)
    store q, y                  tangent_store q, dy

Loops and branches carry tangents beside their values. Every new op is linear in the tangents, which is all that
`transpose` needs to make reverse mode of it. A tangent that is zero is None. Many of the new ops are dead.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.autodiff.transform import combining, refusals
from tilewright.autodiff.transform.activity import Activity, carriers
from tilewright.autodiff.transform.memory import Buffers, Memory, Question
from tilewright.autodiff.transform.ops import Scale, TangentLoad, TangentStore, Underivable, wide
from tilewright.autodiff.transform.partials import partials_of
from tilewright.ir import Op, Value
from tilewright.ir.derivatives import FromAssembly, Routine, WithDerivative
from tilewright.language.context import Context
from tilewright.language.conversion import fit
from tilewright.language.tensor import tensor

Tangent = Value | None

_VIEWS = ir.Broadcast | ir.Reshape | ir.Permute | ir.Slice | ir.Concat | ir.Gather | ir.Select
_OPAQUE = ir.InlineAsm | ir.ExternCall | FromAssembly
_FROM_BITS = "this float is made from the bits of one that varies, so it has no derivative"


def linearize(kernel: ir.Kernel, question: Question, reread: Buffers, build: Context) -> None:
    memory = Memory(kernel, question.buffer_of)
    activity = Activity(kernel, memory, question.inputs, reread)
    Linearizer(build, kernel, memory, activity, question.outputs | activity.buffers & reread).rewrite(kernel.body)


class Linearizer:
    def __init__(self, build: Context, kernel: ir.Kernel, memory: Memory, activity: Activity, kept: Buffers) -> None:
        self.build, self._kernel, self._memory, self._activity = build, kernel, memory, activity
        self._kept = kept  # the buffers whose tangents are stored
        self.tangents: dict[Value, Value] = {}
        self._bits: set[Value] = set()  # integers that vary, beyond those that `Activity` has seen
        self._sites = itertools.count()

    def rewrite(self, block: ir.Block) -> None:
        ops = block.take_ops()
        with self.build.inside(block):
            self.extend(ops)

    def extend(self, ops: Iterable[Op]) -> None:
        """Appends `ops` and their tangents to the current block."""
        for op in ops:
            self.build.span = op.span
            if isinstance(op, ir.For | ir.While):
                self._loop(op)
            elif isinstance(op, ir.If):
                self._branch(op)
            else:
                self.build.block.ops.append(op)
                self._follow(op)

    # ---- Arithmetic on tangents

    def dense(self, value: Value) -> Value:
        """The tangent of `value`, even if it is zero."""
        return self.tangents.get(value) or self.build.const(0, wide(value.dtype), value.shape)

    def widened(self, value: Value) -> Value:
        return self.build.cast(value, wide(value.dtype))

    def _scaled(self, tangent: Tangent, factor: Value) -> Tangent:
        if constant(factor) == 1:
            return tangent
        return tangent and self.build(Scale(tangent, self.build.cast(factor, tangent.dtype)))

    def _negated(self, tangent: Tangent) -> Tangent:
        return tangent and self.build(ir.Unary("neg", tangent))

    def _sum(self, *terms: Tangent) -> Tangent:
        present = [term for term in terms if term]
        return functools.reduce(functools.partial(self.build.binary, "add"), present) if present else None

    # ---- Control flow

    def _varying(self, values: Sequence[Value]) -> list[int]:
        return [at for at, value in enumerate(values) if value.element.is_float and value in self._activity.values]

    def _declare(self, values: Sequence[Value], slots: list[int], op: Op | None = None) -> list[Value]:
        for at in slots:
            self.tangents[values[at]] = Value(ir.Type(wide(values[at].dtype), values[at].shape), op)
        return [self.tangents[values[at]] for at in slots]

    def _yield_tangents(self, block: ir.Block, slots: list[int]) -> None:
        with self.build.inside(block):
            block.yields += [self.dense(block.yields[at]) for at in slots]

    def _loop(self, loop: ir.For | ir.While) -> None:
        slots, count = self._varying(loop.results), len(loop.inits)
        loop.inits += tuple(self.dense(loop.inits[at]) for at in slots)
        for block in loop.blocks:
            block.args += self._declare(block.args[len(block.args) - count :], slots)
            self.rewrite(block)
        self._yield_tangents(loop.body, slots)
        loop.results += tuple(self._declare(loop.results, slots, loop))
        self.build.block.ops.append(loop)

    def _branch(self, op: ir.If) -> None:
        slots = self._varying(op.results)
        for block in op.blocks:
            self.rewrite(block)
            self._yield_tangents(block, slots)
        op.results += tuple(self._declare(op.results, slots, op))
        self.build.block.ops.append(op)

    # ---- Memory

    def _load(self, op: ir.Load) -> Tangent:
        build, activity = self.build, self._activity
        type = ir.Type(wide(op.result.dtype), op.result.shape)
        if activity.is_untraceable(op.pointer):
            problem = "this load's pointer comes from no argument, so its gradient would have nowhere to go"
            return build(Underivable(type, problem, "pass the array, or pass the value through `tl.detach`"))
        loaded = None
        if activity.reads_varying(op.pointer):
            if op.pointer in activity.values:
                return build(Underivable(type, "a load through a pointer that was cast has no derivative"))
            loaded = build(TangentLoad(op.pointer, op.mask, next(self._sites)))
        if op.mask and op.other in self.tangents:
            return build.select(op.mask, loaded or build(ir.Const(0.0, type)), self.tangents[op.other])
        return loaded

    def _write(self, op: ir.Store | ir.Atomic | ir.AtomicCas) -> None:
        build, activity = self.build, self._activity
        if self._kept.isdisjoint(self._memory.buffers(op.pointer)):
            return
        adds = isinstance(op, ir.Atomic) and op.fn == "add"
        if op.pointer not in activity.values and (adds or isinstance(op, ir.Store)):
            if op.value.dtype.is_float and (op.value in self.tangents or not adds):
                build.emit(TangentStore(op.pointer, op.mask, next(self._sites), self.dense(op.value), adds))
            return
        what = "a store through a pointer that was cast" if isinstance(op, ir.Store) or adds else "this atomic"
        for at in self._memory.params(op.pointer) or ():
            if (param := self._kernel.params[at]).pointee.is_float:
                refused = build(Underivable(ir.Type(wide(param.pointee)), f"{what} has no derivative"))
                build.emit(TangentStore(param, None, next(self._sites), refused))

    # ---- Single ops

    def _holds_bits(self, value: Value) -> bool:
        return value.element.is_int and (value in self._bits or value in self._activity.values)

    def _follow(self, op: Op) -> None:
        if isinstance(op, ir.Store | ir.Atomic | ir.AtomicCas):
            self._write(op)
            return
        varying = [x for x in carriers(op) if x in self.tangents or self._holds_bits(x)]
        floats = [result for result in op.results if result.element.is_float]
        if varying and not isinstance(op, ir.Load | ir.Combining):
            self._bits.update(result for result in op.results if result.element.is_int and result.element is not ir.i1)
        if floats and (varying or isinstance(op, ir.Load | Underivable) or self._activity.exposes(op)):
            found = zip(floats, self._tangents_of(op, floats), strict=True)
            self.tangents.update({result: tangent for result, tangent in found if tangent})

    def _tangents_of(self, op: Op, results: list[Value]) -> Sequence[Tangent]:
        types = [ir.Type(wide(result.dtype), result.shape) for result in results]
        if isinstance(op, Underivable):
            return [self.build(Underivable(types[0], op.problem, op.hint))]
        if isinstance(op, _OPAQUE):
            return [self.build(refusals.opaque(op, type)) for type in types]
        if isinstance(op, ir.Bitcast) or (isinstance(op, ir.Cast) and op.x.dtype.is_int):
            return [self.build(Underivable(types[0], _FROM_BITS, refusals.GIVE_A_RULE))]
        if isinstance(op, ir.Combining):
            return combining.tangents_of(self, op)
        return [self._tangent_of(op)]

    def _tangent_of(self, op: Op) -> Tangent:
        build, d = self.build, self.tangents.get
        match op:
            case ir.Load():
                return self._load(op)
            case ir.Cast(x) | ir.Microscaled(x) | ir.Hint(x) | WithDerivative(_, Value() as x):
                return build.cast(self.dense(x), wide(op.result.dtype))
            case ir.Unary("neg", x):
                return self._negated(d(x))
            case ir.Binary("add" | "add_rn", a, b):
                return self._sum(d(a), d(b))
            case ir.Binary("sub", a, b):
                return self._sum(d(a), self._negated(d(b)))
            case ir.Binary("mul" | "mul_rn", a, b):
                return self._sum(self._scaled(d(a), b), self._scaled(d(b), a))
            case ir.Fma(a, b, c):
                return self._sum(self._scaled(d(a), b), self._scaled(d(b), a), d(c))
            case ir.Binary("div" | "div_rn", a, b):
                numerator = self._sum(d(a), self._negated(self._scaled(d(b), op.result)))
                return self._scaled(numerator, build.binary("div", build.like(b, 1), b))
            case ir.Binary("min" | "max" | "min_nan" | "max_nan", a, b):
                return build.select(build.compare("eq", op.result, b), self.dense(b), self.dense(a))
            case ir.Unary(name) | ir.Binary(name) | Routine(_, name):
                return self._by_partials(name, op)
            case ir.Dot():
                return self._dot(op)
        assert isinstance(op, _VIEWS), op
        copy = op.clone({x: self.dense(x) for x in carriers(op)})
        return build(copy)

    def _by_partials(self, name: str, op: Op) -> Tangent:
        build, dtype = self.build, wide(op.result.dtype)
        result, *args = (tensor(build, self.widened(x) if x.dtype.is_float else x) for x in (op.result, *op.operands))
        terms = [
            self._scaled(build.cast(self.tangents[x], dtype), fit(build, partial, result.dtype, x.shape).handle)
            for x, partial in zip(op.operands, partials_of(name, result, *args), strict=True)
            if partial is not None and x in self.tangents
        ]
        return self._sum(*terms)

    def _dot(self, op: ir.Dot) -> Value:
        """Tangents are rounded as the operands were, so that the same tensor cores multiply them."""
        build, total = self.build, self.dense(op.acc)
        dtype = ir.bf16 if op.a.dtype.bits == 8 else op.a.dtype
        for a, b in (self.tangents.get(op.a), op.b), (op.a, self.tangents.get(op.b)):
            if a and b:
                total = build(ir.Dot(self._rounded(a, dtype), self._rounded(b, dtype), total, op.precision))
        return total

    def _rounded(self, x: Value, dtype: ir.DType) -> Value:
        """Before any transposition, where it may cancel with the widening of a load."""
        if isinstance(x.op, ir.Permute) and x.dtype is not dtype:
            return self.build(ir.Permute(self._rounded(x.op.x, dtype), x.op.order))
        return self.build.cast(x, dtype)
