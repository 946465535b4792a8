"""The layouts of tiles, as users read and write them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cute_py as cute
from cute_py.analysis import ceil_log2, is_power_of_two
from cute_py.display import Drawn
from cute_py.hardware import MAX_BLOCK_THREADS
from cute_py.tile.layouts import shapes
from cute_py.tile.layouts.bits import BitLayout, Shape, decomposed, fitted, padded

MemoryLayout = cute.Layout | cute.ComposedLayout


@dataclass(frozen=True)
class TileLayout(Drawn):
    """How the threads of a block share a tile.

    >>> layout = TileLayout.of((4, 64), cute.Layout(((8, 4), 8), ((32, 1), 4)), threads=32)
    >>> print(layout)
    (4,64) as ((8,4),8):((32,1),4)
    >>> list(layout.partition(cute.make_identity_tensor((4, 64)), thread=9))[:3]
    [(1, 8), (1, 9), (1, 10)]
    """

    shape: tuple[int, ...]
    tv: cute.Layout
    """(thread, value) -> column-major index, in the shape rounded up to powers of two."""

    @staticmethod
    def of(shape: int | Sequence[int], layout: LayoutLike, threads: int) -> TileLayout:
        """Return the layout in which `threads` threads repeat `layout` over a tile of `shape`.

        It is a (thread, value) layout of column-major indices, a pair (tile, such a layout), or a
        `TiledCopy`.
        """
        if not isinstance(threads, int) or not is_power_of_two(threads):
            raise cute.LayoutError(f"`threads` is a Python int and a power of two, not {threads!r}")
        return shown(as_bits(shapes.as_shape(shape), layout, threads))

    def partition(self, tensor: cute.Tensor, thread: cute.Int | None = None) -> cute.Tensor:
        """Return a thread's view of a tensor of the tile's shape, in the order of its registers."""
        return self._bits.partition(tensor, thread)

    def coordinates(self, axis: int) -> cute.Tensor:
        """Return registers with the coordinate along `axis` of each element of this thread."""
        return self._bits.coordinates(*shapes.axes_of([axis], self.shape))

    @property
    def _bits(self) -> BitLayout:
        return as_bits(self.shape, self, cute.size(self.tv, 0))

    def __str__(self) -> str:
        return f"{cute.Layout(self.shape)}".split(":")[0] + f" as {self.tv}"

    def __drawn_as__(self) -> tuple[Shape, cute.Layout]:
        return padded(self.shape), self.tv


LayoutLike = TileLayout | cute.Layout | cute.TiledCopy | tuple[cute.IntTuple, cute.Layout]


def shown(layout: BitLayout) -> TileLayout:
    """Return a layout in the form that users see."""
    return TileLayout(layout.shape, layout.tv)


def tiler_and_tv(layout: LayoutLike) -> tuple[cute.IntTuple | None, cute.Layout]:
    """Return the tile that a layout covers, if it names one, and its (thread, value) layout."""
    if isinstance(layout, TileLayout):
        return padded(layout.shape), layout.tv
    if isinstance(layout, cute.TiledCopy):
        return layout.tiler, layout.layout_tv
    tiler, tv = layout if isinstance(layout, tuple) and len(layout) == 2 else (None, layout)
    if not isinstance(tv, cute.Layout) or cute.rank(tv) != 2:
        raise cute.LayoutError(
            f"a tile's layout is a Layout (thread, value), not {layout!r}",
            "Pass another tile's `.layout`, a TiledCopy, or what cute.make_layout_tv gives.",
        )
    return tiler, tv


def as_bits(shape: Shape, layout: LayoutLike, threads: int) -> BitLayout:
    """Return what `TileLayout.of` describes."""
    tiler, tv = tiler_and_tv(layout)
    tiler = padded(shape) if tiler is None else cute.product_each(tiler)
    if len(tiler) != len(shape):
        raise cute.LayoutError(
            f"a layout over {tiler} does not suit a tile of {shape}", "Give it as many axes."
        )
    if cute.size(tv, 0) > threads:
        raise cute.LayoutError(
            f"this layout has {cute.size(tv, 0)} threads, but the block has at most {threads}",
            f"Give it fewer, or launch with a larger `block=`, up to {MAX_BLOCK_THREADS}.",
        )
    own, values = decomposed(tv, tiler)
    return fitted(shape, own + [None] * (ceil_log2(threads) - len(own)), values)
