"""Makes a kernel check its own accesses, so that it can be tested at full size on any target.

The kernel gains parameters: for each pointer, the byte offsets at which its storage starts and ends, and last a
*report* with a word for each access. An illegal access is left out, and stores an offset that was illegal:

    x = load(box)           becomes     bad = first(box) < start or last(box) + size > end
                                        store(report + 3, encode(offset), mask=bad)
                                        x = load(box with no rows if bad)

The checks come after boxes are recovered. A regular box needs only its two extreme corners tested, in scalar
arithmetic, and keeps its wide accesses. So do gathered rows, of which each has its two ends tested.

A `for` loop carries its words, and they are stored after it. Stores inside would need barriers in every iteration.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tilewright import ir
from tilewright.analysis.effects import Origin, origins
from tilewright.errors import Span
from tilewright.ir import Value, i1, i32, i64
from tilewright.passes import run_pass
from tilewright.passes.boxes import recover_boxes
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.hoist import hoist_invariants
from tilewright.passes.simplify import simplify

_MOST_CARRIED = 256  # words for one access: more would crowd a loop's registers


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


class _Finding(NamedTuple):
    site: int
    word: Value  # for the report
    is_bad: Value | None = None  # where `word` counts; by default, where it is not zero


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
    guards = _Guards(sources, storages, report)
    guards.visit(kernel.body, is_loop_body=False)
    for tidy in (simplify, hoist_invariants, remove_dead_code):
        run_pass(tidy, kernel)
    return Checks(tuple(storages), tuple(guards.sites))


class _Guards:
    def __init__(self, sources: dict[Value, Origin], storages: dict[int, _Storage], report: Value) -> None:
        self.sources, self.storages, self.report = sources, storages, report
        self.sites: list[Site] = []

    def visit(self, block: ir.Block, is_loop_body: bool) -> list[_Finding]:
        """Gives the findings that are left for the loop around `block` to carry."""
        left = []
        for op in block.take_ops():
            for finding in self._append_guarded(block, op):
                if is_loop_body and finding.word.type.numel <= _MOST_CARRIED:
                    left.append(finding)
                else:
                    self._store(block, finding)
        return left

    def _append_guarded(self, block: ir.Block, op: ir.Op) -> list[_Finding]:
        build = ir.Builder(block, op.span)
        findings = []
        if isinstance(op, ir.For):
            findings = [_carried(build, op, finding) for finding in self.visit(op.body, is_loop_body=True)]
        elif isinstance(op, ir.Access) and (origin := sorted(self.sources.get(op.pointer) or ())):
            findings = [_Finding(len(self.sites), *_guard(build, op, [self.storages[at] for at in origin]))]
            self.sites.append(Site(op.span, op.own_effects, origin[0], op.pointer.pointee.size))
        else:
            for inner in op.blocks:
                self.visit(inner, is_loop_body=False)
        block.ops.append(op)
        return findings

    def _store(self, block: ir.Block, finding: _Finding) -> None:
        build = ir.Builder(block, self.sites[finding.site].span)
        address = build(ir.AddPtr(self.report, build.const(finding.site, i32)))
        is_bad = finding.is_bad or build.compare("ne", finding.word, 0)
        build.emit(ir.Store(build.broadcast(address, finding.word.shape), finding.word, is_bad))


def _carried(build: ir.Builder, loop: ir.For, finding: _Finding) -> _Finding:
    """Makes the loop's last illegal offset one of its results. `build` is just before the loop."""
    kind, inside = finding.word.type, ir.Builder(loop.body, loop.span)
    earlier, result = Value(kind, None, "stray"), Value(kind, loop)
    is_bad = finding.is_bad or inside.compare("ne", finding.word, 0)
    loop.inits += (build.const(0, i64, kind.shape),)
    loop.body.args.append(earlier)
    loop.body.yields.append(inside.select(is_bad, finding.word, earlier))
    loop.results += (result,)
    return _Finding(finding.site, result)


def _new_parameter(kernel: ir.Kernel, element: ir.Element, name: str, facts: ir.Facts | None = None) -> Value:
    kernel.params.append(Value(ir.Type(element), None, name))
    kernel.facts.append(facts or ir.Facts())
    return kernel.params[-1]


def _guard(build: ir.Builder, op: Any, storages: list[_Storage]) -> tuple[Value, Value]:
    """Masks off the illegal parts of an access. Gives their words for the report, and which they are."""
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
    if isinstance(op, ir.BoxAccess) and not shape:
        rows = op.upper[0] or build.const(op.shape[0], i32)
        op.upper = (build.select(bad, build.const(0, i32), rows), *op.upper[1:])
    else:
        good = build(ir.Unary("not", bad))
        op.mask = build.binary("and", build.broadcast(op.mask, shape), good) if op.mask else good
    return encoded, bad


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
