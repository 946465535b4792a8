"""Overlapping products with the arithmetic between them, within a warpgroup and across two.

A product of two tiles in memory moves up behind the one before it, and so runs under the arithmetic
on that one's result. In ping-pong, two warpgroups take turns to issue the products at the ends of a
loop's body, so that one's arithmetic runs under the other's products, as in FlashAttention-3.
"""

from __future__ import annotations

import cute_py as cute
from cute_py import ir
from cute_py.errors import at_line
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.ir.passes import Body
from cute_py.pipeline import MIN_STAGES
from cute_py.tile.ir import statements as tiles
from cute_py.tile.ir.liveness import register_pressure
from cute_py.tile.ir.schedule import Await, Release, Turn
from cute_py.tile.ir.statements import Dot, Load, TileStatement, bodies_in, is_async
from cute_py.tile.ir.values import symbols_in
from cute_py.tile.passes import budget
from cute_py.tile.program import Program

from os import environ as X


def hoist_products(program: Program) -> None:
    """Move each product that needs no registers up to the first of its body, if registers last."""
    limit = budget.tile_registers(program)
    for body in bodies_in(program.body):
        dots = [x for x in body if isinstance(x, Dot) and is_async(x)]
        for earlier, dot in zip(dots[:1] * len(dots), dots[1:], strict=False):
            if dot.acc or not (dot.a.shared and dot.b.shared) or "h" in X.get("X", ""):
                continue
            start, stop = body.index(earlier) + 1, body.index(dot) + 1
            before = body[start:stop]
            if (after := _with_last_first(before)) and after != before:
                body[start:stop] = after
                if register_pressure(program.body, program.threads) > limit:
                    body[start:stop] = before
        for dot in dots[:-1]:
            start, stop = body.index(dot), body.index(dots[-1])
            passed = body[start + 1 : stop]
            is_free = not any(x.bodies or dot.result in symbols_in(*x.expressions()) for x in passed)
            if dot.acc and is_free and "s" not in X.get("X", ""):
                body[start:stop] = [*passed, dot]


def _with_last_first(body: Body) -> Body | None:
    """Return the body with its last statement, and the loads of that one's operands, in front."""
    needed = set(symbols_in(*body[-1].expressions()))
    moved = [body[-1]]
    for statement in reversed(body[:-1]):
        if statement.bodies or any(x.writes for x in statement.memory_effects()):
            return None
        if not needed.isdisjoint(statement.results()):
            if not isinstance(statement, Load):
                return None
            moved.insert(0, statement)
            needed.update(symbols_in(*statement.expressions()))
    return [*moved, *(x for x in body if x not in moved)]


def take_turns(program: Program) -> None:
    """Give ping-pong to each loop that suits it."""
    wanted = program.options.ping_pong
    is_possible = bool(program.producer) and program.threads == 2 * WARPGROUP_SIZE
    found = False
    for body in bodies_in(program.body) if is_possible and wanted is not False else ():
        for loop in [x for x in body if isinstance(x, ir.For)]:
            if ends := _ends_of_turn(loop.body):
                found = True
                loop.body.insert(ends[1], Turn("wait", line=loop.line))
                loop.body.insert(ends[0], Turn("pass", line=loop.line))
                position = body.index(loop)
                body[position : position + 1] = Turn("wait"), loop, Turn("pass")
                with at_line(loop.line):
                    program.note("loop", "two warpgroups in ping-pong")
    if found:
        program.body = [Turn("start"), *program.body, Turn("finish")]
    elif wanted:
        raise cute.TraceError(
            "this kernel has no loop for ping-pong",
            "It needs a producer warp, a block of 256 threads, and a loop that begins and ends "
            "with a wgmma and has arithmetic on the first one's result between them.",
        )


def _ends_of_turn(body: Body) -> tuple[int, int] | None:
    """Return where a turn ends, after the first products, and where the next begins.

    A warpgroup must need nothing of the other during its turn: no barrier, and no stage that the
    other has yet to release.
    """
    dots = [x for x in body if isinstance(x, Dot) and is_async(x)]
    if len(dots) < 2 or any(x.bodies or isinstance(x, ir.Exit) for x in body):
        return None
    if any(isinstance(x, Await) and x.ring.stages < MIN_STAGES for x in body):
        return None
    busy = [i for i, x in enumerate(body) if not _needs_no_barrier(x)]
    first, last = body.index(dots[0]), body.index(dots[-1])
    between = [i for i in busy if first < i < last]
    operands = (x for i in between for x in body[i].expressions())
    if between != busy or dots[0].result not in symbols_in(*operands):
        return None
    end = max(i for i in map(body.index, dots) if i < busy[0]) + 1
    return end, min(i for i in map(body.index, dots) if i > busy[-1])


def _needs_no_barrier(statement: ir.Statement) -> bool:
    if isinstance(statement, Dot):
        wanted = statement.wanted_layouts()
        return is_async(statement) and all(x.layout and x.layout.threads == y.threads for x, y in wanted)
    if isinstance(statement, tiles.ReadTile):
        return statement.variable.layout == statement.result.layout
    if isinstance(statement, tiles.WriteTile):
        return statement.variable.layout == statement.source.layout
    return isinstance(statement, Await | Release) or not isinstance(statement, TileStatement)
