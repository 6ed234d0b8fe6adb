"""Chooses a plan for one launch, from the boxes that the survey found. Without them it takes atomics."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright import ir
from tilewright.autodiff.placement.boxes import Boxes, Overlay, overlay
from tilewright.autodiff.placement.exchange import Item
from tilewright.autodiff.placement.folding import Fold
from tilewright.autodiff.placement.grouping import Grouping, Table
from tilewright.autodiff.placement.lowering import PLANES, shadow_of
from tilewright.autodiff.placement.orientation import follows_dot
from tilewright.autodiff.placement.plan import Exchange, Mode, Plan, Shadow
from tilewright.autodiff.transform.memory import Memory
from tilewright.autodiff.transform.ops import Deposit, ShadowAccess, Take, wide
from tilewright.autodiff.transform.stages import Reversed
from tilewright.errors import DerivativeError
from tilewright.passes.rewriter import Rewriter

FEW_CELLS, MOST_COPIED_CELLS = 1 << 20, 1 << 26  # in all the copies of one gradient
LONGEST_WIDENED = 1 << 30  # elements in a storage: in a longer one, a wider tile's offsets might wrap
_WITHOUT_SUMS = {Mode.STORE, Mode.LOAD, Mode.CLEAR}  # these work in the tensor's own type


class Geometry(NamedTuple):
    """Where a buffer's tensor lies in its storage, in elements."""

    dtype: ir.DType
    span: range
    storage: range


class Circumstances(NamedTuple):
    geometries: tuple[Geometry, ...]
    inputs: frozenset[int]  # the buffers whose gradients are wanted
    processors: int  # the device's multiprocessors, or cores
    workers: int  # programs, for a kernel that deals out the user's
    is_deterministic: bool
    can_copy_tables: bool = True  # to the device, which a graph that is being captured rules out


@dataclasses.dataclass
class Region:
    """What is allocated for a shadow."""

    cells: range  # of the storage
    copies: int = 1
    is_covered: bool = False  # the kernels write every cell, or for a given gradient take every cell
    is_written: bool = True


class Arrangement(NamedTuple):
    plan: Plan
    regions: dict[Shadow, Region]
    tables: list[Table]


class Count(NamedTuple):
    """What a census found."""

    overlay: Overlay
    is_inside: bool  # the tensor's span


class Sites:
    """What can be said of a derived kernel's accesses for any launch."""

    def __init__(self, derived: Reversed, buffer_of: tuple[int | None, ...]) -> None:
        self.rewriter, memory = Rewriter(derived.kernel), Memory(derived.kernel, buffer_of)
        self.by_shadow: dict[Shadow, list[ShadowAccess]] = defaultdict(list)
        self.mixed: set[Shadow] = set()  # reached by a pointer that may point into another buffer as well
        for op in self.rewriter.ops(ShadowAccess):
            shadows = [shadow_of(op, buffer, derived.reread) for buffer in sorted(memory.buffers(op.pointer))]
            self.mixed.update(shadows if len(shadows) > 1 else ())
            for shadow in shadows:
                self.by_shadow[shadow].append(op)
        self.item = functools.cache(lambda site, steady: Item(derived.kernel, [site], steady))


