"""Splitting loops, so that the iterations in which a mask holds for a whole tile run without it.

A comparison that is linear in the loop's index and an element's coordinates, such as a tensor's
edge or a causal mask, holds for all elements over one range of the index.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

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


def _split(program: Program, loop: ir.For) -> Body:
    has_inner = any(isinstance(x, LOOPS) and x.label.name != "fma" for x in ir.walk(loop.body))
    if has_inner or ir.may_exit(loop.body) or loop.label.name in ("prologue", "persistent"):
        return [loop]
    statements = list(tile_statements(loop.body))
    if any(isinstance(x, AllGather) for x in statements):  # Blocks would meet in different copies.
        return [loop]
    has_products = any(isinstance(x, Dot) for x in statements)
    inner = {loop.index, *(x for statement in ir.walk(loop.body) for x in statement.results())}
    known: dict[ir.Expr, ir.Expr] = {}
    firsts: list[ir.Expr] = []
    stops: list[ir.Expr] = []
    saved = 0
    for test, value, shape, cost in _masks(loop):
        room = slack(test if value else ir.build("invert", test), loop.index)
        room = room and least_over(room, shape)
        scale = room and room.coefficient(loop.index).constant
        if room is None or known.get(test) is ir.Const(not value, cute.bool_):
            continue
        is_edge = scale == 0 and len(varying_axes(test)) == 1 and room.constant is None
        if not (scale or (is_edge and cost and has_products)):
            continue
        assert scale is not None
        rest = (room - Polynomial({(loop.index,): scale})).expr(cute.int64)
        if any(x in inner or isinstance(x, TileValue | Coordinate) for x in symbols_in(rest)):
            continue
        # It holds where `rest + scale * index` is positive.
        known[test] = ir.Const(value, cute.bool_)
        saved += cost
        if not scale:  # the same in each iteration, as the edge of a head's dimension is
            is_whole = ir.build("lt", _wide(0), rest)
            ends = (ir.cast(x, cute.int64) for x in (loop.stop, loop.start))
            stops.append(ir.build("select", is_whole, *ends))
        elif scale > 0:
            firsts.append(_ceil_div(ir.build("sub", _wide(1), rest), _wide(scale)))
        else:
            stops.append(_ceil_div(rest, _wide(-scale)))
    if saved < _FEWEST_MASKED:
        return [loop]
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
