"""NVIDIA's GPUs as the shared passes see them. Fragments are from the PTX manual's chapters on mma and wgmma."""

from __future__ import annotations

import dataclasses
import functools
import itertools

from tilewright.errors import UnsupportedError
from tilewright.gpu.costs import Costs
from tilewright.gpu.target import Fragment, GpuTarget, MmaAtom, Scaling, Steps
from tilewright.ir import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, i8, u8
from tilewright.targets.nvidia.generations import FIRST_EXCLUSIVE, GENERATIONS

PTX_TYPES = {f16: "f16", bf16: "bf16", f32: "tf32", f64: "f64", i8: "s8", u8: "u8", f8e4m3: "e4m3", f8e5m2: "e5m2"}
_PRODUCT_BARRIER_BYTES = 2048  # tcgen05's mbarriers take an aligned KiB in each of two resident blocks
_FP8_PAIRS = list(itertools.product((f8e4m3, f8e5m2), repeat=2))

# The operands of block-scaled instructions, the type of their scales, and the elements that share one.
_MXFP8 = [(a, b, u8, 32) for a, b in _FP8_PAIRS]
_FP4 = [(u8, u8, u8, 32), (u8, u8, f8e4m3, 16)]
_MIXED = [(*pair, u8, 32) for fp8 in (f8e4m3, f8e5m2) for pair in ((fp8, u8), (u8, fp8))]
_SCALED_KINDS = {1: "mxf8f6f4", 2: "mxf4", 4: "mxf4nvf4"}  # by the scales that a row has in one instruction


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


def _volta_atom(b_layout: str) -> MmaAtom:
    """m8n8k4 makes four products, each in two quads. Bits 2 and 3 of the lane put them side by side as one of 16x16."""
    left = Fragment(((0, 1), (0, 2)), ((1, 0), (2, 0), (8, 0), (0, 0), (4, 0)))
    along_k, along_n = ((1, 0), (2, 0)), ((0, 1), (0, 2))
    held, in_quad = (along_k, along_n) if b_layout == "col" else (along_n, along_k)
    right = Fragment(held, (*in_quad, (0, 0), (0, 8), (0, 4)))
    acc = Fragment(((0, 1), (2, 0), (0, 4)), ((1, 0), (0, 2), (8, 0), (0, 8), (4, 0)))
    return MmaAtom(f"mma.m8n8k4.{b_layout}.f16", (f16, f16), 16, 16, 4, left, right, acc)


def _with_scales(atom: MmaAtom, dtype: DType, block: int, a_lanes: Steps, b_lanes: Steps) -> MmaAtom:
    count = atom.k * (2 if atom.dtypes == (u8, u8) else 1) // block
    scaling = Scaling(dtype, block, count, Fragment((), a_lanes), Fragment((), b_lanes))
    unit = f"tcgen05.m{atom.rows}" if atom.is_async else f"mma.m{atom.m}n{atom.n}"
    return dataclasses.replace(atom, name=f"{unit}k{count * block}.{_SCALED_KINDS[count]}", scaling=scaling)


def _scaled_mma(a: DType, b: DType, dtype: DType, block: int) -> MmaAtom:
    """The first two lanes of a quad supply the scales of its two rows of A, and the first those of its column of B."""
    rows, columns = ((8, 0), (0, 0), (1, 0), (2, 0), (4, 0)), ((0, 0), (0, 0), (0, 1), (0, 2), (0, 4))
    return _with_scales(_atom(a, b, 16, 32), dtype, block, rows, columns)


