"""Giving a tile's elements another shape, and taking tiles apart or together along an axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import cute_py as cute
from cute_py.tile import advice
from cute_py.tile.api import creation, indexing
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.statements import Map
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import Shape, padded


def reshape(tile: Tile, shape: Shape) -> Tile:
    """Return the same elements in row-major order."""
    if shape == tile.shape:
        return tile
    places = indexing.places(shape)
    indices: list[cute.Int] = []
    # Each run of axes is taken by itself, so that an index depends on no more than it must.
    for old, new in _runs(tile.shape, shape):
        number: cute.Int = 0
        for axis in new:
            number = number * shape[axis] + places[axis]
        for axis in old:
            step = math.prod(tile.shape[axis + 1 : old.stop])
            index = number // step
            indices.append(index if axis == old.start else index % tile.shape[axis])
    return indexing.take(tile, shape, indices)


def _runs(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Pair the shortest runs of axes that have equally many elements."""

    def ends(shape: Shape) -> dict[int, int]:
        return {math.prod(shape[:end]): end for end in range(1, len(shape) + 1)}

    first, second = ends(old), ends(new)
    cuts = [(0, 0), *((end, second[size]) for size, end in first.items() if size in second)]
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


@advice.on_keywords
def split(tile: Tile, *, axis: int = -1) -> tuple[Tile, ...]:
    """Return a tile for each index along `axis`, which they lack. `join` puts them together.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def rotate_pairs(x):
    ...     even, odd = tile.split(tile.load(x, 8).reshape(4, 2))
    ...     tile.store(x, tile.join(-odd, even).reshape(8))
    >>> x = np.arange(8)
    >>> rotate_pairs.launch(x, grid=1)
    >>> x
    array([-1,  0, -3,  2, -5,  4, -7,  6])
    """
    if not isinstance(tile, Tile) or tile.ndim < 2:
        raise cute.TraceError(
            f"`split` takes a tile with two axes or more, not {tile!r}",
            "Give the parts an axis first, as in `tile.split(t.reshape(-1, 2))`.",
        )
    axis = shapes.axis_of(axis, tile.shape)
    return tuple(tile[*[slice(None)] * axis, i] for i in range(tile.shape[axis]))


@advice.on_keywords
def join(*tiles: Tile, axis: int = -1) -> Tile:
    """Return tiles of one shape and type side by side, along a new `axis`. See `split`."""
    if not all(isinstance(x, Tile) for x in tiles) or len({(x.shape, x.dtype) for x in tiles}) != 1:
        raise cute.TraceError(
            f"`join` takes tiles of one shape and type, not {tiles!r}",
            "Pass each as an argument, and `axis=` by keyword.",
        )
    axis = shapes.axis_of(axis, (*tiles[0].shape, len(tiles)))
    return concatenate([tile[*[slice(None)] * axis, None] for tile in tiles], axis)


@advice.on_keywords
def concatenate(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Return tiles end to end along `axis`, in their common type. Their other extents agree.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def rotate(x):
    ...     t = tile.load(x, 5)
    ...     tile.store(x, tile.concatenate([t[2:], t[:2]]))
    >>> rotate.launch(x := np.arange(5), grid=1)
    >>> x.tolist()
    [2, 3, 4, 0, 1]
    """
    is_listed = isinstance(tiles, tuple | list) and len(tiles) > 0
    if not is_listed or not all(isinstance(x, Tile) for x in tiles):
        raise cute.TraceError(f"`concatenate` takes a list of tiles, not {tiles!r}")
    axis = shapes.axis_of(axis, tiles[0].shape)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in tiles}) > 1:
        listed = " and ".join(str(x.shape) for x in tiles)
        raise cute.LayoutError(f"tiles of {listed} differ in more than axis {axis}")
    starts = [0, *itertools.accumulate(x.shape[axis] for x in tiles)]
    shape = shapes.as_shape((*tiles[0].shape[:axis], starts[-1], *tiles[0].shape[axis + 1 :]))
    position = creation.indices_along(shape, axis)

    def spread(tile: Tile, start: int) -> Tile:
        if tile.shape[axis] == 1:
            return tile
        indices = indexing.places(shape)
        indices[axis] = (indices[axis] - start) % padded(tile.shape)[axis]
        return indexing.take(tile, shape, indices)

    def between(first: int, last: int) -> Tile:
        if last - first == 1:
            return spread(tiles[first], starts[first])
        middle = first + padded((last - first,))[0] // 2
        is_before = position < starts[middle]
        result = cute.math.where(is_before, between(first, middle), between(middle, last))
        if isinstance(result._maker, Map):
            result._maker.splices = axis - len(shape)
        return result

    return between(0, len(tiles))
