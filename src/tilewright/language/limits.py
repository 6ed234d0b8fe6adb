"""How large a kernel may be. Each limit is far above what real kernels need; past one, compilation stops at once."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterator

from tilewright.errors import CompilationError

MAX_TILE_ELEMENTS = 1 << 20
MAX_TILE_AXES = 32  # NumPy's limit, which the interpreter inherits
MAX_NESTING = 100  # run-time `if`s and loops inside one another, across calls
MAX_CALL_DEPTH = 100
MAX_UNROLLED_STEPS = 1 << 16  # trips of all compile-time loops, together
MAX_OPS = 500_000  # after inlining and unrolling

_FRAMES = 20_000  # enough for the limits above, and for any expression that Python itself can parse


def check_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MAX_TILE_ELEMENTS:
        raise CompilationError(
            f"a tile of shape {list(shape)} has {math.prod(shape)} elements, and the limit is {MAX_TILE_ELEMENTS}",
            hint="use smaller tiles, and loop over them",
        )
    if len(shape) > MAX_TILE_AXES:
        raise CompilationError(f"a tile has {len(shape)} axes, and the limit is {MAX_TILE_AXES}")
    return shape


def _lock() -> threading.RLock:
    """A lock that a forked child never inherits from another thread."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class _RecursionLimit:
    """The recursion limit belongs to the process, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        self.lock, self.users, self.usual = _lock(), 0, 0

    @contextlib.contextmanager
    def raised(self) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self.usual = sys.getrecursionlimit()
                sys.setrecursionlimit(self.usual + _FRAMES)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users and sys.getrecursionlimit() == self.usual + _FRAMES:
                    sys.setrecursionlimit(self.usual)


deep_recursion = _RecursionLimit().raised
one_parser = _lock()  # some releases of Python count `ast.parse`'s depth in one place for all threads
