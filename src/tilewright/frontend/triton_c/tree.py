"""The syntax tree of Triton-C."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.errors import Span
from tilewright.language.dtypes import dtype


@dataclass(eq=False)
class Node:
    span: Span

    def walk(self) -> Iterator[Node]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            for field in dataclasses.fields(node):
                held = getattr(node, field.name)
                pending += [item for item in (held if isinstance(held, list) else [held]) if isinstance(item, Node)]


# ---- Expressions


@dataclass(eq=False)
class Number(Node):
    value: int | float
    type: dtype | None = None  # from a suffix


@dataclass(eq=False)
class Name(Node):
    name: str


@dataclass(eq=False)
class Unary(Node):
    op: str
    operand: Node


@dataclass(eq=False)
class Dereference(Node):
    pointer: Node


@dataclass(eq=False)
class Binary(Node):
    op: str  # one of C's, the comma among them, or "..."
    left: Node
    right: Node


@dataclass(eq=False)
class Assign(Node):
    op: str  # "" for plain assignment, "+" for `+=` and `++`, and so on
    target: Node
    value: Node
    gives_old: bool = False


@dataclass(eq=False)
class Conditional(Node):
    test: Node
    then: Node
    otherwise: Node


@dataclass(eq=False)
class Cast(Node):
    type: dtype
    operand: Node


@dataclass(eq=False)
class Axes(Node):
    """`tile[:, newaxis]`."""

    tile: Node
    is_new: list[bool]


@dataclass(eq=False)
class Call(Node):
    name: str
    args: list[Node]
    length: Node | None = None  # of `get_global_range[length](axis)`


# ---- Statements. An expression is one too.


@dataclass(eq=False)
class Declaration(Node):
    name: str
    type: dtype
    shape: list[Node]
    is_const: bool
    multiple_of: int = 1  # promised by `align` or `multiple_of`
    value: Node | None = None


@dataclass(eq=False)
class Block(Node):
    statements: list[Node]
    has_scope: bool = True  # the declarations of `int a, b;` belong to the block around them


@dataclass(eq=False)
class If(Node):
    test: Node
    then: Node
    otherwise: Node | None


@dataclass(eq=False)
class Loop(Node):
    start: Node | None
    test: Node | None
    steps: list[Node]
    body: Node
    tests_first: bool = True


@dataclass(eq=False)
class Jump(Node):
    kind: str  # "break", "continue" or "return"
    value: Node | None = None


@dataclass(eq=False)
class Predicated(Node):
    test: Node
    statement: Node


# ---- The top level, which also has the declarations of constants


@dataclass(eq=False)
class Tunable(Node):
    name: str
    choices: list[int]


@dataclass(eq=False)
class Table(Node):
    name: str
    element: dtype
    length: int


@dataclass(eq=False)
class Function(Node):
    name: str
    result: dtype
    parameters: list[Declaration]
    body: Block
