"""Scalars give the same answers folded while tracing, simulated and on a GPU."""

import itertools
import operator

import numpy as np
import pytest

import cute_py as cute
from cute_py.dsl import as_expr, typed
from tests.devices import on_each_device, run

folded_or_not = pytest.mark.parametrize("folded", [False, True], ids=["run_time", "folded"])


@cute.kernel
def evaluate_kernel(function, dtype, constants, inputs, out):
    if constants:
        out[0] = function(*(typed(as_expr(x, dtype)) for x in constants))
    else:
        out[0] = function(inputs[0], inputs[1])


def evaluate(function, dtype, a, b=0, device="cpu", folded=False, result=np.float64):
    """Return `function` of two numbers of type `dtype`, which are constants if `folded`."""
    inputs, out = np.array([a, b], dtype.numpy), np.zeros(1, result)
    constants = (a, b) if folded else None
    run(device, evaluate_kernel.launch, function, dtype, constants, inputs, out, grid=1, block=1)
    return out.item()


def converted(dtype):
    return lambda x, _: cute.float64(dtype(x))


CASES = [
    (operator.floordiv, cute.int32, -7, 2, -4),
    (operator.mod, cute.int32, -7, 2, 1),
    (operator.floordiv, cute.int32, 7, -2, -4),
    (operator.mod, cute.int32, 7, -2, -1),
    (cute.ceil_div, cute.int32, -7, 2, -3),
    (lambda x, _: cute.ceil_div(x, 2), cute.int32, -7, 0, -3),
    (operator.mod, cute.float32, -7.5, 2, 0.5),
    (operator.floordiv, cute.float32, -7.5, 2, -4),
    (operator.truediv, cute.int32, -7, 2, -3.5),
    (lambda x, y: divmod(x, y)[1] + divmod(9, y)[0], cute.int32, -7, 2, 5),
    (lambda x, y: x**5 + y**2 + x**1, cute.int32, -3, 4, -230),
    (operator.rshift, cute.int32, -8, 1, -4),
    (operator.lshift, cute.int32, 1, 32, 0),
    (operator.rshift, cute.int32, -8, 40, -1),
    (converted(cute.int32), cute.uint8, 250, 0, 250),
    (lambda x, _: x > 3, cute.uint8, 250, 0, 1),
    (lambda x, _: x > -1, cute.uint32, 250, 0, 1),
    (lambda x, _: x & -4, cute.uint32, 251, 0, 248),
    (operator.add, cute.uint8, 250, 10, 4),
    (lambda x, _: x + 1000, cute.int8, 100, 0, 1100),
    (converted(cute.int32), cute.bool_, True, False, 1),
    (operator.add, cute.bool_, True, True, 2),
    (converted(cute.int32), cute.float32, -2.75, 0, -2),
    (converted(cute.int32), cute.float32, 1e20, 0, 2**31 - 1),
    (converted(cute.bool_), cute.float32, 0.25, 0, 1),
    (operator.add, cute.bfloat16, 1.5, 2.25, 3.75),
    (converted(cute.bfloat16), cute.int32, 257, 0, 256),
    (converted(cute.bfloat16), cute.int32, 259, 0, 260),
    (converted(cute.float8_e4m3), cute.float32, 17, 0, 16),
    (converted(cute.float8_e4m3), cute.float32, 19, 0, 20),
    (converted(cute.float8_e4m3), cute.float32, 500, 0, 448),
    (lambda x, y: x * x - y, cute.float32, 1 + 2**-12, 1 + 2**-11, 0),
    (lambda x, y: cute.math.fma(x, x, -y), cute.float32, 1 + 2**-12, 1 + 2**-11, 2**-24),
    (lambda x, y: x**-2 + y**1.5 + y**-0.5 > 8.74, cute.int32, 2, 4, 1),
    (lambda x, y: (cute.uint32(1) << x) + (cute.uint32(8) >> y), cute.int64, 31, 2**32, 2**31),
    (lambda x, _: x == 0.1, cute.float16, 0.1, 0, 1),
    (lambda x, _: x < 500, cute.float8_e4m3, 448, 0, 1),
    (lambda x, _: x + (2**60 + 2**36 + 1), cute.float32, 0, 0, 2**60 + 2**37),
    (lambda x, y: np.int32(7) - x + (np.int32(1) < y), cute.int32, 2, 3, 6),
]


@on_each_device
@folded_or_not
@pytest.mark.parametrize(("function", "dtype", "a", "b", "expected"), CASES)
def test_known_answers(device, folded, function, dtype, a, b, expected):
    assert evaluate(function, dtype, a, b, device, folded) == expected


