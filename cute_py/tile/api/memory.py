"""Reading and writing memory: whole tiles, or the elements that tiles of indices pick."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import cute_py as cute
from cute_py.analysis import is_power_of_two
from cute_py.hardware import VECTOR_BYTES
from cute_py.tensor import Bool, ScalarLike
from cute_py.tile import advice, shapes
from cute_py.tile.api.creation import as_tile, converted, index_type, indices_along
from cute_py.tile.bits import BitLayout, Shape, flat
from cute_py.tile.layouts import LayoutLike
from cute_py.tile.lower import accesses
from cute_py.tile.lower.accesses import Piece, Route
from cute_py.tile.lower.convert_layout import convert, from_owners
from cute_py.tile.lower.shared import contiguous_axis
from cute_py.tile.program import current
from cute_py.tile.storage import aligned, make, mask_of
from cute_py.tile.values import Tile

TileCoord = cute.Int | Sequence[cute.Int | None] | None
Indices = Tile | cute.Int | Sequence[Tile | cute.Int]


def _require_memory(tensor: object) -> None:
    """Refuse anything but a tensor in global or shared memory."""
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


def tiled_modes_first(
    tensor: cute.Tensor, shape: Shape, coord: TileCoord
) -> tuple[tuple[int, ...], tuple[cute.Int | None, ...]]:
    """Return the order of modes that puts the last ones, which are tiled, first; and `coord` so."""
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
    current().require_uniform(tensor, coord)
    batch = tensor.ndim - len(shape)
    order = (*range(batch, tensor.ndim), *range(batch))
    return order, tuple(coord[mode] for mode in order)


class _Window:
    """A tile of memory, of which a mask may leave some elements alone."""

    def __init__(
        self,
        tensor: cute.Tensor,
        shape: Shape,
        coord: TileCoord,
        mask: Tile | Bool | None,
        layout: LayoutLike | None,
    ) -> None:
        program = current()
        order, coord = tiled_modes_first(tensor, shape, coord)
        if any(entry is None for entry in coord):
            raise cute.LayoutError("None in a coordinate is for tile.tiles; this is one tile")
        if not isinstance(mask, Tile | None):
            shapes.require_numbers(mask)
            program.require_uniform(mask)
        elif mask is not None and shapes.broadcast(mask.shape, shape) != shape:
            raise cute.LayoutError(f"a mask of {mask.shape} is larger than the tile of {shape}")
        self.memory = cute.local_tile(cute.select(tensor, order), shape, coord)
        self._mask = None if mask is None else mask != 0
        self.operands = [aligned(self._mask, shape)] if isinstance(self._mask, Tile) else []
        self._route = accesses.route_to(self.memory, shape)
        self._demanded = None if layout is None else program.demand(shape, layout)
        best = self._route.best
        self.node = program.node(shape, tensor.dtype, layout=self._demanded, preferred=best)

    def layout(self, wanted: BitLayout) -> BitLayout:
        """Return the layout in which to access it, for a tile in the layout `wanted`."""
        if self._demanded:
            return self._demanded.sorted_for(self._route.axis)
        return self._route.near(wanted)

    def pieces(self, operation: str, layout: BitLayout) -> list[Piece]:
        """Return this thread's part, and report it."""
        view = layout.partition(self.memory)
        width = cute.vector_width(view)
        if not isinstance(self._mask, Tile):
            pieces = [Piece(view, self._mask)]
        else:
            ((mask, axes),) = self.operands
            varies = [axis for axis, extent in zip(axes, mask.shape, strict=True) if extent > 1]
            alike = list(itertools.takewhile(lambda bit: bit[0] not in varies, layout.values))
            width, bools = min(width, 1 << len(alike)), mask._along(layout, axes)
            pieces = accesses.by_vector(view, bools, width) if width > 1 else [Piece(view, bools)]
        detail = f"{view.dtype.bytes_of(width)}-byte accesses"
        if view.bounds or self._mask is not None:
            detail += ", masked"
        current().note(operation, detail, layout)
        return pieces


