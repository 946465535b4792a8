"""Shuffles, votes, reductions and scans, against NumPy."""

import functools
import operator
from typing import NamedTuple

import numpy as np
import pytest

import cute_py as cute
from tests.devices import normal, on_each_device, run

LANES = np.arange(32)


def integers(shape, dtype=np.int32, low=-50, high=50):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def assert_same(got, expected):
    np.testing.assert_array_equal(got, np.broadcast_to(expected, got.shape))


@cute.kernel
def shuffles(x, y):
    lane = cute.lane_idx()
    value = x[lane]
    y[0, lane] = cute.warp_shuffle(value, 5)
    y[1, lane] = cute.warp_shuffle(value, 3 * lane - 40, width=8)
    y[2, lane] = cute.warp_shuffle(value, up=3)
    y[3, lane] = cute.warp_shuffle(value, up=3, width=8)
    y[4, lane] = cute.warp_shuffle(value, down=lane % 5, width=16)
    y[5, lane] = cute.warp_shuffle(value, xor=6, width=8)
    pair = cute.make_rmem_tensor(2, x.dtype)
    pair[0], pair[1] = value, x[31 - lane]
    y[6, lane], y[7, lane] = cute.warp_shuffle(pair, xor=17)


SHUFFLED = ["bool", "int8", "uint8", "int16", "bf16", "e4m3", "int32", "f32", "int64", "f64"]


@on_each_device
@pytest.mark.parametrize("name", SHUFFLED)
def test_shuffles_move_every_type(device, name):
    dtype = cute.Tensor((), name).dtype.numpy
    x = integers(32 * dtype.itemsize, np.uint8, 0, 2 if name == "bool" else 256).view(dtype)
    y = np.zeros((8, 32), dtype)
    run(device, shuffles.launch, x, y, grid=1, block=32)
    sources = [
        np.full(32, 5),
        LANES // 8 * 8 + (3 * LANES - 40) % 8,
        np.where(LANES >= 3, LANES - 3, LANES),
        np.where(LANES % 8 >= 3, LANES - 3, LANES),
        np.where(LANES % 16 + LANES % 5 < 16, LANES + LANES % 5, LANES),
        LANES ^ 6,
        LANES ^ 17,
        31 - (LANES ^ 17),
    ]
    assert_same(y.view(np.uint8), x[np.array(sources)].view(np.uint8))


@cute.kernel
def votes(x, y):
    i = cute.thread_idx().x
    for row, limit in enumerate((-99, 0, 99)):
        y[row, 0, i] = cute.warp_any(x[i] > limit)
        y[row, 1, i] = cute.warp_all(x[i] > limit)
        y[row, 2, i] = cute.warp_ballot(x[i] > limit)


@on_each_device
def test_votes_count_the_lanes_that_exist(device):
    x, y = integers(40), np.zeros((3, 3, 40), np.int64)
    run(device, votes.launch, x, y, grid=1, block=40)
    for row, limit in enumerate((-99, 0, 99)):
        for warp in (slice(0, 32), slice(32, 40)):
            flags = x[warp] > limit
            ballot = sum(int(flag) << i for i, flag in enumerate(flags))
            assert_same(y[row, :, warp], [[flags.any()], [flags.all()], [ballot]])


def compose(f, g):
    """Chain two maps `x -> a * x + b`: associative, but not commutative."""
    return f[0] * g[0] % 101, (f[1] * g[0] + g[1]) % 101


def chained(x):
    return functools.reduce(compose, [(int(v) % 7 + 1, int(v) % 101) for v in x])[1]


@cute.kernel
def reductions(x, y, reduce, width: cute.Constexpr):
    i = cute.thread_idx().x + cute.block_dim().x * cute.block_idx().x
    for step in cute.range(x.shape[0]):
        v = x[step, i]
        y[step, 0, i] = reduce(v, width=width)
        y[step, 1, i] = reduce((v % 7 + 1, v % 101), compose, width=width)[1]
        pair = cute.make_rmem_tensor(2, cute.float32)
        pair[0], pair[1] = v, -v
        (y[step, 2, i], y[step, 3, i]), y[step, 4, i] = reduce(
            (pair, cute.int64(v)), "max", width=width
        )
        y[step, 5, i] = reduce(v > 0, width=width)


