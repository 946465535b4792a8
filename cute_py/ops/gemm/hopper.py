"""The Hopper GEMM: persistent and warp-specialised, with TMA, wgmma and a fused epilogue."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import cute_py as cute
from cute_py import pipeline
from cute_py.ops.gemm.problem import GemmProblem
from cute_py.ops.gemm.results import Epilogue
from cute_py.ops.gemm.split_k import add_partials, make_partials
from cute_py.ops.gemm.stores import ConsumerEpilogue, Stores

OperandTile = tuple[cute.Int, cute.Int | None]

FEWEST_K_TILES_IN_A_SPLIT = 4


@dataclass(frozen=True, kw_only=True)
class HopperConfig(pipeline.Tiling):
    """A tiling, and how a ready kernel schedules it."""

    swaps: bool = False
    """Whether it is for B times A, so that the rows of A lie on the tile's fine side."""
    splits: int | None = 1
    """For split-K through global memory, the slices of K. With None, as many as fill the SMs."""
    persistent: bool = True
    """Whether a block takes tile after tile. It does not if its cluster splits K."""
    band: int = 16
    along_n: bool = False
    """For the tile scheduler's rasterisation."""
    defers_stores: bool = True
    """Whether a tile's epilogue stores run during the next mainloop, if registers allow."""
    double_buffered: bool = True
    """For `TmaStore`."""
    dependent_launch: bool = True
    """Programmatic dependent launch: whether it may start before the previous kernel has ended."""
    prefetched: int = 0
    """How many k-tiles a block brings into the L2 cache while it waits for that kernel."""
    fewest_stages: int = 3
    """That the epilogue's optional buffers must leave."""

    @property
    def launch_options(self) -> dict[str, Any]:
        return {"block": self.threads, "cluster": self.cluster, "overlap": self.dependent_launch}

    def fitted(self, stage_bytes: int, room: int) -> HopperConfig:
        """Return it with as many of its stages as fit in `room` bytes."""
        fitting = pipeline.auto_stage_count(stage_bytes, room)
        return replace(self, stages=min(self.stages or fitting, fitting))


@dataclass(frozen=True, eq=False)
class Layers:
    """What the scheduler's layers stand for: the products of a batch, in each slice of split-K."""

    batches: tuple[cute.Layout | None, ...]
    """The `batch` of A and of B."""
    k_tiles: cute.Int
    products: cute.Int | None = None
    """None unless there is a layer for each slice."""
    splits: cute.Int | None = None

    def locate(self, layer: cute.Int) -> tuple[cute.Int, cute.Int, cute.Int]:
        """Return a layer's product, this block's first k-tile, and how many it has."""
        split: cute.Int = cute.block_idx().z
        splits: cute.Int = cute.cluster_dim().z
        if self.products is not None and self.splits is not None:
            split, layer = divmod(layer, cute.assume(self.products, at_least=1))
            splits = cute.assume(self.splits, at_least=1)
        elif splits == 1:
            return layer, 0, self.k_tiles
        least, longer = divmod(self.k_tiles, splits)
        first = split * least + cute.math.minimum(split, longer)
        return layer, first, cute.assume(least + (split < longer), at_least=1)


def can_solve(problem: GemmProblem) -> bool:
    """Return whether the target has `wgmma` for the problem's operands."""
    has_type = problem.dtype not in (cute.float32, cute.float64)
    return has_type and cute.target_of(problem.c).has("wgmma")


