"""A kernel's memory as autograd sees it: in *buffers*, each one tensor that one or more pointer parameters reach."""

from __future__ import annotations

from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.effects import origins
from tilewright.ir import Effect, Op, Value

Buffers = frozenset[int]


class Question(NamedTuple):
    """What is to be differentiated with respect to what."""

    buffer_of: tuple[int | None, ...]  # for each parameter
    inputs: Buffers  # whose contents before the launch vary
    outputs: Buffers  # whose contents after it matter
    saved: frozenset[str] = frozenset()  # the results of loops that the launch kept


class Memory:
    """Answers for the pointers that the kernel had when this was made."""

    def __init__(self, kernel: ir.Kernel, buffer_of: tuple[int | None, ...]) -> None:
        self._kernel, self._origins = kernel, origins(kernel)
        self._buffer_of = {at: buffer for at, buffer in enumerate(buffer_of) if buffer is not None}

    def params(self, pointer: Value) -> frozenset[int] | None:
        return self._origins.get(pointer)

    def buffers(self, pointer: Value) -> Buffers:
        """Those that `pointer` is known to be able to reach."""
        return frozenset(self._buffer_of[at] for at in self.params(pointer) or () if at in self._buffer_of)

    def reached_by(self, kind: type[ir.Access]) -> Buffers:
        return frozenset().union(*(self.buffers(op.pointer) for op in self._kernel.walk() if isinstance(op, kind)))

    def rereads(self) -> list[ir.Load]:
        """The loads that may follow a write to their buffer, in the same iteration or a later one."""
        found: list[ir.Load] = []
        written: set[int] = set()

        def note(op: Op) -> None:
            if isinstance(op, ir.Access) and op.effects & Effect.WRITE:
                written.update(self.buffers(op.pointer))

        for op in self._kernel.walk():
            if isinstance(op, ir.For | ir.While):
                for inner in ir.Block(ops=[op]).walk():
                    note(inner)
            elif isinstance(op, ir.Load) and written & self.buffers(op.pointer):
                found.append(op)
            note(op)
        return found

    def reread_buffers(self) -> Buffers:
        return frozenset().union(*(self.buffers(load.pointer) for load in self.rereads()))
