"""Epilogues that add up partial sums in shared memory: of a block's warps, or of a cluster."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES, WARPGROUP_SIZE
from cute_py.pipeline.checks import check_matrices, check_parameters, check_tuple
from cute_py.pipeline.fragments import Fragment, FragmentLayout
from cute_py.pipeline.mainloop import CONSUMERS_BARRIER
from cute_py.pipeline.operands import assume_vectors, store_major
from cute_py.pipeline.tiling import WARP_TILE_UNIT, Place, Tiling, WarpTiling, check_mma

_PADDING = 8  # elements, which keep the rows of an accumulator in different banks

Epilogue = Callable[[cute.Tensor, Fragment], object]
"""Stores a thread's finished sums, given where they lie."""


def _finish(
    c: cute.Tensor, sums: cute.Tensor, fragment: Fragment, epilogue: Epilogue | None
) -> None:
    if epilogue is None:
        return cute.copy(sums.to(c.dtype), fragment.partition(c))
    check_parameters(epilogue, "epilogue", "sums", "fragment")
    if epilogue(sums, fragment) is not None:
        raise cute.TraceError(
            "this `epilogue` stores its results itself, so what it returns would be lost",
            "End it with `cute.copy(results.to(c.dtype), fragment.partition(c))`.",
        )


