"""Unroll-and-jam: starts the loads of several iterations together, in a loop that would wait for memory in each.

A reduction that reads 8 bytes a thread and then computes has too little in flight to keep the memory busy. This is
decided late, when the layouts tell how many registers a load takes, and done last, so the copies share their barriers
and their shared memory.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis.effects import Aliasing, effects_within
from tilewright.analysis.ranges import Ranges, constant
from tilewright.gpu.ir.ops import Product, writes_global
from tilewright.gpu.layout.shared import WIDEST
from tilewright.gpu.transform.pipelining.expansion import run_in_groups
from tilewright.ir import Effect
from tilewright.passes.dead_code import live_ops

MOST_ITERATIONS = 8
LOADED_BYTES = 128  # in one thread, for a whole group
MOST_INSTRUCTIONS = 1024  # roughly, in a whole group


def choose_unrolling(kernel: ir.Kernel, forced: int | None) -> int:
    """Gives the most iterations that any loop is to run together."""
    aliasing, most = Aliasing(kernel), 1
    for loop in kernel.walk():
        if not isinstance(loop, ir.For) or not _is_plain(loop) or not (early := _early_ops(loop, aliasing)):
            continue
        if (count := forced or _iterations_in_group(loop, early)) < 2:
            text = "not unrolled: one iteration has enough loads in flight, or too much work to repeat"
            kernel.remark(loop, "unroll", text, declined=True)
            continue
        loop.unroll, most = count, max(most, count)
        kernel.remark(loop, "unroll", f"the loads of {count} iterations start together")
    return most


def unroll_loops(kernel: ir.Kernel) -> None:
    aliasing, ranges = Aliasing(kernel), Ranges(kernel)
    for block in kernel.blocks():
        for loop in [op for op in block.ops if isinstance(op, ir.For) and op.unroll]:
            early = _early_ops(loop, aliasing)
            for load in early:
                if isinstance(load, ir.Load | ir.BoxLoad):
                    load.invariant = False  # or the assembler would sink it again, even past barriers
            at = block.ops.index(loop)
            block.ops[at : at + 1] = run_in_groups(loop, early, loop.unroll or 1, ranges)


def _is_plain(loop: ir.For) -> bool:
    if not 0 < (constant(loop.step) or 0) < (1 << 30) // MOST_ITERATIONS or loop.step.dtype.bits < 32:
        return False
    return not any(isinstance(op, ir.For | ir.While | Product) or op.effects & Effect.ORDER for op in loop.body.walk())


def _early_ops(loop: ir.For, aliasing: Aliasing) -> list[ir.Op]:
    """The loads that can move, and what they need, in order."""
    writes = list(filter(writes_global, loop.body.walk()))

    def can_run_early(op: ir.Op) -> bool:
        if isinstance(op, ir.Load | ir.BoxLoad):
            return not op.early and not any(aliasing.may_alias(op, write) for write in writes)
        return not (op.blocks or effects_within(op) or op.scratch)

    early: set[ir.Op] = set()
    for load in loop.body.ops:
        if isinstance(load, ir.Load | ir.BoxLoad):
            needed = live_ops(ir.Block(ops=[loop]), [load]) - {loop}
            early |= needed if all(map(can_run_early, needed)) else set()
    return [op for op in loop.body.ops if op in early]


def _elements(op: ir.Op) -> int:
    return max((len(x.layout.registers) for x in (*op.operands, *op.results) if x.shape), default=1)


def _iterations_in_group(loop: ir.For, early: list[ir.Op]) -> int:
    loaded = [_elements(op) * max(op.result.element.size, 2) for op in early if op.effects]
    if max(loaded) > WIDEST:  # with several accesses an iteration, the registers are better spent on more warps
        return 1
    work = sum(_elements(op) for op in loop.body.walk() if isinstance(op, ir.Elementwise | ir.Access | ir.Combining))
    most = min(MOST_ITERATIONS, LOADED_BYTES // sum(loaded), MOST_INSTRUCTIONS // work)
    start, stop, step = map(constant, (loop.start, loop.stop, loop.step))
    if start is None or stop is None or step is None:
        return min(most, MOST_ITERATIONS // 2)
    total = int(stop - start) // int(step)
    if total <= most:
        return total
    return next((count for count in range(most, most // 2, -1) if total % count == 0), most)
