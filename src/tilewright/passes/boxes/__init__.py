"""Turns address arithmetic back into boxes: a base, a stride per axis, and the range that is live on each axis.

Kernels describe a tile of memory element by element, with a tile of pointers and a tile of booleans. Copy engines, wide
accesses and CPU loops all want the box that the author had in mind. See `ir.BoxAccess` for the result.
"""

from __future__ import annotations

from tilewright.ir import Kernel
from tilewright.passes.boxes.accesses import drop_idle_bounds, rewrite_accesses
from tilewright.passes.boxes.idle_limits import remove_idle_limits
from tilewright.passes.boxes.inductions import carry_scalars
from tilewright.passes.boxes.repeats import load_repeats_once
from tilewright.passes.boxes.wraparound import remove_wraparound
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.hoist import hoist_invariants
from tilewright.passes.loops import canonicalize_loops
from tilewright.passes.simplify import simplify


def recover_boxes(kernel: Kernel) -> None:
    if canonicalize_loops(kernel) | remove_idle_limits(kernel):
        simplify(kernel)
    carry_scalars(kernel)
    remove_wraparound(kernel)
    if load_repeats_once(kernel):
        simplify(kernel)
    rewrite_accesses(kernel)
    remove_dead_code(kernel)
    simplify(kernel)
    drop_idle_bounds(kernel)
    hoist_invariants(kernel)
    remove_dead_code(kernel)
