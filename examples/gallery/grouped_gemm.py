"""A mixture of experts: the rows `offsets[e] : offsets[e + 1]` of `x`, times `w[e].T`."""

import cute_py as cute
from cute_py import tile
from cute_py.pipeline import rasterize


@tile.kernel
def kernel(x, w, offsets, out, shape):
    rows, columns, depth = shape
    index = cute.block_idx().x  # of this block's next tile, counted from the expert's first
    for expert in cute.range(w.shape[0]):
        group = slice(offsets[expert], offsets[expert + 1])
        tokens, results = x[group], out[group]  # whose tiles end with the group
        down, across = cute.ceil_div(results.shape, (rows, columns))
        while index < down * across:
            m, n = rasterize(index, down, across, band=16)
            acc = tile.zeros((rows, columns))
            for k in cute.range(cute.ceil_div(x.shape[1], depth)):
                weights = tile.load(w, (columns, depth), (expert, n, k))
                acc += tile.load(tokens, (rows, depth), (m, k)) @ weights.T
            tile.store(results, acc, (m, n))
            index += cute.grid_dim().x
        index -= down * across


@cute.jit
def run(x, w, offsets, shape=(128, 128, 64), **options):
    out = cute.empty((x.shape[0], w.shape[1]), like=x)
    kernel.launch(x, w, offsets, out, shape, grid=cute.target_of(x).sm_count, **options)
    return (out,)
