"""Shares out the work of exchanged deposits: which of them make one kernel, and what each of its programs adds up.

In causal attention, the keys and the values are read in one loop below the diagonal and in another on it. The two
deposits of a loop are a *part*, since the same items give both. The diagonal's part has every box that the other has,
so it is the *host* of one kernel, whose program for a box runs both parts and then stores the box.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright import ir
from tilewright.autodiff.placement import widening
from tilewright.autodiff.placement.boxes import Boxes, Numbers
from tilewright.autodiff.placement.exchange import Item
from tilewright.autodiff.placement.orientation import follows_dot
from tilewright.autodiff.placement.plan import Shadow

SHORTEST_PIECE = 8  # items, of a group that is split to make more programs
LONGEST_SIDE, MOST_SUMS = 256, 128 * 256  # of a widened box, and the elements in all those of a program
BUSY_SHARE = 0.75  # of the processors, for which widening must leave programs

Part = dict[Shadow, int]  # a site for each


class Table(NamedTuple):
    """An exchanged kernel's work."""

    items: list[Numbers]  # of each part, with a spare row for reading ahead
    groups: Numbers  # a row for each program: its copy of the gradient, and the first and last item of each part


class Grouping:
    def __init__(self, boxes: Mapping[int, Boxes], item: Callable[[int], Item], processors: int) -> None:
        self._boxes, self._item, self._processors = boxes, item, processors

    def kernels(self, sites: Sequence[tuple[Shadow, int]]) -> list[list[Part]]:
        """Each one's host comes first."""
        found: list[list[Part]] = []
        for part in sorted(self._parts(sites), key=lambda part: -self._labels([part])[0].max()):
            if home := next((parts for parts in found if self._can_host(parts[0], part)), None):
                home.append(part)
            else:
                found.append([part])
        return found

    def _parts(self, sites: Sequence[tuple[Shadow, int]]) -> list[Part]:
        alike: dict[Hashable, list[Part]] = defaultdict(list)
        for shadow, site in sites:
            boxes = self._boxes[site]
            parts = alike[self._item(site).block, boxes.items.tobytes(), _firsts(boxes.labels()).tobytes()]
            if all(shadow in part for part in parts):
                parts.append({})
            next(part for part in parts if shadow not in part)[shadow] = site
        return [part for parts in alike.values() for part in parts]

    def _joint_labels(self, parts: Sequence[Part], shadow: Shadow) -> Numbers:
        return Boxes.joined([self._boxes[part[shadow]] for part in parts]).labels()

    def _labels(self, parts: Sequence[Part]) -> list[Numbers]:
        """The group of each item of each part."""
        shadow = min(parts[0])
        ends = np.cumsum([len(self._boxes[part[shadow]].items) for part in parts])
        return np.split(self._joint_labels(parts, shadow), ends[:-1])

    def _form(self, part: Part) -> dict[Shadow, Hashable]:
        return {at: (self._item(site).deposits[0].value.type, self._boxes[site].strides) for at, site in part.items()}

    def _can_host(self, host: Part, guest: Part) -> bool:
        if self._form(host) != self._form(guest):
            return False
        first, *others = (_firsts(self._joint_labels([host, guest], shadow)) for shadow in host)
        has_all = first.max() < len(self._boxes[min(host.values())].items)
        return bool(has_all) and all(np.array_equal(first, other) for other in others)

    def widening(self, parts: Sequence[Part]) -> tuple[int, dict[int, int]]:
        """How many neighbouring boxes a program should take, and along which axis they lie for each site."""
        items = {site: self._item(site) for part in parts for site in part.values()}
        if not all(follows_dot(item.deposits[0].value) for item in items.values()):
            return 1, {}
        axes = {site: axis for site, item in items.items() if (axis := widening.axis_to_widen(item)) is not None}
        if any(site not in axes or axes[site] != axes[parts[0][at]] for part in parts for at, site in part.items()):
            return 1, {}
        tiles = {site: items[site].deposits[0].value for site in parts[0].values()}
        most = min(
            MOST_SUMS // sum(tile.type.numel for tile in tiles.values()),
            *(LONGEST_SIDE // tile.shape[axes[site]] for site, tile in tiles.items()),
            *(_largest_tile(items[site]) // tile.type.numel for site, tile in tiles.items()),
        )
        labels, factor = self._labels(parts), 1
        while 2 * factor <= most and self._can_join(parts, labels, 2 * factor):
            factor *= 2
        return factor, axes

    def _can_join(self, parts: Sequence[Part], labels: list[Numbers], factor: int) -> bool:
        """The items must come in runs of successive iterations, and each box must always be in the same run."""
        for site in (min(part.values()) for part in parts):
            items, step = self._boxes[site].items, widening.step_of(self._item(site))
            if len(items) % factor:
                return False
            steps = np.diff(items.reshape(-1, factor, items.shape[1]), axis=1)
            if steps[..., :-1].any() or (steps[..., -1] != step).any():
                return False
        runs = np.concatenate(labels).reshape(-1, factor)
        _, firsts, which = np.unique(runs[:, 0], return_index=True, return_inverse=True)
        is_regular = np.array_equal(runs, runs[firsts][which]) and len(firsts) * factor == runs.max() + 1
        return is_regular and len(firsts) >= BUSY_SHARE * self._processors

    def table(self, parts: Sequence[Part], factor: int, most_copies: int) -> Table:
        """Groups that are too few to fill the device are split, and each piece goes to another copy of the gradient."""
        labels = [each[::factor] for each in self._labels(parts)]
        groups = np.unique(labels[0])
        sizes = [np.bincount(np.searchsorted(groups, each), minlength=len(groups)) for each in labels]
        pieces = np.clip(sum(sizes) // SHORTEST_PIECE, 1, max(min(self._processors // len(groups), most_copies), 1))
        owner = np.repeat(np.arange(len(groups)), pieces)
        copy = np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]
        ends = [(np.cumsum(n) - n)[owner] + n[owner] * (copy + end) // pieces[owner] for n in sizes for end in (0, 1)]
        items = [self._boxes[min(part.values())].items[::factor] for part in parts]
        ordered = [rows[np.argsort(each, kind="stable")] for rows, each in zip(items, labels, strict=True)]
        return Table([np.vstack([rows, rows[-1]]) for rows in ordered], np.column_stack([copy, *ends]))


def _firsts(labels: Numbers) -> Numbers:
    """For each row, the first that has its label."""
    _, firsts, which = np.unique(labels, return_index=True, return_inverse=True)
    return firsts[which]


def _largest_tile(item: Item) -> int:
    """The forward kernel's author chose tiles of this size for the device."""
    return max((x.type.numel for op in item.ops if isinstance(op, ir.Dot) for x in op.operands), default=0)
