"""What the passes do to a mainloop unasked, and that each choice can be overridden."""

import re

import numpy as np
import pytest

import cute_py as cute
from cute_py import tile
from tests.devices import normal
from tests.tile.harness import SIMULATOR, integers, on_each_target


@tile.kernel
def gemm(a, b, c, shape):
    rows, columns, depth = shape
    m, n, _ = cute.block_idx()
    acc = tile.zeros((rows, columns))
    for k in cute.range(cute.ceil_div(a.shape[1], depth)):
        acc += tile.load(a, (rows, depth), (m, k)) @ tile.load(b, (depth, columns), (k, n))
    tile.store(c, acc, (m, n))


@tile.kernel
def chain(q, k, v, out, first):
    """Two products with arithmetic between them, over a range that may be empty."""
    m = cute.block_idx().x
    own, acc = tile.load(q, (128, 64), (m, 0)), tile.full((128, 64), 1.0)
    rows = m * 128 + tile.arange(128)[:, None]
    for n in cute.range(first, cute.ceil_div(min((m + 1) * 128, k.shape[0]), 64)):
        scores = own @ tile.load(k, (64, 64), (n, 0)).T
        scores = tile.where(rows >= n * 64 + tile.arange(64), scores % 3, 0.0)
        acc += scores.to(v.dtype) @ tile.load(v, (64, 64), (n, 0))
    tile.store(out, acc, (m, 0))


@tile.kernel
def scaled(x, w, out):
    """The product's A is computed in each iteration."""
    n = cute.block_idx().x
    acc = tile.zeros((128, 256))
    for k in cute.range(cute.ceil_div(w.shape[1], 128)):
        acc += (tile.load(w, (128, 128), (n, k)) * 2) @ tile.load(x, (128, 256), (k, 0))
    tile.store(out, acc, (n, 0))


def details(kernel, *arguments, **options):
    with SIMULATOR.chosen():
        return "\n".join(choice.detail for choice in kernel.choices(*arguments, **options))


def gemm_arguments(m=256, n=512, k=256):
    return (
        integers((m, k), "f16"),
        integers((k, n), "f16", 1),
        normal((m, n), "f16"),
        (128, 256, 64),
    )


def chain_arguments(length=300, first=0):
    q, k, v = (integers((length, 64), "f16", seed) for seed in range(3))
    return q, k, v, normal((length, 64)), first


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ({}, ["producer warp, 4 stages", "left running", "TMA, in"], ["deferred", "ping-pong"]),
        ({"stages": 3}, ["3 stages"], ["4 stages"]),
        ({"stages": 1}, ["1 stage"], ["producer"]),
        ({"producer": False}, ["TMA, 4 stages"], ["producer"]),
        ({"persistent": True}, ["deferred"], ["multicast"]),
        ({"cluster": 2}, ["multicast to 2 blocks"], []),
    ],
)
def test_the_choices_for_a_gemm(options, present, absent):
    found = details(gemm, *gemm_arguments(), **options)
    assert all(x in found for x in present) and not any(x in found for x in absent), found


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ({}, ["skewed", "ping-pong", "split in 2"], []),
        ({"ping_pong": False}, ["skewed"], ["ping-pong"]),
        ({"producer": False}, ["split in 2"], ["skewed", "ping-pong"]),
    ],
)
def test_the_choices_for_two_products(options, present, absent):
    found = details(chain, *chain_arguments(), **options)
    assert all(x in found for x in present) and not any(x in found for x in absent), found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ping_pong": True}, "no loop for ping-pong: its block has 128 threads"),
        ({"ping_pong": True, "block": 256}, "no loop for ping-pong: no innermost loop"),
        ({"producer": True, "block": 64}, "cannot have a producer warp: its block has 64"),
        ({"producer": True, "stages": 1}, "cannot have a producer warp: it has one stage"),
        ({"stages": 0}, "from 1 to 16"),
        ({"persistent": 1}, "True or False"),
    ],
)
def test_what_cannot_be_had_is_refused(options, message):
    with pytest.raises((cute.TraceError, cute.LaunchError), match=message):
        details(gemm, *gemm_arguments()[:3], (64, 64, 64), **options)


