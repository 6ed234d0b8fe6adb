"""The CUDA path, against a mock of the driver library."""

import ctypes
import dataclasses
import importlib.util
import re
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
from mock_cuda import CONTEXTS, DeviceArray
from runtime_fixtures import cache_dir, cuda, mock_library, python_launches  # noqa: F401
from runtime_kernels import aligned, fresh, increment, scale

import tilewright as tw
from tilewright import simulator, targets
from tilewright.targets.binary import Binary, HostNumber, TensorMap
from tilewright.targets.nvidia import driver


@pytest.fixture
def back_end(cuda, cache_dir, monkeypatch):
    """Stands in for the compiler, so that a test can dictate the fields of the `Binary`. Launches are only recorded."""
    fields, cuda.simulates = {}, False

    def compile(kernel, target, options):
        binary = dataclasses.replace(Binary(target, kernel.name, b"", {}, threads=128), **fields)
        params = [f".param .b{8 * param.element.size} p" for param in kernel.params]
        params += [".param .align 64 .b8 m[128]"] * len(binary.tensor_maps)
        params += [".param .b32 g"] * 3 * bool(binary.resident_blocks)
        return dataclasses.replace(binary, asm={"ptx": f".entry {kernel.name}({', '.join(params)})"})

    monkeypatch.setattr(targets, "compile", compile)
    monkeypatch.setattr(targets, "toolchain", lambda target: "")
    return fields


def test_python_and_the_native_launcher_send_the_driver_the_same(cuda, back_end, python_launches):
    rows, row_bytes = HostNumber(((1, (2,)), (-100, ()))), HostNumber(((4, (2,)),))
    recipe = TensorMap(
        4, HostNumber(((1, (0,)), (16, ()))), (HostNumber(((1, (2, 2)),)), rows), (row_bytes,), (32, 8), 128
    )
    back_end.update(tensor_maps=(recipe, recipe), resident_blocks=3, shared_bytes=100_000, spare_shared_bytes=500)
    kernel, x, out = fresh(scale), cuda.array(aligned(64), stream=0x57), cuda.array(aligned(64))
    for grid in (5, 4, 3), (5, 4, 3), (2,):
        compiled = kernel[grid](x, out, 64, 0.1, launch_pdl=True, launch_cooperative_grid=True)
    first, second, small = cuda.launches
    assert len(python_launches) == 1 and first == second
    assert first[:7] == ("scale", (6, 1, 1), (128, 1, 1), 100_000, 0x57, ((2, 1), (6, 1)), CONTEXTS[0])
    address = x.host.ctypes.data
    tensor_map = simulator.encode_tensor_map(4, address + 16, [4096, 1], [256], [32, 8], 128)
    numbers = struct.pack("QQif", address, out.host.ctypes.data, 64, 0.1)
    assert b"".join(first.parameters) == numbers + 2 * tensor_map + struct.pack("3i", 5, 4, 3)
    assert (small.grid, small.shared) == ((2, 1, 1), 100_500)
    assert (compiled.n_regs, compiled.n_spills, compiled.metadata.shared) == (40, 2, 100_000)


def test_kernels_run_in_their_arrays_context_and_leave_the_current_one(cuda, back_end, python_launches):
    kernel, arrays = fresh(increment), [cuda.array(aligned(8), ordinal) for ordinal in (0, 1)]
    for x in arrays * 2:
        kernel[(3, 2)](x, 8, 8)
    thread = threading.Thread(target=kernel[(1,)], args=(arrays[1], 8, 8))  # which has no context
    thread.start()
    thread.join()
    assert [launch.context for launch in cuda.launches] == [*CONTEXTS, *CONTEXTS, CONTEXTS[1]]
    assert cuda.context == CONTEXTS[0] and cuda.launches[2].grid == (3, 2, 1) and len(python_launches) == 2


def test_a_rejected_cubin_gives_way_to_the_ptx(cuda, back_end):
    back_end.update(image=b"\x7fELF from a newer assembler")
    fresh(increment)[(1,)](cuda.array(aligned(8)), 8, 8)
    assert [image[:4] for image in cuda.images] == [b"\x7fELF", b".ent"] and len(cuda.launches) == 1


