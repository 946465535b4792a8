"""Dead code elimination: of unreachable statements, redundant jumps and unused values."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from cute_py.ir.analysis import ForwardAnalysis
from cute_py.ir.expr import Expr, subexpressions
from cute_py.ir.passes.rewriting import Body, expand, map_bodies
from cute_py.ir.simplify import build
from cute_py.ir.statements import (
    Block,
    Call,
    Check,
    Declare,
    Exit,
    If,
    Label,
    Loop,
    Registers,
    Statement,
    Write,
    walk,
)


def simplify_control_flow(body: Body) -> Body:
    """Return `body` with as little structure as its meaning needs."""
    analysis = _Reachability()
    analysis.run(body, True)
    reachable = expand(body, lambda x: [x] if x in analysis.reached else [])
    return _simplify_jumps(reachable, (), set())


class _Reachability(ForwardAnalysis[bool]):
    def __init__(self) -> None:
        super().__init__()
        self.reached: set[Statement] = set()

    def transfer(self, statement: Statement, state: bool) -> bool:
        self.reached.add(statement)
        return True

    def join(self, first: bool, second: bool) -> bool:
        return True


def _simplify_jumps(body: Body, ending: tuple[Label, ...], targets: set[Label]) -> Body:
    """Rewrite `body`, whose end is also the end of the blocks in `ending`."""
    backwards: Body = []
    for statement in reversed(body):
        ended = () if backwards else ending
        if isinstance(statement, Exit):
            if statement.label not in ended:
                targets.add(statement.label)
                backwards.append(statement)
        elif isinstance(statement, Block):
            inner = _simplify_jumps(statement.body, (*ended, statement.label), targets)
            if statement.label in targets:
                backwards.append(replace(statement, body=inner))
            else:
                backwards += reversed(inner)
        elif isinstance(statement, If):
            then = _simplify_jumps(statement.then, ended, targets)
            otherwise = _simplify_jumps(statement.otherwise, ended, targets)
            if then or otherwise:
                backwards.append(_with_arms(statement, then, otherwise))
        else:
            backwards.append(map_bodies(statement, lambda b: _simplify_jumps(b, (), targets)))
    return backwards[::-1]


def _with_arms(original: If, then: Body, otherwise: Body) -> Statement:
    """Return `original` with new arms, swapped if the first is empty."""
    if then:
        return If(original.condition, then, otherwise, line=original.line)
    return If(build("invert", original.condition), otherwise, [], line=original.line)


def remove_dead_code(body: Body) -> Body:
    """Return the live part of `body`. A variable that only feeds itself is not live."""
    live = _mark(body)

    def sweep(old: Body) -> Body:
        swept = (map_bodies(statement, sweep) for statement in old if statement in live)
        return [_with_arms(x, *x.bodies) if isinstance(x, If) else x for x in swept]

    return sweep(body)


def _mark(body: Body) -> set[Statement]:
    # What each value, register array and nested statement keeps alive.
    sources: dict[Expr | Registers | Statement, list[Statement]] = defaultdict(list)
    pending: list[Statement] = []
    for statement in walk(body):
        for nested in statement.bodies:
            sources |= {child: [statement] for child in nested}
        if isinstance(statement, Write | Declare):
            sources[statement.registers].append(statement)
        elif isinstance(statement, Call):
            for registers in statement.written_storage():
                sources[registers].append(statement)
        for result in statement.results():
            sources[result].append(statement)
        is_volatile = isinstance(statement, Call) and statement.instruction.effects.volatile
        if is_volatile or isinstance(statement, Check | Exit | Loop):  # a loop may never end
            pending.append(statement)

    live: set[Statement] = set()
    seen: set[Expr] = set()
    while pending:
        statement = pending.pop()
        if statement in live:
            continue
        live.add(statement)
        pending += sources.pop(statement, ())
        for registers in statement.storage():
            pending += sources.pop(registers, ())
        for root in statement.expressions():
            for expr in subexpressions(root, seen):
                pending += sources.pop(expr, ())
    return live
