"""From a kernel and its signatures to compiled variants."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright import runtime
from tilewright.aot import ctext, launcher
from tilewright.aot.bundle import Bundle, make_bundle
from tilewright.aot.entry import BuildError, make_entry
from tilewright.language.constants import unwrap
from tilewright.runtime import ASTSource, CompiledKernel, GPUTarget, JITFunction, KernelInterface, descriptions
from tilewright.runtime.jit import undecorated
from tilewright.runtime.options import OPTION_NAMES, options_given, unknown_keyword
from tilewright.runtime.source import signature_entries
from tilewright.schedule import Schedule

Signature = str | Mapping[str, Any]


def compile(
    src: ASTSource | KernelInterface,
    target: GPUTarget | str | None = None,
    options: Any = None,
    *,
    signature: Signature | None = None,
    constants: Mapping[Any, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    **more: Any,
) -> CompiledKernel:
    """Compiles for `target`, which need not be present, or by default for the current device.

    `src` is an `ASTSource`, or a kernel with a `signature` such as "*fp32:16, i32, 1024". Other keywords are launch
    options. With `out`, a bundle for C programs is written to that folder, and `build`'s keywords are taken too.
    """
    if isinstance(src, ASTSource) and (signature is not None or constants or out is not None):
        raise TypeError("signature, constants and out go with a kernel, not with an ASTSource")
    if not isinstance(src, ASTSource) and not isinstance(signature, str | Mapping):
        problem = "compile takes an ASTSource, or a kernel and one signature"
        raise TypeError(f"{problem}; tilewright.aot.build takes several")
    more = options_given(options) | _checked(more, out)
    if isinstance(src, ASTSource):
        return runtime.compile(src, target, more)
    assert signature is not None
    if out is None:
        return runtime.compile(_source(_function_in(src), signature, constants or {}), target, more)
    bundle = build(src, signature, target, constants=constants, **more)
    bundle.write(out)
    return bundle.kernels[-1]


def _checked(keywords: dict[str, Any], out: object = None) -> dict[str, Any]:
    for name in keywords:
        if name not in OPTION_NAMES and (out is None or name not in ("name", "grid", "disjoint")):
            raise unknown_keyword(name, ())
    return keywords


def build(
    kernel: KernelInterface,
    signatures: Signature | Sequence[Signature],
    target: GPUTarget | str | None = None,
    *,
    constants: Mapping[Any, Any] | None = None,
    name: str | None = None,
    grid: str | None = None,
    disjoint: bool = False,
    **options: Any,
) -> Bundle:
    """Compiles a variant for each signature, behind one C function that picks the strictest that fits its arguments.

    `grid` gives the grid as formulas, such as "cdiv(n, BLOCK)"; without it the C function takes three extents.
    `disjoint` is the caller's promise that no array which the kernel writes overlaps another. It cannot be checked.
    """
    function = _function_in(kernel)
    name = function.__name__.lstrip("_") if name is None else name
    if not ctext.is_usable_name(name) or ctext.is_in_the_c_library(name) or launcher.is_own_name(name):
        problem = f"a bundle's C function cannot be called {name!r}: that name is taken, or is none in C"
        raise BuildError(problem, function.span, "give the bundle another name")
    listed = [signatures] if isinstance(signatures, str | Mapping) else list(signatures)
    if not listed:
        raise BuildError("a bundle needs at least one signature", function.span)
    if options.get("check_bounds"):
        raise BuildError("only a launch from Python can check bounds", function.span, "leave check_bounds out")
    options = _checked(options) | {"debug": options.get("debug") or function.debug}

    def compiled(arguments: Mapping[str, Any]) -> CompiledKernel:
        source = ASTSource.from_descriptions(function, arguments)
        result = runtime.compile(source, target, options)
        if result.binary.cluster > 1 and not result.binary.resident_blocks:  # a manifest has one block for a program
            if result.options.schedule.cluster:
                raise BuildError("in a bundle, a cluster cannot share a row", function.span, "leave `cluster` out")
            unshared = result.options.schedule | Schedule(cluster=1)
            result = runtime.compile(source, target, options | {"schedule": unshared})
        if result.target == "interpreter":
            raise BuildError("the interpreter has no code to build", hint="name a target such as cpu or sm_90")
        return result

    kernels: dict[str, CompiledKernel] = {}
    for signature in listed:
        arguments = _source(function, signature, constants or {}).arguments
        if disjoint:
            arguments = descriptions.with_disjointness(arguments, arguments.keys(), True)
        # A launch from Python knows more of its integers. Where that gives other code, the C function looks too.
        non_negative = descriptions.with_non_negative_integers(arguments)
        variants = list(map(compiled, (arguments, non_negative, descriptions.with_whole_rows(non_negative))))
        by_code: dict[str, CompiledKernel] = {}
        for variant in (variants[0].for_any_launch(), *variants):
            by_code.setdefault(variant.asm.get("llir", ""), variant)
        kernels |= {variant.hash: variant for variant in reversed(by_code.values())}
    return make_bundle(make_entry(name, list(kernels.values()), grid))


def _function_in(kernel: object) -> JITFunction:
    if (function := undecorated(kernel)) is None:
        raise TypeError(f"only a @jit function can be compiled, not {type(kernel).__name__}")
    return function


def _source(function: JITFunction, signature: Signature, constants: Mapping[Any, Any]) -> ASTSource:
    """A signature in text passes over the parameters that `constants` gives."""
    if not isinstance(signature, str):
        return ASTSource(function, signature, constants)
    names = dict(enumerate(function.arg_names))
    named = {names.get(key, key): unwrap(value) for key, value in constants.items()}
    if unknown := [key for key in named if key not in function.arg_names]:
        raise BuildError(f"{function.__name__} has no parameter {unknown[0]!r}", function.span)
    entries = signature_entries(signature)
    for at, name in names.items():
        if name in named and at <= len(entries):
            entries.insert(at, "None")
        elif name in named:
            raise BuildError(f"the signature has no type for {names[len(entries)]}", function.span)
    return ASTSource.from_descriptions(function, ASTSource.from_text(function, ",".join(entries)).arguments | named)