class Planner:
    def __init__(
        self, sites: Sites, boxes: dict[int, Boxes], launch: Circumstances, census: Callable[[Shadow], Count | None]
    ) -> None:
        self._sites, self._boxes, self._launch, self._census = sites, boxes, launch, census
        self._modes: dict[int, Mode] = {}
        self._dtypes: dict[Shadow, ir.DType] = {}
        self._regions: dict[Shadow, Region] = {}
        self._folds: list[tuple[int, int]] = []

    def arrange(self) -> Arrangement:
        for shadow in sorted(self._sites.by_shadow, key=lambda shadow: not shadow.is_given):  # exchanges need the takes
            self._place(shadow)
        exchanges, tables = self._exchanges()
        modes, dtypes = tuple(self._modes.items()), tuple(self._dtypes.items())
        plan = Plan(modes, dtypes, exchanges, tuple(self._folds), self._steady(), bool(self._changing()))
        return Arrangement(plan, self._regions, tables)

    def _place(self, shadow: Shadow) -> None:
        ops, geometry = self._sites.by_shadow[shadow], self._launch.geometries[shadow.buffer]
        whole, is_inside = self._count(shadow)
        region = self._regions[shadow] = Region(geometry.span if is_inside else geometry.storage)
        if shadow in self._sites.mixed:
            modes = {op.site: Mode.ATOMIC if isinstance(op, Deposit) else _taking(op, Mode.SWAP) for op in ops}
        elif shadow.is_given:
            modes = _for_given(ops, whole, region, shadow.buffer in self._launch.inputs)
        else:
            modes = self._for_owned(ops, whole, region) if whole.is_owned else self._for_shared(ops, region)
        self._dtypes[shadow] = wide(geometry.dtype)
        if self._launch.is_deterministic and Mode.ATOMIC in modes.values():
            modes, self._dtypes[shadow], region.copies = self._without_atomics(shadow), ir.i64, PLANES
        elif {*modes.values()} <= _WITHOUT_SUMS and shadow not in self._sites.mixed:
            self._dtypes[shadow] = geometry.dtype
        region.is_written = any(mode is not Mode.LOAD for mode in modes.values())
        self._modes |= modes

    def _overlay(self, ops: Sequence[ShadowAccess]) -> Overlay:
        return overlay([self._boxes.get(op.site) for op in ops])

    def _count(self, shadow: Shadow) -> Count:
        """A kernel may reach the whole storage through a view, unless it is known not to."""
        ops, span = self._sites.by_shadow[shadow], self._launch.geometries[shadow.buffer].span
        whole, found = self._overlay(ops), [self._boxes.get(op.site) for op in ops]
        is_unclear = not whole.is_owned and not all(each and each.is_exact for each in found)
        if is_unclear and shadow not in self._sites.mixed and (counted := self._census(shadow)):
            return counted
        corners = [each.corners() for each in found if each and len(each.origins)]
        is_inside = all(int(low.min()) in span and int(high.max()) in span for low, high in corners)
        return Count(whole, is_inside and None not in found)

    def _changing(self) -> list[Shadow]:
        return [shadow for shadow, region in self._regions.items() if shadow.is_given and region.is_written]

    def _steady(self) -> frozenset[int]:
        changing = {op.site for shadow in self._changing() for op in self._sites.by_shadow[shadow]}
        return frozenset(site for site, mode in self._modes.items() if mode is Mode.LOAD and site not in changing)

    def _item(self, site: int) -> Item:
        return self._sites.item(site, self._steady())

    def _for_owned(self, ops: list[ShadowAccess], whole: Overlay, region: Region) -> dict[int, Mode]:
        if not whole.is_once:
            host = max(reversed(ops), key=lambda op: bool(op.pointer.shape))
            has_all_cells = whole.cells and self._overlay([host]) == whole._replace(is_once=True)
            if not (has_all_cells and all(self._can_fold(op, host) for op in ops if op is not host)):
                return dict.fromkeys((op.site for op in ops), Mode.ADD)
            self._folds += [(op.site, host.site) for op in ops if op is not host]
        region.is_covered = whole.cells == len(region.cells)
        return dict.fromkeys((op.site for op in ops), Mode.STORE)

    def _can_fold(self, guest: ShadowAccess, host: ShadowAccess) -> bool:
        runs_as_surveyed, is_alike = not self._changing(), self._boxes[guest.site].equals(self._boxes[host.site])
        if guest.pointer.shape == host.pointer.shape and not (runs_as_surveyed and is_alike):
            return False
        return Fold(self._sites.rewriter, guest, host, self._steady()).ops is not None

    def _can_exchange(self, op: ShadowAccess) -> bool:
        own = self._boxes.get(op.site)
        is_tiled = own and own.is_exact and len(own.origins) and overlay([own.distinct()]).is_once
        return bool(is_tiled) and self._launch.can_copy_tables and self._item(op.site).is_possible

    def _for_shared(self, ops: list[ShadowAccess], region: Region) -> dict[int, Mode]:
        boxes, workers = self._boxes, self._launch.workers
        can_copy = _can_copy([boxes.get(op.site) for op in ops], len(region.cells) * workers)
        is_weight = can_copy and all(_is_read_by_all(op, boxes[op.site]) for op in ops)
        exchangeable = [] if is_weight else list(filter(self._can_exchange, ops))
        exchanged = [op for op in exchangeable if _is_product(op) or not self._overlay([op]).is_owned]
        if not self._overlay([op for op in ops if op not in exchanged]).is_owned:
            exchanged = exchangeable
        rest = [op for op in ops if op not in exchanged]
        mode = Mode.ADD if self._overlay(rest).is_owned else Mode.PRIVATE if can_copy else Mode.ATOMIC
        region.copies = workers if mode is Mode.PRIVATE else 1
        return {op.site: mode if op in rest else Mode.EXCHANGED for op in ops}

    def _without_atomics(self, shadow: Shadow) -> dict[int, Mode]:
        ops = self._sites.by_shadow[shadow]
        if shadow.is_given or shadow in self._sites.mixed:
            problem = "this gradient needs atomic additions of floats, which are not deterministic"
            span = next(op.span for op in ops if isinstance(op, Deposit))
            raise DerivativeError(problem, span, "read and write different arrays, each through pointers of its own")
        return dict.fromkeys((op.site for op in ops), Mode.FIXED_POINT)

    def _exchanges(self) -> tuple[tuple[Exchange, ...], list[Table]]:
        exchanges, tables, regions, by_shadow = [], [], self._regions, self._sites.by_shadow
        grouping = Grouping(self._boxes, self._item, self._launch.processors)
        sites = [(shadow, op.site) for shadow, ops in by_shadow.items() for op in ops]
        may_widen = all(len(geometry.storage) <= LONGEST_WIDENED for geometry in self._launch.geometries)
        for parts in grouping.kernels([each for each in sites if self._modes[each[1]] is Mode.EXCHANGED]):
            host, (factor, axes) = parts[0], grouping.widening(parts) if may_widen else (1, {})
            most_copies = MOST_COPIED_CELLS // max(len(regions[shadow].cells) for shadow in host)
            tables.append(grouping.table(parts, factor, most_copies))
            alone = {shadow: site for shadow, site in host.items() if len(by_shadow[shadow]) == len(parts)}
            for shadow in host:
                regions[shadow].copies = max(regions[shadow].copies, int(tables[-1].groups[:, 0].max()) + 1)
            for shadow, site in alone.items():
                if (region := regions[shadow]).copies == 1:
                    region.is_covered = overlay([self._boxes[site].distinct()]).cells == len(region.cells)
                    self._dtypes[shadow] = self._launch.geometries[shadow.buffer].dtype
            in_order = tuple(tuple(part[shadow] for shadow in host) for part in parts)
            exchanges.append(Exchange(in_order, frozenset(alone.values()), factor, tuple(axes.items())))
        return tuple(exchanges), tables


