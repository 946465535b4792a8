"""Tile kernels against ready ones: `python -m benchmarks.tiles` on a GPU, in bfloat16.

`benchmarks.gallery` has the comparison with Triton.
"""

import statistics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cute_py as cute
from benchmarks.gallery.cases import ATTENTION, CASES, ROUNDED, Draws
from benchmarks.matmul.turns import in_turns
from examples import tile_gemm
from examples.gallery import attention

GEMMS = [
    (8192, 6144, 4096),
    (4096, 4096, 14336),
    (16384, 5120, 5120),
    (6000, 13824, 5120),
    (10000, 10000, 10000),
    (32768, 3072, 2048),
]
SECONDS = 0.6


def assert_close(found, expected, tolerance):
    assert ((found.float() - expected.float()).abs() <= 2 * tolerance.limit(expected.float())).all()


def gemm_row(shape):
    m, n, k = shape
    draw = Draws("cuda")
    a, b, c = draw.normal(m, k), draw.normal(n, k).T, draw.normal(m, n)
    tile_gemm.gemm(a, b, c)
    assert_close(c, cute.matmul(a, b), ROUNDED)
    return in_turns(cute.matmul, tile_gemm.gemm, [(a, b, c)], SECONDS)


def flash(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True)


def portable_attention(q, k, v):
    with cute.target("sm_80"):
        return attention.run(q, k, v, (128, 64), block=128, stages=2)[0]


def attention_row(shape):
    inputs = CASES["attention"].inputs(shape, "cuda")
    assert_close(portable_attention(*inputs), flash(*inputs), ATTENTION)
    return in_turns(flash, portable_attention, [inputs], SECONDS)


def table(title, peer, row, shapes):
    print(f"\n| {title} | {peer}, µs | Speed over it |\n|---|---|---|")
    speeds = []
    for shape in shapes:
        seconds, speed = row(shape)
        speeds.append(speed)
        print(f"| {', '.join(map(str, shape))} | {1e6 * seconds:.0f} | {speed:.3f} |", flush=True)
    print(f"| Geometric mean | | {statistics.geometric_mean(speeds):.3f} |")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    table("GEMM: M, N, K", "`matmul`", gemm_row, GEMMS)
    table("Attention for sm_80", "Flash backend", attention_row, CASES["attention"].shapes[1:])
