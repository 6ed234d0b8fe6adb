"""Chooses the matrix instruction for each dot, and the layouts that go with it."""

from __future__ import annotations

import dataclasses

from tilewright import ir
from tilewright.analysis.axis_info import padded
from tilewright.gpu.ir.ops import Mma, Product, ScaledDot
from tilewright.gpu.layout.algebra import Layout, axes_of, log2
from tilewright.gpu.target import Fragment, GpuTarget, MmaAtom
from tilewright.ir import Builder, Value

NARROWEST_SPLIT = 64  # columns: groups of warps share a tile along N only in whole panels


def choose_atom(dot: ir.Dot, target: GpuTarget, warps: int) -> MmaAtom | None:
    scales = (dot.a_scales.dtype, dot.block) if isinstance(dot, ScaledDot) else None
    for atom in target.atoms:
        if not atom.takes(dot.dtypes, scales) or (atom.tf32 and dot.precision != "tf32"):
            continue
        *batch, m, n = map(padded, dot.acc.shape)
        if not atom.is_async or (not batch and warps >= atom.warps and m >= atom.rows and n >= atom.n):
            return atom
    return None


def reading_along(axis: int, atom: MmaAtom, target: GpuTarget) -> MmaAtom:
    """Among the atoms that differ only in how they spread B, one whose threads hold neighbours along `axis`."""
    kin = [other for other in target.atoms if dataclasses.replace(other, name=atom.name, b=atom.b) == atom]
    return next((other for other in kin if other.b.elements and other.b.elements[0][max(axis, -2)] == 1), atom)


def legalise_dots(kernel: ir.Kernel, target: GpuTarget, warps: int) -> None:
    """Widens the types that no instruction takes, and pads K with zeros to a whole number of instructions."""

    def rewrite(block: ir.Block) -> None:
        build = Builder(block)
        for op in block.take_ops():
            for inner in op.blocks:
                rewrite(inner)
            if type(op) is not ir.Dot:
                block.ops.append(op)
                continue
            build.span, result = op.span, op.result
            if op.a.dtype.bits == 8 and op.a.dtype.is_float and not choose_atom(op, target, warps):
                op.a, op.b = build.cast(op.a, ir.f16), build.cast(op.b, ir.f16)
            atom, axis = choose_atom(op, target, warps), len(op.a.shape) - 1
            if atom:
                depth = op.a.shape[axis] + -op.a.shape[axis] % atom.k
                op.a, op.b = with_zeros(build, op.a, axis, depth), with_zeros(build, op.b, axis - 1, depth)
            if result.dtype is ir.f16:
                op.acc = build.cast(op.acc, ir.f32)
                result.op = ir.Cast(build(op), ir.f16, results=(result,), span=op.span)
            block.ops.append(result.op or op)

    rewrite(kernel.body)


def with_zeros(build: Builder, x: Value, axis: int, extent: int) -> Value:
    """`x`, lengthened to `extent` along `axis`."""
    if extent == x.shape[axis]:
        return x
    return build(ir.Concat(x, build.const(0, x.dtype, ir.with_extent(x.shape, axis, extent - x.shape[axis])), axis))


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
    chosen = [axes.index(row, 0) for row in atom.warp_rows] or batch[: log2(warps)]
    rows = [bit for bit in rows if bit not in chosen]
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


def register_operand_layouts(mma: Product, acc: Layout) -> list[Layout | None]:
    """One for each operand, given the accumulator's. Scalars have none."""
    atom, tiles = mma.atom, [acc] if isinstance(mma, Mma) else []
    if isinstance(mma, Mma) and mma.a and atom:
        tiles.append(operand_layout(acc, mma.a.shape, atom.a, -1))
    if atom and atom.scaling:
        sides = zip(mma.scales, (atom.scaling.a, atom.scaling.b), (-1, -2), strict=True)
        tiles += [_scale_layout(acc, atom, x.shape, fragment, axis) for x, fragment, axis in sides]
    return [tiles.pop(0) if x.shape else None for x in mma.operands]


def _scale_layout(acc: Layout, atom: MmaAtom, shape: ir.Shape, fragment: Fragment, summed_axis: int) -> Layout:
    """Each of the warps that work together on an asynchronous atom wants all scales. Such groups share them out."""
    if not atom.is_async:
        return operand_layout(acc, shape, fragment, summed_axis)
    lanes = fragment_layout(shape, fragment, ()).lanes
    spare = [bit for bit in axes_of(shape).bits(-3 - summed_axis) if bit not in lanes]
    warps = [spare.pop() if spare and at >= log2(atom.warps) else 0 for at in range(len(acc.warps))]
    return Layout(shape, lanes, tuple(warps))
