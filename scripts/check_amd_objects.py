"""Has AMD's comgr read our AMD code objects, and tinygrad's emulator run them. We wrote neither.

    python scripts/check_amd_objects.py TINYGRAD_CHECKOUT LIBAMD_COMGR [PROCESSOR ...]

The emulator is in tinygrad's repository and not in its wheel. It needs `clang` on the path, and some minutes.
"""

import ctypes
import re
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/amd")]

from amd_workloads import PROCESSORS, attention, matmul, softmax  # noqa: E402

from tilewright.runtime.compiled import CompiledKernel  # noqa: E402

EXECUTABLE, SYMBOL_VALUE = 8, 5  # amd_comgr.h
ENTRY_AT, RESOURCES_AT, LDS_SHIFT, LDS_GRANULE = 16, 52, 15, 512  # the kernel descriptor


class Comgr:
    def __init__(self, path: str, image: bytes) -> None:
        self.library, self.data, self.metadata = ctypes.CDLL(path), ctypes.c_uint64(), ctypes.c_uint64()
        self.call("create_data", EXECUTABLE, ctypes.byref(self.data))
        self.call("set_data", self.data, ctypes.c_size_t(len(image)), image)
        self.call("get_data_metadata", self.data, ctypes.byref(self.metadata))

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, f"amd_comgr_{name}")(*arguments):
            raise RuntimeError(f"amd_comgr_{name} failed with {status}")

    def text(self, name: str, handle: ctypes.c_uint64) -> str:
        size, buffer = ctypes.c_size_t(), ctypes.create_string_buffer(256)
        self.call(name, handle, ctypes.byref(size), None)
        self.call(name, handle, ctypes.byref(size), buffer)
        return buffer.value.decode()

    def lookup(self, *path: str | int) -> str:
        node = self.metadata
        for key in path:
            node, parent = ctypes.c_uint64(), node
            if isinstance(key, int):
                self.call("index_list_metadata", parent, ctypes.c_size_t(key), ctypes.byref(node))
            else:
                self.call("metadata_lookup", parent, key.encode(), ctypes.byref(node))
        return self.text("get_metadata_string", node)

    def address(self, name: str) -> int:
        symbol, value = ctypes.c_uint64(), ctypes.c_uint64()
        self.call("symbol_lookup", self.data, name.encode(), ctypes.byref(symbol))
        self.call("symbol_get_info", symbol, SYMBOL_VALUE, ctypes.byref(value))
        return value.value


def emulate(workload: Any, kernel: CompiledKernel, comgr: Comgr) -> float:
    """Everything about the kernel comes from the code object, by way of comgr."""
    from test.mockgpu.amd.emu import run_asm

    image = np.frombuffer(kernel.asm["hsaco"], np.uint8).copy()
    descriptor = comgr.address(comgr.lookup("amdhsa.kernels", 0, ".symbol"))
    entry = image.ctypes.data + descriptor + struct.unpack_from("<q", image, descriptor + ENTRY_AT)[0]
    (resources,) = struct.unpack_from("<I", image, descriptor + RESOURCES_AT)
    resources |= -(-kernel.metadata.shared // LDS_GRANULE) << LDS_SHIFT
    arguments = np.zeros(512, np.uint8)
    for at, value in enumerate(workload.parameters()):
        arguments[int(comgr.lookup("amdhsa.kernels", 0, ".args", at, ".offset")) :][: len(value)] = list(value)
    leading = [0] * 4 if kernel.target == "gfx90a" else []
    registers = [*leading, arguments.ctypes.data % 2**32, arguments.ctypes.data >> 32]
    family = {"gfx1100": "rdna3", "gfx1201": "rdna4"}.get(kernel.target, "cdna")
    shape = *(*workload.grid, 1, 1)[:3], kernel.metadata.threads, 1, 1
    workload.output[...] = 0
    run_asm(entry, 0, *shape, arguments.ctypes.data, resources, 0, family, registers)
    return workload.error()


def main(tinygrad: str, library: str, *processors: str) -> bool:
    sys.path.insert(0, tinygrad)
    failed = False
    for processor in processors or PROCESSORS:
        workloads = [softmax(), matmul((80, 96, 80), (64, 64, 32), result=np.float16)]
        if processor.startswith("gfx9"):  # the emulator reads the literal of RDNA's v_permlanex16_b32 as zero
            workloads.append(attention(64, 32, (64, 32)))
        for workload in workloads:
            simulated = workload.launch(f"sim:{processor}")
            kernel = CompiledKernel(simulated.src, processor, simulated.options, simulated.settings)
            comgr = Comgr(library, kernel.asm["hsaco"])
            target, error = re.sub(r".*--", "", comgr.lookup("amdhsa.target")), emulate(workload, kernel, comgr)
            failed |= not (target == processor and error < workload.tolerance)
            print(f"{workload.kernel:10} {target:8} error {error:.1e}, allowed {workload.tolerance:.0e}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
