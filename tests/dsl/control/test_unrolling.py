"""The limit on all that one kernel unrolls."""

import functools
import itertools

import numpy as np
import pytest

from cute_py import TraceError, jit
from tests.dsl.tracing import traced


def three_loops(x, step):
    for _ in range(100):
        for _ in range(100):
            for _ in range(100):
                x = step(x)
    return x


def a_product_of_ranges(x, step):
    for _ in itertools.product(range(1000), repeat=2):
        x = step(x)
    return x


def a_comprehension(x, step):
    return sum([step(x) for _ in range(1000) for _ in range(1000)])


def a_fold(x, step):
    return functools.reduce(lambda total, _: step(total), range(10**9), x)


def recursion(x, step, depth=40):
    return recursion(recursion(x, step, depth - 1), step, depth - 1) if depth else step(x)


@pytest.mark.parametrize(
    "function", [three_loops, a_product_of_ranges, a_comprehension, a_fold, recursion]
)
def test_any_form_of_unrolling_is_stopped(function):
    with pytest.raises(TraceError, match=r"unrolls into more than(.|\n)*cute\.range"):
        traced(lambda x: jit(function)(x, lambda y: y * 3 + 1))


def test_much_unrolling_within_the_limit():
    def count(x):
        for _ in range(50):
            for _ in range(50):
                x = (x + 1) % 10_000
        return x

    assert traced(jit(count), [7]) == [2507]


def test_python_alone_may_loop_for_long():
    assert traced(jit(lambda x: x + sum(i % 2 for i in range(200_000))), np.zeros(1)) == [100_000]