class _Picked:
    """The elements at some indices, of which those out of range or masked off are left alone."""

    def __init__(
        self, tensor: cute.Tensor, indices: Indices, mask: Tile | Bool | None, *values: Tile
    ) -> None:
        _require_memory(tensor)
        given = [*map(as_tile, indices if isinstance(indices, Sequence) else [indices])]
        if len(given) != tensor.ndim or not all(x.dtype.is_integer for x in given):
            raise cute.TraceError(
                f"a tensor of {tensor.ndim} modes takes as many tiles of integers, not {given}",
                "For whole rows, pass `(rows[:, None], tile.arange(width))`.",
            )
        masks = [] if mask is None else [as_tile(mask) != 0]
        self._tensor, self._mode = tensor, contiguous_axis(tensor)
        self.shape = shape = shapes.broadcast(*(x.shape for x in (*given, *masks, *values)))
        self._route = self._find_vectors(given, masks)
        for axis, extent in enumerate(shape):
            if not is_power_of_two(extent):  # the padding's indices are arbitrary
                masks.append(indices_along(shape, axis) < extent)
        safe = []
        for index, extent in zip(given, cute.product_each(tensor.shape), strict=True):
            # A huge uint64 becomes negative, and so is out of range too.
            index = index.to(cute.int64 if index.dtype.max > cute.int32.max else cute.int32)
            masks.append((index >= 0) & (index < extent))
            safe.append(cute.math.where(masks[-1], index, 0).to(index_type()))
        wanted = functools.reduce(operator.and_, masks)
        self.operands = [aligned(x, shape) for x in (wanted, *safe)]
        self.node = current().node(shape, tensor.dtype, preferred=self._route.best)

    def _find_vectors(self, indices: list[Tile], masks: list[Tile]) -> Route:
        """Vectors lie along an axis where the contiguous mode's index counts up, and only that."""
        dtype = self._tensor.dtype
        mode = self._mode
        contiguity = None if mode is None else indices[mode]._contiguity
        if mode is not None and contiguity and cute.depth(self._tensor) <= 1:
            back = contiguity.axis - indices[mode].ndim
            others = (*indices[:mode], *indices[mode + 1 :], *masks)
            if all(x.ndim < -back or x.shape[back] == 1 for x in others):
                extent = indices[mode].shape[back]
                most = math.gcd(contiguity.multiple, extent, dtype.count_in(VECTOR_BYTES))
                anywhere = (cute.block_idx().x,) * len(indices)
                if (width := cute.vector_width(self._vectors(most)[None, anywhere])) > 1:
                    return Route(self.shape, dtype, len(self.shape) + back, width)
        return Route(self.shape, dtype, len(self.shape) - 1, 1)

    def _vectors(self, width: int) -> cute.Tensor:
        """Return the tensor as (vector, where it is)."""
        tiler = tuple(width if mode == self._mode else 1 for mode in range(self._tensor.ndim))
        return cute.zipped_divide(self._tensor, tiler)

    def layout(self, wanted: BitLayout) -> BitLayout:
        return self._route.near(wanted) if self._route.vector > 1 else wanted

    def pieces(self, operation: str, layout: BitLayout) -> list[Piece]:
        width = layout.vector(self._route.axis, self._route.vector)
        size = self._tensor.dtype.bytes_of(width)
        current().note(operation, f"{size}-byte accesses, masked", layout)
        wanted, *indices = (tile._along(layout, axes) for tile, axes in self.operands)
        vectors, pieces = self._vectors(width), []
        for i in range(0, cute.size(wanted), width):
            place = [
                x[i] // width if mode == self._mode else x[i] for mode, x in enumerate(indices)
            ]
            pieces.append(Piece(flat(vectors[None, tuple(place)]), wanted[i]))
        return pieces


