"""Products of bf16 and of bytes by AMX, AVX-512 bf16 and VNNI: on their references, and on this processor if it can."""

import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest
from reference_instructions import Processor
from support.arrays import bfloat16, blank, each, normal, same, whole

import tilewright as tw
import tilewright.language as tl
from tilewright.ir.parser import parse
from tilewright.targets.binary import Options
from tilewright.targets.cpu import compiler, machine

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the rest of the code is x86's")
REAL = [name for name in ("amx", "avx512bf16") if name in machine.usable_choices()]


@pytest.fixture(params=["reference amx", "reference avx512bf16", *REAL])
def run(request, monkeypatch):
    """`run.counts` tells how often each reference ran, and is None on the real instructions."""
    processor, isa, fresh = Processor(), request.param.split()[-1], {}
    if request.param in REAL:
        monkeypatch.setenv("TILEWRIGHT_CPU_ISA", isa)
    else:
        processor.install(isa, monkeypatch)

    def run(kernel, grid, *args):
        compiled = fresh.setdefault(kernel, tw.jit(kernel.fn))[grid](*args, target="cpu")
        assert not processor.faults and not processor.registers
        assert any(re.search("by (AMX|VNNI|AVX-512 bf16)", remark.text) for remark in compiled.remarks)

    run.counts = None if request.param in REAL else processor.counts
    return run


