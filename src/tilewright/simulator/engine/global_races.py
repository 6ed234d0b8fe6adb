"""Finds races in global memory between the threads of one block.

A tile program's accesses must appear to happen in order, so its compiler owes a barrier wherever one thread's store
meets another's access. Global memory is too large to shadow: each access is compared with the block's latest ones.
Writes that come from one source line may collide, since a scatter with repeated indices does that by design.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from ..errors import Fault
from .block import Block, Unit
from .clocks import AGENT_MASK, ORDERED, THREAD_MASK, pc_of
from .lanes import Array, Lanes

_REMEMBERED = 256  # instructions of each kind


@dataclass(slots=True)
class _Access:
    addresses: Array
    size: int
    stamps: Array
    threads: Array
    low: int
    high: int
    is_copy: bool  # that no mbarrier has taken over yet


class GlobalRaces(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._history = {kind: deque[_Access](maxlen=_REMEMBERED) for kind in ("read", "write", "atomic update")}

    def note(self, kind: str, lanes: Lanes, addresses: Array, size: int, is_copy: bool) -> None:
        stamps, low, high = self.block.accessors(lanes).stamps, int(addresses.min()), int(addresses.max()) + size
        access = _Access(addresses, size, stamps, lanes.threads, low, high, is_copy)
        for other_kind, history in self._history.items():
            if other_kind != kind or kind == "write":
                for other in history:
                    if other.low < access.high and access.low < other.high:
                        self._compare(kind, access, other_kind, other, lanes)
        self._history[kind].append(access)

    def complete_copies(self, lanes: Lanes, stamp: int) -> None:
        """The reads of these threads' copies now precede whoever sees the mbarrier's phase that `stamp` is of."""
        for access in self._history["read"]:
            if access.is_copy:
                own = lanes.mask[access.threads] & (access.stamps & AGENT_MASK < self.block.cluster.clocks.warps)
                access.stamps = np.where(own, stamp, access.stamps)
                access.is_copy = bool((access.stamps & AGENT_MASK < self.block.cluster.clocks.warps).any())

    def _compare(self, kind: str, access: _Access, other_kind: str, other: _Access, lanes: Lanes) -> None:
        block = self.block
        known = block.cluster.clocks.known[:, ORDERED]
        recent = other.stamps > known[block.warps(lanes)].min(axis=0)[other.stamps & AGENT_MASK]
        site, other_site = (block.launch.program.ops[pc].site for pc in (block.pc, pc_of(int(other.stamps[0]))))
        if not recent.any() or (kind == other_kind and (site.file, site.line) == (other_site.file, other_site.line)):
            return
        # Accesses are naturally aligned, so two overlap only if they lie in one cell of the larger size.
        cell = max(access.size, other.size)
        order = np.argsort(other.addresses[recent] // cell)
        cells, stamps = other.addresses[recent][order] // cell, other.stamps[recent][order]
        first, end = (np.searchsorted(cells, access.addresses // cell, side) for side in ("left", "right"))
        for step in range((end - first).max()):
            at = np.flatnonzero(first + step < end)
            mine, theirs = access.stamps[at], stamps[first[at] + step]
            late = (theirs > known[mine & AGENT_MASK, theirs & AGENT_MASK]) & ((mine ^ theirs) & THREAD_MASK != 0)
            if late.any():
                position, stamp = at[late][0], int(theirs[late][0])
                place = block.launch.memory.describe(int(access.addresses[position]))
                message = (
                    f"{kind} at {place}, with no barrier after the {other_kind} by {block.cluster.describe(stamp)}"
                )
                raise Fault("race", message, int(lanes.threads[position]))


def note_global_access(
    block: Block, kind: str, lanes: Lanes, addresses: Array, size: int, is_copy: bool = False
) -> None:
    if block.launch.finds_global_races:
        block.unit(GlobalRaces).note(kind, lanes, addresses, size, is_copy)
