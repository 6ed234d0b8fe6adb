"""A bad kernel gets an error that names the cause and points at the line."""

import time

import pytest
from front_end import build

from tilewright.errors import CompilationError, CompileTimeAssertionFailure, UnsupportedError
from tilewright.language import limits

PRELUDE = "t = tl.arange(0, 4)\nm = tl.zeros((4, 8), tl.float32)\n"
BLOCK = "tl.make_block_ptr(p, (n,), (1,), (0,), (4,), (0,))"
SQUARE = "tl.make_block_ptr(p, (n, n), (n, 1), (0, 0), (4, 4), (1, 0))"
HELPERS = """
def plain(x): return x
@tw.jit
def forever(x): return forever(x)
@tw.jit
def two(x, y): return x
@tw.jit
def uneven(n):
    if n > 0: return 1
    return 1.0
"""

MISTAKES = {
    "nowhere + 1": "`nowhere` is not defined",
    "tl.lod(p)": "no attribute `lod`.*did you mean `load`",
    "tl.math.tanh(m)": "no attribute `tanh`.*it is tl.extra.libdevice.tanh",
    "tl.libdevice.pow(m, 2)": "it is tl.extra.libdevice$",
    "tl.load(p, msk=t)": "bad call of load.*msk",
    "tl.load(t)": "needs a pointer, not a tile of int32",
    "tl.load(p, other=1)": "without a `mask`",
    "tl.load(p, cache_modifier='.wb')": "choices are '.ca'",
    "tl.store(p, t)": r"value has shape \[4\], but the pointers have shape \[\]",
    "tl.store(p + t, 1, mask=1.5)": "mask must be boolean",
    "tl.store(ro, 1)": "tl.const",
    "tl.arange(0, n)": "known at compile time.*tl.constexpr",
    "tl.arange(4, 4)": "is empty",
    "tl.zeros((0, 2), tl.int8)": "must be positive",
    "tl.zeros((2,), float)": "expected a type",
    "tl.zeros((2048, 1024), tl.int8)": "limit is 1048576",
    "tl.arange(0, 2048)[:, None] + tl.arange(0, 1024)": "limit is 1048576",
    "t + m": r"\[4\] and \[4, 8\] do not broadcast",
    "t + None": "expected a tile or a number, not None",
    "t.to(tl.int8) + 300": "300 is out of range for int8",
    "t.to(tl.uint32) // t": "different signedness",
    "m // 2": "takes integers",
    "m & 1": "takes integers",
    "t ** t": "constant whole exponent",
    "p + 1.0": "moved only by an integer",
    "p * 2": "pointers can only",
    "t.to(tl.int8, bitcast=True)": r"32 bits.*8 bits",
    "tl.dot(m, m)": r"inner sizes differ \(8 and 4\).*transposed",
    "tl.dot(m, m.T.to(tl.float16))": "same type",
    "tl.dot(m, m.T, m)": r"accumulator must be fp32\[4, 4\]",
    "tl.sum(m, 2)": "invalid axis 2",
    "tl.max(m, 0.0)": "use tl.maximum",
    "tl.min(m, m)": "use tl.minimum",
    "tl.sigmoid(t)": r"sigmoid\(\) takes floats",
    "tl.cat(m, m, 1)": "write dim=1",
    "m.reshape(5, 6)": "number of elements",
    "m.permute(0, 0)": "each axis",
    "t[4]": "index 4 is out of range",
    "t[3:1]": "selects nothing",
    "t[:n]": "slice's bound must be known",
    "t[0, 0]": "too many indices",
    "t[t > 1]": "tl.where",
    "p[0] = 1": "use tl.store",
    "[t, t][0] = t": "build a new one",
    "a, b = t": "cannot be unpacked",
    "a, b = 1, 2, 3": "3 values into 2",
    "if t > 0: pass": "single value.*tl.where",
    "for i in range(1.5): pass": "scalar integers",
    "for i in range(n, None): pass": "one to three integers",
    "for i in range(0, n, 0): pass": "step cannot be zero",
    "for i in tl.static_range(n): pass": "known at compile time",
    "for i in tl.static_range(10**12): pass": "unrolls more than",
    "for i in range(n): t = t + 0.5": r"`t` changes type in the loop.*int32\[4\] to a tile of fp32\[4\]",
    "while True: pass": "never ends",
    "1 if n > 0 else t": "two choices differ",
    "1 // 0": "ZeroDivisionError",
    "plain(t)": "plain Python.*@jit",
    "two(1)": "no value for `y`",
    "two(1, 2, 3)": "takes 2 positional",
    "two(1, x=2)": "given `x` twice",
    "forever(1)": "nested more than",
    "uneven(n)": "returns two types",
    "tl.reduce(t, 0, lambda a, b: a)": "Lambda",
    "import math": "`import` statements",
    "raise ValueError('no such mode')": "no such mode",
    "print(f'{t}')": "only under the interpreter",
    f"{BLOCK}.advance((4,))": "not used.*new block pointer",
    f"tl.load({BLOCK}, mask=t > 0)": "takes `boundary_check`",
    f"tl.load({SQUARE}, boundary_check=True)": r"must list different axes.*give \(0, 1\)",
    f"tl.store({SQUARE}, 0, boundary_check=(True, True))": "must list different axes",
    "tl.make_tensor_descriptor(p, (n, n), (n, 2), (4, 4))": "last stride must be 1",
    "tl.atomic_and(p, 1)": "takes integers",
    "tl.atomic_add(p.to(tl.pointer_type(tl.int8)), 1)": "16 bits or more, not int8.*32-bit elements",
    "tl.atomic_add(p.to(tl.pointer_type(tl.int16)), 1)": "32 or 64 bits, not int16.*32-bit elements",
    "tl.inline_asm_elementwise('', '=r', [t], tl.int32, True, 1)": "0 inputs",
}


