"""Builds IR from a few lines of a kernel's body, and runs it in the interpreter."""

import textwrap

import numpy as np
from support.ir_text import interpret
from support.sources import load

import tilewright.language as tl
from tilewright import ir
from tilewright.frontend import Parameter, Settings, build_kernel

DEFAULT_SETTINGS = Settings()


def function_of(body, names, before=""):
    header = f"{textwrap.dedent(before)}\n@tw.jit\ndef kernel({', '.join(names)}):\n"
    return load(header + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ") + "\n")["kernel"]


def build(body, before="", settings=DEFAULT_SETTINGS, **types):
    """Each keyword is a parameter: a type as a signature spells it, or else a constant."""
    arguments = {name: Parameter(tl.str_to_ty(x)) if isinstance(x, str) else x for name, x in types.items()}
    kernel = build_kernel(function_of(body, types, before), arguments, settings)
    ir.verify(kernel)
    return kernel


def results(body, count=1, dtype=np.int64, before="", **integers):
    """What `body` leaves in the array `out`, given run-time int32 arguments."""
    out = np.zeros(count, dtype)
    pointer = f"*{tl.str_to_ty(out.dtype.name).short_name}"
    interpret(build(body, before, out=pointer, **dict.fromkeys(integers, "i32")), out, *integers.values())
    return out.tolist()


def ops(kernel, kind):
    return [op for op in kernel.walk() if isinstance(op, kind)]
