"""Masks, spans and swizzles where a plausible shortcut gives a wrong answer."""

import contextlib

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout, Swizzle, testing
from cute_py.testing.evaluation import values
from tests.devices import on_each_device, run


def test_the_overhang_of_a_divide_is_masked():
    tiles = cute.logical_divide(cute.from_dlpack(np.arange(10)), Layout(4))
    inside = tiles.in_bounds().numpy().ravel("F")
    assert [offset for offset in values(tiles.layout) if not inside[offset]] == [10, 11]


def test_a_tile_divided_again_is_masked_at_its_own_end():
    tile = cute.local_tile(cute.from_dlpack(np.arange(1000)), 100, 0)
    inside = cute.logical_divide(tile, 32).in_bounds().numpy().ravel("F")
    assert np.flatnonzero(~inside).tolist() == list(range(100, 128))


@pytest.mark.parametrize(("fill", "first"), [(-np.inf, 0.665), (0, 0.0013)])
def test_softmax_of_a_ragged_tile_depends_on_the_fill(fill, first):
    tile = cute.local_tile(cute.from_dlpack(np.array([-5.0, -6.0, -7.0])), 8, 0)
    weights = np.exp(tile.load(fill=fill).numpy())
    assert weights.size == 8
    assert weights.flat[0] / weights.sum() == pytest.approx(first, rel=0.04 if fill == 0 else 1e-3)


@pytest.mark.parametrize("layout", [Layout((3, 2), (1, 8)), Layout((2, 3), (1, 5))])
def test_a_left_inverse_steps_over_gaps(layout):
    testing.check_left_inverse(layout, cute.left_inverse(layout))


def test_a_backward_layout_spans_the_offsets_below_zero():
    backward = Layout(4, -1)
    assert [backward(index) for index in range(4)] == [0, -1, -2, -3]
    assert cute.cosize(backward) == 4


@pytest.mark.parametrize(
    ("width", "swizzle", "offset", "swizzled"),
    [(1, Swizzle(3, 4, 3), 128, 144), (2, Swizzle(3, 3, 3), 64, 72), (4, Swizzle(3, 2, 3), 32, 36)],
)
def test_the_128_byte_swizzle_depends_on_the_unit(width, swizzle, offset, swizzled):
    assert swizzle(offset) == swizzled
    in_bytes = cute.composition(Swizzle(3, 4, 3), Layout((8, 128), cute.RowMajor))
    assert cute.upcast(in_bytes, width).outer == swizzle
    assert cute.make_smem_layout((8, 128 // width), f"int{8 * width}").outer == swizzle


def test_a_swizzled_tile_is_aligned_to_its_period():
    assert Swizzle(3, 4, 3)(128) - 128 == 16  # where element 0 of a tile at byte 128 would land
    alignments = []

    @cute.kernel
    def kernel():
        cute.make_smem_tensor(128, "int8")
        tile = cute.make_smem_tensor(cute.make_smem_layout((8, 64), "int16"), "int16")
        alignments.append((tile.engine.alignment, tile.engine.buffer.start))

    kernel.launch(grid=1, block=1)
    assert alignments == [(1024, 1024)]


@on_each_device
def test_a_run_time_column_and_stride_go_inside_the_swizzle(device):
    @cute.kernel
    def kernel(out, column, pitch):
        swizzled = cute.composition(Swizzle(2, 0, 2), Layout((5, 3), (pitch, 1)))
        for row in range(5):
            out[row] = swizzled(None, column)(row)

    out = np.zeros(5, np.int32)
    run(device, kernel.launch, out, 1, 3, grid=1, block=1)
    assert out.tolist() == [1, 5, 6, 8, 14]


@pytest.mark.parametrize("dtype", [cute.int32, cute.float8_e4m3])
def test_a_swizzled_tensor_loads_fills_and_prints_in_logical_order(dtype):
    storage = np.arange(16).astype(dtype.numpy)
    tensor = cute.make_tensor(storage, cute.composition(Swizzle(2, 0, 2), Layout((4, 4), (4, 1))))
    logical = [[0, 1, 2, 3], [5, 4, 7, 6], [10, 11, 8, 9], [15, 14, 13, 12]]
    assert tensor.load().numpy().tolist() == logical
    assert str(tensor.layout) in str(tensor)
    assert str(tensor.numpy()) == str(np.array(logical).astype(dtype.numpy))
    tensor[:, 1].fill(0)
    assert np.flatnonzero(storage == 0).tolist() == [0, 1, 4, 11, 14]


@pytest.mark.parametrize(
    ("layout", "tiler"),
    [
        ("(3,2):(1,22)", "(2,4):(12,2)"),
        ("(5,3):(20,10)", "(5,3):(20,1)"),
        ("(4,4):(19,36)", "(3,2):(1,24)"),
    ],
)
def test_a_divide_does_not_both_round_up_a_mode_and_step_over_it(layout, tiler):
    with pytest.raises(cute.LayoutError, match="cannot divide"):
        cute.logical_divide(Layout.parse(layout), Layout.parse(tiler))


def test_divides_by_tilers_that_reach_far_past_the_end_are_lawful_or_refused():
    random, accepted = np.random.default_rng(0), 0
    for _ in range(3000):
        layout = Layout(random.integers(1, 8, 2), random.integers(0, 40, 2))
        (a, b), (step, gap) = random.integers(1, 6, 2), random.integers(1, 5, 2)
        tiler = Layout((a, b), (step, step * a * gap))
        with contextlib.suppress(cute.LayoutError):
            testing.check_logical_divide(layout, tiler, cute.logical_divide(layout, tiler))
            accepted += 1
    assert accepted > 500


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: cute.size(np.ones((4, 8), int)), "from_dlpack"),
        (lambda: cute.zipped_divide(np.ones((4, 8)), (2, 2)), "from_dlpack"),
        (lambda: cute.slice_and_offset(Layout((4, 8)), (1, None)), r"\(coord, layout\)"),
    ],
)
def test_an_argument_of_the_wrong_kind_gets_a_way_out(mistake, advice):
    with pytest.raises(cute.LayoutError, match=advice):
        mistake()
