"""h[t] = a[t] * h[t - 1] + b[t] along each row, from zero: a scan of each chunk, and a carry."""

import torch
import triton
import triton.language as tl

from .common import configs

CONFIGS = configs(
    ("BLOCK", "num_warps", "STAGES"),
    (256, 1, 3),
    (512, 1, 1),
    (512, 4, 3),
    (1024, 4, 1),
    (1024, 4, 3),
    (2048, 8, 1),
)


@triton.jit
def compose(a_first, b_first, a_second, b_second):
    return a_first * a_second, b_first * a_second + b_second


@triton.jit
def kernel(a, b, h, L: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * L
    within = tl.arange(0, BLOCK)
    carry = 0.0
    for start in tl.range(0, L, BLOCK, num_stages=STAGES):
        steps = start + within
        decays = tl.load(a + row + steps, steps < L, 0.0)
        inputs = tl.load(b + row + steps, steps < L, 0.0)
        decays, states = tl.associative_scan((decays, inputs), 0, compose)
        states += decays * carry
        tl.store(h + row + steps, states, steps < L)
        carry = tl.sum(tl.where(within == BLOCK - 1, states, 0.0))


def run(a, b, **config):
    rows, length = a.shape
    h = torch.empty(a.shape, dtype=a.dtype, device=a.device)
    kernel[(rows,)](a, b, h, length, **config)
    return (h,)
