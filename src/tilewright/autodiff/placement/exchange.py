"""Exchanges the grid and the loops, so that one program adds up all that goes into a box of a gradient.

In a matmul, each program (m, n) deposits in box (m, k) of A's gradient, in each iteration k. The survey has listed
those *items* by box, so a new kernel can be

    for item in items[box]:
        total += (what program item.id deposits in iteration item.k)
    store box, total

That needs an iteration which can be run alone. What it uses from outside the loops is computed again if it is only
indices and loads. The rest are *residuals*, which the main kernel saves for each program: in attention, the final
maxima and the cotangents of the sums.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.autodiff.placement.orientation import is_better_transposed, transposer
from tilewright.autodiff.placement.programs import place_in_grid
from tilewright.autodiff.transform import workspaces
from tilewright.autodiff.transform.loops import between, values_inside, without_writes
from tilewright.autodiff.transform.ops import Deposit, Take
from tilewright.autodiff.transform.workspaces import HISTORY, PROGRAMS, Workspace, parameter
from tilewright.ir import Block, Builder, Op, Value
from tilewright.passes.rewriter import Rewriter

ITEMS, GROUPS = "exchange.items.", "exchange.groups"  # the two kinds of `grouping.Table`; a part's number follows
_VIEWS = ir.Broadcast | ir.Reshape | ir.Permute

Saved = dict[Value, Workspace]


def is_repeatable(rewriter: Rewriter, op: Op, steady: Container[int]) -> bool:
    """Would it give the same later? `steady` are the sites of the `Take`s whose shadows do not change."""
    for inner in Block(ops=[op]).walk():
        if isinstance(inner, Take) and inner.site not in steady:
            return False
        arrays = rewriter.aliasing.origin(inner) or () if isinstance(inner, ir.Load) else ()
        if any(rewriter.kernel.params[at].name.startswith(HISTORY) for at in arrays):
            return False
    return True


class Item:
    """What one run of some deposits, all in one block, needs. Branches around them are known to have been taken."""

    def __init__(self, kernel: ir.Kernel, sites: Sequence[int], steady: Container[int]) -> None:
        self._kernel, self.rewriter, self._steady = kernel, Rewriter(kernel), steady
        by_site = {op.site: op for op in self.rewriter.ops(Deposit)}
        self.deposits = [by_site[site] for site in sites]
        self.block = self.rewriter.block_of(self.deposits[0])
        self.loops = [op for op in self.rewriter.around(self.deposits[0]) if isinstance(op, ir.For)]
        self._in_loops = values_inside(self.loops[0]) if self.loops else set()
        self._innermost = values_inside(self.loops[-1]) if self.loops else set()
        self._cheap: dict[Value, bool] = {}
        self.ops: set[Op] = set()
        self.residuals: list[Value] = []
        self.is_possible = self._collect([x for op in self.deposits for x in op.operands])

    def _inputs(self, op: Op) -> list[Value]:
        inside = values_inside(op)
        return [*op.operands, *(x for block in op.blocks for x in block.uses() if x not in inside)]

    def _is_cheap(self, value: Value) -> bool:
        """Of a value from outside the loops."""
        if value not in self._cheap and (op := value.op):
            is_light = isinstance(op, _VIEWS | ir.Cast | ir.Const | ir.Load | Take)
            is_light |= not op.blocks and not (value.element.is_float and value.shape)
            self._cheap[value] = (
                is_light and is_repeatable(self.rewriter, op, self._steady) and all(map(self._is_cheap, op.operands))
            )
        return self._cheap.get(value, True)

    def _collect(self, pending: list[Value]) -> bool:
        seen = {*self._kernel.params, *(loop.index for loop in self.loops)}
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if (op := value.op) is None:  # it is carried from other iterations
                return False
            if value in self._in_loops:
                has_loop = any(isinstance(inner, ir.For) for inner in Block(ops=[op]).walk())
                if not is_repeatable(self.rewriter, op, self._steady) or (has_loop and value not in self._innermost):
                    return False
            elif not self._is_cheap(value) and not _is_better_repeated(op) and not value.element.is_pointer:
                self.residuals.append(value)
                continue
            elif op.blocks:
                return False
            self.ops.add(op)
            pending += self._inputs(op)
        return True

    def emit(self, build: Builder, kernel: ir.Kernel, table: str, row: Value, saved: Saved) -> dict[Value, Value]:
        """Computes the item in that `row` of the `table` into `kernel`, and gives what each value has become."""
        start = build.binary("mul", row, 3 + len(self.loops))
        columns = [_load(build, kernel, table, build.binary("add", start, at)) for at in range(3 + len(self.loops))]
        mapping = dict(zip(self._kernel.params, kernel.params, strict=False))
        for loop, index in zip(self.loops, columns[3:], strict=True):
            index = between(build, build.cast(index, loop.index.dtype), self.rewriter.ranges.of(loop.index))
            divisor = self.rewriter.axis_info.of(loop.index)[0].divisor
            mapping[loop.index] = build(ir.Hint(index, "multiple_of", (divisor,)))
        with build.inside(Block()) as block:
            for value in self.residuals:
                pointers = workspaces.pointers(build, kernel, saved[value], [workspaces.program_number(build)])
                mapping[value] = build(ir.Load(pointers))
            block.ops += [without_writes(op, mapping) for op in self._kernel.walk() if op in self.ops]
            block.yields = list(mapping.values())
        place_in_grid(build, kernel, block, columns[:3])
        return dict(zip(mapping, block.yields, strict=True))

    def rereads(self, deposit: Deposit) -> list[ir.Load]:
        """The loads of the very box that gets the gradient, which are the same for all the items of a group."""
        loads = [op for op in self._kernel.walk() if op in self.ops and isinstance(op, ir.Load)]
        return [op for op in loads if (op.pointer, op.mask) == (deposit.pointer, deposit.mask) and _is_fixed(op.other)]


def _is_fixed(other: Value | None) -> bool:
    return other is None or isinstance(other.op, ir.Const)


def _is_better_repeated(op: Op) -> bool:
    """Is its operand the better one to save? Booleans cannot be fetched ahead, as numbers can."""
    if isinstance(op, ir.Compare):
        return isinstance(op.b.op, ir.Const) and len(op.a.shape) == 1
    return isinstance(op, _VIEWS) or (isinstance(op, ir.Cast) and op.to.bits > op.x.dtype.bits)


def _load(build: Builder, kernel: ir.Kernel, name: str, index: Value) -> Value:
    return build(ir.Load(build(ir.AddPtr(parameter(kernel, name, ir.Pointer(ir.i64)), index))))


def group_column(build: Builder, kernel: ir.Kernel, parts: int, column: int) -> Value:
    row = build.binary("mul", build.cast(build(ir.ProgramId(0)), ir.i64), 1 + 2 * parts)
    return _load(build, kernel, GROUPS, build.binary("add", row, column))


def _reload(build: Builder, load: ir.Load, pointer: Value, mask: Value | None) -> Value:
    fill = constant(load.other)
    other = build.like(load.result, fill) if mask and fill is not None else None
    return build(ir.Load(pointer, mask, other, span=load.span))


def exchanged(main: ir.Kernel, parts: Sequence[Item], name: str, saved: Saved) -> ir.Kernel:
    """The first part says where the sums go."""
    params, host = [param.twin() for param in main.params], parts[0]
    kernel = ir.Kernel(name, Block(params), list(main.facts), main.span, limits=main.limits)
    build = Builder(kernel.body, host.deposits[0].span)
    ends = [group_column(build, kernel, len(parts), 1 + at) for at in range(2 * len(parts))]
    common = host.emit(build, kernel, f"{ITEMS}0", ends[0], saved)
    boxes = [(common[op.pointer], op.mask and common[op.mask]) for op in host.deposits]
    turned = [is_better_transposed(op.value) for op in host.deposits]

    def in_sums_order(tiles: Iterable[Value], transposed: Callable[[Value], Value]) -> list[Value]:
        return [transposed(x) if is_turned else x for x, is_turned in zip(tiles, turned, strict=True)]

    totals = in_sums_order([build.like(op.value, 0) for op in host.deposits], transposer(build))
    fixed: dict[Value, Value] = {}
    for number, item in enumerate(parts):
        first, last = ends[2 * number :][:2]
        pairs = zip(item.deposits, boxes, strict=True)
        held = {load.result: _reload(build, load, *box) for op, box in pairs for load in item.rereads(op)}
        with build.inside(Block([first.twin(), *(total.twin() for total in totals)])) as body:
            own = item.emit(build, kernel, f"{ITEMS}{number}", body.args[0], saved)
            terms = in_sums_order([own[op.value] for op in item.deposits], transposer(build))
            body.yields = [build.binary("add", *pair) for pair in zip(body.args[1:], terms, strict=True)]
        totals = list(build.emit(ir.For(first, last, build.like(first, 1), tuple(totals), body)).results)
        fixed |= {own[old]: new for old, new in held.items()}
    for op, box, total in zip(host.deposits, boxes, in_sums_order(totals, transposer(build)), strict=True):
        build.emit(Deposit(*box, op.site, total, span=op.span))
    rewriter = Rewriter(kernel)
    for old, new in fixed.items():
        rewriter.replace_uses(old, new)
    return kernel


def save_residuals(main: ir.Kernel, items: Sequence[Item]) -> Saved:
    residuals = dict.fromkeys(value for item in items for value in item.residuals)
    saved = {value: Workspace(f"residual.{at}", value.type, (PROGRAMS,)) for at, value in enumerate(residuals)}
    rewriter = Rewriter(main)
    for value, workspace in saved.items():
        assert value.op is not None
        with rewriter.after(value.op) as build:
            build.emit(ir.Store(workspaces.pointers(build, main, workspace, [workspaces.program_number(build)]), value))
    return saved
