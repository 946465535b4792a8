"""Cross entropy and its gradient: an online log-sum-exp over a row, then a pass that writes."""

import torch
import triton
import triton.language as tl

from .common import LN_2, LOG2_E, configs

# Large programs keep few rows in flight, so more of the second pass hits in L2.
CONFIGS = configs(
    ("BLOCK", "num_warps", "STAGES"),
    (32768, 32, 1),
    (16384, 32, 4),
    (16384, 16, 3),
    (8192, 16, 4),
    (8192, 16, 1),
    (4096, 8, 3),
)
VECTOR = tl.constexpr(8)
"""The elements in 16 bytes."""


@triton.jit
def gradient(x, lse, is_target):
    p = tl.exp2(x.to(tl.float32) * LOG2_E - lse)
    return tl.where(is_target, p - 1, p)


@triton.jit
def kernel(
    logits, targets, loss, d_logits, V: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr
):
    row = tl.program_id(0)
    start = row.to(tl.int64) * V
    target = tl.load(targets + row).to(tl.int32)
    target_logit = tl.load(logits + start + target).to(tl.float32)

    # An odd V misaligns the rows. Their aligned bodies still move as vectors, without the edges.
    body = tl.multiple_of(tl.cdiv(start, VECTOR) * VECTOR, VECTOR)
    lead = (body - start).to(tl.int32)
    size = (V - lead) // VECTOR * VECTOR
    edges = tl.arange(0, 2 * VECTOR)
    edges = tl.where(edges < lead, edges, edges + size)
    edge_logits = tl.load(logits + start + edges, edges < V, float("-inf")).to(tl.float32)

    # In base 2. The target's logit makes the maximum finite even when there are no edges.
    row_max = tl.maximum(tl.max(edge_logits), target_logit) * LOG2_E
    row_sum = tl.sum(tl.exp2(edge_logits * LOG2_E - row_max))
    CHUNKS: tl.constexpr = (V + BLOCK - 1) // BLOCK
    for chunk in tl.range(CHUNKS, num_stages=STAGES):
        columns = chunk * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(
            logits + body + columns, columns < size, float("-inf"), eviction_policy="evict_last"
        ).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x) * LOG2_E)
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(x * LOG2_E - new_max))
        row_max = new_max
    lse = row_max + tl.log2(row_sum)
    tl.store(loss + row, lse * LN_2 - target_logit)

    tl.store(d_logits + start + edges, gradient(edge_logits, lse, edges == target), edges < V)
    # Backwards, since the chunks that were read last are the likeliest to be in L2.
    for chunk in tl.range(CHUNKS, num_stages=STAGES):
        columns = (CHUNKS - 1 - chunk) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(logits + body + columns, columns < size, eviction_policy="evict_first")
        d_x = gradient(x, lse, columns == target - lead)
        tl.store(d_logits + body + columns, d_x, columns < size, eviction_policy="evict_first")


def run(logits, targets, **config):
    rows, vocabulary = logits.shape
    loss = torch.empty(rows, dtype=torch.float32, device=logits.device)
    d_logits = torch.empty(logits.shape, dtype=logits.dtype, device=logits.device)
    kernel[(rows,)](logits, targets, loss, d_logits, vocabulary, **config)
    return loss, d_logits
