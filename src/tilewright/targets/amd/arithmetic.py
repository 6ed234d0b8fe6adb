"""Where AMD's instructions do better than plain LLVM IR."""

from __future__ import annotations

import math

from tilewright.gpu.emit.instructions import GpuArithmetic
from tilewright.ir import DType, bf16, f16, f32, f64
from tilewright.llvm.emitter import Emitter, Reg, with_scalar
from tilewright.targets.amd.facts import Processor


class AmdArithmetic(GpuArithmetic):
    native_floats = frozenset({f16, f32, f64})
    pairs = True

    def __init__(self, out: Emitter, fuse: bool, processor: Processor) -> None:
        super().__init__(out, fuse)
        self.processor = processor

    def unary(self, fn: str, dtype: DType, x: Reg) -> Reg:
        if dtype is f32 and fn in ("sqrt", "rsqrt"):
            return self.out.intrinsic("float", "amdgcn.sqrt" if fn == "sqrt" else "amdgcn.rsq", x)
        return super().unary(fn, dtype, x)

    def exponential(self, fn: str, x: Reg) -> Reg:
        power = self.out.arith("fmul", x, math.log2(math.e)) if fn == "exp" else x
        return self.out.intrinsic("float", "amdgcn.exp2", power)

    def from_f32(self, x: Reg, dtype: DType, rounding: str = "rtne") -> Reg:
        if dtype is bf16 and rounding == "rtne" and self.processor.rounds_bf16:
            rounded = self.out.convert("fptrunc", x, with_scalar(x.type, "bfloat"))
            return self.out.bitcast(rounded, with_scalar(x.type, "i16"))
        return super().from_f32(x, dtype, rounding)
