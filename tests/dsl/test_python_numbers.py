"""Python's floats, `round` and `in`, inside kernels."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import on_each_device, run

PRIMES = np.array([[2, 3], [5, 7]])


@cute.kernel
def apply(formula, x, factor, out):
    t = cute.thread_idx().x
    out[t] = cute.jit(formula)(x[t], factor, cute.size(x))


def applied(device, formula, x, factor=0.1, dtype=np.float64):
    out = np.zeros(len(x), dtype)
    run(device, apply.launch, formula, x, factor, out, grid=1, block=len(x))
    return out.tolist()


def halved_in_a_loop(x, factor, n):
    for _ in range(n):
        factor *= 0.7
    return x * factor


def counted_up_to_one(x, factor, n):
    time, steps = 0.0, 0
    while time < 1:
        time, steps = time + factor, steps + 1
    return steps


def chosen_in_a_branch(x, factor, n):
    step = 0.3
    if x > 1:
        step = factor
    return x + step


@on_each_device
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, factor, n: factor,
        lambda x, factor, n: x + (1 - factor),
        lambda x, factor, n: x * (factor * factor / 3),
        lambda x, factor, n: x * (1 / n),
        lambda x, factor, n: x * float(n * 5_592_407),
        lambda x, factor, n: x * (0.1 if x > 1 else factor / 7),
        lambda x, factor, n: x * cute.math.sqrt(factor),
        lambda x, factor, n: max(x, factor),
        lambda x, factor, n: x == factor,
        lambda x, factor, n: factor < factor + 1e-12,
        counted_up_to_one,
        halved_in_a_loop,
        chosen_in_a_branch,
    ],
)
def test_floats_beside_float64_keep_all_their_bits(device, formula):
    x = np.array([0.1, 1 / 3, 2.0])
    assert applied(device, formula, x) == [formula(value, 0.1, 3) for value in x.tolist()]


def test_a_var_keeps_all_the_bits():
    assert applied("cpu", lambda x, factor, _: x * cute.Var(factor).value, np.ones(1)) == [0.1]


def test_a_host_function_passes_on_all_the_bits():
    @cute.jit
    def launch(x, factor, out):
        apply.launch(lambda x, y, _: x * y, x, factor / cute.size(x), out, grid=1, block=3)

    out = np.zeros(3)
    launch(np.ones(3), 0.1, out)
    assert out[0] == 0.1 / 3


def test_beside_float32_a_kernel_has_no_double():
    x = cute.Tensor(3, "f32", dynamic=True)
    call = apply.launch(halved_in_a_loop, x, 0.1, x, grid=1, block=3)
    assert "double" not in cute.compile(call).asm["cuda"]


@on_each_device
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_round_is_pythons(device, dtype):
    x = np.array([0.5, 1.5, 2.5, -0.5, -3.5, 0.49, 60_000], dtype)
    found = applied(device, lambda x, *_: round(x) * 100_000, x, dtype=np.int64)
    assert found == [round(value) * 100_000 for value in x.tolist()]


@on_each_device
@pytest.mark.parametrize("digits", [0, 1, 2, 5])
def test_round_to_digits_is_pythons(device, digits):
    near_ties = np.random.default_rng(digits).integers(-9999, 9999, 200) * 5 / 10 ** (digits + 1)
    x = np.array([2.675, 0.125, 1e300, np.inf, *near_ties])
    found = applied(device, lambda x, *_: round(x, digits), x)
    assert found == [round(value, digits) for value in x.tolist()]


@on_each_device
def test_round_of_registers_and_tiles(device):
    @cute.kernel
    def in_registers(x, out):
        cute.local_tile(out, 4, 0).store(round(cute.local_tile(x, 4, 0).load(), 1))

    @tile.kernel
    def in_a_tile(x, out):
        tile.store(out, round(tile.load(x, 4)))

    x, out = np.array([0.25, 2.5, -3.46, 7.77]), np.zeros(4)
    run(device, in_registers.launch, x, out, grid=1, block=1)
    assert out.tolist() == [0.2, 2.5, -3.5, 7.8]
    run(device, in_a_tile.launch, x, out, grid=1)
    assert out.tolist() == round(cute.from_dlpack(x)).numpy().tolist() == [0, 2, -3, 8]


def test_a_run_time_number_has_the_class_that_it_stands_for():
    def classes(x, factor, n):
        assert (type(x), type(factor), type(n)) == (np.float32, float, int)
        assert isinstance(x, np.floating) and isinstance(n, int) and not isinstance(n, float)
        assert not any(map(cute.is_static, (x, factor, n)))
        return x

    assert applied("cpu", classes, np.ones(1, np.float32)) == [1]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e19])
def test_round_of_what_no_integer_holds(value):
    with pytest.raises(cute.SimulationError, match="cannot hold"):
        applied("cpu", lambda x, *_: round(x), np.array([value]))


@on_each_device
def test_in_an_array(device):
    x = np.arange(9, dtype=np.int32)
    assert applied(device, lambda x, *_: x in PRIMES, x) == [value in PRIMES for value in x]
    assert applied(device, lambda x, *_: x not in PRIMES[:0], x) == [True] * 9


@on_each_device
def test_in_a_tensor_leaves_out_its_padding(device):
    @cute.kernel
    def search(table, out):
        t = cute.thread_idx().x
        out[t] = t in cute.local_tile(table, 4, 0)

    out = np.zeros(6, bool)
    run(device, search.launch, np.int32([5, 1, 2]), out, grid=1, block=6)
    assert np.flatnonzero(out).tolist() == [1, 2, 5]


@on_each_device
def test_a_negative_index_into_a_nested_mode(device):
    layout, x = cute.Layout(((3, 4), 2), ((7, 100), 1000)), np.arange(-12, 12, dtype=np.int32)
    assert applied(device, lambda i, *_: layout(i), x) == [layout(int(i)) for i in x]
