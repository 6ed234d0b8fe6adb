"""The kernels that carry out a plan."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tilewright import ir
from tilewright.autodiff.placement import exchange, programs
from tilewright.autodiff.placement.folding import Fold
from tilewright.autodiff.placement.lookahead import read_items_ahead
from tilewright.autodiff.placement.lowering import lower_accesses
from tilewright.autodiff.placement.orientation import oriented
from tilewright.autodiff.placement.plan import Exchange, Mode, Plan
from tilewright.autodiff.placement.shrinking import split_deep_loops
from tilewright.autodiff.placement.widening import widen
from tilewright.autodiff.transform.ops import Deposit, ShadowAccess, Tally, Worker
from tilewright.autodiff.transform.stages import Reversed
from tilewright.autodiff.transform.transpose import settle_order
from tilewright.autodiff.transform.workspaces import Workspace
from tilewright.ir import Builder, Value
from tilewright.passes import optimize
from tilewright.passes.dead_code import is_observable, prune
from tilewright.passes.rewriter import Rewriter


class Backward(NamedTuple):
    main: ir.Kernel
    has_workers: bool  # if not, it runs on the user's grid
    exchanges: list[ir.Kernel]  # they follow it
    residuals: list[Workspace]


def build_kernels(derived: Reversed, buffer_of: tuple[int | None, ...], plan: Plan, backend: str) -> Backward:
    main, modes = derived.kernel.clone(), dict(plan.modes)
    lower = functools.partial(lower_accesses, buffer_of=buffer_of, reread=derived.reread, dtypes=dict(plan.dtypes))
    for pair in plan.folds:
        rewriter = Rewriter(main)
        guest, host = (next(op for op in rewriter.ops(Deposit) if op.site == site) for site in pair)
        Fold(rewriter, guest, host, plan.steady).apply()
    for each in plan.exchanges:
        for sites in each.parts if each.factor > 1 else ():
            widen(main, {site: axis for site, axis in each.axes if site in sites}, each.factor)
    items = [[exchange.Item(main, sites, plan.steady) for sites in each.parts] for each in plan.exchanges]
    saved = exchange.save_residuals(main, [item for parts in items for item in parts])

    exchanges = []
    for number, (parts, each) in enumerate(zip(items, plan.exchanges, strict=True), 1):
        kernel = exchange.exchanged(main, parts, f"{main.name}_{number}", saved)
        settle_order(kernel, False)
        _explain(kernel, modes)
        if each.factor > 1:
            kernel.remark(parts[0].deposits[0], "derivative", f"each program takes {each.factor} neighbouring boxes")
        lower(
            kernel,
            modes=modes | {site: Mode.STORE if site in each.stores else Mode.ADD for site in each.parts[0]},
            copy_of=functools.partial(_copy_in_exchange, kernel, each),
        )
        exchanges.append(kernel := oriented(kernel))
        split_deep_loops(kernel, backend)
        read_items_ahead(kernel)

    def stays(op: ir.Op) -> bool:
        is_gone = isinstance(op, Tally) or (isinstance(op, Deposit) and modes[op.site] is Mode.EXCHANGED)
        return is_observable(op) and not is_gone

    prune(main.body, stays)
    settle_order(main, plan.is_ordered)
    _explain(main, modes)
    private = {site for site, mode in plan.modes if mode is Mode.PRIVATE}
    if has_workers := bool(private) or any(isinstance(op, Worker) for op in main.walk()):
        programs.deal_out_programs(main)
        optimize(main)
        programs.hold_sums(main, private)
    lower(
        main,
        modes=modes,
        copy_of=lambda build, site: build.cast(build(ir.ProgramId(0)), ir.i64) if site in private else None,
    )
    split_deep_loops(main, backend)
    return Backward(main, has_workers, exchanges, list(saved.values()))


def _copy_in_exchange(kernel: ir.Kernel, plan: Exchange, build: Builder, site: int) -> Value | None:
    return exchange.group_column(build, kernel, len(plan.parts), 0) if site in plan.parts[0] else None


def _explain(kernel: ir.Kernel, modes: dict[int, Mode]) -> None:
    told = {(op.span, modes[op.site]): op for op in kernel.walk() if isinstance(op, ShadowAccess)}
    for (_, mode), op in told.items():
        kernel.remark(op, "derivative", mode.value, declined=mode in (Mode.ATOMIC, Mode.SWAP))
