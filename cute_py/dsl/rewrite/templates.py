"""Making and editing syntax trees. A template is source text with a `$HOLE` for each subtree."""

import ast
from collections.abc import Callable, Iterable, Sequence
from typing import cast

Syntax = ast.AST | Sequence[ast.stmt]
Located = ast.stmt | ast.expr | ast.excepthandler
"""A node that has a position in the source."""

_HOLE = "_cute_hole_"  # templates also hold the user's names, which must not be taken for holes


class _Filler(ast.NodeTransformer):
    def __init__(self, holes: dict[str, Syntax]) -> None:
        self._holes = {_HOLE + name: syntax for name, syntax in holes.items()}

    def visit_Expr(self, node: ast.Expr) -> Syntax:
        block = self._holes.get(getattr(node.value, "id", ""))
        if isinstance(block, list):
            return block or ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Syntax:
        return self._holes.get(node.id, node)


def statements(template: str, at: Located, **holes: Syntax) -> list[ast.stmt]:
    """Parse `template` as if it stood at the node `at`, and fill its holes."""
    module = ast.parse(template.replace("$", _HOLE))
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=at.lineno, col_offset=at.col_offset)
            vars(node).update(end_lineno=at.lineno, end_col_offset=at.col_offset)
    _Filler(holes).visit(module)
    return module.body


def expression(template: str, at: Located, **holes: Syntax) -> ast.expr:
    """Like `statements`, for one expression."""
    (statement,) = statements(template, at, **holes)
    return cast(ast.Expr, statement).value


def replace_children(
    parent: ast.AST, fields: Iterable[str], replace: Callable[[object], Sequence[object]]
) -> None:
    """Replace each child in these fields. One in a list may be replaced by several."""
    for field in fields:
        child = getattr(parent, field, None)
        if isinstance(child, list):
            setattr(parent, field, [new for old in child for new in replace(old)])
        elif isinstance(child, ast.AST):
            setattr(parent, field, replace(child)[0])
