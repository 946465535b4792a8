"""Elements that a load finds no memory for are missing, and take no part beside the others."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal
from tests.tile.harness import check, integers, on_each_target
from tests.tile.test_folds import affine_maps, compose, scanned

exp, maximum, where = cute.math.exp, cute.math.maximum, tile.where


def negatives(shape, dtype="f32", seed=0):
    return integers(shape, dtype, seed, -9, 0)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@on_each_target
@pytest.mark.parametrize("shape", [(8, 32), (6, 96)])
@pytest.mark.parametrize(
    "function",
    [
        lambda t: (t.max(), t.max(0), (-t).min(1), t.argmax(1), t.argmax()),
        lambda t: ((t + 1).sum(), (t == t).sum(0), (t < 0).all(1), (t == 0).any()),
        lambda t: ((t + 1).cumsum(0), (t + 1).cumsum(1).max(1), (t - t.max(0)).min(1)),
        lambda t: (t.T.max(1), t[1:, 2::3].max(0), t[:, ::-1].max(1), t.reshape(-1).max()),
        lambda t: ((t[:, None] * t).min((0, 1)), (1 / t).min(), (t.T @ (t + 1)).max(1)),
    ],
    ids=["extremes", "counts", "scans", "views", "products"],
)
def test_a_ragged_tile_acts_as_its_array(target, shape, function):
    x = negatives((5, 19))
    check(target, function, function(x), x, shapes=[shape])


@on_each_target
def test_softmax_needs_no_fill(target):
    def function(t):
        weights = exp(t - t.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    x = normal((3, 100)) - 200
    check(target, function, softmax(x), x, shapes=[(4, 128)], rtol=1e-5)


@on_each_target
def test_a_fill_is_data_and_a_plain_store_writes_what_zeros_give(target):
    @tile.kernel
    def kernel(x, y):
        t, filled = tile.load(x, 4), tile.load(x, 4, fill=0)
        rows = t + 1, t.filled(7), t.filled(tile.arange(4)), t * 0 + filled.max()
        for i, row in enumerate((*rows, (filled + 1).cumsum(), t.filled(1).cumsum())):
            tile.store(y, row, (i, 0))

    y = integers((6, 4))
    target.launch(kernel, np.int32([-3, -2]), y)
    assert y[:4].tolist() == [[-2, -1, 1, 1], [-3, -2, 7, 7], [-3, -2, 2, 3], [0] * 4]
    assert y[4:].tolist() == [[-2, -3, -2, -1], [-3, -5, -4, -3]]


@on_each_target
def test_masks_and_gathers_leave_elements_out(target):
    @tile.kernel
    def kernel(x, picks, y):
        rows, columns = tile.arange(8)[:, None], tile.arange(8)
        lower = tile.load(x, (8, 8), mask=columns < rows)
        tile.store(y, lower.max(1).filled(7), (0, 0))
        tile.store(y, lower.max(0).filled(7), (1, 0))
        tile.store(y, tile.gather(x, (tile.load(picks, 8)[:, None], columns)).max(0), (2, 0))
        tile.store(y, (tile.load(x, (8, 8), mask=picks[0] < 0) + 1).sum(0), (3, 0))

    x, y = negatives((8, 8)), negatives((4, 8))
    target.launch(kernel, x, np.int32([3, -1, 8, 5]), y)
    lower = np.ma.masked_where(~np.tri(8, k=-1, dtype=bool), x)
    expected = lower.max(1).filled(7), lower.max(0).filled(7), x[[3, 5]].max(0), np.zeros(8)
    np.testing.assert_array_equal(y, expected)


@on_each_target
def test_a_users_function_skips_holes(target):
    @tile.kernel
    def kernel(a, b, forwards, backwards, total):
        tiles = tile.load(a, 64, mask=tile.arange(64) % 3 != 0), tile.load(b, 64)
        tile.store(forwards, tile.scan(compose, *tiles)[1].filled(0))
        tile.store(backwards, tile.scan(compose, *tiles, reverse=True)[1].filled(0))
        tile.store(total, tile.reduce(compose, *tiles)[1])

    arrays, results = affine_maps(50), [np.ones(n, np.uint32) for n in (50, 50, 1)]
    target.launch(kernel, *arrays, *results)
    is_there = np.arange(50) % 3 != 0
    for found, reverse in zip(results, (False, True), strict=False):
        expected = scanned(compose, [x[is_there] for x in arrays], 0, reverse)[1]
        assert (found[is_there] == expected).all() and not found[~is_there].any()
    assert results[2] == results[0][-1]


@on_each_target
@pytest.mark.parametrize("dtype", ["f32", "i32"])
def test_missing_elements_are_sorted_last_and_stay_missing(target, dtype):
    def function(t):
        values, indices = tile.topk(t, 8)
        sorts = tile.sort(t), tile.argsort(t), tile.sort(t, descending=True), values, indices
        return *(x.filled(99) for x in sorts), values.sum(1), tile.sort(t, 0).max(0)

    x = negatives((3, 6), dtype)
    x[0, 1] = np.nan if dtype == "f32" else np.iinfo(np.int32).max  # the key of a missing element
    ranks = np.unique(x, return_inverse=True)[1]
    rising, falling = (np.argsort(keys, kind="stable") for keys in (ranks, -ranks))
    top = np.take_along_axis(x, falling, 1)
    sorts = np.sort(x), rising, top, top, falling
    padded = (np.pad(y, ((0, 1), (0, 2)), constant_values=99) for y in sorts)
    check(target, function, (*padded, x.sum(1, x.dtype), x.max(0)), x, shapes=[(4, 12)])


@on_each_target
def test_a_missing_row_stays_missing_when_it_is_sorted(target):
    def function(t, rows):
        return tile.sort(t[rows]).filled(9)

    expected = [[1, 2, 9, 9], [9] * 4]
    check(target, function, expected, np.int32([[2, 1]]), np.int32([0, 5]), shapes=[(1, 4), 2])


@on_each_target
def test_histograms_scatters_and_atomics_skip_them(target):
    @tile.kernel
    def kernel(x, y):
        t = tile.load(x, 8)
        tile.store(y[0, None], tile.histogram(t, 8))
        tile.scatter(y[1, None], t, 1, atomic="add")
        tile.scatter(y[2, None], tile.arange(8), t + 1)
        tile.store(y[3, None], t + 1, atomic="add")

    y = np.zeros((4, 8), np.int32)
    target.launch(kernel, np.int32([1, 2, 1]), y)
    assert y[:, :3].tolist() == [[0, 2, 1]] * 2 + [[2, 3, 2]] * 2 and not y[:, 3:].any()


@on_each_target
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_product_leaves_out_what_was_computed_from_them(target, dtype):
    def function(a, b):
        product = (a + 1) @ (a.dtype(1) / b)  # infinities where `b` overhangs
        return product, product.max(0), product.max(1)

    a, b = negatives((50, 21), dtype), 2 ** integers((21, 30), dtype, 1, 0, 3)
    product = (a + 1).astype(float) @ (1 / b)
    expected = product, product.max(0), product.max(1)
    check(target, function, expected, a, b, shapes=[(64, 32), (32, 32)])


@on_each_target
def test_where_needs_only_the_side_that_it_picks(target):
    def function(short, long):
        is_even = tile.arange(8) % 2 == 0
        chosen = where(is_even, short, long), where(is_even, short, 5), where(short < 0, long, 5)
        return *(x.filled(9) for x in chosen), (where(is_even[:, None], short, long) * 2).max(1)

    expected = [-1, -5, -3, -7, 9, -9, 9, 9], [-1, 5, -3, *[9] * 5], [-4, -5, -6, *[9] * 5]
    arrays = -np.arange(1, 4), -np.arange(4, 10)
    check(target, function, (*expected, [-2, -8] * 4), *arrays, shapes=[8, 8])


@on_each_target
def test_a_concatenation_keeps_the_holes_of_its_parts(target):
    def function(a, b):
        whole = tile.concatenate([a, tile.full((4, 1), 1), b], axis=1)
        return whole.filled(9), (tile.join(a[0], b[0]) + 1).sum()

    a, b = negatives((3, 2), "i32"), negatives((3, 3), "i32", 1)
    whole = np.full((4, 9), 9)
    whole[:3, :2], whole[:3, 4], whole[:3, 5:8] = a, 1, b
    check(target, function, (whole, a[0].sum() + b[0].sum() + 5), a, b, shapes=[(4, 4)] * 2)


@on_each_target
def test_a_product_of_concatenated_rows_has_their_edge(target):
    def function(q, first, second):
        return (q @ tile.concatenate([first, second], axis=1).T).max(1)

    q, keys = -negatives((16, 32), "f16"), [negatives((11, 16), "f16", seed) for seed in (1, 2)]
    expected = (q.astype(float) @ np.concatenate(keys, 1).T).max(1)
    check(target, function, expected, q, *keys, shapes=[(16, 32), (16, 16), (16, 16)])


@on_each_target
def test_tiles_of_one_tensor_are_combined_wherever_either_has_an_element(target):
    @tile.kernel
    def kernel(x, y):
        first, second = (tile.load(x, 32, i) for i in range(2))
        whole = tile.load(x, 64)
        tile.store(y, ((first + 1) + (second + 1)).sum(), 0)
        tile.store(y, maximum(second, first).max(), 1)
        tile.store(y, (whole[:32] + whole[32:]).sum(), 2)
        tile.store(y, (first * second).sum(), 3)
        tile.store(y, cute.math.fma(2.0, second + 1, first).sum(), 4)
        tile.store(y, cute.math.fma(first, 2.0, second + 1).sum(), 5)

    x, y = negatives(40), negatives(6)
    target.launch(kernel, x, y)
    first, second = x[:32].sum(), (x[32:] + 1).sum()
    assert y[:4].tolist() == [(x + 1).sum(), x.max(), x.sum(), x[:8] @ x[32:]]
    assert y[4:].tolist() == [2 * second + first, 2 * first + second]


@on_each_target
@pytest.mark.parametrize("count", [3, 24, 53])
def test_exists_counts_the_elements_of_each_lane(target, count):
    @tile.kernel
    def kernel(x, y):
        mean = n = tile.zeros(24)
        for i in cute.range(cute.ceil_div(x.shape[0], 24)):
            t = tile.load(x, 24, i)
            n = n + t.exists()
            mean = mean + (t - mean) / n
        tile.store(y, (mean * n).sum() / n.sum(), 0)
        tile.store(y, tile.load(x, 48).exists().sum(), 1)
        tile.store(y, (~tile.load(x, 48).exists()).sum(), 2)

    x, y = negatives(count), negatives(3)
    target.launch(kernel, x, y)
    np.testing.assert_allclose(y, [x.mean(), min(count, 48), 48 - min(count, 48)], 1e-6)


@on_each_target
@pytest.mark.parametrize("shape", [(10, 64), (20, 24), (9, 50)])
@pytest.mark.parametrize("width", [128, 130])
def test_a_stage_has_no_stale_padding(target, shape, width):
    @tile.kernel
    def kernel(x, y):
        total = 0.0
        for i in cute.range(cute.ceil_div(x.shape[1], shape[1])):
            total += tile.load(x, shape, (0, i)).sum()
        tile.store(y, total)

    x, y = negatives((40, width)), negatives(1)
    target.launch(kernel, x, y, stages=2)
    assert y[0] == x[: shape[0]].sum()


@on_each_target
def test_the_taps_of_a_pooling_window_count_wherever_they_exist(target):
    @tile.kernel
    def kernel(x, y):
        rows, columns = tile.arange(8)[:, None], tile.arange(8)
        up, left, down, right = (
            tile.gather(x, (rows + i, columns + j)) for i, j in ((-1, 0), (0, -1), (1, 0), (0, 1))
        )
        tile.store(y, maximum(up, left).filled(9), (0, 0, 0))
        tile.store(y, maximum(maximum(maximum(up, left), down), right).filled(9), (1, 0, 0))
        tile.store(y, (left + up + right).filled(9), (2, 0, 0))

    x, y = negatives((5, 6)), negatives((3, 8, 8))
    target.launch(kernel, x, y)
    around = np.ma.masked_invalid(np.pad(x, ((1, 4), (1, 3)), constant_values=np.nan))
    up, left, down, right = (around[i:, j:][:8, :8] for i, j in ((0, 1), (1, 0), (2, 1), (1, 2)))
    taps = np.ma.stack([up, left, right, down])
    expected = taps[:2].max(0), taps.max(0), taps[:3].sum(0)
    np.testing.assert_array_equal(y, [x.filled(9) for x in expected])


@on_each_target
@pytest.mark.parametrize("is_explicit", [False, True])
def test_a_decayed_product_keeps_the_rows_that_a_tile_lacks(target, is_explicit):
    @tile.kernel
    def kernel(x, decay, w, y):
        acc = tile.zeros((64, 16))
        for i in cute.range(cute.ceil_div(x.shape[0], 64)):
            operands = tile.load(x, (64, 16), (i, 0)), tile.load(w, (16, 16))
            acc *= tile.load(decay, 64, i)[:, None]
            acc = tile.dot(*operands, acc) if is_explicit else acc + operands[0] @ operands[1]
        tile.store(y, acc.filled(99))

    x, w, y = integers((70, 16), "f16"), integers((16, 16), "f16", 1), normal((64, 16))
    target.launch(kernel, x, np.full(70, 0.5, np.float32), w, y)
    products = x.astype(float) @ w
    products[:6] = products[:6] / 2 + products[64:]
    np.testing.assert_array_equal(y, products[:64])


@on_each_target
@pytest.mark.parametrize("count", [5, 64, 150])
@pytest.mark.parametrize("is_unrolled", [False, True])
def test_accumulators_keep_their_elements(target, count, is_unrolled):
    @tile.kernel
    def kernel(x, y):
        total, greatest, product = tile.zeros(64), tile.full(64, -np.inf), tile.full(64, 1.0)
        for i in range(cute.ceil_div(count if is_unrolled else x.shape[0], 64)):
            t = tile.load(x, 64, i)
            total += t * t + 1
            greatest = maximum(greatest, t)
            product = product * (t / abs(t))
        for i, result in enumerate((total.sum(), total.min(), greatest.max(), greatest.min())):
            tile.store(y, result, i)
        if not is_unrolled:
            tile.store(y, tile.reduce(lambda a, b: a * b, product), 4)

    x, y = negatives(count), np.full(5, (-1.0) ** count, np.float32)
    target.launch(kernel, x, y)
    rows = np.ma.masked_invalid(np.append(x, [np.nan] * (-count % 64))).reshape(-1, 64)
    total = (rows * rows + 1).sum(0)
    assert y.tolist() == [total.sum(), total.min(), x.max(), rows.max(0).min(), (-1) ** count]


@on_each_target
@pytest.mark.parametrize("is_unrolled", [False, True])
def test_an_accumulator_that_meets_the_ragged_tile_first(target, is_unrolled):
    @tile.kernel
    def kernel(x, y, count):
        total, decayed, greatest = tile.full(32, 5.0), tile.full(32, 1.0), tile.load(x, 32, 2)
        for i in range(3 if is_unrolled else count):
            t = tile.load(x, 32, 2 - i)
            total += t
            decayed += tile.load(x, 32, i) + decayed
            greatest = maximum(greatest, t)
        for i, result in enumerate((total, decayed, greatest)):
            tile.store(y, result.filled(99), (i, 0))

    x, y = negatives(70), negatives((3, 32))
    target.launch(kernel, x, y, 3)
    rows = np.ma.masked_invalid(np.append(x, [np.nan] * 26)).reshape(3, 32)
    decayed = 4 + 2 * rows[0] + rows[1]
    decayed[:6] = 2 * decayed[:6] + x[64:]
    np.testing.assert_array_equal(y, [5 + rows.sum(0), decayed, rows.max(0)])


@on_each_target
@pytest.mark.parametrize("counts", [(5, 20), (20, 5), (70, 5), (5, 70)])
@pytest.mark.parametrize("loops", [0, 1, 2])
def test_an_accumulator_has_the_elements_of_each_tensor_that_is_added(target, counts, loops):
    @tile.kernel
    def kernel(a, b, y, one):
        total = tile.zeros(32)
        if loops == 1:
            for i in cute.range(one):
                total += tile.load(a, 32, i) - 1
                total += tile.load(b, 32, i) - 1
        else:
            for x in a, b:
                for i in range(one if loops else 1):
                    total += tile.load(x, 32, i) - 1
        tile.store(y, total.filled(99))

    arrays, y, expected = [negatives(count) for count in counts], negatives(32), np.zeros(32)
    target.launch(kernel, *arrays, y, 1)
    for x in arrays:
        expected[: len(x)] += x[:32] - 1
    np.testing.assert_array_equal(y, np.where(expected < 0, expected, 99))


@on_each_target
@pytest.mark.parametrize("count", [5, 70])
def test_searches_and_means_that_run_through_a_loop(target, count):
    def welford(count, mean, x):
        return count + 1, mean + (x - mean) / (count + 1)

    @tile.kernel
    def kernel(x, y):
        counts, means = tile.zeros(32), tile.zeros(32)
        best, places, top = tile.full(32, -np.inf), tile.full(32, -1), tile.full(8, -np.inf)
        for i in cute.range(cute.ceil_div(x.shape[0], 32)):
            t = tile.load(x, 32, i)
            counts, means = tile.map(welford, counts, means, t)
            places = where(t > best, 32 * i + tile.arange(32), places)
            best = where(t > best, t, best).to_layout(cute.Layout((32, 1)))
            top = tile.topk(tile.concatenate([top, t]), 8)[0]
        mean = (counts * means).sum() / counts.sum()
        for i, result in enumerate((mean, places[best.argmax()], best.min(), top[:5].sum())):
            tile.store(y, result, i)

    x, y = normal(count) - 9, normal(4)
    target.launch(kernel, x, y, block=32)
    least = min(x[i::32].max() for i in range(min(count, 32)))
    np.testing.assert_allclose(y, [x.mean(), x.argmax(), least, np.sort(x)[-5:].sum()], 1e-5)


@on_each_target
def test_after_its_loop_an_accumulator_is_no_longer_a_number(target):
    @tile.kernel
    def kernel(x, short, y):
        total = tile.zeros(8)
        for i in cute.range(x.shape[0]):
            total += tile.load(x, 8, (i, 0))
        tile.store(y, where(tile.arange(8) < 2, tile.load(short, 8), total).filled(9), (0, 0))
        total += tile.load(short, 8)
        tile.store(y, total.filled(9), (1, 0))

    y = negatives((2, 8))
    target.launch(kernel, np.ones((2, 6), np.float32), np.float32([5, 5, 5]), y)
    assert y.tolist() == [[5, 5, 2, 2, 2, 2, 9, 9], [7, 7, 7, 2, 2, 2, 9, 9]]


@on_each_target
def test_a_products_accumulator_keeps_the_rows_that_the_last_tile_lacks(target):
    @tile.kernel
    def kernel(x, w, y):
        acc = tile.zeros((64, 16))
        for i in cute.range(cute.ceil_div(x.shape[0], 64)):
            acc += (tile.load(x, (64, 16), (i, 0)) + 1) @ tile.load(w, (16, 16))
        tile.store(y, acc.sum(0))

    x, w, y = integers((70, 16), "f16"), integers((16, 16), "f16", 1), normal(16)
    target.launch(kernel, x, w, y)
    np.testing.assert_array_equal(y, (x + 1.0).sum(0) @ w.astype(float))


@tile.kernel
def attention_kernel(q, k, v, out):
    queries = tile.load(q, (64, 32))
    row_max, row_sum, acc = tile.full((64, 1), -np.inf), 0.0, tile.zeros((64, 32))
    for i in cute.range(cute.ceil_div(k.shape[0], 32)):
        scores = queries @ tile.load(k, (32, 32), (i, 0)).T
        new_max = maximum(row_max, scores.max(1, keepdims=True))
        weights, rescale = exp(scores - new_max), exp(row_max - new_max)
        row_sum = row_sum * rescale + weights.sum(1, keepdims=True)
        acc = tile.dot(weights.to(v.dtype), tile.load(v, (32, 32), (i, 0)), acc * rescale)
        row_max = new_max
    tile.store(out, acc / row_sum)


@on_each_target
@pytest.mark.parametrize("keys", [7, 75])
def test_attention_needs_no_mask(target, keys):
    q, k, v = (normal((n, 24), "f16", seed) for seed, n in enumerate((50, keys, keys)))
    out = normal((50, 24))
    target.launch(attention_kernel, q, k, v, out)
    np.testing.assert_allclose(out, softmax(q.astype(float) @ k.T) @ v, atol=3e-3)


def after_overhang(kernel, *shapes, dtype="f16"):
    return kernel.choices(*(cute.Tensor(shape, dtype) for shape in shapes)).passes["overhang"]


def test_whole_tiles_get_no_masks():
    @tile.kernel
    def kernel(x, y):
        total = 0.0
        for i in cute.range(4):
            t = tile.load(x, (32, 32), (i, 0))
            total += exp(t) @ tile.concatenate([t[16:], t[:16]]).cumsum(1)
        tile.store(y, total.filled(0) - total.max(0))

    assert after_overhang(kernel, (128, 32), (32, 32)).count("select") == 1  # the concatenation
    assert "select" not in after_overhang(attention_kernel, *[(64, 32)] * 4)


def test_a_whole_tile_stays_whole_when_it_is_sorted():
    @tile.kernel
    def kernel(x, y):
        t = tile.load(x, (4, 32))
        tile.store(y, tile.sort(t).cumsum() + tile.topk(t, 4)[0].max(1, keepdims=True))

    listing = after_overhang(kernel, (4, 32), (4, 32), dtype="i32")
    assert "select" not in listing and listing.count("sum(") == 1


def test_a_product_takes_a_loads_zeros_as_they_are():
    @tile.kernel
    def kernel(a, b, c):
        acc = 0.0
        for k in cute.range(cute.ceil_div(a.shape[1], 32)):
            acc += tile.load(a, (64, 32), (0, k)) @ tile.load(b, (32, 64), (k, 0))
        tile.store(c, acc)

    assert "select" not in kernel.choices(*[normal((70, 72), "f16")] * 3).passes["overhang"]
