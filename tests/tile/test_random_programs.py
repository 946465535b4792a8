"""Random tile programs give NumPy's results, and the simulator finds no race in them."""

import operator
import runpy

import numpy as np
import pytest

import cute_py as cute
from tests.tile import oracle
from tests.tile.harness import Target
from tests.tile.random_programs import STEPS, Writer, inputs

pytestmark = pytest.mark.filterwarnings("ignore:.*never used")  # only the last tiles are stored

# Accumulators are a matter of course in a kernel, but the oracle has to be told of them.
IN_NUMPY = {**oracle.NAMES, "addend": operator.matmul}
IN_KERNEL = {
    "cute": cute,
    "tile": cute.tile,
    "maximum": cute.math.maximum,
    "accumulate": lambda old, new, addend: new,
    "finished": lambda accumulator: accumulator,
    "addend": lambda *factors: None,
}


def check(seed, device, folder):
    writer, path = Writer(seed), folder / f"program_{seed}.py"
    path.write_text(source := writer.source())
    *sources, found = inputs(seed)
    expected = found.astype(float)
    for block in range(writer.options["grid"]):
        runpy.run_path(path, IN_NUMPY)["program"](*sources, expected, STEPS, lambda b=block: b)
    kernel = cute.tile.kernel(runpy.run_path(path, IN_KERNEL)["program"])
    arguments = *sources, found, STEPS, lambda: cute.block_idx().x
    Target(device, writer.arch).launch(kernel, *arguments, **writer.options)
    is_known = ~np.isnan(expected)
    np.testing.assert_array_equal(
        found * is_known, np.nan_to_num(expected), f"{writer.options}\n{source}"
    )


@pytest.mark.parametrize("seed", range(30))
def test_in_the_simulator(seed, tmp_path):
    check(seed, "cpu", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 500))
def test_many_in_the_simulator(seed, tmp_path):
    check(seed, "cpu", tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(200))
def test_on_a_gpu(seed, tmp_path):
    check(seed, "cuda", tmp_path)
