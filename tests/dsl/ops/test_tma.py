"""TMA loads and stores, on raw mbarriers."""

import math

import numpy as np
import pytest

import cute_py as cute
from cute_py import ColMajor, Layout, RowMajor
from tests.devices import on_each_device, run

GUARD = -1


def numbered(shape, dtype=np.int16):
    return np.arange(math.prod(shape)).astype(dtype).reshape(shape)


def ready_barrier(synchronise=cute.sync_threads):
    barrier = cute.make_mbarriers(1)[0]
    barrier.init(1)
    cute.fence_mbarrier_init()
    synchronise()
    return barrier


@cute.kernel
def relay_kernel(load, store, dtype):
    shared, barrier = cute.make_smem_tensor(load.smem_layout, dtype), ready_barrier()
    shape = cute.product_each(shared.shape)
    coord = tuple(cute.block_idx())[: len(shape)]
    barrier.arrive(expect_bytes=load.tile_bytes)
    cute.copy(load, cute.local_tile(load.tensor, shape, coord), shared, barrier=barrier)
    barrier.wait(0)
    cute.copy(store, shared, cute.local_tile(store.tensor, shape, coord))
    cute.tma_store_commit()
    cute.tma_store_wait()


@cute.jit
def relay(x, y, layout):
    grid = cute.ceil_div(y.shape, cute.product_each(layout.shape))
    copies = cute.make_tma_copy(x, layout), cute.make_tma_copy(y, layout)
    relay_kernel.launch(*copies, x.dtype, grid=grid, block=1)


@on_each_device
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((200,), np.float32, Layout(64)),
        ((1000,), np.int16, Layout(512)),
        ((20, 48), np.int8, cute.make_smem_layout((16, 32), "int8")),
        ((20, 200), np.int16, cute.make_smem_layout((16, 128), "int16")),
        ((600, 8), np.int64, cute.make_smem_layout((512, 8), "int64")),
        ((1, 24), np.int16, cute.make_smem_layout((8, 8), "int16")),
        ((3, 10, 24), np.float32, Layout((2, 4, 16), RowMajor)),
    ],
)
def test_loads_read_zeros_and_stores_stop_at_the_edges(device, shape, dtype, layout):
    x = numbered(shape, dtype)
    y = np.full([extent + 32 for extent in shape], GUARD, dtype)
    part = tuple(slice(extent + 16) for extent in shape)
    expected = y.copy()
    expected[part] = np.pad(x, (0, 16))
    run(device, relay, x, y[part], layout)
    np.testing.assert_array_equal(y, expected)


@on_each_device
@pytest.mark.parametrize("pitch", [1, 8, 99])
def test_the_pitch_of_a_single_row_breaks_no_rule(device, pitch):
    x, y = numbered((8,)), np.full(16, GUARD, np.int16)
    rows = (np.ndarray((1, 8), z.dtype, z, 0, (2 * pitch, 2)) for z in (x, y))
    run(device, relay, *rows, Layout((1, 8), RowMajor))
    assert y.tolist() == [*range(8), *[GUARD] * 8]


@on_each_device
def test_column_major_tiles(device):
    x, y = numbered((20, 72)).T, np.zeros((20, 72), np.int16).T
    run(device, relay, x, y, cute.make_smem_layout((64, 16), x.dtype, ColMajor))
    np.testing.assert_array_equal(y, x)


