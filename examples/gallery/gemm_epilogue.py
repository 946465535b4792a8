"""A layer of an MLP: gelu(a @ w.T + bias) + residual."""

import cute_py as cute
from cute_py import tile


@tile.kernel
def kernel(a, w, bias, residual, out, shape):
    m, n, _ = cute.block_idx()
    rows, columns, depth = shape
    acc = tile.zeros((rows, columns))
    for k in cute.range(cute.ceil_div(a.shape[1], depth)):
        acc += tile.load(a, (rows, depth), (m, k)) @ tile.load(w, (columns, depth), (n, k)).T
    hidden = cute.math.gelu(acc + tile.load(bias, columns, n), approx=True)
    tile.store(out, hidden + tile.load(residual, acc.shape, (m, n)), (m, n))


@cute.jit
def run(a, w, bias, residual, shape=(128, 128, 64), **options):
    out = cute.empty(residual.shape, like=residual)
    grid = cute.ceil_div(out.shape, shape[:2])
    kernel.launch(a, w, bias, residual, out, shape, grid=grid, **options)
    return (out,)
