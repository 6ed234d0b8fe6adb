"""Calibration: Triton's PTX is known to work on real cards, so it must give right answers and raise no alarm."""

import math

import ml_dtypes
import numpy as np
import pytest
from mutation import assert_caught
from ptx_harness import attention_reference, normal, relative_error
from support.yardstick import yardstick
from triton_launcher import compile_with_triton, triton

from tilewright.simulator import SimulationError

tl = triton.language
libdevice = pytest.importorskip("triton.language.extra.libdevice")


def matmul(architecture, dtype=np.float16, result=np.float32, transposed=False, shape=(80, 96, 288), **options):
    """Returns Triton's PTX, and a function that runs some PTX in its place and gives the error."""
    m, n, k = shape
    a = (8 * normal(float, m, k)).astype(dtype)
    b = (8 * normal(float, n, k, seed=1)).astype(dtype)
    b, c = b.T if transposed else b.T.copy(), np.zeros((m, n), result)
    arguments = (a, b, c, m, n, k, k, 1, *((1, k) if transposed else (n, 1)), n, 1)
    options = {"TM": 64, "TN": 64, "TK": 64, "num_warps": 4, "num_stages": 3, **options}
    kernel = compile_with_triton(
        options.pop("kernel", None) or yardstick("triton").matmul, architecture, *arguments, **options
    )

    def error(ptx=None, seed=0):
        c[:] = 0
        kernel((-(-m // options["TM"]) * -(-n // options["TN"]),), *arguments, ptx=ptx, seed=seed)
        return relative_error(c, a.astype(float) @ b.astype(float))

    return kernel.ptx, error


def attention(architecture):
    q, k, v, out = (normal(np.float16, 1, 256, 64, seed=seed) for seed in range(4))
    arguments = (q, k, v, out, 256, math.log2(math.e) / 8)
    options = {"D": 64, "CAUSAL": True, "TM": 64, "TN": 32, "num_warps": 4, "num_stages": 2}
    kernel = compile_with_triton(yardstick("triton").attention, architecture, *arguments, **options)

    def error(ptx=None, seed=0):
        out[:] = 0
        kernel((4, 1), *arguments, ptx=ptx, seed=seed)
        return relative_error(out, attention_reference(q, k, v, causal=True))

    return kernel.ptx, error


def softmax(architecture):
    x, out = normal(np.float32, 3, 781), np.zeros((3, 781), np.float32)
    kernel = compile_with_triton(yardstick("triton").softmax, architecture, x, out, 781, BLOCK=1024)

    def error(ptx=None, seed=0):
        out[:] = 0
        kernel((3,), x, out, 781, ptx=ptx, seed=seed)
        return relative_error(out, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True))

    return kernel.ptx, error


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize(("build", "tolerance"), [(matmul, 1e-6), (attention, 1e-3), (softmax, 1e-6)])
def test_yardstick_kernel_is_right_and_needs_its_synchronisation(build, tolerance, architecture):
    ptx, error = build(architecture)
    assert error(seed=0) < tolerance
    assert error(seed=1) < tolerance
    assert_caught(ptx, error, tolerance, *_NEEDED[build.__name__, architecture], source=".py")


_NEEDED = {
    ("matmul", 80): ["bar.sync", "cp.async.wait_group", "cp.async.commit_group"],
    ("matmul", 90): ["bar.sync", "cp.async.wait_group", "wgmma.wait_group", "wgmma.fence", "wgmma.commit_group"],
    ("matmul", 100): ["bar.sync", "cp.async.wait_group", "mbarrier.try_wait", "tcgen05.wait::st", "tcgen05.commit"],
    ("attention", 80): ["bar.sync", "cp.async.wait_group"],
    ("attention", 90): ["bar.sync", "cp.async.wait_group", "wgmma.wait_group", "fence.proxy.async"],
    ("attention", 100): ["bar.sync", "mbarrier.try_wait", "tcgen05.wait::ld", "fence.proxy.async"],
    **{("softmax", architecture): ["bar.sync"] for architecture in (80, 90, 100)},
}


@triton.jit
def one_dot(a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, c_n, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):
    m, n, k = tl.arange(0, TM)[:, None], tl.arange(0, TN)[None, :], tl.arange(0, TK)
    left, right = tl.load(a + m * a_m + k[None, :] * a_k), tl.load(b + k[:, None] * b_k + n * b_n)
    tl.store(c + m * c_m + n * c_n, tl.dot(left, right, out_dtype=c.dtype.element_ty))


@pytest.mark.parametrize(
    ("architecture", "dtype", "result", "shape", "transposed", "instruction", "tolerance"),
    [
        (80, ml_dtypes.bfloat16, "f4", (32, 16, 32), False, "m16n8k16.row.col.f32.bf16", 1e-6),
        (80, "f2", "f2", (32, 16, 32), True, "m16n8k16.row.col.f16.f16", 1e-3),
        (80, "f4", "f4", (32, 16, 32), False, "m16n8k8.row.col.f32.tf32", 2e-3),
        (80, "i1", "i4", (32, 16, 64), True, "m16n8k32.row.col.satfinite.s32.s8", 1e-12),
        (80, "f8", "f8", (32, 16, 32), False, "m8n8k4.row.col.f64", 1e-14),
        (89, ml_dtypes.float8_e4m3fn, "f4", (32, 16, 64), True, "m16n8k32.row.col.f32.e4m3", 1e-6),
        (90, ml_dtypes.bfloat16, "f4", (64, 16, 16), False, "m64n16k16.f32.bf16", 1e-6),
        (90, "f2", "f2", (64, 32, 32), False, "m64n32k16.f16.f16", 1e-3),
        (90, "f4", "f4", (64, 32, 16), True, "m64n32k8.f32.tf32", 2e-3),
        (90, "i1", "i4", (64, 32, 64), True, "m64n32k32.s32.s8", 1e-12),
        (90, ml_dtypes.float8_e5m2, "f4", (64, 32, 128), True, "m64n32k32.f32.e5m2", 1e-6),
        (100, "f2", "f2", (128, 32, 32), False, "kind::f16", 1e-3),
        (100, "f4", "f4", (128, 32, 32), True, "kind::tf32", 2e-3),
        (100, ml_dtypes.float8_e4m3fn, "f4", (64, 64, 64), False, "kind::f8f6f4", 1e-6),
    ],
)
def test_tensor_core_types(architecture, dtype, result, shape, transposed, instruction, tolerance):
    tiles = dict(zip(("TM", "TN", "TK"), shape, strict=True))
    ptx, error = matmul(architecture, dtype, result, transposed, shape, kernel=one_dot, **tiles)
    assert instruction in ptx
    assert error() < tolerance


@triton.jit
def with_descriptors(
    a,
    b,
    c,
    M,
    N,
    K,
    a_m,
    a_k,
    b_k,
    b_n,
    c_m,
    c_n,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
    SPECIALISE: tl.constexpr,
):
    left = tl.make_tensor_descriptor(a, [M, K], [a_m, 1], [TM, TK])
    right = tl.make_tensor_descriptor(b, [K, N], [b_k, 1], [TK, TN])
    out = tl.make_tensor_descriptor(c, [M, N], [c_m, 1], [TM, TN])
    m, n = tl.program_id(0) // tl.cdiv(N, TN) * TM, tl.program_id(0) % tl.cdiv(N, TN) * TN
    total = tl.zeros((TM, TN), tl.float32)
    for k in tl.range(0, K, TK, warp_specialize=SPECIALISE):
        total = tl.dot(left.load([m, k]), right.load([k, n]), total)
    out.store([m, n], total)


@pytest.mark.parametrize(("architecture", "specialise", "cluster"), [(90, False, 2), (100, True, 1)])
def test_tensor_maps_built_on_the_device(architecture, specialise, cluster):
    ptx, error = matmul(architecture, kernel=with_descriptors, SPECIALISE=specialise, num_ctas=cluster, TM=128)
    assert "tensormap.replace" in ptx
    assert ("setmaxnreg" in ptx) == specialise
    assert error(seed=0) < 1e-6
    assert error(seed=1) < 1e-6


@triton.jit
def collectives(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    values = tl.load(x + i)
    tl.store(out + i, tl.cumsum(values, 0))
    tl.store(out + N + i, tl.sort(values))
    tl.store(out + 2 * N + i, tl.reshape(tl.trans(tl.reshape(values, (16, N // 16))), (N,)) + tl.argmax(values, 0))
    tl.store(out + 3 * N + tl.arange(0, 32), tl.histogram(values, 32))
    tl.atomic_add(out + 4 * N + values, i)


def test_scans_sorts_histograms_and_atomics():
    x, out = np.random.default_rng(0).integers(0, 32, 256, np.int32), np.zeros((5, 256), np.int32)
    compile_with_triton(collectives, 90, x, out, N=256)((1,), x, out)
    expected = [x.cumsum(), np.sort(x), x.reshape(16, 16).T.ravel() + x.argmax()]
    expected += [np.bincount(x, weights, 256) for weights in (None, np.arange(256))]
    np.testing.assert_array_equal(out, expected)


@triton.jit
def functions(x, out):
    i = tl.arange(0, 128)
    values = tl.load(x + i)
    tl.store(out + i, libdevice.sin(values))
    tl.store(out + 128 + i, libdevice.log(values))
    tl.store(out + 256 + i, libdevice.erf(values))
    tl.store(out + 384 + i, libdevice.pow(values, values * 0 + 1.5))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_libdevice_is_accurate_to_a_few_ulps(dtype):
    """Its huge arguments go through tables, local memory, calls, carries and directed rounding."""
    x, out = np.geomspace(1e-10, 1e20, 128).astype(dtype), np.zeros((4, 128), dtype)
    compile_with_triton(functions, 80, x, out)((1,), x, out)
    expected = [
        [function(value) for value in x.tolist()] for function in (math.sin, math.log, math.erf, lambda v: v**1.5)
    ]
    np.testing.assert_allclose(out, expected, rtol=4 * np.finfo(dtype).eps)


@triton.jit
def take_turns(turn, order):
    while tl.atomic_cas(turn, tl.program_id(0), -1) != tl.program_id(0):
        pass
    tl.store(order, tl.load(order) * 10 + tl.program_id(0))
    tl.device_print("done", tl.program_id(0))
    tl.device_assert(tl.program_id(0) < 4, "too many programs")
    tl.atomic_xchg(turn, tl.program_id(0) - 1)


def test_locks_printing_and_assertions(capsys):
    turn, order = np.array([3], np.int32), np.zeros(1, np.int32)
    kernel = compile_with_triton(take_turns, 90, turn, order, num_warps=1, debug=True)
    kernel((4,), turn, order)
    assert order[0] == 3210
    assert "pid (2, 0, 0) idx () done: 2\n" in capsys.readouterr().out
    with pytest.raises(SimulationError, match="spinning") as caught:
        kernel((4,), turn, order)
    assert caught.value.kind == "deadlock"
    with pytest.raises(SimulationError, match="too many programs"):
        kernel((5,), np.array([4], np.int32), order)


gluon = pytest.importorskip("triton.experimental.gluon")
gl = gluon.language
blackwell = gl.nvidia.blackwell


@gluon.jit
def through_tensor_memory(x, out, SHAPE: gl.constexpr):
    layout: gl.constexpr = blackwell.TensorMemoryLayout((128, 32), col_stride=1)
    plain: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float32, (128, 32), layout, 4)
    other: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float32, (128, 32), layout, 4, instr_variant=SHAPE)
    at = gl.arange(0, 128, gl.SliceLayout(1, plain))[:, None] * 32 + gl.arange(0, 32, gl.SliceLayout(0, plain))[None, :]
    memory = blackwell.allocate_tensor_memory(gl.float32, (128, 32), layout, gl.load(x + at))
    gl.store(out + at, gl.convert_layout(memory.load(other), plain))


@pytest.mark.parametrize("shape", ["16x64b", "16x128b", "16x256b"])
def test_shapes_of_tensor_memory_loads(shape):
    x, out = normal(np.float32, 128, 32), np.zeros((128, 32), np.float32)
    kernel = compile_with_triton(through_tensor_memory, 100, x, out, SHAPE=shape)
    assert f"tcgen05.ld.sync.aligned.{shape}" in kernel.ptx
    kernel((1,), x, out)
    np.testing.assert_array_equal(out, x)
