"""Computes one vector's worth of any tile, on demand. A result is a scalar wherever all its lanes are known to agree."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Sequence

from tilewright import ir

from tilewright.analysis.runs import Runs
from tilewright.analysis.views import source_axes
from tilewright.errors import InternalError, UnsupportedError
from tilewright.ir import Op, Value
from tilewright.llvm.emitter import Reg, lanes_of
from tilewright.targets.cpu.arithmetic import CpuArithmetic
from tilewright.targets.cpu.buffers import Buffer
from tilewright.targets.cpu.indices import Index, Place, add_offsets, at, counts_up, flattened, reshaped, stretched
from tilewright.targets.cpu.layouts import Hold
from tilewright.targets.cpu.memory import Addresses, Memory


class Zone(enum.Enum):
    """A part of the innermost loop, by what is known there of the bounds that depend on the loop's index."""

    LIVE = "all hold"
    EDGE = "nothing is known"
    DEAD = "none holds"


@dataclasses.dataclass
class Cursor:
    """One copy of a loop's body. Code that relies on its zone reports the bounds that it took for granted."""

    zone: Zone = Zone.EDGE
    index: Reg | None = None  # of the innermost loop, whose lanes count up from it
    extent: int = 0
    lows: list[Reg] = dataclasses.field(default_factory=list)
    highs: list[Reg] = dataclasses.field(default_factory=list)
    known: dict[tuple[object, ...], Reg] = dataclasses.field(default_factory=dict)

    def sweeps(self, index: Index) -> bool:
        return (
            self.zone is not Zone.EDGE
            and index.base is self.index
            and len(index.offsets) > 1
            and counts_up(index.offsets)
        )


