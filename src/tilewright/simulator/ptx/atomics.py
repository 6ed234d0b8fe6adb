"""atom and red, and the loads and stores that may race with them."""

from collections.abc import Callable

import numpy as np

from ..engine.atomic_order import rounds
from ..engine.block import Block, Unit
from ..engine.clocks import join
from ..engine.exact import odd_sum
from ..engine.global_races import note_global_access
from ..engine.lanes import Array, Lanes, where
from ..engine.memory import CELL
from ..engine.program import Step
from . import spaces
from .floating import extremum
from .instruction import Instruction, defines
from .rounding import flush, narrow, widen
from .types import F32, Type

SCOPES = ("cta", "cluster", "gpu", "sys")

#: Old cells, the positions of their threads, and the state space -> new cells.
Update = Callable[[Array, Array, str], Array]

_INTEGER_OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": np.minimum,
    "max": np.maximum,
    "inc": lambda old, limit: np.where(old >= limit, old * 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: where(old == expected, new, old),
}
OPERATIONS = tuple(_INTEGER_OPERATIONS)


def operation(name: str, type: Type) -> Callable[..., Array]:
    if not type.is_float or name in ("exch", "cas"):
        return _INTEGER_OPERATIONS[name]
    if name != "add":
        return lambda a, b: extremum(widen(a, type), widen(b, type), name == "max", False).astype(type.dtype)
    return np.add if type.dtype.itemsize >= 4 else lambda a, b: narrow(odd_sum(widen(a, type), widen(b, type)), type)


class _Flags(Unit):
    """What has been released through each word of shared memory."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.released: dict[int, Array] = {}

    def order(self, block: Block, part: spaces.Part, ordering: str | None) -> None:
        clocks, warps = block.cluster.clocks, block.warps(part.lanes)
        for offset in set(part.addresses.tolist()):
            if ordering in ("release", "acq_rel"):
                self.released[offset] = join(self.released.get(offset), clocks.release(warps))
            if ordering in ("acquire", "acq_rel") and offset in self.released:
                clocks.acquire(warps, self.released[offset])


def strong_access(
    block: Block,
    lanes: Lanes,
    space: str,
    addresses: Array,
    size: int,
    ordering: str | None,
    update: Update | None,
    polls: bool,
) -> Array:
    """Reads cells and perhaps replaces them, one thread at a time. Returns what each thread saw."""
    seen = np.empty(lanes.count, CELL[size])
    for part in spaces.route(block, lanes, space, addresses):
        if part.space == "global":
            cells, index = block.launch.memory.locate(part.addresses, size, update is not None, part.lanes.threads)
            if update is not None:
                note_global_access(block, "atomic update", part.lanes, part.addresses, size)
        elif part.space == "local":
            cells, index = block.local.locate(part.addresses, size, part.lanes.threads)
        else:
            cells = part.owner.shared.cells[size]
            index = part.owner.shared.locate_atomic(part.addresses, size, part.accessors(block), update is not None)
            part.owner.unit(_Flags).order(block, part, ordering)
        positions = np.arange(lanes.count)[part.positions]
        if update is None:
            seen[positions] = cells[index]
            continue
        for chosen in rounds(block, index):
            seen[positions[chosen]] = old = cells[index[chosen]]
            cells[index[chosen]] = update(old, positions[chosen], part.space)
    if polls:
        block.poll(addresses, seen)
    return seen


@defines("atom", "red")
def _atomic(instruction: Instruction) -> Step:
    instruction.ignore(*SCOPES, "noftz")
    space, ordering = instruction.space(), instruction.take("relaxed", "acquire", "release", "acq_rel")
    name, type = instruction.need(*OPERATIONS), instruction.type()
    count, returns = int((instruction.take("v2", "v4", "v8") or "v1")[1]), instruction.name == "atom"
    inputs = 2 if name == "cas" else 1
    instruction.expect(returns + 1 + inputs + bool(instruction.take("L2::cache_hint")))
    address, function = instruction.address(instruction.operands[returns]), operation(name, type)
    sources = [
        [instruction.source(element, type) for element in instruction.vector(operand, count)]
        for operand in instruction.operands[returns + 1 :][:inputs]
    ]
    targets = instruction.vector(instruction.operands[0], count) if returns else ()
    writers = [instruction.writer(target, type, packed=True) for target in targets]

    def run(block: Block, lanes: Lanes) -> None:
        operands = [np.array([block.registers[slot][lanes.index] for slot in slots]).T for slots in sources]

        def update(old: Array, positions: Array, space: str) -> Array:
            values = [old.view(type.dtype), *(operand[positions].ravel().view(type.dtype) for operand in operands)]
            if name == "add" and type is F32 and space == "global":  # the only one that flushes subnormal numbers
                return flush(function(*[flush(x, type) for x in values]), type).view(old.dtype)
            return function(*values).view(old.dtype)

        seen = strong_access(block, lanes, space, address(block, lanes), type.size * count, ordering, update, returns)
        for write, values in zip(writers, seen.view(type.raw).reshape(-1, count).T.copy(), strict=False):
            write(block, values, lanes)

    return run
