"""The two ways in which the passes rewrite a body without changing the original."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TypeAlias

from cute_py.ir.statements import Statement

Body: TypeAlias = list[Statement]


def map_bodies(statement: Statement, rewrite: Callable[[Body], Body]) -> Statement:
    """Return `statement` with each of its bodies rewritten, as a copy if it has any."""
    if not statement.body_fields:
        return statement
    changed = copy.copy(statement)
    for name in statement.body_fields:
        setattr(changed, name, rewrite(getattr(statement, name)))
    return changed


def expand(body: Body, rule: Callable[[Statement], Iterable[Statement]]) -> Body:
    """Return a copy of `body` with `rule(statement)` for each statement, outer ones first."""
    new = (x for statement in body for x in rule(statement))
    return [map_bodies(x, lambda nested: expand(nested, rule)) for x in new]
