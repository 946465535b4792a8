"""Sort each row in ascending order."""

import cute_py as cute
from cute_py import tile


@tile.kernel
def kernel(x, out, shape):
    place = cute.block_idx().x, 0
    tile.store(out, tile.sort(tile.load(x, shape, place)), place)


@cute.jit
def run(x, rows: cute.Constexpr = 1, **options):
    out = cute.empty(x.shape, like=x)
    shape = rows, cute.static(x.shape[1])
    kernel.launch(x, out, shape, grid=cute.ceil_div(x.shape[0], rows), **options)
    return (out,)
