"""Gives loops a form in which any iteration can be run by itself, which is how they are reversed and exchanged.

while test(state):                   n = (how often that runs)
    state = f(state)          ->     for _ in range(n): state = f(state)

for k in range(0, K, 64):            for i in range(cdiv(K, 64)):
    use(k, p); p += step      ->         use(i * 64, p + i * step)
"""

from __future__ import annotations

from collections.abc import Container

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.autodiff.transform.ops import Take, Underivable
from tilewright.ir import Builder, Op, Value
from tilewright.ir.core import OpT
from tilewright.passes import optimize
from tilewright.passes.boxes.inductions import Steps, trace_steps
from tilewright.passes.dead_code import live_ops
from tilewright.passes.rewriter import Rewriter


def ceiling(build: Builder, a: Value, b: Value) -> Value:
    return build.binary("div", build.binary("add", a, build.binary("sub", b, 1)), b)


def iteration_count(build: Builder, loop: ir.For) -> Value:
    """As an i64, like all counts and numbers of iterations."""
    start, stop, step = (build.cast(bound, ir.i64) for bound in (loop.start, loop.stop, loop.step))
    distance = build.binary("sub", stop, start)
    if (constant(loop.step) or 0) <= 0:
        backwards = build.select(build.compare("lt", step, 0), build(ir.Unary("neg", distance)), 0)
        distance = build.select(build.compare("gt", step, 0), distance, backwards)
        step = build.binary("max", build(ir.Unary("abs", step)), 1)
    return ceiling(build, build.binary("max", distance, 0), step)


def iteration_at(build: Builder, loop: ir.For, index: Value) -> Value:
    index, start, step = (build.cast(x, ir.i64) for x in (index, loop.start, loop.step))
    return build.binary("div", build.binary("sub", index, start), step)


def index_at(build: Builder, loop: ir.For, iteration: Value) -> Value:
    return build.binary("add", loop.start, build.binary("mul", build.cast(iteration, loop.start.dtype), loop.step))


def between(build: Builder, x: Value, bounds: tuple[int, int]) -> Value:
    """Keeps what was known of an index that is now computed another way."""
    return build(ir.Hint(x, "between", bounds))


def without_writes(op: OpT, mapping: dict[Value, Value]) -> OpT:
    """A copy of `op` that only computes. Whoever copies a `Take` has seen that it changes nothing."""
    copy = op.clone(mapping)
    for block in [block for inner in ir.Block(ops=[copy]).walk() for block in inner.blocks]:
        block.ops = [inner for inner in block.ops if isinstance(inner, Take) or not inner.effects & ~ir.Effect.READ]
    return copy


def values_inside(op: Op) -> set[Value]:
    return {value for inner in ir.Block(ops=[op]).walk() for block in inner.blocks for value in block.defined()}


def count_while_loops(kernel: ir.Kernel, rereads: Container[Op]) -> None:
    rewriter = Rewriter(kernel)
    awaiting = {loop: _awaited(loop, rereads) for loop in rewriter.ops(ir.While)}
    for loop in reversed(awaiting):
        with rewriter.replacing(loop) as build:
            if load := awaiting[loop]:
                problem = "this load decides when a loop ends, and the kernel overwrites what it reads"
                count = build(Underivable(ir.Type(ir.i64), problem, span=load.span))
            else:
                count = _count(build, loop)
            body = loop.body.clone({})
            body.args.insert(0, Value(count.type))
            counted = build.emit(ir.For(build.like(count, 0), count, build.like(count, 1), loop.inits, body))
            for old, new in zip(loop.results, counted.results, strict=True):
                rewriter.replace_uses(old, new)


def _awaited(loop: ir.While, rereads: Container[Op]) -> Op | None:
    return next((op for op in live_ops(ir.Block(ops=[loop]), [loop]) if op in rereads), None)


def _count(build: Builder, loop: ir.While) -> Value:
    copy, zero = without_writes(loop, {}), build.const(0, ir.i64)
    copy.inits += (zero,)
    for block in copy.blocks:
        block.args.append(zero.twin())
    with build.inside(copy.body):
        copy.body.yields.append(build.binary("add", copy.body.args[-1], 1))
    return build.emit(copy).results[-1]


def solve_inductions(kernel: ir.Kernel) -> None:
    """An outer loop's induction may show only once that of an inner one has been solved."""
    changed = True
    while changed:
        optimize(kernel)
        rewriter = Rewriter(kernel)
        changed = any([_solve(rewriter, loop) for loop in reversed(rewriter.ops(ir.For))])  # noqa: C419


def _steps(loop: ir.For, at: int, inside: Container[Value]) -> Steps:
    """The moves of a carried value in each iteration. There are none if it changes in any other way."""
    root, steps = trace_steps(loop.body.yields[at], set(loop.body.ops), lambda step: step not in inside)
    return steps if root is loop.carried[at] else []


def _moved(build: Builder, first: Value, steps: Steps, iterations: Value) -> Value:
    for fn, step in steps:
        dtype = ir.i64 if first.element.is_pointer else first.dtype
        distance = build.binary(
            "mul", build.cast(step, dtype), build.broadcast(build.cast(iterations, dtype), step.shape)
        )
        first = build(ir.AddPtr(first, distance)) if first.element.is_pointer else build.binary(fn, first, distance)
    return first


def _solve(rewriter: Rewriter, loop: ir.For) -> bool:
    inside = values_inside(loop)
    exact = [at for at, x in enumerate(loop.carried) if not x.element.is_float and x.element is not ir.i1]
    inductions = {at: steps for at in exact if (steps := _steps(loop, at, inside))}
    if not inductions:
        return False
    with rewriter.before(loop) as build:
        count = iteration_count(build, loop)
        bounds = build.like(count, 0), count, build.like(count, 1)
        replaced = {loop.results[at]: _moved(build, loop.inits[at], steps, count) for at, steps in inductions.items()}
    with rewriter.before(loop.body.ops[0]) as build:
        iteration = count.twin()
        replaced[loop.index] = between(build, index_at(build, loop, iteration), rewriter.ranges.of(loop.index))
        replaced |= {
            loop.carried[at]: _moved(build, loop.inits[at], steps, iteration) for at, steps in inductions.items()
        }
    with rewriter.changing(loop):
        (loop.start, loop.stop, loop.step), loop.body.args[0] = bounds, iteration
    for old, new in replaced.items():
        rewriter.replace_uses(old, new)
    return True
