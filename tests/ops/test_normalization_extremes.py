"""Softmax, the norms and their gradients, on finite numbers whose sums leave float32's range."""

import numpy as np
import pytest

import cute_py as cute
from cute_py.ops.normalization.heuristic import BlockTiling, RowTiling
from tests.devices import normal, on_each_device, run
from tests.ops.test_normalization import EPS, assert_close, check, exact, tiled, weights_for

each_norm = pytest.mark.parametrize("name", EPS)


def extreme(length, dtype="f32", repeats=1):
    """Return rows that overflow in different places, between ordinary ones."""
    x = normal((9, length)).astype(float).clip(-3, 3)
    x[1] *= 1e19  # the squares
    x[2] = x[2] * 1e37 + 2e38  # the sum
    x[4] = np.sign(x[4]) * 3e38  # the differences
    x[5, -1] = -1e30  # one thread's
    x[6] = 1e25  # nothing but the mean
    x[8] *= 6e18 * length**-0.25  # the sum of the squares, but none of them
    result = normal((9 * repeats, length), dtype)
    result[...] = np.tile(x, (repeats, 1))
    return result


@on_each_device
@each_norm
@pytest.mark.parametrize(
    ("length", "dtype"), [(3, "f32"), (64, "bf16"), (131, "bf16"), (2048, "bf16"), (4096, "f32")]
)
def test_norms(device, name, length, dtype):
    check(device, name, extreme(length, dtype))


@on_each_device
@each_norm
def test_norms_across_rows(device, name):
    check(device, name, np.asfortranarray(extreme(70)))


@on_each_device
@each_norm
@pytest.mark.parametrize(
    ("tiling", "length", "repeats"),
    [
        (None, 200, 1),
        (BlockTiling(2, 256, 32, cluster=2, chunks=2), 404, 1),
        (RowTiling(32, 2, cluster=2), 403, 1),
        (RowTiling(32, 1, cluster=2, is_two_pass=True), 603, 1),
        (RowTiling(16, 1, rows_per_block=2, is_two_pass=True), 200, 1),
        (RowTiling(256, 1, iterations=3), 301, 3),
        (RowTiling(128, 1, cluster=2, iterations=3), 600, 3),
    ],
)
def test_every_path_in_place(device, name, tiling, length, repeats):
    x = extreme(length, repeats=repeats * (100 if device == "cuda" else 1))
    weights = weights_for(name, length, "f32")
    expected = exact(name, x, *weights)
    run(device, tiled(name, tiling) if tiling else getattr(cute.ops, name), x, *weights, out=x)
    assert_close(name, x, expected)


@on_each_device
@each_norm
@pytest.mark.parametrize("length", [64, 67])
def test_tiny_numbers_without_eps(device, name, length):
    x = normal((3, length))
    result = run(device, getattr(cute.ops, name), x * np.float32([[2**-70], [1], [2**-110]]), eps=0)
    assert_close(name, result, exact(name, x * 1e6))


@on_each_device
@pytest.mark.parametrize("length", [64, 67])
def test_softmax(device, length):
    check(device, "softmax", extreme(length))


def exact_gradients(name, x, gradient, weight):
    """Return those of x and of the weight."""
    x, gradient = x.astype(float), gradient.astype(float)
    normalised, weighted = exact(name, x), gradient * weight
    if name == "layer_norm":
        x, weighted = (y - y.mean(1, keepdims=True) for y in (x, weighted))
    slope = (normalised * weighted).mean(1, keepdims=True)
    deviation = np.sqrt((x * x).mean(1, keepdims=True) + EPS[name])
    return (weighted - normalised * slope) / deviation, (normalised * gradient).sum(0)


def assert_rows_close(result, expected):
    scale = abs(expected).max(-1, keepdims=True)
    np.testing.assert_allclose(result / scale, expected / scale, rtol=0, atol=1e-5)


@on_each_device
@each_norm
@pytest.mark.parametrize("length", [64, 131, 2048])
def test_norms_gradients(device, name, length):
    x, gradient, weight = extreme(length), normal((9, length), seed=1), normal(length, seed=2)
    out, sums, centres = np.empty_like(x), normal((2, length)), name == "layer_norm"
    run(device, cute.ops.norm_gradient, x, gradient, weight, EPS[name], centres, out, sums)
    for_x, for_weight = exact_gradients(name, x, gradient, weight)
    assert_rows_close(out, for_x)
    assert_rows_close(sums[0], for_weight)


@on_each_device
@each_norm
@pytest.mark.parametrize(("size", "gain"), [(1e10, 1e30), (1, 1e37), (0.1, 1e36)])
def test_norms_of_large_gradients(device, name, size, gain):
    x, weight = normal((2, 1024)), np.ones(1024, np.float32)
    x, gradient, out = x * size, (x + normal(x.shape, seed=1)) * gain, np.empty_like(x)
    run(device, cute.ops.norm_gradient, x, gradient, weight, EPS[name], name == "layer_norm", out)
    assert_rows_close(out, exact_gradients(name, x, gradient, weight)[0])


@on_each_device
def test_softmax_of_a_large_gradient(device):
    y, gradient, out = np.float32([0.125, 0.875]), np.float32([3e38, -3e38]), np.empty(2, "f4")
    run(device, cute.ops.softmax_gradient, y, gradient, 0, out)
    np.testing.assert_allclose(out, y * (gradient.astype(float) - y @ gradient), 1e-6)


@pytest.mark.filterwarnings("error")
def test_the_float64_fallback_brings_no_warning_of_spills(nvrtc):
    x, gradient, out = (cute.Tensor((4096, 4096), dynamic=True) for _ in range(3))
    weight, sums = (cute.Tensor(shape, dynamic=True) for shape in [(4096,), (2, 4096)])
    compiled = cute.compile(cute.ops.norm_gradient, x, gradient, weight, 1e-5, True, out, sums)
    assert compiled.kernels[0].spill_bytes <= 16
