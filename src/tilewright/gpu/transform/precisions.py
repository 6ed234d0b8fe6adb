"""Takes away the conversions around a dot that tensor cores do not need.

    dot(a.to(f32), b.to(f32)) in tf32       ->      dot(a, b)           exact for 16-bit floats, at twice the rate
    dot(a, b, out_dtype=f16).to(f32)        ->      dot(a, b)           the sum is in f32 anyway

The second leaves out a rounding, as a fused multiply-add does, so it is done only where those are allowed. So is
keeping a loop's f16 sum in f32 until the loop ends.
"""

from __future__ import annotations

from tilewright import ir
from tilewright.ir import Builder, Value
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.rewriter import Rewriter
from tilewright.passes.simplify import simplify


def drop_conversions(kernel: ir.Kernel, may_fuse: bool) -> None:
    dots = [op for op in kernel.walk() if type(op) is ir.Dot]
    narrowed = [dot for dot in dots if dot.precision == "tf32" and _source_type(dot.a) is _source_type(dot.b)]
    narrowed = [dot for dot in narrowed if dot.a.dtype is ir.f32 and _source_type(dot.a) in (ir.f16, ir.bf16)]
    widened = [dot for dot in dots if may_fuse and dot.result.dtype is ir.f16]
    if not narrowed and not widened:
        return
    rewriter = Rewriter(kernel)
    for dot in narrowed:
        with rewriter.replacing(dot) as build:
            product = build(ir.Dot(_unwidened(build, dot.a), _unwidened(build, dot.b), dot.acc))
            rewriter.replace_uses(dot.result, product)
        kernel.remark(dot, "dot", f"its operands were {_source_type(dot.a)}, and are multiplied as that")
    for dot in widened:
        _keep_wide(rewriter, dot)
    remove_dead_code(kernel)
    simplify(kernel)


def _source_type(x: Value) -> ir.DType:
    while isinstance(x.op, ir.Permute | ir.Reshape):
        x = x.op.x
    return x.op.x.dtype if isinstance(x.op, ir.Cast) else x.dtype


def _unwidened(build: Builder, x: Value) -> Value:
    assert isinstance(x.op, ir.Cast | ir.Permute | ir.Reshape)
    return x.op.x if isinstance(x.op, ir.Cast) else build(x.op.clone({x.op.x: _unwidened(build, x.op.x)}))


def _keep_wide(rewriter: Rewriter, dot: ir.Dot) -> None:
    block = rewriter.block_of(dot)
    match rewriter.users(dot.result), rewriter.owner_of(block):
        case [ir.Cast(_, ir.f32) as widening], _:
            with rewriter.replacing(dot) as build:
                rewriter.replace_uses(widening.result, build(ir.Dot(dot.a, dot.b, build.cast(dot.acc, ir.f32))))
            rewriter.block_of(widening).ops.remove(widening)
        case [ir.Block() as user], ir.For() as loop if user is block and rewriter.users(dot.acc) == [dot]:
            at = block.yields.index(dot.result)
            if loop.carried[at] is dot.acc:
                _carry_wide(rewriter, loop, at)


def _carry_wide(rewriter: Rewriter, loop: ir.For, at: int) -> None:
    with rewriter.before(loop) as build:
        first = build.cast(loop.inits[at], ir.f32)
    result = loop.results[at]
    with rewriter.changing(loop):
        loop.inits = (*loop.inits[:at], first, *loop.inits[at + 1 :])
        loop.results = (*loop.results[:at], first.twin(loop), *loop.results[at + 1 :])
        loop.carried[at].type = loop.body.yields[at].type = first.type
    with rewriter.after(loop) as build:
        rewriter.replace_uses(result, build.cast(loop.results[at], ir.f16))
