"""The products that public models make, drawn at random."""

import functools
import math
import random
from typing import NamedTuple

import torch

import cute_py as cute
from cute_py.ops.convolution.dispatch import convolve
from cute_py.ops.gemm import hopper
from cute_py.ops.gemm.dispatch import matmul_with
from cute_py.ops.gemm.tuning.workload import Kind, Sizes, k_tile_depth
from cute_py.pipeline import vector_ready

CHOSEN = "chosen"
"""In place of a configuration: the one that the library picks."""

# Language models: width, MLP width, and the width of queries, keys and values together.
LANGUAGE = {
    "GPT-2": (768, 3072, 2304),
    "BERT large": (1024, 4096, 3072),
    "GPT-2 large": (1280, 5120, 3840),
    "GPT-2 XL": (1600, 6400, 4800),
    "Qwen2.5 0.5B": (896, 4864, 1152),
    "Qwen2.5 1.5B": (1536, 8960, 2048),
    "Qwen2.5 3B": (2048, 11008, 2560),
    "Qwen2.5 7B": (3584, 18944, 4608),
    "Qwen2.5 14B": (5120, 13824, 7168),
    "Qwen3 4B": (2560, 9728, 6144),
    "Qwen3 32B": (5120, 25600, 10240),
    "TinyLlama": (2048, 5632, 2560),
    "Llama 3.2 1B": (2048, 8192, 3072),
    "Llama 3.2 3B": (3072, 8192, 5120),
    "Llama 2 7B": (4096, 11008, 12288),
    "Llama 3 8B": (4096, 14336, 6144),
    "Llama 3 70B": (8192, 28672, 10240),
    "Phi-2": (2560, 10240, 7680),
    "Phi-3 mini": (3072, 8192, 9216),
    "Gemma 2 2B": (2304, 9216, 4096),
    "Gemma 2 9B": (3584, 14336, 8192),
}
VISION = {
    "ViT-S": (384, 1536, 1152),
    "Swin-B, stage 3": (512, 2048, 1536),
    "ViT-B": (768, 3072, 2304),
    "ViT-L": (1024, 4096, 3072),
    "DiT-XL": (1152, 4608, 3456),
    "ViT-H": (1280, 5120, 3840),
    "ViT-g": (1408, 6144, 4224),
    "FLUX": (3072, 12288, 9216),
}
# Mixtures of experts: width, and an expert's width.
EXPERTS = ((2048, 1408), (2048, 768), (2048, 1024), (4096, 1536), (2880, 2880), (7168, 2048))
LAYERS = sorted(
    {
        layer
        for width, mlp, qkv in (*LANGUAGE.values(), *VISION.values())
        for layer in ((qkv, width), (width, width), (mlp, width), (width, mlp))
    }
    | {(2 * mlp, width) for width, mlp, _ in LANGUAGE.values() if mlp != 4 * width}
)
"""(N, K). A gated MLP also has its two first products as one."""


