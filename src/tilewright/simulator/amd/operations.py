"""What each arithmetic instruction computes, whatever its encoding. Names lack the unit's prefix, `_nc` and `_num`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..engine.exact import fma64, odd_sum
from ..engine.lanes import Array, where
from .instruction import bits_as, dtype_of

Function = Callable[..., Array]


class Operation(NamedTuple):
    result: str
    sources: list[str]
    function: Function


OPERATIONS: dict[str, Operation] = {}
FLOATS, INTEGERS = "f16 f32 f64", "i16 u16 i32 u32"


def define(names: str, types: str, signature: str, function: Function) -> None:
    """`signature` is the result's type and then the sources', where t is each of `types`, which also ends the name."""
    for type in types.split() or [""]:
        result, *sources = (type if each == "t" else each for each in signature.split())
        for name in names.split():
            OPERATIONS[f"{name}_{type}" if type else name] = Operation(result, sources, function)


# ---- Bits


def _shift(function: Function) -> Function:
    return lambda amount, x: function(x, (amount & 8 * x.itemsize - 1).astype(x.dtype))


def ones(count: Array, like: Array) -> Array:
    return (np.ones_like(like) << count.astype(like.dtype)) - 1


def bit_field(x: Array, first: Array, width: Array) -> Array:
    """Sign-extended, if `x` is signed."""
    spare = (8 * x.itemsize - np.minimum(width, 8 * x.itemsize)).astype(x.dtype)
    return where(width == 0, np.zeros_like(x), x >> first.astype(x.dtype) << spare >> spare)


def _bit_matrix(x: Array) -> Array:
    return np.unpackbits(np.ascontiguousarray(x).view(np.uint8), bitorder="little").reshape(len(x), -1)


def count_ones(x: Array) -> Array:
    return _bit_matrix(x).sum(axis=1).astype(np.uint32)


def trailing_zeros(x: Array) -> Array:
    return np.where(x == 0, -1, _bit_matrix(x).argmax(axis=1)).astype(np.int32)


def leading_zeros(x: Array) -> Array:
    return np.where(x == 0, -1, _bit_matrix(x)[:, ::-1].argmax(axis=1)).astype(np.int32)


def reverse_bits(x: Array) -> Array:
    return np.packbits(_bit_matrix(x)[:, ::-1], bitorder="little").view(x.dtype)


def _joined(high: Array, low: Array) -> Array:
    return high.astype(np.uint64) << 32 | low


def _halves(low: Array, high: Array) -> Array:
    return bits_as(high, "u").astype(np.uint32) << 16 | bits_as(low, "u")


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 8 to 11 give the sign of an odd byte, 12 gives zero, and the rest give ones."""
    table = np.empty((len(low), 14), np.uint8)
    table[:, :8] = _joined(high, low).view(np.uint8).reshape(-1, 8)
    table[:, 8:12], table[:, 12:] = (table[:, 1:8:2] >> 7) * 255, (0, 255)
    chosen = np.minimum(np.ascontiguousarray(selectors).view(np.uint8).reshape(-1, 4), 13)
    return table[np.arange(len(low))[:, None], chosen].view(np.uint32).ravel()


