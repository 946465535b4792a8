"""TMA copies that stop at a run-time row, maps that overhang their arrays, and empty tensors."""

import ctypes

import numpy as np
import pytest

import cute_py as cute
from cute_py import ColMajor, Layout, RowMajor
from cute_py.runtime import driver
from tests.devices import on_each_device, run
from tests.dsl.ops.test_tma import GUARD, numbered, ready_barrier, relay

TILE = (16, 32)
ROWS = Layout(TILE, RowMajor)
RANGES = [(0, 50), (3, 20), (7, 8), (9, 9), (30, 12), (40, 99), (60, 70), (5, 37)]


def loaded(tma, tile, synchronise=cute.sync_threads):
    shared, barrier = cute.make_smem_tensor(tma.smem_layout, tma.dtype), ready_barrier(synchronise)
    barrier.arrive(expect_bytes=tma.tile_bytes)
    cute.copy(tma, tile, shared, barrier=barrier)
    barrier.wait(0)
    return shared


def store(tma, shared, tile):
    cute.fence_proxy_async()
    cute.copy(tma, shared, tile)
    cute.tma_store_commit()
    cute.tma_store_wait()


def padded(x, shape):
    return np.pad(x, [(0, extent - own) for extent, own in zip(shape, x.shape, strict=True)])


@cute.kernel
def gather_kernel(load, plain, ends):
    i, j, _ = cute.block_idx()
    tile = cute.local_tile(load.tensor[ends[0] : ends[1]], TILE, (i, j))
    cute.prefetch(load, tile)
    store(plain, loaded(load, tile), cute.local_tile(plain.tensor, TILE, (i, j)))


@cute.jit
def gather(x, y, ends, layout):
    copies = cute.make_tma_copy(x, layout, ragged=0), cute.make_tma_copy(y, layout)
    gather_kernel.launch(*copies, ends, grid=cute.ceil_div(y.shape, TILE), block=1)


@on_each_device
@pytest.mark.parametrize("ends", RANGES)
@pytest.mark.parametrize("dtype", ["int8", "int16", "float64"])
def test_loads_give_zeros_past_the_end_of_a_range(device, ends, dtype):
    x, y = numbered((50, 48), dtype), np.full((64, 64), GUARD, dtype)
    run(device, gather, x, y, np.int32(ends), cute.make_smem_layout(TILE, dtype))
    np.testing.assert_array_equal(y, padded(x[slice(*ends)], y.shape))


@cute.kernel
def scatter_kernel(plain, ragged, lo, hi):
    i, j, _ = cute.block_idx()
    shared = loaded(plain, cute.local_tile(plain.tensor, TILE, (i, j)))
    store(ragged, shared, cute.local_tile(ragged.tensor[lo:hi], TILE, (i, j)))


@cute.jit
def scatter(x, y, lo, hi, make):
    copies = cute.make_tma_copy(x, ROWS), make(y, ROWS, ragged=0)
    scatter_kernel.launch(*copies, lo, hi, grid=cute.ceil_div(x.shape, TILE), block=1)


@on_each_device
@pytest.mark.parametrize(("lo", "hi"), RANGES)
@pytest.mark.parametrize("adds", [False, True])
def test_stores_and_reductions_skip_what_follows_a_range(device, lo, hi, adds):
    x, whole = numbered((64, 64), np.int32), np.full((70, 48), 1000, np.int32)
    expected = whole.copy()
    part = expected[:50, :40][lo:hi]
    part[...] = x[: len(part), :40] + 1000 * adds
    make = cute.make_tma_reduce if adds else cute.make_tma_copy
    run(device, scatter, x, whole[:50, :40], lo, hi, make)
    np.testing.assert_array_equal(whole, expected)


@on_each_device
def test_tiles_outside_a_range_of_whole_tiles_are_clipped(device):
    @cute.kernel
    def kernel(load, y):
        i = cute.block_idx().x
        y[i, None, None] = loaded(load, cute.local_tile(load.tensor[16:48], TILE, (i - 1, 0)))

    @cute.jit
    def host(x, y):
        x, y = cute.make_tensor(x, Layout((64, 32), RowMajor)), cute.make_tensor(y, stack)
        kernel.launch(cute.make_tma_copy(x, ROWS, ragged=0), y, grid=4, block=1)

    stack = Layout((4, *TILE), RowMajor)
    x, y = numbered((64, 32)), np.full((64, 32), GUARD, np.int16)
    run(device, host, x, y)
    np.testing.assert_array_equal(y, np.pad(x[16:48], ((16, 16), (0, 0))))


