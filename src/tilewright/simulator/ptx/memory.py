"""ld, st, ldmatrix, stmatrix, addresses in other blocks, fences and cache hints."""

from collections.abc import Callable

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes
from ..engine.memory import CELL
from ..engine.program import Op, Step
from ..errors import Fault
from . import spaces
from .atomics import SCOPES, strong_access
from .instruction import Instruction, defines, nothing
from .mbarrier import locator
from .parser import Operand
from .symbols import RANK_SHIFT, SHARED_WINDOW
from .types import B32, B64, Type
from .warp import WHOLE_WARP, require_whole_warps

_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak")


def _qualifiers(instruction: Instruction, address: Operand) -> tuple[str, str | None, Type, int]:
    """The state space, the ordering, the element type and the number of elements."""
    instruction.ignore(*_CACHE_OPERATORS, *SCOPES)
    instruction.expect(2 + ("L2::cache_hint" in instruction.take_prefixed("L1::", "L2::")))
    space, ordering = instruction.space(), instruction.take("volatile", "relaxed", "acquire", "release")
    variable = instruction.variable(address)
    if variable and space in ("param", "generic"):
        private = variable.space == "param" and not instruction.symbols.is_kernel_parameter(variable)
        space = "local" if private else variable.space
    count, type = int((instruction.take("v2", "v4", "v8") or "v1")[1]), instruction.type()
    if type.size * count not in CELL:
        raise Fault("illegal", f"no access moves {type.size * count} bytes")
    return space, ordering, type, count


def _gatherer(instruction: Instruction, names: tuple[str, ...], type: Type) -> Callable[[Block, Lanes], Array]:
    """Reads a vector operand as one cell per active thread."""
    readers = [instruction.reader(name, type, wider=True) for name in names]
    cell = CELL[type.size * len(names)]
    return lambda block, lanes: np.array([read(block.registers)[lanes.index] for read in readers]).T.ravel().view(cell)


def _scatterer(instruction: Instruction, names: tuple[str, ...], type: Type) -> Callable[[Block, Array, Lanes], None]:
    """Writes one cell per active thread to a vector operand."""
    writers = [instruction.writer(name, type, wider=True, packed=True) for name in names]
    if len(writers) == 1:
        return writers[0]

    def scatter(block: Block, cells: Array, lanes: Lanes) -> None:
        for write, values in zip(writers, cells.view(type.raw).reshape(lanes.count, -1).T.copy(), strict=True):
            write(block, values, lanes)

    return scatter


@defines("ld", "ldu")
def _load(instruction: Instruction) -> Step:
    space, ordering, type, count = _qualifiers(instruction, instruction.operands[1])
    address, size = instruction.address(instruction.operands[1]), type.size * count
    scatter = _scatterer(instruction, instruction.vector(instruction.operands[0], count), type)

    def parameter(block: Block, lanes: Lanes) -> None:
        if parameter not in block.launch.constants:
            cell = block.launch.memory.load(address(block, lanes)[:1], size)
            block.launch.constants[parameter] = cell.repeat(block.space.width)
        scatter(block, block.launch.constants[parameter][: lanes.count], lanes)

    def strong(block: Block, lanes: Lanes) -> None:
        scatter(block, strong_access(block, lanes, space, address(block, lanes), size, ordering, None, True), lanes)

    if space == "param" and instruction.variable(instruction.operands[1]):
        return parameter
    if ordering:
        return strong
    return lambda block, lanes: scatter(block, spaces.load(block, lanes, space, address(block, lanes), size), lanes)


@defines("st")
def _store(instruction: Instruction) -> Step:
    space, ordering, type, count = _qualifiers(instruction, instruction.operands[0])
    address = instruction.address(instruction.operands[0])
    gather = _gatherer(instruction, instruction.vector(instruction.operands[1], count), type)

    def strong(block: Block, lanes: Lanes) -> None:
        new, addresses = gather(block, lanes), address(block, lanes)
        strong_access(block, lanes, space, addresses, new.itemsize, ordering, lambda old, at, _: new[at], False)

    if ordering:
        return strong
    return lambda block, lanes: spaces.store(block, lanes, space, address(block, lanes), gather(block, lanes))


