"""Decides where a dot's operands come from: registers, the slot they were copied to, or a buffer of their own."""

from __future__ import annotations

import dataclasses

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.gpu import registers
from tilewright.gpu.ir.ops import Mma, ScaledDot, SharedLoad, SharedStore, views_of
from tilewright.gpu.ir.storage import Buffer, View
from tilewright.gpu.layout.rearranging import to_source
from tilewright.gpu.layout.shared import SharedLayout, swizzled, swizzled_with_gaps
from tilewright.gpu.samples import closest_axis
from tilewright.gpu.target import GpuTarget, MmaAtom
from tilewright.gpu.transform.dots import choose_atom, reading_along
from tilewright.ir import Value

NARROWEST_PANEL = 32  # bytes in the rows that an asynchronous atom reads


def place_operands(kernel: ir.Kernel, target: GpuTarget, warps: int, shared_bytes: int, hold_for_async: bool) -> None:
    """Turns each dot into an `Mma`. An operand that is not in shared memory yet is stored there.

    A narrow asynchronous product spends longer reading A from shared memory than multiplying, hence `hold_for_async`.
    """
    placer = _Placer(kernel, target, warps * target.lanes, hold_for_async)
    for block in kernel.blocks():
        for at, dot in enumerate(block.ops):
            if isinstance(dot, ir.Dot):
                mma = block.ops[at] = dot.result.op = placer.product(dot, choose_atom(dot, target, warps), block)
                source = "registers" if mma.a else "shared memory"
                kernel.remark(dot, "dot", f"{mma.atom or 'multiply-adds'}, A from {source}")
                if dot.a in placer.unheld:
                    kernel.remark(dot, "dot", "A is read in each iteration: the registers have no room", declined=True)
    stores = {value: list(own.values()) for value, own in placer.stores.items()}
    is_tight = 2 * sum(store.view.buffer.size for own in stores.values() for store in own) > shared_bytes
    for block in kernel.blocks():
        _insert_stores(block, stores, is_tight)


def _insert_stores(block: ir.Block, stores: dict[Value, list[SharedStore]], is_tight: bool) -> None:
    """Storing at once frees an operand's registers. Where room is tight, storing late keeps fewer buffers live."""
    waiting = [store for arg in block.args for store in stores.get(arg, ())]
    for op in block.take_ops():
        read = {view.buffer for inner in ir.Block(ops=[op]).walk() for view in views_of(inner)} if waiting else ()
        due = [store for store in waiting if not is_tight or store.view.buffer in read]
        block.ops += [*due, op]
        waiting = [store for store in waiting if store not in due]
        waiting += [store for result in op.results for store in stores.get(result, ())]


