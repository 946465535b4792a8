"""gelu_tanh(a @ w.T + bias) + residual: a GEMM on TMA with a subtiled epilogue."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .common import configs, grouped_order, halves, own_tiles, tile_grid

# The 128 × 128 tiles that are not persistent fit twice on an SM, so one's mainloop hides the
# other's epilogue.
CONFIGS = configs(
    ("BLOCK_M", "BLOCK_N", "PERSISTENT", "num_warps", "num_stages"),
    (128, 256, True, 8, 3),
    (128, 256, False, 8, 4),
    (256, 128, True, 8, 3),
    (128, 128, True, 8, 5),
    (128, 128, False, 8, 3),
    (128, 128, False, 4, 3),
)
BLOCK_K = tl.constexpr(64)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def tanh(x):
    if INTERPRETED:  # The interpreter runs no PTX.
        return 2 * tl.sigmoid(2 * x) - 1
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)


@triton.jit
def epilogue(acc, bias, residual, out, row, column, N: tl.constexpr):
    columns = column + tl.arange(0, acc.shape[1])
    x = acc + tl.load(bias + columns, columns < N, 0.0).to(tl.float32)[None, :]
    half = 0.5 * x
    gelu = half + half * tanh(x * (0.7978845608 + 0.0356774081 * x * x))
    out.store([row, column], (gelu + residual.load([row, column])).to(out.dtype))


@triton.jit
def kernel(
    a,
    w,
    bias,
    residual,
    out,
    m,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PERSISTENT: tl.constexpr,
):
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = tl.cdiv(N, BLOCK_N)
    for wave in tl.range(own_tiles(tiles_m * tiles_n, PERSISTENT), flatten=PERSISTENT):
        tile = wave * tl.num_programs(0) + tl.program_id(0)
        tile_m, tile_n = grouped_order(tile, tiles_m, tiles_n)
        row = tile_m * BLOCK_M
        column = tile_n * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, K, BLOCK_K):
            acc = tl.dot(a.load([row, k]), w.load([column, k]).T, acc)
        # Half a tile at a time leaves more shared memory for the mainloop's stages.
        left, right = halves(acc)
        epilogue(left, bias, residual, out, row, column, N)
        epilogue(right, bias, residual, out, row, column + BLOCK_N // 2, N)


def run(a, w, bias, residual, *, BLOCK_M, BLOCK_N, PERSISTENT, **options):
    m, k = a.shape
    n = w.shape[0]
    out = torch.empty((m, n), dtype=a.dtype, device=a.device)
    tiles = triton.cdiv(m, BLOCK_M) * triton.cdiv(n, BLOCK_N)
    kernel[tile_grid(a.device, tiles, PERSISTENT)](
        TensorDescriptor.from_tensor(a, [BLOCK_M, BLOCK_K.value]),
        TensorDescriptor.from_tensor(w, [BLOCK_N, BLOCK_K.value]),
        bias,
        TensorDescriptor.from_tensor(residual, [BLOCK_M, BLOCK_N // 2]),
        TensorDescriptor.from_tensor(out, [BLOCK_M, BLOCK_N // 2]),
        m,
        n,
        k,
        BLOCK_M,
        BLOCK_N,
        PERSISTENT,
        **options,
    )
    return (out,)
