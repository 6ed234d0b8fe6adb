"""Formats what `device_print` shows. Kernels call back into Python for it, so the text goes to `sys.stdout`."""

from __future__ import annotations

import ctypes

import numpy as np

from tilewright.interpreter.arithmetic import numpy_type
from tilewright.targets.cpu.abi import Site


def lines(site: Site, address: int, program: tuple[int, ...]) -> str:
    """`address` is that of the tile, in row-major order."""
    if site.type is None:
        return f"pid {program} {site.text}\n"
    element, shape = site.type
    data = ctypes.string_at(address, site.type.numel * element.size)
    if site.hex or element.is_pointer:
        texts = [f"0x{bits:0{2 * element.size}x}" for bits in np.frombuffer(data, f"u{element.size}").tolist()]
    else:
        texts = [f"{float(x):f}" if element.is_float else str(int(x)) for x in np.frombuffer(data, numpy_type(element))]
    positions = [f" idx ({', '.join(map(str, index))})" if index else "" for index in np.ndindex(shape)]
    return "".join(f"pid {program}{at} {site.text}: {text}\n" for at, text in zip(positions, texts, strict=True))
