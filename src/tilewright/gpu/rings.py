"""Shares out the shared memory that a kernel with a producer has left among its channels and its stores."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.gpu.allocate import align, place_in_turn
from tilewright.gpu.ops import TILE_ALIGNMENT, Buffer, Channel

DEEPEST = 8
BARRIER_BYTES = 2 * 8 * DEEPEST  # of one channel
RESERVED = 1024  # bytes that the system takes for each resident block


def share_of(limit: int, blocks: int) -> int:
    """The shared memory that each of so many blocks on one multiprocessor can have."""
    return (limit + RESERVED) // blocks - RESERVED


def place_barriers(channels: Sequence[Channel]) -> int:
    for at, channel in enumerate(channels):
        channel.barriers = at * BARRIER_BYTES
    return len(channels) * BARRIER_BYTES


class Rings:
    def __init__(self, channels: Sequence[Channel], staging: Buffer, pieces: int, stages: int, start: int) -> None:
        """`pieces` is how many slots of `staging` would be of use."""
        self.looping = [channel for channel in channels if channel.in_loop]
        self.others = [channel for channel in channels if not channel.in_loop]
        self.staging, self.pieces = staging, pieces
        self.stages, self.start = min(max(stages, 2), DEEPEST), align(start, TILE_ALIGNMENT)

    def __str__(self) -> str:
        return ", ".join(f"{channel.depth} x {channel.slot_bytes} bytes" for channel in self.others + self.looping)

    def fit(self, limit: int, blocks: int, lone_group: bool) -> bool:
        """Sets the depths for `blocks` to share a multiprocessor, and says whether they are deep enough.

        A lone group of consumers leaves the tensor cores idle whenever it does anything else, so for it a second block
        is worth more than the stages that were asked for.
        """
        room, buffers = share_of(limit, blocks) - self.start, [self.staging, *self.others, *self.looping]
        for buffer in buffers:
            buffer.depth = 2 if buffer in self.looping else 1

        def spare() -> int:
            return room - sum(buffer.size for buffer in buffers)

        def grow(chosen: Sequence[Buffer], depth: int) -> None:
            while chosen and chosen[0].depth < depth and sum(buffer.slot_bytes for buffer in chosen) <= spare():
                for buffer in chosen:
                    buffer.depth += 1

        # In order of what each is worth. A loop with one ring stalls with two stages; one with several does not.
        fewest = 3 if len(self.looping) == 1 else 2
        grow(self.looping, fewest)
        grow([self.staging], min(self.pieces, 2))
        grow(self.looping, self.stages)
        grow([self.staging], self.pieces)
        grow(self.others, 2)
        grow(self.looping, DEEPEST)
        wanted = 2 if blocks == 1 else self.stages
        if lone_group and (blocks == 2 or fewest == 2):
            wanted = min(fewest, wanted)
        return spare() >= 0 and all(ring.depth >= wanted for ring in self.looping)

    def place(self, limit: int) -> tuple[int, int]:
        """Gives the end, and the bytes by which a lone ring can grow when a block has its multiprocessor to itself."""
        end = place_in_turn([self.staging, *self.others, *self.looping], self.start)
        if len(self.looping) != 1:
            return end, 0
        (ring,) = self.looping
        ring.spare_depth = min((limit - end) // ring.slot_bytes, DEEPEST - ring.depth)
        return end, ring.spare_depth * ring.slot_bytes
