"""Scans and reductions with a user's function keep their order, and histograms count."""

import functools
import itertools

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal
from tests.tile.harness import check, integers, on_each_target

on_each_shape = pytest.mark.parametrize(
    ("shape", "axis", "block"),
    [
        ((1,), 0, 32),
        ((13,), 0, 128),
        ((1024,), 0, 128),
        ((300,), 0, 512),
        ((8, 96), 1, 64),
        ((40, 16), 0, 128),
        ((3, 6, 5), 1, 32),
    ],
)


def compose(left, right):
    """Compose two maps x -> a * x + b, which is not commutative."""
    return left[0] * right[0], left[1] * right[0] + right[1]


def restart(left, right):
    """Add within segments, each of which starts at a flag."""
    if right[0]:
        return right
    return left[0], left[1] + right[1]


def affine_maps(shape):
    """Return odd factors, so that no product wraps round to zero, and addends."""
    return integers(shape, "uint32", 0, 0, 99) * 2 + 1, integers(shape, "uint32", 1, 0, 99)


def scanned(combine, arrays, axis, reverse=False):
    step = -1 if reverse else 1
    results = [x.copy() for x in arrays]
    views = [np.moveaxis(x, axis, -1)[..., ::step] for x in results]
    for index in np.ndindex(views[0].shape[:-1]):
        with np.errstate(over="ignore"):
            rows = zip(*(x[index] for x in views), strict=True)
            columns = zip(*itertools.accumulate(rows, combine), strict=True)
            for view, column in zip(views, columns, strict=True):
                view[index] = column
    return tuple(results)


@on_each_target
@on_each_shape
def test_a_function_that_is_not_commutative(target, shape, axis, block):
    def function(*t):
        forwards, backwards = (tile.scan(compose, *t, axis=axis, reverse=x) for x in (False, True))
        return *forwards, *backwards, *tile.reduce(compose, *t, axis=axis)

    arrays = affine_maps(shape)
    forwards, backwards = (scanned(compose, arrays, axis, x) for x in (False, True))
    expected = *forwards, *backwards, *(x.take(-1, axis) for x in forwards)
    check(target, function, expected, *arrays, block=block)


@on_each_target
@pytest.mark.parametrize(("shape", "axis"), [((200,), 0), ((6, 16), 0), ((4, 64), 1)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_function_that_branches_on_tiles_of_two_types(target, shape, axis, reverse):
    def function(*t):
        return tile.scan(restart, *t, axis=axis, reverse=reverse)[1], tile.reduce(restart, *t)[1]

    arrays = integers(shape) == 3, integers(shape, "f16", 1)
    total = scanned(restart, [x.ravel() for x in arrays], 0)[1][-1]
    check(target, function, (scanned(restart, arrays, axis, reverse)[1], total), *arrays)


@on_each_target
@pytest.mark.parametrize("axes", [None, (0, 2), (2, 1)])
def test_several_axes_are_reduced_in_row_major_order(target, axes):
    arrays = affine_maps((3, 8, 6))
    own = sorted(axes or range(3))
    rows = [np.moveaxis(x, own, range(-len(own), 0)) for x in arrays]
    rows = [x.reshape(*x.shape[: 3 - len(own)], -1) for x in rows]
    expected = tuple(np.expand_dims(x[..., -1], own) for x in scanned(compose, rows, -1))
    reduce = functools.partial(tile.reduce, compose, axis=axes, keepdims=True)
    check(target, reduce, expected, *arrays)


@on_each_target
def test_functions_of_the_library_closures_and_operands_that_broadcast(target):
    def function(t):
        modulus = t[0, 0] + 20
        _, place = tile.reduce(lambda a, b: a if a[0] >= b[0] else b, t, tile.arange(24), axis=1)
        wrapped = tile.scan(lambda a, b: (a + b) % modulus, abs(t), axis=0)
        return tile.scan(cute.math.maximum, t), tile.reduce(min, t), place, wrapped

    x = integers((20, 24), low=-9, high=9)
    wrapped = abs(x).cumsum(0) % (x[0, 0] + 20)
    check(target, function, (np.maximum.accumulate(x, 1), x.min(), x.argmax(1), wrapped), x)


@on_each_target
def test_welfords_algorithm_never_sees_an_element_that_is_not_there(target):
    def merge(left, right):
        count, delta = left[0] + right[0], right[1] - left[1]
        assert count > 1
        m2 = left[2] + right[2] + delta * delta * left[0] * right[0] / count
        return count, left[1] + delta * right[0] / count, m2

    def function(t):
        count, mean, m2 = tile.reduce(merge, tile.full(1, 1.0), t, tile.zeros(1), axis=1)
        return mean, m2 / count

    x = normal((3, 50)) + 10
    check(target, function, (x.mean(1), x.var(1)), x, shapes=[(4, 96)], rtol=1e-5)


@on_each_target
@on_each_shape
def test_a_cumulative_sum_in_reverse(target, shape, axis, block):
    x = integers(shape, "int8", low=0, high=100)
    expected = np.flip(np.flip(x, axis).cumsum(axis), axis)
    check(target, lambda t: t.cumsum(axis, reverse=True), expected, x, block=block)


@on_each_target
@pytest.mark.parametrize(
    ("shape", "dtype", "bins"), [((1000,), "uint8", 256), ((7, 9), "int64", 5), ((3,), "int32", 1)]
)
def test_histogram(target, shape, dtype, bins):
    def function(t, weights):
        return tile.histogram(t, bins), tile.histogram(t, bins, weights=weights)

    x, weights = integers(shape, dtype, 0, -2, bins + 2), integers(shape[-1], "f16", 1)
    hits = x[..., None] == np.arange(bins)
    sums = (hits * weights[:, None].astype(float)).reshape(-1, bins).sum(0)
    check(target, function, (hits.reshape(-1, bins).sum(0), sums), x, weights)


@on_each_target
def test_histograms_in_a_loop(target):
    @tile.kernel
    def count(x, y):
        counts = 0
        for i in cute.range(cute.ceil_div(x.shape[0], 128)):
            counts += tile.histogram(tile.load(x, 128, i), 10)
        tile.store(y, counts)

    x, y = integers(300, low=0, high=10), np.zeros(10, np.int32)
    target.launch(count, x, y, block=128)
    np.testing.assert_array_equal(y, np.bincount(x))
