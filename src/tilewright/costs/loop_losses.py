"""Finds the lines that make every iteration of a loop wait: for memory, or for the other warps."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from tilewright import ir
from tilewright.costs.evidence import SMALL_TILE, Evidence, Loss
from tilewright.gpu.transform.loads import is_fence
from tilewright.passes.dead_code import backward_slice

REDUCTION_SHARE = 0.1  # of the kernel's instructions
CARRIED_REGISTERS = 16  # of each thread: a larger running tile may cost more than its reduction

_VOLATILE = "volatile load", "drop `volatile=True`, unless another program writes this while the kernel runs"
_FENCES: dict[type[ir.Op], tuple[str, str]] = {
    ir.Load: _VOLATILE,
    ir.BoxLoad: _VOLATILE,
    ir.Barrier: ("barrier", "remove it, unless the loop loads what it has stored"),
    ir.Assert: ("device_assert", "move it out of the loop, or compile without `debug`"),
    ir.Atomic: (
        "atomic",
        'move it out of the loop, or if it orders nothing, give it sem="relaxed" and drop its result',
    ),
}


def stalled_pipelines(evidence: Evidence) -> Iterator[Loss]:
    """No load may be fetched ahead of a fence, so the fence is the culprit and not the load."""
    used = set(evidence.kernel.body.uses())
    for line, op in evidence.ops:
        loop = evidence.loops.get(op)
        if not isinstance(loop, ir.For) or type(op) not in _FENCES or not is_fence(op, used):
            continue
        if _waits_for_operands(evidence, loop):
            name, remedy = _FENCES[type(op)]
            problem = f"no load may pass this {name}, so each iteration's dot waits for global memory"
            yield Loss(line, "pipeline", problem, remedy)


def _waits_for_operands(evidence: Evidence, loop: ir.For) -> bool:
    dots = [op for op in loop.body.ops if isinstance(op, ir.Dot)]
    inputs = backward_slice(loop.body, [operand for dot in dots for operand in (dot.a, dot.b)])
    lines = [line for line, op in evidence.ops if isinstance(op, ir.BoxLoad) and op in inputs]
    return any(not evidence.uses(line, "cp.async") for line in lines)


def repeated_reductions(evidence: Evidence) -> Iterator[Loss]:
    """`total += tl.sum(x)` in a loop, where nothing else in the loop reads either."""
    if evidence.saturates_memory:
        return
    for line, op in evidence.ops:
        loop = evidence.loops.get(op)
        if not isinstance(op, ir.Reduce) or not isinstance(loop, ir.For) or not _is_only_accumulated(op, loop):
            continue
        fits = SMALL_TILE <= op.inputs[0].type.numel <= CARRIED_REGISTERS * evidence.binary.threads
        if fits and evidence.uses(line, "bar") and (share := evidence.share(line)) >= REDUCTION_SHARE:
            problem = f"the warps meet here in every iteration, and this line has {share:.0%} of the instructions"
            yield Loss(line, "reduction", problem, "accumulate the whole tile, and reduce it once after the loop")


def _is_only_accumulated(reduce: ir.Reduce, loop: ir.For) -> bool:
    uses = collections.Counter(loop.body.uses())
    for carried, following in zip(loop.carried, loop.body.yields, strict=True):
        step = following.op
        if isinstance(step, ir.Binary) and step.fn == reduce.simple_fn and {step.a, step.b} == {carried, reduce.result}:
            return uses[carried] == uses[following] == uses[reduce.result] == 1
    return False
