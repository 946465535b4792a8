"""Tiles that come from no memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import cute_py as cute
from cute_py.dsl import as_expr
from cute_py.tensor import DTypeLike, ScalarLike
from cute_py.tile.api.recording import current
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.values import coordinates, least_shape
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import Shape


def arange(start: int, stop: int | None = None) -> Tile:
    """Return the tile `start`, ..., `stop` - 1. One argument is `stop`, from 0."""
    current()
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(x, int | np.integer) for x in (start, stop)) or start >= stop:
        raise cute.TraceError(
            f"`arange` takes Python ints with `start` below `stop`, not {start!r} and {stop!r}",
            "Annotate an argument with cute.Constexpr, or write `start + tile.arange(count)`.",
        )
    return indices_along(shapes.as_shape([int(stop) - int(start)]), 0) + int(start)


def indices_along(shape: Shape, axis: int) -> Tile:
    """Return the coordinates along one axis, as a tile that broadcasts to `shape`."""
    return Tile(least_shape(shape, frozenset([axis - len(shape)])), coordinates(shape)[axis])


def full(shape: int | Sequence[int], value: ScalarLike, dtype: DTypeLike | None = None) -> Tile:
    """Return a tile that holds one number throughout, by default in that number's type.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def step(y):
    ...     high = tile.full(4, 2.5)
    ...     tile.store(y, tile.where(tile.arange(4) < 2, tile.zeros_like(high), high))
    >>> y = np.ones(4)
    >>> step.launch(y, grid=1)
    >>> y.tolist()
    [0.0, 0.0, 2.5, 2.5]
    """
    current()
    if isinstance(value, Tile):
        raise cute.TraceError(f"a tile is filled with one number, not with {value}")
    shapes.require_numbers(value)
    return Tile(
        shapes.as_shape(shape), as_expr(value, None if dtype is None else cute.as_dtype(dtype))
    )


def zeros(shape: int | Sequence[int], dtype: DTypeLike = cute.float32) -> Tile:
    """Return a tile of zeros."""
    return full(shape, 0, dtype)


def zeros_like(tile: Tile, dtype: DTypeLike | None = None) -> Tile:
    """Return a tile of zeros with the shape, and by default the type, of another."""
    if not isinstance(tile, Tile):
        raise cute.TraceError(f"this needs a tile, not {tile!r}", "Use tile.zeros(shape, dtype).")
    return zeros(tile.shape, tile.dtype if dtype is None else dtype)


def as_tile(value: Tile | ScalarLike) -> Tile:
    """Return a tile as it is, and a number as a tile of one element."""
    return value if isinstance(value, Tile) else full(1, value)


def require_tile(value: object, name: str) -> Tile:
    if not isinstance(value, Tile):
        raise cute.TraceError(f"`{name}` takes a tile, not {value!r}")
    return value
