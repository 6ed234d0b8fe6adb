"""Surveys and plans a backward pass, unless one for the same sizes, strides and indices has been planned before."""

from __future__ import annotations

import collections
import functools
import math
import threading
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from tilewright.autodiff.derivatives import Reverse
from tilewright.autodiff.placement.boxes import Overlay
from tilewright.autodiff.placement.exchange import GROUPS, ITEMS
from tilewright.autodiff.placement.grouping import Table
from tilewright.autodiff.placement.plan import Shadow
from tilewright.autodiff.placement.planner import Arrangement, Circumstances, Count, Planner
from tilewright.autodiff.placement.survey import Survey
from tilewright.autodiff.recording import Recording, Tensors
from tilewright.autodiff.transform.checkpoints import HISTORY_SLOTS
from tilewright.autodiff.transform.memory import Buffers
from tilewright.autodiff.transform.ops import Tally
from tilewright.autodiff.transform.workspaces import WORKERS
from tilewright.errors import DerivativeError

WARPS_PER_PROCESSOR = 16  # so many run at once at 128 registers a thread, and a worker must not wait for its turn
MOST_WORKERS_PER_PROCESSOR = 4
LARGEST_INDEX_ARRAY = 1 << 24  # bytes that a survey may copy to the host
WHOLE_HISTORY_BYTES = 1 << 28  # up to this, every iteration's state is kept
USUAL_SLOTS = 32  # for a loop of unknown length
MOST_REMEMBERED = 64


class Arranged(NamedTuple):
    arrangement: Arrangement
    numbers: dict[str, int]  # the sizes of workspaces
    exchanges: list[dict[str, Any]]  # each one's own arguments


_remembered: weakref.WeakKeyDictionary[Reverse, collections.OrderedDict[Hashable, Arranged]] = (
    weakref.WeakKeyDictionary()
)
_captured: dict[int, Arranged] = {}  # a CUDA graph holds the addresses of their tables for good
_lock = threading.Lock()


def arrange(launch: Recording, reverse: Reverse, storages: Tensors, inputs: Buffers) -> Arranged:
    is_capturing = launch.is_capturing
    readable = _readable(launch, storages)
    resident = max(min(WARPS_PER_PROCESSOR // launch.kernel.options.num_warps, MOST_WORKERS_PER_PROCESSOR), 1)
    workers = min(launch.processors * resident, math.prod(launch.grid))
    geometries = tuple(layout.geometry for layout in launch.layouts)
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    circumstances = Circumstances(geometries, inputs, launch.processors, workers, is_deterministic)
    if is_capturing and any(survey.arrays for survey in _surveys(reverse, readable)):
        readable = frozenset()  # each replay of the graph may have other indices
    surveys = _surveys(reverse, readable)
    values = _survey_arguments(launch, reverse, storages, surveys)
    key = circumstances, launch.place, readable, *(survey.key(launch.grid, values) for survey in surveys)
    with _lock:
        remembered = _remembered.setdefault(reverse, collections.OrderedDict())
        key = (*key, "captured") if is_capturing and key not in remembered else key
        arranged = remembered.pop(key, None)
    circumstances = circumstances._replace(can_copy_tables=not is_capturing)
    arranged = arranged or _plan(launch, reverse, surveys, values, circumstances)
    with _lock:
        remembered[key] = arranged
        if len(remembered) > MOST_REMEMBERED:
            remembered.popitem(last=False)
        if is_capturing:
            _captured[id(arranged)] = arranged
    return arranged


def _readable(launch: Recording, storages: Tensors) -> frozenset[int]:
    small = {at for at, x in storages.items() if not x.is_floating_point() and x.nbytes <= LARGEST_INDEX_ARRAY}
    return frozenset(at for at, buffer in enumerate(launch.buffer_of) if buffer in small - launch.written)


def _surveys(reverse: Reverse, readable: frozenset[int]) -> list[Survey]:
    return [reverse.survey(readable, False), *([reverse.survey(readable, True)] if reverse.replay else [])]


def _slot_counts(reverse: Reverse) -> list[str]:
    return [param.name for param in reverse.derived.kernel.params if param.name.startswith(HISTORY_SLOTS)]


def _survey_arguments(launch: Recording, reverse: Reverse, storages: Tensors, surveys: list[Survey]) -> dict[str, Any]:
    members = launch.members
    values = launch.numbers() | dict.fromkeys(_slot_counts(reverse), USUAL_SLOTS)
    values |= {f"{name}.at": member.offset for name, member in members.items()}
    return values | {name: storages[members[name].buffer].cpu().numpy() for each in surveys for name in each.arrays}


def _plan(
    launch: Recording, reverse: Reverse, surveys: list[Survey], values: Mapping[str, Any], circumstances: Circumstances
) -> Arranged:
    (boxes, lengths), *of_replay = (survey.run(launch.grid, values) for survey in surveys)
    numbers = {WORKERS: circumstances.workers}
    for name in _slot_counts(reverse):
        numbers[name] = _slots(reverse, name, lengths[name], circumstances.workers) if name in lengths else USUAL_SLOTS
    for op in reverse.derived.replay.walk() if reverse.derived.replay else ():
        if isinstance(op, Tally):
            if op.name not in of_replay[0].tallies:
                problem = "this loop reads what the kernel overwrites, and its length cannot be known in advance"
                raise DerivativeError(problem, op.span, "read and write different arrays")
            numbers[op.name] = of_replay[0].tallies[op.name]
    surveyed = dict.fromkeys(_slot_counts(reverse), USUAL_SLOTS)  # the items' indices are in terms of these
    census = functools.partial(_census, launch, reverse, launch.numbers() | surveyed)
    arrangement = Planner(reverse.sites, boxes, circumstances, census).arrange()
    tables = [surveyed | _uploaded(table, launch.place) for table in arrangement.tables]
    return Arranged(arrangement._replace(tables=[]), numbers, tables)


def _uploaded(table: Table, place: torch.device) -> dict[str, Any]:
    arrays = {f"{ITEMS}{part}": items for part, items in enumerate(table.items)} | {GROUPS: table.groups}
    return {name: torch.from_numpy(array).contiguous().to(place) for name, array in arrays.items()}


def _census(launch: Recording, reverse: Reverse, numbers: dict[str, Any], shadow: Shadow) -> Count | None:
    if launch.is_capturing or not (function := reverse.census(shadow)):  # the answer has to be waited for
        return None
    _, span, storage = launch.layouts[shadow.buffer].geometry
    counts = torch.zeros(len(storage), dtype=torch.float32, device=launch.place)
    pointers = launch.pointers({}) | launch.pointers_into(Shadow(shadow.buffer, False), counts, storage)
    function.launch(launch.grid, numbers | pointers, **launch.options)
    cells, is_once = int(counts.count_nonzero()), not (counts > 1).any()
    return Count(Overlay(is_once, is_once, cells), int(counts[span.start : span.stop].count_nonzero()) == cells)


def _slots(reverse: Reverse, name: str, iterations: int, workers: int) -> int:
    states = [each.type for each in reverse.derived.workspaces if name in each.extents]
    whole = 2 * iterations * workers * sum(state.numel * state.element.size for state in states)
    return 2 * max(iterations if whole <= WHOLE_HISTORY_BYTES else math.isqrt(iterations - 1) + 1, 1)
