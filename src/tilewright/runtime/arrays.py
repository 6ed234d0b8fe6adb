"""Reads the arrays that kernels are given: PyTorch, NumPy, DLPack and `__cuda_array_interface__`.

Neither PyTorch nor NumPy is imported here. Whoever passes one of their arrays has imported it already.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.errors import LaunchError
from tilewright.language import dtypes


class Place(NamedTuple):
    """Where memory lives: "cpu", "cuda", "hip", ..."""

    kind: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"

    @property
    def torch_kind(self) -> str:
        """PyTorch for ROCm calls its devices "cuda" too."""
        return "cuda" if self.kind == "hip" else self.kind


HOST = Place("cpu")
EVERYWHERE = (0, 1 << 64)

_FOREIGN_NAMES = {
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "float8_e4m3fnuz": "fp8e4b8",
    "float8_e5m2fnuz": "fp8e5b16",
    "float8_e8m0fnu": "u8",  # scales and packed pairs travel as bytes
    "float4_e2m1fn_x2": "u8",
}


@functools.lru_cache(maxsize=256, typed=True)
def element_type(dtype: object) -> dtypes.dtype:
    """The language's type for a dtype of PyTorch or NumPy."""
    if isinstance(dtype, dtypes.dtype):
        return dtype
    name = str(dtype).rpartition(".")[2]
    if (found := dtypes.find_type(_FOREIGN_NAMES.get(name, name))) is None:
        raise LaunchError(f"kernels have no element type for {dtype}")
    return found


@dataclasses.dataclass(slots=True)
class Array:
    """What a launch needs to know about one array. Its elements lie within the bytes `low` to `high`."""

    owner: Any
    address: int
    dtype: dtypes.dtype
    place: Place | None  # None if the object does not say
    low: int
    high: int
    read_only: bool = False
    stream: Callable[[int], int] | None = None  # gives the owner's current stream on a device
    has_memory: bool = True  # False for stand-ins, which can be compiled for but not launched

    def overlaps(self, other: Array) -> bool:
        return max(self.low, other.low) < min(self.high, other.high)

    def storage(self) -> tuple[int, int]:
        """The bytes of the whole allocation, where that is known. Kernels may reach them through a view."""
        owner = self.owner
        if hasattr(owner, "untyped_storage"):
            storage = owner.untyped_storage()
            return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        low, high = self.low, self.high
        while (owner := getattr(owner, "base", None)) is not None:
            may_be_array = hasattr(owner, "flags") or hasattr(owner, "data_ptr")
            if may_be_array and (base := read_array(owner)):
                start, end = base.storage()
                return min(low, start), max(high, end)
        return low, high


