#!/usr/bin/env python3
"""Time the same kernel source under Tilewright and Triton, beside PyTorch's vendor libraries.

    run.py [--device cuda|cpu] [--compilers tilewright,triton] [--kernels FILE] [--only REGEX] [--json FILE]

Each compiler gets the best of the same configurations. Every configuration's output is poisoned,
recomputed and checked before it is timed. Contenders then take turns in one process, the GPU's L2
cache is flushed before each sample, and medians are reported. Compile caches start empty; "compile"
is the time of a case's first launches, summed over its configurations (near zero where an earlier
case compiled the same kernels). Each compiler's own start-up is paid beforehand, on another kernel.
"""

import argparse
import importlib.util
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

HERE = Path(__file__).parent
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
Config = dict[str, int]
Row = dict[str, Any]  # one case's results, as the JSON report holds them
Name = TypeVar("Name")


def load(path: Path, compiler: str, scratch: Path) -> ModuleType:
    """Import a file of kernels with its `import triton` lines pointing at `compiler`."""
    source = re.sub(r"^import triton$", f"import {compiler} as triton", path.read_text(), flags=re.M)
    source = re.sub(r"^import triton\.", f"import {compiler}.", source, flags=re.M)
    copy = scratch / f"{path.stem}_{compiler}.py"
    copy.write_text(source)
    spec = importlib.util.spec_from_file_location(copy.stem, copy)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot import {path}")
    module = sys.modules[copy.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def flush_buffer() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.int8, device="cuda")


