"""The 2:4 product on Hopper: the GEMM's pipeline with a third operand, and `wgmma.sp`."""

from __future__ import annotations

import functools

import cute_py as cute
from cute_py import pipeline
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.ops.gemm.hopper import HopperConfig
from cute_py.ops.sparse import packing
from cute_py.ops.sparse.packing import K_TILE, LINE, POSITION_ROWS, VALUE_ROWS

# A sparse product reads B twice as fast as a dense one, hence the tall tiles and the multicast.
CONFIGS = (
    HopperConfig(256, 192, cluster=2, band=8, stages=8),
    HopperConfig(256, 128, cluster=2, band=8, stages=8),
    HopperConfig(128, 128, stages=8),
    HopperConfig(64, 64, warpgroups=(1, 1), stages=8),
)


def choose(m: int, n: int, sm_count: int) -> HopperConfig:
    """Return the configuration whose waves take the least time, if that follows the loads."""

    def cost(config: HopperConfig) -> float:
        waves, _ = config.waves(m, n, 1, sm_count)
        loaded = (
            config.m * 9 / 16 + config.n / config.cluster
        )  # A has half its values, and metadata
        return waves * (config.m * config.n / 128 + loaded)

    return min(CONFIGS, key=cost)


@cute.jit
def multiply(
    values: cute.Tensor,
    positions: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor,
    config: HopperConfig | None = None,
) -> None:
    """Set `c` (M, N, 1) from A's (LINE, line, k-tile) and a `vector_ready` `b` (N, K, 1)."""
    target = cute.target_of(c)
    k_tiles = cute.assume(values.shape[2], at_least=1)
    config = config or cute.static(choose, *c.shape[:2], target.sm_count)
    mma = cute.make_tiled_mma(cute.atoms.sparse_warpgroup_mma(b.dtype, config.part[1]))
    store = pipeline.best_store(c, mma, config)
    loaders = (
        pipeline.TmaLoader.of(values, cute.Layout((LINE, config.m // VALUE_ROWS))),
        pipeline.TmaLoader.of(positions, cute.Layout((LINE, config.m // POSITION_ROWS))),
        pipeline.TmaLoader.of(b, (config.n, K_TILE), multicast=config.cluster),
    )
    room = target.max_shared_bytes - store.shared_bytes
    counts = cute.ceil_div(c.shape[:2], (config.m, config.n))
    tiles = cute.TileScheduler(counts, config.cluster, config.band)
    hopper_sparse_kernel.launch(
        loaders,
        mma,
        store,
        tiles,
        config,
        config.stage_count(sum(x.tile_bytes for x in loaders), room),
        k_tiles,
        grid=tiles.grid,
        block=config.threads,
        cluster=config.cluster,
        overlap=config.dependent_launch,
    )


@cute.kernel
def hopper_sparse_kernel(
    loaders: tuple[pipeline.TmaLoader, ...],
    mma: cute.TiledMMA,
    store: pipeline.TmaStore | pipeline.DirectStore,
    tiles: cute.TileScheduler,
    config: HopperConfig,
    stage_count: cute.Constexpr[int],
    k_tiles: cute.Int,
) -> None:
    stages = pipeline.TmaStages(loaders, stage_count, config.consumers)

    def producer() -> None:
        for m, n in tiles:
            for k in cute.range(k_tiles):
                stages.load((0, m, k), (0, m, k), (n, k, 0))

    def consumer(index: cute.Int) -> None:
        index = cute.assume(index, at_least=0)
        warpgroup = cute.idx2crd(index, config.warpgroups)
        acc = cute.make_rmem_tensor(mma.partition_shape_C(config.part), cute.float32)
        writer = store.start(index)
        *lines, sB = stages.buffers
        sA, sE, sB = (
            cute.local_tile(x, (config.part[mode], cute.size(x, 1)), (warpgroup[mode], 0))
            for x, mode in zip((*packing.as_matrices(*lines), sB), (0, 0, 1), strict=True)
        )
        mine = mma.get_slice(cute.thread_idx().x % WARPGROUP_SIZE)
        tA = mine.partition_A(sA)  # (MMA, MMA_M, MMA_K, stage)
        tE = mine.partition_E(sE)
        tB = mine.partition_B(sB)

        def issue(e: cute.Tensor, stage: cute.Int, accumulate: bool) -> None:
            e.store(tE[..., stage].load() ^ packing.FIRST_TWO)
            a, b = (x[..., stage] for x in (tA, tB))
            cute.gemm(mma, acc, a, b, acc, accumulate=accumulate, metadata=e)

        for m, n in tiles:
            # A running wgmma owns its metadata, so two sets of registers take turns.
            even, odd = (
                functools.partial(issue, cute.make_fragment_like(tE[..., 0])) for _ in range(2)
            )
            pipeline.wgmma_mainloop(stages.pipeline, k_tiles, even, alternate=odd)
            writer.write(acc.to(store.dtype), config.place((m, n, 0), warpgroup))
        writer.finish()

    pipeline.warp_specialize(producer, consumer, config.registers)
