"""Calibration of the block-scaled instructions: Triton's PTX for `dot_scaled` must give exact answers."""

import numpy as np
import pytest
from mutation import assert_caught
from support.microscaling import in_tiles_of_512, microscaled
from triton_launcher import compile_with_triton, triton

from tilewright.simulator import SimulationError

tl = triton.language


@triton.jit
def scales_of(pointer, step, STEPS: tl.constexpr, ROWS: tl.constexpr, COUNT: tl.constexpr, TILED: tl.constexpr):
    if TILED:
        DOWN: tl.constexpr = ROWS // 128
        ALONG: tl.constexpr = COUNT // 4
        tiles = tl.make_tensor_descriptor(
            pointer,
            [1, DOWN, STEPS * ALONG, 2, 256],
            [STEPS * ROWS * COUNT, STEPS * ALONG * 512, 512, 256, 1],
            [1, DOWN, ALONG, 2, 256],
        )
        scales = tiles.load([0, 0, step * ALONG, 0, 0]).reshape(DOWN, ALONG, 32, 4, 4)
        scales = scales.trans(0, 3, 2, 1, 4).reshape(ROWS, COUNT)
    else:
        scales = tl.load(pointer + (tl.arange(0, ROWS)[:, None] * STEPS + step) * COUNT + tl.arange(0, COUNT)[None, :])
    return scales


@triton.jit
def scaled_sum(
    a,
    a_scales,
    b,
    b_scales,
    c,
    A: tl.constexpr,
    B: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    TILED: tl.constexpr,
):
    KA: tl.constexpr = K // 2 if A == "e2m1" else K
    KB: tl.constexpr = K // 2 if B == "e2m1" else K
    m, n, total = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.zeros((M, N), tl.float32)
    for step in range(3):
        left = tl.load(a + (m * 3 + step) * KA + tl.arange(0, KA)[None, :])
        right = tl.load(b + (n * 3 + step) * KB + tl.arange(0, KB)[:, None])
        left_scales = scales_of(a_scales, step, 3, M, K // BLOCK, TILED)
        right_scales = scales_of(b_scales, step, 3, N, K // BLOCK, TILED)
        total = tl.dot_scaled(left, left_scales, A, right, right_scales, B, total)
    tl.store(c + m * N + n, total)


def product(architecture, formats, shape, block=32, tiled=False):
    """Returns Triton's PTX, and a function that runs some PTX in its place and gives the largest error."""
    m, n, k = shape
    a, b = microscaled(m, 3 * k, formats[0], block), microscaled(n, 3 * k, formats[1], block, seed=1)
    order, c = in_tiles_of_512 if tiled else np.asarray, np.zeros((m, n), np.float32)
    arguments = a.codes, order(a.scales), b.codes, order(b.scales), c
    constants = dict(zip(scaled_sum.arg_names[5:], (*formats, *shape, block, tiled), strict=True))
    kernel = compile_with_triton(scaled_sum, architecture, *arguments, **constants, num_stages=2)

    def error(ptx=None, seed=0):
        c[:] = 0
        kernel((1,), *arguments, ptx=ptx, seed=seed)
        return np.abs(c - a.values @ b.values.T).max()

    return kernel.ptx, error


@pytest.mark.parametrize(
    ("architecture", "formats", "shape", "block", "instruction"),
    [
        (100, ("e4m3", "e5m2"), (128, 16, 32), 32, "mxf8f6f4.block_scale.scale_vec::1X"),
        (100, ("e5m2", "e2m1"), (256, 64, 256), 32, "mxf8f6f4.block_scale.scale_vec::1X"),
        (100, ("e2m1", "e2m1"), (128, 256, 128), 32, "mxf4.block_scale.scale_vec::2X"),
        (100, ("e2m1", "e2m1"), (128, 32, 128), 16, "mxf4nvf4.block_scale.scale_vec::4X"),
        (120, ("e4m3", "e5m2"), (32, 16, 64), 32, "mxf8f6f4.block_scale.scale_vec::1X"),
        (120, ("e2m1", "e2m1"), (32, 16, 128), 32, "mxf4nvf4.block_scale.scale_vec::2X"),
        (120, ("e2m1", "e2m1"), (16, 32, 128), 16, "mxf4nvf4.block_scale.scale_vec::4X"),
    ],
)
def test_formats_and_shapes(architecture, formats, shape, block, instruction):
    ptx, error = product(architecture, formats, shape, block)
    assert instruction in ptx
    assert error() == 0


def test_scales_that_are_copied_from_shared_memory():
    ptx, error = product(100, ("e2m1", "e4m3"), (128, 128, 128), tiled=True)
    assert "tcgen05.cp" in ptx
    assert error(seed=0) == error(seed=1) == 0
    assert_caught(ptx, error, 1e-9, "mbarrier.try_wait")


@pytest.mark.parametrize(
    ("architecture", "right", "wrong", "complaint"),
    [
        (100, "scale_vec::4X", "scale_vec::2X", "cannot take 2 scales of type ue4m3"),
        (100, "mxf4nvf4", "mxf4", "takes .scale_vec::2X"),
        (120, "{ 0, 0 }", "{ 2, 0 }", "from byte 2"),
        (120, "{ 0, 0 }", "{ 0, 2 }", "scales of A"),
        (120, "sm_120a", "sm_100a", "no block-scaled mma"),
    ],
)
def test_scaling_that_the_manual_forbids(architecture, right, wrong, complaint):
    ptx, error = product(architecture, ("e2m1", "e2m1"), (128 if architecture == 100 else 16, 32, 128), 16)
    with pytest.raises(SimulationError, match=complaint):
        error(ptx.replace(right, wrong))
