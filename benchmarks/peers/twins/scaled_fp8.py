"""DeepSeek-V3's float8 GEMM: a scale for each 1 × 128 block of `a` and 128 × 128 block of `w`."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .common import configs, grouped_order, own_tiles, tile_grid

# Scaling waits for each product. Small tiles share an SM, so one multiplies while another scales.
CONFIGS = configs(
    ("BLOCK_M", "PERSISTENT", "num_warps", "num_stages"),
    (64, False, 4, 3),
    (64, False, 4, 4),
    (128, False, 8, 4),
    (128, True, 8, 5),
    (128, False, 4, 3),
    (256, False, 8, 4),
)
BLOCK = tl.constexpr(128)
"""The side of a block of `w` that has one scale, and so a tile's N and K."""


@triton.jit
def kernel(
    a,
    a_scale,
    w,
    w_scale,
    out,
    m,
    scale_stride,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PERSISTENT: tl.constexpr,
    STAGES: tl.constexpr,
):
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = tl.cdiv(N, BLOCK)
    for wave in tl.range(own_tiles(tiles_m * tiles_n, PERSISTENT), flatten=PERSISTENT):
        tile = wave * tl.num_programs(0) + tl.program_id(0)
        tile_m, tile_n = grouped_order(tile, tiles_m, tiles_n)
        row = tile_m * BLOCK_M
        column = tile_n * BLOCK
        rows = row + tl.arange(0, BLOCK_M)
        acc = tl.zeros((BLOCK_M, BLOCK), tl.float32)
        # With the loop's own `num_stages`, the scales are prefetched too.
        for step in tl.range(K // BLOCK, num_stages=STAGES):
            scale = tl.load(a_scale + step * scale_stride + rows, rows < m)
            scale *= tl.load(w_scale + tile_n * (K // BLOCK) + step)
            k = step * BLOCK
            acc += tl.dot(a.load([row, k]), w.load([column, k]).T) * scale[:, None]
        out.store([row, column], acc.to(out.dtype))


def run(a, a_scale, w, w_scale, *, BLOCK_M, PERSISTENT, **options):
    m, k = a.shape
    n = w.shape[0]
    block = BLOCK.value
    out = torch.empty((m, n), dtype=torch.bfloat16, device=a.device)
    tiles = triton.cdiv(m, BLOCK_M) * triton.cdiv(n, block)
    kernel[tile_grid(a.device, tiles, PERSISTENT)](
        TensorDescriptor.from_tensor(a, [BLOCK_M, block]),
        a_scale,
        TensorDescriptor.from_tensor(w, [block, block]),
        w_scale,
        TensorDescriptor.from_tensor(out, [BLOCK_M, block]),
        m,
        a_scale.stride(1),
        n,
        k,
        BLOCK_M,
        PERSISTENT,
        options["num_stages"],
        **options,
    )
    return (out,)
