"""A GEMM for sm_80 and later: a multistage `cp.async` mainloop, `ldmatrix` and `mma.sync`."""

import numpy as np

import cute_py as cute

TILE_M, TILE_N, TILE_K = 128, 128, 64
STAGES = 3


@cute.kernel
def gemm_kernel(a, b, c, mma, g2s):
    block = cute.block_idx()
    thread = cute.thread_idx().x
    gA = cute.local_tile(a, (TILE_M, TILE_K), (block.x, None))  # (M, K, k)
    gB = cute.local_tile(b, (TILE_N, TILE_K), (block.y, None))  # (N, K, k)
    gC = cute.local_tile(c, (TILE_M, TILE_N), (block.x, block.y))
    sA = cute.make_smem_tensor(cute.make_smem_layout((TILE_M, TILE_K, STAGES), a.dtype), a.dtype)
    sB = cute.make_smem_tensor(cute.make_smem_layout((TILE_N, TILE_K, STAGES), b.dtype), b.dtype)
    k_tiles = gA.shape[2]

    loader = g2s.get_slice(thread)
    tAgA, tAsA = loader.partition_S(gA), loader.partition_D(sA)  # (CPY, CPY_M, CPY_K, k or stage)
    tBgB, tBsB = loader.partition_S(gB), loader.partition_D(sB)

    def fetch(k):
        if k < k_tiles:
            cute.copy(g2s, tAgA[..., k], tAsA[..., k % STAGES])  # the overhang reads as zeros
            cute.copy(g2s, tBgB[..., k], tBsB[..., k % STAGES])
        cute.cp_async_commit()

    thr_mma = mma.get_slice(thread)
    tCgC = thr_mma.partition_C(gC)  # (MMA, MMA_M, MMA_N)
    rA = cute.make_fragment_like(thr_mma.partition_A(sA[..., 0]))  # (MMA, MMA_M, MMA_K)
    rB = cute.make_fragment_like(thr_mma.partition_B(sB[..., 0]))  # (MMA, MMA_N, MMA_K)
    acc = cute.zeros_like(tCgC, cute.float32)
    s2r_a = cute.make_tiled_copy_A(cute.atoms.ldmatrix(a.dtype), mma)
    s2r_b = cute.make_tiled_copy_B(cute.atoms.ldmatrix(b.dtype), mma)
    tXsA, tXsB = s2r_a.get_slice(thread).partition_S(sA), s2r_b.get_slice(thread).partition_S(sB)

    for k in range(STAGES - 1):
        fetch(k)
    for k in cute.range(k_tiles):
        cute.cp_async_wait(pending=STAGES - 2)
        cute.sync_threads()  # tile k has landed, and everyone has finished with tile k - 1
        fetch(k + STAGES - 1)
        cute.copy(s2r_a, tXsA[..., k % STAGES], s2r_a.retile(rA))
        cute.copy(s2r_b, tXsB[..., k % STAGES], s2r_b.retile(rB))
        cute.gemm(mma, acc, rA, rB, acc)
    cute.copy(acc.to(c.dtype), tCgC)


@cute.jit
def gemm(a, b, c):  # a: (M, K), b: (N, K), c: (M, N); the rows of a and b are 16-byte aligned
    if (a.shape[0], b.shape[0]) != c.shape or a.shape[1] != b.shape[1]:
        raise cute.LaunchError(f"{a.shape} and {b.shape} do not multiply into {c.shape}")
    # 32 along N gives each thread enough of B for a full `ldmatrix`.
    mma = cute.make_tiled_mma(cute.atoms.mma_sync(a.dtype), (2, 2, 1), (32, 32, 16))
    threads, values = cute.Layout((16, 8), cute.RowMajor), cute.Layout((1, 8))
    g2s = cute.make_tiled_copy(cute.atoms.async_copy(a.dtype), threads, values)
    grid = cute.ceil_div(c.shape, (TILE_M, TILE_N))
    gemm_kernel.launch(a, b, c, mma, g2s, grid=grid, block=cute.size(mma))


def main(place=cute.to_host):  # or cute.to_device, to run on a GPU
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 200)).astype(np.float16) for rows in (150, 130))
    c = place(np.empty((150, 130), np.float16))
    with cute.target("sm_80"):
        gemm(place(a), place(b), c)
    c = cute.to_host(c).numpy()
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float).T, rtol=1e-3, atol=1e-3)
    print("150 x 130 x 200 matches NumPy")


if __name__ == "__main__":
    main()
