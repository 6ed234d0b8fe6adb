"""Tensor maps. The driver's 128 bytes are opaque, so the simulator has a layout of its own."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..engine.lanes import Array
from ..errors import Fault, SimulationError
from .types import TYPES, Type

MAP_BYTES = 128

#: name -> type and offset. The fields are named, and their values coded, as in the instruction tensormap.replace.
FIELDS: dict[str, tuple[np.dtype, int]] = {
    "global_address": (np.dtype("u8"), 0),
    "global_stride": (np.dtype("4u8"), 8),
    "global_dim": (np.dtype("5u4"), 40),
    "box_dim": (np.dtype("5u4"), 60),
    "element_stride": (np.dtype("5u4"), 80),
    "rank": (np.dtype("u4"), 100),  # less one
    "elemtype": (np.dtype("u4"), 104),
    "interleave_layout": (np.dtype("u4"), 108),
    "swizzle_mode": (np.dtype("u4"), 112),
    "swizzle_atomicity": (np.dtype("u4"), 116),
    "fill_mode": (np.dtype("u4"), 120),
}
_LAYOUT = np.dtype([*((name, dtype) for name, (dtype, _) in FIELDS.items()), ("unused", "u4")])
_ELEMENT_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16")
_SWIZZLES = (0, 32, 64, 128)

# CUDA driver API, cuTensorMapEncodeTiled.
_MOST_RANK, _MOST_EXTENT, _STRIDE_LIMIT, _MOST_BOX_EXTENT = 5, 1 << 32, 1 << 40, 256


def swizzled(offsets: Array, swizzle: int) -> Array:
    """Bits 7 and up of a shared address choose how the 16-byte pieces of a `swizzle`-byte row are permuted."""
    return offsets ^ (offsets >> 3 & swizzle - 16) if swizzle else offsets


@dataclass(frozen=True)
class TensorMap:
    """All sequences start with the innermost dimension."""

    type: Type
    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second dimension on
    box: tuple[int, ...]
    swizzle: int

    @property
    def row_bytes(self) -> int:
        return self.box[0] * self.type.size

    def problem(self) -> str | None:
        rank = len(self.extents)
        if not 1 <= rank <= _MOST_RANK:
            return f"the rank must be 1 to {_MOST_RANK}, not {rank}"
        if len(self.box) != rank or len(self.strides) != rank - 1:
            return f"rank {rank} needs {rank} box extents and {rank - 1} strides"
        if self.address % 16 or not 0 <= self.address < 1 << 64:
            return f"the address {self.address:#x} must be a multiple of 16"
        if not all(1 <= extent <= _MOST_EXTENT for extent in self.extents):
            return f"the extents {self.extents} must be from 1 to 2^32"
        if not all(stride % 16 == 0 and 0 <= stride < _STRIDE_LIMIT for stride in self.strides):
            return f"the strides {self.strides} must be multiples of 16 bytes, from 0 and below 2^40"
        if not all(1 <= extent <= _MOST_BOX_EXTENT for extent in self.box):
            return f"the box {self.box} must have extents from 1 to {_MOST_BOX_EXTENT}"
        if self.swizzle not in _SWIZZLES:
            return f"the swizzle must be 0, 32, 64 or 128 bytes, not {self.swizzle}"
        if self.row_bytes % 16:
            return f"a row of the box has {self.row_bytes} bytes, which is not a multiple of 16"
        if self.swizzle and self.row_bytes > self.swizzle:
            return f"a row of the box has {self.row_bytes} bytes, more than the swizzle's {self.swizzle}"
        return None

    def locate(self, start: Sequence[int], stores: bool) -> tuple[int, Array, Array]:
        """Cuts the box at `start` into pieces. Returns their size, their addresses, and which lie inside the tensor.

        Measured on a Hopper card: a store writes all 16 bytes of a piece in which a row of the tensor ends.
        """
        size = self.type.size
        piece = 16 if stores or self.extents[0] * size % 16 == 0 else size
        addresses = np.arange(start[0] * size, (start[0] + self.box[0]) * size, piece)
        inside = (addresses >= 0) & (addresses < self.extents[0] * size)
        for first, length, extent, stride in zip(start[1:], self.box[1:], self.extents[1:], self.strides, strict=True):
            indices = np.arange(first, first + length)[:, None]
            addresses = (indices * stride + addresses).ravel()
            inside = ((indices >= 0) & (indices < extent) & inside).ravel()
        return piece, addresses + np.uint64(self.address).astype(np.int64), inside


def encode_tensor_map(
    element_bytes: int,
    address: int,
    extents: Sequence[int],
    strides_bytes: Sequence[int],
    box: Sequence[int],
    swizzle_bytes: int,
    *,
    element_type: str | None = None,
) -> bytes:
    """The simulator's cuTensorMapEncodeTiled: 128 bytes to pass to a kernel, or a SimulationError.

    Dimensions go innermost first, and `strides_bytes` starts with the second. `swizzle_bytes` is 0, 32, 64 or 128.
    Only reductions care about `element_type` ("f16", "bf16", "f32", "s32" and so on), which defaults to unsigned.
    """
    name = element_type or f"u{8 * element_bytes}"
    if name not in _ELEMENT_TYPES or TYPES[name].size != element_bytes:
        raise SimulationError("launch", f"a tensor map cannot have {element_bytes}-byte elements of type {name}")
    extents, strides, box = (tuple(map(int, values)) for values in (extents, strides_bytes, box))
    tensor = TensorMap(TYPES[name], int(address), extents, strides, box, swizzle_bytes)
    if problem := tensor.problem():
        raise SimulationError("launch", f"invalid tensor map: {problem}")
    fields, rank = np.frombuffer(encoded := bytearray(MAP_BYTES), _LAYOUT)[0], len(extents)
    fields["global_address"], fields["rank"] = address, rank - 1
    fields["elemtype"], fields["swizzle_mode"] = _ELEMENT_TYPES.index(name), _SWIZZLES.index(swizzle_bytes)
    fields["global_dim"][:rank] = [extent % _MOST_EXTENT for extent in tensor.extents]
    fields["global_stride"][: rank - 1] = tensor.strides
    fields["box_dim"][:rank], fields["element_stride"][:rank] = tensor.box, 1
    return bytes(encoded)


@functools.lru_cache(maxsize=256)
def decode_tensor_map(encoded: bytes) -> TensorMap:
    fields = np.frombuffer(encoded, _LAYOUT)[0]
    rank = int(fields["rank"]) + 1
    if rank > _MOST_RANK or not fields["box_dim"][0]:
        raise Fault("illegal", "the operand does not point to a tensor map")
    unusual = fields["interleave_layout"] or fields["swizzle_atomicity"] or fields["fill_mode"]
    if unusual or fields["elemtype"] >= len(_ELEMENT_TYPES) or fields["swizzle_mode"] >= len(_SWIZZLES):
        raise Fault("unsupported", "this tensor map's interleaving, fill, element type or swizzle is not simulated")
    if (fields["element_stride"][:rank] != 1).any():
        raise Fault("unsupported", "element strides in a tensor map are not simulated")
    tensor = TensorMap(
        TYPES[_ELEMENT_TYPES[fields["elemtype"]]],
        int(fields["global_address"]),
        tuple(extent or _MOST_EXTENT for extent in fields["global_dim"][:rank].tolist()),
        tuple(fields["global_stride"][: rank - 1].tolist()),
        tuple(fields["box_dim"][:rank].tolist()),
        _SWIZZLES[fields["swizzle_mode"]],
    )
    if problem := tensor.problem():
        raise Fault("illegal", f"invalid tensor map: {problem}")
    return tensor
