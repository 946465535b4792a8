"""Reductions, searches, scans and histograms of tiles."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import cute_py as cute
from cute_py import ir
from cute_py.dsl import combine, conformed, traceable, typed
from cute_py.tensor import accumulator_types, as_operation, identity_element
from cute_py.tile import advice
from cute_py.tile.api import creation, elementwise, indexing, memory
from cute_py.tile.api.recording import captured, record
from cute_py.tile.api.tile import Axis, Tile
from cute_py.tile.ir.statements import Function, Reduce, Scan
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import padded

Combine = Callable[[Any, Any], Any]


def builtin(tile: Tile, name: str, axis: Axis, keepdims: bool) -> Any:
    """Return the "sum", "max" or "min" along `axis`: a tile, or with no axis left, a number."""
    wide, final = accumulator_types(as_operation(name), tile.dtype)
    axes = shapes.axes_of(axis, tile.shape)
    (total,) = _reduced([tile.to(wide)], axes, *_builtin(name, wide))
    return _squeezed(total.to(final), axes, keepdims)


def cumulative_sum(tile: Tile, axis: int, reverse: bool) -> Tile:
    wide, final = accumulator_types(as_operation("sum"), tile.dtype)
    (sums,) = _scanned([tile.to(wide)], axis, reverse, *_builtin("sum", wide))
    return sums.to(final)


def first_extreme(tile: Tile, name: str, axis: int | None, keepdims: bool) -> Any:
    """Return the index of the first "max" or "min" along `axis`, or in row-major order."""
    axes = range(tile.ndim) if axis is None else [shapes.axis_of(axis, tile.shape)]
    index: Tile | int = 0
    for own in axes:
        index = index * tile.shape[own] + creation.indices_along(tile.shape, own)
    is_found = tile == getattr(tile, name)(axis, keepdims=True)
    if tile.dtype.is_float:  # a NaN wins, but does not equal itself
        is_found |= cute.math.isnan(tile)
    return cute.math.where(is_found, index, math.prod(tile.shape)).min(axis, keepdims=keepdims)


@advice.on_keywords
def reduce(combine: Combine, *tiles: Tile, axis: Axis = None, keepdims: bool = False) -> Any:
    """Combine elements along `axis`, several axes, or all, by an associative function.

    `combine(left, right)` takes and gives a number, or for several tiles a tuple. `left` has the
    lower indices, so it need not be commutative. It may branch, but must be pure.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def decimal(digits, y):
    ...     def append(left, right):
    ...         return left[0] * right[1] + right[0], left[1] * right[1]
    ...     value, _ = tile.reduce(append, tile.load(digits, 8), tile.full(8, 10))
    ...     tile.store(y, value)
    >>> decimal.launch(np.int32([4, 0, 9, 6]), y := np.zeros(1, np.int32), grid=1)
    >>> y.tolist()
    [4096]
    """
    alike, function = _users(combine, tiles, "reduce")
    axes = shapes.axes_of(axis, alike[0].shape)
    results = [_squeezed(x, axes, keepdims) for x in _reduced(alike, axes, function, "reduce")]
    return results[0] if len(results) == 1 else tuple(results)


@advice.on_keywords
def scan(combine: Combine, *tiles: Tile, axis: int = -1, reverse: bool = False) -> Any:
    """Combine each element with all before it along `axis`, by a function as in `reduce`.

    `left` comes earlier in the scan's direction, so in `reverse` it has the higher indices.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def next_nonzero(x):
    ...     t = tile.load(x, 5)
    ...     tile.store(x, tile.scan(lambda left, right: right or left, t, reverse=True))
    >>> next_nonzero.launch(x := np.int32([0, 3, 0, 0, 7]), grid=1)
    >>> x.tolist()
    [3, 3, 7, 7, 7]
    """
    alike, function = _users(combine, tiles, "scan")
    results = _scanned(alike, axis, reverse, function, "scan")
    return results[0] if len(results) == 1 else tuple(results)


@advice.on_keywords
def histogram(tile: Tile, bins: int, *, weights: Tile | None = None) -> Tile:
    """Return how many elements equal each of 0, ..., `bins` - 1, or the sums of their `weights`.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def count(x, y):
    ...     tile.store(y, tile.histogram(tile.load(x, 8), 3))
    >>> count.launch(np.int32([1, 2, 1, 7]), y := np.zeros(3, np.int32), grid=1)
    >>> y.tolist()
    [0, 2, 1]
    """
    if not (isinstance(tile, Tile) and tile.dtype.is_integer):
        raise cute.TraceError(f"`histogram` takes a tile of integers, not {tile!r}")
    (bins,) = shapes.as_shape([bins])
    weights = creation.as_tile(1 if weights is None else weights)
    wide, final = accumulator_types(as_operation("sum"), weights.dtype)
    counts = cute.make_smem_tensor(bins, wide)
    memory.store(counts, creation.zeros(bins, wide))
    memory.scatter(counts, tile, weights, atomic="add")
    return memory.load(counts, bins).to(final)


def _function(combine: Combine, dtypes: Sequence[cute.DType]) -> Function:
    sides = [tuple(ir.Symbol(name, dtype) for dtype in dtypes) for name in ("left", "right")]
    left, right = (tuple(map(typed, side)) if len(side) > 1 else typed(side[0]) for side in sides)
    results, body = captured(lambda: conformed(combine(left, right), left))
    return Function(tuple(x.expr for x in results), body, (*sides[0], *sides[1]))


def _builtin(name: str, dtype: cute.DType) -> tuple[Function, str, ir.Expr]:
    operation = as_operation(name)
    function = _function(lambda left, right: combine(operation, left, right), [dtype])
    return function, name, ir.constant(identity_element(operation, dtype), dtype)


def _users(combine: Combine, tiles: Sequence[Tile], name: str) -> tuple[list[Tile], Function]:
    if not (callable(combine) and tiles and all(isinstance(x, Tile) for x in tiles)):
        raise cute.TraceError(
            f"`{name}` takes a function, and then tiles", "Pass `axis=` by keyword."
        )
    if inspect.isfunction(combine) and not _takes_two(combine):
        raise cute.TraceError(
            f"the function of `{name}` takes two arguments, `left` and `right`",
            "With several tiles, each is a tuple that has an element of each tile.",
        )
    shape = shapes.broadcast(*(x.shape for x in tiles))
    alike = [elementwise.broadcast_to(x, shape) for x in tiles]
    return alike, _function(traceable(combine), [x.dtype for x in tiles])


def _takes_two(function: Combine) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    return True


def _reduced(
    tiles: Sequence[Tile],
    axes: Sequence[int],
    function: Function,
    name: str,
    identity: ir.Expr | None = None,
) -> list[Tile]:
    if not axes:
        return list(tiles)
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(tiles[0].shape))
    results = tuple(TileValue(shape, x.dtype) for x in tiles)
    sources = tuple(x._value() for x in tiles)
    record(Reduce(results, sources, tuple(sorted(axes)), function, name, identity))
    return list(map(Tile._of, results))


def _squeezed(tile: Tile, axes: Sequence[int], keepdims: bool) -> Any:
    if keepdims:
        return tile
    return tile[tuple(0 if axis in axes else slice(None) for axis in range(tile.ndim))]


def _scanned(
    tiles: Sequence[Tile],
    axis: int,
    reverse: bool,
    function: Function,
    name: str,
    identity: ir.Expr | None = None,
) -> list[Tile]:
    shape = tiles[0].shape
    axis = shapes.axis_of(axis, shape)
    sources = tuple(indexing.resized(x, axis, padded(shape)[axis])._value() for x in tiles)
    results = tuple(x.like() for x in sources)
    record(Scan(results, sources, (axis,), function, name, identity, bool(reverse)))
    return [indexing.resized(Tile._of(x), axis, shape[axis]) for x in results]
