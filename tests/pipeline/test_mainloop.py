"""The Hopper mainloop and its epilogues, in a kernel whose author makes mistakes."""

import re

import numpy as np
import pytest

import cute_py as cute
from cute_py.pipeline import DirectStore, Mainloop, Tiling, TmaStore, vector_ready
from tests.devices import on_each_device, run
from tests.ops.gemm.products import assert_right, operand, poisoned

TILING = Tiling(128, 64)


def wgmma(n, *atoms):
    return cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", n), *atoms)


MMA = wgmma(64)


@cute.kernel
def product_kernel(loop, store, columns, way: cute.Constexpr):
    ring, m = loop.start(), cute.block_idx().x
    if cute.warpgroup_idx() == 0:
        if way != "nothing loaded" and cute.elect_one():
            for n in cute.range(columns):
                ring.load((m, 0), (n, 0), 0, 2)
    else:
        consumer = cute.warpgroup_idx() - 1
        acc, writer = ring.make_accumulator(), store.start(consumer)
        for n in cute.range(columns):
            ring.multiply(acc, (consumer, 0), 2, () if "no chores" in way else writer.chores)
            write = writer.write_unchecked if "unchecked" in way else writer.write
            place = (2 * m + consumer, n, 0)[: 2 if way == "no batch" else 3]
            write(acc if way == "unconverted" else acc.to(store.dtype), place)
        if way != "unfinished":
            writer.finish()


@cute.jit
def product(x, w, y, way="chores", block: cute.Constexpr = 384, tiling=TILING, mma=MMA):
    a, b, c = (cute.select(t, (1, 2, 0)) for t in (x, w, y))
    store = DirectStore.of(c, mma, tiling) if way == "direct" else TmaStore.of(c, mma, tiling, 2)
    loop = Mainloop.of(vector_ready(a), vector_ready(b), mma, tiling, store.shared_bytes)
    rows, columns = cute.ceil_div(c.shape[:2], (tiling.m, tiling.n))
    product_kernel.launch(loop, store, columns, way, grid=rows, block=block)


def arrays(n=72, dtype="f16", form="rows"):
    x, w = operand((1, 140, 128), "f16"), operand((1, n, 128), "f16")
    return x, w, poisoned((1, 140, n), dtype, form)


@on_each_device
@pytest.mark.parametrize("way", ["chores", "no chores", "direct", "unchecked"])
def test_every_tile_is_stored_though_a_part_lies_past_the_end(device, way):
    x, w, y = arrays()
    with cute.target("sm_90a"):
        run(device, product, x, w, y, way, TILING.threads)
    assert_right(y, x, w.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"block": x}, "block=tiling.threads") for x in (256, 512, (128, 3))],
        ({"tiling": Tiling(128, 64, cluster=2)}, "cluster=tiling.cluster"),
        ({"way": "unchecked, no chores"}, r"Pass `writer\.chores`"),
        ({"way": "unfinished"}, r"writer\.finish"),
        ({"way": "no batch"}, r"`place` is \(row, column, batch\)"),
        ({"way": "unconverted"}, r"\.to\(store\.dtype\)"),
        ({"tiling": Tiling(128, 64, stages=9)}, "`reserved`, or fewer stages"),
        *[
            ({"mma": mma, "way": way}, "`mma` is one warpgroup's")
            for mma in (wgmma(64, (2, 1, 1)), wgmma(128), wgmma(32), MMA.atom)
            for way in ("direct", "chores")
        ],
    ],
)
def test_mistakes_are_refused(options, message):
    x, w, y = arrays()
    with pytest.raises(cute.CuteError, match=message) as raised:
        product(x, w, y, **options)
    assert raised.value.line.file == __file__ and np.isnan(y).all()


@pytest.mark.parametrize("options", [{"dtype": "f64"}, {"n": 68}, {"form": "columns"}])
def test_a_result_that_tma_cannot_write(options):
    with pytest.raises(cute.LayoutError, match="Use DirectStore"):
        product(*arrays(**options))


