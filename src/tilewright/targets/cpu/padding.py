"""Finds the rows, columns and inner steps of a `dot` that are only padding.

A row or column is padding if all that it flows into is stored under a bound that leaves it out. An inner step is
padding if both operands are filled with zeros there. The bounds are scalars that can be computed before the `dot`.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.analysis.views import scalar_behind, source_axes
from tilewright.ir import Block, Op, Value
from tilewright.targets.cpu.foresight import sources
from tilewright.targets.cpu.layouts import Hold
from tilewright.targets.cpu.plan import Plan

Limit = frozenset[Value] | None  # along one axis, what lies at or past all of these is not needed; None: all is needed


class Padding:
    def __init__(self, kernel: ir.Kernel, plan: Plan) -> None:
        self.plan = plan
        self._needs: dict[Value, tuple[Limit, ...]] = {}
        self._births = {arg: plan.start.get(op, 0) for op in kernel.walk() for b in op.blocks for arg in b.args}
        self._changed = any(isinstance(op, ir.Dot) for op in kernel.walk())
        while self._changed:
            self._changed = False
            self._visit(kernel.body)

    def limits(self, dot: ir.Dot) -> tuple[Limit, Limit, Limit]:
        """Of the rows, the columns and the inner axis."""
        rank, a, b = len(dot.a.shape), dot.a, dot.b
        zeros = _zeros_from(a, rank - 1), _zeros_from(b, rank - 2)
        inner = frozenset(filter(None, zeros)) if all(zeros) else None
        rows, columns, inner = self._known_before(dot, (*self._need(dot.result)[-2:], inner))
        return rows, columns, inner

    def _need(self, value: Value) -> tuple[Limit, ...]:
        return self._needs.get(value) or (frozenset(),) * len(value.shape)

    def _add(self, value: Value, limits: Sequence[Limit] | None = None) -> None:
        old = self._need(value)
        pairs = zip(old, limits or [None] * len(old), strict=False)
        new = tuple([None if a is None or b is None else a | b for a, b in pairs])
        if new != old:
            self._needs[value], self._changed = new, True

    def _known_before(self, op: Op, limits: Sequence[Limit]) -> list[Limit]:
        def is_early(x: Value) -> bool:
            birth = self.plan.end[x.op] if x.op else self._births.get(x, -1)
            return birth < self.plan.start[op] or isinstance(x.op, ir.ProgramId | ir.NumPrograms)

        def is_known(bound: Value) -> bool:
            found = sources(bound)
            return found is not None and all(map(is_early, found))

        return [limit if limit is not None and all(map(is_known, limit)) else None for limit in limits]

    def _visit(self, block: Block) -> None:
        for op in reversed(block.ops):
            if isinstance(op, ir.For | ir.If):
                self._control_flow(op)
                continue
            passed = self._passed_on(op)
            for position, x in enumerate(op.operands):
                self._add(x, passed.get(position))
            for inner in op.blocks if isinstance(op, ir.While) else ():
                for x in inner.yields:
                    self._add(x)
                self._visit(inner)

    def _control_flow(self, op: ir.For | ir.If) -> None:
        for position, result in enumerate(op.results):
            limits = self._need(result)
            if isinstance(op, ir.For):
                self._add(op.carried[position], limits)
                limits = tuple(self._known_before(op, self._need(op.carried[position])))
                self._add(op.inits[position], limits)
            for block in op.blocks:
                self._add(block.yields[position], limits)
        for block in op.blocks:
            self._visit(block)

    def _passed_on(self, op: Op) -> dict[int, Sequence[Limit]]:
        """By the operand's position. Those left out are needed whole."""
        need = self._need(op.result) if len(op.results) == 1 else ()
        match op:
            case ir.BoxStore():
                return {len(op.operands) - 1: [frozenset([bound]) if bound else None for bound in op.upper]}
            case ir.Elementwise() | Hold():
                return dict.fromkeys(range(len(op.operands)), need)
            case ir.Dot():
                return {0: (*need[:-1], None), 1: (*need[:-2], None, need[-1]), 2: need}
            case ir.Reduce() if len(op.results) == 1:
                return {0: (*need[: op.axis], None, *need[op.axis :])}
        if (axes := source_axes(op)) is not None:
            return {0: [need[axes.index(axis)] if axis in axes else None for axis in range(len(op.operands[0].shape))]}
        return {}


def _zeros_from(value: Value, axis: int) -> Value | None:
    """A bound along `axis` from which `value` is all zeros."""
    while isinstance(value.op, Hold | ir.Cast | ir.Permute):
        axis = value.op.order[axis] if isinstance(value.op, ir.Permute) else axis
        value = value.op.x
    load = value.op
    if isinstance(load, ir.BoxLoad) and (not load.other or constant(scalar_behind(load.other) or load.other) == 0):
        return load.upper[axis]
    return None
