"""The lifetime of LLVM's objects. A fault here ends the process, so the test has one of its own."""

import subprocess
import sys

IN_A_CYCLE = """
import gc
from tilewright.llvm import codegen, host

for _ in range(20):
    cycle = [codegen.parse("define void @f() { ret void }", host.machine(host.triple()))]
    cycle.append(cycle)
    del cycle
    gc.collect()
print("survived")
"""


def test_a_module_in_a_reference_cycle_is_freed_once():
    done = subprocess.run([sys.executable, "-c", IN_A_CYCLE], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "survived\n")
