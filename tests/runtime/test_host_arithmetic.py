"""A host function gives what the same code gives as plain Python."""

import logging
import math

import numpy as np
import pytest

import cute_py as cute

LARGE = 2**24 + 1  # the first integer that float32 lacks


@pytest.mark.parametrize(
    "formula",
    [
        lambda n, x: n / 3,
        lambda n, x: n * 0.1 + x,
        lambda n, x: float(n) == n - 1,
        lambda n, x: int(n * 1.0),
        lambda n, x: math.floor((n - 2) / 256 + 1),
        lambda n, x: round(n / 2),
        lambda n, x: round(x, 3),
        lambda n, x: n**-0.5,
        lambda n, x: x**3,
        lambda n, x: 1 / math.sqrt(n),
        lambda n, x: x // 0.001,
        lambda n, x: x % 0.03,
        lambda n, x: min(x, 1 / n),
        lambda n, x: x > 0.1,
        lambda n, x: x * 1e300,
        lambda n, x: cute.math.sqrt(x + n),
        lambda n, x: n**3 // 7,
        lambda n, x: (n << 50) >> 48,
        lambda n, x: ~(n * n),
        lambda n, x: n * n > 2**31,
        lambda n, x: 2 ** (6 - n % 9),
        lambda n, x: 1 << (n - 1).bit_length(),
        lambda n, x: (n - 5).bit_length() + (-n).bit_count(),
        lambda n, x: (x * 10).is_integer(),
        lambda n, x: x if isinstance(x, int | float) else 1.0,
        lambda n, x: (isinstance(n, int), isinstance(n, float), isinstance(n > 1, bool)),
        lambda n, x: type(n) is int,
    ],
)
def test_numbers(formula):
    function = cute.jit(formula)
    for n, x in [(5, 0.1), (LARGE, 0.1 + 1e-12), (LARGE + 2, 1 / 3)]:
        assert function(n, x) == formula(n, x)


def test_a_float_divided_by_zero_is_an_error_on_every_call():
    mean = cute.jit(lambda total, n: total / n)
    assert mean(1.0, 4) == 0.25
    with pytest.raises(cute.LaunchError, match="divides by zero"):
        mean(1.0, 0)


def test_a_division_by_zero_can_be_caught():
    @cute.jit
    def mean(total, n):
        try:
            return total / n
        except ZeroDivisionError:
            return -1.0

    assert [mean(1.0, n) for n in (4, 0, 2, 0)] == [0.25, -1, 0.5, -1]


def test_only_another_bit_length_is_traced_again():
    traces = []

    @cute.jit
    def bits(n):
        traces.append(None)
        return n.bit_length()

    assert [bits(n) for n in (4, 7, 5, 8, -8, 0, 1)] == [3, 3, 3, 4, 4, 0, 1]
    assert len(traces) == 4


@pytest.mark.parametrize(
    "text",
    [
        lambda x: f"{x.shape[0]}x{x.shape[1]:03d}",
        lambda x: f"{x.shape} {x.shape[0] / 3:.2f}",
        lambda x: str(x.shape) + repr(x.shape[1]),
        lambda x: "x".join(map(str, x.shape)),
        lambda x: "%s-%d" % x.shape,  # noqa: UP031
        lambda x: "{}{}".format(*x.shape),
    ],
)
def test_text_that_is_made_of_sizes(text):
    arrays = [np.zeros(shape) for shape in [(4, 8), (5, 8), (4, 12)]]
    table = {text(x): i for i, x in enumerate(arrays)}
    look_up = cute.jit(lambda x: table.get(text(x), -1))
    assert [look_up(x) for x in arrays] == [0, 1, 2]


def test_showing_a_size_does_not_fix_it(capsys, caplog):
    @cute.jit
    def show(x):
        print(x.shape, f"{x.shape[0]} rows")
        logging.getLogger("sizes").warning("%s", x.layout)

    for rows in (3, 5, 7):
        show(np.zeros((rows, 2)))
    assert capsys.readouterr().out.count("rows") == len(caplog.records) == 1


COMPARISONS = [
    lambda x, y: x.layout == y.layout,
    lambda x, y: x.layout != y.layout,
    lambda x, y: x.layout == cute.Layout((4, 8), (8, 1)),
    lambda x, y: cute.Layout((4, 8), (8, 1)) != y.layout,
    lambda x, y: x.layout in (cute.Layout(3), y.layout),
    lambda x, y: x.shape == y.shape,
    lambda x, y: x.shape != (4, 8),
    lambda x, y: (x.shape, x.layout.stride) == (y.shape, y.layout.stride),
    lambda x, y: list(x.shape) == list(y.shape),
    lambda x, y: x.shape in [(6, 8), y.shape],
    lambda x, y: cute.compatible(x.shape, y.shape),
    lambda x, y: cute.compatible(cute.size(x), y.shape),
    lambda x, y: x[0, :].layout == y[0, :].layout,
]


def pairs():
    arrays = [np.zeros((4, 8)), np.zeros((6, 8)), np.zeros((4, 16))[:, :8], np.zeros((8, 4))]
    return [(arrays[0].copy(), y) for y in arrays] + [(arrays[1], arrays[1].copy())]


def in_python(comparison, *arrays):
    layouts = [cute.Layout(x.shape, tuple(s // x.itemsize for s in x.strides)) for x in arrays]
    return comparison(*(cute.make_tensor(np.zeros(64), layout) for layout in layouts))


@pytest.mark.parametrize("comparison", COMPARISONS)
def test_comparisons_on_the_host(comparison):
    function = cute.jit(lambda x, y: 1 if comparison(x, y) else 0)
    for x, y in pairs():
        assert function(x, y) == in_python(comparison, x, y)


@pytest.mark.parametrize("comparison", COMPARISONS)
def test_comparisons_in_a_kernel(comparison):
    @cute.kernel
    def compare(x, y, out):
        out[0] = cute.jit(comparison)(x, y)

    out = np.zeros(1, bool)
    for x, y in pairs():
        compare.launch(x, y, out, grid=1, block=1)
        assert out[0] == in_python(comparison, x, y)


@pytest.mark.parametrize(
    "operation",
    [cute.filter, cute.filter_zeros, cute.left_inverse, cute.make_layout_like, cute.complement],
)
def test_a_stride_that_is_zero_at_run_time(operation):
    def measure(layout):
        result = operation(layout[0])
        return cute.size(result), cute.cosize(result)

    function, dense = cute.jit(lambda x: measure(x.layout)), np.zeros((4, 8))
    assert function(dense) == measure(cute.Layout((4, 8), (8, 1)))
    assert function(np.broadcast_to(dense[0], (4, 8))) == measure(cute.Layout((4, 8), (0, 1)))


def test_a_kernel_does_not_take_a_zero_stride_for_another():
    @cute.kernel
    def count_distinct(x, out):
        out[0] = cute.size(cute.filter(x.layout))

    dense, out = np.zeros((4, 8)), np.zeros(1)
    count_distinct.launch(dense, out, grid=1, block=1)
    assert out[0] == 32
    with pytest.raises(cute.SimulationError, match="not to be 0"):
        count_distinct.launch(np.broadcast_to(dense[0], (4, 8)), out, grid=1, block=1)


def test_layouts_as_keys():
    names = {cute.Layout((4, 8), (8, 1)): 1, cute.Layout((6, 8), (8, 1)): 2}
    look_up = cute.jit(lambda x: names.get(x.layout, 0))
    assert [look_up(np.zeros((rows, 8))) for rows in (4, 6, 8, 4)] == [1, 2, 0, 1]
