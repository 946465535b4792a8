"""Hopper's mainloop, with warp specialisation: TMA fills the stages, and wgmma multiplies them.

This is the warp specialization of CUTLASS's `KernelTmaWarpSpecializedCooperative` and `Pingpong`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cute_py as cute
from cute_py.hardware import SHARED_BASE_ALIGNMENT, WARPGROUP_SIZE, WGMMA_M
from cute_py.pipeline import checks
from cute_py.pipeline.checks import Accumulators, Matrices
from cute_py.pipeline.loaders import TmaLoader
from cute_py.pipeline.operands import have_one_k
from cute_py.pipeline.stages import TmaStages, auto_stage_count
from cute_py.pipeline.tiling import Place, Tiling, check_mma, needs_promotion

Issue = Callable[[cute.Int, bool], None]
Chores = Sequence[Callable[[], None]]
Product = tuple[cute.Tensor, cute.Tensor, cute.Tensor]  # the accumulator, A and B
OperandTile = tuple[cute.Int, cute.Int | None]

CONSUMERS_BARRIER = 1
_PING_PONG_BARRIER = 2  # and the next, for the second warpgroup's tiles


@cute.jit
def warp_specialize(
    producer: Callable[[], None],
    consumer: Callable[[cute.Int], None],
    registers: tuple[int, int] | None = None,
) -> None:
    """Run `producer()` in one thread of warpgroup 0, and `consumer(i)` in each warpgroup i + 1.

    `registers` gives a producer thread's and a consumer thread's, as in `set_max_registers`.
    Define both functions inside the kernel, or give them `@cute.jit`. See `Mainloop`.
    """
    checks.check_parameters(producer, "producer")
    checks.check_parameters(consumer, "consumer", "index")
    threads = cute.block_dim().x
    if threads % WARPGROUP_SIZE or threads == WARPGROUP_SIZE:
        raise cute.LaunchError(
            f"a block of {threads} threads is not a producer and one or more consumers",
            f"Launch with {WARPGROUP_SIZE} threads for each of them.",
        )
    if cute.warpgroup_idx() == 0:
        if registers:
            cute.set_max_registers(registers[0])
        if cute.elect_one():
            producer()
    else:
        if registers:
            cute.set_max_registers(registers[1])
        consumer(cute.warpgroup_idx() - 1)


@cute.jit
def wgmma_mainloop(
    pipeline: cute.Pipeline,
    count: cute.Int,
    issue: Issue,
    *,
    groups: int = 1,
    alternate: Issue | None = None,
    chores: Chores = (),
    issued: Callable[[], None] | None = None,
) -> None:
    """Consume the next `count` stages, releasing each while the next one's wgmmas run.

    `issue(stage_index, accumulate)` makes `groups` calls of `cute.gemm`; `accumulate` is False the
    first time. A running wgmma owns its register operands, so if it has any, `alternate` takes
    every second stage with others. One of `chores` is called during each of the first stages,
    and `issued` while the last one runs.

    >>> import numpy as np
    >>> @cute.kernel
    ... def gram_kernel(loader, y):
    ...     stages = TmaStages([loader], 2)
    ...     mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma(loader.dtype, 64))
    ...     def producer():
    ...         for k in cute.range(3):
    ...             stages.load((0, k))
    ...     def consumer(_):
    ...         mine = mma.get_slice(cute.thread_idx().x % 128)
    ...         acc = cute.make_rmem_tensor(mma.partition_shape_C((64, 64)), "f32")
    ...         def issue(stage, accumulate):
    ...             sX = stages.buffers[0][..., stage]
    ...             a, b = mine.partition_A(sX), mine.partition_B(sX)
    ...             cute.gemm(mma, acc, a, b, acc, accumulate=accumulate)
    ...         wgmma_mainloop(stages.pipeline, 3, issue)
    ...         cute.copy(acc, mine.partition_C(cute.local_tile(y, (64, 64), (0, 0))))
    ...     warp_specialize(producer, consumer)
    >>> @cute.jit
    ... def gram(x, y):
    ...     gram_kernel.launch(TmaLoader.of(x, (64, 16)), y, grid=1, block=256)
    >>> gram(np.ones((1, 48), np.float16), y := np.zeros((1, 1), np.float32))
    >>> y.tolist()
    [[48.0]]
    """
    if not isinstance(pipeline, cute.Pipeline):
        raise cute.TraceError(
            f"`pipeline` is a cute.Pipeline, not a {type(pipeline).__name__}",
            "That of a `TmaStages` is its `.pipeline`.",
        )
    checks.check_parameters(issue, "issue", "stage_index", "accumulate")
    issues = (issue, alternate) if alternate else (issue,)

    def step(k: int) -> None:
        with cute.region("k-tile", detail=True):
            issues[k % len(issues)](pipeline.wait().index, k > 0)
            if k > 0:
                cute.wgmma_wait(pending=groups)
                pipeline.release()

    # The first stages are peeled, so that the loop holds nothing but the products.
    peeled = max(len(chores), 1)
    if isinstance(count, int) and count < peeled:
        raise cute.TraceError(
            f"`count` is {count} stages, but must be at least 1, and fit {len(chores)} chores",
            "The `steps` of `TmaStore.of` is the least `count`.",
        )
    cute.assume(count, at_least=peeled)  # each chore needs a stage; see the store's `steps`
    with cute.region("mma"):
        for k in range(peeled):
            step(k)
            if chores:
                chores[k]()
        for _ in cute.range((count - peeled) // len(issues), unroll=1):
            for k in range(len(issues)):
                step(peeled + k)
        if alternate and count % 2 == (peeled + 1) % 2:
            step(peeled)
        if issued:
            issued()
        cute.wgmma_wait()
    pipeline.release()


@dataclass(frozen=True, eq=False)
class Mainloop:
    """A GEMM's collective mainloop, as the host prepares it. In the kernel, `start` it.

    >>> import numpy as np
    >>> from cute_py.pipeline import DirectStore, TmaStore, best_store, vector_ready
    >>> @cute.kernel
    ... def tile_kernel(loop: Mainloop, store: TmaStore | DirectStore):
    ...     ring: Ring = loop.start()
    ...     def consumer(index):
    ...         acc = ring.make_accumulator()
    ...         ring.multiply(acc, (index, 0), 1)
    ...         writer = store.start(index)
    ...         writer.write(acc.to(store.dtype), (index, 0, 0))
    ...         writer.finish()
    ...     warp_specialize(lambda: ring.load((0, 0), (0, 0), 0, 1), consumer)
    >>> @cute.jit
    ... def one_tile(a, b, c):
    ...     tiling = Tiling(64, 16, warpgroups=(1, 1))
    ...     mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma(a.dtype, tiling.n))
    ...     store = best_store(c, mma, tiling)
    ...     loop = Mainloop.of(vector_ready(a), vector_ready(b), mma, tiling, store.shared_bytes)
    ...     tile_kernel.launch(loop, store, grid=1, block=tiling.threads)
    >>> a = np.ones((2, 8, 1), np.float16)
    >>> one_tile(a, a, c := np.zeros((2, 2, 1), np.float16))
    >>> c[..., 0].tolist()
    [[8.0, 8.0], [8.0, 8.0]]
    """

    tiling: Tiling
    mma: cute.TiledMMA
    """One warpgroup's."""
    _loaders: tuple[TmaLoader, ...]
    _stages: int

    @classmethod
    def of(
        cls,
        a: Matrices,
        b: Matrices | Sequence[Matrices],
        mma: cute.TiledMMA,
        tiling: Tiling,
        reserved: int = 0,
    ) -> Mainloop:
        """Return the mainloop over `a` (M, K, batch) and `b` (N, K, batch), which TMA can read.

        With a tuple as `b`, several products share the loads of `a`. The stages leave `reserved`
        bytes of shared memory to the epilogue.
        """
        check_mma(mma, tiling)
        checks.check_matrices(a, "a", "M, K")
        evict_a, evict_b, _ = tiling.evict
        along_m, along_n, _ = tiling.cluster_shape
        loaders = [TmaLoader.of(a, (tiling.m, tiling.k), (1, along_n), evict_a)]
        for x in checks.b_operands(b):
            checks.check_matrices(x, "b", "N, K")
            if not cute.static(have_one_k(a, x)):
                raise cute.LayoutError(
                    f"`a` is {cute.static(a.shape)} and `b` is {cute.static(x.shape)}, but they "
                    "are (M, K, batch) and (N, K, batch), with one K",
                    "For a B stored as (K, N), pass `cute.select(b, (1, 0, 2))`.",
                )
            loaders.append(TmaLoader.of(x, (tiling.n, tiling.k), along_m, evict_b))
        room = cute.target_of(a).max_shared_bytes - reserved
        stages = tiling.stages or auto_stage_count(sum(x.tile_bytes for x in loaders), room)
        return cls(tiling, mma, tuple(loaders), stages)

    def start(self, reused: int = 0) -> Ring:
        """Allocate the stages, and return the block's `Ring`. All threads call this together.

        For an epilogue that reuses their memory, the ring's `memory` has at least `reused` bytes.
        """
        checks.check_launch("block", cute.block_dim(), "threads", self.tiling.threads)
        checks.check_launch("cluster", cute.cluster_dim(), "cluster", self.tiling.cluster)
        needed = self._stages * sum(x.tile_bytes for x in self._loaders)
        memory = None
        if reused:
            size = max(needed, reused)
            memory = cute.make_smem_tensor(size, cute.uint8, alignment=SHARED_BASE_ALIGNMENT)
        consumers = cute.size(self.tiling.parts)
        return Ring(self, TmaStages(self._loaders, self._stages, consumers, memory=memory), memory)


