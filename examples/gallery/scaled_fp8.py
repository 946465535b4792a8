"""A float8 GEMM with a scale for each 1 × 128 block of `a` and each 128 × 128 block of `w`."""

import cute_py as cute
from cute_py import tile

BLOCK = 128


@tile.kernel
def kernel(a, a_scale, w, w_scale, out, rows: cute.Constexpr):
    m, n, _ = cute.block_idx()
    acc = tile.zeros((rows, BLOCK))
    for k in cute.range(w_scale.shape[1]):
        product = tile.load(a, (rows, BLOCK), (m, k)) @ tile.load(w, (BLOCK, BLOCK), (n, k)).T
        acc = cute.math.fma(product, tile.load(a_scale, (rows, 1), (m, k)) * w_scale[n, k], acc)
    tile.store(out, acc, (m, n))


@cute.jit
def run(a, a_scale, w, w_scale, rows: cute.Constexpr = 128, **options):
    out = cute.empty((a.shape[0], w.shape[0]), cute.bfloat16, like=a)
    grid = cute.ceil_div(out.shape, (rows, BLOCK))
    kernel.launch(a, a_scale, w, w_scale, out, rows, grid=grid, **options)
    return (out,)
