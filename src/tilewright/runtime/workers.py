"""Compiles many kernels at once, in helper processes.

The compiler is mostly Python, so threads would only take turns, and a process that uses CUDA cannot safely fork.
So helpers are fresh interpreters, which get IR and give back a `Binary`; they never import the user's program. The
process that asked works through the same queue, so a helper that is slow to start, or dies, delays nothing.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tilewright import ir, system, targets
from tilewright.errors import TilewrightError
from tilewright.runtime import cache, compiler, forking
from tilewright.runtime.compiler import Built, Lowering
from tilewright.targets.binary import Binary, Options

MOST_HELPERS = 16
IDLE_SECONDS = 60  # after which a helper leaves


def helper_count() -> int:
    if (chosen := os.environ.get("TILEWRIGHT_COMPILE_WORKERS", "")).isdigit():
        return int(chosen)
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # set by torchrun
    cores = system.usable_cores() // (max(int(ranks), 1) if ranks.isdigit() else 1)
    return min(cores - 1, MOST_HELPERS) if cores > 2 and sys.executable else 0


class _Helper:
    def __init__(self, target: str) -> None:
        search_path = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        start = f"import sys; sys.path[:0] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", start, target, *search_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            **system.without_console(),  # Ctrl-C is for the parent; a helper leaves when its input closes
        )
        self.alive = True
        if self._receive() != cache.compiler_fingerprint():  # Tilewright was changed under this process
            self.dismiss()

    def lower(self, kernel: ir.Kernel, target: str, options: Options) -> Binary:
        with contextlib.suppress(OSError, pickle.PicklingError, RecursionError):
            self.process.stdin.write(pickle.dumps((dict(os.environ), kernel, target, options)))
            self.process.stdin.flush()
            reply = self._receive()
            if isinstance(reply, TilewrightError):
                raise reply
            if isinstance(reply, Binary):
                return reply
        self.dismiss()
        return compiler.lower(kernel, target, options)

    def _receive(self) -> object:
        try:
            return pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            return None

    def dismiss(self) -> None:
        self.alive = False
        self.process.kill()
        self.process.communicate()


_idle: list[_Helper] = []
_awaited: list[Batch] = []  # once for each helper that a batch has asked for and not yet got
system.at_fork(after_in_child=_idle.clear)  # they belong to the parent
system.at_fork(after_in_child=_awaited.clear)


def _find_helper(target: str) -> _Helper:
    with contextlib.suppress(IndexError):
        while (helper := _idle.pop()).process.poll() is not None:
            helper.dismiss()
        return helper
    return _Helper(target)


def serve(target: str) -> None:
    """A helper's life."""
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the compiler prints must not be taken for a reply
    targets.preload(target)
    reply: object = cache.compiler_fingerprint()
    while True:
        replies.write(pickle.dumps(reply))
        replies.flush()
        if not _awaits_more(requests):
            return
        variables, *job = pickle.load(requests)
        os.environ.clear()
        os.environ.update(variables)
        try:
            reply = compiler.lower(*job)
        except TilewrightError as error:
            reply = error


def _awaits_more(requests: Any) -> bool:
    """Ends the process if it stays idle. Not every system can wait on a pipe with a time limit."""
    leaving = threading.Timer(IDLE_SECONDS, os._exit, [0])
    leaving.start()
    try:
        return bool(requests.peek(1))
    finally:
        leaving.cancel()


@dataclasses.dataclass
class _Job:
    key: str
    front: compiler.Front  # which other jobs may share
    target: str
    options: Options
    front_end_time: int
    result: Future[Built] = dataclasses.field(default_factory=Future)

    def run(self, lower: Lowering) -> None:
        kernel, interface = self.front
        try:
            with forking.postponed():
                built = compiler.obtain(self.key, lambda: (kernel.clone(), interface), lower, self.target, self.options)
        except BaseException as error:  # even after Ctrl-C, nobody may be left waiting for it
            self.result.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            times = built.times and built.times._replace(ir_initialization=self.front_end_time)
            self.result.set_result(built._replace(times=times))


class Batch:
    """Inside `with Batch() as batch`, `start` begins a compilation, and a later one of that kernel gets its result."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._fronts: dict[str, compiler.Front] = {}  # most configurations differ only in warps and stages
        self._waiting: collections.deque[_Job] = collections.deque()
        self._threads = 0
        self._starting = self._closed = False
        self._changed = threading.Condition()

    def __enter__(self) -> Batch:
        self._token = compiler.deferrer.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        compiler.deferrer.reset(self._token)
        self.abandon()

    @contextlib.contextmanager
    def supplying(self) -> Iterator[None]:
        """Is like `with batch`, but leaves the work going afterwards."""
        token = compiler.deferrer.set(self)
        try:
            yield
        finally:
            compiler.deferrer.reset(token)

    def abandon(self) -> None:
        """Drops the work that has not been begun, and frees the helpers."""
        with self._changed:
            for job in self._waiting:
                del self._jobs[job.key]
            self._waiting.clear()
        self._close()

    def start(self, compile: Callable[[], object]) -> None:
        """Runs `compile` as far as the end of the front end. An error is left for the later compilation to raise."""
        self._starting = True
        try:
            with contextlib.suppress(compiler.Deferred, TilewrightError):
                compile()
        finally:
            self._starting = False

    def finish(self) -> Iterator[tuple[int, int]]:
        """Helps with the work and waits for it, giving (done, total) now and then."""
        self._close()
        jobs = list(self._jobs.values())
        for job in jobs:
            while not job.result.done():
                self._help_or_wait(job)
                yield sum(other.result.done() for other in jobs), len(jobs)

    def _help_or_wait(self, job: _Job) -> None:
        with self._changed:
            mine = self._waiting.popleft() if self._waiting else None
        if mine:
            mine.run(compiler.lower)
        else:
            job.result.exception()

    def take(self, key: str) -> Built | None:
        if (job := self._jobs.get(key)) is None or (self._starting and not job.result.done()):
            return None
        while not job.result.done():
            self._help_or_wait(job)
        return job.result.result()

    def defer(
        self, key: str, known: str, front_end: Callable[[], compiler.Front], target: str, options: Options
    ) -> None:
        if not self._starting or cache.has(key):
            return
        if key not in self._jobs:
            start = compiler.microseconds()
            front = self._fronts[known] = self._fronts.get(known) or front_end()
            self._jobs[key] = _Job(key, front, target, options, compiler.microseconds() - start)
            with self._changed:
                self._waiting.append(self._jobs[key])
                self._changed.notify()
            wanted = min(len(self._jobs) - 1, helper_count())
            if self._threads < wanted and len(_awaited) < wanted:  # or each of many small batches would start one
                self._threads += 1
                _awaited.append(self)
                threading.Thread(target=self._feed_helper, args=(target,), daemon=True).start()
        raise compiler.Deferred

    def _close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _next(self) -> _Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return self._waiting.popleft() if self._waiting else None

    def _feed_helper(self, target: str) -> None:
        try:
            helper = _find_helper(target)
        except OSError:
            return
        finally:
            _awaited.remove(self)
        while helper.alive and (job := self._next()):
            job.run(helper.lower)
        if helper.alive:
            _idle.append(helper)
