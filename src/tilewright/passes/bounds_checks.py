"""Makes a kernel check its own accesses, so that it can be tested at full size on any target.

The kernel gains parameters: for each pointer, the byte offsets at which its storage starts and ends, and last a
*report* with a word for each access. An illegal access is left out, and stores an offset that was illegal:

    x = load(box)           becomes     bad = first(box) < start or last(box) + size > end
                                        store(report + 3, encode(offset), mask=bad)
                                        x = load(box with no rows if bad)

The checks come after boxes are recovered. A regular box needs only its two extreme corners tested, in scalar
arithmetic, and keeps its wide accesses. So do gathered rows, of which each has its two ends tested.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tilewright import ir
from tilewright.analysis.effects import origins
from tilewright.errors import Span
from tilewright.ir import Value, i1, i32, i64
from tilewright.passes import run_pass
from tilewright.passes.boxes import recover_boxes
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.hoist import hoist_invariants
from tilewright.passes.simplify import simplify


class Site(NamedTuple):
    """A checked access. Its word of the report is zero, or twice the byte offset from `parameter`, plus one."""

    span: Span | None
    effects: ir.Effect
    parameter: int
    element_bytes: int


class Checks(NamedTuple):
    pointers: tuple[int, ...]  # the parameters for which a start and an end are passed, in that order
    sites: tuple[Site, ...]


class _Storage(NamedTuple):
    pointer: Value
    start: Value
    end: Value


def check_bounds(kernel: ir.Kernel) -> Checks:
    """A pointer that was loaded, or made from an integer, has no known storage and is not checked."""
    run_pass(recover_boxes, kernel)
    sources = origins(kernel)
    storages = {
        at: _Storage(param, _new_parameter(kernel, i64, "start"), _new_parameter(kernel, i64, "end"))
        for at, param in enumerate(list(kernel.params))
        if param.element.is_pointer
    }
    report = _new_parameter(kernel, ir.Pointer(i64), "report", ir.Facts(i64.size, disjoint=True))
    sites: list[Site] = []
    for block in kernel.blocks():
        for op in block.take_ops():
            if isinstance(op, ir.Access) and (origin := sorted(sources.get(op.pointer) or ())):
                build = ir.Builder(block, op.span)
                word = build(ir.AddPtr(report, build.const(len(sites), i32)))
                _guard(build, op, [storages[at] for at in origin], word)
                sites.append(Site(op.span, op.own_effects, origin[0], op.pointer.pointee.size))
            block.ops.append(op)
    for tidy in (simplify, hoist_invariants, remove_dead_code):
        run_pass(tidy, kernel)
    return Checks(tuple(storages), tuple(sites))


def _new_parameter(kernel: ir.Kernel, element: ir.Element, name: str, facts: ir.Facts | None = None) -> Value:
    kernel.params.append(Value(ir.Type(element), None, name))
    kernel.facts.append(facts or ir.Facts())
    return kernel.params[-1]


def _guard(build: ir.Builder, op: Any, storages: list[_Storage], word: Value) -> None:
    first, last, live = _ends(build, op)
    size, shape = op.pointer.pointee.size, first.shape

    def offset(address: Value, storage: _Storage) -> Value:
        return build.binary("sub", address, build.broadcast(build(ir.Bitcast(storage.pointer, i64)), shape))

    def is_before(storage: _Storage) -> Value:
        return build.compare("lt", offset(first, storage), build.broadcast(storage.start, shape))

    def is_outside(storage: _Storage) -> Value:
        highest = build.broadcast(build.binary("sub", storage.end, size), shape)
        return build.binary("or", is_before(storage), build.compare("gt", offset(last, storage), highest))

    bad = _all(build, [*live, *map(is_outside, storages)])
    stray = offset(build.select(is_before(storages[0]), first, last), storages[0])
    encoded = build.binary("or", build.binary("shl", stray, 1), 1)
    build.emit(ir.Store(build.broadcast(word, shape), encoded, bad))
    if isinstance(op, ir.BoxAccess) and not shape:
        rows = op.upper[0] or build.const(op.shape[0], i32)
        op.upper = (build.select(bad, build.const(0, i32), rows), *op.upper[1:])
    else:
        good = build(ir.Unary("not", bad))
        op.mask = build.binary("and", build.broadcast(op.mask, shape), good) if op.mask else good


def _all(build: ir.Builder, conditions: list[Value]) -> Value:
    return functools.reduce(functools.partial(build.binary, "and"), conditions)


def _ends(build: ir.Builder, op: Any) -> tuple[Value, Value, list[Value]]:
    """The lowest and highest address of each regular part of an access, and the conditions under which it has any."""
    parts = [op.pointer.shape, op.mask.shape if op.mask else ()]
    shape = tuple(map(max, zip(*filter(None, parts), strict=True)))
    first = last = build.broadcast(build(ir.Bitcast(op.pointer, i64)), shape)
    live = [build.broadcast(op.mask or build.const(1, i1), shape)]
    for axis, extent in enumerate(op.shape if isinstance(op, ir.BoxAccess) else ()):
        lower = build.broadcast(op.lower[axis] or build.const(0, i32), shape)
        upper = build.broadcast(op.upper[axis] or build.const(extent, i32), shape)
        if shape and shape[axis] > 1:
            ends = [build.broadcast(build.indices(shape, axis), shape)] * 2
            live += [build.compare("ge", ends[0], lower), build.compare("lt", ends[0], upper)]
        else:
            ends = [lower, build.binary("sub", upper, 1)]
            live.append(build.compare("lt", lower, upper))
        if stride := op.strides[axis]:
            step = build.broadcast(build.binary("mul", stride, op.pointer.pointee.size), shape)
            moves = [build.binary("mul", build.cast(end, i64), step) for end in ends]
            first = build.binary("add", first, build.binary("min", *moves))
            last = build.binary("add", last, build.binary("max", *moves))
    return first, last, live
