"""Edits a kernel in place, knowing where each op stands and who uses each value.

    rewriter = Rewriter(kernel)
    for dot in rewriter.ops(ir.Dot):
        with rewriter.replacing(dot) as build:
            rewriter.replace_uses(dot.result, build(ir.Permute(build(transposed), (1, 0))))

The analyses are made on first use. Replacing a value by an equal one leaves what they know true, and of new values they
know nothing; `forget` is for a pass that needs more.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Any

from tilewright import ir
from tilewright.analysis.axis_info import AxisInfoAnalysis
from tilewright.analysis.effects import Aliasing
from tilewright.analysis.polynomial import OffsetPolynomials, Polynomials
from tilewright.analysis.ranges import Ranges
from tilewright.ir import Block, Builder, Op, Value
from tilewright.system import cached_property

User = Op | Block  # a block uses what it yields


class Rewriter:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self._homes: dict[Op, Block] = {}
        self._owners: dict[Block, Op] = {}
        self._users: defaultdict[Value, list[User]] = defaultdict(list)
        self._index_block(kernel.body)

    # ---- Analyses

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.kernel)

    @cached_property
    def axis_info(self) -> AxisInfoAnalysis:
        return AxisInfoAnalysis(self.kernel, self.ranges)

    @cached_property
    def polynomials(self) -> Polynomials:
        return Polynomials(self.ranges)

    @cached_property
    def offsets(self) -> OffsetPolynomials:
        return OffsetPolynomials(self.ranges)

    @cached_property
    def aliasing(self) -> Aliasing:
        return Aliasing(self.kernel)

    def forget(self) -> None:
        for name in ("ranges", "axis_info", "polynomials", "offsets", "aliasing"):
            vars(self).pop(name, None)

    # ---- Questions

    def ops(self, kind: type | UnionType = Op) -> list[Any]:
        """In program order, as they stand now."""
        return [op for op in self.kernel.walk() if isinstance(op, kind)]

    def users(self, value: Value) -> Sequence[User]:
        """Each as often as it uses `value`."""
        return self._users.get(value, ())

    def block_of(self, op: Op) -> Block:
        return self._homes[op]

    def owner_of(self, block: Block) -> Op | None:
        return self._owners.get(block)

    def around(self, op: Op) -> list[Op]:
        """The loops and branches that hold `op`, outermost first."""
        found = []
        while owner := self._owners.get(self._homes[op]):
            found.append(op := owner)
        return found[::-1]

    def loops_around(self, op: Op) -> list[Op]:
        return [outer for outer in self.around(op) if isinstance(outer, ir.For | ir.While)]

    # ---- Edits

    def before(self, op: Op) -> contextlib.AbstractContextManager[Builder]:
        return self._inserting(self._homes[op], op, 0)

    def after(self, op: Op) -> contextlib.AbstractContextManager[Builder]:
        return self._inserting(self._homes[op], op, 1)

    @contextlib.contextmanager
    def replacing(self, op: Op) -> Iterator[Builder]:
        """What is built takes the place of `op`."""
        with self.before(op) as build:
            yield build
        self.erase(op)

    def replace_uses(self, old: Value, new: Value) -> None:
        new.name = new.name or old.name
        for user in dict.fromkeys(users := self._users.pop(old, ())):
            if isinstance(user, Block):
                user.yields = [new if value is old else value for value in user.yields]
            else:
                user.substitute({old: new})
        self._users[new] += users

    def erase(self, op: Op) -> None:
        self._homes[op].ops.remove(op)
        self._unindex(op)

    @contextlib.contextmanager
    def changing(self, op: Op) -> Iterator[None]:
        """For edits to the fields or the blocks of `op`."""
        home = self._homes[op]
        self._unindex(op)
        yield
        self._index(op, home)

    @contextlib.contextmanager
    def _inserting(self, block: Block, anchor: Op, distance: int) -> Iterator[Builder]:
        build = Builder(span=anchor.span)
        yield build
        at = block.ops.index(anchor) + distance
        block.ops[at:at] = build.block.ops
        for op in build.block.ops:
            self._index(op, block)

    def _index_block(self, block: Block) -> None:
        for op in block.ops:
            self._index(op, block)
        for value in block.yields:
            self._users[value].append(block)

    def _index(self, op: Op, home: Block) -> None:
        self._homes[op] = home
        for operand in op.operands:
            self._users[operand].append(op)
        for block in op.blocks:
            self._owners[block] = op
            self._index_block(block)

    def _unindex(self, op: Op) -> None:
        del self._homes[op]
        uses: list[tuple[Value, User]] = [(operand, op) for operand in op.operands]
        for block in op.blocks:
            uses += [(value, block) for value in block.yields]
            for inner in block.ops:
                self._unindex(inner)
        for value, user in uses:
            self._users[value].remove(user)
