"""What each tile is computed from, and so which variables are accumulators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cute_py import ir
from cute_py.ir.passes import Body
from cute_py.tile.ir import statements as tiles
from cute_py.tile.ir.statements import Map
from cute_py.tile.ir.values import TileValue, TileVariable
from cute_py.tile.passes.overhang.carried import Carried


def spans(body: Body) -> Iterator[Body]:
    """Cut a body wherever no variable that it declares is still to be used."""
    lasts = {
        x: i for i, own in enumerate(body) for inner in ir.walk([own]) for x in inner.storage()
    }
    start = end = 0
    for position, statement in enumerate(body):
        if isinstance(statement, tiles.DeclareTile):
            end = max(end, lasts.get(statement.registers, 0))
        if position >= end:
            yield body[start : position + 1]
            start = position + 1


class Dataflow:
    def __init__(self, body: Body) -> None:
        self.definitions = tiles.definitions(body)
        self.carried: dict[TileVariable, Carried] = defaultdict(Carried)
        self._written: dict[TileVariable, list[TileValue]] = defaultdict(list)
        for write in tiles.tile_statements(body):
            if isinstance(write, tiles.WriteTile):
                self._written[write.variable].append(write.source)

    def depends(self, statement: tiles.TileStatement, old: ir.Expr) -> bool:
        """Return whether a statement computes each element from that of `old`, among others."""
        pending = [statement]
        seen = set()
        while pending and isinstance(old, TileValue):
            maker = pending.pop()
            own: Sequence[TileValue] = ()
            if isinstance(maker, Map):
                own = maker.sources
            elif isinstance(maker, tiles.Dot) and maker.acc:
                own = [maker.acc]
            elif isinstance(maker, tiles.ReadTile):
                own = self._written[maker.variable]
            if old in own:
                return True
            later = [x for x in own if x.birth > old.birth and x not in seen]
            seen.update(later)
            pending += [self.definitions[x] for x in later]
        return not isinstance(old, TileValue)

    def note_accumulator(self, old: ir.Expr) -> None:
        if isinstance(read := self.definitions.get(old), tiles.ReadTile):
            self.note_variable(read.variable)

    def note_variable(self, variable: TileVariable) -> None:
        """Mark an accumulator, and those of the enclosing loops that it is handed on from."""
        self.carried[variable].is_accumulator = True
        for source in self._written[variable]:
            read = self.definitions[source]
            if isinstance(read, tiles.ReadTile) and not self.carried[read.variable].is_accumulator:
                is_older = self.carried[read.variable].earlier <= self.carried[variable].earlier
                if is_older and self.is_in_loop(read.variable):
                    self.note_variable(read.variable)

    def is_in_loop(self, variable: TileVariable) -> bool:
        return len(self.carried[variable].writes) < len(self._written[variable])

    def is_running(self, variable: TileVariable) -> bool:
        """Return whether a variable is an accumulator within its loop, or a step towards one."""
        carried = self.carried[variable]
        return carried.is_running or (carried.is_accumulator and self.is_in_loop(variable))

    def variables_behind(self, value: TileValue) -> list[TileVariable]:
        """Return the variables that a tile of their shape is computed from, elementwise."""
        found = []
        pending = [value]
        seen = {value}
        while pending:
            maker = self.definitions.get(pending.pop())
            if isinstance(maker, tiles.ReadTile):
                found.append(maker.variable)
            elif isinstance(maker, Map):
                pending += [x for x in maker.sources if x.shape == value.shape and x not in seen]
                seen.update(maker.sources)
        return found
