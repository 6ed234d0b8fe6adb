"""Calibration on warp-specialised kernels of a kind that was checked, and tuned, on an H100."""

import math
import pathlib

import ml_dtypes
import numpy as np
import pytest
from mutation import single_deletions, verdict
from ptx_harness import attention_reference, normal, relative_error, run, tensor_map

TOLERANCE = 3e-3  # bfloat16 results


def gemm_error(ptx, seed=0):
    """Ragged edges, more tiles than blocks and more steps than stages."""
    multicast = "multicast::cluster" in ptx
    m, n, k = 136, 200, 264
    a, out = normal(ml_dtypes.bfloat16, m, k), np.zeros((m, n), ml_dtypes.bfloat16)
    b = normal(ml_dtypes.bfloat16, *((k, n) if multicast else (n, k)), seed=1)
    maps = tensor_map(a, (64, 128), 128), tensor_map(b, (64, 32), 128), tensor_map(out, (64, 16), 128)
    run(ptx, "gemm", (2,), 384, 114736 if multicast else 90160, *maps, a, b, out, m, n, k, seed=seed)
    return relative_error(out, a.astype(float) @ (b if multicast else b.T).astype(float))


def attention_error(ptx, seed=0):
    q, k, v, out = arrays = [normal(ml_dtypes.bfloat16, 1, 264, 64, seed=seed) for seed in range(4)]
    maps = [tensor_map(array, (64, rows, 1), 128) for array, rows in zip(arrays, (128, 64, 64, 16), strict=True)]
    scalars = np.zeros(1, np.int32), 1, 264, math.log2(math.e) / 8
    run(ptx, "attention", (2,), 384, 65792, *maps, *scalars, arrays=arrays, seed=seed)
    return relative_error(out, attention_reference(q, k, v, causal=True))


KERNELS = {"gemm_multicast": gemm_error, "gemm_cp_async": gemm_error, "attention": attention_error}


def read(name):
    return (pathlib.Path(__file__).parent / "hopper" / f"{name}.ptx").read_text()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", KERNELS)
def test_right_in_any_interleaving(name, seed):
    assert KERNELS[name](read(name), seed) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "opcode", "kinds"),
    [
        ("gemm_multicast", "barrier.cluster.wait", "race race"),
        ("gemm_multicast", "mbarrier.try_wait", "illegal missing-wait"),
        ("gemm_multicast", "mbarrier.arrive", "deadlock deadlock deadlock"),
        ("gemm_multicast", "fence.proxy.async", "missing-fence missing-fence"),
        ("gemm_multicast", "wgmma.fence", "missing-fence"),
        ("gemm_multicast", "wgmma.wait_group", "missing-wait missing-wait"),
        ("gemm_multicast", "cp.async.bulk.wait_group", "missing-wait missing-wait missing-wait"),
        ("gemm_multicast", "setmaxnreg.dec", "deadlock"),
        ("gemm_cp_async", "bar.sync", "race"),
        ("gemm_cp_async", "bar.warp.sync", "harmless race"),  # stmatrix itself waits for the whole warp
        ("gemm_cp_async", "mbarrier.try_wait", "missing-wait missing-wait"),
        ("attention", "bar.sync", "race harmless harmless"),  # taking turns is only for speed
        ("attention", "bar.arrive", "deadlock deadlock deadlock"),
        ("attention", "wgmma.wait_group", "missing-wait " * 6),
    ],
)
def test_each_deletion_is_reported_or_harmless(name, opcode, kinds):
    reports = [verdict(ptx, KERNELS[name], TOLERANCE) for ptx in single_deletions(read(name), opcode)]
    assert [report.kind if report else "harmless" for report in reports] == kinds.split()
