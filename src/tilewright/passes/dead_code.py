"""Backward slices: what some ops need in order to run, and the removal of everything else.

An op needs its operands, and the loops and branches around it. A loop needs its bounds, but of its carried values only
those that something live reads, so a counter that feeds nothing but itself is dead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress

from tilewright import ir
from tilewright.ir import Block, Effect, Kernel, Op, Value


def remove_dead_code(kernel: Kernel) -> None:
    prune(kernel.body, is_observable)


def is_observable(op: Op) -> bool:
    """Does `op` matter even if nothing uses its results? A loop that polls memory waits for another program."""
    if type(op) is ir.While:
        return any(inner.effects for inner in op.test.walk())
    return op.effects not in (Effect.PURE, Effect.READ)


def prune(block: Block, keep: Callable[[Op], bool]) -> None:
    """Leaves the ops that `keep` names at any depth, the values that `block` yields, and what those need."""
    needs = _Needs(block)
    needs.mark([*filter(keep, needs.parents), *block.yields])
    _sweep(block, needs.live)


def live_ops(block: Block, roots: Iterable[Op | Value]) -> set[Op]:
    """The ops of `block`, at any depth, that are among the roots or that the roots need."""
    return {item for item in backward_slice(block, roots) if isinstance(item, Op)}


def backward_slice(block: Block, roots: Iterable[Op | Value]) -> set[Op | Value]:
    """As `live_ops`, with the values too. That includes those that come from outside `block`, but not their ops."""
    needs = _Needs(block)
    needs.mark(roots)
    return needs.live


class _Needs:
    def __init__(self, block: Block) -> None:
        self.live: set[Op | Value] = set()
        self.parents: dict[Op, Op | None] = {}
        self.sources: dict[Value, Sequence[Op | Value]] = {}  # for the values that regions take and give
        self.index(block, None)

    def index(self, block: Block, parent: Op | None) -> None:
        for op in block.ops:
            self.parents[op] = parent
            if not op.block_fields:
                continue
            for inner in op.blocks:
                self.sources.update(dict.fromkeys(inner.args, (op,)))
                self.index(inner, op)
            if type(op) is ir.If:
                for result, a, b in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                    self.sources[result] = (op, a, b)
            elif type(op) is ir.For or type(op) is ir.While:
                for slot, result in enumerate(op.results):
                    self.sources[result] = (op, op.inits[slot], op.body.yields[slot])
                    for inner in op.blocks:
                        self.sources[inner.args[slot - len(op.results)]] = (result,)

    def mark(self, roots: Iterable[Op | Value]) -> None:
        live, parents, pending = self.live, self.parents, list(roots)
        while pending:
            item = pending.pop()
            if item in live:
                continue
            live.add(item)
            if isinstance(item, Op):
                pending += _always_read(item)
                if parent := parents.get(item):
                    pending.append(parent)
            elif item in self.sources:
                pending += self.sources[item]
            elif item.op is not None and item.op in parents:
                pending.append(item.op)


def _always_read(op: Op) -> Sequence[Value]:
    if not op.block_fields:
        return op.operands
    if type(op) is ir.For:
        return op.start, op.stop, op.step
    if type(op) is ir.While:
        return op.test.yields
    if type(op) is ir.If:
        return (op.condition,)
    return [*op.operands, *(value for block in op.blocks for value in block.yields)]


def _sweep(block: Block, live: set[Op | Value]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if not op.block_fields:
            continue
        used = [result in live for result in op.results]
        if type(op) is ir.For or type(op) is ir.While:
            keep_carried(op, used)
        elif type(op) is ir.If:
            op.results = tuple(compress(op.results, used))
            for branch in op.blocks:
                branch.yields = list(compress(branch.yields, used))
        for inner in op.blocks:
            _sweep(inner, live)


def keep_carried(loop: ir.For | ir.While, wanted: Sequence[bool]) -> None:
    """Stops carrying the values that are not wanted, with one flag for each."""
    for block in loop.blocks:
        leading = len(block.args) - len(wanted)
        block.args = [*block.args[:leading], *compress(block.args[leading:], wanted)]
    loop.inits, loop.results = tuple(compress(loop.inits, wanted)), tuple(compress(loop.results, wanted))
    loop.body.yields = list(compress(loop.body.yields, wanted))
