"""Arrays of whole tiles, in which derived kernels keep what they cannot recompute."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import ir
from tilewright.ir import Builder, Value

PROGRAMS, WORKERS = "grid.programs", "grid.workers"
HISTORY, TAPE, RESULT = "history.", "tape.", "result."  # how the names of three kinds begin


class Workspace(NamedTuple):
    name: str
    type: ir.Type  # of one tile
    extents: tuple[str, ...]  # the numbers, known at the launch, whose product is how many tiles it holds


def parameter(kernel: ir.Kernel, name: str, element: ir.Element) -> Value:
    """Adds it unless it is there. Launches fill a derived kernel's parameters by name."""
    if found := next((param for param in kernel.params if param.name == name), None):
        return found
    kernel.params.append(Value(ir.Type(element), None, name))
    kernel.facts.append(ir.Facts())
    return kernel.params[-1]


def program_number(build: Builder) -> Value:
    number = build.const(0, ir.i64)
    for axis in 2, 1, 0:
        extent, place = (build.cast(build(kind(axis)), ir.i64) for kind in (ir.NumPrograms, ir.ProgramId))
        number = build.binary("add", build.binary("mul", number, extent), place)
    return number


def pointers(build: Builder, kernel: ir.Kernel, workspace: Workspace, place: Sequence[Value]) -> Value:
    """To one tile. `place` has an i64 for each extent."""
    (element, shape), number = workspace.type, place[0]
    assert isinstance(element, ir.DType)
    for name, index in zip(workspace.extents[1:], place[1:], strict=True):
        number = build.binary("add", build.binary("mul", number, parameter(kernel, name, ir.i64)), index)
    base = parameter(kernel, workspace.name, ir.Pointer(element))
    pointer = build.broadcast(build(ir.AddPtr(base, build.binary("mul", number, math.prod(shape)))), shape)
    for axis in range(len(shape)):
        offsets = build.binary("mul", build.indices(shape, axis), math.prod(shape[axis + 1 :]))
        pointer = build(ir.AddPtr(pointer, build.broadcast(offsets, shape)))
    return pointer
