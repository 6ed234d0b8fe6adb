#!/usr/bin/env python3
"""Trains a JAX model through the kernel library under `jax.jit`, and times the same kernels from JAX and from PyTorch.

Both run on JAX's default device, in chains of launches that each read the last one's result. They take turns, and the
least time of each counts. A launch takes the chain's time over its length. On a GPU, the profiler times the kernel.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import torch
from cpu_odd_jobs import least_seconds

import tilewright as tw
import tilewright.language as tl
from tilewright import kernels

CHAIN = 16
TORCH_DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"


@tw.jit
def add(x: tl.tensor, y: tl.tensor, N: tl.constexpr, out: tl.tensor) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i) + tl.load(y + i))


@tw.jit
def matmul(a: tl.tensor, b: tl.tensor, N: tl.constexpr, out: tl.tensor) -> None:
    m, n = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128 + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, N, 64):
        k = start + tl.arange(0, 64)
        total = tl.dot(tl.load(a + m[:, None] * N + k), tl.load(b + k[:, None] * N + n), total)
    tl.store(out + m[:, None] * N + n, total)


def least_on_card(call: Callable[[], object], name: str) -> float:
    """In microseconds. PyTorch's profiler sees every kernel of the process, whoever launches it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    return min(event.device_time for event in profile.events() if event.name == name)


def compare(kernel: tw.JITFunction, grid: tuple[int, ...], n: int, seconds: float) -> None:
    arrays = [np.random.default_rng(seed).standard_normal((n, n), np.float32) / n**0.5 for seed in range(2)]
    in_jax = [jnp.asarray(array, jnp.float16) for array in arrays]
    x, y = (torch.tensor(np.asarray(array), device=TORCH_DEVICE) for array in in_jax)
    outputs = torch.empty_like(x), torch.empty_like(x)

    @jax.jit
    def chain(x: jax.Array, y: jax.Array) -> jax.Array:
        for _ in range(CHAIN):
            x = tw.jax.call(x, y, n, kernel=kernel, out_shape=x, grid=grid)
        return x

    def from_torch() -> torch.Tensor:
        for step in range(CHAIN):
            kernel[grid](outputs[1 - step % 2] if step else x, y, n, outputs[step % 2])
        if x.is_cuda:
            torch.cuda.synchronize()
        return outputs[1 - CHAIN % 2]

    np.testing.assert_array_equal(chain(*in_jax), from_torch().cpu().numpy())
    calls = [lambda: chain(*in_jax).block_until_ready(), from_torch]
    timings = {"launch": [each / CHAIN * 1e6 for each in least_seconds(calls, seconds)]}
    if x.is_cuda:
        timings["kernel"] = [least_on_card(call, kernel.__name__) for call in calls]
    for what, (ours, theirs) in timings.items():
        print(f"{kernel.__name__:8} {n:6} {what:>7} {ours:12.1f} {theirs:16.1f} {ours / theirs:8.2f}", flush=True)


def train(multiply: Callable[..., jax.Array], cross_entropy: Callable[..., jax.Array]) -> np.ndarray:
    """The losses of a perceptron with one hidden layer, which learns the labels that a random matrix gives."""
    random = np.random.default_rng(0)
    x, teacher, *weights = (random.standard_normal(s, np.float32) for s in [(512, 64), (64, 16), (64, 256), (256, 16)])
    labels = jnp.asarray((x @ teacher).argmax(1))

    def loss(weights: Any) -> jax.Array:
        return cross_entropy(multiply(jnp.tanh(multiply(jnp.asarray(x), weights[0])), weights[1]), labels)

    def step(weights: Any, _: None) -> tuple[Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(weights)
        return jax.tree.map(lambda w, g: w - g / 2, weights, gradients), value

    start = [w / len(w) ** 0.5 for w in weights]
    return np.asarray(jax.jit(lambda weights: jax.lax.scan(step, weights, length=200)[1])(start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing")
    seconds = parser.parse_args().seconds
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, PyTorch {torch.__version__}")
    ours = train(kernels.matmul, kernels.cross_entropy)
    with jax.default_matmul_precision("highest"):
        plain = train(jnp.matmul, lambda x, labels: -jax.nn.log_softmax(x)[np.arange(len(x)), labels].mean())
    np.testing.assert_allclose(ours, plain, rtol=1e-2)
    print(
        f"The loss falls from {ours[0]:.4f} to {ours[-1]:.4f}, within {abs(ours / plain - 1).max():.1e} of JAX's own."
    )
    print(f"{'':8} {'side':>6} {'':7} {'from JAX, us':>12} {'from PyTorch, us':>16} {'ratio':>8}", flush=True)
    for n in (256, 512) if TORCH_DEVICE == "cpu" else (256, 2048, 4096):
        compare(add, (n * n // 1024,), n, seconds)
        compare(matmul, (n // 128, n // 128), n, seconds)


if __name__ == "__main__":
    main()
