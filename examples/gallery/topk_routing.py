"""A mixture of experts' router: each token's k largest logits, and the softmax over them."""

import cute_py as cute
from cute_py import tile


@tile.kernel
def kernel(logits, weights, indices, shape, k: cute.Constexpr):
    place = cute.block_idx().x, 0
    top, experts = tile.topk(tile.load(logits, shape, place), k)
    p = cute.math.exp(top - top[:, :1], approx=True)
    tile.store(weights, p / p.sum(1, keepdims=True), place)
    tile.store(indices, experts, place)


@cute.jit
def run(logits, k: cute.Constexpr, rows: cute.Constexpr = 16, **options):
    tokens, experts = logits.shape
    weights, indices = (cute.empty((tokens, k), x, like=logits) for x in ("f32", "i32"))
    shape, grid = (rows, cute.static(experts)), cute.ceil_div(tokens, rows)
    kernel.launch(logits, weights, indices, shape, k, grid=grid, **options)
    return weights, indices
