"""Users' functions of scalars, compiled into blocks of their own, such as the step of a reduction or scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ir
from tilewright.errors import CompilationError, UnsupportedError
from tilewright.language.arguments import as_sequence
from tilewright.language.context import Context
from tilewright.language.conversion import fit, to_tensor
from tilewright.language.tensor import describe, tensor


def trace(models: Sequence[tensor], function: Callable[..., Any]) -> tuple[ir.Block, list[tensor]]:
    """Calls `function` on one scalar for each of `models`, in a block of its own."""
    build = models[0].context
    block = ir.Block([ir.Value(ir.Type(x.handle.element)) for x in models])
    with build.inside(block):
        returned = function(*[tensor(build, arg, x.dtype) for arg, x in zip(block.args, models, strict=True)])
        results = [to_tensor(build, result) for result in as_sequence(returned)]
    for result in results:
        if result.shape:
            raise CompilationError(f"the function must return scalars, not {describe(result)}")
    return block, results


def _drop_unused(block: ir.Block, used: set[ir.Value]) -> None:
    """Functions often make a tile only to ask for its type."""
    used.update(block.yields)
    kept = []
    for op in reversed(block.ops):
        if op.effects or op.blocks or not used.isdisjoint(op.results):
            for inner in op.blocks:
                _drop_unused(inner, used)
            used.update(op.operands)
            kept.append(op)
    block.ops = kept[::-1]


def check_scalar(block: ir.Block) -> None:
    _drop_unused(block, set())
    for op in block.walk():
        if any(value.shape for value in (*op.operands, *op.results)):
            raise UnsupportedError("a function of scalars cannot work on tiles", op.span)


def combining_block(tiles: Sequence[tensor], combine: Callable[..., Any]) -> ir.Block:
    build = tiles[0].context
    block, results = trace([*tiles, *tiles], combine)
    if len(results) != len(tiles):
        raise CompilationError(f"the combining function must return {len(tiles)} values, not {len(results)}")
    for result, x in zip(results, tiles, strict=True):
        if result.dtype.family is not x.dtype.family:
            raise CompilationError(f"the combining function takes {x.dtype} but returns {result.dtype}")
    with build.inside(block):
        block.yields = [fit(build, result, x.dtype, ()).handle for result, x in zip(results, tiles, strict=True)]
    for inner in (block, *[inner for op in block.walk() for inner in op.blocks]):
        inner.ops = [op for op in inner.ops if not isinstance(op, ir.Assert)]  # back ends may combine dead elements
    check_scalar(block)
    for op in block.walk():
        if op.effects or isinstance(op, ir.For | ir.While):
            raise UnsupportedError("a combining function cannot loop, print or touch memory", op.span)
    return block


def any_true(build: Context, flags: ir.Value) -> ir.Value:
    if not flags.shape:
        return flags
    flat = tensor(build, build.reshape(flags, (flags.type.numel,)))
    return build(ir.Reduce((flat.handle,), 0, combining_block([flat], lambda a, b: a | b)))