@dataclass(frozen=True, eq=False)
class StagedStore:
    """The epilogue through shared memory, where warps along K add up and rows become vectors.

    Make it on the host. See `MultistageMainloop` for an example.
    """

    c: cute.Tensor
    layout: FragmentLayout
    """Of the finished sums. Its tile is the rows that are staged at a time."""
    _passes: int
    _layout: cute.Layout
    _dtype: cute.DType

    @classmethod
    def of(
        cls,
        c: cute.Tensor,
        tiling: WarpTiling,
        staged: cute.DType | None = None,
        room: int | None = None,
        *,
        width: int | None = None,
    ) -> StagedStore:
        """Return the store into `c` (M, N, batch) with the fewest passes that fit `room` bytes.

        If none does, it has the smallest. `staged` is the type in shared memory, by default c's.
        A thread gets runs of `width` columns, by default the vectors that `c` allows.
        """
        check_matrices(c, "c", "M, N")
        staged = staged or c.dtype
        has_vectors = store_major(c) is cute.RowMajor
        c = assume_vectors(c, 1, whole=True) if has_vectors else c
        width = width or (c.dtype.count_in(VECTOR_BYTES) if has_vectors else 1)
        shared = _pass_layout(tiling, staged, room)
        tile = shared.shape[:2]
        down, _ = FragmentLayout.of_vectors(tile, tiling.threads, 1, width).span
        layout = FragmentLayout.of_vectors(tile, tiling.threads, 1, width, -(-tile[0] // down))
        return cls(c, layout, tiling.m // tile[0], shared, staged)

    @property
    def shared_bytes(self) -> int:
        """What the block needs."""
        return self._dtype.bytes_of(cute.cosize(self._layout))

    @cute.jit
    def write(
        self,
        acc: cute.Tensor,
        mma: cute.TiledMMA,
        memory: cute.Tensor,
        place: Place,
        epilogue: Epilogue | None = None,
    ) -> None:
        """Store the tile at `place` (m, n, batch) through the bytes `memory`, which may be in use.

        `epilogue(sums, fragment)` takes over a thread's finished sums. By default it is
        `cute.copy(sums.to(c.dtype), fragment.partition(c))`.
        """
        self._check_write(acc, memory, place)
        staged = cute.make_tensor(cute.recast(memory, self._dtype), self._layout)
        thread = cute.thread_idx().x
        k_slice, within = divmod(thread, cute.size(mma))
        target = mma.get_slice(within).partition_C(staged[..., k_slice])
        passes = cute.logical_divide(acc.to(self._dtype), (None, cute.size(target, 1)))
        partials = Fragment(self.layout, thread, (0, 0)).partition
        m, n, batch = place
        for index in range(self._passes):
            fragment = Fragment(self.layout, thread, (m * self._passes + index, n, batch))
            with cute.region("store"):
                cute.sync_threads()
                cute.copy(passes[None, (None, index), None], target)
                cute.sync_threads()
                if index == 0 or fragment.starts_inside(cute.product_each(self.c.shape)):
                    sums = _added([partials(staged[..., i]) for i in range(staged.shape[2])])
                    _finish(self.c, sums, fragment, epilogue)

    def _check_write(self, acc: cute.Tensor, memory: cute.Tensor, place: object) -> None:
        check_tuple(place, "place", "m", "n", "batch")
        if cute.size(memory) < self.shared_bytes:
            raise cute.TraceError(
                f"this store needs {self.shared_bytes} bytes, but `memory` has {cute.size(memory)}",
                "Pass `store.shared_bytes` to the mainloop as `reserved`.",
            )
        if self._layout.shape[2] > 1 and acc.dtype is not self._dtype:
            raise cute.TraceError(
                f"the warps along K would round their {acc.dtype} partial sums to {self._dtype}",
                f"Pass `staged={acc.dtype!r}` to `StagedStore.of`.",
            )


def _pass_layout(tiling: WarpTiling, staged: cute.DType, room: int | None) -> cute.Layout:
    """Return (rows of a pass, N, warp along K)."""
    pitch = tiling.n + max(_PADDING, staged.count_in(VECTOR_BYTES))
    least = WARP_TILE_UNIT * tiling.warps[0]
    fitting = tiling.m if room is None else room // staged.bytes_of(pitch * tiling.warps[2])
    rows = max(x for x in range(least, max(fitting, least) + 1, least) if tiling.m % x == 0)
    return cute.Layout((rows, tiling.n, tiling.warps[2]), (pitch, 1, rows * pitch))


def _added(partials: Sequence[cute.Tensor]) -> cute.Tensor:
    """Load all, and add them up. The order is always this one, so that results repeat."""
    first, *others = [x.load() for x in partials]
    return sum(others, first)


@dataclass(frozen=True, eq=False)
class ClusterStore:
    """The epilogue of split-K in a cluster, whose blocks along K have partial sums of one tile.

    Each block adds up a share of the tile from all, in the order of their ranks, through
    distributed shared memory. That is the memory of the stages, so a block has just one tile.

    >>> import numpy as np
    >>> from cute_py.pipeline import Mainloop, warp_specialize
    >>> @cute.kernel
    ... def split_kernel(loop, store):
    ...     ring = loop.start(store.shared_bytes)
    ...     def consumer(index):
    ...         acc = ring.make_accumulator()
    ...         ring.multiply(acc, (0, 0), 1)
    ...         store.write(acc, ring.memory, (0, 0, 0), index)
    ...     warp_specialize(lambda: ring.load((0, 0), (0, 0), cute.block_idx().z, 1), consumer)
    >>> @cute.jit
    ... def one_tile(a, c):
    ...     tiling = Tiling(64, 16, warpgroups=(1, 1), cluster=(1, 1, 2))
    ...     mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma(a.dtype, tiling.n))
    ...     parts = Mainloop.of(a, a, mma, tiling), ClusterStore.of(c, mma, tiling)
    ...     split_kernel.launch(*parts, grid=(1, 1, 2), block=256, cluster=tiling.cluster)
    >>> one_tile(np.ones((1, 128, 1), np.float16), c := np.zeros((1, 1, 1), np.float16))
    >>> c.item()
    128.0
    """

    c: cute.Tensor
    layout: FragmentLayout
    """Of the finished sums."""
    _mma: cute.TiledMMA
    _tiling: Tiling
    _staged: cute.Layout
    _side: int

    @classmethod
    def of(
        cls, c: cute.Tensor, mma: cute.TiledMMA, tiling: Tiling, *, side: int | None = None
    ) -> ClusterStore:
        """Return the store into `c` (M, N, batch).

        A thread gets vectors along `side`, 0 or 1: by default the contiguous one.
        """
        check_mma(mma, tiling)
        check_matrices(c, "c", "M, N")
        if tiling.ping_pong:
            raise cute.LayoutError("a ClusterStore gives a block one tile, so it has no ping-pong")
        if side is None:
            side = 0 if c.layout.stride[0] == 1 and c.layout.stride[1] != 1 else 1
        tile = tiling.m, tiling.n
        # A lane has two neighbouring columns, but just one of neighbouring rows.
        strides = (tiling.n + _PADDING, 1) if side else (1, tiling.m + _PADDING // 2)
        width = mma.atom.dtype_c.count_in(VECTOR_BYTES)
        layout = FragmentLayout.of_vectors(tile, WARPGROUP_SIZE * tiling.consumers, side, width)
        return cls(c, layout, mma, tiling, cute.Layout(tile, strides), side)

    @property
    def shared_bytes(self) -> int:
        """What it needs of the memory of the stages."""
        return self._mma.atom.dtype_c.bytes_of(cute.cosize(self._staged))

    @cute.jit
    def write(
        self,
        acc: cute.Tensor,
        memory: cute.Tensor,
        place: Place,
        consumer: cute.Int,
        epilogue: Epilogue | None = None,
    ) -> None:
        """In all consumers, finish the block's tile at `place`. The rest is as in `StagedStore`."""
        check_tuple(place, "place", "m", "n", "batch")
        if cute.size(memory) < self.shared_bytes:
            raise cute.TraceError(
                f"this store needs {self.shared_bytes} bytes, but `memory` has {cute.size(memory)}",
                "Pass `store.shared_bytes` to the mainloop's `start`.",
            )
        tiling = self._tiling
        staged = cute.make_tensor(cute.recast(memory, acc.dtype), self._staged)
        within = cute.thread_idx().x % WARPGROUP_SIZE
        part = cute.local_tile(staged, tiling.part, cute.idx2crd(consumer, tiling.warpgroups))
        with cute.region("store"):
            # Another warp's wgmma may still read the stages.
            cute.barrier_sync(CONSUMERS_BARRIER, WARPGROUP_SIZE * tiling.consumers)
            cute.copy(acc, self._mma.get_slice(within).partition_C(part))
            cute.sync_cluster()
            whole = Fragment(self.layout, consumer * WARPGROUP_SIZE + within, place)
            if whole.starts_inside(cute.product_each(self.c.shape)):
                self._add_share(staged, whole, epilogue)
            cute.cluster_arrive(relaxed=True)  # A block's memory must outlast its peers' reads.
            cute.cluster_wait()

    @cute.jit
    def _add_share(self, staged: cute.Tensor, whole: Fragment, epilogue: Epilogue | None) -> None:
        along_m, along_n, splits = self._tiling.cluster_shape
        sharers = along_m * along_n
        split, first = divmod(cute.cluster_rank(), sharers)
        peers = [cute.peer_tensor(staged, first + i * sharers) for i in range(splits)]
        passes = cute.ceil_div(self.layout.tile, self.layout.span)[1 - self._side]
        for index in cute.range(split, passes, splits, unroll=1):
            step = (index, 0) if self._side else (0, index)
            partials = Fragment(self.layout, whole.thread, (0, 0), step).partition
            sums = _added(list(map(partials, peers)))
            _finish(self.c, sums, replace(whole, step=step), epilogue)
