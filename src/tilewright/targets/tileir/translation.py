"""Writes a kernel as one Tile IR function.

Tile IR orders two memory operations only if one takes the other's token. We keep one chain of tokens per group of
arguments that may overlap and that are written, so loads of inputs stay free to be pipelined. An atomic, a volatile
load or a barrier orders everything, and then there is a single chain.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from tilewright import ir
from tilewright.analysis.effects import Aliasing
from tilewright.analysis.identities import identity_of
from tilewright.analysis.ranges import constant
from tilewright.errors import Span
from tilewright.ir import Block, Effect, Op, Type, Value
from tilewright.targets.tileir.code import Code, Handle, in_memory
from tilewright.targets.tileir.expansions import refusal
from tilewright.targets.tileir.views import View, ViewLoad, ViewStore

_SCOPES = {"cta": "TL_BLK", "gpu": "DEVICE", "sys": "SYS"}


def chains(kernel: ir.Kernel) -> dict[Op, int]:
    """The chain of each access that must be ordered with another."""
    aliasing, accesses = Aliasing(kernel), [op for op in kernel.walk() if isinstance(op, ir.Access)]
    if any(op.effects & Effect.ORDER for op in kernel.walk() if isinstance(op, ir.Access | ir.Barrier)):
        return dict.fromkeys(accesses, 0)
    alike = {aliasing.origin(op): op for op in accesses}
    writers = {aliasing.origin(op) for op in accesses if op.effects & Effect.WRITE}
    groups: list[set[object]] = []
    for writer in [origin for origin in alike if origin in writers]:
        group: set[object] = {origin for origin, op in alike.items() if aliasing.may_alias(alike[writer], op)}
        groups = [*(old for old in groups if not old & group), group.union(*(old for old in groups if old & group))]
    return {op: number for op in accesses for number, group in enumerate(groups) if aliasing.origin(op) in group}


class Translation:
    def __init__(self, kernel: ir.Kernel, bytecode: Any, writer: Any, fuse: bool) -> None:
        self.kernel, self.bc, self.writer, self.fuse = kernel, bytecode, writer, fuse
        self.code, self.chains = Code(bytecode, writer), chains(kernel)
        self.emit, self.token_type = self.code.emit, writer.type_table.Token
        self.values: dict[Value, Handle] = {}
        self.tokens: dict[int, Handle] = {}
        self.spans: dict[tuple[str, int], Span] = {}  # by the file name and line that the assembler's errors give

    def function(self, name: str, hints: dict[str, Handle]) -> None:
        code, kernel, debug = self.code, self.kernel, self.writer.debug_attr_table
        file = debug.file(name, "")
        self._scope = debug.subprogram(file, 1, name, name, debug.compile_unit(file), 1)
        passed = [Type(in_memory(param.element)) for param in kernel.params]
        self._entry = debug.loc(self._scope, name, 1, 1)
        with self.writer.function(name, [code.type(type) for type in passed], [], True, hints, self._entry) as function:
            code.builder = function.code_builder
            code.builder.cur_debug_attr = self._entry
            for param, facts, type, x in zip(kernel.params, kernel.facts, passed, function.parameters, strict=True):
                x = code.assume_multiple(x, type, facts.divisor)
                self.values[param] = code.cast(x, type, ir.i1) if param.element.is_bool else x
            for chain in sorted(set(self.chains.values())):
                self.tokens[chain] = self.emit("MakeToken", self.token_type)
            self._block(kernel.body)
            self.emit("Return", ())

    def _get(self, values: Sequence[Value]) -> list[Handle]:
        return [self.values[value] for value in values]

    def _block(self, block: Block) -> list[Handle]:
        for op in block.ops:
            location = self._entry
            if op.span:
                place = os.path.basename(op.span.file), op.span.line
                self.spans.setdefault(place, op.span)
                location = self.writer.debug_attr_table.loc(self._scope, *place, op.span.column)
            with self.code.builder.debug_attr(location):
                self.values.update(zip(op.results, self._op(op), strict=True))
        return self._get(block.yields)

    def _op(self, op: Op) -> Sequence[Handle]:
        match op:
            case ir.For() | ir.While() | ir.If():
                return self._control_flow(op)
            case ir.Combining():
                return self._combining(op)
            case ir.Access():
                return self._access(op)
            case ir.Assert():
                return self.emit("Assert", self.values[op.condition], op.message) or ()
            case ir.Barrier() | ir.GridDependency():
                return ()
        result = self._value(op, self._get(op.operands)) if len(op.results) == 1 else None
        if result is None:
            raise refusal(op, f"`{op.mnemonic}`")
        return [result]

    def _value(self, op: Op, args: list[Handle]) -> Handle | None:
        code, emit, type = self.code, self.emit, op.result.type
        match op:
            case ir.Binary("add" | "sub" as fn, a, b) if self.fuse and a.dtype.is_float:
                for product, other in ((a, b), (b, a)):  # Tile IR fuses nothing by itself
                    if isinstance(product.op, ir.Binary) and product.op.fn == "mul":
                        x, y, z = self._get([product.op.a, product.op.b, other])
                        if fn == "sub":
                            x, z = (x, emit("NegF", type, z)) if product is a else (emit("NegF", type, x), z)
                        return emit("Fma", type, x, y, z, code.nearest, False)
            case ir.Arange():
                return emit("Iota", type)
            case ir.ProgramId() | ir.NumPrograms():
                name = "GetTileBlockId" if isinstance(op, ir.ProgramId) else "GetNumTileBlocks"
                return emit(name, type, type, type)[op.axis]
            case ir.Broadcast():
                x = args[0] if op.x.shape else emit("Reshape", Type(type.element, (1,) * len(type.shape)), args[0])
                return emit("Broadcast", type, x)
            case ir.Reshape():
                return emit("Reshape", type, args[0])
            case ir.Permute():
                return emit("Permute", type, args[0], op.order)
            case ir.Slice():
                index = ir.with_extent((0,) * len(type.shape), op.axis, op.start // op.length)
                return emit("Extract", type, args[0], [code.constant(k, Type(ir.i32)) for k in index])
            case ir.Concat():
                return emit("Cat", type, *args, op.axis)
            case ir.Dot():
                return self._dot(op, *args)
            case View():
                return self._view(op)
        return code.apply(op, args)

    def _dot(self, op: ir.Dot, a: Handle, b: Handle, acc: Handle) -> Handle:
        code, dtype = self.code, op.a.dtype
        if dtype.is_int:
            sign, type = code.sign(dtype), op.acc.type  # its sum saturates and ours wraps, so `acc` comes afterwards
            product = self.emit("MmaI", type, a, b, code.constant(0, type), sign, sign, self.bc.AccumOverflow.SATURATE)
            return self.emit("AddI", type, acc, product, code.wraps)
        if dtype is ir.f32 and op.precision == "tf32":
            tf32 = code.types.simple(self.bc.SimpleType.TF32)
            a = self.emit("FToF", code.types.tile(tf32, op.a.shape), a, code.nearest)
            b = self.emit("FToF", code.types.tile(tf32, op.b.shape), b, code.nearest)
        fast_sums = dtype.bits == 8  # lets the tensor cores add up fp8 products by themselves
        return self.emit("MmaF", op.acc.type, a, b, acc, fast_sums)

    # ---- Memory

    def _view(self, op: View) -> Handle:
        code, bc, rank = self.code, self.bc, len(op.tile)
        pointer = code.assume_multiple(self.values[op.pointer], op.pointer.type, op.divisors[0])
        fixed: list[int] = []
        dynamic: tuple[list[Handle], list[Handle]] = [], []
        for position, (x, divisor) in enumerate(zip([*op.extents, *op.strides], op.divisors[1:], strict=True)):
            fixed.append(int(max(constant(x) or 0, 0)) or bc.DYNAMIC_SHAPE)
            if fixed[-1] == bc.DYNAMIC_SHAPE:
                dynamic[position // rank].append(code.assume_multiple(self.values[x], x.type, divisor))
        array = code.types.tensor_view(code.element(op.pointer.pointee), fixed[:rank], fixed[rank:], bc.PtrAttr.Default)
        tiled = code.types.partition_view(op.tile, array, range(rank), bc.PaddingValue[op.padding])
        return self.emit("MakePartitionView", tiled, self.emit("MakeTensorView", array, pointer, *dynamic))

    def _access(self, op: ir.Access) -> list[Handle]:
        chain = self.chains.get(op)
        *results, token = self._ordered_access(op, None if chain is None else self.tokens[chain])
        if chain is not None:
            self.tokens[chain] = token
        return results

    def _ordered_access(self, op: ir.Access, token: Handle | None) -> Sequence[Handle]:
        """The results, and then the new token."""
        code, emit, bc, token_type = self.code, self.emit, self.bc, self.token_type
        weak = token, bc.MemoryOrderingSemantics.WEAK, None, None
        if isinstance(op, ViewLoad | ViewStore):
            where = self.values[op.view], self._get(op.index), *weak, [False] * len(op.index)
            if isinstance(op, ViewLoad):
                return emit("LoadViewTko", op.result.type, token_type, *where)
            return [emit("StoreViewTko", token_type, self.values[op.value], *where)]
        assert isinstance(op, ir.Load | ir.Store | ir.Atomic | ir.AtomicCas)
        dtype, pointer, mask = op.pointer.pointee, self.values[op.pointer], self.values[op.mask] if op.mask else None
        type, stored = Type(dtype, op.pointer.shape), Type(in_memory(dtype), op.pointer.shape)

        def data(x: Value) -> Handle:
            return code.cast(self.values[x], type, ir.i8) if dtype.is_bool else self.values[x]

        if isinstance(op, ir.Store):
            return [emit("StorePtrTko", token_type, pointer, data(op.value), mask, *weak)]
        if isinstance(op, ir.Load):
            fill = mask and (data(op.other) if op.other else code.constant(0, stored))
            order = (token, bc.MemoryOrderingSemantics.RELAXED, bc.MemoryScope.SYS, None) if op.volatile else weak
            loaded, token = emit("LoadPtrTko", stored, token_type, pointer, mask, fill, *order)
            return code.cast(loaded, stored, ir.i1) if dtype.is_bool else loaded, token
        rest = mask, token, bc.MemoryOrderingSemantics[op.order.upper()], bc.MemoryScope[_SCOPES[op.scope]]
        if isinstance(op, ir.AtomicCas):
            old, token = emit("AtomicCASTko", type, token_type, pointer, data(op.expected), data(op.value), *rest)
        else:
            unsigned = op.fn in ("min", "max") and not dtype.is_signed
            mode = "ADDF" if dtype.is_float and op.fn == "add" else "U" * unsigned + op.fn.upper()
            old, token = emit("AtomicRMWTko", type, token_type, pointer, data(op.value), *rest, bc.AtomicRMWMode[mode])
        return emit("Select", type, mask, old, code.constant(0, type)) if mask else old, token

    # ---- Regions

    def _control_flow(self, op: ir.For | ir.While | ir.If) -> Sequence[Handle]:
        """The tokens of the chains that it takes part in go through it as further results."""
        code, emit, count = self.code, self.emit, len(op.results)
        touched = sorted({self.chains[x] for block in op.blocks for x in block.walk() if x in self.chains})
        types = [*(code.type(x.type) for x in op.results), *[self.token_type] * len(touched)]
        before = [self.tokens[chain] for chain in touched]

        def run(block: Block, args: Sequence[Handle], tokens: Sequence[Handle]) -> list[Handle]:
            self.values.update(zip(block.args, args, strict=True))
            self.tokens.update(zip(touched, tokens, strict=True))
            return self._block(block) + [self.tokens[chain] for chain in touched]

        if isinstance(op, ir.If):
            nested = emit("If", types, self.values[op.condition])
            for block in op.blocks:
                with nested.new_block([]):
                    emit("Yield", run(block, [], before))
        elif isinstance(op, ir.While):
            nested = emit("Loop", types, self._get(op.inits) + before)
            with nested.new_block(types) as args:
                again, *tokens = run(op.test, args[:count], args[count:])
                self._break_unless(again, [*args[:count], *tokens])
                emit("Continue", run(op.body, args[:count], tokens))
        else:
            bounds, is_unsigned = self._get([op.start, op.stop, op.step]), not op.index.dtype.is_signed
            nested = emit("For", types, *bounds, self._get(op.inits) + before, is_unsigned)
            with nested.new_block([code.type(op.index.type), *types]) as args:
                emit("Continue", run(op.body, args[: count + 1], args[count + 1 :]))
        results = nested.done()
        self.tokens.update(zip(touched, results[count:], strict=True))
        return results[:count]

    def _break_unless(self, condition: Handle, results: Sequence[Handle]) -> None:
        nested = self.emit("If", [], condition)
        with nested.new_block([]):
            self.emit("Yield", [])
        with nested.new_block([]):
            self.emit("Break", results)
        nested.done()

    def _combining(self, op: ir.Combining) -> Sequence[Handle]:
        """Tile IR wants an identity. Where we know none, each element brings a flag, and the identity lacks it."""
        code, emit, shape, identity = self.code, self.emit, op.inputs[0].shape, identity_of(op)
        if any(x.element.is_pointer for x in op.inputs):
            raise refusal(op, f"`{op.mnemonic}` on pointers")
        dtypes, inputs = [x.dtype for x in op.inputs], self._get(op.inputs)
        if identity is None:
            dtypes, inputs = [*dtypes, ir.i1], [*inputs, code.constant(1, Type(ir.i1, shape))]
        types = [code.type(Type(dtype, op.results[0].shape)) for dtype in dtypes]
        identities = [code.attribute(0 if identity is None else identity, dtype) for dtype in dtypes]
        if isinstance(op, ir.Scan):
            nested = emit("Scan", types, inputs, op.axis, op.reverse, identities)
        else:
            nested = emit("Reduce", types, inputs, op.axis, identities)
        with nested.new_block([code.type(Type(dtype)) for dtype in dtypes for _ in range(2)]) as args:
            left, right, count = args[0::2], args[1::2], len(op.inputs)
            self.values.update(zip(op.combine.args, [*left[:count], *right[:count]], strict=True))
            totals = self._block(op.combine)
            if identity is None:
                for k in range(count):
                    unless_alone = emit("Select", Type(dtypes[k]), right[-1], totals[k], left[k])
                    totals[k] = emit("Select", Type(dtypes[k]), left[-1], unless_alone, right[k])
                totals.append(emit("OrI", Type(ir.i1), left[-1], right[-1]))
            emit("Yield", totals)
        return nested.done()[: len(op.results)]
