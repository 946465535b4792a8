"""Products of random extents, types and majors are exact, with any block and launch options."""

import random

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.tile.harness import Target, integers

EXTENTS = (8, 12, 16, 24, 36, 40, 48, 64, 64, 80, 96, 128, 128, 160, 192)
DEPTHS = (16, 32, 48, 64, 96, 128, 160, 256)
DTYPES = ("f16", "f16", "bf16", "i8", "e4m3", "e4m3", "tf32", "f64")
STAGE_BYTES = 40 << 10  # of which three fit on any target, beside the result


def check(seed, device):
    pick = random.Random(seed).choice
    dtype = cute.as_dtype(pick(DTYPES))
    m, n = pick(EXTENTS), pick(EXTENTS)
    k = pick([x for x in DEPTHS if dtype.bytes_of((m + n) * x) <= STAGE_BYTES] or DEPTHS[:1])
    steps = pick((1, 2, 3))
    signs = pick((1, 1, 1, -1)), pick((1, 1, 1, -1))  # a negated operand comes from registers

    def matrix(rows, columns, seed):
        stored = "f32" if dtype is cute.tfloat32 else dtype
        if pick((False, True)):
            return integers((columns, rows), stored, seed).T
        return integers((rows, columns), stored, seed)

    def product(a, b, step):
        row = cute.block_idx().x
        tiles = tile.load(a, (m, k), (row, step)), tile.load(b, (k, n), (step, 0))
        left, right = (x if sign > 0 else -x for x, sign in zip(tiles, signs, strict=True))
        return left.to(dtype) @ right.to(dtype)

    @tile.kernel
    def gemm(a, b, c):
        acc = 0
        for step in range(cute.ceil_div(a.shape[1], k) if steps > 1 else 1):
            acc += product(a, b, step)
        tile.store(c, acc, (cute.block_idx().x, 0))

    depth = steps * k - pick((0, 0, 8))
    a, b = matrix(2 * m - pick((0, 3, 4)), depth, 0), matrix(depth, n - pick((0, 0, 4)), 1)
    c = integers((len(a), b.shape[1]), pick(("f32", "f64")))
    options = {
        "block": pick((None, None, 128, 256, 512)),
        "stages": pick((None, 2, 3)),
        "persistent": pick((False, True)),
    }
    Target(device, pick(("sm_80", None, None))).launch(gemm, a, b, c, grid=2, **options)
    np.testing.assert_array_equal(c, np.prod(signs) * a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("seed", range(20))
def test_in_the_simulator(seed):
    check(seed, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 400))
def test_many_in_the_simulator(seed):
    check(seed, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(150))
def test_on_a_gpu(seed):
    check(seed, "cuda")