def reduced(x):
    return [x.sum(), chained(x), x.max(), -x.min(), x.max(), (x > 0).sum()]


@on_each_device
@pytest.mark.parametrize(
    ("scope", "threads", "width", "blocks"),
    [
        ("warp", 64, 32, 1),
        ("warp", 45, 8, 1),
        ("block", 20, None, 1),
        ("block", 100, None, 1),
        ("block", 192, 96, 1),
        ("block", 1024, None, 1),
        ("cluster", 70, None, 2),
        ("cluster", 256, 128, 4),
        ("cluster", 33, None, 3),
        ("cluster", 128, None, 8),
    ],
)
def test_reductions_keep_the_order_of_threads_in_a_loop(device, scope, threads, width, blocks):
    x, y = integers((3, threads * blocks)), np.zeros((3, 6, threads * blocks), np.int32)
    reduce = getattr(cute, f"{scope}_reduce")
    run(device, reductions.launch, x, y, reduce, width, grid=blocks, block=threads, cluster=blocks)
    groups = np.arange(threads * blocks) % threads // (width or threads)
    for step in range(3):
        for group in set(groups):
            mine = groups == group
            assert_same(y[step][:, mine].T, reduced(x[step, mine]))


@cute.kernel
def scans(x, y, scan, width: cute.Constexpr):
    i = cute.thread_idx().x
    for step in cute.range(x.shape[0]):
        v = x[step, i]
        y[step, 0, i] = scan(v, width=width)
        y[step, 1, i] = scan(cute.float32(v), exclusive=True, width=width)
        y[step, 2, i] = scan(v, lambda a, b: a if a > b else b, width=width)
        y[step, 3, i] = scan((v % 7 + 1, v % 101), compose, width=width)[1]


@on_each_device
@pytest.mark.parametrize(
    ("scan", "threads", "width"),
    [("warp", 45, 8), ("block", 20, None), ("block", 150, None), ("block", 192, 64)],
)
def test_scans(device, scan, threads, width):
    x, y = integers((3, threads)), np.zeros((3, 4, threads), np.int32)
    run(device, scans.launch, x, y, getattr(cute, f"{scan}_scan"), width, grid=1, block=threads)
    for step, i in np.ndindex(x.shape):
        seen = x[step, i - i % (width or threads) : i + 1]
        expected = [seen.sum(), seen[:-1].sum(), seen.max(), chained(seen)]
        assert y[step, :, i].tolist() == expected, (step, i)


@cute.kernel
def rounds_once(x, y, bits):
    i = cute.thread_idx().x
    y[i] = cute.block_reduce(x[i])
    bits[i] = cute.warp_reduce(1 << i % 29, operator.xor)


@on_each_device
def test_narrow_floats_are_summed_in_float32(device):
    x, y, bits = np.ones(64, np.float16), np.zeros(64, np.float16), np.zeros(64, np.int32)
    x[::2] = 0
    x[0], x[63] = 4096, -4096
    run(device, rounds_once.launch, x, y, bits, grid=1, block=64)
    assert_same(y, 31)
    assert_same(bits[:32], (1 << 29) - 8)


@cute.kernel
def dot_product(x, y):
    i = cute.thread_idx().x
    y[0, i] = cute.warp_reduce(x[0, i] * x[1, i], width=2)
    y[1, i] = cute.warp_reduce(x[0, i] * x[2, i], lambda a, b: a + b, width=2)


@on_each_device
def test_lanes_agree_on_the_last_bit_of_a_sum_of_products(device):
    x, y = normal((3, 256)), np.zeros((2, 256), np.float32)
    run(device, dot_product.launch, x, y, grid=1, block=256)
    assert_same(y[:, ::2], y[:, 1::2])
    np.testing.assert_allclose(y[:, ::2], (x[0] * x[1:]).reshape(2, -1, 2).sum(2), atol=1e-5)


