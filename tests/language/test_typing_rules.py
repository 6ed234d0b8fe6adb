"""The types of expressions, which follow Triton's."""

import math

import numpy as np
import pytest
from front_end import build, results

TILES = {name: f"*{name.replace('f', 'fp', 1) if name[0] == 'f' else name}" for name in
         ["u1", "i8", "u8", "i32", "u32", "i64", "f16", "bf16", "f32", "f64"]}  # fmt: skip
LOADS = "".join(f"{name} = tl.load({name} + tl.arange(0, 16))\n" for name in TILES)

RULES = """
    f16 + bf16: float16, bf16 + i32: float32, f16 + i64: float16, u8 + i8: uint8, u32 + i32: uint32, u32 + i64: int64
    u1 + u1: int1, i32 << i64: int64, f32 * f64: float64, bf16 * bf16: bfloat16, tl.where(u1, f16, bf16): float16
    f16 / f16: float32, bf16 / 2: float32, i64 / i64: float32, f16 % 2: float32, i8 // 2: int8
    i8 + 1: int8, i8 + 1.0: float32, u1 + 1: int32, u1 & True: int1, f16 * 2.0: float16, 2.0 - bf16: bfloat16
    f16 * (s := 2.0): float32, i8 < 300: int1, (s := 2**31): uint32, (s := 2**32): int64, (s := 1e300): float64
    tl.sum(f16): float16, tl.sum(i8): int32, tl.sum(u1): uint32, tl.sum(f16, dtype=tl.float32): float32
    tl.max(f16): float32, tl.max(i8): int32, tl.argmax(f64, 0): int32, tl.cumsum(bf16): float32, tl.cumsum(f16): float16
    tl.maximum(f16, 0.0): float32, tl.minimum(bf16, bf16): float32, tl.maximum(f16, f16): float16, min(i32, i64): int64
    tl.dot(i8[:, None], i8[None, :]): int32, tl.dot(f16[:, None], f16[None, :]): float32, f16 ** 3: float16
"""


def rules():
    for line in RULES.strip().splitlines():
        pieces = [piece.partition(", ") for piece in line.strip().split(": ")]
        expressions = [line.strip().split(": ")[0], *[piece[2] for piece in pieces[1:-1]]]
        yield from zip(expressions, [piece[0] for piece in pieces[1:]], strict=True)


@pytest.mark.parametrize(("expression", "expected"), list(rules()))
def test_type_of(expression, expected):
    seen = []
    build(f"{LOADS}note(({expression}).dtype.codegen_name())", note=lambda name: seen.append(name), **TILES)
    assert seen == [expected]


def test_run_time_division_truncates_and_constant_division_floors():
    body = "for at, x in enumerate((n // 2, n % 2, -7 // 2, -7 % 2)):\n    tl.store(out + at, x)"
    assert results(body, 4, n=-7) == [-3, -1, -4, 1]


def test_a_variable_divides_like_a_run_time_value_even_if_it_is_known():
    assert results("n = -7\ntl.store(out, n // 2)\ntl.store(out + 1, n * 2**30)", 2) == [-3, 2**30]


def test_a_signed_shift_keeps_its_sign_with_an_unsigned_count():
    assert results("tl.store(out, (n >> (n * 0 + 1).to(tl.uint32)).to(tl.int32))", n=-8) == [-4]


def test_subtracting_an_unsigned_offset_moves_a_pointer_back():
    assert results("tl.store(out + 3 - n.to(tl.uint32), 9)", 4, n=2) == [0, 9, 0, 0]


def test_a_literal_is_rounded_once():
    assert results("tl.store(out, 0.1)", dtype=np.float64) == [0.1]


def test_negation_gives_minus_zero():
    assert math.copysign(1, results("tl.store(out, -(n * 1.0))", dtype=np.float32, n=0)[0]) == -1


def test_a_known_variable_can_be_a_size():
    assert results("n = 6\nhalf = n // 2\ntl.store(out + tl.arange(0, half), 1)", 4) == [1, 1, 1, 0]
