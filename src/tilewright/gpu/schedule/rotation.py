"""Rotates a loop of two chained dots, so that the work between them runs beside the tensor cores.

for each trip:                      s = first(0); p = between(s)
    s = first(trip)                 for each later trip:
    p = between(s)          ->          s = first(trip)
    acc = second(p, acc)                acc = second(p, acc)       of the trip before: runs beside `between`
                                        p = between(s)
                                    acc = second(p, acc)

Where the products are shallow, the groups of warps take turns at starting them. Left alone they can fall into step, and
then all want the tensor cores at the same time.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.analysis import polynomial
from tilewright.analysis.polynomial import Polynomials
from tilewright.analysis.ranges import constant
from tilewright.gpu.ops import Channel, Mma, Release, Turn, Wait
from tilewright.ir import Builder, Value

FEWEST_TRIPS = 4  # below this, the copy of the body is not worth its compile time
SHALLOW = 128  # multiply-adds for each element between the dots: up to here, the work between them takes as long


def rotate_loops(kernel: ir.Kernel, threads: int, spare_registers: int) -> None:
    polynomials = Polynomials()
    for block in kernel.blocks():
        for at, loop in enumerate(block.ops):
            if not isinstance(loop, ir.For) or not (tail := _tail(loop)):
                continue
            first, second = (op for op in loop.body.ops if isinstance(op, Mma))
            assert second.a is not None
            length = polynomial.add(polynomials.of(loop.stop), polynomials.of(loop.start), -1)
            if set(length) <= {()} and length.get((), 0) < FEWEST_TRIPS * (constant(loop.step) or 1):
                continue
            live = sum(tile.type.numel * tile.dtype.size for tile in (first.acc, second.acc, second.a))
            if live // (4 * threads) > spare_registers:
                kernel.remark(loop, "schedule", "not rotated: both products would not fit in registers", declined=True)
                continue
            block.ops[at : at + 1] = _rotated(loop, first, tail)
            kernel.remark(loop, "schedule", "rotated: the second dot runs beside the next trip's elementwise work")


def _tail(loop: ir.For) -> list[ir.Op] | None:
    """The second dot with its wait and release, if the loop has the shape that can be rotated."""
    body = loop.body
    mmas = [op for op in body.ops if isinstance(op, Mma)]
    if len(mmas) != 2 or not all(mma.is_async for mma in mmas) or (constant(loop.step) or 0) <= 0:
        return None
    first, second = mmas
    if second.a is None or second.b_slot is None or not isinstance(second.b_view.buffer, Channel):
        return None
    tail = [op for op in body.ops if second.b_slot in (*op.operands, *op.results)]
    if [type(op) for op in tail] != [Wait, Mma, Release] or body.yields.count(second.result) != 1:
        return None
    sum_so_far = loop.carried[body.yields.index(second.result)]
    early = ir.Block(ops=body.ops[: body.ops.index(first) + 1])
    if any(sum_so_far in op.operands for op in early.walk()) or any(second.result in op.operands for op in body.walk()):
        return None
    nested = [op for outer in body.ops for inner in outer.blocks for op in inner.walk()]
    return (
        None
        if any(op.effects for op in nested) or any(op.effects for op in body.ops[body.ops.index(tail[-1]) + 1 :])
        else tail
    )


def _rotated(loop: ir.For, first: Mma, tail: list[ir.Op]) -> list[ir.Op]:
    body, second, build = loop.body, tail[1], Builder(span=loop.span)
    assert isinstance(second, Mma) and second.a is not None
    slot, head = body.yields.index(second.result), [op for op in body.ops if op not in tail]
    # The state between trips has the second dot's accumulator where its result was, and its A operand at the end.
    state = [*(second.acc if value is second.result else value for value in body.yields), second.a]

    # A barrier within a turn would wait for a group that is waiting for the turn. Channels need none.
    takes_turns = all(isinstance(view.buffer, Channel) for view in first.views)
    takes_turns &= first.b_view.layout.shape[0] + second.acc.shape[1] <= SHALLOW

    def run_second(values: list[Value]) -> Value:
        clones = {state[slot]: values[slot], state[-1]: values[-1]}
        build.block.ops += [op.clone(clones) for op in tail]
        return clones[second.result]

    def run_head(index: Value, values: list[Value], with_second: bool) -> list[Value]:
        clones = dict(zip(body.args, [index, *values], strict=False))
        for op in head:
            if op is not first or not with_second:
                build.block.ops.append(op.clone(clones))
                continue
            build.block.ops += [*[Turn(True, span=op.span)] * takes_turns, op.clone(clones)]
            clones[loop.carried[slot]] = run_second(values)
            build.block.ops += [Turn(False, span=op.span)] * takes_turns
        return [clones.get(value, value) for value in state]

    with build.inside(ir.Block()) as some_trips:
        inits = run_head(loop.start, list(loop.inits), with_second=False)
        with build.inside(ir.Block([Value(value.type) for value in (loop.index, *state)])) as later:
            # Counting from the trip before keeps the bounds from wrapping.
            index = build.binary("add", later.args[0], loop.step)
            later.yields = run_head(index, later.args[1:], with_second=True)
        stop = build.binary("sub", loop.stop, loop.step)
        results = list(build.emit(ir.For(loop.start, stop, loop.step, tuple(inits), later)).results)
        results[slot] = run_second(results)
        some_trips.yields = results[:-1]
    guard = build.emit(ir.If(build.compare("lt", loop.start, loop.stop), some_trips, ir.Block(yields=loop.inits)))
    guard.results = loop.results
    for result in guard.results:
        result.op = guard
    return build.block.ops
