"""The primitives of AMD's GPUs, as LLVM IR and intrinsics. LLVM places the waits for memory itself."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.errors import UnsupportedError
from tilewright.gpu.emit.portable import PortableInstructions
from tilewright.gpu.emit.words import join, parts, to_words
from tilewright.gpu.target import GpuTarget, MmaAtom
from tilewright.llvm.emitter import Reg, bits_of, vector_of
from tilewright.targets.amd.arithmetic import AmdArithmetic
from tilewright.targets.amd.facts import Composite, MatrixInstruction, Processor
from tilewright.targets.amd.releases import ONLY_SHARED, Reach, ReleasingEmitter

# Controls of the data-parallel primitives (DPP in the ISA guides), which move words within a row of 16 lanes.
_ROW_ROTATE, _HALF_ROW_MIRROR = 0x120, 0x141  # a control below 256 is the permutation of each four lanes
_XOR_IN_ROW = {1: [0b10_11_00_01], 2: [0b01_00_11_10], 4: [_HALF_ROW_MIRROR, 0b00_01_10_11], 8: [_ROW_ROTATE + 8]}


class Amd(PortableInstructions):
    scopes = {"cta": 'syncscope("workgroup")', "gpu": 'syncscope("agent")', "sys": ""}
    # Without these promises, which hold for memory from hipMalloc, LLVM turns many atomics into loops.
    on_the_device = "".join(
        f", !amdgpu.{promise} !{{}}"
        for promise in ("no.fine.grained.memory", "no.remote.memory", "ignore.denormal.mode")
    )
    atomic_bytes = 4

    def __init__(self, target: GpuTarget, processor: Processor, fuse: bool, orders_global: bool) -> None:
        """Without `orders_global`, barriers order only shared memory, so that prefetches stay in flight across them."""
        out = ReleasingEmitter(processor.is_cdna)
        super().__init__(out, target, AmdArithmetic(out, fuse, processor))
        self.processor, self.orders_global, self.releases = processor, orders_global, out.releases

    def _call(self, type: str, name: str, *args: object) -> Reg:
        return self.out.effect(type, f"call {type} @llvm.amdgcn.{name}({', '.join(map(str, args))})")

    # ---- Threads

    def thread_id(self) -> Reg:
        return self.out.intrinsic("i32", "amdgcn.workitem.id.x")

    def block_id(self, axis: int) -> Reg:
        return self.out.intrinsic("i32", f"amdgcn.workgroup.id.{'xyz'[axis]}")

    def block_count(self, axis: int) -> Reg:
        """The runtime puts the grid first among the hidden arguments."""
        hidden = self.out.intrinsic("ptr addrspace(4)", "amdgcn.implicitarg.ptr")
        field = self.out.pure(hidden.type, f"getelementptr i32, {hidden}, i32 {axis}")
        return self.out.pure("i32", f"load i32, {field}, align 4, !invariant.load !{{}}")

    def shuffle(self, word: Reg, distance: int) -> Reg:
        if distance in _XOR_IN_ROW:
            for control in _XOR_IN_ROW[distance]:
                word = self._call("i32", "update.dpp", "i32 poison", word, f"i32 {control}, i32 15, i32 15, i1 true")
            return word
        if self.processor.is_cdna:
            return self._call("i32", "ds.bpermute", (self.thread_id() & 63 ^ distance) * 4, word)
        same_lanes = f"i32 {0x76543210}, i32 {0xFEDCBA98 - 2**32}"
        return self._call("i32", "permlanex16", word, word, same_lanes, "i1 true, i1 false")

    def _meet(self, scope: str, intrinsic: str, metadata: str = "") -> None:
        self.out.effect("void", f'fence syncscope("{scope}") release{metadata}')
        self._call("void", intrinsic)
        self.out.effect("void", f'fence syncscope("{scope}") acquire{metadata}')

    def barrier(self, number: int, threads: int) -> None:
        self.releases.append(Reach.BLOCK if self.orders_global else Reach.SHARED_MEMORY)
        self._meet("workgroup", "s.barrier", "" if self.orders_global else ONLY_SHARED)

    def warp_barrier(self) -> None:
        """A wave's accesses happen in order, so this only holds LLVM back."""
        self._meet("wavefront", "wave.barrier")

    # ---- Memory

    def shared_start(self) -> Reg:
        return self.out.i32(0)

    def fence(self, scope: str) -> None:
        self.releases.append(Reach.DEVICE)
        self.out.effect("void", f"fence {self.scopes[scope]} acq_rel")

    def atomic(self, op: ir.Atomic | ir.AtomicCas, order: str, address: Reg, live: Reg, data: Sequence[Reg]) -> Reg:
        self.releases.extend([Reach.DEVICE] * (order in ("release", "acq_rel")))
        return super().atomic(op, order, address, live, data)

    def accumulate(self, op: ir.Atomic, address: Reg, live: Reg, elements: Sequence[Reg]) -> None:
        if len(elements) == 2 and self._adds(op):
            pair = vector_of("half" if op.value.dtype is ir.f16 else "bfloat", 2)
            with self.out.when(live):
                self._update(op, "fadd", "relaxed", address, self.out.bitcast(join(self.out, elements), pair))
            return
        for at, element in enumerate(elements):
            self.atomic(op, "relaxed", address + at * op.value.dtype.size, live, [element])

    def _has(self, op: ir.Atomic) -> bool:
        """The system's scope may mean the host's memory, which takes only exchanges and integer additions."""
        return op.fn in ("add", "xchg") or op.scope != "sys"

    def _adds(self, op: ir.Atomic) -> bool:
        return op.value.dtype in self.processor.float_atomics and op.scope != "sys"

    # ---- Matrices

    def mma(self, atom: MmaAtom, a: Sequence[Reg], b: Sequence[Reg], acc: Sequence[Reg]) -> list[Reg]:
        assert isinstance(atom, Composite)
        instruction, held = atom.instruction, len(a) * atom.instruction.k // atom.k
        count = len(acc) // atom.width
        sums = [join(self.out, acc[at : at + count]) for at in range(0, len(acc), count)]
        for k in range(0, len(a), held):
            left = self._operand(instruction, a[k : k + held])
            for column, total in enumerate(sums):
                right = self._operand(instruction, b[column * len(a) + k :][:held])
                sums[column] = self._multiply(instruction, right, left, total)
        return [element for total in sums for element in parts(total)]

    def _operand(self, instruction: MatrixInstruction, elements: Sequence[Reg]) -> Reg:
        words = list(elements) if bits_of(elements[0].type) >= 32 else to_words(self.out, elements)
        return self.out.bitcast(join(self.out, words) if len(words) > 1 else words[0], instruction.operand)

    def _multiply(self, instruction: MatrixInstruction, first: Reg, second: Reg, total: Reg) -> Reg:
        if self.processor.is_cdna:
            return self._call(total.type, instruction.intrinsic, first, second, total, "i32 0, i32 0, i32 0")
        if instruction.dtypes[0].is_int:
            signed = self.out.const("i1", instruction.dtypes[0].is_signed)
            return self._call(total.type, instruction.intrinsic, signed, first, signed, second, total, "i1 false")
        return self._call(total.type, instruction.intrinsic, first, second, total)

    # ---- The outside world

    def fail(self, op: ir.Assert) -> None:
        """A trap would make ROCm end the process. The wave leaves instead, and the runtime raises the error."""
        super().fail(op)
        self._call("void", "endpgm")

    def inline_asm(self, op: ir.InlineAsm, args: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
        hint = "tl.target_info.is_hip() can choose a portable form"
        raise UnsupportedError(f"inline assembly is not available on {self.target.name}", op.span, hint)