@cute.kernel
def passes_round(x, y):
    i, rank = cute.thread_idx().x, cute.cluster_rank()
    shared = cute.make_smem_tensor((4, 32), cute.float32)
    count = cute.make_smem_tensor(1, cute.int32)
    if i == 0:
        count[0] = 0
    cute.sync_cluster()
    cute.copy(
        cute.local_tile(x[rank, i, None], 4, 0), cute.peer_tensor(shared, (rank + 1) % 4)[None, i]
    )
    cute.atomic(cute.peer_tensor(count, i % 2), 0).add(1)
    cute.sync_cluster()
    cute.copy(cute.peer_tensor(shared[None, i], i % 4), cute.local_tile(y[rank, i, None], 4, 0))
    y[rank, i, 4] = count[0]
    cute.sync_cluster()


@on_each_device
def test_peers_read_write_and_update_shared_memory(device):
    x, y = integers((4, 32, 4), np.float32), np.zeros((4, 32, 5), np.float32)
    run(device, passes_round.launch, x, y, grid=4, block=32, cluster=4)
    assert_same(y[..., :4], x[(LANES - 1) % 4, LANES])
    assert_same(y[..., 4].T, [64, 64, 0, 0])


@cute.kernel
def takes_the_last(x, y):
    i = cute.thread_idx().x + 32 * cute.block_idx().x
    for step in cute.range(x.shape[0]):
        y[step, i] = cute.cluster_reduce(x[step, i], lambda a, b: b)


@on_each_device
@pytest.mark.parametrize("name", ["bool", "int8", "bf16", "e5m2", "f64"])
def test_a_cluster_passes_every_type_for_many_turns(device, name):
    dtype = cute.Tensor((), name).dtype.numpy
    x = integers((6, 64 * dtype.itemsize), np.uint8, 0, 2 if name == "bool" else 256).view(dtype)
    y = np.zeros_like(x)
    run(device, takes_the_last.launch, x, y, grid=2, block=32, cluster=2)
    assert y.tobytes() == x[:, [-1] * 64].tobytes()


def test_collectives_compile_to_the_expected_instructions(nvrtc):
    def ptx(kernel, *args, **launch):
        return cute.compile(lambda *xs: kernel.launch(*xs, **launch), *args).asm["ptx"]

    x, y = integers((3, 256)), np.zeros((3, 6, 256), np.int32)
    text = ptx(reductions, x, y, cute.block_reduce, None, grid=1, block=256)
    assert "redux.sync.add.s32" in text and "shfl.sync.bfly" in text
    text = ptx(reductions, x, y, cute.cluster_reduce, None, grid=2, block=70, cluster=2)
    for dtype in (bool, np.int8, np.float16, np.float64):
        x = np.zeros((2, 64), dtype)
        assert "st.async" in ptx(takes_the_last, x, x.copy(), grid=2, block=32, cluster=2)
    assert "st.async" in text and "barrier.cluster.arrive.aligned" not in text
    x, y = np.zeros((4, 32, 4), np.float32), np.zeros((4, 32, 5), np.float32)
    assert "ld.shared::cluster" in ptx(passes_round, x, y, grid=4, block=32, cluster=4)
    x, y = integers(40), np.zeros((3, 3, 40), np.int64)
    assert "vote.sync.ballot" in ptx(votes, x, y, grid=1, block=40)
    for dtype in (bool, np.int8, np.float16, np.float64):
        x, y = np.zeros(32, dtype), np.zeros((8, 32), dtype)
        assert "shfl.sync.up" in ptx(shuffles, x, y, grid=1, block=32)


def launch(body, block=64, cluster=1):
    x = np.zeros(64, np.float32)
    helper = cute.jit(body)

    @cute.kernel
    def kernel(x):
        helper(x, cute.thread_idx().x)

    kernel.launch(x, grid=cluster, block=block, cluster=cluster)
    return x


