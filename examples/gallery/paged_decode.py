"""One step of decoding over a paged cache. A block has the query heads of one key head."""

import cute_py as cute
from cute_py import tile
from cute_py.math import exp2, inf, log2e, maximum


@tile.kernel
def kernel(q, k_cache, v_cache, table, lengths, out, shape):
    group, keys, dim, page = shape
    scale = dim**-0.5 * log2e
    head, sequence, _ = cute.block_idx()
    heads = sequence, slice(head * group, (head + 1) * group), None
    own = tile.load(q[heads], (cute.round_up(group, 16), dim))
    row_max, row_sum, acc = tile.full((own.shape[0], 1), -inf), 0.0, tile.zeros(own.shape)
    length = lengths[sequence]
    for n in cute.range(cute.ceil_div(length, keys)):
        tokens = n * keys + tile.arange(keys)[:, None]
        pages = tile.gather(table, (sequence, tokens // page))
        slots = pages, tokens % page, head, tile.arange(dim)
        k, v = (tile.gather(x, slots, mask=tokens < length) for x in (k_cache, v_cache))
        scores = own @ k.T * scale
        new_max = maximum(row_max, scores.max(1, keepdims=True))
        p, rescale = (exp2(x - new_max, approx=True) for x in (scores, row_max))
        row_max, row_sum = new_max, row_sum * rescale + p.sum(1, keepdims=True)
        acc = acc * rescale + p.to(v.dtype) @ v
    tile.store(out[heads], acc / row_sum)


@cute.jit
def run(q, k_cache, v_cache, table, lengths, keys: cute.Constexpr = 64, **options):
    _, page, key_heads, dim = k_cache.shape
    out = cute.empty(q.shape, like=q)
    shape = cute.static((q.shape[1] // key_heads, keys, dim, page))
    grid = key_heads, q.shape[0]
    kernel.launch(q, k_cache, v_cache, table, lengths, out, shape, grid=grid, **options)
    return (out,)
