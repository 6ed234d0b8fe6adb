"""Which arguments a kernel reads and writes, and which of its accesses may touch the same bytes.

Everything here errs on the safe side: a pointer that was made from an integer may point anywhere.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tilewright import ir
from tilewright.ir import Effect, Kernel, Op, Value

Origin = frozenset[int] | None  # positions in `Kernel.params`; None is unknown

_PASS_POINTERS_ON = (
    ir.AddPtr, ir.Bitcast, ir.Broadcast, ir.Concat, ir.Gather, ir.Hint, ir.Permute, ir.Reshape, ir.Select, ir.Slice,
)  # fmt: skip


def effects_within(op: Op) -> Effect:
    """The effects of `op` together with those of every op inside it."""
    effects = op.effects
    for block in op.blocks:
        for inner in block.walk():
            if inner.effects:
                effects |= inner.effects
    return effects


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    """The pairs (source, destination) along which `op` may hand a value on."""
    if isinstance(op, _PASS_POINTERS_ON):
        yield from ((operand, op.result) for operand in op.operands)
    elif isinstance(op, ir.If):
        for block in op.blocks:
            yield from zip(block.yields, op.results, strict=True)
    elif isinstance(op, ir.For | ir.While):
        takers = [op.carried] if isinstance(op, ir.For) else [op.test.args, op.body.args]
        for destinations in (*takers, op.results):
            yield from zip(op.inits, destinations, strict=True)
            yield from zip(op.body.yields, destinations, strict=True)


def origins(kernel: Kernel) -> dict[Value, Origin]:
    """For every value that holds pointers, the parameters that it can come from."""
    found: dict[Value, Origin] = {
        param: frozenset([position]) for position, param in enumerate(kernel.params) if param.element.is_pointer
    }
    successors: defaultdict[Value, list[Value]] = defaultdict(list)
    for op in kernel.walk():
        defined = [*op.results, *(arg for block in op.blocks for arg in block.args)]
        unexplained = {value for value in defined if value.type.element.is_pointer}
        if not unexplained:
            continue
        for source, destination in _flows(op):
            if source.element.is_pointer and destination.element.is_pointer:
                successors[source].append(destination)
                unexplained.discard(destination)
        found.update(dict.fromkeys(unexplained))

    changed = list(found)
    while changed:
        source = changed.pop()
        for destination in successors.get(source, ()):
            old, incoming = found.get(destination, frozenset()), found[source]
            new = None if old is None or incoming is None else old | incoming
            if new != old:
                found[destination] = new
                changed.append(destination)
    return found


class Accessed(NamedTuple):
    """Positions in `Kernel.params`."""

    read: frozenset[int]
    written: frozenset[int]


def accessed(kernel: Kernel) -> Accessed:
    """The pointer parameters through which memory may be read, and those through which it may be written."""
    aliasing = Aliasing(kernel)
    every_pointer = frozenset(at for at, param in enumerate(kernel.params) if param.element.is_pointer)
    read: set[int] = set()
    written: set[int] = set()
    for op in kernel.walk():
        effects = op.effects
        if isinstance(op, ir.InlineAsm | ir.ExternCall) and any(x.element.is_pointer for x in op.operands):
            effects |= Effect.READ  # users mark loads as pure
        if effects and effects & (Effect.READ | Effect.WRITE):
            origin = aliasing.origin(op)
            reached = every_pointer if origin is None else origin
            if effects & Effect.READ:
                read |= reached
            if effects & Effect.WRITE:
                written |= reached
    return Accessed(frozenset(read), frozenset(written))


class Aliasing:
    """Answers for the ops that the kernel had when this was made; a pointer that is newer may point anywhere."""

    def __init__(self, kernel: Kernel) -> None:
        self.origins = origins(kernel)
        self._facts = kernel.facts
        self._exposed: Origin = frozenset()  # parameters whose address the kernel turns into an integer
        for op in kernel.walk():
            if type(op) is ir.Bitcast and op.x.element.is_pointer and not op.to.is_pointer:
                self._exposed = self._union(self._exposed, self.origins.get(op.x))

    @staticmethod
    def _union(a: Origin, b: Origin) -> Origin:
        return None if a is None or b is None else a | b

    def origin(self, op: Op) -> Origin:
        """The parameters whose memory `op` may touch. Opaque code may use any address that it could have been given."""
        if isinstance(op, ir.Access):
            return self.origins.get(op.pointer)
        origin = self._exposed
        for operand in op.operands:
            if operand.element.is_pointer:
                origin = self._union(origin, self.origins.get(operand))
        return origin

    def may_alias(self, a: Op, b: Op) -> bool:
        """May the two accesses touch the same byte? Only meaningful if one of them writes."""
        first, second = (self.origins.get(op.pointer) if isinstance(op, ir.Access) else None for op in (a, b))
        if first is None or second is None or first & second:
            return True
        return all(any(not self._facts[at].disjoint for at in origin) for origin in (first, second))