class Product(NamedTuple):
    """`order` has a letter for A and for B: "k" if K is contiguous in it, and else "m" or "n"."""

    m: int
    n: int
    k: int
    order: str = "kk"
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16

    def __str__(self):
        batch = f"{self.batch} of " if self.batch > 1 else ""
        return f"{batch}{self.m}, {self.n}, {self.k} ({self.order})"

    @property
    def operations(self):
        return 2 * self.m * self.n * self.k * self.batch

    @property
    def elements(self):
        return (self.m * self.k + self.n * self.k + self.m * self.n) * self.batch

    def operands(self, normal):
        """Return A, B and C, from `normal(shape, dtype)`."""
        batch = (self.batch,) if self.batch > 1 else ()

        def matrix(rows, columns, is_row_major):
            if is_row_major:
                return normal((*batch, rows, columns), self.dtype)
            return normal((*batch, columns, rows), self.dtype).mT

        a = matrix(self.m, self.k, self.order[0] == "k")
        return a, matrix(self.k, self.n, self.order[1] == "n"), matrix(self.m, self.n, True)

    def workload(self, target):
        depth = k_tile_depth(self.k, 16, False)
        majors = tuple(cute.RowMajor if x == "k" else cute.ColMajor for x in self.order)
        pitches = {"k": self.k, "m": self.m, "n": self.n}
        skewed = tuple(pitches[x] % 16 > 0 for x in self.order)
        kind = Kind(cute.bfloat16, target, majors, depth=depth, skewed=skewed)
        kind = kind._replace(is_batched=self.batch > 1)
        return kind, Sizes(self.m, self.n, -(-self.k // depth), self.batch)

    def function(self, config):
        """Return what computes C with a configuration of the Hopper GEMM, or for None by torch."""
        if config is None:
            return lambda a, b, c: torch.matmul(a, b, out=c)
        return cute.matmul if config == CHOSEN else _matmul(config)

    def error(self, a, b, c):
        """Return the relative error of a random projection of C, to within its rounding."""
        v = torch.randn(self.n, 8, device="cuda", dtype=self.dtype)
        exact = (a @ (b @ v)).float()
        return float((c @ v - exact).norm() / exact.norm())


@functools.cache
def _matmul(config):
    return matmul_with(lambda problem: hopper.gemm(problem.with_operands(vector_ready), config))


class Convolution(NamedTuple):
    """A channels-last layer on square images, with the same methods as a `Product`."""

    batch: int
    side: int
    channels: int
    filters: int
    width: int = 3
    stride: int = 1
    dtype: torch.dtype = torch.bfloat16

    @property
    def _product(self):
        pixels = self.batch * (self.side // self.stride) ** 2
        return Product(pixels, self.filters, self.channels * self.width**2)

    @property
    def operations(self):
        return self._product.operations

    @property
    def elements(self):
        m, n, k, *_ = self._product
        return self.batch * self.side**2 * self.channels + n * k + m * n

    def operands(self, normal):
        images = (self.batch, self.side, self.channels), (self.filters, self.width, self.channels)
        images += ((self.batch, self.side // self.stride, self.filters),)
        return tuple(normal((n, x, x, c), self.dtype).movedim(-1, 1) for n, x, c in images)

    def workload(self, target):
        depth = k_tile_depth(self.channels, 16, True)
        kind = Kind(cute.bfloat16, target, depth=depth, taps=self.width**2)
        return kind, Sizes(*self._product[:2], -(-self.channels // depth) * kind.taps)

    def function(self, config):
        spacing = self.stride, self.width // 2, 1
        if config is None:
            return lambda x, weight, _: torch.conv2d(x, weight, None, *spacing)
        return _convolution(None if config == CHOSEN else config, spacing)

    def error(self, x, weight, out):
        exact = self.function(None)(x[-1:], weight, None).float()
        return float((out[-1:] - exact).norm() / exact.norm())


@functools.cache
def _convolution(config, spacing):
    def convolution(x, weight, out):
        convolve(2, x, weight, None, spacing, None, out, config)

    return cute.jit(convolution)


def log_uniform(draws, low, high, step=1):
    return max(round(math.exp(draws.uniform(math.log(low), math.log(high))) / step), 1) * step


def forward(draws):
    return Product(log_uniform(draws, 1, 8192), *draws.choice(LAYERS))


def prefill(draws):
    """Return a forward product that neither memory nor the tensor cores alone limit."""
    return Product(log_uniform(draws, 64, 2048), *draws.choice(LAYERS))


def gradient(draws):
    """Return that of a layer's input or of its weight."""
    tokens = log_uniform(draws, 2048, 16384, draws.choice((8, 1024)))
    n, k = draws.choice(LAYERS)
    return draws.choice((Product(tokens, k, n, "kn"), Product(n, k, tokens, "mn")))


def deep(draws):
    """Return a small result with a long K, as an adapter's gradient or a Gram matrix is."""
    m, n = (log_uniform(draws, 64, 1024, 64) for _ in "mn")
    return Product(m, n, log_uniform(draws, 8192, 65536, 1024), draws.choice(("kk", "mn")))


def batched(draws):
    """Return small matrices, the two products of attention's heads, or experts."""
    order = draws.choice(("kk", "kn"))
    match draws.choice(("small", "heads", "experts")):
        case "small":
            size = draws.choice((16, 24, 32, 48, 64, 96, 128, 256))
            m, n, k = (draws.choice((size, size, size, 2 * size)) for _ in "mnk")
            return Product(m, n, k, order, log_uniform(draws, 2**20, 2**24) // (m * n))
        case "heads":
            length = log_uniform(draws, 128, 1024, 8)
            dim = draws.choice((64, 128))
            n, k = (length, dim) if order == "kk" else (dim, length)
            return Product(length, n, k, order, draws.choice((32, 48, 96, 128, 256)))
    n, k = draws.sample(draws.choice(EXPERTS), 2)
    count = draws.choice((8, 16, 32, 64))
    return Product(log_uniform(draws, 8, 16384 // count), n, k, order, count)


def square(draws):
    size = log_uniform(draws, 3072, 12288, 1024)
    steps = draws.choice(((0,), (-512, -256, -128, 0, 128, 256, 512)))
    return Product(*(size + draws.choice(steps) for _ in "mnk"), draws.choice(("kk", "kn")))


def double(draws):
    sizes = (log_uniform(draws, 1024, 5120, 64) for _ in "mnk")
    return Product(*sizes, draws.choice(("kk", "kn")), dtype=torch.float64)


def convolution(draws):
    side, channels = draws.choice(((56, 64), (28, 128), (14, 256), (8, 512), (64, 128), (32, 320)))
    stride = draws.choice((1, 1, 2))
    return Convolution(log_uniform(draws, 4, 256), side, channels, stride * channels, 3, stride)


def drawn(kind, count, seed, most_operations=math.inf, most_elements=math.inf):
    """Return `count` different products from one of the functions above."""
    draws = random.Random(f"{kind.__name__} {seed}")
    products = {}
    while len(products) < count:
        product = kind(draws)
        if product.operations <= most_operations and product.elements <= most_elements:
            products[product] = None
    return list(products)
