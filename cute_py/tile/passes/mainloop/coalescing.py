"""Register coalescing, so that a loop's accumulator is never copied while a product writes it.

A variable, what is read from it and written to it, and a product's `acc` and result share their
registers unless one is set while another is still needed.
"""

from __future__ import annotations

from collections import defaultdict

from cute_py.tile.ir.liveness import Node, live_after, reads, writes
from cute_py.tile.ir.statements import Dot, ReadTile, TileStatement, WriteTile
from cute_py.tile.passes.dependences import Places
from cute_py.tile.program import Program


def _copied(statement: TileStatement) -> tuple[Node, Node] | None:
    """Return the source and the target of a statement that had best work in place."""
    if isinstance(statement, ReadTile | WriteTile):
        return reads(statement)[0], writes(statement)[0]
    if isinstance(statement, Dot) and statement.acc:
        return statement.acc, statement.result
    return None


def coalesce_registers(program: Program) -> None:
    live = live_after(program.body)
    copies = {x: pair for x in live if (pair := _copied(x)) and pair[0].layout == pair[1].layout}
    members: dict[Node, set[Node]] = {x: {x} for pair in copies.values() for x in pair}
    conflicts: dict[Node, set[Node]] = defaultdict(set)
    for statement, after in live.items():
        equal = reads(statement) if isinstance(statement, ReadTile | WriteTile) else []
        for target in (x for x in writes(statement) if x in members):
            for other in (*after, *writes(statement)):
                if other in members and other is not target and other not in equal:
                    conflicts[target].add(other)
                    conflicts[other].add(target)
    places = Places(program.body)
    # Products go first, and then the innermost loops.
    for statement in sorted(
        copies, key=lambda x: (not isinstance(x, Dot), -len(places.loops(x)), places.number[x])
    ):
        first, second = (members[x] for x in copies[statement])
        if first is not second and all(conflicts[x].isdisjoint(second) for x in first):
            first |= second
            members |= dict.fromkeys(second, first)
    leaders: dict[int, Node] = {}
    program.homes = {
        x: leaders.setdefault(id(own), x) for x, own in members.items() if len(own) > 1
    }
