#!/usr/bin/env python3
"""Run other projects' kernels, unchanged, under Tilewright and Triton on a GPU: compare values, then time each kernel.

    run.py WORKLOAD.py... --libraries FOLDER [--compilers tilewright,triton,NAME=FOLDER] [--only REGEX] [--json FILE]

A workload file has CASES = {name: build}; build(device, small) returns a repeatable step that returns tensors.
stage.py fills the folder of libraries. NAME=FOLDER is another Triton, unpacked in FOLDER. Ratios are about the first
compiler. The compiler `derived` is Tilewright with gradients derived from the libraries' forward kernels.

Each case gets a fresh process and an empty cache under each compiler. They compile side by side and take turns to be
timed. Every autotuner is held to the same evenly spaced configurations, one in each round. A kernel's time is its least
of all steps, since another process can only add to it; it comes from the profiler, with the L2 cache flushed before
each step. A case's time is the sum over its kernels, without PyTorch's own. Compile time is what each compiler tells
its listener. The first step of each round is timed too: it adds the library's own work, such as Inductor's tracing.

DIFFERS marks values that are not the peer's. UNSTEADY marks values that move between repeats more than the peer's do:
a race. The exit status is 1 if the first compiler fails a case or earns either mark.
"""

import argparse
import collections
import contextlib
import fcntl
import importlib
import json
import os
import pickle
import re
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from inputs import Step
from torch import Tensor

Row = dict[str, Any]  # one case under one compiler, as the JSON report has it

ROUNDS, STEPS, REPEATS, SAMPLE = 3, 7, 4, 1 << 18
TOLERANCE = 2e-2  # between two compilers' results in 16-bit arithmetic; the report keeps the error itself
NOT_TRITON = re.compile(r"\W|^(nvjet|sm\d\d_|ampere_|cudnn|cutlass|cublas|magma|implicit_|fmha_|dgrad|wgrad)")