@cute.jit
def gemm(problem: GemmProblem, config: HopperConfig) -> None:
    """Solve a problem whose operands are `vector_ready`."""
    m, n, depth, batch = problem.sizes
    k_tiles = cute.assume(cute.ceil_div(depth, config.k) * problem.taps, at_least=1)
    across = config.cluster_shape[:2]
    in_cluster = config.cluster_shape[2]
    if in_cluster > 1 and k_tiles < in_cluster:
        config = replace(config, cluster=across)
    if config.splits == 1:
        return _launch(problem, config, k_tiles)
    if config.splits is None:
        tile = config.m * across[0], config.n * across[1]
        tiles = cute.size(cute.ceil_div((n, m) if config.swaps else (m, n), tile)) * batch
        filling = cute.target_of(problem.c).resident_clusters(cute.size(across)) // tiles
        splits = cute.math.minimum(filling, k_tiles // FEWEST_K_TILES_IN_A_SPLIT)
    else:
        splits = cute.math.minimum(config.splits, k_tiles)
    splits = cute.math.maximum(splits, 1)
    partials = make_partials(problem, splits)
    _launch(replace(problem, epilogue=Epilogue.into(partials)), config, k_tiles, batch, splits)
    add_partials(partials, problem.epilogue, problem.dtype.accumulator)


def _launch(
    problem: GemmProblem, config: HopperConfig, k_tiles: cute.Int, *slices: cute.Int
) -> None:
    problem = problem.transposed() if config.swaps else problem
    a, b = (x.tensor for x in (problem.a, problem.b))
    layers = Layers((problem.a.batch, problem.b.batch), k_tiles, *slices)
    atom = cute.atoms.warpgroup_mma((a.dtype, b.dtype), config.part[1], problem.dtype.accumulator)
    mma = cute.make_tiled_mma(atom)
    stage_bytes = a.dtype.bytes_of((config.m + config.n) * config.k)
    room = cute.target_of(problem.c).max_shared_bytes
    stores: Stores | pipeline.ClusterStore
    if config.cluster_shape[2] > 1:
        side = int(problem.c_major is cute.RowMajor)
        stores = pipeline.ClusterStore.of(problem.c, mma, config, side=side)
        sums = stores.layout
        config = replace(config, persistent=False)
    else:
        defers = config.defers_stores and config.persistent and not (slices or config.ping_pong)
        steps = k_tiles if defers else 0
        fewest = config.fewest_stages * stage_bytes
        spare = room - pipeline.BARRIER_BYTES - fewest
        reusable = 0 if config.persistent or config.ping_pong else fewest
        options = steps, config.double_buffered, spare, reusable
        stores = Stores.of(problem.epilogue, mma, config, *options)
        sums = stores.sums
        room -= stores.shared_bytes
    config = config.fitted(stage_bytes, room)
    loop = pipeline.Mainloop.of(a, b, mma, config)
    counts = cute.ceil_div(problem.epilogue.shape, (config.m, config.n))
    band = cute.round_up(config.band, config.cluster_shape[config.along_n])
    tiles = cute.TileScheduler(counts, config.cluster, band, config.persistent, config.along_n)
    with problem.epilogue.reducing(sums) as epilogue:
        hopper_gemm_kernel.launch(
            loop, epilogue, stores, tiles, layers, grid=tiles.grid, **config.launch_options
        )


@cute.kernel
def hopper_gemm_kernel(
    loop: pipeline.Mainloop,
    epilogue: Epilogue,
    stores: Stores | pipeline.ClusterStore,
    tiles: cute.TileScheduler,
    layers: Layers,
) -> None:
    config = loop.tiling
    assert isinstance(config, HopperConfig)
    ring = loop.start(stores.reused_bytes if isinstance(stores, Stores) else stores.shared_bytes)
    fetcher = stores.loader.start() if isinstance(stores, Stores) and stores.loader else None

    def operands(
        m: cute.Int, n: cute.Int, layer: cute.Int
    ) -> tuple[OperandTile, OperandTile, cute.Int, cute.Int]:
        product, first, count = layers.locate(layer)
        of_a, of_b = (None if batch is None else batch(product) for batch in layers.batches)
        return (m, of_a), (n, of_b), first, count

    def producer() -> None:
        if config.prefetched:
            of_a, of_b, first, count = operands(*tiles.first())
            ring.prefetch(of_a, of_b, first, min(count, config.prefetched), tiles.shape)
        for m, n, layer in tiles:
            of_a, of_b, first, count = operands(m, n, layer)
            if fetcher:
                fetcher.load((m, n, layer), count, functools.partial(ring.load, of_a, of_b))
            else:
                ring.load(of_a, of_b, first, count)

    def consumer(index: cute.Int) -> None:
        index = cute.assume(index, at_least=0)
        warpgroup = cute.idx2crd(index, config.warpgroups)
        acc = ring.make_accumulator()
        if isinstance(stores, pipeline.ClusterStore):
            tile = tiles.first()
            ring.multiply(acc, warpgroup, layers.locate(tile[2])[2])
            stores.write(acc, ring.memory, tile, index, epilogue.store)
            return
        own = ConsumerEpilogue(epilogue, stores, ring, fetcher, index)
        for tile in tiles:
            _, _, count = layers.locate(tile[2])
            place = config.place(tile, warpgroup)
            if ring.owns_tile(index, count):
                early = own.load_early(place)
                ring.multiply(acc, warpgroup, count, own.chores)
                if fetcher:
                    fetcher.wait()
                own.write(acc, place, warpgroup, early)
            elif fetcher:
                fetcher.wait()
            if fetcher:
                fetcher.release()
        own.finish()

    pipeline.warp_specialize(producer, consumer, config.registers)
