"""Random products match float64, repeat bit for bit, and leave guard bytes untouched."""

import random

import numpy as np
import pytest

import cute_py as cute
from tests.ops.gemm.epilogues import CASES, check_epilogue
from tests.ops.gemm.kernels import KERNELS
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


def check_random_epilogue(device, seed, largest):
    """Half the calls are `matmul`'s, and the others force a kernel that small sizes would miss."""
    draw = random.Random(seed)
    kernel = draw.choice(list(KERNELS) if seed % 2 else ["matmul", "matmul", "matmul, sm_80"])
    dtype = draw.choice(["bf16", "f16", "e4m3", "f32", "f64"][: 2 if seed % 2 else 5])
    forms = draw.choices(FORMS, (5, 3, 1, 1, 1), k=4)
    remainders = [draw.choice((0, 0, 8, draw.randrange(16))) for _ in "mnk"]
    m, n, k = (16 * int((largest / 16) ** draw.random()) - x for x in remainders)
    batches = draw.choice([((), ())] * 3 + [((2,), (2,)), ((3,), ()), ((2, 1), (2,))])
    a = operand((*batches[0], m, k), dtype, forms[0], 1)
    b = operand((*batches[1], k, n + n % 2), dtype, forms[1], 2)
    case = CASES[draw.choice(list(CASES))]
    check_epilogue(device, KERNELS[kernel], case, a, b, forms[2:], repeats=2)


@pytest.mark.parametrize(
    "seed", [x if x < 12 else pytest.param(x, marks=pytest.mark.slow) for x in range(120)]
)
def test_epilogues_in_the_simulator(seed):
    check_random_epilogue("cpu", seed, 300)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(80))
def test_epilogues_on_the_gpu(seed):
    check_random_epilogue("cuda", seed, 1500)


@pytest.mark.parametrize("own_a", [(), (2, 1), (3,), (2, 3)])
@pytest.mark.parametrize("own_bias", [(1, 8), (5, 1), (3, 5, 8), (2, 3, 5, 8)])
def test_batches_that_share_b_and_some_of_a(own_a, own_bias):
    """Where all else allows, they run as one tall product."""
    own = np.random.default_rng(0).integers(-3, 4, (*own_a, 5, 8)).astype(np.float16)
    a = np.broadcast_to(own, (2, 3, 5, 8))
    check("cpu", cute.matmul, a, operand((8, 8), "f16"), bias=operand(own_bias, "f32"))
