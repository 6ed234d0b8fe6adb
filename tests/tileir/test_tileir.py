"""The bridge to CUDA Tile IR. Its rewrites of our own IR need no tools; the rest needs the `tileir` extra.

On a card, `pytest tests/kernels --targets cuda:tileir` checks the values.
"""

import sys

import numpy as np
import pytest
from support.arrays import blank, same, whole
from support.ir_text import interpret

import tilewright as tw
import tilewright.language as tl
from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.ir.parser import parse
from tilewright.passes.boxes import recover_boxes
from tilewright.targets.tileir import toolchain
from tilewright.targets.tileir.expansions import expand
from tilewright.targets.tileir.translation import chains
from tilewright.targets.tileir.views import View, ViewLoad, Views, ViewStore


def has_tools():
    try:
        return bool(toolchain.find_tileiras() and toolchain.writer())
    except tw.UnsupportedError:
        return False


needs_tools = pytest.mark.skipif(not has_tools(), reason=toolchain.INSTALL)


@tw.jit(do_not_specialize=["rows", "depth"])
def matmul(a, b, out, rows, depth, T: tl.constexpr):
    i, j = tl.arange(0, T)[:, None], tl.arange(0, T)[None, :]
    left, total = a + i * depth + j, tl.zeros((T, T), tl.float32)
    for k in range(0, depth, T):
        right = tl.load(b + (k + i) * T + j, mask=k + i < depth, other=0.0)
        total += tl.dot(tl.load(left, mask=(i < rows) & (k + j < depth), other=0.0), right)
        left += T
    tl.store(out + i * T + j, total, mask=i < rows)


def ir_of(kernel, *args):
    """Built for the CPU, which differs only in the default precision of `dot`."""
    return parse(kernel.warmup(*args, grid=(1,), target="cpu").asm["ttir"])


def as_boxes(block):
    """Replaces each access to a view by the box that it stands for, asserting what Tile IR leaves undefined."""
    ops, block.ops, build = block.ops, [], ir.Builder(block)
    for op in ops:
        for inner in op.blocks:
            as_boxes(inner)
        if isinstance(op, ViewLoad | ViewStore):
            view, uppers = op.view.op, []
            pointer = view.pointer
            for index, size, extent, stride in zip(op.index, view.tile, view.extents, view.strides, strict=True):
                start = build.binary("mul", build.cast(index, ir.i64), size)
                build.emit(ir.Assert(build.compare("lt", start, extent), "the tile is outside its view"))
                build.emit(ir.Assert(build.compare("gt", stride, 0), "the stride is not positive"))
                pointer = build(ir.AddPtr(pointer, build.binary("mul", start, stride)))
                uppers.append(build.cast(build.binary("min", build.binary("sub", extent, start), size), ir.i32))
            box = pointer, view.tile, view.strides, (None,) * len(uppers), tuple(uppers), None
            op = ir.BoxStore(*box, op.value) if isinstance(op, ViewStore) else ir.BoxLoad(*box, results=op.results)
        if not isinstance(op, View):
            block.ops.append(op)


def test_a_loop_walks_through_views_made_before_it():
    kernel = ir_of(matmul, *(np.zeros(1, np.float32) for _ in range(3)), 1, 1, 16)
    recover_boxes(kernel)
    Views(kernel)
    quick = next(op for op in kernel.walk() if isinstance(op, ir.For))
    loads = [op for op in quick.body.ops if isinstance(op, ViewLoad)]
    assert [[constant(index) for index in load.index] for load in loads] == [[None, 0], [0, None]]
    assert not any(isinstance(op, View) for op in quick.body.walk())
    expand(kernel.body)
    as_boxes(kernel.body)
    for rows, depth in [(16, 48), (5, 37), (0, 20), (3, 0)]:
        a, b = whole((rows, depth), np.float32), whole((depth, 16), np.float32, seed=1)
        out = blank((16, 16), np.float32)
        interpret(kernel, a, b, out, rows, depth)
        same(out[:rows], a @ b)
        same(out[rows:], np.full((16 - rows, 16), -99))


SPELLED_OUT = {
    "f32": ['unary "rint", %x', 'unary "trunc", %x', "slice %x, axis=0, start=63, length=64, step=-1"],
    "i32": ['unary "clz", %x', 'unary "popcount", %x', 'unary "bit_reverse", %x', 'binary "mulhi", %x, %x'],
    "i8": ['unary "clz", %x', 'unary "popcount", %x', 'unary "bit_reverse", %x'],
}


