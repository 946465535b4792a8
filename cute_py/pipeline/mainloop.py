"""Hopper's main loop: TMA fills a ring of stages, and warpgroups multiply them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE, WGMMA_M
from cute_py.pipeline.checks import check_coordinate, check_matrices, check_mma
from cute_py.pipeline.loaders import Feed
from cute_py.pipeline.operands import is_promoted, vector_major
from cute_py.pipeline.tiling import BARRIER_BYTES, HopperConfig, Tiling

_LEAST_STAGES, _MOST_STAGES = 2, 12


@dataclass(frozen=True, eq=False)
class Mainloop:
    """What the host prepares. Pass it to the kernel, where `start` gives the ring.

    This is one tile of a product, made of all the parts:

    >>> import numpy as np
    >>> from cute_py.ops.gemm import DirectStore, TmaStore, vector_ready
    >>> @cute.kernel
    ... def tile_kernel(loop: Mainloop, store):
    ...     ring: Ring = loop.start()
    ...     if cute.warpgroup_idx() == 1:
    ...         acc, writer = ring.make_accumulator(), store.start(0)
    ...         ring.multiply(acc, (0, 0), 1)
    ...         writer.write(acc.to(store.dtype), (0, 0, 0))
    ...         writer.finish()
    ...     elif cute.elect_one():
    ...         ring.load((0, 0), (0, 0), 0, 1)
    >>> @cute.jit
    ... def one_tile(a, b, c):
    ...     tiling = Tiling(64, 16, warpgroups=(1, 1))
    ...     mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma(a.dtype, tiling.n))
    ...     store = (TmaStore if TmaStore.can_write(c, tiling) else DirectStore).of(c, mma, tiling)
    ...     loop = Mainloop.of(vector_ready(a), vector_ready(b), mma, tiling, store.shared_bytes)
    ...     tile_kernel.launch(loop, store, grid=1, block=tiling.threads)
    >>> a, c = np.ones((2, 8, 1), np.float16), np.zeros((2, 2, 1), np.float16)
    >>> one_tile(a, a, c)
    >>> c[..., 0].tolist()
    [[8.0, 8.0], [8.0, 8.0]]
    """

    tiling: Tiling
    mma: cute.TiledMMA
    """One warpgroup's."""
    _layouts: tuple[Any, Any]
    _feeds: tuple[Feed, Feed]

    @classmethod
    def of(
        cls,
        a: cute.Tensor | cute.Im2col,
        b: cute.Tensor | cute.Im2col,
        mma: cute.TiledMMA,
        tiling: Tiling,
        reserved: int = 0,
    ) -> Mainloop:
        """Return the loop over `a` (M, K, batch) and `b` (N, K, batch), which TMA can read.

        It leaves `reserved` bytes of shared memory to the rest of the kernel.
        """
        check_mma(mma, tiling)
        for name, modes, x in (("a", "M, K", a), ("b", "N, K", b)):
            check_matrices(x, name, modes)
            if vector_major(x) is None:
                raise cute.LayoutError(
                    f"TMA cannot read `{name}`, {cute.static(x.layout)}: its rows or columns must "
                    "be contiguous and start on 16 bytes",
                    f"Pass `vector_ready({name})`.",
                )
        room = cute.target_of(a).max_shared_bytes - BARRIER_BYTES - reserved
        fitting = room // ((tiling.m + tiling.n) * tiling.k * a.dtype.bytes)
        stages = tiling.stages or min(max(fitting, _LEAST_STAGES), _MOST_STAGES)
        ring_a, ring_b = (
            cute.make_smem_layout((rows, tiling.k, stages), x.dtype, vector_major(x))
            for x, rows in ((a, tiling.m), (b, tiling.n))
        )
        evict_a, evict_b, _ = tiling.evict
        piece_a, piece_b = tiling.pieces if isinstance(tiling, HopperConfig) else (0, 0)
        feed_a = Feed.of(a, ring_a, 1, evict_a, piece_a)
        feed_b = Feed.of(b, ring_b, tiling.cluster, evict_b, piece_b)
        return cls(tiling, mma, (ring_a, ring_b), (feed_a, feed_b))

    def start(self) -> Ring:
        """Return the block's ring. All threads call this together."""
        atom, tiling = self.mma.atom, self.tiling
        for name, field, found in (
            ("block", "threads", cute.block_dim()),
            ("cluster", "cluster", cute.cluster_dim()),
        ):
            if tuple(found) != (needed := getattr(tiling, field), 1, 1):
                raise cute.LaunchError(
                    f"the tiling needs a {name} of {needed}, but the launch has {tuple(found)}",
                    f"Launch with `{name}=tiling.{field}`.",
                )
        sA = cute.make_smem_tensor(self._layouts[0], atom.dtype_a)
        sB = cute.make_smem_tensor(self._layouts[1], atom.dtype_b)
        pipe = cute.Pipeline(cute.size(sA, 2), self.tiling.consumers, multicast=True)
        return Ring(self, sA, sB, pipe)


