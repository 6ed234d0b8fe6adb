"""Cuts a product along K where its A is unpacked in registers, so that unpacking runs beside the tensor cores.

    a = unpack(w)                       a0 = unpack(w[:, :32]);  acc += a0 @ x[:32]
    acc += a @ x            ->          a1 = unpack(w[:, 32:]);  acc += a1 @ x[32:]      a1 is made while a0 is in use

Only the product is cut here. Each slice of A is some of a thread's registers, and the assembler computes those last.
"""

from __future__ import annotations

import dataclasses

from tilewright import ir
from tilewright.analysis.axis_info import padded
from tilewright.gpu import registers
from tilewright.gpu.ir.ops import Mma
from tilewright.passes.rewriter import Rewriter


def slice_unpacked_products(kernel: ir.Kernel, threads: int) -> None:
    rewriter = Rewriter(kernel)
    in_blocks = [[op for op in block.ops if isinstance(op, Mma)] for block in kernel.blocks()]
    for mma in (products[0] for products in in_blocks if len(products) == 1):
        if not (mma.is_async and mma.a and rewriter.loops_around(mma)) or mma.holds_a or mma.scales:
            continue
        assert mma.atom is not None
        depth, held = mma.a.shape[1], registers.taken_by(mma.a, threads=padded(threads))
        step = max(depth * registers.FOR_SLICE_OF_A // max(held, 1), mma.atom.k)
        if step >= depth:
            continue
        if mma.a.shape != tuple(map(padded, mma.a.shape)):
            kernel.remark(mma, "dot", "not sliced along K: A's extents are not powers of two", declined=True)
            continue
        with rewriter.replacing(mma) as build:
            total = mma.acc
            for start in range(0, depth, step):
                a = build(ir.Slice(mma.a, 1, start, step, 1))
                total = build(dataclasses.replace(mma, acc=total, a=a, first_k=start))
            rewriter.replace_uses(mma.result, total)
        kernel.remark(mma, "dot", f"in {depth // step} slices along K, each unpacked while the last is multiplied")
