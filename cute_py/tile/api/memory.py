"""Reading and writing memory: whole tiles, or the elements that tiles of indices pick."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import cute_py as cute
from cute_py import ir
from cute_py.atoms import check_eviction
from cute_py.dsl import as_expr, as_index, check_indices, condition, typed
from cute_py.hardware import Space
from cute_py.tensor import Bool, ScalarLike
from cute_py.tile import advice
from cute_py.tile.api import creation, elementwise, indexing
from cute_py.tile.api.recording import current, record
from cute_py.tile.api.tile import Tile
from cute_py.tile.ir.access import Access
from cute_py.tile.ir.statements import Atomic, Edge, Extent, Load, Prefetch, Store
from cute_py.tile.ir.values import TileValue, all_of, conjuncts, coordinates, varying_axes
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import Shape
from cute_py.tile.layouts.public import LayoutLike, tiler_and_tv

TileCoord = cute.Int | Sequence[cute.Int | None] | None
Indices = Tile | cute.Int | Sequence[Tile | cute.Int]
Mask = Tile | Bool | None

_ATOMICS = {
    **{name: name for name in ("add", "min", "max")},
    **{"and": "and_", "or": "or_"},
    **{name: name for name in ("xor", "exchange", "compare_and_swap")},
}


class _Elements(NamedTuple):
    """Some memory, the tiles that its formulas come from, and where its tensor ends."""

    access: Access
    sources: tuple[TileValue, ...]
    edges: tuple[Edge, ...] = ()


def _require_memory(tensor: object) -> None:
    """Refuse anything but a tensor in global or shared memory."""
    current()
    if isinstance(tensor, cute.Arithmetic) and not isinstance(tensor, cute.Tensor | Tile):
        raise cute.TraceError(
            "this needs a tensor in memory, not one number",
            "The tensor comes first. `x[r]` is one element, even of a matrix: its row is "
            "`x[r, None]`.",
        )
    if not isinstance(tensor, cute.Tensor) or not tensor.engine.space.is_memory:
        raise cute.TraceError(
            f"this needs a tensor in memory, not {tensor!r}",
            "The tensor comes first, as in `tile.load(x, shape)` and `tile.store(y, value)`.",
        )


def checked_coord(
    tensor: cute.Tensor, shape: Shape, coord: TileCoord
) -> tuple[cute.Int | None, ...]:
    """Return the coordinate of a tile, with an entry for each mode."""
    _require_memory(tensor)
    coord = (0,) * len(shape) if coord is None else coord
    coord = tuple(coord) if isinstance(coord, Sequence) else (coord,)
    if len(shape) > tensor.ndim or len(coord) != tensor.ndim:
        raise cute.LayoutError(
            f"a tile of {shape} at {coord} does not suit a tensor of {tensor.ndim} modes",
            "The tile covers the last modes, and the coordinate has an entry for every mode.",
        )
    if any(isinstance(entry, Tile) for entry in coord):
        raise cute.TraceError(
            "a coordinate is made of numbers, which count tiles",
            "To index by tiles, use tile.gather or tile.scatter.",
        )
    return coord


def window(tensor: cute.Tensor, shape: Shape, coord: TileCoord, mask: Mask = None) -> _Elements:
    """Return tile number `coord` of the tensor's last modes."""
    given = checked_coord(tensor, shape, coord)
    numbers = [entry for entry in given if entry is not None]
    if len(numbers) < len(given):
        raise cute.LayoutError("None in a coordinate is for tile.tiles; this is one tile")
    wanted = _as_mask(mask)
    if shapes.broadcast(wanted.shape, shape) != shape:
        raise cute.LayoutError(f"a mask of {wanted.shape} is larger than the tile of {shape}")
    batch = tensor.ndim - len(shape)
    order = (*range(batch, tensor.ndim), *range(batch))
    ordered = cute.select(tensor, order)
    place = tuple(numbers[x] for x in order)
    memory = cute.local_tile(ordered, shape, place)
    if not (wanted._sources or varying_axes(wanted._formula)):
        check_indices(memory, wanted._formula)
    if any(as_index(x).facts.low < 0 for x in place):  # it is valid wherever the mask holds
        memory = cute.local_tile(ordered, shape, tuple(map(_known_natural, place)))
    access = Access.of(memory, shape, coordinates(shape))
    extents = cute.product_each(tensor.shape)[batch:]
    return _Elements(access.masked(wanted._formula), wanted._sources, _edges(access, extents))


