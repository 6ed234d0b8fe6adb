import subprocess
import sys

import pytest

SCRIPT = """import sys
import numpy as np
import triton
import triton.language as tl

@triton.jit
def fill(out, n):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + i, 1, mask=i < n)

for n in sys.argv[1:]:
    fill[(2,)](np.zeros(10, np.int32), int(n))
print("finished")
sys.exit()
"""


@pytest.mark.parametrize(
    "sizes, status, report",
    [
        (["10"], 0, ["no faults in 1 launch\n"]),
        (["11", "12"], 1, ["script.py:9:5: error: out-of-bounds store to out[10]", "1 fault in 2 launches"]),
        ([], 2, ["nothing was checked"]),
    ],
)
def test_status_and_report(tmp_path, sizes, status, report):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "tilewright", "check", str(tmp_path / "script.py"), *sizes]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (status, "finished\n"), done.stderr
    assert all(text in done.stderr for text in report), done.stderr