def _read(name: str, tensor: cute.Tensor, elements: _Window | _Picked, fill: cute.Scalar) -> Tile:
    current().require_uniform(fill)
    current().access(tensor, "read", elements.node)

    def read(wanted: BitLayout) -> cute.Tensor:
        own = elements.layout(wanted)
        parts = [view.load(fill, is_wanted) for view, is_wanted in elements.pieces(name, own)]
        return convert(accesses.joined(parts), own, wanted)

    return make(elements.node, elements.operands, read)


def _write(
    name: str, tensor: cute.Tensor, elements: _Window | _Picked, value: Tile, atomic: str | None
) -> Tile | None:
    if atomic is not None and (not isinstance(atomic, str) or atomic not in accesses.ATOMICS):
        names = ", ".join(map(repr, accesses.ATOMICS))
        raise cute.TraceError(f"`atomic` is one of {names}, not {atomic!r}")
    _, axes = operand = aligned(value, elements.node.shape)
    current().access(tensor, atomic or "write", elements.node)

    def update(wanted: BitLayout) -> cute.Tensor | None:
        own = elements.layout(wanted)
        registers = value._along(own, axes)
        old = accesses.write(elements.pieces(atomic or name, own), registers, own, atomic)
        if not elements.node.uses:
            return None
        move = from_owners if None in own.threads else convert  # only owners have the old values
        return move(flat(accesses.joined(old)), own, wanted)

    old = make(elements.node, [operand, *elements.operands], update)
    return old if atomic else None


@advice.on_keywords
def load(
    tensor: cute.Tensor,
    shape: int | Sequence[int],
    coord: TileCoord = None,
    *,
    fill: cute.Scalar = 0,
    mask: Tile | Bool | None = None,
    layout: LayoutLike | None = None,
) -> Tile:
    """Return tile number `coord` of the tensor's last modes, with `fill` where it overhangs.

    Entries of `coord` for earlier modes are plain indices. Where `mask` is false, nothing is read
    and the tile has `fill` too.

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
    shape = shapes.shape_at(shape, coord)
    window = _Window(tensor, shape, coord, mask, layout)
    masks = (*mask_of(window.memory, shape), *window.operands)
    return _read("load", tensor, window, fill)._with_masks(masks)


@advice.on_keywords
def store(
    tensor: cute.Tensor,
    value: Tile | ScalarLike,
    coord: TileCoord = None,
    *,
    mask: Tile | Bool | None = None,
    atomic: str | None = None,
    layout: LayoutLike | None = None,
) -> Any:
    """Write `value`, in the tensor's type, where `load` would read a tile of its shape.

    The overhang is skipped, and so are the elements at which `mask` is false. With `atomic`, such
    as "add", they are combined with the memory, and the result is a tile of the old values, with 0
    for those skipped. A number counts as a tile of one element.
    """
    current()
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
    value = converted(value, tensor.dtype, atomic)
    return _write("store", tensor, _Window(tensor, value.shape, coord, mask, layout), value, atomic)


@advice.on_keywords
def gather(
    tensor: cute.Tensor, indices: Indices, *, fill: cute.Scalar = 0, mask: Tile | Bool | None = None
) -> Tile:
    """Return `tensor[indices]`, for a tile or a number for each mode, which broadcast together.

    An index out of range, a negative one too, gives `fill`, as does a false `mask`.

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
    current()
    picked = _Picked(tensor, indices, mask)
    return _read("gather", tensor, picked, fill)._with_masks((picked.operands[0],))


@advice.on_keywords
def scatter(
    tensor: cute.Tensor,
    indices: Indices,
    value: Tile | ScalarLike,
    *,
    mask: Tile | Bool | None = None,
    atomic: str | None = None,
) -> Any:
    """Write `value` where `gather` would read.

    Indices may only repeat with `atomic`, which returns the old values as `store` does.
    """
    current()
    _require_memory(tensor)
    value = converted(value, tensor.dtype, atomic)
    return _write("scatter", tensor, _Picked(tensor, indices, mask, value), value, atomic)
