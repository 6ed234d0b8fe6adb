"""Computes one vector's worth of any tile, on demand. A result is a scalar if its lanes are known to agree."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.runs import Runs
from tilewright.errors import InternalError, UnsupportedError
from tilewright.ir import Op, Value
from tilewright.llvm.emitter import Reg, lanes_of
from tilewright.targets.cpu.arithmetic import CpuArithmetic
from tilewright.targets.cpu.buffers import Buffer
from tilewright.targets.cpu.indices import (
    Index,
    Place,
    add_offsets,
    at,
    counts_up,
    flattened,
    lane_axis,
    moved,
    reshaped,
    stretched,
)
from tilewright.targets.cpu.layouts import Hold
from tilewright.targets.cpu.memory import Addresses, Memory
from tilewright.targets.cpu.ramps import Ramp, Wrap, ramp


class Zone(enum.Enum):
    """A part of the innermost loop, by what is known there of the bounds that depend on the loop's index."""

    LIVE = "all hold"
    EDGE = "nothing is known"
    DEAD = "none holds"


class Window(NamedTuple):
    """The indices of the innermost loop at which something is live: from `low` up to `high`, if `gate` holds."""

    high: Reg
    low: Reg | None = None
    gate: Reg | None = None


@dataclasses.dataclass
class Cursor:
    """One copy of a loop's body. Code that relies on its zone reports the bounds that it took for granted."""

    zone: Zone = Zone.EDGE
    index: Reg | None = None  # of the innermost loop, whose lanes count up from it
    extent: int = 0
    windows: list[Window] = dataclasses.field(default_factory=list)
    assumes_values: bool = False  # is any value here what it is only because of the zone?
    filled: dict[Value, Buffer] = dataclasses.field(default_factory=dict)  # by earlier sinks, at this place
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
            terms[-1:] = [(which, panel * buffer.stored_shape[-2]), (column, 1)]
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
            elif buffer := cursor.filled.get(value):
                found = self.fetch(buffer, place)
            else:
                assert value.op is not None
                found = self.compute(value.op, place, cursor)
            cursor.known[key] = found
        return found

    def _read_buffer(self, buffer: Buffer, place: Place, cursor: Cursor) -> Reg:
        if buffer.padding and cursor.sweeps(index := place[buffer.layout.axis]):
            cursor.windows.append(Window(buffer.padding[0] - index.offsets[0]))
            if cursor.zone is Zone.DEAD:
                cursor.assumes_values = True
                return buffer.padding[1]
        return self.fetch(buffer, place, stable=True)

    def compute(self, op: Op, place: Place, cursor: Cursor) -> Reg:
        out = self.out
        match op:
            case ir.Const():
                return self.arithmetic.constant(op.value, op.result.dtype)
            case ir.Compare() if cursor.zone is not Zone.EDGE and (known := self._as_bound(op, place, cursor)):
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
        if isinstance(op, ir.Binary) and op.fn == "and" and op.a.dtype.is_bool:
            return self._all(args)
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

    # ---- Ramps

    def _ramp(self, value: Value, axis: int, cursor: Cursor) -> Ramp | None:
        return ramp(value, axis, lambda x: x in self.buffers or x in cursor.filled)

    def _as_bound(self, op: ir.Compare, place: Place, cursor: Cursor) -> Reg | None:
        """What the zone tells of comparing something that counts up along the loop with something fixed."""
        axis = lane_axis(place)
        if op.fn in ("eq", "ne") or op.a.element is not ir.i32 or axis is None or not cursor.sweeps(place[axis]):
            return None
        ramps = self._ramp(op.a, axis, cursor), self._ramp(op.b, axis, cursor)
        if ramps not in ((Ramp(1), Ramp(0)), (Ramp(0), Ramp(1))):
            return None
        left_rises = ramps[0] == Ramp(1)
        turns_true = (op.fn in ("gt", "ge")) == left_rises
        if turns_true and cursor.zone is Zone.LIVE:
            return None  # it is true from the start as often as not, which would leave the zone empty
        out, first = self.out, moved(place, axis, at(self.out.i64(place[axis].offsets[0])))
        a, b = (out.resize(self.read(x, first, cursor), 64, True) for x in (op.a, op.b))
        rising, fixed = (a, b) if left_rises else (b, a)
        if not (out.is_invariant(rising) and out.is_invariant(fixed)):
            return None
        turn = fixed - rising + int((op.fn in ("gt", "lt")) == turns_true)
        overflows = out.icmp("sgt", rising, ir.i32.highest - cursor.extent)
        is_dead = cursor.zone is Zone.DEAD
        cursor.windows.append(Window(out.select(overflows, out.i64(cursor.extent * is_dead), turn)))
        cursor.assumes_values = True
        return out.const("i1", turns_true == is_dead)

    def _stays_straight(self, wrap: Wrap, place: Place, lanes: int, cursor: Cursor) -> Reg:
        """Does no lane after the one at `place` wrap around?"""
        out, op, reach = self.out, wrap.op, wrap.slope * (lanes - 1)
        own = tuple([at(out.i64(0)) if axis is None else place[axis] for axis in wrap.axes])
        own = stretched(own, op.a.shape, out)
        dividend, divisor = self.read(op.a, own, cursor), self.read(op.b, own, cursor)
        remainder = self.arithmetic.binary("rem", op.a.dtype, dividend, divisor)
        fits = out.icmp("ule", dividend, (1 << op.a.dtype.bits - 1) - 1 - reach)
        return fits & out.icmp("sgt", divisor, 0) & out.icmp("slt", remainder + reach, divisor)

    # ---- Global memory

    def _strided(self, access: ir.BoxAccess, place: Place, base: Reg, steps: Sequence[int] = (0,)) -> Addresses:
        """`steps` are what the pointer tile adds to `base` in each lane."""
        terms: list[tuple[Index, Reg | int]] = [(at(self.out.i64(0), steps), 1)]
        terms += [(index, self.scalars[stride]) for index, stride in zip(place, access.strides, strict=True) if stride]
        return self._addresses(self.out.as_pointer(base), access.pointer.pointee.size, terms)

    def address(self, access: ir.BoxAccess, place: Place, cursor: Cursor) -> Addresses:
        own = stretched(place, access.pointer.shape, self.out)
        return self._strided(access, place, self.read(access.pointer, own, cursor))

    def _shortcut(self, access: ir.BoxAccess, place: Place, cursor: Cursor) -> tuple[Addresses, Reg] | None:
        """The addresses as the first lane of the pointer tile gives them, and the condition on which they are right."""
        out, pointer = self.out, access.pointer
        own = stretched(place, pointer.shape, out)
        axis = lane_axis(own)
        if axis is None:
            return self._if_unit_stride(access, place, cursor)
        index, run, holds = own[axis], self.runs.along(pointer, axis), out.const("i1", 1)
        lanes, first = len(index.offsets), moved(own, axis, index.first)
        if max(run.contiguity, run.constancy) % lanes == index.multiple % lanes == index.offsets[0] % lanes == 0:
            slope = int(run.contiguity > run.constancy)
        elif (found := self._ramp(pointer, axis, cursor)) and all(wrap.is_rare(lanes) for wrap in found.wraps):
            slope = found.slope
            for wrap in found.wraps:
                holds &= self._stays_straight(wrap, first, lanes, cursor)
        else:
            return None
        return self._strided(access, place, self.read(pointer, first, cursor), [slope * k for k in range(lanes)]), holds

    def _if_unit_stride(self, access: ir.BoxAccess, place: Place, cursor: Cursor) -> tuple[Addresses, Reg] | None:
        """A stride that is known only at run time is still usually 1."""
        axis = lane_axis(place)
        stride = None if axis is None else access.strides[axis]
        if axis is None or stride is None or self.scalars[stride].number is not None:
            return None
        base = self.read(access.pointer, stretched(place, access.pointer.shape, self.out), cursor)
        where = self._strided(access, moved(place, axis, at(self.out.i64(0))), base, place[axis].offsets)
        where = Addresses(self.out.advance(where.pointer, access.pointer.pointee.size, place[axis].base), where.offsets)
        return where, self.out.icmp("eq", self.scalars[stride], 1)

    def touch(
        self, access: ir.BoxAccess, place: Place, cursor: Cursor, act: Callable[[Addresses, Reg | None], list[Reg]]
    ) -> tuple[list[Reg] | None, Window | None]:
        """Calls `act` with the addresses and the mask, unless no lane is live."""
        out = self.out
        where, holds = self._shortcut(access, place, cursor) or (
            self.address(access, place, cursor),
            out.const("i1", 1),
        )
        live, window = self._liveness(access, place, cursor, where)
        if live.number == 0:
            return None, window
        mask, lanes = None if live.number else live, max(len(index.offsets) for index in place)
        if holds.number == -1:
            return act(where, mask), window

        def side(quick: bool) -> list[Reg]:
            inner = dataclasses.replace(cursor, known=dict(cursor.known), assumes_values=True)
            return [out.splat(x, lanes) for x in act(where if quick else self.address(access, place, inner), mask)]

        return out.branch(holds, lambda: side(True), lambda: side(False)), window

    def _liveness(
        self, access: ir.BoxAccess, place: Place, cursor: Cursor, where: Addresses
    ) -> tuple[Reg, Window | None]:
        """Which lanes are live, as far as the zone does not tell, and the window that the zone stands for, if any."""
        out, window = self.out, None
        swept = next((axis for axis, index in enumerate(place) if cursor.sweeps(index)), None)
        if not where.lanes and out.is_invariant(where.pointer):  # the access could be hoisted out of its zone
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
                window = Window(high, out.resize(self.scalars[lower], 64) - shift if lower else None, self._all(gates))
                cursor.windows.append(window)
                if cursor.zone is Zone.DEAD:
                    cursor.assumes_values = True
                    return out.const("i1", 0), window
                conditions = [c for c in conditions if c not in gates]
        return self._all(conditions), window

    def _all(self, conditions: Sequence[Reg]) -> Reg:
        out = self.out
        ordered = sorted([c for c in conditions if c.number != -1], key=lambda c: lanes_of(c.type))
        if not ordered or any(c.number == 0 for c in ordered):
            return out.const("i1", not ordered)
        return functools.reduce(lambda a, b: out.arith("and", *out.matched(a, b)), ordered)

    def _load(self, op: ir.BoxLoad, place: Place, cursor: Cursor) -> Reg:
        dtype = op.pointer.pointee
        other = self.read(op.other, place, cursor) if op.other else self.arithmetic.constant(0, dtype)

        def load(where: Addresses, mask: Reg | None) -> list[Reg]:
            # An address that rests on the zone may be one that no real lane has, so its load stays in the loop.
            is_fixed = all(index.is_uniform for index in stretched(place, op.pointer.shape, self.out))
            stable = is_fixed and not where.lanes and not op.volatile and not cursor.assumes_values
            return [self.memory.load(dtype, where, mask, other, stable)]

        data, _ = self.touch(op, place, cursor, load)
        return data[0] if data else other
