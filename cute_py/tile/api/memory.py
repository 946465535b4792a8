"""Loading and storing whole tiles."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import cute_py as cute
from cute_py.tensor import Bool, ScalarLike
from cute_py.tile import advice, shapes
from cute_py.tile.api.creation import converted
from cute_py.tile.bits import BitLayout, Shape
from cute_py.tile.layouts import LayoutLike
from cute_py.tile.lower import accesses
from cute_py.tile.lower.accesses import Piece
from cute_py.tile.lower.convert_layout import convert
from cute_py.tile.program import current
from cute_py.tile.storage import aligned, make, mask_of
from cute_py.tile.values import Tile

TileCoord = cute.Int | Sequence[cute.Int | None] | None


def require_memory(tensor: object) -> None:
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
    require_memory(tensor)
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
        program, (order, coord) = current(), tiled_modes_first(tensor, shape, coord)
        if any(entry is None for entry in coord):
            raise cute.LayoutError("None in a coordinate is for tile.tiles; this is one tile")
        if not isinstance(mask, Tile | None):
            shapes.require_number(mask)
            program.require_uniform(mask)
        elif mask is not None and shapes.broadcast(mask.shape, shape) != shape:
            raise cute.LayoutError(f"a mask of {mask.shape} is larger than the tile of {shape}")
        self.memory = cute.local_tile(cute.select(tensor, order), shape, coord)
        self._mask = None if mask is None else mask != 0
        self.masks = [aligned(self._mask, shape)] if isinstance(self._mask, Tile) else []
        self._route = accesses.route_to(self.memory, shape)
        self._demanded = None if layout is None else program.demand(shape, layout)
        self.node = program.node(
            shape, lambda: tensor.dtype, layout=self._demanded, preferred=self._route.best
        )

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
            ((mask, axes),) = self.masks
            varies = [axis for axis, extent in zip(axes, mask.shape, strict=True) if extent > 1]
            alike = list(itertools.takewhile(lambda bit: bit[0] not in varies, layout.values))
            width, bools = min(width, 1 << len(alike)), mask._along(layout, axes)
            pieces = accesses.by_vector(view, bools, width) if width > 1 else [Piece(view, bools)]
        detail = f"{view.dtype.bytes_of(width)}-byte accesses"
        if view.bounds or self._mask is not None:
            detail += ", masked"
        current().note(operation, detail, layout)
        return pieces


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
    program, shape = current(), shapes.shape_at(shape, coord)
    window = _Window(tensor, shape, coord, mask, layout)
    program.require_uniform(fill)
    program.access(tensor, "read", window.node)

    def read(wanted: BitLayout) -> cute.Tensor:
        own = window.layout(wanted)
        return convert(accesses.read(window.pieces("load", own), fill), own, wanted)

    masks = (*mask_of(window.memory, shape), *window.masks)
    return make(window.node, window.masks, read)._with_masks(masks)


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
    program = current()
    require_memory(tensor)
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
    window = _Window(tensor, value.shape, coord, mask, layout)
    program.access(tensor, accesses.access_kind(atomic), window.node)

    def update(wanted: BitLayout) -> cute.Tensor | None:
        own = window.layout(wanted)
        registers = value._registers(own)
        old = accesses.write(window.pieces(atomic or "store", own), registers, own, atomic)
        return accesses.shared_out(old, own, wanted) if window.node.uses else None

    old = make(window.node, [aligned(value, value.shape), *window.masks], update)
    return old if atomic else None