@defines("st.async", since=90)
def _store_asynchronously(instruction: Instruction) -> Step:
    """The data may be read once the mbarrier's phase, towards which its bytes count, is seen to be complete."""
    instruction.expect(3)
    instruction.ignore("weak")
    instruction.need("mbarrier::complete_tx::bytes")
    space, count, type = instruction.space(), int((instruction.take("v2", "v4") or "v1")[1]), instruction.type()
    address, locate = instruction.address(instruction.operands[0]), locator(instruction, instruction.operands[2], space)
    gather = _gatherer(instruction, instruction.vector(instruction.operands[1], count), type)

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, group in locate(block, lanes):
            (part, *others), cells = (
                spaces.route_shared(block, group, space, address(block, group)),
                gather(block, group),
            )
            if others or part.owner is not barrier.owner:
                raise Fault("illegal", "the mbarrier and the destination of st.async lie in different blocks")
            stamps = np.full(group.count, barrier.stamp(block))
            part.owner.visit(stamps)
            part.owner.shared.store(part.addresses, cells, block.accessors(group), stamps)
            barrier.update(bytes=-cells.nbytes)

    return run


@defines("ldmatrix", since=75)
@defines("stmatrix", since=90)
def _matrices(instruction: Instruction) -> Op:
    """Lane 8i + r gives the address of row r of matrix i. Lane 4r + c holds columns 2c and 2c + 1 of every row r."""
    instruction.expect(2)
    instruction.ignore("sync", "aligned")
    instruction.need("m8n8")
    instruction.need("b16")
    count, transposes = int(instruction.need("x1", "x2", "x4")[1]), instruction.take("trans")
    space, loads = instruction.space(), instruction.name == "ldmatrix"
    names = instruction.vector(instruction.operands[not loads], count)
    address = instruction.address(instruction.operands[loads])
    slots = [instruction.destination(name, B32) if loads else instruction.source(name, B32) for name in names]

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(lanes)
        block.converge(lanes)
        rows = lanes if count == 4 else lanes.where(block.space.thread_ids & 31 < 8 * count)
        addresses = address(block, rows)
        if loads:
            tiles = spaces.load(block, rows, space, addresses, 16).view(np.uint16).reshape(-1, count, 8, 8)
            words = tiles.transpose((1, 0, 3, 2) if transposes else (1, 0, 2, 3)).reshape(count, -1)
            block.scatter_all(slots, np.ascontiguousarray(words).view(np.uint32), lanes)
        else:
            tiles = np.array([block.registers[slot][lanes.index] for slot in slots]).view(np.uint16)
            tiles = tiles.reshape(count, -1, 8, 8).transpose((1, 0, 3, 2) if transposes else (1, 0, 2, 3))
            spaces.store(block, rows, space, addresses, tiles.ravel().view(CELL[16]))

    return Op(run, WHOLE_WARP)


@defines("mapa", since=90)
def _map_to_block(instruction: Instruction) -> Step:
    window = SHARED_WINDOW if instruction.space() == "generic" else 0
    type = instruction.type()
    return instruction.compute(
        lambda address, rank: (address & spaces.OFFSET_MASK | rank.astype(type.raw) << RANK_SHIFT) + window,
        type,
        [type, B32],
    )


@defines("getctarank", since=90)
def _rank_of_address(instruction: Instruction) -> Step:
    instruction.space()
    return instruction.compute(lambda a: (a >> RANK_SHIFT & 0xFF).astype(np.uint32), B32, [instruction.type()])


@defines("fence", "membar")
def _fence(instruction: Instruction) -> Step:
    """Memory is sequentially consistent here, so only the fence towards the asynchronous proxy means anything."""
    instruction.ignore(*SCOPES, "gl", "sc", "acq_rel", "acquire", "release", "mbarrier_init")
    instruction.take_prefixed("sync_restrict::")
    proxy = instruction.take("proxy") and instruction.need("async", "alias", "tensormap::generic", "async::generic")
    if proxy == "async" and instruction.space() != "global":
        return lambda block, lanes: block.cluster.clocks.fence(block.warps(lanes))
    return nothing


@defines("prefetch", "prefetchu", "applypriority", "cp.async.bulk.prefetch", "griddepcontrol", "nanosleep", "pmevent")
def _hint(instruction: Instruction) -> Step:
    """Prefetches never fault, and launches run one after another."""
    instruction.modifiers.clear()
    return nothing


@defines("createpolicy")
def _create_policy(instruction: Instruction) -> Step:
    """A cache policy is only a hint, so any value will do."""
    instruction.ignore("fractional", "range", "cvt", "global", "L2", "b64")
    instruction.take_prefixed("L2::")
    write = instruction.writer(instruction.operands[0], B64)
    return lambda block, lanes: write(block, np.zeros(block.space.width, np.uint64), lanes)
