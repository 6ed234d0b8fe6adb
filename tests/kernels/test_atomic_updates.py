"""Atomics, and programs that wait for one another."""

import numpy as np
from support.arrays import FLOATS, blank, each, same, whole, wide
from support.tiles import get, offsets, put

import tilewright as tw
import tilewright.language as tl


@tw.jit
def update_with_each(x, slots, out, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    value, slot = tl.load(x + i), tl.load(slots + i)
    tl.atomic_add(out + slot, value, mask=slot >= 0)
    tl.atomic_min(out + 16 + slot, value, mask=slot >= 0, sem="relaxed")
    tl.atomic_max(out + 32 + slot, value, mask=slot >= 0, sem="acquire", scope="sys")
    tl.atomic_and(out + 48 + slot, value, mask=slot >= 0, sem="release")
    tl.atomic_or(out + 64 + slot, value, mask=slot >= 0)
    tl.atomic_xor(out + 80 + slot, value, mask=slot >= 0)


@each("dtype,n", [(np.int32, 32), (np.uint32, 7), (np.int64, 256), (np.uint64, 16)])
def test_integer_functions_with_colliding_addresses(launch, dtype, n):
    x, slots = whole(3 * n, dtype, -(2**40), 2**40), whole(3 * n, np.int32, -1, 15, seed=1)
    out = whole((6, 16), dtype, -(2**40), 2**40, seed=2)
    want = out.copy()
    for row, fn in zip(
        want, [np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor], strict=True
    ):
        fn.at(row, slots[slots >= 0], x[slots >= 0])
    launch(update_with_each, 3, x, slots, out, n)
    same(out, want)


@tw.jit
def add_tiles(x, out, n, SHAPE: tl.constexpr):
    at = offsets(SHAPE)
    tl.atomic_add(out + at, tl.load(x + tl.program_id(0) * at.numel + at), mask=at < n, sem="relaxed")


@each("dtype", FLOATS)
@each("shape", [(16, 64), (3, 5)])
def test_float_sums(launch, dtype, shape):
    x, out = whole((5, *shape), dtype), blank(shape, dtype, 1)
    launch(add_tiles, 5, x, out, out.size - 3, shape)
    same(out.ravel(), [*(1 + wide(x).sum(0).ravel()[:-3]), 1, 1, 1])


@tw.jit
def swap(cells, expected, values, seen, N: tl.constexpr):
    i = tl.arange(0, N)
    put(seen, tl.atomic_cas(cells + i, get(expected, (N,)), get(values, (N,))))


@each("dtype", [np.int16, np.int32, np.uint64, np.float32])
def test_compare_and_swap(launch, dtype):
    cells, expected, values = (whole(48, dtype, 0, 2, seed) + 10 * (seed == 2) for seed in range(3))
    before, seen = cells.copy(), blank(48, dtype)
    launch(swap, 1, cells, expected, values, seen, 48)
    same(seen, before)
    same(cells, np.where(before == expected, values, before))


@tw.jit
def take_tickets(counter, last, tickets, previous, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(tickets + i, tl.atomic_add(counter + 0 * i, 1))
    tl.store(previous + i, tl.atomic_xchg(last + 0 * i, i))


@each("n,warps", [(4, 4), (100, 2)])
def test_each_old_value_is_seen_once(launch, n, warps):
    counter, last, tickets, previous = np.int32([0]), np.int32([-1]), blank(5 * n, np.int32), blank(5 * n, np.int32)
    launch(take_tickets, 5, counter, last, tickets, previous, n, num_warps=warps)
    same(np.sort(np.append(tickets, counter)), np.arange(5 * n + 1))
    same(np.sort(np.append(previous, last)), np.arange(-1, 5 * n))


@tw.jit
def add_under_lock(x, total, lock, N: tl.constexpr):
    mine = get(x + tl.program_id(0) * N, (N,))
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    put(total, get(total, (N,)) + mine)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_spin_lock(launch):
    x, total, lock = whole((12, 256), np.float32), blank(256, np.float32, 0), np.int32([0])
    launch(add_under_lock, 12, x, total, lock, 256)
    same(total, x.sum(0))
    same(lock, [0])


@tw.jit
def chained_sums(x, out, counter, ready, N: tl.constexpr):
    turn = tl.atomic_add(counter, 1)
    total = get(x + turn * N, (N,))
    if turn > 0:
        while tl.atomic_add(ready + turn - 1, 0) == 0:
            pass
        total += get(out + (turn - 1) * N, (N,))
    put(out + turn * N, total)
    tl.atomic_xchg(ready + turn, 1)


def test_each_program_waits_for_the_one_before(launch):
    x, out = whole((9, 128), np.int32), blank((9, 128), np.int32)
    launch(chained_sums, 9, x, out, np.int32([0]), np.zeros(9, np.int32), 128)
    same(out, x.cumsum(0))


@tw.jit
def last_one_adds_up(x, partial, done, out, N: tl.constexpr, PROGRAMS: tl.constexpr):
    tl.store(partial + tl.program_id(0), tl.sum(get(x + tl.program_id(0) * N, (N,))))
    if tl.atomic_add(done, 1) == PROGRAMS - 1:
        tl.store(out, tl.sum(get(partial, (PROGRAMS,))))


def test_the_last_program_sees_every_result(launch):
    x, out = whole((10, 200), np.int64, 0, 999), blank(1, np.int64)
    launch(last_one_adds_up, 10, x, blank(10, np.int64), np.int32([0]), out, 200, 10)
    same(out, [x.sum()])


@tw.jit
def add_by_descriptor(x, out, m, n):
    tl.make_tensor_descriptor(out, [m, n], [48, 1], [16, 32]).atomic_add([4, 16], get(x, (16, 32)))


def test_a_descriptor_adds_within_its_bounds(launch):
    x, out = whole((16, 32), np.float32), blank((20, 48), np.float32, 0)
    launch(add_by_descriptor, 3, x, out, 14, 44)
    same(out, np.pad(3 * x[:10, :28], ((4, 6), (16, 4))))
