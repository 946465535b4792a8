"""Dead code elimination: of unreachable statements, idle jumps, and values that nothing uses."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from cute_py.ir.expr import Expr, subexpressions
from cute_py.ir.operands import Registers
from cute_py.ir.passes.rewriting import Body, Scope, map_bodies, places
from cute_py.ir.simplify import build
from cute_py.ir.statements import (
    Block,
    Call,
    Check,
    Declare,
    Exit,
    If,
    Label,
    Labelled,
    Loop,
    Statement,
    Write,
)


def simplify_control_flow(body: Body) -> Body:
    """Return `body` with as little structure as its meaning needs."""
    reachable, _ = _reachable(body, set())
    return _without_idle_jumps(reachable, (), set())


def _reachable(body: Body, targets: set[Label]) -> tuple[Body, bool]:
    """Return the part of `body` that can run, and whether its end can be reached."""
    kept: Body = []
    for statement in body:
        goes_on = True
        if isinstance(statement, Exit):
            targets.add(statement.label)
            goes_on = False
        elif isinstance(statement, If):
            then, after_then = _reachable(statement.then, targets)
            otherwise, after_otherwise = _reachable(statement.otherwise, targets)
            statement = replace(statement, then=then, otherwise=otherwise)
            goes_on = after_then or after_otherwise
        elif isinstance(statement, Labelled):
            inner, reaches_end = _reachable(statement.body, targets)
            statement = replace(statement, body=inner)
            if isinstance(statement, Block | Loop) and statement.label not in targets:
                goes_on = reaches_end and isinstance(statement, Block)
        kept.append(statement)
        if not goes_on:
            return kept, False
    return kept, True


def _without_idle_jumps(body: Body, ending: tuple[Label, ...], targets: set[Label]) -> Body:
    """Rewrite `body`, whose end is also the end of the blocks in `ending`."""
    backwards: Body = []
    for statement in reversed(body):
        here = () if backwards else ending
        if isinstance(statement, Exit):
            if statement.label not in here:
                targets.add(statement.label)
                backwards.append(statement)
        elif isinstance(statement, Block):
            inner = _without_idle_jumps(statement.body, (*here, statement.label), targets)
            if statement.label in targets:
                backwards.append(replace(statement, body=inner))
            else:
                backwards += reversed(inner)
        elif isinstance(statement, If):
            then = _without_idle_jumps(statement.then, here, targets)
            otherwise = _without_idle_jumps(statement.otherwise, here, targets)
            if then or otherwise:
                backwards.append(branch(statement, then, otherwise))
        else:
            backwards.append(map_bodies(statement, lambda b: _without_idle_jumps(b, (), targets)))
    return backwards[::-1]


def branch(original: If, then: Body, otherwise: Body) -> Statement:
    """Return `original` with new arms, swapped if the first is empty."""
    if then:
        return If(original.condition, then, otherwise, line=original.line)
    return If(build("invert", original.condition), otherwise, [], line=original.line)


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
