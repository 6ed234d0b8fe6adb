"""Spells out in our own IR what Tile IR has no single operation for, and refuses what it cannot express."""

from __future__ import annotations

import functools
import math

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.errors import UnsupportedError
from tilewright.ir import Block, Builder, Op, Value, f32, i32, i64


def refusal(op: Op, what: str) -> UnsupportedError:
    return UnsupportedError(f"CUDA Tile IR cannot express {what}", op.span, "the targets sm_80, sm_90, ... can")


def expand(block: Block) -> None:
    ops, block.ops, build = block.ops, [], Builder(block)
    for op in ops:
        for result in op.results:
            if any(extent & extent - 1 for extent in result.shape):
                raise refusal(op, f"the {result.type} result of `{op.mnemonic}`: extents must be powers of two")
        build.span = op.span
        for inner in op.blocks:
            expand(inner)
        if isinstance(op, ir.BoxAccess):
            op = _through_pointers(build, op)
        elif isinstance(op, ir.For) and (constant(op.step) or 0) <= 0:
            op = _as_while(build, op)
        elif (value := _spelled_out(build, op)) is not None:
            op = ir.Hint(value, "multiple_of", (1,) * max(len(value.shape), 1), results=op.results, span=op.span)
        for result in op.results:
            result.op = op
        block.ops.append(op)


def _through_pointers(build: Builder, box: ir.BoxAccess) -> Op:
    shape, pointer = box.shape, build.broadcast(box.pointer, box.shape)
    masks = [box.mask] if box.mask else []
    for axis, stride in enumerate(box.strides):
        index = build.indices(shape, axis)
        if stride:
            offset = build.binary("mul", build.cast(index, i64), build.broadcast(stride, index.shape))
            pointer = build(ir.AddPtr(pointer, build.broadcast(offset, shape)))
        for fn, bound in (("ge", box.lower[axis]), ("lt", box.upper[axis])):
            masks += [build.compare(fn, index, build.broadcast(bound, index.shape))] if bound else []
    masks = [build.broadcast(mask, shape) for mask in masks]
    mask = functools.reduce(functools.partial(build.binary, "and"), masks) if masks else None
    if isinstance(box, ir.BoxStore):
        return ir.Store(pointer, box.value, mask, span=box.span)
    assert isinstance(box, ir.BoxLoad)
    other = build.broadcast(box.other, shape) if box.other else None
    return ir.Load(pointer, mask, other, volatile=box.volatile, results=box.results, span=box.span)


def _as_while(build: Builder, loop: ir.For) -> Op:
    """Tile IR's own loop only counts up. This one looks at the distance left, since the next index may wrap."""
    start, stop, step, body = loop.start, loop.stop, loop.step, loop.body
    unsigned, rises = ir.integer_type(start.dtype.bits, signed=False), build.compare("gt", step, 0)

    def onwards(distance: Value) -> Value:
        return build.cast(build.select(rises, distance, build(ir.Unary("neg", distance))), unsigned)

    falls = build.binary("and", build.compare("lt", step, 0), build.compare("gt", start, stop))
    enters, stride = build.select(rises, build.compare("lt", start, stop), falls), onwards(step)
    with build.inside(body):
        again = build.compare("gt", onwards(build.binary("sub", stop, loop.index)), stride)
        body.yields[:0] = again, build.binary("add", loop.index, step)
    body.args.insert(0, Value(again.type))
    test = Block([Value(arg.type) for arg in body.args])
    test.yields = test.args[:1]
    results = Value(again.type), Value(start.type), *loop.results
    return ir.While((enters, start, *loop.inits), test, body, results=results, span=loop.span)


