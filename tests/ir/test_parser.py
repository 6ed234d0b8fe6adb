import math

import pytest

from tilewright import ir
from tilewright.errors import CompilationError
from tilewright.ir.parser import parse

AWKWARD = r"""kernel "odd \"name\""(%x: *f32 {divisor=16, disjoint=True}, %n: i64 {non_negative=True}) {
  %2 = const value=-inf, type=f32 : f32
  %3 = const value=1e-05, type=f32[3,5] : f32[3,5]
  %4 = const value=nan, type=bf16 : bf16
  %n.5 = box_load %x, shape=(3, 5), strides=(%n, None), lower=(None, None), upper=(None, None), mask=None, other=%2 : f32[3,5]
  %6 = scan inputs=(%n.5), axis=1, reverse=True : f32[3,5]
  combine(%a: f32, %b: f32) {
    %9 = binary "max", %a, %b : f32
    yield %9
  }
  %10 = bitcast %x, to=*u8 : *u8
  %11 = atomic %x, "add", %2, order="relaxed" : f32
  print values=(%6, %10), prefix="} // not a comment\n\u00e9", hex=True
  barrier
}
"""  # noqa: E501


def test_awkward_text_comes_back_unchanged():
    kernel = parse(AWKWARD)
    assert ir.to_text(kernel) == AWKWARD
    assert kernel.facts[0] == ir.Facts(divisor=16, disjoint=True)
    assert kernel.body.ops[0].value == -math.inf
    assert kernel.body.ops[-2].prefix == "} // not a comment\né"


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("%r = frobnicate %n", "expected an op"),
        ('%r = unary "neg", %missing', "defined"),
        ('%r = unary "neg", %n : i64', r"gives \(i32\)"),
        ('%r = unary "exp", %n', "no exp for i32"),
        ('%r = unary "neg"', "missing"),
        ("%r = arange size=3", "one of the fields length"),
        ("%r = const value=1, type=i33", "a type"),
        ("%r = const value=1, type=i32[0]", "positive extent"),
        ('print values=(), prefix="\\q"', "string"),
    ],
)
def test_errors_name_the_line(line, complaint):
    with pytest.raises(CompilationError, match=complaint) as caught:
        parse(f'kernel "k"(%n: i32) {{\n  {line}\n}}\n', "bad.tir")
    assert str(caught.value).startswith("bad.tir:2:")


def test_text_that_stops_early():
    with pytest.raises(CompilationError, match="the end of the text"):
        parse('kernel "k"() {\n')
