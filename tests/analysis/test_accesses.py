"""Conflicts, sectors, vectors and swizzles of whole copies, against textbook cases."""

import functools

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout, LayoutError, RowMajor, Swizzle, analysis, atoms

COLUMNS, ROWS = Layout((32, 32), (1, 32)), Layout((32, 32), (32, 1))
SQUARE, TILE = Layout((32, 32), RowMajor), Layout((64, 64), RowMajor)
MMA = cute.make_tiled_mma(atoms.mma_sync("f16"), Layout((2, 2, 1)), (32, 32, 16))
READ = cute.make_tiled_copy_A(atoms.ldmatrix("f16"), MMA)


def by_rows(atom, threads=(16, 8)):
    return cute.make_tiled_copy(atom, Layout(threads, RowMajor), Layout((1, atom.values)))


WRITE = by_rows(atoms.async_copy("f16"))


def test_a_transpose_conflicts_unless_padded_or_swizzled():
    report = analysis.bank_conflicts(COLUMNS, SQUARE, "f32")
    assert report and (report.wavefronts, report.ideal, report.ways) == (1024, 32, 32)
    assert report.collisions == ((0, tuple(range(32)), tuple(range(0, 1024, 32))),)
    for memory in (Layout((32, 32), (33, 1)), cute.composition(Swizzle(5, 0, 5), SQUARE)):
        for access in (ROWS, COLUMNS):
            report = analysis.bank_conflicts(access, memory, "f32")
            assert not report and report.collisions == () and report.ways == 1
            assert str(report) == "no bank conflicts: 32 wavefronts of 4-byte accesses"


@pytest.mark.parametrize(("bits", "ways"), [(0, 8), (1, 4), (2, 2), (3, 1)])
def test_each_bit_of_swizzle_halves_the_conflicts_of_ldmatrix(bits, ways):
    memory = cute.composition(Swizzle(bits, 3, 3), TILE)
    report = analysis.bank_conflicts(READ, memory)
    # Two warps read each of the 64 matrices.
    assert (report.ways, report.wavefronts, report.ideal) == (ways, 128 * ways, 128)
    assert not analysis.bank_conflicts(WRITE, memory)


def test_a_transposing_ldmatrix_reads_along_the_other_mode():
    copy = cute.make_tiled_copy_B(atoms.ldmatrix("f16", transpose=True), MMA)
    assert analysis.bank_conflicts(copy, Layout((64, 64))).ways == 8
    assert not analysis.bank_conflicts(copy, cute.make_smem_layout((64, 64), "f16", cute.ColMajor))
    with pytest.raises(LayoutError, match="not contiguous"):
        analysis.bank_conflicts(copy, TILE)


def test_the_report_names_the_worst_instruction_and_its_lanes():
    # Only the last instruction reaches index 28, from where the memory skips 28 words.
    access = Layout(((8, 4, 2), 2), ((1, 0, 8), 16))
    shifted = cute.ComposedLayout(Layout((28, 2), (1, 56)), 0, Layout(32))
    assert str(analysis.bank_conflicts(access, shifted, "f32")).splitlines() == [
        "2-way bank conflicts: 5 wavefronts of 4-byte accesses, ideally 4",
        "worst is instruction 1 of warp 1:",
        "  bank 24: lanes 0, 4, 8, 12, 16, 20, 24, 28",
        "  bank 25: lanes 1, 5, 9, 13, 17, 21, 25, 29",
        "  bank 26: lanes 2, 6, 10, 14, 18, 22, 26, 30",
        "  bank 27: lanes 3, 7, 11, 15, 19, 23, 27, 31",
    ]


def test_only_loads_serve_paired_lanes_together():
    pairs = Layout(((2, 16), 4), ((0, 4), 1))
    assert analysis.bank_conflicts(pairs, Layout(64), "f32", vector=4).wavefronts == 2
    assert analysis.bank_conflicts(pairs, Layout(64), "f32", vector=4, store=True).wavefronts == 4


@functools.cache
def partitions(copy, side):
    """Return (thread, value) -> column-major index into a 64 × 64 tile."""
    indices = cute.from_dlpack(np.arange(64 * 64, dtype=np.int32).reshape(64, 64).T)
    parts = [getattr(copy.get_slice(t), f"partition_{side}") for t in range(cute.size(copy))]
    return np.array([part(indices).numpy().ravel("F") for part in parts])


