"""`dot_scaled` on Blackwell's block-scaled instructions, simulated. The inputs make every sum exact."""

import numpy as np
import pytest
from support.arrays import bfloat16, each, same, whole
from support.microscaling import in_tiles_of_512, microscaled

import tilewright as tw
import tilewright.language as tl
from tilewright import ir
from tilewright.gpu.ir.plan import Plan
from tilewright.ir.parser import parse
from tilewright.targets.nvidia.assembler import assemble, find_ptxas
from tilewright.targets.nvidia.facts import architecture, target_named
from tilewright.targets.tileir.expansions import expand

MXFP8, MXFP4, NVFP4 = ("e4m3", "e5m2", 32), ("e2m1", "e2m1", 32), ("e2m1", "e2m1", 16)
FP8_BY_FP4, FP4_BY_FP8 = ("e4m3", "e2m1", 32), ("e2m1", "e5m2", 32)


@tw.jit
def along_k(pointer, rows, row_stride, k_stride, start, K, TK: tl.constexpr, PER_BYTE: tl.constexpr):
    k = start // PER_BYTE + tl.arange(0, TK // PER_BYTE)[None, :]
    return tl.load(pointer + rows[:, None] * row_stride + k * k_stride, mask=k < K // PER_BYTE, other=0.0)


@tw.jit
def matmul(a, a_scales, b, b_scales, c, M, N, K, a_m, a_k, b_n, b_k, s_row, FORMAT: tl.constexpr, TILE: tl.constexpr):
    TM, TN, TK = TILE
    m, n = tl.program_id(0) * TM + tl.arange(0, TM), tl.program_id(1) * TN + tl.arange(0, TN)
    total = tl.zeros((TM, TN), tl.float32)
    for k in range(0, K, TK):
        left = along_k(a, m % M, a_m, a_k, k, K, TK, 1 + (FORMAT[0] == "e2m1"))
        right = along_k(b, n % N, b_n, b_k, k, K, TK, 1 + (FORMAT[1] == "e2m1"))
        left_scales = None if a_scales is None else along_k(a_scales, m % M, s_row, 1, k, K, TK, FORMAT[2])
        right_scales = None if b_scales is None else along_k(b_scales, n % N, s_row, 1, k, K, TK, FORMAT[2])
        total += tl.dot_scaled(left, left_scales, FORMAT[0], right.T, right_scales, FORMAT[1])
    tl.store(c + m[:, None] * N + n[None, :], total, mask=(m[:, None] < M) & (n[None, :] < N))


def operands(format, m, n, k):
    return microscaled(m, k, format[0], format[2]), microscaled(n, k, format[1], format[2], seed=1)


def in_aligned_rows(x):
    return np.pad(x.copy().view(np.uint8), ((0, 0), (0, -x.shape[1] % 16))).view(x.dtype)


def multiply(format, tile, a, b, target="sm_100", scaled="ab", k_last="ab", **options):
    """Checks the product. `scaled` names the operands with scales, and `k_last` those contiguous along K."""
    (m, k), n, sides = a.elements.shape, len(b.elements), {"a": a, "b": b}
    codes = [in_aligned_rows(x.codes) if name in k_last else in_aligned_rows(x.codes.T).T for name, x in sides.items()]
    scales = [in_aligned_rows(x.scales) if name in scaled else None for name, x in sides.items()]
    left, right = (x.values if name in scaled else x.elements for name, x in sides.items())
    c, strides = (
        np.zeros((m, n), np.float32),
        (*codes[0].strides, *codes[1].strides, in_aligned_rows(a.scales).shape[1]),
    )
    compiled = matmul[tw.cdiv(m, tile[0]), tw.cdiv(n, tile[1])](
        codes[0], scales[0], codes[1], scales[1], c, m, n, k, *strides, format, tile, target=f"sim:{target}", **options
    )
    same(c, left @ right.T)
    return compiled


def check(format, shape, tile, **options):
    compiled = multiply(format, tile, *operands(format, *shape), **options)
    assert ".block_scale" in compiled.asm["ptx"]
    return compiled


def declined(compiled):
    return [remark.text for remark in compiled.remarks if remark.declined]


@pytest.mark.parametrize(
    ("format", "kind"),
    [(MXFP8, "mxf8f6f4"), (MXFP4, "mxf4"), (NVFP4, "mxf4nvf4"), (FP8_BY_FP4, "mxf8f6f4"), (FP4_BY_FP8, "mxf8f6f4")],
)
def test_a_ragged_matmul_keeps_its_sum_in_tensor_memory(format, kind):
    compiled = check(format, (150, 80, 608), (128, 64, 128), keep_stages=True, schedule="warp_specialize=yes")
    ptx, remarks = compiled.asm["ptx"], [remark.text for remark in compiled.remarks]
    assert f"tcgen05.mma.cta_group::1.kind::{kind}.block_scale" in ptx
    plan = Plan.parse(compiled.asm["stage:final"], target_named("sm_100"))
    loop = next(op for op in plan.consumer.kernel.walk() if isinstance(op, ir.For))
    nested = [op.mnemonic for op in loop.body.walk() if op.mnemonic.startswith(("tensor_", "mma"))]
    assert nested == ["tensor_mma", "mma_wait"]
    assert compiled.schedule.warp_specialize
    assert not any("not fetched" in text or "gather" in text for text in remarks)


@each(
    "format,tile,warps",
    [(MXFP8, (256, 16, 32), 8), (MXFP4, (128, 256, 256), 16), (NVFP4, (200, 72, 96), 8), (FP8_BY_FP4, (96, 40, 96), 4)],
)
def test_tiles_of_other_sizes_with_warps_out_of_step(monkeypatch, format, tile, warps):
    monkeypatch.setenv("TILEWRIGHT_SIM_SEED", "1")
    check(format, (*tile[:2], 4 * tile[2]), tile, num_warps=warps)


@each("format,k_last", [(MXFP8, ""), (MXFP4, "b"), (FP4_BY_FP8, "")])
def test_operands_that_are_not_contiguous_along_k(format, k_last):
    check(format, (128, 64, 256), (128, 64, 128), k_last=k_last)


@each("format,scaled,target", [(MXFP8, "a", "sm_100"), (NVFP4, "b", "sm_100"), (MXFP4, "", "sm_120")])
def test_a_missing_scale_is_one(format, scaled, target):
    check(format, (128, 16, 128), (128, 16, 64), scaled=scaled, target=target)


@each("format,target", [(MXFP8, "sm_100"), (NVFP4, "sm_100"), (MXFP4, "sm_120"), (MXFP4, "sm_90")])
def test_a_nan_scale_spoils_only_its_own_row_or_column(format, target):
    a, b = operands(format, 128, 16, 128)
    a.scales[70, 1] = b.scales[5, 2] = 255 if format[2] == 32 else np.nan
    assert np.isnan(a.values @ b.values.T).sum() == 128 + 16 - 1
    multiply(format, (128, 16, 64), a, b, target)


@each("format,tile", [(MXFP8, (32, 32, 64)), (MXFP4, (64, 24, 96)), (NVFP4, (8, 64, 128))])
def test_sm_120_scales_in_mma_sync(format, tile):
    assert "mma.sync" in check(format, (70, 50, 416), tile, target="sm_120").asm["ptx"]


@pytest.mark.parametrize(
    ("format", "tile", "options", "reason"),
    [
        (MXFP8, (64, 16, 32), {}, "more than 64 rows"),
        (MXFP8, (128, 16, 32), {"num_warps": 2}, "at least 4 warps"),
        (("e4m3", "e4m3", 16), (128, 16, 32), {}, "f8e4m3 by f8e4m3 with a scale in f8e4m3 for every 16"),
        (MXFP8, (256, 256, 32), {"num_warps": 16}, "more than 512 columns"),
        (FP8_BY_FP4, (16, 16, 32), {"target": "sm_120"}, "no instruction takes f8e4m3 by e2m1"),
    ],
)
def test_what_no_instruction_takes_is_widened_with_a_reason(format, tile, options, reason):
    compiled = multiply(format, tile, *operands(format, *tile), **options)
    assert ".block_scale" not in compiled.asm["ptx"]
    assert any("widened" in text and reason in text for text in declined(compiled)), declined(compiled)


@tw.jit
def tiled_scales(pointer, tile, step, steps, ROWS: tl.constexpr, COUNT: tl.constexpr):
    DOWN, ALONG = ROWS // 128, COUNT // 4
    tiles = tl.make_tensor_descriptor(
        pointer,
        [1, tl.num_programs(0) * DOWN, steps * ALONG, 2, 256],
        [0, steps * ALONG * 512, 512, 256, 1],
        [1, DOWN, ALONG, 2, 256],
    )
    scales = tiles.load([0, tile * DOWN, step * ALONG, 0, 0]).reshape(DOWN, ALONG, 32, 4, 4)
    return scales.trans(0, 3, 2, 1, 4).reshape(ROWS, COUNT)


@tw.jit
def library_matmul(a, a_scales, b, b_scales, c, steps, FORMAT: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):
    """Its scales are in the order in which libraries keep them."""
    KA, KB = TK // (1 + (FORMAT[0] == "e2m1")), TK // (1 + (FORMAT[1] == "e2m1"))
    tile, total = tl.program_id(0), tl.zeros((128, TN), tl.float32)
    m, n = tile * 128 + tl.arange(0, 128)[:, None], tl.arange(0, TN)[None, :]
    for step in range(steps):
        left = tl.load(a + (m * steps + step) * KA + tl.arange(0, KA)[None, :])
        right = tl.load(b + (n * steps + step) * KB + tl.arange(0, KB)[:, None])
        left_scales = tiled_scales(a_scales, tile, step, steps, 128, TK // FORMAT[2])
        right_scales = tiled_scales(b_scales, 0, step, steps, TN, TK // FORMAT[2])
        total = tl.dot_scaled(left, left_scales, FORMAT[0], right, right_scales, FORMAT[1], total)
    tl.store(c + m * TN + n, total.to(c.dtype.element_ty))


def test_scales_in_tiles_of_512_bytes():
    (a, b), c = operands(NVFP4, 256, 256, 384), np.zeros((256, 256), np.float32)
    arguments = a.codes, in_tiles_of_512(a.scales), b.codes, in_tiles_of_512(b.scales), c, 3, NVFP4, 256, 128
    compiled = library_matmul[(2,)](*arguments, num_warps=8, target="sim:sm_100")
    same(c, a.values @ b.values.T)
    assert ".block_scale" in compiled.asm["ptx"]


@pytest.mark.skipif(find_ptxas() is None, reason="no ptxas")
@each(
    "target,format,tile",
    [
        ("sm_100", NVFP4, (128, 256, 256)),
        ("sm_100", FP8_BY_FP4, (128, 256, 128)),
        ("sm_103", MXFP4, (128, 128, 256)),
        ("sm_120", MXFP8, (128, 128, 128)),
    ],
)
def test_it_assembles_with_no_spills(target, format, tile):
    a, c = operands(format, 1, 1, 64)[0], np.zeros(16, np.float16)
    arguments = a.codes, a.scales, a.codes, a.scales, c, 4096, 4096, 4096, 4096, 1, 4096, 1, 256, format, tile
    ptx = matmul.warmup(*arguments, num_warps=8, target=f"sim:{target}").asm["ptx"]
    assembled = assemble(ptx, architecture(target))
    assert ".block_scale" in ptx
    assert assembled.spill_bytes == 0, assembled.log
    assert "(C75" not in assembled.log, assembled.log


@tw.jit
def two_layers(x, x_scales, w, w_scales, v, out, steps):
    """The second product's left operand and its scales are computed, and an ordinary product runs in between."""
    m, k, n = tl.arange(0, 128)[:, None], tl.arange(0, 64), tl.arange(0, 2)
    rows, scales, total = tl.load(x + m * 64 + k), tl.load(x_scales + m * 2 + n), tl.zeros((128, 64), tl.float32)
    for step in range(steps):
        weights = tl.load(w + (step * 64 + k[None, :]) * 64 + k[:, None])
        weight_scales = tl.load(w_scales + (step * 64 + k[:, None]) * 2 + n)
        hidden = tl.clamp(tl.dot_scaled(rows, scales, "e4m3", weights, weight_scales, "e4m3"), -1.0, 1.0)
        hidden = tl.clamp(tl.dot(hidden.to(tl.bfloat16), tl.load(v + k[:, None] * 64 + k)).to(tl.int32), -3, 3)
        exponents = (127 + tl.max(hidden.reshape(128, 2, 32), 2) % 2).to(tl.uint8)
        codes = hidden.to(tl.float32).to(tl.float8e4nv)
        total = tl.dot_scaled(codes, exponents, "e4m3", weights, weight_scales, "e4m3", total)
    tl.store(out + m * 64 + k, total)


def test_chained_products_with_computed_operands(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_SIM_SEED", "2")
    x, w = operands(("e4m3", "e4m3", 32), 128, 5 * 64, 64)
    v, out, expected = whole((64, 64), bfloat16, -1, 1), np.zeros((128, 64), np.float32), 0
    compiled = two_layers[(1,)](x.codes, x.scales, w.codes, w.scales, v, out, 5, num_warps=8, target="sim:sm_100")
    for weights in w.values.reshape(5, 64, 64):
        hidden = np.clip(np.trunc(np.clip(x.values @ weights.T, -1, 1) @ v.astype(float)), -3, 3)
        expected += hidden * 2 ** np.fmod(hidden.reshape(128, 2, 32).max(2), 2).repeat(32, 1) @ weights.T
    same(out, expected)
    assert not any("widened" in text for text in declined(compiled))


@tw.jit
def three_in_a_trip(a, a_scales, b, b_scales, c, K):
    m, n, total = tl.arange(0, 128), tl.arange(0, 16), tl.zeros((128, 16), tl.float32)
    for start in range(0, K, 384):
        for k in tl.static_range(0, 384, 128):
            left, right = along_k(a, m, K, 1, start + k, K, 128, 1), along_k(b, n, K, 1, start + k, K, 128, 1)
            left_scales = along_k(a_scales, m, 32, 1, start + k, K, 128, 32)
            right_scales = along_k(b_scales, n, 32, 1, start + k, K, 128, 32)
            total = tl.dot_scaled(left, left_scales, "e4m3", right.T, right_scales, "e5m2", total)
    tl.store(c + m[:, None] * 16 + n, total)


def test_scales_wait_for_the_product_that_last_used_their_slot():
    (a, b), c = operands(MXFP8, 128, 16, 768), np.zeros((128, 16), np.float32)
    arguments = a.codes, in_aligned_rows(a.scales), b.codes, in_aligned_rows(b.scales), c, 768
    compiled = three_in_a_trip[(1,)](*arguments, keep_stages=True, target="sim:sm_100")
    same(c, a.values @ b.values.T)
    assert "mma_wait values=(), pending=3" in compiled.asm["stage:final"]


@tw.jit
def unusual(x, out, KIND: tl.constexpr):
    codes = tl.load(x + tl.arange(0, 128)[:, None] * 32 + tl.arange(0, 32))
    scales = codes[:, :1] % 4 + 126
    if KIND == "batch axis":
        codes, scales = codes[None, None], scales[None, None]
        product = tl.dot_scaled(codes, scales, "e5m2", codes.trans(), scales, "e5m2").reshape(128, 128)
    elif KIND == "packed along K":
        product = tl.dot_scaled(codes[:64], scales, "e2m1", codes.T, None, "e5m2", lhs_k_pack=False)
    elif KIND == "scales differ":
        product = tl.dot_scaled(codes, scales, "e5m2", codes.T, codes[:, :2], "e5m2")
    else:
        product = tl.dot_scaled(codes.to(tl.bfloat16), None, "bf16", codes.T, scales, "e5m2")
    tl.store(out + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128), product)


@pytest.mark.parametrize("reason", ["batch axis", "packed along K", "scales differ", "bf16 by f8e5m2"])
def test_unusual_operands_are_widened_with_a_reason(reason):
    x, out = np.zeros(16, np.uint8), np.zeros(16, np.float32)
    assert any(reason in text for text in declined(unusual.warmup(x, out, reason, target="sim:sm_100")))


def test_tile_ir_keeps_the_widened_operands():
    x, out = np.zeros(16, np.uint8), np.zeros(16, np.float32)
    kernel = parse(unusual.warmup(x, out, "scales differ", target="sim:sm_100").asm["ttir"])
    assert any(isinstance(op, ir.Microscaled) for op in kernel.walk())
    expand(kernel.body)
    assert not any(isinstance(op, ir.Microscaled) for op in kernel.walk())
