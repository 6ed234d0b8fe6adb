"""Runs the last of a loop's chained dots one iteration late, so that the work between them runs beside it.

    for each iteration i:               s = first(0); p = between(s)
        s = first(i)                    for each later iteration i:
        p = between(s)          ->          s = first(i)
        acc = second(p, acc)                acc = second(p, acc)       of the one before: runs beside `between`
                                            p = between(s)
                                        acc = second(p, acc)

Where the products are shallow, warpgroups ping-pong: they take turns at starting them. Left alone they can fall into
step, and then all want the tensor cores at the same time.
"""

from __future__ import annotations

import itertools

from tilewright import ir
from tilewright.analysis.polynomial import OffsetPolynomials
from tilewright.analysis.ranges import Ranges, constant
from tilewright.gpu import registers
from tilewright.gpu.ir.ops import Mma, PingPong, Wait
from tilewright.gpu.ir.storage import Multibuffer
from tilewright.gpu.target import GpuTarget
from tilewright.gpu.transform.pipelining.expansion import peel_and_run_behind

FEWEST_ITERATIONS = 4  # below this, the copy of the body is not worth its compile time
SHALLOW = 128  # multiply-adds for each element between the dots: up to here, the work between them takes as long


def overlap_dots(kernel: ir.Kernel, target: GpuTarget, warps: int, spare_registers: int) -> bool:
    """Tells whether any loop was changed."""
    polynomials, changed = OffsetPolynomials(Ranges(kernel)), False
    for block in kernel.blocks():
        for loop in [op for op in block.ops if isinstance(op, ir.For)]:
            mmas = [op for op in loop.body.ops if isinstance(op, Mma)]
            length = polynomials.difference(loop.stop, loop.start)
            is_short = set(length) <= {()} and length.get((), 0) < FEWEST_ITERATIONS * (constant(loop.step) or 1)
            if len(mmas) < 2:
                continue
            if is_short or not (tail := _tail(loop, mmas)):
                reason = "the loop is short" if is_short else "its last dot cannot move to the next iteration"
                kernel.remark(loop, "overlap", f"dots are not overlapped: {reason}", declined=True)
                continue
            tiles = [tile for mma in mmas for tile in (mma.acc, mma.a) if tile]
            if registers.taken_by(*tiles, threads=warps * target.lanes) > spare_registers:
                kernel.remark(
                    loop, "overlap", "dots are not overlapped: they would not fit in registers", declined=True
                )
                continue
            at = block.ops.index(loop)
            has_rivals = target.async_from_registers and warps > 4  # each warpgroup starts its own products
            turns = [PingPong(begins, span=loop.span) for begins in (True, False) if has_rivals and _ping_pongs(mmas)]
            block.ops[at : at + 1] = peel_and_run_behind(loop, tail, _opening(mmas), turns)
            kernel.remark(loop, "overlap", "the last dot runs beside the next iteration's elementwise work")
            changed = True
    return changed


def _opening(mmas: list[Mma]) -> Mma:
    """The last of the products that an iteration starts with, before any elementwise work."""
    return [mmas[0], *itertools.takewhile(lambda mma: mma.a is None or mma.holds_a, mmas[1:-1])][-1]


def _tail(loop: ir.For, mmas: list[Mma]) -> list[ir.Op] | None:
    """The last dot and the release of its slot, and the wait too if only it reads that. None if they cannot move."""
    body, last = loop.body, mmas[-1]
    multibuffer = last.b_view.buffer
    if not all(mma.is_async for mma in mmas) or (constant(loop.step) or 0) <= 0 or last.a is None or last.holds_a:
        return None
    if not isinstance(multibuffer, Multibuffer) or not multibuffer.in_loop or body.uses().count(last.result) != 1:
        return None
    with_slot = [op for op in body.ops if last.b_slot in (*op.operands, *op.results)]
    if last.result not in body.yields or not isinstance(with_slot[0], Wait) or with_slot[-2:-1] != [last]:
        return None
    sum_so_far = loop.carried[body.yields.index(last.result)]
    early = ir.Block(ops=body.ops[: body.ops.index(_opening(mmas)) + 1])
    nested = [op for outer in body.ops for inner in outer.blocks for op in inner.walk()]
    late = body.ops[body.ops.index(with_slot[-1]) + 1 :]
    if sum_so_far in early.uses():
        return None
    if any(op.effects and not isinstance(op, ir.Store | ir.BoxStore) for op in nested + late):
        return None  # a store to global memory may pass the dot, which reads none
    return with_slot if len(with_slot) == 3 else with_slot[-2:]


def _ping_pongs(mmas: list[Mma]) -> bool:
    first, last = mmas[0], mmas[-1]
    # A barrier within a turn would wait for a warpgroup that is waiting for the turn. Multibuffers need none.
    has_no_barrier = _opening(mmas) is first and all(isinstance(view.buffer, Multibuffer) for view in first.views)
    return has_no_barrier and first.b_view.layout.shape[0] + last.acc.shape[1] <= SHALLOW
