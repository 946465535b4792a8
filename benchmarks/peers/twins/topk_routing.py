"""A mixture of experts' router: each token's k largest logits, and the softmax over them."""

import torch
import triton
import triton.language as tl

from .common import configs

# With several warps, Triton splits a row of over 128 logits between them.
CONFIGS = configs(
    ("logits_per_program", "num_warps"), (256, 1), (512, 1), (1024, 1), (1024, 4), (2048, 4)
)
LOWEST = tl.constexpr(-(2**31))


@triton.jit
def flip_negatives(bits):
    """Turn a float's bits into an integer of the same order, or back again."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def kernel(
    logits,
    weights,
    indices,
    tokens,
    E: tl.constexpr,
    K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    experts = tl.arange(0, BLOCK_E)[None, :]
    ranks = tl.arange(0, BLOCK_K)[None, :]
    x = tl.load(logits + rows * E + experts, (rows < tokens) & (experts < E), float("-inf"))
    # A warp reduces integers in one instruction (redux.sync), and floats in five shuffles.
    keys = flip_negatives(x.to(tl.int32, bitcast=True))
    top_keys = tl.zeros((BLOCK_T, BLOCK_K), tl.int32)
    top_experts = tl.zeros((BLOCK_T, BLOCK_K), tl.int32)
    for rank in tl.static_range(K):
        best = tl.max(keys, 1)[:, None]
        expert = tl.min(tl.where(keys == best, experts, BLOCK_E), 1)[:, None]
        keys = tl.where(experts == expert, LOWEST, keys)
        top_keys = tl.where(ranks == rank, best, top_keys)
        top_experts = tl.where(ranks == rank, expert, top_experts)
    top = tl.where(ranks < K, flip_negatives(top_keys).to(tl.float32, bitcast=True), float("-inf"))
    p = tl.exp(top - tl.max(top, 1)[:, None])
    inside = (rows < tokens) & (ranks < K)
    tl.store(weights + rows * K + ranks, p / tl.sum(p, 1)[:, None], inside)
    tl.store(indices + rows * K + ranks, top_experts, inside)


def run(logits, k, *, logits_per_program, **options):
    tokens, experts = logits.shape
    weights = torch.empty((tokens, k), dtype=torch.float32, device=logits.device)
    indices = torch.empty((tokens, k), dtype=torch.int32, device=logits.device)
    block_e = triton.next_power_of_2(experts)
    block_k = triton.next_power_of_2(k)
    block_t = triton.cdiv(logits_per_program, block_e)
    kernel[(triton.cdiv(tokens, block_t),)](
        logits, weights, indices, tokens, experts, k, block_e, block_k, block_t, **options
    )
    return weights, indices
