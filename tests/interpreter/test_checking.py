"""What `checked` adds to the interpreter's checker: configurations, a GPU's limits, warnings and compiled checks."""

import linecache
import signal
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.checking import checked
from tilewright.errors import KernelError, UnsupportedError
from tilewright.runtime.source import ASTSource


def found(launch, **settings):
    """Each fault's and warning's message, with the source line that it points at."""
    with checked(**settings) as checker:
        launch()
    everything = checker.faults + checker.warnings
    return [(each.message, linecache.getline(each.span.file, each.span.line).strip()) for each in everything]


def floats(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


# ---- Configurations


@tw.autotune([tw.Config({"BLOCK": size}) for size in (4, 8, 32, 64)], key=["n"])
@tw.jit
def increment(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 64)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, mask=i < n) + 1)


@pytest.mark.parametrize("on_device", [False, True])
def test_every_configuration_is_tried_and_only_one_takes_effect(on_device):
    x = np.zeros(16, np.int32)
    ((message, line),) = found(
        lambda: increment[lambda meta: (tw.cdiv(16, meta["BLOCK"]),)](x, 16), on_device=on_device
    )
    assert message.startswith("out-of-bounds store to x[") and "configuration BLOCK: 32" in message
    assert line.startswith("tl.store(x + i")
    assert x.tolist() == [1] * 16
    assert found(lambda: increment[(4,)](x, 16), every_configuration=False, on_device=on_device) == []


