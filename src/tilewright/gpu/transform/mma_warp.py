"""Hands Blackwell's products to a warp of their own, so that one tile's epilogue runs beside the next one's products.

That warp is a third role. It drains the producer's multibuffers, and fills one in tensor memory for each sum:

    consumers, before                     MMA warp                                    consumers, after

                                          slot = acquire #sums
    sum = for (...) carrying acc = 0:     for (...) carrying started = false:         started = for (...): yield true
        tiles = wait #tiles                   tiles = wait #tiles
        yield mma acc, tiles                  tensor_mma tiles -> slot, started       slot = wait #sums
                                              release tiles; yield true               sum = tensor_load slot
                                          commit slot                                 release slot
    store epilogue(sum)                                                               store epilogue(started ? sum : 0)

The MMA warp never waits for a product. Its releases and commits take effect when those before them have finished.
Each role runs a part of one program, in that program's order, so none can wait for what comes later.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright import ir
from tilewright.analysis.ranges import constant
from tilewright.gpu.ir.ops import (
    Acquire,
    Commit,
    Mma,
    TensorLoad,
    TensorMma,
    Wait,
    is_async_product,
    views_of,
)
from tilewright.gpu.ir.plan import Columns, is_scalar
from tilewright.gpu.ir.storage import TENSOR_COLUMNS, Area, Buffer, Multibuffer
from tilewright.gpu.transform.specialization import bracket_slots, copy_of, cut_down
from tilewright.ir import Value
from tilewright.passes.dead_code import is_observable, live_ops, prune
from tilewright.passes.rewriter import Rewriter


class _Sum(NamedTuple):
    """It starts at zero, and until its end nothing looks at it but the next product, or a loop that carries it."""

    zero: Value
    links: list[Value]  # the results of those products and loops, in the order in which they start

    @property
    def products(self) -> list[Mma]:
        return [link.op for link in self.links if isinstance(link.op, Mma)]


def hand_to_mma_warp(kernel: ir.Kernel, producer: ir.Kernel) -> ir.Kernel | None:
    """Gives the new role, which takes all products or none."""
    rewriter = Rewriter(kernel)
    sums = _find_sums(rewriter)
    if obstacle := _obstacle(rewriter, sums, producer):
        kernel.remark(None, "mma_warp", f"the consumers issue their own products: {obstacle}", declined=True)
        return None
    for each in sums:
        _move_to_tensor_memory(rewriter, each)
    mma_warp = copy_of(kernel, {})
    prune(kernel.body, lambda op: is_observable(op) and not _is_mma_warps(op))

    # A role takes every slot of a multibuffer, or none. The consumers also drain those that nobody reads.
    for_products = _buffers_read(mma_warp, TensorMma)
    only_for_products = for_products - _buffers_read(kernel, ir.Op)
    prune(
        kernel.body, lambda op: op.multibuffer not in only_for_products if isinstance(op, Wait) else is_observable(op)
    )
    cut_down(mma_warp, lambda op: op.multibuffer in for_products if isinstance(op, Wait) else _is_mma_warps(op))
    bracket_slots(mma_warp.body)
    kernel.remark(None, "mma_warp", "a warp of its own issues the products, beside the consumers' work")
    return mma_warp


def place_sums(mma_warp: ir.Kernel, room: int) -> Columns:
    """With two slots, products go on while the consumers read. Areas share no columns, since the warp runs ahead."""
    areas = dict.fromkeys(op.sums for op in mma_warp.walk() if isinstance(op, TensorMma))
    depth = 2 if 2 * sum(area.columns for area in areas) <= room else 1
    end = 0
    for area in areas:
        assert area.multibuffer is not None
        area.first, area.multibuffer.depth = end, depth
        end += depth * area.columns
    return Columns(end)


def _is_mma_warps(op: ir.Op) -> bool:
    return isinstance(op, Acquire | TensorMma | Commit)


def _buffers_read(kernel: ir.Kernel, kind: type[ir.Op]) -> set[Buffer]:
    return {view.buffer for op in kernel.walk() if isinstance(op, kind) for view in views_of(op)}


# ---- Finding the sums


def _find_sums(rewriter: Rewriter) -> list[_Sum]:
    found = []
    for op in rewriter.ops(Mma | ir.For):
        starts = op.inits if isinstance(op, ir.For) else (op.acc,)
        for start, result in zip(starts, op.results, strict=True):
            if constant(start) == 0 and (links := _links_within(rewriter, result)):
                found.append(_Sum(start, links + _links_after(rewriter, result, rewriter.block_of(op))))
    return found


def _links_within(rewriter: Rewriter, result: Value) -> list[Value]:
    """`result` and the links that lead to it, if its op only adds products to a sum."""
    op = result.op
    if not isinstance(op, ir.For):
        return [result] if op and is_async_product(op) else []
    at = op.results.index(result)
    inner, last = _links_after(rewriter, op.carried[at], op.body), op.body.yields[at]
    is_closed = inner and _end(inner) is last and len(rewriter.users(last)) == 1
    return [result, *inner] if is_closed else []


def _links_after(rewriter: Rewriter, value: Value, block: ir.Block) -> list[Value]:
    users = rewriter.users(value)
    if len(users) != 1 or not isinstance(user := users[0], Mma | ir.For) or rewriter.block_of(user) is not block:
        return []
    starts = user.inits if isinstance(user, ir.For) else (user.acc,)
    links = _links_within(rewriter, user.results[starts.index(value)]) if value in starts else []
    return links and links + _links_after(rewriter, links[0], block)


def _end(links: list[Value]) -> Value:
    """The last link that lies in no other's loop."""
    inside = {op for link in links if isinstance(link.op, ir.For) for op in link.op.body.walk()}
    return next(link for link in reversed(links) if link.op not in inside)


