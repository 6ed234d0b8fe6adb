"""Makes `fork` wait while other threads compile or load code.

A forked child has only the thread that forked. Had another thread been inside LLVM, the linker or an import, the child
would inherit that lock with nobody to release it, and hang on its first kernel.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

LONGEST_WAIT = 60  # seconds; a thread that stays longer may well be waiting for the one that forks

_changed = threading.Condition()
_busy_threads: list[int] = []


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    me = threading.get_ident()
    with _changed:
        _busy_threads.append(me)
    try:
        yield
    finally:
        with _changed:
            _busy_threads.remove(me)
            _changed.notify_all()


def _before_fork() -> None:
    me = threading.get_ident()
    _changed.acquire()
    _changed.wait_for(lambda: all(thread == me for thread in _busy_threads), LONGEST_WAIT)


def _in_child() -> None:
    _busy_threads[:] = [thread for thread in _busy_threads if thread == threading.get_ident()]
    _changed.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_changed.release, after_in_child=_in_child)
