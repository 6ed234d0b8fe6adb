"""Branches and loops, with every way of leaving them. Python itself gives the right answers."""

import random
import textwrap

import numpy as np
import pytest
from front_end import build, ops, results
from support.ir_text import interpret

import tilewright as tw
import tilewright.language as tl
from tilewright import ir


def random_statements(rng, depth, in_loop):
    lines = []
    for _ in range(rng.randint(1, 3)):
        x, y, k = rng.choice("abc"), rng.choice("abc"), rng.randint(1, 9)
        test = rng.choice([f"({x} + {k}) % 3 == 0", f"{x} < {y}", f"{x} & 1 and {y} > {k}", "YES", "not YES"])
        kinds = ["set", "set", *["if", "if", "for", "while", "unrolled"] * (depth > 0)]
        kind = rng.choice(kinds + ["leave"] * (depth < 3))

        def body(in_loop=in_loop):
            return ["    " + line for line in random_statements(rng, depth - 1, in_loop)]

        if kind == "set":
            lines.append(f"{x} = ({x} * 3 + {y} + {k}) % 101")
        elif kind == "leave":
            return [*lines, rng.choice([f"return {x} + {k}, {y}", *["break", "continue"] * 2 * in_loop])]
        elif kind == "if":
            lines += [f"if {test}:", *body(), *(["else:", *body()] if rng.random() < 0.5 else [])]
        elif kind == "while":
            count = f"n{depth}"
            lines += [f"{count} = 0", f"while {count} < {x} % 4:", f"    {count} += 1", *body(True)]
        else:
            bounds = rng.choice([f"range({x} % 4)", f"range(7, {x} % 7, -2)", f"range(1, 9, {y} % 3 + 2)"])
            header = f"for i{depth} in {bounds if kind == 'for' else 'tl.static_range(2)'}:"
            lines += [header, f"    {y} = ({y} + i{depth}) % 101", *body(True)]
    return lines


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_agree_with_python(seed):
    rng = random.Random(seed)
    for _ in range(25):
        lines = [*random_statements(rng, 3, False), "return a + 101 * b, c"]
        source = "def f(a, b, c):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"
        python = {"YES": True, "tl": tl}
        exec(source, python)
        body = "x, y = f(a, b, c)\ntl.store(out, x)\ntl.store(out + 1, y)"
        kernel = build(body, f"YES = True\n@tw.jit\n{source}", out="*i32", a="i32", b="i32", c="i32")
        for _ in range(4):
            inputs, out = [rng.randrange(100) for _ in range(3)], np.zeros(2, np.int32)
            interpret(kernel, out, *inputs)
            assert tuple(out) == python["f"](*inputs), f"{inputs}\n{source}"


def test_an_early_return_is_one_branch_with_no_flags():
    kernel = build("if CHECK:\n    if n > 3:\n        return\ntl.store(out, n)", out="*i32", n="i32", CHECK=True)
    (branch,) = ops(kernel, ir.If)
    assert not branch.results and not branch.then.ops and isinstance(branch.otherwise.ops[-1], ir.Store)


@pytest.mark.parametrize("line", ["pass", "if i == 3: continue", "if NO: break", "if NO: return"])
def test_a_loop_that_cannot_be_left_early_is_a_for(line):
    body = f"total = 0\nfor i in range(n):\n    {line}\n    total += i\ntl.store(out, total)"
    kernel = build(body, out="*i32", n="i32", NO=False)
    assert [len(loop.inits) for loop in ops(kernel, ir.For)] == [1] and not ops(kernel, ir.While)


def test_a_block_pointer_carries_only_the_offset_that_moves():
    body = """
        p = tl.make_block_ptr(x, (n, n), (n, 1), (0, 0), (4, 4), (1, 0))
        for _ in range(n):
            tl.store(p, 1.0, boundary_check=(0, 1))
            p = p.advance((0, 4))
    """
    assert [len(loop.inits) for loop in ops(build(body, x="*fp32", n="i32"), ir.For)] == [1]


def test_a_loop_with_a_break_does_not_wrap_at_the_largest_integer():
    body = "count = 0\nfor i in range(n - 10, n, 7):\n    count += 1\n    if count > 5: break\ntl.store(out, count)"
    assert results(body, n=2**31 - 1) == [2]


def test_the_index_keeps_its_last_value():
    assert results("for i in range(n):\n    if i * i > 30: break\ntl.store(out, i)", n=20) == [6]
    assert results("i = -1\nfor i in range(n): pass\ntl.store(out, i)", n=0) == [-1]


def test_a_constant_argument_can_change_in_a_loop():
    before = "@tw.jit\ndef grow(x, n):\n    for _ in range(n):\n        x *= 2\n    return x"
    assert results("tl.store(out, grow(3, n))", before=before, n=4) == [48]


def test_the_test_of_a_while_is_not_run_after_a_break():
    body = "i = 0\nwhile tl.load(out + i) == 0:\n    tl.store(out + i, 7)\n    i += 1\n    if i == 2: break"
    assert results(body, 2) == [7, 7]


def test_assignment_in_the_test_of_a_while():
    assert results("total = 0\nwhile (n := n // 2) > 0:\n    total += n\ntl.store(out, total)", n=20) == [18]


def test_a_variable_may_differ_between_branches_if_nothing_reads_it():
    assert results("if n > 0:\n    t = tl.arange(0, 4)\nelse:\n    t = 1.5\ntl.store(out, n)", n=2) == [2]


def test_hundreds_of_early_returns_in_a_row():
    body = "".join(f"if n == {k}:\n    tl.store(out, {k * k})\n    return\n" for k in range(300))
    assert results(body, n=271) == [271 * 271]


def test_a_long_chain_of_constant_branches():
    body = "if K == 0: v = 0\n" + "".join(f"elif K == {k}: v = {k}\n" for k in range(1, 300)) + "tl.store(out, v)"
    assert results(body, before="K = 298") == [298]


@tw.jit
def first_above(rows, limit, count, WIDTH: tl.constexpr):
    for row in range(count):
        values = tl.load(rows + row * WIDTH + tl.arange(0, WIDTH))
        if tl.min(values) < 0:
            continue
        if tl.sum(values) > limit:
            return values, row
    return tl.zeros([WIDTH], tl.int32), -1


@tw.jit
def search(rows, limits, out, count, WIDTH: tl.constexpr):
    job = tl.program_id(0)
    values, row = first_above(rows, tl.load(limits + job), count, WIDTH)
    tl.store(out + job * WIDTH + tl.arange(0, WIDTH), values * 100 + row)


def test_returning_tiles_from_inside_a_loop(launch):
    rows = np.arange(5 * 48, dtype=np.int32).reshape(5, 48)
    rows[2, 7] = -1
    out = np.zeros((3, 48), np.int32)
    launch(search, 3, rows, np.array([0, 4000, 10**6], np.int32), out, 5, 48)
    np.testing.assert_array_equal(out, [rows[0] * 100, rows[3] * 100 + 3, [-1] * 48])
