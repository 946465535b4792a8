"""RMSNorm's gradients. Each program sums d_weight over its rows, and torch adds the programs'."""

import torch
import triton
import triton.language as tl

from .common import configs, sm_count

CONFIGS = configs(
    ("programs_per_sm", "num_warps", "STAGES"),
    (1, 16, 4),
    (1, 8, 5),
    (2, 8, 3),
    (2, 16, 3),
    (2, 16, 1),
    (3, 8, 3),
)


@triton.jit
def kernel(
    d_y,
    x,
    weight,
    rstd,
    d_x,
    partials,
    rows,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < C
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    d_weight = tl.zeros((BLOCK,), tl.float32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        offsets = tl.cast(row, tl.int64) * C + columns
        row_rstd = tl.load(rstd + row)
        grad = tl.load(d_y + offsets, inside, 0.0).to(tl.float32)
        normed = tl.load(x + offsets, inside, 0.0).to(tl.float32) * row_rstd
        d_weight += grad * normed
        d_normed = grad * gain
        projection = tl.sum(d_normed * normed) * (1 / C)
        tl.store(d_x + offsets, (d_normed - normed * projection) * row_rstd, inside)
    tl.store(partials + tl.program_id(0) * C + columns, d_weight, inside)


def run(d_y, x, weight, rstd, *, programs_per_sm, **config):
    rows, columns = x.shape
    programs = min(rows, programs_per_sm * sm_count(x.device))
    d_x = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    partials = torch.empty((programs, columns), dtype=torch.float32, device=x.device)
    block = triton.next_power_of_2(columns)
    kernel[(programs,)](d_y, x, weight, rstd, d_x, partials, rows, columns, block, **config)
    return d_x, torch.sum(partials, 0)
