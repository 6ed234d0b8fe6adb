"""The instruction sets of AMD's CDNA and RDNA GPUs, as LLVM spells them. A wave is the engine's warp."""

from .launch import run_amdgcn

__all__ = ["run_amdgcn"]
