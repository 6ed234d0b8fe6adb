"""The tile IR: what front ends produce and every back end consumes."""

from tilewright.ir.builder import Builder
from tilewright.ir.control import For, If, While
from tilewright.ir.core import Block, Effect, Facts, Kernel, Op, Remark, Value
from tilewright.ir.memory import (
    Access,
    Assert,
    Atomic,
    AtomicCas,
    Barrier,
    BoxAccess,
    BoxLoad,
    BoxStore,
    GridDependency,
    Load,
    Print,
    Store,
)
from tilewright.ir.ops import (
    AddPtr,
    Arange,
    Binary,
    Bitcast,
    Broadcast,
    Cast,
    Combining,
    Compare,
    Concat,
    Const,
    Dot,
    Elementwise,
    ExternCall,
    Fma,
    Gather,
    Hint,
    Histogram,
    InlineAsm,
    NumPrograms,
    Permute,
    ProgramId,
    Reduce,
    Reshape,
    Scan,
    Select,
    Slice,
    Unary,
    with_extent,
)
from tilewright.ir.printer import to_text
from tilewright.ir.types import (
    DType,
    Element,
    Pointer,
    Shape,
    Type,
    bf16,
    f8e4m3,
    f8e5m2,
    f16,
    f32,
    f64,
    i1,
    i8,
    i16,
    i32,
    i64,
    integer_type,
    u8,
    u16,
    u32,
    u64,
)
from tilewright.ir.verifier import verify

__all__ = [
    "Access", "AddPtr", "Arange", "Assert", "Atomic", "AtomicCas", "Barrier", "Binary", "Bitcast", "Block",
    "BoxAccess", "BoxLoad", "BoxStore", "Broadcast", "Builder", "Cast", "Combining", "Compare", "Concat", "Const",
    "DType", "Dot", "Effect", "Element", "Elementwise", "ExternCall", "Facts", "Fma", "For", "Gather",
    "GridDependency", "Hint", "Histogram", "If", "InlineAsm", "Kernel", "Load", "NumPrograms", "Op", "Permute",
    "Pointer", "Print", "ProgramId", "Reduce", "Remark", "Reshape", "Scan", "Select", "Shape", "Slice", "Store",
    "Type", "Unary", "Value", "While", "bf16", "f16", "f32", "f64", "f8e4m3", "f8e5m2", "i1", "i16", "i32", "i64",
    "i8", "integer_type", "to_text", "u16", "u32", "u64", "u8", "verify", "with_extent",
]  # fmt: skip
