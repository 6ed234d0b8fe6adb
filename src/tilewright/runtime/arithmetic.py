"""Arithmetic for sizing grids and tiles. Kernels may call these too."""

from __future__ import annotations

from typing import Any

from tilewright.language.function import ConstexprFunction


class _Quick(ConstexprFunction):
    """Hosts call these before every launch, so plain integers go straight through."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and not kwargs and type(args[0]) is int and type(args[-1]) is int:
            return self.fn(*args)
        return super().__call__(*args, **kwargs)


@_Quick
def cdiv(x: Any, y: Any) -> Any:
    """`x / y`, rounded up."""
    return (x + (y - 1)) // y


@_Quick
def next_power_of_2(n: Any) -> Any:
    """The smallest power of two that is at least `n`, or 0 if `n` is not positive."""
    if isinstance(n, int):
        return 1 << (n - 1).bit_length() if n > 0 else 0
    n = n - 1  # a symbolic size or an array: copy the highest bit into all those below it
    for shift in 1, 2, 4, 8, 16, 32:
        n = n | n >> shift
    return n + 1
