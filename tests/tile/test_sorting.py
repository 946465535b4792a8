"""`sort`, `argsort` and `topk` give the order of NumPy's stable sort."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal
from tests.tile.harness import SIMULATOR, check, integers, on_each_target


def order_of(x, axis, descending):
    """Return the stable order, in which a NaN is the greatest."""
    ranks = np.unique(x if x.dtype.kind in "biu" else x.astype(float), return_inverse=True)[1]
    return np.argsort(-ranks if descending else ranks, axis, kind="stable").astype(np.int32)


def check_all(target, x, axis, k, **options):
    def function(t):
        sorts = (f(t, axis, flag) for flag in (False, True) for f in (tile.sort, tile.argsort))
        return *sorts, *tile.topk(t, k, axis)

    rising, falling = order_of(x, axis, False), order_of(x, axis, True)
    orders = rising, falling, falling.take(range(k), axis)
    expected = [y for order in orders for y in (np.take_along_axis(x, order, axis), order)]
    return check(target, function, tuple(expected), x, **options)


@on_each_target
@pytest.mark.parametrize(
    ("shape", "axis", "k", "block"),
    [
        ((1,), 0, 1, 32),
        ((2,), 0, 2, 128),
        ((100,), 0, 7, 128),
        ((8, 32), 1, 1, 64),
        ((24, 5), 0, 24, 32),
        ((3, 6, 4), -2, 3, 256),
        ((7, 1), 1, 1, 32),
    ],
)
def test_ties_keep_their_order(target, shape, axis, k, block):
    check_all(target, integers(shape, "f32", low=-9, high=9), axis, k, block=block)


@on_each_target
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64", "e5m2"])
def test_nans_infinities_and_zeros(target, dtype):
    x = normal(14, dtype)
    x[:11] = [0.0, np.nan, -0.0, np.inf, -np.nan, -np.inf, 0.0, np.inf, 2**-16, -(2**-16), -0.0]
    rising, *_ = check_all(target, x, 0, 5)
    zeros = rising.astype(float)[rising == 0]
    assert np.signbit(zeros).tolist() == [True, True, False, False]


@on_each_target
@pytest.mark.parametrize("dtype", ["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_the_limits_of_each_integer_type(target, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    check_all(target, np.array([high, 0, low, 1, high - 1, low + 1, high], dtype), 0, 3)


@on_each_target
@pytest.mark.parametrize(("count", "block"), [(1024, None), (1024, 1024), (3000, 256)])
def test_a_long_sort(target, count, block):
    x = normal(count)
    check(target, tile.sort, np.sort(x), x, block=block)


@on_each_target
@pytest.mark.parametrize(("shape", "k"), [((2048,), 8), ((2, 1000), 50), ((32, 128), 2)])
def test_the_top_of_long_rows(target, shape, k):
    x = normal(shape, "bf16")
    order = order_of(x, -1, True)[..., :k]
    check(target, lambda t: tile.topk(t, k), (np.take_along_axis(x, order, -1), order), x)


@on_each_target
def test_tfloat32_and_formulas(target):
    def function(t):
        return tile.sort(t.to("tf32")), tile.argsort(tile.arange(20) * 7 % 20)

    x = integers(20, "f32")
    check(target, function, (np.sort(x), np.argsort(np.arange(20) * 7 % 20)), x)


@on_each_target
def test_keys_order_a_payload(target):
    keys, payload = integers(40), normal((40, 8))
    expected = payload[np.argsort(keys, kind="stable")]
    check(target, lambda keys, rows: rows[tile.argsort(keys)], expected, keys, payload)


def test_a_long_sort_compiles_without_spills(nvrtc):
    @tile.kernel
    def sort(x):
        tile.store(x, tile.sort(tile.load(x, 1024)))

    binary = cute.compile(sort, cute.Tensor(1024, "f32"), grid=1).kernels[0].binary
    assert binary.spill_bytes == 0


@on_each_target
@pytest.mark.parametrize("dtype", ["f32", "i8", "i32"])
@pytest.mark.parametrize(("length", "extent", "k"), [(256, 256, 8), (70, 128, 3), (2, 64, 4)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_small_top_k_of_many_ties_is_stable(target, dtype, length, extent, k, axis):
    x = integers((5, length), dtype)
    order = np.argsort(-x.astype(int), axis=1, kind="stable")[:, :k]
    wanted = [np.take_along_axis(x, order, 1), order.astype(np.int32)]
    wanted = [np.pad(own, [(0, 0), (0, k - own.shape[1])], constant_values=9) for own in wanted]
    flip = np.asarray if axis else np.transpose

    def best(t):
        return tuple(result.filled(9) for result in tile.topk(t, k, axis))

    check(target, best, tuple(map(flip, wanted)), flip(x), shapes=[(5, extent)[:: 2 * axis - 1]])


def test_a_sort_that_would_spill_throughout_is_refused():
    x = integers((8, 4096), "f32")
    with pytest.raises(cute.TraceError, match=r"test_sorting.py(.|\n)*sort 512 registers"):
        check(SIMULATOR, lambda t: tile.sort(t), x, x, block=64)
