"""Simplified expressions have the values that NumPy gives, and their facts hold."""

from random import Random

import numpy as np
import pytest

from cute_py.ir import TRUE, Const, Facts, Parameter, build
from cute_py.tensor import bool_, int32
from tests.ir.random_expressions import INTEGERS, SAMPLES, Trees, evaluate


def check(seed, dtype):
    trees = Trees(Random(seed))
    trees.tree(dtype, 4)
    for expr, values in trees.nodes:
        actual = np.broadcast_to(evaluate(expr, trees.inputs), SAMPLES)
        assert actual.dtype == values.dtype
        expected = values[trees.valid].tolist()
        assert actual[trees.valid].tolist() == expected, f"seed {seed}"
        low, high, divisor = expr.facts
        for value in expected:
            assert low <= value <= high, f"seed {seed}"
            assert value % divisor == 0 if divisor else value == 0, f"seed {seed}"
    return trees.valid.mean()


@pytest.mark.parametrize("dtype", [*INTEGERS, bool_], ids=str)
@pytest.mark.parametrize("seeds", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_random_trees_keep_their_values_and_their_facts(dtype, seeds):
    compared = [check(seed, dtype) for seed in range(seeds)]
    assert np.mean(compared) > 0.5


def test_a_tile_index_splits_without_dividing():
    tile, lane = Parameter("tile", int32, Facts(0)), Parameter("lane", int32, Facts(0, 31))
    size = Const(32, int32)
    index = build("add", build("mul", tile, size), lane)
    assert build("floordiv", index, size) is tile
    assert build("mod", index, size) is lane
    assert build("lt", lane, size) is TRUE
