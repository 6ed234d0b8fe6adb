"""Turns a grid such as "cdiv(M, BM), cdiv(N, BN)" into C. It is parsed, and never pasted or run."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from tilewright.aot import ctext
from tilewright.aot.entry import BuildError

_OPERATORS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.FloorDiv: "divide", ast.Mod: "modulo"}
_FUNCTIONS = ("cdiv", "min", "max")
_HINT = "a grid is up to three formulas of integer arguments and constants, with + - * // % cdiv min max"


def grid_in_c(text: str, integers: Mapping[str, str]) -> list[str]:
    """Three expressions of type int64_t. `integers` has the C for each name that the grid may use."""

    def spell(node: ast.expr) -> str:
        match node:
            case ast.Constant(int(value)) if value < 2**63:
                return ctext.integer(int(value))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return f"grid_{_OPERATORS[type(operator)]}({spell(left)}, {spell(right)})"
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [left, right], []) if name in _FUNCTIONS:
                return f"grid_{name}({spell(left)}, {spell(right)})"
        if (name := ast.unparse(node)) in integers:
            return integers[name]
        raise BuildError(f"the grid cannot use {name!r}", hint=f"{_HINT}; the integers are {', '.join(integers)}")

    try:
        tree = ast.parse(text.strip(), mode="eval").body
        extents = [spell(node) for node in (tree.elts if isinstance(tree, ast.Tuple) else [tree])]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise BuildError(f"the grid {text[:80]!r} is not a formula", hint=_HINT) from None
    if not 1 <= len(extents) <= 3:
        raise BuildError(f"the grid has {len(extents)} axes", hint=_HINT)
    return [*extents, "1", "1"][:3]