class _Placer:
    def __init__(self, kernel: ir.Kernel, target: GpuTarget, threads: int, hold_for_async: bool) -> None:
        self.target, self.threads, self.hold_for_async = target, threads, hold_for_async
        self.homes = {value: block for block in kernel.blocks() for value in block.defined()}
        self.loop_bodies = {op.body for op in kernel.walk() if isinstance(op, ir.For | ir.While)}
        self.stores: dict[Value, dict[int, SharedStore]] = {}  # by the contiguous axis
        self.held: set[Value] = set()
        self.unheld: set[Value] = set()  # invariant, but too large
        self.room = registers.FOR_HELD_A_IF_ASYNC if hold_for_async else registers.FOR_HELD_A
        self.room -= max(map(self.registers_of_products, kernel.blocks()))

    def registers(self, tile: Value) -> int:
        return registers.taken_by(tile, threads=self.threads)

    def registers_of_products(self, block: ir.Block) -> int:
        return sum(self.registers(op.acc) * 5 // 4 for op in block.ops if isinstance(op, ir.Dot))

    def product(self, dot: ir.Dot, atom: MmaAtom | None, block: ir.Block) -> Mma:
        in_registers = atom and not _needs_gaps(atom, -1) and self.goes_through_registers(dot.a, atom, block)
        a_slot, a_view = (None, None) if in_registers else self.in_shared(dot.a, atom, -1)
        b_slot, b_view = self.in_shared(dot.b, atom, -2)
        atom = atom and reading_along(b_view.layout.inner_axis - len(dot.b.shape), atom, self.target)
        a, dtypes = dot.a if in_registers else None, dot.dtypes
        scales = (dot.a_scales, dot.b_scales) if isinstance(dot, ScaledDot) else ()
        holds_a = a is not None and self.homes[behind_views(a)[0]] is not block
        operands = dot.acc, a, a_slot, b_slot, a_view, b_view
        return Mma(*operands, dtypes, atom, scales, holds_a, results=dot.results, span=dot.span)

    def goes_through_registers(self, a: Value, atom: MmaAtom, block: ir.Block) -> bool:
        root, chain = behind_views(a)
        if self.homes[root] is not block:
            if atom.is_async and not (self.hold_for_async and block in self.loop_bodies and _is_read_once(root, block)):
                return False
            if block in self.loop_bodies and root not in self.held and self.registers(root) <= self.room:
                self.room -= self.registers(root)
                self.held.add(root)
            elif block in self.loop_bodies and root not in self.held:
                self.unheld.add(a)
            if root in self.held or atom.is_async:
                return root in self.held
        if isinstance(root.op, SharedLoad):
            return not _readable(_through(root.op.view.layout, chain), atom, -1)
        if not atom.is_async and root.type.numel * root.dtype.size >= self.target.shared_bytes:
            return True  # it would not fit whole, but a conversion can go in rounds
        sources = _sources(root) if self.homes[root] is block else set()
        turned = any(isinstance(op, ir.Permute) for op in chain)
        return not turned if sources & {ir.Dot, ScaledDot, Mma} else SharedLoad in sources

    def in_shared(self, operand: Value, atom: MmaAtom | None, summed_axis: int) -> tuple[Value | None, View]:
        root, chain = behind_views(operand)
        if isinstance(root.op, SharedLoad):
            view = dataclasses.replace(root.op.view, layout=_through(root.op.view.layout, chain))
            if _readable(view.layout, atom, summed_axis):
                return root.op.slot, view
        for inner_axis in (contiguous_axis(root), *range(len(root.shape))):
            if atom and _needs_gaps(atom, summed_axis):
                layout = swizzled_with_gaps(root.shape, inner_axis)
            else:
                layout = swizzled(root.shape, root.dtype.size, inner_axis)
            if _readable(_through(layout, chain), atom, summed_axis):
                break
        store = SharedStore(root, View(Buffer(layout.size), layout), span=root.op.span if root.op else None)
        store = self.stores.setdefault(root, {}).setdefault(inner_axis, store)
        return None, View(store.view.buffer, _through(layout, chain))


def _is_read_once(root: Value, block: ir.Block) -> bool:
    """An asynchronous product rewrites the A that it holds, so no other may be reading that."""
    return (
        sum(isinstance(op, ir.Dot | Mma) and op.a is not None and behind_views(op.a)[0] is root for op in block.ops)
        == 1
    )


def behind_views(value: Value) -> tuple[Value, list[ir.Op]]:
    """The tile of which `value` is a permutation, and the ops that lead from it."""
    chain: list[ir.Op] = []
    while isinstance(op := value.op, ir.Permute) or (isinstance(op, ir.Reshape) and op.keeps_axes and op.x.shape):
        chain.insert(0, op)
        value = op.x
    return value, chain


def _through(layout: SharedLayout, chain: list[ir.Op]) -> SharedLayout:
    for op in chain:
        move = to_source(op)
        assert move is not None
        layout = layout.viewed(op.result.shape, move)
    return layout


def _readable(layout: SharedLayout, atom: MmaAtom | None, summed_axis: int) -> bool:
    if atom is None or not atom.is_async:
        return True
    if layout.width < NARROWEST_PANEL or layout.has_gaps != _needs_gaps(atom, summed_axis):
        return False
    is_packed = atom.scaling is not None and atom.dtypes[summed_axis == -2].is_int
    return (atom.either_major and not is_packed) or layout.inner_axis == summed_axis % len(layout.shape)


def _needs_gaps(atom: MmaAtom, summed_axis: int) -> bool:
    return atom.depths[summed_axis == -2] < atom.k


def contiguous_axis(value: Value) -> int:
    """The axis along which the threads that compute `value` probably hold neighbours."""
    op, last = value.op, len(value.shape) - 1
    while isinstance(op, ir.Elementwise):
        op = next((x.op for x in op.operands if not isinstance(x.op, ir.Broadcast | ir.Const)), None)
    if isinstance(op, ir.BoxLoad):
        dense = [axis for axis, stride in enumerate(op.strides) if constant(stride) == 1]
        axis = dense[-1] if dense else closest_axis(op)
        return last if axis is None else axis
    if isinstance(op, ir.Permute):
        return op.order.index(contiguous_axis(op.x))
    return op.view.layout.inner_axis if isinstance(op, SharedLoad) else last


def _keeps_source(op: ir.Op) -> bool:
    if isinstance(op, ir.Permute):  # shuffled weights are put in order for free, while turning a matrix over is not
        return len(op.order) > 2 or op.result.element.is_int
    return isinstance(op, ir.Elementwise | ir.Reshape | ir.Concat | ir.Slice | ir.Broadcast | ir.If)


def _sources(value: Value) -> set[type]:
    """The kinds of op from whose results `value` is computed element by element."""
    pending, seen, found = [value], {value}, set()
    while pending:
        op = pending.pop().op
        found.add(type(op))
        if op and _keeps_source(op):
            inputs = [*op.operands, *(x for block in op.blocks for x in block.yields)]
            pending += [x for x in inputs if x not in seen]
            seen.update(inputs)
    return set(found)
