"""The order in which the threads of one atomic instruction take effect."""

import numpy as np

from .block import Block
from .lanes import Array


def rounds(block: Block, index: Array) -> list[Array]:
    """Splits threads into groups that run one after another, so that no group has an address twice."""
    order = np.arange(len(index))
    if block.launch.random:
        order = np.array(block.launch.random.sample(range(len(index)), len(index)))
    order = order[np.argsort(index[order], kind="stable")]
    ranks = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    return [order[ranks == rank] for rank in range(ranks.max() + 1)]