class Tiles:
    def __init__(self, arithmetic: CpuArithmetic, runs: Runs, scratch: Reg) -> None:
        self.arithmetic, self.out, self.runs, self.scratch = arithmetic, arithmetic.out, runs, scratch
        self.memory = Memory(arithmetic)
        self.scalars: dict[Value, Reg] = {}
        self.buffers: dict[Value, Buffer] = {}

    # ---- Buffers

    def start_of(self, buffer: Buffer) -> Reg:
        return self.out.advance(self.scratch, 1, buffer.offset)

    def _addresses(self, pointer: Reg, size: int, terms: Sequence[tuple[Index, Reg | int]]) -> Addresses:
        """`pointer` plus each index times its stride."""
        out, parts, offsets = self.out, [], [0]
        for index, stride in terms:
            step = stride if isinstance(stride, int) else stride.number
            if step is not None:
                parts.append(index.base * step)
                offsets = add_offsets(offsets, [offset * step for offset in index.offsets])
            else:
                assert isinstance(stride, Reg)
                for part in (index.base, at(out.i64(0), index.offsets).value(out)):
                    parts.append(out.arith("mul", *out.matched(part, stride)))
        return Addresses(out.advance(pointer, size, *parts), at(out.i64(0), offsets).offsets)

    def locate(self, buffer: Buffer, place: Place) -> Addresses:
        terms = list(zip(place, buffer.strides, strict=True))
        if panel := buffer.layout.panel:
            which, column = place[-1].divided(panel, self.out)
            terms[-1:] = [(which, panel * buffer.shape[-2]), (column, 1)]
        return self._addresses(self.start_of(buffer), buffer.element.size, terms)

    def fetch(self, buffer: Buffer, place: Place, stable: bool = False) -> Reg:
        return self.memory.load(buffer.element, self.locate(buffer, place), stable=stable)

    def put(self, buffer: Buffer, place: Place, data: Reg) -> None:
        self.memory.store(buffer.element, self.locate(buffer, place), data)

    # ---- Values

    def read(self, value: Value, place: Place, cursor: Cursor) -> Reg:
        if not value.shape:
            return self.scalars[value]
        key = (value, *[index.key for index in place])
        found = cursor.known.get(key)
        if found is None:
            if buffer := self.buffers.get(value):
                found = self._read_buffer(buffer, place, cursor)
            else:
                assert value.op is not None
                found = self.compute(value.op, place, cursor)
            cursor.known[key] = found
        return found

    def _read_buffer(self, buffer: Buffer, place: Place, cursor: Cursor) -> Reg:
        if buffer.padding and cursor.sweeps(index := place[buffer.layout.axis]):
            cursor.highs.append(buffer.padding[0] - index.offsets[0])
            if cursor.zone is Zone.DEAD:
                return buffer.padding[1]
        return self.fetch(buffer, place, stable=True)

    def compute(self, op: Op, place: Place, cursor: Cursor) -> Reg:
        out = self.out
        match op:
            case ir.Const():
                return self.arithmetic.constant(op.value, op.result.dtype)
            case ir.Compare() if cursor.zone is Zone.DEAD and (known := self._beyond_bound(op, place, cursor)):
                return known
            case ir.Elementwise():
                return self.apply(op, [self.read(x, place, cursor) for x in op.operands])
            case ir.Arange():
                return place[0].value(out, 32)
            case ir.Broadcast():
                return self.read(op.x, stretched(place, op.x.shape, out), cursor)
            case ir.Reshape():
                buffer = self.buffers.get(op.x)
                if buffer and buffer.is_row_major and not op.keeps_axes:
                    flat = [(flattened(place, op.shape, out), 1)]
                    where = self._addresses(self.start_of(buffer), buffer.element.size, flat)
                    return self.memory.load(buffer.element, where, stable=True)
                return self.read(op.x, reshaped(place, op.shape, op.x.shape, out), cursor)
            case ir.Permute():
                return self.read(op.x, tuple([place[op.order.index(axis)] for axis in range(len(place))]), cursor)
            case ir.Slice():
                return self.read(op.x, moved(place, op.axis, place[op.axis].times(op.step).shifted(op.start)), cursor)
            case ir.Concat():
                return self._join(op, place, cursor)
            case ir.Gather():
                index = self.read(op.index, place, cursor)
                index = out.intrinsic(index.type, "umin", index, out.like(index, op.x.shape[op.axis] - 1))
                return self.read(op.x, moved(place, op.axis, at(out.resize(index, 64))), cursor)
            case ir.Reduce():
                x, axis = op.inputs[0], op.axis
                places = [(*place[:axis], at(out.i64(k)), *place[axis:]) for k in range(x.shape[axis])]
                parts = [self.read(x, each, cursor) for each in places]
                return functools.reduce(lambda left, right: self.combine(op, [left], [right])[0], parts)
            case ir.BoxLoad():
                return self._load(op, place, cursor)
            case Hold():
                return self.read(op.x, place, cursor)
        raise InternalError(f"{op.mnemonic} cannot be computed on demand", op.span)

    def apply(self, op: Op, args: Sequence[Reg]) -> Reg:
        if isinstance(op, ir.Select):
            if args[0].number is not None:
                return args[1 if args[0].number else 2]
            return self.out.choose(*args)
        if isinstance(op, ir.Const):
            return self.arithmetic.constant(op.value, op.result.dtype)
        return self.arithmetic.apply(op, self.out.matched(*args))

    def _join(self, op: ir.Concat, place: Place, cursor: Cursor) -> Reg:
        out, index = self.out, place[op.axis]
        within = moved(place, op.axis, at(out.i64(0)))
        if index.is_constant and index.is_uniform:
            return self.read(op.b if index.offsets[0] else op.a, within, cursor)
        sides = [self.read(x, within, cursor) for x in (op.a, op.b)]
        return out.choose(out.icmp("eq", index.value(out, 32), 0), *sides)

    def combine(self, op: ir.Combining, left: Sequence[Reg], right: Sequence[Reg]) -> list[Reg]:
        return self._run_lanewise(op.combine, dict(zip(op.combine.args, [*left, *right], strict=True)))

    def _run_lanewise(self, block: ir.Block, values: dict[Value, Reg]) -> list[Reg]:
        def get(value: Value) -> Reg:
            return values.get(value) or self.scalars[value]

        for op in block.ops:
            if isinstance(op, ir.If):
                sides = [self._run_lanewise(side, values) for side in op.blocks]
                for result, *choices in zip(op.results, *sides, strict=True):
                    values[result] = self.out.choose(get(op.condition), *choices)
            elif isinstance(op, ir.Elementwise | ir.Const):
                values[op.result] = self.apply(op, [get(x) for x in op.operands])
            else:
                raise UnsupportedError(f"the CPU cannot run `{op.mnemonic}` inside a combining function", op.span)
        return [get(value) for value in block.yields]

    # ---- Comparisons that bound the loop

    def _beyond_bound(self, op: ir.Compare, place: Place, cursor: Cursor) -> Reg | None:
        """In the dead zone, the outcome of comparing something that counts up along the loop with something fixed."""
        if op.fn in ("eq", "ne") or op.a.element is not ir.i32 or len(place) == 0:
            return None
        axes = [axis for axis, index in enumerate(place) if not index.is_uniform]
        if len(axes) != 1 or not cursor.sweeps(place[axes[0]]):
            return None
        slopes = _slope(op.a, axes[0]), _slope(op.b, axes[0])
        if slopes not in ((1, 0), (0, 1)):
            return None
        out, first = self.out, moved(place, axes[0], at(self.out.i64(place[axes[0]].offsets[0])))
        rising, fixed = (out.resize(self.read(x, first, cursor), 64, True) for x in (op.a, op.b)[:: slopes[0] or -1])
        if not (out.is_invariant(rising) and out.is_invariant(fixed)):
            return None
        rises_into_truth = (op.fn in ("gt", "ge")) == (slopes[0] == 1)
        threshold = fixed - rising + int((op.fn in ("gt", "lt")) == rises_into_truth)
        wraps = out.icmp("sgt", rising, ir.i32.highest - cursor.extent)
        cursor.highs.append(out.select(wraps, out.i64(cursor.extent), threshold))
        return out.const("i1", rises_into_truth)

    # ---- Global memory

    def address(self, access: ir.BoxAccess, place: Place, cursor: Cursor) -> Addresses:
        out, pointer = self.out, access.pointer
        terms: list[tuple[Index, Reg | int]] = [
            (index, self.scalars[stride]) for index, stride in zip(place, access.strides, strict=True) if stride
        ]
        own = list(stretched(place, pointer.shape, out))
        for axis, index in enumerate(own):
            lanes = len(index.offsets)
            if lanes > 1 and not lanes_of(index.base.type) and counts_up(index.offsets):
                run = self.runs.along(pointer, axis)
                group = max(run.contiguity, run.constancy)
                if group >= lanes and group % lanes == index.multiple % lanes == index.offsets[0] % lanes == 0:
                    own[axis] = Index(index.base, index.offsets[:1], index.multiple)  # one lane tells them all
                    terms.append((at(out.i64(0), range(lanes)), int(run.contiguity > run.constancy)))
        base = out.as_pointer(self.read(pointer, tuple(own), cursor))
        return self._addresses(base, pointer.pointee.size, terms)

    def liveness(self, access: ir.BoxAccess, place: Place, cursor: Cursor, where: Addresses) -> tuple[Reg, Reg | None]:
        """Which lanes are live, as far as the zone does not tell, and the loop index from which none is, if any."""
        out, high = self.out, None
        swept = next((axis for axis, index in enumerate(place) if cursor.sweeps(index)), None)
        if not where.lanes:  # the access could be hoisted out of its zone
            swept = None
        conditions = []
        for axis, index in enumerate(place):
            for predicate, bound in (("sge", access.lower[axis]), ("slt", access.upper[axis])):
                if bound and axis != swept:
                    conditions.append(out.icmp(predicate, *out.matched(index.value(out, 32), self.scalars[bound])))
        if access.mask:
            conditions.append(self.read(access.mask, stretched(place, access.mask.shape, out), cursor))
        if swept is not None:
            gates = [c for c in conditions if not lanes_of(c.type) and out.is_invariant(c)]
            lower, upper, shift = access.lower[swept], access.upper[swept], place[swept].offsets[0]
            if gates or lower or upper:
                high = out.resize(self.scalars[upper], 64) - shift if upper else out.i64(cursor.extent)
                cursor.highs.append(high := out.select(self._all(gates), high, 0))
                cursor.lows += [out.resize(self.scalars[lower], 64) - shift] if lower else []
                if cursor.zone is Zone.DEAD:
                    return out.const("i1", 0), high
                conditions = [c for c in conditions if c not in gates]
        return self._all(conditions), high

    def _all(self, conditions: Sequence[Reg]) -> Reg:
        out = self.out
        ordered = sorted([c for c in conditions if c.number != -1], key=lambda c: lanes_of(c.type))
        if not ordered or any(c.number == 0 for c in ordered):
            return out.const("i1", not ordered)
        return functools.reduce(lambda a, b: out.arith("and", *out.matched(a, b)), ordered)

    def _load(self, op: ir.BoxLoad, place: Place, cursor: Cursor) -> Reg:
        where = self.address(op, place, cursor)
        live, _ = self.liveness(op, place, cursor, where)
        # In the dead zone an address may come from a fill value that no real lane has, so its load stays in the loop.
        stable = not where.lanes and not op.volatile and cursor.zone is not Zone.DEAD
        if live.number == -1:
            return self.memory.load(op.pointer.pointee, where, stable=stable)
        other = self.read(op.other, place, cursor) if op.other else self.arithmetic.constant(0, op.pointer.pointee)
        return other if live.number == 0 else self.memory.load(op.pointer.pointee, where, live, other, stable)


def moved(place: Place, axis: int, index: Index) -> Place:
    return (*place[:axis], index, *place[axis + 1 :])


def _slope(value: Value, axis: int, depth: int = 6) -> int | None:
    """By how much an integer tile grows with each step along `axis`, if that is a constant."""
    op = value.op
    if not value.shape or value.shape[axis] == 1 or isinstance(op, ir.Const):
        return 0
    if isinstance(op, ir.Arange):
        return 1
    if not depth or op is None:
        return None
    if (axes := source_axes(op)) is not None:
        source = axes[axis]
        return 0 if source is None else _slope(op.operands[0], source, depth)
    if isinstance(op, ir.Binary) and op.fn in ("add", "sub"):
        a, b = _slope(op.a, axis, depth - 1), _slope(op.b, axis, depth - 1)
        return None if a is None or b is None else a + b if op.fn == "add" else a - b
    return _slope(op.x, axis, depth - 1) if isinstance(op, ir.Hint) else None
