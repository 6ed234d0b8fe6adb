"""`tilewright demo` and `explain`, and `tilewright.testing`."""

import subprocess
import sys
import time
import types

import numpy as np
import pytest
from runtime_fixtures import cuda, mock_library  # noqa: F401

import tilewright as tw
from tilewright.cli import demo, demo_kernels, main

SCRIPT = """\
import numpy as np
import triton
import triton.language as tl

@triton.jit
def shift(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    values = tl.load(x + i)  # [bold] stays text
    tl.store(out + i + 1, values)

if __name__ == "__main__":
    x = np.arange(80, dtype=np.float32)
    shift[(1,)](x, x, 64)
"""


@pytest.mark.parametrize("where", ["interpreter", "sim:sm_90"])
def test_the_demo_checks_three_kernels(where, capsys):
    assert main(["demo", "--target", where]) == 0
    assert capsys.readouterr().out.count("right (") == 3


def test_the_demo_fails_on_a_wrong_answer(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_softmax", np.exp)
    assert main(["demo", "--target", "interpreter"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 1


def test_the_demo_needs_nothing_but_the_driver_on_a_gpu(cuda, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr("tilewright.runtime.devices.cuda.CudaDevice.has_real_timing", False)  # for small sizes
    assert main(["demo"]) == 0
    assert "Mock H100" in capsys.readouterr().out and len(cuda.launches) == 3


def command(*args):
    """In its own process, since these commands make `import triton` give Tilewright."""
    return subprocess.run([sys.executable, "-m", "tilewright", *map(str, args)], capture_output=True, text=True)


def test_explain_puts_each_remark_under_its_line(tmp_path):
    (tmp_path / "shifting.py").write_text(SCRIPT)
    lines = command("explain", tmp_path / "shifting.py").stdout.splitlines()
    at = next(at for at, line in enumerate(lines) if "tl.load(x + i)  # [bold] stays text" in line)
    assert lines[at + 1].strip().startswith("- fusion")


def test_explain_compiles_a_named_kernel_for_an_absent_gpu():
    options = "--signature", "*fp16:16,*fp16:16,*fp16:16,i32:16,i32:16,i32:16,64,64,32", "--target", "sm_80"
    shown = command("explain", f"{demo_kernels.__file__}:matmul", *options, "--show", "ptx").stdout
    assert "matmul for sm_80" in shown and "+ dot" in shown and "mma.sync" in shown
    refused = command("explain", f"{demo_kernels.__file__}:matmull", *options)
    assert refused.returncode == 1 and "it has: add, softmax, matmul" in refused.stderr


def test_do_bench_gives_milliseconds(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    low, middle, high = tw.testing.do_bench(lambda: time.sleep(0.002), 2, 20, quantiles=[0, 0.5, 1])
    assert 2 <= low <= middle <= high and low < 50
    with pytest.raises(ValueError, match="return_mode"):
        tw.testing.do_bench(int, return_mode="fastest")
    assert tw.runtime.timing.quantile([4, 1, 2], 0.75) == 3


def test_do_bench_clears_gradients_before_every_call(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    weight, found = types.SimpleNamespace(grad=None), []

    def backward():
        found.append(weight.grad)
        weight.grad = 1

    tw.testing.do_bench(backward, 0, 0, grad_to_none=iter([weight]))  # as `model.parameters()` is
    assert len(found) > 3 and not any(found)


def test_assert_close():
    tw.testing.assert_close(np.array([1.0, np.nan]), np.array([1.005, np.nan]))
    with pytest.raises(AssertionError):
        tw.testing.assert_close(np.array([1.0]), np.array([1.005]), atol=lambda dtype: 1e-3)


def test_perf_report_prints_and_saves(tmp_path, capsys):
    pytest.importorskip("matplotlib").use("agg")
    bench = tw.testing.Benchmark(
        ["m", "n"], [2, (3, 4)], "who", [1, 10], ["one", "ten"], "<speed>", {"k": 0.5}, ylabel="GB/s"
    )

    @tw.testing.perf_report(bench)
    def measure(m, n, k, who):
        return m * n * k * who if who == 1 else (m * n * k * who, 0, 99)

    measure.run(print_data=True, save_path=tmp_path / "new", save_precision=1)
    assert capsys.readouterr().out.splitlines()[-1].split() == ["3", "4", "6.000000", "60.000000"]
    assert (tmp_path / "new/<speed>.csv").read_text().split("\n")[:2] == ["m,n,one (GB/s),ten (GB/s)", "2,2,2.0,20.0"]
    assert (tmp_path / "new/<speed>.png").read_bytes().startswith(b"\x89PNG")
    assert "<speed>" not in (tmp_path / "new/results.html").read_text()
    bench.plot_name = "GB/s"
    measure.run(save_path=tmp_path)
    assert {path.name for path in (tmp_path / "GB").iterdir()} == {"s.csv", "s.png"}
