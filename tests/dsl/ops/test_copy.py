"""`copy` between global memory, shared memory and registers."""

import math

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout
from tests.devices import on_each_device, run

GUARD = 99
TILE = (16, 32)


def numbers(shape, dtype, order="C"):
    """Return a 16-byte aligned array of small positive numbers, or of random bools."""
    values = np.random.default_rng(0).integers(1, 90, shape)
    return np.array(values % 2 if dtype is np.bool_ else values, dtype, order=order)


@cute.kernel
def through_shared(x, y, layout, threads, values):
    block, shared = cute.block_idx(), cute.make_smem_tensor(layout, x.dtype)
    atom = cute.atoms.vector_copy(x.dtype, x.dtype.bits)
    mine = cute.make_tiled_copy(atom, threads, values).get_slice(cute.thread_idx().x)
    other = cute.make_tiled_copy(atom, threads, values).get_slice(31 - cute.thread_idx().x)
    source, destination = (cute.local_tile(t, TILE, (block.x, block.y)) for t in (x, y))
    cute.copy(mine.partition_S(source), mine.partition_D(shared))
    cute.sync_threads()
    held = cute.make_fragment_like(other.partition_S(shared))
    cute.copy(other.partition_S(shared), held)
    cute.copy(held, other.partition_D(destination))


@on_each_device
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize(
    ("order", "start", "shape"),
    [("C", 0, (19, 48)), ("F", 0, (32, 35)), ("C", 1, (19, 37)), ("F", 0, (19, 37))],
)
def test_ragged_copies_through_swizzled_shared_memory(device, dtype, order, start, shape):
    x, y = numbers((48, 64), dtype, order), np.full((48, 64), GUARD, dtype, order)
    part = np.s_[start : start + shape[0], start : start + shape[1]]
    expected = y.copy()
    expected[part] = x[part]
    if order == "C":
        arrangement = cute.make_smem_layout(TILE, dtype), Layout((16, 2)), Layout((1, 16))
    else:
        layout = cute.make_smem_layout(TILE, dtype, cute.ColMajor)
        arrangement = layout, Layout((1, 32)), Layout((16, 1))
    run(device, through_shared.launch, x[part], y[part], *arrangement, grid=(2, 2), block=32)
    np.testing.assert_array_equal(y, expected)


@on_each_device
def test_fill_and_pred(device):
    @cute.kernel
    def kernel(x, y):
        tile, rows = cute.local_tile(x, 8, 0), cute.local_tile(y, (5, 8), (0, 0))
        held = tile.load(fill=-math.inf)
        rows[0, :] = held
        rows[1, :] = tile.load(fill=1, pred=held > -7)
        cute.copy(tile, rows[2, :], pred=held != -6)
        cute.copy(held, rows[3, :], pred=cute.thread_idx().x + x[0] > 0)
        cute.copy(tile, held, pred=held != -6)
        rows[4, :] = held

    y = np.full((6, 8), GUARD, np.float32)
    run(device, kernel.launch, np.float32([-5, -6, -7]), y, grid=1, block=1)
    assert y.tolist() == [
        [-5, -6, -7, *[-math.inf] * 5],
        [-5, -6, *[1] * 6],
        [-5, GUARD, -7, *[0] * 5],
        [GUARD] * 8,
        [-5, -6, -7, *[0] * 5],
        [GUARD] * 8,
    ]


@pytest.mark.parametrize("action", ["load", "store"])
def test_a_pred_of_another_shape_is_refused(action):
    @cute.kernel
    def kernel(x):
        held, pred = cute.local_tile(x, 4, 0).load(), cute.local_tile(x, 8, 0).load() > 0
        getattr(held, action)(0, pred=pred)

    with pytest.raises(cute.TraceError, match="do not match"):
        kernel.launch(np.ones(8), grid=1, block=1)


def test_an_explicit_atom_refuses_an_unaligned_view():
    @cute.kernel
    def kernel(x):
        tile = cute.local_tile(x, 8, 0)
        cute.copy(cute.atoms.vector_copy(x.dtype), tile, cute.make_fragment_like(tile))

    with pytest.raises(cute.TraceError, match=r"16 bytes.*2-byte aligned"):
        kernel.launch(np.ones(17, np.float16)[1:], grid=1, block=1)


@pytest.mark.parametrize("masked", [False, True])
def test_an_index_past_a_view_is_reported_at_its_line(masked):
    @cute.kernel
    def kernel(x):
        rows = cute.local_tile(x, (2, 4), (0, 0))
        pred = rows[0, :].load() > 0 if masked else None
        rows[cute.thread_idx().x, :].load(pred=pred)

    with pytest.raises(cute.OutOfBoundsError, match=r"(?s)test_copy.py:\d+.*index 2.*\.load\(pred"):
        kernel.launch(np.ones((8, 4), np.float32), grid=1, block=3)


