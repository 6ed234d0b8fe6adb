"""What values an integer can take.

`Ranges.of` is sound: arithmetic that might wrap gives the whole range of its type. It rests on one assumption, that a
program's number (its id, or its place in the whole grid) times a tile size fits its type. `Ranges.maybe_negative` is
weaker, and serves the affine part of an address, which may be assumed not to wrap.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import Value

Range = tuple[int, int]  # both ends included

LARGEST_TILE_SIZE = 1 << 20
_VIEWS = (ir.Broadcast, ir.Reshape, ir.Permute, ir.Slice, ir.Hint, ir.Gather)


def constant(value: Value | None) -> int | float | None:
    return value.op.value if value is not None and isinstance(value.op, ir.Const) else None


def _is_linearising(op: ir.Binary) -> bool:
    """Could it be a step of `x + y * num_programs(0)`? A product of two ids could not."""
    return op.fn == "add" or (op.fn == "mul" and any(isinstance(x.op, ir.NumPrograms) for x in op.operands))


class Ranges:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._ranges: dict[Value, Range] = {}
        self._program_numbers: set[Value] = set()
        for param, facts in zip(kernel.params, kernel.facts, strict=True):
            if facts.non_negative and param.element.is_int:
                self._ranges[param] = 0, param.dtype.highest
        for op in kernel.walk():
            if isinstance(op, ir.For):
                self._ranges[op.index] = self._of_index(op)
            elif len(op.results) == 1 and op.result.element.is_int:
                found, dtype = self._of_result(op), op.result.dtype
                if found and dtype.lowest <= found[0] <= found[1] <= dtype.highest:
                    self._ranges[op.result] = found
        self._kernel = kernel

    def of(self, value: Value) -> Range:
        return self._ranges.get(value) or (value.dtype.lowest, value.dtype.highest)

    def _of_index(self, loop: ir.For) -> Range:
        (first_low, first_high), (stop_low, stop_high), (step_low, step_high) = map(self.of, loop.operands[:3])
        if step_low >= 0:
            last = max(stop_high - 1, first_low)
            if step_low == step_high > 0 and first_low == first_high:
                last -= (last - first_low) % step_low
            return first_low, last
        if step_high <= 0:
            return min(stop_low + 1, first_high), first_high
        return min(first_low, stop_low), max(first_high, stop_high)

    def _of_result(self, op: ir.Op) -> Range | None:
        match op:
            case ir.Const():
                return int(op.value), int(op.value)
            case ir.Arange():
                return 0, op.length - 1
            case ir.ProgramId() | ir.NumPrograms():
                self._program_numbers.add(op.result)
                return (0, ir.i32.highest - 1) if isinstance(op, ir.ProgramId) else (1, ir.i32.highest)
            case ir.Binary():
                return self._of_binary(op)
            case ir.Select():
                a, b = self.of(op.if_true), self.of(op.if_false)
                return min(a[0], b[0]), max(a[1], b[1])
            case ir.Cast() if op.x.dtype.is_int and not op.to.is_bool:
                return self.of(op.x)
        return self.of(op.x) if isinstance(op, _VIEWS) else None

    def _of_binary(self, op: ir.Binary) -> Range | None:
        (a_low, a_high), (b_low, b_high) = self.of(op.a), self.of(op.b)
        numbers = self._program_numbers
        if op.a in numbers and ((_is_linearising(op) and op.b in numbers) or (op.fn in ("div", "rem") and b_low >= 0)):
            numbers.add(op.result)
            if op.fn in ("add", "mul"):
                return 0, ir.i32.highest
        match op.fn:
            case "add":
                return a_low + b_low, a_high + b_high
            case "sub":
                return a_low - b_high, a_high - b_low
            case "mul":
                if op.a in numbers and 0 < b_low == b_high <= LARGEST_TILE_SIZE and a_high * b_low > ir.i32.highest:
                    return 0, ir.i32.highest + 1 - b_low
                corners = a_low * b_low, a_low * b_high, a_high * b_low, a_high * b_high
                return min(corners), max(corners)
            case "min":
                return min(a_low, b_low), min(a_high, b_high)
            case "max":
                return max(a_low, b_low), max(a_high, b_high)
            case "div" if a_low >= 0 and b_low >= 0:
                return a_low // max(b_high, 1), a_high // max(b_low, 1)
            case "rem":
                largest = max(-b_low, b_high, 1) - 1
                return max(min(a_low, 0), -largest), min(max(a_high, 0), largest)
            case "and" if a_low >= 0 or b_low >= 0:
                return 0, min(high for low, high in ((a_low, a_high), (b_low, b_high)) if low >= 0)
            case "or" | "xor" if a_low >= 0 and b_low >= 0:
                return 0, (1 << max(a_high, b_high).bit_length()) - 1
            case "shr" if 0 <= b_low == b_high < 64:
                return a_low >> b_low, a_high >> b_low
            case "shl" if 0 <= b_low == b_high < 64:
                return a_low << b_low, a_high << b_low
        return None

    def maybe_negative(self, any_divisor: bool = False) -> set[Value]:
        """The values that can be negative without wrapping. With `any_divisor`, divisors are taken to be positive."""
        signed: set[Value] = set()
        self._mark(signed, self._kernel.params)
        size = -1
        while size != len(signed):  # loop-carried values are found in later rounds
            size = len(signed)
            for op in self._kernel.walk():
                self._mark(signed, self._maybe_negative(op, signed, any_divisor))
        return signed

    def _mark(self, signed: set[Value], values: list[Value]) -> None:
        signed.update(value for value in values if value.element.is_int and self.of(value)[0] < 0)

    def _maybe_negative(self, op: ir.Op, signed: set[Value], any_divisor: bool) -> list[Value]:
        match op:
            case ir.For() | ir.While():
                count = len(op.inits)
                flows = zip(op.inits, op.body.yields, strict=True)
                lost = [at for at, pair in enumerate(flows) if not signed.isdisjoint(pair)]
                found = [values[at - count] for values in (op.results, *(b.args for b in op.blocks)) for at in lost]
                if isinstance(op, ir.For) and (op.start in signed or op.step in signed):
                    found.append(op.index)
                return found
            case ir.If():
                flows3 = zip(op.results, op.then.yields, op.otherwise.yields, strict=True)
                return [result for result, a, b in flows3 if a in signed or b in signed]
            case ir.Binary("add" | "mul" | "div" | "min" | "max" | "rem" | "shl" | "shr" as fn, a, b):
                only_left = fn in ("rem", "shl", "shr") or (fn == "div" and any_divisor)
                negative = a in signed if only_left else (all if fn == "max" else any)((a in signed, b in signed))
            case ir.Select():
                negative = op.if_true in signed or op.if_false in signed
            case ir.Cast():
                negative = not op.x.dtype.is_signed or op.to.bits < 32 or op.x in signed
            case _:
                negative = not isinstance(op, _VIEWS) or op.x in signed
        return [*op.results, *(arg for block in op.blocks for arg in block.args)] if negative else []
