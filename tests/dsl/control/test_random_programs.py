"""Random programs give the same answers traced as they do in plain Python."""

import runpy
import types

import numpy as np
import pytest

from tests.devices import on_each_device, run
from tests.dsl.control.random_programs import NAMES, RESULTS, TYPED, Author

THREADS = 32
PER_KERNEL = 20
TYPES = ["int32", *TYPED.values()]
IS_FLOAT = [result in ("f", "g", "pair[1][0]") for result in RESULTS]

MODULE = """
import cute_py as cute
from cute_py import Var, jit, range as loop, {types}

{programs}

@cute.kernel
def kernel(inputs, integers, floats):
    thread = cute.thread_idx().x
    row = [inputs[thread, column] for column in range(4)]
    for number, main in enumerate([{mains}]):
        for column, result in enumerate(main(*row)):
            (floats if {is_float}[column] else integers)[number, column, thread] = result
"""


def plain_results(source, seed, inputs):
    def conversion(dtype):
        return lambda x: np.array(x).astype(dtype)[()]

    names = {name: conversion(name) for name in TYPES}
    names |= {"jit": lambda f: f, "loop": range, "Var": lambda x: types.SimpleNamespace(value=x)}
    exec(source, names)
    with np.errstate(over="ignore"):
        return [[np.array(x).item() for x in names[f"main_{seed}"](*row)] for row in inputs]


def check(device, first, count, depth, folder):
    """Run `count` programs in one kernel, each on the same random inputs."""
    sources = {seed: Author(seed, depth).program() for seed in range(first, first + count)}
    path = folder / "programs.py"
    path.write_text(
        MODULE.format(
            types=", ".join(TYPES),
            programs="\n".join(sources.values()),
            mains=", ".join(f"main_{seed}" for seed in sources),
            is_float=tuple(IS_FLOAT),
        )
    )
    inputs = np.random.default_rng(first).integers(-9, 10, (THREADS, len(NAMES)), np.int32)
    integers, floats = (np.zeros((count, len(RESULTS), THREADS), x) for x in (np.int64, np.float64))
    kernel = runpy.run_path(str(path))["kernel"]
    run(device, kernel.launch, inputs, integers, floats, grid=1, block=THREADS)
    for number, (seed, source) in enumerate(sources.items()):
        for thread, expected in enumerate(plain_results(source, seed, inputs.tolist())):
            outputs = ((floats if x else integers)[number, i] for i, x in enumerate(IS_FLOAT))
            found = [output[thread].item() for output in outputs]
            assert found == expected, f"{RESULTS} for {inputs[thread]} in\n{source}"


@on_each_device
@pytest.mark.parametrize("first", range(0, 100, PER_KERNEL))
def test_a_hundred_programs(device, first, tmp_path):
    check(device, first, PER_KERNEL, 2, tmp_path)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("first", range(100, 1000, PER_KERNEL))
def test_the_rest_of_a_thousand(device, first, tmp_path):
    check(device, first, PER_KERNEL, 2, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 1300, 5))
def test_deeper_programs(first, tmp_path):
    check("cpu", first, 5, 4, tmp_path)
