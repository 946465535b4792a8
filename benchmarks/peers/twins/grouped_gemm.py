"""A mixture of experts' GEMM: rows offsets[e]:offsets[e + 1] of `x`, times w[e].T."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .common import configs, grouped_order, own_tiles, tile_grid

CONFIGS = configs(
    ("BLOCK_M", "BLOCK_N", "PERSISTENT", "num_warps", "num_stages"),
    (128, 256, True, 8, 3),
    (128, 256, True, 8, 4),
    (128, 256, False, 8, 4),
    (128, 128, True, 8, 5),
    (128, 128, False, 4, 3),
    (64, 256, True, 4, 5),
)
BLOCK_K = tl.constexpr(64)


@triton.jit
def kernel(
    x,
    w,
    offsets,
    out,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PERSISTENT: tl.constexpr,
):
    experts = tl.arange(0, BLOCK_E)
    sizes = tl.load(offsets + experts + 1, experts < E, 0) - tl.load(
        offsets + experts, experts < E, 0
    )
    tiles_n = tl.cdiv(N, BLOCK_N)
    tile_counts = tl.cdiv(sizes, BLOCK_M) * tiles_n
    tile_ends = tl.cumsum(tile_counts)
    tiles = tl.sum(tile_counts)
    if tl.program_id(0) >= tiles:
        return
    for wave in tl.range(own_tiles(tiles, PERSISTENT), flatten=PERSISTENT):
        tile = wave * tl.num_programs(0) + tl.program_id(0)
        finished = tile_ends <= tile
        expert = tl.sum(finished.to(tl.int32))
        within = tile - tl.sum(tl.where(finished, tile_counts, 0))
        group_start = tl.load(offsets + expert)
        group_end = tl.load(offsets + expert + 1)
        tile_m, tile_n = grouped_order(within, tl.cdiv(group_end - group_start, BLOCK_M), tiles_n)
        row = group_start + tile_m * BLOCK_M
        column = tile_n * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            acc = tl.dot(x.load([row, k]), w.load([expert * N + column, k]).T, acc)
        # A tile may read into the next group or expert. The mask drops those rows and columns.
        rows = row + tl.arange(0, BLOCK_M)[:, None]
        columns = column + tl.arange(0, BLOCK_N)[None, :]
        tl.store(out + rows.to(tl.int64) * N + columns, acc, (rows < group_end) & (columns < N))


def run(x, w, offsets, *, BLOCK_M, BLOCK_N, PERSISTENT, **options):
    tokens = x.shape[0]
    experts, n, k = w.shape
    out = torch.empty((tokens, n), dtype=x.dtype, device=x.device)
    # The host cannot see the groups, so it allows for a partial tile in each.
    most_tiles = (tokens // BLOCK_M + experts) * triton.cdiv(n, BLOCK_N)
    kernel[tile_grid(x.device, most_tiles, PERSISTENT)](
        TensorDescriptor.from_tensor(x, [BLOCK_M, BLOCK_K.value]),
        TensorDescriptor.from_tensor(w.flatten(0, 1), [BLOCK_N, BLOCK_K.value]),
        offsets,
        out,
        experts,
        n,
        k,
        triton.next_power_of_2(experts),
        BLOCK_M,
        BLOCK_N,
        PERSISTENT,
        **options,
    )
    return (out,)
