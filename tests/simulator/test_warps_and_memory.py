"""Control flow, collectives, atomics and the state spaces."""

import ml_dtypes
import numpy as np
import pytest
from hopper_card import on_both
from ptx_harness import run_body

LANE, T = np.arange(64) % 32, np.arange(64)
FIRST = T - LANE


@on_both
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", T ^ 5),
        ("shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;", np.where(T % 8 >= 3, T - 3, T)),
        (
            "shfl.sync.down.b32 %r0|%p0, %t, 3, 0x101f, -1; selp.b32 %r0, %r0, 99, %p0;",
            np.where(T % 16 < 13, T + 3, 99),
        ),
        ("mul.lo.u32 %r1, %t, 7; shfl.sync.idx.b32 %r0, %t, %r1, 0x181f, -1;", T // 8 * 8 + T * 7 % 8),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, !%p0, -1;", np.where(T < 32, 0, -8)),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.all.pred %p1, %p0, -1; selp.b32 %r0, 1, 0, %p1;", T < 32),
        ("setp.gt.u32 %p0, %t, 35; vote.sync.uni.pred %p1, %p0, -1; selp.b32 %r0, 1, 0, %p1;", T < 32),
        ("redux.sync.add.u32 %r0, %t, -1;", 32 * FIRST + 496),
        ("and.b32 %r1, %t, 24; shl.b32 %r1, 255, %r1; neg.s32 %r2, %t; redux.sync.min.s32 %r0, %r2, %r1;", -(T | 7)),
        ("shr.u32 %r1, %t, 2; match.any.sync.b32 %r0, %r1, -1;", (15 << (LANE & 28)).astype("i4")),
        ("elect.sync %r1|%p0, -1; selp.b32 %r0, 7, %r1, %p0;", 7 * (LANE == 0)),
        ("mov.u32 %r0, %dynamic_smem_size; prefetch.global.L2 [%at0];", 4096 + 0 * T),
        ("mov.u32 %r0, %lanemask_le;", ((2 << LANE) - 1).astype("i4")),
        ("setp.lt.u32 %p0, %t, 41; bar.red.popc.u32 %r0, 1, %p0;", 41 + 0 * T),
        ("lop3.b32 %r0, %t, 21, %lane, 0xE8;", T & 21 | T & LANE | 21 & LANE),
        ("add.cc.u32 %r1, %t, -40; madc.lo.cc.u32 %r1, %t, 0, -1; addc.u32 %r0, 5, 0;", 5 + (T >= 40)),
        ("sub.cc.u32 %r1, %t, 40; subc.u32 %r0, 5, 0;", 5 - (T < 40)),
        ("mov.b64 %d0, {%t, 9}; mov.b64 {%h0, _, %h1, _}, %d0; mov.b32 %r0, {%h1, %h0};", T << 16 | 9),
        ("{ .reg .b32 %t; mov.u32 %t, 3; add.u32 %r0, %t, %lane; } add.u32 %r0, %r0, %t;", 3 + LANE + T),
        (
            "mov.u32 %r0, 0; mov.u32 %r1, %t; top: add.u32 %r0, %r0, %r1; sub.s32 %r1, %r1, 1;"
            "setp.gt.s32 %p0, %r1, 0; @%p0 bra top; shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;",
            (T ^ 1) * ((T ^ 1) + 1) // 2,
        ),
        (
            "mov.u32 %r0, %t; setp.lt.u32 %p0, %lane, 9; @%p0 bra far;"
            "back: redux.sync.max.u32 %r0, %r0, -1; bra done; far: add.u32 %r0, %r0, 100; bra back; done:",
            FIRST + 108,
        ),
        (
            "and.b32 %r1, %t, 1; ways: .branchtargets even, odd; brx.idx %r1, ways;"
            "even: mov.u32 %r0, 4; bra done; odd: mov.u32 %r0, 6; done:",
            4 + T % 2 * 2,
        ),
        (
            ".local .align 4 .b8 stack[8]; st.local.b32 [stack+4], %t; st.shared.b32 [%mine], %lane;"
            "mov.u64 %d0, stack; cvta.local.u64 %d0, %d0; add.u64 %d0, %d0, 4; cvt.u64.u32 %d1, %mine;"
            "cvta.shared.u64 %d1, %d1; setp.lt.u32 %p0, %t, 40; selp.b64 %d0, %d0, %d1, %p0; ld.b32 %r0, [%d0];",
            np.where(T < 40, T, LANE),
        ),
        ("sub.u32 %r1, 0, %t; st.shared.b8 [%mine+1], %r1; ld.shared.s8 %r0, [%mine+1];", -T),
    ],
)
def test_values_per_thread(execute, code, expected):
    out = np.zeros(64, np.int32)
    execute(code + "st.global.b32 [%at0], %r0;", out, threads=64)
    np.testing.assert_array_equal(out, expected)


