"""What a back end is given besides the kernel, and what it hands to the runtime.

Every back end offers `compile(kernel, target, options) -> Binary`, where `kernel` has been through
`passes.optimize` and may be changed in place, and `target` is a name such as "sm_90". All of this pickles.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tilewright.errors import Span
from tilewright.ir import Kernel, Limits, Remark
from tilewright.ir.core import attribute
from tilewright.schedule import Schedule
from tilewright.system import cached_property
from tilewright.targets.recipe import Recipe, write_recipe

if TYPE_CHECKING:
    from tilewright.passes.bounds_checks import Checks

MOST_TENSOR_MAPS = 64  # of one kernel; the launcher encodes them on its stack

_PTX_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"', re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Options:
    """The launch options that affect the generated code. Warps and stages are hints."""

    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    debug: bool = False
    enable_fp_fusion: bool = True
    launch_pdl: bool = False
    launch_cooperative_grid: bool = False
    extern_libs: tuple[tuple[str, str], ...] = ()  # (name, path of a bitcode file)
    waves_per_eu: int = 0  # AMD: registers are limited so that this many waves fit on a SIMD; 0 leaves it to LLVM
    shared_limit: int | None = None  # bytes per block, if the device has fewer than the target's usual
    schedule: Schedule = Schedule()  # what the user forces, on a GPU
    preferred_schedule: Schedule = Schedule()  # one that was measured. It gives way if the kernel cannot have it
    any_launch: bool = False  # no limits, no tensor maps, one block for each program: any launcher can run it
    check_bounds: bool = False  # the kernel takes more parameters: see `passes.bounds_checks`
    keep_stages: bool = False  # put the IR after each stage into `Binary.asm`
    assemble: bool = True  # False leaves `Binary.image` empty, for simulators


@attribute("on_host", is_inline=True)
@dataclasses.dataclass(frozen=True)
class HostNumber:
    """A number that the launcher works out: a sum of terms, each a coefficient times some integer parameters."""

    terms: tuple[tuple[int, tuple[int, ...]], ...]  # (coefficient, positions in `Kernel.params`)

    @property
    def is_constant(self) -> bool:
        return not any(factors for _, factors in self.terms)


@attribute("tensor_map")
@dataclasses.dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, innermost axis first.

    The data type is the unsigned integer of `element_bytes`, element strides are 1, there is no interleave,
    L2 promotion is 128 bytes and the fill is zero.
    """

    element_bytes: int
    address: HostNumber  # pointer parameters count as their addresses
    extents: tuple[HostNumber, ...]
    strides: tuple[HostNumber, ...]  # in bytes, from the second axis on
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128


class Message(NamedTuple):
    """What a kernel may write to its log: see `gpu.log`."""

    text: str  # a format for C's printf, or what an assertion says
    arguments: int = 0
    span: Span | None = None


@dataclasses.dataclass
class Binary:
    """A compiled kernel. On a GPU, `recipe` says how to launch it."""

    target: str
    name: str  # the entry point's symbol
    image: bytes  # a cubin, code object or object file; empty if the driver is to assemble `asm["ptx"]`
    asm: dict[str, str]  # "ttir", "llir", "ptx" and the like
    threads: int = 1
    shared_bytes: int = 0  # dynamic shared memory
    registers: int | None = None
    spill_bytes: int | None = None
    is_serialized: bool = False  # the assembler ran asynchronous matrix instructions one by one, for lack of registers
    schedule: Schedule | None = None
    candidates: tuple[Schedule, ...] = ()  # the distinct ones that were weighed, the fastest first
    alternatives: tuple[Schedule, ...] = ()  # worth racing against `schedule`, the likeliest first. Some may be refused
    work: dict[str, float] = dataclasses.field(default_factory=dict)  # as the cost model counted it
    cycles: float = 0  # as it predicted them, for each program
    tensor_maps: tuple[TensorMap, ...] = ()
    resident_blocks: int = 0  # per multiprocessor; 0 unless the kernel is persistent
    cluster: int = 1  # blocks. Unless the kernel is persistent, they all run one program
    spare_shared_bytes: int = 0  # added to `shared_bytes` if the launch has no more blocks than multiprocessors
    workspace_bytes: int = 0
    messages: tuple[Message, ...] = ()  # if there are any, the workspace is their log
    is_cooperative: bool = False
    is_dependent: bool = False  # it may start before the stream's earlier kernels end
    limits: Limits = Limits()
    remarks: tuple[Remark, ...] = ()
    bounds_checks: Checks | None = None  # with `check_bounds`
    kernel: Kernel | None = None  # for the interpreter, which has no image

    @cached_property
    def recipe(self) -> Recipe:
        return write_recipe(self)

    @property
    def most_shared_bytes(self) -> int:
        return self.shared_bytes + self.spare_shared_bytes

    def admits(self, grid: Sequence[int], args: Sequence[int]) -> bool:
        """May this code run such a launch? That does not depend on the device."""
        return self.limits.admit(grid, args) and self.recipe.follow(grid, args, 1, 0) is not None

    def behaviour(self) -> tuple[object, ...]:
        """Equal for two binaries only if their launches are the same."""
        code = self.image or self.asm.get("ptx") or self.asm.get("llir") or id(self)
        return code, self.threads, self.recipe, self.is_cooperative, self.is_dependent

    def awaits_earlier_kernels(self) -> bool:
        """A dependent launch starts before the stream's earlier kernels end, and leaves the waiting to the code."""
        return "griddepcontrol.wait" in _PTX_COMMENT_OR_STRING.sub("", self.asm.get("ptx", ""))
