"""Cross-entropy and its gradient: an online log-sum-exp over a row, and then a pass that writes."""

import cute_py as cute
from cute_py import tile
from cute_py.math import exp2, fma, ln2, log2, log2e, maximum

VECTOR = 8  # elements in 16 bytes


def exp(x, shift):
    return exp2(fma(x.to(cute.float32), log2e, -shift), approx=True)


@tile.kernel
def kernel(logits, targets, loss, d_logits, width, chunk: cute.Constexpr):
    row = cute.block_idx().x
    start, stop = row * width, (row + 1) * width
    target = start + cute.int32(targets[row])
    # An odd width misaligns the rows. Between their edges, they still move as vectors.
    first, last = cute.round_up(start, VECTOR), stop // VECTOR * VECTOR
    edges = start + tile.arange(2 * VECTOR)
    edges = tile.where(edges < first, edges, edges + maximum(last - first, 0))
    at_edges = tile.gather(logits, edges, mask=edges < stop)
    row_max = maximum(cute.float32(at_edges.max()), logits[target]) * log2e
    row_sum, chunks = exp(at_edges, row_max).sum(), cute.ceil_div(last - first, chunk)
    for k in cute.range(chunks):
        x = tile.load(logits[first:last], chunk, k, evict="last")
        new_max = maximum(row_max, cute.float32(x.max()) * log2e)
        row_max, row_sum = new_max, row_sum * exp2(row_max - new_max) + exp(x, new_max).sum()
    lse = row_max + log2(row_sum)
    tile.store(loss, lse * ln2 - logits[target], row)
    tile.scatter(d_logits, edges, exp(at_edges, lse) - (edges == target))
    for k in cute.range(chunks - 1, -1, -1):  # what was read last is the likeliest to be in L2
        p = exp(tile.load(logits[first:last], chunk, k, evict="first"), lse)
        is_target = tile.arange(chunk) == target - first - k * chunk
        tile.store(d_logits[first:last], tile.where(is_target, p - 1, p), k, evict="first")


@cute.jit
def run(logits, targets, chunk: cute.Constexpr = 8192, **options):
    rows, width = logits.shape
    loss = cute.empty(rows, cute.float32, like=logits)
    d_logits = cute.empty(logits.shape, like=logits)
    x, d_x = (cute.make_tensor(own, cute.Layout(rows * width)) for own in (logits, d_logits))
    kernel.launch(x, targets, loss, d_x, width, chunk, grid=rows, **options)
    return loss, d_logits
