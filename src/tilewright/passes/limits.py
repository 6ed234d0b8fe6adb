"""Chooses the limits of a launch under which a kernel's index arithmetic cannot wrap.

    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)      fits in 32 bits for about two million programs
    blocks = (n + 1023) // 1024                                 fits unless n is within 1023 of 2**31

Nearly every launch is within such limits, and what follows from them is worth having: indices that are not negative,
and so wide accesses, boxes and unsigned division. The launcher checks them, and gives any other launch a variant that
was compiled without.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.ir import Value

HEADROOM = 1 << 24  # what may be added to a limited number
ROOM = ir.i32.highest - HEADROOM

LARGEST_TILE_SIZE = 1 << 20  # a larger factor is part of a hash, or a stride
LARGEST_GUESSED_SIZE = 1 << 13  # after a division by an unknown number, a low limit might turn usual launches away
TALLEST_GRID = 65535  # along the second and third axes, on a GPU


class _Growth(NamedTuple):
    """A value that is at most about the sum of each program id times its rate."""

    rates: tuple[float, ...]
    largest_rate: int = LARGEST_TILE_SIZE  # that is worth a limit


def limit_launches(kernel: ir.Kernel) -> None:
    grid = list(kernel.limits.grid)
    growths: dict[Value, _Growth] = {}
    summands: set[Value] = set()
    for op in kernel.walk():
        if isinstance(op, ir.Binary) and op.fn == "add":
            summands.update(op.operands)
        elif isinstance(op, ir.For):
            summands.add(op.stop)  # the index is nearly as large
        elif isinstance(op, ir.While) and isinstance(test := op.test.yields[0].op, ir.Compare):
            summands.add(test.b)
        if len(op.results) != 1 or op.result.element is not ir.i32:
            continue
        if _unfolds_tall_grid(op):
            grid[1] = min(grid[1], TALLEST_GRID)
            growths[op.result] = _Growth(_along(2, TALLEST_GRID), LARGEST_TILE_SIZE << 6)
        elif (growth := _growth(op, growths)) and max(growth.rates) <= growth.largest_rate:
            growths[op.result] = growth
    for rates, _ in growths.values():
        axes = [axis for axis, rate in enumerate(rates) if rate]
        for axis in axes:
            grid[axis] = min(grid[axis], int(ROOM / (rates[axis] * len(axes))))
    arguments = [at for at, param in enumerate(kernel.params) if param.element is ir.i32 and param in summands]
    kernel.limits = ir.Limits((grid[0], grid[1], grid[2]), tuple((at, ROOM) for at in arguments))


def _along(axis: int, rate: float) -> tuple[float, ...]:
    return tuple(rate * (other == axis) for other in range(3))


def _unfolds_tall_grid(op: ir.Op) -> bool:
    """`program_id(2) * num_programs(1)`. With other axes the id is often large, so a limit would turn launches away."""
    match op:
        case ir.Binary("mul", Value(ir.ProgramId(2)), Value(ir.NumPrograms(1))):
            return True
        case ir.Binary("mul", Value(ir.NumPrograms(1)), Value(ir.ProgramId(2))):
            return True
    return False


def _growth(op: ir.Op, growths: dict[Value, _Growth]) -> _Growth | None:
    if isinstance(op, ir.ProgramId | ir.NumPrograms):
        return _Growth(_along(op.axis, 1))
    if isinstance(op, ir.Hint | ir.Broadcast | ir.Reshape):
        return growths.get(op.x)
    if not isinstance(op, ir.Binary):
        return None
    a, b, number = growths.get(op.a), growths.get(op.b), constant(op.b)
    if op.fn in ("add", "sub", "min", "max"):
        if a and b:
            return _Growth(tuple(map(sum, zip(a.rates, b.rates, strict=True))), max(a.largest_rate, b.largest_rate))
        return a or b
    if op.fn == "rem" and b:
        return b._replace(largest_rate=LARGEST_GUESSED_SIZE)
    if a is None:
        return None
    if number is None:
        return a._replace(largest_rate=LARGEST_GUESSED_SIZE) if op.fn in ("div", "rem") else None
    if number <= 0 or (op.fn in ("shl", "shr") and number >= 32):
        return None
    match op.fn:
        case "mul" | "div":
            factor = number if op.fn == "mul" else 1 / number
        case "shl" | "shr":
            factor = 2.0 ** (number if op.fn == "shl" else -number)
        case _:
            return None
    return a._replace(rates=tuple(rate * factor for rate in a.rates))
