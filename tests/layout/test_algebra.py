"""Cases that are easy to get wrong, and what a refusal says."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import E, Layout
from cute_py.errors import LayoutError
from cute_py.layout import as_coord
from cute_py.testing import check_complement, check_composition


@pytest.mark.parametrize(
    ("outer", "inner", "reason"),
    [
        (Layout((4, 2), (1, 10)), Layout((3, 2), (1, 2)), "offset should be 10, but would be 4"),
        (Layout((4, 3), (1, 10)), Layout((2, 2), (2, 3)), "carries into the next mode"),
        (Layout((4, 4), (1, 10)), Layout(4, 3), "step 3 does not divide 4"),
        (Layout((4, 4), (1, 10)), Layout(6, 1), "6 steps are not a multiple of the 4"),
    ],
)
def test_composition_refuses_with_operands_mode_and_reason(outer, inner, reason):
    with pytest.raises(LayoutError, match=reason) as refusal:
        cute.composition(outer, inner)
    for part in (str(outer), str(inner), "mode 4:1", "test_algebra.py"):
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("operation", "args", "expected"),
    [
        (cute.composition, (Layout((8, 3), (1, 20)), Layout(3, 3)), "3:3"),
        (cute.composition, (Layout((5, 4), (4, 1)), Layout((3, 4), (1, 5))), "(3,4):(4,1)"),
        (cute.composition, (Layout((2, 4)), Layout((2, 4), (4, 1))), "(2,4):(4,1)"),
        (cute.composition, (Layout((4, 3), (3, 1)), Layout((2, 3), (0, 4))), "(2,3):(0,1)"),
        (cute.left_inverse, (Layout((3, 2), (1, 8)),), "(8,2):(1,3)"),
        (cute.left_inverse, (Layout((2, 3), (1, 5)),), "(5,3):(1,2)"),
        (cute.right_inverse, (Layout((3, 4), (4, 1)),), "(4,3):(3,1)"),
        (cute.right_inverse, (Layout(3, 2),), "1:0"),
        (cute.complement, (Layout(3, 2), 6), "2:1"),
        (cute.complement, (Layout(3, 2), 12), "(2,2):(1,6)"),
        (cute.complement, (Layout(4, 1), 10), "3:4"),
        (cute.logical_divide, (Layout(10), Layout(4)), "(4,3):(1,4)"),
        (cute.logical_divide, (Layout((6, 5)), 4), "(4,8):(1,4)"),
        (cute.logical_divide, (Layout((6, 5), (1, 10)), 4), "(4,(2,5)):(1,(4,10))"),
        (cute.zipped_divide, (Layout((6, 8)), [2, 4]), "((2,4),(3,2)):((1,6),(2,24))"),
        (cute.logical_divide, (Layout((6, 8)), Layout((2, 4))), "((2,4),6):((1,2),8)"),
        (cute.zipped_divide, (Layout((0, 3), (3, 1)), (4, 2)), "((4,2),(0,2)):((3,1),(12,2))"),
        (cute.logical_divide, (Layout((3, 0), (1, 7)), 4), "(4,0):(1,4)"),
        (cute.logical_divide, (Layout(1, E(0)), 4), "(4,1):(1@0,4@0)"),
        (cute.ceil_div, ((2, 32), 2), "(1, 32)"),
        (cute.cosize, (Layout(4, -1),), "4"),
        (cute.cosize, (Layout((0, 3)),), "0"),
    ],
)
def test_known_results(operation, args, expected):
    assert str(operation(*args)) == expected


@pytest.mark.parametrize(
    ("operation", "args", "reason"),
    [
        (cute.left_inverse, (Layout((2, 2), (1, 1)),), "overlap"),
        (cute.complement, (Layout((2, 2), (1, 1)),), "starts within"),
        (cute.complement, (Layout(4, -1),), "negative"),
        (cute.complement, (Layout(4, E(0)),), "basis stride"),
        (cute.logical_divide, (Layout(4), Layout((2, 2), (1, 3))), "no tile holds position 2"),
        (cute.logical_divide, (Layout(4), 0), "empty"),
        (cute.logical_divide, (Layout(4), -2), "negative"),
        (cute.logical_divide, (Layout(4), 2.0), "a tiler is"),
        (cute.logical_divide, (Layout(4), (2, 2)), "has only 1"),
        (cute.logical_divide, ((4, 4), 2), "needs a layout or a tensor"),
        (cute.zipped_divide, (Layout((4, 4)), (2, None)), "must have 2 modes"),
        (cute.logical_product, (Layout(2, 2), Layout((2, 2), (1, -1))), "cannot multiply"),
        (cute.tile_to_shape, (Layout(4), 10), "10 is not a multiple of 4"),
        (cute.group_modes, (Layout((2, 2)), 1, 3), "has 2 modes"),
        (cute.select, (Layout((2, 2)), (2,)), "no mode 2"),
        (cute.ceil_div, (4, 0), "by 0"),
        (cute.downcast, (Layout(4, 2), 2), "no mode has stride 1"),
        (cute.idx2crd, (3, (2, 2), (1, 4)), "compact"),
    ],
)
def test_refusals(operation, args, reason):
    with pytest.raises(LayoutError, match=reason):
        operation(*args)


def test_huge_layouts_are_decided_from_their_modes():
    n = 1 << 20
    rows = Layout((n, n), cute.RowMajor)
    assert cute.composition(rows, cute.right_inverse(rows)) == Layout((n, n))
    assert cute.logical_divide(rows, 64) == Layout((64, (n // 64, n)), (n, (64 * n, 1)))
    with pytest.raises(LayoutError, match="carries"):
        cute.composition(rows, Layout((n, n), (1, 1)))


def test_enumeration_settles_what_the_modes_leave_open():
    outer, inner = Layout((4, 3), (3, 1)), Layout((3, 3), (1, -1))  # opposite steps never carry
    check_composition(outer, inner, cute.composition(outer, inner))


def test_coordinates_grow_past_a_mode_of_size_one():
    tiles = cute.zipped_divide(cute.make_identity_layout((1, 8)), (4, 4))
    assert [tiles((row, 1), (0, 1)) for row in range(4)] == [(row, 5) for row in range(4)]
    by_layout = cute.logical_divide(cute.coalesce(Layout(1, E(0))), Layout(4))
    assert [as_coord(by_layout(i), 1) for i in range(4)] == [0, 1, 2, 3]


def test_a_tensor_takes_each_operation_on_its_layout():
    tensor = cute.Tensor((4, 6))
    calls = [(cute.composition, 2), (cute.coalesce,), (cute.flatten,), (cute.select, (1,))]
    calls += [(cute.group_modes, 0, 2), (cute.logical_divide, 2), (cute.zipped_divide, (2, 3))]
    calls += [(cute.tiled_divide, (2, 3)), (cute.flat_divide, [2, 3])]
    for operation, *args in calls:
        assert operation(tensor, *args).layout == operation(tensor.layout, *args)
    assert (cute.size(tensor, 1), cute.rank(tensor), cute.cosize(tensor)) == (6, 2, 24)


@pytest.mark.parametrize("operation", [cute.zipped_divide, cute.tiled_divide, cute.flat_divide])
def test_a_mask_follows_each_arrangement_of_a_divide(operation):
    # The mask of 3 rows in 4 splits leaves that the divided layout keeps whole.
    tile = cute.local_tile(cute.make_identity_tensor((3, 8)), (4, 8), (0, 0))
    data = cute.local_tile(cute.make_tensor(np.ones(32), Layout((3, 8), (1, 4))), (4, 8), (0, 0))
    divided = operation(cute.coalesce(data), 8)
    assert divided.shape == operation(Layout(32), 8).shape
    inside = [row < 3 for row, _ in tile]
    assert divided.in_bounds().numpy().ravel(order="F").tolist() == inside


@pytest.mark.parametrize("block", [cute.Tensor((4, 6)), cute.Swizzle(1, 0, 1), 0.5])
@pytest.mark.parametrize("operation", [cute.logical_product, cute.flat_product, cute.raked_product])
def test_a_product_takes_only_a_layout_as_its_block(operation, block):
    with pytest.raises(LayoutError, match="a product needs a Layout"):
        operation(block, Layout(2))


def test_a_padded_complement_reaches_the_end_of_a_shape():
    padded = Layout((2, 2), (1, 3))
    check_complement(padded, (4, 2), cute.complement(padded, (4, 2)))


def test_a_tiler_with_a_basis_stride_is_refused_even_where_it_never_steps():
    with pytest.raises(LayoutError, match="needs integer strides"):
        cute.logical_divide(Layout(4), Layout((2, 1), (1, cute.E(0))))