def _known_natural(index: cute.Int) -> cute.Int:
    expr = as_index(index)
    return typed(_as_natural(expr)) if expr.facts.low < 0 and expr.facts.high > 0 else index


def _edges(access: Access, extents: Sequence[cute.Int]) -> tuple[Edge, ...]:
    """Return an edge for each axis, even if the tile is known to end before it, and any others."""
    tests: dict[frozenset[int], list[ir.Expr]] = {frozenset(): []}
    tests |= {frozenset([axis]): [] for axis in range(-len(extents), 0)}
    for test in conjuncts(access.mask):
        tests.setdefault(varying_axes(test), []).append(test)
    buffer = access.engine.buffer
    return tuple(
        Edge(all_of(own), axes, Extent(buffer, tuple(as_index(extents[x]) for x in axes)))
        for axes, own in tests.items()
    )


def _as_mask(mask: Mask) -> Tile:
    shapes.require_numbers(*([] if isinstance(mask, Tile | None) else [mask]))
    wanted = creation.as_tile(True if mask is None else mask)
    return wanted if wanted.dtype is cute.bool_ else wanted != 0


def _picked(tensor: cute.Tensor, indices: Indices, mask: Mask, *values: Tile) -> _Elements:
    """Return the elements at some indices, without those that are out of range."""
    _require_memory(tensor)
    listed = list(indices) if isinstance(indices, Sequence) else [indices]
    given = [creation.as_tile(x) for x in listed if not isinstance(x, slice | None)]
    if not (len(listed) == len(given) == tensor.ndim and all(x.dtype.is_integer for x in given)):
        raise cute.TraceError(
            f"a tensor of {tensor.ndim} modes takes as many tiles of integers, not {listed}",
            "For whole rows, pass `(rows[:, None], tile.arange(width))`.",
        )
    wanted = _as_mask(mask)
    shape = shapes.broadcast(*(x.shape for x in (*given, wanted, *values)))
    extents = cute.product_each(tensor.shape)
    formulas, tests = zip(*map(indexing.in_range, given, extents), strict=True)
    check_indices(tensor)
    access = Access.of(tensor, shape, tuple(map(_as_natural, formulas)))
    sources = dict.fromkeys(source for x in (*given, wanted) for source in x._sources)
    edges = (
        Edge(
            test,
            varying_axes(formula),
            Extent(access.engine.buffer, as_index(extent)),
            is_of_index=True,
        )
        for formula, test, extent in zip(formulas, tests, extents, strict=True)
    )
    return _Elements(access.masked(*tests, wanted._formula), tuple(sources), tuple(edges))


def _as_natural(index: ir.Expr) -> ir.Expr:
    """Return an index as it is wherever the mask lets it be used: within its mode."""
    facts = index.facts._replace(low=max(index.facts.low, 0), high=np.inf)
    return index if isinstance(index, ir.Const) else ir.Op("assume", (index,), index.dtype, facts)


def read(
    elements: _Elements, fill: cute.Scalar | None, evict: str, layout: LayoutLike | None = None
) -> Tile:
    """Record a load."""
    access = _with_hint(elements.access, evict)
    dtype = access.engine.dtype
    if isinstance(fill, Tile):
        raise cute.TraceError(
            f"`fill` is one number, not {fill}", "Load without it, and use `t.filled(tile)`."
        )
    shapes.require_numbers(0 if fill is None else fill)
    if isinstance(fill, int | float | np.number) and not _fits(fill, dtype):
        raise cute.TraceError(
            f"the fill {fill} does not fit {dtype}",
            "It takes the tensor's type, whose limits are `dtype.min` and `dtype.max`.",
        )
    value = None if fill is None else as_expr(fill, dtype)
    pin = _checked_layout(layout)
    statement = Load(TileValue(access.shape, dtype), access, value, *elements[1:], pin=pin)
    record(statement)
    result = Tile._of(statement.result)
    result._maker = statement
    return result


def _fits(number: float | np.number, dtype: cute.DType) -> bool:
    return not dtype.is_integer or bool(dtype.min <= number <= dtype.max and number == int(number))