@on_each_target
@pytest.mark.parametrize("depth", [8, 136, 328], ids=["fewer steps than pieces", "some", "more"])
@pytest.mark.parametrize("cluster", [None, 2, (1, 2)])
def test_persistent_blocks_store_every_tile_once(target, depth, cluster):
    if cluster and target.arch == "sm_80":
        pytest.skip("clusters need sm_90")
    m, n = (4000, 5000) if target.device == "cuda" else (128 * 133 + 8, 8)
    a, b, c, shape = gemm_arguments(m, n, depth)
    shape = shape if target.device == "cuda" else (128, 128, 64)
    grid = cute.ceil_div((m, n), shape[:2])
    target.launch(gemm, a, b, c, shape, grid=grid, cluster=cluster, persistent=True, stages=3)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.astype("f4"))


@tile.kernel
def experts_by_cumsum(x, weights, counts, y):
    """`counts` has each expert's tiles of rows, and there may be more blocks than tiles."""
    block = cute.block_idx().x
    ends = tile.load(counts, 8).cumsum()
    if block >= ends.max():
        return
    expert = (ends <= block).sum()
    acc = tile.zeros((128, 64))
    for k in cute.range(cute.ceil_div(x.shape[1], 64)):
        acc += tile.load(x, (128, 64), (block, k)) @ tile.load(weights, (64, 64), (expert, k, 0))
    tile.store(y, acc, (block, 0))


@on_each_target
@pytest.mark.parametrize("options", [{}, {"persistent": True}, {"cluster": 2}], ids=str)
def test_the_producer_gets_the_numbers_that_come_from_tiles(target, options):
    if "cluster" in options and target.arch == "sm_80":
        pytest.skip("clusters need sm_90")
    counts = np.int32([2, 0, 400 if "persistent" in options else 3, 1, 1])
    x, weights = integers((128 * counts.sum(), 72), "f16"), integers((5, 72, 64), "f16", 1)
    y = integers((len(x), 64), "f32")
    arguments = x, weights, counts, y
    target.launch(experts_by_cumsum, *arguments, grid=int(counts.sum()) + 2 & -2, **options)
    expected = x.reshape(-1, 128, 72).astype("f4") @ np.repeat(weights, counts, 0).astype("f4")
    np.testing.assert_array_equal(y, expected.reshape(y.shape))
    assert details(experts_by_cumsum, *arguments, **options).count("by a producer warp") == 2


@pytest.mark.parametrize("effect", ["thread", "all_gather"])
def test_a_block_past_the_grid_repeats_no_effect(effect):
    @tile.kernel
    def kernel(x):
        block = cute.block_idx().x
        if effect == "all_gather":
            tile.store(x, tile.all_gather(block).sum(), block)
        elif cute.thread_idx().x == 0:
            cute.atomic(x, 0).add(1)

    x = np.zeros(4, np.int32)
    SIMULATOR.launch(kernel, x, grid=4, cluster=2, persistent=True)
    assert x.tolist() == ([1, 1, 5, 5] if effect == "all_gather" else [4, 0, 0, 0])
    with pytest.raises(cute.LaunchError, match="not a multiple of the cluster"):
        SIMULATOR.launch(kernel, x, grid=3, cluster=2, persistent=True)


@on_each_target
@pytest.mark.parametrize("first", [0, 1, 3, 9])
@pytest.mark.parametrize(
    "options", [{}, {"persistent": True}, {"ping_pong": False}, {"block": 128}], ids=str
)
def test_a_skewed_loop_of_any_length(target, first, options):
    length = 4100 if target.device == "cuda" else 300
    q, k, v, out, _ = chain_arguments(length)
    target.launch(chain, q, k, v, out, first, grid=cute.ceil_div(length, 128), **options)
    weights = np.tril(q.astype("f4") @ k.astype("f4").T % 3)
    weights[:, : 64 * first] = 0
    np.testing.assert_array_equal(out, 1 + weights @ v.astype("f4"))


