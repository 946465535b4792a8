"""The numbers in pictures of layouts, tensors and their parts are those of the things drawn."""

import itertools
import re

import numpy as np
import pytest
import sympy

import cute_py as cute
from cute_py import Layout, Swizzle
from cute_py.errors import LayoutError
from cute_py.tensor import Device, Strided, from_strided
from cute_py.viz import draw
from tests.viz.reading import cells, labels, texts


def coords(*extents):
    return list(itertools.product(*map(range, extents)))


@pytest.mark.parametrize(
    "text",
    [
        "(4,8):(8,1)",
        "((2,3),(2,(2,2))):((1,40),(2,(8,4)))",
        "(3,4):(0,-2)",
        "Sw<2,1,2> o 3 o (8,8):(8,1)",
        f"(2,2):({2**70},1)",
    ],
)
def test_cells_hold_the_offsets(text):
    layout = Layout.parse(text)
    [grid] = cells(draw(text))
    assert labels(grid) == {c: str(layout(c)) for c in coords(*cute.product_each(layout.shape))}
    for cell in grid.values():
        coord, offset = cell.hint.split(" offset ")
        assert layout(Layout.parse(coord).shape) == int(offset) == int(cell.label)
    rows = [line for line in str(draw(text)).splitlines() if "│" in line]
    assert [re.findall(r"-?\d+", row)[1:] for row in rows] == [
        [str(layout(i, j)) for j in range(cute.size(layout, 1))] for i in range(len(rows))
    ]