@on_each_device
@pytest.mark.parametrize("stop", [-5, 0, 11, 14, 30, 1000])
def test_a_multicast_of_column_major_tiles_of_a_batch(device, stop):
    layout = Layout((32, 16), ColMajor)

    @cute.kernel
    def kernel(load, y, stop):
        shared = loaded(load, load.tile_at((0, 11, 1), stop), cute.sync_cluster)
        cute.local_tile(y, (32, 16), (cute.block_idx().x, 0)).store(shared.load())
        cute.sync_cluster()

    @cute.jit
    def host(x, y, stop):
        load = cute.make_tma_copy(x, layout, multicast=2, ragged=1)
        kernel.launch(load, y, stop, grid=2, block=1, cluster=2)

    x, y = numbered((3, 24, 32)).T, np.full((64, 16), GUARD, np.int16)
    run(device, host, x, y, stop)
    expected = padded(x[:, 11 : max(stop, 0), 1], (32, 16))
    np.testing.assert_array_equal(y, np.vstack([expected, expected]))


def test_the_blocks_of_a_multicast_must_stop_at_one_row():
    @cute.kernel
    def kernel(load):
        loaded(load, load.tile_at((0, 0), 3 + cute.block_idx().x), cute.sync_cluster)
        cute.sync_cluster()

    @cute.jit
    def host(x):
        kernel.launch(cute.make_tma_copy(x, ROWS, 2, ragged=0), grid=2, block=1, cluster=2)

    with pytest.raises(cute.SimulationError, match="rows left"):
        host(numbered(TILE))


@cute.kernel
def offset_kernel(source, target, start, rows):
    origin = 0, 0, start + cute.block_idx().x
    stop = None if source.ragged is None else rows
    store(target, loaded(source, source.tile_at(origin, stop)), target.tile_at(origin, stop))


@cute.jit
def copy_at_offset(x, y, start, rows, stride: cute.Constexpr, ragged: cute.Constexpr, blocks=1):
    """Copy `rows` rows of 24 elements, from `start` units of 16 bytes into flat arrays."""
    shape = (rows if ragged is None else 2**30, 24, 2**31)
    views = (cute.make_tensor(z, Layout(shape, (8 * stride, 1, 8))) for z in (x, y))
    copies = [cute.make_tma_copy(view, ROWS, ragged=ragged) for view in views]
    offset_kernel.launch(*copies, start, rows, grid=blocks, block=1)


@on_each_device
@pytest.mark.parametrize("ragged", [None, 0])
@pytest.mark.parametrize(("rows", "stride"), [(7, 5), (0, 5), (1, 0), (16, 3)])
def test_a_map_may_overhang_its_array(device, ragged, rows, stride):
    x, y = numbered((440,)), np.full(440, GUARD, np.int16)
    run(device, copy_at_offset, x, y, 6, rows, stride, ragged)
    touched = 48 + 8 * stride * np.arange(rows)[:, None] + np.arange(24)
    np.testing.assert_array_equal(y, np.where(np.isin(x, touched), x, GUARD))


@on_each_device
@pytest.mark.parametrize("ends", [(0, 50), (3, 12)])
def test_a_ragged_mode_may_have_stride_zero(device, ends):
    row, y = numbered((48,)), np.full((64, 64), GUARD, np.int16)
    x = np.ndarray((50, 48), row.dtype, row, 0, (0, 2))
    run(device, gather, x, y, np.int32(ends), ROWS)
    np.testing.assert_array_equal(y, padded(x[slice(*ends)], y.shape))


@pytest.mark.parametrize("ragged", [None, 0])
@pytest.mark.parametrize(
    ("size", "other_size", "name"), [(304, 312, "source"), (312, 304, "target")]
)
def test_the_simulator_checks_what_a_box_touches(ragged, size, other_size, name):
    x, y = numbered((size,)), numbered((other_size,))
    with pytest.raises(cute.OutOfBoundsError, match=f"at byte 608 of `{name}` is out of bounds"):
        copy_at_offset(x, y, 6, 7, 5, ragged)


@pytest.mark.parametrize("ragged", [None, 0])
def test_boxes_of_an_overhanging_map_race(ragged):
    with pytest.raises(cute.RaceError, match=r"`target\[56\]`"):
        copy_at_offset(numbered((440,)), numbered((440,)), 6, 7, 5, ragged, 2)


@pytest.mark.parametrize(
    ("shape", "ragged", "message"),
    [
        ((64, 64), 1, "mode 1 is contiguous"),
        ((64, 64), 2, "from 0 to 1, not 2"),
        ((64, 64), True, "not True"),
        ((64, 64, 2, 2), 0, "at most 3 modes, not 4"),
    ],
)
def test_modes_that_cannot_be_ragged(shape, ragged, message):
    layout = Layout(shape, (64, 1, 4096, 8192)[: len(shape)])
    with pytest.raises(cute.LayoutError, match=message):
        cute.make_tma_copy(cute.Tensor(shape, "f16", layout), ROWS, ragged=ragged)


def test_what_tile_at_refuses():
    tma = cute.make_tma_copy(cute.Tensor((64, 64), "f16"), ROWS)
    with pytest.raises(cute.TraceError, match="ragged=mode"):
        tma.tile_at((0, 0), 5)
    with pytest.raises(cute.TraceError, match="2 modes"):
        tma.tile_at((0,))
    with pytest.raises(cute.LayoutError, match="must be an integer"):
        tma.tile_at((0, 0.5))


