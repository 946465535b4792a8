"""Evaluating formulas for a thread's elements of a tile."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import cute_py as cute
from cute_py import ir
from cute_py.dsl import as_expr, element_at, for_each, index_type, kernel_trace, set_element
from cute_py.hardware import VECTOR_BYTES
from cute_py.ir.passes import Cloner
from cute_py.tile.ir.access import Runs
from cute_py.tile.ir.statements import Function
from cute_py.tile.ir.values import Coordinate, symbols_in
from cute_py.tile.layouts.bits import BitLayout
from cute_py.tile.lower import masks
from cute_py.tile.lower.context import Context
from cute_py.tile.passes.overhang.accumulators import guarded


class Elements:
    """The symbols of some formulas, for each register of a layout."""

    def __init__(
        self,
        context: Context,
        layout: BitLayout,
        formulas: Sequence[ir.Expr],
        operands: Mapping[ir.Expr, cute.Tensor],
    ) -> None:
        self._layout = layout
        self._operands = operands
        places = (x for x in symbols_in(*formulas) if isinstance(x, Coordinate))
        rank = len(layout.shape)
        self._firsts = {x: context.first_place(layout.threads, x.axis + rank) for x in places}
        self._distances = {x: ir.Symbol("distance", x.dtype, x.facts) for x in self._firsts}
        self._tests = {test: self._with_limits(test) for test in masks.tests_in(list(formulas))}

    def _with_limits(self, test: ir.Expr) -> ir.Expr:
        """Rewrite a mask for the axis along which a thread has the most elements, if several."""
        counts = {x: len({*self._layout.places[x.axis]}) for x in self._firsts}
        for place in sorted((x for x in counts if counts[x] > 1), key=lambda x: -counts[x]):
            first = as_expr(self._firsts[place], place.dtype)
            if (
                better := masks.with_limits(test, place, first, self._distances[place])
            ) is not test:
                return better
        return test

    def at(self, index: cute.Int) -> Cloner:
        """Return what puts the values for one register into formulas."""
        values: dict[ir.Expr, ir.Expr] = {
            x: element_at(own, index).expr for x, own in self._operands.items()
        }
        for place, first in self._firsts.items():
            distance = self.place(place.axis, index)
            values[place] = as_expr(first + distance, index_type())
            values[self._distances[place]] = as_expr(distance, index_type())
        cloner = Cloner(values)
        return Cloner(values | {test: cloner.expr(x) for test, x in self._tests.items()})

    def place(self, axis: int, index: cute.Int) -> cute.Int:
        """Return a register's distance from the thread's first element along an axis."""
        return self._layout.distance(axis, index)


def computed(
    count: int,
    function: Function,
    cloner_at: Callable[[cute.Int], Cloner],
    mask: ir.Expr = ir.TRUE,
    targets: Sequence[cute.Tensor | None] = (),
) -> list[cute.Tensor]:
    """Return registers with a function's values. Its body has no effect where `mask` is false."""
    trace = kernel_trace()
    given = list(targets) or [None] * len(function.values)
    results = [
        cute.make_rmem_tensor(count, value.dtype) if target is None else target
        for value, target in zip(function.values, given, strict=True)
    ]

    def element(index: cute.Int, body: Sequence[ir.Statement], values: Sequence[ir.Expr]) -> None:
        cloner = cloner_at(index)
        for statement in cloner.body(body):
            trace.record(statement)
        for result, value in zip(results, values, strict=True):
            set_element(result, index, cloner.expr(value))

    if all(map(_is_straight, function.body)):
        with for_each(count) as index:
            element(index, [_excused(x, mask) for x in function.body], function.values)
    else:  # an unrolled loop cannot branch
        has_effects = any(
            isinstance(x, ir.Call | ir.Check | ir.Loop | ir.For)
            for x in ir.walk(list(function.body))
        )
        code = (
            guarded(function, mask)
            if has_effects and mask is not ir.TRUE
            else (function.body, function.values)
        )
        for index in range(count):
            element(index, *code)
    return results


def _is_straight(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Call):
        return statement.instruction.effects.pure and not statement.storage()
    return isinstance(statement, ir.Read | ir.Check)


def _excused(statement: ir.Statement, mask: ir.Expr) -> ir.Statement:
    """Return a statement that cannot fail where `mask` is false."""
    if not isinstance(statement, ir.Check):
        return statement
    condition = ir.build("or", ir.build("invert", mask), statement.condition)
    return dataclasses.replace(statement, condition=condition)


def by_runs(function: Function, layout: BitLayout) -> Function:
    """Return a function whose comparisons of coordinates are made once for each vector."""
    if not layout.digits or function.body or layout.digits[0].position:
        return function
    axis = layout.digits[0].axis
    width = layout.vector(axis, VECTOR_BYTES)
    seen: set[ir.Expr] = set()
    exprs = [x for root in function.values for x in ir.subexpressions(root, seen)]
    place = next(
        (x for x in exprs if isinstance(x, Coordinate) and x.axis == axis - len(layout.shape)), None
    )
    if place is None or width == 1:
        return function
    runs = Runs(layout.shape, axis, width)
    unit = ir.Const(width, place.dtype)
    rounded = Cloner({place: ir.build("mul", ir.build("floordiv", place, unit), unit)})
    tests = [
        x for x in exprs if isinstance(x, ir.Op) and x.name in ("lt", "le") and runs.is_uniform(x)
    ]
    return function.substituted(Cloner({x: rounded.expr(x) for x in tests}).expr)
