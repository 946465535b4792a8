"""Stores over what a block has loaded: the barriers that they get, and those that they do not."""

import random

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import on_each_device, run
from tests.tile.harness import SIMULATOR, Target, integers, on_each_target

FUNCTIONS = (
    lambda t: t + 1,
    lambda t: t - t.max(1, keepdims=True),
    lambda t: t - t.max(0, keepdims=True),
    lambda t: t - t.max(),
    lambda t: t.cumsum(1),
    lambda t: t[::-1],
)
OF_SQUARES = (lambda t: t.T, lambda t: t @ t.T)


def has_barrier(kernel, *arguments):
    return any(choice.operation == "barrier" for choice in kernel.choices(*arguments))


def check_two_passes(target, seed):
    """The first pass takes the rows' maxima, in tiles of its own, and the second overwrites."""
    pick = random.Random(seed).choice
    function = pick(FUNCTIONS + OF_SQUARES)
    shape = pick((2, 8, 16, 32, 64)), pick((8, 16, 64, 128))
    rows, columns = (pick((16, 32, 64)),) * 2 if function in OF_SQUARES else shape
    count = pick((1, 2))
    first_rows = pick((1, rows, rows * count))
    has_one_parameter, is_unrolled = pick((False, False, True)), pick((False, True))

    @tile.kernel
    def kernel(x, y, maxima):
        for i in cute.range(x.shape[0] // first_rows):
            tile.store(maxima, tile.load(x, (first_rows, columns), (i, 0)).max(1), i)
        for i in range(count) if is_unrolled else cute.range(x.shape[0] // rows):
            result = function(tile.load(x, (rows, columns), (i, 0)))
            tile.store(x if has_one_parameter else y, result, (i, 0))

    x = integers((rows * count, columns), pick(("f16", "f16", "f32")))
    before, maxima = x.astype(float), np.zeros(len(x), np.float32)
    options = {"block": pick((None, 32, 128, 256)), "stages": pick((None, None, 2))}
    target.launch(kernel, x, x, maxima, **options)
    np.testing.assert_array_equal(x, np.concatenate([*map(function, np.split(before, count))]))
    np.testing.assert_array_equal(maxima, before.max(1))


@on_each_target
@pytest.mark.parametrize("seed", range(20))
def test_random_kernels_in_place(target, seed):
    check_two_passes(target, seed)


@pytest.mark.slow
def test_many_more_kernels_in_place():
    for seed in range(20, 600):
        check_two_passes(SIMULATOR if seed % 2 else Target("cpu", "sm_80"), seed)


@on_each_device
@pytest.mark.parametrize("block", [32, 256])
@pytest.mark.parametrize("width", [1, 5, 16, 64])
@pytest.mark.parametrize("by_index", [False, True])
def test_a_call_in_place_is_no_race_when_threads_hold_copies(device, block, width, by_index):
    @tile.kernel
    def double_often(x, y, count):
        for _ in cute.range(count):
            if by_index:
                tile.scatter(y, tile.arange(width), 2 * tile.gather(x, tile.arange(width)))
            else:
                tile.store(y, 2 * tile.load(x, width))

    x = np.arange(1, width + 1)
    run(device, double_often.launch, x, x, 3, grid=1, block=block)
    np.testing.assert_array_equal(x, 8 * np.arange(1, width + 1))


@on_each_device
@pytest.mark.parametrize("function", [lambda t: t.T, lambda t: t.cumsum(0), lambda t: t + t @ t])
def test_a_call_in_place_is_no_race_when_the_result_leaves_by_tma(device, function):
    @tile.kernel
    def apply(x, y):
        tile.store(y, function(tile.load(x, (64, 64))))

    x = integers((64, 64), "f16")
    expected = function(x.astype(float))
    run(device, apply.launch, x, x, grid=1)
    np.testing.assert_array_equal(x, expected)


@on_each_device
@pytest.mark.parametrize("width", [64, 128, 512])
def test_a_call_in_place_waits_for_the_reads_of_an_earlier_pass(device, width):
    @tile.kernel
    def center(x, y):
        steps, total = cute.ceil_div(x.shape[0], width), 0.0
        for i in cute.range(steps):
            total += tile.load(x, width, i).sum()
        for i in cute.range(steps):
            tile.store(y, tile.load(x, width, i) - total, i)

    x = integers(1000, "f32")
    expected = x - x.sum()
    run(device, center.launch, x, x, grid=1)
    np.testing.assert_array_equal(x, expected)


@on_each_device
@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("rows", [8, 64])
@pytest.mark.parametrize("transposes", [False, True])
def test_a_call_in_place_may_load_halves_and_load_for_other_results(
    device, block, rows, transposes
):
    @tile.kernel
    def swap(x, y, sums):
        tile.store(sums, tile.load(x, (rows, rows)).sum(1))
        left, right = (tile.load(x, (rows, rows // 2), (0, i)) for i in range(2))
        swapped = tile.concatenate([right, left], 1)
        tile.store(y, swapped.T if transposes else swapped)

    x, sums = integers((rows, rows), "f16"), np.zeros(rows, np.float32)
    swapped, expected = np.roll(x, rows // 2, 1), x.sum(1)
    run(device, swap.launch, x, x, sums, grid=1, block=block)
    np.testing.assert_array_equal(x, swapped.T if transposes else swapped)
    np.testing.assert_array_equal(sums, expected)


@on_each_device
@pytest.mark.parametrize("shift", [0, 4])
def test_an_update_needs_a_barrier_only_if_its_elements_change_threads(device, shift):
    @tile.kernel
    def update(x):
        tile.store(x[shift:], tile.load(x, 2048) + 1)

    x = integers(2048 + shift, "f32")
    assert has_barrier(update, x) == bool(shift)
    expected = x[:2048] + 1
    run(device, update.launch, x, grid=1)
    np.testing.assert_array_equal(x[shift:], expected)


def test_a_loop_waits_once_for_an_access_before_it():
    @tile.kernel
    def overwrite(y):
        tile.scatter(y, tile.arange(16) * 3, 1.0)
        for i in cute.range(cute.ceil_div(y.shape[0], 2048)):
            tile.store(y, tile.zeros(2048), i)

    y = np.ones(5000, np.float32)
    overwrite.launch(y, grid=1)
    assert not y.any()
    compiled = cute.compile(overwrite.launch(cute.Tensor((5000,), "f32"), grid=1))
    before, loop = compiled.asm["ir"].split("for i in", 1)
    assert "sync_threads" in before
    assert "sync_threads" not in loop


@on_each_device
@pytest.mark.parametrize("width", [5, 64])
def test_the_output_may_be_a_view_of_another_rank(device, width):
    @tile.kernel
    def double(x, y):
        tile.store(y, 2 * tile.load(x, width), (0, 0))

    x = np.arange(1, width + 1)
    run(device, double.launch, x, x[None], grid=1, block=256)
    np.testing.assert_array_equal(x, 2 * np.arange(1, width + 1))


@on_each_device
def test_a_view_of_another_rank_may_be_written_by_tma(device):
    @tile.kernel
    def accumulate(x, y):
        tile.store(y, tile.load(x, (64, 64)).cumsum(0), (0, 0, 0))

    x = integers((64, 64), "f16")
    expected = x.astype(float).cumsum(0)
    run(device, accumulate.launch, x, x[None], grid=1)
    np.testing.assert_array_equal(x, expected)


def test_only_a_store_of_copies_after_a_read_waits():
    x = np.zeros((64, 64))
    copy = tile.kernel(lambda x, y, shape: tile.store(y, tile.load(x, shape)))
    fill = tile.kernel(lambda y: tile.store(y, tile.zeros((4, 4))))
    assert has_barrier(copy, x, x.copy(), (4, 4))
    assert not has_barrier(copy, x, x.copy(), (8, 8))
    assert not has_barrier(fill, x)
