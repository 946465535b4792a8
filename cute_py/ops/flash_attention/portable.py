"""Attention at tile level, for any GPU from sm_80 on."""

import cute_py as cute
from cute_py import tile
from cute_py.ops.flash_attention.softmax import LOWEST, SoftmaxScale, normaliser

_QUERIES = 64
_KEYS = {64: 64, 128: 64, 256: 32}  # by dim; all fit the 99 KiB of the smaller GPUs


def attend(tensors: list[cute.Tensor], causal: bool, scale: SoftmaxScale) -> None:
    """Launch on Q, K, V and the result, each (batch, head, sequence, dim). None is empty."""
    batches, heads, queries, _ = tensors[0].shape
    blocks = cute.ceil_div(queries, _QUERIES) * heads * batches
    attention_kernel.launch(*tensors, causal, scale, grid=blocks, block=128)


@tile.kernel
def attention_kernel(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    out: cute.Tensor,
    causal: cute.Constexpr[bool],
    scale: SoftmaxScale,
) -> None:
    tiles = cute.ceil_div(q.shape[2], _QUERIES)
    dim = q.shape[3]
    width = _KEYS[dim]
    rank, head, batch = cute.idx2crd(cute.block_idx().x, (tiles, q.shape[1], q.shape[0]))
    m = tiles - 1 - rank  # causal tiles start with the longest
    key_head = head // (q.shape[1] // k.shape[1])
    rows = (tile.tiles(x, (width, dim), (batch, key_head, None, 0)) for x in (k, v))
    stop = cute.ceil_div((m + 1) * _QUERIES, width) if causal else None

    queries = tile.load(q, (_QUERIES, dim), (batch, head, m, 0))
    row_max = tile.full((_QUERIES, 1), LOWEST)
    row_sum = tile.zeros((_QUERIES, 1))
    row_out = tile.zeros((_QUERIES, dim))
    for n, keys, values in tile.pipeline(*rows, stages=2, stop=stop):
        column = n * width + tile.arange(width)[None, :]
        is_visible = column < k.shape[2]
        if causal:
            is_visible &= column <= m * _QUERIES + tile.arange(_QUERIES)[:, None]
        scores = tile.where(is_visible, scale.signed(queries @ keys.T), -cute.math.inf)
        new_max = cute.math.maximum(row_max, scores.max(1, keepdims=True))
        p = scale.exp(scores, new_max)
        rescale = scale.rescale(row_max, new_max)
        row_sum = row_sum * rescale + p.sum(1, keepdims=True)
        row_max = new_max
        row_out = tile.dot(p.to(q.dtype), values, row_out * rescale)
    tile.store(out, row_out * normaliser(row_sum), (batch, head, m, 0))
