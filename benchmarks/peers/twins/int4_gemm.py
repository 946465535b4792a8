"""x @ ((nibble - 8) * scale).T, for 4-bit weights with a scale for each 128 of a row.

It computes the transpose. Only wgmma's first operand can come from registers, where the weights
are dequantised, and only its second can have fewer than 64 rows.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .common import configs, grouped_order

CONFIGS = configs(
    ("BLOCK_M", "BLOCK_N", "WAITS", "num_warps", "num_stages"),
    (16, 64, False, 4, 4),
    (16, 64, True, 4, 4),
    (128, 64, True, 4, 3),
    (128, 128, True, 8, 3),
    (128, 128, True, 4, 3),
    (256, 128, True, 8, 3),
)
BLOCK_K = tl.constexpr(128)
"""The weights that share a scale."""


@triton.jit
def unpack(pairs, dtype: tl.constexpr):
    """Return each nibble minus 8. Filling a power of two's mantissa is quicker than converting."""
    POWER: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
    POWER_BITS: tl.constexpr = 0x43004300 if dtype == tl.bfloat16 else 0x64006400
    # A byte's nibbles go to the two halves of one register, which is how wgmma takes them.
    words = (pairs.to(tl.uint32) * 0x1001) & 0x000F000F | POWER_BITS
    bits = tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return bits.to(dtype, bitcast=True) - (POWER + 8.0)


@triton.jit
def kernel(
    x,
    packed,
    scales,
    out,
    m,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WAITS: tl.constexpr,
):
    STEPS: tl.constexpr = K // BLOCK_K
    tile_m, tile_n = grouped_order(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.cdiv(N, BLOCK_N))
    row = tile_m * BLOCK_M
    column = tile_n * BLOCK_N
    scales += tl.minimum(column + tl.arange(0, BLOCK_N), N - 1) * STEPS
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(STEPS):
        # Carried from the step before, this load would send the weights through shared memory.
        scale = tl.load(scales + step)
        pairs = packed.load([column, step * (BLOCK_K // 2)])
        weights = unpack(pairs, x.dtype) * scale[:, None]
        acc = tl.dot(weights, x.load([row, step * BLOCK_K]).T, acc)
        if WAITS:  # Else the next step overwrites the weights under all but the shortest wgmma.
            acc = tl.inline_asm_elementwise("", "=f,0", [acc], acc.dtype, False, 1)
    out.store([row, column], acc.to(out.dtype).T)


def run(x, packed, scales, *, BLOCK_M, BLOCK_N, **options):
    m, k = x.shape
    n = packed.shape[0]
    out = torch.empty((m, n), dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(m, BLOCK_M) * triton.cdiv(n, BLOCK_N),)](
        TensorDescriptor.from_tensor(x, [BLOCK_M, BLOCK_K.value]),
        TensorDescriptor.from_tensor(packed, [BLOCK_N, BLOCK_K.value // 2]),
        scales,
        TensorDescriptor.from_tensor(out, [BLOCK_M, BLOCK_N]),
        m,
        n,
        k,
        BLOCK_M,
        BLOCK_N,
        **options,
    )
    return (out,)
