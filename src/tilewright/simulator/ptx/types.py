"""PTX's scalar types. A register holds raw bits: unsigned integers, or booleans for predicates."""

import struct
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..engine.lanes import Array
from .parser import parse_integer


@dataclass(frozen=True, slots=True)
class Type:
    name: str
    bits: int
    dtype: np.dtype  # of one element
    raw: np.dtype  # of the whole value, as a register holds it
    is_float: bool = False

    @property
    def size(self) -> int:
        return self.raw.itemsize

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def is_packed(self) -> bool:
        return self.dtype.itemsize < self.size

    @property
    def element(self) -> "Type":
        return TYPES[self.name.removesuffix("x2")]

    @property
    def as_bits(self) -> "Type":
        return self if self.bits == 1 else TYPES[f"b{self.bits}"]


def _types() -> dict[str, Type]:
    types = [Type("pred", 1, np.dtype(bool), np.dtype(bool))]
    for size in 1, 2, 4, 8:
        raw = np.dtype(f"u{size}")
        types += [Type(f"{p}{8 * size}", 8 * size, np.dtype(f"{k}{size}"), raw) for p, k in ("bu", "uu", "si")]
    floats = {
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
        "f16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "tf32": np.float32,
        "f32": np.float32,
        "f64": np.float64,
    }
    for name, scalar in floats.items():
        dtype = np.dtype(scalar)
        types.append(Type(name, 8 * dtype.itemsize, dtype, np.dtype(f"u{dtype.itemsize}"), True))
    for single in types[:]:
        if single.name in ("e4m3", "e5m2", "f16", "bf16", "f32", "s16", "u16"):
            raw = np.dtype(f"u{2 * single.size}")
            types.append(Type(f"{single.name}x2", 2 * single.bits, single.dtype, raw, single.is_float))
    return {type.name: type for type in types}


TYPES = _types()
PRED, B8, B16, B32, B64 = (TYPES[name] for name in ("pred", "b8", "b16", "b32", "b64"))
S32, S64, F16, BF16, F32, F64 = (TYPES[name] for name in ("s32", "s64", "f16", "bf16", "f32", "f64"))


def is_literal(text: str) -> bool:
    return text[0] in "0123456789-+."


def literal_bits(text: str, type: Type) -> int:
    """The bit pattern of a literal that is used as a `type`."""
    sign, prefix = (-1 if text[0] == "-" else 1), text.lstrip("-")[:2].lower()
    if prefix in ("0f", "0d"):
        pattern = bytes.fromhex(text.lstrip("-")[2:])
        if 8 * len(pattern) == type.bits and sign == 1:
            return int.from_bytes(pattern)
        value = sign * struct.unpack(">f" if prefix == "0f" else ">d", pattern)[0]
    elif prefix != "0x" and ("." in text or "e" in text.lower()):
        value = float(text)
    elif type is PRED:
        return int(parse_integer(text) != 0)
    else:
        return parse_integer(text) % (1 << type.bits)
    return int(np.array(value, type.dtype if type.is_float else f"f{type.size}").view(type.raw))


_NARROW_FLOATS: dict[str, Array] = {}


def as_float32(raw: Array, type: Type) -> Array:
    """The exact values of the floats that `raw` holds, of at most 32 bits each. Packed ones come out side by side."""
    element = type.element
    if element.bits == 32:
        # Tensor cores ignore the 13 low bits of a tf32.
        return (raw.view(np.uint32) & np.uint32(0xFFFFE000) if element.name == "tf32" else raw).view(np.float32)
    if element.name not in _NARROW_FLOATS:
        with np.errstate(invalid="ignore"):
            every_value = np.arange(1 << element.bits).astype(element.raw).view(element.dtype)
            _NARROW_FLOATS[element.name] = every_value.astype(np.float32)
    return _NARROW_FLOATS[element.name].take(raw.view(element.raw))
