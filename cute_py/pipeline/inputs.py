"""An epilogue's inputs that are as large as the result, fetched by TMA during the mainloop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cute_py as cute
from cute_py.hardware import LINE_BYTES, SHARED_BASE_ALIGNMENT, VECTOR_BYTES, WARPGROUP_SIZE
from cute_py.layout import Major
from cute_py.pipeline.checks import check_matrices, check_tuple
from cute_py.pipeline.fragments import FragmentLayout
from cute_py.pipeline.loaders import TmaLoader
from cute_py.pipeline.operands import assume_vectors, vector_major
from cute_py.pipeline.stages import BARRIER_BYTES
from cute_py.pipeline.tiling import WGMMA_N_UNIT, Place, Tiling


@dataclass(frozen=True, eq=False)
class _Input:
    loader: TmaLoader
    """Of some columns of the block's tile."""
    pieces: int
    major: Major
    layout: FragmentLayout


@dataclass(frozen=True, eq=False)
class EpilogueLoader:
    """The loads of a block's tile of some tensors (M, N, batch), such as a residual.

    Make it on the host, and in the kernel `start` it. CUTLASS's epilogues load their source so.

    >>> import numpy as np
    >>> from cute_py.pipeline import Fragment, warp_specialize
    >>> @cute.kernel
    ... def double_kernel(loader, layout, y):
    ...     fetcher: Fetcher = loader.start()
    ...     def consumer(_):
    ...         fetcher.wait()
    ...         values = fetcher.read(0, (0, 0))
    ...         fetcher.release()
    ...         mine = Fragment(layout, cute.thread_idx().x % 128, (0, 0, 0))
    ...         cute.copy(2 * values, mine.partition(y))
    ...     warp_specialize(lambda: fetcher.load((0, 0, 0), 0, lambda *_: None), consumer)
    >>> @cute.jit
    ... def double(x, y):
    ...     tiling = Tiling(64, 16, warpgroups=(1, 1))
    ...     mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", tiling.n))
    ...     layout = FragmentLayout.of_accumulator(mma, tiling.part)
    ...     loader = EpilogueLoader.of([x], [layout], tiling)
    ...     double_kernel.launch(loader, layout, y, grid=1, block=tiling.threads)
    >>> double(np.ones((2, 8, 1), np.float16), y := np.zeros((2, 8, 1), np.float16))
    >>> y.sum().item()
    32.0
    """

    _inputs: tuple[_Input, ...]
    _tiling: Tiling

    @staticmethod
    def can_read(tensor: cute.Tensor, layout: FragmentLayout) -> bool:
        """Return whether TMA can fetch `tensor` for warpgroups that want it in `layout`."""
        check_matrices(tensor, "tensor", "M, N")
        major = None if tensor.dtype is cute.bool_ else vector_major(tensor)
        unit = tensor.dtype.count_in(VECTOR_BYTES) if major is cute.RowMajor else WGMMA_N_UNIT
        return major is not None and layout.tile[1] % unit == 0

    @classmethod
    def of(
        cls, tensors: Sequence[cute.Tensor], layouts: Sequence[FragmentLayout], tiling: Tiling
    ) -> EpilogueLoader:
        """Return the loader of `tensors`, of which a warpgroup reads its part in `layouts`."""
        inputs = []
        for tensor, layout in zip(tensors, layouts, strict=True):
            major = vector_major(tensor) if cls.can_read(tensor, layout) else None
            if major is None:
                raise cute.LayoutError(
                    f"TMA cannot fetch parts of {layout.tile} from {cute.static(tensor.layout)}",
                    "Where `can_read` is False, load it in the epilogue.",
                )
            rows, width = (x * count for x, count in zip(layout.tile, tiling.parts, strict=True))
            columns = math.gcd(layout.tile[1], tensor.dtype.count_in(LINE_BYTES))
            tensor = assume_vectors(tensor, int(major is cute.RowMajor))
            tile = cute.make_smem_layout((rows, columns), tensor.dtype, major)
            loader = TmaLoader.of(tensor, tile, evict="first")
            inputs.append(_Input(loader, width // columns, major, layout))
        return cls(tuple(inputs), tiling)

    @property
    def shared_bytes(self) -> int:
        """What the block needs."""
        sizes = (x.pieces * x.loader.tile_bytes for x in self._inputs)
        return BARRIER_BYTES + sum(cute.round_up(x, SHARED_BASE_ALIGNMENT) for x in sizes)

    def start(self) -> Fetcher:
        """Allocate the buffers, and return the block's fetcher. All threads call this together."""
        return Fetcher(self._inputs, self._tiling)


class Fetcher:
    """A started `EpilogueLoader`: its buffers, the producer's `load` and the consumers' `read`."""

    def __init__(self, inputs: Sequence[_Input], tiling: Tiling) -> None:
        self._inputs = inputs
        self._tiling = tiling
        self._buffers = []  # (M, N, piece)
        for x in inputs:
            tile = x.loader.layout
            layout = cute.append(tile, cute.Layout(x.pieces, cute.size(tile)))
            self._buffers.append(cute.make_smem_tensor(layout, x.loader.dtype))
        self._pipeline = cute.Pipeline(1, tiling.consumers)

    @cute.jit
    def load(
        self, tile: Place, count: cute.Int, load_k_tiles: Callable[[cute.Int, cute.Int], None]
    ) -> None:
        """In the producer, fetch the tile (m, n, batch) among the `count` k-tiles of its mainloop.

        `load_k_tiles(first, count)` loads some of those. The pieces are spread over the second
        half: before it the last epilogue may still read, and a burst would starve the mainloop.
        """
        check_tuple(tile, "tile", "m", "n", "batch")
        m, n, batch = tile
        total = sum(x.pieces for x in self._inputs)

        def end_of(piece: cute.Int) -> cute.Int:
            return count * (total + piece) // (2 * total)

        load_k_tiles(0, end_of(0))
        done = 0
        with self._pipeline.produce() as stage:
            for x, buffer in zip(self._inputs, self._buffers, strict=True):
                for piece in cute.range(x.pieces, unroll=1):
                    x.loader.load((m, n * x.pieces + piece, batch), buffer[..., piece], stage.full)
                    first = end_of(done + piece)
                    load_k_tiles(first, end_of(done + piece + 1) - first)
                done += x.pieces

    def wait(self) -> None:
        """In all consumers, wait for the next tile, even in one that does not own it."""
        self._pipeline.wait()

    def read(
        self,
        index: int,
        warpgroup: Sequence[cute.Int],
        layout: FragmentLayout | None = None,
        subtile: tuple[int, int] = (0, 0),
    ) -> cute.Tensor:
        """Return this thread's values of the tensor with that number, or those of a subtile."""
        own = self._inputs[index]
        layout = layout or own.layout
        whole = cute.group_modes(self._buffers[index], 1, 3)
        part = cute.local_tile(whole, own.layout.tile, self._tiling.place((0, 0), warpgroup))
        tile = cute.local_tile(part, layout.tile, subtile)
        return layout.from_shared(tile, own.major, cute.thread_idx().x % WARPGROUP_SIZE)

    def release(self) -> None:
        """In all consumers, hand the buffers back."""
        self._pipeline.release()
