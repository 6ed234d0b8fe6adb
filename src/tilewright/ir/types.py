"""Types of the tile IR. A scalar is a tile with no axes."""

from __future__ import annotations

import dataclasses
import enum
import math
from typing import NamedTuple

Shape = tuple[int, ...]


class DType(enum.Enum):
    """An element type. Signedness belongs to the type, so there is one `div`, one `shr` and one `lt`."""

    i1 = ("bool", 1)
    i8 = ("int", 8)
    i16 = ("int", 16)
    i32 = ("int", 32)
    i64 = ("int", 64)
    u8 = ("uint", 8)
    u16 = ("uint", 16)
    u32 = ("uint", 32)
    u64 = ("uint", 64)
    f8e4m3 = ("float", 8, 3)  # OCP E4M3: no infinities, largest value 448
    f8e5m2 = ("float", 8, 2)
    f16 = ("float", 16, 10)
    bf16 = ("float", 16, 7)
    f32 = ("float", 32, 23)
    f64 = ("float", 64, 52)

    def __init__(self, kind: str, bits: int, mantissa_bits: int = 0) -> None:
        self.bits, self.mantissa_bits = bits, mantissa_bits
        self.size = max(bits // 8, 1)  # bytes in memory
        self.is_bool, self.is_float, self.is_signed = kind == "bool", kind == "float", kind == "int"
        self.is_int = not self.is_float  # i1 counts as an unsigned integer
        self.is_pointer = False

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__
    __hash__ = object.__hash__

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int:
        return (1 << self.bits - self.is_signed) - 1

    def wrap(self, number: int) -> int:
        """The value of this integer type that has the same low bits as `number`."""
        return (number - self.lowest) % (1 << self.bits) + self.lowest


@dataclasses.dataclass(frozen=True, slots=True)
class Pointer:
    """An address in global memory. `*i1` points at bytes: they load as `!= 0` and are stored as 0 or 1."""

    pointee: DType

    def __str__(self) -> str:
        return f"*{self.pointee}"

    bits, size, is_pointer = 64, 8, True
    is_bool = is_float = is_signed = is_int = False


Element = DType | Pointer


class Type(NamedTuple):
    """The type of a value. Extents are any positive integers."""

    element: Element
    shape: Shape = ()

    def __str__(self) -> str:
        return f"{self.element}[{','.join(map(str, self.shape))}]" if self.shape else str(self.element)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


i1, i8, i16, i32, i64 = DType.i1, DType.i8, DType.i16, DType.i32, DType.i64
u8, u16, u32, u64 = DType.u8, DType.u16, DType.u32, DType.u64
f8e4m3, f8e5m2, f16, bf16, f32, f64 = DType.f8e4m3, DType.f8e5m2, DType.f16, DType.bf16, DType.f32, DType.f64


def integer_type(bits: int, signed: bool = True) -> DType:
    return i1 if bits == 1 else DType[f"{'i' if signed else 'u'}{bits}"]


def stretches_to(shape: Shape, full: Shape) -> bool:
    """Is `shape` that of a scalar, or `full` with some extents replaced by one?"""
    return not shape or (len(shape) == len(full) and all(n in (1, m) for n, m in zip(shape, full, strict=True)))
