"""Mbarriers, the pipeline built on them, and the tile scheduler."""

import re

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout
from cute_py.atoms import Effects
from tests.devices import on_each_device, run


@cute.kernel
def hand_over(y, arrivals):
    shared, barrier = cute.make_smem_tensor(32, y.dtype), cute.make_mbarriers(2)[1]
    thread = cute.thread_idx().x
    if thread == 0:
        barrier.init(arrivals)
        cute.fence_mbarrier_init()
    cute.sync_threads()
    if thread < 32:
        shared[thread] = thread
        barrier.arrive()
    else:
        barrier.wait(0)
        y[thread - 32] = shared[63 - thread]


@on_each_device
def test_a_barrier_hands_data_to_another_warp(device):
    y = np.full(33, -1, np.int32)
    run(device, hand_over.launch, y, 32, grid=1, block=64)
    assert y.tolist() == list(range(31, -2, -1))


def test_a_missing_arrival_is_reported_at_the_wait():
    with pytest.raises(cute.DeadlockError, match=r"test_pipeline.py:\d+") as caught:
        hand_over.launch(np.zeros(32, np.int32), 33, grid=1, block=64)
    assert "barrier.wait(0)" in str(caught.value)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda barriers: barriers[2],
        lambda barriers: barriers[None],
        lambda barriers: barriers[0].init(0),
        lambda barriers: barriers[0].wait(2),
        lambda barriers: barriers[0].arrive(rank=1),
    ],
)
def test_misuse_of_a_barrier_is_refused_while_tracing(misuse):
    @cute.kernel
    def kernel():
        misuse(cute.make_mbarriers(2))

    @cute.jit
    def host():
        kernel.launch(grid=1, block=1)

    with pytest.raises(cute.CuteError, match="test_pipeline"):
        cute.compile(host, arch="sm_90a")


@cute.kernel
def sum_kernel(load, y, stages: cute.Constexpr, releases: cute.Constexpr):
    shared = cute.make_smem_tensor((256, stages), y.dtype)
    pipe = cute.Pipeline(stages, consumer_warpgroups=2, multicast=cute.cluster_dim().x > 1)
    tiles, thread = cute.local_tile(load.tensor, 256, None), cute.thread_idx().x - 128
    if cute.warpgroup_idx() == 0:
        if cute.elect_one():
            for k in cute.range(tiles.shape[1]):
                with pipe.produce() as stage:
                    cute.copy(load, tiles[:, k], shared[:, stage.index], barrier=stage.full)
    else:
        total = 0
        for _ in cute.range(tiles.shape[1]):
            total += shared[thread, pipe.wait().index]
            if releases:
                pipe.release()
        y[cute.block_idx().x, thread] = total


@cute.jit
def sum_tiles(x, y, stages: cute.Constexpr, releases: cute.Constexpr = True):
    blocks = cute.static(y.shape[0])
    load = cute.make_tma_copy(x, Layout(256), multicast=blocks)
    sum_kernel.launch(load, y, stages, releases, grid=blocks, block=384, cluster=blocks)


@on_each_device
@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("blocks", [1, 2])
def test_consumers_with_plain_loads_see_every_stage(device, stages, blocks):
    for length in (100, 1900):
        x, y = np.arange(length, dtype=np.int32), np.zeros((blocks, 256), np.int32)
        run(device, sum_tiles, x, y, stages)
        assert (y == np.pad(x, (0, -length % 256)).reshape(-1, 256).sum(axis=0)).all()


def test_a_missing_release_is_reported_at_the_producer():
    with pytest.raises(cute.DeadlockError, match=r"with pipe.produce\(\)"):
        sum_tiles(np.zeros(1024, np.int32), np.zeros((1, 256), np.int32), 2, False)


def by_an_atom(effects):
    atom = cute.atoms.custom_copy(
        "ld.shared.v4.f32 $dst, [$src];",
        dtype="f32",
        source="shared",
        destination="register",
        layout_src="(1,4):(0,1)",
        effects=effects,
    )

    def read(part):
        held = cute.make_fragment_like(part)
        cute.copy(atom, part, held)
        return held

    return read


def by_inline_ptx(effects):
    return lambda part: cute.inline_ptx(
        "ld.shared.v4.f32 $values, [$address];",
        values=cute.Tensor(4, "f32"),
        address=part,
        effects=effects,
        model=lambda address: address.read(4),
    )