@dataclass(frozen=True, eq=False)
class Ring:
    """The stages of A (M, K, stage) and B (N, K, stage), from `Mainloop.start`."""

    _loop: Mainloop
    _sA: cute.Tensor
    _sB: cute.Tensor
    _pipe: cute.Pipeline

    @cute.jit
    def load(self, of_a: tuple[Any, Any], of_b: tuple[Any, Any], first: Any, count: Any) -> None:
        """In one thread, fetch `count` tiles along K. `of_a` and `of_b` are (tile, batch).

        Where the batch is None, the tiles of each matrix follow those of the one before.
        """
        check_coordinate(of_a, "of_a", "tile along M", "batch")
        check_coordinate(of_b, "of_b", "tile along N", "batch")
        feed_a, feed_b = self._loop._feeds
        for k in cute.range(first, first + count):
            with self._pipe.produce() as stage:
                feed_a.fetch(*of_a, k, self._sA[..., stage.index], stage.full)
                feed_b.fetch(*of_b, k, self._sB[..., stage.index], stage.full)

    def make_accumulator(self) -> cute.Tensor:
        """Return the registers (MMA, MMA_M, 1) of a warpgroup's part of the tile."""
        mma = self._loop.mma
        return cute.make_rmem_tensor(
            mma.partition_shape_C(self._loop.tiling.part), mma.atom.dtype_c
        )

    @cute.jit
    def multiply(
        self,
        acc: cute.Tensor,
        warpgroup: tuple[Any, Any],
        count: Any,
        chores: Sequence[Callable[[], None]] = (),
    ) -> None:
        """Set `acc` to this warpgroup's part of the product of the next `count` stages.

        `warpgroup` is its coordinate among the tiling's. `count` is at least 1, and at least the
        number of `chores`: each is called during one stage, while the tensor cores are busy.
        """
        check_coordinate(warpgroup, "warpgroup", "row", "column")
        tiling, mma, (row, column) = self._loop.tiling, self._loop.mma, warpgroup
        thread = mma.get_slice(cute.thread_idx().x % WARPGROUP_SIZE)
        tA = thread.partition_A(cute.local_tile(self._sA, (tiling.part[0], tiling.k), (row, 0)))
        tB = thread.partition_B(cute.local_tile(self._sB, (tiling.part[1], tiling.k), (column, 0)))
        if is_promoted(self._sA.dtype):
            for chore in chores:
                chore()
            self._multiply_and_promote(acc, tA, tB, count)
            return

        def step(is_first: bool) -> None:
            stage = self._pipe.wait().index
            cute.gemm(mma, acc, tA[..., stage], tB[..., stage], acc, accumulate=not is_first)
            if not is_first:
                cute.wgmma_wait(pending=1)
                self._pipe.release()

        # The first stages are written out, so that the loop holds nothing but the products.
        ahead = max(len(chores), 1)
        if isinstance(count, int) and count < ahead:
            raise cute.TraceError(
                f"`count` is {count} stages, but must be at least 1, and fit {len(chores)} chores",
                "The `steps` of `TmaStore.of` is the least `count`.",
            )
        cute.assume(count, at_least=ahead)  # One for each chore: is the store's `steps` too high?
        for k in range(ahead):
            step(k == 0)
            if chores:
                chores[k]()
        for _ in cute.range(count - ahead, unroll=1):
            step(False)
        cute.wgmma_wait()
        self._pipe.release()

    @cute.jit
    def _multiply_and_promote(
        self, acc: cute.Tensor, tA: cute.Tensor, tB: cute.Tensor, count: Any
    ) -> None:
        """Add up each stage apart: tensor cores keep only about 14 bits of a sum of float8.

        Two stages at a time are slightly faster, but triple the bias of a sum of positive terms.
        """
        strips = self._loop.tiling.part[0] // WGMMA_M
        rows = cute.logical_divide(tA, (None, 1))  # (MMA, (1, strip), MMA_K, stage)
        sums = cute.logical_divide(acc, (None, 1))
        partial = cute.make_fragment_like(sums[None, (None, 0), None])
        acc.fill(0)
        for _ in cute.range(count):
            stage = self._pipe.wait().index
            for strip in range(strips):
                a, total = rows[None, (None, strip), None, stage], sums[None, (None, strip), None]
                cute.gemm(self._loop.mma, partial, a, tB[..., stage], partial, accumulate=False)
                cute.wgmma_wait()
                if strip == strips - 1:
                    self._pipe.release()
                total.store(total + partial)
