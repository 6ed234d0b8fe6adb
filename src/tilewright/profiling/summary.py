"""Turns a run's records into what the tables and the report show."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable

from tilewright.costs import KernelCosts, costs_of
from tilewright.costs.listing import short
from tilewright.costs.sass import Line
from tilewright.errors import OutOfResources, UnsupportedError
from tilewright.frontend import Parameter
from tilewright.profiling.recording import Record, Recorder
from tilewright.profiling.roofline import Roofs
from tilewright.profiling.timeline import Timeline
from tilewright.runtime import CompiledKernel
from tilewright.runtime.devices.protocol import Device
from tilewright.system import cached_property

DETAILED_SHARE, MOST_DETAILED = 0.01, 12  # kernels that take less of the time, or come later, get no listing
FEWEST_SAMPLES = 20  # for shares by line to mean anything


@dataclasses.dataclass
class Roofline:
    """Of the launches whose work is known, together. Flops are those of dots."""

    seconds: float
    bytes: float
    flops: float
    copy_seconds: float  # what plain kernels would take for that work
    product_seconds: float

    @property
    def share(self) -> float:
        return max(self.copy_seconds, self.product_seconds) / self.seconds

    @property
    def roof(self) -> str:
        return "memory" if self.copy_seconds >= self.product_seconds else "compute"


@dataclasses.dataclass
class KernelProfile:
    kernel: CompiledKernel
    records: list[Record]
    roofline: Roofline | None
    samples: collections.Counter[Line] = dataclasses.field(default_factory=collections.Counter)
    costs: KernelCosts | None = None

    @property
    def seconds(self) -> float:
        return sum(record.seconds for record in self.records)

    @property
    def timeline(self) -> Timeline | None:
        return next((record.timeline for record in self.records if record.timeline and record.timeline.warps), None)

    @property
    def constants(self) -> str:
        arguments = self.kernel.src.arguments.items()
        declared = {param.name for param in self.kernel.src.fn.params if param.is_constexpr}
        types = dict.fromkeys(x.type.short_name for _, x in arguments if isinstance(x, Parameter) and x.type.is_ptr())
        return " ".join([*types, *(f"{name}={value}" for name, value in arguments if name in declared)])

    @property
    def shares(self) -> dict[Line, float]:
        total = self.samples.total()
        return {line: count / total for line, count in self.samples.items()} if total >= FEWEST_SAMPLES else {}


@dataclasses.dataclass
class Profile:
    kernels: list[KernelProfile]  # the slowest first
    records: list[Record]
    seconds: float  # of the whole run
    unsampled: str = ""  # why a GPU's lines have no times

    HEADINGS = "launches", "total", "share", "median", "bytes/s", "flop/s", "of roofline"

    @cached_property
    def kernel_seconds(self) -> float:
        return sum(each.seconds for each in self.kernels)

    @property
    def headline(self) -> str:
        devices = " and ".join(dict.fromkeys(record.device.name for record in self.records))
        launches = f"{len(self.records):,} launch{'es' * (len(self.records) != 1)}"
        return (
            f"{launches} took {short(self.kernel_seconds, 's')} of the run's {short(self.seconds, 's')}, on {devices}"
        )

    def row(self, own: KernelProfile) -> list[str]:
        median, roofline = statistics.median(record.seconds for record in own.records), own.roofline
        cells = [f"{len(own.records):,}", short(own.seconds, "s"), f"{own.seconds / self.kernel_seconds:.0%}"]
        if roofline is None:
            return [*cells, short(median, "s"), "", "", ""]
        rates = [short(amount / roofline.seconds) if amount else "" for amount in (roofline.bytes, roofline.flops)]
        return [*cells, short(median, "s"), *rates, f"{roofline.share:.0%} ({roofline.roof})"]


def summarise(recorder: Recorder) -> Profile:
    groups: dict[tuple[CompiledKernel, Device], list[Record]] = collections.defaultdict(list)
    for record in recorder.records:
        groups[record.kernel, record.device].append(record)
    roofs = functools.cache(Roofs)
    kernels = [KernelProfile(kernel, records, _roofline(records, roofs)) for (kernel, _), records in groups.items()]
    profile = Profile(sorted(kernels, key=lambda each: -each.seconds), recorder.records, recorder.seconds)
    for own in profile.kernels[:MOST_DETAILED]:
        if own.seconds >= DETAILED_SHARE * profile.kernel_seconds:
            device, own.costs = own.records[0].device, costs_of(own.kernel)
            sampler = recorder.sampler if device.target == "cpu" else recorder.gpu_sampler
            own.samples = sampler.by_line(own.kernel, device)
    profile.unsampled = recorder.gpu_sampler.problem
    return profile


def _roofline(records: list[Record], roofs: Callable[[Device], Roofs]) -> Roofline | None:
    known = [(record, record.workload) for record in records if record.workload and record.workload.is_complete]
    if not known or records[0].device.target == "xe":  # whose launches need arrays, and not addresses
        return None
    found, own = Roofline(0, 0, 0, 0, 0), roofs(records[0].device)
    with contextlib.suppress(OutOfResources, UnsupportedError):  # the plain product may not suit the type or the device
        for record, workload in known:
            found.seconds += record.seconds
            found.bytes += workload.distinct
            found.flops += sum(workload.flops.values())
            found.copy_seconds += workload.distinct / own.bytes_per_second(workload.distinct)
            found.product_seconds += sum(flops / own.flops_per_second(kind) for kind, flops in workload.flops.items())
        return found if found.seconds and found.share else None
    return None
