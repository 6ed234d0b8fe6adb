"""Makes a product in two halves where it is scaled and added to a sum, and the registers cannot hold both whole.

    p = a @ b                           p = a @ b[:, :128];  left = total[:, :128] + p * scale[:, :128]
    total += p * scale          ->      p = a @ b[:, 128:];  right = total[:, 128:] + p * scale[:, 128:]

A 128x256 tile on eight warps then takes 192 registers and not 256. It fetches a quarter less for each multiply-add than
a 128x128 tile, which is bound by the L2 cache. Each half is some of every thread's registers, so nothing moves.
"""

from __future__ import annotations

import dataclasses

from tilewright import ir
from tilewright.analysis.axis_info import padded
from tilewright.analysis.ranges import constant
from tilewright.gpu import registers
from tilewright.gpu.ir.ops import Mma, Pin, SharedStore
from tilewright.ir import Builder, Value
from tilewright.passes.rewriter import Rewriter

ROWS_OF_A_WARP = 16


def halve_scaled_products(kernel: ir.Kernel, warps: int, lanes: int, spare_registers: int) -> None:
    rewriter = Rewriter(kernel)
    for mma in rewriter.ops(Mma):
        (m, n), held = mma.acc.shape[-2:], registers.taken_by(mma.acc, threads=warps * lanes)
        is_tight = 3 * held // 2 <= spare_registers < 2 * held
        has_whole_rows = (m, n) == (padded(m), padded(n)) and m >= ROWS_OF_A_WARP * warps
        if not (mma.is_async and constant(mma.acc) == 0 and is_tight and (steps := _steps_to_sum(rewriter, mma))):
            continue
        if not mma.a_view or not has_whole_rows:
            reason = "its extents are odd, or its warps share rows" if mma.a_view else "A is in registers"
            kernel.remark(mma, "dot", f"not made in two halves: {reason}", declined=True)
            continue
        axis = int(m < 2 * ROWS_OF_A_WARP * warps)
        with rewriter.replacing(steps[-1]) as build:
            first = _half(build, mma, steps, axis, 0)
            build.emit(Pin())  # or the second product starts early, in registers of its own
            second = _half(build, mma, steps, axis, mma.acc.shape[axis] // 2)
            rewriter.replace_uses(steps[-1].result, build(ir.Concat(first, second, axis)))
        kernel.remark(mma, "dot", "in two halves, each added to the sum before the next starts")
        for op in reversed([mma, *steps[:-1]]):
            rewriter.erase(op)


def _steps_to_sum(rewriter: Rewriter, mma: Mma) -> list[ir.Op]:
    """The arithmetic that alone leads from the product to what its loop carries."""
    block, value = rewriter.block_of(mma), mma.result
    steps: list[ir.Op] = []
    while isinstance(rewriter.owner_of(block), ir.For | ir.While):
        match rewriter.users(value):
            case [ir.Binary() | ir.Cast() | ir.Fma() as step] if rewriter.block_of(step) is block:
                steps.append(step)
                value = step.result
            case [user] if user is block:
                passed = block.ops[block.ops.index(mma) + 1 : block.ops.index(steps[-1])] if steps else []
                is_clear = not any(op.blocks or isinstance(op, SharedStore | Mma) for op in passed)
                return steps if is_clear else []
            case _:
                break
    return []


def _half(build: Builder, mma: Mma, steps: list[ir.Op], axis: int, start: int) -> Value:
    length = mma.acc.shape[axis] // 2
    zeros = build.const(0, mma.acc.dtype, ir.with_extent(mma.acc.shape, axis, length))
    first_m, first_n = (0, start) if axis else (start, 0)
    halves = {mma.result: build(dataclasses.replace(mma, acc=zeros, first_m=first_m, first_n=first_n))}

    def half_of(x: Value) -> Value:
        if x not in halves:
            is_step = x.op in steps or (isinstance(x.op, ir.Binary) and x.op.fn == "mul")  # of two scales
            whole = x.op.clone({y: half_of(y) for y in x.op.operands}) if x.op and is_step else None
            halves[x] = build(whole or ir.Slice(x, axis, start, length, 1))
        return halves[x]

    return half_of(steps[-1].result)
