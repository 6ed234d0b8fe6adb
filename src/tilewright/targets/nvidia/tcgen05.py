"""Blackwell's matrix instruction, which one thread issues for the whole tile and which sums in tensor memory.

Warps read and write tensor memory in the shapes 16x256b and 16x128b, whose fragments are those of mma.sync's
accumulator and A operand, so everything around a dot is the same code as on Hopper.

An MMA warp commits straight to the mbarriers of its multibuffers. Without one, the consumers meet before each product,
after which all stores to its areas have landed and all loads from them are over. Product n then commits to mbarrier
n mod R of a ring. R is more than any wait leaves unfinished, so no thread can still be waiting for a phase of an
mbarrier when the one after it completes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilewright import ir
from tilewright.analysis.axis_info import padded
from tilewright.gpu.emit import products
from tilewright.gpu.emit.threads import Threads, Tile, lowers
from tilewright.gpu.emit.words import to_words
from tilewright.gpu.ir.ops import Commit, MmaWait, Release, TensorLoad, TensorMma, TensorStore
from tilewright.gpu.ir.plan import SCALE_SLOTS, Plan
from tilewright.gpu.ir.storage import TENSOR_LANES, Area, View
from tilewright.gpu.layout.algebra import Layout, axes_of, log2
from tilewright.gpu.memory.allocation import align
from tilewright.gpu.target import GpuTarget
from tilewright.gpu.transform.tensor_memory import SCALES_IN_WORD, ScaleArea, scale_areas
from tilewright.ir import Value
from tilewright.llvm.emitter import Emitter, Reg
from tilewright.targets.nvidia import tma  # noqa: F401  (Blackwell inherits its lowerings)
from tilewright.targets.nvidia.facts import scaled_kind
from tilewright.targets.nvidia.hopper import Hopper
from tilewright.targets.nvidia.ptx import asm, operands

WIDEST_N = 256
BEFORE_SYNC, AFTER_SYNC = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
_WIDEST_TRANSFER = 64  # columns in one tcgen05.ld or st, which is 32 registers

# PTX manual, "Shared memory descriptor" and "Instruction descriptor".
_SWIZZLE_CODES = {128: 2, 64: 4, 32: 6}
_DESCRIPTOR_VERSION = 1 << 46
_KINDS = {
    ir.f16: ("f16", 0),
    ir.bf16: ("f16", 1),
    ir.f32: ("tf32", 2),
    ir.f8e4m3: ("f8f6f4", 0),
    ir.f8e5m2: ("f8f6f4", 1),
    ir.u8: ("i8", 0),
    ir.i8: ("i8", 1),
}
_E2M1_ALONE, _E2M1_WITH_GAPS = 1, 5


class Blackwell(Hopper):
    lowerings = dict(Hopper.lowerings)  # noqa: RUF012

    def __init__(self, out: Emitter, target: GpuTarget, fuse: bool, plan: Plan) -> None:
        super().__init__(out, target, fuse, plan)
        self.columns, ops = plan.resources.columns, list(plan.consumer.kernel.walk())
        pending = max((op.pending for op in ops if isinstance(op, MmaWait)), default=0)
        self.ring = max(padded(pending + 1), SCALE_SLOTS if self.columns.scale_slot else 1)
        out.declare(f"@tilewright_products = internal addrspace(3) global [{self.ring + 1} x i64] undef, align 8")
        self.barriers = out.pure("i32", "ptrtoint ptr addrspace(3) @tilewright_products to i32")
        self.issued = out.alloca("i32", 4)
        self.first_column = out.i32(0)
        tiles = [
            (op.value if isinstance(op, TensorStore) else op.result, op.area)
            for op in ops
            if isinstance(op, TensorStore | TensorLoad)
        ]
        # If no two warps ever touch the same lanes, a store cannot overtake another warp's load.
        self.warps_share_lanes = plan.consumer.warps > 4 and any(
            [area.offset(*axes_of(value.shape).coordinates(b)) for b in value.layout.warps[2:]] != [16 << 16]
            for value, area in tiles
        )

    def allocate(self) -> None:
        """The block holds its tensor memory for as long as its consumers run."""
        out, mailbox = self.out, self.barriers + 8 * self.ring
        with out.when(out.icmp("eq", self.warp, 0)):
            asm(out, f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], {self.columns.total};", mailbox)
            asm(out, "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")
            with out.when(self.elect()):
                for at in range(self.ring):
                    asm(out, f"mbarrier.init.shared::cta.b64 [$0+{8 * at}], 1;", self.barriers)
                asm(out, "fence.mbarrier_init.release.cluster;")
        asm(out, BEFORE_SYNC)
        self.barrier(0, 0)
        asm(out, AFTER_SYNC)
        self.first_column = self.load_shared(mailbox, 0, ["i32"])[0]
        out.store(out.i32(0), self.issued, 4)

    def finish_role(self, t: Threads) -> None:
        out = self.out
        if t.role is self.plan.mma_warp:  # its last releases must not arrive after the block has gone
            self.commit(self.barriers)
            self.wait_for(out.i32(0))
        elif t.role is self.plan.consumer:
            _meet(t)
            with out.when(out.icmp("eq", self.warp, 0)):
                text = f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {self.columns.total};"
                asm(out, text, self.first_column)

    def commit(self, barrier: Reg) -> None:
        """Arrives when all of this thread's products so far have finished."""
        asm(self.out, "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];", barrier)

    def barrier_of(self, product: Reg) -> Reg:
        return self.barriers + (product & self.ring - 1) * 8

    def wait_for(self, product: Reg) -> None:
        """A number below zero has the parity of the phase before the first, which counts as complete."""
        text = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra again; }"
        asm(self.out, text, self.barrier_of(product), product >> log2(self.ring) & 1)


