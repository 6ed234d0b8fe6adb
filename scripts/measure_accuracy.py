"""Measures the error of libdevice's functions in units in the last place, and prints it as a Markdown table.

    python scripts/measure_accuracy.py [--only REGEX] [--single N] [--double N] [--device cuda]

f32 is compared with SciPy's and NumPy's f64, and f64 with mpmath. A third of the arguments are spread evenly over the
function's busy range, a third crowd its edges, zeros and poles, and a third are random bit patterns.
"""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
from scipy import special

import tilewright as tw
import tilewright.language as tl
from tilewright.language.extra import libdevice

BLOCK = 1024
Launch = Callable[..., object]


class Function(NamedTuple):
    quick: Callable[..., np.ndarray]  # in f64, with IEEE's special cases
    exact: Callable[..., Any]
    bounds: tuple[float, float]  # the promised ulps in f32 and f64
    busy: tuple[float, float] = (-10, 10)
    landmarks: Sequence[float] = (0, 1, -1)
    arity: int = 1
    floor: Callable[..., np.ndarray] | None = None  # a result smaller than this is measured in this one's ulps


def wave_height(x: np.ndarray) -> np.ndarray:
    return np.where(abs(x) > 1, 0.8 / np.sqrt(abs(x)), np.minimum(abs(x) / 2, 0.5))


def bessel(name: str, order: int, bounds: tuple[float, float]) -> Function:
    exact = {"j": mp.besselj, "y": mp.bessely}[name]

    def quick(x: np.ndarray) -> np.ndarray:
        # SciPy loses the phase of a huge argument; Hankel's expansion is exact to f32 long before that.
        a = abs(x) if name == "j" else x
        wave = (np.cos(a) + 1j * np.sin(a)) * np.exp(-0.25j * (2 * order + 1) * np.pi)
        far = wave * (1 + 1j * (4 * order - 1) / (8 * a)) * np.sqrt(2 / np.pi / a)
        far = far.real * np.sign(x) ** order if name == "j" else far.imag
        return np.where(a == np.inf, 0.0, np.where(a > 1e5, far, getattr(special, f"{name}{order}")(x)))

    return Function(quick, lambda x: exact(order, x), bounds, (-20, 20), (0, 2, 5, 8), floor=wave_height)


def inverse_erfc(x: mp.mpf) -> mp.mpf:
    if x > 0.5:
        return mp.erfinv(1 - x) if x < 1.5 else -inverse_erfc(2 - x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y) / x), mp.sqrt(-mp.log(x)))


def quick_inverse_erfc(x: np.ndarray) -> np.ndarray:
    """SciPy's own halves its argument, which loses the smallest subnormal."""
    return np.where(x < 1e-300, -special.ndtri_exp(np.log(x) - math.log(2)) / math.sqrt(2), special.erfcinv(x) + 0.0)


def scaled_erfc(x: mp.mpf) -> mp.mpf:
    return mp.erfc(x) * mp.exp(x * x) if x < 1e10 else 1 / (x * mp.sqrt(mp.pi))


def half_turns(x: np.ndarray, shift: float) -> np.ndarray:
    """sin(pi (x + shift)), with the reduction done exactly."""
    turn = np.fmod(abs(x), 2)
    nearest = np.rint(turn + shift)
    result = np.sin(np.pi * (turn - (nearest - shift))) * (1 - 2 * (nearest % 2)) + 0.0
    return result if shift else result * np.copysign(1, x)


def modified(order: int) -> Callable[[np.ndarray], np.ndarray]:
    scaled = (special.i0e, special.i1e)[order]
    return lambda x: np.copysign(
        np.where(np.isinf(x), x, scaled(x) * np.exp(abs(x) / 2) * np.exp(abs(x) / 2)), x**order
    )


