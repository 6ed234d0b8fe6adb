"""Writes LLVM IR as text, and holds all contact with llvmlite."""
