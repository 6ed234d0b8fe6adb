"""Times matmul.c beside the same kernel in Python, on an NVIDIA GPU. Needs PyTorch."""

import pathlib
import statistics

import torch

import tilewright as tw
import tilewright.language as tl
from tilewright import testing, triton_c
from tilewright.runtime.autotuner import Autotuner


@tw.jit
def twin(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor, TM: tl.constexpr,
    TN: tl.constexpr, TK: tl.constexpr,
) -> None:  # fmt: skip
    m = (tl.program_id(0) * TM + tl.arange(0, TM))[:, None]
    n = tl.program_id(1) * TN + tl.arange(0, TN)
    k = tl.arange(0, TK)
    pa, pb = a + m * K + k, b + n[:, None] * K + k
    total = tl.zeros((TM, TN), tl.float32)
    for left in range(K, 0, -TK):
        x = tl.load(pa, mask=(m < M) & (k < left), other=0.0)
        y = tl.load(pb, mask=(n[:, None] < N) & (k < left), other=0.0)
        total = tl.dot(x, y.T, total)
        pa += TK
        pb += TK
    tl.store(c + m * N + n, total, mask=(m < M) & (n < N))


def compare(matmul: Autotuner, M: int, N: int, K: int) -> None:
    a, b = (torch.randn(rows, K, device="cuda", dtype=torch.float16) for rows in (M, N))
    c = torch.empty(M, N, device="cuda", dtype=torch.float16)

    def grid(tuned: dict[str, int]) -> tuple[int, int]:
        return tw.cdiv(M, tuned["TM"]), tw.cdiv(N, tuned["TN"])

    def in_c() -> None:
        matmul[grid](a, b, c, M, N, K)

    in_c()
    best = matmul.best_config.all_kwargs()

    def in_python() -> None:
        twin[grid](a, b, c, M, N, K, **best)

    ratios = [testing.do_bench(in_python, rep=30) / testing.do_bench(in_c, rep=30) for _ in range(15)]
    for launch in in_c, in_python:
        c.zero_()
        launch()
        torch.testing.assert_close(c.float(), a.float() @ b.float().T, rtol=2e-3, atol=0.05)
    print(f"{M} x {N} x {K}: Triton-C runs at {statistics.median(ratios):.3f} of Python's speed, with {best}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    module = triton_c.load(pathlib.Path(__file__).with_name("matmul.c"))
    for shape in (4096, 4096, 4096), (1760, 7000, 1760), (1760, 128, 1760):
        compare(module.matmul, *shape)
