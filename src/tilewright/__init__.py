"""Tilewright: the Triton tile language, compiled to GPUs and CPUs."""
