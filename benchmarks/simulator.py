#!/usr/bin/env python3
"""Time the GPU simulator on the kernels of the speed comparison, compiled by Tilewright.

    simulator.py [--targets sm_80,sm_90] [--rounds 5]

Times are seconds of CPU. "first" includes compiling the kernel and decoding its PTX; "again" is the median of the
later launches, which only simulate. Every result is checked.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from run import HERE, TOLERANCE, load

PIPELINED = {"TM": 128, "TN": 128, "TK": 64, "num_warps": 8, "num_stages": 3}
HEADS = {"TM": 128, "TN": 64, "num_warps": 8, "num_stages": 3}
CASES = {
    "matmul f16 256x256x256": ("matmul_case", (torch.float16, 256, 256, 256), PIPELINED),
    "attention f16 512x64 causal": ("attention_case", (torch.float16, 1, 512, 64, True), HEADS),
    "softmax f32 256x781": ("softmax_case", (torch.float32, 256, 781), {"num_warps": 4}),
    "add 1M": ("add_case", (1 << 20,), {"num_warps": 4}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", default="sm_80,sm_90")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TILEWRIGHT_CACHE_DIR"] = scratch
        kernels = load(HERE / "kernels.py", "tilewright", Path(scratch))
        print(f"{'':30}{'target':>8}{'first':>8}{'again':>8}")
        for name, (builder, arguments, config) in CASES.items():
            for target in options.targets.split(","):
                launch, _, exact, _ = getattr(kernels, builder)("cpu", *arguments)
                seconds = []
                for _ in range(1 + options.rounds):
                    start = time.process_time()
                    out = launch(config | {"target": f"sim:{target}"})
                    seconds.append(time.process_time() - start)
                if not (error := (out.float() - exact()).norm() / exact().norm()) < TOLERANCE[out.dtype]:
                    raise SystemExit(f"{name} on {target} is wrong: relative error {error:.2g}")
                print(f"{name:30}{target:>8}{seconds[0]:8.2f}{statistics.median(seconds[1:]):8.2f}", flush=True)


if __name__ == "__main__":
    main()
