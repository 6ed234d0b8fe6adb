"""What a schedule makes of ordinary kernels, and why they are refused a faster one. tests/kernels checks values."""

import re

import numpy as np
import pytest
from support.arrays import bfloat16, whole

import tilewright as tw
import tilewright.language as tl
from tilewright.errors import OutOfResources, ScheduleError

PRODUCER = tw.Schedule(warp_specialize=True)
CHUNKED = tw.Schedule(warps=16, chunk=8192, blocks_per_sm=2)


def planned(kernel, *args, target="sim:sm_90", **options):
    compiled = kernel.warmup(*args, grid=(1,), target=target, **options)
    return compiled, "\n".join(remark.text for remark in compiled.remarks)


def arrays(count, dtype=np.float16):
    return [np.zeros(64, dtype) for _ in range(count)]


@tw.jit
def product(a, b, c, rows, counts, M, N, K, STYLE: tl.constexpr):
    m, n, k = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128 + tl.arange(0, 128), tl.arange(0, 64)
    source = (
        m % M
        if STYLE == "wrapped" or STYLE == "wrapped and summed"
        else tl.load(rows + m)
        if STYLE == "gathered"
        else m
    )
    left = a + source[:, None] * K + k[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for done in range(0, tl.load(counts + tl.program_id(0)) if STYLE == "uneven" else K, 64):
        x = tl.load(left, mask=k[None, :] < K - done, other=1.0 if STYLE == "filled" else 0.0)
        total = tl.dot(x, tl.load(b + (done + k)[:, None] * N + n[None, :], mask=n[None, :] < N), total)
        left += 64
        if STYLE == "fenced" or STYLE == "idly fenced":
            tl.debug_barrier()
    if STYLE == "fenced":
        tl.store(counts, 1)
    if STYLE == "wrapped and summed":
        total += tl.sum(total, 0)[None, :]
    if STYLE == "locked":
        while tl.atomic_cas(counts, 0, 1) == 1:
            pass
    tl.store(c + m[:, None] * N + n[None, :], total, mask=(m[:, None] < M) & (n[None, :] < N))


def plan_product(style, size=4096, **options):
    return planned(product, *arrays(3), *arrays(2, np.int32), 1000, size, size, style, **options)


@pytest.mark.parametrize("style", ["plain", "wrapped", "idly fenced"])
@pytest.mark.parametrize("size", [4096, 7000])
def test_pointers_and_masks_become_tma_and_a_persistent_producer(style, size):
    compiled, _ = plan_product(style, size, schedule=PRODUCER)
    schedule = compiled.schedule
    assert (schedule.loads, schedule.tma_store, schedule.order) == (("tma", "tma"), True, "persistent")
    assert ("multicast" in compiled.asm["ptx"]) == (schedule.cluster == 2) == (2 * size % 32 != 0)
    assert not re.search(r"\b(ld|st)\.global", compiled.asm["ptx"])
    assert "wgmma.wait_group.sync.aligned 1" in compiled.asm["ptx"]


@pytest.mark.parametrize(
    "style,schedule,reason",
    [
        ("gathered", PRODUCER, "no TMA: the addresses are gathered"),
        ("wrapped and summed", PRODUCER, "the rows that wrap around are used"),
        ("filled", PRODUCER, "copies fill with zero"),
        ("fenced", None, "may not pass the barrier on line"),
        ("uneven", PRODUCER, "not persistent: programs differ in length"),
        ("locked", PRODUCER, "not persistent: programs may wait for one another"),
    ],
)
def test_what_is_declined_says_why(style, schedule, reason):
    compiled, _ = plan_product(style, schedule=schedule)
    assert any(reason in remark.text and remark.declined and remark.span for remark in compiled.remarks)


def test_programs_that_differ_in_length_form_no_cluster():
    """The block with the longer loop would wait for ever for its peer to release a slot."""
    with pytest.raises(ScheduleError, match="must move in step"):
        plan_product("uneven", schedule="warp_specialize=yes order=persistent cluster=2")


def test_odd_strides_get_no_tma():
    compiled, remarks = plan_product("plain", 4097)
    assert "not known to be aligned" in remarks and "cp.async.bulk" not in compiled.asm["ptx"]


def test_without_a_producer_the_loop_prefetches():
    compiled, _ = plan_product("plain", target="sim:sm_80", num_stages=4)
    schedule = compiled.schedule
    assert (schedule.warp_specialize, schedule.loads, schedule.stages) == (False, ("cp.async", "cp.async"), 4)
    assert "cp.async.wait_group 2" in compiled.asm["ptx"]


@pytest.mark.parametrize("target", ["sim:sm_90", "sim:sm_86"])
def test_stages_that_do_not_fit_are_dropped(target):
    compiled, _ = plan_product("plain", target=target, num_stages=8)
    assert compiled.metadata.shared <= {"sim:sm_90": 227, "sim:sm_86": 99}[target] << 10


@tw.jit
def square(x, out, T: tl.constexpr):
    at = tl.arange(0, T)[:, None] * T + tl.arange(0, T)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at + T * T)))