@pytest.mark.parametrize(
    "memory",
    [TILE, Layout((64, 64, 2), (72, 1, 8192)), cute.composition(Swizzle(2, 3, 4), TILE)],
    ids=str,
)
@pytest.mark.parametrize(
    ("copy", "side", "matrices"),
    [
        (by_rows(atoms.vector_copy("f16", 16), (32, 2)), "S", 0),
        (by_rows(atoms.vector_copy("f16", 64), (16, 4)), "S", 0),
        (by_rows(atoms.async_copy("f16"), (32, 2)), "D", 0),
        (READ, "S", 4),
        (cute.make_tiled_copy_B(atoms.ldmatrix("f16", 1), MMA), "S", 1),
        (cute.make_tiled_copy_B(atoms.ldmatrix("f16", 2), MMA), "S", 2),
        (cute.make_tiled_copy_C(atoms.stmatrix("f16"), MMA), "D", 4),
    ],
)
def test_a_copy_costs_what_its_threads_partitions_do(copy, side, matrices, memory):
    vector = 8 if matrices else copy.atom.values
    stages = np.arange(0, cute.size(memory), 64 * 64)[:, None, None]
    starts = memory(partitions(copy, side)[:, ::vector] + stages)
    addresses = 2 * starts.swapaxes(1, 2).reshape(-1, 32)
    if matrices:
        expected = analysis.shared_wavefronts(
            addresses, np.arange(32) < 8 * matrices, 16, load=False
        )
    else:
        expected = analysis.shared_wavefronts(addresses, True, 2 * vector, load=side == "S")
        used, ideal = analysis.global_sectors(addresses, True, 2 * vector)
        found = analysis.sectors(copy, memory)
        assert (found.used, found.ideal) == (used.sum(), ideal.sum())
    report = analysis.bank_conflicts(copy, memory)
    assert (report.wavefronts, report.ideal) == (expected.actual.sum(), expected.ideal.sum())


def test_a_tile_and_its_layout_are_repeated_as_a_copy_is():
    pair, padded = cute.make_layout_tv(Layout((32, 2), RowMajor), (1, 8)), Layout((64, 64), (80, 1))
    copy = by_rows(atoms.vector_copy("f16"), (32, 2))
    assert analysis.bank_conflicts(pair, TILE, "f16", vector=8) == analysis.bank_conflicts(
        copy, TILE
    )
    assert analysis.sectors(pair, padded, "f16", vector=8).used == 64 * 4
    assert analysis.widest_vector(pair, padded, "f16") == 8
    # A quarter-warp moves 32 bytes of each of four rows, where ldmatrix takes 16 of each of eight.
    assert analysis.find_swizzle(pair, TILE, "f16", vector=8) == Swizzle(2, 4, 2)
    assert analysis.find_swizzle((pair, READ), TILE, vector=8, dtype="f16") is None


def test_sectors_of_rows_columns_and_a_shifted_row():
    assert (
        str(analysis.sectors(ROWS, SQUARE, "f32")) == "coalesced: 128 sectors for 4-byte accesses"
    )
    assert analysis.sectors(COLUMNS, SQUARE, "f32").efficiency == 1 / 8
    assert analysis.sectors(COLUMNS, SQUARE, "f32", vector=4).efficiency == 1 / 2
    shifted = analysis.sectors(Layout(32), cute.Tensor((2, 33))[1, None])
    assert (shifted.used, shifted.ideal) == (5, 4)


