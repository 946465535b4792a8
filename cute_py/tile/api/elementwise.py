"""Elementwise operations, which trace a function of numbers once for all elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cute_py as cute
from cute_py import ir
from cute_py.dsl import TUPLES, as_expr, default_float_type, is_scalar, traceable, typed
from cute_py.tensor import ScalarLike
from cute_py.tile.api.recording import captured, current, record
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.statements import Exists, Function, Map
from cute_py.tile.ir.values import TileValue, tiles_in
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import Shape

_MAX_FORMULA_SIZE = 64


def apply(function: Callable[..., object], operands: Sequence[object]) -> Any:
    """Return a tile for each number that `function` gives for the operands' elements."""
    current()
    tiles = [x for x in operands if isinstance(x, Tile)]
    shape = shapes.broadcast(*(tile.shape for tile in tiles))
    elements = [typed(x._formula) if isinstance(x, Tile) else x for x in operands]
    returned, body = captured(lambda: function(*elements))
    leaves = [] if returned is None else list(TUPLES.leaves(returned))
    for leaf in leaves:
        if not is_scalar(leaf):
            raise cute.TraceError(
                f"the function returns a number or a tuple of numbers, not a {type(leaf).__name__}"
            )
    formulas = tuple(as_expr(x) for x in leaves or [False])  # a function may only assert
    sources = tuple(dict.fromkeys(source for tile in tiles for source in tile._sources))
    if not body and all(_stays_formula(x, shape, sources) for x in formulas):
        results = [Tile(shape, formula, sources) for formula in formulas]
    else:
        values = tuple(TileValue(shape, x.dtype, x.facts) for x in formulas)
        results = recorded(Map(values, Function(formulas, body), sources))
    remaining = iter(results)
    return None if returned is None else TUPLES.map_leaves(returned, lambda _: next(remaining))


def recorded(statement: Map) -> list[Tile]:
    """Record a statement, and return its results, each of which may update an accumulator."""
    record(statement)
    if len(statement.outputs) > 1:
        copies = (
            Map((TileValue(x.shape, x.dtype, x.facts),), Function((x,)), (x,))
            for x in statement.outputs
        )
        return [result for copy in copies for result in recorded(copy)]
    result = Tile._of(statement.outputs[0])
    result._maker = statement
    return [result]


def _stays_formula(formula: ir.Expr, shape: Shape, sources: Sequence[TileValue]) -> bool:
    """Indices and masks stay formulas, which take no registers and show an access's pattern."""
    if sources and formula.dtype.is_float:
        return False
    if isinstance(formula, ir.Op) and formula.name == "select" and tiles_in(*formula.args[1:]):
        return False  # inside a larger formula, it would need the elements of both sides
    is_broadcast = all(math.prod(x.shape) < math.prod(shape) for x in sources)
    size = sum(bool(x.args) for x in ir.subexpressions(formula, set()))
    return is_broadcast and size <= _MAX_FORMULA_SIZE


def operate(function: Callable[..., object], operands: Sequence[Any]) -> Tile:
    """Apply an operator or a rule of `cute.math`."""
    shapes.require_numbers(*(x for x in operands if not isinstance(x, Tile)))
    if function in (operator.floordiv, operator.mod):
        dividend, divisor = operands
        is_float = any((x if isinstance(x, Tile) else as_expr(x)).dtype.is_float for x in operands)
        if isinstance(divisor, Tile) and divisor._sources and not is_float:
            operands = dividend, _without_filled_zeros(divisor)
    result: Tile = apply(function, operands)
    return result


def _without_filled_zeros(divisor: Tile) -> Tile:
    is_filled_zero = ~exists(divisor, range(divisor.ndim), counts_fill=False) & (divisor == 0)
    return divisor | is_filled_zero


def map(function: Callable[..., object], *tiles: Tile | ScalarLike) -> Any:
    """Return `function` of the elements of `tiles`, which broadcast. It may return a tuple.

    It takes numbers, and may branch. It must be pure, since each thread that holds a copy of an
    element calls it. For a missing element, it has no effect and cannot fail.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def order(x, y):
    ...     low, high = tile.map(lambda a, b: (a, b) if a < b else (b, a), tile.load(x, 2), 2)
    ...     tile.store(x, low)
    ...     tile.store(y, high)
    >>> order.launch(x := np.int32([1, 4]), y := np.zeros(2, np.int32), grid=1)
    >>> x.tolist(), y.tolist()
    ([1, 2], [2, 4])
    """
    if not callable(function) or not any(isinstance(x, Tile) for x in tiles):
        raise cute.TraceError("`map` takes a function, and then at least one tile")
    shapes.require_numbers(*(x for x in tiles if not isinstance(x, Tile)))
    is_double = any(isinstance(x, Tile) and x.dtype is cute.float64 for x in tiles)
    with default_float_type(cute.float64 if is_double else cute.float32):
        return apply(traceable(function), tiles)


def exists(tile: Tile, axes: Sequence[int], counts_fill: bool = True) -> Tile:
    """Return which elements are there, as far as `axes` decide that."""
    source = tile._value()
    result = source.like(cute.bool_)
    record(Exists(result, source, tuple(axes), counts_fill))
    return Tile._of(result)


def settled(tile: Tile, axes: Sequence[int] = (), where: Tile | None = None) -> Tile:
    """Return a tile whose elements are there along `axes`, but only `where` that holds."""
    test = ir.TRUE if where is None else where._formula
    result = TileValue(tile.shape, tile.dtype, tile._formula.facts)
    function = Function((tile._formula,))
    record(Map((result,), function, tile._sources, settles=tuple(axes), exists=test))
    return Tile._of(result)


def filled(tile: Tile, value: Tile | ScalarLike) -> Tile:
    """Return the tile with `value` for its missing elements."""
    shapes.require_numbers(*([] if isinstance(value, Tile) else [value]))
    axes = range(tile.ndim)
    return cute.math.where(exists(tile, axes), settled(tile, axes), value)


def broadcast_to(tile: Tile, shape: Shape) -> Tile:
    return tile if tile.shape == shape else Tile(shape, tile._formula, tile._sources)
