"""Loads, stores, gathers and atomics of tiles."""

import pickle
import re

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal, on_each_device, run
from tests.tile.harness import integers


@tile.kernel
def copy_kernel(x, y, shape):
    place = cute.block_idx()[:2]
    tile.store(y, tile.load(x, shape, place), place)


def details(choices, operation):
    return [choice.detail for choice in choices if choice.operation == operation]


@on_each_device
@pytest.mark.parametrize("shape", [(16, 64), (5, 24), (1, 1)])
def test_ragged_tiles_leave_the_surroundings_alone(device, shape):
    x, around = normal((21, 40), "f16"), np.full((23, 48), 7, np.float32)
    run(
        device, copy_kernel.launch, x, around[1:22, 4:44], shape, grid=cute.ceil_div(x.shape, shape)
    )
    np.testing.assert_array_equal(around, np.pad(x, ((1, 1), (4, 4)), constant_values=7))


@pytest.mark.parametrize(("columns", "size"), [(64, 16), (63, 2)])
def test_vectors_follow_the_alignment(columns, size):
    x = cute.Tensor((64, columns), "f16", dynamic=True)
    choices = copy_kernel.choices(x, x, (64, 64))
    assert [x.detail for x in choices if x.layout] == [f"{size}-byte accesses, masked"] * 2


@on_each_device
@pytest.mark.parametrize("length", [1, 1023, 2051])
def test_an_odd_length_is_vectorised_up_to_its_end(device, length):
    @tile.kernel
    def double(x, y):
        place = cute.block_idx().x
        tile.store(y, 2 * tile.load(x, 1024, place), place)

    x, around = normal(length, "f16"), integers(2064, "f16", low=7, high=8)
    run(device, double.launch, x, around[:length], grid=cute.ceil_div(length, 1024))
    np.testing.assert_array_equal(around, np.pad(2 * x, (0, 2064 - length), constant_values=7))
    odd = cute.Tensor(2051, "f16", dynamic=True)
    assert details(double.choices(odd, odd), "load") == ["16-byte accesses, masked"]


@pytest.mark.parametrize("dtype", ["i8", "f16", "f32", "f64"])
def test_a_transposing_copy_is_coalesced_and_free_of_conflicts(dtype):
    x, y = normal((128, 128), dtype), normal((128, 128), dtype, 1).T
    with cute.simulation(profile=True) as simulated:
        copy_kernel.launch(x, y, (64, 64), grid=(2, 2))
    profile = simulated.profile
    np.testing.assert_array_equal(x, y)
    assert profile.sectors == profile.ideal_sectors
    assert profile.wavefronts == profile.ideal_wavefronts > 0


@on_each_device
def test_earlier_modes_are_plain_indices_and_a_number_is_a_tile(device):
    @tile.kernel
    def row_sums(x, sums):
        i, j = cute.block_idx()[:2]
        tile.store(sums, tile.load(x, 100, (i, j, 0)).sum(), (i, j))

    x, sums = np.arange(600).reshape(2, 3, 100), np.zeros((2, 3), np.float64)
    run(device, row_sums.launch, x, sums, grid=(2, 3))
    np.testing.assert_array_equal(sums, x.sum(2))


@on_each_device
def test_a_block_reads_what_it_has_stored(device):
    @tile.kernel
    def transpose_often(x, count):
        for _ in cute.range(count):
            tile.store(x, tile.load(x, (32, 32)).T + 1)
        tile.store(x, tile.gather(x, (31 - tile.arange(32)[:, None], tile.arange(32))))

    x = np.arange(1024).reshape(32, 32)
    expected = x.T[::-1] + 3
    run(device, transpose_often.launch, x, 3, grid=1, block=128)
    np.testing.assert_array_equal(x, expected)


@on_each_device
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
def test_gather_fills_what_is_out_of_range(device, dtype):
    @tile.kernel
    def lookup(table, ids, out):
        rows = tile.load(ids, 6)
        tile.store(out, tile.gather(table, (rows[:, None], tile.arange(5)), fill=-1))

    table, out = np.arange(20.0).reshape(4, 5), np.zeros((6, 5))
    ids = np.array([3, -1, 0, 4, np.iinfo(dtype).max, 3]).astype(dtype)
    run(device, lookup.launch, table, ids, out, grid=1)
    np.testing.assert_array_equal(out[[0, 2, 5]], table[[3, 0, 3]])
    assert (out[[1, 3, 4]] == -1).all()


