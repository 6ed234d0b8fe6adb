"""Runs a launch's derivative in forward mode."""

from __future__ import annotations

import torch

from tilewright.autodiff.derivatives import derivatives_of
from tilewright.autodiff.placement.plan import Shadow
from tilewright.autodiff.recording import Named, Recording, Tensors
from tilewright.autodiff.transform.memory import Question


def tangents(launch: Recording, storages: Tensors, saved: Named, given: Tensors) -> Tensors:
    """Those of the outputs, in new memory. `storages` and `given` are as they were before the launch."""
    question = Question(launch.buffer_of, frozenset(given), frozenset(launch.outputs), frozenset(saved))
    dtypes = tuple(layout.geometry.dtype for layout in launch.layouts)
    function, shadowed, rewritten = derivatives_of(launch.kernel, launch.grid, launch.arguments).forward(
        question, dtypes
    )
    values = launch.numbers() | launch.pointers({at: x.clone() if at in rewritten else x for at, x in storages.items()})
    values |= saved
    found = {}
    for buffer in shadowed | question.outputs:
        layout = launch.layouts[buffer]
        cells = range(layout.capacity)
        if buffer in given:
            flat = layout.spread(given[buffer], cells, layout.dtype, must_copy=buffer in launch.written)
        else:
            flat = torch.zeros(len(cells), dtype=layout.dtype, device=launch.place)
        values |= launch.pointers_into(Shadow(buffer, True), flat, cells)
        found[buffer] = layout.within(flat, cells)
    function.launch(launch.grid, values, **launch.options)
    return {buffer: found[buffer] for buffer in launch.outputs}
