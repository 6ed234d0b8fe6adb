"""Tilewright under Triton's name, for code that is to run unchanged. docs/drop-in.md describes it."""

from tilewright.compat.alias import AliasError, alias_triton

__all__ = ["AliasError", "alias_triton"]
