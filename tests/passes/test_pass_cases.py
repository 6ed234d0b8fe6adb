"""Runs the kernels in cases/, each of which shows what `optimize` does or must not do.

Among the ops that remain, some line holds the text after `check:`, none holds that after `check-not:`, and exactly
N hold that after `check-N:`. Then the kernel runs before and after, on the same random data, to the same bits.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from support.ir_text import interpret

from tilewright import ir, passes
from tilewright.errors import InternalError
from tilewright.interpreter.arithmetic import numpy_type
from tilewright.ir.parser import parse
from tilewright.passes.dead_code import live_ops, prune

CASES = {
    f"{path.stem}/{text.split(chr(34))[1]}": text
    for path in sorted((Path(__file__).parent / "cases").glob("*.tir"))
    for text in re.findall(r"^kernel .*?^}\n", path.read_text(), re.DOTALL | re.MULTILINE)
}


def results(kernel, number):
    random = np.random.default_rng(number)
    args = [
        random.integers(-4, 5, 256).astype(numpy_type(param.pointee)) if param.element.is_pointer else number
        for param in kernel.params
    ]
    interpret(kernel, *args, grid=(2,))
    return [arg.tobytes() for arg in args if isinstance(arg, np.ndarray)]


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    kernel = parse(CASES[name])
    passes.optimize(kernel)
    text = ir.to_text(kernel)
    checks = re.findall(r"// check-?(\w*): (.*)", CASES[name])
    assert checks
    for kind, wanted in checks:
        count = sum(wanted in line + "$" for line in re.sub(r"(?m)^", "^", text).splitlines()[1:])
        assert count > 0 if not kind else count == (0 if kind == "not" else int(kind)), f"{wanted!r} in\n{text}"
    for number in (0, 1, 3):
        assert results(kernel, number) == results(parse(CASES[name]), number)


@pytest.mark.parametrize("name", CASES)
def test_text_survives_a_round_trip(name):
    text = ir.to_text(parse(CASES[name]))
    assert ir.to_text(parse(text)) == text


TWO_STREAMS = """kernel "k"(%x: *i32, %y: *i32, %n: i32) {
  %zero = const value=0, type=i32
  %one = const value=1, type=i32
  %p, %q = for %zero, %n, %one, inits=(%x, %y)
  body(%i: i32, %at_x: *i32, %at_y: *i32) {
    %odd = cast %i, to=i1
    if %odd
    then() {
      store %at_x, %i
    }
    otherwise() {
    }
    store %at_y, %n
    %next_x = addptr %at_x, %one
    %next_y = addptr %at_y, %one
    yield %next_x, %next_y
  }
}
"""


def test_prune_keeps_the_data_and_control_that_an_op_needs():
    kernel = parse(TWO_STREAMS)
    wanted = next(op for op in kernel.walk() if isinstance(op, ir.Store))
    expected = ["addptr", "cast", "const", "const", "for", "if", "store"]
    assert sorted(op.mnemonic for op in live_ops(kernel.body, [wanted])) == expected
    prune(kernel.body, lambda op: op is wanted)
    ir.verify(kernel)
    assert sorted(op.mnemonic for op in kernel.walk()) == expected
    x, y = np.zeros(4, np.int32), np.zeros(4, np.int32)
    interpret(kernel, x, y, 4)
    assert (x.tolist(), y.tolist()) == ([0, 1, 2, 3], [0, 0, 0, 0])


def test_a_pass_that_breaks_the_kernel_is_named():
    def drop_first_op(kernel):
        del kernel.body.ops[0]

    with pytest.raises(InternalError, match="after drop_first_op"):
        passes.run_pass(drop_first_op, parse(TWO_STREAMS))


def test_a_long_chain_needs_no_deep_stack():
    steps = "".join(f'%v{n + 1} = binary "{("add", "xor")[n % 2]}", %v{n}, %v0\n' for n in range(5000))
    kernel = parse(f'kernel "k"(%x: *i32, %v0: i32) {{\n{steps}store %x, %v5000\n}}')
    passes.optimize(kernel)
    assert len(kernel.body.ops) == 5001
