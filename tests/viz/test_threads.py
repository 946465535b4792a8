"""Pictures of threads and banks agree with enumeration and with the ISA's formulas."""

import itertools
import re

import pytest

import cute_py as cute
from cute_py import Layout
from cute_py.errors import LayoutError
from cute_py.viz import draw
from tests.viz.gallery import ldmatrix_copy
from tests.viz.reading import cells, labels, texts


def owners(grid):
    return {coord: (cell.label, cell.detail) for coord, cell in grid.items()}


def enumerated(tile, layout):
    found = {}
    for thread, value in itertools.product(*map(range, cute.product_each(layout.shape))):
        found.setdefault(cute.idx2crd(layout(thread, value), tile), []).append((thread, value))
    return {
        coord: (f"T{held[0][0]}{'+' * (len(held) > 1)}", f"V{held[0][1]}")
        for coord, held in found.items()
    }


@pytest.mark.parametrize(
    "pair",
    [
        cute.make_layout_tv(Layout((4, 4), (4, 1)), Layout((2, 3))),
        ((4, 8), Layout(((4, 2), 4), ((1, 0), 8))),
    ],
)
def test_ownership_with_replicas_and_gaps(pair):
    [grid] = cells(draw(pair))
    unowned = dict.fromkeys(itertools.product(*map(range, pair[0])), ("·", ""))
    assert owners(grid) == unowned | enumerated(*pair)
    held = {(cell.label, cell.group) for cell in grid.values()}
    assert len(held) == len(dict(held)) == len({group for _, group in held})


def test_a_huge_tile_is_not_enumerated():
    tile, layout = cute.make_layout_tv(Layout((16, 16)), Layout((4096, 4096)))
    for coord, (thread, value) in owners(*cells(draw((tile, layout)))).items():
        assert cute.idx2crd(layout(int(thread[1:]), int(value[1:])), tile) == coord


def test_threads_that_leave_their_tile_are_refused():
    with pytest.raises(LayoutError, match=r"0 to 31, but the tile \(4,4\) has 16"):
        draw(((4, 4), Layout((8, 4))))


def test_an_mma_is_in_place():
    a, b, c = cells(draw(cute.atoms.mma_sync("f16")))
    assert (len(a), len(b), len(c)) == (256, 128, 128)
    for (m, k), cell in a.items():
        assert cell[:2] == (f"T{m % 8 * 4 + k % 8 // 2}", f"V{k % 2 + m // 8 * 2 + k // 8 * 4}")
    for (k, n), cell in b.items():
        assert cell[:2] == (f"T{n * 4 + k % 8 // 2}", f"V{k % 2 + k // 8 * 2}")
    for (m, n), cell in c.items():
        assert cell[:2] == (f"T{m % 8 * 4 + n // 2}", f"V{n % 2 + m // 8 * 2}")
        assert (cell.y, cell.x) == (a[m, 0].y, b[0, n].x)


def test_a_tiled_mma_shows_replicas():
    mma = cute.make_tiled_mma(cute.atoms.mma_sync("f16"), (2, 2, 1))
    a, b, c = map(owners, cells(draw(mma)))
    for name, grid in zip("ABC", (a, {(n, k): x for (k, n), x in b.items()}, c), strict=True):
        assert grid == enumerated(mma.tile(name), mma.layout_tv(name))


