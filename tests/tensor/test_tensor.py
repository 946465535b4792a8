"""Tensors on the host: views, subscripts and exports."""

import copy

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout, Swizzle


def matrix():
    return cute.make_tensor(np.arange(15), Layout((3, 5), (5, 1)))


def test_a_slice_keeps_its_offset_and_shares_memory():
    tensor = matrix()
    assert list(tensor[2, :]) == list(tensor[2, ...]) == [10, 11, 12, 13, 14]
    tensor[:, 1] = -1
    tensor[0, 0] = 7
    assert tensor.numpy()[:, :2].tolist() == [[7, -1], [5, -1], [10, -1]]


@pytest.mark.parametrize("dtype", [cute.int32, cute.float8_e4m3])
def test_a_swizzled_slice_keeps_its_offset_inside(dtype):
    def swizzled(layout):
        values = np.arange(16).astype(dtype.numpy)
        return cute.make_tensor(values, cute.composition(Swizzle(2, 0, 2), layout))

    assert list(swizzled(Layout((4, 4), (4, 1)))[1, :]) == [5, 4, 7, 6]
    column = swizzled(Layout((5, 3), (3, 1)))[:, 1]
    assert column.load().numpy().tolist() == [1, 5, 6, 8, 14]
    column.fill(2)
    assert list(column) == [2] * 5


@pytest.mark.parametrize(
    "coord",
    [(3, 0), (0, -1), 15, (0, 0, 0), (0,), (slice(1.0, 2), 0), (..., ...), 1.5, "a", (0, 1.0)],
)
def test_bad_subscripts_are_refused(coord):
    with pytest.raises(cute.CuteError):
        matrix()[coord]


@pytest.mark.parametrize(
    ("array", "layout"),
    [
        (np.arange(8), Layout(9)),
        (np.arange(8), Layout(4, -1)),
        (np.arange(8)[::2], Layout(4)),
        (np.arange(7), cute.composition(Swizzle(1, 0, 2), Layout(7))),
    ],
)
def test_make_tensor_refuses_to_leave_the_array(array, layout):
    with pytest.raises(cute.LayoutError):
        cute.make_tensor(array, layout)


def test_exports_share_memory():
    torch = pytest.importorskip("torch")
    tensor = matrix()
    column = np.from_dlpack(tensor[:, 1])  # Older versions of NumPy make it read-only.
    tensor[0, 1] = 100
    torch.from_dlpack(tensor[2, :])[1] = 200
    torch.from_dlpack(cute.to_dlpack(cute.select(tensor, (1, 0))))[1, 1] = 300
    assert list(tensor[:, 1]) == list(column) == [100, 300, 200]


def test_a_masked_tile_is_only_exported_as_a_copy():
    tile = cute.local_tile(matrix(), (2, 2), (1, 2))
    with pytest.raises(cute.CuteError, match="overhangs"):
        cute.to_dlpack(tile)
    assert np.from_dlpack(tile.load(fill=-1)).tolist() == [[14, -1], [-1, -1]]
    with pytest.raises(ValueError, match="copy"):
        np.asarray(tile, copy=False)


def test_to_dlpack_needs_a_tensor():
    with pytest.raises(cute.CuteError, match="must be a tensor"):
        cute.to_dlpack([1, 2])


def test_stores_check_shape_type_and_permission():
    with pytest.raises(cute.LayoutError, match="do not match"):
        matrix().store(np.zeros((5, 3), int))
    with pytest.raises(cute.CuteError, match="never converts"):
        cute.copy(cute.from_dlpack(np.full((3, 5), 0.5)), matrix())
    with pytest.raises(cute.CuteError, match="read-only"):
        cute.from_dlpack(np.broadcast_to(1, 4)).fill(0)


def test_a_tiler_may_not_step_before_the_start():
    with pytest.raises(cute.LayoutError, match="backwards"):
        cute.composition(matrix()[1, :], Layout(3, -1))


def test_a_pred_of_integers_is_read_as_truth_values():
    assert list(matrix()[1, :].load(fill=-1, pred=[0, 1, 2, 0, 1])) == [-1, 6, 7, -1, 9]


@pytest.mark.parametrize("fill", [-np.inf, np.nan, 0.5, 1 << 63])
def test_a_fill_must_fit_the_type(fill):
    with pytest.raises(cute.CuteError, match="does not fit"):
        matrix().load(fill=fill)


def test_an_array_is_not_a_subscript():
    with pytest.raises(cute.LayoutError, match="one coordinate"):
        matrix()[np.arange(2)]


def test_arithmetic_is_elementwise():
    tensor = matrix()
    tensor += 2 * tensor
    assert (tensor > 20).numpy().tolist() == (3 * np.arange(15).reshape(3, 5) > 20).tolist()


def test_threads_must_each_have_one_place():
    with pytest.raises(cute.LayoutError, match="one place"):
        cute.local_partition(matrix(), Layout((2, 2), (1, 1)), 0)


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("int32", [np.nan, 3e9, -np.inf], [0, 2**31 - 1, -(2**31)]),
        ("uint8", [300, -5, 1.9], [255, 0, 1]),
        ("e4m3", [500, -np.inf, 1], [448, -448, 1]),
    ],
)
def test_stores_convert_as_in_a_kernel(dtype, values, expected):
    one_by_one, whole = (cute.from_dlpack(cute.empty(3, dtype, like=np.zeros(1))) for _ in range(2))
    for i, value in enumerate(np.float32(values)):
        one_by_one[i] = value
    whole.store(np.float32(values))
    assert list(one_by_one) == list(whole) == expected


@pytest.mark.parametrize("value", [300, -1, np.nan, np.inf, 2**70, "7", None])
def test_a_python_value_that_does_not_fit_is_not_stored(value):
    array = np.zeros(2, np.uint8)
    with pytest.raises(cute.TraceError, match="uint8"):
        cute.from_dlpack(array).fill(value)
    assert not array.any()


def test_a_deep_copy_is_refused_at_the_callers_line():
    with pytest.raises(cute.LaunchError, match="numpy") as raised:
        copy.deepcopy(matrix())
    assert raised.value.line.file == __file__
