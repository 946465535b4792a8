"""Which elements of a tile are there: a conjunction of terms, each of which came with some load."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from cute_py import ir
from cute_py.tile.ir.statements import Extent
from cute_py.tile.ir.values import all_of, conjuncts, varying_axes

Axes = frozenset[int]
Key = tuple[Hashable, Axes]


@dataclass(frozen=True)
class Term:
    """A formula that is false where elements are missing."""

    seen: ir.Expr
    axes: Axes
    family: Hashable
    """Equal for the tiles that lie end to end in one tensor, or that one line masks."""
    is_zero: bool = False
    """Whether the tile is known to hold zeros where it is false."""
    is_fill: bool = False
    """Whether those elements are an explicit `fill`, and so are data after all."""
    is_edge: bool = False
    is_accumulated: bool = False
    is_blank: ir.Expr = ir.FALSE
    """Whether an accumulator is still the constant that it started as, which has every element."""
    has_start: bool = False
    """Whether an accumulator keeps that constant where it is false, for a later addend."""
    lost_start: Key | None = None
    """Its key where it gave that up, since all its addends ended where it did."""
    is_running: bool = False
    """Whether it only tells what accumulators had at the start of this iteration."""
    alternatives: tuple[ir.Expr, ...] = ()
    """If it came from a sum of tiles, the tests of those that are not running. One must hold."""

    @property
    def test(self) -> ir.Expr:
        return ir.build("or", self.seen, self.is_blank)

    @property
    def key(self) -> Key:
        return self.family, self.axes

    @property
    def tensor(self) -> Hashable:
        """The tensor that it is an edge of, or the range of a gather's index into; else None."""
        return self.family.tensor if isinstance(self.family, Extent) else None

    def matters_along(self, axes: Iterable[int]) -> bool:
        """Return whether it can tell elements along `axes` apart, or rule them all out."""
        return not self.is_fill and (not self.axes or not self.axes.isdisjoint(axes))


class Presence(NamedTuple):
    """All that is known of one tile."""

    terms: tuple[Term, ...] = ()
    data_axes: Axes | None = None
    """The axes along which it varies with loaded data, or None if it comes from no memory."""

    @property
    def tests(self) -> set[ir.Expr]:
        """What must hold for an element to be there."""
        return {term.test for term in self.terms if not term.is_fill}

    def is_blank_along(self, axes: Axes) -> bool:
        """Return whether it merely repeats along `axes`, and so has no extent of its own there."""
        return self.data_axes is None or (bool(axes) and self.data_axes.isdisjoint(axes))

    def along(self, axes: Iterable[int]) -> list[Term]:
        return [term for term in self.terms if term.matters_along(axes)]

    def across(self, axes: Iterable[int]) -> list[Term]:
        """Return the terms that are the same all along `axes`."""
        return [term for term in self.terms if term.axes.isdisjoint(axes)]

    def started(self, axes: Axes) -> list[Term]:
        """Return the terms along just `axes` that say where an accumulator has been added to."""
        return [term for term in self.terms if term.has_start and term.axes == axes]

    def of_key(self, key: Key) -> list[Term]:
        return [term for term in self.terms if term.key == key and not term.is_fill]


def joined(parts: Iterable[Presence]) -> Presence:
    """Return the presence of a tile that needs an element of each of `parts`."""
    parts = list(parts)
    terms = (replace(term, is_zero=False) for part in parts for term in part.terms)
    data = [part.data_axes for part in parts if part.data_axes is not None]
    return Presence(tuple(dict.fromkeys(terms)), frozenset().union(*data) if data else None)


def terms_of(test: ir.Expr, family: Hashable) -> list[Term]:
    return [Term(part, varying_axes(part), family) for part in conjuncts(test)]


def holds(terms: Iterable[Term]) -> ir.Expr:
    """Return the formula of whether an element is there."""
    return all_of(term.test for term in terms if not term.is_fill)


def mask_of(tests: Iterable[ir.Expr]) -> ir.Expr:
    """Return a conjunction that does not grow with the number of one tensor's tiles in it."""
    return all_of(max(own, key=own.__getitem__) for own in _by_edge(map(_shortened, tests)))


def _shortened(test: ir.Expr) -> ir.Expr:
    """In a disjunction, let the first of a tensor's tiles stand for its others."""
    alternatives = []
    pending = [test]
    while pending:
        part = pending.pop()
        if isinstance(part, ir.Op) and part.name == "or":
            pending += reversed(part.args)
        else:
            alternatives.append(part)
    firsts = (min(own, key=own.__getitem__) for own in _by_edge(alternatives))
    return functools.reduce(functools.partial(ir.build, "or"), firsts)


def _by_edge(tests: Iterable[ir.Expr]) -> Iterable[dict[ir.Expr, int]]:
    """Group the tests `place + distance < limit` that differ in just the constant distance."""
    groups: dict[Hashable, dict[ir.Expr, int]] = {}
    for test in tests:
        kind: Hashable = test
        distance = 0
        if isinstance(test, ir.Op) and test.name == "lt":
            place, limit = test.args
            is_sum = isinstance(place, ir.Op) and place.name == "add" and not place.wraps
            if is_sum and place.dtype.is_integer and isinstance(step := place.args[1], ir.Const):
                place, distance = place.args[0], step.value
            kind = place, limit
        groups.setdefault(kind, {})[test] = distance
    return groups.values()
