"""Every ready kernel takes an `out` that is wider than its result, and does not round for it."""

import numpy as np
import pytest

import cute_py as cute
from tests.devices import normal, on_each_device, run
from tests.ops import test_normalization as rows
from tests.ops.gemm.products import check, on_each_path, pair
from tests.ops.test_normalization_extremes import extreme


@on_each_device
@on_each_path
@pytest.mark.parametrize(
    ("dtype", "wide"),
    [("bf16", "f32"), ("f16", "f64"), ("e4m3", "f32"), ("s8", "s64"), ("u8", "f64")],
)
def test_matmul(device, arch, dtype, wide):
    with cute.target(arch):
        check(device, cute.matmul, *pair(9, 20, 48, dtype), wide)


@pytest.mark.parametrize(
    ("dtype", "narrow"), [("f32", "f16"), ("bf16", "f16"), ("s8", "s16"), ("s8", "u64")]
)
def test_matmul_into_less_needs_the_keyword(dtype, narrow):
    with pytest.raises(cute.LaunchError, match="also pass `out_dtype="):
        check("cpu", cute.matmul, *pair(2, 2, 2, dtype), narrow)


@on_each_path
def test_integer_sums_are_widened_before_their_terms(arch):
    a, top = np.full((1, 3), 100, np.int8), 2**31 - 1
    with cute.target(arch):
        assert cute.matmul(a, a.T, np.zeros((1, 1), np.int64), bias=top) == 30_000 + top
        assert cute.matmul(a, a.T, np.zeros((1, 1), np.int64), epilogue=lambda v: v**3) == 27e12
        assert cute.matmul(a, a.T, np.zeros((1, 1)), epilogue=lambda v: v / 64) == 468.75


@on_each_device
@pytest.mark.parametrize("arch", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_integer_sums_beyond_int32(device, arch):
    a = np.full((2, 1, 33_100), 255, np.uint8)
    a[1] = 254
    expected = a.astype(int) @ a.astype(int).swapaxes(1, 2)
    with cute.target(arch):
        whole = run(device, cute.matmul, a, a.swapaxes(1, 2), np.zeros_like(expected))
        scaled = run(device, cute.matmul, a, a.swapaxes(1, 2), scale_a=0.5)
    np.testing.assert_array_equal(whole, expected)
    np.testing.assert_allclose(scaled, expected / 2, 1e-7)


def integers(*shape, seed=0):
    """Return float16 whose products have exact sums in float32, but not in float16."""
    return np.random.default_rng(seed).integers(1, 100, shape).astype(np.float16)


@on_each_device
@on_each_path
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_convolution(device, arch, order):
    x, weight = integers(1, 8, 4, 4), integers(3, 8, 2, 2, seed=1)
    out = np.zeros((1, 3, 3, 3), np.float32).transpose(order)
    with cute.target(arch):
        run(device, cute.ops.conv2d, x, weight, out=out)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (2, 2), (2, 3))
    np.testing.assert_array_equal(out, np.einsum("nchwij,fcij->nfhw", windows, weight))


@pytest.mark.parametrize(
    ("format", "arch"), [("CSR", "sm_80"), ("2:4", "sm_80"), ("2:4", "sm_90a")]
)
def test_spmm(format, arch):
    a, b = integers(5, 600) * (np.arange(600) % 2 == 0), integers(600, 16, seed=1)
    with cute.target(arch):
        out = cute.spmm(cute.SparseTensor.from_dense(a, format), b, np.zeros((5, 16), np.float32))
    np.testing.assert_array_equal(out, a.astype(float) @ b)


@on_each_device
@on_each_path
@pytest.mark.parametrize("step", [1, 2])
def test_attention(device, arch, step):
    q, v = np.zeros((1, 2, 70, 64), np.float16), integers(1, 2, 3, 64)
    memory = normal((1, 2, 71, 64 * step))
    out, beyond = memory[:, :, :70, ::step], memory[:, :, 70].copy()
    with cute.target(arch):
        run(device, cute.ops.attention, q, v, v, out=out)
    expected = np.broadcast_to(v.astype(float).mean(2, keepdims=True), out.shape)
    np.testing.assert_allclose(out, expected, 1e-6)
    np.testing.assert_array_equal(memory[:, :, 70], beyond)


@on_each_device
@rows.each_operation
@pytest.mark.parametrize(("length", "wide"), [(64, "f32"), (1024, "f64"), (131, "f32")])
def test_rows(device, name, length, wide):
    x = extreme(length, "bf16")
    result = run(device, getattr(cute.ops, name), x, out=normal(x.shape, wide))
    rows.assert_close(name, result.astype(np.float32), rows.exact(name, x))


@on_each_device
def test_gelu(device):
    x = normal(100, "f16")
    result = run(device, cute.ops.gelu, x, out=normal(100))
    np.testing.assert_allclose(result, cute.ops.gelu(x.astype(float)), 1e-6, 1e-7)


@on_each_device
def test_copies(device):
    x = normal((5, 40), "f16")
    np.testing.assert_array_equal(run(device, cute.ops.transpose, x, out=normal((40, 5))), x.T)
    layout = cute.Layout((8, 40))
    result = run(device, cute.ops.relayout, x, layout, out=normal((40, 8)))
    np.testing.assert_array_equal(result, np.pad(x.T, [(0, 0), (0, 3)]))
