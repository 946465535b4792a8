"""Splitting loops, so that the iterations in which a mask holds for a whole tile run without it.

A comparison that is linear in the loop's index and an element's coordinates, such as a tensor's
edge or a causal mask, holds for all elements over one range of the index.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import cute_py as cute
from cute_py import ir
from cute_py.errors import at_line
from cute_py.ir.passes import Body, Cloner
from cute_py.tile.ir.access import Polynomial, least_over, slack
from cute_py.tile.ir.statements import (
    AllGather,
    Dot,
    Load,
    Map,
    Store,
    bodies_in,
    tile_statements,
)
from cute_py.tile.ir.values import (
    Coordinate,
    TileValue,
    symbols_in,
    tiles_in,
    varying_axes,
)
from cute_py.tile.layouts.bits import Shape
from cute_py.tile.passes.dependences import LOOPS
from cute_py.tile.program import Program

_FEWEST_MASKED = 16  # elements of a thread in each iteration, to be worth a copy of the loop


def split_loops(program: Program) -> None:
    for body in bodies_in(program.body):
        for loop in [x for x in body if isinstance(x, ir.For)]:
            position = body.index(loop)
            body[position : position + 1] = _split(program, loop)


def _usual_values(test: ir.Expr, value: bool) -> Iterator[tuple[ir.Expr, bool]]:
    """Yield the comparisons in a test, each with the value that lets the test have `value`."""
    if not isinstance(test, ir.Op):
        return
    if test.name in ("and", "or", "invert"):
        for arg in test.args:
            yield from _usual_values(arg, value ^ (test.name == "invert"))
    elif test.name in ("lt", "le"):
        yield test, value


def _masks(loop: ir.For) -> Iterator[tuple[ir.Expr, bool, Shape, int]]:
    """Yield each comparison that masks data, its usual value, its tile, and what it costs."""
    for statement in tile_statements(loop.body):
        if isinstance(statement, Load | Store):
            for pair in _usual_values(statement.access.mask, True):
                yield *pair, statement.access.shape, 0
        elif isinstance(statement, Map) and (layout := statement.outputs[0].layout):
            seen: set[ir.Expr] = set()
            for expr in (
                x for root in statement.function.values for x in ir.subexpressions(root, seen)
            ):
                if isinstance(expr, ir.Op) and expr.name == "select":
                    test, first, second = expr.args
                    value = bool(tiles_in(first)) or not tiles_in(second)
                    for pair in _usual_values(test, value):
                        yield *pair, statement.shape, layout.count


class _Range(NamedTuple):
    """Where `rest + scale * index` is positive, a test has its usual `value` all over a tile."""

    test: ir.Expr
    value: bool
    rest: ir.Expr
    scale: int
    cost: int


def _ranges(loop: ir.For) -> Iterator[_Range]:
    inner = {loop.index, *(x for statement in ir.walk(loop.body) for x in statement.results())}
    values: dict[ir.Expr, bool] = {}
    for test, value, shape, cost in _masks(loop):
        room = slack(test if value else ir.build("invert", test), loop.index)
        room = room and least_over(room, shape)
        if room is None or room.constant is not None:
            continue
        scale = room.coefficient(loop.index).constant
        if scale is None or values.get(test, value) != value:
            continue
        rest = (room - Polynomial({(loop.index,): scale})).expr(cute.int64)
        if not any(x in inner or isinstance(x, TileValue | Coordinate) for x in symbols_in(rest)):
            values[test] = value
            yield _Range(test, value, rest, scale, cost)


def _split(program: Program, loop: ir.For) -> Body:
    has_inner = any(isinstance(x, LOOPS) and x.label.name != "fma" for x in ir.walk(loop.body))
    if has_inner or ir.may_exit(loop.body) or loop.label.name in ("prologue", "persistent"):
        return [loop]
    statements = list(tile_statements(loop.body))
    if any(isinstance(x, AllGather) for x in statements):  # Blocks would meet in different copies.
        return [loop]
    found = list(_ranges(loop))
    ranges = [x for x in found if x.scale]
    # An edge that is the same throughout, as a head's last column is, may cut each tile. All
    # iterations then keep all masks, so it has to be worth that risk.
    fixed = [x for x in found if x.cost and not x.scale and len(varying_axes(x.test)) == 1]
    is_costly = 2 * sum(x.cost for x in fixed) >= sum(x.cost for x in ranges)
    ranges += fixed if is_costly and any(isinstance(x, Dot) for x in statements) else []
    if sum(x.cost for x in ranges) < _FEWEST_MASKED:
        return [loop]
    known: dict[ir.Expr, ir.Expr] = {x.test: ir.Const(x.value, cute.bool_) for x in ranges}
    ends = [ir.cast(x, cute.int64) for x in (loop.stop, loop.start)]
    firsts = [
        _ceil_div(ir.build("sub", _wide(1), x.rest), _wide(x.scale)) for x in ranges if x.scale > 0
    ]
    stops = [_ceil_div(x.rest, _wide(-x.scale)) for x in ranges if x.scale < 0]
    stops += [
        ir.build("select", ir.build("lt", _wide(0), x.rest), *ends) for x in ranges if not x.scale
    ]
    first = _on_step(loop, firsts, "max", loop.start) if firsts else loop.start
    stop = _on_step(loop, stops, "min", first) if stops else loop.stop
    parts = [Cloner(known).statement(replace(loop, start=first, stop=_at_most(stop, loop)))]
    if firsts:
        parts.insert(0, Cloner().statement(replace(loop, stop=_at_most(first, loop))))
    if stops:
        parts.append(replace(loop, start=stop, unroll=1))
    with at_line(loop.line):
        program.note("loop", f"split in {len(parts)}, so that whole tiles have no masks")
    return [*parts]


def _wide(number: int) -> ir.Expr:
    return ir.Const(number, cute.int64)


def _ceil_div(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return ir.build("floordiv", ir.build("add", a, ir.build("sub", b, _wide(1))), b)


def _at_most(bound: ir.Expr, loop: ir.For) -> ir.Expr:
    return ir.build("min", bound, loop.stop)


def _on_step(loop: ir.For, bounds: list[ir.Expr], pick: str, least: ir.Expr) -> ir.Expr:
    """Return the loop's first index from the tightest of `bounds` on, and from `least` on."""
    start, stop, step, least = (ir.cast(x, cute.int64) for x in (*loop.expressions(), least))
    bound = bounds[0]
    for other in dict.fromkeys(bounds[1:]):
        bound = ir.build(pick, bound, other)
    bound = ir.build("max", ir.build("min", bound, stop), least)
    steps = _ceil_div(ir.build("sub", bound, start), step)
    index = ir.cast(ir.build("add", start, ir.build("mul", steps, step)), loop.index.dtype)
    return ir.Op("assume", (index,), index.dtype, loop.index.facts._replace(high=math.inf))
