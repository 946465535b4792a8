"""Reading and writing the elements that tiles of indices pick."""

from __future__ import annotations

import functools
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
from cute_py.tile.api.memory import require_memory
from cute_py.tile.bits import BitLayout, flat
from cute_py.tile.lower import accesses
from cute_py.tile.lower.accesses import Piece, Route
from cute_py.tile.lower.convert_layout import convert
from cute_py.tile.lower.shared import contiguous_axis
from cute_py.tile.program import current
from cute_py.tile.storage import aligned, make
from cute_py.tile.values import Tile

Indices = Tile | cute.Int | Sequence[Tile | cute.Int]


class _Picked:
    """The elements at some indices, of which those out of range or masked off are left alone."""

    def __init__(
        self, tensor: cute.Tensor, indices: Indices, mask: Tile | Bool | None, *values: Tile
    ) -> None:
        require_memory(tensor)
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
        self.node = current().node(shape, lambda: tensor.dtype, preferred=self._route.best)

    def _find_vectors(self, indices: list[Tile], masks: list[Tile]) -> Route:
        """Vectors lie along an axis where the contiguous mode's index counts up, and only that."""
        rank, dtype, mode = len(self.shape), self._tensor.dtype, self._mode
        if (
            mode is not None
            and (contiguity := indices[mode]._contiguity)
            and cute.depth(self._tensor) <= 1
        ):
            back = contiguity.axis - indices[mode].ndim
            others = (*indices[:mode], *indices[mode + 1 :], *masks)
            if all(x.ndim < -back or x.shape[back] == 1 for x in others):
                most = math.gcd(
                    contiguity.multiple, indices[mode].shape[back], dtype.count_in(VECTOR_BYTES)
                )
                anywhere = (cute.block_idx().x,) * len(indices)
                if (width := cute.vector_width(self._vectors(most)[None, anywhere])) > 1:
                    return Route(self.shape, dtype, rank + back, width)
        return Route(self.shape, dtype, rank - 1, 1)

    def _vectors(self, width: int) -> cute.Tensor:
        """Return the tensor as (vector, where it is)."""
        tiler = tuple(width if mode == self._mode else 1 for mode in range(self._tensor.ndim))
        return cute.zipped_divide(self._tensor, tiler)

    def layout(self, wanted: BitLayout) -> BitLayout:
        """Return the layout in which to access them, for a tile in the layout `wanted`."""
        return self._route.near(wanted) if self._route.vector > 1 else wanted

    def pieces(self, operation: str, layout: BitLayout) -> list[Piece]:
        """Return this thread's part, and report it."""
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
    program, picked = current(), _Picked(tensor, indices, mask)
    program.require_uniform(fill)
    program.access(tensor, "read", picked.node)

    def read(wanted: BitLayout) -> cute.Tensor:
        own = picked.layout(wanted)
        return convert(accesses.read(picked.pieces("gather", own), fill), own, wanted)

    return make(picked.node, picked.operands, read)._with_masks((picked.operands[0],))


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
    program = current()
    require_memory(tensor)
    value = converted(value, tensor.dtype, atomic)
    picked = _Picked(tensor, indices, mask, value)
    _, axes = operand = aligned(value, picked.shape)
    program.access(tensor, accesses.access_kind(atomic), picked.node)

    def update(wanted: BitLayout) -> cute.Tensor | None:
        own = picked.layout(wanted)
        pieces = picked.pieces(atomic or "scatter", own)
        old = accesses.write(pieces, value._along(own, axes), own, atomic)
        return accesses.shared_out(old, own, wanted) if picked.node.uses else None

    old = make(picked.node, [*picked.operands, operand], update)
    return old if atomic else None
