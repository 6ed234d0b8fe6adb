"""The native code that runs a grid: on the calling thread if it is small, and otherwise on several.

The programs are cut into one range per thread. A thread takes chunks from its own range, so that it meets the same
data in the next launch, and then from the others. The threads are PyTorch's OpenMP team where there is one, because two
sets of spinning threads slow each other down, and otherwise our own. Those start and sleep through CPython's portable
thread functions, which need no GIL. The launcher waits for programs, not threads: one that wakes late finds nothing.

Programs that may wait for each other are taken one at a time, in order. If a waiting one sees that no other starts, it
adds a thread, so even a barrier across the whole grid makes progress.
"""

from __future__ import annotations

import ctypes

from tilewright.llvm.emitter import Reg
from tilewright.targets.cpu import abi
from tilewright.targets.cpu.abi import MOST_THREADS, Context, Settings
from tilewright.targets.cpu.machine import CACHE_LINE
from tilewright.targets.cpu.routines import Module, Routine

_SMALL_GRID = 24_000  # rough cycles, below which waking other threads costs more than it saves
_CHUNKS_PER_RANGE = 16
_MOST_RANGES = 48  # keeps the launcher's frame within a page, so that no system needs it probed
_SPINS = 4000  # before an idle thread sleeps
_POLLS_PER_SIGNAL_CHECK = 128
_STALLS_PER_THREAD = 128  # polls from spin loops in which no program starts: about a millisecond
_HOPELESS_STALLS = 1 << 18
_OPEN = 1 << 32  # in `Settings.gate`, whose low half counts the threads that are inside


class _Job(ctypes.Structure):
    """A launch. `counters` points at the next program of each range, a cache line apart."""

    _fields_ = [
        *abi.words("context", "slots", "x", "y", "z", "total", "status", "active"),
        *abi.words("begin", "span", "ranges", "chunk", "counters", "stalls", "stalled_at"),
    ]


class _Worker(ctypes.Structure):
    """One thread's part in a launch. `launches` is set on the thread that started it, which looks for signals."""

    _fields_ = abi.words("fuel", "burnt", "job", "launches", "polls")


_DECLARATIONS = f"""
@settings = global [{ctypes.sizeof(Settings)} x i8] zeroinitializer, align 64
@sleepers = internal global [{MOST_THREADS} x [2 x i64]] zeroinitializer, align 64
@five_words = internal constant [6 x i8] c"LLLLL\\00"
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @yield_thread()
declare i64 @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)
"""


def _new_worker(f: Routine, job: Reg, launches: Reg) -> Reg:
    return f.new(_Worker, fuel=abi.FUEL, job=job, launches=launches)


def _call_openmp(f: Routine, type: str, function: ctypes._CField, *args: Reg) -> Reg:
    return f.call(type, f.get(f.settings, function, "ptr").ref, *args)


def source(triple: str) -> str:
    module = Module(triple, _DECLARATIONS)
    for define in (_drain, _extra_threads, _poll, _fail, _print, _wait, _own_threads, _openmp_threads, _run):
        define(module)
    return "\n".join(module.text)


def _drain(module: Module) -> None:
    """drain(job, home, launches, budget) runs programs until none is left, or what is left would burn `budget`."""
    with module.function("drain", "ptr", "i64", "i64", "i64") as (f, (job, home, launches, budget)):
        context, worker = f.get(job, _Job.context, "ptr"), _new_worker(f, job, launches)
        size, ranges, chunk = f.get(context, Context.scratch_bytes), f.get(job, _Job.ranges), f.get(job, _Job.chunk)
        memory = f.branch(
            f.icmp("eq", size, 0),
            lambda: [Reg(f, "ptr", "null")],
            lambda: [f.call("ptr", "@malloc", size + CACHE_LINE)],
        )[0]
        address = f.convert("ptrtoint", memory, "i64")
        with f.when(f.icmp("eq", address, 0) & f.icmp("ne", size, 0)):
            f.set_if_zero(job, _Job.status, f.i64(abi.NO_MEMORY))
            f.leave()
        scratch, done = f.as_pointer(address + (CACHE_LINE - 1) & -CACHE_LINE), f.alloca("i64")
        f.set(done, 0, 0)

        def average_work() -> Reg:
            burnt = f.get(worker, _Worker.burnt) + abi.FUEL - f.get(worker, _Worker.fuel)
            return f.arith("udiv", burnt, f.smax(f.get(done), 1))

        def take(counter: Reg, end: Reg) -> Reg:
            """Runs one chunk. Tells whether to go on to the next range."""
            first = f.update("add", counter, 0, chunk)

            def run() -> list[Reg]:
                last = f.smin(first + chunk, end)
                slots, grid = f.get(job, _Job.slots, "ptr"), f.field(job, _Job.x)
                f.call("i64", f.get(context, Context.entry, "ptr").ref, worker, slots, scratch, grid, first, last)
                f.set(done, 0, f.get(done) + (last - first))
                left = f.smin(end - last, 1 << 20)

                def over_budget() -> list[Reg]:
                    return [f.icmp("sge", average_work() * left, budget)]

                return f.branch(
                    f.icmp("ne", budget, 0) & f.icmp("ne", left, 0), over_budget, lambda: [f.icmp("eq", left, 0)]
                )

            wanted = f.icmp("slt", first, end) & ~f.holds(job, _Job.status)
            return f.branch(wanted, run, lambda: [f.const("i1", 1)])[0]

        def visit(step: Reg, _: list[Reg]) -> list[Reg]:
            which = f.arith("urem", home + step, ranges)
            end = f.smin(f.get(job, _Job.begin) + (which + 1) * f.get(job, _Job.span), f.get(job, _Job.total))
            counter = f.advance(f.get(job, _Job.counters, "ptr"), 1, which * CACHE_LINE)
            with f.when(f.icmp("slt", f.get(counter), end)):
                f.until(lambda _: take(counter, end))
            return []

        f.count(f.i64(0), ranges, 1, [], visit)
        with f.when(f.icmp("ne", launches, 0) & f.holds(context, Context.loops) & f.icmp("ne", f.get(done), 0)):
            f.set(context, Context.work, average_work())
        f.call("void", "@free", memory)


