"""Random products match float64, repeat bit for bit, and leave guard bytes untouched."""

import random

import pytest

import cute_py as cute
from tests.ops.gemm.products import FORMS, check, leaky, operand

RESULTS = {"f16": "f16", "bf16": "bf16", "f32": "f32", "f64": "f64", "s8": "s32", "e4m3": "bf16"}


def check_family(device, seed, count, largest):
    """Check `count` shapes that share types, forms and remainders, and so share some kernels."""
    draw = random.Random(seed)
    dtype = [*RESULTS, "bf16", "f16"][seed % 8]
    forms = draw.choices(FORMS, (4, 4, 1, 1, 1), k=3)
    remainders = [draw.choice((0, 0, 8, draw.randrange(16))) for _ in "mnk"]
    batches = draw.choice([((), ())] * 3 + [((2,), (2,)), ((3,), ()), ((2, 1), (2,))])
    is_fused = draw.random() < 0.3
    for _ in range(count):
        m, n, k = (16 * int((largest / 16) ** draw.random()) - x for x in remainders)
        a, b = (
            operand((*batches[0], m, k), dtype, forms[0], 1),
            operand((*batches[1], k, n), dtype, forms[1], 2),
        )
        options = {"bias": operand((n,), "f32"), "epilogue": leaky} if is_fused else {}
        result = "f32" if is_fused and dtype == "s8" else RESULTS[dtype]
        with cute.target("sm_80" if seed % 3 == 2 else "sm_90a"):
            check(device, cute.matmul, a, b, result, forms[2], repeats=2, **options)


@pytest.mark.parametrize(
    "seed", [x if x < 4 else pytest.param(x, marks=pytest.mark.slow) for x in range(36)]
)
def test_in_the_simulator(seed):
    check_family("cpu", seed, 1, 100)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_three_hundred_on_the_gpu(seed):
    check_family("cuda", seed, 15, 1200)
