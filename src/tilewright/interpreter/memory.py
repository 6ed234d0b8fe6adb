"""The host's memory as kernels see it, with every access checked against the array that its pointer came from."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tilewright import ir, system
from tilewright.analysis.effects import origins
from tilewright.interpreter.arithmetic import Array, bits_of, numpy_type
from tilewright.system import cached_property

_FIRST_ADDRESS, _ADDRESS_LIMIT = 4096, 1 << 57


class Region(Protocol):
    """The storage behind one pointer argument."""

    @property
    def name(self) -> str: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def writable(self) -> bool: ...


class Extent(NamedTuple):
    """Bytes that a pointer may reach. `base` is the argument's own address, from which its elements are counted."""

    name: str
    base: int
    start: int
    stop: int
    writable: bool


class Violation(NamedTuple):
    problem: str
    wrong: Array  # a flag for each of the addresses that were given


@functools.cache
def _address_space(size: int) -> Array:
    """All of memory as one array of unsigned integers of `size` bytes. Only the elements indexed are touched."""
    length = (_ADDRESS_LIMIT - _FIRST_ADDRESS) // size
    interface = {"version": 3, "typestr": np.dtype(f"u{size}").str, "data": (_FIRST_ADDRESS, False), "shape": (length,)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def mapped_extents() -> list[Extent]:
    """What the process can touch without dying, as far as the system tells."""
    usable = [mapping for mapping in system.readable_memory() if mapping.stop <= _ADDRESS_LIMIT]
    extents = [Extent("", 0, mapping.start, mapping.stop, mapping.writable) for mapping in usable]
    return extents or [Extent("", 0, _FIRST_ADDRESS, _ADDRESS_LIMIT, True)]


class Memory:
    def __init__(self, kernel: ir.Kernel, args: Sequence[float], regions: Sequence[Region]) -> None:
        self.version = 0  # goes up whenever memory may have changed
        self.journal: list[tuple[Array, Array]] | None = None  # if kept, the addresses and old bits of each write
        self._origins = origins(kernel)
        self._extents: dict[int, Extent] = {}
        for position, (param, arg) in enumerate(zip(kernel.params, args, strict=True)):
            holders = [r for r in regions if param.element.is_pointer and r.address <= arg <= r.address + r.size]
            if holders:
                own = max(holders, key=lambda r: (r.name == param.name, arg < r.address + r.size, r.size))
                name = param.name or own.name
                self._extents[position] = Extent(name, int(arg), own.address, own.address + own.size, own.writable)

    @cached_property
    def _anywhere(self) -> list[Extent]:
        return mapped_extents()

    def argument(self, op: ir.Access) -> tuple[int, Extent] | None:
        """The one parameter that the pointer of `op` comes from, by position, if there is one."""
        origin = self._origins.get(op.pointer) or ()
        return next(((at, self._extents[at]) for at in origin if len(origin) == 1 and at in self._extents), None)

    def reach(self, op: ir.Access) -> list[Extent]:
        return self._reach(self._origins.get(op.pointer))

    def reach_of_inline_ptx(self, op: ir.InlineAsm) -> list[Extent]:
        """Any 64-bit integer may be an address."""
        if any(x.element.is_int and x.element.bits == 64 for x in op.args):
            return self._anywhere
        return [extent for x in op.args if x.element.is_pointer for extent in self._reach(self._origins.get(x))]

    def _reach(self, origin: frozenset[int] | None) -> list[Extent]:
        if origin is None or not origin <= self._extents.keys():
            return self._anywhere
        return [self._extents[position] for position in sorted(origin)]

    def _owner(self, op: ir.Access, address: int) -> Extent | None:
        """The argument that an address is in, or that it has strayed from."""
        reach = self.reach(op)
        if not reach[0].name:
            reach = [extent for extent in self._extents.values() if extent.start <= address < extent.stop]
        return min(reach, key=lambda extent: max(extent.start - address, address - extent.stop + 1, 0), default=None)

    def name(self, op: ir.Access, address: int) -> str:
        owner, size = self._owner(op, address), op.pointer.pointee.size
        return f"{owner.name}[{(address - owner.base) // size}]" if owner else f"address {address % (1 << 64):#x}"

    def limits(self, op: ir.Access, address: int) -> str:
        """A clause that gives the valid indices, to follow the name of an element that is out of bounds."""
        owner, size = self._owner(op, address), op.pointer.pointee.size
        if owner is None:
            return ""
        first, last = -((owner.base - owner.start) // size), (owner.stop - owner.base) // size - 1
        return f", where only {first} to {last} exist" if first <= last else ", which has no elements"

    def violation(self, op: ir.Access, addresses: Array) -> Violation | None:
        """What is wrong, if anything, with `op` touching these addresses, of which there is at least one."""
        size, writes = op.pointer.pointee.size, bool(op.effects & ir.Effect.WRITE)
        reach, lowest, highest = self.reach(op), int(addresses.min()), int(addresses.max())
        misaligned = addresses & size - 1 != 0
        if misaligned.any():
            return Violation("misaligned", misaligned)
        if any(e.start <= lowest and highest + size <= e.stop and (e.writable or not writes) for e in reach):
            return None
        outside, read_only = np.ones(len(addresses), bool), np.full(len(addresses), writes)
        for extent in reach:
            if extent.start <= highest and lowest < extent.stop:
                within = (addresses >= extent.start) & (addresses <= extent.stop - size)
                outside &= ~within
                read_only &= ~(within & extent.writable)
        for wrong, problem in ((outside, "out-of-bounds"), (read_only, "read-only")):
            if wrong.any():
                return Violation(problem, wrong)
        return None

    def read(self, addresses: Array, dtype: ir.DType) -> Array:
        bits = _address_space(dtype.size)[(addresses - _FIRST_ADDRESS) // dtype.size]
        return bits != 0 if dtype is ir.i1 else bits.view(numpy_type(dtype))

    def write(self, addresses: Array, values: Array) -> None:
        self.version += 1
        cells, index = _address_space(values.itemsize), (addresses - _FIRST_ADDRESS) // values.itemsize
        if self.journal is not None:
            self.journal.append((addresses, cells[index]))
        cells[index] = bits_of(values)

    def undo(self) -> None:
        """Takes back the writes in the journal."""
        journal, self.journal = self.journal or [], None
        for addresses, old in reversed(journal):
            self.write(addresses, old)

    def update(self, addresses: Array, dtype: ir.DType, new_values: Callable[[Array, Array], Array]) -> Array:
        """Replaces each element by `new_values(old, positions)` and gives the old ones. Equal addresses take turns."""
        order = np.argsort(addresses, kind="stable")
        ordered = addresses[order]
        turns = np.arange(len(order)) - np.searchsorted(ordered, ordered)
        old = np.empty(len(order), numpy_type(dtype))
        for positions in np.split(order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1]):
            old[positions] = before = self.read(addresses[positions], dtype)
            after = new_values(before, positions)
            if (bits_of(after) != bits_of(before)).any():
                self.write(addresses[positions], after)
        return old
