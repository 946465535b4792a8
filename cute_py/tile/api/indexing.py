"""Subscripts, transposes and gathers within a tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.dsl import Value, as_expr, condition, index_type, kernel_trace, typed
from cute_py.ir.passes import Cloner
from cute_py.tile import advice
from cute_py.tile.api import creation, elementwise
from cute_py.tile.api.recording import record
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.statements import Extract, Take
from cute_py.tile.ir.values import TileValue, all_of, coordinates, tiles_in
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import Shape, padded

Index = cute.Int | ir.Expr


def places(shape: Shape) -> list[cute.Int]:
    """Return each element's index along each axis, as numbers to compute other indices from."""
    return list(map(typed, coordinates(shape)))


def take(tile: Tile, shape: Shape, indices: Sequence[Index]) -> Tile:
    """Return the tile of `shape` that has this one's elements at the formulas `indices`."""
    formulas = tuple(x if isinstance(x, ir.Expr) else as_expr(x, index_type()) for x in indices)
    if shape == tile.shape and formulas == coordinates(shape):
        return tile
    if not tile._sources and not tiles_in(*formulas):
        own = zip(coordinates(tile.shape), formulas, strict=True)
        moved = Cloner({x: new for x, new in own if not isinstance(x, ir.Const)})
        return Tile(shape, moved.expr(tile._formula))
    source = tile._value()
    result = TileValue(shape, tile.dtype, source.facts)
    record(Take(result, source, formulas))
    return Tile._of(result)


def number(tile: Tile) -> Value:
    """Return the element of a tile that has one."""
    source = tile._value()
    result = ir.Symbol("element", tile.dtype)
    record(Extract(result, source))
    return typed(result)


def transpose(tile: Tile, order: tuple[int, ...]) -> Tile:
    shape = tuple(tile.shape[axis] for axis in order)
    own = coordinates(shape)
    result = take(tile, shape, [own[order.index(axis)] for axis in range(tile.ndim)])
    if tile._shared:
        whole, earlier = tile._shared
        result._shared = whole, tuple(earlier[axis] for axis in order)
    return result


def resized(tile: Tile, axis: int, extent: int) -> Tile:
    """Return the first elements along an axis, or all and then missing ones."""
    shape = (*tile.shape[:axis], extent, *tile.shape[axis + 1 :])
    indices = places(shape)
    indices[axis] %= padded(tile.shape)[axis]
    result = take(tile, shape, indices)
    if extent <= tile.shape[axis]:
        return result
    return elementwise.settled(result, where=creation.indices_along(shape, axis) < tile.shape[axis])


def subscript(tile: Tile, index: object) -> Any:
    """Return `tile[index]`."""
    entries = _entries(tile, index)
    pickers = [x for x in entries if isinstance(x, Tile)]
    picked = shapes.broadcast(*(x.shape for x in pickers)) if pickers else ()
    # As in NumPy, the axes of indices go first unless those stand side by side.
    advanced = [i for i, x in enumerate(entries) if not isinstance(x, range | None)]
    is_adjacent = pickers and advanced[-1] - advanced[0] + 1 == len(advanced)
    first = advanced[0] if is_adjacent else 0
    extents = [1 if x is None else len(x) for x in entries if isinstance(x, range | None)]
    shape = shapes.as_shape([*extents[:first], *picked, *extents[first:]] or 1)
    axes = iter(x for x in range(len(shape)) if not first <= x < first + len(picked))
    after = [None] * (len(extents) - first)
    indices: list[Tile] = []
    for entry in entries:
        if isinstance(entry, range):
            indices.append(entry.start + entry.step * creation.indices_along(shape, next(axes)))
        elif entry is None:
            next(axes)
        else:
            indices.append(
                entry[..., *after] if isinstance(entry, Tile) else creation.full(1, entry)
            )
    if pickers:
        return _gather(tile, shape, indices)
    result = take(tile, shape, [x.to(index_type())._formula for x in indices])
    return result if extents else number(result)


