"""h[t] = a[t] * h[t - 1] + b[t] along each row, from zero: a scan of each chunk, and a carry."""

import cute_py as cute
from cute_py import tile
from cute_py.math import fma


def compose(first, second):
    return first[0] * second[0], fma(first[1], second[0], second[1])


@tile.kernel
def kernel(a, b, h, chunk: cute.Constexpr):
    row, carry = cute.block_idx().x, 0.0
    for k in cute.range(cute.ceil_div(a.shape[1], chunk)):
        decays, states = tile.scan(compose, *(tile.load(x, chunk, (row, k)) for x in (a, b)))
        states = fma(decays, carry, states)
        tile.store(h, states, (row, k))
        carry = states[-1]


@cute.jit
def run(a, b, chunk: cute.Constexpr = 1024, **options):
    h = cute.empty(a.shape, like=a)
    kernel.launch(a, b, h, chunk, grid=a.shape[0], **options)
    return (h,)
