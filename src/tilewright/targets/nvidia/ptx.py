"""Inline PTX in LLVM IR."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.llvm.emitter import Emitter, Reg, quoted

CONSTRAINTS = {
    "i1": "b",
    "i16": "h",
    "half": "h",
    "bfloat": "h",
    "i32": "r",
    "i64": "l",
    "ptr": "l",
    "float": "f",
    "double": "d",
}
CONVERGENT = "#1"  # the attribute group that keeps LLVM from moving a call across control flow


def operands(first: int, count: int) -> str:
    return "{" + ",".join([f"${at}" for at in range(first, first + count)]) + "}"


def call_asm(
    out: Emitter, text: str, constraints: str, results: Sequence[str], args: Sequence[Reg], pure: bool
) -> list[Reg]:
    type = results[0] if results else "void"
    if len(results) > 1:  # a named type, since each extractvalue spells it again
        type = f"%{results[0]}.x{len(results)}" if len(set(results)) == 1 else f"%{'.'.join(results)}"
        out.declare(f"{type} = type {{{','.join(results)}}}")
    code = f"asm {'sideeffect ' * (not pure)}{quoted(text)}, {quoted(constraints)}"
    call = f"call {type} {code}({', '.join(map(str, args))})"
    result = out.pure(type, call) if pure else out.effect(type, f"{call} {CONVERGENT}")
    if len(results) <= 1:
        return [result] * len(results)
    return [out.pure(each, f"extractvalue {type} {result.ref}, {at}") for at, each in enumerate(results)]


def asm(
    out: Emitter,
    text: str,
    *args: Reg,
    results: Sequence[str] = (),
    tied: Sequence[Reg] = (),
    when: Reg | None = None,
    pure: bool = False,
) -> list[Reg]:
    """Results are numbered first, then `args`. They start as `tied`, and stay so unless `when` holds."""
    if when is not None and when.number == 0:
        return list(tied)
    results = [reg.type for reg in tied] or results
    if when is not None and when.number is None:
        text, args = f"@${len(results) + len(args)} {text}", (*args, when)
    constraints = [f"={CONSTRAINTS[type]}" for type in results] + [CONSTRAINTS[arg.type] for arg in args]
    constraints += [*map(str, range(len(tied))), *([] if pure else ["~{memory}"])]
    return call_asm(out, text, ",".join(constraints), results, [*args, *tied], pure)
