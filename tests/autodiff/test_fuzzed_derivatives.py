"""A seeded slice of the fuzzer's check of derivatives, and proof that it would notice a wrong one."""

import pytest
from fuzz import generator, smooth
from fuzz.derivatives import check_derivatives
from support.arrays import each

from tilewright.autodiff.transform import adjoints, partials


@each(
    "source,seed",
    [*((smooth, seed) for seed in (0, 1, 2, 4, 6, 7, 13, 2893)), *((generator, seed) for seed in (9, 11, 14, 17, 25))],
)
def test_both_modes_agree_with_finite_differences(source, seed):
    assert check_derivatives(source.generate(seed).text(), "interpreter")


CASE = """
@tw.jit
def kernel(x, out):
    tl.store(out + tl.arange(0, 4), tl.sin(tl.load(x + tl.arange(0, 4)) * tl.load(x)))

GRID, OPTIONS, ARGUMENTS = (1,), {}, {"x": Buffer("float32", 4, 1, 2), "out": Buffer("float32", 4, 0, 0)}
"""


def test_a_wrong_rule_is_found(monkeypatch):
    monkeypatch.setitem(partials._RULES, "sin", lambda y, x: y)
    with pytest.raises(AssertionError, match="differ from finite differences"):
        check_derivatives(CASE, "interpreter", share=1)


def test_a_wrong_transpose_is_found(monkeypatch):
    right = adjoints._unbroadcast
    monkeypatch.setattr(adjoints, "_unbroadcast", lambda build, *rest: build.binary("mul", right(build, *rest), 1.001))
    with pytest.raises(AssertionError, match="the two modes disagree"):
        check_derivatives(CASE, "interpreter", share=1)
