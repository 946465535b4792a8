"""A GEMM for Hopper: persistent and warp-specialised, with a TMA producer and two wgmma consumers.

The two blocks of a cluster work on the same columns, so each multicasts half of B to both.
"""

import numpy as np

import cute_py as cute
from cute_py.hardware import WARPGROUP_SIZE, WGMMA_M

TILE_M, TILE_N, TILE_K = 128, 256, 64
STAGES = 4
CLUSTER = 2
ROWS = WGMMA_M  # of each consumer
CONSUMERS = TILE_M // ROWS
EPI_N = 64  # the columns of an epilogue subtile, which leaves in one TMA store


@cute.jit
def produce(pipe, tiles, tma_a, tma_b, sA, sB):
    gA = cute.local_tile(tma_a.tensor, (TILE_M, TILE_K), (None, None))  # (M, K, m, k)
    gB = cute.local_tile(tma_b.tensor, (TILE_N, TILE_K), (None, None))  # (N, K, n, k)
    for m, n in tiles:
        for k in cute.range(gA.shape[3]):
            with pipe.produce() as stage:
                cute.copy(tma_a, gA[..., m, k], sA[..., stage.index], barrier=stage.full)
                cute.copy(tma_b, gB[..., n, k], sB[..., stage.index], barrier=stage.full)


@cute.jit
def mainloop(pipe, k_tiles, mma, tA, tB, acc):
    for k in cute.range(k_tiles):
        stage = pipe.wait()
        cute.gemm(mma, acc, tA[..., stage.index], tB[..., stage.index], acc, accumulate=k > 0)
        cute.wgmma_wait(pending=1)  # the previous stage has been read; this one is in flight
        if k > 0:
            pipe.release()
    cute.wgmma_wait()
    pipe.release()


@cute.jit
def epilogue(acc, r2s, sC, tma_c, gC):
    """Store a warpgroup's rows subtile by subtile, double-buffered in shared memory."""
    subtiles = r2s.retile(acc)  # (CPY, 1, subtile)
    tCsC = r2s.get_slice(cute.thread_idx().x % WARPGROUP_SIZE).partition_D(
        sC
    )  # (CPY, 1, 1, buffer)
    for subtile in range(TILE_N // EPI_N):
        if cute.elect_one():
            cute.tma_store_wait(pending=1, read=True)
        cute.sync_warpgroup()
        cute.copy(r2s, subtiles[..., subtile].to(sC.dtype), tCsC[..., subtile % 2])
        cute.fence_proxy_async()
        cute.sync_warpgroup()
        if cute.elect_one():
            cute.copy(tma_c, sC[..., subtile % 2], gC[..., subtile])
            cute.tma_store_commit()


@cute.kernel
def gemm_kernel(tma_a, tma_b, tma_c, layouts, dtype, mma, tiles):
    sA, sB, sC = (cute.make_smem_tensor(layout, dtype) for layout in layouts)
    pipe = cute.Pipeline(STAGES, consumer_warpgroups=CONSUMERS, multicast=True)
    if cute.warpgroup_idx() == 0:
        cute.set_max_registers(40)
        if cute.elect_one():
            produce(pipe, tiles, tma_a, tma_b, sA, sB)
    else:
        cute.set_max_registers(232)
        consumer = cute.warpgroup_idx() - 1
        thread = mma.get_slice(cute.thread_idx().x % WARPGROUP_SIZE)
        tA = thread.partition_A(cute.local_tile(sA, (ROWS, TILE_K), (consumer, 0)))
        tB = thread.partition_B(sB)  # (MMA, 1, MMA_K, stage)
        acc = cute.make_rmem_tensor(mma.partition_shape_C((ROWS, TILE_N)), cute.float32)
        r2s = cute.make_tiled_copy_C(cute.atoms.stmatrix(dtype), mma, columns=EPI_N)
        k_tiles = cute.ceil_div(tma_a.tensor.shape[1], TILE_K)
        for m, n in tiles:
            mainloop(pipe, k_tiles, mma, tA, tB, acc)
            gC = cute.local_tile(tma_c.tensor, (ROWS, TILE_N), (m * CONSUMERS + consumer, n))
            gC = cute.local_tile(gC, (ROWS, EPI_N), (0, None))  # (M, N, subtile)
            epilogue(acc, r2s, sC[..., consumer], tma_c, gC)
        if cute.elect_one():
            cute.tma_store_wait(read=True)  # shared memory ends with the block


@cute.jit
def gemm(a, b, c):  # a: (M, K), b: (N, K), c: (M, N); all rows are 16-byte aligned
    if (a.shape[0], b.shape[0]) != c.shape or a.shape[1] != b.shape[1]:
        raise cute.LaunchError(f"{a.shape} and {b.shape} do not multiply into {c.shape}")
    layouts = (
        cute.make_smem_layout((TILE_M, TILE_K, STAGES), a.dtype),
        cute.make_smem_layout((TILE_N, TILE_K, STAGES), b.dtype),
        cute.make_smem_layout((ROWS, EPI_N, 2, CONSUMERS), c.dtype),
    )
    tma_a = cute.make_tma_copy(a, layouts[0])
    tma_b = cute.make_tma_copy(b, layouts[1], multicast=CLUSTER)
    tma_c = cute.make_tma_copy(c, layouts[2])
    mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma(a.dtype, TILE_N))
    tiles = cute.TileScheduler(cute.ceil_div(c.shape, (TILE_M, TILE_N)), cluster=CLUSTER)
    config = {"grid": tiles.grid, "block": WARPGROUP_SIZE * (1 + CONSUMERS), "cluster": CLUSTER}
    gemm_kernel.launch(tma_a, tma_b, tma_c, layouts, a.dtype, mma, tiles, **config)


def main(place=cute.to_host):  # or cute.to_device, to run on a GPU
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 328)).astype(np.float16) for rows in (300, 760))
    c = place(np.empty((300, 760), np.float16))
    gemm(place(a), place(b), c)
    c = cute.to_host(c).numpy()
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float).T, rtol=1e-3, atol=1e-3)
    print("300 x 760 x 328 matches NumPy")


if __name__ == "__main__":
    main()
