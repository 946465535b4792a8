"""The 2:4 product on Hopper: the GEMM's tiles and stores round a ring for `wgmma.sp`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE
from cute_py.ops.sparse import packing
from cute_py.ops.sparse.packing import LINE, POSITION_ROWS, STEP, VALUE_ROWS
from cute_py.pipeline.epilogue import Store, best_store
from cute_py.pipeline.operands import vector_major
from cute_py.pipeline.tiling import BARRIER_BYTES, HopperConfig

_MOST_STAGES = 8
# A sparse product reads B twice as fast as a dense one, hence the tall tiles and the multicast.
TILINGS = (
    HopperConfig(256, 192, cluster=2, band=8),
    HopperConfig(256, 128, cluster=2, band=8),
    HopperConfig(128, 128),
    HopperConfig(64, 64, warpgroups=(1, 1)),
)


def choose_tiling(m: int, n: int, sm_count: int) -> HopperConfig:
    """Return the tiling whose waves take the least time, if that follows the bytes loaded."""

    def cost(tiling: HopperConfig) -> float:
        rows, columns = cute.ceil_div((m, n), (tiling.m * tiling.cluster, tiling.n))
        waves = cute.ceil_div(rows * columns, max(sm_count // tiling.cluster, 1))
        loaded = tiling.m * 9 / 16 + tiling.n / tiling.cluster
        return waves * (tiling.m * tiling.n / 128 + loaded)

    return min(TILINGS, key=cost)


@dataclass(frozen=True, eq=False)
class Loads:
    """The copies of A's values, of its positions and of B, and the layouts of their rings."""

    copies: tuple[Any, Any, Any]
    layouts: tuple[Any, Any, Any]

    @classmethod
    def of(
        cls,
        values: cute.Tensor,
        positions: cute.Tensor,
        b: cute.Tensor,
        tiling: HopperConfig,
        room: int,
    ) -> Loads:
        """Return as many stages as fit in `room` bytes."""
        lines = tiling.m // VALUE_ROWS, tiling.m // POSITION_ROWS
        stage_bytes = (sum(lines) * LINE + tiling.n * STEP) * b.dtype.bytes
        stages = tiling.stages or min(room // stage_bytes, _MOST_STAGES)
        ring_a, ring_e = (cute.Layout((LINE, count, stages)) for count in lines)
        ring_b = cute.make_smem_layout((tiling.n, STEP, stages), b.dtype, vector_major(b))
        copies = (
            cute.make_tma_copy(values, cute.select(ring_a, (0, 1))),
            cute.make_tma_copy(positions, cute.select(ring_e, (0, 1))),
            cute.make_tma_copy(b, cute.select(ring_b, (0, 1)), tiling.cluster),
        )
        return cls(copies, (ring_a, ring_e, ring_b))


@cute.jit
def multiply(
    values: cute.Tensor,
    positions: cute.Tensor,
    b: cute.Tensor,
    c: cute.Tensor,
    tiling: HopperConfig | None = None,
) -> None:
    """Set `c` (M, N, 1) from A's (LINE, line, step) and a `vector_ready` `b` (N, K, 1)."""
    target, steps = cute.target_of(c), cute.assume(values.shape[2], at_least=1)
    tiling = tiling or cute.static(choose_tiling, *c.shape[:2], target.sm_count)
    mma = cute.make_tiled_mma(cute.atoms.sparse_warpgroup_mma(b.dtype, tiling.part[1]))
    store = best_store(c, mma, tiling)
    room = target.max_shared_bytes - BARRIER_BYTES - store.shared_bytes
    counts = cute.ceil_div(c.shape[:2], (tiling.m, tiling.n))
    tiles = cute.TileScheduler(counts, tiling.cluster, tiling.band)
    hopper_sparse_kernel.launch(
        *(Loads.of(values, positions, b, tiling, room), mma, store, tiles, tiling, steps),
        grid=tiles.grid,
        block=tiling.threads,
        cluster=tiling.cluster,
        overlap=tiling.overlaps,
    )


@cute.kernel
def hopper_sparse_kernel(
    loads: Loads,
    mma: cute.TiledMMA,
    store: Store,
    tiles: cute.TileScheduler,
    tiling: HopperConfig,
    steps: Any,
) -> None:
    dtypes = mma.atom.dtype_a, cute.uint16, mma.atom.dtype_b
    rings = [cute.make_smem_tensor(*x) for x in zip(loads.layouts, dtypes, strict=True)]
    pipe = cute.Pipeline(cute.size(rings[0], 2), tiling.consumers, multicast=True)
    registers = tiling.registers
    if cute.warpgroup_idx() == 0:
        if registers:
            cute.set_max_registers(registers[0])
        if cute.elect_one():
            for m, n in tiles:
                for k in cute.range(steps):
                    places = (0, m, k), (0, m, k), (n, k, 0)
                    with pipe.produce() as stage:
                        for tma, ring, place in zip(loads.copies, rings, places, strict=True):
                            tile = cute.local_tile(
                                tma.tensor, cute.product_each(ring.shape)[:2], place
                            )
                            cute.copy(tma, tile, ring[..., stage.index], barrier=stage.full)
    else:
        if registers:
            cute.set_max_registers(registers[1])
        consumer = cute.assume(cute.warpgroup_idx() - 1, at_least=0)
        part = cute.idx2crd(consumer, tiling.warpgroups)
        acc = cute.make_rmem_tensor(mma.partition_shape_C(tiling.part), cute.float32)
        writer = store.start(consumer)
        for m, n in tiles:
            _multiply_tile(mma, acc, _partitions(mma, rings, tiling, part), pipe, steps)
            place = (m * tiling.warpgroups[0] + part[0], n * tiling.warpgroups[1] + part[1], 0)
            writer.write(acc.to(store.dtype), place)
        writer.finish()


def _partitions(
    mma: cute.TiledMMA, rings: list[cute.Tensor], tiling: HopperConfig, part: Any
) -> tuple[cute.Tensor, cute.Tensor, cute.Tensor]:
    """Return this thread's views (MMA, MMA_MN, MMA_K, stage) of the three rings."""
    stages, (rows, columns) = cute.size(rings[0], 2), tiling.part
    sA = cute.make_tensor(rings[0], packing.value_layout(tiling.m, stages))
    sE = cute.make_tensor(rings[1], packing.position_layout(tiling.m, stages))
    thread = mma.get_slice(cute.thread_idx().x % WARPGROUP_SIZE)
    return (
        thread.partition_A(cute.local_tile(sA, (rows, cute.size(sA, 1)), (part[0], 0))),
        thread.partition_E(cute.local_tile(sE, (rows, cute.size(sE, 1)), (part[0], 0))),
        thread.partition_B(cute.local_tile(rings[2], (columns, STEP), (part[1], 0))),
    )


@cute.jit
def _multiply_tile(
    mma: cute.TiledMMA, acc: cute.Tensor, views: Any, pipe: cute.Pipeline, steps: Any
) -> None:
    """Set `acc` to the product of the next `steps` stages."""
    tA, tE, tB = views
    # A running wgmma owns its positions, so two sets of registers take turns.
    even, odd = (cute.make_fragment_like(tE[..., 0]) for _ in range(2))

    def step(e: cute.Tensor, is_first: bool = False) -> None:
        stage = pipe.wait().index
        e.store(tE[..., stage].load() ^ packing.FIRST_TWO)
        cute.gemm(
            mma, acc, tA[..., stage], tB[..., stage], acc, accumulate=not is_first, metadata=e
        )
        if not is_first:
            cute.wgmma_wait(pending=1)
            pipe.release()

    step(even, is_first=True)
    for _ in cute.range((steps - 1) // 2, unroll=1):
        step(odd)
        step(even)
    if steps % 2 == 0:
        step(odd)
    cute.wgmma_wait()
    pipe.release()
