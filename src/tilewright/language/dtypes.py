"""The language's types. There is one object per number type, so `is` compares them."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from tilewright import ir
from tilewright.errors import CompilationError
from tilewright.language.constants import unwrap

# name: (how the IR holds it, bits of mantissa, exponent bias). The IR holds the fp8 types that it lacks as bytes.
_FLOATS = {
    "fp8e4b15": (ir.u8, 3, 15),
    "fp8e4nv": (ir.f8e4m3, 3, 7),
    "fp8e4b8": (ir.u8, 3, 8),
    "fp8e5": (ir.f8e5m2, 2, 15),
    "fp8e5b16": (ir.u8, 2, 16),
    "fp16": (ir.f16, 10, 15),
    "bf16": (ir.bf16, 7, 127),
    "fp32": (ir.f32, 23, 127),
    "fp64": (ir.f64, 52, 1023),
}


class Family(enum.IntEnum):
    """A literal takes the type of the tile that it meets, unless its own family is higher."""

    OTHER = -1  # pointers and `void`
    BOOLEAN = 0
    INTEGER = 1
    FLOAT = 2


_BOOLEAN, _FLOAT = Family.BOOLEAN, Family.FLOAT  # looking up an enum's member is slow, and every op asks


class dtype:
    """The type of a tile's elements, such as `tl.float32`."""

    SINT_TYPES: ClassVar = ["int8", "int16", "int32", "int64"]
    UINT_TYPES: ClassVar = ["int1", "uint8", "uint16", "uint32", "uint64"]
    FP_TYPES: ClassVar = list(_FLOATS)
    STANDARD_FP_TYPES: ClassVar = ["fp16", "bf16", "fp32", "fp64"]
    OTHER_TYPES: ClassVar = ["void"]

    class SIGNEDNESS(enum.Enum):
        SIGNED = 0
        UNSIGNED = 1

    class KIND(enum.Enum):
        BOOLEAN = 0
        INTEGRAL = 1
        FLOATING = 2

    _by_name: ClassVar[dict[str, dtype]] = {}

    name: str
    short_name: str  # as signatures spell it
    ir: Any  # the IR's element type
    primitive_bitwidth: int
    family = Family.OTHER

    def __new__(cls, name: Any = None, *_: Any, **__: Any) -> dtype:
        if cls is not dtype:
            return super().__new__(cls)
        name = unwrap(name)
        if name not in cls._by_name:
            if not cls.is_dtype(name):
                raise CompilationError(f"there is no type named {name!r}")
            cls._by_name[name] = super().__new__(cls)
            cls._by_name[name]._describe(name)
        return cls._by_name[name]

    def _describe(self, name: str) -> None:
        self.name = self.short_name = name
        if name in _FLOATS:
            self.ir, self.fp_mantissa_width, self.exponent_bias = _FLOATS[name]
            self.family = Family.FLOAT
        elif name != "void":
            signed = name in self.SINT_TYPES
            self.int_bitwidth = int(name.partition("int")[2])
            self.int_signedness = self.SIGNEDNESS.SIGNED if signed else self.SIGNEDNESS.UNSIGNED
            self.ir = ir.integer_type(self.int_bitwidth, signed)
            self.short_name = f"{'i' if signed else 'u'}{self.int_bitwidth}"
            self.family = Family.INTEGER if self.int_bitwidth > 1 else Family.BOOLEAN
        self.primitive_bitwidth = 0 if name == "void" else self.ir.bits
        self.itemsize = self.primitive_bitwidth // 8

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype, (self.name,)

    def __eq__(self, other: object) -> bool:
        other = unwrap(other)
        return self is other or (isinstance(other, dtype) and self.name == other.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        # Code generators paste this into kernels, so it is an expression that works in Triton code.
        return f"triton.language.{self.codegen_name()}"

    def codegen_name(self) -> str:
        return self.name.replace("fp", "float").replace("bf", "bfloat")

    def mangle(self) -> str:
        return self.short_name

    @property
    def cache_key_part(self) -> str:
        return self.name

    @property
    def scalar(self) -> dtype:
        return self

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return element_ty

    def kind(self) -> dtype.KIND:
        return self.KIND(self.family)

    def get_int_max_value(self) -> int:
        return self.ir.highest

    def get_int_min_value(self) -> int:
        return self.ir.lowest

    @staticmethod
    def is_dtype(name: str) -> bool:
        return name in (*dtype.SINT_TYPES, *dtype.UINT_TYPES, *dtype.FP_TYPES, *dtype.OTHER_TYPES)

    def is_floating(self) -> bool:
        return self.family is _FLOAT

    def is_standard_floating(self) -> bool:
        return self.is_floating() and self.primitive_bitwidth > 8

    def is_fp8(self) -> bool:
        return self.family is _FLOAT and self.primitive_bitwidth == 8

    def is_int(self) -> bool:
        """Booleans count, as in Triton."""
        return _BOOLEAN <= self.family < _FLOAT

    def is_int_signed(self) -> bool:
        return self.name in self.SINT_TYPES

    def is_int_unsigned(self) -> bool:
        return self.name in self.UINT_TYPES

    def is_bool(self) -> bool:
        return self.family is _BOOLEAN

    def is_block(self) -> bool:
        return False

    def is_ptr(self) -> bool:
        return False

    def is_const(self) -> bool:
        return False


def _add_test(name: str) -> None:
    setattr(dtype, f"is_{name}", lambda self: self.name == name)


for _name in (*dtype.SINT_TYPES, *dtype.UINT_TYPES, *dtype.FP_TYPES, *dtype.OTHER_TYPES):
    _add_test(_name)  # is_fp16(), is_uint8() and so on


class pointer_type(dtype):
    """An address in global memory. Nothing may be stored through a `const` one."""

    primitive_bitwidth = 64

    def __init__(self, element_ty: dtype, address_space: int | str = 1, const: bool = False) -> None:
        element_ty = unwrap(element_ty)
        if not isinstance(element_ty, dtype) or element_ty is void:
            raise CompilationError(f"a pointer's element type must be a type such as tl.float32, not {element_ty!r}")
        self.element_ty, self.address_space, self.const = element_ty, address_space, bool(const)
        self.name = f"{'const_' if const else ''}pointer<{element_ty}>"
        self.short_name = f"*{'k' if const else ''}{element_ty.short_name}"
        self.ir = ir.Pointer(ir.u64 if element_ty.is_ptr() else element_ty.ir)

    def __reduce__(self) -> tuple[Any, ...]:
        return pointer_type, (self.element_ty, self.address_space, self.const)

    __repr__ = dtype.__str__

    def is_ptr(self) -> bool:
        return True

    def is_const(self) -> bool:
        return self.const


class block_type(dtype):
    """The type of a tile that has axes."""

    def __init__(self, element_ty: dtype, shape: Sequence[int]) -> None:
        self.element_ty, self.shape = unwrap(element_ty), tuple(unwrap(shape))
        self.numel = math.prod(self.shape)
        self.name = self.short_name = f"{self.element_ty}[{', '.join(map(str, self.shape))}]"
        self.ir = self.element_ty.ir

    def __reduce__(self) -> tuple[Any, ...]:
        return block_type, (self.element_ty, self.shape)

    __repr__ = dtype.__str__

    @property
    def scalar(self) -> dtype:
        return self.element_ty

    @property
    def nbytes(self) -> int:
        return self.numel * self.element_ty.primitive_bitwidth // 8

    def is_block(self) -> bool:
        return True

    def get_block_shapes(self) -> tuple[int, ...]:
        return self.shape

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return block_type(element_ty, self.shape)


@dataclasses.dataclass(frozen=True)
class constexpr_type:
    """The `.type` of a compile-time value."""

    value: Any


@dataclasses.dataclass(frozen=True)
class tuple_type:
    """The `.type` of a tuple that holds run-time values."""

    types: Sequence[Any]
    fields: Sequence[str] | None = None


class const:
    """Annotates a pointer parameter that the kernel only reads."""


void = dtype("void")
int1, int8, int16, int32, int64 = (dtype(f"int{bits}") for bits in (1, 8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float8e4b15, float8e4nv, float8e4b8 = dtype("fp8e4b15"), dtype("fp8e4nv"), dtype("fp8e4b8")
float8e5, float8e5b16 = dtype("fp8e5"), dtype("fp8e5b16")
float16, bfloat16, float32, float64 = dtype("fp16"), dtype("bf16"), dtype("fp32"), dtype("fp64")
pi32_t = pointer_type(int32)

EMULATED_FLOATS = (float8e4b15, float8e4b8, float8e5b16)
_NUMBER_TYPES = [known for known in dtype._by_name.values() if known is not void]
_FROM_IR: dict[ir.Element, dtype] = {known.ir: known for known in _NUMBER_TYPES if known not in EMULATED_FLOATS}
_FROM_IR |= {ir.Pointer(known.ir): pointer_type(known) for known in _FROM_IR.values()}
_FROM_TEXT = {"i1": int1, "bool": int1, "B": int1} | {
    text: known for known in _NUMBER_TYPES for text in (known.name, known.short_name, known.codegen_name())
}


def from_ir(element: ir.Element) -> dtype:
    return _FROM_IR[element]


def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    bitwidth = unwrap(bitwidth)
    if bitwidth not in (1, 8, 16, 32, 64):
        raise CompilationError(f"there is no integer type of {bitwidth} bits")
    return _FROM_IR[ir.integer_type(bitwidth, bool(signed))]


def find_type(text: str) -> dtype | None:
    """The type that a signature spells as "i32", "*fp16" or, for a pointer that is only read, "*kfp16"."""
    if not text.startswith("*"):
        return _FROM_TEXT.get(text)
    element = find_type(text[1:].removeprefix("k"))
    return element and pointer_type(element, const=text.startswith("*k"))


def parse_type(text: str, _: object = None) -> dtype:
    """As `find_type`, but an unknown name is an error."""
    found = find_type(text)
    if found is None:
        raise CompilationError(f"there is no type named {text!r}", hint='types look like "i32", "fp16" and "*bf16"')
    return found
