"""Runs GPU code on the CPU, and reports what would be undefined on a GPU. See docs/simulator.md.

`engine/` knows lanes, memory and scheduling; `ptx/` knows NVIDIA's instruction set. Neither imports the compiler,
so a misreading of the hardware has to be made twice before it goes unnoticed.
"""

from .engine.memory import Region
from .errors import SimulationError
from .ptx.launch import run_ptx
from .ptx.tensor_map import encode_tensor_map

__all__ = ["Region", "SimulationError", "encode_tensor_map", "run_ptx"]