def _blackwell_of(t: Threads) -> Blackwell:
    assert isinstance(t.gpu, Blackwell)
    return t.gpu


def _meet(t: Threads) -> None:
    asm(t.out, BEFORE_SYNC)
    t.barrier()
    asm(t.out, AFTER_SYNC)


def _address(t: Threads, area: Area, slot: Value | None, row: int, column: int) -> Reg:
    start = _blackwell_of(t).first_column
    if slot:
        start += t.scalar(slot) * area.columns
    return start + (area.first + area.offset(row, column))


def _transfers(t: Threads, op: TensorLoad | TensorStore, layout: Layout) -> Iterator[tuple[str, Reg, list[int]]]:
    """Cuts a warp's part of a tile into runs of 16 rows. Gives each one's shape, address and registers."""
    gpu, axes, area, atom = _blackwell_of(t), layout.axes, op.area, op.area.atom
    slot = op.slot if isinstance(op, TensorLoad) else None
    own = t.linear([area.offset(*axes.coordinates(basis)) for basis in layout.warps], gpu.warp)
    if isinstance(op, TensorStore) and op.is_operand:
        width, shape, members = atom.k, "16x128b.x2", products.elements_of(layout, atom.a)
    else:
        splits = [column for basis in layout.warps if (column := axes.coordinate(basis, 1))]
        width, fragment = min(axes.extents[1], _WIDEST_TRANSFER, *splits), products.elements_of(layout, atom.acc)
        shape = f"16x256b.x{width // 8}"
        members = [axes.index(0, column) | member for column in range(0, width, 8) for member in fragment]
    for head in layout.registers:
        if not head & max(members):
            yield shape, _address(t, area, slot, *axes.coordinates(head)) + own, [head | member for member in members]


@lowers(TensorStore, table=Blackwell.lowerings)
def _store(t: Threads, op: TensorStore) -> None:
    layout, tile = t.layout(op.value), t.tiles[op.value]
    if _blackwell_of(t).warps_share_lanes:
        _meet(t)
    for shape, address, registers in _transfers(t, op, layout):
        words = to_words(t.out, [tile.get(register, tile[registers[0]]) for register in registers])
        text = f"tcgen05.st.sync.aligned.{shape}.b32 [$0], {operands(1, len(words))};"
        asm(t.out, text, address, *words, when=t.owns(layout))
    asm(t.out, "tcgen05.wait::st.sync.aligned;")


