"""Facts, instructions and the driver of each kind of device, and the table from target names to back ends.

A back end is imported only when something is compiled for it, so a cached kernel starts without one.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.errors import UnsupportedError

if TYPE_CHECKING:
    from tilewright.ir import Kernel
    from tilewright.targets.binary import Binary, Options


class BackEnd(NamedTuple):
    pattern: str  # the target names that it takes
    examples: str
    compiler: str  # "module:function" of `compile(kernel, target, options) -> Binary`
    toolchain: str  # "module:function" of `() -> str`, naming whatever outside this package affects its code
    image_kind: str  # the key of `Binary.image` in `CompiledKernel.asm`


BACK_ENDS = [
    BackEnd(r"cpu", "cpu", "cpu.compiler:compile", "cpu.loader:fingerprint", "obj"),
    BackEnd(r"sm_\d{2,3}", "sm_80, sm_90", "nvidia.compiler:compile", "nvidia.assembler:fingerprint", "cubin"),
    BackEnd(r"gfx[0-9a-f]{3,4}", "gfx942, gfx1100", "amd.compiler:compile", "amd.compiler:fingerprint", "hsaco"),
    BackEnd(r"xe", "xe", "intel.compiler:compile", "", "spv"),
    BackEnd(r"tileir:sm_\d{2,3}", "tileir:sm_90", "tileir.compiler:compile", "tileir.toolchain:fingerprint", "cubin"),
]


def back_end(target: str) -> BackEnd:
    for candidate in BACK_ENDS:
        if re.fullmatch(candidate.pattern, target):
            return candidate
    known = ", ".join(candidate.examples for candidate in BACK_ENDS)
    raise UnsupportedError(f"there is no target called {target!r}", hint=f"some targets: {known}")


def compile(kernel: Kernel, target: str, options: Options) -> Binary:
    """Compiles a kernel that has been through `passes.optimize`."""
    return _resolve(back_end(target).compiler)(kernel, target, options)


def preload(target: str) -> None:
    """Imports the back end and LLVM ahead of their first use."""
    from tilewright.llvm import codegen

    _resolve(back_end(target).compiler)
    codegen.binding()


def toolchain(target: str) -> str:
    """What must be part of a cache key besides the kernel, the options and Tilewright's own source."""
    reference = back_end(target).toolchain
    return _resolve(reference)() if reference else ""


def _resolve(reference: str) -> Callable[..., Any]:
    module, function = reference.split(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)
