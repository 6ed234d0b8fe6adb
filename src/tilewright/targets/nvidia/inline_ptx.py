"""The PTX of `inline_asm_elementwise`. LLVM ends the process on bad constraints, so they are checked here."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright import ir
from tilewright.errors import CompilationError
from tilewright.gpu.emit.words import from_words, to_words
from tilewright.llvm.elementwise import Arithmetic
from tilewright.llvm.emitter import Emitter, Reg, bits_of
from tilewright.targets.nvidia.ptx import call_asm

_CONSTRAINT_TYPES = {"b": "i1", "c": "i16", "h": "i16", "r": "i32", "l": "i64", "f": "float", "d": "double"}


def call_inline_ptx(arithmetic: Arithmetic, op: ir.InlineAsm, args: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
    """`op.pack` elements of each result, from as many of each argument."""
    out = arithmetic.out
    values = [word for elements in args for word in _packed(out, elements)]
    counts = [op.pack if dtype.bits >= 32 else -(-op.pack * dtype.size // 4) for dtype in op.dtypes]
    constraints, types = _checked_constraints(op, sum(counts), len(values))
    values = [_as_type(value, type) for value, type in zip(values, types[sum(counts) :], strict=True)]
    words = call_asm(out, op.text, constraints, types[: sum(counts)], values, pure=False)
    results = []
    for dtype, count in zip(op.dtypes, counts, strict=True):
        own, words, type = words[:count], words[count:], arithmetic.type(dtype)
        if dtype.bits >= 32 or op.pack == 1:
            results.append([_as_type(word, type) for word in own])
        else:
            results.append(from_words(out, [_as_type(word, "i32") for word in own], type))
    return results


def _checked_constraints(op: ir.InlineAsm, output_count: int, input_count: int) -> tuple[str, list[str]]:
    """As LLVM spells them, and the type of each operand."""
    constraints = [each.strip() for each in op.constraints.split(",") if each.strip()]
    outputs = [each for each in constraints if each[0] == "="]
    inputs = [each for each in constraints if each[0] not in "=~"]
    letters = [each.lstrip("=&") for each in outputs + inputs]
    letters = [letters[int(each)] if each.isdigit() and int(each) < len(outputs) else each for each in letters]
    if unknown := [letter for letter in letters if letter not in _CONSTRAINT_TYPES]:
        problem = f"bad constraints for inline PTX: {unknown[0]!r} names no kind of register"
        raise CompilationError(problem, op.span, "the letters are b, h, r, l, f and d")
    if (len(outputs), len(inputs)) != (output_count, input_count):
        problem = f"{op.constraints!r} must name {output_count} output and {input_count} input registers"
        raise CompilationError(f"bad constraints for inline PTX: {problem}", op.span)
    text = op.text.replace("$$", "")
    numbers = [int(number) for number in re.findall(r"\$\{?(\d+)", text)]
    if any(number >= len(letters) for number in numbers) or re.search(r"\$(?!\d|\{\d+\})", text):
        raise CompilationError(f"inline PTX may name only the operands $0 to ${len(letters) - 1}", op.span)
    spelled = ",".join(outputs + inputs + ([] if op.pure else ["~{memory}"])).replace("c", "h")
    return spelled, [_CONSTRAINT_TYPES[letter] for letter in letters]


def _packed(out: Emitter, elements: Sequence[Reg]) -> list[Reg]:
    bits = max(bits_of(elements[0].type), 8)
    if bits >= 32 or len(elements) == 1:
        return list(elements)
    return to_words(out, [*elements, *[elements[-1]] * (-len(elements) % (32 // bits))])


def _as_type(value: Reg, type: str) -> Reg:
    out = value.out
    bits = out.bitcast(value, f"i{bits_of(value.type)}")
    return value if value.type == type else out.bitcast(out.resize(bits, bits_of(type)), type)
