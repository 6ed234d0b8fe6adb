"""Integer values as polynomials, to compare pieces of addresses and to hand strides to the launcher.

Sums, products and integer casts are taken not to wrap, so this is for the affine part of an address only.
Anything else is an unknown. A splat counts as its scalar.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import Value

Polynomial = dict[tuple[Value, ...], int]  # the coefficient of each product of unknowns; never zero

FAR = 1 << 62  # no part of an address is this large
_MOST_TERMS = 24
_DEEPEST = 48


def add(a: Polynomial, b: Polynomial, sign: int = 1) -> Polynomial:
    total = dict(a)
    for factors, coefficient in b.items():
        total[factors] = total.get(factors, 0) + sign * coefficient
    return {factors: coefficient for factors, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, scale in a.items():
        total = add(total, {tuple(sorted(left + right, key=id)): c for right, c in b.items()}, scale)
    return total


class Polynomials:
    def __init__(self) -> None:
        self._known: dict[Value, Polynomial] = {}

    def of(self, value: Value, depth: int = 0) -> Polynomial:
        if value not in self._known:
            found = self._expand(value, depth + 1) if depth < _DEEPEST else None
            self._known[value] = found if found is not None and len(found) <= _MOST_TERMS else {(value,): 1}
        return self._known[value]

    def _expand(self, value: Value, depth: int) -> Polynomial | None:
        if value.element not in (ir.i32, ir.i64):
            return None
        match value.op:
            case ir.Const(number):
                return {(): int(number)} if number else {}
            case ir.Binary("add" | "sub" as fn, a, b):
                return add(self.of(a, depth), self.of(b, depth), 1 if fn == "add" else -1)
            case ir.Binary("mul", a, b):
                return multiply(self.of(a, depth), self.of(b, depth))
            case ir.Binary("min" | "max", x, Value(ir.Const(limit))) if abs(limit) == FAR:
                return self.of(x, depth)
            case ir.Unary("neg", x):
                return add({}, self.of(x, depth), -1)
            case ir.Hint(x) | ir.Cast(x) if x.element in (ir.i32, ir.i64):
                return self.of(x, depth)
            case ir.Broadcast(x) if not x.shape:
                return self.of(x, depth)
        return None
