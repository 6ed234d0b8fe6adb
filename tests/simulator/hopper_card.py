"""Runs the same PTX on a real Hopper card, so that what the tests expect is checked against the hardware too."""

import ctypes
import functools

import numpy as np
import pytest
from ptx_harness import TensorMap, run, run_body

_MAP_TYPES = {"u8": 0, "u16": 1, "u32": 2, "s32": 3, "u64": 4, "f16": 6, "f32": 7, "bf16": 9}  # CUtensorMapDataType
_COMPUTE_CAPABILITY_MAJOR = 75


@functools.cache
def _driver():
    """The CUDA driver and a context, or None if the first card is not a Hopper."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    major, context = ctypes.c_int(), ctypes.c_void_p()
    if cuda.cuInit(0) or cuda.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, 0):
        return None
    return None if major.value != 9 or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) else (cuda, context)


def _call(name, *arguments):
    status = getattr(_driver()[0], name)(*arguments)
    assert status == 0, f"{name} failed with CUDA error {status}"


def _encode(tensor_map, address):
    array, extents, strides, box, swizzle, element_type = tensor_map.recipe
    storage = np.zeros(192, np.uint8)
    encoded = storage[-storage.ctypes.data % 64 :][:128]
    lists = np.array(extents, "u8"), np.array([*strides, 0], "u8"), np.array(box, "u4"), np.ones(5, "u4")
    kind, mode = _MAP_TYPES[element_type or f"u{8 * array.itemsize}"], (0, 32, 64, 128).index(swizzle)
    _call("cuTensorMapEncodeTiled", encoded.ctypes, kind, len(box), address, *(x.ctypes for x in lists), 0, mode, 0, 0)
    return encoded


def run_on_card(ptx, name, grid, threads, shared, *arguments, arrays=(), seed=0):
    """As `ptx_harness.run`, for contiguous arrays and tensor maps of them."""
    _call("cuCtxSetCurrent", _driver()[1])
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), ptx.encode())
    _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    arrays = [*arrays, *(argument for argument in arguments if isinstance(argument, np.ndarray))]
    addresses = {id(array): ctypes.c_uint64() for array in arrays}
    for array in arrays:
        _call("cuMemAlloc_v2", ctypes.byref(addresses[id(array)]), ctypes.c_size_t(array.nbytes))
        _call("cuMemcpyHtoD_v2", addresses[id(array)], array.ctypes, ctypes.c_size_t(array.nbytes))
    cells = [
        _encode(x, addresses[id(x.recipe[0])]) if isinstance(x, TensorMap) else np.array(addresses[id(x)].value, "u8")
        for x in arguments
    ]
    table = np.array([cell.ctypes.data for cell in cells], "u8")
    _call("cuLaunchKernel", function, *(*grid, 1, 1)[:3], threads, 1, 1, shared, None, table.ctypes, None)
    _call("cuCtxSynchronize")
    for array in arrays:
        _call("cuMemcpyDtoH_v2", array.ctypes, addresses[id(array)], ctypes.c_size_t(array.nbytes))
        _call("cuMemFree_v2", addresses[id(array)])
    _call("cuModuleUnload", module)


#: Gives a test `execute`, which is `run_body` on the simulator and, where there is one, on the card.
on_both = pytest.mark.parametrize(
    "execute",
    [pytest.param(functools.partial(run_body, run=run), id="simulator")]
    + [pytest.param(functools.partial(run_body, run=run_on_card), id="card")] * bool(_driver()),
)
