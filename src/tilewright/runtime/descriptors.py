"""Tensor descriptors made on the host, and the allocator that Triton asks for to make them on the device."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime.arrays import read_array

ALIGNMENT = 16  # bytes


class DescriptorError(LaunchError, ValueError, AssertionError):
    """A tensor descriptor breaks the rules. Code written for Triton expects an AssertionError."""


@dataclasses.dataclass
class TensorDescriptor:
    """An array that a kernel reads and writes in blocks of `block_shape`. Strides count elements."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False

    def __post_init__(self) -> None:
        self.check()

    @staticmethod  # PyTorch recognises this very function, which a bound method would not be
    def from_tensor(
        tensor: Any, block_shape: Sequence[int], padding: str = "zero", round_f32_to_tf32: bool = False
    ) -> TensorDescriptor:
        if not hasattr(tensor, "stride") and getattr(tensor, "strides", None) is None:
            raise DescriptorError(f"from_tensor takes an array that has strides, not {type(tensor).__name__}")
        strides = tensor.stride() if hasattr(tensor, "stride") else [step // tensor.itemsize for step in tensor.strides]
        return TensorDescriptor(tensor, tensor.shape, strides, block_shape, padding, round_f32_to_tf32)

    def check(self) -> None:
        """Launches check again, since autotuning hooks change `block_shape`."""
        if (base := read_array(self.base)) is None:
            raise DescriptorError(f"a tensor descriptor's base must be an array, not {type(self.base).__name__}")
        shape, block_shape = _integers("shape", self.shape), _integers("block shape", self.block_shape)
        strides = [operator.index(stride) for stride in _integers("strides", self.strides)]
        if not 1 <= len(shape) == len(strides) == len(block_shape):
            problem = f"shape, strides and block shape differ in rank: {len(shape)}, {len(strides)}, {len(block_shape)}"
        elif strides[-1] != 1:
            problem = f"last stride must be 1, not {strides[-1]}"
        elif base.address % ALIGNMENT:
            problem = f"base must be aligned to {ALIGNMENT} bytes"
        elif any(stride * base.dtype.ir.size % ALIGNMENT or stride < 0 for stride in strides[:-1]):
            problem = f"strides must be multiples of {ALIGNMENT} bytes, and {strides} elements of {base.dtype} are not"
        elif not all(0 <= extent < 2**31 for extent in shape):
            problem = f"shape must fit 32-bit integers, and {shape} does not"
        elif not all(extent > 0 for extent in block_shape):
            problem = f"block shape must be positive, not {block_shape}"
        elif self.padding != "zero" and (self.padding != "nan" or not base.dtype.is_floating()):
            problem = f'padding must be "zero", or for floats "nan", not {self.padding!r}'
        else:
            return
        raise DescriptorError(f"a tensor descriptor's {problem}")


def _integers(what: str, values: Any) -> list[Any]:
    """They are not converted, which would fix a size that `torch.compile` keeps symbolic."""
    if not isinstance(values, Iterable) or not all(hasattr(value, "__index__") for value in values):
        raise DescriptorError(f"a tensor descriptor's {what} must be whole numbers, not {values!r}")
    return list(values)


def set_allocator(allocator: Callable[[int, int, int | None], Any]) -> None:
    """Accepts the allocator that Triton needs for descriptors made inside a kernel.

    Tilewright never calls it: such descriptors become tensor maps at launch, or plain accesses, and need no memory.
    """
    if not callable(allocator):
        raise TypeError(f"an allocator is a function of size, alignment and stream, not {type(allocator).__name__}")
