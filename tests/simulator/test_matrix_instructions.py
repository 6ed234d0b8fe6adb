"""Fragments, descriptors and tensor maps, spelled out element by element as the PTX manual gives them."""

import numpy as np
import pytest
from hopper_card import on_both
from ptx_harness import FLOATS, tensor_map

DTYPES = FLOATS | {"s32": "i4", "s8": "i1", "u8": "u1"}


def small_integers(type, *shape):
    """Their sums are exact in every type."""
    return np.random.default_rng(shape).integers(0 if type == "u8" else -3, 4, shape).astype(DTYPES[type])


def load_registers(argument, first, fragments):
    """Each thread loads its row of `fragments`. Returns the code and the vector operand."""
    size, row = max(fragments.itemsize, 4), fragments[0].nbytes
    names = [f"%{'d' if size == 8 else 'r'}{first + i}" for i in range(row // size)]
    code = f"mad.wide.u32 %at{argument}, %t, {row}, %arg{argument};"
    code += "".join(f"ld.global.b{8 * size} {name}, [%at{argument}+{size * i}];" for i, name in enumerate(names))
    return code, "{" + ", ".join(names) + "}"


def store_registers(argument, vector):
    size = 8 if "%d" in vector else 4
    names = vector.strip("{}").split(", ")
    return "".join(f"st.global.b{8 * size} [%at{argument}+{size * i}], {name};" for i, name in enumerate(names))


def fragments(matrix, places):
    return np.array([[matrix[place] for place in thread] for thread in places], matrix.dtype)


def accumulator_places(rows, columns, threads=32):
    per_warp = rows * 32 // threads
    return [
        [
            (t // 32 * per_warp + t % 32 // 4 + 8 * half, 8 * j + t % 4 * 2 + i)
            for j in range(columns // 8)
            for half in range(per_warp // 8)
            for i in (0, 1)
        ]
        for t in range(threads)
    ]


def operand_places(rows, k, itemsize, threads=32):
    pack, per_warp = max(4 // itemsize, 1), rows * 32 // threads
    return [
        [
            (t // 32 * per_warp + t % 32 // 4 + 8 * half, start + t % 4 * pack + i)
            for start in range(0, k, 4 * pack)
            for half in range(per_warp // 8)
            for i in range(pack)
        ]
        for t in range(threads)
    ]


def multiply_fragments(execute, opcode, a, b, c, d):
    first = (0, 8, 12) if d.itemsize == 8 else (0, 16, 32)
    (load_a, a_list), (load_b, b_list), (load_c, c_list) = map(load_registers, range(3), first, (a, b, c))
    load_d, d_list = load_registers(3, first[2], d)
    multiply = f"{opcode} {d_list}, {a_list}, {b_list}, {c_list};"
    execute(load_d + load_a + load_b + load_c + multiply + store_registers(3, d_list), a, b, c, d)
    return d


@on_both
@pytest.mark.parametrize(
    "case",
    [
        "16 8 f16 f32",
        "16 8 f16 f16",
        "16 16 f16 f16",
        "16 8 bf16 f32",
        "16 4 tf32 f32",
        "16 8 tf32 f32",
        "8 16 s8 s32",
        "16 16 u8 s32",
        "16 32 s8 s32",
        "16 32 e4m3 f32",
        "16 32 e5m2 f32",
        "8 4 f64 f64",
        "16 4 f64 f64",
        "16 16 f64 f64",
    ],
)
def test_mma(execute, case):
    m, k, source, result = (int(word) if word.isdigit() else word for word in case.split())
    a, b, c = small_integers(source, m, k), small_integers(source, 8, k)[::-1], small_integers(result, m, 8)
    places = accumulator_places(m, 8)
    operands = [fragments(x, operand_places(len(x), k, x.itemsize)) for x in (a, b)] + [fragments(c, places)]
    opcode = f"mma.sync.aligned.m{m}n8k{k}.row.col.{result}.{source}.{source}.{result}"
    d = multiply_fragments(execute, opcode, *operands, np.zeros_like(operands[2]))
    np.testing.assert_array_equal(d, fragments(a.astype(float) @ b.astype(float).T + c, places))


@on_both
@pytest.mark.parametrize("result", ["f16", "f32"])
@pytest.mark.parametrize("layouts", ["row.col", "col.row"])
def test_mma_of_volta(execute, layouts, result):
    """Four products at once: each belongs to a quad of lanes and the quad 16 above it."""
    a, b, c = small_integers("f16", 4, 8, 4), small_integers("f16", 4, 4, 8), small_integers(result, 4, 8, 8)
    lanes = [(lane // 4 % 4, lane % 4, 4 * (lane >= 16)) for lane in range(32)]
    if layouts == "row.col":
        a_places = [[(q, t + high, i) for i in range(4)] for q, t, high in lanes]
    else:
        a_places = [[(q, i + high, t) for i in range(4)] for q, t, high in lanes]
    b_places = [[(q, k, n) for q, n, k in thread] for thread in a_places]
    places = [
        [
            (q, t + high, i) if result == "f16" else (q, t % 2 + (i & 2) + high, (i & 4) + (t & 2) + i % 2)
            for i in range(8)
        ]
        for q, t, high in lanes
    ]
    operands = fragments(a, a_places), fragments(b, b_places), fragments(c, places)
    opcode = f"mma.sync.aligned.m8n8k4.{layouts}.{result}.f16.f16.{result}"
    d = multiply_fragments(execute, opcode, *operands, np.zeros_like(operands[2]))
    np.testing.assert_array_equal(d, fragments(a.astype(float) @ b.astype(float) + c, places))


COPY_TO_SHARED = """mov.u32 %r150, %t;
copy: mad.wide.u32 %d15, %r150, 4, %arg0; ld.global.b32 %r151, [%d15];
mad.lo.u32 %r152, %r150, 4, %smem; st.shared.b32 [%r152], %r151;
mov.u32 %r153, %ntid.x; add.u32 %r150, %r150, %r153; setp.lt.u32 %p15, %r150, {words}; @%p15 bra copy;
fence.proxy.async; bar.sync 0;"""


def swizzle(offset, width):
    return offset ^ (offset // 128 % (width // 16)) * 16 if width else offset


def place_operand(image, start, matrix, width, mn_major):
    """Lays out (rows, k) in `image`, and returns its descriptor."""
    size, line = matrix.itemsize, width or 16
    leading, stride = 4096, 1024 if width else 256
    for (row, k), value in np.ndenumerate(matrix):
        if not mn_major:
            offset = row // 8 * stride + row % 8 * line + k * size % line + k * size // line * leading
        elif width:
            offset = k // 8 * stride + k % 8 * line + row * size % line + row * size // line * leading
        else:
            offset = k // 8 * leading + k % 8 * line + row * size % line + row * size // line * stride
        image.view(matrix.dtype)[swizzle(start + offset, width) // size] = value
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | (0, 128, 64, 32).index(width) << 62


@on_both
@pytest.mark.parametrize("width", [0, 32, 64, 128])
@pytest.mark.parametrize(
    ("source", "result", "form"),
    [
        ("f16", "f32", "K-major"),
        ("bf16", "f32", "MN-major"),
        ("f16", "f16", "registers"),
        ("tf32", "f32", "registers"),
        ("e4m3", "f32", "K-major"),
        ("s8", "s32", "registers"),
    ],
)
def test_wgmma(execute, source, result, form, width):
    size, mn_major = np.dtype(DTYPES[source]).itemsize, form == "MN-major"
    k, image = 32 // size, np.zeros(32768, np.uint8)
    a, b, c = small_integers(source, 64, k), small_integers(source, 32, k), small_integers(result, 64, 32)
    descriptors = [place_operand(image, start, x, width, mn_major) for start, x in ((0, a), (16384, b))]
    places = accumulator_places(64, 32, 128)
    a_registers, d = fragments(a, operand_places(64, k, size, 128)), fragments(c, places)
    (load_a, a_list), (load_d, d_list) = load_registers(1, 0, a_registers), load_registers(2, 8, d)
    options = ", -1, 1" * (source != "s8") + f", {mn_major:d}" * (size == 2) * (1 if form == "registers" else 2)
    body = f"""{COPY_TO_SHARED.format(words=8192)} {load_a} {load_d}
        shr.u32 %r4, %smem, 4; cvt.u64.u32 %d0, %r4; setp.eq.u32 %p0, %t, %t;
        add.u64 %d1, %d0, {descriptors[0]:#x}; add.u64 %d2, %d0, {descriptors[1]:#x};
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n32k{k}.{result}.{source}.{source}
            {d_list}, {a_list if form == "registers" else "%d1"}, %d2, %p0{options};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {store_registers(2, d_list)}"""
    execute(body.replace("\n", " "), image, a_registers, d, threads=128, shared=32768)
    product = a.astype(float) @ b.astype(float).T
    np.testing.assert_array_equal(d, fragments(c + product * (1 if source == "s8" else -1), places))


@on_both
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_and_stmatrix(execute, count, transposed):
    tiles, held, back = np.arange(256, dtype="u2").reshape(4, 8, 8), np.zeros((32, 8), "u2"), np.zeros((4, 8, 8), "u2")
    names, form = (
        "{" + ", ".join(f"%r{i}" for i in range(count)) + "}",
        f"m8n8.x{count}{'.trans' * transposed}.shared.b16",
    )
    body = f"""ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%at0]; st.shared.v4.b32 [%mine], {{%r0, %r1, %r2, %r3}};
        bar.sync 0; ldmatrix.sync.aligned.{form} {names}, [%mine]; {store_registers(1, names)}
        stmatrix.sync.aligned.{form} [%mine+512], {names}; bar.sync 0;
        ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%mine+512]; st.global.v4.b32 [%at2], {{%r0, %r1, %r2, %r3}};"""
    execute(body, tiles, held, back, stride=16)
    places = [[(i, lane // 4, lane % 4 * 2 + j) for i in range(count) for j in (0, 1)] for lane in range(32)]
    np.testing.assert_array_equal(
        held[:, : 2 * count], fragments(tiles.swapaxes(1, 2) if transposed else tiles, places)
    )
    np.testing.assert_array_equal(back[:count], tiles[:count])


# A card that disagrees about the byte count should fail the test, not hang.
BOUNDED_WAIT = """mov.u32 %r9, 0; again: add.u32 %r9, %r9, 1; setp.gt.u32 %p2, %r9, 100000; @%p2 ret;
    mbarrier.test_wait.parity.shared.b64 %p1, [%smem+2048], 0; @!%p1 bra again;"""


def coordinates(start):
    return "{" + ", ".join(map(str, start)) + "}"


@on_both
@pytest.mark.parametrize(
    ("shape", "box", "start", "width"),
    [
        ((200,), (64,), (160,), 0),
        ((9, 96), (64, 16), (48, -3), 128),
        ((9, 96), (32, 16), (-8, 2), 64),
        ((9, 96), (16, 8), (8, 0), 128),
        ((3, 9, 24), (16, 8, 2), (16, 4, 2), 32),
        ((2, 3, 2, 5, 40), (24, 4, 2, 2, 2), (24, 2, 0, -1, 1), 0),
    ],
)
def test_tma_load_swizzles_and_fills_with_zeros(execute, shape, box, start, width):
    source, image = np.arange(1, np.prod(shape) + 1, dtype="u2").reshape(shape), np.zeros(1024, "u2")
    padded = np.pad(source, 16) if len(shape) < 4 else np.pad(source, [(2, 2)] * 4 + [(16, 16)])
    margins = [(wide - narrow) // 2 for wide, narrow in zip(padded.shape, shape, strict=True)]
    padded = np.pad(padded, [(0, 0)] * (len(shape) - 1) + [(0, 64)])
    tile = padded[tuple(slice(m + s, m + s + n) for m, s, n in zip(margins, start[::-1], box[::-1], strict=True))]
    body = f"""setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%smem+2048], 1; fence.proxy.async; bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%smem+2048], {tile.nbytes};
        @%p0 cp.async.bulk.tensor.{len(box)}d.shared::cluster.global.mbarrier::complete_tx::bytes
            [%smem], [%arg0, {coordinates(start)}], [%smem+2048];
        {BOUNDED_WAIT}
        ld.shared.b32 %r0, [%mine]; st.global.b32 [%at1], %r0;"""
    execute(body.replace("\n", " "), tensor_map(source, box, width), image, arrays=[source], threads=512)
    offsets = [i // box[0] * (width or 2 * box[0]) + i % box[0] * 2 for i in range(tile.size)]
    np.testing.assert_array_equal(image[[swizzle(offset, width) // 2 for offset in offsets]], tile.ravel())


@on_both
@pytest.mark.parametrize(
    ("type", "reduction", "combine"),
    [
        ("f16", None, lambda old, new: new),
        ("f32", "add", np.add),
        ("bf16", "max", np.maximum),
        ("s32", "min", np.minimum),
    ],
)
def test_tma_store_clips_and_reduces(execute, type, reduction, combine):
    tile, target = small_integers(type, 8, 16), small_integers(type, 10, 24)
    expected = target.copy()
    expected[5:, 16:] = combine(target[5:, 16:], tile[:5, :8])
    opcode = "cp.async.bulk.tensor.2d.global.shared::cta"
    opcode = opcode.replace("cp.", "cp.reduce.") + f".{reduction}" if reduction else opcode
    body = f"""{COPY_TO_SHARED.format(words=tile.nbytes // 4)}
        setp.eq.u32 %p0, %t, 0; @%p0 {opcode}.bulk_group [%arg1, {{16, 5}}], [%smem];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    execute(body, tile, tensor_map(target, (16, 8), element_type=type), arrays=[target])
    np.testing.assert_array_equal(target, expected)


@on_both
def test_a_row_that_ends_within_16_bytes_is_loaded_exactly_but_stored_whole(execute):
    tensor, loaded = np.arange(1, 49, dtype="u2").reshape(2, 24), np.zeros(64, "u2")
    before = tensor.copy()
    body = f"""setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%smem+2048], 1; fence.proxy.async; bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%smem+2048], 16;
        @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [%smem], [%arg0, {{16, 0}}], [%smem+2048];
        {BOUNDED_WAIT} ld.shared.b32 %r0, [%mine]; st.global.b32 [%at1], %r0;
        st.shared.b32 [%mine], 0x630063; fence.proxy.async; bar.sync 0;
        @%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%arg0, {{16, 1}}], [%smem];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    execute(body.replace("\n", " "), tensor_map(tensor, (8, 1), extents=(19, 2)), loaded, arrays=[tensor])
    assert loaded[:8].tolist() == [17, 18, 19, 0, 0, 0, 0, 0]
    assert tensor.ravel().tolist() == before.ravel().tolist()[:40] + [99] * 8
