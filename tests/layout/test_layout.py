"""Making, calling and printing layouts, swizzles and basis strides."""

import pickle

import numpy as np
import pytest

import cute_py as cute
from cute_py import ComposedLayout, E, Layout, Swizzle
from cute_py.errors import LayoutError
from cute_py.layout import as_coord

NESTED = Layout((4, (2, 2)), (2, (1, 8)))
SWIZZLED = cute.composition(Swizzle(2, 0, 2), Layout((4, 4), (4, 1)))


def table(layout):
    return [layout(index) for index in range(cute.size(layout))]


def test_input_is_normalised():
    layout = Layout([np.int32(4), [2, 2]], [2, (np.int64(1), 8)])
    assert layout == NESTED and hash(layout) == hash(NESTED)
    assert repr(layout) == "Layout((4, (2, 2)), (2, (1, 8)))"
    assert str(layout) == "(4,(2,2)):(2,(1,8))"
    assert list(layout) == [layout[0], layout[-1]] == [Layout(4, 2), Layout((2, 2), (1, 8))]
    assert Layout(4) != Layout((4,))


@pytest.mark.parametrize("value", [NESTED, SWIZZLED, Layout((2, 3), (E(1, 0), 4 * E(0)))])
def test_values_are_immutable_and_round_trip(value):
    assert pickle.loads(pickle.dumps(value)) == value
    assert eval(repr(value), vars(cute)) == value
    with pytest.raises(AttributeError):
        value.shape = 1


def deeply_nested():
    shape = 1
    for _ in range(5000):
        shape = (shape,)
    return shape


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: Layout((2, 3), (1,)), "not nested alike"),
        (lambda: Layout(2.0), "must be an integer"),
        (lambda: Layout(True), "must be an integer"),
        (lambda: Layout(2, "1"), "must be an integer"),
        (lambda: Layout((2, -3)), "negative extent -3"),
        (lambda: Layout(deeply_nested()), "at most 32 deep"),
        (lambda: NESTED(1, 2, 3), "has 3 modes"),
        (lambda: NESTED(0.5), "must be an integer"),
        (lambda: NESTED[1, 2], "call it"),
        (lambda: Layout((3, 5), (5, 1))(2, None), "starts at 10"),
        (lambda: Swizzle(3, 0, 2), "overlap"),
        (lambda: Swizzle(-1, 0, 2), "negative"),
        (lambda: ComposedLayout(abs, 0, NESTED), "outer function"),
        (lambda: cute.upcast(SWIZZLED, 2), "keeps only 1 elements together"),
        (lambda: cute.right_inverse(SWIZZLED), "needs a Layout"),
        (lambda: E(0) + 1, "cannot add"),
    ],
)
def test_bad_input(call, reason):
    with pytest.raises(LayoutError, match=reason):
        call()


def test_a_slice_keeps_its_offset():
    rows = Layout((3, 5), (5, 1))
    row, offset = cute.slice_and_offset((2, None), rows)
    assert [offset + value for value in table(row)] == [10, 11, 12, 13, 14]
    assert rows(0, None) == row


def test_arrays_are_coordinates():
    assert NESTED(np.arange(16)).tolist() == table(NESTED)
    assert NESTED(np.arange(4)[:, None], np.arange(4)).T.ravel().tolist() == table(NESTED)
    assert Layout((2, 2), (0, 0))(np.arange(4)).tolist() == [0, 0, 0, 0]
    assert Layout(50000, 50000)(np.array([49999], np.int32)).tolist() == [2499950000]
    rows, columns = as_coord(cute.make_identity_layout((2, 2))(np.arange(4)), (2, 2))
    assert (rows.tolist(), columns.tolist()) == ([0, 1, 0, 1], [0, 0, 1, 1])


def test_identity_layouts_give_plain_looking_coordinates():
    shape = (2, (1, 3), 1)
    identity = cute.make_identity_layout(shape)
    for index in range(6):
        coord = cute.idx2crd(index, shape)
        assert identity(index) == coord and str(identity(index)) == str(coord)
    assert identity(5)[1][1] == 2 and as_coord(0, (4, (2, 3))) == (0, (0, 0))
    assert as_coord(0, shape) == (0, (0, 0), 0)
    assert (E(0) + 2 * E(1)) * 3 + 0 == (3, 6)


def test_the_offset_of_a_slice_goes_inside_the_swizzle():
    row, offset = cute.slice_and_offset((1, None), SWIZZLED)
    assert (table(row), offset) == ([5, 4, 7, 6], 0)
    ragged = cute.composition(Swizzle(2, 0, 2), Layout((5, 3), (3, 1)))
    assert table(ragged(None, 1)) == [1, 5, 6, 8, 14]
    assert cute.cosize(ragged) == max(table(ragged)) + 1 == 16


def test_a_swizzle_survives_operations_on_the_domain():
    calls = [(cute.zipped_divide, (2, 2)), (cute.composition, Layout(4, 2)), (cute.coalesce,)]
    calls += [(cute.select, (1, 0)), (cute.tile_to_shape, (8, 8)), (cute.zipped_product, 2)]
    calls += [(cute.raked_product, Layout((2, 2))), (cute.flatten,), (cute.group_modes, 0, 2)]
    for operation, *args in calls:
        plain = table(operation(SWIZZLED.inner, *args))
        assert table(operation(SWIZZLED, *args)) == list(map(SWIZZLED.outer, plain))


def test_recasting_moves_the_swizzle():
    in_bytes = cute.composition(Swizzle(3, 4, 3), Layout((8, 128), (128, 1)))
    in_floats = cute.upcast(in_bytes, 4)
    assert in_floats.outer == Swizzle(3, 2, 3) and in_floats(1, 0) == 36
    assert cute.downcast(in_floats, 4) == in_bytes
    assert cute.cosize(cute.tile_to_shape(in_bytes, (1 << 12, 1 << 12))) == 1 << 24


def test_a_composed_layout_has_no_stride_and_says_where_to_look():
    swizzled = cute.composition(cute.Swizzle(1, 0, 1), Layout(4))
    assert not hasattr(swizzled, "stride")
    with pytest.raises(AttributeError, match=r"Sw<1,0,1> o 0 o 4:1.*\.inner\.stride"):
        _ = swizzled.stride
