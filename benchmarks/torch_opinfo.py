"""Compiles operators from PyTorch's OpInfo database with Inductor, and compares them with eager PyTorch.

    tilewright run benchmarks/torch_opinfo.py --count 200

Operators are drawn in a seeded random order. Those that Inductor leaves to ATen are listed and do not count. When one
fails on the CPU it is tried with Inductor's C++ back end, which tells whether Inductor supports it at all.
"""

import argparse
import collections
import copy
import random
import sys
import warnings
from typing import Any

import torch
from torch._inductor import config
from torch.testing._internal.common_methods_invocations import op_db

from tilewright.runtime import hooks

UNDEFINED_VALUES = ("empty", "new_empty", "resize_", "resize_as_")


def problem(op: Any, samples: list[Any], backend: str) -> str | None:
    """None if every sample agrees, within the default tolerances of `assert_close`."""
    for sample in samples:
        torch._dynamo.reset()
        arguments = sample.input, *sample.args
        try:
            torch.manual_seed(0)
            expected = op.op(*copy.deepcopy(arguments), **sample.kwargs)
            torch.manual_seed(0)
            with config.patch(cpu_backend=backend):
                got = torch.compile(lambda *args, **kwargs: op.op(*args, **kwargs))(*arguments, **sample.kwargs)
            torch.testing.assert_close(got, expected, equal_nan=True)
        except Exception as error:
            return " ".join(f"{type(error).__name__}: {error}".split())[:600]
    return None


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=2, help="for each operator")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    parser.add_argument("--only", nargs="*")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    config.fallback_random, config.compile_threads = True, 1
    dtype, kernels, outcomes = getattr(torch, args.dtype), [], collections.Counter()
    hooks.compiled_hook = kernels.append
    ops = [op for op in op_db if dtype in op.supported_dtypes(args.device) and not op.name.startswith(UNDEFINED_VALUES)]
    random.Random(0).shuffle(ops)
    for op in [op for op in ops if not args.only or op.full_name in args.only][args.shard[0] :: args.shard[1]]:
        torch.manual_seed(0)
        samples = list(op.sample_inputs(args.device, dtype))
        sizable = [
            sample for sample in samples if not torch.is_tensor(sample.input) or sample.input.numel() > 1
        ] or samples
        samples = random.Random(0).sample(sizable, min(args.samples, len(sizable)))
        kernels.clear()
        if failure := problem(op, samples, "triton"):
            outcome = "unsupported" if args.device == "cpu" and problem(op, samples, "cpp") else "FAILED"
        else:
            outcome = "agreed" if kernels else "aten"
        outcomes[outcome] += 1
        print(outcome, op.full_name, failure or "", flush=True)
        if outcomes["agreed"] + outcomes["FAILED"] == args.count:
            break
    print(dict(outcomes))
    return bool(outcomes["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
