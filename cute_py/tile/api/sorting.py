"""`sort`, `argsort` and `topk`, which order integer keys that stand for the elements."""

from __future__ import annotations

import numpy as np

import cute_py as cute
from cute_py.analysis import ceil_log2
from cute_py.dsl import Value, index_type
from cute_py.tile import advice
from cute_py.tile.api import creation, elementwise, indexing
from cute_py.tile.api.recording import record
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.statements import Sort
from cute_py.tile.ir.values import TileValue
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import padded

_MISSING = 1 << 30  # in an index, which then comes last among equal keys
_WORTH_A_TOURNAMENT = 16  # elements for each of a top-k


@advice.on_keywords
def sort(tile: Tile, axis: int = -1, descending: bool = False) -> Tile:
    """Return the elements in order along `axis`. A NaN is the greatest, and missing ones go last.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def rank(x, order):
    ...     t = tile.load(x, 8)
    ...     tile.store(x, tile.sort(t))
    ...     tile.store(order, tile.argsort(t))
    >>> rank.launch(x := np.float32([3, -1, 2]), order := np.zeros(3, np.int32), grid=1)
    >>> x.tolist(), order.tolist()
    ([-1.0, 2.0, 3.0], [1, 2, 0])
    """
    axis = shapes.axis_of(axis, creation.require_tile(tile, "sort").shape)
    keys, _ = _keys(tile, axis, descending, merges_zeros=False)
    (keys,) = _sorted([keys], axis, tile.shape[axis])
    return _as_many(_decoded(keys, tile.dtype, descending), tile, axis)


@advice.on_keywords
def argsort(tile: Tile, axis: int = -1, descending: bool = False) -> Tile:
    """Return the int32 indices that `sort` puts in order. Equal elements keep theirs."""
    axis = shapes.axis_of(axis, creation.require_tile(tile, "argsort").shape)
    return _first(tile, tile.shape[axis], axis, descending)[1]


@advice.on_keywords
def topk(tile: Tile, k: int, axis: int = -1) -> tuple[Tile, Tile]:
    """Return the `k` greatest elements along `axis`, in descending order, and their indices.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def best(x, y, places):
    ...     values, indices = tile.topk(tile.load(x, 8), 2)
    ...     tile.store(y, values)
    ...     tile.store(places, indices)
    >>> best.launch(np.float32([-3, -1, -2]), y := np.zeros(2), places := np.zeros(2), grid=1)
    >>> y.tolist(), places.tolist()
    ([-1.0, -2.0], [1.0, 2.0])
    """
    axis = shapes.axis_of(axis, creation.require_tile(tile, "topk").shape)
    if not isinstance(k, int | np.integer) or not 1 <= k <= tile.shape[axis]:
        raise cute.TraceError(
            f"`k` is a Python int from 1 to the axis's {tile.shape[axis]}, not {k!r}",
            "If it is an argument of the kernel, annotate it with cute.Constexpr.",
        )
    return _first(tile, int(k), axis, descending=True)


def _first(tile: Tile, count: int, axis: int, descending: bool) -> tuple[Tile, Tile]:
    keys, is_there = _keys(tile, axis, descending, merges_zeros=True)
    # Only an integer as wide as the keys can tie with a missing element.
    may_tie = tile.dtype.is_integer and tile.dtype.bits == keys.dtype.bits
    if keys.shape[axis] >= _WORTH_A_TOURNAMENT * padded((count,))[0] and not may_tie:
        keys, indices = _finalists(keys, axis, *padded((count,)))
    else:
        indices = creation.indices_along(keys.shape, axis).to(cute.int32)
        indices = cute.math.where(is_there, indices, indices | _MISSING)
    keys, indices = _sorted([keys, indices], axis, count)
    values = _decoded(keys, tile.dtype, descending)
    return _as_many(values, tile, axis), _as_many(indices % _MISSING, tile, axis)


