"""The layouts of tiles in shared memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import cute_py as cute
from cute_py.hardware import SHARED_BASE_ALIGNMENT, TMA_TILE_ALIGNMENT, VECTOR_BYTES
from cute_py.tile.layouts.bits import Shape, padded
from cute_py.tile.layouts.public import MemoryLayout

_SWIZZLE_ROWS = 8


@dataclass(frozen=True)
class SharedLayout:
    """One tile's layout, whose extents may be rounded up."""

    layout: MemoryLayout
    dtype: cute.DType
    is_pinned: bool = False

    @property
    def shape(self) -> Shape:
        return tuple(cute.product_each(self.layout.shape))

    @functools.cached_property
    def axis(self) -> int | None:
        """The axis whose first elements are neighbours, if there is one."""
        inner = getattr(self.layout, "inner", self.layout)
        steps = [cute.flatten(cute.make_layout(cute.coalesce(mode))).stride[0] for mode in inner]
        return next((axis for axis, step in reversed(list(enumerate(steps))) if step == 1), None)

    @property
    def alignment(self) -> int:
        """In bytes. The hardware swizzles addresses, which agree with offsets from a period on."""
        swizzle = getattr(self.layout, "outer", None)
        period = self.dtype.bytes_of(swizzle.period) if isinstance(swizzle, cute.Swizzle) else 0
        return min(max(period, TMA_TILE_ALIGNMENT), SHARED_BASE_ALIGNMENT)

    @functools.cached_property
    def bytes(self) -> int:
        """From one stage to the next."""
        return cute.round_up(self.dtype.bytes_of(cute.cosize(self.layout)), self.alignment)


@functools.lru_cache(1024)
def shared_layout(shape: Shape, dtype: cute.DType, axis: int) -> SharedLayout:
    """Return the layout that is contiguous along `axis`, with the widest swizzle if a matrix."""
    extents = list(shape)
    vector = dtype.count_in(VECTOR_BYTES)
    if shape[axis] >= vector:
        extents[axis] = cute.round_up(shape[axis], vector)
    if len(shape) == 2 and shape[axis] >= vector and shape[1 - axis] >= _SWIZZLE_ROWS:
        extents[1 - axis] = cute.round_up(shape[1 - axis], _SWIZZLE_ROWS)
        major = cute.RowMajor if axis else cute.ColMajor
        return SharedLayout(cute.make_smem_layout(tuple(extents), dtype, major), dtype)
    order = tuple(0 if i == axis else len(shape) - i for i in range(len(shape)))
    return SharedLayout(cute.make_ordered_layout(tuple(extents), order), dtype)


def pinned_layout(shape: Shape, dtype: cute.DType, given: object) -> SharedLayout:
    """Return a user's layout, which has the rounded shape."""
    shape = padded(shape)
    if not isinstance(given, MemoryLayout) or cute.product_each(given.shape) != shape:
        raise cute.LayoutError(f"this needs a layout of the shape {shape}, not {given!r}")
    if not cute.analysis.is_injective(given):
        raise cute.LayoutError(f"the layout {given} gives two elements the same place")
    return SharedLayout(given, dtype, is_pinned=True)
