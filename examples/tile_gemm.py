"""A GEMM at tile level. It becomes TMA and wgmma on Hopper, `cp.async` and `mma.sync` elsewhere."""

import numpy as np

import cute_py as cute
from cute_py import tile


@tile.kernel
def gemm_kernel(a, b, c, shape):
    rows, columns, depth = shape
    m, n, _ = cute.block_idx()
    acc = tile.zeros((rows, columns))
    for k in cute.range(cute.ceil_div(a.shape[1], depth)):
        acc += tile.load(a, (rows, depth), (m, k)) @ tile.load(b, (depth, columns), (k, n))
    tile.store(c, acc, (m, n))


@cute.jit
def gemm(a, b, c):  # a: (M, K), b: (K, N), c: (M, N)
    if (a.shape[0], b.shape[1]) != c.shape or a.shape[1] != b.shape[0]:
        raise cute.LaunchError(f"{a.shape} and {b.shape} do not multiply into {c.shape}")
    shape, cluster = ((128, 256, 64), 2) if cute.target_of(a).has("wgmma") else ((128, 128, 32), 1)
    grid = cute.ceil_div(c.shape, shape[:2])
    gemm_kernel.launch(a, b, c, shape, grid=grid, cluster=cluster, persistent=True, overlap=True)


def main(place=cute.to_host):  # or cute.to_device, to run on a GPU
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((150, 400), (400, 272)))
    c = place(np.empty((150, 272), np.float16))
    gemm(place(a), place(b), c)
    c = cute.to_host(c).numpy()
    np.testing.assert_allclose(c, a.astype(float) @ b.astype(float), rtol=1e-3, atol=1e-3)
    print("150 x 272 x 400 matches NumPy")


if __name__ == "__main__":
    main()
