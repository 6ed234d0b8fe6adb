#!/usr/bin/env python3
"""Time derived backward passes beside hand-written ones under Triton, and forward mode beside the forward pass.

    derivatives.py --libraries FOLDER [--only REGEX] [--device cpu]

field/stage.py fills the folder of libraries, of which Liger is needed. A pass's time is the sum over all that it runs
on the GPU, PyTorch's fills and copies included. Each kernel's time is its least of several steps; it comes from the
profiler, with the L2 cache flushed before each step. Forward passes are timed plain and recorded, since one that is
recorded may save results.

`--device cpu`, under `tilewright run`, only rehearses: the sizes are small, and the times mean nothing.
The exit status is 1 if a case fails, or its derivatives differ.
"""

import argparse
import collections
import functools
import importlib
import math
import multiprocessing
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from run import HERE, load
from torch import Tensor
from torch.autograd import forward_ad

import tilewright as tw

Tile = tl.tensor  # what a kernel gets at run time: a pointer, a number or a tile
Step = Callable[[], Sequence[Tensor]]

STEPS, TOLERANCE = 5, 2e-2  # the relative error between two passes in 16-bit arithmetic
LOG2_E = math.log2(math.e)


@triton.jit
def row_rms_norm(x: Tile, gain: Tile, out: Tile, cols: Tile, eps: Tile, BLOCK: tl.constexpr) -> None:
    start, j = tl.program_id(0) * cols, tl.arange(0, BLOCK)
    row = tl.load(x + start + j, mask=j < cols, other=0.0).to(tl.float32)
    scaled = row * tl.rsqrt(tl.sum(row * row) / cols + eps)
    tl.store(out + start + j, scaled * tl.load(gain + j, mask=j < cols), mask=j < cols)


@triton.jit
def logit_gradients(
    logits: Tile, labels: Tile, lse: Tile, upstream: Tile, out: Tile, classes: Tile, BLOCK: tl.constexpr
) -> None:
    row, j = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start = row.to(tl.int64) * classes
    chances = tl.exp(tl.load(logits + start + j, mask=j < classes).to(tl.float32) - tl.load(lse + row))
    slopes = tl.where(j == tl.load(labels + row).to(tl.int32), chances - 1, chances)
    tl.store(out + start + j, slopes * tl.load(upstream + row), mask=j < classes)


class Contest(NamedTuple):
    derived: Step
    peer: Step
    beside: dict[str, Callable[[], object]]  # these are timed too
    expected: Step | None = None  # the first rows of what `derived` should give, if `peer` does not give that


class Bench(NamedTuple):
    device: str
    libraries: Path
    scratch: Path

    def size(self, real: int, small: int) -> int:
        return real if self.device == "cuda" else small

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16 if self.device == "cuda" else torch.float32)

    def kernel(self, file: str | Path, name: str, compiler: str) -> Any:
        found = getattr(_loaded(HERE / file, compiler, self.scratch), name)
        return tw.differentiable(found) if compiler == "tilewright" else found

    def liger(self, name: str) -> ModuleType:
        sys.path.append(str(self.libraries / "w_liger"))
        return importlib.import_module(f"liger_kernel.ops.{name}")


_loaded = functools.cache(load)


