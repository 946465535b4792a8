"""One decoding step of grouped-query attention over a paged cache.

A program takes one sequence and key head, with the group's query heads as its tile's rows. It
gathers keys by pointer, so that a tile may span several pages.
"""

import torch
import triton
import triton.language as tl

from .common import LOG2_E, configs

# The page table's lookup takes half of the stages: 3 give one buffer, 5 two and 7 three.
CONFIGS = configs(
    ("BLOCK_N", "num_warps", "num_stages"),
    (32, 2, 5),
    (32, 4, 7),
    (64, 4, 3),
    (64, 4, 5),
    (128, 4, 3),
    (128, 8, 5),
)


@triton.jit
def kernel(
    q,
    k_cache,
    v_cache,
    table,
    lengths,
    out,
    max_pages,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    scale: tl.constexpr = D**-0.5 * LOG2_E
    key_head = tl.program_id(0)
    sequence = tl.program_id(1)
    length = tl.load(lengths + sequence)
    rows = tl.arange(0, BLOCK_M)[:, None]
    dims = tl.arange(0, D)[None, :]
    query_offsets = ((sequence * KEY_HEADS + key_head) * GROUP + rows) * D + dims
    queries = tl.load(q + query_offsets, rows < GROUP, 0.0)
    acc = tl.zeros((BLOCK_M, D), tl.float32)
    row_max = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, length, BLOCK_N):
        tokens = start + tl.arange(0, BLOCK_N)
        valid = tokens < length
        pages = tl.load(table + sequence * max_pages + tokens // PAGE, valid, 0)
        slots = pages.to(tl.int64) * PAGE + tokens % PAGE
        offsets = (slots[:, None] * KEY_HEADS + key_head) * D + dims
        keys = tl.load(k_cache + offsets, valid[:, None], 0.0)
        values = tl.load(v_cache + offsets, valid[:, None], 0.0)
        scores = tl.where(valid[None, :], tl.dot(queries, keys.T), float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        p = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        acc = tl.dot(p.to(values.dtype), values, acc * rescale[:, None])
        row_max = new_max
    tl.store(out + query_offsets, acc / row_sum[:, None], rows < GROUP)


def run(q, k_cache, v_cache, table, lengths, **config):
    batch, heads, dim = q.shape
    _, page, key_heads, _ = k_cache.shape
    group = heads // key_heads
    block_m = max(16, triton.next_power_of_2(group))  # The least that an MMA has.
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    kernel[key_heads, batch](
        q,
        k_cache,
        v_cache,
        table,
        lengths,
        out,
        table.stride(0),
        key_heads,
        group,
        dim,
        page,
        block_m,
        **config,
    )
    return (out,)
