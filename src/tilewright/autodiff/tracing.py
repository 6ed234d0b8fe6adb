"""A launch under `torch.compile`, as a custom op that writes in place and another that gives its gradients.

Dynamo traces `launch`, which works out the grid for each configuration, and stops at `_in_graph`. AOTAutograd traces
that. The ops run when the compiled graph does, so that is when a tuner chooses.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright.autodiff import pytorch, reverse
from tilewright.autodiff.decorator import Differentiable, kernels
from tilewright.autodiff.recording import group, record, written_by
from tilewright.errors import LaunchError
from tilewright.language import dtypes
from tilewright.runtime import descriptions
from tilewright.runtime.arrays import MockTensor
from tilewright.runtime.compiled import Prepared
from tilewright.runtime.hooks import diverted

_SOME_INTEGER = 17  # stands for one that is not known yet, and is neither 1 nor a multiple of anything

_sites: list[_Site] = []
_site_numbers: dict[tuple[int, str], int] = {}  # the same in each run of a program, as Inductor's cache wants
_outside_graph = torch.compiler.disable(pytorch.launch)


@dataclasses.dataclass(frozen=True)
class _Slot:
    """An argument that the ops are given. A tensor is a view of a buffer, with its geometry among the integers."""

    kind: type
    buffer: int = 0
    rank: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class _Site:
    kernel: Differentiable
    arguments: dict[str, Any]  # constants and slots
    read: list[int]
    written: list[int]


def _settings(kernel: Differentiable, named: dict[str, Any]) -> list[dict[str, Any]]:
    """The arguments that each configuration would lead to."""
    found = [named]
    for layer in kernel.layers:
        if isinstance(layer, list):
            found = [{**each, **config} for each in found for config in layer]
        else:
            for name, rule in layer.items():
                found = [{**each, name: rule(each)} for each in found]
    return found


def _is_for_graph(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_for_graph(item) for item in value)
    return value is None or isinstance(value, torch.Tensor | int | float | str)


def launch(kernel: Differentiable, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    named = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
    passed = {name: value for name, value in named.items() if _is_for_graph(value)}
    types = {name: value.name for name, value in named.items() if type(value) is dtypes.dtype}
    if len(passed) + len(types) < len(args) + len(kwargs):
        _outside_graph(kernel, grid, args, kwargs)
        return
    grids = [grid({**kernel.defaults, **each}) for each in _settings(kernel, named)] if callable(grid) else [grid]
    extents = [extent for each in grids for extent in (*each, 1, 1)[:3]]
    _in_graph(kernel.number, list(passed), list(passed.values()), list(types.items()), extents)


@torch.compiler.allow_in_graph
@pytorch.untraced
def _in_graph(number: int, names: list[str], values: list[Any], types: list[Any], extents: list[int]) -> None:
    kernel = kernels[number]
    named = dict(zip(names, values, strict=True)) | {name: dtypes.dtype(each) for name, each in types}
    named |= {name: descriptions.map_leaves(_settled, named[name]) for name in kernel.constants if name in named}
    tensors = {str(id(x)): x for _, x in descriptions.walk(tuple(named.values())) if isinstance(x, torch.Tensor)}
    read, written = _accessed(kernel, named)
    buffers, buffer_of = group(tensors, written, kernel.function.span)
    integers, floats = list(extents), []

    def slot_for(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            at = buffer_of[str(id(value))]
            offset = 0 if value is buffers[at] else value.storage_offset() - buffers[at].storage_offset()
            integers.extend([*value.shape, *value.stride(), offset])
            return _Slot(torch.Tensor, at, value.dim())
        if isinstance(value, torch.SymInt):
            integers.append(value)
            return _Slot(int)
        if isinstance(value, torch.SymFloat):
            floats.append(value)
            return _Slot(float)
        return _settled(value)

    arguments = {name: descriptions.map_leaves(slot_for, value) for name, value in named.items()}
    site = _Site(kernel, arguments, *(sorted({buffer_of[name] for name in each}) for each in (read, written)))
    if (key := (number, repr((arguments, site.read, site.written)))) not in _site_numbers:
        _site_numbers[key] = len(_sites)
        _sites.append(site)
    _Launch.apply((_site_numbers[key], len(extents) // 3, integers, floats), *buffers)


def _settled(value: Any) -> Any:
    """The graph is compiled again if it changes."""
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(value)](value) if type(value) in kinds else value


def _accessed(kernel: Differentiable, named: dict[str, Any]) -> tuple[set[str], set[str]]:
    """The tensors that some configuration reads, and those that some configuration writes."""
    function, stands_for = kernel.function, {}

    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            stands_for[mock := MockTensor(value.dtype)] = str(id(value))
            return mock
        return _SOME_INTEGER if isinstance(value, torch.SymInt) else _settled(value)

    found: tuple[set[str], set[str]] = set(), set()
    for each in _settings(kernel, named):
        given = {
            name: descriptions.map_leaves(_settled if name in kernel.constants else stand_in, x)
            for name, x in each.items()
        }
        call, interface = function.interface_for((), given)
        for names, positions in zip(found, (interface.read, interface.written), strict=True):
            names.update(stands_for[call.arrays[call.leaves[at].name].owner] for at in positions)
    return found


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, numbers: tuple[Any, ...], *buffers: torch.Tensor) -> tuple[torch.Tensor, ...]:
        site = _sites[numbers[0]]
        ctx.numbers, ctx.geometries = numbers, [(x.shape, x.stride(), x.dtype, x.device) for x in buffers]
        old = [_copy_of(buffers[at]) if at in site.written else buffers[at] for at in site.read]
        written = [buffers[at] for at in site.written]
        _launch_op([x for at, x in enumerate(buffers) if at not in site.written], written, *numbers)
        outputs = [x for x in written if x.is_floating_point()]
        ctx.mark_dirty(*outputs)
        ctx.save_for_backward(*old)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = dict(zip(_sites[ctx.numbers[0]].read, ctx.saved_tensors, strict=True))
        buffers = [
            saved[at] if at in saved else torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for at, (shape, strides, dtype, device) in enumerate(ctx.geometries)
        ]
        inputs = [at for at, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        found = dict(zip(inputs, _backward_op(buffers, list(grads), inputs, *ctx.numbers), strict=True))
        return None, *(found.get(at) for at in range(len(buffers)))


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _run(
    site: _Site, buffers: Sequence[torch.Tensor], grids: int, integers: list[int], floats: list[float], watch: Any
) -> None:
    """`watch` is told of the launch as it will be, and stops it by giving its kernel."""
    numbers: dict[type, Iterator[Any]] = {int: iter(integers[3 * grids :]), float: iter(floats)}
    buffer_of: dict[int, int] = {}

    def filled(slot: Any) -> Any:
        if not isinstance(slot, _Slot):
            return slot
        if slot.kind is not torch.Tensor:
            return next(numbers[slot.kind])
        shape, strides = (list(itertools.islice(numbers[int], slot.rank)) for _ in range(2))
        buffer = buffers[slot.buffer].detach()
        view = buffer.as_strided(shape, strides, buffer.storage_offset() + next(numbers[int]))
        buffer_of[id(view)] = slot.buffer
        return view

    named = {name: descriptions.map_leaves(filled, value) for name, value in site.arguments.items()}

    def grid(chosen: dict[str, Any]) -> list[int]:
        for at, each in enumerate(_settings(site.kernel, named) if grids > 1 else [{}]):
            if all(chosen[name] == each[name] for name in each if name in chosen and name not in named):
                return integers[3 * at : 3 * at + 3]
        raise LaunchError(
            "under torch.compile, a configuration must be one of the tuner's own", site.kernel.function.span
        )

    def note(function: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is site.kernel.function and not warmup:
            prepared = function.prepare(args, kwargs)
            owners = {name: buffer_of[id(array.owner)] for name, array in prepared.call.arrays.items()}
            return watch(prepared, prepared.extents(grid), owners)
        return None

    with diverted(note):
        site.kernel.fn.run(grid=grid, warmup=False, **named)


@torch.library.custom_op("tilewright::differentiable", mutates_args=["written"])
def _launch_op(
    others: list[torch.Tensor],
    written: list[torch.Tensor],
    number: int,
    grids: int,
    integers: list[int],
    floats: list[float],
) -> None:
    site, pools = _sites[number], (iter(others), iter(written))
    buffers = [next(pools[at in site.written]) for at in range(len(others) + len(written))]

    def check(prepared: Prepared, _: Any, buffer_of: dict[str, int]) -> None:
        if not {buffer_of[name] for name in written_by(prepared)}.issubset(site.written):
            problem = "under torch.compile, which arrays a kernel writes cannot depend on the value of an integer"
            raise LaunchError(problem, site.kernel.function.span, "make that a `tl.constexpr`")

    _run(site, buffers, grids, integers, floats, check)


@torch.library.custom_op("tilewright::differentiable_backward", mutates_args=())
def _backward_op(
    buffers: list[torch.Tensor],
    grads: list[torch.Tensor],
    inputs: list[int],
    number: int,
    grids: int,
    integers: list[int],
    floats: list[float],
) -> list[torch.Tensor]:
    site, recordings = _sites[number], []

    def instead(prepared: Prepared, grid: Any, buffer_of: dict[str, int]) -> Any:
        recordings.append(record(prepared, grid, buffers, buffer_of))
        return prepared.kernel

    _run(site, buffers, grids, integers, floats, instead)
    (recording,) = recordings
    given = dict(zip([at for at in site.written if buffers[at].is_floating_point()], grads, strict=True))
    storages = {at: recording.layouts[at].storage_of(buffers[at]) for at in recording.read}
    found = reverse.gradients(recording, storages, {}, given, frozenset(inputs)) if all(recording.grid) else given
    return [_as_promised(found.get(at), buffers[at], given.get(at)) for at in inputs]


def _as_promised(gradient: torch.Tensor | None, buffer: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
    if gradient is None:
        return torch.zeros_like(buffer)
    is_fit = gradient.stride() == torch.empty_like(buffer, device="meta").stride() and not gradient.storage_offset()
    return gradient if is_fit and gradient is not given else torch.empty_like(buffer).copy_(gradient)


@_backward_op.register_fake
def _(buffers: list[torch.Tensor], grads: list[torch.Tensor], inputs: list[int], *_: Any) -> list[torch.Tensor]:
    return [torch.empty_like(buffers[at]) for at in inputs]
