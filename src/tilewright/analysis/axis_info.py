"""Runs of equal or consecutive elements in integer and pointer tiles, and the powers of two that divide them.

This is what makes wide accesses legal where an address is not a box. Along an axis holding

    8 9 10 11 24 25 26 27

the contiguity is 4 (each aligned group of four counts up by one), the constancy is 1, and the divisor is 8 (it divides
the first element of each such group). Pointers count up by one element, and their divisors are in bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.ranges import Ranges, constant
from tilewright.analysis.views import source_axes, varying_source
from tilewright.ir import Value

UNBOUNDED = 1 << 30


def power_dividing(number: int) -> int:
    return min(number & -number, UNBOUNDED) or UNBOUNDED


def padded(extent: int) -> int:
    """The next power of two."""
    return 1 << (extent - 1).bit_length()


class AxisInfo(NamedTuple):
    contiguity: int = 1
    constancy: int = 1
    divisor: int = 1

    def divisor_at(self, group: int, unit: int = 1) -> int:
        """What divides the first element of each aligned group of that size."""
        return self.divisor if group >= self.contiguity else min(self.divisor, group * unit)

    @property
    def aligned(self) -> int:
        """The length of runs that start at a multiple of their length, and so never cross zero or wrap."""
        return min(self.contiguity, self.divisor)


def _unit(value: Value) -> int:
    return value.pointee.size if value.element.is_pointer else 1


def _meet(a: AxisInfo, b: AxisInfo, unit: int, constancy: int = UNBOUNDED) -> AxisInfo:
    contiguity = min(a.contiguity, b.contiguity, constancy)
    divisor = min(a.divisor_at(contiguity, unit), b.divisor_at(contiguity, unit))
    return AxisInfo(contiguity, min(a.constancy, b.constancy, constancy), divisor)


class AxisInfoAnalysis:
    """Holds one `AxisInfo` per axis of each value, and a single one for a scalar."""

    def __init__(self, kernel: ir.Kernel, ranges: Ranges) -> None:
        self.ranges = ranges
        self._known: dict[Value, tuple[AxisInfo, ...]] = {
            param: (AxisInfo(divisor=max(facts.divisor, _unit(param))),)
            for param, facts in zip(kernel.params, kernel.facts, strict=True)
        }
        self._visit(kernel.body)

    def of(self, value: Value) -> tuple[AxisInfo, ...]:
        return self._known.get(value) or (AxisInfo(divisor=_unit(value)),) * max(len(value.shape), 1)

    def along(self, value: Value, axis: int) -> AxisInfo:
        """As `of`, for a value that is stretched over a larger shape."""
        if value.shape and value.shape[axis] > 1:
            return self.of(value)[axis]
        return AxisInfo(1, UNBOUNDED, self.divisor(value))

    def divisor(self, value: Value) -> int:
        """What divides every element."""
        unit = _unit(value)
        return max([run.divisor_at(1, unit) for run in self.of(value)])

    def _visit(self, block: ir.Block) -> None:
        for op in block.ops:
            if isinstance(op, ir.For | ir.While):
                self._visit_loop(op)
            elif isinstance(op, ir.If):
                self._visit(op.then)
                self._visit(op.otherwise)
                for result, a, b in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                    self._known[result] = self._either(self.of(a), b)
            elif op.blocks and not isinstance(op, ir.Combining):
                self._visit(*op.blocks)
            elif len(op.results) == 1 and (found := self._of_result(op)):
                self._known[op.result] = tuple(found)

    def _either(self, infos: Sequence[AxisInfo], value: Value) -> tuple[AxisInfo, ...]:
        return tuple([_meet(a, b, _unit(value)) for a, b in zip(infos, self.of(value), strict=True)])

    def _visit_loop(self, loop: ir.For | ir.While) -> None:
        if isinstance(loop, ir.For):
            self._known[loop.index] = (AxisInfo(divisor=min(self.divisor(loop.start), self.divisor(loop.step))),)
        # Starting from an earlier visit's answer keeps nested loops from costing a power of their depth.
        pairs = zip(loop.results, loop.inits, strict=True)
        state = [self._either(self._known.get(result) or self.of(init), init) for result, init in pairs]
        while True:
            for values in (loop.results, *(block.args for block in loop.blocks)):
                self._known.update(zip(values[len(values) - len(state) :], state, strict=True))
            for block in loop.blocks:
                self._visit(block)
            following = [self._either(infos, value) for infos, value in zip(state, loop.body.yields, strict=True)]
            if following == state:
                return
            state = following

    def _of_result(self, op: ir.Op) -> Sequence[AxisInfo] | None:
        result = op.result
        if result.element.is_float:
            return None
        if (axes := source_axes(op)) is not None:
            x = op.operands[0]
            repeated = AxisInfo(1, UNBOUNDED, self.divisor(x))
            return [repeated if axis is None else self.of(x)[axis] for axis in axes] or [repeated]
        match op:
            case ir.Const():
                return [AxisInfo(1, UNBOUNDED, power_dividing(int(op.value)))] * max(len(result.shape), 1)
            case ir.Arange():
                return [AxisInfo(padded(op.length), 1, UNBOUNDED)]
            case ir.Hint(x, "between"):
                return self.of(x)
            case ir.Hint():
                return [self._hinted(op, run, amount) for run, amount in zip(self.of(op.x), op.amounts, strict=True)]
            case ir.Reshape(x, shape) if x.shape and shape:
                inner, group = self.of(x)[-1], min(power_dividing(x.shape[-1]), power_dividing(shape[-1]))
                return [AxisInfo(divisor=self.divisor(x))] * (len(shape) - 1) + [_meet(inner, inner, _unit(x), group)]
            case ir.InlineAsm() | ir.ExternCall():
                return None
            case ir.Elementwise():
                return [self._elementwise(op, *infos) for infos in zip(*map(self.of, op.operands), strict=True)]
        return None

    def _hinted(self, op: ir.Hint, run: AxisInfo, amount: int) -> AxisInfo:
        amount = power_dividing(amount)
        if op.kind == "multiple_of":
            return run._replace(divisor=max(run.divisor, amount))
        if op.kind == "constant":
            return run._replace(constancy=max(run.constancy, amount))
        return run._replace(contiguity=max(run.contiguity, amount))

    def _elementwise(self, op: ir.Elementwise, *infos: AxisInfo) -> AxisInfo:
        a, unit = infos[0], _unit(op.result)
        constancy = min([run.constancy for run in infos])
        match op:
            case ir.AddPtr():
                b = infos[1]
                length = max(min(a.contiguity, b.constancy), min(a.constancy, b.contiguity))
                return AxisInfo(length, constancy, min(a.divisor_at(length, unit), b.divisor_at(length) * unit))
            case ir.Binary():
                found = self._binary(op, a, infos[1], constancy)
                if op.result.dtype.bits < 32 or not op.result.dtype.is_signed:  # these may wrap, even in an address
                    return found._replace(contiguity=found.aligned)
                return found
            case ir.Compare() if op.a.dtype.is_int and op.fn not in ("eq", "ne"):
                index, limit = (a, infos[1]) if op.fn in ("lt", "ge") else (infos[1], a)
                return AxisInfo(1, max(constancy, min(index.aligned, limit.constancy, limit.divisor_at(1))))
            case ir.Select():
                return _meet(infos[1], infos[2], unit, a.constancy)
            case ir.Cast() if op.x.dtype.is_int and op.to.bits > 1:
                widens = op.to.bits > op.x.dtype.bits and op.to.is_signed
                return a if widens else a._replace(contiguity=min(a.aligned, 1 << op.to.bits - 1))
            case ir.Bitcast() if not op.x.element.is_float:
                same_steps = _unit(op.x) == unit and op.to.bits == 64
                return a if same_steps else AxisInfo(1, constancy, max(a.divisor_at(1, _unit(op.x)), unit))
            case ir.Unary("neg"):
                return AxisInfo(1, constancy, a.divisor_at(1))
        return AxisInfo(1, constancy, unit)

    def _binary(self, op: ir.Binary, a: AxisInfo, b: AxisInfo, constancy: int) -> AxisInfo:
        a_all, b_all, number = a.divisor_at(1), b.divisor_at(1), constant(op.b)
        match op.fn:
            case "add" | "sub":
                length = max(min(a.contiguity, b.constancy), min(a.constancy, b.contiguity) if op.fn == "add" else 1)
                return AxisInfo(length, constancy, min(a.divisor_at(length), b.divisor_at(length)))
            case "mul":
                return AxisInfo(1, constancy, min(a_all * b_all, UNBOUNDED))
            case "min" | "max" | "or" | "xor":
                return AxisInfo(1, constancy, min(a_all, b_all))
            case "div" | "rem":
                # Division truncates, so a run of negative numbers may straddle a step.
                length = min(a.aligned, b.constancy, b_all) if self.ranges.of(op.a)[0] >= 0 else 1
                if op.fn == "rem":
                    return AxisInfo(length, constancy, min(a.divisor_at(length), b_all))
                exact = isinstance(number, int) and number > 0 and a_all % number == 0
                return AxisInfo(1, max(constancy, length), a_all // int(number or 1) if exact else 1)
            case "and" if isinstance(number, int):
                length = min(a.aligned, power_dividing(number + 1))
                return AxisInfo(length, max(constancy, min(a.aligned, b_all)), max(a.divisor_at(length), b_all))
            case "shl" if isinstance(number, int) and 0 <= number < 30:
                return AxisInfo(1, constancy, min(a_all << number, UNBOUNDED))
            case "shr" if isinstance(number, int) and 0 <= number < 30:
                return AxisInfo(1, max(constancy, min(a.aligned, 1 << number)), max(a_all >> number, 1))
        return AxisInfo(1, constancy, 1)

    # ---- Accesses

    def contiguous_axis(self, box: ir.BoxAccess) -> int | None:
        """The axis along which neighbouring elements are known to be neighbours in memory."""
        lengths = [(self.contiguity(box, axis), axis) for axis in range(len(box.shape))]
        return max(lengths)[1] if max(lengths)[0] > 1 else None

    def contiguity(self, box: ir.BoxAccess, axis: int) -> int:
        run, stride = self.along(box.pointer, axis), box.strides[axis]
        length = run.contiguity if stride is None else run.constancy if constant(stride) == 1 else 1
        return min(length, padded(box.shape[axis]))

    def aligned_group(self, box: ir.BoxAccess, axis: int) -> int:
        """How many elements along `axis` are contiguous and aligned to their total size, whatever is live."""
        unit, length = box.pointer.pointee.size, self.contiguity(box, axis)
        divisor = self.along(box.pointer, axis).divisor_at(length, unit) // unit
        others = [self.divisor(s) for at, s in enumerate(box.strides) if s is not None and at != axis]
        return max(min(length, divisor, *others), 1)

    def live_group(self, box: ir.BoxAccess, axis: int, bounds: bool = True) -> int:
        """How many elements along `axis` are all live or all dead. Without `bounds`, the bounds are left out."""
        limits = [self.divisor(b) for b in (box.lower[axis], box.upper[axis]) if b is not None and bounds]
        mask = UNBOUNDED if box.mask is None else self.along(box.mask, axis).constancy
        return min(power_dividing(box.shape[axis]), mask, *limits)

    def usual_group(self, box: ir.BoxAccess, axis: int) -> int:
        """As `live_group`, but for the few groups in which a range of indices starts or ends."""
        return min(power_dividing(box.shape[axis]), self._usual_run(box.mask, axis) if box.mask else UNBOUNDED)

    def _usual_run(self, mask: Value, axis: int, depth: int = 0) -> int:
        length, source = self.along(mask, axis).constancy, varying_source(mask, axis)
        match source:
            case Value(ir.Binary("and", a, b)), int(along) if depth < 4:
                return max(length, min(self._usual_run(x, along, depth + 1) for x in (a, b)))
            case Value(ir.Compare("lt" | "le" | "gt" | "ge", a, b)), int(along) if a.element.is_int:
                left, right = self.along(a, along), self.along(b, along)
                return max(length, min(left.contiguity, right.constancy), min(left.constancy, right.contiguity))
        return length


def analyse_axes(kernel: ir.Kernel) -> AxisInfoAnalysis:
    return AxisInfoAnalysis(kernel, Ranges(kernel))
