"""Reductions and broadcasting, in registers and on the host, against NumPy."""

import itertools

import numpy as np
import pytest

import cute_py as cute
from tests.devices import normal, on_each_device, run

FRAGMENT = ((2, 2), 3, 4)


def fragment(array):
    return cute.make_tensor(array, cute.Layout(FRAGMENT))


def centred(t):
    rows = ((0, 0), 2)
    last = t.reduce(lambda a, b: b if b > -99 else a, 1)
    return (t - t.max(rows)) * t.min(-1) + t.sum((0, 1)) + last - t.sum()


@cute.kernel
def centres(x, y):
    cute.copy(cute.jit(centred)(x.load()), y)


@on_each_device
def test_nested_modes_reduce_and_stretch_back(device):
    x, y = np.round(normal(48) * 4), np.zeros(48, np.float32)
    a = x.reshape(2, 2, 3, 4, order="F")
    expected = (a - a.max((0, 3), keepdims=True)) * a.min(3, keepdims=True)
    expected = (expected + a.sum((0, 1, 2), keepdims=True) + a[:, :, 2:] - a.sum()).ravel("F")
    run(device, lambda x, y: centres.launch(fragment(x), fragment(y), grid=1, block=1), x, y)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(centred(fragment(x)).numpy().ravel("F"), expected)


def test_equal_ranks_broadcast_as_in_numpy():
    @cute.kernel
    def subtract(a, b, c):
        cute.copy(a.load() - b.load(), c)

    def static(array):
        return cute.make_tensor(array, cute.Layout(array.shape, cute.RowMajor))

    for shapes in itertools.product([(1, 1), (4, 1), (1, 4), (4, 4)], repeat=2):
        a, b = (normal(shape, seed=i) for i, shape in enumerate(shapes))
        c = np.zeros_like(a - b)
        subtract.launch(static(a), static(b), static(c), grid=1, block=1)
        assert (c == a - b).all()
        assert np.array_equal((static(a) - static(b)).numpy(), a - b)


@pytest.mark.parametrize(
    "shapes",
    [(4, (4, 4)), ((4, 2), (2, 4)), (((2, 1), 3), ((1, 2), 3)), ((4, 1), (1, 4, 1)), (2, 4)],
)
def test_ambiguous_shapes_are_refused(shapes):
    @cute.kernel
    def kernel():
        cute.make_rmem_tensor(shapes[0], "f32") + cute.make_rmem_tensor(shapes[1], "f32")

    with pytest.raises(cute.LayoutError, match="do not match"):
        kernel.launch(grid=1, block=1)


def test_reductions_leave_the_overhang_out_and_widen():
    @cute.kernel
    def kernel(x, y):
        tile = cute.local_tile(x, 8, 0)
        y[0], y[1], y[2] = tile.max(), tile.sum(), tile.in_bounds().sum()

    x, y = np.full(5, -100, np.int8), np.zeros(3, np.int32)
    kernel.launch(x, y, grid=1, block=1)
    tile = cute.local_tile(cute.from_dlpack(x), 8, 0)
    assert y.tolist() == [tile.max(), tile.sum(), tile.in_bounds().sum()] == [-100, -500, 5]


def test_a_tile_may_overhang_a_single_row_with_a_run_time_stride():
    @cute.kernel
    def kernel(x, y):
        row = cute.make_tensor(x, cute.Layout((1, 4), (x.layout.stride[0], 1)))
        cute.local_tile(y, (2, 4), (0, 0)).store(cute.local_tile(row, (2, 4), (0, 0)).load(-1))

    kernel.launch(np.arange(12).reshape(3, 4), y := np.zeros((2, 4), int), grid=1, block=1)
    assert y.tolist() == [[0, 1, 2, 3], [-1] * 4]


@pytest.mark.parametrize("modes", [3, (0, 0), ((1, 1),), "rows"])
def test_modes_that_are_missing_or_repeated_are_refused(modes):
    with pytest.raises(cute.LayoutError, match="mode"):
        fragment(normal(48)).sum(modes)


def test_identity_tensors_give_masks_and_coordinates_in_kernels():
    @cute.kernel
    def kernel(x, y):
        tile = cute.local_tile(cute.make_identity_tensor(x.shape), 4, cute.thread_idx().x)
        row = cute.local_tile(y[0, None], 4, cute.thread_idx().x)
        cute.copy(tile.load(fill=-1), row)
        y[1, cute.thread_idx().x] = tile.in_bounds().sum()

    y = np.zeros((2, 8), np.int32)
    kernel.launch(np.zeros(6), y, grid=1, block=2)
    assert y[0].tolist() == [0, 1, 2, 3, 4, 5, -1, -1] and y[1, :2].tolist() == [4, 2]