@lowers(TensorLoad, table=Blackwell.lowerings)
def _load(t: Threads, op: TensorLoad) -> None:
    layout = t.layout(op.result)
    loaded: Tile = {}
    if op.slot:
        asm(t.out, AFTER_SYNC)
    for shape, address, registers in _transfers(t, op, layout):
        text = f"tcgen05.ld.sync.aligned.{shape}.b32 {operands(0, len(registers))}, [${len(registers)}];"
        loaded.update(
            zip(registers, asm(t.out, text, address, results=[t.type(op.result)] * len(registers)), strict=True)
        )
    asm(t.out, "tcgen05.wait::ld.sync.aligned;")
    if op.slot:  # one lane releases it for the warp
        asm(t.out, BEFORE_SYNC)
        t.gpu.warp_barrier()
    t.tiles[op.result] = {register: loaded[register] for register in layout.registers}


def _descriptor(t: Threads, view: View, slot: Value | None, summed_axis: int, *element: int) -> Reg:
    """For the part of an operand that begins at `element`."""
    shared, axes = view.layout, axes_of(view.layout.shape)
    next_panel = axes.extents[summed_axis] * shared.width if shared.inner_axis != summed_axis else 16
    low = (products.place_of(t, view, slot).start >> 4) + (shared.offset(axes.index(*element)) >> 4 | next_panel << 12)
    high = 8 * shared.width >> 4 << 32 | _DESCRIPTOR_VERSION | _SWIZZLE_CODES[shared.width] << 61
    return t.out.resize(low, 64) | high


def _instruction_descriptor(op: TensorMma, n: int, first_scale: int) -> int:
    atom, scaling = op.atom, op.atom.scaling
    a_format, b_format = (_KINDS[dtype][1] for dtype in atom.dtypes)
    if scaling:
        narrow = _E2M1_ALONE if scaling.count > 1 else _E2M1_WITH_GAPS
        a_format, b_format = (narrow if dtype.is_int else _KINDS[dtype][1] for dtype in atom.dtypes)
        byte = first_scale % SCALES_IN_WORD
        rest = byte << 4 | scaling.dtype.is_int << 23 | byte << 29
    else:
        rest = (2 if atom.dtypes[0].is_int else 1) << 4  # the type of the sums
    a_transposed, b_transposed = isinstance(op.a, View) and op.a.layout.inner_axis == 0, op.b.layout.inner_axis == 1
    operands = a_format << 7 | b_format << 10 | a_transposed << 15 | b_transposed << 16
    return operands | n >> 3 << 17 | atom.rows >> 4 << 24 | rest


def _store_scales(t: Threads, op: TensorMma, number: Reg) -> Reg:
    """Fills the slot of the product with this number, once the last to use it has finished. Gives its first column."""
    gpu = _blackwell_of(t)
    gpu.needs_ptx(87)
    slot = gpu.first_column + gpu.columns.areas + (number & SCALE_SLOTS - 1) * gpu.columns.scale_slot
    gpu.wait_for(number - SCALE_SLOTS)
    asm(t.out, AFTER_SYNC)
    for row_axis, (scales, area) in enumerate(zip(op.scales, scale_areas(*op.scales), strict=True)):
        _store_side(t, scales, row_axis, area, slot)
    asm(t.out, "tcgen05.wait::st.sync.aligned;")
    return slot