def _taking(op: ShadowAccess, mode: Mode) -> Mode:
    return mode if isinstance(op, Take) and op.clears else Mode.LOAD


def _for_given(ops: list[ShadowAccess], whole: Overlay, region: Region, is_wanted: bool) -> dict[int, Mode]:
    """If `is_wanted`, what is not taken must be left as the gradient of what the buffer held before."""
    clearing = [op for op in ops if isinstance(op, Take) and op.clears]
    if not clearing and all(isinstance(op, Take) for op in ops):
        return dict.fromkeys((op.site for op in ops), Mode.LOAD)
    if whole.is_once and len(clearing) == len(ops):
        region.is_covered = whole.cells == len(region.cells)
        return dict.fromkeys((op.site for op in ops), Mode.CLEAR if is_wanted and not region.is_covered else Mode.LOAD)
    adding, taking = (Mode.ADD, Mode.CLEAR) if whole.is_owned else (Mode.ATOMIC, Mode.SWAP)
    return {op.site: adding if isinstance(op, Deposit) else _taking(op, taking) for op in ops}


def _is_product(op: ShadowAccess) -> bool:
    """Such a sum belongs in the tensor cores' accumulator."""
    return isinstance(op, Deposit) and follows_dot(op.value)


def _can_copy(accesses: list[Boxes | None], copied_cells: int) -> bool:
    """Clearing and summing the copies must not cost much more than the additions do."""
    known = [boxes for boxes in accesses if boxes and boxes.has_distinct_cells()]
    added = sum(int((boxes.upper - boxes.lower).prod(1).sum()) for boxes in known)
    return len(known) == len(accesses) and copied_cells <= min(max(4 * added, FEW_CELLS), MOST_COPIED_CELLS)


def _is_read_by_all(op: ShadowAccess, boxes: Boxes) -> bool:
    """As a norm's weights are. Exchanging would repeat each program's work, or save as much as it reads."""
    programs, labels = len(np.unique(boxes.programs)), boxes.labels()
    readings = len(np.unique(labels * (int(boxes.programs.max(initial=0)) + 1) + boxes.programs))
    return not _is_product(op) and 2 * readings > programs * (int(labels.max(initial=0)) + 1)
