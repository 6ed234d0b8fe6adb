"""Questions that a function's syntax tree answers alone. Trees are parsed once, so the answers are remembered."""

from __future__ import annotations

import ast
import functools

_REMEMBERED = 4096


@functools.lru_cache(_REMEMBERED)
def assigned_names(root: ast.AST) -> tuple[str, ...]:
    """The variables that may get a new value inside `root`, in a fixed order."""
    names: dict[str, None] = {}
    for node in ast.walk(root):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            while isinstance(node, ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                names[node.id] = None
    return tuple(names)


@functools.lru_cache(_REMEMBERED)
def _last_free_reads(function: ast.FunctionDef) -> dict[str, int]:
    """The last line on which each name is read outside any loop that has it as its index."""
    last: dict[str, int] = {}
    pending: list[tuple[ast.AST, frozenset[str]]] = [(function, frozenset())]
    while pending:
        node, indices = pending.pop()
        if isinstance(node, ast.AugAssign):
            pending.append((node.value, indices))
            node = node.target
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            continue
        if isinstance(node, ast.Name) and node.id not in indices:
            last[node.id] = max(last.get(node.id, 0), node.lineno)
        elif isinstance(node, ast.For):
            inside = indices.union(assigned_names(node.target))
            pending += [(node.iter, indices), *[(statement, inside) for statement in node.body]]
        else:
            pending += [(child, indices) for child in ast.iter_child_nodes(node)]
    return last


def is_read_after(function: ast.FunctionDef, loop: ast.For, name: str) -> bool:
    """Might the loop's index be wanted once the loop has ended?"""
    return _last_free_reads(function).get(name, 0) > (loop.end_lineno or loop.lineno)
