"""Stages, loaders and the tile order on their own, with operands of unlike shapes and types."""

import itertools

import numpy as np
import pytest

import cute_py as cute
from cute_py import pipeline
from tests.devices import on_each_device, run
from tests.ops.gemm.products import operand

ROWS = 128
TILES = ((ROWS, 8), (ROWS, 4), (8, 4))


def term(buffers, stage):
    """Return what a thread adds for one k-tile."""
    row = cute.thread_idx().x % ROWS
    x, y, z = (buffer[..., stage] for buffer in buffers)
    return cute.float32(x[row, 7]) * y[row, 0] + z[row % 8, 3]


class OwnPipeline(cute.Pipeline):
    """A kind of pipeline with another way to hand back a stage."""

    def hand_back(self):
        cute.sync_warpgroup()
        self.release()


@cute.kernel
def tma_kernel(loaders, k_tiles, out, mistake: cute.Constexpr):
    loaders = loaders[0] if mistake == "lone loader" else loaders
    stages = pipeline.TmaStages(loaders, 3, kind=OwnPipeline)

    def producer():
        for k in cute.range(k_tiles):
            coords = [(0, k, 0) if mistake == "long coordinate" else (0, k)] * 3
            stages.load(*coords[: 2 if mistake == "two coordinates" else 3])

    def consumer(_):
        total = cute.float32(0)
        for _ in cute.range(k_tiles):
            total += term(stages.buffers, stages.pipeline.wait().index)
            stages.pipeline.hand_back()
        out[cute.thread_idx().x % ROWS] = total

    pipeline.warp_specialize(producer, consumer)


@cute.jit
def by_tma(x, y, z, out, mistake=""):
    loaders = tuple(map(pipeline.TmaLoader.of, (x, y, z), TILES))
    threads = 128 if mistake == "no producer" else 256
    tma_kernel.launch(loaders, y.shape[1] // 4, out, mistake, grid=1, block=threads)


@cute.kernel
def cp_async_kernel(operands, out, mistake: cute.Constexpr):
    coord = (0, 0) if mistake == "no k" else (0, None)
    loaders = [pipeline.CpAsyncLoader(*x, coord) for x in zip(operands, TILES, strict=True)]
    memory = cute.make_smem_tensor(4096, cute.uint8) if mistake == "little memory" else None
    count = 1 if mistake == "one stage" else 3
    stages = pipeline.CpAsyncStages(loaders, count, operands[1].shape[1] // 4, memory)
    total = cute.float32(0)
    for stage in stages:
        total += term(stages.buffers, stage)
    out[cute.thread_idx().x] = total


@cute.jit
def by_cp_async(x, y, z, out, mistake=""):
    operands = tuple(pipeline.assume_vectors(t, 1) for t in (x, y, z))
    cp_async_kernel.launch(operands, out, mistake, grid=1, block=ROWS)


def arrays(k_tiles=7):
    x = operand((100, 8 * k_tiles), "f16")
    y, z = (operand((rows, 4 * k_tiles), "f32") for rows in (100, 8))
    return x, y, z, np.zeros(ROWS, np.float32)


@on_each_device
@pytest.mark.parametrize(("arch", "function"), [("sm_90a", by_tma), ("sm_80", by_cp_async)])
@pytest.mark.parametrize("k_tiles", [1, 7])
def test_three_operands_go_round_the_stages(device, arch, function, k_tiles):
    x, y, z, out = arrays(k_tiles)
    with cute.target(arch):
        run(device, function, x, y, z, out)
    expected = np.tile(z[:, 3::4].sum(1), ROWS // 8)
    expected[:100] += (x[:, 7::8] * y[:, ::4]).sum(1)  # The rows past the end read as zeros.
    np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "mistake", "message"),
    [
        (by_tma, "lone loader", "a TmaLoader for each operand"),
        (by_tma, "two coordinates", "3 operands, but got 2 coordinates"),
        (by_tma, "long coordinate", r"`coord` is \(mode 0, mode 1\)"),
        (by_tma, "no producer", "128 threads for each"),
        (by_cp_async, "no k", "one None"),
        (by_cp_async, "one stage", "`count` is at least 2"),
        (by_cp_async, "little memory", "`memory` has 4096"),
    ],
)
def test_mistakes_are_refused_at_the_users_line(function, mistake, message):
    with pytest.raises(cute.CuteError, match=message) as raised:
        function(*arrays(), mistake)
    assert raised.value.line.file == __file__


def test_a_tma_loader_is_checked():
    with pytest.raises(cute.LayoutError, match="vector_ready"):
        pipeline.TmaLoader.of(cute.Tensor((64, 99), "f16"), (64, 64))


@pytest.mark.parametrize("form", ["rows", "columns", "odd", "shifted", "strided"])
def test_has_vectors_agrees_with_the_addresses(form):
    x = operand((5, 24), "f16", form)
    for mode in (0, 1):
        starts = x.ctypes.data + np.arange(x.shape[1 - mode]) * x.strides[1 - mode]
        expected = x.strides[mode] == x.itemsize and (starts % 16 == 0).all()
        assert pipeline.has_vectors(cute.from_dlpack(x), mode) == expected


def test_rasterisation_covers_each_band_before_the_next():
    for rows, columns, band in itertools.product((1, 5, 8), (1, 3), (1, 2, 4, 16)):
        tiles = itertools.product(range(rows), range(columns))
        expected = sorted(tiles, key=lambda tile: (tile[0] // band, tile[1], tile[0]))
        assert [
            pipeline.rasterize(i, rows, columns, band) for i in range(len(expected))
        ] == expected


def test_a_schedulers_grid_needs_a_host_function():
    with pytest.raises(cute.TraceError, match=r"@cute\.jit"):
        _ = cute.TileScheduler((4, 4)).grid
