"""Compiles a kernel with Triton itself, with no GPU, so that the simulator meets PTX which we did not write."""

import dataclasses
import functools
import tempfile

import numpy as np
import pytest
from ptx_harness import run

triton = pytest.importorskip("triton")

_TYPES = {
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    "uint8": "u8",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
}


@dataclasses.dataclass
class Compiled:
    ptx: str
    metadata: object
    passed: list  # which arguments are parameters

    def __call__(self, grid, *arguments, ptx=None, seed=0):
        meta = self.metadata
        grid = (grid[0] * meta.num_ctas, *grid[1:])
        scratch = np.zeros(np.prod(grid) * meta.global_scratch_size + 128, np.uint8)
        scratch = scratch[-scratch.ctypes.data % 128 :]
        arguments = [argument for argument, passed in zip(arguments, self.passed, strict=True) if passed]
        shape, options = (grid, 32 * meta.num_warps, meta.shared), {"cluster": (meta.num_ctas, 1, 1), "seed": seed}
        run(ptx or self.ptx, meta.name, *shape, *arguments, scratch, np.uint64(0), **options)


def compile_with_triton(kernel, architecture, *arguments, **keywords):
    """Specialises on the arguments as Triton's launcher would. Keywords are constants or options."""
    constants = {name: keywords.pop(name) for name in kernel.arg_names if name in keywords}
    signature, attributes = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for position, (name, argument) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if isinstance(argument, np.ndarray):
            signature[name], argument = "*" + _TYPES[argument.dtype.name], argument.ctypes.data
        elif isinstance(argument, int) and argument == 1:
            constants[name] = 1
        else:
            signature[name] = "i32" if isinstance(argument, int) else "fp32"
        if isinstance(argument, int) and argument % 16 == 0:
            attributes[(position,)] = [["tt.divisibility", 16]]
    source_type = triton.compiler.ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source_type
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    with triton.knobs.runtime.scope(), triton.knobs.cache.scope():
        triton.knobs.runtime.add_stages_inspection_hook = _skip_assembly
        triton.knobs.cache.dir = _cache().name
        compiled = triton.compile(source_type(kernel, signature, constants, attributes), target, keywords)
    passed = [name not in constants for name in kernel.arg_names[: len(arguments)]]
    return Compiled(compiled.asm["ptx"], compiled.metadata, passed)


def _skip_assembly(backend, stages, options, language, capability):
    stages["cubin"] = lambda source, metadata: b""


@functools.cache
def _cache():
    return tempfile.TemporaryDirectory()
