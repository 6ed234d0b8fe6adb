"""Launches that check their bounds are repeated through the native launcher, and still see each call's own arrays."""

import gc
import weakref

import numpy as np
import pytest
from runtime_fixtures import cache_dir, cuda, mock_library, python_launches  # noqa: F401
from runtime_kernels import aligned, fresh

import tilewright as tw
import tilewright.language as tl
from tilewright.checking import checked
from tilewright.errors import KernelError, LaunchError


@tw.jit
def scaled_copy(arrays, n, factor=2.0, BLOCK: tl.constexpr = 16):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(arrays[1] + i, tl.load(arrays[0] + i, mask=i < n) * factor, mask=i < n)


@tw.jit
def fill(out, start, BLOCK: tl.constexpr):
    tl.store(out + start + tl.arange(0, BLOCK), 1.0)


def ones(n):
    return np.ones(n, np.float32)


def test_a_repeated_launch_is_checked_against_its_own_arrays(python_launches):
    kernel = fresh(scaled_copy)

    def launch(x, out):
        kernel[lambda meta: (meta["n"] // meta["BLOCK"],)]((x, out), 64, check_bounds=True)
        return out

    for size in 64, 80, 64:
        assert (launch(ones(size), ones(size))[:64] == 2).all()
    with pytest.raises(KernelError, match=r"store to arrays\[1\]\[63\], where only 0 to 47 exist"):
        launch(ones(64), ones(48))
    with pytest.raises(KernelError, match=r"load of arrays\[0\]\[63\], where only 0 to 47 exist"):
        launch(ones(48), ones(64))
    assert len(python_launches) <= 2  # a fault's report is replaced
    last = weakref.ref(launch(ones(64), ones(64)))
    gc.collect()
    assert last() is None


def test_a_repeated_launch_may_reach_all_of_a_tensors_storage(python_launches):
    torch = pytest.importorskip("torch")
    kernel, whole = fresh(fill), torch.zeros(64)
    for _ in range(3):
        kernel[(1,)](whole[16:32], -16, 16, check_bounds=True)
    with pytest.raises(KernelError, match=r"out\[-32\], where only -16 to 47 exist"):
        kernel[(1,)](whole[16:32], -32, 16, check_bounds=True)
    assert len(python_launches) == 1 and whole.sum() == 16
    with pytest.raises(LaunchError, match="grid"):
        kernel[(1.5,)](whole[16:32], -16, 16, check_bounds=True)


def test_the_driver_gets_the_same_from_a_repeated_launch(cuda, cache_dir, python_launches):
    kernel, out = fresh(fill), cuda.array(aligned(64), stream=0x57)
    with checked(on_device=True) as checker:
        for start in 16, 16, 64:
            kernel[(1,)](out, start, 16)
        cuda.capturing = True
        with pytest.raises(LaunchError, match="no graph can capture"):
            kernel[(1,)](out, 16, 16)
    assert len(python_launches) == 1 and cuda.launches[0] == cuda.launches[1]
    assert checker.launches == 3 and ["out[79]" in fault.message for fault in checker.faults] == [True]


def test_a_tuned_kernel_still_has_every_configuration_checked(python_launches):
    configs = [tw.Config({"BLOCK": 16}), tw.Config({"BLOCK": 32})]
    kernel = tw.autotune(configs, [], do_bench=lambda call, quantiles: [0.0] * 3)(fresh(fill))
    with checked(on_device=True) as checker:
        tuner_hook, tw.runtime.hooks.autotuner_hook = tw.runtime.hooks.autotuner_hook, None
        for _ in range(3):
            kernel[(1,)](ones(64), 16)
        tw.runtime.hooks.autotuner_hook = tuner_hook
        assert kernel.best_config is configs[0]
        kernel[(1,)](ones(64), 48)
    assert ["out[79]" in fault.message for fault in checker.faults] == [True]
