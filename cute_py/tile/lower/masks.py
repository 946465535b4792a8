"""Masks in the form that costs a thread one comparison, with a constant, for each element.

`start + column < stop` is true up to some distance from the thread's first column. Such limits
merge into one for each row, which also takes in whatever is the same along the row.
"""

from __future__ import annotations

import functools

from cute_py import ir
from cute_py.ir.passes import Cloner
from cute_py.tile.ir.access import Polynomial
from cute_py.tile.ir.values import Coordinate, all_of, conjuncts, varying_axes


def tests_in(formulas: list[ir.Expr]) -> list[ir.Expr]:
    """Return the formulas that are masks, and the conditions of their selects."""
    seen: set[ir.Expr] = set()
    parts = (x for root in formulas for x in ir.subexpressions(root, seen))
    conditions = [x.args[0] for x in parts if isinstance(x, ir.Op) and x.name == "select"]
    return [x for x in dict.fromkeys((*formulas, *conditions)) if x.dtype.kind == "bool"]


def with_limits(test: ir.Expr, place: Coordinate, first: ir.Expr, distance: ir.Expr) -> ir.Expr:
    """Return `test` for a `place` that is `first + distance`. One without limits stays."""
    lasts: list[ir.Expr] = []
    befores: list[ir.Expr] = []
    uniform: list[ir.Expr] = []
    others: list[ir.Expr] = []
    for part in conjuncts(test):
        if place.axis not in varying_axes(part):
            uniform.append(part)
        elif (last := _room(part, 0, place, first)) is not None:
            lasts.append(last)
        elif (before := _room(part, 1, place, first)) is not None:
            befores.append(before)
        else:
            others.append(part)
    if not (lasts or befores):
        return test
    if befores:
        others.append(ir.build("lt", _extreme("max", befores), distance))
    if lasts:
        none = ir.Const(-1, distance.dtype)
        last = ir.build("select", all_of(uniform), _extreme("min", lasts), none)
        uniform = [ir.build("le", distance, last)]
    return all_of([*uniform, *others])


def _extreme(name: str, limits: list[ir.Expr]) -> ir.Expr:
    return functools.reduce(functools.partial(ir.build, name), limits)


def _room(test: ir.Expr, side: int, place: Coordinate, first: ir.Expr) -> ir.Expr | None:
    """Return the last distance at which a comparison holds, or with `side` 1, at which it fails."""
    if not (isinstance(test, ir.Op) and test.name in ("lt", "le")):
        return None
    moving, fixed = test.args[side], test.args[1 - side]
    if moving.dtype is not place.dtype or moving.facts.low < 0 or place.axis in varying_axes(fixed):
        return None
    rest = Polynomial.of(moving) - Polynomial.of(place)
    if place.axis in varying_axes(*rest.factors):
        return None
    # Both sides are then at least -1, so their difference cannot overflow.
    is_strict = (test.name == "lt") != bool(side)
    fixed = ir.build("max", fixed, ir.Const(is_strict - 1, place.dtype))
    room = ir.build("sub", fixed, Cloner({place: first}).expr(moving))
    return ir.build("sub", room, ir.Const(int(is_strict), place.dtype))