def shuffles_in_a_branch(x, i):
    if i < 16:
        x[i] = cute.warp_shuffle(x[i], xor=1)
    cute.sync_threads()


def reduces_after_lanes_exit(x, i):
    if i < 20:
        x[i] = cute.warp_reduce(x[i])


def reduces_integers_after_lanes_exit(x, i):
    if i < 20:
        x[i] = cute.warp_reduce(i)


def reduces_after_a_warp_exits(x, i):
    if i < 32:
        x[i] = cute.block_reduce(x[i])


def reduces_in_two_places(x, i):
    x[i] = cute.block_reduce(1.0) if i < 32 else cute.block_reduce(2.0)


def reduces_after_a_block_exits(x, i):
    if cute.cluster_rank() == 0:
        x[i] = cute.cluster_reduce(x[i])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (shuffles_in_a_branch, "lanes 16-31 do not execute"),
        (reduces_after_lanes_exit, "lane 20, which does not execute"),
        (reduces_integers_after_lanes_exit, "lanes 20-31 do not execute"),
        (reduces_after_a_warp_exits, "needs the whole block, but warp 1"),
        (reduces_in_two_places, "needs the whole block"),
        (reduces_after_a_block_exits, "has exited|can exit"),
        (lambda x, i: cute.warp_shuffle(i, up=i), "from 0 to 31, not 32"),
    ],
)
def test_a_collective_that_threads_miss_is_an_error(body, message):
    with pytest.raises(cute.SimulationError, match=message):
        launch(body, cluster=2 if body is reduces_after_a_block_exits else 1)


@pytest.mark.parametrize("collective", [cute.block_reduce, cute.block_scan])
def test_a_function_gets_tuples_nested_and_named_as_they_were_given(collective):
    class Extremes(NamedTuple):
        low: object
        high: object

    @cute.jit
    def merge(a, b):
        return a[0] + b[0], Extremes(min(a[1].low, b[1].low), max(a[1].high, b[1].high))

    @cute.kernel
    def summarise(x, out):
        i = cute.thread_idx().x
        row = x[i, None].load()
        total, extremes = collective((row, Extremes(row, row)), merge)
        for k, part in enumerate((total, extremes.low, extremes.high)):
            out[k, i, None] = part

    @cute.jit
    def host(x, out):
        static = cute.Layout((96, 2), cute.RowMajor), cute.Layout((3, 96, 2), cute.RowMajor)
        summarise.launch(*map(cute.make_tensor, (x, out), static), grid=1, block=96)

    x = np.random.default_rng(0).integers(-99, 99, (96, 2), np.int32)
    out = np.zeros((3, 96, 2), np.int32)
    host(x, out)
    scans = np.stack([f.accumulate(x) for f in (np.add, np.minimum, np.maximum)])
    assert (out == (scans if collective is cute.block_scan else scans[:, -1:])).all()


def test_whole_groups_may_exit_before_a_reduction():
    def body(x, i):
        if i < 24:
            x[i] = cute.warp_reduce(1.0, width=8)

    assert launch(body).tolist() == [8] * 24 + [0] * 40


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, i: cute.warp_shuffle(i), "exactly one"),
        (lambda x, i: cute.warp_shuffle(i, xor=8, width=8), "from 0 to 7, not 8"),
        (lambda x, i: cute.warp_reduce(i, width=12), "not 12"),
        (lambda x, i: cute.block_reduce(i, width=48), "groups of 48"),
        (lambda x, i: cute.block_reduce(i, "mean"), "not 'mean'"),
        (lambda x, i: cute.warp_reduce(i, lambda a, b: a / b), "returns float32"),
        (lambda x, i: cute.warp_scan(i, "max", exclusive=True), "exclusive"),
        (lambda x, i: cute.peer_tensor(x, 0), "only shared memory"),
    ],
)
def test_bad_collectives_are_refused(body, message):
    with pytest.raises(cute.TraceError, match=message):
        launch(body)
