"""What loops and branches carry: sums that start from a number, and one tensor or another."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.tile.harness import integers, on_each_target


@on_each_target
@pytest.mark.parametrize("count", [0, 3])
def test_accumulators_start_from_numbers(target, count):
    @tile.kernel
    def statistics(x, y, count):
        total, greatest, products = 0, -cute.float32(np.inf), 0.0
        for i in cute.range(count):
            t = tile.load(x, (16, 16), (i, 0, 0))
            total += t
            greatest = cute.math.maximum(greatest, t.to("f32"))
            products = products + t @ t
        for i, result in enumerate((total, greatest, products)):
            tile.store(y, result, (i, 0, 0))

    x, y = integers((3, 16, 16), "f16"), integers((3, 16, 16), "f32")
    target.launch(statistics, x, y, count)
    x = x[:count].astype(float)
    np.testing.assert_array_equal(y, [x.sum(0), x.max(0, initial=-np.inf), (x @ x).sum(0)])


@on_each_target
@pytest.mark.parametrize("flag", [0, 1])
def test_a_number_meets_a_tile_in_nested_loops_and_in_a_branch(target, flag):
    @tile.kernel
    def total(x, y, flag):
        result, bias = 0.0, 1
        for i in cute.range(2):
            for j in cute.range(3):
                if flag or j == 1:
                    result += tile.load(x, 40, (i, j, 0))
        if flag:
            bias = tile.load(x, 40, (0, 0, 0))
        tile.store(y, result + bias + sum(tile.load(x, 40, (1, j, 0)) for j in range(2)))

    x, y = integers((2, 3, 40), "f32"), integers(40, "f32")
    target.launch(total, x, y, flag)
    expected = x.sum((0, 1)) + x[0, 0] if flag else x[:, 1].sum(0) + 1
    np.testing.assert_array_equal(y, expected + x[1, :2].sum(0))


@on_each_target
def test_a_loop_swaps_the_tensors_that_it_reads_and_writes(target):
    @tile.kernel
    def iterate(source, result, count):
        for _ in cute.range(count):
            tile.store(result, tile.load(source, (32, 32)).T + tile.arange(32))
            source, result = result, source

    a, b = integers((32, 32)), integers((32, 32), seed=1)
    second = (a.T + np.arange(32)).T + np.arange(32)
    target.launch(iterate, a, b, 3, block=128)
    assert (a == second).all() and (b == second.T + np.arange(32)).all()


@on_each_target
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_each_block_multiplies_by_one_of_two_tensors(target, in_pipeline):
    @tile.kernel
    def product(x, first, second, y):
        block = cute.block_idx().x
        w = first if block == 0 else second
        acc = tile.zeros((64, 64))
        if in_pipeline:
            rows = tile.tiles(x, (64, 32), (0, None)), tile.tiles(w, (32, 64), (None, 0))
            for _, a, b in tile.pipeline(*rows):
                acc += a @ b
        else:
            for k in cute.range(3):
                acc += tile.load(x, (64, 32), (0, k)) @ tile.load(w, (32, 64), (k, 0))
        tile.store(y, acc, (block, 0, 0))

    x, y = integers((64, 96), "f16"), integers((2, 64, 64), "f32")
    weights = integers((96, 64), "f16", 1), integers((96, 48), "f16", 2)
    target.launch(product, x, *weights, y, grid=2)
    np.testing.assert_array_equal(y[0], x.astype(float) @ weights[0])
    np.testing.assert_array_equal(y[1], np.pad(x.astype(float) @ weights[1], ((0, 0), (0, 16))))


@on_each_target
def test_a_mainloop_goes_from_one_tensor_to_another(target):
    @tile.kernel
    def product(x, cached, fresh, y):
        acc, w = 0.0, cached
        for k in cute.range(4):
            acc += tile.load(x, (64, 32), (0, k)) @ tile.load(w, (32, 64), (k % 2, 0))
            if k == 1:
                w = fresh
        tile.store(y, acc)

    x, y = integers((64, 128), "f16"), integers((64, 64), "f32")
    weights = [integers((64, 64), "f16", seed) for seed in (1, 2)]
    target.launch(product, x, *weights, y)
    np.testing.assert_array_equal(y, x.astype(float) @ np.concatenate(weights))


@on_each_target
@pytest.mark.parametrize("stop", [None, 0])
def test_a_pipeline_over_nothing_leaves_its_accumulator(target, stop):
    @tile.kernel
    def product(a, b, c):
        acc = tile.zeros((64, 64))
        rows = tile.tiles(a, (64, 64), (0, None)), tile.tiles(b, (64, 64), (None, 0))
        for _, left, right in tile.pipeline(*rows, stop=stop):
            acc += left @ right
        tile.store(c, acc)

    tokens, c = np.ones((1, 64), np.float16)[:0], np.ones((64, 64), np.float32)
    target.launch(product, tokens.T, tokens, c, block=128)
    assert not c.any()


@on_each_target
def test_a_loop_sees_its_own_stores(target):
    @tile.kernel
    def running_sum(x):
        for k in cute.range(3):
            tile.store(x, tile.load(x, 256, k), k + 1, atomic="add")

    x = np.ones(1024, np.float32)
    target.launch(running_sum, x, block=128, stages=3)
    assert x[::256].tolist() == [1, 2, 3, 4]


def test_a_pipeline_that_writes_its_source_is_refused():
    @tile.kernel
    def running_sum(x):
        for k, part in tile.pipeline(tile.tiles(x, 32), stop=3):
            tile.store(x, part, k + 1, atomic="add")

    with pytest.raises(cute.TraceError, match=r"this loop writes `x`(.|\n)*plain loop"):
        running_sum.launch(np.ones(128, np.float32), grid=1)


@on_each_target
def test_an_element_that_is_read_after_a_store_has_its_value(target):
    @tile.kernel
    def kernel(x, y):
        tile.store(x, tile.arange(256))
        tile.store(y, tile.full(256, x[200]))

    x, y = np.zeros(256, np.int32), np.zeros(256, np.int32)
    target.launch(kernel, x, y, block=128)
    assert (y == 200).all()
