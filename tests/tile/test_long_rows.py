"""What long rows need: exchanges in a cluster, prefetches, and tiles held in shared memory."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal, on_each_device, run


def details(choices, operation):
    return [choice.detail for choice in choices if choice.operation == operation]


@on_each_device
@pytest.mark.parametrize(
    ("shape", "dtype", "blocks"),
    [((1, 1), "f32", 8), ((3, 5), "f16", 3), ((4, 40), "f64", 2), ((2, 2), "i8", 1)],
)
def test_all_gather_stacks_the_tiles_of_a_cluster(device, shape, dtype, blocks):
    @tile.kernel
    def gather(x, y):
        block = cute.block_idx().x
        tile.store(y, tile.all_gather(tile.load(x, shape, (block, 0, 0))), (block, 0, 0, 0))

    x, y = normal((2 * blocks, *shape), dtype), normal((2 * blocks, blocks, *shape), dtype, 1)
    with cute.target("sm_90a"):
        run(device, gather.launch, x, y, grid=2 * blocks, cluster=blocks)
    np.testing.assert_array_equal(y, x.reshape(2, blocks, *shape).repeat(blocks, 0))


@on_each_device
def test_all_gather_in_a_loop_and_of_several_numbers(device):
    @tile.kernel
    def centre(x):
        part = cute.block_idx().x
        for row in cute.range(x.shape[0]):
            values = tile.load(x, 256, (row, part))
            sums, maxima = tile.all_gather(values.sum(), values.max())
            tile.store(x, values - sums.sum() / x.shape[1] + maxima.max(), (row, part))

    x = normal((7, 700))
    expected = x - x.mean(1, keepdims=True) + x.max(1, keepdims=True)
    with cute.target("sm_90a"):
        run(device, centre.launch, x, grid=3, cluster=3, block=64)
    np.testing.assert_allclose(x, expected, atol=1e-5)


@on_each_device
def test_missing_elements_stay_so_in_other_blocks(device):
    @tile.kernel
    def column_maxima(x, y):
        stack = tile.all_gather(tile.load(x, 4, cute.block_idx().x))
        tile.store(y, stack.max(0), (cute.block_idx().x, 0))

    x, y = -np.float32([5, 6, 7, 8, 1, 9]), np.zeros((2, 4), np.float32)
    with cute.target("sm_90a"):
        run(device, column_maxima.launch, x, y, grid=2, cluster=2)
    assert y.tolist() == [[-1, -6, -7, -8]] * 2


@tile.kernel
def scale_rows(x, y, rows: cute.Constexpr):
    block = cute.block_idx().x
    held = tile.load(x, (rows, 4096), (block, 0)).to_shared()
    tile.prefetch(x, (rows, 4096), (block + 2, 0))
    scale = held.sum(1, keepdims=True) + (held * held).sum(1, keepdims=True)
    tile.store(y, held / scale, (block, 0))


@on_each_device
@pytest.mark.parametrize(("rows", "length"), [(1, 4000), (3, 4000), (1, 4001)])
def test_a_held_tile_with_a_prefetch_past_the_end(device, rows, length):
    x, y = normal((7, length)), normal((7, length), seed=1)
    run(device, scale_rows.launch, x, y, rows, grid=cute.ceil_div(7, rows))
    np.testing.assert_allclose(y, x / (x + x * x).sum(1, keepdims=True), 1e-5)


def test_what_the_passes_make_of_a_held_tile():
    x = cute.Tensor((64, 4000), dynamic=True)
    with cute.target("sm_90a"):
        choices = scale_rows.choices(x, x, 1)
    assert details(choices, "pipeline") == ["16-byte cp.async, 1 stage"]
    assert details(choices, "prefetch") == ["1 lines to the L2 cache"]
    assert len(details(choices, "sum and sum")) == len(details(choices, "conversion")) == 1
    with cute.target("sm_80"):
        assert "left out" in details(scale_rows.choices(x, x, 1), "prefetch")[0]


def test_refusals():
    @tile.kernel
    def in_shared():
        tile.prefetch(cute.make_smem_tensor(64, "f32"), 64)

    @tile.kernel
    def nothing():
        tile.all_gather()

    with pytest.raises(cute.TraceError, match="tensor in global memory"):
        in_shared.launch(grid=1)
    with pytest.raises(cute.TraceError, match="at least one tile"):
        nothing.launch(grid=1)
