"""The builtins that the language writes in terms of simpler ones, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from front_end import function_of
from numpy.testing import assert_allclose, assert_array_equal
from support.ir_text import interpret

import tilewright as tw
import tilewright.language as tl
from tilewright.frontend import Parameter, Settings, Target, build_kernel

TILES = """
@tw.jit
def places(shape):
    count: tl.constexpr = tl.zeros(shape, tl.int8).numel
    return tl.arange(0, count).reshape(shape)

@tw.jit
def collatz(n, limit):
    steps = 0
    while n != 1:
        if steps == limit:
            return -1
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps

@tw.jit
def swap(a, b):
    return b, a
"""
rng = np.random.default_rng(0)
X = rng.permutation(60).reshape(6, 10).astype(np.int32)


def computed(launch, code, expected, x=X):
    """Runs `code`, which makes `y` from the tile `x` and the run-time integer `i`, which is 2."""
    out = np.zeros(np.shape(expected), np.asarray(expected).dtype)
    body = f"x = tl.load(source + places({x.shape}))\n{code if 'y = ' in code else f'y = {code}'}\n"
    body += f"tl.static_assert(y.shape == {out.shape}, f'{{y.shape}}')\ntl.store(out + places(y.shape), y)"
    launch(function_of(body, ["source", "out", "i"], TILES), 1, np.ascontiguousarray(x), out, 2)
    return out


@pytest.fixture
def interpreted():
    return lambda kernel, grid, *args: kernel[(grid,)](*args, target="interpreter")


@pytest.mark.parametrize(
    "index",
    ["1", "-1, 3", ":, 2:7", "::-1, 1::4", "..., -1", "None, 4:, None, 0", "i", ":, -i", "i, 8:2:-2", "i - 1, i"],
)
def test_indexing(interpreted, index):
    expected = eval(f"X[{index}]", {"X": X, "i": 2})
    assert_array_equal(computed(interpreted, f"x[{index}]", expected), expected)


@pytest.mark.parametrize(
    "statement",
    ["y[1] = 0", "y[i, -1] = -5", "y[:, 2:7] = x[:, :5]", "y[::-2, 1::3] = x[:3, :3]", "y[1:4, i] += x[0, :3]"],
)
def test_assigning_to_a_part(interpreted, statement):
    names = {"x": X, "y": X.copy(), "i": 2}
    exec(statement, names)
    assert_array_equal(computed(interpreted, f"y = x\n{statement}", names["y"]), names["y"])


def collatz(n, limit):
    steps = 0
    while n != 1 and steps <= limit:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps if steps <= limit else -1


EXPRESSIONS = {
    "x[1:5, ::-3] + x[i, :4]": X[1:5, ::-3] + X[2, :4],
    "x[:, tl.arange(0, 4) * i]": X[:, 0:8:2],
    "tl.cat(x, x[:, :3].flip(0), dim=1)": np.hstack([X, X[::-1, :3]]),
    "tl.interleave(*tl.split(x.reshape(6, -1, 2))[::-1])": X.reshape(6, 5, 2)[..., ::-1].reshape(6, 10),
    "tl.sort(x, 0, descending=True)": -np.sort(-X, 0),
    "tl.topk(x, 3)": -np.sort(-X)[:, :3],
    "tl.argmax(x % 3, 1) * 10 + (x % 3).argmin(1)": ((X % 3).argmax(1) * 10 + (X % 3).argmin(1)).astype(np.int32),
    "tl.histogram(x % 9, 7, mask=x > 9)": np.bincount(X[X > 9] % 9)[:7].astype(np.int32),
    "tl.map_elementwise(collatz, x + 1, 20)": np.vectorize(collatz, [np.int32])(X + 1, 20),
}
SIMPLER = {
    "x.expand_dims((0, -1)).squeeze(0).unsqueeze(1)": X[:, None, :, None],
    "tl.bitonic_merge(tl.abs(tl.arange(0, 8) - 3))": np.sort(abs(np.arange(8, dtype=np.int32) - 3)),
    "tl.topk(x, 4, dim=0, descending=False)": np.sort(X, 0)[:4],
    "tl.argmax(x, None, keep_dims=True)": X.argmax(keepdims=True),
    "tl.cumsum(x, 1, reverse=True)": X[:, ::-1].cumsum(1)[:, ::-1],
    "tl.xor_sum(x, 0) + tl.reduce_or(x, 0)": np.bitwise_xor.reduce(X, 0) + np.bitwise_or.reduce(X, 0),
    "tl.clamp(x, 5, 20)": X.clip(5, 20),
    "tl.map_elementwise(swap, x, pack=2)": X.reshape(6, 5, 2)[..., ::-1].reshape(6, 10),
    "tl.join(*tl.swizzle2d(tl.arange(0, 3), 1, 3, 2, 2))": np.array([[1, 0], [1, 1], [2, 1]]),
}


@pytest.mark.parametrize("code", EXPRESSIONS)
def test_on_every_target(launch, code):
    assert_array_equal(computed(launch, code, EXPRESSIONS[code]), EXPRESSIONS[code])


@pytest.mark.parametrize("code", SIMPLER)
def test_in_the_interpreter(interpreted, code):
    assert_array_equal(computed(interpreted, code, SIMPLER[code]), SIMPLER[code])


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_sorting_keeps_nans_and_infinities(interpreted, dtype):
    x = np.array([3, -np.nan, -np.inf, 0, np.inf, -2.5, np.nan], dtype)
    assert_array_equal(computed(interpreted, "tl.sort(x)", x, x), np.sort(x))


def test_an_integer_becomes_bfloat16_by_way_of_float32(launch):
    x = np.int32([2**27 + 2**19 + 1] * 2)  # just over a tie in bfloat16, and exactly on it once rounded to float32
    code = f"tl.where(places((2,)) == 0, x.to(tl.bfloat16), tl.cast({x[0]}, tl.bfloat16))"
    assert computed(launch, code, [0.0, 0.0], x).tolist() == [2**27] * 2


def test_argmax_ignores_nans(interpreted):
    x = np.array([[np.nan, 1, 5, 5], [np.nan] * 4], np.float32)
    assert computed(interpreted, "tl.argmax(x, 1)", [0, 0], x).tolist() == [2, 0]


def test_softmax_along_the_last_axis(interpreted):
    x = X.astype(np.float32) / 10
    assert_allclose(computed(interpreted, "tl.softmax(x, 1)", x, x), np.exp(x) / np.exp(x).sum(1)[:, None], 1e-5)


@pytest.mark.parametrize(
    ("name", "model"), [("float8e4b8", ml_dtypes.float8_e4m3fnuz), ("float8e5b16", ml_dtypes.float8_e5m2fnuz)]
)
def test_floats_that_are_held_as_bytes(interpreted, name, model):
    codes = np.arange(256, dtype=np.uint8)
    values = codes.view(model).astype(np.float32)
    assert_array_equal(computed(interpreted, f"x.to(tl.{name}, bitcast=True)", values, codes), values)
    ordered = np.sort(values[~np.isnan(values)])
    ties = (ordered[1:] + ordered[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.float32(0)), np.float32([-0.0, 1e30, -np.inf])])
    expected = x.clip(ordered[0], ordered[-1]).astype(model).view(np.uint8)
    assert_array_equal(computed(interpreted, f"x.to(tl.{name}).to(tl.uint8, bitcast=True)", expected, x), expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32x3", 1e-5), ("bf16x3", 1e-3), ("bf16x6", 1e-5)])
def test_products_of_split_operands(precision, tolerance):
    body = f"x = tl.load(p + places((16, 16)))\ntl.store(p + places((16, 16)), tl.dot(x, x, x, {precision!r}))"
    arguments = {"p": Parameter(tl.pointer_type(tl.float32))}
    kernel = build_kernel(function_of(body, arguments, TILES), arguments, Settings(Target("cuda", 90, 32)))
    x = rng.standard_normal((16, 16)).astype(np.float32)
    expected = x.astype(np.float64) @ x + x
    interpret(kernel, x)
    assert_allclose(x, expected, rtol=0, atol=tolerance)


def test_a_product_of_microscaled_tiles(interpreted):
    packed = rng.integers(0, 256, (4, 32), dtype=np.uint8)
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(4, 64)
    exponents = packed[:, :2] % 4 + 126
    scaled = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * np.repeat(2.0 ** (exponents - 127.0), 32, 1)
    code = "s = x[:, :2] % 4 + 126\ny = tl.dot_scaled(x, s, 'e2m1', x.T, s, 'e2m1')"
    assert_array_equal(computed(interpreted, code, scaled @ scaled.T, packed), scaled @ scaled.T)


@tw.jit
def shifted_windows(x, by_pointer, by_descriptor, rows, cols):
    top, left = tl.program_id(0) * 4, tl.program_id(1) * 8
    source = tl.make_block_ptr(x, (rows, cols), (12, 1), (top, left), (4, 8), (1, 0)).advance((-1, 2))
    target = tl.make_block_ptr(by_pointer, (rows, cols), (12, 1), (top, left), (4, 8), (1, 0))
    tl.store(target, tl.load(source, boundary_check=(0, 1), padding_option="nan"), boundary_check=(0, 1))
    block = tl.make_tensor_descriptor(x, (rows, cols), (12, 1), (4, 8)).load((top - 1, left + 4))
    tl.make_tensor_descriptor(by_descriptor, (rows, cols), (12, 1), (4, 8)).atomic_add((top, left), block)


def test_block_pointers_and_descriptors_check_every_bound(launch):
    x = rng.integers(1, 99, (6, 12)).astype(np.float32)
    by_pointer, by_descriptor = np.ones_like(x), np.ones_like(x)
    launch(shifted_windows, (2, 2), x, by_pointer, by_descriptor, 6, 10)
    assert_array_equal(by_pointer[:, :10], np.pad(x[:5, 2:10], ((1, 0), (0, 2)), constant_values=np.nan))
    assert_array_equal(by_descriptor[:, :10], 1 + np.pad(x[:5, 4:10], ((1, 0), (0, 4))))
    assert (by_pointer[:, 10:] == 1).all() and (by_descriptor[:, 10:] == 1).all()


@tw.jit
def raise_to(tops, x):
    i = tl.arange(0, 8)
    tl.atomic_max(tops + i % 4, tl.load(x + tl.program_id(0) * 8 + i), mask=i != 5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_atomic_maximum_of_floats(launch, dtype):
    x, tops = (rng.standard_normal((3, 8)) - 1).astype(dtype), np.full(4, -np.inf, dtype)
    launch(raise_to, 3, tops, x)
    x[:, 5] = -np.inf
    assert_array_equal(tops, x.reshape(6, 4).max(0))


@tw.jit
def signal(flags, out):
    i = tl.arange(0, 4)
    tl.atomic_store(flags + i, 7, mask=i < 3)
    tl.store(out + i, tl.atomic_load(flags + i) + tl.atomic_poll(flags + i, 7, timeout_ns=100))


def test_atomic_loads_stores_and_polls(interpreted):
    flags, out = np.zeros(4, np.int32), np.zeros(4, np.int32)
    interpreted(signal, 1, flags, out)
    assert (flags.tolist(), out.tolist()) == ([7, 7, 7, 0], [8, 8, 8, 0])
