"""Finding a lambda in its file, where one line may hold several."""

from __future__ import annotations

import ast
import copy
import functools
import types
import warnings
from typing import Any, cast

from cute_py.dsl.rewrite.templates import statements


def as_definition(code: types.CodeType, text: str) -> ast.FunctionDef | None:
    """Return a `def` that does what the lambda with `code` does, if `text` has it."""
    positions: list[Any] = list(code.co_positions())
    # The instructions that enter and leave the function have no width.
    spans = [((a, c), (b, d)) for a, b, c, d in positions if c is not None and (a, c) != (b, d)]

    def holds_all(body: Any) -> bool:
        first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(first <= start and end <= last for start, end in spans)

    found = [x for x in _lambdas(text) if x.lineno == code.co_firstlineno and holds_all(x.body)]
    if not spans or not found:
        return None
    node = copy.deepcopy(found[-1])  # the innermost
    (definition,) = statements("def function(): return $VALUE", node, VALUE=node.body)
    cast(ast.FunctionDef, definition).args = node.args
    return cast(ast.FunctionDef, definition)


@functools.lru_cache(16)
def _lambdas(text: str) -> list[ast.Lambda]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Lambda)]
    except SyntaxError:
        return []
