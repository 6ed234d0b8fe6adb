"""Has each iteration of an exchange read the next one's item, for which all of that one's addresses would wait."""

from __future__ import annotations

from tilewright import ir
from tilewright.autodiff.placement.exchange import ITEMS
from tilewright.ir import Builder, Value
from tilewright.passes.dead_code import live_ops
from tilewright.passes.rewriter import Rewriter


def read_items_ahead(kernel: ir.Kernel) -> None:
    rewriter = Rewriter(kernel)
    tables = {at for at, param in enumerate(kernel.params) if param.name.startswith(ITEMS)}
    for loop in [op for op in kernel.body.ops if isinstance(op, ir.For)]:
        loads = [op for op in loop.body.ops if isinstance(op, ir.Load)]
        _carry(rewriter, loop, [op for op in loads if tables.intersection(rewriter.aliasing.origin(op) or ())])


def _carry(rewriter: Rewriter, loop: ir.For, loads: list[ir.Load]) -> None:
    needed = live_ops(loop.body, loads)
    ops, carried = [op for op in loop.body.ops if op in needed], [op.result.twin() for op in loads]

    def loaded(build: Builder, index: Value) -> list[Value]:
        copies = {loop.index: index}
        build.block.ops += [op.clone(copies) for op in ops]
        return [copies[op.result] for op in loads]

    with rewriter.before(loop) as build:
        firsts = loaded(build, loop.start)
    with rewriter.before(loop.body.ops[0]) as build:
        following = loaded(build, build.binary("add", loop.index, loop.step))
    with rewriter.changing(loop):
        loop.inits, loop.results = (*loop.inits, *firsts), (*loop.results, *(x.twin(loop) for x in firsts))
        loop.body.args += carried
        loop.body.yields += following
    for op, value in zip(loads, carried, strict=True):
        rewriter.replace_uses(op.result, value)
