"""Runs kernels that are written as IR text."""

from types import SimpleNamespace

import numpy as np

from support.targets import storage_of
from tilewright import interpreter
from tilewright.ir.parser import parse


def interpret(kernel, *args, grid=(1,), **options):
    kernel = parse(kernel) if isinstance(kernel, str) else kernel
    regions = [
        SimpleNamespace(name=param.name, address=whole.ctypes.data, size=whole.size, writable=arg.flags.writeable)
        for param, arg in zip(kernel.params, args, strict=True)
        if isinstance(arg, np.ndarray)
        for whole in [storage_of(arg)]
    ]
    numbers = [arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in args]
    interpreter.run(kernel, grid, numbers, regions, **options)
