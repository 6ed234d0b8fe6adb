"""The bytes and multiply-adds of one launch, from its arguments.

Only the kernel's scalars are computed, which gives every loop's length and every box's live extent. A few programs and
a few iterations of each loop stand for the rest, so this takes milliseconds at any size.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tilewright import ir
from tilewright.analysis.effects import origins
from tilewright.interpreter.arithmetic import Array, from_python, numpy_type
from tilewright.interpreter.tiles import PURE_OPS
from tilewright.runtime import devices
from tilewright.runtime.hooks import Launched

SAMPLED_PROGRAMS, SAMPLED_ITERATIONS = 24, 8
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # steps of this share of the grid fall evenly along each of its axes


@dataclasses.dataclass
class Workload:
    """`requested` counts a byte as often as programs ask for it, and `distinct` at most once each way."""

    requested: float = 0
    distinct: float = 0
    unmasked: float = 0  # what `requested` would be with every lane live
    flops: dict[ir.DType, float] = dataclasses.field(default_factory=collections.Counter)  # type: ignore[arg-type]
    is_complete: bool = True  # False if some loop's length could not be worked out
    # For each access: how often programs run it, the bytes that it moves, and the most that is live on each axis.
    runs: dict[ir.Op, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    moved: dict[ir.Op, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    widest: dict[ir.Op, list[int]] = dataclasses.field(default_factory=dict)


def elements_of(op: ir.Access, extents: Sequence[int] | None = None) -> int:
    """The distinct elements of an access, or of the part of a box that has these extents."""
    if not isinstance(op, ir.BoxAccess):
        return op.pointer.type.numel
    varies = [stride is not None or op.pointer.shape[at : at + 1] > (1,) for at, stride in enumerate(op.strides)]
    return math.prod(n if moves else min(n, 1) for n, moves in zip(extents or op.shape, varies, strict=True))


def workload_of(kernel: ir.Kernel, launched: Launched) -> Workload:
    """`kernel` has its boxes."""
    counter, programs = _Counter(kernel, launched), math.prod(launched.grid)
    numbers: Sequence[int] = range(programs)
    if programs > SAMPLED_PROGRAMS:
        numbers = [int((0.5 + at * _GOLDEN_RATIO) % 1 * programs) for at in range(SAMPLED_PROGRAMS)]
    with np.errstate(all="ignore"):
        pairs = zip(kernel.params, launched.call.values, strict=False)
        counter.values = {param: from_python(value, param.element) for param, value in pairs}
        for number in numbers:
            counter.program = np.unravel_index(number, launched.grid, order="F")
            counter.block(kernel.body, programs / len(numbers))
    found, call = counter.found, launched.call
    for (position, _), size in counter.traffic.items():
        array = None if position is None else call.arrays[call.leaves[position].name]
        found.requested += size
        found.distinct += min(size, array.high - array.low) if array else size
    return found


class _Counter:
    def __init__(self, kernel: ir.Kernel, launched: Launched) -> None:
        self.launched, self.origins, self.found = launched, origins(kernel), Workload()
        self.values: dict[ir.Value, Array] = {}  # the scalars that are known
        self.program: Sequence[int | np.integer] = ()
        self.traffic: dict[tuple[int | None, ir.Effect], float] = collections.defaultdict(float)

    def block(self, block: ir.Block, times: float) -> None:
        for op in block.ops:
            self.hand_over((), op.results)
            if isinstance(op, ir.For):
                self.loop(op, times)
            elif isinstance(op, ir.While):
                self.found.is_complete = False
                for inner in op.blocks:
                    self.hand_over(op.inits, inner.args)
                    self.block(inner, times)
            elif isinstance(op, ir.If):
                self.branch(op, times)
            elif isinstance(op, ir.Dot):
                self.found.flops[op.a.dtype] += times * 2 * op.acc.type.numel * op.a.shape[-1]
            elif isinstance(op, ir.Access):
                self.access(op, times)
            elif isinstance(op, ir.ProgramId | ir.NumPrograms):
                self.values[op.result] = np.int32(
                    (self.program if type(op) is ir.ProgramId else self.launched.grid)[op.axis]
                )
            elif type(op) in PURE_OPS and not op.result.shape and all(x in self.values for x in op.operands):
                self.values[op.result] = PURE_OPS[type(op)](op, *[self.values[x] for x in op.operands])

    def hand_over(self, sources: Sequence[ir.Value], destinations: Sequence[ir.Value]) -> None:
        """With no sources, the destinations become unknown."""
        known = {to: self.values[x] for x, to in zip(sources, destinations, strict=False) if x in self.values}
        for destination in destinations:
            self.values.pop(destination, None)
        self.values.update(known)

    def branch(self, op: ir.If, times: float) -> None:
        if op.condition in self.values:
            taken = op.then if self.values[op.condition] else op.otherwise
            self.block(taken, times)
            self.hand_over(taken.yields, op.results)
        else:
            self.block(op.then, times / 2 if op.otherwise.ops else times)
            self.block(op.otherwise, times / 2 if op.then.ops else times)

    def loop(self, op: ir.For, times: float) -> None:
        bounds = [self.values.get(x) for x in (op.start, op.stop, op.step)]
        if any(bound is None for bound in bounds):
            self.found.is_complete = False
            self.hand_over((), op.body.args)
            self.block(op.body, times)
            return
        indices = range(*map(int, bounds)) if bounds[2] else range(0)  # type: ignore[arg-type]
        samples = min(len(indices), SAMPLED_ITERATIONS)
        latest: Sequence[ir.Value] = op.inits
        for at in range(samples):
            self.hand_over(latest if samples == len(indices) else (), op.carried)
            index = indices[(2 * at + 1) * len(indices) // (2 * samples)]
            self.values[op.index] = np.array(index, numpy_type(op.index.element))
            self.block(op.body, times * len(indices) / samples)
            latest = op.body.yields
        self.hand_over(latest if samples == len(indices) else (), op.results)

    def access(self, op: ir.Access, times: float) -> None:
        if not self.values.get(getattr(op, "mask", op.pointer), True):
            return
        extents = None
        if isinstance(op, ir.BoxAccess):
            bounds = zip(op.shape, op.lower, op.upper, strict=True)
            extents = [max(self.bound(upper, extent) - self.bound(lower, 0), 0) for extent, lower, upper in bounds]
            self.found.widest[op] = list(map(max, extents, self.found.widest.get(op, extents)))
        origin, size = self.origins.get(op.pointer), times * elements_of(op, extents) * op.pointer.pointee.size
        self.found.runs[op] += times
        self.found.moved[op] += size
        for effect in (ir.Effect.READ, ir.Effect.WRITE):
            if op.effects & effect:
                key = min(origin) if origin else None, effect
                self.traffic[key] += size
                self.found.unmasked += times * elements_of(op) * op.pointer.pointee.size
        if isinstance(op, ir.Load) and op.pointer in self.values and op.result.element.is_int:
            self.load(op)

    def bound(self, value: ir.Value | None, usual: int) -> int:
        return int(self.values.get(value, usual)) if value else usual

    def load(self, op: ir.Load) -> None:
        """Lengths often come from a table."""
        address, cell = int(self.values[op.pointer]), np.zeros((), numpy_type(op.result.element))
        if any(a.low <= address <= a.high - cell.nbytes and a.low for a in self.launched.call.arrays.values()):
            home = devices.open_device(self.launched.device.place, None)
            home.copy(cell.ctypes.data, address, cell.nbytes)
            home.synchronize()
            self.values[op.result] = cell
