"""torch.compile through the alias, which needs processes of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def run(tmp_path, *words):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_CACHE_DIR"}
    environment |= {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "GLOO_SOCKET_IFNAME": "lo"}
    environment["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or Inductor spends seconds on probing a C++ compiler
    command = [sys.executable, "-m", "tilewright", "run", "-m", *map(str, words)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


def test_compiled_functions_agree_with_eager_ones(tmp_path):
    assert " passed" in run(tmp_path, "pytest", "-q", "--show-capture=no", HERE / "compiled_by_torch.py")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_train_together_and_compile_each_kernel_once(tmp_path):
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    run(tmp_path, "torch.distributed.run", "--nproc-per-node=2", *meeting, HERE / "two_ranks.py", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert len(first["compiled"] + second["compiled"]) == len(set(first["used"]) | set(second["used"])) >= 2
    assert set(first["used"]) & set(second["used"])
