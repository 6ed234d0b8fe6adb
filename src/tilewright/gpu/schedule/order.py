"""In which order programs could run, and whether a block could stay to run several."""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis.polynomial import OffsetPolynomials
from tilewright.analysis.ranges import Ranges
from tilewright.gpu.samples import trends
from tilewright.gpu.schedule.resources import largest_tile
from tilewright.gpu.transform.loads import is_fence
from tilewright.passes.dead_code import live_ops
from tilewright.targets.binary import Options

LARGEST_BRIEF_TILE = 256  # elements
MOST_BRIEF_OPS = 200
BRIEF_BLOCKS = 64  # for each SM: twice what it can hold, so that the hardware can still balance them
UNEVEN_WAVES = 8  # likewise, of persistent blocks whose programs differ in length

_THREAD_REGISTERS = ("%tid", "%ntid", "%laneid", "%warpid", "%nwarpid", "%ctaid", "%nctaid", "%lanemask")


def observes_threads(kernel: ir.Kernel) -> bool:
    """Can it tell how many warps it has, or which block it is? Then those are the user's to choose."""
    texts = [op for op in kernel.walk() if isinstance(op, ir.InlineAsm)]
    return any(op.uses("bar", "barrier") or any(name in op.text for name in _THREAD_REGISTERS) for op in texts)


def has_fixed_warps(kernel: ir.Kernel, options: Options) -> bool:
    """The author of a kernel that polls memory has counted on so many blocks being resident."""
    if observes_threads(kernel) or options.launch_cooperative_grid:
        return True
    loops = [op for op in kernel.walk() if isinstance(op, ir.While)]
    return any(op.effects & ir.Effect.ORDER for loop in loops for block in loop.blocks for op in block.walk())


def obstacle_to_reordering(kernel: ir.Kernel) -> str | None:
    used = set(kernel.body.uses())
    if any(is_fence(op, used) or isinstance(op, ir.GridDependency) for op in kernel.walk()):
        return "programs may wait for one another"
    return "the kernel reads its block's number" if observes_threads(kernel) else None


def is_brief(kernel: ir.Kernel) -> bool:
    """Would a program be over sooner than the GPU can start the next block? Hopper starts 1.6 in a nanosecond."""
    ops, unbounded = list(kernel.walk()), ir.For | ir.While | ir.InlineAsm | ir.ExternCall
    if any(isinstance(op, unbounded) or op.effects & ir.Effect.ORDER for op in ops):
        return False
    return len(ops) <= MOST_BRIEF_OPS and largest_tile(kernel) <= LARGEST_BRIEF_TILE


def natural_order(kernel: ir.Kernel, may_persist: bool) -> str | None:
    """Programs of equal length can be dealt out in advance. For the others it depends on how many share an SM."""
    if reason := obstacle_to_reordering(kernel):
        if may_persist:
            kernel.remark(None, "order", f"not persistent: {reason}", declined=True)
        return "grid"
    if longest_axis(kernel) is not None:
        return "longest_first"
    if not may_persist:
        return "grid"
    return None if differ_in_length(kernel) else "persistent"


def differ_in_length(kernel: ir.Kernel) -> bool:
    """Might two programs run different numbers of dots?"""
    return any(isinstance(op, ir.ProgramId) for op in live_ops(kernel.body, _what_work_depends_on(kernel)))


def longest_axis(kernel: ir.Kernel) -> int | None:
    """The axis of the grid along which programs have more and more iterations with dots."""
    loops = [op for op in _around_dots(kernel) if isinstance(op, ir.For)]
    return next((axis for loop in loops for axis, trend in enumerate(trends(loop)) if trend > 0), None)


def loops_dealt_out(kernel: ir.Kernel) -> list[ir.For]:
    """Those whose authors launch about as many programs as there are SMs.

    Such a loop strides by the grid, or runs a program's share of the rows so as to add them up in its registers.
    """
    found, multiplying = [], _around_dots(kernel)
    for loop in kernel.walk():
        if isinstance(loop, ir.For):
            needed = live_ops(kernel.body, [loop.start, loop.stop, loop.step])
            adds_up = any(value.shape and value.element.is_float for value in loop.carried)
            sharing = (ir.ProgramId, ir.NumPrograms) if adds_up and loop not in multiplying else ir.NumPrograms
            if any(isinstance(op, sharing) for op in needed) and not any(op.effects for op in needed):
                found.append(loop)
    return found


def _around_dots(kernel: ir.Kernel) -> list[ir.Op]:
    return [op for op in kernel.walk() if any(isinstance(x, ir.Dot) for block in op.blocks for x in block.walk())]


def _what_work_depends_on(kernel: ir.Kernel) -> list[ir.Value]:
    polynomials, found = OffsetPolynomials(Ranges(kernel)), []
    for op in _around_dots(kernel):
        if isinstance(op, ir.For):
            found += [op.step, *(x for factors in polynomials.difference(op.stop, op.start) for x in factors)]
        else:
            found += op.test.yields if isinstance(op, ir.While) else op.operands
    return found
