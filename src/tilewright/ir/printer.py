"""The text form of the IR, which `parser` reads back.

    kernel "scale"(%x: *f32 {divisor=16}, %n: i32) {
      %0 = arange length=8 : i32[8]
      %1 = binary "add", %0, %0 : i32[8]
      ...
    }

An op's fields follow in the order of their declaration, with its blocks last. Operands and `fn` go without their
names as far as they lead; fields that have their default are left out.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Sequence

from tilewright.ir.core import Block, Facts, Kernel, Op, Value
from tilewright.ir.types import Type


def to_text(kernel: Kernel, annotate: Callable[[Value], str] | None = None) -> str:
    """`annotate` gives a comment for a result, such as its layout."""
    printer = _Printer(annotate)
    params = [printer.declare(param) + _facts(facts) for param, facts in zip(kernel.params, kernel.facts, strict=True)]
    printer.lines.append(f"kernel {json.dumps(kernel.name)}({', '.join(params)}) {{")
    printer.body(kernel.body, "  ")
    return "\n".join([*printer.lines, "}", ""])


def _facts(facts: Facts) -> str:
    known = [
        f"{f.name}={getattr(facts, f.name)}" for f in dataclasses.fields(facts) if getattr(facts, f.name) != f.default
    ]
    return f" {{{', '.join(known)}}}" if known else ""


class _Printer:
    def __init__(self, annotate: Callable[[Value], str] | None) -> None:
        self.annotate = annotate
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.taken: set[str] = set()

    def name(self, value: Value) -> str:
        if value not in self.names:
            stem = re.sub(r"[^A-Za-z0-9_]", "_", value.name)
            fresh = stem and not stem[0].isdigit() and stem not in self.taken
            self.taken.add(stem)
            self.names[value] = f"%{stem}" if fresh else f"%{stem}{'.' * bool(stem)}{len(self.names)}"
        return self.names[value]

    def declare(self, value: Value) -> str:
        return f"{self.name(value)}: {value.type}"

    def names_of(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.name, values))

    def item(self, held: object) -> str:
        if isinstance(held, Value):
            return self.name(held)
        if isinstance(held, str):
            return json.dumps(held)
        if isinstance(held, tuple) and not isinstance(held, Type):
            return f"({', '.join(map(self.item, held))})"
        return str(held)

    def op(self, op: Op, indent: str) -> None:
        fields, positional = [], True
        for field in dataclasses.fields(op)[2:]:
            held = getattr(op, field.name)
            if field.name in op.block_fields or (type(held) is type(field.default) and held == field.default):
                positional = False
                continue
            positional &= isinstance(held, Value) or field.name == "fn"
            fields.append(self.item(held) if positional else f"{field.name}={self.item(held)}")
        line = f"{op.mnemonic} {', '.join(fields)}".rstrip()
        if op.results:
            line = f"{self.names_of(op.results)} = {line} : {', '.join(str(result.type) for result in op.results)}"
        notes = [note for result in op.results if self.annotate and (note := self.annotate(result))]
        self.lines.append(indent + line + (f"  // {'; '.join(notes)}" if notes else ""))
        for name, block in zip(op.block_fields, op.blocks, strict=True):
            self.lines.append(f"{indent}{name}({', '.join(map(self.declare, block.args))}) {{")
            self.body(block, indent + "  ")
            self.lines.append(indent + "}")

    def body(self, block: Block, indent: str) -> None:
        for op in block.ops:
            self.op(op, indent)
        if block.yields:
            self.lines.append(f"{indent}yield {self.names_of(block.yields)}")
