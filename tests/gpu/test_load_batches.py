"""A kernel without dots starts its loads together, unless a store might be in their way."""

import re

import numpy as np
from support.arrays import blank, same, whole

import tilewright as tw
import tilewright.language as tl

N = 2048


@tw.jit
def centred_sum(x, y, centred, out, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    first = tl.load(x + at)
    tl.store(centred + at, first - tl.max(first))
    tl.store(out + at, first + tl.load(y + at))


def loads_after_a_store(compiled):
    return len(re.findall(r"\bld\.global", compiled.asm["ptx"].partition("st.global")[2]))


def test_a_load_starts_before_a_reduction_and_a_store(hopper):
    x, y = whole((3, N), np.float32), whole((3, N), np.float32, seed=1)
    centred, out = blank((3, N), np.float32), blank((3, N), np.float32)
    compiled = hopper(centred_sum, 3, x, y, centred, out, N)
    same(out, x + y)
    same(centred, x - 3)
    assert not loads_after_a_store(compiled)


def test_a_load_stays_behind_a_store_to_its_array(hopper):
    x, y, out = whole((3, N), np.float32), blank((3, N), np.float32), blank((3, N), np.float32)
    compiled = hopper(centred_sum, 3, x, y, y, out, N)
    same(out, 2 * x - 3)
    assert loads_after_a_store(compiled)
