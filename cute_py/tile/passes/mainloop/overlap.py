"""Ordering a loop's wgmmas so that they run under the arithmetic between them.

Products of tiles in memory move up to the top of the body. The loop is then skewed: those that
accumulate move into the next iteration, as P @ V does in FlashAttention-3, and so all are issued
together.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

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
    Map,
    ReadTile,
    TileStatement,
    WriteTile,
    bodies_in,
    has_operands_in_place,
    is_async,
)
from cute_py.tile.ir.values import TileVariable, symbols_in
from cute_py.tile.passes import budget
from cute_py.tile.passes.memory import staging
from cute_py.tile.program import Program

_SPARE_FOR_SKEW = 8  # registers, without which the assembler serialises the wgmmas


def hoist_products(program: Program) -> None:
    """Move each product of two tiles in memory up to the first of its body."""
    for body in bodies_in(program.body):
        dots = [x for x in body if isinstance(x, Dot) and is_async(x)]
        for dot in dots[1:]:
            if dot.acc is None and dot.a.shared and dot.b.shared:
                _hoist(program, body, body.index(dots[0]) + 1, body.index(dot) + 1)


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
    if register_pressure(program.body, program.threads) > budget.tile_registers(program):
        body[start:stop] = before


def skew_loops(program: Program) -> None:
    """Skew each loop that begins with products from memory and ends with some from registers."""
    if not program.producer or program.blocks > 1:  # another block fills the gaps for nothing
        return
    for body in bodies_in(program.body):
        for loop in [x for x in body if isinstance(x, ir.For)]:
            if not (parts := _cut(loop.body)):
                continue
            pressure = register_pressure(program.body, program.threads, [loop])
            if (spare := budget.tile_registers(program) - pressure) < _SPARE_FOR_SKEW:
                continue
            # Behind the head, the tail holds its operands all through the arithmetic.
            held = sum(words(x.a, program.threads) for x in parts.tail if isinstance(x, Dot))
            position = body.index(loop)
            body[position : position + 1] = _skewed(loop, *parts, is_tail_first=held > spare)
            with at_line(loop.line):
                program.note("loop", "skewed, so that its last product runs with the next first")


class _Parts(NamedTuple):
    """A loop's body: up to its first arithmetic, the rest, and what of that may be put off."""

    head: Body
    middle: Body
    tail: Body


def _cut(body: Body) -> _Parts | None:
    if any(x.bodies or isinstance(x, ir.Exit) for x in body) or not (tail := _tail(body)):
        return None
    rest = [x for x in body if x not in tail]
    # What the tail sets is read as late as may be, and its tiles are waited for just before that.
    # The wait's branch keeps the assembler from waiting for the tail ahead of the arithmetic.
    written = [x.variable for x in tail if isinstance(x, WriteTile)]
    reads = [x for x in rest if isinstance(x, ReadTile) and x.variable in written]
    late = [x for x in _waits_for(tail, rest) if not any(staging.uses(y, x.outputs) for y in rest)]
    rest = [x for x in rest if x not in reads and x not in late]
    values = [x.result for x in reads]
    needed = next((i for i, x in enumerate(rest) if staging.uses(x, values)), len(rest))
    end = 0
    for position, statement in enumerate(rest):
        if is_async(statement):
            end = position + 1
        elif (
            end
            and isinstance(statement, TileStatement)
            and not isinstance(statement, Await | Release)
        ):
            break
    if not 0 < end <= needed or any(
        isinstance(x, WriteTile) and x.variable in written for x in rest
    ):
        return None
    return _Parts(rest[:end], [*rest[end:needed], *late, *reads, *rest[needed:]], tail)


def _waits_for(users: Body, body: Body) -> list[Await]:
    return [
        x for x in body if isinstance(x, Await) and any(staging.uses(y, x.outputs) for y in users)
    ]


def _tail(body: Body) -> Body:
    """Return the accumulations from registers, with their writes and releases, if all can wait."""
    dots = [x for x in body if isinstance(x, Dot) and is_async(x) and x.acc and not x.a.shared]
    results = [x.result for x in dots]
    writes = [x for x in body if isinstance(x, WriteTile) and x.source in results]
    waits = _waits_for([*dots], body)
    rings = [x.ring for x in waits]
    releases = [x for x in body if isinstance(x, Release) and x.ring in rings]
    is_apart = (
        len({x.acc for x in dots}) == len({x.source for x in writes}) == len(writes) == len(dots)
    )
    is_final = not any(staging.uses(x, results) for x in body if x not in writes)
    is_kept = len(releases) == len(rings) and all(x.stages >= MIN_STAGES for x in rings)
    others = {x for own in body if own not in waits for x in own.results()}
    is_staged = not any(x.b in others for x in dots)
    is_placed = all(map(has_operands_in_place, dots))
    if not (is_apart and is_final and is_kept and is_staged and is_placed):
        return []
    return [x for x in body if x in (*dots, *writes, *releases)]


def _skewed(loop: ir.For, head: Body, middle: Body, tail: Body, is_tail_first: bool) -> Body:
    """Return a loop whose iterations do the tail of the one before, and then the last tail."""
    dots = [x for x in tail if isinstance(x, Dot)]
    operands = dict.fromkeys(x for dot in dots for x in dot.operands())
    variables = {
        x: TileVariable("operand", x.dtype, shape=x.shape, layout=x.layout)
        for x in operands
        if not x.shared
    }
    waits = _waits_for(tail, [*head, *middle])

    def put_off(guard: ir.Expr) -> tuple[Body, Body]:
        cloner = Cloner()
        recalls = cloner.body(Recall(x.ring, x.outputs, line=x.line) for x in waits)
        steps = cloner.body([*(ReadTile(*x) for x in variables.items()), *tail])
        return recalls, [
            replace(x, guard=guard) if isinstance(x, Dot | Release) else x for x in steps
        ]

    # A product that is skipped passes its accumulator on, which so has to start as the variable.
    targets = {x.source: x.variable for x in tail if isinstance(x, WriteTile)}
    starts = {dot.acc: targets[dot.result] for dot in dots}
    before: Body = []
    for x, own in variables.items():
        start = ReadTile(x, starts[x]) if x in starts else Map.of(x, ir.constant(0, x.dtype), None)
        before += [DeclareTile(own), *Cloner().body([start, WriteTile(own, x)])]
    recalls, delayed = put_off(ir.build("lt", loop.start, loop.index))
    ends = [*delayed, *head] if is_tail_first else [*head, *delayed]
    saves = [WriteTile(own, x) for x, own in variables.items()]
    body = [*before, replace(loop, body=[*recalls, *ends, *middle, *saves])]
    body += [x for part in put_off(ir.build("lt", loop.start, loop.stop)) for x in part]
    for statement in ir.walk(body):
        statement.line = statement.line or loop.line
    return body
