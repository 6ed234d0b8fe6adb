"""Runs a launch's derivative in reverse mode."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tilewright import ir
from tilewright.autodiff.arranging import Arranged, arrange
from tilewright.autodiff.derivatives import Reverse, derivatives_of
from tilewright.autodiff.layouts import Layout
from tilewright.autodiff.placement.exchange import GROUPS
from tilewright.autodiff.placement.lowering import FRACTION_BITS
from tilewright.autodiff.placement.plan import Mode, Plan, Shadow
from tilewright.autodiff.placement.planner import Region
from tilewright.autodiff.recording import Named, Recording, Tensors
from tilewright.autodiff.transform.memory import Buffers, Question
from tilewright.autodiff.transform.workspaces import WORKERS
from tilewright.errors import DerivativeError, InternalError

ALIGNMENT = 16  # elements, between the copies of a shadow
_TORCH_TYPES = {ir.f16: torch.float16, ir.bf16: torch.bfloat16, ir.f32: torch.float32, ir.f64: torch.float64}
_TORCH_TYPES |= {ir.f8e4m3: torch.float8_e4m3fn, ir.f8e5m2: torch.float8_e5m2, ir.i64: torch.int64}

Shadows = dict[Shadow, torch.Tensor]  # each has a row for each copy


def gradients(launch: Recording, storages: Tensors, saved: Named, given: Tensors, inputs: Buffers) -> Tensors:
    """Those of `inputs` that are not zero, from those `given` of the outputs. `storages` are from before the launch."""
    question = Question(launch.buffer_of, inputs, frozenset(given), frozenset(saved))
    reverse = derivatives_of(launch.kernel, launch.grid, launch.arguments).reverse(question)
    if not reverse.reads <= storages.keys():
        raise InternalError("the backward pass reads an array that was not saved", launch.kernel.src.fn.span)
    arranged = arrange(launch, reverse, storages, inputs)
    plan, regions, _ = arranged.arrangement
    values = launch.numbers() | arranged.numbers | dict(saved)
    values |= launch.allocate(reverse.derived.workspaces, values)
    if reverse.replay:
        copies = {at: x.clone() if at in reverse.derived.reread else x for at, x in storages.items()}
        reverse.replay.launch(launch.grid, values | launch.pointers(copies), **launch.options)
    values |= launch.pointers(storages)

    def fresh(wanted: Iterable[tuple[Shadow, ir.DType]]) -> Shadows:
        return {shadow: _allocate(launch, shadow, regions[shadow], dtype, given) for shadow, dtype in wanted}

    shadows = fresh(plan.dtypes)
    if (scaling := plan.replacing(Mode.FIXED_POINT, Mode.PEAK)) != plan:
        _run(launch, reverse, arranged, scaling, shadows, values)
        shadows |= fresh((shadow, dtype) for shadow, dtype in plan.dtypes if dtype is not ir.i64)
    _run(launch, reverse, arranged, plan, shadows, values)
    found = {buffer: _gradient(launch, buffer, shadows, regions, given) for buffer in inputs}
    return {buffer: gradient for buffer, gradient in found.items() if gradient is not None}


def _allocate(launch: Recording, shadow: Shadow, region: Region, element: ir.DType, given: Tensors) -> torch.Tensor:
    layout, dtype, length = launch.layouts[shadow.buffer], _TORCH_TYPES[element], len(region.cells)
    if shadow.is_given and shadow.buffer in given:
        return layout.spread(given[shadow.buffer], region.cells, dtype, must_copy=region.is_written)[None]
    make = torch.empty if region.is_covered and not shadow.is_given else torch.zeros
    return make((region.copies, length + -length % ALIGNMENT * (region.copies > 1)), dtype=dtype, device=launch.place)


def _run(
    launch: Recording, reverse: Reverse, arranged: Arranged, plan: Plan, shadows: Shadows, values: dict[str, Any]
) -> None:
    main, has_workers, exchanges, residuals = reverse.functions(plan)
    values = values | launch.allocate(residuals, values)
    for shadow, copies in shadows.items():
        stride = copies.shape[1] * (len(copies) > 1)
        values |= launch.pointers_into(shadow, copies.view(-1), arranged.arrangement.regions[shadow].cells, stride)
    main.launch((values[WORKERS],) if has_workers else launch.grid, values, **launch.options)
    for function, own in zip(exchanges, arranged.exchanges, strict=True):
        function.launch((len(own[GROUPS]),), values | own, **launch.options)


def _gradient(
    launch: Recording, buffer: int, shadows: Shadows, regions: Mapping[Shadow, Region], given: Tensors
) -> torch.Tensor | None:
    """What the kernel's loads add, and what its stores left of the result's gradient."""
    loaded, stored, terms = Shadow(buffer, False), Shadow(buffer, True), []
    if loaded in shadows:
        terms.append(_elements(launch, buffer, _total(shadows[loaded]), regions[loaded].cells))
    if stored in shadows and regions[stored].is_written:
        terms.append(_elements(launch, buffer, shadows[stored][0], regions[stored].cells))
    elif buffer in given and not (stored in shadows and regions[stored].is_covered):
        terms.append(given[buffer])
    return sum(terms[1:], terms[0]) if terms else None


def _total(copies: torch.Tensor) -> torch.Tensor:
    if copies.dtype is torch.int64:
        peaks, high, low = copies[0].view(torch.float64), copies[1].double(), copies[2].double()
        return (high + low * 2.0**-FRACTION_BITS) * 2.0**-FRACTION_BITS * peaks
    return copies.sum(0) if len(copies) > 1 else copies[0]


def _elements(launch: Recording, buffer: int, flat: torch.Tensor, cells: range) -> torch.Tensor:
    layout: Layout = launch.layouts[buffer]
    if layout.unexpanded.fills(cells):
        return layout.share_out(flat, cells)
    gradient = layout.share_out(flat, cells).clone()
    layout.unexpanded.within(flat, cells).zero_()
    name = next(name for name, member in launch.members.items() if member.buffer == buffer)
    problem = f"the kernel reads through {name} what is not part of that tensor, so that gradient has nowhere to go"
    if flat.device.type != "cpu":
        torch._assert_async(~flat.any(), problem)  # waiting for the answer would stall the stream
    elif flat.any():
        raise DerivativeError(problem, launch.kernel.src.fn.span, "pass a tensor that has all the elements")
    return gradient
