"""Each kernel's shapes, inputs, reference and work. This module needs torch but not Triton."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

Shape = tuple[int, ...]
Tensors = tuple[torch.Tensor, ...]

SCALE_BLOCK = 128
"""The side of a block of quantised values that share a scale."""


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `relative` times itself, plus `noise` times its row's RMS."""

    relative: float = 0.0
    noise: float = 0.0

    def limit(self, expected):
        squares = expected.square()
        # The whole's RMS covers rows that cancel to nothing, such as the first of dq.
        rms = squares.mean(-1, keepdim=True).maximum(squares.mean()).sqrt()
        return self.relative * expected.abs() + self.noise * rms


EXACT = Tolerance()
FLOAT32 = Tolerance(1e-4, 1e-4)
ROUNDED = Tolerance(2**-7, 5e-3)
"""Float32 sums that are rounded to bfloat16 at the end."""
ATTENTION = Tolerance(2**-6, 3e-2)
"""The probabilities are rounded to bfloat16 as well."""


@dataclass(frozen=True)
class Case:
    shapes: tuple[Shape, ...]
    """The first is for tuning, and the others are held out."""
    small: Shape
    """A ragged shape for a test on the CPU."""
    inputs: Callable[[Shape, torch.device | str], tuple]
    reference: Callable[..., Tensors]
    tolerances: tuple[Tolerance, ...]
    """One for each result."""
    bytes: Callable[[Shape], int]
    """The least traffic to memory."""
    flops: Callable[[Shape], int]

    def check(self, results, expected):
        """Raise AssertionError unless every result is within its tolerance."""
        triples = zip(results, expected, self.tolerances, strict=True)
        for index, (result, wanted, tolerance) in enumerate(triples):
            assert result.shape == wanted.shape, f"result {index} has the shape {result.shape}"
            wanted = wanted.float()
            error = (result.float() - wanted).abs_()
            right = error <= tolerance.limit(wanted)  # False for a NaN.
            assert right.all(), (
                f"result {index}: {(~right).count_nonzero()} of {right.numel()} elements are "
                f"wrong, and the largest error is {error.max():.3g}"
            )


class Draws:
    """Seeded random tensors on a device."""

    def __init__(self, device):
        self.options = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def normal(self, *shape, std=1.0, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, **self.options).mul_(std)

    def uniform(self, *shape, low=0.0, high=1.0):
        return torch.rand(shape, **self.options) * (high - low) + low

    def integers(self, *shape, end, dtype):
        return torch.randint(end, shape, dtype=dtype, **self.options)


def gemm_flops(shape):
    return 2 * math.prod(shape)


def gemm_epilogue_inputs(shape, device):
    m, n, k = shape
    draw = Draws(device)
    return draw.normal(m, k), draw.normal(n, k, std=k**-0.5), draw.normal(n), draw.normal(m, n)


def gemm_epilogue_reference(a, w, bias, residual):
    return (functional.gelu(a.float() @ w.float().T + bias, approximate="tanh") + residual,)


def gemm_epilogue_bytes(shape):
    m, n, k = shape
    return 2 * (m * k + n * k + n + 2 * m * n)