def _tcgen05(a: DType, b: DType, rows: int) -> MmaAtom:
    """A warp reaches only its own 32 lanes of tensor memory."""
    atom = _atom(a, b, 16, 256 // a.bits, warps=4)
    name = f"tcgen05.m{rows}k{atom.k}.{PTX_TYPES[a]}"
    return dataclasses.replace(atom, name=name, n=16, either_major=a is not f32, warp_rows=(rows // 4, rows // 2))


def _scaled_tcgen05(a: DType, b: DType, dtype: DType, block: int) -> MmaAtom:
    """A lane supplies the scales of every 32nd row of A or column of B."""
    steps = (1, 2, 4, 8, 16)
    return _with_scales(_tcgen05(a, b, 128), dtype, block, tuple((s, 0) for s in steps), tuple((0, s) for s in steps))


def scaled_kind(scaling: Scaling, capability: int) -> str:
    """How both families of instruction spell their block scaling."""
    size = f"block{scaling.block}" if 100 < capability < 120 else f"scale_vec::{scaling.count}X"
    return f"kind::{_SCALED_KINDS[scaling.count]}.block_scale.{size}"


def mma_shape(atom: MmaAtom) -> str:
    """How mma.sync spells the atom's shape and layouts."""
    _, shape, *b_layout, _ = atom.name.split(".")
    return f"{shape}.row.{b_layout[0] if b_layout else 'col'}"


def capability_of(name: str) -> int:
    number = int(name.removeprefix("sm_"))
    if number not in GENERATIONS:
        known = ", ".join(f"sm_{known}" for known in GENERATIONS)
        raise UnsupportedError(f"there is no NVIDIA target called {name!r}", hint=f"the NVIDIA targets are {known}")
    return number


def architecture(name: str) -> str:
    """What LLVM and ptxas call it. The suffix unlocks the instructions that later generations lack."""
    return f"{name}a" if capability_of(name) >= FIRST_EXCLUSIVE else name


@functools.cache
def target_named(name: str) -> GpuTarget:
    capability = capability_of(name)
    pairs = [(dtype, dtype) for dtype in (f16, bf16, f32, i8, u8)]
    atoms: list[MmaAtom] = []
    if capability == 90:
        atoms += [_atom(a, b, 16, 256 // a.bits, warps=4) for a, b in pairs + _FP8_PAIRS]
    if capability >= 120:
        atoms += itertools.starmap(_scaled_mma, _MXFP8 + _FP4)
    if capability >= 80:
        atoms += [_atom(a, b, 16, 256 // a.bits) for a, b in pairs + _FP8_PAIRS * (capability >= 89)]
        atoms.append(_atom(f64, f64, 8, 4))
    elif capability == 75:
        atoms += [_atom(f16, f16, 16, 8), _atom(i8, i8, 8, 16), _atom(u8, u8, 8, 16)]
    else:
        atoms += [_volta_atom("col"), _volta_atom("row")]
    generation, costs = GENERATIONS[capability], Costs()
    return GpuTarget(
        name,
        32,
        generation.shared_kib << 10,
        tuple(atoms),
        sm_threads=generation.sm_threads,
        sm_blocks=generation.sm_blocks,
        costs=costs._replace(wgmma=1 / generation.multiply_adds, mma=max(1 / generation.multiply_adds, costs.mma)),
        has_measured_costs=capability == 90,
        predicated_loads=True,
        l2_prefetch=True,
        async_copy=capability >= 80,
        async_from_registers=capability == 90,
        multicast=capability == 90,
        warp_specialization=capability >= 90,
    )


@functools.cache
def with_tensor_memory(target: GpuTarget) -> GpuTarget | None:
    """The target with tcgen05's atoms first, if it has them."""
    capability = capability_of(target.name)
    if not 100 <= capability < 120:
        return None
    dtypes = (f16, bf16, f32, i8, u8) if capability == 100 else (f16, bf16, f32)
    pairs = [(dtype, dtype) for dtype in dtypes] + _FP8_PAIRS
    atoms = [_tcgen05(a, b, rows) for rows in (128, 64) for a, b in pairs]
    atoms += itertools.starmap(_scaled_tcgen05, _MXFP8 + _FP4 + _MIXED)
    shared_bytes = target.shared_bytes - _PRODUCT_BARRIER_BYTES
    return dataclasses.replace(target, atoms=(*atoms, *target.atoms), shared_bytes=shared_bytes)
