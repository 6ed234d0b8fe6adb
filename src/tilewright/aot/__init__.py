"""Kernels built ahead of time, for programs that have no Python. docs/ahead-of-time.md describes them."""

from tilewright.aot.building import build, compile
from tilewright.aot.bundle import Bundle, read_manifest
from tilewright.aot.entry import BuildError

__all__ = ["BuildError", "Bundle", "build", "compile", "read_manifest"]
