"""Special registers that keep one value for as long as a block runs."""

import math
from collections.abc import Callable

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array

WARP_SIZE = 32
MULTIPROCESSORS = 132  # as on an H100
DYNAMIC_SHARED_BYTES = "bytes of dynamic shared memory"  # a key of Launch.constants

Special = Callable[[Block], Array | int]


def _lane(block: Block) -> Array:
    return block.space.thread_ids % WARP_SIZE


def _lanes_below(limit: Array) -> Array:
    return np.left_shift(1, limit) - 1


def _along(axis: int) -> dict[str, Special]:
    return {
        "tid": lambda block: 0 if axis else block.space.thread_ids,
        "ntid": lambda block: 1 if axis else block.space.threads,
        "ctaid": lambda block: block.index[axis],
        "nctaid": lambda block: block.launch.grid[axis],
        "clusterid": lambda block: block.cluster.index[axis],
        "nclusterid": lambda block: block.launch.grid[axis] // block.launch.cluster_shape[axis],
        "cluster_ctaid": lambda block: block.index[axis] % block.launch.cluster_shape[axis],
        "cluster_nctaid": lambda block: block.launch.cluster_shape[axis],
    }


SPECIAL_REGISTERS: dict[str, Special] = {
    **{f"%{name}.{letter}": value for axis, letter in enumerate("xyz") for name, value in _along(axis).items()},
    "WARP_SZ": lambda block: WARP_SIZE,
    "%laneid": _lane,
    "%warpid": lambda block: block.space.thread_ids // WARP_SIZE,
    "%nwarpid": lambda block: 64,
    "%smid": lambda block: (block.index[0] + block.index[1] * block.launch.grid[0]) % MULTIPROCESSORS,
    "%nsmid": lambda block: MULTIPROCESSORS,
    "%gridid": lambda block: 1,
    "%cluster_ctarank": lambda block: block.rank,
    "%cluster_nctarank": lambda block: math.prod(block.launch.cluster_shape),
    "%is_explicit_cluster": lambda block: math.prod(block.launch.cluster_shape) > 1,
    "%dynamic_smem_size": lambda block: block.launch.constants[DYNAMIC_SHARED_BYTES],
    "%total_smem_size": lambda block: block.launch.shared_window[1] - block.launch.shared_window[0],
    "%lanemask_eq": lambda block: np.left_shift(1, _lane(block)),
    "%lanemask_lt": lambda block: _lanes_below(_lane(block)),
    "%lanemask_le": lambda block: _lanes_below(_lane(block) + 1),
    "%lanemask_ge": lambda block: 0xFFFFFFFF - _lanes_below(_lane(block)),
    "%lanemask_gt": lambda block: 0xFFFFFFFF - _lanes_below(_lane(block) + 1),
}

#: These change as time passes, and can only be read by `mov`.
CLOCK_REGISTERS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
