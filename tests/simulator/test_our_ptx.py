"""Our own kernels need the barriers, waits and fences that the compiler gives them, and the simulator shows it."""

import functools
import math
import re

import numpy as np
import pytest
from mutation import assert_caught
from ptx_harness import attention_reference, normal, relative_error
from support.yardstick import yardstick

from tilewright import Schedule, simulator
from tilewright.errors import KernelError


def matmul(**options):
    m, n, k = 136, 192, 328
    a, b, c = normal(np.float16, m, k), normal(np.float16, k, n), np.zeros((m, n), np.float16)
    yardstick().matmul[(4,)](a, b, c, m, n, k, k, 1, n, 1, n, 1, 128, 128, 64, num_warps=8, num_stages=3, **options)
    return relative_error(c, a.astype(float) @ b.astype(float))


def matmul_by_consumers(schedule, **options):
    return matmul(schedule=schedule | Schedule(mma_warp=False), **options)


def attention(**options):
    q, k, v, out = (normal(np.float16, 1, 384, 64, seed=seed) for seed in range(4))
    scale = math.log2(math.e) / 8
    yardstick().attention[(3, 1)](q, k, v, out, 384, scale, 64, True, 128, 64, num_warps=8, num_stages=2, **options)
    return relative_error(out, attention_reference(q, k, v, causal=True))


def softmax(**options):
    x, out = normal(np.float32, 3, 4000), np.zeros((3, 4000), np.float32)
    yardstick().softmax[(3,)](x, out, 4000, BLOCK=4096, **options)
    return relative_error(out, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True))


def intercept(monkeypatch, launch):
    """Returns the PTX of a launch, and a function that repeats it with other PTX and gives the error."""
    run_ptx, seen = simulator.run_ptx, []

    def error(replacement=None, seed=0):
        def run(ptx, *arguments, **options):
            seen.append(ptx)
            run_ptx(replacement or ptx, *arguments, **options | {"seed": seed, "global_races": True})

        monkeypatch.setattr(simulator, "run_ptx", run)
        try:
            return launch()
        except KernelError as report:
            raise report.__cause__ from None

    assert error() < 1e-3
    assert error(seed=1) < 1e-3
    return seen[0], error


_CP_ASYNC = ["bar.sync", "cp.async.wait_group"]
_HOPPER = ["mbarrier.try_wait", "mbarrier.arrive", "wgmma.fence", "wgmma.wait_group"]

_BLACKWELL = ["bar.sync", "mbarrier.try_wait", "tcgen05.commit", "tcgen05.wait::ld"]
_BLACKWELL += ["tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync"]


@pytest.mark.parametrize(
    ("launch", "target", "needed"),
    [
        (matmul, "sm_80", _CP_ASYNC),
        (matmul, "sm_90", [*_HOPPER, "barrier.cluster.wait", "fence.proxy.async", "cp.async.bulk.wait_group"]),
        (matmul, "sm_100", _BLACKWELL),
        (matmul_by_consumers, "sm_100", [*_BLACKWELL, "tcgen05.wait::st"]),
        (attention, "sm_100", [*_BLACKWELL, "tcgen05.wait::st"]),
        (attention, "sm_80", _CP_ASYNC),
        (attention, "sm_90", [*_HOPPER, "bar.sync"]),
        (softmax, "sm_80", ["bar.sync"]),
        (softmax, "sm_90", ["bar.sync"]),
    ],
)
def test_deleting_synchronisation_is_caught(monkeypatch, launch, target, needed):
    schedule = None if launch is softmax else Schedule(warp_specialize=target != "sm_80")
    ptx, error = intercept(monkeypatch, functools.partial(launch, target=f"sim:{target}", schedule=schedule))
    assert_caught(ptx, error, 1e-3, *needed, source="kernels.py")


def test_warps_of_one_warpgroup_that_ask_for_different_registers_are_caught(monkeypatch):
    ptx, error = intercept(monkeypatch, functools.partial(matmul, target="sim:sm_90", schedule="warp_specialize=yes"))
    asking = re.search(r"setmaxnreg\.inc\S* (\d+);", ptx)
    fewer = asking[0].replace(asking[1], str(int(asking[1]) - 8))
    first_warp = "{ .reg .pred first; .reg .b32 t; mov.u32 t, %tid.x; setp.lt.u32 first, t, 32;"
    with pytest.raises(simulator.SimulationError, match="the warps of one warpgroup ask for"):
        error(ptx.replace(asking[0], f"{first_warp} @first {fewer} @!first {asking[0]} }}"))
