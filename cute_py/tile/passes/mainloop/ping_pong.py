"""Ping-pong: two warpgroups take turns to issue a loop's first products, as in FlashAttention-3.

One's arithmetic then runs under the other's products, where both would else wait at the same time.
"""

from __future__ import annotations

import cute_py as cute
from cute_py import ir
from cute_py.errors import at_line
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.ir.passes import Body
from cute_py.pipeline import MIN_STAGES
from cute_py.tile.ir import statements as tiles
from cute_py.tile.ir.schedule import Await, Recall, Release, Turn
from cute_py.tile.ir.statements import Dot, TileStatement, bodies_in, is_async
from cute_py.tile.program import Program


def take_turns(program: Program) -> None:
    """Give ping-pong to each loop that suits it."""
    wanted = program.options.ping_pong
    is_possible = bool(program.producer) and program.threads == 2 * WARPGROUP_SIZE
    found = False
    for body in bodies_in(program.body) if is_possible and wanted is not False else ():
        for loop in [x for x in body if isinstance(x, ir.For)]:
            dots = [x for x in loop.body if isinstance(x, Dot) and is_async(x)]
            # Warpgroups that trade operands meet in each iteration, and so cannot drift apart.
            is_worth_it = wanted or (len(dots) > 1 and all(map(_needs_no_barrier, dots)))
            if is_worth_it and (turn := _turn(loop.body)):
                found = True
                loop.body.insert(turn.stop, Turn("pass", line=loop.line))
                loop.body.insert(turn.start, Turn("wait", line=loop.line))
                with at_line(loop.line):
                    program.note("loop", "two warpgroups in ping-pong")
    if found:
        program.body = [Turn("start"), *program.body, Turn("finish")]
    elif wanted:
        raise cute.TraceError(f"this kernel has no loop for ping-pong: {_obstacle(program)}")


def _obstacle(program: Program) -> str:
    if program.threads != 2 * WARPGROUP_SIZE:
        return f"its block has {program.threads} threads, not 256"
    if not program.producer:
        return "it has no producer warp, and `producer=True` tells why"
    return "no innermost loop has a wgmma, arithmetic and two stages, without leaving early"


def _turn(body: Body) -> range | None:
    """Return the positions of the first run of products, in a body that has arithmetic too.

    A warpgroup must need nothing of the other during its turn: no barrier, and no stage that the
    other has yet to release.
    """
    has_one_stage = any(isinstance(x, Await) and x.ring.stages < MIN_STAGES for x in body)
    if has_one_stage or ir.may_exit(body) or any(isinstance(x, ir.For) for x in ir.walk(body)):
        return None
    dots: list[Dot] = []
    for statement in body:
        if isinstance(statement, Dot) and _needs_no_barrier(statement):
            dots.append(statement)
        elif dots and not _needs_no_barrier(statement):
            break
    if not (dots and any(isinstance(x, tiles.Map | tiles.Fold) for x in body)):
        return None
    return range(body.index(dots[0]), body.index(dots[-1]) + 1)


def _needs_no_barrier(statement: ir.Statement) -> bool:
    if isinstance(statement, Dot):
        return is_async(statement) and tiles.has_operands_in_place(statement)
    if isinstance(statement, tiles.ReadTile):
        return statement.variable.layout == statement.result.layout
    if isinstance(statement, tiles.WriteTile):
        return statement.variable.layout == statement.source.layout
    is_scalar = not (isinstance(statement, TileStatement) or statement.bodies)
    return is_scalar or isinstance(statement, Await | Recall | Release)