def test_operands_that_cannot_fit_are_refused():
    with pytest.raises(OutOfResources, match=r"out of shared memory: the kernel needs \d+"):
        planned(square, *arrays(2, np.float32), 256)


@tw.jit
def attend(q, k, v, out, TN: tl.constexpr):
    m, d = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64)
    queries, total = tl.load(q + m[:, None] * 64 + d[None, :]), tl.zeros((128, 64), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * 128, TN):
        n = start + tl.arange(0, TN)
        scores = tl.dot(queries, tl.load(k + n[None, :] * 64 + d[:, None]))
        weights = tl.exp2(tl.where(m[:, None] >= n[None, :], scores, -float("inf")))
        total = tl.dot(weights.to(tl.bfloat16), tl.load(v + n[:, None] * 64 + d[None, :]), total)
    tl.store(out + m[:, None] * 64 + d[None, :], total)


def test_chained_dots_overlap_and_stay_in_registers():
    compiled, _ = planned(attend, *arrays(4, bfloat16), 64, num_warps=8, schedule=PRODUCER)
    assert compiled.schedule.overlap and compiled.schedule.order == "longest_first"
    assert any(remark.topic == "mask" and not remark.declined for remark in compiled.remarks)
    assert "st.shared" not in compiled.asm["ptx"] and compiled.asm["ptx"].count("ldmatrix") == 4  # the queries, once


@pytest.mark.parametrize("warps,source", [(8, "registers"), (4, "shared memory")])
def test_an_invariant_operand_is_held_unless_that_would_cost_a_block(warps, source):
    compiled, remarks = planned(attend, *arrays(4, bfloat16), 32, num_warps=warps, schedule=PRODUCER)
    assert compiled.schedule.hold_a == (source == "registers")
    assert re.findall("A from (.*)", remarks) == [source, "registers"]


@tw.jit
def to_half(x, out, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, tl.load(x + i).to(tl.float16))


def test_bytes_become_halves_without_packed_integer_additions():
    """ptxas 13.0 can drop the constant of add.s16x2."""
    ptx = planned(to_half, *arrays(1, np.int8), *arrays(1), 2048)[0].asm["ptx"]
    assert "16x2" in ptx and "add.s16x2" not in ptx and "cvt.rn.f16" not in ptx