define("mov", "b16 b32 b64", "t t", lambda x: x)
define("accvgpr_read accvgpr_write accvgpr_mov", "b32", "t t", lambda x: x)
define("not", "b16 b32", "t t", np.invert)
define("and", "b16 b32", "t t t", np.bitwise_and)
define("or", "b16 b32", "t t t", np.bitwise_or)
define("xor", "b16 b32", "t t t", np.bitwise_xor)
define("xnor", "b32", "t t t", lambda a, b: ~(a ^ b))
define("or3", "b32", "t t t t", lambda a, b, c: a | b | c)
define("xor3", "b32", "t t t t", lambda a, b, c: a ^ b ^ c)
define("and_or", "b32", "t t t t", lambda a, b, c: a & b | c)
define("bfi", "b32", "t t t t", lambda mask, a, b: mask & a | ~mask & b)
define("lshlrev", "b16 b32 b64", "t u32 t", _shift(np.left_shift))
define("lshrrev", "b16 b32 b64", "t u32 t", _shift(np.right_shift))
define("ashrrev", "i16 i32 i64", "t u32 t", _shift(np.right_shift))
define("lshl_or", "b32", "t t t t", lambda a, b, c: a << (b & 31) | c)
define("bfe", "i32 u32", "t t u32 u32", lambda x, first, width: bit_field(x, first & 31, width & 31))
define("bfm", "b32", "t t t", lambda width, first: ones(width & 31, width) << (first & 31))
define("alignbit", "b32", "t t t t", lambda a, b, c: (_joined(a, b) >> (c & 31)).astype(np.uint32))
define("alignbyte", "b32", "t t t t", lambda a, b, c: (_joined(a, b) >> 8 * (c & 3)).astype(np.uint32))
define("perm", "b32", "t t t t", _permute_bytes)
define("bfrev", "b32", "t t", reverse_bits)
define("bcnt_u32", "b32", "t t t", lambda x, more: count_ones(x) + more)
define("ffbl_b32 ctz_i32_b32", "", "i32 b32", trailing_zeros)
define("ffbh_u32 clz_i32_u32", "", "i32 b32", leading_zeros)
define("ffbh_i32 cls_i32", "", "i32 i32", lambda x: leading_zeros(x ^ x >> 31))
define("pack_b32", "f16", "b32 t t", _halves)

# ---- Integers


def _wide(x: Array) -> Array:
    return x.astype(f"{x.dtype.kind}8")


def _product24(a: Array, b: Array) -> Array:
    return _wide(a << 8 >> 8) * _wide(b << 8 >> 8)


def _saturated(x: Array, type: str) -> Array:
    limits = np.iinfo(dtype_of(type))
    return np.clip(x, limits.min, limits.max).astype(dtype_of(type))


def integer_dot(count: int, a: Array, b: Array, c: Array) -> Array:
    left, right = (np.ascontiguousarray(x).view(f"{x.dtype.kind}{4 // count}").reshape(-1, count) for x in (a, b))
    return ((_wide(left) * right).sum(axis=1) + c).astype(c.dtype)


def _shift_and_pack(type: str, a: Array, b: Array, amount: Array) -> Array:
    low, high = (bits_as(_saturated(x >> (amount & 31), type), "u").astype(np.uint16) for x in (a, b))
    return high << 8 | low


define("add", f"{INTEGERS} {FLOATS}", "t t t", np.add)
define("sub", f"{INTEGERS} {FLOATS}", "t t t", np.subtract)
define("subrev", f"{INTEGERS} {FLOATS}", "t t t", lambda a, b: b - a)
define("add3", "u32", "t t t t", lambda a, b, c: a + b + c)
define("xad", "u32", "t t t t", lambda a, b, c: (a ^ b) + c)
define("add_lshl", "u32", "t t t t", lambda a, b, c: a + b << (c & 31))
define("lshl_add", "u32", "t t t t", lambda a, b, c: (a << (b & 31)) + c)
define("lshl_add", "u64", "t t u32 t", lambda a, b, c: (a << (b & 7)) + c)
define("sad", "u32", "t t t t", lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c)
define("sat_pk_u8", "i16", "b16 i32", lambda x: _shift_and_pack("u8", x << 16 >> 16, x >> 16, x * 0))
define("mul_lo", "u16 u32", "t t t", np.multiply)
define("mul_hi", "i32 u32", "t t t", lambda a, b: (_wide(a) * b >> 32).astype(a.dtype))
define("mad mad_legacy", "i16 u16", "t t t t", lambda a, b, c: a * b + c)
for _s in "iu":
    _t = f"{_s}32"
    define(f"mul_{_t}_{_s}24", "", f"{_t} {_t} {_t}", lambda a, b: _product24(a, b).astype(a.dtype))
    define(f"mul_hi_{_t}_{_s}24", "", f"{_t} {_t} {_t}", lambda a, b: (_product24(a, b) >> 32).astype(a.dtype))
    define(f"mad_{_t}_{_s}24", "", f"{_t} {_t} {_t} {_t}", lambda a, b, c: _product24(a, b).astype(a.dtype) + c)
    define(f"mad_{_t}_{_s}16", "", f"{_t} {_s}16 {_s}16 {_t}", lambda a, b, c: a.astype(c.dtype) * b + c)
    define(f"dot4_{_t}_{_s}8 dot4c_{_t}_{_s}8", "", f"{_t} {_t} {_t} {_t}", functools.partial(integer_dot, 4))
    define(f"dot2_{_t}_{_s}16 dot2c_{_t}_{_s}16", "", f"{_t} {_t} {_t} {_t}", functools.partial(integer_dot, 2))
    define(f"ashr_pk_{_s}8_i32", "", "b16 i32 i32 i32", functools.partial(_shift_and_pack, f"{_s}8"))
    define(f"cvt_{_t}_{_s}16", "", f"{_t} {_s}16", lambda x: x.astype(f"{x.dtype.kind}4"))
    define(
        f"cvt_pk_{_s}16_{_t}",
        "",
        f"b32 {_t} {_t}",
        lambda a, b: _halves(*(_saturated(x, f"{x.dtype.kind}16") for x in (a, b))),
    )

