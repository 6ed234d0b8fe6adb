"""The kernels of the speed comparison, for Tilewright or for Triton to compile."""

import ast
import functools
import importlib
import pathlib
import types

SOURCE = pathlib.Path(__file__).parents[2] / "benchmarks/kernels.py"


@functools.cache
def yardstick(package="tilewright"):
    """Only the kernels of that file: the rest of it needs PyTorch."""
    tree, module = ast.parse(SOURCE.read_text()), types.ModuleType("yardstick")
    tree.body = [node for node in tree.body if getattr(node, "decorator_list", None)]
    module.triton, module.tl = map(importlib.import_module, (package, f"{package}.language"))
    module.Tile = module.tl.tensor
    exec(compile(tree, SOURCE, "exec"), vars(module))
    return module