def spreading(multicast, sharers):
    """Return a multicast in which that many blocks along x and y ask for the same tile."""

    @cute.kernel
    def kernel(load, y):
        shared = cute.make_smem_tensor(load.smem_layout, y.dtype)
        barrier, block = ready_barrier(cute.sync_cluster), cute.block_idx()
        coord = (block.x // sharers[0], block.y // sharers[1])
        barrier.arrive(expect_bytes=load.tile_bytes)
        cute.copy(load, cute.local_tile(load.tensor, (16, 32), coord), shared, barrier=barrier)
        barrier.wait(0)
        cute.copy(shared, cute.local_tile(y, (16, 32), (block.x, block.y)))
        cute.sync_cluster()

    @cute.jit
    def spread(x, y):
        load = cute.make_tma_copy(x, cute.make_smem_layout((16, 32), x.dtype), multicast)
        kernel.launch(load, y, grid=(2, 2), block=1, cluster=(2, 2))

    return spread


@on_each_device
@pytest.mark.parametrize("multicast", [(2, 1), (1, 2), (2, 2)])
def test_multicast_gives_each_sharer_the_whole_tile(device, multicast):
    x, y = numbered((32 // multicast[0], 64 // multicast[1])), np.zeros((32, 64), np.int16)
    run(device, spreading(multicast, multicast), x, y)
    np.testing.assert_array_equal(y, np.tile(x, multicast))


def test_a_multicast_of_different_tiles_is_reported():
    with pytest.raises(cute.SimulationError, match=r"same tile.*\(16, 0\)") as raised:
        spreading((2, 1), (1, 2))(numbered((32, 64)), np.zeros((32, 64), np.int16))
    assert "cute.copy(load" in raised.value.line.text


SWIZZLED_TOO_WIDE = cute.composition(cute.Swizzle(3, 3, 3), Layout((8, 128), RowMajor))


@pytest.mark.parametrize(
    ("array", "layout", "rule"),
    [
        (numbered((4, 10)), Layout((4, 8), RowMajor), "multiples of 16 bytes"),
        (numbered((4, 16))[:, :10], Layout((4, 8), RowMajor), "overwrite"),
        (numbered((4, 16))[:, 1:9], Layout((4, 8), RowMajor), "aligned"),
        (numbered((8, 8)), Layout((8, 8)), "transpose"),
        (numbered((512,)), Layout(257), "256"),
        (numbered((8, 128)), SWIZZLED_TOO_WIDE, "exactly 128 bytes"),
        (numbered((2,) * 5 + (8,)), Layout((2,) * 5 + (8,), RowMajor), "1 to 5 modes"),
    ],
)
def test_what_the_hardware_cannot_do_is_refused(array, layout, rule):
    with pytest.raises(cute.CuteError, match=rule):
        relay(array, array, layout)


def load_one(x, layout, pick_tile, pick_shared=None):
    @cute.kernel
    def kernel(load):
        shared = pick_shared() if pick_shared else cute.make_smem_tensor(layout, "int16")
        barrier = ready_barrier()
        barrier.arrive(expect_bytes=load.tile_bytes)
        cute.copy(load, pick_tile(load.tensor), shared, barrier=barrier)
        barrier.wait(0)

    @cute.jit
    def host(x):
        kernel.launch(cute.make_tma_copy(x, layout), grid=1, block=1)

    host(x)


@pytest.mark.parametrize("row", [lambda: 1, lambda: cute.block_idx().x + 1])
def test_a_tile_starts_at_a_whole_chunk(row):
    def from_element_three(tensor):
        return cute.composition(tensor, Layout((8, 2), (1, 3)))[:, row()]

    with pytest.raises(cute.CuteError, match="16"):
        load_one(cute.make_tensor(numbered((64,)), 64), Layout(8), from_element_three)


def test_a_tile_that_overhangs_another_is_refused():
    def inner(tensor):  # as many of its columns are real as the tensor has rows
        return cute.local_tile(cute.local_tile(tensor, (8, 24), (0, 0)), (8, 16), (0, 1))

    x = cute.make_tensor(numbered((8, 64)), Layout((8, 64), RowMajor))
    with pytest.raises(cute.TraceError, match="overhang a range or a larger tile"):
        load_one(x, Layout((8, 16), RowMajor), inner)


def test_a_swizzle_that_starts_within_its_period_is_refused():
    layout = cute.make_smem_layout((8, 64), "int16")

    def misplaced():
        cute.make_smem_tensor(1, "int16")
        return cute.make_tensor(cute.make_smem_tensor(512, "int16"), layout)

    with pytest.raises(cute.TraceError, match="1024"):
        load_one(
            numbered((8, 64)), layout, lambda t: cute.local_tile(t, (8, 64), (0, 0)), misplaced
        )


@cute.kernel
def shift_kernel(load, store, pick, lo):
    shared, barrier = cute.make_smem_tensor(load.smem_layout, "int16"), ready_barrier()
    coord = (cute.block_idx().x, 0)
    source, target = (cute.local_tile(x, (8, 16), coord) for x in pick(load, store, lo))
    barrier.arrive(expect_bytes=load.tile_bytes)
    cute.copy(load, source, shared, barrier=barrier)
    barrier.wait(0)
    cute.copy(store, shared, target)
    cute.tma_store_commit()
    cute.tma_store_wait()


@cute.jit
def shift(x, y, pick, lo):
    copies = (cute.make_tma_copy(z, Layout((8, 16), RowMajor)) for z in (x, y))
    shift_kernel.launch(*copies, pick, lo, grid=3, block=1)


@on_each_device
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: cute.make_tensor(x, Layout(x.shape, RowMajor))]
)
@pytest.mark.parametrize("lo", [3, -4, 99, 2**40])
def test_an_open_range_starts_at_any_row(device, wrap, lo):
    def pick(load, store, lo):
        return load.tensor[lo:][1:], store.tensor[2:]

    x, y = numbered((21, 16)), np.full((21, 16), GUARD, np.int16)
    expected = np.concatenate([y[:2], x[lo:][1:], np.zeros_like(x)])[:21]
    run(device, lambda x, y: shift(wrap(x), wrap(y), pick, lo), x, y)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("pick", "reason"),
    [
        (lambda load, store, lo: (load.tensor[lo : lo + 9], store.tensor), r"tma.tensor\[lo:\]"),
        (lambda load, store, lo: (store.tensor, store.tensor), "does not come from"),
        (lambda load, store, lo: (load.tensor, load.tensor), "does not come from"),
    ],
)
def test_a_tile_that_tma_would_misread_is_refused(pick, reason):
    x, y = (cute.make_tensor(numbered((24, 16)), Layout((24, 16), RowMajor)) for _ in "xy")
    with pytest.raises(cute.TraceError, match=reason):
        shift(x, y, pick, 1)