def _extra_threads(module: Module) -> None:
    with module.function("extra_thread", "ptr") as (f, (job,)):
        one_program = f.i64(1)  # as a budget
        f.call("i64", "@drain", job, f.i64(0), f.i64(0), one_program)
        f.update("sub", job, _Job.active, 1)

    with module.function("note_stall", "ptr") as (f, (job,)):
        started = f.get(f.get(job, _Job.counters, "ptr"))
        f.leave_if(f.icmp("sge", started, f.get(job, _Job.total)))
        with f.when(f.icmp("ne", f.update("xchg", job, _Job.stalled_at, started), started)):
            f.set(job, _Job.stalls, 0)
        stalls = f.update("add", job, _Job.stalls, 1)
        with f.when(f.icmp("sge", f.get(job, _Job.active), MOST_THREADS)):
            with f.when(f.icmp("sgt", stalls, _HOPELESS_STALLS)):
                f.set_if_zero(job, _Job.status, f.i64(abi.NO_THREADS))
            f.leave()
        f.leave_if(f.icmp("ne", stalls & _STALLS_PER_THREAD - 1, _STALLS_PER_THREAD - 1))
        f.update("add", job, _Job.active, 1)
        thread = f.call("i64", "@PyThread_start_new_thread", f.symbol("extra_thread"), job)
        with f.when(f.icmp("eq", f.resize(thread, 32), -1)):
            f.update("sub", job, _Job.active, 1)
            f.set_if_zero(job, _Job.status, f.i64(abi.NO_THREADS))


def _poll(module: Module) -> None:
    with module.function(abi.POLL, "ptr", "i64", exported=True) as (f, (worker, waiting)):
        job, polls = f.get(worker, _Worker.job, "ptr"), f.get(worker, _Worker.polls) + 1
        f.set(worker, _Worker.burnt, f.get(worker, _Worker.burnt) + abi.FUEL - f.get(worker, _Worker.fuel))
        f.set(worker, _Worker.fuel, abi.FUEL)
        f.set(worker, _Worker.polls, polls)
        f.leave_if(f.holds(job, _Job.status), 1)
        with f.when(f.icmp("ne", waiting, 0)):
            f.call("i32", "@yield_thread")
            f.call("i64", "@note_stall", job)
        with f.when(f.holds(worker, _Worker.launches) & f.icmp("eq", polls & _POLLS_PER_SIGNAL_CHECK - 1, 0)):
            state = f.call("i32", "@PyGILState_Ensure")
            with f.when(f.icmp("ne", f.call("i32", "@PyErr_CheckSignals"), 0)):  # only ever on the main thread
                f.call("i64", "@keep_exception", worker)
            f.call("void", "@PyGILState_Release", state)
        f.leave(f.resize(f.holds(job, _Job.status), 64))