def test_warpgroups_read_shared_operands_as_one():
    figure = draw(cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", 8), (1, 2, 1)))
    a, b, _ = cells(figure)
    assert {(x.label, x.hint.split(" ", 1)[1]) for x in a.values()} == {
        ("G0+", "threads 0-127, 128-255")
    }
    assert labels(b) == {(k, n): f"G{n // 8}" for k in range(16) for n in range(16)}
    assert texts(draw(cute.atoms.warpgroup_mma("f16", 256)), "bad") == ["cropped to N 0-15 of 256"]


def test_a_copy_has_a_source_and_a_destination():
    source, destination = cells(draw(cute.atoms.ldmatrix("f16")))
    everywhere = list(itertools.product(range(32), range(8)))
    assert owners(source) == {(i, j): (f"T{i}", f"V{j}") for i, j in everywhere}
    assert owners(destination) == {
        (i, j): (f"T{i % 8 * 4 + j // 2}", f"V{i // 8 * 2 + j % 2}") for i, j in everywhere
    }
    copy = ldmatrix_copy()
    where = cute.make_identity_tensor((16, 16))
    for grid, side in zip(cells(draw(copy)), ("partition_S", "partition_D"), strict=True):
        assert owners(grid) == {
            coord: (f"T{thread}", f"V{value}")
            for thread in range(32)
            for value, coord in enumerate(getattr(copy.get_slice(thread), side)(where))
        }


@pytest.mark.parametrize(("dtype", "size"), [("i8", 1), ("f16", 2), ("f32", 4)])
def test_banks(dtype, size):
    layout = Layout((8, 32), (33, 1))
    assert owners(*cells(draw(layout, dtype=dtype))) == {
        (i, j): (str(layout(i, j)), f"b{layout(i, j) * size // 4 % 32}")
        for i in range(8)
        for j in range(32)
    }


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("(16,64):(64,1)", "8-way bank conflicts"),
        ("Sw<3,3,3> o (16,64):(64,1)", "no bank conflicts"),
    ],
)
def test_an_ldmatrix_marks_its_conflicts(text, verdict):
    layout = Layout.parse(text)
    figure = draw(text, access=ldmatrix_copy())
    [grid] = cells(figure)
    read = {(lane % 16, lane // 16 * 8): f"T{lane}" for lane in range(32)}
    assert verdict in texts(figure)
    assert len(grid) == 16 * 8
    for (i, j), cell in grid.items():
        bank = layout(i, j) // 2 % 32
        assert cell[:2] == (read.get((i, j), ""), f"b{bank}-{bank + 3}")
        assert f"offset {layout(i, j)}, bank {bank}-{bank + 3}, " in cell.hint
        assert cell.hint.split("thread ")[1].split(",")[0] == str(i + j % 16 * 2)
        assert (cell.style == "marked") == ((i, j) in read and verdict[0] == "8")


def test_the_worst_warp_is_the_one_shown():
    # The swizzle moves only the second warp's upper lanes, onto the banks of its lower ones.
    memory = Layout.parse("Sw<1,4,2> o (32,2):(1,48)")
    figure = draw(memory, dtype="f32", access=Layout(64))
    by_warp = [[memory(lane, warp) % 32 for lane in range(32)] for warp in range(2)]
    assert [len(set(banks)) for banks in by_warp] == [32, 16]
    assert {c: x.label for c, x in cells(figure)[0].items() if x.style == "marked"} == {
        (lane, 1): f"T{32 + lane}" for lane in range(32)
    }
    assert "2-way bank conflicts" in texts(figure)


@pytest.mark.parametrize(("store", "phases"), [(False, 1), (True, 2)])
def test_vector_and_store_reach_the_count(store, phases):
    # Neighbours share an address, so a load serves twice the lanes that a store does.
    access = Layout(((2, 16), 2), ((0, 2), 1))
    memory = Layout(32)
    figure = draw(memory, dtype="f32", access=access, vector=2, store=store)
    assert re.search(f"{phases} wavefronts? of 8-byte accesses", str(figure))
    assert ("T0-15, T16-31" in str(figure)) == store


def test_an_access_by_name():
    tile = Layout((16, 64), (64, 1))
    meant = draw(tile, access=ldmatrix_copy())
    assert draw(tile, access="ldmatrix", dtype="f16").svg == meant.svg
    assert "8-way" in str(draw(cute.Tensor((16, 64), "f16"), access="ldmatrix"))


def test_phases_and_colours_are_explained():
    figure = draw("(16,64):(64,1)", access=ldmatrix_copy())
    notes = " ".join(texts(figure, "note"))
    assert "within a phase: T0-7, T8-15, T16-23, T24-31" in notes
    for cell in cells(figure)[0].values():
        assert not cell.label or f"phase {int(cell.label[1:]) // 8}" in cell.hint
    banks = draw("(4,8):(8,1)", dtype="f32")
    assert "a colour is 4 banks" in " ".join(texts(banks, "note"))
    colours = {(int(cell.detail[1:]) // 4, cell.color) for cell in cells(banks)[0].values()}
    assert len(colours) == len({colour for _, colour in colours}) == 8
