"""x @ ((nibble - 8) * scale).T, for 4-bit weights with a scale for each 128 of a row."""

import cute_py as cute
from cute_py import tile

GROUP = 128


@tile.kernel
def kernel(x, packed, scales, out, shape):
    m, n, _ = cute.block_idx()
    rows, columns = shape
    acc = tile.zeros(shape)
    for k in cute.range(scales.shape[1]):
        pairs = tile.load(packed, (columns, GROUP // 2), (n, k))
        nibbles = tile.join(pairs & 15, pairs >> 4).reshape(columns, GROUP)
        weights = (nibbles.to(x.dtype) - 8) * tile.load(scales, (columns, 1), (n, k))
        acc += tile.load(x, (rows, GROUP), (m, k)) @ weights.T
    tile.store(out, acc, (m, n))


@cute.jit
def run(x, packed, scales, shape=(64, 128), **options):
    out = cute.empty((x.shape[0], packed.shape[0]), like=x)
    kernel.launch(x, packed, scales, out, shape, grid=cute.ceil_div(out.shape, shape), **options)
    return (out,)
