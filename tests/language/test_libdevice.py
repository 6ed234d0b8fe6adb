"""libdevice against references that share nothing with it. The accuracy script holds the functions and the bounds."""

import importlib.util
import itertools
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.errors import CompilationError
from tilewright.language.extra import libdevice

special = pytest.importorskip("scipy.special")
pytest.importorskip("mpmath")
spec = importlib.util.spec_from_file_location(
    "measure_accuracy", Path(__file__).parents[2] / "scripts/measure_accuracy.py"
)
spec.loader.exec_module(accuracy := importlib.util.module_from_spec(spec))

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [np.float32, np.float64]
MODES = "rn", "rz", "rd", "ru"
rng = np.random.default_rng(0)


def interpret(kernel, grid, *args):
    kernel[grid](*args, target="interpreter")


def call(name, *inputs, dtype=None):
    return accuracy.evaluate(interpret, getattr(libdevice, name), *inputs, dtype=dtype)


def edges(dtype, arity=1):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 3, 1000, info.max, np.inf]
    values = [*sizes, *(-float(size) for size in sizes), np.nan]
    return [np.array(column, dtype) for column in zip(*itertools.product(values, repeat=arity), strict=True)]


def any_bits(dtype, count):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def assert_identical(got, expected):
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def check_accuracy(launch, name, dtype, count):
    function = accuracy.FUNCTIONS[name]
    pairs = zip(accuracy.arguments(function, dtype, count, seed=1), edges(dtype, function.arity), strict=True)
    inputs = [np.concatenate(pair) for pair in pairs]
    got = accuracy.evaluate(launch, getattr(libdevice, name), *inputs)
    errors = accuracy.errors(function, got, inputs)
    assert errors.max() <= function.bounds[dtype is np.float64], [x[errors.argmax()] for x in (*inputs, got)]
    exact_zero = (got == 0) & (inputs[0] == 0)
    expected = function.quick(*(x.astype(np.float64) for x in inputs))
    np.testing.assert_array_equal(np.signbit(got[exact_zero]), np.signbit(expected[exact_zero]))


@pytest.mark.parametrize("dtype, count", [(np.float32, 3000), (np.float64, 150)])
@pytest.mark.parametrize("name", accuracy.FUNCTIONS)
def test_accuracy(name, dtype, count):
    check_accuracy(interpret, name, dtype, count)


@pytest.mark.parametrize(
    "name, dtype", [("pow", np.float32), ("sin", np.float32), ("tanh", np.float32), ("log", np.float64)]
)
def test_accuracy_on_every_target(launch, name, dtype):
    check_accuracy(launch, name, dtype, 300)


def test_the_measure_sees_an_error():
    for dtype in FLOATS:
        x = np.array([0.3, np.inf], dtype)
        wrong = np.array([np.exp(x[0]) + 5 * np.spacing(np.exp(x[0])), np.nan], dtype)
        near, missed = accuracy.errors(accuracy.FUNCTIONS["exp"], wrong, [x])
        assert 4 < near < 6 and missed == np.inf


def test_the_angles_nearest_to_a_multiple_of_half_pi():
    for x in np.array([16367173 * 2.0**72], np.float32), np.array([6381956970095103 * 2.0**797]):
        assert accuracy.errors(accuracy.FUNCTIONS["cos"], call("cos", x), [x]).max() < 2


def test_results_that_should_be_whole_numbers_are():
    for dtype in FLOATS:
        n = np.arange(1, 9).astype(dtype)
        assert_identical(call("pow", n, np.full(8, 3, dtype)), n * n * n)
        assert_identical(call("pow", np.full(8, -2, dtype), np.arange(8), dtype=dtype), (-2.0) ** (n - 1))
        assert_identical(call("cbrt", n * n * n), n)
        assert_identical(call("log2", 2**n), n)
        assert_identical(call("log10", 10**n), n)
        assert_identical(call("tgamma", n[:7]), np.cumprod(n)[:7] / n[:7])


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 3e-5), (np.float64, 1e-12)])
def test_bessel_functions_of_any_order(dtype, tolerance):
    order, x = rng.integers(0, 20, 400, dtype=np.int32), rng.uniform(0.5, 40, 400).astype(dtype)
    for name, reference, at in ("jn", special.jv, -x), ("yn", special.yv, x):
        expected = reference(order, at.astype(np.float64))
        scale = np.where(x > order, np.maximum(abs(expected), 0.1), abs(expected))
        assert (abs(call(name, order, at) - expected) < tolerance * scale).all()


