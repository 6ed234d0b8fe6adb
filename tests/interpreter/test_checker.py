"""The checker reports each kind of fault at its line, and is silent on the correct twin of each faulty kernel."""

import linecache

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.errors import KernelError
from tilewright.interpreter import Checker


def faults(kernel, grid, *args):
    """Each fault's message, with the source line that it points at."""
    with Checker().install() as checker:
        kernel[(grid,)](*args, target="interpreter")
    return [(fault.message, linecache.getline(fault.span.file, fault.span.line).strip()) for fault in checker.faults]


def zeros(size):
    return np.zeros(size, np.int32)


@tw.jit
def copy_one_too_many(x, out, n):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    value = tl.load(x + i, mask=i <= n, other=7)
    tl.store(out + i, value)


def test_the_run_goes_on_past_an_illegal_access():
    x, storage = np.arange(10, dtype=np.int32), zeros(12)
    assert faults(copy_one_too_many, 3, x, storage, 10) == [
        (
            "out-of-bounds load of x[10], where only 0 to 9 exist (program (1, 0, 0), element [2])",
            "value = tl.load(x + i, mask=i <= n, other=7)",
        ),
        (
            "out-of-bounds store to out[12], where only 0 to 11 exist (program (1, 0, 0), element [4] and 3 more)",
            "tl.store(out + i, value)",
        ),
    ]
    assert storage.tolist() == [*range(10), 7, 7]


@tw.jit
def read_rows(x, out, stride, WIDEN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if WIDEN else tl.program_id(0)
    start = row * stride
    at = x + start + tl.arange(0, 4)
    for _ in range(2):
        tl.store(out + row, tl.sum(tl.load(at)))
        at += 4


def test_overflow_is_blamed_on_the_arithmetic():
    x = np.empty(2**31 + 8, np.int8)  # only a few pages are touched
    ((message, line),) = faults(read_rows, 3, x, zeros(3), 2**30, False)
    assert line == "start = row * stride"
    assert "32-bit overflow: the load of x[2147483648]" in message and "goes to x[-2147483648]" in message
    assert "program (2, 0, 0)" in message
    assert faults(read_rows, 3, x, zeros(3), 2**30, True) == []


@tw.jit
def wrap_on_purpose(x, out, big):
    i = tl.arange(0, 8)
    hashed = tl.load(x + ((i * big) & 7))
    returned = tl.load(x + (i + big + big - big - big))
    unread = tl.load(x + i * big, mask=i == 0)
    tl.store(out + i, hashed + returned + unread + i * big)


def test_harmless_wrapping_is_not_reported():
    assert faults(wrap_on_purpose, 1, zeros(8), zeros(8), 2**31 - 3) == []


@tw.jit
def share(x, flag, HOW: tl.constexpr):
    me = tl.program_id(0)
    if HOW == "same element":
        tl.store(x, me + 1)
    elif HOW == "same value":
        tl.store(x, 5)
    elif HOW == "own element":
        tl.store(x + me, tl.load(x + me) + tl.load(x + 7))
    elif HOW == "next element":
        tl.store(x + me, tl.load(x + me + 1) + 1)
    elif HOW == "own byte":
        tl.store(x.to(tl.pointer_type(tl.int8)) + me, 1)
    elif HOW == "byte and word":
        tl.store(x.to(tl.pointer_type(tl.int8)) + 4 * me + 5, tl.load(x + me) + 1)
    elif HOW == "atomics":
        tl.atomic_add(x, 1, sem="relaxed")
    elif HOW == "reset and atomics":
        if me == 0:
            tl.store(x, 3)
        tl.atomic_add(flag if me == 0 else x, 1)
    else:
        while tl.atomic_cas(flag, 0, 1, sem=HOW[0]) == 1:
            pass
        tl.store(x, tl.load(x) + 1)
        tl.atomic_xchg(flag, 0, sem=HOW[1])


@pytest.mark.parametrize(
    "how, races",
    [
        ("same element", True),
        ("same value", False),
        ("own element", False),
        ("next element", True),
        ("own byte", False),
        ("byte and word", True),
        ("atomics", False),
        ("reset and atomics", True),
        (("acquire", "release"), False),
        (("acq_rel", "acq_rel"), False),
        (("relaxed", "release"), True),
        (("acquire", "relaxed"), True),
    ],
)
def test_races(how, races):
    kinds = {message.partition(":")[0] for message, _ in faults(share, 4, zeros(8), zeros(1), how)}
    assert kinds == ({"race"} if races else set())


@tw.jit
def shift_left(source, sink):
    value = tl.load(source + tl.program_id(0) + 1)
    tl.store(sink + tl.program_id(0), value)


def test_a_race_through_overlapping_arguments_names_both_sides():
    x = np.arange(4, dtype=np.int32)
    assert faults(shift_left, 3, x, zeros(4)) == []
    ((message, line),) = faults(shift_left, 3, x, x)
    assert line.startswith("tl.store(sink")
    assert "store to sink[1] (program (1, 0, 0)) and the load of it by program (0, 0, 0)" in message
    assert f"{__file__}:{shift_left.fn.__code__.co_firstlineno + 2}:" in message


@tw.jit
def gather_results(partial, done, out, EARLY: tl.constexpr):
    if not EARLY:
        tl.store(partial + tl.program_id(0), 1)
    arrived = tl.atomic_add(done, 1)
    if EARLY:
        tl.store(partial + tl.program_id(0), 1)
    if arrived == 5:
        tl.store(out, tl.sum(tl.load(partial + tl.arange(0, 6))))


def test_a_race_is_found_though_the_answer_came_out_right():
    assert faults(gather_results, 6, zeros(6), zeros(1), zeros(1), False) == []
    out = zeros(1)
    ((message, _),) = faults(gather_results, 6, zeros(6), zeros(1), out, True)
    assert message.startswith("race") and out[0] == 6


@tw.jit
def insist(x):
    assert tl.load(x) > 0


def test_a_failed_assertion_ends_the_run():
    with pytest.raises(KernelError, match=r"assertion failed \(program \(0, 0, 0\)\)"):
        faults(insist, 1, zeros(1))