@on_each_device
@pytest.mark.parametrize("bits", [32, 64, 128])
@pytest.mark.parametrize("columns", [3, 16, 29])
def test_async_copies_zero_the_ends_of_rows(device, bits, columns):
    @cute.kernel
    def kernel(x, y, copy):
        shared = cute.make_smem_tensor(cute.make_smem_layout(TILE, x.dtype), x.dtype)
        mine = copy.get_slice(cute.thread_idx().x)
        cute.copy(
            copy, mine.partition_S(cute.local_tile(x, TILE, (0, 0))), mine.partition_D(shared)
        )
        cute.cp_async_commit()
        cute.cp_async_wait()
        cute.copy(mine.partition_S(shared), mine.partition_D(cute.local_tile(y, TILE, (0, 0))))

    x, y = numbers(TILE, np.float16)[:11, :columns], np.full((17, 40), GUARD, np.float16)
    expected = y.copy()
    expected[:16, :32] = np.pad(x, ((0, 5), (0, 32 - columns)))
    copy = cute.make_tiled_copy(cute.atoms.async_copy(x.dtype, bits), (8, 4), (1, 8))
    run(device, kernel.launch, x, y, copy, grid=1, block=32)
    np.testing.assert_array_equal(y, expected)


@on_each_device
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("values", [(4, 1), (1, 4), (2, 2)])
def test_async_copies_of_single_elements_take_any_bounds(device, dtype, values):
    @cute.kernel
    def kernel(x, y, copy):
        shared = cute.make_smem_tensor(TILE, x.dtype)
        mine = copy.get_slice(cute.thread_idx().x)
        source, destination = (cute.local_tile(t, TILE, (0, 0)) for t in (x, y))
        cute.copy(copy, mine.partition_S(source), mine.partition_D(shared))
        cute.cp_async_commit()
        cute.cp_async_wait()
        cute.copy(mine.partition_S(shared), mine.partition_D(destination))

    x, y = numbers((11, 29), dtype), np.full(TILE, GUARD, dtype)
    copy = cute.make_tiled_copy(cute.atoms.async_copy(x.dtype, 8 * x.itemsize), (4, 8), values)
    run(device, kernel.launch, x, y, copy, grid=1, block=32)
    np.testing.assert_array_equal(y, np.pad(x, ((0, 5), (0, 3))))


@on_each_device
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("loads", [False, True])
def test_matrix_copies_agree_with_mma_fragments(device, count, transpose, loads):
    @cute.kernel
    def kernel(x, y, layout, mma, copy):
        shared, lane = cute.make_smem_tensor(layout, x.dtype), cute.thread_idx().x
        mine, copier = mma.get_slice(lane), copy.get_slice(lane)
        source, destination = (mine.partition_A(cute.local_tile(t, TILE, (0, 0))) for t in (x, y))
        if loads:
            cute.copy(source, mine.partition_A(shared))
            cute.sync_warp()
            held = cute.make_fragment_like(source)
            cute.copy(copy, copier.partition_S(shared), copy.retile(held))
        else:
            cute.copy(copy, copy.retile(source.load()), copier.partition_D(shared))
            cute.sync_warp()
            held = mine.partition_A(shared).load()
        cute.copy(held, destination)

    x, y = np.arange(512).reshape(TILE).astype(np.float16), np.zeros((17, 40), np.float16)
    layout = cute.make_smem_layout(TILE, x.dtype, cute.ColMajor if transpose else cute.RowMajor)
    mma = cute.make_tiled_mma(cute.atoms.mma_sync(x.dtype))
    atom = (cute.atoms.ldmatrix if loads else cute.atoms.stmatrix)(x.dtype, count, transpose)
    run(
        device,
        kernel.launch,
        x,
        y,
        layout,
        mma,
        cute.make_tiled_copy_A(atom, mma),
        grid=1,
        block=32,
    )
    np.testing.assert_array_equal(y, np.pad(x, ((0, 1), (0, 8))))


def test_rows_that_misalign_a_thread_are_named():
    @cute.kernel
    def stage(x):
        tile = cute.make_smem_tensor(cute.Layout((32, 8), (65, 1)), "f16")
        row = cute.thread_idx().x
        cute.copy(cute.atoms.vector_copy("f16"), cute.make_rmem_tensor(8, "f16"), tile[row, None])

    with pytest.raises(cute.TraceError, match="the stride between rows") as caught:
        cute.compile(stage, np.zeros(8, np.float16), grid=1, block=32)
    assert "?" not in caught.value.problem
