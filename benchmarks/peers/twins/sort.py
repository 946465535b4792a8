"""Sort each row in ascending order, with Triton's bitonic network."""

import torch
import triton
import triton.language as tl

from .common import configs

# A row's length sets its warps. Fewer of them exchange less through shared memory.
CONFIGS = configs(
    ("elements_per_thread", "least_warps"), (4, 1), (8, 1), (8, 4), (16, 1), (32, 1), (64, 1)
)


@triton.jit
def kernel(x, out, count, C: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.arange(0, BLOCK_C)[None, :]
    offsets = rows.to(tl.int64) * C + columns
    inside = (rows < count) & (columns < C)
    tl.store(out + offsets, tl.sort(tl.load(x + offsets, inside, float("inf"))), inside)


def run(x, *, elements_per_thread, least_warps):
    rows, columns = x.shape
    block_c = triton.next_power_of_2(columns)
    elements_per_warp = 32 * elements_per_thread
    warps = max(least_warps, block_c // elements_per_warp)
    block_r = warps * elements_per_warp // block_c
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(rows, block_r),)](x, out, rows, columns, block_r, block_c, num_warps=warps)
    return (out,)