def test_more_chores_than_stages_are_reported():
    @cute.jit
    def too_many_steps(x, w, y):
        a, b, c = (cute.select(t, (1, 2, 0)) for t in (x, w, y))
        store = TmaStore.of(c, mma := wgmma(256), tiling := Tiling(128, 256), steps=4)
        loop = Mainloop.of(a, b, mma, tiling, store.shared_bytes)
        product_kernel.launch(loop, store, 1, "chores", grid=2, block=tiling.threads)

    with pytest.raises(cute.CuteError, match=r"2 stages.*4 chores"):
        too_many_steps(*arrays())


MATRIX, RAGGED = cute.Tensor((128, 64), "f16"), cute.Tensor((128, 99, 1), "f16")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tiling(128, 64, warpgroups=2), r"is \(count along M, count along N\), not 2"),
        (lambda: Tiling(128, 64, warpgroups=(0, 1)), "`warpgroups` is at least 1"),
        (lambda: Tiling((128, 64), 64), "`m` is a whole number"),
        (lambda: Tiling(128, 64, cluster=(2, 1, 1, 1)), "`cluster`"),
        (lambda: Tiling(192, 64, warpgroups=(3, 1), ping_pong=True), "ping-pong"),
        (lambda: Tiling(128, 64, stages=1), "`stages` is at least 2"),
        (lambda: Tiling(128, 64, evict="first"), "policy for A, policy for B, policy for C"),
        (lambda: Tiling(64, 64), "a multiple of 128 by 8"),
        (lambda: DirectStore.of(RAGGED, MMA, Tiling(128, 64, cluster=(1, 1, 2))), "ClusterStore"),
        (lambda: vector_ready(MATRIX), "a batch of 1"),
        (lambda: Mainloop.of(MATRIX, MATRIX, MMA, TILING), "a batch of 1"),
        (lambda: TmaStore.of(MATRIX, MMA, TILING), "a batch of 1"),
        (lambda: DirectStore.of(MATRIX, MMA, TILING), "a batch of 1"),
        (lambda: DirectStore.of(RAGGED, MMA, TILING.part), "is a Tiling"),
        (lambda: Mainloop.of(RAGGED, RAGGED, MMA, TILING), r"(?s)\(128,99,1\).*`vector_ready`"),
    ],
)
def test_what_the_host_prepares_is_checked(make, message):
    with pytest.raises(cute.LayoutError, match=message):
        make()


def test_the_released_names_are_the_same_parts():
    for name in cute.ops.gemm.__all__:
        assert getattr(cute.ops.gemm, name) is getattr(cute.pipeline, name)


def test_the_simulator_names_the_line_that_calls_a_part():
    with pytest.raises(cute.DeadlockError, match=r"test_mainloop\.py") as raised:
        product(*arrays(), way="nothing loaded")
    assert "ring.multiply" in str(raised.value)
    assert set(re.findall(r"\w+\.py", str(raised.value))) == {"test_mainloop.py"}


@cute.kernel
def split_kernel(loop, store, epilogue):
    ring = loop.start(store.shared_bytes)
    m, n, split = cute.block_idx()

    def consumer(index):
        acc = ring.make_accumulator()
        ring.multiply(acc, (index, 0), 1)
        store.write(acc, ring.memory, (m, n, 0), index, epilogue)

    cute.pipeline.warp_specialize(lambda: ring.load((m, 0), (n, 0), split, 1), consumer)


@cute.jit
def split_product(x, w, y, epilogue=None):
    a, b, c = (cute.select(t, (1, 2, 0)) for t in (x, w, y))
    tiling = Tiling(128, 64, cluster=(1, 1, 2))
    parts = Mainloop.of(a, b, MMA, tiling), cute.pipeline.ClusterStore.of(c, MMA, tiling)
    split_kernel.launch(*parts, epilogue, grid=(2, 2, 2), block=384, cluster=tiling.cluster)


@on_each_device
@pytest.mark.parametrize("form", ["rows", "columns", "odd"])
def test_split_k_in_a_cluster(device, form):
    x, w, y = arrays(form=form)
    run(device, split_product, x, w, y)
    assert_right(y, x, w.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [(lambda sums, _: 2 * sums, "would be lost"), (lambda sums: None, r"epilogue\(sums, fragment")],
)
def test_an_epilogue_in_the_form_of_matmuls_is_refused(epilogue, message):
    with pytest.raises(cute.TraceError, match=message):
        split_product(*arrays(), epilogue)