def _finalists(keys: Tile, axis: int, count: int) -> tuple[Tile, Tile]:
    """Return the keys, and the indices, of the `count` runs whose least keys come first.

    The first `count` keys are among those, and a run's least key costs far less than sorting it.
    """
    before, extent, after = keys.shape[:axis], keys.shape[axis], keys.shape[axis + 1 :]
    length = 1 << ceil_log2(extent // count) // 2
    least = keys.reshape(*before, -1, length, *after).min(axis + 1)
    numbers = elementwise.broadcast_to(creation.indices_along(least.shape, axis), least.shape)
    _, best = _sorted([least, numbers.to(cute.int32)], axis, count)
    runs = best.reshape(*before, count, 1, *after)
    within = creation.indices_along((*before, count, length, *after), axis + 1).to(cute.int32)
    indices = (runs * length + within).reshape(*before, -1, *after)
    places: list[indexing.Index] = [*indexing.places(indices.shape)]
    places[axis] = indices.to(index_type())._value()
    return indexing.take(keys, indices.shape, places), indices


def _as_many(result: Tile, tile: Tile, axis: int) -> Tile:
    """Return `result` with no more elements in each row than `tile` has."""
    count = elementwise.exists(tile, [axis]).sum(axis, keepdims=True)
    return elementwise.settled(result, where=creation.indices_along(result.shape, axis) < count)


def _sorted(keys: list[Tile], axis: int, count: int) -> list[Tile]:
    shape = list(keys[0].shape)
    (shape[axis],) = padded((count,))
    results = tuple(TileValue(tuple(shape), x.dtype) for x in keys)
    record(Sort(results, tuple(x._value() for x in keys), axis))
    return [indexing.resized(Tile._of(x), axis, count) for x in results]


def _keys(tile: Tile, axis: int, descending: bool, merges_zeros: bool) -> tuple[Tile, Tile]:
    """Return signed integers that rise in the wanted order, and which elements are there."""
    tile = indexing.resized(tile, axis, padded(tile.shape)[axis])
    is_there = elementwise.exists(tile, [axis])
    tile = elementwise.settled(tile, [axis])
    signed = cute.int64 if tile.dtype.bits == 64 else cute.int32
    own = _as_wide(tile.dtype)

    def key(x: Value, is_there: Value) -> object:
        if tile.dtype.is_float:
            number = _mirrored(signed(cute.math.bitcast(x, own)), own)
            if merges_zeros:
                number = cute.math.where(number == -1, 0, number)
            number = cute.math.where(cute.math.isnan(x), int(own.max), number)
        else:
            number = signed(x) ^ _bias(tile.dtype, signed)
        # A `where` of the key itself would put elements into the rows that are missing.
        least = cute.math.where(is_there, signed(signed.min), signed(signed.max))
        return cute.math.maximum(~number if descending else number, least)

    return elementwise.apply(key, [tile, is_there]), is_there


def _decoded(keys: Tile, dtype: cute.DType, descending: bool) -> Tile:
    signed = keys.dtype

    def element(key: cute.Int) -> object:
        key = ~key if descending else key
        if not dtype.is_float:
            return dtype(key ^ _bias(dtype, signed))
        own = _as_wide(dtype)
        return cute.math.bitcast(own(_mirrored(key, own)), dtype)

    result: Tile = elementwise.apply(element, [keys])
    return result


def _as_wide(dtype: cute.DType) -> cute.DType:
    """Return the signed integers that have as many bits."""
    return cute.as_dtype(f"int{max(dtype.bits, 8)}")


def _mirrored(bits: cute.Int, own: cute.DType) -> cute.Int:
    """Reverse the order of the negative floats, whose bits count their magnitude."""
    return bits ^ (bits >> (own.bits - 1) & int(own.max))


def _bias(dtype: cute.DType, signed: cute.DType) -> int:
    return int(signed.min) if dtype.max > signed.max else 0
