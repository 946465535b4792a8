"""Views of a tensor: a block's tile, a thread's partition, and its bytes as another type."""

from collections.abc import Sequence
from typing import Any

from cute_py import layout as algebra
from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout import (
    ComposedLayout,
    IntTuple,
    Layout,
    Tiler,
    is_one,
    known_multiple,
    show,
    size,
)
from cute_py.tensor import indexing
from cute_py.tensor.dtypes import DTypeLike, as_dtype
from cute_py.tensor.indexing import Subscript
from cute_py.tensor.tensor import Tensor, indices_of, plain_layout, require_tensor, subscript, view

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
        coord = (*coord, *keep_modes(tiles.shape[1])[len(coord) :])
    return subscript(tiles, (keep_modes(tiles.shape[0]), coord), _TILE_HINT)[0]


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
    return guarded_by_thread(tiles[coord, keep_modes(tiles.shape[1])], thread, threads)


def guarded_by_thread(part: Tensor, thread: Int, threads: Int) -> Tensor:
    """Return `part`, which only one of `threads` threads may access: others would wrap round."""
    indices = indices_of(part) + indexing.check_index(thread, threads, _THREAD_HINT)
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


def keep_modes(shape: IntTuple) -> tuple[None, ...]:
    """Return the coordinate that keeps each mode of `shape` as a mode."""
    return (None,) * algebra.rank(shape)


def _project(modes: object, proj: Sequence[int | None]) -> tuple[Any, ...]:
    if not isinstance(modes, tuple | list) or len(modes) != len(proj):
        raise LayoutError(f"the projection {show(proj)} needs an entry for each of {show(modes)}")
    return tuple(mode for mode, keep in zip(modes, proj, strict=True) if keep is not None)


def recast(tensor: Tensor, dtype: DTypeLike) -> Tensor:
    """Return a view of the same bytes as another type. The mode of stride 1 grows or shrinks.

    >>> recast(Tensor((4, 8), "f16"), "u32")
    Tensor(uint32, (4,4):(4,1), declared)
    """
    old = require_tensor(tensor, "what is recast").dtype
    new = as_dtype(dtype)
    layout = tensor.layout
    offset = tensor.offset
    if old.bits != new.bits and tensor.bounds:
        raise LayoutError(
            f"cannot recast {tensor} to {new}: its mask counts elements of {old}",
            "Recast the whole tensor, and tile it afterwards.",
        )
    if old.bits > new.bits:
        factor = old.bits // new.bits
        layout = algebra.downcast(layout, factor)
        offset = algebra.times(offset, factor)
        steps = algebra.leaves(algebra.inner_layout(layout, "recast").stride)
        if any(type(step) is int and step == -1 for step in steps):
            if isinstance(layout, ComposedLayout):
                raise LayoutError(
                    f"cannot split the elements of {tensor}, which is both swizzled and reversed",
                    "Recast the tensor before you reverse it.",
                )
            offset = algebra.plus(offset, factor - 1)  # reversed parts start at an element's end
    elif old.bits < new.bits:
        factor = new.bits // old.bits
        _check_whole_elements(tensor, factor, new.bytes_of(1))
        layout = algebra.upcast(layout, factor)
        offset = algebra.quotient(offset, factor)
    return view(tensor.engine.recast(new), layout, offset, tensor.bounds, indices_of(tensor))


def _check_whole_elements(tensor: Tensor, factor: int, width: int) -> None:
    modes = algebra.flat_modes(plain_layout(tensor))
    inner = [(n, step) for n, step in modes if not (is_one(n) or known_multiple(step, factor))]
    if len(inner) != 1 or not is_one(inner[0][1]) or not known_multiple(inner[0][0], factor):
        raise LayoutError(
            f"cannot join the elements of {tensor} in groups of {factor}",
            f"One mode needs stride 1. Its extent and all other strides must be known multiples "
            f"of {factor}.",
        )
    if tensor.alignment < width:
        raise LayoutError(
            f"elements of {width} bytes need that alignment, but {tensor} is only known to be "
            f"{tensor.alignment}-byte aligned"
        )
