"""`triton.ops`, which Triton had until 3.0, from Tilewright's kernel library."""

from __future__ import annotations

from typing import Any

from tilewright import kernels

__all__ = ["cross_entropy", "matmul"]


def matmul(
    a: Any,
    b: Any,
    acc_dtype: Any = None,
    input_precision: str | bool | None = None,
    fp8_fast_accum: bool = True,
    output_dtype: Any = None,
) -> Any:
    """The product of two matrices. Sums are always kept in 32 bits or more, whatever `acc_dtype` allows."""
    precision = {True: "tf32", False: "ieee"}.get(input_precision, input_precision)  # type: ignore[arg-type]
    return kernels.matmul(a, b, out_dtype=output_dtype, **({"precision": precision} if precision else {}))


def cross_entropy(logits: Any, indices: Any) -> Any:
    """The loss of each row of `logits`, whose last axis holds the classes."""
    return kernels.cross_entropy(logits, indices, reduction="none")
