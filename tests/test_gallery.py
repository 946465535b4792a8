"""Each kernel of the gallery is right, clean in the simulator, and no longer than its twin."""

import ast
import importlib
import io
import pathlib
import re
import tokenize

import pytest

import cute_py as cute
from benchmarks.gallery.configs import CONFIGS

pytest.importorskip("torch")
from benchmarks.gallery.cases import CASES

ROOT = pathlib.Path(__file__).parents[1]


def check(name, shape, device, config):
    case = CASES[name]
    inputs = case.inputs(shape, device)
    run = importlib.import_module(f"examples.gallery.{name}").run
    case.check(run(*inputs, **config), case.reference(*inputs))


def test_each_kernel_has_a_case_and_a_twin():
    for folder in ("examples/gallery", "benchmarks/peers/twins"):
        files = {path.stem for path in (ROOT / folder).glob("*.py")} - {"__init__", "common"}
        assert files == set(CASES) == set(CONFIGS)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_defaults_on_sm_80(name, device):
    with cute.target("sm_89" if name == "scaled_fp8" else "sm_80"):
        check(name, CASES[name].small, device, {})


@pytest.mark.filterwarnings("ignore:.*(spills|had its wgmma changed)")
@pytest.mark.parametrize(
    ("name", "number"),
    [
        pytest.param(name, number, marks=[pytest.mark.slow] * (number > 0))
        for name, configs in CONFIGS.items()
        for number in range(len(configs))
    ],
)
def test_each_configuration_on_hopper(name, number):
    with cute.target("sm_90a"):
        check(name, CASES[name].small, "cpu", CONFIGS[name][number])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_defaults_on_a_gpu(name):
    check(name, CASES[name].small, "cuda", {})


def tokens_of_code(path):
    """Count tokens, which unlike lines do not depend on the formatter, in functions' bodies."""
    count = 0
    for function in ast.parse(path.read_text()).body:
        if isinstance(function, ast.FunctionDef):
            if ast.get_docstring(function):
                del function.body[0]
            count += len(
                list(tokenize.generate_tokens(io.StringIO(ast.unparse(function)).readline))
            )
    return count


@pytest.mark.parametrize("name", CASES)
def test_it_is_no_longer_than_its_twin_and_pins_no_layout(name):
    ours, twin = (ROOT / x / f"{name}.py" for x in ("examples/gallery", "benchmarks/peers/twins"))
    assert tokens_of_code(ours) <= tokens_of_code(twin)
    assert len(ours.read_text().splitlines()) <= len(twin.read_text().splitlines())
    assert not re.search(r"layout=|to_layout|to_shared|\.tensor\b|warps=", ours.read_text())