def scaled_fp8_inputs(shape, device):
    m, n, k = shape
    draw = Draws(device)
    a = draw.normal(m, k).to(torch.float8_e4m3fn)
    w = draw.normal(n, k).to(torch.float8_e4m3fn)
    a_scale = draw.uniform(k // SCALE_BLOCK, m, low=0.5, high=1.5).T
    w_scale = draw.uniform(math.ceil(n / SCALE_BLOCK), k // SCALE_BLOCK, low=0.5, high=1.5)
    return a, a_scale, w, w_scale * k**-0.5


def scaled_fp8_reference(a, a_scale, w, w_scale):
    row_scale = w_scale.repeat_interleave(SCALE_BLOCK, 0)[: len(w)]
    a = a.float() * a_scale.repeat_interleave(SCALE_BLOCK, 1)
    w = w.float() * row_scale.repeat_interleave(SCALE_BLOCK, 1)
    return (a @ w.T,)


def scaled_fp8_bytes(shape):
    m, n, k = shape
    scales = (m + math.ceil(n / SCALE_BLOCK)) * (k // SCALE_BLOCK)
    return m * k + n * k + 4 * scales + 2 * m * n


def group_offsets(tokens, experts):
    """Return uneven groups' bounds. One group in 16 is empty, starting with the second."""
    draw = random.Random(0)
    loads = [0 if expert % 16 == 1 else draw.uniform(0.2, 1.8) for expert in range(experts)]
    ends = list(itertools.accumulate(loads, initial=0))
    return [round(tokens * end / ends[-1]) for end in ends]


def grouped_gemm_inputs(shape, device):
    tokens, experts, n, k = shape
    draw = Draws(device)
    offsets = torch.tensor(group_offsets(tokens, experts), dtype=torch.int32, device=device)
    return draw.normal(tokens, k), draw.normal(experts, n, k, std=k**-0.5), offsets


def grouped_gemm_reference(x, w, offsets):
    groups = zip(x.split(offsets.diff().tolist()), w, strict=True)
    return (torch.cat([rows.float() @ weights.float().T for rows, weights in groups]),)


def grouped_gemm_bytes(shape):
    tokens, experts, n, k = shape
    used = len(set(group_offsets(tokens, experts))) - 1
    return 2 * (tokens * k + used * n * k + tokens * n) + 4 * (experts + 1)


def int4_gemm_inputs(shape, device):
    m, n, k = shape
    draw = Draws(device)
    packed = draw.integers(n, k // 2, end=256, dtype=torch.uint8)
    scales = draw.uniform(n, k // SCALE_BLOCK, low=0.1, high=0.3) * k**-0.5
    return draw.normal(m, k), packed, scales.bfloat16()


def int4_gemm_reference(x, packed, scales):
    nibbles = torch.stack((packed & 15, packed >> 4), -1).view(*scales.shape, SCALE_BLOCK)
    weights = (nibbles.to(scales.dtype) - 8) * scales[..., None]  # Rounded, as in the kernel.
    return (x.float() @ weights.flatten(1).float().T,)


def int4_gemm_bytes(shape):
    m, n, k = shape
    return 2 * m * k + n * k // 2 + 2 * n * (k // SCALE_BLOCK) + 2 * m * n


def by_head(function, *tensors):
    """Apply `function` in float32 to one head at a time, since all the scores would not fit."""
    heads = zip(*(tensor.flatten(0, 1).float() for tensor in tensors), strict=True)
    results = zip(*(function(*head) for head in heads), strict=True)
    return tuple(torch.stack(result).unflatten(0, tensors[0].shape[:2]) for result in results)


def causal_scores(q, k):
    positions = torch.arange(len(q), device=q.device)
    return (q * q.shape[1] ** -0.5 @ k.T).masked_fill_(positions[:, None] < positions, -math.inf)


def attention_inputs(shape, device):
    draw = Draws(device)
    return tuple(draw.normal(*shape) for _ in range(3))


def attention_reference(*inputs):
    def forward(q, k, v):
        scores = causal_scores(q, k)
        return scores.softmax(1) @ v, scores.logsumexp(1)

    return by_head(forward, *inputs)


def causal_flops(shape, products):
    batch, heads, length, dim = shape
    return products * batch * heads * length * (length + 1) * dim


def attention_backward_inputs(shape, device):
    draw = Draws(device)
    q, k, v, d_out = (draw.normal(*shape) for _ in range(4))
    out, lse = attention_reference(q, k, v)
    return q, k, v, d_out, lse, (d_out * out).sum(-1)


def attention_backward_reference(*inputs):
    def backward(q, k, v, d_out, lse, delta):
        p = (causal_scores(q, k) - lse[:, None]).exp_()
        ds = p * (d_out @ v.T - delta[:, None])
        scale = q.shape[1] ** -0.5
        return ds @ k * scale, ds.T @ q * scale, p.T @ d_out

    return by_head(backward, *inputs)


def sequence_lengths(batch, longest):
    draw = random.Random(0)
    return [draw.randint(longest // 8, longest) for _ in range(batch)]


def paged_decode_inputs(shape, device):
    batch, heads, key_heads, dim, page, longest = shape
    draw = Draws(device)
    pages = batch * math.ceil(longest / page)
    k_cache, v_cache = (draw.normal(pages, page, key_heads, dim) for _ in range(2))
    table = draw.uniform(pages).argsort().int().view(batch, -1)
    lengths = torch.tensor(sequence_lengths(batch, longest), dtype=torch.int32, device=device)
    return draw.normal(batch, heads, dim), k_cache, v_cache, table, lengths


def paged_decode_reference(q, k_cache, v_cache, table, lengths):
    key_heads, dim = k_cache.shape[2:]
    outs = []
    for queries, pages, length in zip(q, table.long(), lengths.tolist(), strict=True):
        keys = k_cache[pages].flatten(0, 1)[:length].float()
        values = v_cache[pages].flatten(0, 1)[:length].float()
        scores = torch.einsum("hgd,shd->hgs", queries.view(key_heads, -1, dim).float(), keys)
        outs.append(torch.einsum("hgs,shd->hgd", (scores * dim**-0.5).softmax(-1), values))
    return (torch.stack(outs).view(q.shape),)


def paged_decode_bytes(shape):
    batch, heads, key_heads, dim, page, longest = shape
    lengths = sequence_lengths(batch, longest)
    pages = sum(math.ceil(length / page) for length in lengths)
    return 4 * dim * (sum(lengths) * key_heads + batch * heads) + 4 * (pages + batch)


def paged_decode_flops(shape):
    batch, heads, _, dim, _, longest = shape
    return 4 * heads * dim * sum(sequence_lengths(batch, longest))


def norm_backward_inputs(shape, device):
    rows, columns = shape
    draw = Draws(device)
    x = (draw.normal(*shape) * draw.uniform(rows, 1, low=0.5, high=2)).bfloat16()
    # Correlated with x, or the projection's term would be too small for the check to see.
    d_y = draw.normal(*shape) + 0.25 * x
    weight = draw.uniform(columns, low=0.5, high=1.5).bfloat16()
    return d_y, x, weight, (x.float().square().mean(1) + 1e-6).rsqrt()


def norm_backward_reference(d_y, x, weight, rstd):
    normed = x * rstd[:, None]
    d_normed = d_y.float() * weight
    projection = (d_normed * normed).mean(1, keepdim=True)
    return (d_normed - normed * projection) * rstd[:, None], (d_y * normed).sum(0)


def cross_entropy_inputs(shape, device):
    rows, vocabulary = shape
    draw = Draws(device)
    return draw.normal(*shape, std=2), draw.integers(rows, end=vocabulary, dtype=torch.int64)


def cross_entropy_reference(logits, targets):
    rows = torch.arange(len(logits), device=logits.device)
    log_p = logits.log_softmax(1, dtype=torch.float32)
    loss = -log_p[rows, targets]
    d_logits = log_p.exp_()
    d_logits[rows, targets] -= 1
    return loss, d_logits


def topk_routing_inputs(shape, device):
    tokens, experts, k = shape
    draw = Draws(device)
    # A jittered permutation has no ties, so only one order of indices is right.
    ranks = draw.uniform(tokens, experts).argsort(1) + draw.uniform(tokens, experts, high=0.9)
    return (ranks / experts - 0.5) * 16, k


def topk_routing_reference(logits, k):
    top, indices = logits.topk(k)
    return top.softmax(1), indices.int()


def chunked_scan_inputs(shape, device):
    draw = Draws(device)
    # Rows remember from a few steps to thousands, so a wrong carry shows in any chunk.
    rates = 10 ** draw.uniform(shape[0], 1, low=-3, high=0)
    return 1 - rates * draw.uniform(*shape), draw.normal(*shape, dtype=torch.float32)


def chunked_scan_reference(a, b):
    decays = a.T.contiguous()
    h = b.T.contiguous().double()
    for step in range(1, len(h)):
        h[step].addcmul_(decays[step], h[step - 1])
    return (h.T.float().contiguous(),)


def sort_flops(shape):
    """Return the comparisons of an optimal sort."""
    return round(math.prod(shape) * math.log2(shape[1]))


CASES = {
    # (M, N, K): the MLPs of GPT-J, Phi-2, Falcon-7B and ViT-L/14 (64 images of 257 patches).
    "gemm_epilogue": Case(
        shapes=((4096, 16384, 4096), (6000, 10240, 2560), (4096, 4544, 18176), (16448, 4096, 1024)),
        small=(300, 328, 200),
        inputs=gemm_epilogue_inputs,
        reference=gemm_epilogue_reference,
        tolerances=(ROUNDED,),
        bytes=gemm_epilogue_bytes,
        flops=gemm_flops,
    ),
    # (M, N, K): projections of DeepSeek-V3, Qwen3-235B, Llama-3-8B and Qwen3-32B.
    "scaled_fp8": Case(
        shapes=((4096, 7168, 16384), (8192, 4096, 8192), (3000, 28672, 4096), (6144, 10240, 5120)),
        small=(300, 200, 384),
        inputs=scaled_fp8_inputs,
        reference=scaled_fp8_reference,
        tolerances=(Tolerance(2**-7, 1e-2),),  # wgmma sums float8 products in about 14 bits.
        bytes=scaled_fp8_bytes,
        flops=gemm_flops,
    ),
    # (T, E, N, K): Qwen3-30B-A3B, DeepSeek-V2-Lite, Qwen3-235B and Phi-3.5-MoE.
    "grouped_gemm": Case(
        shapes=(
            (65536, 128, 1536, 2048),
            (49152, 64, 2816, 2048),
            (30000, 128, 4096, 1536),
            (12000, 16, 4096, 6400),
        ),
        small=(450, 5, 264, 136),
        inputs=grouped_gemm_inputs,
        reference=grouped_gemm_reference,
        tolerances=(ROUNDED,),
        bytes=grouped_gemm_bytes,
        flops=lambda shape: gemm_flops(shape) // shape[1],
    ),
    # (M, N, K): the fused gate and up projections of Llama-3-70B, Mistral-Nemo, Gemma-2-27B, Phi-4.
    "int4_gemm": Case(
        shapes=((16, 57344, 8192), (8, 28672, 5120), (48, 73728, 4608), (2048, 35840, 5120)),
        small=(37, 200, 384),
        inputs=int4_gemm_inputs,
        reference=int4_gemm_reference,
        tolerances=(ROUNDED,),
        bytes=int4_gemm_bytes,
        flops=gemm_flops,
    ),
    # (B, H, S, D): Llama-2-7B, Llama-3-70B, Mistral-7B and Llama-3.2-1B.
    "attention": Case(
        shapes=((4, 32, 4096, 128), (1, 64, 8192, 128), (6, 32, 1777, 128), (8, 32, 2048, 64)),
        small=(2, 2, 301, 64),
        inputs=attention_inputs,
        reference=attention_reference,
        tolerances=(ATTENTION, FLOAT32),
        bytes=lambda shape: 8 * math.prod(shape) + 4 * math.prod(shape[:3]),
        flops=lambda shape: causal_flops(shape, products=2),
    ),
    # The same models. As is usual, it counts five products, though two walks compute seven.
    "attention_backward": Case(
        shapes=((2, 32, 4096, 128), (1, 64, 8192, 128), (6, 32, 1777, 128), (8, 32, 2048, 64)),
        small=(2, 2, 301, 64),
        inputs=attention_backward_inputs,
        reference=attention_backward_reference,
        tolerances=(ATTENTION, ATTENTION, ATTENTION),
        bytes=lambda shape: 14 * math.prod(shape) + 8 * math.prod(shape[:3]),
        flops=lambda shape: causal_flops(shape, products=5),
    ),
    # (B, H, Hkv, D, page size, longest length): Llama-3-8B, Llama-3.2-1B and Qwen2.5-14B.
    "paged_decode": Case(
        shapes=(
            (128, 32, 8, 128, 64, 4096),
            (64, 32, 8, 64, 32, 8192),
            (150, 40, 8, 128, 16, 3500),
        ),
        small=(3, 6, 2, 64, 16, 301),
        inputs=paged_decode_inputs,
        reference=paged_decode_reference,
        tolerances=(ATTENTION,),
        bytes=paged_decode_bytes,
        flops=paged_decode_flops,
    ),
    # (R, C): Llama-3-8B, Qwen2.5-14B, Llama-3.2-1B and Qwen2.5-7B.
    "norm_backward": Case(
        shapes=((16384, 4096), (12000, 5120), (32768, 2048), (20011, 3584)),
        small=(37, 200),
        inputs=norm_backward_inputs,
        reference=norm_backward_reference,
        tolerances=(ROUNDED, FLOAT32),
        bytes=lambda shape: 6 * math.prod(shape) + 4 * shape[0] + 6 * shape[1],
        flops=lambda shape: 9 * math.prod(shape),
    ),
    # (R, V): Llama 3, GPT-2 and Llama 2.
    "cross_entropy": Case(
        shapes=((2048, 128256), (4099, 50257), (8192, 32000)),
        small=(9, 9001),
        inputs=cross_entropy_inputs,
        reference=cross_entropy_reference,
        tolerances=(FLOAT32, Tolerance(2**-7, 1e-5)),  # Nearly all of a softmax is below its RMS.
        bytes=lambda shape: 4 * math.prod(shape) + 12 * shape[0],
        flops=lambda shape: 6 * math.prod(shape),
    ),
    # (T, E, k): DeepSeek-V3, Qwen3-30B-A3B and Qwen1.5-MoE.
    "topk_routing": Case(
        shapes=((131072, 256, 8), (262144, 128, 8), (500009, 60, 4)),
        small=(37, 60, 4),
        inputs=topk_routing_inputs,
        reference=topk_routing_reference,
        tolerances=(FLOAT32, EXACT),
        bytes=lambda shape: shape[0] * (4 * shape[1] + 8 * shape[2]),
        flops=math.prod,
    ),
    # (batch × width, L): RecurrentGemma-2B, RecurrentGemma-9B and Mamba-130M.
    "chunked_scan": Case(
        shapes=((10240, 4096), (4096, 8192), (7680, 5000)),
        small=(5, 2500),
        inputs=chunked_scan_inputs,
        reference=chunked_scan_reference,
        tolerances=(FLOAT32,),
        bytes=lambda shape: 12 * math.prod(shape),
        flops=lambda shape: 2 * math.prod(shape),
    ),
    # (R, C): a sampler's candidates, DeepSeek-V3's experts and a detector's proposals.
    "sort": Case(
        shapes=((32768, 1024), (131072, 256), (8191, 3000)),
        small=(7, 100),
        inputs=lambda shape, device: (Draws(device).normal(*shape, dtype=torch.float32),),
        reference=lambda x: (x.sort(1).values,),
        tolerances=(EXACT,),
        bytes=lambda shape: 8 * math.prod(shape),
        flops=sort_flops,
    ),
}