def _with_hint(access: Access, evict: str) -> Access:
    check_eviction(evict)
    return replace(access, evict=evict) if access.engine.space is Space.GLOBAL else access


def _checked_layout(layout: LayoutLike | None) -> LayoutLike | None:
    if layout is not None:
        tiler_and_tv(layout)
    return layout


class _Update(NamedTuple):
    """The keywords of an atomic store or scatter."""

    atomic: str | None
    expected: Tile | ScalarLike | None
    order: str
    scope: str | None

    def checked(self) -> Atomic | None:
        if self.atomic is None:
            if self.expected is not None or self.order != "relaxed" or self.scope is not None:
                raise cute.TraceError("`expected`, `order` and `scope` are for an `atomic`")
            return None
        if not isinstance(self.atomic, str) or self.atomic not in _ATOMICS:
            names = ", ".join(map(repr, _ATOMICS))
            raise cute.TraceError(f"`atomic` is one of {names}, not {self.atomic!r}")
        if (self.atomic == "compare_and_swap") != (self.expected is not None):
            raise cute.TraceError('`atomic="compare_and_swap"` and `expected=` go together')
        return Atomic(_ATOMICS[self.atomic], self.order, self.scope)

    def operands(self, value: Tile | ScalarLike, dtype: cute.DType) -> list[Tile]:
        """Return tiles of the tensor's type, which an atomic may not truncate."""
        given = [value] if self.expected is None else [self.expected, value]
        is_float = any(creation.as_tile(x).dtype.is_float for x in given)
        if self.atomic and is_float and not dtype.is_float:
            raise cute.TraceError(
                f"this atomic {self.atomic} would truncate each float to the tensor's {dtype}",
                "Convert the value first, or use a tensor of floats.",
            )
        return [x.to(dtype) if isinstance(x, Tile) else creation.full(1, x, dtype) for x in given]


def _write(
    name: str,
    elements: _Elements,
    operands: Sequence[Tile],
    atomic: Atomic | None,
    evict: str,
    layout: LayoutLike | None = None,
) -> Tile | None:
    access = _with_hint(elements.access, evict)
    values = tuple(elementwise.broadcast_to(x, access.shape)._value() for x in operands)
    old = values[-1].like() if atomic else None
    skips_missing = name == "scatter" or atomic is not None
    pin = _checked_layout(layout)
    record(Store(access, values, atomic, old, elements.sources, skips_missing, pin, name=name))
    return None if old is None else Tile._of(old)


@advice.on_keywords
def load(
    tensor: cute.Tensor,
    shape: int | Sequence[int],
    coord: TileCoord = None,
    *,
    fill: cute.Scalar | None = None,
    mask: Mask = None,
    evict: str = "normal",
    layout: LayoutLike | None = None,
) -> Tile:
    """Return tile number `coord` of the tensor's last modes.

    Entries of `coord` for earlier modes are plain indices. Where the tile overhangs or `mask` is
    false, it has `fill`; without that, those elements are missing. With `evict` "first" or "last",
    the caches drop the data sooner or later than other data.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def second_tile(x, y):
    ...     tile.store(y, tile.load(x, 4, 1, fill=-1, mask=tile.arange(4) != 1))
    >>> y = np.zeros(4, int)
    >>> second_tile.launch(np.arange(7), y, grid=1)
    >>> y
    array([ 4, -1,  6, -1])
    """
    current()
    return read(window(tensor, shapes.shape_at(shape, coord), coord, mask), fill, evict, layout)


def prefetch(tensor: cute.Tensor, shape: int | Sequence[int], coord: TileCoord = None) -> None:
    """Start bringing the tile that `load` would read into the L2 cache, for any block to use.

    A block that waits at barriers has no loads in flight. If it asks for a later block's tile, a
    few MiB ahead, the memory stays busy. It is only a hint, and the tile may lie past the end.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def centre(x):
    ...     row = cute.block_idx().x
    ...     values = tile.load(x, (1, 1024), (row, 0))
    ...     tile.prefetch(x, (1, 1024), (row + 1024, 0))
    ...     tile.store(x, values - values.sum() / 1024, (row, 0))
    >>> centre.launch(np.ones((2, 1024), np.float32), grid=2)
    """
    current()
    shape = shapes.shape_at(shape, coord)
    entries = checked_coord(tensor, shape, coord)
    if tensor.engine.space is not Space.GLOBAL or any(x is None for x in entries):
        raise cute.TraceError("`prefetch` takes one tile of a tensor in global memory")
    whole = (*[1] * (tensor.ndim - len(shape)), *shape)
    starts = [typed(as_index(x)) * extent for x, extent in zip(entries, whole, strict=True)]
    indices = [x + typed(place) for x, place in zip(starts, coordinates(whole), strict=True)]
    extents = cute.product_each(tensor.shape)
    tests = [*(x >= 0 for x in starts), *(x < n for x, n in zip(indices, extents, strict=True))]
    access = Access.of(tensor, whole, tuple(map(as_index, indices)))
    record(Prefetch(access.masked(*map(condition, tests))))


