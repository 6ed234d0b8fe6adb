"""A run's launches in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any

from tilewright.profiling.summary import Profile
from tilewright.profiling.timeline import Timeline


def trace_of(profile: Profile) -> str:
    """A GPU's launch starts when the host made it, or when the one before it on its stream ended."""
    lanes = {lane: at + 1 for at, lane in enumerate(dict.fromkeys(record.lane for record in profile.records))}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": lane}}
        for lane, number in lanes.items()
    ]
    constants = {own.kernel: own.constants for own in profile.kernels}
    ends = dict.fromkeys(lanes, 0.0)
    processes = itertools.count(2)
    for record in sorted(profile.records, key=lambda record: record.start):
        start, span = max(record.start, ends[record.lane]), record.kernel.src.fn.span
        ends[record.lane] = start + record.seconds
        details: dict[str, Any] = {"grid": str(record.grid), "constants": constants[record.kernel], "source": str(span)}
        if record.workload and record.workload.is_complete:
            details |= {"bytes": round(record.workload.distinct), "flops": round(sum(record.workload.flops.values()))}
        place = {"pid": 1, "tid": lanes[record.lane], "ts": start * 1e6, "dur": record.seconds * 1e6}
        events.append({"ph": "X", "name": record.kernel.src.name, "cat": "kernel", **place, "args": details})
        if record.timeline:
            events += _waits(record.timeline, record.kernel.src.name, next(processes), start * 1e6)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def _waits(timeline: Timeline, name: str, process: int, start: float) -> Iterator[dict[str, Any]]:
    """Cycles become microseconds at the card's highest clock rate, and the block is shown as the launch's first."""
    microseconds = 1e3 / timeline.device.properties()["sm_clock_rate"]

    def span(thread: int, title: str, first: int, last: int, **details: object) -> dict[str, Any]:
        times = {"ts": start + first * microseconds, "dur": (last - first) * microseconds}
        return {"ph": "X", "name": title, "pid": process, "tid": thread, **times, "args": details}

    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": f"inside {name}"}}
    for thread, warp in enumerate(timeline.warps, 1000 * process):
        yield {"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": {"name": warp.name}}
        yield span(thread, name, warp.start, warp.end, cycles=warp.end - warp.start)
        for site, first, last in warp.waits:
            yield span(thread, f"waits for {site.awaited}", first, last, cycles=last - first, source=site.place)
