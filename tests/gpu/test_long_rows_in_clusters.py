"""A cluster of blocks holds a row that is too long for one, and gives what one block would."""

import numpy as np
import pytest
from support.arrays import blank, each, normal, same, whole

import tilewright as tw
import tilewright.language as tl
from tilewright import aot
from tilewright.errors import ScheduleError


@tw.jit
def softmax(x, out, tops, n, BLOCK: tl.constexpr):
    row, j = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0), tl.arange(0, BLOCK)
    logits = tl.load(x + row * n + j, mask=j < n, other=-float("inf")).to(tl.float32)
    top, at = tl.max(logits, 0, return_indices=True)
    weights = tl.exp(logits - top)
    tl.store(out + row * n + j, weights / tl.sum(weights), mask=j < n)
    tl.store(tops + row, at)


def check_softmax(launch, n, block, **options):
    x, out, tops = normal((4, n)), blank((4, n), np.float32), blank(4, np.int32)
    x[1, [n // 3, n - 1]] = 9  # the first of two wins, although another block has the second
    compiled = launch(softmax, (2, 2), x, out, tops, n, block, **options)
    weights = np.exp(x - x.max(1, keepdims=True))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True), rtol=1e-4)
    same(tops, x.argmax(1))
    return compiled


@each("blocks", [2, 4, 8])
@each("n", [1024, 1001, 130])
def test_a_row_is_shared_out(hopper, blocks, n):
    assert check_softmax(hopper, n, 1024, schedule=f"cluster={blocks} warps=2").schedule.cluster == blocks


def test_a_long_aligned_row_gets_a_cluster_unasked(hopper):
    assert check_softmax(hopper, 50304, 65536).schedule.cluster == 8


@tw.jit
def centre_in_place(x, totals, skipped, BLOCK: tl.constexpr):
    if tl.load(skipped + tl.program_id(0)):
        return
    cells = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = tl.load(cells)
    tl.store(cells, row - tl.min(row, 1)[:, None])
    tl.store(totals + tl.program_id(0) + tl.arange(0, 1), tl.sum(row, 1).to(row.dtype))


@each("dtype", [np.int8, np.float16, np.int64, np.float64])
def test_any_type_crosses_the_cluster_and_programs_may_leave_early(hopper, dtype):
    x, totals = whole((3, 512), dtype), blank(3, dtype)
    before = x.copy()
    hopper(centre_in_place, 3, x, totals, np.array([0, 1, 0], np.int32), 512, schedule="cluster=4")
    same(x[::2], (before - before.min(1, keepdims=True))[::2])
    same(x[1], before[1])
    same(totals, [before[0].sum(), -99, before[2].sum()])


@tw.jit
def unshareable(x, out, HOW: tl.constexpr):
    j = tl.arange(0, 1024)
    row = tl.load(x + j)
    if HOW == "scan":
        tl.store(out + j, tl.cumsum(row))
    elif HOW == "shift":
        tl.store(x + j + 4, row)
    elif HOW == "pivot":
        tl.store(x + j, row - tl.load(x + 5))
    else:
        tl.atomic_add(out, tl.sum(row))


@each(
    "how,reason",
    [
        ("scan", "the scan needs all of it"),
        ("shift", "might overwrite what another uses"),
        ("pivot", "might overwrite what another uses"),
        ("atomic", "each block would repeat the atomic"),
    ],
)
def test_what_blocks_cannot_do_apart_is_refused(how, reason):
    x, out = np.zeros(2048, np.float32), np.zeros(1024, np.float32)
    with pytest.raises(ScheduleError, match=reason):
        unshareable[(1,)](x, out, how, target="sim:sm_90", schedule="cluster=4")


def test_a_bundle_has_one_block_for_each_program():
    signature = "*bf16:16, *bf16:16, *i32, i32:16, 65536"
    assert {kernel.binary.cluster for kernel in aot.build(softmax, signature, "sm_90", disjoint=True).kernels} == {1}
    with pytest.raises(aot.BuildError, match="a cluster cannot share a row"):
        aot.build(softmax, signature, "sm_90", disjoint=True, schedule="cluster=8")
