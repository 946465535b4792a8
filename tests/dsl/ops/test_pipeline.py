"""Mbarriers, the pipeline built on them, and the tile scheduler."""

import numpy as np
import pytest

import cute_py as cute
from cute_py import Layout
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
