"""Fits the polynomials of `tilewright.language.numerics`, and writes them to its `coefficients.py`.

    python scripts/fit_coefficients.py        (needs mpmath; about half a minute)

Each polynomial has the lowest degree whose weighted minimax error, found by Remez's exchange on a fine grid, is under
the fit's tolerance. The weight turns an error in the polynomial into the relative error of the function that uses it.
"""

from __future__ import annotations

import functools
import itertools
import struct
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

mp.mp.dps = 60
OUTPUT = Path(__file__).parents[1] / "src/tilewright/language/numerics/coefficients.py"
GRID_POINTS = 300
Function = Callable[[mp.mpf], mp.mpf]


class Problem(NamedTuple):
    about: str
    function: Function
    edges: Sequence[float]  # one piece between each pair of neighbours
    weight: Function | None = None  # by default the error counts relative to the function itself
    tolerance: float = 0.3  # in units of half an ulp of 1
    centred: bool = False  # expand about the middle of each piece rather than about zero
    double_edges: Sequence[float] | None = None
    widths: Sequence[int] = (32, 64)


def odd_tail(about: str, function: Function, limit: float, tolerance: float = 0.3) -> Problem:
    """P such that function(x) = x + x^3 P(x^2) up to `limit`."""

    def ratio(z: mp.mpf) -> mp.mpf:
        return function(mp.sqrt(z)) / mp.sqrt(z)

    return Problem(about, lambda z: (ratio(z) - 1) / z, [0, limit**2], lambda z: z / ratio(z), tolerance)


def erfcx(x: mp.mpf) -> mp.mpf:
    return mp.erfc(x) * mp.exp(x * x)


def erfcx_mapped(q: mp.mpf) -> mp.mpf:
    x = 3 * (1 + q) / (1 - q)
    return (1 + 2 * x) * erfcx(x)


def inverse_erf_ratio(w: mp.mpf) -> mp.mpf:
    """erfinv(x) / x where w = -log(1 - x^2)."""
    x = mp.sqrt(-mp.expm1(-w))
    log_complement = -w - mp.log1p(x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_complement, 0.9 * mp.sqrt(w)) / x


def inverse_erf_tail(t: mp.mpf) -> mp.mpf:
    return inverse_erf_ratio(1 / t**2) * t


