"""The kernels of the speed comparison on small inputs, for Tilewright or for Triton to compile."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from support.arrays import normal
from support.yardstick import yardstick

from tilewright.simulator import Region
from tilewright.simulator.amd import run_amdgcn

PROCESSORS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")


class Workload(NamedTuple):
    kernel: str
    grid: tuple
    arguments: tuple
    constants: dict
    output: np.ndarray
    expected: Callable
    tolerance: float

    def error(self):
        expected = self.expected()
        return np.abs(self.output - expected).max() / np.abs(expected).max()

    def launch(self, target, **options):
        kernel = getattr(yardstick(), self.kernel)
        return kernel[self.grid](*self.arguments, **self.constants, **options, target=target)

    def parameters(self):
        """The number 1 is compiled in."""
        passed = [x for x in self.arguments if type(x) is not int or x != 1]
        types = {np.ndarray: lambda x: np.uint64(x.ctypes.data), int: np.int32, float: np.float32}
        return [types[type(x)](x).tobytes() for x in passed]

    def simulate(self, assembly, threads, shared_bytes, more=(), seed=0):
        """Gives the error."""
        self.output[...] = 0
        arrays = [(f"argument {at}", x) for at, x in enumerate(self.arguments) if isinstance(x, np.ndarray)]
        regions = [Region(name, x.ctypes.data, x.nbytes) for name, x in arrays]
        shape = self.grid, threads, shared_bytes
        run_amdgcn(assembly, *shape, [*self.parameters(), *more], regions, seed=seed, global_races=True)
        return self.error()


def matmul(shape=(136, 144, 80), tile=(128, 128, 32), dtype=np.float16, result=np.float32, transposed=False):
    m, n, k = shape
    a, b = ((4 * normal(extents, float, seed=at)).astype(dtype) for at, extents in enumerate([(m, k), (n, k)]))
    b, c = b.T if transposed else b.T.copy(), np.zeros((m, n), result)
    arguments = a, b, c, m, n, k, k, 1, *((1, k) if transposed else (n, 1)), n, 1
    grid, constants = (-(-m // tile[0]) * -(-n // tile[1]),), dict(zip(("TM", "TN", "TK"), tile, strict=True))
    tolerance = 1e-3 if result is np.float16 else 1e-6
    return Workload("matmul", grid, arguments, constants, c, lambda: a.astype(float) @ b.astype(float), tolerance)


def attention(length=256, head=64, tile=(128, 64)):
    q, k, v, out = (normal((length, head), np.float16, seed) for seed in range(4))

    def expected():
        weights = np.tril(np.exp(q.astype(float) @ k.astype(float).T / math.sqrt(head)))
        return weights / weights.sum(axis=1, keepdims=True) @ v

    arguments = q, k, v, out, length, math.log2(math.e) / math.sqrt(head)
    constants = {"D": head, "CAUSAL": True, "TM": tile[0], "TN": tile[1]}
    return Workload("attention", (length // tile[0], 1), arguments, constants, out, expected, 1e-3)


def softmax(columns=781):
    x, out = normal((3, columns)), np.zeros((3, columns), np.float32)

    def expected():
        return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)

    return Workload("softmax", (3,), (x, out, columns), {"BLOCK": 1024}, out, expected, 1e-6)
