"""What is kept of a launch, apart from its tensors, so that its derivatives can be run later."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilewright import ir
from tilewright.autodiff.layouts import Layout
from tilewright.autodiff.placement.plan import Shadow
from tilewright.autodiff.placement.programs import EXTENTS
from tilewright.autodiff.transform.memory import Buffers
from tilewright.autodiff.transform.workspaces import PROGRAMS, Workspace
from tilewright.errors import LaunchError, Span
from tilewright.runtime.arrays import HOST, element_type
from tilewright.runtime.compiled import CompiledKernel, Prepared
from tilewright.runtime.devices.protocol import Device, Grid, Number

Tensors = Mapping[int, torch.Tensor]  # by buffer
Named = Mapping[str, torch.Tensor]  # by the parameter of a derived kernel


class Member(NamedTuple):
    """A pointer parameter."""

    buffer: int
    offset: int  # in the storage


@dataclasses.dataclass(frozen=True)
class Recording:
    kernel: CompiledKernel
    device: Device
    grid: Grid
    arguments: dict[str, Number | Member]  # the kernel's parameters, in order
    layouts: tuple[Layout, ...]  # of each buffer
    place: torch.device
    read: Buffers
    written: Buffers

    @property
    def members(self) -> dict[str, Member]:
        return {name: held for name, held in self.arguments.items() if isinstance(held, Member)}

    @property
    def buffer_of(self) -> tuple[int | None, ...]:
        return tuple(held.buffer if isinstance(held, Member) else None for held in self.arguments.values())

    @property
    def outputs(self) -> list[int]:
        """The written buffers that can have derivatives."""
        return sorted(buffer for buffer in self.written if self.layouts[buffer].dtype.is_floating_point)

    @property
    def processors(self) -> int:
        is_host = self.device.place == HOST and self.device.target == "cpu"
        return (os.cpu_count() or 1) if is_host else self.device.properties()["multiprocessor_count"]

    @property
    def is_capturing(self) -> bool:
        return self.device.is_capturing(self.device.current_stream())

    @property
    def options(self) -> dict[str, Any]:
        """For the derived kernels."""
        kept = {name: getattr(self.kernel.options, name) for name in ("num_warps", "num_stages", "enable_fp_fusion")}
        return kept | {"extern_libs": self.kernel.options.extern_libs, "target": self.device.launch_target}

    def numbers(self) -> dict[str, Any]:
        own = {name: held for name, held in self.arguments.items() if not isinstance(held, Member)}
        return own | dict(zip(EXTENTS, self.grid, strict=True)) | {PROGRAMS: math.prod(self.grid)}

    def allocate(self, workspaces: Iterable[Workspace], numbers: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        tiles = {each: math.prod(numbers[name] for name in each.extents) for each in workspaces}
        words = {each.name: -(-n * each.type.numel * each.type.element.size // 8) for each, n in tiles.items()}
        return {name: torch.empty(count, dtype=torch.int64, device=self.place) for name, count in words.items()}

    def pointers(self, storages: Tensors) -> dict[str, torch.Tensor]:
        """Buffers that are not among `storages` are not read, and get any address."""
        unread = {
            buffer: torch.empty(1, dtype=layout.dtype, device=self.place)
            for buffer, layout in enumerate(self.layouts)
            if buffer not in storages
        }
        return {
            name: unread[at] if at in unread else storages[at][offset:] for name, (at, offset) in self.members.items()
        }

    def pointers_into(self, shadow: Shadow, flat: torch.Tensor, cells: range, stride: int = 0) -> dict[str, Any]:
        own = {name: offset for name, (buffer, offset) in self.members.items() if buffer == shadow.buffer}
        return {shadow.name_for(name): flat[at - cells.start :] for name, at in own.items()} | {shadow.stride: stride}


def tensors_of(prepared: Prepared) -> dict[str, torch.Tensor]:
    """By the names of the kernel's parameters."""
    for name, array in prepared.call.arrays.items():
        if not isinstance(array.owner, torch.Tensor) or not _can_pass_as(array.owner, array.dtype.ir, name, prepared):
            problem = f"{name} must be a PyTorch tensor of the type that the kernel takes, for autograd to follow it"
            raise LaunchError(problem, prepared.kernel.src.fn.span)
    return {name: array.owner for name, array in prepared.call.arrays.items()}


def _can_pass_as(tensor: torch.Tensor, dtype: ir.DType, name: str, prepared: Prepared) -> bool:
    """Quantised weights are often integers that the kernel reads as another type."""
    if dtype is element_type(tensor.dtype).ir:
        return True
    return not tensor.is_floating_point() and tensor.element_size() == dtype.size and name not in written_by(prepared)


def written_by(prepared: Prepared) -> set[str]:
    return {prepared.call.leaves[at].name for at in prepared.kernel.interface.written}


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._base if tensor._base is not None and tensor._base.dtype is tensor.dtype else tensor


def group(
    tensors: Mapping[str, torch.Tensor], written: Collection[str], span: Span
) -> tuple[list[torch.Tensor], dict[str, int]]:
    """The buffers, and the one that each tensor is in. To autograd, a write to a view is a write to its base."""
    bases = {id(_base(tensors[name])) for name in written}
    roots = {name: _base(tensor) if id(_base(tensor)) in bases else tensor for name, tensor in tensors.items()}
    for name in written if torch.is_grad_enabled() else ():
        if any(x.requires_grad and x.is_leaf for x in (tensors[name], roots[name])):
            problem = f"the kernel writes to {name}, which is a leaf that requires a gradient, or a view of one"
            raise LaunchError(problem, span, "pass its `clone()`, or launch under `torch.no_grad()`")
    buffers = {id(root): root for root in roots.values()}
    return list(buffers.values()), {name: list(buffers).index(id(root)) for name, root in roots.items()}


def record(prepared: Prepared, grid: Grid, buffers: Sequence[torch.Tensor], buffer_of: Mapping[str, int]) -> Recording:
    _, call, device, kernel, _ = prepared
    names = [leaf.name for leaf in call.leaves]
    for first, second in kernel.interface.hazards(call.overlaps()):
        if buffer_of[names[first]] != buffer_of[names[second]]:
            problem = f"{names[first]} and {names[second]} share memory that is written, and autograd does not know it"
            raise LaunchError(problem, kernel.src.fn.span, "pass views of one tensor, with neither detached")
    members = {name: Member(buffer_of[name], x.storage_offset()) for name, x in tensors_of(prepared).items()}
    arguments = {name: members.get(name, value) for name, value in zip(names, call.values, strict=True)}
    read, written = (frozenset(buffer_of[names[at]] for at in each) for each in kernel.interface[1:3])
    place = buffers[min(written, default=0)].device
    return Recording(kernel, device, grid, arguments, tuple(map(Layout.of, buffers)), place, read, written)
