"""Dissolve the tracer's groups and folded branches, and drop what only the simulator wants."""

from __future__ import annotations

import copy

from cute_py.ir.expr import Const
from cute_py.ir.passes.rewriting import Body, map_bodies
from cute_py.ir.statements import Call, Check, Group, If, Statement


def flatten(body: Body, *, checks: bool) -> Body:
    """Return a copy of `body` in which no statement occurs twice and none is a `Group`."""

    def rewrite(old: Body) -> Body:
        new: Body = []
        for statement in old:
            if isinstance(statement, Group):
                new += rewrite(statement.body)
            elif isinstance(statement, If) and isinstance(statement.condition, Const):
                new += rewrite(statement.then if statement.condition.value else statement.otherwise)
            elif statement.body_fields:
                new.append(map_bodies(statement, rewrite))
            elif checks or not _is_for_simulator(statement):
                new.append(copy.copy(statement))
        return new

    return rewrite(body)


def _is_for_simulator(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return not statement.instruction.ptx
    return isinstance(statement, Check)