def test_further_modes_are_panels():
    layout = Layout((2, 3, 2, 2), (1, 2, 100, 10))
    figure = draw(layout)
    assert texts(figure, "heading")[1:] == ["(:,:,0,0)", "(:,:,1,0)", "(:,:,0,1)", "(:,:,1,1)"]
    assert list(map(labels, cells(figure))) == [
        {c: str(layout(*c, panel % 2, panel // 2)) for c in coords(2, 3)} for panel in range(4)
    ]


def test_one_long_mode_wraps_and_no_mode_is_lost():
    strips = cells(draw(Layout(70, 3)))
    assert len(strips) == 3
    assert {c: x for s in strips for c, x in labels(s).items()} == {
        (0, i): str(3 * i) for i in range(70)
    }
    assert labels(*cells(draw(Layout(())))) == {(0, 0): "0"}
    assert "no elements" in texts(draw(Layout((3, 0))))


def test_outer_modes_have_wider_borders():
    [grid] = cells(draw(Layout((1, (2, 2, 2)))))
    steps = np.diff([grid[0, column].x for column in range(8)]).tolist()
    plain, inner, outer = sorted(set(steps))
    assert steps == [plain, inner, plain, outer, plain, inner, plain]


def test_basis_strides_give_coordinates():
    assert labels(*cells(draw("(2,3):(4@1,1@0)"))) == {
        (i, j): f"({j},{4 * i})" for i, j in coords(2, 3)
    }


@pytest.mark.parametrize("swizzle", [Swizzle(3, 3, 3), Swizzle(2, 0, -3), Swizzle(0, 2, 1)])
def test_a_swizzle_shows_one_period(swizzle):
    [grid] = cells(draw(swizzle))
    width = swizzle.period >> swizzle.bits
    assert len(grid) << swizzle.base == swizzle.period
    assert all(int(cell.label) == swizzle(i * width + j) for (i, j), cell in grid.items())


def test_symbols_give_a_formula():
    i, n = sympy.symbols("i N", positive=True, integer=True)
    assert texts(draw(Layout((i, (4, n)), (n + 1, (1, 0)))))[1:] == [
        "(j,(k0,k1)) → (N + 1)·j + k0",
        "0 ≤ j < i,  0 ≤ k0 < 4,  0 ≤ k1 < N",
    ]
    assert "(i,j) → Sw<3,3,3>(64·i + j)" in texts(draw("Sw<3,3,3> o 0 o (M,64):(64,1)"))
    assert "(i,j) → (N@0)·i + (1@1)·j" in texts(draw("(4,4):(N@0,1@1)"))
    with pytest.raises(LayoutError, match="depends on M"):
        draw("(M,4):(4,1)", dtype="f32")


@pytest.mark.parametrize(
    ("shape", "note"),
    [
        ((65536, 65536), "cropped to rows 0-31 of 65536, columns 0-15 of 65536"),
        ((2**70, 2), f"cropped to rows 0-31 of {2**70}"),
        ((2, 2, 2**40), f"cropped to panels 0-7 of {2**40}"),
        (10**9, f"cropped to elements 0-255 of {10**9}"),
    ],
)
def test_huge_layouts_are_cropped_with_a_note(shape, note):
    figure = draw(Layout(shape))
    assert " ".join(texts(figure, "bad")) == note
    assert note in str(figure)
    assert len(figure.svg.encode()) < 1_000_000


def test_64_by_64_is_whole():
    figure = draw(Layout((64, 64)))
    assert figure.svg.count("<title>") == 4096
    assert not texts(figure, "bad")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_host_tensor_shows_its_values(dtype):
    array = np.arange(48, dtype=dtype).reshape(6, 8)[::-1, 1::2]
    assert labels(*cells(draw(cute.from_dlpack(array)))) == {
        c: str(int(array[c])) for c in coords(6, 4)
    }


def test_overhang_is_never_read():
    array = np.arange(35).reshape(5, 7)
    [grid] = cells(draw(cute.local_tile(cute.from_dlpack(array), (4, 4), (1, 1))))
    assert {c: x.label for c, x in grid.items() if x.style != "overhang"} == {
        (0, j): str(array[4, 4 + j]) for j in range(3)
    }
    assert len(grid) == 16


def test_a_tensor_on_a_gpu_shows_offsets():
    array = Strided(256, cute.float32, (2, 3), (1, 2), Device("cuda", 0), None, False)
    assert labels(*cells(draw(from_strided(array)))) == {
        (i, j): str(i + 2 * j) for i, j in coords(2, 3)
    }


@pytest.mark.parametrize("shape", [(5, 5), (7, 10), (9, 4), (3, 2)])
@pytest.mark.parametrize(
    "make",
    [cute.Tensor, lambda s: cute.Tensor(s, layout=cute.ColMajor), cute.make_identity_tensor],
)
def test_every_tile_lies_in_its_place_with_its_overhang(shape, make):
    parent = make(shape)
    for m, n in coords(*cute.ceil_div(shape, (4, 4))):
        [grid] = cells(draw(cute.local_tile(parent, (4, 4), (m, n)), within=parent))
        assert {c: (x.detail, x.style == "overhang") for c, x in grid.items() if x.detail} == {
            (4 * m + i, 4 * n + j): (f"({i},{j})", 4 * m + i >= shape[0] or 4 * n + j >= shape[1])
            for i, j in coords(4, 4)
        }


@pytest.mark.parametrize("major", [cute.RowMajor, cute.ColMajor])
def test_overhang_is_not_mistaken_for_the_next_row(major):
    parent = cute.Tensor((3, 3), layout=major)
    cases = [((1, 2), (2, 1), (2, 3)), ((2, 1), (1, 2), (3, 2)), ((1, 4), (0, 0), (0, 3))]
    for tile, at, overhang in cases:
        [grid] = cells(draw(cute.local_tile(parent, tile, at), within=parent))
        assert [coord for coord, cell in grid.items() if cell.style == "overhang"] == [overhang]


def lit(figure):
    return {coord for coord, cell in cells(figure)[0].items() if cell.color}


def test_slices_and_partitions_light_their_elements():
    array = np.arange(48).reshape(6, 8)
    parent = cute.from_dlpack(array)
    row = {(2, j) for j in range(8)}
    assert lit(draw(parent[2, None], within=parent)) == row
    assert lit(draw(cute.slice_and_offset((2, None), parent.layout), within=parent.layout)) == row
    assert lit(draw(cute.from_dlpack(array[2]), within=parent)) == row
    part = cute.local_partition(parent, Layout((2, 4)), 3)
    assert lit(draw(part, within=parent)) == {divmod(value, 8) for value in part}
    swizzled = cute.make_tensor(
        cute.from_dlpack(array.ravel()), Layout.parse("Sw<1,1,2> o (6,8):(1,6)")
    )
    assert lit(draw(swizzled[2, None], within=swizzled)) == row


@pytest.mark.parametrize("make", [cute.Tensor, cute.make_identity_tensor])
def test_a_huge_parent_is_cropped_around_the_part(make):
    parent = make((65536, 65536))
    figure = draw(cute.local_tile(parent, (4, 4), (100, 9000)), within=parent)
    assert lit(figure) == {(400 + i, 36000 + j) for i, j in coords(4, 4)}


def test_what_lies_outside_the_parent_is_counted():
    assert "outside the parent: 2 elements" in texts(draw(Layout((4, 3)), within="10:1"))
    one, other = (cute.from_dlpack(np.zeros((4, 4))) for _ in range(2))
    with pytest.raises(LayoutError, match="is not a view of"):
        draw(one[0, None], within=other)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_value_reads_back_or_is_marked_as_rounded(dtype):
    values = [1000.5, 2049.5, 1.0001, 0.99999, 1 + 1e-7, 1 / 3, 1e-9, 3, np.inf, 65504]
    array = np.array([*values, np.finfo(dtype).max], dtype)
    figure = draw(cute.from_dlpack(array))
    shown = list(labels(*cells(figure)).items())
    for (_, index), label in shown:
        if label.startswith("~"):
            assert float(label[1:]) in (np.inf, pytest.approx(float(array[index]), rel=1e-3))
        else:
            assert dtype(label) == array[index]
    assert ((0, 0), "1000.5") in shown
    assert ("~: rounded" in str(figure)) == any("~" in label for _, label in shown)


def test_many_small_panels_are_whole():
    assert len(cells(draw("(2,2,2,3,3)"))) == 18