def test_at_full_size_the_configurations_are_tried_once_for_each_size():
    def launches(*sizes):
        with checked(on_device=True) as checker:
            for size in sizes:
                increment[lambda meta, size=size: (size // meta["BLOCK"],)](x := np.zeros(size, np.int32), size)
                assert x.tolist() == [1] * size
        return checker.launches

    trials = launches(32) - 1
    assert trials == 3 and launches(32, 32, 32) == trials + 3 and launches(32, 64) == 2 * trials + 2


# ---- Promises and a GPU's limits


@tw.jit
def promising(x, start, wrap, KIND: tl.constexpr):
    i = start + tl.arange(0, 16)
    if KIND == "scalar":
        i = tl.multiple_of(start, 8) + tl.arange(0, 16)
    elif KIND == "runs":
        i = tl.multiple_of(i, 8)
    elif KIND == "rows":
        i = tl.multiple_of(i[None, :] + 24 * tl.arange(0, 2)[:, None], (8, 8))
    elif KIND == "contiguous":
        i = tl.max_contiguous(i % wrap, 8)
    elif KIND == "constant":
        i = tl.max_constancy(i // 8, 8)
    tl.store(x + i, 1.0)


@pytest.mark.parametrize("kind", ["scalar", "runs", "rows", "contiguous", "constant"])
def test_a_false_promise_is_a_fault(kind):
    assert found(lambda: promising[(1,)](floats(64), 8, 16, kind)) == []
    ((message, line),) = found(lambda: promising[(1,)](floats(64), 4, 16, kind))
    assert message.startswith("false promise") and line.startswith("i = tl.m")


@tw.jit
def on_cuda_only(x, SIZE: tl.constexpr):
    if tl.target_info.is_cuda() and SIZE:
        i = tl.arange(0, SIZE)
        a = tl.load(x + i[:, None] * SIZE + i[None, :])
        tl.store(x + 256, tl.sum(tl.dot(a, a)))


def test_a_target_brings_its_branches_and_its_limits(monkeypatch):
    assert found(lambda: on_cuda_only[(1,)](floats(256), 16)) == []
    ((message, _),) = found(lambda: on_cuda_only[(1,)](floats(256), 16), target="sm_80")
    assert message.startswith("out-of-bounds store")
    ((message, _),) = found(lambda: on_cuda_only[(0,)](floats(2), 512), target="sm_80")
    assert message.startswith("on sm_80: out of")
    ((message, _),) = found(lambda: on_cuda_only[(1, 65536)](floats(2), 0), target="sm_80", warn=())
    assert message == "the grid has 65536 programs along axis 1, and sm_80 allows 65535"


# ---- Warnings


@tw.jit
def softmax(x, out, n, OTHER: tl.constexpr):
    i = tl.arange(0, 8)
    row = tl.load(x + tl.program_id(0) * n + i, mask=i < n, other=OTHER)
    discarded = tl.where(row > 0, tl.sqrt(row), 0.0)
    shifted = row - tl.max(row)
    weights = tl.exp(shifted)
    total = tl.sum(weights)
    tl.store(out + tl.program_id(0) * n + i, weights / total + 0 * discarded, mask=i < n)


def test_a_stored_nan_is_traced_to_where_it_arose():
    x = -floats(2, 5)
    assert found(lambda: softmax[(2,)](x, floats(2, 5), 5, -np.inf)) == []
    x[1] = -np.inf
    out = floats(2, 5)
    ((message, line),) = found(lambda: [softmax[(2,)](source, out, 5, -np.inf) for source in (x, out.copy() * np.nan)])
    assert line == "shifted = row - tl.max(row)"
    assert message.startswith("a NaN arises here from -inf - -inf, and reaches out[5]")
    ((message, line),) = found(lambda: softmax[(2,)](out, floats(2, 5), 5, -np.inf))
    assert message.startswith("a NaN is loaded here") and line.startswith("row = tl.load")


def test_warnings_are_faults_only_if_strict():
    for strict in (False, True):
        with checked(strict=strict) as checker:
            softmax[(1,)](np.full(5, -np.inf, np.float32), floats(5), 5, -np.inf)
        assert (len(checker.faults), len(checker.warnings)) == (strict, not strict)


@tw.jit
def variance(x, out, n, CAREFUL: tl.constexpr):
    sums = tl.zeros((4,), tl.float32)
    for start in range(0, n, 4):
        sums += tl.load(x + start + tl.arange(0, 4), mask=start + tl.arange(0, 4) < n, other=0.0)
    i = tl.arange(0, 8)
    centred = tl.load(x + i, mask=i < n, other=0.0) - tl.sum(sums) / n
    if CAREFUL:
        centred = tl.where(i < n, centred, 0.0)
    tl.store(out, tl.sum(centred * centred) / n)


@tw.jit
def product(a, b, out, n, FILL: tl.constexpr):
    i = tl.arange(0, 16)
    at, inside = i[:, None] * n + i[None, :], (i[:, None] < n) & (i[None, :] < n)
    result = tl.dot(tl.load(a + at, mask=inside, other=FILL), tl.load(b + at, mask=inside, other=1.0))
    tl.store(out + at, result, mask=inside)


@tw.jit
def copy(x, out, loaded, stored):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    value = tl.load(x + i, mask=i < loaded)
    tl.store(out + i, value, mask=i < stored)


@pytest.mark.parametrize(
    "launch, good, bad, line",
    [
        (lambda other: softmax[(1,)](floats(5), floats(5), 5, other), -np.inf, 0.0, "total = tl.sum(weights)"),
        (lambda careful: variance[(1,)](floats(6), floats(1), 6, careful), True, False, "tl.store(out, tl.sum("),
        (lambda fill: product[(1,)](floats(5, 5), floats(5, 5), floats(5, 5), 5, fill), 0.0, 1.0, "result = tl.dot("),
        (lambda loaded: copy[(1,)](floats(6), floats(6), loaded, 6), 6, 5, "value = tl.load("),
    ],
)
def test_masked_off_lanes_that_reach_a_result(launch, good, bad, line):
    assert found(lambda: launch(good), warn=["masked"]) == []
    ((message, at),) = found(lambda: launch(bad), warn=["masked"])
    assert "masked off" in message and at.startswith(line)


@tw.jit
def normalise(x, out, HOW: tl.constexpr):
    i = tl.arange(0, 8)
    row = tl.load(x + i)
    if HOW == "widened":
        row = row.to(tl.float32)
    squares = row * row
    if HOW == "clamped":
        squares = tl.minimum(squares, 100.0)
    if HOW == "hidden":
        squares = tl.where(i == 0, 0.0, squares)
    total = tl.sum(squares)
    tl.store(out + i, row * tl.rsqrt(total.to(tl.float32)))


@pytest.mark.parametrize(
    "first, rest, how, lines",
    [
        (300, 1, "", ["squares = row * row"]),
        (200, 200, "", ["total = tl.sum(squares)"]),
        (np.inf, 1, "", []),
        *[(300, 1, how, []) for how in ("widened", "clamped", "hidden")],
    ],
)
def test_an_overflow_of_float16_is_found_though_only_zeros_are_stored(first, rest, how, lines):
    x = np.array([first, *[rest] * 7], np.float16)
    assert [line for _, line in found(lambda: normalise[(1,)](x, floats(8), how), warn=["float16"])] == lines


def test_what_stands_in_for_an_illegal_load_brings_no_warnings():
    x = np.full(1, -np.inf, np.float32)
    ((message, _),) = found(lambda: softmax[(1,)](x, floats(5), 5, -np.inf), warn=["nan", "masked"])
    assert message.startswith("out-of-bounds load")


def test_outputs_that_are_left_unwritten():
    storage = floats(30)
    assert found(lambda: copy[(2,)](floats(12), storage[10:22], 12, 12), warn=["unwritten"]) == []
    ((message, line),) = found(lambda: copy[(1,)](floats(12), storage[10:22].reshape(3, 4), 12, 12), warn=["unwritten"])
    assert message == "4 of the 12 elements of out are never written, from out[2, 0] on"
    assert line.startswith("tl.store(out")


# ---- Inline PTX


@tw.jit
def with_ptx(x, small, out, n):
    i = tl.arange(0, 8)
    loaded = tl.inline_asm_elementwise("ld.global.f32 $0, [$1];", "=f,l", [x + i + n], tl.float32, True, 1)
    text = "{ .reg .b32 t; shl.b32 t, $2, 1; and.b32 $0, t, 0xFEFEFEFE; mov.b32 $1, $2; }"
    twice, same = tl.inline_asm_elementwise(text, "=r,=r,r", [tl.load(small + i)], (tl.uint8, tl.uint8), True, 4)
    tl.store(out + i, loaded + twice + 100.0 * same)


def test_inline_ptx_is_run_and_checked():
    x, small, out = floats(8), np.arange(8, dtype=np.uint8), floats(8)
    assert found(lambda: with_ptx[(1,)](x, small, out, 0)) == []
    assert out.tolist() == (x + 102.0 * small).tolist()
    ((message, line),) = found(lambda: with_ptx[(1,)](x, small, out, 2))
    assert message.startswith("out-of-bounds in inline PTX") and line.startswith("loaded = ")


@tw.jit
def lane_number(out):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1))


def test_inline_ptx_that_sees_threads_is_left_to_the_simulator():
    with pytest.raises(UnsupportedError, match="%laneid(.|\n)*sim:sm_90"):
        lane_number[(1,)](np.zeros(1, np.int32), target="interpreter")


# ---- In compiled code


@tw.jit
def gather_rows(x, rows, out, stride, width):
    i, j = tl.arange(0, 4), tl.arange(0, 8)
    chosen = tl.load(rows + i)
    tile = tl.load(x + chosen[:, None] * stride + j[None, :], mask=j[None, :] < width, other=-1.0)
    tl.store(out + i[:, None] * stride + j[None, :], tile, mask=j[None, :] < width)
    tl.atomic_add(out + tl.max(chosen), 0.0)


@pytest.mark.parametrize("target", ["cpu", "sim:sm_90"])
def test_compiled_code_checks_its_bounds(target):
    def launch(rows, out):
        gather_rows[(1,)](floats(5, 6), np.array(rows, np.int32), out, 6, 6, target=target, check_bounds=True)
        return out

    assert (launch([4, 0, 2, 1], floats(4, 6)) == floats(5, 6)[[4, 0, 2, 1]]).all()
    with pytest.raises(KernelError, match=r"load of x\[-\d\], where only 0 to 29 exist\n.*tile = tl.load"):
        launch([4, 0, -1, 1], floats(4, 6))
    with pytest.raises(KernelError, match=r"store to out\[23\], where only 0 to 22 exist\n.*tl.store"):
        launch([4, 0, 2, 1], np.zeros(23, np.float32))
    far = found(lambda: launch([4, 0, 2**28, 1], floats(4, 6)), on_device=True)
    assert [message.split("[")[0] for message, _ in far] == ["out-of-bounds load of x", "out-of-bounds atomic on out"]


@tw.jit
def nested_sums(x, out, rounds, rows, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in range(rounds):
        for row in range(rows, 0, -1):
            total += tl.load(x + (row - 1) * BLOCK + tl.arange(0, BLOCK))
            total += tl.load(x + (row - 1) * BLOCK + (tl.arange(0, BLOCK) ^ 5))
    tl.store(out + tl.arange(0, BLOCK), total)


@pytest.mark.parametrize("target", ["cpu", "sim:sm_90"])
@pytest.mark.parametrize("block", [16, 512])
def test_a_fault_in_an_early_iteration_outlasts_the_loop(target, block):
    x, out = np.ones(3 * block, np.float32), np.zeros(block, np.float32)
    assert not found(lambda: nested_sums[(1,)](x, out, 2, 3, block, target=target), on_device=True)
    assert not found(lambda: nested_sums[(1,)](x, out, 0, 4, block, target=target), on_device=True)
    faults = found(lambda: nested_sums[(1,)](x, out, 2, 4, block, target=target), on_device=True)
    assert ["^ 5" in line for _, line in faults] == [False, True] and (out == 12).all()


def test_checks_add_no_stores_to_an_inner_loop():
    source = ASTSource(nested_sums, {"x": "*fp32", "out": "*fp32", "rounds": "i32", "rows": "i32"}, {"BLOCK": 128})
    ptx = tw.compile(source, "sm_90", {"check_bounds": True}).asm["ptx"]
    last_load = max(ptx.rfind("ld.global"), ptx.rfind("cp.async.ca"))
    assert 0 < last_load < ptx.index("st.global") and ptx.count("st.global") > 1


STRAY = """import numpy as np
import tilewright as tw
import tilewright.language as tl

@tw.jit
def fine(x):
    tl.store(x, 1)

@tw.jit
def wanderer(x, step):
    tl.store(x + step * (1 + tl.program_id(0)), 1)

fine[(1,)](np.zeros(1))
wanderer[(100_000,)](np.zeros(1), 1 << 44)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the handler knows only Linux")
def test_a_stray_access_on_the_cpu_names_its_kernel(tmp_path):
    (tmp_path / "stray.py").write_text(STRAY)
    done = subprocess.run([sys.executable, tmp_path / "stray.py"], capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGSEGV
    assert done.stderr.count("stray.py:10:1: error: the kernel wanderer reached outside") == 1
    assert "tilewright check" in done.stderr
