"""With `batch_invariant`, a row has the same bits whatever other rows come with it."""

import numpy as np
import pytest

import cute_py as cute
from tests.devices import on_each_device, run
from tests.ops.gemm.products import assert_right, on_each_path, operand

COUNTS = {"cpu": (1, 5, 70, 200), "cuda": (1, 2, 33, 130, 700, 2500)}


def with_statistics(x):
    return x, cute.RowReduction(x * x)


def results(device, a, b, **options):
    def call(a, b):
        returned = cute.matmul(a, b, batch_invariant=True, **options)
        arrays = returned if isinstance(returned, tuple) else [returned]
        return [cute.to_host(x).numpy() for x in arrays]

    return run(device, call, a, b)


@on_each_device
@on_each_path
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bf16", {"out_dtype": "f32"}),
        ("f16", {"epilogue": with_statistics}),
        pytest.param("e4m3", {"out_dtype": "f32"}, marks=pytest.mark.slow),
        pytest.param("f32", {}, marks=pytest.mark.slow),
        pytest.param("f64", {}, marks=pytest.mark.slow),
    ],
)
def test_rows_alone_among_others_and_in_a_batch(device, arch, dtype, options):
    """K is long and N short, where few rows would otherwise split K."""
    *counts, most = COUNTS[device]
    a, b = operand((most, 1040), dtype), operand((1040, 136), dtype, "columns")
    with cute.target(arch):
        whole = results(device, a, b, **options)
        assert_right(whole[0], a, b)
        for count in counts:
            rows = slice(most - 3 - count, most - 3)
            for found, expected in zip(results(device, a[rows], b, **options), whole, strict=True):
                assert found.tobytes() == expected[rows].tobytes(), count
        batch = a[:6].reshape(3, 2, -1)
        for found, expected in zip(results(device, batch, b, **options), whole, strict=True):
            assert found.tobytes() == expected[:6].tobytes()


@on_each_path
def test_without_it_few_rows_are_summed_in_another_order(arch):
    """So the test above can fail."""
    a, b = operand((200, 4096), "bf16"), operand((4096, 136), "bf16", "columns")
    with cute.target(arch):
        alone = cute.matmul(a[:1], b, out_dtype="f32")
        assert (alone != results("cpu", a[:1], b, out_dtype="f32")[0]).any()


@on_each_device
def test_many_small_matrices_and_one_of_them(device):
    a, b = operand((300, 16, 48), "f16"), operand((300, 48, 16), "f16")
    many, one = (results(device, a[:n], b[:n], out_dtype="f32")[0] for n in (300, 1))
    np.testing.assert_array_equal(many[:1], one)


@on_each_device
def test_through_autograd(device):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, weight, upstream = torch.randn(3, 520, 520, device=device)
    bits = []
    for count in (1, COUNTS[device][3]):
        rows = x[:count].clone().requires_grad_()
        y = cute.matmul(rows, weight, tf32=True, batch_invariant=True)
        (gradient,) = torch.autograd.grad(y, rows, upstream[:count])
        bits.append(torch.cat([y[0], gradient[0]]))
    assert torch.equal(*bits)
