"""Chooses the matrix instruction for each dot, and the layouts that go with it."""

from __future__ import annotations

import dataclasses

from tilewright import ir
from tilewright.analysis.runs import padded
from tilewright.gpu.indexing import to_source
from tilewright.gpu.layout import Layout, axes_of, log2
from tilewright.gpu.ops import Buffer, Mma, SharedLoad, SharedStore, View
from tilewright.gpu.shared_layout import SharedLayout, panels
from tilewright.gpu.target import Fragment, GpuTarget, MmaAtom
from tilewright.ir import Builder, Value

NARROWEST_SPLIT = 64  # columns: groups of warps share a tile along N only in whole panels


def choose_atom(dot: ir.Dot, target: GpuTarget, warps: int) -> MmaAtom | None:
    for atom in target.atoms:
        if atom.dtypes != (dot.a.dtype, dot.b.dtype) or (atom.tf32 and dot.precision != "tf32"):
            continue
        *batch, m, n = map(padded, dot.acc.shape)
        if not atom.is_async or (not batch and warps >= atom.warps and m >= atom.m * atom.warps and n >= atom.n):
            return atom
    return None


def legalise_dots(kernel: ir.Kernel, target: GpuTarget, warps: int) -> None:
    """Widens the types that no instruction takes, and pads K with zeros to a whole number of instructions."""

    def rewrite(block: ir.Block) -> None:
        build, ops, block.ops = Builder(block), block.ops, []
        for op in ops:
            for inner in op.blocks:
                rewrite(inner)
            if not isinstance(op, ir.Dot):
                block.ops.append(op)
                continue
            build.span, result = op.span, op.result
            if op.a.dtype.bits == 8 and op.a.dtype.is_float and not choose_atom(op, target, warps):
                op.a, op.b = build.cast(op.a, ir.f16), build.cast(op.b, ir.f16)
            atom, axis = choose_atom(op, target, warps), len(op.a.shape) - 1
            if atom and (missing := -op.a.shape[axis] % atom.k):
                op.a, op.b = _with_zeros(build, op.a, axis, missing), _with_zeros(build, op.b, axis - 1, missing)
            if result.dtype is ir.f16:
                op.acc = build.cast(op.acc, ir.f32)
                result.op = ir.Cast(build(op), ir.f16, results=(result,), span=op.span)
            block.ops.append(result.op or op)

    rewrite(kernel.body)


def _with_zeros(build: Builder, x: Value, axis: int, count: int) -> Value:
    return build(ir.Concat(x, build.const(0, x.dtype, ir.with_extent(x.shape, axis, count)), axis))


# ---- Layouts


def fragment_layout(shape: ir.Shape, fragment: Fragment, warps: tuple[int, ...]) -> Layout:
    return Layout(shape, tuple(axes_of(shape).index(*step) for step in fragment.lanes), warps)


