"""NVIDIA's GPUs as the shared passes see them. Fragments are from the PTX manual's chapters on mma and wgmma."""

from __future__ import annotations

import functools
import itertools

from tilewright.errors import UnsupportedError
from tilewright.gpu.target import Fragment, GpuTarget, MmaAtom
from tilewright.ir import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, i8, u8

# Compute capability: (KiB of shared memory for one block, the first PTX version that knows it)
GENERATIONS = {
    70: (96, 63), 75: (64, 65), 80: (163, 70), 86: (99, 71), 87: (163, 74), 89: (99, 81), 90: (227, 80),
    100: (227, 86), 103: (227, 88), 110: (227, 90), 120: (99, 87), 121: (99, 88),
}  # fmt: skip

PTX_TYPES = {f16: "f16", bf16: "bf16", f32: "tf32", f64: "f64", i8: "s8", u8: "u8", f8e4m3: "e4m3", f8e5m2: "e5m2"}
_FP8_PAIRS = list(itertools.product((f8e4m3, f8e5m2), repeat=2))


def _atom(a: DType, b: DType, m: int, k: int, warps: int = 1) -> MmaAtom:
    """A quad of lanes holds four words along K, and the eight quads hold eight rows of A or columns of B."""
    word = max(32 // a.bits, 1)
    in_word = [step for step in (1, 2) if step < word]
    more_k, more_m = [4 * word] * (k > 4 * word), [(8, 0)] * (m > 8)
    quads = (1, 0), (2, 0), (4, 0)
    left = Fragment(
        (*((0, s) for s in in_word), *more_m, *((0, s) for s in more_k)), ((0, word), (0, 2 * word), *quads)
    )
    right = Fragment(tuple((s, 0) for s in in_word + more_k), tuple(step[::-1] for step in left.lanes))
    acc = Fragment(((0, 1), *more_m), ((0, 2), (0, 4), *quads))
    name = f"wgmma.m64k{k}" if warps > 1 else f"mma.m{m}n8k{k}"
    return MmaAtom(f"{name}.{PTX_TYPES[a]}", (a, b), m, 8, k, left, right, acc, warps, a.bits == 16, a is f32)


def capability_of(name: str) -> int:
    number = int(name.removeprefix("sm_"))
    if number not in GENERATIONS:
        known = ", ".join(f"sm_{known}" for known in GENERATIONS)
        raise UnsupportedError(f"there is no NVIDIA target called {name!r}", hint=f"the NVIDIA targets are {known}")
    return number


def architecture(name: str) -> str:
    """What LLVM and ptxas call it. The suffix unlocks the instructions that later generations lack."""
    return f"{name}a" if capability_of(name) >= 90 else name


@functools.cache
def target_named(name: str) -> GpuTarget:
    capability = capability_of(name)
    pairs = [(dtype, dtype) for dtype in (f16, bf16, f32, i8, u8)]
    atoms: list[MmaAtom] = []
    if capability == 90:
        atoms += [_atom(a, b, 16, 256 // a.bits, warps=4) for a, b in pairs + _FP8_PAIRS]
    if capability >= 80:
        atoms += [_atom(a, b, 16, 256 // a.bits) for a, b in pairs + _FP8_PAIRS * (capability >= 89)]
        atoms.append(_atom(f64, f64, 8, 4))
    elif capability == 75:
        atoms += [_atom(f16, f16, 16, 8), _atom(i8, i8, 8, 16), _atom(u8, u8, 8, 16)]
    shared_bytes = GENERATIONS[capability][0] << 10
    return GpuTarget(name, 32, shared_bytes, tuple(atoms), async_copy=capability >= 80, roles=capability >= 90)