def _entries(tile: Tile, index: object) -> list[range | cute.Int | Tile | None]:
    """Return a subscript with an entry for each axis, and None for each new one."""
    given = list(index) if isinstance(index, tuple) else [index]
    dots = [i for i, x in enumerate(given) if x is ...]
    missing = tile.ndim - sum(x is not None and x is not ... for x in given)
    if len(dots) > 1 or missing < 0:
        raise cute.LayoutError(f"this subscript has too many entries for a tile of {tile.shape}")
    at = dots[0] if dots else len(given)
    given[at : at + 1] = [slice(None)] * missing
    extents = iter(tile.shape)
    return [None if x is None else _entry(x, next(extents)) for x in given]


def _entry(entry: object, extent: int) -> range | cute.Int | Tile:
    if isinstance(entry, slice):
        parts = entry.start, entry.stop, entry.step
        if not all(isinstance(x, int | np.integer | None) for x in parts) or entry.step == 0:
            raise cute.TraceError(
                "a slice of a tile is made of Python ints, with a step that is not 0",
                "From a run-time start, take `t[start + tile.arange(count)]`.",
            )
        if not range(extent)[entry]:
            raise cute.LayoutError(f"this slice of an axis of {extent} has no elements")
        return range(extent)[entry]
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        if not -extent <= entry < extent:
            raise cute.LayoutError(f"index {entry} is outside a tile's axis of {extent}")
        return int(entry) % extent
    if isinstance(entry, Value) and entry.dtype.is_integer:
        is_inside = condition((entry >= 0) & (entry < extent))
        problem = f"index {{}} is outside a tile's axis of {extent}"
        kernel_trace().require(is_inside, problem, entry.expr, error=cute.OutOfBoundsError)
        return entry
    if isinstance(entry, Tile) and entry.dtype.is_integer:
        return entry
    raise cute.TraceError(
        f"a tile's subscript takes integers, slices, None and tiles of integers, not {entry!r}",
        "To choose by a condition, use tile.where. For a list of indices, `tile.join` the parts.",
    )


def in_range(index: Tile, extent: cute.Int) -> tuple[ir.Expr, ir.Expr]:
    """Return the formula of an index in the type of indices, and of whether it is in range."""
    # A huge uint64 becomes negative, and so is out of range too.
    wide = index.dtype.max > cute.int32.max or index_type() is cute.int64
    value = typed(index._formula).to(cute.int64 if wide else cute.int32)
    return value.to(index_type()).expr, condition((value >= 0) & (value < extent))


def _gather(tile: Tile, shape: Shape, indices: Sequence[Tile]) -> Tile:
    formulas, tests = zip(*map(in_range, indices, tile.shape), strict=True)
    is_inside = Tile(shape, all_of(tests), tiles_in(*tests))
    found = cute.math.where(is_inside, take(tile, shape, formulas), tile.dtype(0))
    return elementwise.settled(found, where=is_inside)


@advice.on_keywords
def take_along_axis(tile: Tile, indices: Tile, axis: int = -1) -> Tile:
    """Return the elements at `indices` along one axis. Where one is out of range, it is missing.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def pick(x, picks, y):
    ...     tile.store(y, tile.take_along_axis(tile.load(x, (2, 3)), tile.load(picks, (2, 1))))
    >>> y = np.zeros((2, 1), int)
    >>> pick.launch(np.arange(6).reshape(2, 3), np.array([[2], [0]]), y, grid=1)
    >>> y.tolist()
    [[2], [3]]
    """
    creation.require_tile(tile, "take_along_axis")
    if not (isinstance(indices, Tile) and indices.dtype.is_integer and indices.ndim == tile.ndim):
        raise cute.TraceError(
            f"this needs a tile of integers with {tile.ndim} axes, not {indices!r}"
        )
    axis = shapes.axis_of(axis, tile.shape)
    others = (*tile.shape[:axis], 1, *tile.shape[axis + 1 :])
    shape = shapes.broadcast(others, indices.shape)
    own = [creation.indices_along(others, i) for i in range(tile.ndim)]
    own[axis] = indices
    return _gather(tile, shape, own)