def test_lanes_in_the_overhang_or_past_the_last_thread_are_idle():
    assert analysis.sectors(WRITE, Layout((20, 64), RowMajor)).used == 20 * 4
    corner = cute.local_tile(cute.Tensor((36, 72), "f16"), (32, 64), (1, 1))
    assert analysis.sectors(WRITE, corner).used == 4
    assert analysis.bank_conflicts(Layout(5), SQUARE, "f32").ways == 5


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        (TILE, 8),
        (Layout((64, 64)), 1),
        (Layout((64, 64), (68, 1)), 4),
        (Layout((64, 64), (65, 1)), 1),
        (Layout((64, 62), (64, 1)), 2),
        (cute.composition(Swizzle(3, 3, 3), TILE), 8),
        (cute.composition(Swizzle(3, 1, 5), TILE), 2),
        (cute.from_dlpack(np.zeros((64, 72), np.float16)[:, 2:66]), 2),
    ],
    ids=str,
)
def test_widest_vector(memory, expected):
    assert analysis.widest_vector(WRITE, memory) == expected
    tv = cute.TiledCopy(atoms.vector_copy("f16", 16 * expected), WRITE.layout_tv, WRITE.tiler)
    assert analysis.sectors(tv, memory).width == 2 * expected
    if expected < 8:
        with pytest.raises(LayoutError, match=r"aligned|alignment|partly out of bounds"):
            analysis.sectors(WRITE, memory)


@pytest.mark.parametrize("columns", [16, 32, 64])
def test_find_swizzle_picks_the_one_that_the_hardware_follows(columns):
    write = by_rows(atoms.async_copy("f16"), (1024 // columns, columns // 8))
    found = analysis.find_swizzle([write, READ], Layout((128, columns), RowMajor))
    assert found == cute.make_smem_layout((128, columns), "f16").outer


@pytest.mark.parametrize(
    ("layout", "dtype", "vector"),
    [(SQUARE, "f32", 1), (SQUARE, "f32", 4), (SQUARE, "f16", 2), (SQUARE, "f64", 1)],
)
def test_a_found_swizzle_keeps_its_promises(layout, dtype, vector):
    swizzle = analysis.find_swizzle([ROWS, COLUMNS], layout, dtype, vector=[1, vector])
    memory = cute.composition(swizzle, layout)
    assert sorted(memory(i) for i in range(1024)) == list(range(1024))
    assert not analysis.bank_conflicts(ROWS, memory, dtype)
    assert not analysis.bank_conflicts(COLUMNS, memory, dtype, vector=vector)


def test_find_swizzle_when_none_is_needed_or_none_exists():
    assert analysis.find_swizzle(ROWS, SQUARE, "f32") == Swizzle(0, 0, 0)
    # Whole 16-byte vectors leave a column only 8 banks.
    vectors = Layout(((8, 4), (4, 8)), ((128, 1), (32, 4)))
    assert analysis.find_swizzle([vectors, COLUMNS], SQUARE, "f32", vector=[4, 1]) is None
    # A lone column has no other banks to move to.
    assert analysis.find_swizzle(Layout(32), Layout(32, 32), "f32") is None


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: analysis.bank_conflicts(ROWS, SQUARE), "type of the elements"),
        (lambda: analysis.bank_conflicts(READ, TILE, "f32"), "different sizes"),
        (lambda: analysis.bank_conflicts(TILE, READ), "needs a layout or a tensor"),
        (lambda: analysis.bank_conflicts(ROWS, Layout(64), "f32"), "reaches the indices"),
        (lambda: analysis.bank_conflicts(ROWS, SQUARE, "f32", vector=4), "thread 0 has the"),
        (lambda: analysis.bank_conflicts(ROWS, SQUARE, "f32", vector=8), r"allow \[1, 2, 4\]"),
        (lambda: analysis.bank_conflicts(READ, TILE, vector=2), "moves 8 elements"),
        (lambda: analysis.bank_conflicts(READ, Layout(4096)), "more modes"),
        (lambda: analysis.bank_conflicts(READ, Layout((0, 8))), "empty"),
        (lambda: analysis.sectors(READ, TILE), "not global"),
        (lambda: analysis.sectors(WRITE, Layout((1 << 20, 1 << 20))), "one tile"),
        (lambda: analysis.find_swizzle([], TILE, "f16"), "at least one"),
        (lambda: analysis.find_swizzle([READ], TILE, vector=[8, 8]), "one entry for each"),
        (lambda: analysis.find_swizzle(READ, cute.make_smem_layout((64, 64), "f16")), "inner"),
        (lambda: analysis.find_swizzle(READ, Layout((4096, 4096))), "shared memory"),
    ],
)
def test_refusals(ask, message):
    with pytest.raises(LayoutError, match=message):
        ask()