def stirling_rest(z: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(z)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def hankel(order: int, z: mp.mpf) -> mp.mpc:
    """P + iQ of Hankel's expansion, at x = 1 / sqrt(z)."""
    x = 1 / mp.sqrt(z)
    wave = mp.expj(x - (2 * order + 1) * mp.pi / 4)
    return mp.mpc(mp.besselj(order, x), mp.bessely(order, x)) * mp.sqrt(mp.pi * x / 2) / wave


def y0_regular(x: mp.mpf) -> mp.mpf:
    return mp.bessely(0, x) - 2 / mp.pi * mp.log(x) * mp.besselj(0, x)


def y1_regular(x: mp.mpf) -> mp.mpf:
    return (mp.bessely(1, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(1, x) - 1 / x)) / x


def bessel_problems(order: int) -> dict[str, Problem]:
    power, edges, far = ("", " / x")[order], [0, 2, 5, 8], [0, 1 / 64]

    def envelope(x: mp.mpf) -> mp.mpf:
        return (1 + x) ** (order + 0.5)

    def small_i(z: mp.mpf) -> mp.mpf:
        return mp.besseli(order, mp.sqrt(z)) / mp.sqrt(z) ** order

    def large_i(t: mp.mpf) -> mp.mpf:
        return mp.besseli(order, 1 / t) * mp.exp(-1 / t) / mp.sqrt(t)

    def j(x: mp.mpf) -> mp.mpf:
        return mp.besselj(order, x) / x**order

    return {
        f"J{order}": Problem(f"J{order}(x){power}", j, edges, envelope, centred=True),
        f"Y{order}": Problem(
            f"Y{order}(x) less its singular terms{power}",
            (y0_regular, y1_regular)[order],
            edges,
            envelope,
            centred=True,
        ),
        f"HANKEL_P{order}": Problem(
            "Hankel's P less 1, in 1 / x^2", lambda z: hankel(order, z).real - 1, far, lambda z: 1
        ),
        f"HANKEL_Q{order}": Problem(
            "x times Hankel's Q, in 1 / x^2", lambda z: hankel(order, z).imag / mp.sqrt(z), far, mp.sqrt
        ),
        f"I{order}_SMALL": Problem(f"I{order}(x){power}, in x^2", small_i, [0, 64], tolerance=0.1),
        f"I{order}_LARGE": Problem(f"I{order}(x) sqrt(x) / exp(x), in 1 / x", large_i, [0, 1 / 8], centred=True),
    }


PROBLEMS = {
    "EXP": Problem(
        "(exp(r) - 1 - r) / r^2",
        lambda r: (mp.expm1(r) - r) / r**2,
        [-0.35, 0.3501],
        lambda r: r * r / abs(mp.expm1(r)),
    ),
    "LOG": Problem(
        "(log(1 + f) - f) / f^2",
        lambda f: (mp.log1p(f) - f) / f**2,
        [-0.293, 0.4143],
        lambda f: f * f / abs(mp.log1p(f)),
        tolerance=0.6,
        widths=[32],
    ),
    "ATANH": Problem(
        "(2 atanh(s) - 2 s - 2 s^3 / 3) / s^5, in s^2",
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
        [0, 0.02944],
        lambda z: z * z / 2,
        tolerance=0.0005,  # pow multiplies this error by up to 745
    ),
    "SINH": odd_tail("(sinh(x) - x) / x^3, in x^2", mp.sinh, 1, tolerance=0.5),
    "TANH": odd_tail("(tanh(x) - x) / x^3, in x^2", mp.tanh, 0.6),
    "SIN": odd_tail("(sin(x) - x) / x^3, in x^2", mp.sin, 0.8),
    "COS": Problem(
        "(cos(x) - 1) / x^2, in x^2", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, [0, 0.64], lambda z: 1.4 * z, 0.1
    ),
    "ASIN": odd_tail("(asin(x) - x) / x^3, in x^2", mp.asin, 0.5),
    "ATAN": odd_tail("(atan(x) - x) / x^3, in x^2", mp.atan, 1),
    "ERF": Problem("erf(x) / x - 1, in x^2", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, [0, 1], lambda z: 1.2, 0.5),
    "ERF_TAIL": Problem(
        "log2(erfc(1 + t))", lambda t: mp.log(mp.erfc(1 + t), 2), [0, 3], lambda t: mp.erfc(1 + t) + 1e-5, widths=[32]
    ),
    "ERFCX": Problem(
        "(1 + 2 x) erfcx(x) - 1, in (x - 3) / (x + 3)", lambda q: erfcx_mapped(q) - 1, [-1, 1], lambda q: 1, 0.5
    ),
    "ERFINV": Problem("erfinv(x) / x, in w = -log(1 - x^2)", inverse_erf_ratio, [0, 6.25], centred=True),
    "ERFINV_TAIL": Problem(
        "t erfinv(x) / x, in t = 1 / sqrt(w)",
        inverse_erf_tail,
        [0.09, 0.25, 0.4],
        centred=True,
        double_edges=[0.036, 0.125, 0.25, 0.4],
    ),
    "LGAMMA": Problem(
        "lgamma(x) / ((x - 1) (x - 2))", lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)), [1, 2, 4, 8], centred=True
    ),
    "STIRLING": Problem("x times what Stirling's formula leaves of lgamma(x), in 1 / x^2", stirling_rest, [0, 1 / 64]),
    "GAMMA": Problem(
        "(gamma(x) - 1) / ((x - 1) (x - 2))", lambda x: (mp.gamma(x) - 1) / ((x - 1) * (x - 2)), [1, 2], centred=True
    ),
    **bessel_problems(0),
    **bessel_problems(1),
}


