"""The grid of a launch."""

from __future__ import annotations

import operator
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime.devices.protocol import Grid
from tilewright.runtime.options import ArgumentError


def check_grid(grid: Any) -> Grid:
    try:
        extents = [operator.index(extent) for extent in grid]
    except TypeError:
        hint = f"write ({grid},)" if isinstance(grid, int) else "tilewright.cdiv divides to a whole number"
        raise ArgumentError(f"a grid is a tuple of whole numbers, not {grid!r}", hint=hint) from None
    if not 1 <= len(extents) <= 3 or min(extents) < 0:
        raise LaunchError(f"a grid has one to three extents, none of them negative; this is {grid!r}")
    x, y, z = (*extents, 1, 1)[:3]
    return x, y, z
