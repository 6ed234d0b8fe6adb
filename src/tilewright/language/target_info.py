"""Questions about the device that a kernel is being compiled for. Their answers are compile-time constants."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from tilewright.language.function import constexpr_function

__all__ = [
    "cuda_capability_geq",
    "current_target",
    "is_cuda",
    "is_hip",
    "is_hip_cdna3",
    "is_hip_cdna4",
    "is_hip_gfx1250",
]

# These are called from users' plain Python, where no tensor leads to the kernel's context.
compiling_for: contextvars.ContextVar[Any] = contextvars.ContextVar("compiling_for", default=None)
host_target: Callable[[], Any] | None = None  # the runtime's default target, for calls outside any kernel


@constexpr_function
def current_target() -> Any:
    """Has `backend`, `arch` and `warp_size`."""
    return compiling_for.get() or (host_target() if host_target else None)


def _is(backend: str, arch: str | None = None) -> bool:
    target = current_target()
    return target is not None and target.backend == backend and arch in (None, target.arch)


@constexpr_function
def is_cuda() -> bool:
    return _is("cuda")


@constexpr_function
def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    return _is("cuda") and current_target().arch >= 10 * major + minor


@constexpr_function
def is_hip() -> bool:
    return _is("hip")


@constexpr_function
def is_hip_cdna3() -> bool:
    return _is("hip", "gfx942")


@constexpr_function
def is_hip_cdna4() -> bool:
    return _is("hip", "gfx950")


@constexpr_function
def is_hip_gfx1250() -> bool:
    return _is("hip", "gfx1250")
