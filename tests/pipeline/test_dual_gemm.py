"""A user's kernels with three operands: `max(x @ gate.T, 0) * (x @ up.T)`, which loads x once."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import pipeline
from tests.devices import on_each_device, run
from tests.ops.gemm.products import poisoned


@cute.kernel
def hopper_kernel(loop, store, tiles, k_tiles, count: cute.Constexpr):
    ring = loop.start()

    def producer():
        for m, n in tiles:
            ring.load((m, 0), (n, 0), 0, k_tiles)

    def consumer(index):
        accumulators = [ring.make_accumulator() for _ in range(count)]
        writer = store.start(index)
        for m, n in tiles:
            ring.multiply(accumulators, (index, 0), k_tiles, writer.chores)
            gate, up = accumulators
            results = (cute.math.maximum(gate, 0) * up).to(store.dtype)
            writer.write(results, loop.tiling.place((m, n, 0), (index, 0)))
        writer.finish()

    pipeline.warp_specialize(producer, consumer, loop.tiling.registers)


@cute.jit
def on_hopper(x, gate, up, y, tiling, count: cute.Constexpr = 2):
    x, gate, up, y = (cute.select(t, (1, 2, 0)) for t in (x, gate, up, y))
    x, gate, up = map(pipeline.vector_ready, (x, gate, up))
    mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma(x.dtype, tiling.n))
    k_tiles = cute.assume(cute.ceil_div(x.shape[1], tiling.k), at_least=1)
    store = pipeline.best_store(y, mma, tiling, k_tiles)
    loop = pipeline.Mainloop.of(x, (gate, up), mma, tiling, store.shared_bytes)
    tiles = cute.TileScheduler(cute.ceil_div(y.shape[:2], (tiling.m, tiling.n)), tiling.cluster)
    shapes = {"grid": tiles.grid, "block": tiling.threads, "cluster": tiling.cluster}
    hopper_kernel.launch(loop, store, tiles, k_tiles, count, **shapes)


@cute.kernel
def multistage_kernel(x, weights, store, tiling, mistake: cute.Constexpr):
    rows, columns = cute.ceil_div(store.c.shape[:2], (tiling.m, tiling.n))
    tile = pipeline.rasterize(cute.block_idx().x, rows, columns, tiling.band)
    reserved = 0 if mistake == "no room" else store.shared_bytes
    loop = pipeline.MultistageMainloop(x, weights, tiling, tile, reserved)
    gate, up = (loop.make_accumulator() for _ in weights)
    loop.multiply({"one accumulator": gate, "twice": (gate, gate)}.get(mistake, (gate, up)))
    store.write(cute.math.maximum(gate, 0) * up, loop.mma, loop.memory, (*tile, 0))


@cute.jit
def on_ampere(x, gate, up, y, tiling, mistake=""):
    x, gate, up, y = (cute.select(t, (1, 2, 0)) for t in (x, gate, up, y))
    if mistake != "not ready":
        x, gate, up = map(pipeline.vector_ready, (x, gate, up))
    if mistake != "batched":
        x, gate, up = (t[..., 0] for t in (x, gate, up))
    blocks = cute.size(cute.ceil_div(y.shape[:2], (tiling.m, tiling.n)))
    threads = 64 if mistake == "block" else tiling.threads
    store = pipeline.StagedStore.of(y, tiling)
    multistage_kernel.launch(x, (gate, up), store, tiling, mistake, grid=blocks, block=threads)


def arrays(m, n, k, dtype="f16", result="f16", form="rows"):
    """Return x, the two weights and y. The values are small integers, whose products are exact."""
    inputs = [
        poisoned((1, m, k), dtype),
        poisoned((1, n, k), dtype),
        poisoned((1, n, k), dtype, form),
    ]
    for seed, array in enumerate(inputs):
        array[...] = np.random.default_rng(seed).integers(-1, 2, array.shape)
    return *inputs, poisoned((1, m, n), result)


def assert_gated(x, gate, up, y):
    gate, up = (x[0].astype(float) @ w[0].astype(float).T for w in (gate, up))
    np.testing.assert_array_equal(y[0], (np.maximum(gate, 0) * up).astype(y.dtype))


@on_each_device
@pytest.mark.parametrize(
    ("tiling", "options"),
    [
        (pipeline.Tiling(128, 32, 16, stages=3), {}),
        (pipeline.Tiling(64, 32, 16, warpgroups=(1, 1), cluster=2), {"form": "columns"}),
        (pipeline.Tiling(128, 32, 32, warpgroups=(1, 1)), {"dtype": "e4m3", "result": "f32"}),
    ],
    ids=["deferred stores", "multicast, two majors", "promotion"],
)
def test_on_hopper(device, tiling, options):
    operands = arrays(140, 104, 72, **options)
    with cute.target("sm_90a"):
        run(device, on_hopper, *operands, tiling)
    assert_gated(*operands)


@on_each_device
@pytest.mark.parametrize(
    "options", [{"form": "columns"}, {"dtype": "f32", "result": "f32"}, {"dtype": "e4m3"}], ids=str
)
def test_with_cp_async(device, options):
    operands = arrays(40, 48, 168, **options)
    with cute.target("sm_89"):
        run(device, on_ampere, *operands, pipeline.WarpTiling(32, 32, 32))
    assert_gated(*operands)


def test_both_products_stay_in_flight_and_the_stages_fit(nvrtc):
    x = cute.Tensor((1, 4096, 4096), "f16")
    call = on_hopper(x, x, x, x, pipeline.Tiling(128, 128))
    (kernel,) = cute.compile(call, arch="sm_90a").kernels
    assert (kernel.spill_bytes, kernel.binary.serialized_wgmma) == (0, ())
    assert "wgmma.wait_group.sync.aligned 2" in kernel.asm["ptx"]


def test_each_b_needs_an_accumulator():
    with pytest.raises(cute.TraceError, match="2 B operands, but `acc` has 3") as raised:
        on_hopper(*arrays(8, 8, 8), pipeline.Tiling(128, 32), 3)
    assert "ring.multiply" in raised.value.line.text


@pytest.mark.parametrize(
    ("tiling", "mistake", "message"),
    [
        (pipeline.WarpTiling(32, 32, 16), "one accumulator", "2 B operands, but `acc` has 1"),
        (pipeline.WarpTiling(32, 32, 16), "twice", "one accumulator twice"),
        (pipeline.WarpTiling(32, 32, 16), "block", "block=tiling.threads"),
        (pipeline.WarpTiling(32, 32, 16), "batched", "Select one of a batch"),
        (pipeline.WarpTiling(32, 32, 16), "not ready", "vector_ready"),
        (pipeline.WarpTiling(32, 32, 24), "", "`k` is a multiple of 16"),
        (pipeline.WarpTiling(128, 128, 16, stages=2), "no room", "as `reserved`"),
        (pipeline.WarpTiling(32, 32, 32, (2, 1, 2)), "", "would round .* partial sums"),
    ],
)
def test_mistakes_with_cp_async_are_refused(tiling, mistake, message):
    *inputs, y = arrays(8, 8, 8, form="strided")
    with pytest.raises(cute.CuteError, match=message) as raised:
        on_ampere(*inputs, y, tiling, mistake)
    assert raised.value.line.file == __file__ and np.isnan(y).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pipeline.WarpTiling(48, 32, 16), "a multiple of 32 by 32"),
        (lambda: pipeline.WarpTiling(32, 32, 16, (2, 2)), "along M, count along N, count along K"),
        (lambda: pipeline.WarpTiling(32, 32, 16, stages=1), "`stages` is at least 2"),
    ],
)
def test_a_warp_tiling_is_checked(make, message):
    with pytest.raises(cute.LayoutError, match=message):
        make()


def test_operands_that_differ_in_k_are_refused():
    x, gate, _, y = arrays(8, 8, 16)
    deeper = arrays(8, 8, 24)[1]
    with pytest.raises(cute.LayoutError, match=r"\(8, 16, 1\) and `b` is \(8, 24, 1\)"):
        on_hopper(x, gate, deeper, y, pipeline.Tiling(128, 32))
    with pytest.raises(cute.CuteError, match=r"K = 16, but `b` \(N, K\) has 24"):
        on_ampere(x, gate, deeper, y, pipeline.WarpTiling(32, 32, 16))
    assert np.isnan(y).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: pipeline.warp_specialize(lambda i: 0, lambda: 0), r"called as `producer\(\)`"),
        (lambda x: pipeline.wgmma_mainloop(x, 1, print), "is a cute.Pipeline, not a Tensor"),
        (
            lambda x: pipeline.CpAsyncStages(
                [pipeline.CpAsyncLoader(x, (256, 8), (0, None))], x.shape[1], 3
            ),
            "`count` must be known while tracing",
        ),
    ],
)
def test_swapped_arguments_are_named(mistake, message):
    kernel = cute.kernel(lambda x: mistake(x))
    with pytest.raises(cute.TraceError, match=message):
        kernel.launch(np.zeros((8, 8), np.float16), grid=1, block=256)


@pytest.mark.parametrize("padded", range(3))
@pytest.mark.parametrize(
    ("multiply", "tiling"),
    [(on_hopper, pipeline.Tiling(128, 32, 16)), (on_ampere, pipeline.WarpTiling(32, 32, 16))],
)
def test_an_operand_that_was_padded_along_k_is_taken(multiply, tiling, padded):
    operands = list(arrays(8, 8, 72))
    operands[padded] = np.repeat(operands[padded], 2, axis=2)[..., ::2]
    multiply(*operands, tiling)
    assert_gated(*operands)