def test_a_ragged_mode_has_a_limit():
    x = np.ndarray((2**30 + 1, 32), np.int16, np.zeros(32, np.int16), 0, (0, 2))
    with pytest.raises(cute.LaunchError, match=r"at most 2\*\*30 rows"):
        gather(x, numbered(TILE), np.int32([0, 1]), ROWS)


@on_each_device
@pytest.mark.parametrize("shape", [(0, 32), (16, 0), (0, 0)])
@pytest.mark.parametrize("major", [RowMajor, ColMajor])
def test_an_empty_tensor_loads_as_zeros(device, shape, major):
    y = np.full(TILE, GUARD, np.int16, order="C" if major is RowMajor else "F")
    run(device, relay, np.ones(shape, np.int16), y, Layout(TILE, major))
    assert not y.any()


@on_each_device
@pytest.mark.parametrize("shape", [(0, 32), (16, 0)])
def test_an_empty_ragged_tensor_loads_as_zeros(device, shape):
    y = np.full(TILE, GUARD, np.int16)
    run(device, gather, np.ones(shape, np.int16), y, np.int32([0, 9]), ROWS)
    assert not y.any()


@cute.kernel
def store_and_load_kernel(written, read, y):
    ones = cute.make_smem_tensor(ROWS, y.dtype)
    ones.fill(1)
    store(written, ones, written.tile_at((0, 0)))
    cute.local_tile(y, TILE, (0, 0)).store(loaded(read, read.tile_at((0, 0))).load())


@cute.jit
def store_and_load(x, y, is_one_map: cute.Constexpr):
    written = cute.make_tma_copy(x, ROWS)
    read = written if is_one_map else cute.make_tma_copy(x, ROWS)
    store_and_load_kernel.launch(written, read, y, grid=1, block=1)


@on_each_device
@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("is_one_map", [False, True])
def test_an_empty_tensor_keeps_nothing_that_is_stored(device, rows, is_one_map):
    y = np.full(TILE, GUARD, np.int16)
    run(device, store_and_load, np.zeros((rows, 32), np.int16), y, is_one_map)
    np.testing.assert_array_equal(y, padded(np.ones((rows, 32)), TILE))


def test_ragged_copies_assemble(nvrtc):
    x = cute.Tensor((64, 64), "int32", dynamic=True)
    assert "UTMAREDG.4D" in cute.compile(scatter, x, x, 3, 9, cute.make_tma_reduce).asm["sass"]


@pytest.mark.gpu
def test_an_empty_tensor_with_a_null_pointer():
    import torch

    y = torch.full(TILE, GUARD, dtype=torch.int16, device="cuda")
    store_and_load(y.new_empty((0, 32)), y, True)
    assert not y.any()
    nothing = y.new_empty(0)
    copy_at_offset(nothing, nothing, 0, 0, 5, 0)
    torch.cuda.synchronize()


@pytest.mark.parametrize("is_one_map", [False, True])
def test_only_a_map_that_is_also_loaded_guards_its_stores(is_one_map):
    x = cute.Tensor(TILE, "int16", dynamic=True)
    lines = cute.compile(store_and_load, x, x, is_one_map).asm["cuda"].splitlines()
    (call,) = (line for line in lines if "tma_store_2d(" in line and "void" not in line)
    assert call.lstrip().startswith("if (") == is_one_map


@pytest.mark.parametrize(("pointer", "rows"), [(4096, 0), (0, 0), (0, 2**30)])
def test_the_driver_maps_spare_bytes_for_an_empty_tensor(fake_driver, pointer, rows):
    for is_loaded in (True, False):
        geometry = (64, rows), (0,), (64, 8), 0, None
        driver.encode_tensor_map(driver.gpu(0), cute.float16, pointer, *geometry, is_loaded)
    load, sink = fake_driver.arguments_of("cuTensorMapEncodeTiled")
    assert load[2] != sink[2] and {load[2], sink[2]} <= set(fake_driver.allocations)
    assert ctypes.string_at(load[2], 16) == bytes(16)
    assert list(map(int, load[3])) == list(map(int, sink[3])) == [8, 1]


def test_the_driver_gets_the_extra_dimensions_of_a_ragged_map(fake_driver, nvrtc):
    x, y, ends = (cute.to_device(z) for z in (numbered((50, 48)), numbered(TILE), np.int32([3, 9])))
    gather(x, y, ends, ROWS)
    extents, strides, box = (
        list(map(int, numbers))
        for numbers in fake_driver.arguments_of("cuTensorMapEncodeTiled")[0][3:6]
    )
    assert (extents, box) == ([48, 2**30, 51, 2**30 + 1], [32, 16, 1, 1])
    assert strides == [96, 96, 2**35 - 96]