class Rounds:
    """Replaces the autotuner's search by a fixed choice for each round."""

    def __init__(self) -> None:
        import triton

        self.round, self.needed = 0, 1
        triton.runtime.Autotuner.run = lambda tuner, *args, **kwargs: self.launch(tuner, args, kwargs)

    def launch(self, tuner: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
        self.needed = max(self.needed, min(len(configs), ROUNDS))
        first = (
            (2 * self.round + 1) * len(configs) // (2 * ROUNDS) if len(configs) > ROUNDS else self.round % len(configs)
        )
        for config in configs[first:] + configs[:first]:
            tuner.best_config = config
            if config.pre_hook:
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            try:
                return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            except Exception as error:
                if type(error).__name__ not in ("OutOfResources", "CompileTimeAssertionFailure"):
                    raise
                refusal = error
        raise refusal


def start_up() -> None:
    """Pays the compiler's one-off costs, such as Triton's build of its launcher, on a kernel that is not measured."""
    import triton

    @triton.jit
    def nothing(x):
        pass

    nothing[(1,)](torch.zeros(1, device="cuda"))


def record_compile_times() -> list[float]:
    import triton

    seconds: list[float] = []
    triton.knobs.compilation.listener = lambda *, times, **_: seconds.append(times.total / 1e6)
    return seconds


def sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    if flat.is_complex():
        flat = torch.view_as_real(flat).reshape(-1)
    return flat[:: flat.numel() // SAMPLE | 1].double().cpu()


def drift(step: Step, outputs: Iterable[Tensor | None]) -> float:
    """The largest relative change of any output over a few repeats. Atomic sums move a little, and races a lot."""
    first, worst = [out.detach().float().nan_to_num().clone() for out in outputs if out is not None], 0.0
    for _ in range(REPEATS):
        torch.manual_seed(1)
        for was, now in zip(first, (out for out in step() if out is not None), strict=True):
            worst = max(worst, float((now.detach().float().nan_to_num() - was).norm() / was.norm().clamp_min(1e-30)))
    return worst


def kernel_times(step: Step, flush: Tensor) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(STEPS):
            flush.zero_()
            step()
        torch.cuda.synchronize()
    launches = collections.defaultdict(list)
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.device_type.name == "CUDA" and not NOT_TRITON.search(event.name):
            launches[event.name].append(event.device_time_total)
    times = {}
    for name, each in launches.items():
        count = max(round(len(each) / STEPS), 1)
        times[name] = sum(min(each[at::count]) for at in range(count))
    return times


@contextlib.contextmanager
def turn(scratch: str, kind: int) -> Iterator[None]:
    """Waiting for the GPU does not count towards the time limit."""
    limit = signal.alarm(0)
    with open(f"{scratch}/turn", "w") as lock:
        fcntl.flock(lock, kind)
        signal.alarm(limit)
        yield


def run_case(path: Path, name: str, compiler: str, scratch: str, args: argparse.Namespace) -> Row:
    cache = tempfile.mkdtemp(dir=scratch)
    os.environ.update(TRITON_CACHE_DIR=cache, TILEWRIGHT_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    os.environ.update(CUDA_CACHE_DISABLE="1", TORCHINDUCTOR_COMPILE_THREADS="1", FLA_CACHE_RESULTS="0")
    if compiler in ("tilewright", "derived"):
        from deriving import derive_backward_passes

        import tilewright

        tilewright.alias_triton()
        if compiler == "derived":
            derive_backward_passes()
    elif "=" in compiler:
        sys.path.insert(0, compiler.partition("=")[2])
    if args.libraries:
        sys.path.append(str(args.libraries / path.stem))
    rounds = Rounds()
    if not args.values_only:
        start_up()
    compile_times = record_compile_times()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    step = importlib.import_module(path.stem).CASES[name]("cuda", False)
    row = {"first_steps_s": 0.0, "values": [], "drift": 0.0, "kernels_us": {}}
    while rounds.round < (1 if args.values_only else rounds.needed):
        torch.manual_seed(1)
        torch.cuda.synchronize()
        start = time.perf_counter()
        outputs = step()
        torch.cuda.synchronize()
        row["first_steps_s"] += time.perf_counter() - start
        row["values"].append([sample(out) for out in outputs if out is not None])
        if not args.values_only:
            with turn(scratch, fcntl.LOCK_SH):
                row["drift"] = max(row["drift"], drift(step, outputs))
        rounds.round += 1
    row["compile_s"] = sum(compile_times)
    if args.values_only:
        return row
    flush = torch.empty(256 << 20, dtype=torch.int8, device="cuda")
    kernel_times(lambda: None, flush)  # the profiler's start-up
    with turn(scratch, fcntl.LOCK_EX):
        for number in range(rounds.needed):
            rounds.round = number
            for kernel, taken in kernel_times(step, flush).items():
                row["kernels_us"][kernel] = min(taken, row["kernels_us"].get(kernel, taken))
    return row


def start(job: tuple[Path, str, str], scratch: str, args: argparse.Namespace) -> int:
    if child := os.fork():
        return child
    os.dup2(log := os.open(f"{scratch}/{os.getpid()}.log", os.O_CREAT | os.O_WRONLY), 1)
    os.dup2(log, 2)
    signal.alarm(args.limit)
    try:
        row = run_case(*job, scratch, args)
    except BaseException as error:
        row = {"error": f"{type(error).__name__}: {error}"[-700:], "trace": traceback.format_exc()[-2500:]}
    Path(f"{scratch}/{os.getpid()}.row").write_bytes(pickle.dumps(row))
    os._exit(0)


def finish(child: int, status: int, scratch: str) -> Row:
    if (result := Path(f"{scratch}/{child}.row")).exists():
        return pickle.loads(result.read_bytes())
    cause = signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else "exit"
    return {"error": f"{cause}: {Path(f'{scratch}/{child}.log').read_text(errors='replace')[-400:]}"}


def distance(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """The largest relative error of any output; infinite where shapes or non-finite values differ."""
    if len(ours) != len(theirs):
        return float("inf")
    worst = 0.0
    for a, b in zip(ours, theirs, strict=True):
        if a.shape != b.shape or not torch.equal(a.isfinite(), finite := b.isfinite()):
            return float("inf")
        worst = max(worst, float((a - b)[finite].norm() / b[finite].norm().clamp_min(1e-30)))
    return worst


def settle(name: str, rows: dict[str, Row]) -> None:
    """Replace each row's values by its distance from the first compiler's, and print the case."""
    (ours, first), cells = next(iter(rows.items())), []
    values = first.get("values")
    for compiler, row in rows.items():
        theirs = row.pop("values", None)
        if "error" in row:
            cells.append(f"{compiler} FAILED {row['error'][-110:]!r}")
            continue
        total = sum(row["kernels_us"].values())
        cell = f"{compiler} {total:.0f}us {row['compile_s']:.1f}s"
        if compiler != ours and values is not None:
            row["distance"] = max(map(distance, values, theirs))
            cell += f" {total / max(sum(first['kernels_us'].values()), 1e-9):.2f}x" * (total > 0)
            cell += f" DIFFERS {row['distance']:.2g}" * (not row["distance"] < TOLERANCE)
            row["unsteady"] = first["drift"] > max(4 * row["drift"], 1e-5)
            cell += f" UNSTEADY {first['drift']:.2g}" * row["unsteady"]
        cells.append(cell)
    print(f"{name:38}", " | ".join(cells), flush=True)


def agrees(row: Row) -> bool:
    """Whether the first compiler's values were equal to those of this peer's row, and as steady."""
    return row["distance"] < TOLERANCE and not row["unsteady"]


def is_sound(rows: dict[str, Row]) -> bool:
    first, *others = rows.values()
    return "error" not in first and all("error" in row or agrees(row) for row in others)


def summarise(cases: dict[str, dict[str, Row]], ours: str, peers: list[str]) -> None:
    for peer in peers:
        ran = [rows for rows in cases.values() if "error" not in rows[peer]]
        both = [rows for rows in ran if "error" not in rows[ours]]
        agree = sum(agrees(rows[peer]) for rows in both)
        line = f"{peer} runs {len(ran)} of {len(cases)} cases; {ours} runs {len(both)} of those"
        line += f", {agree} with equal, steady values"
        timed = [[sum(rows[who]["kernels_us"].values()) for who in (peer, ours)] for rows in both]
        if ratios := [theirs / mine for theirs, mine in timed if theirs and mine]:
            behind = sum(ratio < 0.97 for ratio in ratios)
            line += f"; {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x, {behind} behind"
        for label, key in (("compiles", "compile_s"), ("first steps", "first_steps_s")) if both else ():
            theirs, mine = (sum(rows[who][key] for rows in both) for who in (peer, ours))
            line += f"; {label} {theirs / mine:.2f}x"
        print(line)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", type=Path)
    parser.add_argument("--libraries", type=Path)
    parser.add_argument("--compilers", default="tilewright,triton")
    parser.add_argument("--only", default="", help="cases whose name matches this expression")
    parser.add_argument("--values-only", action="store_true", help="one round, and no timing")
    parser.add_argument("--jobs", type=int, default=max(len(os.sched_getaffinity(0)) - 2, 1))
    parser.add_argument("--limit", type=int, default=150, help="seconds for one case under one compiler")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    compilers = {spec.partition("=")[0]: spec for spec in args.compilers.split(",")}
    sys.path[:0] = {str(path.resolve().parent) for path in args.workloads}
    names = {
        f"{path.stem.removeprefix('w_')}/{name}": (path, name)
        for path in args.workloads
        for name in importlib.import_module(path.stem).CASES
    }
    waiting = [(case, compiler) for case in names if re.search(args.only, case) for compiler in compilers]
    running, rows, cases = {}, collections.defaultdict(dict), {}
    with tempfile.TemporaryDirectory() as scratch:
        while waiting or running:
            while waiting and len(running) < args.jobs:
                case, compiler = waiting.pop(0)
                running[start((*names[case], compilers[compiler]), scratch, args)] = case, compiler
            child, status = os.wait()
            case, compiler = running.pop(child)
            rows[case][compiler] = finish(child, status, scratch)
            if len(rows[case]) == len(compilers):
                settle(case, cases.setdefault(case, {who: rows[case][who] for who in compilers}))
                if args.json:
                    args.json.write_text(json.dumps({"cases": cases}, indent=1))
    ours, *peers = compilers
    summarise(cases, ours, peers)
    if args.json:
        args.json.write_text(json.dumps({"device": torch.cuda.get_device_name(), "cases": cases}, indent=1))
    return int(not all(map(is_sound, cases.values())))


if __name__ == "__main__":
    sys.exit(main())
