"""setmaxnreg: warps give registers to their block's pool, and wait to take them from it."""

from ..engine.block import Block, Unit
from ..engine.lanes import Lanes
from ..engine.program import Gate, Op
from ..errors import Fault
from .instruction import Instruction, defines
from .warp import WARPGROUP, WHOLE_WARP

ENTRY_REGISTERS = "registers per thread at entry"  # a key of Launch.constants


class _RegisterPool(Unit):
    """Counts registers per thread, summed over warps.

    The manual wants a whole warpgroup to run one setmaxnreg, but Triton's warps run different ones, and that works.
    So only a strict launch demands it.
    """

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        entry = block.launch.constants[ENTRY_REGISTERS]
        if entry is None:
            raise Fault("illegal", "setmaxnreg needs a kernel with .maxntid, .reqntid or .maxnreg")
        self.held: list[int] = [entry] * block.space.warps
        self.total = sum(self.held)
        self.asked: list[list[int]] = [[] for _ in self.held]  # by each warp so far

    def affordable(self, lanes: Lanes, count: int) -> Lanes:
        free, granted = self.total - sum(self.held), []
        for warp in lanes.warp_list:
            if count - self.held[warp] <= free:
                free -= count - self.held[warp]
                granted.append(warp)
        return lanes.in_warps(granted)

    def change(self, lanes: Lanes, count: int, grows: bool) -> None:
        for warp in lanes.warp_list:
            if count < self.held[warp] if grows else count > self.held[warp]:
                direction = "raise" if grows else "lower"
                raise Fault("illegal", f"cannot {direction} {self.held[warp]} registers per thread to {count}")
            self.held[warp] = count
            self.asked[warp].append(count)
            if self.block.launch.is_strict:
                self.require_agreement(warp - warp % WARPGROUP)
        self.block.cluster.events += 1

    def require_agreement(self, first: int) -> None:
        for counts in zip(*filter(None, self.asked[first : first + WARPGROUP]), strict=False):
            if len(set(counts)) > 1:
                raise Fault(
                    "illegal", f"the warps of one warpgroup ask for {sorted(set(counts))} registers", 32 * first
                )

    def explain(self, count: int) -> str:
        held = ", ".join(map(str, self.held))
        return f"waiting for {count} registers per thread; the warps hold {held} of {self.total}"


@defines("setmaxnreg", since=90)
def _set_registers(instruction: Instruction) -> list[Op]:
    instruction.expect(1)
    instruction.ignore("sync", "aligned", "u32")
    grows, count = instruction.need("inc", "dec") == "inc", instruction.immediate(instruction.operands[0])
    if count % 8 or not 24 <= count <= 256:
        raise Fault("illegal", f"the register count must be a multiple of 8 from 24 to 256, not {count}")
    gate = Gate(
        lambda block, lanes: block.unit(_RegisterPool).affordable(lanes, count),
        lambda block, lanes: block.unit(_RegisterPool).explain(count),
    )
    return [
        Op(gate=WHOLE_WARP),
        Op(lambda block, lanes: block.unit(_RegisterPool).change(lanes, count, grows), gate),
    ]
