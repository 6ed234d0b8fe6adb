"""Fields of packed words become floats exactly, for each width of word, field and float."""

import numpy as np
import pytest
from support.arrays import bfloat16, blank, each, same, whole, wide

import tilewright as tw
import tilewright.language as tl
from tilewright.errors import CompilationError


@tw.jit
def dequantised(words, zeros, BITS: tl.constexpr, ZERO: tl.constexpr, DTYPE: tl.constexpr, AXIS: tl.constexpr):
    per_word: tl.constexpr = words.dtype.element_ty.primitive_bitwidth // BITS
    k, n = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    packed, other = (k, n) if AXIS == 0 else (n, k)
    levels = (tl.load(words + other * 32 + packed // per_word) >> packed % per_word * BITS) & (1 << BITS) - 1
    if ZERO == "integer":
        return (levels.to(tl.int32) - 8).to(DTYPE)
    if ZERO == "float":
        return levels.to(DTYPE) - 8.0
    return (levels.to(tl.int32) - (tl.load(zeros + n) & 15)).to(DTYPE)


@tw.jit
def unpack(words, zeros, x, out, BITS: tl.constexpr, ZERO: tl.constexpr, AXIS: tl.constexpr, DOT: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    weights = dequantised(words, zeros, BITS, ZERO, x.dtype.element_ty, AXIS)
    tl.store(out + at, tl.dot(weights, tl.load(x + at), input_precision="ieee") if DOT else weights)


@each("dtype", [np.float16, bfloat16, np.float32])
@each(
    "word,bits,zero,axis,dot",
    [
        (np.int32, 4, "integer", 1, True),
        (np.int32, 4, "loaded", 0, True),
        (np.uint8, 4, "float", 1, True),
        (np.int8, 2, "integer", 1, False),
        (np.int16, 1, "float", 0, False),
        (np.uint32, 2, "loaded", 1, True),
    ],
)
def test_fields_become_floats(launch, dtype, word, bits, zero, axis, dot):
    words = whole((32, 32 * np.dtype(word).itemsize), np.uint8, 0, 255).view(word)
    zeros, x, out = whole(32, np.int32, -99, 99), whole((32, 32), dtype, seed=1), blank((32, 32), np.float32)
    launch(unpack, 1, words, zeros, x, out, bits, zero, axis, dot)
    at, per_word = np.arange(32), 8 * words.itemsize // bits
    levels = words.astype(np.int64)[:, at // per_word] >> at % per_word * bits & (1 << bits) - 1
    weights = (levels if axis else levels.T) - (zeros & 15 if zero == "loaded" else 8)
    same(out, weights @ wide(x) if dot else weights)


@tw.jit
def with_immediates(words, out, mask):
    j, TABLE = tl.arange(0, 64), (0xF0 & 0xCC) | 0xAA
    text, operands = "lop3.b32 $0, $1, $2, ${3}, $4;", [tl.load(words + j), mask, -65536, TABLE]
    tl.store(out + j, tl.inline_asm_elementwise(text, "=r,r,r,i,n", operands, tl.int32, True, 1))


def test_assembly_takes_immediates(launch):
    words, out = whole(64, np.int32, 0, 9999), blank(64, np.int32)
    launch(with_immediates, 1, words, out, 0x0F0F)
    same(out, words & 0x0F0F | -65536)


def test_an_immediate_must_be_a_constant(launch):
    @tw.jit
    def kernel(out, n):
        tl.store(out, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,n", [n], tl.int32, True, 1))

    with pytest.raises(CompilationError, match=r"operand \$1 of the assembly is an immediate"):
        launch(kernel, 1, blank(1, np.int32), 7)


@tw.jit
def nibbles(words, out):
    i = tl.arange(0, 1024)
    tl.store(out + i, ((tl.load(words + i // 8) >> (i % 8 * 4)) & 15).to(tl.float16))


def test_fields_become_floats_on_amd_too():
    words, out = np.arange(128, dtype=np.int32) * 15485863, np.zeros(1024, np.float16)
    nibbles[(1,)](words, out, target="sim:gfx942", num_warps=1)
    np.testing.assert_array_equal(out.reshape(128, 8), words[:, None] >> np.arange(0, 32, 4) & 15)