def race(contenders: Mapping[Name, Callable[[], object]], device: str, rounds: int) -> dict[Name, float]:
    """Median seconds of each contender, run in a freshly shuffled order each round."""
    samples: dict[Name, list[Any]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        random.shuffle(order)
        for name in order:
            if device == "cpu":
                time.sleep(0.02)  # let the previous contender's threads stop spinning
                contenders[name]()
                start = time.perf_counter()
                contenders[name]()
                samples[name].append(time.perf_counter() - start)
            else:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                for _ in range(4):  # also keeps the GPU busy while the host prepares the launch
                    flush_buffer().zero_()
                start.record()
                contenders[name]()
                end.record()
                samples[name].append((start, end))
    if device != "cpu":
        torch.cuda.synchronize()
        samples = {name: [a.elapsed_time(b) / 1e3 for a, b in pairs] for name, pairs in samples.items()}
    return {name: statistics.median(times) for name, times in samples.items()}


def tune(
    launch: Callable[[Config], torch.Tensor], configs: list[Config], expected: torch.Tensor, device: str
) -> tuple[Config, float]:
    """The fastest configuration that fits the device, and the seconds that first launches took."""
    usable, compiling = {}, 0.0
    for index, config in enumerate(configs):
        start = time.perf_counter()
        try:
            out = launch(config)
        except Exception as error:
            if type(error).__name__ == "OutOfResources":
                continue
            raise
        compiling += time.perf_counter() - start
        out.fill_(float("nan"))
        distance = ((launch(config).float() - expected).norm() / expected.norm()).item()
        if not distance < TOLERANCE[out.dtype]:
            raise AssertionError(f"wrong result with {config}: relative error {distance:.3g}")
        usable[index] = partial(launch, config)
    times = race(usable, device, 7)
    return configs[min(times, key=times.__getitem__)], compiling


def measure(name: str, modules: dict[str, ModuleType], device: str) -> Row:
    row: Row = {"configs": {}, "compile_s": {}, "errors": {}}
    contenders = {}
    for compiler, module in modules.items():
        row["unit"], configs, build, arguments = module.cases(device)[name]
        torch.manual_seed(0)
        launch, vendor, exact, row["work"] = build(device, *arguments)
        try:
            config, row["compile_s"][compiler] = tune(launch, configs, exact(), device)
        except Exception as error:
            row["errors"][compiler] = f"{type(error).__name__}: {error}"[:300]
            continue
        row["configs"][compiler], contenders[compiler] = config, partial(launch, config)
    vendor()
    row["seconds"] = race({**contenders, "vendor": vendor}, device, 15 if device == "cpu" else 41)
    return row


def launch_cost(module: ModuleType, device: str) -> float:
    """Host microseconds per launch of a compiled five-argument kernel."""
    x, y, out = (torch.ones(1024, device=device) for _ in range(3))
    batches = []
    for _ in range(21):
        start = time.perf_counter()
        for _ in range(200):
            module.add[(1,)](x, y, out, 1000, BLOCK=2048)
        batches.append((time.perf_counter() - start) / 200 * 1e6)
        if device != "cpu":
            torch.cuda.synchronize()
    return statistics.median(batches)


def show(name: str, row: Row) -> None:
    scale, unit = (1e9, "GB/s") if row["unit"] == "B" else (1e12, "TFLOP/s")
    seconds = row["seconds"]
    cells = [f"{who} {row['work'] / taken / scale:.4g}" for who, taken in seconds.items()]
    if "tilewright" in seconds:
        cells += [
            f"{taken / seconds['tilewright']:.2f}x {who}" for who, taken in seconds.items() if who != "tilewright"
        ]
    cells += [f"{who} compile {taken:.2f}s" for who, taken in row["compile_s"].items()]
    cells += [f"{who} FAILED {error}" for who, error in row["errors"].items()]
    print(f"{name:32}{unit:8}", " | ".join(cells), flush=True)


def summarise(rows: Iterable[Row]) -> None:
    """Geometric means of speed ratios by kind of work, and the ratio of total compile times."""
    rows = [row for row in rows if not row["errors"] and "tilewright" in row["seconds"]]
    for unit, kind in ("FLOP", "compute-bound"), ("B", "memory-bound"):
        timings = [row["seconds"] for row in rows if row["unit"] == unit]
        for peer in sorted({who for seconds in timings for who in seconds} - {"tilewright"}):
            ratios = [seconds[peer] / seconds["tilewright"] for seconds in timings]
            mean = statistics.geometric_mean(ratios)
            print(f"{kind}, {len(ratios)} cases: {mean:.2f}x {peer}, worst {min(ratios):.2f}x")
    if rows and "triton" in rows[0]["compile_s"]:
        ours, theirs = (sum(row["compile_s"][who] for row in rows) for who in ("tilewright", "triton"))
        print(f"compile: {ours:.1f}s against triton's {theirs:.1f}s, {theirs / ours:.2f}x as fast")


def main() -> bool:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # the driver keeps a compile cache of its own
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compilers", help="default: tilewright, and on a GPU triton too")
    parser.add_argument("--kernels", type=Path, default=HERE / "kernels.py")
    parser.add_argument("--only", default="", help="cases whose name matches this expression")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    compilers = (args.compilers or ("tilewright" if args.device == "cpu" else "tilewright,triton")).split(",")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False

    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TRITON_CACHE_DIR=f"{scratch}/triton", TILEWRIGHT_CACHE_DIR=f"{scratch}/tilewright")
        report: dict[str, Any] = {
            "device": "cpu" if args.device == "cpu" else torch.cuda.get_device_name(),
            "cases": {},
        }
        standard = {c: load(HERE / "kernels.py", c, Path(scratch)) for c in compilers}
        report["launch_us"] = {c: launch_cost(module, args.device) for c, module in standard.items()}
        report["versions"] = {c: sys.modules[c].__version__ for c in [*compilers, "torch"]}
        launches = {c: round(taken, 2) for c, taken in report["launch_us"].items()}
        print(report["device"], report["versions"], "launch, us:", launches)
        modules = {c: load(args.kernels, c, Path(scratch)) for c in compilers}
        for name in modules[compilers[0]].cases(args.device):
            if re.search(args.only, name):
                report["cases"][name] = measure(name, modules, args.device)
                show(name, report["cases"][name])
                if args.json:
                    args.json.write_text(json.dumps(report, indent=1))
    summarise(report["cases"].values())
    return any(row["errors"] for row in report["cases"].values())


if __name__ == "__main__":
    sys.exit(main())
