"""Where a tensor's elements lie in its storage. A shadow puts its derivative's elements in the same places."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tilewright.autodiff.placement.boxes import are_nested
from tilewright.autodiff.placement.planner import Geometry
from tilewright.runtime.arrays import element_type


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    capacity: int  # of the storage

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        capacity = tensor.untyped_storage().nbytes() // tensor.element_size()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), capacity)

    @property
    def span(self) -> range:
        reach = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return range(self.offset, self.offset + (reach + 1) * all(self.shape))

    @property
    def geometry(self) -> Geometry:
        return Geometry(element_type(self.dtype).ir, self.span, range(self.capacity))

    @property
    def unexpanded(self) -> Layout:
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(extent if stride else min(extent, 1) for extent, stride in pairs))

    @property
    def may_overlap_itself(self) -> bool:
        return not are_nested(zip(self.strides, self.shape, strict=True))

    def fills(self, cells: range) -> bool:
        return len(cells) == math.prod(self.shape) and not self.may_overlap_itself

    def within(self, flat: torch.Tensor, cells: range) -> torch.Tensor:
        """The elements, in a vector that stands for `cells` of the storage."""
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset - cells.start)

    def spread(self, tensor: torch.Tensor, cells: range, dtype: torch.dtype, must_copy: bool) -> torch.Tensor:
        """A vector for `cells` that holds the elements of `tensor` in this layout."""
        own = Layout.of(tensor)
        is_alike = own.dtype is dtype and all(n == 1 or a == b for n, a, b in zip(*own[1:3], self.strides, strict=True))
        if is_alike and not must_copy and (self.fills(cells) or own[3:] == self[3:]):
            return tensor.as_strided((len(cells),), (1,), own.offset - self.offset + cells.start)
        flat = (tensor.new_empty if self.fills(cells) else tensor.new_zeros)(len(cells), dtype=dtype)
        distinct = self.unexpanded
        distinct.within(flat, cells).copy_(tensor[tuple(slice(extent) for extent in distinct.shape)])
        return flat

    def storage_of(self, saved: torch.Tensor) -> torch.Tensor:
        """As a vector. Hooks that move saved tensors may bring them back in another layout."""
        return self.spread(saved, range(self.capacity), self.dtype, must_copy=False)

    def share_out(self, flat: torch.Tensor, cells: range) -> torch.Tensor:
        """The gradient of each element. Elements that are one cell share its gradient, since autograd will add them."""
        distinct = self.unexpanded
        if distinct.may_overlap_itself:
            places = distinct.within(torch.arange(len(cells), device=flat.device), cells).flatten()
            flat = flat / torch.zeros_like(flat).index_add_(0, places, flat.new_ones(len(places))).clamp(min=1)
        if distinct.shape != self.shape:
            flat = flat * (math.prod(distinct.shape) / max(math.prod(self.shape), 1))
        return self.within(flat.to(self.dtype), cells)


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((Layout.of(tensor).capacity,), (1,), 0)