@cute.kernel
def reading_kernel(load, y, read):
    shared, pipe = cute.make_smem_tensor((512, 2), y.dtype), cute.Pipeline(2)
    tiles, thread = cute.local_tile(load.tensor, 512, None), cute.thread_idx().x
    total = cute.zeros_like(cute.local_tile(y, 4, 0))
    for k in cute.range(tiles.shape[1]):
        if thread < 128:
            total += read(cute.local_tile(shared[:, pipe.wait().index], 4, thread))
            pipe.release()
        elif cute.elect_one():
            with pipe.produce() as stage:
                cute.copy(load, tiles[:, k], shared[:, stage.index], barrier=stage.full)
    if thread < 128:
        cute.local_tile(y, 4, thread).store(total)


@cute.jit
def read_tiles(x, y, read):
    reading_kernel.launch(cute.make_tma_copy(x, Layout(512)), y, read, grid=1, block=256)


def has_proxy_fence(function, *arguments):
    return "fence.proxy.async" in cute.compile(function, *arguments, arch="sm_90a").asm["cuda"]


GENERIC_READS = {
    "load": lambda part: part.load(),
    "atomic": lambda part: cute.atomic(part).load(),
    "atom": by_an_atom(None),
    "atom with effects": by_an_atom(Effects()),
    "ptx": by_inline_ptx(None),
    "ptx with effects": by_inline_ptx(Effects(reads={"address": "shared"})),
}


@on_each_device
@pytest.mark.parametrize("name", GENERIC_READS)
def test_a_stage_that_threads_read_themselves_gets_a_proxy_fence(nvrtc, device, name):
    x, y = np.arange(5 * 512, dtype=np.float32), np.zeros(512, np.float32)
    run(device, read_tiles, x, y, GENERIC_READS[name])
    np.testing.assert_array_equal(y, x.reshape(5, 512).sum(axis=0))
    assert has_proxy_fence(read_tiles, x, y, GENERIC_READS[name])


@pytest.mark.parametrize(
    ("effects", "is_fenced"),
    [
        (None, True),
        (Effects(reads={"raw": "shared"}), True),
        (Effects(reads={"raw": "shared"}, proxy="async"), False),
        (Effects(reads={"raw": "global"}), False),
    ],
)
def test_a_raw_address_may_point_into_any_stage(nvrtc, effects, is_fenced):
    def read(part):
        return cute.inline_ptx(
            "ld.shared.f32 $y, [$raw];", y=cute.float32, raw=cute.int32(1024), effects=effects
        )

    x = np.zeros(512, np.float32)
    assert has_proxy_fence(read_tiles, x, x.copy(), read) == is_fenced


def test_a_stage_that_only_wgmma_reads_gets_no_proxy_fence(nvrtc):
    @cute.kernel
    def kernel(load, c, mma):
        shared, pipe = cute.make_smem_tensor(load.smem_layout, "f16"), cute.Pipeline(1)
        tiles = cute.local_tile(load.tensor, (64, 64), (0, None))
        for k in cute.range(tiles.shape[2]):
            if cute.warpgroup_idx() == 0:
                thread = mma.get_slice(cute.thread_idx().x)
                mine = thread.partition_C(cute.local_tile(c, (64, 64), (0, 0)))
                acc = mine.load()
                pipe.wait()
                cute.gemm(mma, acc, thread.partition_A(shared), thread.partition_B(shared), acc)
                cute.wgmma_wait()
                pipe.release()
                mine.store(acc)
            elif cute.elect_one():
                with pipe.produce() as stage:
                    cute.copy(load, tiles[..., k], shared, barrier=stage.full)

    @cute.jit
    def square(a, c):
        load = cute.make_tma_copy(a, cute.make_smem_layout((64, 64), "f16"))
        mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma("f16", 64))
        kernel.launch(load, c, mma, grid=1, block=256)

    a, c = np.ones((64, 128), np.float16), np.zeros((64, 64), np.float32)
    square(a, c)
    assert (c == 128).all() and not has_proxy_fence(square, a, c)


@cute.kernel
def visit_kernel(visits, tiles):
    for m, n in tiles:
        if m < visits.shape[0]:
            visits[m, n] += 1


@cute.jit
def visit(visits, cluster: cute.Constexpr, band: cute.Constexpr):
    tiles = cute.TileScheduler(visits.shape, cluster, band)
    visit_kernel.launch(visits, tiles, grid=tiles.grid, block=1, cluster=cluster)


@on_each_device
@pytest.mark.parametrize(("cluster", "band"), [(1, 1), (1, 16), (2, 4), (4, 8)])
def test_the_scheduler_deals_each_tile_once(device, cluster, band):
    for shape in ((1, 1), (0, 3), (5, 3), (37, 9)):
        visits = np.zeros(shape, np.int32)
        run(device, visit, visits, cluster, band)
        assert (visits == 1).all()


@cute.kernel
def record_kernel(visits, tiles):
    for m, n, layer in tiles:
        if m < visits.shape[0] and n < visits.shape[1]:
            cute.atomic(visits, (m, n, layer)).add(1)


