"""`printf` shows a tile's elements, once for each block."""

import ast
import ctypes
import re

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import on_each_device, run


def printed(device, capfd, kernel, *arguments, grid=1):
    run(device, kernel.launch, *arguments, grid=grid)
    if device == "cuda":
        ctypes.CDLL(None).fflush(None)
    return capfd.readouterr().out.splitlines()


@tile.kernel
def small(x):
    t = tile.load(x, (2, 3), (cute.block_idx().x, 0))
    cute.printf("{}: {:.1f} {both}", cute.block_idx().x, t, both=(t.T > 2, tile.arange(2)))


@on_each_device
def test_small_tiles_stand_in_their_line(device, capfd):
    x = np.arange(12, dtype=np.float16).reshape(4, 3)
    expected = [
        f"{block}: {rows.tolist()} {((rows.T > 2).tolist(), [0, 1])}"
        for block, rows in enumerate(np.split(x, 2))
    ]
    assert sorted(printed(device, capfd, small, x, grid=2)) == expected


@tile.kernel
def large(x, shape: cute.Constexpr):
    t = tile.load(x, shape, (cute.block_idx().x, *[0] * len(shape)))
    cute.printf("got {}", t)


@on_each_device
@pytest.mark.parametrize("shape", [(33,), (5, 32), (2, 3, 20)])
def test_a_large_tile_follows_its_line_in_pieces(device, capfd, shape):
    x = np.arange(2 * np.prod(shape), dtype=np.int32).reshape(2, *shape)
    lines = printed(device, capfd, large, x, shape, grid=2)
    assert lines.count(f"got Tile(int32, {shape})") == 2
    found = np.full_like(x, -1)
    for line in filter(lambda line: not line.startswith("got"), lines):
        place, values = re.fullmatch(r"block \((.*)\] = (.*)", line).groups()
        block, _, _, *row, start, stop = map(int, re.findall(r"\d+", place))
        assert (found[block, *row, start:stop] == -1).all()
        found[block, *row, start:stop] = ast.literal_eval(values)
    np.testing.assert_array_equal(found, x)


def test_tiles_of_one_shape_and_of_a_pipeline_keep_apart(capfd):
    @tile.kernel
    def kernel(x):
        for k, part in tile.pipeline(tile.tiles(x, 4, (None,))):
            cute.printf("{} {} {}", k, part, -part)

    lines = printed("cpu", capfd, kernel, np.arange(1, 7, dtype=np.int32))
    assert lines == ["0 [1, 2, 3, 4] [-1, -2, -3, -4]", "1 [5, 6, 0, 0] [-5, -6, 0, 0]"]


def test_they_compile(nvrtc):
    @cute.jit
    def launch(x):
        small.launch(x[0, ...], grid=1)
        large.launch(x, (64, 40), grid=1)

    kernels = cute.compile(launch, cute.Tensor((1, 64, 40))).kernels
    assert [b"vprintf" in kernel.asm["cubin"] for kernel in kernels] == [True, True]


def test_under_one_threads_branch_it_is_refused():
    @tile.kernel
    def kernel(x):
        t = tile.load(x, 4)
        if cute.thread_idx().x == 0:
            cute.printf("{}", t)

    with pytest.raises(cute.TraceError, match="only one thread prints") as raised:
        kernel.launch(np.zeros(4), grid=1)
    assert raised.value.line.file == __file__