@on_both
def test_initialised_data_and_calls(execute):
    prelude = """.const .align 4 .f32 table[4] = {0f3F800000, 2.5, -1.0, 8.0};
        .global .align 4 .b8 bytes[8] = {1, 0, 0, 0, 2};
        .func (.param .b32 result) halve(.param .b32 x) {
            .reg .b32 %r<2>; .reg .pred %p0; ld.param.b32 %r0, [x]; st.param.b32 [result], %r0;
            setp.lt.f32 %p0, %r0, 0f00000000; @%p0 ret; mul.f32 %r1, %r0, 0.5; st.param.b32 [result], %r1; ret; }"""
    body = """mov.u64 %d0, table; mad.wide.u32 %d0, %t, 4, %d0; ld.const.f32 %r0, [%d0];
        { .param .b32 a; .param .b32 b; st.param.b32 [a], %r0; call.uni (b), halve, (a); ld.param.b32 %r0, [b]; }
        ld.global.nc.L1::evict_last.u32 %r1, [bytes+4]; cvt.rn.f32.u32 %r1, %r1; add.f32 %r0, %r0, %r1;
        createpolicy.fractional.L2::evict_first.b64 %d1, 1.0; st.global.L2::cache_hint.f32 [%at0], %r0, %d1;"""
    out = np.zeros(4, np.float32)
    execute(body, out, threads=4, prelude=prelude)
    assert out.tolist() == [2.5, 3.25, 1, 6]


@on_both
@pytest.mark.parametrize(
    ("code", "dtype", "expected"),
    [
        ("atom.global.add.u64 %d0, [%arg0], 3;", "u8", [1 + 3 * 64, 1]),
        ("neg.s32 %r0, %t; red.global.min.s32 [%arg0], %r0;", "i4", [-63, 1]),
        ("atom.global.inc.u32 %r0, [%arg0], 9; atom.global.dec.u32 %r0, [%arg0+4], 9;", "u4", [5, 7]),
        ("atom.acq_rel.gpu.global.cas.b16 %h0, [%arg0+2], 1, 8;", "u2", [1, 8]),
        ("mov.b32 %r0, 0x40003C00; red.global.add.noftz.f16x2 [%arg0], %r0;", "f2", [65, 129]),
        ("mov.b16 %h0, 0x4100; red.global.add.noftz.bf16 [%arg0], %h0;", ml_dtypes.bfloat16, [512, 1]),
        ("mov.b32 %r0, 0f3F000000; red.global.add.v2.f32 [%arg0], {%r0, %r0};", "f4", [33, 33]),
        (
            "st.shared.b32 [%smem], 0; bar.sync 0; red.shared.add.u32 [%smem], %t; bar.sync 0;"
            "ld.shared.b32 %r0, [%smem]; st.global.b32 [%arg0], %r0;",
            "u4",
            [2016, 1],
        ),
    ],
)
def test_contended_atomics(execute, code, dtype, expected):
    cells = np.ones(2, dtype)
    execute(code, cells, threads=64)
    assert cells.tolist() == expected


def test_the_seed_orders_atomics_and_blocks():
    def tickets(seed):
        counter, out = np.zeros(1, np.int32), np.zeros(256, np.int32)
        body = "atom.global.add.u32 %r0, [%arg0], 1; mad.wide.u32 %d0, %block, 256, %at1; st.global.b32 [%d0], %r0;"
        run_body(body, counter, out, threads=64, blocks=4, seed=seed)
        return out.tolist()

    assert tickets(0) == list(range(256)) == sorted(tickets(1))
    assert tickets(1) == tickets(1) != tickets(2)


