"""The speed of libdevice's functions, in the format of `kernels.py`: `run.py --kernels maths_kernels.py`.

Each element goes through a function many times, so that arithmetic and not memory sets the pace. A call is one "FLOP".
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

Config = dict[str, int]
Case = tuple[Callable[[Config], torch.Tensor], Callable[[], object], Callable[[], torch.Tensor], int]
CALLS = 32


@triton.jit
def repeat(x: tl.tensor, out: tl.tensor, calls: tl.tensor, NAME: tl.constexpr, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i)
    total = tl.zeros_like(value)
    for _ in range(calls):
        if NAME == "pow":
            total += tl.extra.cuda.libdevice.pow(value, value)
        else:
            total += getattr(tl.extra.cuda.libdevice, NAME)(value)
        value += 0.0625
    tl.store(out + i, total)


def function_case(device: str, name: str, n: int) -> Case:
    x = torch.rand(n, device=device) + 0.25
    out = torch.empty_like(x)

    def launch(config: Config) -> torch.Tensor:
        repeat[(n // 1024,)](x, out, CALLS, name, 1024, **config)
        return out

    def formula() -> torch.Tensor:
        values = x + 0.0625 * torch.arange(CALLS, device=device)[:, None]
        return (values**values if name == "pow" else getattr(torch, name)(values)).sum(0)

    return launch, formula, formula, CALLS * n


def cases(device: str) -> dict[str, tuple[str, list[Config], Callable[..., Case], tuple[object, ...]]]:
    """name -> (unit of work, configurations to try, builder, its arguments)"""
    n = 1 << (18 if device == "cpu" else 22)
    return {
        name: ("FLOP", [{}], function_case, (name, n)) for name in ("exp", "log", "log1p", "sin", "tanh", "erf", "pow")
    }
