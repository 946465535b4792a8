"""Kernels from notebooks, closures, decorators, edited files and no source at all."""

import functools
import runpy

import numpy as np
import pytest

import cute_py as cute
from tests.dsl.tracing import python, traced

FACTORY = """
import cute_py as cute

def make(step):
    @cute.jit
    def branching(x):
        if x > 0:
            x += step
        return x

    @cute.jit
    def straight(x):
        return x + step

    return branching, straight
"""


def test_closures_of_one_function_differ():
    def make(step):
        return cute.jit(lambda x: x + step), cute.jit(adder(step))

    def adder(step):
        def add(x):
            return x + step if x else 0

        return add

    assert [traced(f, [1]) for step in (1, 2) for f in make(step)] == [[2], [2], [3], [3]]


def test_a_kernel_under_other_decorators():
    def scaled(factor):
        def decorate(function):
            @functools.wraps(function)
            def wrapper(*args):
                return factor() * function(*args)

            return wrapper

        return decorate

    @cute.jit
    @scaled(lambda: 2)
    @scaled(lambda: 5)
    def magnitude(x):
        if x < 0:
            return -x
        return x

    def passed_on(function):
        return functools.wraps(function)(lambda *args: function(*args))

    @cute.kernel
    @passed_on
    def kernel(x):
        if x[0] < 0:
            x[0] = magnitude(x[0])

    x = np.array([-3])
    kernel.launch(x, grid=1, block=1)
    assert x[0] == 30


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("+", "-") + "\n",
        lambda text: "\n\n\n" + text,
        lambda text: text.replace("(x):", "(x:"),
        lambda text: "",
    ],
)
def test_an_edited_file_never_changes_a_loaded_function(edit, tmp_path):
    path = tmp_path / "factory.py"
    path.write_text(FACTORY)
    make = runpy.run_path(str(path))["make"]
    before, _ = make(10)
    path.write_text(edit(FACTORY))
    assert traced(before, [0, 1]) == [0, 11]
    branching, straight = make(20)
    assert traced(straight, [1]) == [21]
    assert traced(branching, [0, 1]) == [0, 21]


def test_a_file_that_was_edited_before_it_was_read_is_not_trusted(tmp_path):
    path = tmp_path / "factory.py"
    path.write_text(FACTORY)
    make = runpy.run_path(str(path))["make"]
    path.write_text(FACTORY.replace("+", "-"))
    branching, straight = make(20)
    assert traced(straight, [1]) == [21]
    with pytest.raises(cute.TraceError, match="edited since it was loaded"):
        traced(branching)


def test_without_source_only_straight_line_code_runs():
    names = {}
    exec(FACTORY + "def loops(n):\n for _ in cute.range(3): n += 1", names)
    branching, straight = names["make"](1)
    assert traced(straight, [4]) == [5]
    with pytest.raises(cute.TraceError, match="in a file or a notebook"):
        traced(branching)
    with pytest.raises(cute.TraceError, match="source is at hand"):
        traced(cute.jit(names["loops"]))


def test_a_plain_helper_is_told_of_the_decorator():
    def helper(x):
        return 1 if x else 2

    with pytest.raises(cute.TraceError, match=r"`helper` must be a `def` with @cute\.jit"):
        traced(cute.jit(lambda x: helper(x)))


NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell

HELPER = "@cute.jit\\ndef helper(x):\\n    if x > 0:\\n        return x + {}\\n    return 0"
KERNEL = "@cute.kernel\\ndef kernel(x):\\n    for i in cute.range(2):\\n        x[i] = helper(i)"
LAUNCH = "x = np.zeros(2, int); kernel.launch(x, grid=1, block=1); print(*x)"
cells = ["import numpy as np, cute_py as cute", HELPER.format(1), KERNEL, LAUNCH]
cells += [HELPER.format(2), LAUNCH, KERNEL.replace("helper(i)", "-helper(i)"), LAUNCH]
cells += ["import cute_py as cute\\n" + KERNEL + "\\n" + LAUNCH]
shell = InteractiveShell.instance()
for cell in cells:
    shell.run_cell(cell).raise_error()
"""


def test_cells_of_a_notebook_can_be_run_again(tmp_path):
    pytest.importorskip("IPython")
    result = python("-c", NOTEBOOK, IPYTHONDIR=str(tmp_path))
    assert result.stdout.splitlines() == ["0 2", "0 3", "0 -3", "0 3"], result.stderr