def _spelled_out(build: Builder, op: Op) -> Value | None:
    match op:
        case ir.Unary("trunc", x):
            return build.select(build.compare("lt", x, 0), build(ir.Unary("ceil", x)), build(ir.Unary("floor", x)))
        case ir.Unary("rint", x):
            whole, size = 2.0**x.dtype.mantissa_bits, build(ir.Unary("abs", x))
            rounded = build.binary("add_rn", build.binary("add_rn", size, whole), -whole)
            signed = build.select(build.compare("lt", x, 0), build(ir.Unary("neg", rounded)), rounded)
            is_fraction = build.binary("and", build.compare("lt", size, whole), build.compare("gt", size, 0))
            return build.select(is_fraction, signed, x)
        case ir.Unary("clz" | "popcount" | "bit_reverse" as fn, x):
            return _bit_function(build, fn, x)
        case ir.Binary("mulhi", a, b) if a.dtype.is_signed:  # Tile IR's is unsigned
            unsigned = ir.integer_type(a.dtype.bits, signed=False)
            high = build.cast(build.binary("mulhi", build.cast(a, unsigned), build.cast(b, unsigned)), a.dtype)
            for x, y in ((a, b), (b, a)):
                high = build.binary("sub", high, build.select(build.compare("lt", x, 0), y, 0))
            return high
        case ir.Slice(x, axis, start, length, step) if step != 1 or start % length:
            return _slice(build, op, x, axis, start, length, step)
        case ir.Histogram(x, bins):
            shape = (x.shape[0], bins)
            column, row = build.broadcast(build.reshape(x, (shape[0], 1)), shape), build.indices(shape, 1)
            return _sum(build, build.cast(build.compare("eq", column, build.broadcast(row, shape)), i32))
        case ir.Microscaled(x):
            return x
        case ir.Dot(a, b, acc) if a.dtype is not b.dtype:
            return build(ir.Dot(build.cast(a, ir.f16), build.cast(b, ir.f16), acc))
        case ir.Cast(_, to, "rtz") if to.is_float and to.bits == 8:
            raise refusal(op, f"a conversion to {to} that rounds towards zero")
        case ir.Cast(x, to, rounding) if to.is_float and to.bits < 32 and x.dtype.is_int:
            return build(ir.Cast(build.cast(x, f32), to, rounding))
    return None


def _sum(build: Builder, x: Value) -> Value:
    combine = Block([Value(ir.Type(x.element)) for _ in range(2)])
    with build.inside(combine):
        combine.yields = [build.binary("add", *combine.args)]
    return build(ir.Reduce((x,), 0, combine))


def _bit_function(build: Builder, fn: str, x: Value) -> Value:
    """Each works on fields of 1, 2, 4, ... bits in turn."""
    bits = x.dtype.bits
    word, widths = build.cast(x, ir.integer_type(bits, signed=False)), [1 << k for k in range(bits.bit_length() - 1)]
    if fn == "clz":  # the zeros that are left once every bit below the highest one is set
        for width in widths:
            word = build.binary("or", word, build.binary("shr", word, width))
        word = build(ir.Unary("not", word))
    for width in widths:
        low_fields = ((1 << bits) - 1) // ((1 << width) + 1)
        low, high = (build.binary("and", part, low_fields) for part in (word, build.binary("shr", word, width)))
        word = build.binary("add", build.binary("shl", low, width) if fn == "bit_reverse" else low, high)
    return build.cast(word, x.dtype)


def _slice(build: Builder, op: Op, x: Value, axis: int, start: int, length: int, step: int) -> Value:
    """Tile IR takes only an aligned part of an axis. Every n-th element and the reverse are made of those."""
    before, extent, after = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if length == 1:
        return build(ir.Slice(x, axis, start, 1))
    if step * length == extent:
        picked = build(ir.Slice(build.reshape(x, (before * length, step, after)), 1, start, 1))
    elif step == -1 and length == extent:
        picked = x
        for bit in range(extent.bit_length() - 1):
            pairs = build.reshape(picked, (before * extent >> bit + 1, 2, after << bit))
            picked = build(ir.Concat(build(ir.Slice(pairs, 1, 1, 1)), build(ir.Slice(pairs, 1, 0, 1)), 1))
    else:
        raise refusal(op, f"a slice of {length} elements from {start} in steps of {step}")
    return build.reshape(picked, op.result.shape)