@on_each_device
@pytest.mark.parametrize(
    ("mask", "size"),
    [
        (lambda i, j, n: i % 3 != 0, 16),
        (lambda i, j, n: (i + j) % 3, 2),
        (lambda i, j, n: j < 5, 16),
        (lambda i, j, n: (j > n) & (j < n + 3 + i), 16),
        (lambda i, j, n: j % 3 == 0, 2),
        (lambda i, j, n: n > 1, 16),
        (lambda i, j, n: n > 2, 16),
    ],
)
def test_masks_keep_vectors_if_they_cut_few_of_them(device, mask, size):
    @tile.kernel
    def masked(x, y, z, n):
        wanted = mask(tile.arange(30)[:, None], tile.arange(64), n)
        tile.store(y, tile.load(x, (30, 64), fill=-1, mask=wanted))
        tile.store(
            z, 60 // tile.load(x, (30, 64), mask=mask(tile.arange(30)[:, None], 1, 9)), mask=wanted
        )

    x = np.random.default_rng(0).integers(1, 9, (21, 40), np.int16)
    y, z = np.zeros((2, 21, 40), np.int16)
    run(device, masked.launch, x, y, z, 2, grid=1)
    wanted = mask(*np.indices(x.shape), 2)
    np.testing.assert_array_equal(y, np.where(wanted, x, -1))
    divisors = np.where(mask(np.arange(21)[:, None], 1, 9), x, 1)
    np.testing.assert_array_equal(z, np.where(wanted, 60 // divisors, 0))
    choices = masked.choices(x, y, z, 2)
    assert details(choices, "load")[0] == details(choices, "store")[1]
    assert details(choices, "load")[0] == f"{size}-byte accesses, masked"


@on_each_device
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("columns", "width", "size"),
    [
        (lambda j, n: j, 40, 16),
        (lambda j, n: n * 8 + j - 24, 40, 16),
        (lambda j, n: (j + 2 * n)[None, :], 40, 4),
        (lambda j, n: j + n, 40, 2),
        (lambda j, n: 32 - j, 40, 2),
        (lambda j, n: 2 * j, 40, 2),
        (lambda j, n: j, 39, 2),
    ],
)
def test_rows_are_gathered_and_scattered_as_vectors(device, order, columns, width, size):
    @tile.kernel
    def route(x, picks, found, y, n):
        rows = tile.load(picks, 30)[:, None]
        indices = (rows, columns(tile.arange(48), n))[:: 1 if order == "C" else -1]
        values = tile.gather(x, indices, fill=-1, mask=rows != 4)
        tile.store(found, values)
        tile.scatter(y, indices, values)

    x, found = normal((24, width), "f16"), np.zeros((30, 48), np.float16)
    y, picks = np.zeros_like(x), np.random.default_rng(0).permutation(30) - 2
    arguments = (x, picks, found, y, 2) if order == "C" else (x.T, picks, found, y.T, 2)
    run(device, route.launch, *arguments, grid=1)
    i, j = np.broadcast_arrays(picks[:, None], columns(np.arange(48), 2))
    inside = (i >= 0) & (i < 24) & (j >= 0) & (j < width)
    expected = np.where(inside & (i != 4), x[i * inside, j * inside], -1)
    np.testing.assert_array_equal(found, expected)
    written = np.zeros_like(x)
    written[i[inside], j[inside]] = expected[inside]
    np.testing.assert_array_equal(y, written)
    for operation in ("gather", "scatter"):
        assert details(route.choices(*arguments), operation) == [f"{size}-byte accesses, masked"]


@on_each_device
@pytest.mark.parametrize("mask", [lambda i, j: i != 1, lambda i, j: j != 1])
def test_an_atomic_scatter_of_rows(device, mask):
    @tile.kernel
    def add_rows(y, old):
        i, j = tile.arange(16)[:, None], tile.arange(64)
        tile.store(old, tile.scatter(y, (15 - i, j), i * j, mask=mask(i, j), atomic="add"))

    y, old = normal((16, 64)).round(), normal((16, 64))
    start, (i, j) = y[::-1].copy(), np.indices(y.shape)
    run(device, add_rows.launch, y, old, grid=1)
    np.testing.assert_array_equal(y[::-1], start + i * j * mask(i, j))
    np.testing.assert_array_equal(old, start * mask(i, j))


def test_gathered_rows_reach_the_compiler_as_vectors(nvrtc):
    @tile.kernel
    def lookup(x, picks, y):
        tile.store(y, tile.gather(x, (tile.load(picks, 16)[:, None], tile.arange(128))))

    x, picks = cute.Tensor((64, 128), "f16", dynamic=True), cute.Tensor(16, "i32")
    ptx = cute.compile(lookup, x, picks, x, grid=1).asm["ptx"]
    assert "ld.global.v4" in ptx and not re.search(r"ld\.global\.[bu]16", ptx)


@on_each_device
@pytest.mark.parametrize("width", [3, 100, 512])
def test_atomics_count_each_element_once(device, width):
    @tile.kernel
    def tally(x, counts, peaks, width: cute.Constexpr):
        values = tile.load(x, width, cute.block_idx().x, fill=-1)
        tile.scatter(counts, values, 1, mask=values != 2, atomic="add")
        tile.store(peaks, values, atomic="max")

    x = np.random.default_rng(0).integers(0, 10, 2 * width - 1, np.int32)
    counts, peaks = np.zeros(8, np.int32), np.zeros(width, np.int32)
    run(device, tally.launch, x, counts, peaks, width, grid=2)
    np.testing.assert_array_equal(counts, np.bincount(x[x != 2], minlength=10)[:8])
    np.testing.assert_array_equal(peaks, np.append(x, 0).reshape(2, -1).max(0))


@on_each_device
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (2, 32), (40, 64)])
@pytest.mark.parametrize(("name", "update"), [("add", np.add), ("max", np.maximum)])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_an_atomic_store_gives_every_thread_the_old_values(device, shape, name, update, dtype):
    @tile.kernel
    def exchange(x, y, before, totals):
        values = tile.load(y, shape)
        old = tile.store(x, values, mask=values != 3, atomic=name)
        tile.store(before, old.T)
        totals[cute.thread_idx().x] = old.sum()

    x, y = np.random.default_rng(0).integers(1, 9, (2, *shape)).astype(dtype)
    start, before, totals = x.copy(), np.zeros(shape[::-1], dtype), np.zeros(128, dtype)
    run(device, exchange.launch, x, y, before, totals, grid=1, block=128)
    np.testing.assert_array_equal(x, np.where(y != 3, update(start, y), start))
    np.testing.assert_array_equal(before.T, start * (y != 3))
    np.testing.assert_array_equal(totals, before.sum())


