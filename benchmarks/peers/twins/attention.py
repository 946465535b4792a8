"""Causal FlashAttention-2 on TMA, which also returns each row's natural log-sum-exp."""

import torch
import triton
import triton.language as tl

from .common import LN_2, LOG2_E, configs, head_descriptor, load_rows, store_rows

CONFIGS = configs(
    ("BLOCK_M", "BLOCK_N", "num_warps", "num_stages"),
    (128, 128, 8, 3),
    (128, 64, 8, 3),
    (128, 64, 8, 2),
    (128, 64, 4, 2),
    (64, 128, 4, 2),
    (64, 64, 4, 3),
)


@triton.jit
def attend(
    acc,
    row_max,
    row_sum,
    queries,
    k,
    v,
    head,
    rows,
    start,
    end,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Add keys start:end to the online softmax, whose `row_max` is in base 2."""
    scale: tl.constexpr = queries.shape[1] ** -0.5 * LOG2_E
    for key in range(start, end, BLOCK_N):
        scores = tl.dot(queries, load_rows(k, head, key).T)
        if MASKED:  # This also hides the keys past the end from every row that is stored.
            visible = rows[:, None] >= key + tl.arange(0, BLOCK_N)[None, :]
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        p = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), load_rows(v, head, key), acc * rescale[:, None])
        row_max = new_max
    return acc, row_max, row_sum


@triton.jit
def kernel(q, k, v, out, lse, length, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M  # The longest walks start first.
    head = tl.program_id(1)
    rows = row + tl.arange(0, BLOCK_M)
    queries = load_rows(q, head, row)
    acc = tl.zeros(queries.shape, tl.float32)
    row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    diagonal = row // BLOCK_N * BLOCK_N
    end = tl.minimum(row + BLOCK_M, length)
    acc, row_max, row_sum = attend(
        acc, row_max, row_sum, queries, k, v, head, rows, 0, diagonal, BLOCK_N, MASKED=False
    )
    acc, row_max, row_sum = attend(
        acc, row_max, row_sum, queries, k, v, head, rows, diagonal, end, BLOCK_N, MASKED=True
    )
    store_rows(out, head, row, acc * (1 / row_sum)[:, None])
    tl.store(lse + head * length + rows, (row_max + tl.log2(row_sum)) * LN_2, rows < length)


def run(q, k, v, *, BLOCK_M, BLOCK_N, **options):
    batch, heads, length, _ = q.shape
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    lse = torch.empty((batch, heads, length), dtype=torch.float32, device=q.device)
    kernel[triton.cdiv(length, BLOCK_M), batch * heads](
        head_descriptor(q, BLOCK_M),
        head_descriptor(k, BLOCK_N),
        head_descriptor(v, BLOCK_N),
        head_descriptor(out, BLOCK_M),
        lse,
        length,
        BLOCK_M,
        BLOCK_N,
        **options,
    )
    return out, lse
