"""Sparse operands, and the 2:4 product with a tiling of one's choice."""

import numpy as np

import cute_py as cute
from cute_py.ops.sparse import structured
from tests.devices import normal


def pruned(m, k, dtype):
    """Return a normal matrix with up to two nonzeros, anywhere, in each four columns."""
    rng, x = np.random.default_rng(3), normal((m, k), dtype, 3)
    ranks = rng.random((m, -(-k // 4), 4)).argsort(-1).reshape(m, -1)[:, :k]
    x[(ranks >= 2) | (rng.random((m, k)) < 0.1)] = 0
    return x


def uneven(lengths, width):
    """Return the offsets of rows of these lengths, and columns in no order, which may repeat."""
    offsets = np.cumsum([0, *lengths])
    return offsets, np.random.default_rng(4).integers(width, size=offsets[-1])


def tiled_2_4(tiling):
    """Return the function (x, b, c) that sets `c` to `x @ b`. Its `.host` takes x compressed."""

    @cute.jit
    def host(values, positions, b, c):
        structured.multiply((values, positions), b, c, tiling)

    def multiply(x, b, c):
        host(*structured.compress(x), b, c)

    multiply.host = host
    return multiply
