"""`--pretend-cuda` changes a whole process, so its cases run in one of their own."""

import pathlib
import subprocess
import sys

import pytest


def test_programs_written_for_a_gpu():
    pytest.importorskip("torch")
    cases = pathlib.Path(__file__).with_name("pretended_cuda.py")
    command = [sys.executable, "-m", "tilewright", "run", "--pretend-cuda", "-m", "pytest", "-q", "--tb=short", cases]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "8 passed" in done.stdout, done.stdout + done.stderr