@cute.jit
def record(visits, options: cute.Constexpr):
    tiles = cute.TileScheduler(visits.shape, *options)
    record_kernel.launch(visits, tiles, grid=tiles.grid, block=1, cluster=tiles.cluster)


@on_each_device
@pytest.mark.parametrize("cluster", [(1, 2), (2, 2), (2, 1, 2)])
@pytest.mark.parametrize(("persistent", "along_n"), [(True, False), (True, True), (False, True)])
def test_each_block_along_k_gets_each_tile_once(device, cluster, persistent, along_n):
    for shape in ((1, 1, 1), (5, 3, 2), (9, 13, 1)):
        visits = np.zeros(shape, np.int32)
        run(device, record, visits, (cluster, 4, persistent, along_n))
        assert (visits == (*cluster, 1)[2]).all()


@cute.kernel
def turns_kernel(load, y, run_length: cute.Constexpr):
    """Two warpgroups take runs of stages in turn."""
    shared = cute.make_smem_tensor((128, 3), y.dtype)
    pipe = cute.Pipeline(3)
    tiles = cute.local_tile(load.tensor, 128, None)
    own, thread = divmod(cute.thread_idx().x, 128)
    if own == 2:
        if cute.elect_one():
            for k in cute.range(tiles.shape[1]):
                with pipe.produce() as stage:
                    cute.copy(load, tiles[:, k], shared[:, stage.index], barrier=stage.full)
    else:
        for turn in cute.range(tiles.shape[1] // run_length):
            if turn % 2 == own:
                for _ in range(run_length):
                    y[own, thread] += shared[thread, pipe.wait().index]
                    pipe.release()
            else:
                pipe.skip(run_length)
            cute.barrier_sync(1, 256)


@cute.jit
def take_turns(x, y, run_length: cute.Constexpr):
    turns_kernel.launch(cute.make_tma_copy(x, Layout(128)), y, run_length, grid=1, block=384)


@on_each_device
@pytest.mark.parametrize("run_length", [1, 2, 3, 7])
def test_a_consumer_skips_the_stages_of_another(device, run_length):
    x = np.arange(6 * run_length * 128, dtype=np.int32)
    run(device, take_turns, x, y := np.zeros((2, 128), np.int32), run_length)
    np.testing.assert_array_equal(y, x.reshape(3, 2, run_length, 128).sum((0, 2)))


def test_a_multicast_spans_whole_axes():
    @cute.kernel
    def kernel():
        cute.Pipeline(2, multicast=[2, (1, 2)])

    kernel.launch(grid=(2, 2), block=128, cluster=(2, 2))
    with pytest.raises(cute.TraceError, match=r"whole axes of the cluster \(4, 2, 1\)"):
        kernel.launch(grid=(4, 2), block=128, cluster=(4, 2))


@pytest.mark.parametrize(("options", "fences"), [({}, 0), ({"bias": "matrix"}, 1)])
def test_only_the_pipeline_whose_stages_threads_read_is_fenced(options, fences):
    a, b = cute.Tensor((4096, 512), "f16"), cute.Tensor((512, 4096), "f16")
    options = dict.fromkeys(options, cute.Tensor((4096, 4096), "f16"))
    source = cute.compile(cute.matmul(a, b, **options), arch="sm_90a").asm["cuda"]
    releases = re.findall(r"// .*\.release\(\)\n((?:(?!.*//).*\n)*)", source)
    assert len(releases) > fences == sum("fence_proxy_async" in x for x in releases)


@cute.kernel
def empty_stages_kernel(tiles, consumers: cute.Constexpr, releases_last: cute.Constexpr):
    pipe = cute.Pipeline(3, consumers)
    if cute.warpgroup_idx() == 0:
        if cute.elect_one():
            for _ in cute.range(2 * tiles):
                with pipe.produce():
                    pass
    else:
        for _ in cute.range(tiles):
            for k in cute.range(2):
                pipe.wait()
                if k > 0 or releases_last:
                    pipe.release()


def test_a_stage_that_each_tile_keeps_is_reported_with_one_tile():
    empty_stages_kernel.launch(5, 1, True, grid=1, block=256)
    with pytest.raises(cute.SimulationError, match=r"(?s)never released.*pipe.wait\(\)"):
        empty_stages_kernel.launch(1, 1, False, grid=1, block=256)


def test_a_block_without_room_for_the_producer_is_refused():
    empty_stages_kernel.launch(1, 2, True, grid=1, block=384)
    with pytest.raises(cute.TraceError, match="only 128 of the block's 256"):
        empty_stages_kernel.launch(1, 2, True, grid=1, block=256)
