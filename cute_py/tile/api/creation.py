"""Tiles that come from no memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.tensor import DTypeLike, ScalarLike
from cute_py.tile import shapes
from cute_py.tile.bits import BitLayout, Shape, flat, rearranged
from cute_py.tile.layouts import TileLayout, as_bits
from cute_py.tile.program import current
from cute_py.tile.storage import RematerialisedTile, make
from cute_py.tile.values import Contiguity, Tile


def index_type() -> cute.DType:
    """Return the kernel's type of indices."""
    return cute.as_dtype(cute.block_idx().x.dtype)


def arange(start: int, stop: int | None = None) -> Tile:
    """Return the tile `start`, ..., `stop` - 1. One argument is `stop`, from 0."""
    current()
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(x, int | np.integer) for x in (start, stop)) or start >= stop:
        raise cute.TraceError(
            f"`arange` takes Python ints with `start` below `stop`, not {start!r} and {stop!r}",
            "Annotate an argument with cute.Constexpr, or write `start + tile.arange(count)`.",
        )
    shape, dtype = shapes.as_shape([int(stop) - int(start)]), index_type()
    indices = RematerialisedTile(shape, dtype, lambda layout: layout.coordinates(0).to(dtype))
    indices._contiguity = Contiguity(0, VECTOR_BYTES)
    return indices + int(start) if start else indices


def indices_along(shape: Shape, axis: int) -> Tile:
    """Return the coordinates along one axis, as a tile that broadcasts to `shape`."""
    return arange(shape[axis])[(..., *[None] * (len(shape) - 1 - axis))]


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
    current().require_uniform(value)
    if isinstance(value, Tile):
        raise cute.TraceError(f"a tile is filled with one number, not with {value}")
    shapes.require_numbers(value)
    dtype = cute.Var(value).value.dtype if dtype is None else cute.as_dtype(dtype)
    number = dtype(value)

    def repeated(layout: BitLayout) -> cute.Tensor:
        one = cute.make_rmem_tensor(1, dtype)
        one.fill(number)
        return rearranged(one, (), layout.values)

    return RematerialisedTile(shapes.as_shape(shape), dtype, repeated)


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


def converted(value: Tile | ScalarLike, dtype: cute.DType, atomic: str | None = None) -> Tile:
    """Return a tile or a number as a tile of `dtype`, which an `atomic` may not truncate."""
    if atomic and not dtype.is_float and as_tile(value).dtype.is_float:
        raise cute.TraceError(
            f"this atomic {atomic} would truncate each float to the tensor's {dtype}",
            "Convert the value first, or use a tensor of floats.",
        )
    return value.to(dtype) if isinstance(value, Tile) else full(1, value, dtype)


def from_registers(registers: cute.Tensor, layout: TileLayout) -> Tile:
    """Return the tile of which each thread brings its elements under `layout`.

    >>> import numpy as np
    >>> from cute_py import tile
    >>> @tile.kernel
    ... def swap_pairs(x):
    ...     t = tile.load(x, 32, layout=cute.Layout((32, 1)))
    ...     tile.store(x, tile.from_registers(cute.warp_shuffle(t.tensor, xor=1), t.layout))
    >>> x = np.arange(4)
    >>> swap_pairs.launch(x, grid=1, block=32)
    >>> x
    array([1, 0, 3, 2])
    """
    program = current()
    if not isinstance(layout, TileLayout) or cute.size(layout.tv, 0) != program.threads:
        raise cute.LayoutError(
            f"this needs a TileLayout for all threads{program.in_block}, not {layout}",
            "Pass a tile's `.layout`, or `TileLayout.of(shape, layout, cute.block_dim().x)`.",
        )
    own = as_bits(layout.shape, layout, program.threads)
    if not isinstance(registers, cute.Tensor) or cute.size(registers) != 1 << len(own.values):
        raise cute.TraceError(
            f"under {layout} a thread has {1 << len(own.values)} elements, unlike {registers!r}"
        )
    node = program.node(own.shape, registers.dtype, layout=own)
    return make(node, [], lambda _: flat(registers.load()))
