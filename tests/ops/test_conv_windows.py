"""`Im2col` by itself: its coordinates, its views and its TMA copy."""

import itertools

import numpy as np
import pytest

import cute_py as cute
from cute_py.atoms.copy.tma_im2col import PixelWalk
from cute_py.runtime import driver
from tests.devices import normal, on_each_device, run
from tests.recordings import im2col

SPACING = {"filter": (2, 3), "stride": (2, 1), "padding": ((1, 0), 2), "dilation": (1, 2)}


def images():
    return np.moveaxis(normal((2, 5, 4, 8)), -1, 1)


def unfolded(x):
    """Return (pixel, channel, tap) for SPACING."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (2, 2)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 5), (2, 3))
    return np.moveaxis(windows[:, :, ::2, :, :, ::2], 1, 3).reshape(-1, x.shape[1], 6)


def test_views_hold_the_windows_and_zeros_beyond_them():
    x = images()
    windows, expected = cute.Im2col(cute.from_dlpack(x), **SPACING), unfolded(x)
    assert windows.shape == expected.shape
    expected = np.pad(expected, [(0, 3), (0, 1), (0, 2)])
    for pixel, tap in itertools.product(*map(range, expected.shape[::2])):
        view = windows.run(pixel, 3, tap, 6)
        assert [view[i] for i in range(6)] == expected[pixel, 3:, tap].tolist()


@cute.kernel
def unfold_kernel(tma, layout, y):
    ring = cute.make_smem_tensor(layout, y.dtype)
    tiles = cute.local_tile(tma.tensor, (16, 8), (cute.block_idx().x, 0, None))
    pipe = cute.Pipeline(2)
    if cute.warpgroup_idx() == 0:
        if cute.elect_one():
            for tap in cute.range(6):
                with pipe.produce() as stage:
                    cute.copy(tma, tiles[..., tap], ring[..., stage.index], barrier=stage.full)
    else:
        mine = divmod(cute.thread_idx().x - 128, 8)
        for tap in cute.range(6):
            target = cute.local_tile(y, (16, 8), (cute.block_idx().x, 0, tap))
            target[mine] = ring[*mine, pipe.wait().index]
            pipe.release()


@cute.jit
def unfold(x):
    windows, layout = cute.Im2col(x, **SPACING), cute.make_smem_layout((16, 8, 2), x.dtype)
    tma, y = (
        cute.make_tma_copy(windows, cute.select(layout, (0, 1))),
        cute.empty(windows.shape, like=x),
    )
    unfold_kernel.launch(tma, layout, y, grid=cute.ceil_div(y.shape[0], 16), block=256)
    return y


@on_each_device
def test_tma_loads_the_windows_for_threads_to_read(device):
    np.testing.assert_array_equal(run(device, unfold, images()), unfolded(images()))


@pytest.mark.parametrize(
    ("axes", "fitting", "beyond"),
    [
        (2, {"stride": 8}, {"stride": (1, 9)}),
        (2, {"padding": 127}, {"padding": 128}),
        (2, {"padding": ((128, 0), 0)}, {"padding": ((129, 0), 0)}),
        (3, {"filter": 17}, {"filter": 18}),
        (3, {"filter": 32, "padding": 15}, {"filter": 33, "padding": 16}),
    ],
)
def test_the_limits_of_tma(axes, fitting, beyond):
    x = cute.select(
        cute.Tensor((2, *[40] * axes, 8), "f16", cute.RowMajor), (0, axes + 1, *range(1, axes + 1))
    )
    assert cute.Im2col(x, **{"filter": 1, **fitting}).fits_tma
    windows = cute.Im2col(x, **{"filter": 1, **beyond})
    assert not windows.fits_tma
    with pytest.raises(cute.LayoutError, match="TMA cannot follow"):
        cute.make_tma_copy(windows, cute.make_smem_layout((8, 8), "f16"))


def test_tiles_that_tma_cannot_load_are_refused():
    windows = cute.Im2col(cute.from_dlpack(images()), 3)
    for layout in (cute.Layout((8, 8)), cute.make_smem_layout((8, 8, 2), "f32")):
        with pytest.raises(cute.LayoutError, match="row-major tiles"):
            cute.make_tma_copy(windows, layout)


def test_the_simulator_reports_a_start_outside_the_corners():
    case = im2col.load((2, 3, 4, 4), ((0, 0), (-1, -1), (1, 1)), [((0, 3, 0, 0), (0, 0))])
    with pytest.raises(cute.SimulationError, match="outside its corners"):
        case.run("cpu")


def test_what_the_driver_is_asked(fake_driver):
    walk = PixelWalk((-1, -2), (0, -3), (2, 1))
    geometry = (64, 7, 5, 3), (128, 896, 4480), (64, 16), 128
    driver.encode_tensor_map(driver.gpu(0), cute.float16, 4096, *geometry, walk)
    [arguments] = fake_driver.arguments_of("cuTensorMapEncodeIm2col")
    lower, upper, channels, pixels, steps = arguments[5:10]
    assert (lower, upper, int(channels), int(pixels)) == ([-1, -2], [0, -3], 64, 16)
    assert list(map(int, steps)) == [1, 2, 1, 1]
