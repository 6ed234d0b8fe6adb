"""A tile that a loop only ever moves as a whole (`pointers += step`) is its first value plus one carried scalar."""

from __future__ import annotations

from collections.abc import Callable

from tilewright import ir
from tilewright.analysis.views import as_scalar, is_uniform
from tilewright.ir import Builder, Value

Steps = list[tuple[str, Value]]  # "add" or "sub", and a uniform tile


def carry_scalars(kernel: ir.Kernel) -> None:
    _rewrite(kernel.body, {})


def _rewrite(block: ir.Block, replaced: dict[Value, Value]) -> None:
    build = Builder(block)
    ops = block.take_ops()
    for op in ops:
        op.substitute(replaced)
        for inner in op.blocks:  # inner loops first: their results then look like single steps
            _rewrite(inner, replaced)
        build.span = op.span
        if isinstance(op, ir.For | ir.While):
            _rewrite_loop(build, op, replaced)
        elif isinstance(op, ir.If):
            _rewrite_if(build, op, replaced)
        else:
            block.ops.append(op)
    block.yields = [replaced.get(value, value) for value in block.yields]


def trace_steps(value: Value, within: set[ir.Op], is_step: Callable[[Value], bool] = is_uniform) -> tuple[Value, Steps]:
    """The tile that `value` is a moved copy of, going back through the given ops only, and the moves."""
    steps: Steps = []
    while value.op in within:
        match value.op:
            case ir.AddPtr(tile, step) | ir.Binary("add", tile, step) if is_step(step):
                steps.append(("add", step))
            case ir.Binary("add", step, tile) if is_step(step):
                steps.append(("add", step))
            case ir.Binary("sub", tile, step) if is_step(step):
                steps.append(("sub", step))
            case ir.Hint(tile):
                pass
            case _:
                break
        value = tile
    return value, steps


def _can_move(value: Value) -> bool:
    return bool(value.shape) and (value.element.is_pointer or value.element in (ir.i32, ir.i64))


def _distance_type(tile: Value) -> ir.DType:
    return ir.i64 if tile.element.is_pointer else tile.dtype


def _total(build: Builder, distance: Value, steps: Steps) -> Value:
    for fn, step in steps:
        scalar = as_scalar(build, step)
        assert scalar is not None
        distance = build.binary(fn, distance, build.cast(scalar, distance.dtype))
    return distance


def _moved(build: Builder, tile: Value, distance: Value) -> Value:
    everywhere = build.broadcast(distance, tile.shape)
    return build(ir.AddPtr(tile, everywhere) if tile.element.is_pointer else ir.Binary("add", tile, everywhere))


def _finish(build: Builder, op: ir.Op, origins: dict[int, Value], replaced: dict[Value, Value]) -> None:
    """Appends `op`, whose results at the positions of `origins` have become distances from those tiles."""
    before = op.results
    op.results = tuple(
        Value(ir.Type(_distance_type(result)), op) if at in origins else result for at, result in enumerate(before)
    )
    build.block.ops.append(op)
    for at, origin in origins.items():
        replaced[before[at]] = _moved(build, origin, op.results[at])


def _rewrite_loop(build: Builder, loop: ir.For | ir.While, replaced: dict[Value, Value]) -> None:
    inits, origins, within = list(loop.inits), {}, set(loop.body.ops)
    for at, init in enumerate(loop.inits):
        position = at - len(inits)
        root, steps = trace_steps(loop.body.yields[at], within)
        if not _can_move(init) or root is not loop.body.args[position]:
            continue
        origins[at], inits[at] = init, build.const(0, _distance_type(init))
        for block in loop.blocks:
            tile, distance = block.args[position], Value(inits[at].type)
            block.args[position] = distance
            opening = Builder(span=loop.span)
            definition = _moved(opening, init, distance).op
            assert definition is not None
            definition.results, tile.op = (tile,), definition  # the old argument keeps all its uses
            block.ops[:0] = opening.block.ops
        with build.inside(loop.body):
            loop.body.yields[at] = _total(build, loop.body.args[position], steps)
    loop.inits = tuple(inits)
    _finish(build, loop, origins, replaced)


def _rewrite_if(build: Builder, op: ir.If, replaced: dict[Value, Value]) -> None:
    origins, within = {}, {*op.then.ops, *op.otherwise.ops}
    for at, result in enumerate(op.results):
        traces = [trace_steps(block.yields[at], within) for block in op.blocks]
        if _can_move(result) and traces[0][0] is traces[1][0]:
            origins[at] = traces[0][0]
            for block, (_, steps) in zip(op.blocks, traces, strict=True):
                with build.inside(block):
                    block.yields[at] = _total(build, build.const(0, _distance_type(result)), steps)
    _finish(build, op, origins, replaced)