def _fail(module: Module) -> None:
    with module.function(abi.FAIL, "ptr", *["i64"] * 4, exported=True) as (f, (worker, *facts)):
        job, record = f.get(worker, _Worker.job, "ptr"), f.call("ptr", "@malloc", f.i64(32))
        address = f.convert("ptrtoint", record, "i64")
        with f.when(f.icmp("eq", address, 0)):
            f.set_if_zero(job, _Job.status, f.i64(abi.NO_MEMORY))
            f.leave()
        for position, fact in enumerate(facts):
            f.set(record, 8 * position, fact)
        with f.when(~f.set_if_zero(job, _Job.status, address)):
            f.call("void", "@free", record)

    with module.function("forget", "ptr", exported=True) as (f, (record,)):
        f.call("void", "@free", record)

    with module.function("keep_exception", "ptr") as (f, (worker,)):  # for the launch to raise. Needs the GIL
        parts = [f.alloca("i64") for _ in range(3)]
        f.call("void", "@PyErr_Fetch", *parts)
        f.call("i64", f"@{abi.FAIL}", worker, f.i64(abi.RAISED), *map(f.get, parts))


def _print(module: Module) -> None:
    """A ctypes callback would swallow what the printer raises, and with it Ctrl-C or a broken pipe."""
    with module.function(abi.PRINT, "ptr", "i64", "ptr", *["i64"] * 3, exported=True) as (f, (worker, *facts)):
        job = f.get(worker, _Worker.job, "ptr")
        with f.when(~f.holds(job, _Job.status)):
            printer = f.get(f.get(job, _Job.context, "ptr"), Context.printer, "ptr")
            arguments = ", ".join(map(str, [printer, f.symbol("five_words"), *facts]))
            state = f.call("i32", "@PyGILState_Ensure")
            result = f.effect("ptr", f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({arguments})")
            with f.when(f.icmp("eq", result, Reg(f, "ptr", "null"))):
                f.call("i64", "@keep_exception", worker)
            f.call("void", "@Py_DecRef", result)
            f.call("void", "@PyGILState_Release", state)


def _wait(module: Module) -> None:
    """wait(job, counter) returns once the counter is zero. The launching thread calls it, and still heeds Ctrl-C."""
    with module.function("wait", "ptr", "ptr") as (f, (job, counter)):
        f.leave_if(f.icmp("eq", f.get(counter), 0))
        worker = _new_worker(f, job, f.i64(1))

        def look(trips: Reg) -> Reg:
            f.pause()
            with f.when(f.icmp("eq", trips & 1023, 1023)):
                f.call("i32", "@yield_thread")
                f.call("i64", f"@{abi.POLL}", worker, f.i64(0))
            return f.icmp("eq", f.get(counter), 0)

        f.until(look)

    with module.function("take_part", "ptr", "i64") as (f, (job, thread)):
        with f.when(f.icmp("eq", thread, 0)):
            f.call("i64", "@drain", job, thread, f.i64(1), f.i64(0))
            f.call("i64", "@wait", job, f.field(job, _Job.active))
            f.leave()
        f.update("add", job, _Job.active, 1)
        f.call("i64", "@drain", job, thread, f.i64(0), f.i64(0))
        f.update("sub", job, _Job.active, 1)


def _own_threads(module: Module) -> None:
    """Thread 0 is the launcher's. A sleeper is a lock, and a flag that whoever clears it must release the lock for."""
    lock, asleep = 0, 8

    with module.function("wake_two", "i64") as (f, (thread,)):  # as a tree, since each takes microseconds
        for child in (thread * 2 + 1, thread * 2 + 2):
            with f.when(f.icmp("sle", child, f.get(f.settings, Settings.started))):
                sleeper = f.advance(f.symbol("sleepers"), 8, child * 2)
                with f.when(f.icmp("ne", f.update("xchg", sleeper, asleep, 0), 0)):
                    f.call("void", "@PyThread_release_lock", f.get(sleeper, lock, "ptr"))

    with module.function("own_thread", "i64") as (f, (thread,)):
        settings, sleeper = f.settings, f.advance(f.symbol("sleepers"), 8, thread * 2)

        def serve(_: Reg) -> Reg:
            epoch = f.get(settings, Settings.epoch)
            with f.when(f.icmp("sge", f.get(settings, Settings.gate), _OPEN)):
                f.call("i64", "@wake_two", thread)
                with f.when(f.icmp("sge", f.update("add", settings, Settings.gate, 1), _OPEN)):
                    f.call("i64", "@take_part", f.get(settings, Settings.job, "ptr"), thread)
                f.update("sub", settings, Settings.gate, 1)

            def is_news() -> Reg:
                return f.icmp("ne", f.get(settings, Settings.epoch), epoch)

            def idle(trips: Reg) -> Reg:
                f.pause()
                with f.when(f.icmp("sge", trips, _SPINS)):
                    f.update("xchg", sleeper, asleep, 1)
                    cancelled = f.branch(
                        is_news(),
                        lambda: [f.icmp("ne", f.update("xchg", sleeper, asleep, 0), 0)],
                        lambda: [f.const("i1", 0)],
                    )[0]
                    with f.when(~cancelled):
                        f.call("i32", "@PyThread_acquire_lock", f.get(sleeper, lock, "ptr"), f.i32(1))
                return is_news()

            f.until(idle)
            return f.const("i1", 0)

        f.until(serve)

    with module.function("on_own_threads", "ptr", "i64") as (f, (job, threads)):
        settings = f.settings

        def start(thread: Reg) -> None:
            held = f.call("ptr", "@PyThread_allocate_lock")
            f.call("i32", "@PyThread_acquire_lock", held, f.i32(1))
            sleeper = f.advance(f.symbol("sleepers"), 8, thread * 2)
            f.set(sleeper, lock, held)
            f.set(sleeper, asleep, 0)
            f.set(settings, Settings.started, thread)  # if it fails to start, the others do its share
            f.call("i64", "@PyThread_start_new_thread", f.symbol("own_thread"), f.as_pointer(thread))

        f.each(threads, start, f.get(settings, Settings.started) + 1)
        f.set(settings, Settings.job, job)
        f.update("add", settings, Settings.gate, _OPEN)
        f.update("add", settings, Settings.epoch, 1)
        f.call("i64", "@wake_two", f.i64(0))
        f.call("i64", "@take_part", job, f.i64(0))
        f.update("sub", settings, Settings.gate, _OPEN)
        f.call("i64", "@wait", job, f.field(settings, Settings.gate))


def _openmp_threads(module: Module) -> None:
    with module.function("openmp_thread", "ptr") as (f, (job,)):
        thread = _call_openmp(f, "i32", Settings.omp_get_thread_num)
        f.call("i64", "@take_part", job, f.resize(thread, 64))


def _run(module: Module) -> None:
    with module.function("run", "ptr", "ptr", "i64", "i64", "i64", exported=True) as (f, (context, slots, x, y, z)):
        settings, total = f.settings, x * y * z
        counters = f.alloca(f"[{_MOST_RANGES * CACHE_LINE} x i8]", CACHE_LINE)
        waits = f.holds(context, Context.waits)
        job = f.new(_Job, context=context, slots=slots, x=x, y=y, z=z, total=total)
        f.fill(job, _Job, span=total, ranges=1, chunk=f.select(waits, f.i64(1), total), counters=counters)
        f.set(counters, 0, 0)

        def alone() -> None:
            f.call("i64", "@take_part", job, f.i64(0))
            f.leave(f.get(job, _Job.status))

        with f.when(f.icmp("eq", total, 1)):
            alone()
        has_team, chosen = f.holds(settings, Settings.GOMP_parallel), f.holds(settings, Settings.threads_are_chosen)
        threads = f.branch(
            has_team & ~chosen,
            lambda: [f.resize(_call_openmp(f, "i32", Settings.omp_get_max_threads), 64)],
            lambda: [f.get(settings, Settings.threads)],
        )[0]
        with f.when(f.icmp("sle", threads, 1)):
            alone()
        work = f.smin(total, _SMALL_GRID) * f.smin(f.get(context, Context.work), _SMALL_GRID)
        with f.when(f.icmp("slt", work, _SMALL_GRID)):
            with f.when(~f.holds(context, Context.loops) | waits):
                alone()
            # The work is only that of the last launch, so keep an eye on it.
            f.set(job, _Job.chunk, 1)
            f.call("i64", "@drain", job, f.i64(0), f.i64(1), f.i64(2 * _SMALL_GRID))
            f.leave_if(f.icmp("sge", f.get(counters), total) | f.holds(job, _Job.status), f.get(job, _Job.status))

        begin = f.get(counters)
        ranges = f.select(waits, f.i64(1), f.smin(threads, _MOST_RANGES))
        span = f.arith("udiv", total - begin + ranges - 1, ranges)
        chunk = f.select(waits, f.i64(1), f.smax(f.arith("udiv", span, _CHUNKS_PER_RANGE), 1))
        f.fill(job, _Job, begin=begin, span=span, ranges=ranges, chunk=chunk)
        f.each(ranges, lambda which: f.set(f.advance(counters, 1, which * CACHE_LINE), 0, begin + which * span))
        with f.when(has_team):
            team, no_flags = f.resize(threads, 32), f.i32(0)
            _call_openmp(f, "void", Settings.GOMP_parallel, f.symbol("openmp_thread"), job, team, no_flags)
            f.call("i64", "@wait", job, f.field(job, _Job.active))
            f.leave(f.get(job, _Job.status))
        with f.when(~f.set_if_zero(settings, Settings.busy, f.i64(1))):  # with another Python thread's launch
            alone()
        f.call("i64", "@on_own_threads", job, threads)
        f.call("i64", "@wait", job, f.field(job, _Job.active))
        f.set(settings, Settings.busy, 0)
        f.leave(f.get(job, _Job.status))
