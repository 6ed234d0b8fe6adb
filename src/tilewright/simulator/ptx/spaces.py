"""Sends each thread's address to the memory that it names."""

from typing import NamedTuple

import numpy as np

from ..engine.block import Block
from ..engine.global_races import note_global_access
from ..engine.lanes import Array, Lanes
from ..engine.memory import CELL
from ..engine.shared import Accessors
from ..errors import Fault
from .instruction import by_value
from .symbols import LOCAL_WINDOW, RANK_SHIFT, SHARED_WINDOW, WINDOW_SHIFT

_GENERIC = {SHARED_WINDOW >> WINDOW_SHIFT: "shared::cluster", LOCAL_WINDOW >> WINDOW_SHIFT: "local"}
OFFSET_MASK = (1 << RANK_SHIFT) - 1


class Part(NamedTuple):
    """Those of an instruction's threads whose addresses lie in one memory."""

    space: str  # global, local or shared
    owner: Block
    lanes: Lanes
    positions: Array | slice  # among the instruction's threads
    addresses: Array

    def accessors(self, block: Block) -> Accessors:
        who = block.accessors(self.lanes)
        if self.owner is not block:
            self.owner.visit(who.stamps)
        return who


def own_offsets(block: Block, addresses: Array) -> Array:
    """Shared addresses of this block, as offsets. Like the hardware, it takes a bare offset for one of its own."""
    if block.rank:
        return np.where(addresses >> RANK_SHIFT == block.rank, addresses & OFFSET_MASK, addresses)
    return addresses


def route(block: Block, lanes: Lanes, space: str, addresses: Array) -> list[Part]:
    if space == "shared":
        return [Part(space, block, lanes, slice(None), own_offsets(block, addresses))]
    if space not in ("generic", "shared::cluster"):
        return [Part("local" if space == "local" else "global", block, lanes, slice(None), addresses)]
    parts = []
    keys = addresses >> (WINDOW_SHIFT if space == "generic" else RANK_SHIFT)
    for key, group in by_value(keys, lanes):
        chosen = np.flatnonzero(keys == key)
        if space == "generic":
            base = key << WINDOW_SHIFT if key in _GENERIC else 0
            inner = route(block, group, _GENERIC.get(key, "global"), addresses[chosen] - base)
            parts += [part._replace(positions=chosen[part.positions]) for part in inner]
        elif 0 <= key < len(block.cluster.blocks):
            parts.append(Part("shared", block.cluster.blocks[key], group, chosen, addresses[chosen] & OFFSET_MASK))
        else:
            message = f"the shared address {int(addresses[chosen[0]]):#x} lies in no block of the cluster"
            raise Fault("out-of-bounds", message, group.first)
    return parts


def route_shared(block: Block, lanes: Lanes, space: str, addresses: Array) -> list[Part]:
    parts = route(block, lanes, space, addresses)
    for part in parts:
        if part.space != "shared":
            raise Fault("illegal", f"{int(part.addresses[0]):#x} is not an address in shared memory", part.lanes.first)
    return parts


def _load_part(block: Block, part: Part, size: int) -> Array:
    if part.space == "global":
        values = block.launch.memory.load(part.addresses, size, part.lanes.threads)
        note_global_access(block, "read", part.lanes, part.addresses, size)
        return values
    if part.space == "shared":
        return part.owner.shared.load(part.addresses, size, part.accessors(block))
    cells, index = block.local.locate(part.addresses, size, part.lanes.threads)
    return cells[index]


def load(block: Block, lanes: Lanes, space: str, addresses: Array, size: int) -> Array:
    parts = route(block, lanes, space, addresses)
    if len(parts) == 1:
        return _load_part(block, parts[0], size)
    values = np.empty(lanes.count, CELL[size])
    for part in parts:
        values[part.positions] = _load_part(block, part, size)
    return values


def store(block: Block, lanes: Lanes, space: str, addresses: Array, values: Array) -> None:
    for part in route(block, lanes, space, addresses):
        if part.space == "global":
            block.launch.memory.store(part.addresses, values[part.positions], part.lanes.threads)
            note_global_access(block, "write", part.lanes, part.addresses, values.itemsize)
        elif part.space == "shared":
            part.owner.shared.store(part.addresses, values[part.positions], part.accessors(block))
        else:
            cells, index = block.local.locate(part.addresses, values.itemsize, part.lanes.threads)
            cells[index] = values[part.positions]
