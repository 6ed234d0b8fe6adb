"""The kernels of the speed comparison, with their imports pointing at Tilewright."""

import functools
import importlib.util
import pathlib
import re
import tempfile

import pytest


@functools.cache
def yardstick():
    pytest.importorskip("torch")
    source = (pathlib.Path(__file__).parents[2] / "benchmarks/kernels.py").read_text()
    source = re.sub(r"^import triton$", "import tilewright as triton", source, flags=re.M)
    folder = tempfile.TemporaryDirectory()
    copy = pathlib.Path(folder.name, "kernels.py")
    copy.write_text(re.sub(r"^import triton\.", "import tilewright.", source, flags=re.M))
    spec = importlib.util.spec_from_file_location("our_yardstick", copy)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.folder = folder  # kernels read their source when first compiled
    return module