def accumulator_layout(shape: ir.Shape, atom: MmaAtom | None, lanes: int, warps: int, by_rows: bool) -> Layout:
    """With `by_rows`, warps keep whole rows if they can, so that a result feeds the next dot or a row sum in place."""
    axes = axes_of(shape)
    batch = [bit for axis in range(len(shape) - 2) for bit in axes.bits(axis)]
    if atom is None:
        # Each thread takes up to 4 neighbouring columns, and the threads form a square.
        run = min(2, max(log2(axes.size // (lanes * warps)), 0) // 2)
        rows, columns = axes.bits(-2), axes.bits(-1)[run:]
        order = columns[:3] + rows[:2] + batch + rows[2:3] + columns[3:4] + rows[3:] + columns[4:] + [0] * 12
        return Layout(shape, tuple(order[: log2(lanes)]), tuple(order[log2(lanes) : log2(lanes * warps)]))
    rows, columns = axes.bits(-2)[log2(atom.m) :], axes.bits(-1)[log2(NARROWEST_SPLIT if atom.is_async else atom.n) :]
    chosen = batch[: log2(warps)]
    while len(chosen) < log2(warps):
        if rows and (
            by_rows or atom.is_async or len(rows) + log2(atom.m) >= len(columns) + log2(atom.n) or not columns
        ):
            chosen.append(rows.pop(0))
        else:
            chosen.append(columns.pop() if columns else 0)
    return fragment_layout(shape, atom.acc, tuple(chosen))


def operand_layout(acc: Layout, shape: ir.Shape, fragment: Fragment | None, summed_axis: int) -> Layout:
    """The layout of A (`summed_axis` -1) or B (-2) that goes with an accumulator's."""

    def move(index: int) -> int:
        coordinates = acc.axes.coordinates(index)
        coordinates[summed_axis] = 0
        return axes_of(shape).index(*coordinates)

    layout = acc.mapped(shape, move)
    return layout if fragment is None else fragment_layout(shape, fragment, layout.warps)


# ---- Operands


def place_operands(kernel: ir.Kernel, target: GpuTarget, warps: int) -> None:
    """Turns each dot into an `Mma`. An operand that is not in shared memory yet is stored where it is computed."""
    homes = {value: block for block in _blocks(kernel.body) for value in _defined(block)}
    stores: dict[Value, dict[int, SharedStore]] = {}

    def place(operand: Value, atom: MmaAtom | None, summed_axis: int) -> tuple[Value | None, View]:
        root, chain = _behind_views(operand)
        if isinstance(root.op, SharedLoad):
            view = dataclasses.replace(root.op.view, layout=_through(root.op.view.layout, chain))
            if _readable(view.layout, atom, summed_axis):
                return root.op.slot, view
        natural = root.op.view.layout.inner_axis if isinstance(root.op, SharedLoad) else _contiguous_axis(root)
        for inner_axis in (natural, *range(len(root.shape))):
            layout = panels(root.shape, root.dtype.size, inner_axis)
            if _readable(_through(layout, chain), atom, summed_axis):
                break
        store = SharedStore(root, View(Buffer(layout.size), layout), span=root.op and root.op.span)
        store = stores.setdefault(root, {}).setdefault(inner_axis, store)
        return None, View(store.view.buffer, _through(layout, chain))

    for block in _blocks(kernel.body):
        for at, dot in enumerate(block.ops):
            if not isinstance(dot, ir.Dot):
                continue
            atom = choose_atom(dot, target, warps)
            in_registers = atom is not None and _stays_in_registers(dot.a, atom, homes[dot.a] is block)
            a_slot, a_view = (None, None) if in_registers else place(dot.a, atom, -1)
            b_slot, b_view = place(dot.b, atom, -2)
            a, dtypes = dot.a if in_registers else None, (dot.a.dtype, dot.b.dtype)
            mma = Mma(dot.acc, a, a_slot, b_slot, a_view, b_view, dtypes, atom, results=dot.results, span=dot.span)
            block.ops[at] = dot.result.op = mma
            kernel.remark(dot, "dot", f"{atom or 'multiply-adds'}, A from {'registers' if a else 'shared memory'}")
    for block in _blocks(kernel.body):
        ops: list[ir.Op] = [store for arg in block.args for store in stores.get(arg, {}).values()]
        for op in block.ops:
            ops += [op, *(store for result in op.results for store in stores.get(result, {}).values())]
        block.ops = ops


def _blocks(body: ir.Block) -> list[ir.Block]:
    return [body, *(block for op in body.walk() for block in op.blocks)]


def _defined(block: ir.Block) -> list[Value]:
    return [*block.args, *(result for op in block.ops for result in op.results)]


def _behind_views(value: Value) -> tuple[Value, list[ir.Op]]:
    chain: list[ir.Op] = []
    while isinstance(value.op, ir.Permute) or (
        isinstance(value.op, ir.Reshape) and value.op.keeps_axes and value.op.x.shape
    ):
        chain.insert(0, value.op)
        value = value.op.x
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
    return layout.width >= 32 and (atom.either_major or layout.inner_axis == summed_axis % len(layout.shape))


def _contiguous_axis(value: Value) -> int:
    """The axis along which the threads that compute `value` probably hold neighbours."""
    for _ in range(32):
        if isinstance(value.op, ir.BoxLoad):
            units = [
                axis for axis, s in enumerate(value.op.strides) if s and isinstance(s.op, ir.Const) and s.op.value == 1
            ]
            return units[-1] if units else len(value.shape) - 1
        if isinstance(value.op, SharedLoad):
            return value.op.view.layout.inner_axis
        if not isinstance(value.op, ir.Elementwise):
            break
        value = next((x for x in value.op.operands if not isinstance(x.op, ir.Broadcast | ir.Const)), value)
    return len(value.shape) - 1


def _stays_in_registers(a: Value, atom: MmaAtom, computed_beside: bool) -> bool:
    """A goes through registers if it is computed there just before, or cannot be read from where it lies."""
    root, chain = _behind_views(a)
    if isinstance(root.op, SharedLoad):
        return not _readable(_through(root.op.view.layout, chain), atom, -1)
    if not computed_beside or any(isinstance(op, ir.Permute) for op in chain):
        return False
    pending, seen = [root], {root}
    while pending:
        op = pending.pop().op
        if isinstance(op, ir.Dot | Mma | SharedLoad):
            return True
        if isinstance(op, ir.Elementwise | ir.Reshape | ir.Concat):
            pending += [x for x in op.operands if x not in seen]
            seen.update(op.operands)
    return False
