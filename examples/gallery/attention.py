"""Causal FlashAttention on (batch, head, sequence, dim), with each row's log-sum-exp."""

import cute_py as cute
from cute_py import tile
from cute_py.math import exp2, fma, inf, ln2, log2, log2e, maximum


@tile.kernel
def kernel(q, k, v, out, lse, shape):
    queries, keys, dim = shape
    scale = dim**-0.5 * log2e
    rank, head, batch = cute.block_idx()
    m = cute.grid_dim().x - 1 - rank  # the longest walks start first
    rows = m * queries + tile.arange(queries)[:, None]
    own = tile.load(q, (queries, dim), (batch, head, m, 0))
    row_max, row_sum, acc = tile.full((queries, 1), -inf), 0.0, tile.zeros((queries, dim))
    for n in cute.range(cute.ceil_div(min((m + 1) * queries, k.shape[2]), keys)):
        scores = own @ tile.load(k, (keys, dim), (batch, head, n, 0)).T
        scores = tile.where(rows >= n * keys + tile.arange(keys), scores, -inf)
        new_max = maximum(row_max, scores.max(1, keepdims=True) * scale)
        p = exp2(fma(scores, scale, -new_max), approx=True)
        rescale = exp2(row_max - new_max, approx=True)
        row_max, row_sum = new_max, row_sum * rescale + p.sum(1, keepdims=True)
        acc = acc * rescale + p.to(v.dtype) @ tile.load(v, (keys, dim), (batch, head, n, 0))
    tile.store(out, acc * (1 / row_sum), (batch, head, m, 0))
    tile.store(lse, ((row_max + log2(row_sum)) * ln2)[:, 0], (batch, head, m))


@cute.jit
def run(q, k, v, shape=(128, 64), **options):
    batches, heads, length, dim = q.shape
    out = cute.empty(q.shape, like=q)
    lse = cute.empty(q.shape[:3], cute.float32, like=q)
    grid = cute.ceil_div(length, shape[0]), heads, batches
    kernel.launch(q, k, v, out, lse, (*shape, cute.static(dim)), grid=grid, **options)
    return out, lse
