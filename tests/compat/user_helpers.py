"""A second module of a user's, whose names are also names in the first."""

import triton
import triton.language as tl

STEP = tl.constexpr(100)


@triton.jit
def stepped(x):
    return x + STEP