def alternating_peaks(errors: Sequence[mp.mpf], count: int) -> list[int]:
    """Where the error is largest in each run of one sign; the weaker ends are dropped to leave `count`."""
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(points: list[mp.mpf], values: list[mp.mpf], weights: list[mp.mpf], terms: int, goal: mp.mpf) -> list[mp.mpf]:
    """Coefficients, constant first, with a weighted error under `goal`; none if `terms` cannot reach it."""
    reference = [round((k + 0.4) / (terms + 0.9) * (len(points) - 1)) for k in range(terms + 1)]
    for _ in range(8):
        rows = [[points[i] ** p for p in range(terms)] + [(-1) ** k / weights[i]] for k, i in enumerate(reference)]
        *coefficients, level = mp.lu_solve(rows, [values[i] for i in reference])
        if abs(level) > goal:  # de la Vallee Poussin: no polynomial does better than this level
            return []
        errors = [(mp.polyval(coefficients[::-1], x) - y) * w for x, y, w in zip(points, values, weights, strict=True)]
        worst, reference = max(map(abs, errors)), alternating_peaks(errors, terms + 1)
        if worst < 1.05 * abs(level) or len(reference) <= terms:
            break
    return coefficients if worst < goal else []


def fit_piece(problem: Problem, function: Function, low: float, high: float, width: int) -> tuple[float, list[mp.mpf]]:
    centre = round((low + high) * 32) / 64 if problem.centred else 0.0
    middle, radius = (mp.mpf(low) + high) / 2, (mp.mpf(high) - low) / 2
    grid = [middle - radius * mp.cospi((k + mp.mpf(0.5)) / GRID_POINTS) for k in range(GRID_POINTS)]
    values = [function(x) for x in grid]
    weights = [mp.mpf(problem.weight(x)) for x in grid] if problem.weight else [1 / abs(y) for y in values]
    goal = problem.tolerance * mp.mpf(2) ** (-24 if width == 32 else -53)
    for terms in range(2, 40):
        if coefficients := remez([x - centre for x in grid], values, weights, terms, goal):
            return centre, coefficients
    raise ArithmeticError(f"no polynomial fits {problem.about} on [{low}, {high}]")


def literal(number: mp.mpf, width: int) -> str:
    return repr(float(number)) if width == 64 else f"{struct.unpack('f', struct.pack('f', number))[0]:.8e}"


def wrapped(items: Sequence[str], indent: int) -> str:
    return textwrap.fill(", ".join(items) + ",", 120, initial_indent=" " * indent, subsequent_indent=" " * indent)


def table(name: str, problem: Problem) -> str:
    lines, function = [f"# {problem.about}", f"{name} = {{"], functools.cache(problem.function)
    for width in problem.widths:
        lines.append(f"    {width}: (")
        for low, high in itertools.pairwise((width == 64 and problem.double_edges) or problem.edges):
            centre, coefficients = fit_piece(problem, function, low, high, width)
            print(f"{name}, f{width} on [{low:.4g}, {high:.4g}]: {len(coefficients)} terms", flush=True)
            numbers = wrapped([literal(c, width) for c in coefficients], 12)
            lines += [f"        ({float(high):.6}, {centre}, (", numbers, "        )),"]
        lines.append("    ),")
    return "\n".join([*lines, "}"])


def main() -> None:
    with mp.workprec(1400):
        two_over_pi = f"{int(mp.ldexp(2 / mp.pi, 1280)):x}"
    digits = "\n".join(f'    "{line}"' for line in textwrap.wrap(two_over_pi, 80))
    parts = [
        '"""Written by scripts/fit_coefficients.py: change that, not this.\n\n'
        "A table maps a float's width to pieces. A piece is (upper end, centre, coefficients from the constant up).\n"
        '"""\n\n# fmt: off',
        f"# The hexadecimal digits of 2 / pi after the point\nTWO_OVER_PI = (\n{digits}\n)",
        *(table(name, problem) for name, problem in PROBLEMS.items()),
    ]
    OUTPUT.write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
