"""Block scaling, as `tcgen05.mma` and `mma.sync` share it: each run of 16 or 32 elements along K has a scale.

A row's scales for one instruction are neighbouring bytes of a 32-bit word.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..engine.lanes import Array
from ..errors import Fault
from .instruction import Instruction

#: kind -> for each way of writing it, the scales that a row has in one instruction. None is the default.
_COUNTS: dict[str, dict[str | None, int]] = {
    "kind::mxf8f6f4": {None: 1, "scale_vec::1X": 1, "block32": 1},
    "kind::mxf4": {None: 2, "scale_vec::2X": 2, "block32": 2},
    "kind::mxf4nvf4": {"scale_vec::2X": 2, "block32": 2, "scale_vec::4X": 4, "block16": 4},
}


def _values(count: int, dtype: type) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(count, dtype=np.uint8).view(dtype).astype(np.float64)


_E2M1 = _values(16, ml_dtypes.float4_e2m1fn)
_SCALES = {
    "ue8m0": _values(256, ml_dtypes.float8_e8m0fnu),
    "ue4m3": np.append(_values(128, ml_dtypes.float8_e4m3fn), [np.nan] * 128),  # the manual demands a clear top bit
}


@dataclass(frozen=True)
class Scaling:
    kind: str
    count: int  # of scales for each row

    @property
    def packs_densely(self) -> bool:
        """Do both operands have two 4-bit elements in each byte, so that K is 64?"""
        return self.kind != "kind::mxf8f6f4"

    def factors(self, words: Array, type: str, first_byte: int) -> Array:
        """One word for each row -> (row, count)."""
        if first_byte % self.count or first_byte > 3 or (type == "ue4m3" and self.count != 4):
            message = f"{self.kind} cannot take {self.count} scales of type {type} from byte {first_byte} of a word"
            raise Fault("illegal", message)
        return _SCALES[type][words[..., None] >> 8 * (first_byte + np.arange(self.count)) & 0xFF]


def take_scaling(instruction: Instruction) -> Scaling | None:
    if not instruction.take("block_scale"):
        return None
    kind = instruction.need(*_COUNTS)
    size = next(iter(instruction.take_prefixed("scale_vec::", "block")), None)
    if size not in _COUNTS[kind]:
        raise Fault("illegal", f"{kind} takes .{' or .'.join(filter(None, _COUNTS[kind]))}")
    return Scaling(kind, _COUNTS[kind][size])


def unpack_e2m1(codes: Array) -> Array:
    """The last axis doubles: each byte gives its low half first."""
    return _E2M1[np.stack([codes & 15, codes >> 4], axis=-1)].reshape(*codes.shape[:-1], -1)


def scaled(matrix: Array, factors: Array) -> Array:
    """Both have K last. The result is float64, since the hardware does not round or overflow here."""
    result: Array = matrix * factors.repeat(matrix.shape[-1] // factors.shape[-1], axis=-1)
    return result
