"""`dot_scaled`: microscaled operands are widened to 16 bits and scaled, and then go through `dot`."""

from __future__ import annotations

import math
from typing import Any

from tilewright import ir
from tilewright.errors import CompilationError
from tilewright.language import dtypes
from tilewright.language.arguments import as_dtype, as_flag, choose
from tilewright.language.builtin import builtin
from tilewright.language.context import Context
from tilewright.language.conversion import broadcast, convert, reinterpret, reshaped, to_tensor
from tilewright.language.dtypes import bfloat16, float16, float32, uint8, uint32
from tilewright.language.operators import select
from tilewright.language.products import dot
from tilewright.language.shapes import interleave, trans
from tilewright.language.tensor import describe, tensor

_FORMATS = {"e2m1": uint8, "e4m3": dtypes.float8e4nv, "e5m2": dtypes.float8e5, "bf16": bfloat16, "fp16": float16}
_FIRST_WITH_BLOCK_SCALING = 100  # compute capability


def _unpack_fp4(x: tensor, along_last: bool) -> tensor:
    """Two E2M1 numbers in each byte, the low half first, as float16."""
    if not along_last:
        return trans(_unpack_fp4(trans(x), True))
    code = convert(interleave(x & 15, x >> 4), dtypes.uint16)
    # With its exponent and mantissa at the bottom of a float16's, even the subnormal 0.5 is only off by a power of two.
    return reinterpret(((code & 8) << 12) | ((code & 7) << 9), float16) * 2.0**14


def _scaled_operand(
    x: tensor, scale: Any, format: Any, is_left: bool, k_pack: Any, to: dtypes.dtype, fast_math: bool
) -> tensor:
    stored = choose(format, _FORMATS, "the format")
    if x.dtype is not stored and (not x.dtype.is_int() or x.dtype.primitive_bitwidth != stored.primitive_bitwidth):
        raise CompilationError(f"an operand in the format {format!r} cannot be held in {x.dtype}")
    if len(x.shape) < 2:
        raise CompilationError(f"dot_scaled() takes tiles with 2 axes or more, not {describe(x)}")
    codes = reinterpret(x, stored)
    x = convert(_unpack_fp4(codes, is_left == as_flag(k_pack, "`k_pack`")) if format == "e2m1" else codes, to)
    if scale is None:
        return _marked(x, codes, None)
    scale = to_tensor(x.context, scale)
    *batch, outer, inner = x.shape if is_left else (*x.shape[:-2], x.shape[-1], x.shape[-2])
    if scale.shape[:-1] != (*batch, outer) or inner not in (16 * scale.shape[-1], 32 * scale.shape[-1]):
        raise CompilationError(
            f"the {'left' if is_left else 'right'} scale must have shape {[*batch, outer, inner // 32]}, "
            f"one for every 32 elements, not {list(scale.shape)}"
        )
    if scale.dtype.primitive_bitwidth != 8:
        raise CompilationError(f"scales are E8M0 exponents in uint8, or float8e4nv, not {scale.dtype}")
    factor = scale = reinterpret(scale, uint8) if scale.dtype.is_int() else scale
    if scale.dtype is uint8:
        exponent = convert(scale, uint32)
        factor = reinterpret(exponent << 23, float32)
        factor = factor if fast_math else select(exponent == 255, math.nan, factor)
    repeated = broadcast(reshaped(convert(factor, to), (*scale.shape, 1)), (*scale.shape, inner // scale.shape[-1]))
    factor = reshaped(repeated, (*batch, outer, inner))
    return _marked(x * (factor if is_left else trans(factor)), codes, scale if is_left else trans(scale))


def _marked(x: tensor, codes: tensor, scales: tensor | None) -> tensor:
    """Tells the GPUs that can multiply microscaled tiles what `x` was widened from."""
    target = x.context.settings.target
    if target.backend != "cuda" or target.arch < _FIRST_WITH_BLOCK_SCALING:
        return x
    if scales is not None and scales.dtype in dtypes.EMULATED_FLOATS:  # their bytes would be taken for exponents
        scales = convert(scales, float16)
    return x.derive(ir.Microscaled(x.handle, codes.handle, None if scales is None else scales.handle))


@builtin
def dot_scaled(
    build: Context,
    lhs: Any,
    lhs_scale: Any,
    lhs_format: Any,
    rhs: Any,
    rhs_scale: Any,
    rhs_format: Any,
    acc: Any = None,
    fast_math: Any = False,
    lhs_k_pack: Any = True,
    rhs_k_pack: Any = True,
    out_dtype: Any = float32,
) -> tensor:
    """`dot` of microscaled tiles: each run of 32 elements along K shares a scale. Both scales have K last."""
    if as_dtype(out_dtype) is not float32:
        raise CompilationError(f"dot_scaled() adds up in float32, not in {out_dtype}")
    to, fast = float16 if "fp16" in (lhs_format, rhs_format) else bfloat16, as_flag(fast_math, "`fast_math`")
    a = _scaled_operand(to_tensor(build, lhs), lhs_scale, lhs_format, True, lhs_k_pack, to, fast)
    b = _scaled_operand(to_tensor(build, rhs), rhs_scale, rhs_format, False, rhs_k_pack, to, fast)
    return dot(a, b, acc)
