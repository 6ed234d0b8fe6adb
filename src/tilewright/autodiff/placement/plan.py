"""How each gradient is added up and read. A plan decides which kernels are built, and holds no size."""

from __future__ import annotations

import enum
from typing import NamedTuple

from tilewright import ir


class Shadow(NamedTuple):
    """The gradient of one buffer.

    One that is read and then written has two: that of its old contents, and that of its new ones. If it is read again
    after that, the second becomes the first in place.
    """

    buffer: int
    is_given: bool  # it starts as the gradient of the result

    def name_for(self, param: str) -> str:
        return f"{param}.{'given' if self.is_given else 'grad'}"

    @property
    def stride(self) -> str:
        """The parameter that says how far apart its copies or planes are."""
        return f"stride.{self.buffer}.{int(self.is_given)}"


class Mode(enum.Enum):
    """Each value is what `explain` says of such an access."""

    STORE = "no two elements share a cell, so the gradient is stored"
    ADD = "each cell belongs to one program, which adds to the gradient with a load and a store"
    PRIVATE = "programs share these cells, so each block adds to its own copy of the gradient"
    EXCHANGED = "programs share these cells, so a program for each box goes over all that read it"
    ATOMIC = "the gradient is added by atomics: cells may be shared, and are not whole boxes that can be exchanged"
    PEAK = "the largest term of each sum is found, to give it a fixed point"
    FIXED_POINT = "the gradient is added by integer atomics, whose order makes no difference"
    LOAD = "no cell is written twice, so the gradient is loaded"
    CLEAR = "the gradient is loaded and then cleared, since what the store overwrote had no effect"
    SWAP = "the gradient is taken by an atomic exchange, since several elements may write one cell"


class Exchange(NamedTuple):
    """A kernel for some sites. Those of one part have boxes that the same sets of programs and iterations share."""

    parts: tuple[tuple[int, ...], ...]  # each has a site for each of the same shadows, and the first has every box
    stores: frozenset[int]  # the sites of the first part whose cells nothing else writes
    factor: int  # how many neighbouring boxes a program takes
    axes: tuple[tuple[int, int], ...]  # by site: where those lie


class Plan(NamedTuple):
    modes: tuple[tuple[int, Mode], ...]  # by site
    dtypes: tuple[tuple[Shadow, ir.DType], ...]
    exchanges: tuple[Exchange, ...]
    folds: tuple[tuple[int, int], ...]  # a site, and the one that deposits for it
    steady: frozenset[int]  # the takes from shadows that nothing changes, which may therefore be repeated
    is_ordered: bool  # a given gradient changes as it is used, so loops must really run backwards

    def replacing(self, old: Mode, new: Mode) -> Plan:
        return self._replace(modes=tuple((site, new if mode is old else mode) for site, mode in self.modes))
