"""Loaders, which copy one operand's tiles from global memory into stages: by TMA or `cp.async`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cute_py as cute
from cute_py.atoms import TmaCopy
from cute_py.dsl import Mbarrier
from cute_py.hardware import LINE_BYTES, VECTOR_BYTES
from cute_py.layout import Major
from cute_py.pipeline.checks import Matrices, check_tuple
from cute_py.pipeline.operands import vector_major

SmemLayout = cute.Layout | cute.ComposedLayout


@dataclass(frozen=True, eq=False)
class TmaLoader:
    """The TMA loads of one operand. Make it on the host, for `TmaStages`."""

    layout: SmemLayout
    """Of one tile in shared memory."""
    dtype: cute.DType
    multicast: int | tuple[int, ...]
    _tma: TmaCopy

    @classmethod
    def of(
        cls,
        tensor: Matrices,
        tile: tuple[int, int] | SmemLayout,
        multicast: int | tuple[int, ...] = 1,
        evict: str = "normal",
    ) -> TmaLoader:
        """Return the loader of tiles of the leading modes of `tensor`, or of an im2col view.

        `tile` is a layout, or a shape that gets the widest swizzle. `multicast` and `evict` are as
        in `make_tma_copy`.
        """
        if not isinstance(tile, SmemLayout):
            major = vector_major(tensor)
            if major is None:
                raise cute.LayoutError(
                    f"TMA cannot read {cute.static(tensor.layout)}: its rows or columns must be "
                    "contiguous and start on 16 bytes",
                    "Pass it through `vector_ready`.",
                )
            tile = cute.make_smem_layout(tile, tensor.dtype, major)
        return cls(
            tile, tensor.dtype, multicast, cute.make_tma_copy(tensor, tile, multicast, evict)
        )

    @property
    def shape(self) -> tuple[cute.Int, ...]:
        """The extents of the tensor."""
        return self._tma.shape

    @property
    def tile_bytes(self) -> int:
        """What it needs of each stage."""
        return self._tma.tile_bytes

    def load(self, coord: Sequence[cute.Int], stage: cute.Tensor, barrier: Mbarrier) -> None:
        """In one thread, start loading the tile at `coord`, which is as in `local_tile`."""
        cute.copy(self._tma, self._tile(coord), stage, barrier=barrier)

    def prefetch(self, coord: Sequence[cute.Int]) -> None:
        """Like `load`, but only into the L2 cache. It does nothing for an im2col view."""
        if not self._tma.windows:
            cute.prefetch(self._tma, self._tile(coord))

    def _tile(self, coord: Sequence[cute.Int]) -> cute.Tensor:
        check_tuple(coord, "coord", *(f"mode {i}" for i in range(len(self.shape))))
        shape = cute.product_each(self._tma.smem_layout.shape)
        return cute.local_tile(self._tma.tensor, shape, tuple(coord))


class CpAsyncLoader:
    """The `cp.async` loads of a row of tiles, by all threads. Make it in the kernel.

    `tile` is a layout, or a shape that gets the widest swizzle. `coord` is as in `local_tile`,
    with None where the k-tiles count. What lies outside the tensor reads as zeros. By default, each
    thread copies 16 bytes and neighbours cover a cache line. See `CpAsyncStages` for an example.

    An `Im2col` is gathered as a matrix of pixels, whose K goes through the channels of each tap,
    padded to whole vectors.
    """

    def __init__(
        self,
        tensor: Matrices,
        tile: tuple[int, int] | SmemLayout,
        coord: Sequence[cute.Int | None],
        tiled_copy: cute.TiledCopy | None = None,
    ) -> None:
        if sum(x is None for x in coord) != 1:
            raise cute.TraceError(f"`coord` has one None, where the k-tiles count, unlike {coord}")
        self._tensor = tensor
        self._coord = coord
        self.dtype = tensor.dtype
        self.major = _known_major(tensor)
        if not isinstance(tile, SmemLayout):
            tile = _layout_for_warps(tile, self.dtype, self.major)
        self.layout = tile
        self._tile = cute.product_each(self.layout.shape)
        self._g2s = tiled_copy or self._line_copy()

    def _line_copy(self) -> cute.TiledCopy:
        order = 1 if self.major is cute.RowMajor else -1
        width = self.dtype.count_in(VECTOR_BYTES)
        across = math.gcd(self._tile[::order][1] // width, LINE_BYTES // VECTOR_BYTES)
        threads = cute.Layout((cute.block_dim().x // across, across)[::order], self.major)
        return cute.make_tiled_copy(cute.atoms.async_copy(self.dtype), threads, (1, width)[::order])

    @property
    def is_interior(self) -> cute.Bool:
        """Whether the tiles can overhang only along K. An `Im2col` masks every load anyway."""
        is_interior = True
        if isinstance(self._tensor, cute.Tensor):
            for mode, index in enumerate(self._coord[: len(self._tile)]):
                if index is not None:
                    is_interior &= index < self._tensor.shape[mode] // self._tile[mode]
        return is_interior

    def load(self, k: cute.Int, stage: cute.Tensor, masked: bool = True) -> None:
        """Start loading k-tile `k`. Only one that lies inside the tensor need not be `masked`."""
        tensor = self._tensor
        mine = self._g2s.get_slice(cute.thread_idx().x)
        target = mine.partition_D(stage)  # (CPY, CPY_MN, CPY_K)
        if isinstance(tensor, cute.Im2col):
            return self._gather(tensor, k, target)
        if not masked:  # The tiles of a tensor that they divide have no bounds.
            shape = list(tensor.shape)
            for mode, unit in enumerate(self._tile):
                shape[mode] = shape[mode] // unit * unit
            tensor = cute.make_tensor(tensor, cute.Layout(shape, tensor.layout.stride))
        coord = tuple(k if x is None else x for x in self._coord)
        cute.copy(self._g2s, mine.partition_S(cute.local_tile(tensor, self._tile, coord)), target)

    def _gather(self, windows: cute.Im2col, k: cute.Int, target: cute.Tensor) -> None:
        height, depth = self._tile
        row = next(x for x in self._coord if x is not None)
        mine = self._g2s.get_slice(cute.thread_idx().x)
        places = mine.partition_S(cute.make_identity_tensor(self._tile))  # (CPY, CPY_MN, CPY_K)
        width, rows, columns = cute.product_each(places.shape)
        for j in range(columns):
            column = k * (depth // width) + places[0, 0, j][1] // width
            tap, vector = divmod(column, cute.ceil_div(windows.shape[1], width))
            for i in range(rows):
                pixel = row * height + places[0, i, j][0]
                source = windows.run(pixel, vector * width, tap, width)
                cute.copy(self._g2s, source, target[None, i, j])


def _layout_for_warps(shape: tuple[int, int], dtype: cute.DType, major: Major) -> SmemLayout:
    layout = cute.make_smem_layout(shape, dtype, major)
    widest = cute.Swizzle(3, 1, 3)
    if dtype.bits == 64 and isinstance(layout, cute.ComposedLayout) and layout.outer == widest:
        # Half a warp loads 32 bytes of each of four lines, so those units must go apart.
        return cute.ComposedLayout(cute.Swizzle(2, 2, 2), 0, layout.inner)
    return layout


def _known_major(tensor: Matrices) -> Major:
    """Like `vector_major`, in a kernel, where only a static stride can decide."""
    if isinstance(tensor, cute.Im2col):
        return cute.RowMajor
    for major, mode in ((cute.RowMajor, 1), (cute.ColMajor, 0)):
        stride = tensor.layout.stride[mode]
        if isinstance(stride, int) and stride == 1:
            return major
    raise cute.LayoutError(
        f"cp.async cannot read {tensor.layout}: its rows or columns must be contiguous",
        "On the host, pass it through `vector_ready`.",
    )
