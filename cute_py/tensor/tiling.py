"""A block's tile and a thread's partition of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute_py import layout as algebra
from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout import IntTuple, Layout, Tiler, show, size
from cute_py.tensor import indexing
from cute_py.tensor.indexing import Subscript
from cute_py.tensor.tensor import Tensor, indices_of, require_tensor, subscript, view

_TILE_HINT = "A tile's coordinate counts tiles, not elements, and an empty mode has none"
_THREAD_HINT = "It is the thread given to `get_slice` or `local_partition`, which count from 0"


def local_tile(
    tensor: Tensor, tiler: Tiler, coord: Subscript, proj: Sequence[int | None] | None = None
) -> Tensor:
    """Cut `tensor` into tiles and return the one at `coord`, masked where it overhangs.

    Where `coord` has None or no entry, all tiles along that mode are kept, as a trailing mode.
    `proj` drops the modes of the tiler and the coordinate at which it has None.

    >>> local_tile(Tensor((128, 96)), (64, 32), (1, None))
    Tensor(float32, (64,32,3):(96,1,32), declared)
    """
    if proj is not None:
        tiler = _project(tiler, proj)
        coord = _project(coord, proj)
    if any(map(algebra.is_zero, algebra.leaves(tiler))):
        raise LayoutError(
            f"the tile {show(tiler)} is empty", "The order is (tensor, tiler, coord)."
        )
    tiles = algebra.zipped_divide(require_tensor(tensor, "the first argument of local_tile"), tiler)
    if isinstance(coord, tuple | list):
        if len(coord) > algebra.rank(tiles, 1):
            raise LayoutError(f"the coordinate {show(coord)} has more modes than {tensor}")
        coord = (*coord, *all_of(tiles.shape[1])[len(coord) :])
    return subscript(tiles, (all_of(tiles.shape[0]), coord), _TILE_HINT)[0]


def local_partition(
    tensor: Tensor, thr_layout: Layout, thread: Int, proj: Sequence[int | None] | None = None
) -> Tensor:
    """Return the elements of `thread` when `thr_layout` is repeated over `tensor`.

    `proj` drops the modes of `thr_layout` at which it has None.

    >>> local_partition(Tensor((8, 8)), Layout((2, 4)), 5)
    Tensor(float32, (4,2):(16,4), declared)
    """
    thr_layout = algebra.require_layout(thr_layout, "local_partition")
    if algebra.is_static(thr_layout) and not is_bijective(algebra.filter(thr_layout)):
        raise LayoutError(f"the thread layout {thr_layout} must give each thread one place")
    coord = thread_coord(thr_layout, thread)
    threads = size(thr_layout)
    if proj is not None:
        thr_layout = algebra.make_layout(*_project(list(thr_layout), proj))
        coord = _project(coord, proj)
    tensor = require_tensor(tensor, "the first argument of local_partition")
    tiles = algebra.zipped_divide(tensor, algebra.product_each(thr_layout.shape))
    return of_thread(tiles[coord, all_of(tiles.shape[1])], thread, threads)


def of_thread(part: Tensor, thread: Int, threads: Int) -> Tensor:
    """Return `part`, which only one of `threads` threads may access: others would wrap round."""
    indices = indices_of(part) + indexing.check(thread, threads, _THREAD_HINT)
    return view(part.engine, part.layout, part.offset, part.bounds, indices)


def thread_coord(thr_layout: Layout, thread: Int) -> tuple[Int, ...]:
    """Return the index along each mode of a layout of threads at which `thread` is."""
    if isinstance(thread, int) and not 0 <= thread < size(thr_layout):
        raise LayoutError(
            f"there is no thread {thread} among the {size(thr_layout)} of {thr_layout}"
        )
    layout = algebra.make_layout(*thr_layout)
    coord = algebra.idx2crd(thread, layout.shape, layout.stride)
    return tuple(map(algebra.crd2idx, coord, layout.shape))


def is_bijective(layout: Layout) -> bool:
    """Return whether `layout` takes each value below its size once."""
    return bool(size(algebra.right_inverse(layout)) == size(layout) == algebra.cosize(layout))


def all_of(shape: IntTuple) -> tuple[None, ...]:
    """Return the coordinate that keeps each mode of `shape` as a mode."""
    return (None,) * algebra.rank(shape)


def _project(modes: object, proj: Sequence[int | None]) -> tuple[Any, ...]:
    if not isinstance(modes, tuple | list) or len(modes) != len(proj):
        raise LayoutError(f"the projection {show(proj)} needs an entry for each of {show(modes)}")
    return tuple(mode for mode, keep in zip(modes, proj, strict=True) if keep is not None)
