"""Shares out the shared memory that a kernel with a producer has left among its multibuffers and its TMA stores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.gpu.ir.storage import Buffer, Multibuffer
from tilewright.gpu.memory.allocation import place_in_turn

DEEPEST = 8
USUAL_DEPTH = 4  # of a matmul's one multibuffer: worth more than staging all of the result at once
BARRIER_BYTES = 2 * 8 * DEEPEST  # of one multibuffer
RESERVED = 1024  # bytes that the system takes for each resident block


class Groups(NamedTuple):
    """A number for each kind of buffer. All of a kind get the same depth."""

    staging: int  # for TMA stores
    outer: int  # multibuffers outside the innermost loops
    inner: int


class Demand(NamedTuple):
    slot_bytes: Groups
    pieces: int  # how many slots of staging would be of use
    inner_count: int
    hint: int  # the depth that the user asked for,
    forced: int | None  # or demands


def share_of(limit: int, blocks: int) -> int:
    """The shared memory that each of so many blocks on one SM can have."""
    return (limit + RESERVED) // blocks - RESERVED


def place_barriers(multibuffers: Sequence[Multibuffer]) -> int:
    for at, multibuffer in enumerate(multibuffers):
        multibuffer.barriers = at * BARRIER_BYTES
    return len(multibuffers) * BARRIER_BYTES


def demand_of(
    multibuffers: Sequence[Multibuffer], staging: Buffer, pieces: int, hint: int, forced: int | None
) -> Demand:
    inner = [each.slot_bytes for each in multibuffers if each.in_loop]
    outer = [each.slot_bytes for each in multibuffers if not each.in_loop]
    return Demand(Groups(staging.slot_bytes, sum(outer), sum(inner)), pieces, len(inner), hint, forced)


def choose_depths(demand: Demand, room: int, blocks: int, is_lone_group: bool, is_forced: bool) -> Groups | None:
    """None unless they can be deep enough for `blocks` to be worth having on an SM, each with `room` bytes.

    A lone warpgroup leaves the tensor cores idle whenever it does anything else, so for it a second block is worth
    more than the stages that were asked for.
    """
    deepest = demand.forced or DEEPEST
    asked = min(max(demand.hint, 2), deepest)
    fewest = min(3 if demand.inner_count == 1 else 2, deepest)  # one buffer stalls with two stages
    enough = 2 if blocks == 1 or is_forced else asked
    if is_lone_group and (blocks == 2 or fewest == 2):
        enough = min(fewest, enough)
    usual = max(asked, min(USUAL_DEPTH, deepest)) if demand.inner_count == 1 else asked
    for before_stores in dict.fromkeys((usual, demand.forced or usual)):
        by_worth = (
            ("inner", fewest),
            ("staging", min(demand.pieces, 2)),
            ("inner", before_stores),
            ("staging", demand.pieces),
            ("outer", 2),
            ("inner", deepest),
        )
        depths = _grown(demand.slot_bytes, room, by_worth)
        if depths and depths.inner >= (demand.forced or enough):
            return depths
    return None


def _grown(slot_bytes: Groups, room: int, wishes: Sequence[tuple[str, int]]) -> Groups | None:
    depths = Groups(staging=1, outer=1, inner=2)
    spare = room - sum(depth * size for depth, size in zip(depths, slot_bytes, strict=True))
    if spare < 0:
        return None
    for kind, wished in wishes:
        size, depth = getattr(slot_bytes, kind), getattr(depths, kind)
        added = max(wished - depth, 0)
        added = min(added, spare // size) if size else added
        depths, spare = depths._replace(**{kind: depth + added}), spare - added * size
    return depths


def place_multibuffers(
    multibuffers: Sequence[Multibuffer], staging: Buffer, depths: Groups, start: int, limit: int
) -> tuple[int, int]:
    """Gives the end, and the bytes by which it can move when a block has its SM to itself.

    The inner multibuffers come last, slot by slot, so that they can all grow into those.
    """
    inner = [each for each in multibuffers if each.in_loop]
    outer = [each for each in multibuffers if not each.in_loop]
    staging.depth = depths.staging
    for multibuffer in outer:
        multibuffer.depth = depths.outer
    start = place_in_turn([staging, *outer], start)
    pitch = sum(each.slot_bytes for each in inner)
    end = start + depths.inner * pitch
    spare_depth = min((limit - end) // pitch, DEEPEST - depths.inner) if inner else 0
    for multibuffer in inner:
        multibuffer.depth, multibuffer.spare_depth = depths.inner, spare_depth
        multibuffer.offset, multibuffer.gap = start, pitch - multibuffer.slot_bytes
        start += multibuffer.slot_bytes
    return end, spare_depth * pitch
