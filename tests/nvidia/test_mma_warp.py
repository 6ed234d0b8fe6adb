"""Products that a warp of their own issues, on the simulated sm_100. Small integers make every sum exact."""

import numpy as np
import pytest
from support.arrays import whole, wide

import tilewright as tw
import tilewright.language as tl
from tilewright.errors import ScheduleError
from tilewright.gpu.ir.ops import Acquire
from tilewright.targets.nvidia.hopper import Hopper
from tilewright.targets.nvidia.tcgen05 import Blackwell

PROGRAMS, STEPS, K = 7, 4, 32


@tw.jit
def tile(start, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return start + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@tw.jit
def products(a, b, c, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FORM: tl.constexpr):
    own = tl.program_id(0)
    if FORM == "early exit" and own == 2:
        return
    total, other = tl.zeros((M, N), tl.float32), tl.zeros((M, N), tl.float32)
    if FORM == "from memory":
        total = tl.load(tile(c + own * M * N, M, N))
    for _ in range(steps if FORM == "nested" else 1):
        for step in range(steps):
            left = tl.load(tile(a + (own + step) * M * K, M, K))
            right = tl.load(tile(b + step * K * N, K, N))
            if FORM == "scaled":
                total += tl.dot(left, right) * (step + 1)
            elif FORM == "computed operand":
                total = tl.dot(tl.maximum(left, 0.0).to(left.dtype), right, total)
            else:
                total = tl.dot(left, right, total)
            if FORM == "two sums":
                other = tl.dot(left, tl.load(tile(b + (step + 1) * K * N, K, N)), other)
            if FORM == "row sums":
                other += tl.sum(left.to(tl.float32), 1)[:, None]
    tl.store(tile(c + own * M * N, M, N), total - other)


def expected_of(form, a, b, c, steps, own):
    left, right = wide(a[own : own + steps]), wide(b[:steps])
    each = (np.maximum(left, 0) if form == "computed operand" else left) @ right
    total = each.sum(0)
    return {
        "early exit": c if own == 2 else total,
        "from memory": c + total,
        "nested": steps * total,
        "scaled": (each * np.arange(1, steps + 1)[:, None, None]).sum(0),
        "two sums": total - (left @ wide(b[1 : steps + 1])).sum(0),
        "row sums": total - left.sum((0, 2))[:, None],
    }.get(form, total)


def run(form, m=128, n=64, steps=3, **options):
    a, b = whole((PROGRAMS + STEPS, m, K), np.float16), whole((STEPS + 1, K, n), np.float16, seed=1)
    c = whole((PROGRAMS, m, n), np.float32, seed=2)
    expected = [expected_of(form, a, b, c[own].copy(), steps, own) for own in range(PROGRAMS)]
    compiled = products[(PROGRAMS,)](a, b, c, steps, m, n, K, form, target="sim:sm_100", **options)
    np.testing.assert_array_equal(c, expected)
    return compiled


@pytest.mark.parametrize("order", ["grid", "persistent"])
@pytest.mark.parametrize("form", ["plain", "early exit", "nested", "scaled", "two sums", "row sums"])
def test_sums_that_start_at_zero_never_make_the_consumers_wait_for_each_other(form, order):
    compiled = run(form, schedule=f"warp_specialize=yes order={order} blocks_per_sm=1")
    assert compiled.schedule.mma_warp and "tcgen05.st" not in compiled.asm["ptx"]


@pytest.mark.parametrize(("m", "n", "warps", "columns"), [(64, 32, 4, 64), (128, 256, 8, 512), (256, 256, 16, 512)])
def test_a_sum_has_two_slots_where_they_fit(m, n, warps, columns):
    compiled = run("plain", m, n, num_warps=warps, schedule="mma_warp=yes order=persistent")
    assert f"{columns} columns of tensor memory" in [remark.text for remark in compiled.remarks]


def test_blocks_that_share_a_multiprocessor_share_its_tensor_memory():
    compiled = run("plain", 128, 256, num_warps=8, schedule="mma_warp=yes")
    assert compiled.schedule.blocks_per_sm == 1
    with pytest.raises(ScheduleError, match="3 blocks would not fit in tensor memory"):
        run("plain", 128, 256, schedule="mma_warp=yes blocks_per_sm=3")


@pytest.mark.parametrize(
    ("form", "reason"), [("from memory", "a sum starts in their"), ("computed operand", "an operand passes through")]
)
def test_other_products_stay_with_the_consumers_and_say_why(form, reason):
    compiled = run(form, schedule="warp_specialize=yes")
    assert compiled.schedule.mma_warp is False
    assert any(remark.declined and reason in remark.text for remark in compiled.remarks)
    with pytest.raises(ScheduleError, match=reason):
        run(form, schedule="warp_specialize=yes mma_warp=yes")


@pytest.mark.parametrize("form", ["plain", "nested", "two sums"])
def test_a_loop_that_does_not_run_leaves_its_sum_at_zero(form):
    assert run(form, steps=0, schedule="mma_warp=yes order=persistent blocks_per_sm=1").schedule.mma_warp


def test_the_simulator_finds_products_that_overtake_the_consumers(monkeypatch, tmp_path):
    def acquire_sums_at_once(t, op):
        if op.multibuffer.slot_bytes:
            Hopper.lowerings[Acquire](t, op)
        else:
            t.tiles[op.result] = {0: t.scalar(op.cursor) & 1}

    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(Blackwell.lowerings, Acquire, acquire_sums_at_once)
    with pytest.raises(tw.KernelError, match="tensor memory"):
        run("plain", n=32, schedule="mma_warp=yes order=persistent blocks_per_sm=1")


@pytest.mark.parametrize("schedule", ["mma=mma", "warp_specialize=no"])
def test_it_is_refused_without_tcgen05_or_a_producer(schedule):
    with pytest.raises(ScheduleError, match="mma_warp=yes is for products by tcgen05 that a producer feeds"):
        run("plain", schedule=f"mma_warp=yes {schedule}")
    assert run("plain", schedule=f"mma_warp=no {schedule}").schedule.mma_warp is None


def test_it_can_be_switched_off():
    assert "tcgen05.st" in run("plain", schedule="warp_specialize=yes mma_warp=no").asm["ptx"]
