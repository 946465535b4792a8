"""Causal attention's gradients without atomics: dk and dv in one kernel, and dq in another.

Apart, each kernel has its own tile and registers. Queries past the end need no mask: their `q`,
`d_out` and `delta` load as zeros, so they add nothing.
"""

import torch
import triton
import triton.language as tl

from .common import LOG2_E, configs, head_descriptor, load_rows, store_rows

# For each kernel: queries in a tile, keys in a tile, warps and stages.
CONFIGS = configs(
    ("dkdv_config", "dq_config"),
    ((64, 128, 8, 3), (128, 128, 8, 2)),
    ((64, 128, 8, 2), (128, 64, 8, 3)),
    ((64, 64, 4, 2), (64, 64, 4, 2)),
    ((64, 64, 4, 3), (128, 64, 8, 3)),
    ((32, 64, 4, 3), (64, 64, 4, 3)),
    ((32, 128, 8, 4), (128, 64, 8, 4)),
)


@triton.jit
def walk_queries(
    dk,
    dv,
    keys,
    values,
    q,
    d_out,
    lse,
    delta,
    head,
    columns,
    start,
    end,
    length,
    BLOCK_M: tl.constexpr,
    STAGES: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Add queries start:end. Scores are transposed, so that they feed wgmma from registers."""
    scale: tl.constexpr = keys.shape[1] ** -0.5 * LOG2_E
    # With the loop's own `num_stages`, `lse` and `delta` are prefetched too.
    for row in tl.range(start, end, BLOCK_M, num_stages=STAGES):
        rows = row + tl.arange(0, BLOCK_M)
        queries = load_rows(q, head, row)
        d_outs = load_rows(d_out, head, row)
        row_lse = tl.load(lse + head * length + rows, rows < length, 0.0) * LOG2_E
        row_delta = tl.load(delta + head * length + rows, rows < length, 0.0)
        p = tl.exp2(tl.dot(keys, queries.T) * scale - row_lse[None, :])
        if MASKED:
            p = tl.where(rows[None, :] >= columns[:, None], p, 0.0)
        dv = tl.dot(p.to(q.dtype), d_outs, dv)
        ds = p * (tl.dot(values, d_outs.T) - row_delta[None, :])
        dk = tl.dot(ds.to(q.dtype), queries, dk)
    return dk, dv


@triton.jit
def dkdv_kernel(
    q,
    k,
    v,
    d_out,
    lse,
    delta,
    dk_out,
    dv_out,
    length,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
):
    tl.static_assert(BLOCK_N % BLOCK_M == 0)
    key = tl.program_id(0) * BLOCK_N
    head = tl.program_id(1)
    columns = key + tl.arange(0, BLOCK_N)
    keys = load_rows(k, head, key)
    values = load_rows(v, head, key)
    dk = tl.zeros(keys.shape, tl.float32)
    dv = tl.zeros(keys.shape, tl.float32)
    below = tl.minimum(key + BLOCK_N, length)
    operands = keys, values, q, d_out, lse, delta, head, columns
    dk, dv = walk_queries(dk, dv, *operands, key, below, length, BLOCK_M, STAGES, MASKED=True)
    dk, dv = walk_queries(dk, dv, *operands, below, length, length, BLOCK_M, STAGES, MASKED=False)
    store_rows(dk_out, head, key, dk * keys.shape[1] ** -0.5)
    store_rows(dv_out, head, key, dv)


@triton.jit
def walk_keys(
    dq,
    queries,
    d_outs,
    row_lse,
    row_delta,
    k,
    v,
    head,
    rows,
    start,
    end,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Add keys start:end."""
    scale: tl.constexpr = queries.shape[1] ** -0.5 * LOG2_E
    for key in range(start, end, BLOCK_N):
        keys = load_rows(k, head, key)
        p = tl.exp2(tl.dot(queries, keys.T) * scale - row_lse[:, None])
        if MASKED:
            p = tl.where(rows[:, None] >= key + tl.arange(0, BLOCK_N)[None, :], p, 0.0)
        ds = p * (tl.dot(d_outs, load_rows(v, head, key).T) - row_delta[:, None])
        dq = tl.dot(ds.to(k.dtype), keys, dq)
    return dq


@triton.jit
def dq_kernel(
    q, k, v, d_out, lse, delta, dq_out, length, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    tl.static_assert(BLOCK_M % BLOCK_N == 0)
    row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M  # The longest walks start first.
    head = tl.program_id(1)
    rows = row + tl.arange(0, BLOCK_M)
    queries = load_rows(q, head, row)
    d_outs = load_rows(d_out, head, row)
    row_lse = tl.load(lse + head * length + rows, rows < length, 0.0) * LOG2_E
    row_delta = tl.load(delta + head * length + rows, rows < length, 0.0)
    dq = tl.zeros(queries.shape, tl.float32)
    end = tl.minimum(row + BLOCK_M, length)
    operands = queries, d_outs, row_lse, row_delta, k, v, head, rows
    dq = walk_keys(dq, *operands, 0, row, BLOCK_N, MASKED=False)
    dq = walk_keys(dq, *operands, row, end, BLOCK_N, MASKED=True)
    store_rows(dq_out, head, row, dq * queries.shape[1] ** -0.5)


def run(q, k, v, d_out, lse, delta, *, dkdv_config, dq_config):
    batch, heads, length, _ = q.shape
    dq, dk, dv = (torch.empty(q.shape, dtype=q.dtype, device=q.device) for _ in range(3))

    def inputs(block_m, block_n):
        tiled = (q, block_m), (k, block_n), (v, block_n), (d_out, block_m)
        return *(head_descriptor(tensor, rows) for tensor, rows in tiled), lse, delta

    block_m, block_n, warps, stages = dkdv_config
    dkdv_kernel[triton.cdiv(length, block_n), batch * heads](
        *inputs(block_m, block_n),
        head_descriptor(dk, block_n),
        head_descriptor(dv, block_n),
        length,
        block_m,
        block_n,
        stages,
        num_warps=warps,
        num_stages=stages,
    )
    block_m, block_n, warps, stages = dq_config
    dq_kernel[triton.cdiv(length, block_m), batch * heads](
        *inputs(block_m, block_n),
        head_descriptor(dq, block_m),
        length,
        block_m,
        block_n,
        num_warps=warps,
        num_stages=stages,
    )
    return dq, dk, dv
