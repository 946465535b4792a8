"""Subscripts, `take_along_axis` and `concatenate` act as NumPy's do."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.tile.harness import SIMULATOR, check, integers, on_each_target

S = np.s_


def numbered(shape, dtype="int32"):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


@on_each_target
@pytest.mark.parametrize(("shape", "block"), [((16, 64), 128), ((12, 37), 32)])
@pytest.mark.parametrize(
    "indices",
    [
        (S[:, :32], S[:, 32:], S[8:], S[:, 3:29], S[1:-1, -5:]),
        (S[:, ::2], S[1::2, 1::2], S[::3, 2::5], S[..., :1]),
        (S[::-1], S[:, ::-1], S[::-1, ::-2], S[9:2:-1, 31::-1]),
        (S[3], S[:, -1], S[5, 7], S[-1, ::-1], S[None, 2, ..., None, 4:8]),
    ],
    ids=["parts", "steps", "reversals", "integers"],
)
def test_slices(target, shape, block, indices):
    def function(t):
        return tuple(t[index] for index in indices)

    x = numbered(shape)
    check(target, function, function(x), x, block=block)


@on_each_target
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64"])
def test_slices_of_each_width_of_type(target, dtype):
    def function(t):
        return t[::-1, 1:, ::2], t[1, :, ::-1], t[:, 2:5, 3], t[2, 3, 4]

    x = integers((3, 8, 32)).astype(dtype)
    check(target, function, function(x), x)


@on_each_target
def test_slices_of_formulas_shared_tiles_and_products(target):
    def function(t):
        formula = tile.arange(32)[:, None] * 100 + tile.arange(32)
        return tuple(x[3:20, ::-1] for x in (formula, t.to_shared(), t @ t, t[0] + formula))

    x, formula = integers((32, 32), "f16"), np.arange(32)[:, None] * 100 + np.arange(32)
    wholes = formula, x, x.astype("f4") @ x, (x[0] + formula.astype("f2"))
    check(target, function, tuple(whole[3:20, ::-1] for whole in wholes), x)


@on_each_target
def test_an_index_of_run_time(target):
    @tile.kernel
    def substitute(a, b, n):
        matrix, x = tile.load(a, (8, 8)), tile.load(b, 8)
        for i in cute.range(n):
            x = tile.where(tile.arange(8) > i, x - matrix[:, i] * x[i], x)
        tile.store(b, x)

    a, b = np.tril(integers((8, 8), "f64"), -1) + np.eye(8), integers(8, "f64", 1)
    expected = np.linalg.solve(a, b).round()
    target.launch(substitute, a, b, 8)
    np.testing.assert_array_equal(b, expected)
    with pytest.raises(cute.OutOfBoundsError, match="index 8 is outside a tile's axis of 8"):
        SIMULATOR.launch(substitute, a, b, 9)


@on_each_target
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_tiles_as_indices(target, dtype):
    def function(t, i, j):
        rows = t[i], t[:, j], t[..., i[:, None]], t[1, ::2, i]
        return *rows, t[i[:, None], j], t[i, :, i], t[None, 1:, j, j], t[:, i, 3]

    x, i, j = numbered((6, 7, 8)), integers(5, dtype, 1, 0, 6), integers(4, dtype, 2, 0, 7)
    check(target, function, function(x, i, j), x, i, j)


@on_each_target
def test_indices_that_are_formulas(target):
    def function(t):
        places = tile.arange(64)
        return t[places ^ 5], t[(places + 3) % 64], t[places // 2], t[t[0] + tile.arange(8)]

    x, places = numbered(64), np.arange(64)
    check(target, function, (x[places ^ 5], np.roll(x, -3), x[places // 2], x[1:9]), x)


@on_each_target
@pytest.mark.parametrize(
    ("shape", "picks", "axis"),
    [
        ((8, 64), (8, 64), 1),
        ((5, 33), (9, 33), 0),
        ((4, 24, 3), (1, 2, 3), -2),
        ((1, 9), (6, 4), 1),
    ],
)
def test_take_along_axis(target, shape, picks, axis):
    x, indices = numbered(shape, "float16"), integers(picks, "int32", 1, 0, shape[axis])
    expected = np.take_along_axis(x, indices, axis)
    check(target, lambda t, i: tile.take_along_axis(t, i, axis), expected, x, indices)


@on_each_target
def test_an_index_out_of_range_picks_a_missing_element(target):
    def function(t, indices):
        return t[indices], t[indices].filled(-1), t[indices].min()

    indices = np.int64([2, -1, 5, 6, 4, 1 << 32])
    expected = [3, 0, 0, 0, 5, 0], [3, -1, -1, -1, 5, -1], 3
    check(target, function, expected, numbered(5), indices)


@on_each_target
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("extents", [(16, 16), (32, 16, 16), (3, 1, 20, 7), (64, 32), (5,), (1, 1)])
def test_concatenate(target, axis, extents):
    shapes = [(n, 8) if axis == 0 else (8, n) for n in extents]
    parts = [numbered(shape) + 1000 * i for i, shape in enumerate(shapes)]
    check(target, lambda *t: tile.concatenate(t, axis), np.concatenate(parts, axis), *parts)


@on_each_target
def test_concatenate_finds_a_common_type_and_takes_formulas(target):
    def function(a, b):
        whole = tile.concatenate([a, tile.arange(3), b, tile.full(2, 0.5)])
        assert whole.dtype is cute.float32
        return whole, whole.sum()

    a, b = integers(5, "int8"), integers(8, "f16")
    expected = np.concatenate([a, np.arange(3), b, [0.5, 0.5]])
    check(target, function, (expected, expected.sum()), a, b)


@on_each_target
@pytest.mark.parametrize("block", [32, 256])
def test_rows_columns_and_corners_come_from_the_threads_that_have_them(target, block):
    def function(t):
        return t[37], t[:, -1], t[:, 24:32], t[40:48, 64:], t[63, 5], t[8:11, 16:21].T

    x = numbered((64, 96))
    check(target, function, function(x), x, block=block)


def test_only_the_part_that_is_taken_moves():
    @tile.kernel
    def subtract(x):
        t = tile.load(x, (64, 128))
        tile.store(x, t - t[5, 7] - t[3] - t[:, -1:])

    choices = subtract.choices(integers((64, 128), "f32"))
    details = [choice.detail for choice in choices if choice.operation == "conversion"]
    assert len(details) == 2 and all(int(detail.split()[0]) <= 512 for detail in details)


def test_halves_and_neighbours_stay_in_their_registers():
    @tile.kernel
    def rotate(x):
        t = tile.load(x, (64, 128))
        t = tile.concatenate([-t[:, 64:], t[:, :64]], axis=1)
        tile.store(x, tile.join(t[:, 1::2], t[:, ::2]).reshape(64, 128))

    choices = rotate.choices(integers((64, 128), "f32"))
    assert "conversion" not in [choice.operation for choice in choices]