def test_what_cannot_run_is_refused_before_the_launch(cuda, back_end):
    kernel, x = fresh(scale), cuda.array(aligned(8))
    for grid, out, options, problem in [
        ((1,), aligned(8), {}, "x is on cuda:0 and out is on cpu"),
        ((1,), cuda.array(aligned(8), 1), {}, "x is on cuda:0 and out is on cuda:1"),
        ((1, 65536), x, {}, "65536 programs along axis 1, and Mock H100 allows 65535"),
        ((1,), x, {"target": "sm_100"}, "sm_100 cannot run on Mock H100"),
        ((1,), x, {"target": "cpu"}, "takes cpu arrays, and these are on cuda:0"),
    ]:
        with pytest.raises(tw.LaunchError, match=problem):
            kernel[grid](x, out, 8, **options)
    back_end.update(shared_bytes=300_000)
    with pytest.raises(tw.OutOfResources, match=r"(?s)needs 300000, and the device has 232448.*def scale"):
        kernel[(1,)](x, x, 16)
    assert not cuda.launches


def test_driver_errors_are_named(cuda, back_end, python_launches):
    kernel, x = fresh(increment), cuda.array(aligned(8))
    kernel[(1,)](x, 8, 8)
    cuda.launch_status = 710
    for size in 8, 16:  # natively, then from Python
        with pytest.raises(tw.KernelError, match="CUDA_ERROR_ASSERT"):
            kernel[(1,)](x, 8, size)
    assert len(python_launches) == 2


def test_a_missing_or_old_driver_is_named(cuda, monkeypatch, tmp_path):
    cuda.version = 11080
    with pytest.raises(tw.LaunchError, match=r"supports CUDA 11\.8"):
        increment[(1,)](DeviceArray(aligned(8)), 8, 8)
    monkeypatch.setenv("TILEWRIGHT_LIBCUDA", str(tmp_path / "absent.so"))
    with pytest.raises(tw.LaunchError, match="CUDA driver could not be opened"):
        increment[(1,)](DeviceArray(aligned(8)), 8, 8)
    assert driver.version() is None


def test_the_interpreter_runs_on_device_arrays(cuda, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    x = aligned(40, offset=1)
    scale[(1,)](cuda.array(x[:24]), cuda.array(x[16:]), 24)
    assert (x[16:] == 2 * np.arange(24)).all() and not cuda.launches


def test_compiled_code_runs_through_the_driver(cuda, python_launches):
    kernel, x, out = fresh(scale), cuda.array(aligned(100)), cuda.array(aligned(100))
    for factor in 3.0, 5.0:
        kernel[(4,)](x, out, 100, factor)
        assert (out.host == factor * x.host).all()
    assert len(python_launches) == 1


def test_tuning_on_a_gpu_restores_device_memory(cuda, cache_dir):
    configs = [tw.Config({"BLOCK": size}) for size in (32, 64)]
    kernel, x = tw.autotune(configs, key=["n"])(fresh(increment)), cuda.array(aligned(32))
    cuda.capturing = 1
    with pytest.warns(UserWarning, match="captured untuned"):
        kernel[(1,)](x, 32)
    assert len(cuda.launches) == 1 and not kernel.cache
    cuda.capturing = 0
    kernel[(1,)](x, 32)
    assert (x.host == np.arange(32) + 2).all() and len(cuda.launches) > 6 and not cuda.events


def test_the_driver_object_describes_the_device(cuda):
    active = tw.runtime.driver._drivers["cuda"]
    assert active.utils.get_device_properties(1)["multiprocessor_count"] == 2
    assert active.get_device_capability(0) == (9, 0)


def test_the_binding_agrees_with_cuda_h():
    spec = importlib.util.find_spec("triton")
    headers = list(Path(spec.origin).parent.glob("backends/nvidia/include/cuda.h")) if spec else []
    if not headers:
        pytest.skip("needs the copy of cuda.h in Triton's wheel")
    header = re.sub(r"(?s)/\*.*?\*/", "", headers[0].read_text(errors="replace"))
    handles = "size_t|CUdeviceptr|CUcontext|CUmodule|CUfunction|CUstream|CUevent"
    for name, types in driver.SIGNATURES.items():
        declared = re.search(rf"CUDAAPI {name.removesuffix('_v2')}\((.*?)\);", header)[1].split(",")
        widths = [8 if re.search(rf"\*|\b({handles})\b", text) else 1 if "char" in text else 4 for text in declared]
        assert [ctypes.sizeof(kind) for kind in types] == (widths if declared != ["void"] else []), name
    families = {"DEVICE": driver.DeviceAttribute, "FUNC": driver.FunctionAttribute, "LAUNCH": driver.LaunchAttributeId}
    for family, attributes in families.items():
        for attribute in attributes:
            assert re.search(rf"CU_{family}_ATTRIBUTE_{attribute.name} *= {attribute.value}\b", header), attribute
    assert (ctypes.sizeof(driver.LaunchConfig), ctypes.sizeof(driver.LaunchAttribute)) == (56, 72)