def _obstacle(rewriter: Rewriter, sums: list[_Sum], producer: ir.Kernel) -> str | None:
    products = list(filter(is_async_product, rewriter.ops(Mma)))
    if not is_scalar(producer):
        return "all of the producer's warps are busy"
    if any(mma.a or mma.scales or not all(isinstance(x.buffer, Multibuffer) for x in mma.views) for mma in products):
        return "an operand passes through their registers"
    if {mma for each in sums for mma in each.products} != set(products):
        return "a sum starts in their registers"
    if any(len({mma.atom for mma in each.products}) > 1 for each in sums):
        return "products of different types add to one sum"
    fetching = live_ops(rewriter.kernel.body, rewriter.ops(Wait))  # what the producer also runs, and so is safe early
    if not all(fetching.issuperset(rewriter.around(mma)) for mma in products):
        return "a product lies in a loop or a branch that fetches nothing"
    if sum(_area_of(each).columns for each in sums) > TENSOR_COLUMNS:
        return "their sums must take turns at the columns of tensor memory"
    return None


# ---- Rewriting them


def _area_of(each: _Sum) -> Area:
    mma = each.products[0]
    assert mma.atom is not None
    return Area(mma.acc.type, mma.atom, multibuffer=Multibuffer(0, alignment=1))


def _move_to_tensor_memory(rewriter: Rewriter, each: _Sum) -> None:
    """Writes both roles' ops. Each link stops being a tile, and tells instead whether anything has been added yet."""
    area, first, end = _area_of(each), each.links[0].op, _end(each.links)
    assert area.multibuffer and isinstance(first, Mma | ir.For)
    with rewriter.before(first) as build:
        slot = build(Acquire(area.multibuffer, 0))
        no, yes = build.const(0, ir.i1), build.const(1, ir.i1)
    with rewriter.changing(first):
        if isinstance(first, ir.For):
            first.inits = _with(first.inits, first.results.index(each.links[0]), no)
        else:
            first.acc = no
    for link in each.links:
        op = link.op
        assert isinstance(op, Mma | ir.For)
        with rewriter.after(op) as build:
            if isinstance(op, Mma):
                assert op.a_view and op.atom
                build.emit(TensorMma(op.a_slot, op.b_slot, op.a_view, op.b_view, area, op.acc, op.atom, (), slot))
            replacement = started = yes if isinstance(op, Mma) else _carry_flag(op, link)
            if link is end:
                build.emit(Commit(slot, area.multibuffer))
                total = build(TensorLoad(area, build(Wait(area.multibuffer))))
                replacement = total if started is yes else build.select(started, total, each.zero)
        rewriter.replace_uses(link, replacement)
        if isinstance(op, Mma):
            rewriter.erase(op)


def _carry_flag(loop: ir.For, result: Value) -> Value:
    at, flag = loop.results.index(result), Value(ir.Type(ir.i1), loop)
    loop.carried[at].type = flag.type
    loop.results = _with(loop.results, at, flag)
    return flag


def _with(values: tuple[Value, ...], at: int, value: Value) -> tuple[Value, ...]:
    return (*values[:at], value, *values[at + 1 :])