# ---- Extremes. Of two zeros, the negative one is the lesser.


def _extreme(numeric: Function, of_equals: Function) -> Function:
    def function(a: Array, b: Array) -> Array:
        if a.dtype.kind != "f":
            return numeric(a, b)
        return where(a == b, of_equals(bits_as(a, "u"), bits_as(b, "u")).view(a.dtype), numeric(a, b))

    return function


def _chained(first: Function, second: Function) -> Function:
    return lambda a, b, c: second(first(a, b), c)


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = _max(_min(a, b), _min(_max(a, b), c))
    return where((a != a) | (b != b) | (c != c), _min(_min(a, b), c), middle)


_min, _max = _extreme(np.fmin, np.bitwise_or), _extreme(np.fmax, np.bitwise_and)
for _pair in (
    {"min": _min, "max": _max},
    {"minimum": _extreme(np.minimum, np.bitwise_or), "maximum": _extreme(np.maximum, np.bitwise_and)},
):
    for _name, _function in _pair.items():
        define(_name, f"{INTEGERS} {FLOATS}", "t t t", _function)
        for _then, _other in _pair.items():
            _both = f"{_name}3" if _name == _then else _name + _then
            define(_both, f"{INTEGERS} f16 f32", "t t t t", _chained(_function, _other))
define("med3", f"{INTEGERS} f16 f32", "t t t t", _median)

# ---- Floats


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.itemsize == 8:
        return fma64(a, b, c)
    return odd_sum(_wide(a) * _wide(b), _wide(c)).astype(a.dtype)


def _flushed(x: Array) -> Array:
    return where(np.abs(x) < 2.0**-126, x * 0, x) if x.itemsize == 4 else x


def _transcendental(function: Function) -> Function:
    """Correctly rounded, where the hardware is within an ulp. On f32 these know no subnormal numbers."""
    return lambda x: _flushed(function(_wide(_flushed(x))).astype(x.dtype))


def _unfused(a: Array, b: Array, c: Array) -> Array:
    """It rounds twice, and knows no subnormal numbers. gfx90a divides integers with it."""
    return _flushed(_flushed(_flushed(a) * _flushed(b)) + _flushed(c))


def _to_integer(type: str, x: Array) -> Array:
    return _saturated(np.trunc(np.where(x != x, 0, _wide(x))), type)


def _half_towards_zero(x: Array) -> Array:
    nearest = x.astype(np.float16)
    return (bits_as(nearest, "u") - (np.abs(nearest) > np.abs(x))).view(np.float16)


def _byte_to_float(at: int, x: Array) -> Array:
    return (x >> 8 * at & 255).astype(np.float32)


def _dot2(a: Array, b: Array, c: Array) -> Array:
    left, right = (_wide(np.ascontiguousarray(x).view(np.float16)).reshape(-1, 2) for x in (a, b))
    return ((left * right).sum(axis=1) + c).astype(np.float32)


def is_of_class(x: Array, classes: Array) -> Array:
    """The bits of `classes`: signalling NaN, quiet NaN, and then from minus infinity to plus infinity."""
    limits, size = np.finfo(x.dtype), np.abs(x)
    rank = (size > 0).astype(np.uint32) + (size >= limits.tiny) + np.isinf(x)
    is_quiet = (bits_as(x, "u") >> limits.nmant - 1 & 1).astype(np.uint32)
    return classes >> np.where(x != x, is_quiet, np.where(np.signbit(x), 5 - rank, 6 + rank)) & 1 != 0