QUARTERS = [k * math.pi / 4 for k in (0, 1, 2, 3, 4, 8, 1000, 166886, 166888)]
EXTREMES = (0, 88.7, -87.3, -103, 709.7, -708.4, -744)
FUNCTIONS = {
    "exp": Function(np.exp, mp.exp, (3, 1.5), (-100, 100), EXTREMES),
    "exp2": Function(np.exp2, lambda x: 2**x, (3, 1.5), (-150, 150), (0, 128, -126, 1024, -1022, -1074)),
    "exp10": Function(special.exp10, lambda x: 10**x, (1.5, 1.5), (-45, 45), (0, 38.5, -45, 308.2, -323)),
    "expm1": Function(np.expm1, mp.expm1, (2, 2), (-3, 3), (*EXTREMES, 0.3466, -0.3466)),
    "log": Function(np.log, mp.log, (1.5, 1.5), (0, 4)),
    "log2": Function(np.log2, lambda x: mp.log(x, 2), (1.5, 1.5), (0, 4)),
    "log10": Function(np.log10, mp.log10, (2, 2), (0, 4)),
    "log1p": Function(np.log1p, mp.log1p, (2, 2), (-1, 4)),
    "pow": Function(np.power, mp.power, (1.5, 1.5), (-2, 30), (1, 2, 0.7071, 1.4142, 250, -250, 2000), 2),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x), (2.5, 2), (0, 4)),
    "cbrt": Function(np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), (1, 1)),
    "rcbrt": Function(lambda x: 1 / np.cbrt(x), lambda x: mp.sign(x) / mp.cbrt(abs(x)), (2, 2)),
    "hypot": Function(np.hypot, mp.hypot, (1.5, 1.5), arity=2),
    "rhypot": Function(lambda x, y: 0.5 / np.hypot(x / 2, y / 2), lambda x, y: 1 / mp.hypot(x, y), (3, 3), arity=2),
    "sin": Function(np.sin, mp.sin, (2, 2), (-100, 100), QUARTERS),
    "cos": Function(np.cos, mp.cos, (2, 2), (-100, 100), QUARTERS),
    "tan": Function(np.tan, mp.tan, (4.5, 4), (-100, 100), QUARTERS),
    "sinpi": Function(lambda x: half_turns(x, 0), mp.sinpi, (2, 2)),
    "cospi": Function(lambda x: half_turns(x, 0.5), mp.cospi, (2, 2), landmarks=(0, 0.5, -1.5)),
    "asin": Function(np.arcsin, mp.asin, (3.5, 3), (-1, 1), (0, 0.5, 1, -1)),
    "acos": Function(np.arccos, mp.acos, (2.5, 2), (-1, 1), (0, 0.5, -0.5, 1, -1)),
    "atan": Function(np.arctan, mp.atan, (2.5, 2)),
    "atan2": Function(np.arctan2, mp.atan2, (3, 2.5), arity=2),
    "sinh": Function(np.sinh, mp.sinh, (2.5, 2.5), landmarks=(0, 1, 89.4, 710.4)),
    "cosh": Function(np.cosh, mp.cosh, (2, 2), landmarks=(0, 1, 89.4, 710.4)),
    "tanh": Function(np.tanh, mp.tanh, (2.5, 2), (-4, 4), (0, 0.6, 9, 19)),
    "asinh": Function(np.arcsinh, mp.asinh, (3, 2.5)),
    "acosh": Function(np.arccosh, mp.acosh, (4, 3), (1, 5)),
    "atanh": Function(np.arctanh, mp.atanh, (3.5, 2.5), (-1, 1)),
    "erf": Function(special.erf, mp.erf, (2, 2), (-5, 5)),
    "erfc": Function(special.erfc, mp.erfc, (4, 4), (-4, 11), (0, 1, 10, 26.5, 27.2)),
    "erfcx": Function(special.erfcx, scaled_erfc, (4, 4), landmarks=(0, -9.3, -26.6)),
    "normcdf": Function(special.ndtr, mp.ncdf, (5, 5), (-14, 6), (0, -38)),
    "erfinv": Function(lambda x: np.copysign(special.erfinv(x), x), mp.erfinv, (4, 4), (-1, 1), (0, 1, -1, 0.99903)),
    "erfcinv": Function(quick_inverse_erfc, inverse_erfc, (4.5, 4.5), (0, 2), (0, 1, 2, 0.00097)),
    "normcdfinv": Function(special.ndtri, lambda x: -mp.sqrt(2) * inverse_erfc(2 * x), (5, 5), (0, 1), (0, 0.5, 1)),
    "lgamma": Function(
        lambda x: np.where(np.isinf(x), np.inf, np.where(abs(x) < 1e-300, -np.log(abs(x)), special.gammaln(x))),
        lambda x: mp.loggamma(x).real,
        (5, 5),
        (-12, 20),
        (0, 1, 2, 8, -1, -3),
        floor=lambda x: np.where((x < -1) & (x > -20), 1 + abs(special.gammaln(-x)), 0),
    ),
    "tgamma": Function(special.gamma, mp.gamma, (6, 6), (-40, 40), (0, 1, 8, -1, -8, 171.6, -175.5)),
    "j0": bessel("j", 0, (4, 4)),
    "j1": bessel("j", 1, (4, 4)),
    "y0": bessel("y", 0, (6, 6)),
    "y1": bessel("y", 1, (6, 6)),
    "cyl_bessel_i0": Function(modified(0), lambda x: mp.besseli(0, x), (5, 5), (-20, 20), (0, 8, 91.8, 713.9)),
    "cyl_bessel_i1": Function(modified(1), lambda x: mp.besseli(1, x), (5, 5), (-20, 20), (0, 8, 91.8, 713.9)),
}