@tw.jit
def flattened(x, out, n, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i, tl.load(x + i % 768 + 1024 * (i // 768), mask=i < n), mask=i < n)


@pytest.mark.parametrize("n", [4096, 4099])
def test_accesses_are_sixteen_bytes_wide_whatever_the_length(n):
    ptx = planned(flattened, *arrays(2), n, 1024)[0].asm["ptx"]
    assert ptx.count("ld.global.nc.v4.b32") == ptx.count("st.global.v4.b32") == 1
    assert ("global.nc.b16" in ptx) == (n % 8 != 0)
    assert "bar.sync" not in ptx


def test_the_code_of_a_long_tile_does_not_grow_with_it():
    arguments = *arrays(1, np.float32), *arrays(1)
    sizes = [len(planned(to_half, *arguments, n, schedule=CHUNKED)[0].asm["ptx"]) for n in (1 << 16, 1 << 20)]
    assert sizes[1] < 1.1 * sizes[0]


@tw.jit
def thin_slice(x, out):
    tl.store(out + tl.arange(0, 2), tl.load(x + tl.arange(0, 4096))[2048:2050])


@tw.jit
def sum_by_halving(x, out):
    tile = tl.load(x + tl.arange(0, 4096))
    for level in tl.static_range(11):
        even, odd = tl.split(tl.reshape(tile, (2048 >> level, 2)))
        tile = even + odd
    tl.store(out + tl.arange(0, 2), tile)


@pytest.mark.parametrize("kernel,want", [(thin_slice, [2048, 2049]), (sum_by_halving, [2096128, 6290432])])
def test_a_thread_does_not_hold_a_whole_tile_for_a_small_part_of_it(kernel, want):
    x, out = np.arange(4096, dtype=np.int32), np.zeros(2, np.int32)
    compiled = kernel[(1,)](x, out, target="sim:sm_80")
    assert out.tolist() == want
    assert compiled.asm["ptx"].count("ld.global") <= 32


@tw.jit
def count_and_sum(x, out, n, IN_PLACE: tl.constexpr):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 8)[None, :]
    count, mean = tl.zeros((64, 8), tl.float32), tl.zeros((64, 8), tl.float32)
    for first in range(0, n, 8):
        tile = tl.load(x + rows + 64 * (first + columns))
        count += 1
        mean += (tile - mean) / count
        if IN_PLACE:
            tl.store(x + rows + 64 * (first + columns + 1), mean)
    tl.store(out + rows, tl.sum(mean, 1, keep_dims=True))


def test_a_running_mean_loads_ahead_and_keeps_its_layout():
    compiled, _ = planned(count_and_sum, *arrays(2), 800, False)
    assert compiled.schedule.unroll == 4
    assert compiled.asm["ptx"].count("bar.sync") == 1


def test_loads_do_not_pass_the_stores_of_earlier_iterations():
    assert planned(count_and_sum, *arrays(2), 800, True)[0].schedule.unroll == 1
    with pytest.raises(ScheduleError, match="comes out as unroll=1"):
        planned(count_and_sum, *arrays(2), 800, True, schedule="unroll=4")


@tw.jit
def long_softmax(x, out, n):
    j = tl.arange(0, 65536)
    row = tl.load(x + tl.program_id(0) * n + j, mask=j < n, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * n + j, weights / tl.sum(weights, 0), mask=j < n)


def test_a_long_row_is_kept_in_half_of_the_shared_memory_while_the_next_is_fetched():
    compiled, _ = planned(long_softmax, *arrays(2), 50257, schedule=CHUNKED)
    assert 7 * 16384 < compiled.metadata.shared < 113 * 1024
    assert "prefetch.global" in compiled.asm["ptx"]


@tw.jit
def many_products(a, b, out, n, strides):
    m = tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for first in range(0, n, 64):
        right = tl.load(b + (first + m)[:, None] * 64 + m[None, :])
        for at in tl.static_range(len(strides)):
            for _ in range(n // 64):
                total = tl.dot(tl.load(a + m[:, None] * strides[at] + (first + m)[None, :]), right, total)
    tl.store(out + m[:, None] * 64 + m[None, :], total)


def test_tensor_maps_stop_at_what_the_launcher_holds():
    compiled, remarks = planned(many_products, *arrays(3), 128, tuple(range(128, 128 + 16 * 33, 16)), schedule=PRODUCER)
    assert len(compiled.binary.tensor_maps) == 33 and "too many tensor maps" in remarks
    assert ".version 8.1" in compiled.asm["ptx"]


@tw.jit
def scaled_by_blocks(a, b, scales, out, K, stride):
    m = tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for first in range(0, K, 64):
        left, right = (
            tl.load(a + m[:, None] * K + (first + m)[None, :]),
            tl.load(b + (first + m)[:, None] * 64 + m[None, :]),
        )
        total += tl.dot(left, right) * tl.load(scales + m * stride + first // 64)[None, :]
    tl.store(out + m[:, None] * 64 + m[None, :], total)


def test_strided_scales_travel_with_the_operands():
    a, b, scales = (
        whole((64, 192), np.float16),
        whole((192, 64), np.float16, seed=1),
        whole((64, 3), np.float32, seed=2),
    )
    out = np.zeros((64, 64), np.float32)
    compiled = scaled_by_blocks[(1,)](a, b, scales, out, 192, 3, target="sim:sm_90", schedule=PRODUCER)
    np.testing.assert_array_equal(out, a @ (b * scales.T.repeat(64, 0)))
    assert "ld.global" not in compiled.asm["ptx"]


@tw.jit
def gate_transposed(gates, x, out):
    i, j = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    gate = tl.load(gates + i + 32 * j)
    tl.store(out + 32 * i + j, tl.where(gate * 2 > 1, tl.load(x + 32 * i + j), 0.0))


def test_of_two_loads_only_the_one_that_lies_across_the_store_is_converted():
    gates, x, out = whole((32, 32), np.float16), whole((32, 32), np.float32, seed=1), np.zeros((32, 32), np.float32)
    compiled = gate_transposed[(1,)](gates, x, out, target="sim:sm_90", keep_stages=True)
    assert compiled.asm["stage:layouts"].count("= convert") == 1
    np.testing.assert_array_equal(out, np.where(gates.T * 2 > 1, x, 0))


@tw.jit
def widen_and_mask(x, wide, out):
    i, j = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    small = tl.load(x + i + 32 * j)
    tl.store(wide + 32 * i + j, small.to(tl.int64) + tl.load(out + 32 * i + j), mask=small != 1)


def test_a_narrow_tile_is_converted_before_it_is_widened():
    x, wide, out = whole((32, 32), np.int8), np.zeros((32, 32), np.int64), whole((32, 32), np.int64, seed=1)
    compiled = widen_and_mask[(1,)](x, wide, out, target="sim:sm_90", keep_stages=True)
    assert not re.search(r"= convert .*: i64", compiled.asm["stage:layouts"])
    np.testing.assert_array_equal(wide, np.where(x.T != 1, x.T + out, 0))