class TensorWrapper:
    """An array seen with another element type of the same size."""

    def __init__(self, base: Any, dtype: Any) -> None:
        self.base, self.dtype = base, dtype

    def __getattr__(self, name: str) -> Any:
        if name in ("data", "device", "shape", "stride", "data_ptr", "element_size", "numel", "dim", "is_cuda"):
            return getattr(self.base, name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"TensorWrapper[{self.dtype}]({self.base})"

    def cpu(self) -> TensorWrapper:
        return TensorWrapper(self.base.cpu(), self.dtype)

    def clone(self) -> TensorWrapper:
        return TensorWrapper(self.base.clone(), self.dtype)

    def to(self, device: Any) -> TensorWrapper:
        return TensorWrapper(self.base.to(device), self.dtype)

    def new_empty(self, sizes: Any) -> TensorWrapper:
        return TensorWrapper(self.base.new_empty(sizes), self.dtype)

    def copy_(self, other: TensorWrapper) -> None:
        self.base.copy_(other.base)


def reinterpret(tensor: Any, dtype: Any) -> Any:
    """The same memory, with elements of the language's `dtype`."""
    if isinstance(tensor, TensorWrapper):
        tensor = tensor.base
        if dtype == tensor.dtype:
            return tensor
    elif read_array(tensor) is None:
        raise TypeError(f"reinterpret takes an array, not {type(tensor).__name__}")
    return TensorWrapper(tensor, dtype)


class MockTensor:
    """Stands for an aligned array of `dtype` in `warmup`."""

    def __init__(self, dtype: Any, shape: Sequence[int] = (1,)) -> None:
        self.dtype, self.shape = dtype, list(shape)

    @staticmethod
    def wrap_dtype(argument: Any) -> Any:
        is_theirs = type(argument).__module__.partition(".")[0] in ("torch", "numpy")
        is_dtype = is_theirs and hasattr(argument, "itemsize") and not hasattr(argument, "dtype")
        return MockTensor(argument) if is_dtype else argument

    def stride(self) -> tuple[int, ...]:
        return tuple(_dense_strides(self.shape, 1))

    @staticmethod
    def data_ptr() -> int:
        return 0


def read_array(value: Any) -> Array | None:
    """Describes `value`, or gives None if it is not an array."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(value, torch.Tensor):
        return _read_torch(value, torch)
    if numpy is not None and isinstance(value, numpy.ndarray):
        address, read_only = value.__array_interface__["data"]
        low, high = _byte_range(address, value.shape, value.strides, value.itemsize)
        return Array(value, address, element_type(value.dtype), HOST, low, high, read_only)
    if isinstance(value, TensorWrapper):
        base = read_array(value.base)
        return base and dataclasses.replace(base, dtype=element_type(value.dtype))
    if isinstance(value, MockTensor):
        return Array(value, 0, element_type(value.dtype), None, 0, 0, has_memory=False)
    if isinstance(value, type):
        return None
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _read_cuda_interface(value, interface)
    if hasattr(value, "__dlpack__"):
        return _read_dlpack(value)
    if hasattr(value, "data_ptr") and hasattr(value, "dtype"):
        device = getattr(value, "device", None)
        place = torch_place(device) if hasattr(device, "type") else None
        return Array(value, value.data_ptr(), element_type(value.dtype), place, *EVERYWHERE)
    return None


def _byte_range(address: int, shape: Sequence[int], strides: Sequence[int], size: int) -> tuple[int, int]:
    if 0 in shape:
        return address, address
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return address + sum(r for r in reaches if r < 0), address + sum(r for r in reaches if r > 0) + size


def _dense_strides(shape: Sequence[int], size: int) -> list[int]:
    strides = []
    for extent in reversed(shape):
        strides.append(size)
        size *= extent
    return strides[::-1]


def torch_place(device: Any) -> Place:
    kind = "hip" if device.type == "cuda" and sys.modules["torch"].version.hip else device.type
    return Place(kind, device.index or 0)


def _read_torch(tensor: Any, torch: Any) -> Array:
    dtype, place = element_type(tensor.dtype), torch_place(tensor.device)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise LaunchError("sparse and nested tensors cannot be passed to a kernel", hint="pass their values")
    if place.kind == "meta" or hasattr(tensor, "fake_mode"):
        return Array(tensor, 0, dtype, None if place.kind == "meta" else place, 0, 0, has_memory=False)
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        raise LaunchError("this tensor wraps another, as under `torch.vmap`, and has no memory of its own") from None
    strides = [stride * dtype.ir.size for stride in tensor.stride()]
    low, high = _byte_range(address, tensor.shape, strides, dtype.ir.size)
    stream = torch._C._cuda_getCurrentRawStream if tensor.is_cuda else None
    return Array(tensor, address, dtype, place, low, high, stream=stream, has_memory=bool(address) or low == high)


def _read_cuda_interface(value: Any, interface: dict[str, Any]) -> Array:
    import numpy

    from tilewright.targets.nvidia.driver import open_driver

    dtype = element_type(value.dtype if interface["typestr"][1] == "V" else numpy.dtype(interface["typestr"]))
    (address, read_only), shape = interface["data"], interface["shape"]
    strides = interface.get("strides") or _dense_strides(shape, dtype.ir.size)
    low, high = _byte_range(address, shape, strides, dtype.ir.size)
    place = Place("cuda", open_driver().device_of(address)) if address else None
    handle = interface.get("stream")  # 1 and 2 name the default streams, as the driver's own handles do
    return Array(value, address, dtype, place, low, high, read_only, (lambda _: handle) if handle else None)


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


# From dlpack.h: DLDeviceType, DLDataTypeCode, and the layout of DLManagedTensorVersioned.
_DLPACK_PLACES = {1: "cpu", 2: "cuda", 3: "cpu", 4: "opencl", 10: "hip", 11: "cpu", 13: "cuda", 14: "xpu"}
_DLPACK_TYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool", 10: "fp8e4nv", 12: "fp8e5"}
_FLAGS_OFFSET, _TENSOR_OFFSET, _READ_ONLY_FLAG = 24, 32, 1


def capsule_pointer(capsule: object) -> tuple[bytes, int]:
    """The name of a PyCapsule, and the address that it holds."""
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return name, prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def _read_dlpack(value: Any) -> Array:
    try:
        capsule = value.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__()
    name, at = capsule_pointer(capsule)  # left unconsumed: its own destructor releases the tensor
    versioned = name == b"dltensor_versioned"
    read_only = versioned and bool(ctypes.c_uint64.from_address(at + _FLAGS_OFFSET).value & _READ_ONLY_FLAG)
    tensor = _DLTensor.from_address(at + _TENSOR_OFFSET * versioned)
    if tensor.code not in _DLPACK_TYPES or tensor.lanes != 1:
        raise LaunchError(f"kernels have no element type for DLPack's code {tensor.code} of {tensor.bits} bits")
    if tensor.device_type not in _DLPACK_PLACES:
        raise LaunchError(f"kernels cannot run on DLPack's device type {tensor.device_type}")
    dtype, shape = element_type(_DLPACK_TYPES[tensor.code].format(tensor.bits)), tensor.shape[: tensor.rank]
    strides = tensor.strides[: tensor.rank] if tensor.strides else _dense_strides(shape, 1)
    address, kind = tensor.data + tensor.byte_offset, _DLPACK_PLACES[tensor.device_type]
    low, high = _byte_range(address, shape, [stride * dtype.ir.size for stride in strides], dtype.ir.size)
    place = HOST if kind == "cpu" else Place(kind, tensor.device_id)
    return Array((value, capsule), address, dtype, place, low, high, read_only)