def backward_of(forward: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> Step:
    """Liger's backward passes overwrite what they are given, so each side has copies."""
    leaves, upstream = [x.clone().requires_grad_() for x in inputs], upstream.clone()
    out = forward(*leaves)
    return lambda: torch.autograd.grad(out, leaves, upstream, retain_graph=True)


def reverse(forward: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor, peer: Step) -> Contest:
    leaves = [x.detach().requires_grad_() for x in inputs]
    beside = {"plain forward": lambda: forward(*inputs), "recorded forward": lambda: forward(*leaves)}
    return Contest(backward_of(forward, inputs, upstream), peer, beside)


def rms_norm(bench: Bench, file: str, name: str) -> Contest:
    rows, cols = bench.size(16384, 12), bench.size(4096, 256)
    kernel = bench.kernel(file, name, "tilewright")
    inputs, upstream = (bench.random(rows, cols), bench.random(cols)), bench.random(rows, cols)

    def forward(x: Tensor, gain: Tensor) -> Tensor:
        kernel[(rows,)](x, gain, out := torch.empty_like(x), cols, 1e-6, BLOCK=cols, num_warps=8)
        return out

    theirs = bench.liger("rms_norm").LigerRMSNormFunction.apply
    return reverse(forward, inputs, upstream, backward_of(lambda *x: theirs(*x, 1e-6), inputs, upstream))


def layer_norm(bench: Bench) -> Contest:
    rows, cols = bench.size(16384, 12), bench.size(4096, 256)
    kernel = bench.kernel("kernels.py", "layer_norm", "tilewright")
    inputs, upstream = (bench.random(rows, cols), bench.random(cols), bench.random(cols)), bench.random(rows, cols)

    def forward(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        kernel[(rows,)](x, gain, bias, out := torch.empty_like(x), cols, 1e-5, BLOCK=cols, num_warps=8)
        return out

    theirs = bench.liger("layer_norm").LigerLayerNormFunction.apply
    return reverse(forward, inputs, upstream, backward_of(lambda *x: theirs(*x, 1e-5), inputs, upstream))


def softmax(bench: Bench) -> Contest:
    rows, cols = bench.size(16384, 12), bench.size(4096, 256)
    kernel = bench.kernel("kernels.py", "softmax", "tilewright")
    inputs, upstream = [bench.random(rows, cols)], bench.random(rows, cols)

    def forward(x: Tensor) -> Tensor:
        kernel[(rows,)](x, out := torch.empty_like(x), cols, BLOCK=cols, num_warps=8)
        return out

    theirs = bench.liger("softmax").LigerSoftmaxFunction.apply
    return reverse(forward, inputs, upstream, backward_of(theirs, inputs, upstream))


def swiglu(bench: Bench) -> Contest:
    """Derived from Liger's own forward kernel."""
    rows, cols, liger = bench.size(16384, 12), bench.size(4096, 256), bench.liger("swiglu")
    kernel = bench.kernel(Path(str(liger.__file__)).resolve(), "_swiglu_forward_kernel", "tilewright")
    inputs, upstream = (bench.random(rows, cols), bench.random(rows, cols)), bench.random(rows, cols)

    def forward(gate: Tensor, up: Tensor) -> Tensor:
        kernel[(rows,)](gate, up, out := torch.empty_like(up), cols, 1.0, cols, cols, num_warps=8)
        return out

    return reverse(forward, inputs, upstream, backward_of(liger.LigerSiLUMulFunction.apply, inputs, upstream))


def cross_entropy(bench: Bench) -> Contest:
    """Liger's gradient comes from its forward kernel, so the peer is ours: one read and one write of the logits."""
    rows, classes, block = bench.size(2048, 6), bench.size(128256, 1000), bench.size(4096, 256)
    kernel = bench.kernel("further_kernels.py", "cross_entropy", "tilewright")
    logits, upstream = bench.random(rows, classes), bench.random(rows).float()
    labels, lse = torch.randint(classes, (rows,), device=bench.device), logits.float().logsumexp(1)

    def forward(x: Tensor) -> Tensor:
        kernel[(rows,)](x, labels, losses := torch.empty_like(lse), classes, BLOCK=block, num_warps=8)
        return losses

    def by_hand() -> list[Tensor]:
        out = torch.empty_like(logits)
        logit_gradients[(tw.cdiv(classes, block), rows)](
            logits, labels, lse, upstream, out, classes, block, num_warps=8
        )
        return [out]

    return reverse(forward, [logits], upstream, by_hand)


def matmul(bench: Bench) -> Contest:
    n = bench.size(4096, 256)
    a, b, upstream = (bench.random(n, n) for _ in range(3))

    def product(compiler: str, x: Tensor, y: Tensor) -> Tensor:
        launch, out = bench.kernel("kernels.py", "matmul", compiler)[(n // 128 * (n // 256),)], x.new_empty(n, n)
        launch(x, y, out, n, n, n, *x.stride(), *y.stride(), n, 1, TM=128, TN=256, TK=64, num_warps=8, num_stages=3)
        return out

    def by_hand() -> list[Tensor]:
        return [product("triton", upstream, b.T), product("triton", a.T, upstream)]

    contest = reverse(functools.partial(product, "tilewright"), (a, b), upstream, by_hand)
    return contest._replace(beside=contest.beside | {"PyTorch's backward": lambda: (upstream @ b.T, a.T @ upstream)})


def _attention(bench: Bench, causal: bool) -> tuple[Callable[..., Tensor], list[Tensor]]:
    heads, length, size = shape = bench.size(32, 2), bench.size(4096, 256), bench.size(128, 32)
    kernel = bench.kernel("kernels.py", "attention", "tilewright")

    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, launch = torch.empty(shape, dtype=q.dtype, device=q.device), kernel[(length // 128, heads)]
        launch(q, k, v, out, length, LOG2_E / size**0.5, size, causal, TM=128, TN=128, num_warps=8, num_stages=2)
        return out

    return forward, [bench.random(*shape) for _ in "qkv"]


def _scores(q: Tensor, k: Tensor, causal: bool) -> Tensor:
    """Of one head."""
    hidden = torch.full((len(q), len(k)), -math.inf if causal else 0.0, device=q.device).triu(1)
    return q.float() @ k.float().T / q.shape[1] ** 0.5 + hidden


def attention(bench: Bench, causal: bool) -> Contest:
    forward, inputs = _attention(bench, causal)
    (q, k, v), (heads, length, size) = inputs, inputs[0].shape
    upstream, out = bench.random(*q.shape), forward(*inputs)
    lse = torch.stack([_scores(*head, causal).logsumexp(1) for head in zip(q, k, strict=True)]) * LOG2_E
    names = "row_products", "key_gradients", "query_gradients"
    row_products, key_gradients, query_gradients = (bench.kernel("further_kernels.py", x, "triton") for x in names)

    def by_hand() -> list[Tensor]:
        dq, dk, dv, delta = (torch.empty_like(x) for x in (q, k, v, lse))
        grid, shared, numbers = (length // 128, heads), (q, k, v, upstream, lse, delta), (length, size**-0.5, size)
        config = {"CAUSAL": causal, "OWN": 128, "STEP": 64, "num_warps": 8, "num_stages": 3}
        row_products[(heads * length // 64,)](out, upstream, delta, size, 64)
        key_gradients[grid](*shared, dk, dv, *numbers, **config)
        query_gradients[grid](*shared, dq, *numbers, **config)
        return [dq, dk, dv]

    return reverse(forward, inputs, upstream, by_hand)


def attention_tangent(bench: Bench, causal: bool) -> Contest:
    """Forward mode's time includes that of the forward pass, which it also runs."""
    forward, inputs = _attention(bench, causal)
    directions = [bench.random(*x.shape) for x in inputs]

    def derived() -> list[Tensor]:
        with forward_ad.dual_level():
            return [forward_ad.unpack_dual(forward(*map(forward_ad.make_dual, inputs, directions))).tangent]

    def of_first_head() -> list[Tensor]:
        with forward_ad.dual_level():
            pairs = zip(inputs, directions, strict=True)
            q, k, v = (forward_ad.make_dual(x[0].float(), direction[0].float()) for x, direction in pairs)
            return [forward_ad.unpack_dual(_scores(q, k, causal).softmax(1) @ v).tangent[None]]

    return Contest(derived, lambda: [forward(*inputs)], {}, of_first_head)


# With the share of its peer's speed that each should have
CASES: dict[str, tuple[Callable[[Bench], Contest], float]] = {
    "softmax": (softmax, 0.9),
    "rms_norm": (functools.partial(rms_norm, file="derivatives.py", name="row_rms_norm"), 0.9),
    "looped rms_norm": (functools.partial(rms_norm, file="further_kernels.py", name="looped_rms_norm"), 0.9),
    "layer_norm": (layer_norm, 0.9),
    "swiglu": (swiglu, 0.9),
    "cross_entropy": (cross_entropy, 0.9),
    "matmul": (matmul, 0.9),
    "attention": (functools.partial(attention, causal=False), 0.7),
    "attention causal": (functools.partial(attention, causal=True), 0.7),
    "forward mode": (functools.partial(attention_tangent, causal=False), 0.25),
    "forward mode causal": (functools.partial(attention_tangent, causal=True), 0.25),
}


def _launches(step: Callable[[], object], device: str) -> dict[str, list[float]]:
    """The microseconds of each run of each kernel, in order."""
    cells = 128 << 20 if device == "cuda" else 1
    flush = torch.empty(cells, dtype=torch.int16, device=device)  # no pass fills this type, so its kernel is told apart
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.upper())]) as profile:
        for _ in range(STEPS):
            flush.fill_(1)
            step()
        getattr(torch, device).synchronize()
    found = collections.defaultdict(list)
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.device_type.name == device.upper():
            found[event.name].append(event.time_range.elapsed_us())
    return found


@functools.cache
def _flushing_kernels(device: str) -> set[str]:
    return {name for _ in range(2) for name in _launches(lambda: None, device)}  # the first also starts the profiler


def timed(label: str, step: Callable[[], object], device: str) -> float:
    """Prints each kernel's microseconds, and gives their sum."""
    step()
    flushing, kernels = _flushing_kernels(device), []
    for name, times in _launches(step, device).items():
        count = max(round(len(times) / STEPS), 1) * (name not in flushing)
        kernels += [(re.sub(r"void |at::native::", "", name)[:70], min(times[at::count])) for at in range(count)]
    total = sum(taken for _, taken in kernels)
    print(f"  {label:20}{total:8.1f} us:", "; ".join(f"{name} {taken:.1f}" for name, taken in kernels), flush=True)
    return total


def distance(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    pairs = [(a.detach()[: len(b)].float(), b.detach().float()) for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())


def run_case(name: str, bench: Bench, limit: int) -> bool:
    signal.alarm(limit)
    start, (build, goal) = time.perf_counter(), CASES[name]
    print(name, "on", torch.cuda.get_device_name() if bench.device == "cuda" else "the CPU", flush=True)
    torch.manual_seed(0)
    contest = build(bench)
    error = distance(contest.derived(), (contest.expected or contest.peer)())
    ours, theirs = timed("derived", contest.derived, bench.device), timed("peer", contest.peer, bench.device)
    verdict = f"{'equal' if error < TOLERANCE else 'DIFFERS'} {error:.1g}"
    print(f"  {name}: {theirs / ours:.2f} of the peer's speed (goal {goal}), {verdict}", flush=True)
    for label, step in contest.beside.items():
        timed(label, step, bench.device)
    print(f"  ({time.perf_counter() - start:.0f} s)", flush=True)
    signal.alarm(0)
    return error < TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--libraries", type=Path, required=True)
    parser.add_argument("--only", default="", help="cases whose name matches this expression")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--limit", type=int, default=60, help="seconds for one case")
    args = parser.parse_args()
    new_worker = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker, is_sound = new_worker(), True
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.device, args.libraries, Path(scratch))
        for name in filter(re.compile(args.only).search, CASES):
            try:
                is_sound &= worker.submit(run_case, name, bench, args.limit).result()
            except Exception as error:  # a fault on the GPU leaves its process of no further use
                trace = "".join(traceback.format_exception(error.__cause__ or error))
                print(f"  {name}: FAILED {trace[-600:]}", flush=True)
                worker.shutdown()
                worker, is_sound = new_worker(), False
        worker.shutdown()
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
