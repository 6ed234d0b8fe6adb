"""Launching without Python: one small table-driven program, built with LLVM and loaded as a CPython builtin."""

from tilewright.runtime.native.launcher import Launcher, Seen, Terms, expect_many_launches

__all__ = ["Launcher", "Seen", "Terms", "expect_many_launches"]
