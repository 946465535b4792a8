"""A GEMM at tile level. It becomes TMA and wgmma on Hopper, `cp.async` and `mma.sync` elsewhere."""

import numpy as np

import cute_py as cute
from cute_py import tile


@tile.kernel
def gemm_kernel(a, b, c, shape, stages: cute.Constexpr):
    m, n, k = shape
    block = cute.block_idx()
    rows = tile.tiles(a, (m, k), (block.x, None))
    columns = tile.tiles(b, (k, n), (None, block.y))
    acc = tile.zeros((m, n))
    for _, left, right in tile.pipeline(rows, columns, stages=stages):
        acc += left @ right
    tile.store(c, acc, (block.x, block.y))


@cute.jit
def gemm(a, b, c):  # a: (M, K), b: (K, N), c: (M, N)
    if (a.shape[0], b.shape[1]) != c.shape or a.shape[1] != b.shape[0]:
        raise cute.LaunchError(f"{a.shape} and {b.shape} do not multiply into {c.shape}")
    shape = (128, 256, 64) if cute.target_of(a).has("wgmma") else (128, 128, 32)
    gemm_kernel.launch(a, b, c, shape, 4, grid=cute.ceil_div(c.shape, shape[:2]), overlap=True)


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