class Ring:
    """A started `Mainloop`: its multistage buffer, the producer's `load` and the consumers' MMA."""

    def __init__(self, loop: Mainloop, stages: TmaStages, memory: cute.Tensor | None) -> None:
        self._loop = loop
        self._stages = stages
        self._memory = memory
        self._owner = cute.Var(1) if loop.tiling.ping_pong else None  # of the latest tile
        self._has_asked = False

    @property
    def memory(self) -> cute.Tensor:
        """The bytes that the stages lie in."""
        if self._memory is None:
            raise cute.TraceError(
                "the stages of this ring lie apart", "Pass `store.shared_bytes` to `start`."
            )
        return self._memory

    def drain(self) -> None:
        """In all consumers, after the block's last `multiply`: wait until `memory` is free."""
        cute.barrier_sync(CONSUMERS_BARRIER, WARPGROUP_SIZE * self._loop.tiling.consumers)

    @cute.jit
    def load(self, of_a: OperandTile, of_b: OperandTile, first: cute.Int, count: cute.Int) -> None:
        """In one thread, load `count` k-tiles. `of_a` and `of_b` are (tile, batch).

        With None as the batch, K spans the whole batch, as a convolution's K spans its taps.
        """
        # The compiler unrolls a static count in full, which may not fit the producer's registers.
        for k in cute.range(first, first + count, unroll=1 if isinstance(count, int) else None):
            self._stages.load(*self._coords(of_a, of_b, k))

    @cute.jit
    def prefetch(
        self,
        of_a: OperandTile,
        of_b: OperandTile,
        first: cute.Int,
        count: cute.Int,
        tiles: Sequence[cute.Int],
    ) -> None:
        """Like `load`, but only into the L2 cache, which need not wait for the previous kernel.

        There are so many `tiles` along M and N. The blocks that share an operand each take a share.
        """
        cluster = self._loop.tiling.cluster_shape
        for index, loader in enumerate(self._stages.loaders):
            side = 0 if index else 1  # along which the blocks share it
            sharers = cute.assume(cute.ceil_div(tiles[side], cluster[side]), at_least=1)
            own = (of_a, of_b)[side][0] // cluster[side]
            for k in cute.range(first + own, first + count, sharers, unroll=1):
                loader.prefetch(self._coords(of_a, of_b, k)[index])

    def _coords(self, of_a: OperandTile, of_b: OperandTile, k: cute.Int) -> list[Place]:
        checks.check_tuple(of_a, "of_a", "tile along M", "batch")
        checks.check_tuple(of_b, "of_b", "tile along N", "batch")
        coords: list[Place] = []
        for loader in self._stages.loaders:
            row, batch = of_b if coords else of_a
            if batch is None:
                _, depth, batches = loader.shape
                k_tiles = cute.ceil_div(depth, self._loop.tiling.k)
                coords.append((row, *cute.idx2crd(k, (k_tiles, batches))))
            else:
                coords.append((row, k, batch))
        return coords

    @cute.jit
    def owns_tile(self, consumer: cute.Int, count: cute.Int) -> cute.Bool:
        """Return whether this consumer multiplies the next `count` stages. Ask for each tile.

        With ping-pong the answer alternates. The other consumer waits here until the owner has
        issued its last wgmma, so the two never compete for the tensor cores.
        """
        if self._owner is None:
            return True
        self._has_asked = True
        self._owner.value ^= 1
        is_owner: cute.Bool = self._owner.value == consumer
        if not is_owner:
            with cute.region("wait turn"):
                cute.barrier_sync(_PING_PONG_BARRIER + self._owner.value, 2 * WARPGROUP_SIZE)
            self._stages.pipeline.skip(count)
        return is_owner

    def _ping_pong_signal(self) -> None:
        if self._owner is not None:
            cute.barrier_arrive(_PING_PONG_BARRIER + self._owner.value, 2 * WARPGROUP_SIZE)

    def make_accumulator(self) -> cute.Tensor:
        """Return the registers (MMA, MMA_M, 1) of a warpgroup tile."""
        mma = self._loop.mma
        shape = mma.partition_shape_C(self._loop.tiling.part)
        return cute.make_rmem_tensor(shape, mma.atom.dtype_c)

    @cute.jit
    def multiply(
        self, acc: Accumulators, warpgroup: Sequence[cute.Int], count: cute.Int, chores: Chores = ()
    ) -> None:
        """Set `acc`, one for each B, to this warpgroup's part of the next `count` stages' product.

        `warpgroup` is its coordinate among the tiling's. `count` is at least 1, and at least the
        number of `chores`, the deferred epilogue stores: one runs beside each stage's wgmmas.
        """
        checks.check_tuple(warpgroup, "warpgroup", "row", "column")
        tiling = self._loop.tiling
        if tiling.ping_pong and not self._has_asked:
            raise cute.TraceError(
                "with ping-pong, only one consumer multiplies each tile",
                "Put this and the epilogue under `if ring.owns_tile(consumer, count):`.",
            )
        warpgroup = tiling.place((0, 0), warpgroup)
        mma = self._loop.mma
        sA, *sBs = self._stages.buffers
        mine = mma.get_slice(cute.thread_idx().x % WARPGROUP_SIZE)

        def part_of(buffer: cute.Tensor, mode: int) -> cute.Tensor:
            return cute.local_tile(buffer, (tiling.part[mode], tiling.k), (warpgroup[mode], 0))

        tA = mine.partition_A(part_of(sA, 0))  # (MMA, MMA_M, MMA_K, stage)
        products = []
        for total, buffer in zip(checks.accumulators_of(acc, len(sBs)), sBs, strict=True):
            sB = part_of(buffer, 1)  # The emitted code and the simulator's reports use this name.
            products.append((total, tA, mine.partition_B(sB)))  # B: (MMA, 1, MMA_K, stage)

        def issue(stage: cute.Int, accumulate: bool) -> None:
            for acc, tA, tB in products:
                cute.gemm(mma, acc, tA[..., stage], tB[..., stage], acc, accumulate=accumulate)

        if needs_promotion(sA.dtype):
            for chore in chores:
                chore()
            self._multiply_and_promote(products, count)
            self._ping_pong_signal()
        else:
            wgmma_mainloop(
                self._stages.pipeline,
                count,
                issue,
                groups=len(sBs),
                chores=chores,
                issued=self._ping_pong_signal,
            )

    @cute.jit
    def _multiply_and_promote(self, products: list[Product], count: cute.Int) -> None:
        """Sum each stage apart, one wgmma's 64 rows at a time.

        Two stages at a time are slightly faster, but triple the bias of a sum of positive terms.
        """

        def strip(tensor: cute.Tensor, index: int) -> cute.Tensor:
            return cute.logical_divide(tensor, (None, 1))[None, (None, index), ...]

        strips = [
            (strip(acc, index), strip(tA, index), tB)
            for acc, tA, tB in products
            for index in range(self._loop.tiling.part[0] // WGMMA_M)
        ]
        mma = self._loop.mma
        partial = cute.make_fragment_like(strips[0][0])
        for acc, _, _ in products:
            acc.fill(0)
        with cute.region("mma"):
            for _ in cute.range(count):
                stage = self._stages.pipeline.wait().index
                for number, (total, a, b) in enumerate(strips, 1):
                    cute.gemm(mma, partial, a[..., stage], b[..., stage], partial, accumulate=False)
                    cute.wgmma_wait()
                    if number == len(strips):
                        self._stages.pipeline.release()
                    total.store(total + partial)