define("mul", FLOATS, "t t t", np.multiply)
define("fma fmac fmaak fmamk fma_legacy", FLOATS, "t t t t", fma)
define("mad mac madak madmk", "f32", "t t t t", _unfused)
define("dot2_f32_f16 dot2c_f32_f16 dot2acc_f32_f16", "", "f32 b32 b32 f32", _dot2)
for _name, _function in {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rndne": np.rint}.items():
    define(_name, FLOATS, "t t", _function)
define("fract", FLOATS, "t t", lambda x: np.minimum(x - np.floor(x), 1 - np.finfo(x.dtype).epsneg))
define("ldexp", "f32 f64", "t t i32", np.ldexp)
define("ldexp", "f16", "t t i16", np.ldexp)
define("frexp_mant", FLOATS, "t t", lambda x: np.frexp(x)[0])
define("frexp_exp_i32", "f32 f64", "i32 t", lambda x: np.frexp(x)[1] * np.isfinite(x))
define("frexp_exp_i16", "f16", "i16 t", lambda x: np.frexp(x)[1] * np.isfinite(x))
define("rcp rcp_iflag", FLOATS, "t t", _transcendental(np.reciprocal))
define("rsq", FLOATS, "t t", _transcendental(lambda x: 1 / np.sqrt(x)))
define("sqrt", FLOATS, "t t", _transcendental(np.sqrt))
define("exp", "f16 f32", "t t", _transcendental(np.exp2))
define("log", "f16 f32", "t t", _transcendental(np.log2))
# A division is div_scale, a refined reciprocal, div_fmas and div_fixup. The last stands for the whole sequence.
define("div_fmas", "f32 f64", "t t t t", fma)
define("div_fixup div_fixup_legacy", FLOATS, "t t t t", lambda _, denominator, numerator: numerator / denominator)

for _to, _sources in {"f16": "f32 i16 u16", "f32": "f16 f64 i32 u32", "f64": "f32 i32 u32"}.items():
    define(f"cvt_{_to}", _sources, f"{_to} t", functools.partial(np.ndarray.astype, dtype=dtype_of(_to)))
for _to, _sources in {"i32": "f32 f64", "u32": "f32 f64", "i16": "f16", "u16": "f16"}.items():
    define(f"cvt_{_to}", _sources, f"{_to} t", functools.partial(_to_integer, _to))
for _at in range(4):
    define(f"cvt_f32_ubyte{_at}", "", "f32 b32", functools.partial(_byte_to_float, _at))
define("cvt_flr_i32 cvt_floor_i32", "f32", "i32 t", lambda x: _to_integer("i32", np.floor(x)))
define("cvt_rpi_i32 cvt_nearest_i32", "f32", "i32 t", lambda x: _to_integer("i32", np.floor(_wide(x) + 0.5)))
define("cvt_hi_f32_f16", "", "f32 b32", lambda x: (x >> 16).astype(np.uint16).view(np.float16).astype(np.float32))
define("cvt_f32_bf16", "", "f32 b32", lambda x: (x << 16).view(np.float32))
define("cvt_pk_f16", "f32", "b32 t t", lambda a, b: _halves(a.astype(np.float16), b.astype(np.float16)))
define("cvt_pk_bf16", "f32", "b32 t t", lambda a, b: _halves(*(x.astype(ml_dtypes.bfloat16) for x in (a, b))))
define("cvt_pkrtz_f16 cvt_pk_rtz_f16", "f32", "b32 t t", lambda a, b: _halves(*map(_half_towards_zero, (a, b))))

# ---- Comparisons

COMPARISONS: dict[str, Function] = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "ne": np.not_equal,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}


def _negation(function: Function) -> Function:
    return lambda a, b: ~function(a, b)


COMPARISONS |= {f"n{name}": _negation(COMPARISONS[name]) for name in ("lt", "le", "eq", "ge", "gt", "lg")}


def operation_named(name: str) -> Operation | None:
    """For a name without its unit's prefix."""
    return OPERATIONS.get(name.replace("_nc_", "_").replace("_num_", "_"))


def accumulates(name: str) -> bool:
    """Is the destination also the last source?"""
    return name.split("_")[0] in ("fmac", "mac", "dot2c", "dot4c", "dot2acc")
