"""A load of a view with modes of stride 0 reads each address once."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout
from tests.devices import normal, on_each_device, run

TILE = (16, 128)
BY_ROW, BY_COLUMN, ONE = (1, 0), (0, 1), (0, 0)


@cute.kernel
def spread(x, out, rows, columns, strides, wanted):
    """Load a vector as a matrix that is partitioned like an accumulator."""
    mma = cute.make_tiled_mma(cute.atoms.mma_sync("f16"))
    own = mma.get_slice(cute.thread_idx().x)
    matrix = cute.make_tensor(x, Layout((rows, columns), strides))
    values = own.partition_C(cute.local_tile(matrix, TILE, (0, 0))).load(fill=-1, pred=wanted)
    own.partition_C(cute.local_tile(out, TILE, (0, 0))).store(values)


@on_each_device
@pytest.mark.parametrize("strides", [BY_ROW, BY_COLUMN, ONE])
@pytest.mark.parametrize("shape", [TILE, (11, 77), (3, 1)])
@pytest.mark.parametrize("wanted", [True, False])
def test_values_and_fill(device, strides, shape, wanted):
    x, out = normal(max(int(np.dot(shape, strides)), 1)), np.zeros(TILE, np.float32)
    run(device, spread.launch, x, out, *shape, strides, wanted, grid=1, block=32)
    expected = np.full(TILE, -1, np.float32)
    for row, column in np.ndindex(shape) if wanted else ():
        expected[row, column] = x[row * strides[0] + column * strides[1]]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(("strides", "loads"), [(BY_ROW, 2), (BY_COLUMN, 32), (ONE, 1)])
def test_each_address_is_loaded_once(nvrtc, strides, loads):
    x, out = (cute.Tensor(shape, dynamic=True) for shape in (128, TILE))
    compiled = cute.compile(spread, x, out, *TILE, strides, True, grid=1, block=32)
    assert compiled.asm["ptx"].count("ld.global") == loads


@on_each_device
def test_a_copy_keeps_what_is_not_wanted(device):
    @cute.kernel
    def kernel(x, out):
        shared = cute.make_smem_tensor(4, x.dtype)
        shared.store(cute.local_tile(x, 4, 0).load())
        held = cute.make_rmem_tensor((3, 4), x.dtype)
        for i in cute.range(2):
            held.fill(9)
            cute.copy(cute.make_tensor(shared, Layout((3, 4), (0, 1))), held, pred=i == 1)
            cute.local_tile(out, (3, 4), (i, 0)).store(held)

    run(
        device,
        kernel.launch,
        np.int16([1, 2, 3, 4]),
        out := np.zeros((6, 4), np.int16),
        grid=1,
        block=1,
    )
    assert out.tolist() == [[9] * 4] * 3 + [[1, 2, 3, 4]] * 3
