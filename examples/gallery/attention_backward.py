"""Causal attention's gradients without atomics: dk and dv in one kernel, and dq in another."""

import cute_py as cute
from cute_py import tile
from cute_py.math import exp2, fma, log2e


@tile.kernel
def keys_kernel(q, k, v, d_out, lse, delta, dk, dv, shape):
    """Scores are transposed, so that they feed the next products from registers."""
    queries, keys, dim = shape
    n, head, batch = cute.block_idx()
    columns = n * keys + tile.arange(keys)[:, None]
    own_k, own_v = (tile.load(x, (keys, dim), (batch, head, n, 0)) for x in (k, v))
    sum_k = sum_v = tile.zeros((keys, dim))
    for m in cute.range(n * keys // queries, cute.ceil_div(q.shape[2], queries)):
        their_q, their_d = (tile.load(x, (queries, dim), (batch, head, m, 0)) for x in (q, d_out))
        row_lse, row_delta = (tile.load(x, queries, (batch, head, m)) for x in (lse, delta))
        p = exp2(fma(own_k @ their_q.T, dim**-0.5 * log2e, row_lse * -log2e), approx=True)
        p = tile.where(m * queries + tile.arange(queries) >= columns, p, 0.0)
        sum_v += p.to(q.dtype) @ their_d
        sum_k += (p * (own_v @ their_d.T - row_delta)).to(q.dtype) @ their_q
    tile.store(dk, sum_k * dim**-0.5, (batch, head, n, 0))
    tile.store(dv, sum_v, (batch, head, n, 0))


@tile.kernel
def queries_kernel(q, k, v, d_out, lse, delta, dq, shape):
    queries, keys, dim = shape
    rank, head, batch = cute.block_idx()
    m = cute.grid_dim().x - 1 - rank  # the longest walks start first
    rows = m * queries + tile.arange(queries)[:, None]
    own_q, own_d = (tile.load(x, (queries, dim), (batch, head, m, 0)) for x in (q, d_out))
    row_lse, row_delta = (tile.load(x, queries, (batch, head, m))[:, None] for x in (lse, delta))
    sum_q = tile.zeros((queries, dim))
    for n in cute.range(cute.ceil_div(min((m + 1) * queries, k.shape[2]), keys)):
        their_k, their_v = (tile.load(x, (keys, dim), (batch, head, n, 0)) for x in (k, v))
        p = exp2(fma(own_q @ their_k.T, dim**-0.5 * log2e, row_lse * -log2e), approx=True)
        p = tile.where(rows >= n * keys + tile.arange(keys), p, 0.0)
        sum_q += (p * (own_d @ their_v.T - row_delta)).to(q.dtype) @ their_k
    tile.store(dq, sum_q * dim**-0.5, (batch, head, m, 0))


@cute.jit
def run(q, k, v, d_out, lse, delta, by_keys=(64, 128), by_queries=(128, 64), **options):
    batches, heads, length, dim = q.shape
    inputs = q, k, v, d_out, lse, delta
    dq, dk, dv = (cute.empty(q.shape, like=q) for _ in range(3))
    grid = cute.ceil_div(length, by_keys[1]), heads, batches
    keys_kernel.launch(*inputs, dk, dv, (*by_keys, cute.static(dim)), grid=grid, **options)
    grid = cute.ceil_div(length, by_queries[0]), heads, batches
    queries_kernel.launch(*inputs, dq, (*by_queries, cute.static(dim)), grid=grid, **options)
    return dq, dk, dv
