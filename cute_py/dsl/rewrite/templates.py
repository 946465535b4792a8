"""Syntax trees made from text with holes in it."""

from __future__ import annotations

import ast
from typing import Any, cast

_HOLE = "_cute_hole_"  # templates also hold the user's names, which must not be taken for holes


class _Filler(ast.NodeTransformer):
    def __init__(self, holes: dict[str, Any]) -> None:
        self._holes = {_HOLE + name: syntax for name, syntax in holes.items()}

    def visit_Expr(self, node: ast.Expr) -> Any:
        block = self._holes.get(getattr(node.value, "id", ""))
        if isinstance(block, list):
            return block or ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        return self._holes.get(node.id, node)


def statements(template: str, at: Any, **holes: Any) -> list[ast.stmt]:
    """Parse `template` as if it stood at the node `at`, with syntax in place of each `$HOLE`."""
    module = ast.parse(template.replace("$", _HOLE))
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            place = {"lineno": at.lineno, "end_lineno": at.lineno, "col_offset": at.col_offset}
            vars(node).update(place, end_col_offset=at.col_offset)
    return _Filler(holes).visit(module).body


def expression(template: str, at: ast.AST, **holes: Any) -> ast.expr:
    """Like `statements`, for one expression."""
    (statement,) = statements(template, at, **holes)
    return cast(ast.Expr, statement).value