@pytest.mark.parametrize("seed", [0, 1])
def test_lanes_and_blocks_share_a_lock(seed):
    cells = np.zeros(2, np.int32)
    body = """spin: atom.global.cas.b32 %r0, [%arg0], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra spin;
        ld.global.b32 %r1, [%arg0+4]; add.u32 %r1, %r1, 1; st.global.b32 [%arg0+4], %r1;
        atom.global.exch.b32 %r0, [%arg0], 0;"""
    run_body(body, cells, threads=40, blocks=2, seed=seed)
    assert cells.tolist() == [0, 80]


def test_blocks_meet_at_a_barrier_in_global_memory():
    arrived, attempts = np.zeros(1, np.int32), np.zeros(50, np.int32)
    body = """red.global.add.u32 [%arg0], 1; mov.u32 %r1, 0;
        spin: add.u32 %r1, %r1, 1; ld.volatile.global.u32 %r0, [%arg0]; setp.lt.u32 %p0, %r0, 50; @%p0 bra spin;
        mad.wide.u32 %d0, %block, 4, %arg1; st.global.b32 [%d0], %r0;"""
    run_body(body, arrived, attempts, threads=1, blocks=50)
    assert (attempts == 50).all()


@on_both
def test_cp_async_pads_with_zeros_and_reads_no_further(execute):
    source, out = np.arange(1, 100, dtype=np.uint8), np.ones(512, np.uint8)
    body = """mad.lo.s32 %r0, %t, -16, 99; max.s32 %r0, %r0, 0; min.s32 %r0, %r0, 16;
        cp.async.cg.shared.global [%mine], [%at0], 16, %r0; cp.async.wait_all;
        ld.shared.v2.b64 {%d0, %d1}, [%mine]; st.global.v2.b64 [%at1], {%d0, %d1};"""
    execute(body, source, out, stride=16)
    np.testing.assert_array_equal(out, np.pad(source, (0, 413)))


@on_both
def test_a_block_reads_its_neighbour_in_the_cluster(execute):
    out = np.zeros((4, 32), np.int32)
    body = """mad.lo.u32 %r0, %block, 100, %t; st.shared.b32 [%mine], %r0; barrier.cluster.arrive; barrier.cluster.wait;
        mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 1; mapa.shared::cluster.u32 %r2, %mine, %r1;
        ld.shared::cluster.b32 %r0, [%r2]; mad.wide.u32 %d0, %block, 128, %at0; st.global.b32 [%d0], %r0;
        barrier.cluster.arrive; barrier.cluster.wait;"""
    execute(body, out, blocks=4, cluster=2)
    np.testing.assert_array_equal(out, np.array([[100], [0], [300], [200]]) + np.arange(32))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, "f2", "f4", "f8"])
def test_unwritten_shared_memory_reads_as_nan(dtype):
    out = np.zeros(32, np.uint64)
    run_body("ld.shared.b64 %d0, [%mine]; st.global.b64 [%at0], %d0;", out, stride=8)
    assert np.isnan(out.view(dtype)).all()


@pytest.mark.parametrize("name", ["ex2", "lg2", "sin", "cos", "tanh", "rsqrt", "sqrt", "rcp"])
@on_both
def test_approximations(execute, name):
    x = np.linspace(0.1, 3, 32, dtype=np.float32)
    function = {"ex2": np.exp2, "lg2": np.log2, "rsqrt": lambda x: x**-0.5, "rcp": np.reciprocal}.get(name)
    expected = (function or getattr(np, name))(x.astype(float))
    execute(f"ld.global.f32 %r0, [%at0]; {name}.approx.f32 %r0, %r0; st.global.f32 [%at0], %r0;", x)
    np.testing.assert_allclose(x, expected, rtol=2e-5, atol=1e-6)


def test_mixed_and_packed_arithmetic_of_blackwell():
    out = np.zeros(2, np.float32)
    body = """mov.b16 %h0, 0x4200; fma.rn.f32.f16 %r0, %h0, %h0, 0f3F000000; sub.rn.f32.bf16 %r1, %h0, %r0;
        mov.b64 %d0, {%r0, %r1}; add.rn.f32x2 %d0, %d0, %d0; st.global.b64 [%arg0], %d0;"""
    run_body(body, out, threads=1, target="sm_100a")
    assert out.tolist() == [19, 45]