def _store_side(t: Threads, scales: Value, row_axis: int, area: ScaleArea, slot: Reg) -> None:
    """Each warp of a group writes the copy in its own lanes. Further groups take the later rows."""
    layout, tile, axes = t.layout(scales), t.tiles[scales], axes_of(scales.shape)
    group_rows = [axes.coordinate(basis, row_axis) for basis in layout.warps[2:]]
    own = slot + t.linear([32 << 16, 64 << 16, *(area.offset(row, 0) for row in group_rows)], _blackwell_of(t).warp)
    is_first_group = t.out.icmp("eq", t.thread & (layout.copies & -TENSOR_LANES), 0)  # of those that hold the same rows
    rows = range(0, min(filter(None, group_rows), default=axes.extents[row_axis]), 32)
    for first in range(0, area.depth, SCALES_IN_WORD):
        places = [(row, first + at) for row in rows for at in range(SCALES_IN_WORD)]
        names = [axes.index(*place[::-1] if row_axis else place) for place in places]
        words = to_words(t.out, [tile.get(name, tile[0]) for name in names])
        text = f"tcgen05.st.sync.aligned.32x32b.x{len(words)}.b32 [$0], {operands(1, len(words))};"
        asm(t.out, text, own + (area.first + area.offset(0, first)), *words, when=is_first_group)


def _start_product(t: Threads, op: TensorMma, scale_slot: Reg | None = None) -> None:
    """One thread runs this."""
    gpu, out, atom, scaling = _blackwell_of(t), t.out, op.atom, op.atom.scaling
    rows, columns = op.sums.type.shape
    kind = scaled_kind(scaling, gpu.capability) if scaling else f"kind::{_KINDS[atom.dtypes[0]][0]}"
    for step in range(op.b.layout.shape[0] // atom.depths[1]):
        a_k, b_k = (step * depth for depth in atom.depths)
        first_scale = step * scaling.count if scaling else 0
        adds = t.true if step else t.scalar(op.accumulates)
        for m, n in itertools.product(range(0, rows, TENSOR_LANES), range(0, columns, WIDEST_N)):
            if isinstance(op.a, View):
                a, a_place = _descriptor(t, op.a, op.a_slot, 1, m, a_k), "$1"
            else:
                a, a_place = _address(t, op.a, None, m, a_k), "[$1]"
            b = _descriptor(t, op.b, op.b_slot, 0, b_k, n)
            descriptor = out.i32(_instruction_descriptor(op, min(align(columns - n, atom.n), WIDEST_N), first_scale))
            scales = []
            if scale_slot is not None:
                areas = zip(scale_areas(*op.scales), (m, n), strict=True)
                scales = [scale_slot + (area.first + area.offset(row, first_scale)) for area, row in areas]
            text = f"tcgen05.mma.cta_group::1.{kind} [$0], {a_place}, $2, $3{', [$5], [$6]' * bool(scales)}, $4;"
            asm(out, text, _address(t, op.sums, op.sums_slot, m, n), a, b, descriptor, adds, *scales)


@lowers(TensorMma, table=Blackwell.lowerings)
def _multiply(t: Threads, op: TensorMma) -> None:
    gpu, out = _blackwell_of(t), t.out
    if t.role is gpu.plan.mma_warp:
        asm(out, AFTER_SYNC)
        _start_product(t, op)
        return
    number = out.load("i32", gpu.issued, 4)
    scale_slot = _store_scales(t, op, number) if op.scales else None
    _meet(t)
    with out.when(out.icmp("eq", gpu.warp, 0)), out.when(gpu.elect()):
        _start_product(t, op, scale_slot)
        gpu.wait_for(number - gpu.ring)  # somebody must have seen each phase complete before the next arrival
        gpu.commit(gpu.barrier_of(number))
    gpu.warp_barrier()
    out.store(number + 1, gpu.issued, 4)


@lowers(MmaWait, table=Blackwell.lowerings)
def _wait(t: Threads, op: MmaWait) -> None:
    gpu = _blackwell_of(t)
    gpu.wait_for(t.out.load("i32", gpu.issued, 4) - (op.pending + 1))
    asm(t.out, AFTER_SYNC)


@lowers(Commit, Release, table=Blackwell.lowerings)
def _hand_over(t: Threads, op: Commit | Release) -> None:
    gpu = _blackwell_of(t)
    if t.role is gpu.plan.mma_warp:
        barrier = gpu.full_barrier if isinstance(op, Commit) else gpu.empty_barrier
        gpu.commit(barrier(op.multibuffer, t.scalar(op.slot)))
    else:
        Hopper.lowerings[type(op)](t, op)
