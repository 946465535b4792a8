"""RMSNorm's gradients. Each block sums the weight's over its rows, and a second kernel the blocks'."""

import cute_py as cute
from cute_py import tile


@tile.kernel
def kernel(d_y, x, weight, rstd, d_x, partials, width: cute.Constexpr):
    block = cute.block_idx().x
    gain = tile.load(weight, width).to(cute.float32)
    d_weight = tile.zeros(width)
    for row in cute.range(block, x.shape[0], cute.grid_dim().x):
        factor = rstd[row]
        grad = tile.load(d_y, width, (row, 0)).to(cute.float32)
        normed = tile.load(x, width, (row, 0)).to(cute.float32) * factor
        d_weight += grad * normed
        projection = (grad * gain * normed).sum() * (1 / width)
        tile.store(d_x, (grad * gain - normed * projection) * factor, (row, 0))
    tile.store(partials, d_weight, (block, 0))


@tile.kernel
def sum_kernel(partials, d_weight, blocks: cute.Constexpr):
    strip = cute.block_idx().x
    tile.store(d_weight, tile.load(partials, (blocks, 32), (0, strip)).sum(0), strip)


@cute.jit
def run(d_y, x, weight, rstd, blocks_per_sm: cute.Constexpr = 2, **options):
    blocks, width = blocks_per_sm * cute.target_of(x).sm_count, x.shape[1]
    d_x = cute.empty(x.shape, like=x)
    partials, d_weight = (cute.empty(n, cute.float32, like=x) for n in ((blocks, width), width))
    kernel.launch(d_y, x, weight, rstd, d_x, partials, width, grid=blocks, **options)
    sum_kernel.launch(partials, d_weight, blocks, grid=cute.ceil_div(width, 32), overlap=True)
    return d_x, d_weight
