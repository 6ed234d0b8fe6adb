"""Stores a tile of [1, rows, columns], as descriptors of three axes do, as the matrix that it is."""

from __future__ import annotations

import dataclasses

from tilewright import ir
from tilewright.passes.rewriter import Rewriter


def flatten_stored_matrices(kernel: ir.Kernel) -> None:
    rewriter = Rewriter(kernel)
    for store in rewriter.ops(ir.BoxStore):
        units = range(len(store.shape) - 2)
        if not units or store.pointer.shape or store.mask or any(store.shape[axis] > 1 for axis in units):
            continue
        with rewriter.replacing(store) as build:
            rows = store.upper[-2]
            for axis in units:
                for fn, bound in ("le", store.lower[axis]), ("gt", store.upper[axis]):
                    if bound:
                        rows = build.select(
                            build.compare(fn, bound, 0), rows or build.const(store.shape[-2], ir.i32), 0
                        )
            shape, strides, lower = store.shape[-2:], store.strides[-2:], store.lower[-2:]
            matrix = dataclasses.replace(
                store, shape=shape, strides=strides, lower=lower, upper=(rows, store.upper[-1])
            )
            matrix.value = build.reshape(store.value, shape)
            build.emit(matrix)
