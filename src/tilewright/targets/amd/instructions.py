"""The primitives of AMD's GPUs, as LLVM IR and intrinsics. LLVM places the waits for memory itself."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.errors import UnsupportedError
from tilewright.gpu.emit.instructions import Instructions
from tilewright.gpu.emit.words import join, parts, to_words
from tilewright.gpu.target import GpuTarget, MmaAtom
from tilewright.llvm.emitter import Emitter, Reg, bits_of, vector_of
from tilewright.targets.amd import log
from tilewright.targets.amd.arithmetic import AmdArithmetic
from tilewright.targets.amd.facts import Composite, MatrixInstruction, Processor

_SCOPES = {"cta": 'syncscope("workgroup")', "gpu": 'syncscope("agent")', "sys": ""}
_ORDERS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}
_ORDERS_ON_FAILURE = {"relaxed": "monotonic", "acquire": "acquire", "release": "monotonic", "acq_rel": "acquire"}
_ONLY_SHARED = ', !mmra !{!"amdgpu-synchronize-as", !"local"}'
# Without these promises, which hold for memory from hipMalloc, LLVM turns many atomics into loops.
_ON_THE_DEVICE = ", !amdgpu.no.fine.grained.memory !{}, !amdgpu.no.remote.memory !{}, !amdgpu.ignore.denormal.mode !{}"

# Controls of the data-parallel primitives (DPP in the ISA guides), which move words within a row of 16 lanes.
_ROW_ROTATE, _HALF_ROW_MIRROR = 0x120, 0x141  # a control below 256 is the permutation of each four lanes
_XOR_IN_ROW = {1: [0b10_11_00_01], 2: [0b01_00_11_10], 4: [_HALF_ROW_MIRROR, 0b00_01_10_11], 8: [_ROW_ROTATE + 8]}


class Amd(Instructions):
    def __init__(self, out: Emitter, target: GpuTarget, processor: Processor, fuse: bool, orders_global: bool) -> None:
        """Without `orders_global`, barriers order only shared memory, so that prefetches stay in flight across them."""
        super().__init__(out, target, AmdArithmetic(out, fuse, processor))
        self.processor, self.orders_global = processor, orders_global
        self.atomic_bytes = 4
        self.messages: list[log.Message] = []
        self.log = Reg(out, "ptr addrspace(1)", "%log")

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
        self._meet("workgroup", "s.barrier", "" if self.orders_global else _ONLY_SHARED)

    def warp_barrier(self) -> None:
        """A wave's accesses happen in order, so this only holds LLVM back."""
        self._meet("wavefront", "wave.barrier")

    # ---- Memory

    def shared_start(self) -> Reg:
        return self.out.i32(0)

    def fence(self, scope: str) -> None:
        self.out.effect("void", f"fence {_SCOPES[scope]} acq_rel")

    def count_in_shared(self, address: Reg, live: Reg) -> None:
        with self.out.when(live):
            self.out.effect("i32", f"atomicrmw add {self.shared_pointer(address, 0)}, i32 1 {_SCOPES['cta']} monotonic")

    def atomic(self, op: ir.Atomic | ir.AtomicCas, order: str, address: Reg, live: Reg, data: Sequence[Reg]) -> Reg:
        out, dtype = self.out, op.value.dtype
        word = f"i{dtype.bits}"

        def update() -> list[Reg]:
            if isinstance(op, ir.AtomicCas):
                expected, value = (out.bitcast(x, word) for x in data)
                if dtype.bits >= 32:
                    return [self._swap(op, order, address, expected, value)]
            elif op.fn == "xchg" or (dtype.is_int and (op.fn == "add" or op.scope != "sys")):
                name = "u" * (op.fn in ("min", "max") and not dtype.is_signed) + op.fn
                return [self._update(op, name, order, address, out.bitcast(data[0], word))]
            elif dtype.bits >= 32 and self._adds(op):
                return [out.bitcast(self._update(op, "fadd", order, address, data[0]), word)]
            return [self._by_swapping(op, order, address, data)]

        return out.bitcast(out.branch(live, update, lambda: [out.const(word, 0)])[0], data[0].type)

    def accumulate(self, op: ir.Atomic, address: Reg, live: Reg, elements: Sequence[Reg]) -> None:
        if len(elements) == 2 and self._adds(op):
            pair = vector_of("half" if op.value.dtype is ir.f16 else "bfloat", 2)
            with self.out.when(live):
                self._update(op, "fadd", "relaxed", address, self.out.bitcast(join(self.out, elements), pair))
            return
        for at, element in enumerate(elements):
            self.atomic(op, "relaxed", address + at * op.value.dtype.size, live, [element])

    def _adds(self, op: ir.Atomic) -> bool:
        """The system's scope may mean the host's memory, which takes only exchanges and integer additions."""
        return op.value.dtype in self.processor.float_atomics and op.scope != "sys"

    def _update(self, op: ir.Atomic, name: str, order: str, address: Reg, value: Reg) -> Reg:
        ordering = f"{_SCOPES[op.scope]} {_ORDERS[order]}{_ON_THE_DEVICE * (op.scope != 'sys')}"
        return self.out.effect(value.type, f"atomicrmw {name} {self.global_pointer(address)}, {value} {ordering}")

    def _swap(self, op: ir.Atomic | ir.AtomicCas, order: str, address: Reg, expected: Reg, value: Reg) -> Reg:
        ordering = f"{_SCOPES[op.scope]} {_ORDERS[order]} {_ORDERS_ON_FAILURE[order]}"
        text = f"cmpxchg {self.global_pointer(address)}, {expected}, {value} {ordering}"
        return self.out.pure(value.type, f"extractvalue {self.out.effect(f'{{{value.type}, i1}}', text)}, 0")

    def _by_swapping(self, op: ir.Atomic | ir.AtomicCas, order: str, address: Reg, data: Sequence[Reg]) -> Reg:
        """What the hardware lacks, as a loop on the whole word. Gives the old bits."""
        out, dtype = self.out, op.value.dtype
        bits = max(dtype.bits, 32)
        shift = out.resize(address & 2, bits) * 8 if dtype.bits < bits else out.const(f"i{bits}", 0)

        def attempt(state: list[Reg]) -> tuple[Reg, list[Reg]]:
            old = out.resize(state[0] >> shift, dtype.bits)
            if isinstance(op, ir.AtomicCas):
                expected, value = (out.bitcast(x, old.type) for x in data)
                new = out.select(out.icmp("eq", old, expected), value, old)
            else:
                fn = "add_rn" if dtype.is_float else op.fn
                total = self.arithmetic.binary(fn, dtype, out.bitcast(old, data[0].type), data[0])
                new = out.bitcast(total, old.type)
            changed = state[0] ^ out.resize(old ^ new, bits) << shift
            found = self._swap(op, order, address & -(bits // 8), state[0], changed)
            return out.icmp("ne", found, state[0]), [found]

        (word,) = out.repeat(out.const("i1", 1), [out.const(f"i{bits}", 0)], attempt)
        return out.resize(word >> shift, dtype.bits)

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

    def _log_word(self, offset: Reg | int) -> Reg:
        return self.global_pointer(self.out.convert("ptrtoint", self.log, "i64") + offset)

    def _number(self, message: log.Message) -> int:
        if message not in self.messages:
            self.messages.append(message)
        return self.messages.index(message)

    def print(self, op: ir.Op, format: str, args: Sequence[Reg]) -> None:
        out = self.out
        number = out.const("i64", self._number(log.Message(format, len(args))))
        claim = f"atomicrmw add {self._log_word(log.CLAIMED_AT)}, i64 {1 + len(args)} {_SCOPES['gpu']} monotonic"
        first = out.effect("i64", claim + _ON_THE_DEVICE)
        with out.when(out.icmp("ult", first, log.CAPACITY)):
            for at, arg in enumerate([number, *args]):
                word = arg if bits_of(arg.type) == 64 else out.resize(arg, 64, signed=True)
                out.store(word, self._log_word(first * 8 + (log.HEADER.size + 8 * at)), 8)

    def fail(self, op: ir.Assert) -> None:
        """A trap would make ROCm end the process. The wave leaves instead, and the runtime raises the error."""
        number = self._number(log.Message(op.message, span=op.span))
        first = (
            f"cmpxchg {self._log_word(log.FAILURE_AT)}, i64 0, i64 {number + 1} {_SCOPES['gpu']} monotonic monotonic"
        )
        self.out.effect("{i64, i1}", first)
        self._call("void", "endpgm")

    def inline_asm(self, op: ir.InlineAsm, args: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
        hint = "tl.target_info.is_hip() can choose a portable form"
        raise UnsupportedError(f"inline assembly is not available on {self.target.name}", op.span, hint)
