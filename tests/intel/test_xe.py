"""The xe target. The common suite covers its meaning (`--targets xe`); these cover its modules and its device."""

import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.cli import demo_kernels
from tilewright.runtime import devices
from tilewright.runtime.arrays import HOST

SPIRV_MAGIC = (0x07230203).to_bytes(4, "little")


@tw.jit(debug=True)
def tally(x, counts, total, flags, N: tl.constexpr):
    i = tl.arange(0, N)
    values = tl.load(x + i)
    tl.device_assert(values >= 0, "negative")
    tl.store(counts + i, tl.histogram(values.to(tl.int32), N) + tl.cumsum(i))
    tl.atomic_add(total, tl.max(values))
    tl.store(flags + i, (values > 1) ^ (i > 2))


@tw.jit
def show(x):
    tl.device_print("x", tl.load(x + tl.arange(0, 2)))


@tw.jit
def shift(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.load(x + i) + 1)


@pytest.mark.parametrize(
    ("kernel", "signature"),
    [
        (demo_kernels.add, "*bf16:16, *bf16:16, *fp8e4nv:16, i32, 1024"),
        (demo_kernels.softmax, "*fp32, *fp16, i32, 1024"),
        (demo_kernels.matmul, "*fp16:16, *fp16:16, *fp16:16, i32, i32:16, i32:16, 32, 32, 32"),
        (tally, "*fp16, *i32, *fp16, *u1, 64"),
        (show, "*fp64"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_modules_are_valid_spirv(kernel, signature):
    module = tw.compile(tw.ASTSource.from_text(kernel, signature), "xe").asm["spv"]
    assert module.startswith(SPIRV_MAGIC)
    if not shutil.which("spirv-val"):
        pytest.skip("needs spirv-val")
    verdict = subprocess.run(["spirv-val", "-"], input=module, capture_output=True)
    assert verdict.returncode == 0, verdict.stderr.decode()


@pytest.fixture
def device():
    try:
        return devices.open_device(HOST, "xe")
    except tw.LaunchError as error:
        pytest.skip(error.message)


@pytest.fixture(params=["in place", "on copies"])
def memory(request, device, monkeypatch):
    if request.param == "on copies":
        monkeypatch.setattr(device, "reaches_host", False)


def test_views_keep_their_offsets_and_overlap(memory):
    x = np.arange(80, dtype=np.float32)
    shift[(1,)](x[1:], x[3:], 64, target="xe")
    assert x.tolist() == [0, 1, 2, *range(2, 66), *range(67, 80)]


def test_a_failed_assertion_stops_the_program(memory):
    x, counts, total = np.ones(64, np.float32), np.zeros(64, np.int32), np.zeros(1, np.float32)
    tally[(3,)](x, counts, total, np.zeros(64, bool), 64, target="xe")
    assert total[0] == 3 and counts[:3].tolist() == [0, 65, 3]
    x[40] = -1
    with pytest.raises(tw.KernelError, match=r"(?s)negative.*tl\.device_assert"):
        tally[(3,)](x, counts, total, np.zeros(64, bool), 64, target="xe")
    assert total[0] == 3


def test_printing(memory, capsys):
    show[(1,)](np.array([1.5, -2]), target="xe")
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["pid (0, 0, 0) idx (0) x: 1.500000", "pid (0, 0, 0) idx (1) x: -2.000000"]


def test_what_is_missing_is_named():
    launch = "import tilewright.cli, sys; {}; sys.exit(tilewright.cli.main(['demo', '--target', 'xe']))"
    causes = {"sys.modules['pyopencl'] = None": "pip install '.[intel]'"}
    if importlib.util.find_spec("pyopencl"):
        causes["import os; os.environ['TILEWRIGHT_OPENCL_DEVICE'] = 'no such name'"] = "Intel's compute runtime"
    for cause, advice in causes.items():
        done = subprocess.run([sys.executable, "-c", launch.format(cause)], capture_output=True, text=True)
        assert done.returncode == 1 and advice in done.stderr
