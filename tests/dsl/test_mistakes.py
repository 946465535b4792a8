"""Slips that newcomers make, and what they are told."""

import math

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile


def launch(body, block=32):
    x = np.zeros(64)
    helper = cute.jit(body)
    cute.kernel(lambda x: helper(x)).launch(x, grid=1, block=block)
    return x


def forgets_the_axis(x):
    if cute.thread_idx() == 0:
        x[0] = 1


def forgets_to_call(x):
    if cute.elect_one:
        x[0] = 1


def sums_in_too_narrow_a_type(x):
    total = cute.float32(0)
    for i in range(x.shape[0]):
        total += x[i]
    x[0] = total


def has_more_threads_than_the_layout(x):
    tile = cute.local_tile(x, 16, 0)
    cute.local_partition(tile, cute.Layout(16), cute.thread_idx().x).fill(1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (forgets_the_axis, "Pick one, as in `.x`"),
        (lambda x: x[cute.block_idx() * 32], "Pick one, as in `.x`"),
        (forgets_to_call, "tests the function elect_one"),
        (sums_in_too_narrow_a_type, r"as in `cute.float64\(0\)`"),
        (has_more_threads_than_the_layout, "index 16 is outside .* 16.*`local_partition`"),
        (lambda x: cute.local_tile(x, 16, cute.block_idx().x + 16).fill(1), "counts tiles"),
        (lambda x: cute.local_tile(cute.local_tile(x, 16, 0), 4, 8), "counts tiles"),
        (lambda x: x[cute.local_tile(x, 4, 0).to("int32")], "tile.gather"),
        (lambda x: cute.make_fragment_like(np.zeros(4)), "@cute.jit"),
        (lambda x: x.load(), "cute.Constexpr"),
        (lambda x: math.exp(x[0]), "functions of `math`"),
        (lambda x: x[cute.thread_idx().x / 2], "Divide with `//`"),
        (lambda x: x[0][0], r"`x\[i, j\]`"),
        (lambda x: cute.local_tile(x, 0, 4), r"\(tensor, tiler, coord\)"),
        (lambda x: cute.int32(2**31), "does not fit int32"),
    ],
)
def test_message(body, message):
    with pytest.raises(cute.CuteError, match=message) as raised:
        launch(body)
    assert raised.value.line.file == __file__


def test_cast_constants_follow_the_kernels_rules():
    def body(x):
        x[0] = cute.bool_(True) + cute.bool_(True)
        x[1] = cute.uint32(251) & -4
        x[2] = cute.int8(100) + 1000
        x[3] = cute.float8_e4m3(500)
        x[4] = cute.float64(0.1) if cute.block_idx().x == 0 else cute.float64(0.2)

    assert launch(body, block=1)[:5].tolist() == [2, 248, 1100, 448, 0.1]


def test_spellings_from_other_libraries_point_to_ours():
    with pytest.raises(AttributeError, match=r"cute.select\(t, \(1, 0\)\)"):
        _ = cute.Tensor((2, 2)).T
    with pytest.raises(cute.TraceError, match="launch"):
        cute.kernel(forgets_to_call)[(1,)]


@pytest.mark.parametrize(
    ("slip", "message"),
    [(lambda x: x + tile.arange(64), "tile.load"), (lambda x: x[tile.arange(64)], "tile.gather")],
)
def test_pointer_arithmetic_on_a_tensor_is_shown_the_way(slip, message):
    with pytest.raises(cute.CuteError, match=message):
        tile.kernel(slip).launch(np.zeros(64), grid=1)
