"""RMSNorm's gradients. Each block sums the weight's over its rows, and a second kernel adds up."""

import cute_py as cute
from cute_py import float32, tile


@tile.kernel
def kernel(d_y, x, weight, rstd, d_x, partials, width: cute.Constexpr):
    block = cute.block_idx().x
    gain, d_weight = tile.load(weight, width), 0.0
    for row in cute.range(block, x.shape[0], partials.shape[0]):
        factor = rstd[row]
        grad = tile.load(d_y, width, (row, 0)).to(float32)
        normed = tile.load(x, width, (row, 0)) * factor
        d_weight += grad * normed
        grad *= gain
        projection = (grad * normed).sum() / width
        tile.store(d_x, (grad - normed * projection) * factor, (row, 0))
    tile.store(partials, d_weight, (block, 0))


@tile.kernel
def sum_kernel(partials, d_weight, blocks: cute.Constexpr):
    strip = cute.block_idx().x
    tile.store(d_weight, tile.load(partials, (blocks, 32), (0, strip)).sum(0), strip)


@cute.jit
def run(d_y, x, weight, rstd, blocks_per_sm: cute.Constexpr = 2, **options):
    blocks, width = blocks_per_sm * cute.target_of(x).sm_count, x.shape[1]
    d_x = cute.empty(x.shape, like=x)
    partials, d_weight = cute.empty((blocks, width), like=rstd), cute.empty(width, like=rstd)
    kernel.launch(d_y, x, weight, rstd, d_x, partials, width, grid=blocks, **options)
    sum_kernel.launch(partials, d_weight, blocks, grid=cute.ceil_div(width, 32), overlap=True)
    return d_x, d_weight
