"""Which elements of a variable are there, as far as all the writes to it tell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cute_py import ir
from cute_py.tensor import bool_
from cute_py.tile.ir.values import TileVariable, least_shape, symbols_in
from cute_py.tile.layouts.bits import Shape
from cute_py.tile.passes.overhang.presence import Axes, Key, Presence, Term, holds, joined


class StartIsNeeded(Exception):
    """An accumulator gave up its constant beyond an edge, where something is added later."""


@dataclass(eq=False)
class Carried:
    """What goes with a variable: terms that always hold for it, and variables for the others."""

    fixed: dict[Key, list[Term]] = field(default_factory=dict)
    varying: dict[Key, tuple[TileVariable, ir.Registers]] = field(default_factory=dict)
    started: set[Key] = field(default_factory=set)
    """The keys of the terms beyond which it keeps the constant that it started as."""
    data_axes: Axes | None = None
    starting_axes: Axes | None = None
    """The `data_axes` of its first value, which are all that an accumulator has in its loop."""
    is_accumulator: bool = False
    is_running: bool = False
    """Whether it is a step in an iteration of an enclosing loop's accumulator."""
    writes: list[Presence] = field(default_factory=list)
    earlier: int = -1
    """How many symbols are defined before it."""

    @property
    def _knowledge(self) -> object:
        axes = self.data_axes, self.starting_axes
        return len(self.fixed), len(self.varying), set(self.started), axes

    def learn(self, shape: Shape, order: Mapping[ir.Expr, int]) -> bool:
        """Take in this round's writes, and return whether they told anything new."""
        before = self._knowledge
        writes = self.writes
        self.data_axes = joined(writes).data_axes
        self.starting_axes = joined(writes[:1] if self.is_accumulator else writes).data_axes
        given = [x for write in writes for x in write.terms if not x.is_fill]
        keys = {*self.varying, *(x.key for x in given)}
        self.started = keys - {x.key for x in given if not x.has_start}
        for key in dict.fromkeys(x.key for x in given if x.key not in self.varying):
            is_exempt = self.is_accumulator and writes[0].is_blank_along(key[1])
            terms = [x.of_key(key) for x in writes if x.of_key(key) or not is_exempt]
            tests = {holds(own) for own in (*terms, self.fixed.get(key, terms[0]))}
            symbols = symbols_in(*tests)
            is_earlier = all(
                isinstance(x, ir.Input) or order.get(x, self.earlier) < self.earlier
                for x in symbols
            )
            if len(tests) == 1 and is_earlier:
                self.fixed[key] = [replace(x, is_zero=False, alternatives=()) for x in terms[0]]
            else:
                if lost := {x.lost_start for x in given if x.key == key and x.lost_start}:
                    raise StartIsNeeded(*lost)
                self.fixed.pop(key, None)
                seen = TileVariable("seen", bool_, shape=least_shape(shape, key[1]))
                self.varying[key] = seen, ir.Registers("is_blank", bool_)
        return before != self._knowledge
