"""Leaves a running row sum in pieces until its loop ends.

Softmax keeps `norm = norm * shrink + sum(weights, 1)`. The lanes that share a row can each keep their own part of that,
and add the parts up once, which takes the shuffles out of the loop. Rescaling parts is as good as rescaling their sum
only if the factor cannot be infinite, so it must be some form of `exp(old - max(old, new))`.
"""

from __future__ import annotations

import math
from collections import Counter

from tilewright import ir
from tilewright.analysis.axis_info import padded
from tilewright.analysis.ranges import constant
from tilewright.gpu.target import GpuTarget
from tilewright.gpu.transform.dots import choose_atom
from tilewright.ir import Builder, Value


def defer_row_sums(kernel: ir.Kernel, target: GpuTarget, warps: int) -> None:
    for block in kernel.blocks():
        for loop in [op for op in block.ops if isinstance(op, ir.For)]:
            atoms = {op.acc.shape: choose_atom(op, target, warps) for op in loop.body.ops if isinstance(op, ir.Dot)}
            uses = Counter(loop.body.uses() if atoms else ())
            for at, (carried, following) in enumerate(zip(loop.carried, loop.body.yields, strict=True)):
                found = uses[carried] == uses[following] == 1 and _running_sum(carried, following, uses)
                atom = found and atoms.get(found[0].inputs[0].shape)
                columns = [column for _, column in atom.acc.lanes if column] if atom else []
                if not found or not columns or found[0] not in loop.body.ops:
                    continue
                if obstacle := _obstacle(*found, columns):
                    kernel.remark(found[0], "row sum", f"lanes add up in every iteration: {obstacle}", declined=True)
                    continue
                _defer(block, loop, at, *found, columns)
                kernel.remark(found[0], "row sum", "each lane keeps its part of this sum until the loop ends")


def _obstacle(reduce: ir.Reduce, factor: Value | None, columns: list[int]) -> str | None:
    shape = reduce.inputs[0].shape
    if factor and not _is_at_most_one(factor):
        return "the sum's factor might be infinite"
    if shape != tuple(map(padded, shape)):
        return "the tile's extents are not powers of two"
    is_one_field = max(columns) == min(columns) << len(columns) - 1
    return None if is_one_field and shape[1] > max(columns) else "they do not share each row evenly"


def _running_sum(carried: Value, following: Value, uses: Counter[Value]) -> tuple[ir.Reduce, Value | None] | None:
    """The row sum that each iteration adds, and the factor that it first applies, if any."""
    if not isinstance(add := following.op, ir.Binary) or add.fn != "add" or carried.element is not ir.f32:
        return None
    for kept, added in ((add.a, add.b), (add.b, add.a)):
        reduce = added.op
        if not isinstance(reduce, ir.Reduce) or reduce.simple_fn != "add" or (reduce.axis, len(added.shape)) != (1, 1):
            continue
        if kept is carried and uses[added] == 1:
            return reduce, None
        if isinstance(mul := kept.op, ir.Binary) and mul.fn == "mul" and uses[kept] == uses[added] == 1:
            factor = mul.b if mul.a is carried else mul.a
            return (reduce, factor) if carried in mul.operands else None
    return None


def _is_at_most_one(factor: Value) -> bool:
    return isinstance(factor.op, ir.Unary) and factor.op.fn in ("exp", "exp2") and _is_not_positive(factor.op.x)


def _is_not_positive(x: Value) -> bool:
    match x.op:
        case ir.Binary("mul", a, scale) if (constant(scale) or 0) > 0:
            return _is_not_positive(a)
        case ir.Binary("sub", old, new):
            return _is_at_least(new, old)
    return False


def _is_at_least(new: Value, old: Value) -> bool:
    match new.op:
        case ir.Binary("max" | "max_nan", a, b):
            return old in (a, b) or _is_at_least(a, old) or _is_at_least(b, old)
        case ir.Select(Value(ir.Compare(fn, tested, limit)), a, b) if constant(limit) == -math.inf:
            # A maximum of -inf is replaced, by a number that is then at least the old one as well.
            return tested is (b if fn in ("eq", "le") else a) and fn not in ("lt", "ge") and _is_at_least(tested, old)
        case ir.Binary("mul", a, scale) if (constant(scale) or 0) > 0 and isinstance(old.op, ir.Binary):
            return old.op.fn == "mul" and old.op.b is scale and _is_at_least(a, old.op.a)
    return False


def _defer(block: ir.Block, loop: ir.For, at: int, reduce: ir.Reduce, factor: Value | None, columns: list[int]) -> None:
    (rows, width), body, total = reduce.inputs[0].shape, loop.body, loop.results[at]
    shape = rows, 1 << len(columns)
    before, inside, after = (Builder(span=reduce.span) for _ in range(3))

    def summed(build: Builder, tile: Value, axis: int) -> Value:
        return build(ir.Reduce((tile,), axis, reduce.combine.clone({})))

    def widened(build: Builder, column: Value) -> Value:
        return build.broadcast(build.reshape(column, (rows, 1)), shape)

    is_first = before.compare("eq", before.indices(shape, 1), 0)
    init = before.select(is_first, widened(before, loop.inits[at]), -0.0)
    parts = body.args[at + 1] = Value(init.type)
    pieces = inside.reshape(reduce.inputs[0], (rows, width // (2 * max(columns)), shape[1], min(columns)))
    kept = inside.binary("mul", parts, widened(inside, factor)) if factor else parts
    old = body.yields[at].op
    assert old is not None
    body.yields[at] = inside.binary("add", kept, summed(inside, summed(inside, pieces, 3), 1))
    unused = {reduce, old, *(x.op for x in old.operands)}
    position = body.ops.index(old)
    body.ops = [*(op for op in body.ops[:position] if op not in unused), *inside.block.ops, *body.ops[position + 1 :]]
    loop.inits = (*loop.inits[:at], init, *loop.inits[at + 1 :])
    loop.results = (*loop.results[:at], Value(init.type, loop), *loop.results[at + 1 :])
    total.op = summed(after, loop.results[at], 1).op
    assert total.op is not None
    total.op.results = (total,)
    position = block.ops.index(loop)
    block.ops[position : position + 1] = [*before.block.ops, loop, *after.block.ops]
