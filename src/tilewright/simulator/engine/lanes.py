"""Sets of a block's threads. Instructions run on a whole set at once, as NumPy operations."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

#: np.where, typed as the selection that it always is here.
where: Callable[[Array, Array, Array], Array] = np.where

_MOST_INTERNED = 1024  # data-dependent masks never repeat, so the table must not grow for ever


class Lanes:
    """An immutable set of threads, with the index arrays that instructions need worked out once."""

    def __init__(self, space: "LaneSpace", mask: Array) -> None:
        self.space, self.mask = space, mask
        self.bits = int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")
        self.threads = mask.nonzero()[0]
        self.count = len(self.threads)
        self.first = int(self.threads[0]) if self.count else 0
        self.warp_of, self.lane_of = np.divmod(self.threads, space.warp_size)
        self.warps = np.flatnonzero(mask.reshape(-1, space.warp_size).any(axis=1))
        self.warp_list: list[int] = self.warps.tolist()
        self.warp_bits = sum(1 << warp for warp in self.warp_list)
        self.whole_warps = self.count == len(self.warps) * space.warp_size
        self.everyone = self.count == space.width
        contiguous = self.count and self.threads[-1] - self.first + 1 == self.count
        #: `register[lanes.index]` holds the values of these threads, in order.
        self.index: slice | Array = slice(self.first, self.first + self.count) if contiguous else self.threads

    def where(self, condition: Array) -> "Lanes":
        return self.space.of(self.mask & condition)

    def __or__(self, other: "Lanes") -> "Lanes":
        return self.space.of(self.mask | other.mask)

    def __sub__(self, other: "Lanes") -> "Lanes":
        return self.space.of(self.mask > other.mask)

    def __bool__(self) -> bool:
        return self.count > 0

    def in_warps(self, warps: Iterable[int]) -> "Lanes":
        chosen = np.zeros(self.space.warps, bool)
        chosen[list(warps)] = True
        return self.where(chosen.repeat(self.space.warp_size))

    def __str__(self) -> str:
        if len(self.warp_list) > 1:
            return ("warps " if self.whole_warps else "parts of warps ") + _ranges(self.warp_list)
        lanes = f"lane{'s' * (self.count > 1)} {_ranges(self.lane_of.tolist())}"
        return f"warp {self.warp_list[0]}" + ("" if self.whole_warps else f", {lanes}")


class LaneSpace:
    """The threads of one block, padded to whole warps. Equal masks usually give the same Lanes object."""

    def __init__(self, threads: int, warp_size: int) -> None:
        self.threads, self.warp_size = threads, warp_size
        self.warps = -(-threads // warp_size)
        self.width = self.warps * warp_size
        self.thread_ids = np.arange(self.width)
        self._interned: dict[bytes, Lanes] = {}
        self.all = self.of(self.thread_ids < threads)
        self.none = self.of(self.thread_ids < 0)

    def of(self, mask: Array) -> Lanes:
        key = mask.tobytes()
        lanes = self._interned.get(key)
        if lanes is None:
            if len(self._interned) == _MOST_INTERNED:
                self._interned = {self.all.mask.tobytes(): self.all}
            lanes = self._interned[key] = Lanes(self, mask)
        return lanes

    def only(self, threads: Array | int) -> Lanes:
        mask = np.zeros(self.width, bool)
        mask[threads] = True
        return self.of(mask)


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
