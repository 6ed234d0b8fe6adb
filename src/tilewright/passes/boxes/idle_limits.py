"""Takes away the limits that an index never reaches, as a kernel written for padded sizes has when there is no padding.

    arange(128) < 128   ->   true           arange(128) % 128   ->   arange(128)           minimum(arange(128), 127)

As masks they would be harmless. Behind a `where` or in an address, they would hide a box.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis.ranges import Ranges
from tilewright.passes.folding import COMPARISONS
from tilewright.passes.rewriter import Rewriter


def remove_idle_limits(kernel: ir.Kernel) -> bool:
    """Tells whether there were any."""
    ranges = Ranges(kernel)
    idle = [op for op in kernel.walk() if isinstance(op, ir.Binary | ir.Compare) and _is_idle(op, ranges)]
    if not idle:
        return False
    rewriter = Rewriter(kernel)
    verdicts = {op: COMPARISONS[op.fn](ranges.of(op.a)[0], ranges.of(op.b)[0]) for op in idle if op.fn in COMPARISONS}
    for op in idle:
        with rewriter.replacing(op) as build:
            rewriter.replace_uses(op.result, build.like(op.result, verdicts[op]) if op in verdicts else op.a)
    return True


def _is_idle(op: ir.Binary | ir.Compare, ranges: Ranges) -> bool:
    if not op.a.shape or op.a.element not in (ir.i32, ir.i64):
        return False
    (low, high), (least, most) = ranges.of(op.a), ranges.of(op.b)
    match op.fn:
        case "rem":
            return low >= 0 and high < least
        case "min":
            return high <= least
        case "lt" | "ge":
            return high < least or low >= most
        case "le" | "gt":
            return high <= least or low > most
    return False
