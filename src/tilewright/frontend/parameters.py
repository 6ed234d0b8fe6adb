"""How the caller of the front end describes a kernel's run-time arguments."""

from __future__ import annotations

import dataclasses

from tilewright import ir
from tilewright.language.dtypes import dtype


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A number or a pointer that is given at launch."""

    type: dtype
    facts: ir.Facts = ir.Facts()


@dataclasses.dataclass(frozen=True)
class DescriptorParameter:
    """A tensor descriptor made on the host. Strides count elements, and the last one is 1."""

    base: Parameter
    shape: tuple[Parameter | int, ...]
    strides: tuple[Parameter | int, ...]
    block_shape: tuple[int, ...]
    padding: str = "zero"
    round_f32_to_tf32: bool = False
