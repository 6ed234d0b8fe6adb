"""The primitives of every NVIDIA generation, as PTX. What Hopper added is in `hopper` and `wgmma`."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.gpu.emit.instructions import Instructions
from tilewright.gpu.emit.threads import Threads, lowers
from tilewright.gpu.emit.words import to_words
from tilewright.gpu.ir.ops import AwaitCopies, CommitCopies, Pin
from tilewright.gpu.target import GpuTarget, MmaAtom, Scaling
from tilewright.llvm.emitter import Emitter, Reg, bits_of, quoted
from tilewright.targets.nvidia.arithmetic import NvidiaArithmetic
from tilewright.targets.nvidia.facts import GENERATIONS, PTX_TYPES, capability_of, mma_shape, scaled_kind
from tilewright.targets.nvidia.inline_ptx import call_inline_ptx
from tilewright.targets.nvidia.ptx import CONVERGENT, asm, operands


def _access(types: Sequence[str]) -> str:
    return f".v{len(types)}.b32" if len(types) > 1 else f".b{bits_of(types[0])}"


def _has_short_rows(op: ir.Load | ir.BoxLoad) -> bool:
    """Rows of a line or a few straddle lines that other programs will want, and DRAM serves those faster whole."""
    if not isinstance(op, ir.BoxLoad):
        return False
    rows = [extent for extent, stride in zip(op.shape, op.strides, strict=True) if constant(stride) == 1]
    return any(extent < op.result.type.numel and 128 <= extent * op.result.element.size <= 512 for extent in rows)


class Nvidia(Instructions):
    lowerings = {}  # noqa: RUF012

    def __init__(self, out: Emitter, target: GpuTarget, fuse: bool) -> None:
        self.capability = capability_of(target.name)
        super().__init__(out, target, NvidiaArithmetic(out, fuse, self.capability))
        self.ptx_version = GENERATIONS[self.capability].ptx
        self.loads_matrices, self.stores_matrices = self.capability >= 75, self.capability >= 90
        self.atomic_bytes = 16 if self.capability >= 90 else 4
        self._strings: dict[str, str] = {}

    def needs_ptx(self, version: int) -> None:
        self.ptx_version = max(self.ptx_version, version)

    # ---- Threads

    def _special(self, name: str) -> Reg:
        return self.out.intrinsic("i32", f"nvvm.read.ptx.sreg.{name}")

    def thread_id(self) -> Reg:
        return self._special("tid.x")

    def block_id(self, axis: int) -> Reg:
        return self._special(f"ctaid.{'xyz'[axis]}")

    def block_count(self, axis: int) -> Reg:
        return self._special(f"nctaid.{'xyz'[axis]}")

    def shuffle(self, word: Reg, distance: int) -> Reg:
        return self.out.effect("i32", f"call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, {word}, i32 {distance}, i32 31)")

    def reduce_warp(self, fn: str, dtype: ir.Element, value: Reg) -> Reg | None:
        """Its result is uniform too, so a loop that it bounds keeps its addresses in uniform registers."""
        if self.capability < 80 or dtype not in (ir.i32, ir.u32) or fn == "mul":
            return None
        type = "b32" if fn in ("and", "or", "xor") else "s32" if dtype is ir.i32 else "u32"
        return asm(self.out, f"redux.sync.{fn}.{type} $0, $1, 0xffffffff;", value, results=["i32"])[0]

    def barrier(self, number: int, threads: int) -> None:
        asm(self.out, f"bar.sync {number}, {threads};" if number else "bar.sync 0;")

    def warp_barrier(self) -> None:
        asm(self.out, "bar.warp.sync 0xffffffff;")

    # ---- Memory. PTX has no 8-bit registers, so a byte travels in one of 16.

    def shared_start(self) -> Reg:
        self.out.declare("@tilewright_shared = external addrspace(3) global [0 x i8], align 1024")
        return self.out.pure("i32", "ptrtoint ptr addrspace(3) @tilewright_shared to i32")

    def _widened(self, words: Sequence[Reg]) -> list[Reg]:
        return [self.out.resize(word, 16) if word.type == "i8" else word for word in words]

    def _read(self, opcode: str, address: Reg, offset: int, live: Reg | None, fill: Sequence[Reg]) -> list[Reg]:
        types, count, wide = [word.type for word in fill], len(fill), self._widened(fill)
        text = f"{opcode}{_access(types)} {operands(0, count)}, [${count}+{offset}];"
        if live is None or live.number:
            words = asm(self.out, text, address, results=[word.type for word in wide])
        else:
            words = asm(self.out, text, address, tied=wide, when=live)
        return [self.out.resize(word, bits_of(types[0])) for word in words]

    def _write(self, opcode: str, address: Reg, offset: int, live: Reg, words: Sequence[Reg]) -> None:
        text = f"{opcode}{_access([word.type for word in words])} [$0+{offset}], {operands(1, len(words))};"
        asm(self.out, text, address, *self._widened(words), when=live)

    def _policy(self, cache: str, evict: str) -> str:
        if evict and not cache:
            self.needs_ptx(74)
        return f".{cache}" if cache else f".L1::evict_{evict}" if evict else ""

    def load_global(
        self, op: ir.Load | ir.BoxLoad, address: Reg, offset: int, live: Reg, fill: Sequence[Reg], constant: bool
    ) -> list[Reg]:
        if op.volatile:
            return self._read("ld.volatile.global", address, offset, live, fill)
        read_only, policy = ".nc" * (constant and op.cache != "cv"), self._policy(op.cache, op.evict)
        qualifiers = policy + read_only if op.cache else read_only + policy
        if self.capability >= 75 and _has_short_rows(op):
            self.needs_ptx(74)
            qualifiers += ".L2::128B"
        return self._read(f"ld.global{qualifiers}", address, offset, live, fill)

    def store_global(
        self, op: ir.Store | ir.BoxStore, address: Reg, offset: int, live: Reg, words: Sequence[Reg]
    ) -> None:
        self._write(f"st.global{self._policy(op.cache, op.evict)}", address, offset, live, words)

    def prefetch(self, address: Reg, live: Reg) -> None:
        asm(self.out, "prefetch.global.L2 [$0];", address, when=live)

    def multiprocessors(self) -> Reg:
        return self._special("nsmid")

    def load_shared(self, address: Reg, offset: int, types: Sequence[str]) -> list[Reg]:
        return self._read("ld.shared", address, offset, None, [self.out.const(type, 0) for type in types])

    def store_shared(self, address: Reg, offset: int, live: Reg, words: Sequence[Reg]) -> None:
        self._write("st.shared", address, offset, live, words)

    def count_in_shared(self, address: Reg, live: Reg) -> None:
        asm(self.out, "red.shared.add.u32 [$0], 1;", address, when=live)

    def load_matrices(self, address: Reg, offset: int, count: int, transposed: bool) -> list[Reg]:
        opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
        return asm(self.out, f"{opcode} {operands(0, count)}, [${count}+{offset}];", address, results=["i32"] * count)

    def store_matrices(self, address: Reg, offset: int, words: Sequence[Reg], transposed: bool) -> None:
        opcode = f"stmatrix.sync.aligned.m8n8.x{len(words)}{'.trans' * transposed}.shared.b16"
        asm(self.out, f"{opcode} [$0+{offset}], {operands(1, len(words))};", address, *words)

    def copy_async(self, target: tuple[Reg, int], source: tuple[Reg, int], size: int, read: Reg, live: Reg) -> None:
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0+{target[1]}], [$1+{source[1]}], {size}"
        if read.type != "i1":
            asm(self.out, f"{text}, $2;", target[0], source[0], read, when=live)
        elif read.number:
            asm(self.out, f"{text};", target[0], source[0], when=live)
        else:
            self.needs_ptx(75)
            asm(self.out, f"{text}, $2;", target[0], source[0], ~read, when=live)

    def vote(self, condition: Reg) -> Reg:
        return self.out.effect("i32", f"call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, {condition})")

    # ---- Atomics

    def fence(self, scope: str) -> None:
        asm(self.out, f"fence.acq_rel.{scope};")

    @staticmethod
    def _atomic_name(op: ir.Atomic | ir.AtomicCas) -> str:
        dtype = op.value.dtype
        fn = "cas" if isinstance(op, ir.AtomicCas) else "exch" if op.fn == "xchg" else op.fn
        if fn not in ("add", "min", "max"):
            return f"{fn}.b{dtype.bits}"
        if dtype.is_float:
            return f"add{'.noftz' * (dtype.bits == 16)}.{dtype}"
        return f"{fn}.{'s' if dtype.is_signed and fn != 'add' else 'u'}{dtype.bits}"

    def atomic(self, op: ir.Atomic | ir.AtomicCas, order: str, address: Reg, live: Reg, data: Sequence[Reg]) -> Reg:
        out, word, prefix = self.out, f"i{op.value.dtype.bits}", f"atom.{order}.{op.scope}.global"
        if isinstance(op, ir.Atomic) and op.value.dtype is ir.bf16 and self.capability < 90:
            return self._add_by_swapping(prefix, address, live, data[0])
        text = f"{prefix}.{self._atomic_name(op)} $0, [$1], {', '.join(f'${2 + at}' for at in range(len(data)))};"
        (old,) = asm(out, text, address, *(out.bitcast(x, word) for x in data), tied=[out.const(word, 0)], when=live)
        return out.bitcast(old, data[0].type)

    def _add_by_swapping(self, prefix: str, address: Reg, live: Reg, value: Reg) -> Reg:
        out = self.out

        def attempt(state: list[Reg]) -> tuple[Reg, list[Reg]]:
            total = out.bitcast(self.arithmetic.binary("add", ir.bf16, out.bitcast(state[0], value.type), value), "i16")
            found = asm(out, f"{prefix}.cas.b16 $0, [$1], $2, $3;", address, state[0], total, results=["i16"])
            return out.icmp("ne", found[0], state[0]), found

        return out.bitcast(out.repeat(live, [out.const("i16", 0)], attempt)[0], value.type)

    def accumulate(self, op: ir.Atomic, address: Reg, live: Reg, elements: Sequence[Reg]) -> None:
        dtype = op.value.dtype
        if op.fn == "xchg" or (dtype is ir.bf16 and self.capability < 90):
            for at, element in enumerate(elements):
                self.atomic(op, "relaxed", address + at * dtype.size, live, [element])
            return
        words = to_words(self.out, elements) if dtype.bits < 64 else [self.out.bitcast(elements[0], "i64")]
        name, values = self._atomic_name(op) + "x2" * (len(words) < len(elements)), "$1"
        if len(words) > 1:
            self.needs_ptx(81)
            head, type = name.rsplit(".", 1)
            name, values = f"{head}.v{len(words)}.{type}", operands(1, len(words))
        asm(self.out, f"red.relaxed.{op.scope}.global.{name} [$0], {values};", address, *words, when=live)

    # ---- Matrices

    def mma(self, atom: MmaAtom, a: Sequence[Reg], b: Sequence[Reg], acc: Sequence[Reg]) -> list[Reg]:
        if atom.scaling:
            return self._scaled_mma(atom, atom.scaling, a, b, acc)
        dtype = atom.dtypes[0]
        if dtype.is_float and dtype.bits == 8:
            self.needs_ptx(84)
        left, right = (list(x) if dtype.bits == 64 else to_words(self.out, x) for x in (a, b))
        total = {"float": "f32", "double": "f64", "i32": "s32"}[acc[0].type]
        types = f"{total}.{PTX_TYPES[dtype]}.{PTX_TYPES[atom.dtypes[1]]}.{total}"
        count, sums = len(acc), operands(0, len(acc))
        sources = f"{operands(count, len(left))}, {operands(count + len(left), len(right))}"
        text = f"mma.sync.aligned.{mma_shape(atom)}.{types} {sums}, {sources}, {sums};"
        return asm(self.out, text, *left, *right, tied=acc)

    def _scaled_mma(
        self, atom: MmaAtom, scaling: Scaling, a: Sequence[Reg], b: Sequence[Reg], acc: Sequence[Reg]
    ) -> list[Reg]:
        out, count = self.out, scaling.count
        codes = [word for x in (a, b) for word in to_words(out, x[:-count])]
        scales = [out.resize(to_words(out, x[-count:])[0], 32) for x in (a, b)]
        left, right = ("e2m1" if dtype.is_int else PTX_TYPES[dtype] for dtype in atom.dtypes)
        types = f"f32.{left}.{right}.f32.{'ue8m0' if scaling.dtype.is_int else 'ue4m3'}"
        opcode, sums = f"mma.sync.aligned.{mma_shape(atom)}.{scaled_kind(scaling, self.capability)}", operands(0, 4)
        text = f"{opcode}.{types} {sums}, {operands(4, 4)}, {operands(8, 2)}, {sums}, $10, {{0, 0}}, $11, {{0, 0}};"
        return asm(out, text, *codes, *scales, tied=acc)

    # ---- The outside world

    def _string(self, text: str) -> str:
        if text not in self._strings:
            data = text.replace("\0", " ").encode(errors="backslashreplace") + b"\0"
            name = self._strings[text] = f"@tilewright_text{len(self._strings)}"
            self.out.declare(f"{name} = private addrspace(1) constant [{len(data)} x i8] c{quoted(data)}")
        return f"ptr addrspacecast (ptr addrspace(1) {self._strings[text]} to ptr)"

    def print(self, op: ir.Op, format: str, args: Sequence[Reg]) -> None:
        out, record = self.out, f"{{{', '.join(arg.type for arg in args)}}}"
        packed = out.alloca(record)
        for at, arg in enumerate(args):
            out.store(
                arg, out.pure("ptr", f"getelementptr {record}, {packed}, i32 0, i32 {at}"), bits_of(arg.type) // 8
            )
        out.declare("declare i32 @vprintf(ptr, ptr)")
        out.effect("i32", f"call i32 @vprintf({self._string(format)}, {packed})")

    def fail(self, op: ir.Assert) -> None:
        file, line = (op.span.file, op.span.line) if op.span else ("", 0)
        self.out.declare("declare void @__assertfail(ptr, ptr, i32, ptr, i64) noreturn")
        message, where, function = (self._string(text) for text in (op.message, file, "kernel"))
        self.out.effect("void", f"call void @__assertfail({message}, {where}, i32 {line}, {function}, i64 1)")

    def inline_asm(self, op: ir.InlineAsm, args: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
        return call_inline_ptx(self.arithmetic, op, args)

    def extern_call(self, op: ir.ExternCall, args: Sequence[Reg]) -> Reg:
        type, name = self.arithmetic.type(op.type.element), f"@{quoted(op.symbol)}"
        self.out.declare(f"declare {type} {name}({', '.join(arg.type for arg in args)})")
        return self.out.effect(type, f"call {type} {name}({', '.join(map(str, args))}) {CONVERGENT}")


@lowers(Pin, table=Nvidia.lowerings)
def _pin(t: Threads, op: Pin) -> None:
    """This only raises an event for profilers, but ptxas moves nothing across it, as it does across a barrier."""
    asm(t.out, "pmevent 7;")


@lowers(CommitCopies, table=Nvidia.lowerings)
def _commit_copies(t: Threads, op: CommitCopies) -> None:
    asm(t.out, "cp.async.commit_group;")


@lowers(AwaitCopies, table=Nvidia.lowerings)
def _await_copies(t: Threads, op: AwaitCopies) -> None:
    asm(t.out, f"cp.async.wait_group {op.pending};")
    t.barrier()