@pytest.mark.parametrize("dtype,text", [(dtype, text) for dtype, texts in SPELLED_OUT.items() for text in texts])
def test_spelled_out_operations_keep_their_meaning(dtype, text):
    source = f"""
        kernel "k"(%data: *{dtype}) {{
          %i = arange length=64
          %base = broadcast %data, shape=(64)
          %at = addptr %base, %i
          %x = load %at
          %y = {text}
          store %at, %y
        }}"""
    numbers = np.array([0.5, 1.5, 2.5, 0.3, 0, np.inf, 2**23 + 1, 2**22 + 0.5] * 4, np.float32)
    if dtype == "f32":
        want = np.concatenate([numbers, -numbers])
    else:
        want = (whole(64, np.int32, -(2**31), 2**31 - 1) >> np.arange(64) % 32).astype(f"int{dtype[1:]}")
    got, kernel = want.copy(), parse(source)
    expand(kernel.body)
    assert text not in ir.to_text(kernel)
    interpret(source, want)
    interpret(kernel, got)
    assert got.tobytes() == want.tobytes()


@tw.jit
def count_trips(bounds, out):
    trips, last = 0, tl.load(bounds) * 0
    for i in range(tl.load(bounds), tl.load(bounds + 1), tl.load(bounds + 2)):
        trips, last = trips + 1, i
    tl.store(out, trips)
    tl.store(out + 1, last)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
def test_a_loop_of_any_step_ends_where_its_index_would_wrap(dtype):
    low, top = np.iinfo(dtype).min, np.iinfo(dtype).max
    kernel = ir_of(count_trips, blank(3, dtype), blank(2, dtype))
    expand(kernel.body)
    assert not any(isinstance(op, ir.For) for op in kernel.walk())
    rising = [(0, 10, 3), (0, 9, 3), (5, 5, 1), (7, 2, 1), (top - 5, top, 4), (low, top, top - 1)]
    falling = [(7, -2, -4), (2, 7, -1), (low + 5, low, -4), (top, low, low)] if low else []
    for bounds in rising + falling:
        interpret(kernel, np.array(bounds, dtype), out := blank(2, dtype))
        assert out.tolist() == [len(range(*bounds)), [0, *range(*bounds)][-1]]
    interpret(kernel, np.array([7, 2, 0], dtype), out)
    assert out.tolist() == [0, 0]


@tw.jit
def copy_twice(x, y, z, counter, ATOMIC: tl.constexpr):
    i = tl.arange(0, 16)
    tl.store(y + i, tl.load(x + i))
    tl.store(z + i, tl.load(y + 15 - i))
    if ATOMIC:
        tl.atomic_add(counter, 1)


def test_only_accesses_that_may_meet_share_a_chain_of_tokens():
    def found(*args):
        kernel = ir_of(copy_twice, *args)
        return [chains(kernel).get(op) for op in kernel.walk() if isinstance(op, ir.Access)]

    x, y, z, counter = (np.zeros(16, np.int32) for _ in range(4))
    assert found(x, y, z, counter, False) == [None, 0, 0, 1]
    assert len(set(found(x, y, x, counter, False)[::3]) - {None}) == 1
    assert found(x, y, z, counter, True) == [0] * 5


def build(kernel, signature, constants, target="tileir:sm_90"):
    return tw.compile(tw.ASTSource(kernel, signature, constants), target=target)


MATMUL = {"a": "*fp16", "b": "*fp16", "out": "*fp32", "rows": "i32", "depth": "i32", "T": "constexpr"}


@needs_tools
@pytest.mark.parametrize("target", ["tileir:sm_80", "tileir:sm_100"])
def test_matmul_assembles(target):
    assert build(matmul, MATMUL, {"T": 32}, target).asm["cubin"].startswith(b"\x7fELF")


@needs_tools
def test_a_loop_of_any_step_assembles():
    assert build(count_trips, {"bounds": "*i32", "out": "*i32"}, {}).asm["cubin"].startswith(b"\x7fELF")


@needs_tools
def test_refusals_name_the_operation_and_the_line():
    @tw.jit
    def pick(x):
        i = tl.arange(0, 16)
        tl.store(x + i, tl.gather(tl.load(x + i), 15 - i, 0))

    with pytest.raises(tw.UnsupportedError, match=r"(?s)cannot express `gather`.*tl\.gather"):
        build(pick, {"x": "*i32"}, {})
    with pytest.raises(tw.UnsupportedError, match=r"(?s)powers of two.*tl\.zeros"):
        build(matmul, MATMUL, {"T": 24})
    with pytest.raises(tw.UnsupportedError, match="has no sm_70"):
        build(matmul, MATMUL, {"T": 32}, "tileir:sm_70")


def test_missing_tools_are_named_with_the_way_to_install_them(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TILEIRAS_PATH", "/no/such/tileiras")
    with pytest.raises(tw.UnsupportedError, match=r"(?s)/no/such/tileiras.*pip install .*\[tileir\]"):
        build(matmul, MATMUL, {"T": 32})
    monkeypatch.setitem(sys.modules, "cuda.tile._bytecode", None)
    with pytest.raises(tw.UnsupportedError, match=r"(?s)cuda-tile.*pip install .*\[tileir\]"):
        toolchain.writer()
