"""Dead code elimination: of unreachable statements, redundant jumps and unused values."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from cute_py.ir import statements as ir
from cute_py.ir.analysis import ForwardAnalysis
from cute_py.ir.expr import Expr, subexpressions
from cute_py.ir.passes.rewriting import Body, expand, map_bodies
from cute_py.ir.simplify import build


def simplify_control_flow(body: Body) -> Body:
    """Return `body` with as little structure as its meaning needs."""
    analysis = _Reachability()
    analysis.run(body, True)
    reachable = expand(body, lambda x: [x] if x in analysis.reached else [])
    return _simplify_jumps(reachable, (), set())


class _Reachability(ForwardAnalysis[bool]):
    def __init__(self) -> None:
        super().__init__()
        self.reached: set[ir.Statement] = set()

    def transfer(self, statement: ir.Statement, state: bool) -> bool:
        self.reached.add(statement)
        return True

    def join(self, first: bool, second: bool) -> bool:
        return True


def _simplify_jumps(body: Body, ending: tuple[ir.Label, ...], targets: set[ir.Label]) -> Body:
    """Rewrite `body`, whose end is also the end of the blocks in `ending`."""
    backwards: Body = []
    for statement in reversed(body):
        ended = () if backwards else ending
        if isinstance(statement, ir.Exit):
            if statement.label not in ended:
                targets.add(statement.label)
                backwards.append(statement)
        elif isinstance(statement, ir.Block):
            inner = _simplify_jumps(statement.body, (*ended, statement.label), targets)
            if statement.label in targets:
                backwards.append(replace(statement, body=inner))
            else:
                backwards += reversed(inner)
        elif isinstance(statement, ir.If):
            then = _simplify_jumps(statement.then, ended, targets)
            otherwise = _simplify_jumps(statement.otherwise, ended, targets)
            if then or otherwise:
                backwards.append(_with_arms(statement, then, otherwise))
        else:
            backwards.append(map_bodies(statement, lambda b: _simplify_jumps(b, (), targets)))
    return backwards[::-1]


def _with_arms(original: ir.If, then: Body, otherwise: Body) -> ir.Statement:
    """Return `original` with new arms, swapped if the first is empty."""
    if then:
        return ir.If(original.condition, then, otherwise, line=original.line)
    return ir.If(build("invert", original.condition), otherwise, [], line=original.line)


def remove_dead_code(body: Body) -> Body:
    """Return the live part of `body`. A variable that only feeds itself is not live."""
    live = _mark(body)

    def sweep(old: Body) -> Body:
        swept = (map_bodies(statement, sweep) for statement in old if statement in live)
        return [_with_arms(x, *x.bodies) if isinstance(x, ir.If) else x for x in swept]

    return sweep(body)


def _mark(body: Body) -> set[ir.Statement]:
    # What each value, register array and nested statement keeps alive.
    sources: dict[Expr | ir.Registers | ir.Statement, list[ir.Statement]] = defaultdict(list)
    pending: list[ir.Statement] = []
    for statement in ir.walk(body):
        for nested in statement.bodies:
            sources |= {child: [statement] for child in nested}
        if isinstance(statement, ir.Write | ir.Declare):
            sources[statement.registers].append(statement)
        elif isinstance(statement, ir.Call):
            for registers in statement.written_storage():
                sources[registers].append(statement)
        for result in statement.results():
            sources[result].append(statement)
        is_volatile = isinstance(statement, ir.Call) and statement.instruction.effects.volatile
        # A loop is live since it may never end.
        if is_volatile or isinstance(statement, ir.Check | ir.Exit | ir.Loop):
            pending.append(statement)

    live: set[ir.Statement] = set()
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
