"""What kernels know as NVIDIA's extras. Only `smid` and `globaltimer` need an NVIDIA GPU."""

from __future__ import annotations

from tilewright import ir
from tilewright.errors import UnsupportedError
from tilewright.language.builtin import builtin
from tilewright.language.constants import constexpr
from tilewright.language.context import Context
from tilewright.language.extra.cuda import libdevice
from tilewright.language.tensor import tensor

__all__ = ["gdc_launch_dependents", "gdc_wait", "globaltimer", "libdevice", "num_threads", "num_warps", "smid"]


def _special_register(build: Context, name: str, dtype: ir.DType, constraint: str) -> tensor:
    if (backend := build.settings.target.backend) != "cuda":
        raise UnsupportedError(f"{name}() reads a register of NVIDIA GPUs, and this kernel is compiled for {backend}")
    read = ir.InlineAsm((), f"mov.u{dtype.bits} $0, %{name};", constraint, (dtype,), (), pure=False)
    return tensor(build, build(read))


@builtin
def globaltimer(build: Context) -> tensor:
    """The device's clock in nanoseconds, as an int64."""
    return _special_register(build, "globaltimer", ir.i64, "=l")


@builtin
def smid(build: Context) -> tensor:
    """The number of the multiprocessor that runs this program."""
    return _special_register(build, "smid", ir.i32, "=r")


@builtin
def num_warps(build: Context) -> constexpr:
    """The `num_warps` that the launch asked for."""
    return constexpr(build.settings.num_warps)


@builtin
def num_threads(build: Context) -> constexpr:
    """The threads in the warps that the launch asked for."""
    return constexpr(build.settings.num_warps * build.settings.target.warp_size)


@builtin
def gdc_wait(build: Context) -> None:
    """Under dependent launch, waits until the kernel before has finished and its writes can be seen."""
    build.emit(ir.GridDependency("wait"))


@builtin
def gdc_launch_dependents(build: Context) -> None:
    """Under dependent launch, lets the next kernel start once every program has called this or ended."""
    build.emit(ir.GridDependency("launch"))
