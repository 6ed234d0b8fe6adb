"""Runs PTX on NumPy arrays, and wraps short bodies into whole kernels."""

import ml_dtypes
import numpy as np

from tilewright.simulator import Region, encode_tensor_map, run_ptx

FLOATS = {"f16": "f2", "bf16": ml_dtypes.bfloat16, "tf32": "f4", "f32": "f4", "f64": "f8"}  # by their names in PTX
FLOATS |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}

_TEMPLATE = """.version 8.7
.target {target}
.address_size 64
.file 1 "example.py"
.extern .shared .align 1024 .b8 smem[];
{prelude}
.visible .entry kernel({parameters}) {directives}
{{
.reg .pred %p<16>;
.reg .b16 %h<16>;
.reg .b32 %r<160>, %t, %lane, %warp, %block, %smem, %mine;
.reg .b64 %d<16>, %arg<8>, %at<8>;
mov.u32 %t, %tid.x; and.b32 %lane, %t, 31; shr.u32 %warp, %t, 5; mov.u32 %block, %ctaid.x;
mov.u32 %smem, smem; mad.lo.u32 %mine, %t, {stride}, %smem;
{loads}
{body}
ret;
}}
"""


def run(ptx, name, grid, threads, shared, *arguments, arrays=(), **options):
    """Arguments are arrays, tensor maps, ints and floats. `arrays` are reached only through tensor maps."""
    parameters, regions = [], [Region(f"array {i}", a.ctypes.data, a.nbytes) for i, a in enumerate(arrays)]
    for position, argument in enumerate(arguments):
        if isinstance(argument, np.ndarray):
            regions.append(Region(f"arg{position}", argument.ctypes.data, argument.nbytes, argument.flags.writeable))
            argument = np.uint64(argument.ctypes.data)
        elif type(argument) in (int, float):
            argument = (np.int32 if type(argument) is int else np.float32)(argument)
        parameters.append(bytes(argument.tobytes() if isinstance(argument, np.generic) else argument))
    run_ptx(ptx, name, grid, threads, shared, parameters, regions, **options)


def wrap(body, *arguments, stride=4, target="sm_90a", prelude="", directives=""):
    """A kernel in which `%argN` is argument N and `%atN` is `stride` bytes further for each thread.

    `%mine` is likewise the thread's own place in `%smem`. Line N of `body` is line N of example.py.
    """
    parameters, loads = [], []
    for n, argument in enumerate(arguments):
        if isinstance(argument, bytes):
            parameters.append(f".param .align 64 .b8 p{n}[128]")
            loads.append(f"mov.u64 %arg{n}, p{n}; cvta.param.u64 %arg{n}, %arg{n};")
        else:
            parameters.append(f".param .u64 p{n}")
            loads.append(f"ld.param.u64 %arg{n}, [p{n}]; mad.wide.u32 %at{n}, %t, {stride}, %arg{n};")
    lines = [f".loc 1 {number} 0\n{line}" for number, line in enumerate(body.strip().splitlines(), 1)]
    parts = {"parameters": ", ".join(parameters), "loads": "\n".join(loads), "body": "\n".join(lines)}
    return _TEMPLATE.format(target=target, prelude=prelude, directives=directives, stride=stride, **parts)


def run_body(body, *arguments, threads=32, blocks=1, shared=4096, arrays=(), cluster=1, seed=0, run=run, **wrapping):
    if cluster > 1:
        wrapping["directives"] = f".reqnctapercluster {cluster}"
    ptx = wrap(body, *arguments, **wrapping)
    run(ptx, "kernel", (blocks,), threads, shared, *arguments, arrays=arrays, seed=seed)


class TensorMap(bytes):
    """The simulator's encoding, with the `recipe` for making the same map on a card."""


def tensor_map(array, box, swizzle=0, extents=None, **options):
    """`box` is innermost first."""
    extents, strides = extents or array.shape[::-1], array.strides[-2::-1]
    encoded = TensorMap(encode_tensor_map(array.itemsize, array.ctypes.data, extents, strides, box, swizzle, **options))
    encoded.recipe = array, extents, strides, box, swizzle, options.get("element_type")
    return encoded


def normal(dtype, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def attention_reference(q, k, v, causal):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)