@advice.on_keywords
def store(
    tensor: cute.Tensor,
    value: Tile | ScalarLike,
    coord: TileCoord = None,
    *,
    mask: Mask = None,
    atomic: str | None = None,
    expected: Tile | ScalarLike | None = None,
    order: str = "relaxed",
    scope: str | None = None,
    evict: str = "normal",
    layout: LayoutLike | None = None,
) -> Any:
    """Write `value`, in the tensor's type, where `load` would read a tile of its shape.

    The overhang is skipped, and so are the elements at which `mask` is false. With `atomic`, such
    as "add", they are combined with the memory, and the result is a tile of the old values. A
    number counts as a tile of one element.
    """
    _require_memory(tensor)
    if isinstance(coord, Tile) and not isinstance(value, Tile):
        raise cute.TraceError(
            f"a coordinate is made of numbers, unlike {coord}",
            "The value comes before it: `tile.store(y, value, coord)`. To index by tiles, use "
            "tile.scatter.",
        )
    if not isinstance(value, Tile) and isinstance(mask, Tile) and cute.size(mask.shape) > 1:
        raise cute.LayoutError(
            f"a number is a tile of one element, but the mask has the shape {mask.shape}",
            f"Store `tile.full({mask.shape}, value)`.",
        )
    update = _Update(atomic, expected, order, scope)
    operands = update.operands(value, tensor.dtype)
    elements = window(tensor, shapes.broadcast(*(x.shape for x in operands)), coord, mask)
    return _write("store", elements, operands, update.checked(), evict, layout)


@advice.on_keywords
def gather(
    tensor: cute.Tensor,
    indices: Indices,
    *,
    fill: cute.Scalar | None = None,
    mask: Mask = None,
    evict: str = "normal",
) -> Tile:
    """Return `tensor[indices]`, for a tile or a number for each mode, which broadcast together.

    An index out of range, a negative one too, is like a false `mask` in `load`.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def route(x, picks, y, counts):
    ...     rows = tile.load(picks, 3)
    ...     tile.store(y, tile.gather(x, (rows[:, None], tile.arange(2))))
    ...     tile.scatter(counts, rows, 1, atomic="add")
    >>> y, counts = np.zeros((3, 2), int), np.zeros(3, int)
    >>> route.launch(np.arange(6).reshape(3, 2), np.array([2, 0, 2]), y, counts, grid=1)
    >>> y.tolist(), counts.tolist()
    ([[4, 5], [0, 1], [4, 5]], [1, 0, 2])
    """
    if isinstance(tensor, Tile):
        raise cute.TraceError(
            f"`gather` reads a tensor in memory, not {tensor}",
            "Within a tile, use `t[indices]` or tile.take_along_axis.",
        )
    result = read(_picked(tensor, indices, mask), fill, evict)
    assert isinstance(result._maker, Load)
    result._maker.name = "gather"
    return result


@advice.on_keywords
def scatter(
    tensor: cute.Tensor,
    indices: Indices,
    value: Tile | ScalarLike,
    *,
    mask: Mask = None,
    atomic: str | None = None,
    expected: Tile | ScalarLike | None = None,
    order: str = "relaxed",
    scope: str | None = None,
    evict: str = "normal",
) -> Any:
    """Write `value` where `gather` would read, unless the value or an index is missing.

    Indices may only repeat with `atomic`, which returns the old values as `store` does.
    """
    _require_memory(tensor)
    update = _Update(atomic, expected, order, scope)
    operands = update.operands(value, tensor.dtype)
    elements = _picked(tensor, indices, mask, *operands)
    return _write("scatter", elements, operands, update.checked(), evict)