@tw.jit
def apply(out: tl.tensor, inputs: Any, n: tl.tensor, FN: tl.constexpr, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, FN(*[tl.load(x + i, mask=i < n) for x in inputs]), mask=i < n)


def launch_on_host(kernel: Any, grid: tuple[int], *args: Any) -> None:
    kernel[grid](*args)


def launch_on_cuda(kernel: Any, grid: tuple[int], out: np.ndarray, inputs: Sequence[np.ndarray], *rest: Any) -> None:
    import torch

    there = torch.from_numpy(out).cuda()
    kernel[grid](there, tuple(torch.from_numpy(x).cuda() for x in inputs), *rest)
    out[:] = there.cpu().numpy()


def evaluate(launch: Launch, fn: object, *inputs: np.ndarray, dtype: Any = None) -> np.ndarray:
    out = np.empty(len(inputs[0]), dtype or inputs[-1].dtype)
    launch(apply, (tw.cdiv(len(out), BLOCK),), out, inputs, len(out), fn, BLOCK)
    return out


def arguments(function: Function, dtype: Any, count: int, seed: int = 0) -> list[np.ndarray]:
    rng, third = np.random.default_rng(seed), count // 3
    columns = []
    for _ in range(function.arity):
        spots = rng.choice(function.landmarks, third)
        distances = rng.uniform(-1, 1, third) * 2 ** -rng.uniform(0, np.finfo(dtype).nmant + 1, third)
        patterns = np.frombuffer(rng.bytes(third * np.dtype(dtype).itemsize), dtype)
        parts = rng.uniform(*function.busy, third), spots + distances * np.maximum(abs(spots), 1) ** 0.5
        columns.append(np.concatenate([*(part.astype(dtype) for part in parts), patterns]))
    return columns


def exact_distance(function: Function, got: float, inputs: Sequence[float], unit: float) -> float:
    """For f64, where `function.quick` is not good enough to judge the last bits."""
    with mp.workprec(120):
        return float(abs(function.exact(*map(mp.mpf, inputs)) - got) / unit)


@np.errstate(all="ignore")
def errors(function: Function, got: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Each result's error in ulps. A wrong infinity or NaN counts as infinite."""
    wide = [x.astype(np.float64) for x in inputs]
    expected = function.quick(*wide)
    rounded = expected.astype(got.dtype)
    size = np.fmax(abs(expected), function.floor(*wide) if function.floor else 0)
    unit = np.spacing(np.fmin(size, np.finfo(got.dtype).max / 1.5).astype(got.dtype)).astype(np.float64)
    found = abs(got - expected) / unit
    if got.dtype == np.float64:
        tame = (got != 0) | (expected != 0)  # mpmath need not confirm an underflow, and can take long over one
        for i in np.flatnonzero(np.isfinite(found) & tame & np.all(np.isfinite(wide) & np.not_equal(wide, 0), axis=0)):
            found[i] = exact_distance(function, got[i], [x[i] for x in wide], unit[i])
    agree = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(np.isfinite(got) & np.isfinite(rounded), found, np.where(agree, 0, np.inf))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="functions whose name matches this expression")
    parser.add_argument("--single", type=int, default=3_000_000, help="arguments to try in f32")
    parser.add_argument("--double", type=int, default=6000, help="arguments to try in f64")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    launch, failed = launch_on_host if args.device == "cpu" else launch_on_cuda, False
    print("| Function | f32 | f64 |\n|---|---|---|")
    for name, function in FUNCTIONS.items():
        if not re.search(args.only, name):
            continue
        cells = []
        for dtype, count, bound in zip(
            (np.float32, np.float64), (args.single, args.double), function.bounds, strict=True
        ):
            inputs = arguments(function, dtype, count)
            found = errors(function, evaluate(launch, getattr(libdevice, name), *inputs), inputs)
            worst = found.argmax()
            cells.append(f"{found[worst]:.1f}")
            if found[worst] > bound:
                cells[-1] += f" (over {bound}, at {', '.join(repr(float(x[worst])) for x in inputs)})"
                failed = True
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
