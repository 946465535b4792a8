"""Arithmetic on sizes, indices and `int` arguments gives what Python gives, or is refused."""

import functools
import math
import operator
import re
from pathlib import Path

import numpy as np
import pytest

import cute_py as cute
from cute_py.dsl import exact_integers
from tests.devices import on_each_device, run

FORMULAS = [
    lambda n: n * n,
    lambda n: n * (n + 1) // 2,
    lambda n: n**3 % 1000,
    lambda n: n * n * n // n,
    lambda n: (n << 20) >> 19,
    lambda n: -n * 100_000,
    lambda n: n * 65_536 > 0,
    lambda n: max(n * n, 5) - min(n * 70_000, 7),
    lambda n: abs(3 - n * n),
    lambda n: (n * 1_103_515_245 + 12_345) % 1_000_003,
    lambda n: sum(n * 20_000 for _ in range(4)),
    lambda n: math.prod((n, n, 3)),
    lambda n: divmod(n * n, 7)[0],
    lambda n: n * n if n > 5 else 0,
    lambda n: cute.ceil_div(n * n, 3),
    lambda n: cute.size((n, n)),
    lambda n: int(n * n / 2**20),
    lambda n: int(n * 999 * 1.0),
    lambda n: round(n * 999 / 1),
    lambda n: pow(n, 2),
    lambda n: functools.reduce(operator.mul, [n, n]),
]


@cute.kernel
def of_a_size(formula, x, out):
    out[0] = cute.jit(formula)(x.shape[0])


@cute.kernel
def of_an_argument(formula, n, out):
    out[0] = cute.jit(formula)(n)


@cute.kernel
def of_a_loop_variable(formula, n, out):
    for i in range(n - 2, n + 1):
        out[0] = cute.jit(formula)(i)


@on_each_device
@pytest.mark.parametrize("formula", FORMULAS)
def test_small_and_large_calls_in_any_order(device, formula):
    out = np.zeros(1, np.int64)
    for n in (10, 70_001, 12):
        for kernel, given in [
            (of_a_size, np.zeros(n, np.int8)),
            (of_an_argument, n),
            (of_a_loop_variable, n),
        ]:
            out[0] = -1
            run(device, kernel.launch, formula, given, out, grid=1, block=1)
            assert out[0] == formula(n), (kernel, n)


@on_each_device
def test_thread_and_block_numbers(device):
    @cute.kernel
    def cube(out):
        i = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
        out[i] = i * i * i

    for blocks in (1, 8):
        out = np.zeros(blocks * 256, np.int64)
        run(device, cube.launch, out, grid=blocks, block=256)
        assert out.tolist() == [i**3 for i in range(len(out))]


@on_each_device
def test_a_running_sum(device):
    @cute.kernel
    def total(n, out):
        result = 0
        for i in range(n):
            result += i * 1_000_000
        out[0] = result

    for n in (5, 300):
        out = np.zeros(1, np.int64)
        run(device, total.launch, n, out, grid=1, block=1)
        assert out[0] == sum(i * 1_000_000 for i in range(n))


@on_each_device
def test_variables_that_start_as_python_numbers_widen(device):
    @cute.kernel
    def totals(x, y, out):
        squares, whole, real = cute.Var(0), 0, 0.0
        for i in range(cute.size(x)):
            squares.value += (i + 50_000) ** 2
            whole += x[i]
            real += y[i]
        out[0], out[1], out[2] = squares.value, whole, real

    out = np.zeros(3)
    run(device, totals.launch, np.int64([2**40, 1]), np.array([0.1, 0.2]), out, grid=1, block=1)
    assert out.tolist() == [50_000**2 + 50_001**2, 2**40 + 1, 0.1 + 0.2]


@on_each_device
def test_a_loop_whose_last_step_passes_the_end_of_int32(device):
    @cute.kernel
    def count(stop, out):
        for _ in range(0, stop, 2**30):
            out[0] += 1

    out = np.zeros(1, np.int32)
    run(device, count.launch, 2**31 - 1, out, grid=1, block=1)
    assert out[0] == 2


def test_what_depends_on_data_is_checked_in_the_kernel():
    @cute.kernel
    def power_of_three(x):
        power = 1
        while x[0] > 0:
            power *= 3
            x[0] -= 1
        x[1] = power

    x = np.int64([19, 0])
    power_of_three.launch(x, grid=1, block=1)
    assert x[1] == 3**19
    with pytest.raises(
        cute.SimulationError, match=r"1162261467 \* 3 overflows int32.*\n.*power \*= 3"
    ):
        power_of_three.launch(np.int64([20, 0]), grid=1, block=1)


def test_beyond_64_bits_is_refused():
    with pytest.raises(cute.SimulationError, match="overflows int64"):
        of_an_argument.launch(lambda n: n * n * n * n, 70_001, np.zeros(1), grid=1, block=1)


@on_each_device
def test_typed_integers_wrap(device):
    formulas = {
        lambda n: cute.int32(n) * n: np.int64(70_001**2).astype(np.int32),
        lambda n: cute.uint32(n) * 2_654_435_761: 70_001 * 2_654_435_761 % 2**32,
        lambda n: (n * n * n * n * n) & 0xFFFF: 70_001**5 & 0xFFFF,
    }
    for formula, expected in formulas.items():
        out = np.zeros(1, np.int64)
        run(device, of_an_argument.launch, formula, 70_001, out, grid=1, block=1)
        assert out[0] == expected


def test_a_product_worked_out_on_the_host_arrives_whole():
    @cute.jit
    def launch(x, out):
        of_an_argument.launch(lambda n: n + 1, x.shape[0] ** 2 << 3, out, grid=1, block=1)

    for n in (3, 50_000):
        out = np.zeros(1, np.int64)
        launch(np.zeros(n, np.int8), out)
        assert out[0] == (n**2 << 3) + 1


def test_ordinary_indices_stay_narrow_and_unchecked():
    @cute.kernel
    def add_rows(x, y, rows, columns):
        first = cute.block_idx().x * cute.block_dim().x + cute.thread_idx().x
        for i in range(first, rows * columns, cute.grid_dim().x * cute.block_dim().x):
            y[i // columns * columns + i % columns] += x[i % columns]

    x = cute.Tensor(4096 * 4096, "f32", dynamic=True)
    cuda = cute.compile(add_rows.launch(x, x, 4096, 4096, grid=1024, block=256)).asm["cuda"]
    assert not re.search(r"long long|assert|trap", cuda)


def test_the_modules_that_forward_a_users_arithmetic_exist():
    """They are known by path, and after a move their arithmetic would wrap without a word."""
    package = Path(cute.__file__).parent
    for path in exact_integers.FORWARDING_MODULES:
        assert (package / path).is_dir() or (package / f"{path}.py").is_file()
