"""Ordering a loop's wgmmas so that they run under the arithmetic between them.

Products gather at the two ends of the body. The loop is then skewed: those at its end move into the
next iteration, as P @ V does in FlashAttention-3, and so all are issued together.
"""

from __future__ import annotations

import math
from dataclasses import replace
from os import environ as X

from cute_py import ir
from cute_py.errors import at_line
from cute_py.ir.passes import Body, Cloner
from cute_py.pipeline import MIN_STAGES
from cute_py.tile.ir.liveness import register_pressure, words
from cute_py.tile.ir.schedule import Await, Recall, Release
from cute_py.tile.ir.statements import (
    DeclareTile,
    Dot,
    Load,
    ReadTile,
    TileStatement,
    WriteTile,
    bodies_in,
    is_async,
)
from cute_py.tile.ir.values import TileVariable, symbols_in
from cute_py.tile.passes import budget, staging
from cute_py.tile.program import Program


def gather_products(program: Program) -> None:
    """Move products of tiles in memory up to a body's first, and accumulations down to its last."""
    for body in bodies_in(program.body):
        dots = [x for x in body if isinstance(x, Dot) and is_async(x)]
        for dot in dots[1:]:
            if dot.acc is None and dot.a.shared and dot.b.shared and "h" not in X.get("X", ""):
                _hoist(program, body, body.index(dots[0]) + 1, body.index(dot) + 1)
        for dot in dots[:-1]:
            start, stop = body.index(dot), body.index(dots[-1])
            passed = body[start + 1 : stop]
            if dot.acc and not any(x.bodies or staging.uses(x, [dot.result]) for x in passed):
                if 's' not in X.get('X',''): body[start:stop] = [*passed, dot]


def _hoist(program: Program, body: Body, start: int, stop: int) -> None:
    """Put the last of some statements first, with the loads that it needs, if registers last."""
    before = body[start:stop]
    needed = set(symbols_in(*before[-1].expressions()))
    moved = [before[-1]]
    for statement in reversed(before[:-1]):
        if statement.bodies or any(x.writes for x in statement.memory_effects()):
            return
        if not needed.isdisjoint(statement.results()):
            if not isinstance(statement, Load):
                return
            moved.insert(0, statement)
            needed.update(symbols_in(*statement.expressions()))
    body[start:stop] = [*moved, *(x for x in before if x not in moved)]
    if not _fits(program):
        body[start:stop] = before


def _fits(program: Program, more: int = 0) -> bool:
    needed = register_pressure(program.body, program.threads) + more
    return needed <= budget.tile_registers(program)


def skew_loops(program: Program) -> None:
    """Skew each loop that begins with products from memory and ends with some from registers."""
    for body in bodies_in(program.body) if program.producer and "k" not in X.get("X", "") else ():
        for loop in [x for x in body if isinstance(x, ir.For)]:
            if (parts := _cut(loop.body)) and _fits(program):
                position = body.index(loop)
                # Behind the head, the tail holds its operands all through the arithmetic.
                held = sum(words(x.a, program.threads) for x in parts[2] if isinstance(x, Dot))
                body[position] = _skewed(loop, *parts, not _fits(program, held) or "t" in X.get("X", ""))
                with at_line(loop.line):
                    program.note("loop", "skewed, so that its last product runs with the next first")


def _cut(body: Body) -> tuple[Body, Body, Body] | None:
    """Return the head, up to the first arithmetic; the middle; and the tail, which may be put off."""
    dots = [x for x in body if isinstance(x, Dot) and is_async(x)]
    if len(dots) < 2 or any(x.bodies or isinstance(x, ir.Exit) for x in body):
        return None
    last = [x for x in dots if x.acc and not x.a.shared]
    results = [x.result for x in last]
    waits = [x for x in body if isinstance(x, Await) and any(staging.uses(y, x.outputs) for y in last)]
    rings = [x.ring for x in waits]
    tail: Body = [
        x
        for x in body
        if x in last
        or (isinstance(x, WriteTile) and x.source in results)
        or (isinstance(x, Release) and x.ring in rings)
    ]
    rest = [x for x in body if x not in tail]
    if not last or dots[0] in last or any(staging.uses(x, results) for x in rest):
        return None
    is_own = all([x.ring for x in body if isinstance(x, Await)].count(x) == 1 for x in rings)
    if not (is_own and all(x.has_producer and x.stages >= MIN_STAGES for x in rings)):
        return None
    inner = {x for statement in rest if not isinstance(statement, Await) for x in statement.results()}
    if any(x.shared and x in inner for dot in last for x in dot.operands()):
        return None

    # What the tail sets is read as late as may be, and its tiles are waited for just before that.
    # The wait's branch keeps the assembler from waiting for the tail ahead of the arithmetic.
    written = [x.variable for x in tail if isinstance(x, WriteTile)]
    if any(isinstance(x, WriteTile) and x.variable in written for x in rest):
        return None
    reads = [x for x in rest if isinstance(x, ReadTile) and x.variable in written]
    late: Body = [x for x in waits if not any(staging.uses(y, x.outputs) for y in rest)]
    rest = [x for x in rest if x not in reads and x not in late]
    values = [x.result for x in reads]
    needed = next((i for i, x in enumerate(rest) if staging.uses(x, values)), len(rest))
    end = rest.index(dots[0])
    for position, statement in enumerate(rest[end:], end):
        if is_async(statement):
            end = position + 1
        elif isinstance(statement, TileStatement) and not isinstance(statement, Await | Release):
            break
    if needed < end:
        return None
    return rest[:end], [*rest[end:needed], *late, *reads, *rest[needed:]], tail


def _skewed(loop: ir.For, head: Body, middle: Body, tail: Body, is_tail_first: bool) -> ir.If:
    """Return the first iteration, a loop of the others with the tail before each, and the last tail."""
    dots = [x for x in tail if isinstance(x, Dot)]
    results = [x.result for x in dots]
    operands = dict.fromkeys(x for dot in dots for x in dot.operands() if x not in results)
    variables = {
        x: TileVariable("operand", x.dtype, shape=x.shape, layout=x.layout)
        for x in operands
        if not x.shared
    }
    saves: Body = [WriteTile(own, x, line=loop.line) for x, own in variables.items()]
    waits = [x for x in (*head, *middle) if isinstance(x, Await) and operands.keys() & {*x.outputs}]
    recalls: Body = [Recall(x.ring, x.outputs, line=x.line) for x in waits]
    restores: Body = [ReadTile(x, own, line=loop.line) for x, own in variables.items()]

    def put_off() -> tuple[Body, Body]:
        cloner = Cloner()
        return cloner.body(recalls), cloner.body([*restores, *tail])

    first = Cloner({loop.index: ir.assume(loop.start, loop.index.facts)})
    named, delayed = put_off()
    ends = [*delayed, *head] if is_tail_first else [*head, *delayed]
    second = ir.build("add", loop.start, loop.step)
    second = ir.Op("assume", (second,), second.dtype, loop.index.facts._replace(high=math.inf))
    body = [
        *map(DeclareTile, variables.values()),
        *first.body([*head, *middle, *saves]),
        replace(loop, start=second, body=[*named, *ends, *middle, *saves]),
        *(x for part in put_off() for x in part),
    ]
    return ir.If(ir.build("lt", loop.start, loop.stop), body, [], line=loop.line)
