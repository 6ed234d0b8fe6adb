"""What the warps of one block wait for, and when: one launch, with `marking`'s readings of the clock."""

from __future__ import annotations

import collections
import dataclasses
import re
from typing import NamedTuple

import numpy as np

from tilewright import ir
from tilewright.costs.model import occupancy_of
from tilewright.language import dtypes
from tilewright.profiling import marking
from tilewright.profiling.marking import Site
from tilewright.runtime import CompiledKernel
from tilewright.runtime.arrays import Array
from tilewright.runtime.devices.protocol import Device, Launch
from tilewright.system import cached_property
from tilewright.targets.binary import Binary
from tilewright.targets.nvidia.assembler import assemble

LANES = 32


class Wait(NamedTuple):
    site: Site
    start: int  # cycles into the block's life
    end: int


@dataclasses.dataclass
class Warp:
    number: int
    role: str
    start: int
    end: int  # of the warp, or of the last wait for which there was room
    waits: list[Wait]

    @property
    def name(self) -> str:
        return f"warp {self.number}{f', {self.role}' * bool(self.role)}"


def can_mark(kernel: CompiledKernel, device: Device) -> bool:
    return device.place.kind == "cuda" and device.target.startswith("sm_") and not kernel.options.check_bounds


class Timeline:
    """One launch of `program` with `launch` fills it."""

    def __init__(self, kernel: CompiledKernel, device: Device, launch: Launch) -> None:
        self.device, self._original, self._stream = device, kernel.binary, launch.stream
        binary, params = kernel.binary, kernel.interface.params
        ptx, self._sites = marking.mark_waits(binary.asm["ptx"], binary.name, len(params), binary.threads // LANES)
        self.program = device.load(_assembled(binary, ptx), [*params, ir.Pointer(ir.i64)])
        self._words = np.zeros(marking.BUFFER_BYTES // 4, np.uint32)
        self._owner, self._address = device.allocate(self._words.nbytes)
        device.copy(self._address, self._words.ctypes.data, self._words.nbytes, launch.stream)
        buffer = Array(
            None, self._address, dtypes.int64, device.place, self._address, self._address + self._words.nbytes
        )
        self.launch = launch._replace(values=[*launch.values, self._address], arrays={**launch.arrays, "": buffer})

    @cached_property
    def warps(self) -> list[Warp]:
        """Those that ever wait. The launch must have ended."""
        self.device.copy(self._words.ctypes.data, self._address, self._words.nbytes)
        self.device.synchronize()
        records, count = self._words.reshape(-1, marking.RECORD_WORDS), self._original.threads // LANES
        first = records[0, 0] + (records[:count, 0] - records[0, 0]).view(np.int32).min().astype(np.int64)
        warps = [self._warp(number, records[number::count], int(first)) for number in range(count)]
        return [warp for warp in warps if warp.waits]

    def _warp(self, number: int, records: np.ndarray, first: int) -> Warp:
        records = records[records[:, 2] > 0]
        clocks = np.concatenate([[first], records[:, :2].ravel()]).astype(np.int64)
        times = np.cumsum(np.diff(clocks) % 2**32).reshape(-1, 2).tolist()  # the clock wraps
        events = [Wait(self._sites[site - 1], *span) for site, span in zip(records[:, 2].tolist(), times, strict=True)]
        waits = [event for event in events if event.site.awaited not in (marking.START, marking.END)]
        schedule, role = self._original.schedule, ""
        if schedule and schedule.warp_specialize:
            role = "consumer" if number < (schedule.warps or 0) else "producer"
            if all(wait.site.awaited == "other warps" for wait in waits):  # it only fills up the producer's warpgroup
                waits = []
        return Warp(number, role, events[0].start, events[-1].end, waits)

    def shares(self) -> dict[str, dict[Site, float]]:
        """For each role, the share of its warps' time that went to each wait, the longest first."""
        waited: dict[str, collections.Counter[Site]] = collections.defaultdict(collections.Counter)
        lived: collections.Counter[str] = collections.Counter()
        for warp in self.warps:
            lived[warp.role] += warp.end - warp.start
            for wait in warp.waits:
                waited[warp.role][wait.site] += wait.end - wait.start
        return {
            role: {site: cycles / lived[role] for site, cycles in counts.most_common()}
            for role, counts in waited.items()
        }


def _assembled(original: Binary, ptx: str) -> Binary:
    """With as many blocks on a multiprocessor as the original has: programs that wait for each other count on it."""
    target = re.search(r"(?m)^\.target (\w+)", ptx)
    assert target is not None

    def built(text: str) -> Binary:
        done = assemble(text, target[1])
        code = {"image": done.cubin, "registers": done.registers, "spill_bytes": done.spill_bytes}
        return dataclasses.replace(original, asm={"ptx": text}, **code)  # type: ignore[arg-type]

    marked = built(ptx)
    before, after = occupancy_of(original), occupancy_of(marked)
    if before and after and after.blocks < before.blocks:
        bare = re.sub(r"(?m)^\.(minnctapersm|maxnreg) \d+\n", "", ptx)
        return built(re.sub(r"(?m)^\.(maxntid|reqntid) .*", rf"\g<0>\n.minnctapersm {before.blocks}", bare))
    return marked