def ieee_remainder(x, y):
    return math.remainder(x, y) if y != 0 and not math.isinf(x) else math.nan


EXACT = {
    "copysign": np.copysign,
    "nextafter": lambda x, y: np.where(x == y, y, np.nextafter(x, y)),
    "fmod": np.fmod,
    "remainder": np.vectorize(ieee_remainder),
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "round": lambda x: np.where(abs(x) % 1 == 0.5, np.trunc(x) + np.sign(x), np.rint(x)),
    "rint": np.rint,
    "trunc": np.trunc,
    "sqrt": np.sqrt,
    "logb": lambda x: np.where(x == 0, -np.inf, np.where(np.isfinite(x), np.frexp(x)[1] - 1, abs(x))),
    "signbit": np.signbit,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "finitef": np.isfinite,
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", EXACT)
def test_exact_functions(name, dtype):
    columns = edges(dtype, len(getattr(libdevice, name).__signature__.parameters) - 1)
    inputs = [np.concatenate([x, any_bits(dtype, 300), rng.integers(-20, 20, 300).astype(dtype) / 2]) for x in columns]
    assert_identical(call(name, *inputs), EXACT[name](*inputs).astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_exponents(dtype):
    x, reach = np.concatenate([*edges(dtype), any_bits(dtype, 5000)]), 3 * np.finfo(dtype).maxexp
    n = rng.integers(-reach, reach, len(x), dtype=np.int32)
    assert_identical(call("ldexp", x, n, dtype=dtype), np.ldexp(x, n))
    expected = np.where(np.isinf(x), 2**31 - 1, np.where((x == 0) | np.isnan(x), -(2**31), np.frexp(x)[1] - 1))
    assert_identical(call("ilogb", x, dtype=np.int32), expected)


def assert_rounded(stem, inputs, exact, dtype, square=False):
    """The four roundings of each exact result: it lies between down and up, which are equal or neighbours."""
    nearest, inward, down, up = (call(f"{stem}_{mode}", *inputs, dtype=dtype).tolist() for mode in MODES)
    for k, value in enumerate(exact):
        low, high = (Fraction(x) ** (1 + square) if math.isfinite(x) else x for x in (down[k], up[k]))
        adjacent = low < value < high and np.nextafter(dtype(down[k]), dtype(np.inf)) == up[k]
        assert low == value == high or adjacent, [x[k] for x in inputs]
        assert inward[k] == (down[k] if value > 0 else up[k]) and nearest[k] in (down[k], up[k])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "stem, formula",
    [
        ("add", lambda a, b: a + b),
        ("sub", lambda a, b: a - b),
        ("mul", lambda a, b: a * b),
        ("div", lambda a, b: a / b),
        ("rcp", lambda a: 1 / a),
        ("sqrt", lambda a: a),
        ("fma", lambda a, b, c: a * b + c),
    ],
)
def test_directed_arithmetic(stem, formula, dtype):
    parts = edges(dtype, formula.__code__.co_argcount)
    inputs = np.array(
        [np.concatenate([x[::5], any_bits(dtype, 300), rng.normal(size=300).astype(dtype)]) for x in parts]
    )
    inputs = abs(inputs) if stem == "sqrt" else inputs
    inputs = inputs[:, np.isfinite(inputs).all(0) & ((inputs[-1] != 0) | (stem not in ("div", "rcp")))].copy()
    exact = [formula(*map(Fraction, row)) for row in inputs.T.tolist()]
    assert_rounded(stem, list(inputs), exact, dtype, square=stem == "sqrt")


def test_cancelling_terms_round_down_to_minus_zero():
    one = np.ones(1, np.float32)
    assert [np.signbit(call(f"sub_{mode}", one, one)[0]) for mode in MODES] == [False, False, True, False]
    assert [np.signbit(call(f"fma_{mode}", one, one, -one)[0]) for mode in MODES] == [False, False, True, False]


@pytest.mark.parametrize(
    "stem, source, to",
    [("int2float", np.int32, np.float32), ("ull2float", np.uint64, np.float32), ("ll2double", np.int64, np.float64)],
)
def test_directed_conversions_to_float(stem, source, to):
    x = np.concatenate([np.array([np.iinfo(source).min, np.iinfo(source).max, 0, 1], source), any_bits(source, 200)])
    assert_rounded(stem, [x], x.tolist(), to)


def test_other_directed_conversions():
    x = np.array([1e300, -1e300, 1e-300, -1e-300, 0.1, -0.1, 0.5])
    assert_rounded("double2float", [x], map(Fraction, x.tolist()), np.float32)
    x = np.array([-2.5, 1.5, 3e9], np.float32)
    found = [call(f"float2int_{mode}", x, dtype=np.int32).tolist()[:2] for mode in MODES]
    assert found == [[-2, 2], [-2, 1], [-3, 1], [-2, 2]]
    assert call("float2uint_rd", x, dtype=np.uint32).tolist() == [0, 1, 3_000_000_000]


def low_24(x):
    return (x + 2**23) % 2**24 - 2**23


@pytest.mark.parametrize(
    "name, arity, formula",
    [
        ("clz", 1, lambda x: 32 - (x % 2**32).bit_length()),
        ("popc", 1, lambda x: (x % 2**32).bit_count()),
        ("ffs", 1, lambda x: (x & -x).bit_length()),
        ("brev", 1, lambda x: int(f"{x % 2**32:032b}"[::-1], 2)),
        ("mulhi", 2, lambda x, y: x * y >> 32),
        ("mul24", 2, lambda x, y: low_24(x) * low_24(y)),
        ("hadd", 2, lambda x, y: (x + y) >> 1),
        ("rhadd", 2, lambda x, y: (x + y + 1) >> 1),
        ("sad", 3, lambda x, y, z: abs(x - y) + z),
        (
            "byte_perm",
            3,
            lambda x, y, s: sum((((y << 32 | x % 2**32) >> 8 * (s >> 4 * k & 7)) & 255) << 8 * k for k in range(4)),
        ),
    ],
)
def test_integer_functions(name, arity, formula):
    inputs = [np.concatenate([np.array([0, -1, -(2**31)], np.int32), any_bits(np.int32, 100)]) for _ in range(arity)]
    expected = [formula(*row) % 2**32 for row in zip(*(x.tolist() for x in inputs), strict=True)]
    assert call(name, *inputs, dtype=np.uint32).tolist() == expected


def test_the_remaining_functions_on_ordinary_arguments():
    x = rng.uniform(0.1, 1.5, 50).astype(np.float32)
    for name in "exp", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh":
        np.testing.assert_allclose(call(f"fast_{name}f", x), accuracy.FUNCTIONS[name].quick(x), rtol=1e-6)
    np.testing.assert_allclose(call("fast_powf", x, x), x**x, rtol=1e-6)
    np.testing.assert_allclose(call("norm3d", *[x * 1e30] * 3), x * 1e30 * 3**0.5, rtol=1e-6)
    np.testing.assert_allclose(call("rnorm4d", *[x * 1e-30] * 4), 0.5e30 / x, rtol=1e-6)
    wide = x.astype(np.float64) / 3
    words = (call(f"double2{half}int", wide, dtype=np.int32) for half in ("hi", "lo"))
    assert_identical(call("hiloint2double", *words, dtype=np.float64), wide)


@tw.jit
def mixed_arguments(x, out):
    half = tl.load(x + tl.arange(0, 4))
    tl.static_assert(tl.exp(half).dtype == tl.float16 and tl.extra.cuda.libdevice.isnan(half).dtype == tl.int1)
    tl.store(out + tl.arange(0, 4), tl.extra.hip.libdevice.pow(half.to(tl.float64), 0.1) + libdevice.pow(2, half))


def test_numbers_take_the_tile_s_type_and_halves_are_accepted():
    x, out = np.arange(4, dtype=np.float16), np.zeros(4)
    interpret(mixed_arguments, (1,), x, out)
    np.testing.assert_allclose(out, x.astype(np.float64) ** 0.1 + 2.0**x, rtol=1e-15)


def test_an_integer_argument_is_refused_at_its_line():
    with pytest.raises(CompilationError, match=r"(?s)tanh\(\) takes floats for `arg0`, not int32.*FN\("):
        call("tanh", np.arange(3, dtype=np.int32))