@on_each_device
@pytest.mark.parametrize("width", [5, 300])
def test_an_atomic_scatter_hands_out_places(device, width):
    @tile.kernel
    def rank(keys, counts, places):
        own = cute.block_idx().x
        tile.store(places, tile.scatter(counts, tile.load(keys, width, own), 1, atomic="add"), own)

    keys = np.random.default_rng(0).integers(0, 3, 2 * width, np.int32)
    counts, places = np.zeros(3, np.int32), np.zeros_like(keys)
    run(device, rank.launch, keys, counts, places, grid=2)
    for key in range(3):
        assert sorted(places[keys == key]) == list(range((keys == key).sum()))


@on_each_device
def test_old_values_follow_the_programs_order(device):
    @tile.kernel
    def count(x, seen):
        for i in cute.range(3):
            places = (tile.arange(128) + 32 * i) % 128
            tile.store(seen, tile.scatter(x, places, 1, atomic="add"), (i, 0))

    x, seen = np.zeros(128, np.int32), np.zeros((3, 128), np.int32)
    run(device, count.launch, x, seen, grid=1, block=128)
    assert (seen == np.arange(3)[:, None]).all() and details(count.choices(x, seen), "barrier")


def test_old_values_cost_nothing_unless_they_are_used(nvrtc):
    @tile.kernel
    def add(x, y, is_used: cute.Constexpr):
        old = tile.store(x, tile.arange(8), atomic="add")
        later = tile.scatter(x, tile.arange(8), 1, atomic="add")
        tile.store(y, old + later if is_used else 0)

    x = cute.Tensor(8, "i32")
    unused, used = (cute.compile(add, x, x, flag, grid=1).asm["ptx"] for flag in (False, True))
    assert "atom." in used and "shared" in used
    assert "red." in unused and not any(word in unused for word in ("atom.", "shared", "bar."))


def test_a_scatter_to_one_place_is_a_race():
    @tile.kernel
    def clash(y):
        tile.scatter(y, tile.arange(64) // 2, tile.arange(64))

    with pytest.raises(cute.RaceError):
        clash.launch(np.zeros(32, np.int32), grid=1)


def test_offsets_past_32_bits(nvrtc):
    x = cute.Tensor((1 << 20, 1 << 13), "f16", dynamic=True)
    assert "long long" in cute.compile(copy_kernel, x, x, (8, 64), grid=1).asm["cuda"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, counts: tile.store(counts, tile.load(x, 4), atomic="add"), "truncate"),
        (lambda x, counts: tile.scatter(counts, tile.arange(4), 0.5, atomic="max"), "truncate"),
        (lambda x, counts: tile.store(x, tile.load(counts, 8, fill=0.5)), "fill 0.5"),
        (lambda x, counts: tile.store(x, tile.load(counts, 8, fill=-np.inf)), r"dtype\.min"),
        (lambda x, counts: tile.store(x, 7.0, mask=tile.arange(4) > 1), r"tile\.full"),
    ],
)
def test_values_that_would_be_lost_are_refused(mistake, message):
    @tile.kernel
    def kernel(x, counts):
        mistake(x, counts)

    with pytest.raises(cute.CuteError, match=message):
        kernel.launch(np.ones(4, np.float32), np.zeros(4, np.int32), grid=1)


def test_functions_and_kernels_are_pickled_by_name():
    for function in (copy_kernel, cute.matmul, cute.ops.softmax):
        assert pickle.loads(pickle.dumps(function)) is function