@pytest.mark.parametrize(("line", "cause"), MISTAKES.items(), ids=list(MISTAKES))
def test_the_cause_and_the_line_are_named(line, cause):
    with pytest.raises(CompilationError, match=f"(?s){cause}") as caught:
        build(PRELUDE + line, HELPERS, p="*fp32", ro="*kfp32", n="i32")
    assert f"\n    {line}\n" in str(caught.value)


def test_the_caret_and_the_chain_of_calls():
    before = "@tw.jit\ndef inner(é):\n    return é + é.reshape(3)\n@tw.jit\ndef outer(x):\n    return 2 * inner(x)"
    with pytest.raises(CompilationError) as caught:
        build("y = outer(tl.arange(0, 4))", before)
    assert [line for line in str(caught.value).splitlines() if line.startswith("    ")] == [
        "    return é + é.reshape(3)",
        "               ^^^^^^^^^^^^",
        "    return 2 * inner(x)",
        "               ^^^^^^^^",
        "    y = outer(tl.arange(0, 4))",
        "        ^^^^^^^^^^^^^^^^^^^^^^",
    ]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("if n > 0:\n    x = 1\nx + 1", "only one branch"),
        ("for i in range(n):\n    x = 1\nx + 1", "only the loop"),
        ("x = 0\nif n > 0:\n    x = 1.0\nx + 1", "two types.*fp32 and a run-time int32"),
        ("x = None\nfor i in range(n):\n    x = i\nx + 1", "changes type"),
    ],
)
def test_a_variable_without_one_value_is_reported_where_it_is_read(body, cause):
    with pytest.raises(CompilationError, match=cause) as caught:
        build(body, n="i32")
    assert caught.value.span.text.strip() == "x + 1"


def test_dead_branches_may_name_anything():
    assert not build("if NO:\n    tl.nothing(missing)\nNO and missing", NO=False).body.ops


def test_the_kinds_of_error():
    with pytest.raises(CompileTimeAssertionFailure, match="N is 3"):
        build("tl.static_assert(N % 2 == 0, f'N is {N}')", N=3)
    with pytest.raises(UnsupportedError, match="interpreter"):
        build("breakpoint()")


def test_nesting_has_a_limit():
    def chain(count):
        return "if n == 0: x = 0\n" + "".join(f"elif n == {k}: x = {k}\n" for k in range(1, count))

    build(chain(limits.MAX_NESTING), n="i32")
    with pytest.raises(CompilationError, match="nested more than"):
        build(chain(limits.MAX_NESTING + 1), n="i32")


def test_the_number_of_operations_has_a_limit(monkeypatch):
    monkeypatch.setattr("tilewright.frontend.frame.MAX_OPS", 1000)
    before = "@tw.jit\ndef twice(x, D):\n    return x + 1 if D == 0 else twice(twice(x, D - 1), D - 1)"
    with pytest.raises(CompilationError, match="more than 1000 operations"):
        build("twice(n, 40)", before, n="i32")


def test_compile_time_grows_linearly():
    def seconds(count):
        body = "x = " + " + ".join(f"(n ^ {k})" for k in range(count)) + "\n"
        body += "".join(f"if x > {k}: x += 1\n" for k in range(count))
        start = time.process_time()
        build(body, n="i32")
        return time.process_time() - start

    assert seconds(1000) < 40 * seconds(100)
