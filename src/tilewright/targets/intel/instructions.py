"""The GPU primitives as OpenCL has them: a block is a work-group, and a warp is a sub-group."""

from __future__ import annotations

from tilewright import ir
from tilewright.gpu.emit.portable import PortableInstructions
from tilewright.gpu.emit.threads import LOWERINGS, Threads
from tilewright.gpu.target import GpuTarget
from tilewright.llvm.emitter import Reg
from tilewright.targets.intel.emitter import SpirvArithmetic, SpirvEmitter

# A parameter rather than a variable of the module, which PoCL would share between work-groups.
SHARED = "ptr addrspace(3) align 16 %shared"
FAILURE_BYTES = 16  # in a kernel with assertions, shared memory starts with a word that says whether one has failed

# From the SPIR-V specification: "Scope" and "Memory Semantics".
_SCOPES = {"sys": 0, "gpu": 1, "cta": 2, "warp": 3}
_ACQUIRE_RELEASE, _WORKGROUP_MEMORY, _GLOBAL_MEMORY = 0x8, 0x100, 0x200


def _assert(t: Threads, op: ir.Assert) -> None:
    """A work-item may not leave while others go on to a barrier, so all of them learn of a failure and leave."""
    LOWERINGS[ir.Assert](t, op)
    t.barrier()
    (failed,) = t.gpu.load_shared(t.out.i32(0), 0, ["i32"])
    t.barrier()
    with t.out.when(t.out.icmp("ne", failed, 0)):
        t.out.effect("void", "ret void")
        t.out.start(t.out.fresh("gone"))


class OpenCl(PortableInstructions):
    lowerings = {ir.Assert: _assert}
    scopes = {"cta": 'syncscope("workgroup")', "gpu": 'syncscope("device")', "sys": ""}
    out: SpirvEmitter

    def __init__(self, out: SpirvEmitter, target: GpuTarget, reserved: int) -> None:
        super().__init__(out, target, SpirvArithmetic(out, fuse=False))
        self.reserved = reserved
        self.shared = out.pure("i64", "ptrtoint ptr addrspace(3) %shared to i64")

    def _query(self, name: str, axis: int) -> Reg:
        return self.out.resize(self.out.builtin("i64", name, self.out.i32(axis), unsigned=True), 32)

    def thread_id(self) -> Reg:
        return self._query("get_local_id", 0)

    def block_id(self, axis: int) -> Reg:
        return self._query("get_group_id", axis)

    def block_count(self, axis: int) -> Reg:
        return self._query("get_num_groups", axis)

    def shuffle(self, word: Reg, distance: int) -> Reg:
        return self.out.builtin("i32", "sub_group_shuffle_xor", word, self.out.i32(distance), unsigned=True, pure=False)

    def _synchronize(self, name: str, *numbers: int) -> None:
        self.out.builtin("void", f"__spirv_{name}", *map(self.out.i32, numbers), pure=False)

    def barrier(self, number: int, threads: int) -> None:
        memory = _WORKGROUP_MEMORY | _GLOBAL_MEMORY
        self._synchronize("ControlBarrier", _SCOPES["cta"], _SCOPES["cta"], _ACQUIRE_RELEASE | memory)

    def warp_barrier(self) -> None:
        self._synchronize("ControlBarrier", _SCOPES["warp"], _SCOPES["warp"], _ACQUIRE_RELEASE | _WORKGROUP_MEMORY)

    def fence(self, scope: str) -> None:
        self._synchronize("MemoryBarrier", _SCOPES[scope], _ACQUIRE_RELEASE | _GLOBAL_MEMORY)

    def shared_start(self) -> Reg:
        return self.out.i32(self.reserved)

    def shared_pointer(self, address: Reg, offset: int) -> Reg:
        return self.out.convert("inttoptr", self.shared + self.out.resize(address + offset, 64), "ptr addrspace(3)")

    def clear_failure(self) -> None:
        self.store_shared(self.out.i32(0), 0, self.out.icmp("eq", self.thread_id(), 0), [self.out.i32(0)])
        self.barrier(0, 0)

    def fail(self, op: ir.Assert) -> None:
        super().fail(op)
        self.count_in_shared(self.out.i32(0), self.out.const("i1", 1))