def test_a_load_by_every_lane_is_told_to_elect_one():
    @cute.kernel
    def kernel(load):
        shared, pipe = cute.make_smem_tensor(64, "int16"), cute.Pipeline(1)
        with pipe.produce() as stage:
            cute.copy(load, cute.local_tile(load.tensor, 64, 0), shared, barrier=stage.full)

    host = cute.jit(lambda x: kernel.launch(cute.make_tma_copy(x, Layout(64)), grid=1, block=128))
    with pytest.raises(cute.RaceError, match="elect_one"):
        host(numbered((64,)))


@cute.kernel
def fetch_kernel(load, dtype):
    shared, barrier = cute.make_smem_tensor(load.smem_layout, dtype), ready_barrier()
    tile = cute.local_tile(load.tensor, shared.shape, (0,) * cute.rank(load.tensor))
    cute.copy(load, tile, shared, barrier=barrier)
    barrier.wait(0)


@pytest.mark.parametrize("evict", ["normal", "first"])
@pytest.mark.parametrize("windows", [False, True], ids=["tiled", "im2col"])
def test_a_load_without_multicast_calls_no_driver_routine_on_sm_120(nvrtc, windows, evict):
    @cute.jit
    def fetch(x):
        source = cute.Im2col(x, (3,), padding=1) if windows else x[0, ...]
        layout = cute.make_smem_layout((16, 32), x.dtype, RowMajor if windows else ColMajor)
        fetch_kernel.launch(
            cute.make_tma_copy(source, layout, evict=evict), x.dtype, grid=1, block=1
        )

    images = cute.empty((2, 32, 32), cute.float16, like=np.empty(0), strides=(1024, 1, 32))
    stages = cute.compile(fetch, images, arch="sm_120").asm
    assert "cp.async.bulk.tensor" in stages["ptx"] and b"__cuda_syscall" not in stages["cubin"]


@cute.kernel
def prefetch_kernel(tma, x, pick):
    cute.prefetch(*pick(tma, x))


@cute.jit
def prefetch(x, pick):
    tma = cute.make_tma_copy(x, cute.make_smem_layout((8, 128), x.dtype))
    prefetch_kernel.launch(tma, x, pick, grid=1, block=1)


def test_a_prefetch_has_an_instruction_for_each_box_and_takes_only_tiles_of_its_copy(nvrtc):
    def tile(tensor):
        return cute.local_tile(tensor, (8, 128), (3, 0))

    x = np.zeros((16, 128), np.float16)
    compiled = cute.compile(prefetch, x, lambda tma, x: (tma, tile(tma.tensor)), arch="sm_90a")
    assert compiled.asm["ptx"].count("cp.async.bulk.prefetch.tensor") == 2
    with pytest.raises(cute.TraceError, match=r"a tile of its `\.tensor`"):
        prefetch(x, lambda tma, x: (tma, tile(x)))
    with pytest.raises(cute.TraceError, match="takes a TMA copy first"):
        prefetch(x, lambda tma, x: (x, x))
