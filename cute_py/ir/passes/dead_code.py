"""Remove the statements on which no instruction, check or jump depends."""

from __future__ import annotations

from collections import defaultdict

from cute_py.ir.expr import Expr, subexpressions
from cute_py.ir.operands import Registers
from cute_py.ir.passes.control_flow import branch
from cute_py.ir.passes.rewriting import Body, Scope, map_bodies, places
from cute_py.ir.statements import Call, Check, Declare, Exit, If, Loop, Statement, Write


def remove_dead_code(body: Body) -> Body:
    """Return the live part of `body`. A variable that only feeds itself is not live."""
    live = _mark(body)

    def sweep(old: Body) -> Body:
        return [swept(statement) for statement in old if statement in live]

    def swept(statement: Statement) -> Statement:
        if isinstance(statement, If):
            return branch(statement, sweep(statement.then), sweep(statement.otherwise))
        return map_bodies(statement, sweep)

    return sweep(body)


def _mark(body: Body) -> set[Statement]:
    parents: dict[Statement, Statement] = {}
    sources: dict[Expr | Registers, list[Statement]] = defaultdict(list)
    pending: list[Statement] = []
    for place, statement in places(Scope(body)):
        if place.scope.owner is not None:
            parents[statement] = place.outer.statement
        if isinstance(statement, Write | Declare):
            sources[statement.registers].append(statement)
        elif isinstance(statement, Call):
            for registers in statement.written_storage():
                sources[registers].append(statement)
        for result in statement.results():
            sources[result].append(statement)
        if _has_effect(statement):
            pending.append(statement)

    live: set[Statement] = set()
    seen: set[Expr] = set()
    while pending:
        statement = pending.pop()
        if statement in live:
            continue
        live.add(statement)
        if statement in parents:
            pending.append(parents[statement])
        for registers in statement.storage():
            pending += sources.pop(registers, ())
        for root in statement.expressions():
            for expr in subexpressions(root, seen):
                pending += sources.pop(expr, ())
    return live


def _has_effect(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return statement.instruction.effects.volatile
    return isinstance(statement, Check | Exit | Loop)  # a loop may never end
