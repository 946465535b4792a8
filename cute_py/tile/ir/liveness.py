"""Which tiles are live after each statement, and how many registers they take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from cute_py import ir
from cute_py.hardware import REGISTER_BITS
from cute_py.tile.ir.statements import ReadTile, TileStatement, WriteTile, tile_statements
from cute_py.tile.ir.values import TileValue, TileVariable

Node: TypeAlias = TileValue | TileVariable
Live: TypeAlias = frozenset[Node]


def reads(statement: TileStatement) -> list[Node]:
    return [statement.variable] if isinstance(statement, ReadTile) else [*statement.operands()]


def writes(statement: TileStatement) -> list[Node]:
    return [statement.variable] if isinstance(statement, WriteTile) else [*statement.tiles()]


def live_after(body: list[ir.Statement]) -> dict[TileStatement, Live]:
    """Return what may still be read after each tile statement."""
    found: dict[TileStatement, Live] = {}
    targets: dict[ir.Label, Live] = {}
    heads: dict[ir.Label, Live] = {}

    def before(statements: list[ir.Statement], live: Live) -> Live:
        for statement in reversed(statements):
            if isinstance(statement, TileStatement):
                found[statement] = live
                live = live.difference(writes(statement)).union(reads(statement))
            elif isinstance(statement, ir.Exit):
                live = targets[statement.label]
            elif isinstance(statement, ir.If):
                live = before(statement.then, live) | before(statement.otherwise, live)
            elif isinstance(statement, ir.Labelled):
                live = labelled(statement, live)
        return live

    def labelled(statement: ir.Labelled, live: Live) -> Live:
        targets[statement.label] = live
        if isinstance(statement, ir.Block):
            return before(statement.body, live)
        head = heads.get(statement.label, frozenset())
        head |= live if isinstance(statement, ir.For) else frozenset()
        while not (entry := before(statement.body, head)) <= head:
            head |= entry
        heads[statement.label] = head
        return head

    before(body, frozenset())
    return found


def words(node: Node, threads: int) -> int:
    """Return the registers that a tile takes in each thread, or will once it has a layout."""
    if isinstance(node, TileValue) and node.shared:
        return 0
    if node.layout:
        return node.layout.words(node.dtype)
    return math.ceil(math.prod(node.shape) * node.dtype.bits / REGISTER_BITS / threads)


def register_pressure(
    body: list[ir.Statement], threads: int, within: Sequence[ir.Statement] | None = None
) -> int:
    """Estimate the most registers that a thread's tiles take at once, in all or part of `body`."""
    live = live_after(body)
    statements = tile_statements(body if within is None else list(within))
    return max((sum(words(x, threads) for x in live[own]) for own in statements), default=0)
