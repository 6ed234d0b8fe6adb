"""The fences and waits that GPU code owes the memory model."""

import re

import numpy as np
import pytest
from support.arrays import bfloat16, each, same, whole

import tilewright as tw
import tilewright.language as tl
from tilewright.errors import KernelError
from tilewright.gpu.memory import proxies

PRODUCER = tw.Schedule(warp_specialize=True)


def ptx_of(kernel, *args, **options):
    return kernel.warmup(*args, grid=(1,), target="sim:sm_90", **options).asm["ptx"]


@tw.jit
def mix_chunks(mixer, x, gate, scale, gated, out, length, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Threads read the fetched tiles themselves, where a plain matmul leaves that to the tensor cores."""
    time = tl.program_id(0) * 64 + tl.arange(0, 64)
    row, live, column = time * HEADS + tl.program_id(1), time[:, None] < length, tl.arange(0, 64)[None, :]
    left = tl.load(mixer + row[:, None] * 64 + column, mask=live, other=0.0)
    factor = tl.load(scale + row, mask=time < length, other=0.0)
    for start in range(0, DIM, 64):
        at = row[:, None] * DIM + start + column
        right = tl.load(x + at, mask=live, other=0.0) * factor[:, None]
        tl.store(out + at, tl.dot(left, right.to(tl.bfloat16)), mask=live)
    for start in range(0, DIM, 64):
        at = row[:, None] * DIM + start + column
        right = tl.load(x + at, mask=live, other=0.0) * tl.load(gate + at, mask=live, other=0.0)
        tl.store(gated + at, right, mask=live)
        tl.store(out + length * HEADS * DIM + at, tl.dot(left, (right * factor[:, None]).to(tl.bfloat16)), mask=live)


def mix_simulated(target, dim):
    mixer, x = whole((64, 64), bfloat16, -1, 1), whole((64, dim), bfloat16, -1, 1, seed=1)
    gate, scale = whole((64, dim), np.float32, -1, 1, seed=2), whole(64, np.float32, -1, 1, seed=3)
    gated, out = np.zeros_like(x), np.zeros((2, 64, dim), bfloat16)
    mix_chunks[(1, 1)](mixer, x, gate, scale, gated, out, 64, 1, dim, num_stages=2, target=target, schedule=PRODUCER)
    same(out[1], mixer.astype(np.float32) @ (x * gate * scale[:, None]))


@each("target", ["sim:sm_90", "sim:sm_100", "sim:sm_120"])
def test_a_slot_that_threads_read_is_fenced_before_tma_refills_it(target):
    mix_simulated(target, 512)


def test_the_simulator_reports_a_slot_that_is_not_fenced(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(proxies, "_fence_reads", lambda block, by_tma: set())
    with pytest.raises(KernelError, match="missing-fence: asynchronous write .* after the read"):
        mix_simulated("sim:sm_90", 576)


@each("warps", [2, 4, 8])
@each("dim", [128, 256])
def test_a_slot_is_not_refilled_while_threads_read_it_on_a_busy_card(warps, dim):
    """Small grids hide this, because an idle memory system answers in order."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    length, heads = 8192, 48
    schedule = PRODUCER if torch.cuda.get_device_capability() >= (9, 0) else None

    def signs(*shape):
        return torch.randint(-1, 2, (length, heads, *shape), device="cuda").float()

    mixer, x, gate, scale = signs(64), signs(dim), signs(dim), signs()[..., None]
    chunks = mixer.view(-1, 64, heads, 64)
    scaled = [(tile * scale).view(-1, 64, heads, dim) for tile in (x, x * gate)]
    want = torch.stack([torch.einsum("cihj,cjhd->cihd", chunks, tile) for tile in scaled])
    for _ in range(10):
        gated, out = (torch.empty_like(model, dtype=torch.bfloat16) for model in (x, want))
        out = out.contiguous()
        arguments = mixer.bfloat16(), x.bfloat16(), gate, scale, gated, out, length, heads, dim
        mix_chunks[(length // 64, heads)](*arguments, num_warps=warps, num_stages=2, schedule=schedule)
        assert (int((out != want).sum()), int((gated != x * gate).sum())) == (0, 0)


@tw.jit
def publish(x, out, flag, SEM: tl.constexpr, FLAG_SEM: tl.constexpr):
    i = tl.arange(0, 512)
    tl.atomic_add(out + i, tl.load(x + i), sem=SEM)
    tl.atomic_add(flag, 1, sem=FLAG_SEM)


@each("sem,flag_sem", [("relaxed", "release"), ("relaxed", "acq_rel"), (None, None)])
def test_a_float_flag_releases_the_sums_before_it(sem, flag_sem):
    ptx = ptx_of(publish, *(np.zeros(512, np.float32) for _ in range(3)), sem, flag_sem)
    assert re.search(r"red\.relaxed.*bar\.sync.*(atom\.(release|acq_rel)|fence\.acq_rel)", ptx, re.DOTALL)


@each("sem,fences", [(None, 0), ("relaxed", 0), ("release", 1), ("acquire", 1), ("acq_rel", 2)])
def test_only_the_default_ordering_of_a_sum_is_dropped(sem, fences):
    ptx = ptx_of(publish, *(np.zeros(512, np.float32) for _ in range(3)), sem, "relaxed")
    assert ptx.count("fence.acq_rel") == fences


@tw.jit
def waits_in_its_loop(a, b, out, K):
    i, acc = tl.arange(0, 32), tl.zeros((32, 32), tl.float32)
    for k in range(0, K, 32):
        tl.extra.cuda.gdc_wait()
        acc += tl.dot(tl.load(a + i[:, None] * K + k + i[None, :]), tl.load(b + (k + i)[:, None] * 32 + i[None, :]))
    tl.store(out + i[:, None] * 32 + i[None, :], acc)


def test_no_load_passes_a_dependency_wait():
    misaligned = np.zeros(65, np.float16)[1:]
    ptx = ptx_of(waits_in_its_loop, misaligned, misaligned, np.zeros(1, np.float32), 4097, launch_pdl=True)
    before, wait, _ = ptx.partition("griddepcontrol.wait")
    assert wait and "ld.global" not in before


@tw.jit
def signals_after_reading(a, b, counter, out, K):
    i, acc = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        left, right = tl.load(a + i[:, None] * K + k + i[None, :]), tl.load(b + (k + i)[:, None] * 64 + i[None, :])
        tl.atomic_add(counter, 1)
        acc += tl.dot(left, right)
    tl.store(out + i[:, None] * 64 + i[None, :], acc)


def test_no_load_is_left_unfinished_past_a_signal():
    a, counter, out = np.zeros(64, np.float16), np.zeros(1, np.int32), np.zeros(1, np.float32)
    assert "cp.async" not in ptx_of(signals_after_reading, a, a, counter, out, 4096)


@tw.jit
def count_by_asm(counts, out, N: tl.constexpr):
    i = tl.arange(0, N)
    text, args = "atom.global.add.u32 $0, [$1], $2;", [counts + i, i * 0 + 1]
    old = tl.inline_asm_elementwise(text, "=r,l,r", args, dtype=tl.int32, is_pure=False, pack=1)
    tl.store(out + i[:, None] * 32 + tl.arange(0, 32)[None, :], old[:, None])


@each("extent", [5, 16, 300])
def test_inline_ptx_with_effects_runs_once_for_each_element(extent):
    counts, out = np.full(512, 7, np.int32), np.zeros((extent, 32), np.int32)
    count_by_asm[(1,)](counts, out, extent, target="sim:sm_90")
    same(counts, 7 + (np.arange(512) < extent))
    same(out, 7)


@tw.jit
def read_then_overwrite(a, b, old, new, kept, n):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(n):
        total = tl.dot(tl.load(a + step * 4096 + at), tl.load(b + step * 4096 + at), total)
    before = tl.load(old + at)
    tl.store(new + at, total)
    tl.store(kept + at, before)


def test_waiting_for_a_producers_copy_orders_its_read_before_a_store():
    ones, state = np.ones((2, 64, 64), np.float16), np.full((64, 64), 7, np.float32)
    kept, schedule = np.zeros_like(state), "warp_specialize=yes loads=auto,auto,cp.async tma_store=no"
    read_then_overwrite[(1,)](ones, ones, state, state, kept, 2, target="sim:sm_90", schedule=schedule)
    assert (state == 128).all() and (kept == 7).all()