@on_each_target
def test_an_operand_in_registers_lasts_as_long_as_its_product(target):
    rows, depth = (128 * 132, 2048) if target.device == "cuda" else (128, 300)
    x, w, out = (
        integers((depth, 256), "f16"),
        integers((rows, depth), "f16", 1),
        normal((rows, 256)),
    )
    target.launch(scaled, x, w, out, grid=rows // 128, stages=1 if target.arch == "sm_80" else None)
    np.testing.assert_array_equal(out, 2 * w.astype("f4") @ x.astype("f4"))


@on_each_target
def test_gathered_rows_are_pipelined_into_a_product(target):
    @tile.kernel
    def kernel(x, order, w, out):
        m = cute.block_idx().x
        rows, acc = tile.load(order, 128, m)[:, None], tile.zeros((128, 128))
        for k in cute.range(cute.ceil_div(x.shape[1], 64)):
            own = tile.gather(x, (rows, k * 64 + tile.arange(64)))
            acc += own @ tile.load(w, (128, 64), (0, k)).T
        tile.store(out, acc, (m, 0))

    x, w = integers((50, 400), "f16"), integers((128, 400), "f16", 1)
    order, out = integers(200, low=0, high=50), normal((200, 128))
    target.launch(kernel, x, order, w, out, grid=2)
    np.testing.assert_array_equal(out, x[order].astype("f4") @ w.T.astype("f4"))
    found = details(kernel, x, order, w, out)
    assert re.search(r"16-byte cp.async, \d stages", found)
    assert "producer" not in found


@on_each_target
def test_operands_that_are_cast_come_through_stages(target):
    @tile.kernel
    def kernel(a, b, c):
        acc = tile.zeros((128, 128))
        for k in cute.range(cute.ceil_div(a.shape[1], 32)):
            left, right = (tile.load(x, (128, 32), (0, k)).to(cute.float16) for x in (a, b))
            acc += left @ right.T
        tile.store(c, acc)

    a, b, c = integers((100, 300), "f32"), integers((120, 300), "f32", 1), normal((100, 120))
    target.launch(kernel, a, b, c)
    np.testing.assert_array_equal(c, a @ b.T)
    assert "TMA by a producer warp" in details(kernel, a, b, c)


def compiled(kernel, *arguments, **options):
    tensors = [
        cute.Tensor(x.shape, x.dtype, dynamic=True) if hasattr(x, "shape") else x for x in arguments
    ]
    return cute.compile(kernel.launch(*tensors, grid=(2, 2), **options), arch="sm_90a").kernels[0]


@pytest.mark.parametrize("options", [{}, {"persistent": True}, {"block": 128}], ids=str)
def test_the_assembler_neither_spills_nor_serialises(nvrtc, options):
    binary = compiled(chain, *chain_arguments(), **options).binary
    assert (binary.spill_bytes, binary.serialized_wgmma) == (0, ())


def test_a_block_grows_until_its_tiles_fit(nvrtc):
    @tile.kernel
    def linear_attention(q, k, v, out):
        state = tile.zeros((128, 128))
        for i in cute.range(cute.ceil_div(q.shape[0], 64)):
            queries, keys, values = (tile.load(x, (64, 128), (i, 0)) for x in (q, k, v))
            within = (queries @ keys.T).to(v.dtype) @ values
            tile.store(out, (queries @ state.to(q.dtype)) * 0.5 + within, (i, 0))
            state = state * 0.5 + keys.T @ values

    arguments = [integers((128, 128), "f16", seed) for seed in range(4)]
    with SIMULATOR.chosen():
        assert linear_attention.choices(*arguments).threads == 256
        assert linear_attention.choices(*arguments, block=128).threads == 128
    assert compiled(linear_attention, *arguments).binary.spill_bytes == 0


@on_each_target
@pytest.mark.parametrize("sizes", [(100, 72, 104, 80), (104, 80, 100, 72)])
def test_partial_sums_leave_by_tma_up_to_the_nearest_edge(target, sizes):
    @tile.kernel
    def split_k(a, b, c):
        k = cute.block_idx().x
        product = tile.load(a, (128, 64), (0, k)) @ tile.load(b, (64, 128), (k, 0))
        tile.store(c, product + 1, atomic="add")

    a, b = integers((sizes[0], 128), "f16"), integers((128, sizes[1]), "f16", 1)
    c = integers(sizes[2:], "f32", 2)
    assert "TMA, in" in details(split_k, a, b, c)
    expected = c.copy()
    expected[:100, :72] += (a.astype(float) @ b + 2)[:100, :72]
    target.launch(split_k, a, b, c, grid=2)
    np.testing.assert_array_equal(c, expected)


def test_a_producer_divides_once_for_each_tile(nvrtc):
    source = compiled(gemm, *gemm_arguments(), persistent=True).asm["cuda"]
    mainloop = re.search(r"\n( +)for \(int k = .*?\n\1}", source, re.DOTALL)[0]
    assert "tma_load" in mainloop
    assert not re.search(r" [/%] ", re.sub("//.*", "", mainloop))
