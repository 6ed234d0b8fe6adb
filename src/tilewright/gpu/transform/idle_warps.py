"""Three warpgroups. Layouts are linear over bits, so they are made for four, and the fourth is never launched.

With 192 rows, the two highest bits of a warp's number select rows 64 and 128. A warp with both set has only padding.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.gpu.ir.ops import Convert, layout_of
from tilewright.gpu.layout.algebra import Layout


def needs_fourth_group(kernel: ir.Kernel) -> ir.Op | None:
    """An op that could not do without it. Those that combine across warps expect a part from each."""
    for op in kernel.walk():
        layouts = [layout_of(op), *(value.layout for value in (*op.operands, *op.results))]
        if not all(map(_leaves_it_idle, filter(None, layouts))) or (op.scratch and not isinstance(op, Convert)):
            return op
    return None


def _leaves_it_idle(layout: Layout) -> bool:
    highest = layout.warps[-2:]
    return not all(highest) or not layout.axes.is_live(sum(highest))