@on_each_device
def test_a_literal_beside_a_float64_keeps_its_bits(device):
    @cute.kernel
    def kernel(x, out):
        one, total = x[0], x[0]
        if one > 0:
            total = 0.1
        out[0], out[1], out[2], out[3] = one * 0.1, min(one, 0.1), total, 0.1
        out[4], out[5] = 0.1 if one > 0 else one, cute.math.where(one > 0, 0.1, one)
        out[6], out[7] = cute.math.fma(one, 0.1, 0), cute.Var(0.1, cute.float64).value

    out = np.zeros(8)
    run(device, kernel.launch, np.ones(1), out, grid=1, block=1)
    assert out.tolist() == [0.1] * 8


@on_each_device
@pytest.mark.parametrize("divisor", [1, 2, 3, 8, -1, -4, -5])
def test_division_rounds_down(device, divisor):
    @cute.kernel
    def kernel(out, static, dynamic):
        thread = cute.thread_idx().x
        pairs = itertools.product((thread, thread - 16), (*static, dynamic))
        for column, (x, y) in enumerate(pairs):
            out[thread, column, 0], out[thread, column, 1] = divmod(x, y)

    out = np.zeros((32, 4, 2), np.int32)
    run(device, kernel.launch, out, (divisor,), divisor, grid=1, block=32)
    expected = [[divmod(x, divisor) for x in (i, i, i - 16, i - 16)] for i in range(32)]
    np.testing.assert_array_equal(out, expected)


@on_each_device
@folded_or_not
def test_the_largest_unsigned_constant(device, folded):
    def function(x, _):
        return cute.int64((x ^ cute.uint64(2**64 - 1)) >> 60)

    assert evaluate(function, cute.uint64, 2**63, 0, device, folded) == 7


@on_each_device
def test_an_argument_beyond_32_bits_keeps_its_value(device):
    @cute.kernel
    def kernel(out, x):
        out[0] = x

    out = np.zeros(1, np.int64)
    for value in (5, 2**31, -(2**31), -(2**40), 5):
        run(device, kernel.launch, out, value, grid=1, block=1)
        assert out[0] == value


def test_a_constant_that_does_not_fit_is_refused():
    with pytest.raises(cute.CuteError, match="2147483648 does not fit int32"):
        evaluate(lambda x, _: x + cute.int32(2**31), cute.int32, 0)


@on_each_device
def test_a_bool_tensor_has_a_byte_for_each_element(device):
    @cute.kernel
    def kernel(flags):
        flags[cute.thread_idx().x] = cute.thread_idx().x % 3 == 0

    memory = np.full(8, 7, np.uint8)
    run(device, kernel.launch, memory.view(np.bool_), grid=1, block=5)
    assert memory.tolist() == [1, 0, 0, 1, 0, 7, 7, 7]


@on_each_device
def test_offsets_are_as_wide_as_the_tensor_needs(device, tmp_path):
    @cute.kernel
    def kernel(matrix, row, out):
        out[0] = matrix.layout(row, 0)
        out[1] = matrix[row, 1]
        cute.local_tile(matrix, (4, 4), (row // 4, 1))[3, cute.thread_idx().x] = 5

    def zeros(shape, dtype):
        if device == "cuda":
            import torch

            return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
        # The file is sparse, so it takes no room.
        return np.asarray(np.memmap(tmp_path / str(shape), dtype, "w+", shape=shape))

    out = zeros((2,), "int64")
    for extent, offset in [(16, 240), (50_000, 2_499_950_000)]:
        matrix = zeros((extent, extent), "int8")
        matrix[-1, 1] = 9
        kernel.launch(matrix, extent - 1, out, grid=1, block=1)
        assert out.tolist() == [offset, 9]
        assert matrix[-1, :6].tolist() == [0, 9, 0, 0, 5, 0]


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x, _: x // 0, cute.int32, "divides by zero"),
        (lambda x, _: x & 1, cute.float32, "bitwise operators take integers"),
        (lambda x, _: x ** np.int32(-1), cute.int32, "negative power"),
        (lambda x, _: x + 300, cute.uint8, "300 does not fit uint8"),
        (lambda x, y: x + cute.uint32(y), cute.int32, "uint32"),
        (lambda x, _: cute.assume(x, divisible_by=0), cute.int32, "positive Python int"),
        (lambda x, _: cute.static(x), cute.int32, "only known when the kernel runs"),
    ],
)
def test_refusals_name_the_line(function, dtype, message):
    with pytest.raises(cute.TraceError, match=message) as caught:
        evaluate(function, dtype, 1, 1)
    assert "lambda x" in caught.value.line.text


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (operator.floordiv, "divides by zero"),
        (lambda x, y: x ** (y - 1), "negative power"),
        (lambda x, _: cute.assume(x, divisible_by=4), "6 is assumed to be divisible by 4"),
        (lambda x, _: cute.assume(x, at_least=7), "6 is assumed to be at least 7"),
    ],
)
def test_the_simulator_checks_what_the_tracer_cannot(function, message):
    with pytest.raises(cute.SimulationError, match=message):
        evaluate(function, cute.int32, 6, 0)
