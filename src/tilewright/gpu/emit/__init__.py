"""Writes a plan as the LLVM IR that one thread runs. A target supplies `Instructions`."""