@tw.jit
def matmul(a, b, out, m, n, k, a_m, a_k, b_k, b_n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.load(out + i * n + j, (i < m) & (j < n))
    a += i * a_m + tl.arange(0, K)[None, :] * a_k
    for done in range(0, k, K):
        inner = done + tl.arange(0, K)
        left = tl.load(a, (i < m) & (inner[None, :] < k), 0)
        total = tl.dot(left, tl.load(b + inner[:, None] * b_k + j * b_n, (inner[:, None] < k) & (j < n), 0), total)
        a += K * a_k
    tl.store(out + i * n + j, total, (i < m) & (j < n))


def multiply(run, a, b, start, tile):
    out, strides = start.copy(), [stride // a.itemsize for stride in (*a.strides, *b.strides)]
    run(matmul, (tw.cdiv(len(a), tile[0]),), a, b, out, *out.shape, len(b), *strides, *tile)
    return out


def extreme(shape, dtype, seed):
    if dtype is bfloat16:
        return whole(shape, dtype, -99, 99, seed)
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).choice([info.min, info.max, 1, 77], shape).astype(dtype)


@each(
    "dtype, orders, tile",
    [
        (bfloat16, "CC", (32, 64, 64)),
        (bfloat16, "FF", (16, 48, 48)),
        (np.int8, "CC", (32, 64, 128)),
        (np.int8, "FF", (32, 16, 16)),
        (np.uint8, "CF", (48, 32, 32)),
    ],
)
def test_ragged_products_are_exact_in_every_order_of_memory(run, dtype, orders, tile):
    m, n, k = tile[0] + 3, tile[1] - 5, tile[2] + 5
    a, b = (np.asarray(extreme(s, dtype, at), order=orders[at]) for at, s in enumerate([(m, k), (k, n)]))
    start = whole((m, n), np.float32) if dtype is bfloat16 else np.full((m, n), 2**31 - 5, np.int32)
    same(multiply(run, a, b, start, tile), start + a.astype(np.int64) @ b.astype(np.int64))
    assert run.counts is None or any("dp" in name for name in run.counts)


def test_tiny_numbers_are_kept_and_change_no_other_row(run):
    tile, zeros = (16, 16, 64), np.zeros((16, 16), np.float32)
    a, b = normal((16, 64), bfloat16), normal((64, 16), bfloat16, seed=1)
    usual = multiply(run, a, b, zeros, tile)
    np.testing.assert_allclose(usual, a.astype(float) @ b.astype(float), atol=1e-5)
    a[5, 9] = 2.0**-130
    same(np.delete(multiply(run, a, b, zeros, tile), 5, 0), np.delete(usual, 5, 0))

    x, y = whole((16, 64), float), whole((64, 16), float, seed=1)
    for a_power, b_power in (-130, 100), (100, -130), (-70, -70):  # a subnormal operand, and subnormal products
        got = multiply(run, (x * 2.0**a_power).astype(bfloat16), (y * 2.0**b_power).astype(bfloat16), zeros, tile)
        same(got, x @ y * 2.0 ** (a_power + b_power))
    same(multiply(run, a * bfloat16(0), y.astype(bfloat16), zeros + 2.0**-140, tile), zeros + 2.0**-140)

    a, b = blank((16, 64), bfloat16, 0), blank((64, 16), bfloat16, 0)  # normal products whose sum is not
    a[0, [0, 2]], b[[0, 2], 0] = np.array([129, -130]) * 2.0**-64, np.array([129, 128]) * 2.0**-63
    assert multiply(run, a, b, zeros, tile)[0, 0] == 2.0**-127

    a, b = x.astype(bfloat16), y.astype(bfloat16)
    a[1, 2], a[3, 4], b[7, 8] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        same(multiply(run, a, b, zeros, tile), (a.astype(float)[:, :, None] * b.astype(float)).sum(1))


@tw.jit
def chained(q, k, out, STEPS: tl.constexpr):
    at = tl.arange(0, 2)[:, None, None] * 512 + tl.arange(0, 16)[:, None] * 32 + tl.arange(0, 32)
    queries, total = tl.load(q + at), tl.zeros((2, 16, 32), tl.float32)
    for step in range(STEPS):
        keys = tl.load(k + step * 1024 + at)
        total = tl.dot(tl.dot(queries, tl.permute(keys, 0, 2, 1)).to(tl.bfloat16), keys, 2 * total)
    tl.store(out + at, total)


def test_batches_and_operands_that_are_computed_or_packed_once(run):
    q, k, out = whole((2, 16, 32), float, -1, 1), whole((2, 2, 16, 32), float, seed=1), blank((2, 16, 32), np.float32)
    run(chained, (1,), q.astype(bfloat16), k.astype(bfloat16), out, 2)
    first, second = q @ k.swapaxes(2, 3) @ k
    same(out, 2 * first + second)


@each("dtype", [bfloat16, np.int8])
def test_where_amx_is_refused_the_same_code_gives_the_same_bits(dtype):
    a, b = (normal(shape) * 20 for shape in [(32, 64), (64, 32)])
    start, results = np.zeros((32, 32), np.float32 if dtype is bfloat16 else np.int32), []
    for is_permitted in True, False:
        processor, kernel = Processor(is_permitted), tw.jit(matmul.fn)
        with pytest.MonkeyPatch.context() as patch:
            processor.install("amx", patch)

            def run(_, grid, *args, kernel=kernel):
                kernel[grid](*args, target="cpu")

            results.append(multiply(run, a.astype(dtype), b.astype(dtype), start, (32, 32, 32)))
        assert not processor.faults and processor.counts["syscall"] == 1
        assert processor.counts["ldtilecfg"] == 2 * is_permitted
    same(*results)


SMALL_SIGNAL_STACK = """
import ctypes
import test_cpu_narrow_dots as t

libc, stack, allowed = ctypes.CDLL(None), ctypes.create_string_buffer(8192), ctypes.c_uint64()
assert libc.sigaltstack((ctypes.c_uint64 * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
for dtype, sums in (t.bfloat16, "f4"), (t.np.int8, "i4"):
    x = t.whole((64, 64), dtype)
    got = t.multiply(lambda kernel, grid, *args: kernel[grid](*args), x, x, t.blank((64, 64), sums, 0), (32, 64, 64))
    t.same(got, x.astype(float) @ x.astype(float))
assert libc.syscall(158, 0x1022, ctypes.byref(allowed)) == 0 and not allowed.value >> 18 & 1  # ARCH_GET_XCOMP_PERM
"""


@pytest.mark.skipif(not machine.current().has_amx, reason="needs AMX")
def test_a_process_that_linux_denies_amx_still_multiplies():
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", SMALL_SIGNAL_STACK], env=variables, check=True)


@each(
    "dtype, isa, system, instruction",
    [
        (bfloat16, "amx", "unknown-linux-gnu", r"tdpbf16ps\s+%tmm7, %tmm5, %tmm3"),
        (np.int8, "amx", "unknown-linux-gnu", r"tdpbssd\s+%tmm7, %tmm5, %tmm3"),
        (bfloat16, "amx", "pc-windows-msvc", r"vdpbf16ps\s.*zmm"),
        (np.int8, "avx512vnni", "unknown-linux-gnu", r"vpdpbusd\s.*zmm"),
    ],
)
def test_llvm_selects_the_instructions(dtype, isa, system, instruction):
    x, out = np.zeros(1, dtype), np.zeros(1, np.float32 if dtype is bfloat16 else np.int32)
    text = matmul.warmup(x, x, out, 5, 5, 5, 64, 1, 64, 1, 64, 64, 64, target="cpu").asm["ttir"]
    processor = machine.named(isa, f"x86_64-{system}")
    assembly = compiler.compile_for(parse(text), processor, Options(keep_stages=True)).asm["asm"]
    assert re.search(instruction, assembly) and ("tmm" in assembly) == ("tmm" in instruction)
