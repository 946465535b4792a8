"""Races with asynchronous operations. Each kernel runs whole, and with one step left out."""

import numpy as np
import pytest

import cute_py as cute
from cute_py.atoms import wgmma
from cute_py.dsl.trace import kernel_trace
from examples import gemm_hopper, gemm_sm80
from tests.devices import normal
from tests.sim.schedules import on_each_schedule, refused

TILE = (8, 32)
BYTES = 8 * 32 * 4


@cute.jit
def launch(kernel, x, out, without: cute.Constexpr, blocks: cute.Constexpr = 1):
    layout = cute.make_smem_layout(TILE, "f32")
    tma = cute.make_tma_copy(x, layout, multicast=blocks)
    kernel.launch(tma, x, layout, out, without, grid=blocks, block=64, cluster=blocks)


def run(kernel, without, blocks=1):
    """Return three tiles of the numbers 1, 2 and 3, and a result for each thread."""
    x, out = normal((24, 32)), np.zeros((blocks, 64), np.float32)
    x[...] = np.arange(24)[:, None] // 8 + 1
    launch(kernel, x, out, without, blocks)
    return x, out


@cute.kernel
def load_kernel(tma, x, layout, out, without: cute.Constexpr):
    tile, tiles = cute.make_smem_tensor(layout, "f32"), cute.local_tile(tma.tensor, TILE, (None, 0))
    full, empty = cute.make_mbarriers(2)
    thread, blocks = cute.thread_idx().x, cute.cluster_dim().x
    if thread == 0 and without != "init":
        full.init(2 if without == "arrival" else 1)
        empty.init(2 * (1 if without == "peer's release" else blocks))
        if without != "init fence":
            cute.fence_mbarrier_init()
    if without != "init barrier":
        cute.cluster_arrive(relaxed=True)
        cute.cluster_wait()
    for k in range(3):
        if thread == 0:
            if without != "empty wait":
                empty.wait(1 - k % 2)
            full.arrive(expect_bytes=2 * BYTES if without == "bytes" else BYTES)
            cute.copy(tma, tiles[..., k], tile, barrier=full)
        if without != "full wait":
            full.wait(k % 2)
        out[cute.block_idx().x, thread] += tile[thread // 32 * 7, thread % 32]
        if without != "proxy fence":
            cute.fence_proxy_async()
        if without != "warp barrier":
            cute.sync_warp()
        if without == "peer's release":
            if thread % 32 == 0:
                empty.arrive()
        elif thread % 32 < blocks:
            empty.arrive(rank=thread % 32)
    if thread == 0 and without != "last wait":
        empty.wait(0)


@on_each_schedule
@pytest.mark.parametrize("blocks", [1, 2])
def test_a_hand_written_pipeline_raises_no_alarm(blocks):
    assert (run(load_kernel, "", blocks)[1] == 6).all()


@on_each_schedule
@pytest.mark.parametrize(
    ("without", "blocks", "kind", "words"),
    [
        ("init", 1, cute.UninitializedError, ["before it is initialised"]),
        ("init fence", 1, cute.RaceError, ["fence_mbarrier_init", ".init("]),
        ("init barrier", 1, cute.SimulationError, ["mbarrier", "init"]),
        ("arrival", 1, cute.DeadlockError, ["phase 0", "1 of 2 arrivals", "full.wait("]),
        ("bytes", 1, cute.DeadlockError, ["phase 0", "1024 bytes missing", "full.wait("]),
        ("full wait", 1, cute.RaceError, ["wait", "phase"]),
        ("empty wait", 1, cute.RaceError, ["wait", "phase"]),
        ("proxy fence", 1, cute.RaceError, ["A proxy fence is missing", "+= tile["]),
        ("proxy fence", 2, cute.RaceError, ["A proxy fence is missing", "+= tile["]),
        ("warp barrier", 1, cute.RaceError, ["cute.copy(tma", "+= tile["]),
        ("peer's release", 2, cute.RaceError, ["cute.copy(tma", "in every block"]),
        ("last wait", 2, cute.RaceError, ["exit", "empty.arrive(rank"]),
    ],
)
def test_a_pipeline_needs_every_step(without, blocks, kind, words):
    with refused(*words, kind=kind):
        run(load_kernel, without, blocks)


@cute.kernel
def two_arrivals_kernel(out, ending: cute.Constexpr):
    first, second = cute.make_mbarriers(2)
    first.init(1)
    second.init(1)
    cute.sync_cluster()
    first.arrive(rank=1 - cute.cluster_rank())
    second.arrive(rank=1 - cute.cluster_rank())
    if ending == "cluster barrier":
        cute.sync_cluster()
    else:
        second.wait(0)
    if ending == "both waits":
        first.wait(0)


@on_each_schedule
@pytest.mark.parametrize("ending", ["cluster barrier", "both waits", "last wait"])
def test_a_block_outlives_the_arrivals_on_each_of_its_barriers(ending):
    with refused(*(["after its exit", "first.arrive("] if ending == "last wait" else [None])):
        two_arrivals_kernel.launch(np.zeros(1), ending, grid=2, block=1, cluster=2)


@cute.kernel
def two_copies_kernel(tma, x, layout, out, without: cute.Constexpr):
    first, second = (cute.make_smem_tensor(layout, "f32") for _ in range(2))
    tiles, (full,) = cute.local_tile(tma.tensor, TILE, (None, 0)), cute.make_mbarriers(1)
    if cute.thread_idx().x == 0:
        full.init(1)
        cute.fence_mbarrier_init()
        full.wait(1)
        full.arrive(expect_bytes=BYTES if without == "bytes" else 2 * BYTES)
        cute.copy(tma, tiles[..., 0], first, barrier=full)
        cute.copy(tma, tiles[..., 2], second, barrier=full)
        if without != "wait":
            full.wait(1 if without == "parity" else 0)
            out[0, 0] = first[0, 0] + second[0, 0]


@on_each_schedule
def test_a_phase_counts_the_bytes_of_all_its_copies():
    assert run(two_copies_kernel, "")[1][0, 0] == 4
    with refused("too few bytes", "cute.copy(tma"):
        run(two_copies_kernel, "bytes")
    with refused("can exit while this copy into it is in flight"):
        run(two_copies_kernel, "wait")


def test_a_copy_read_before_its_wait_is_reported_with_both_lines():
    with refused("unfinished TMA load", "cute.copy(tma", "= first[0, 0]"):
        run(two_copies_kernel, "parity")


@cute.kernel
def next_phase_kernel(tma, x, layout, out, without: cute.Constexpr):
    tile, thread = cute.make_smem_tensor(layout, "f32"), cute.thread_idx().x
    full, landed = cute.make_mbarriers(2)
    if thread == 0:
        full.init(1)
        landed.init(1)
        cute.fence_mbarrier_init()
    cute.sync_threads()
    if thread == 0:
        full.arrive(expect_bytes=BYTES)
        cute.copy(tma, cute.local_tile(tma.tensor, TILE, (0, 0)), tile, barrier=full)
        if without != "wait":
            full.wait(0)
        landed.arrive()
    if thread == 32:
        landed.wait(0)
        full.arrive()


def test_an_arrival_may_not_overtake_the_bytes_of_the_phase_before():
    run(next_phase_kernel, "")
    with cute.simulation(schedule="eager"), refused("one arrival too many", "full.arrive()"):
        run(next_phase_kernel, "wait")


@cute.kernel
def ticking_kernel(answered: cute.Constexpr):
    tick, answer = cute.make_mbarriers(2)
    thread = cute.thread_idx().x
    if thread == 0:
        tick.init(1)
        answer.init(1)
    cute.sync_threads()
    for k in range(2):
        if thread == 0:
            tick.arrive()
            if answered:
                answer.wait(k)
        if thread == 32:
            tick.wait(k)
            answer.arrive()


@on_each_schedule
def test_a_waiter_may_not_be_lapped():
    ticking_kernel.launch(True, grid=1, block=64)
    with refused("tick.wait(k)", "neighbouring phases"):
        ticking_kernel.launch(False, grid=1, block=64)


@cute.kernel
def store_kernel(tma, x, layout, out, without: cute.Constexpr):
    tile, tiles = cute.make_smem_tensor(layout, "f32"), cute.local_tile(tma.tensor, TILE, (None, 0))
    thread = cute.thread_idx().x
    for row in range(4):
        tile[thread // 32 * 4 + row, thread % 32] = 9
    if without != "own fence":
        cute.fence_proxy_async()
    if without != "barrier":
        cute.sync_threads()
    if thread == 0:
        if without == "own fence":
            cute.fence_proxy_async()
        cute.copy(tma, tile, tiles[..., 0])
        if without != "commit":
            cute.tma_store_commit()
        if without != "wait":
            cute.tma_store_wait(read=without == "full wait")
    if without != "wait":
        if without != "second barrier":
            cute.sync_threads()
        tile[0, thread % 32] = 0
        out[0, thread] = x[0, thread % 32]


@on_each_schedule
@pytest.mark.parametrize(
    ("without", "words"),
    [
        ("", [None]),
        ("own fence", ["A proxy fence is missing", "] = 9", "cute.copy(tma"]),
        ("barrier", ["TMA store", "] = 9", "sync_"]),
        ("commit", ["tma_store_commit", "] = 0"]),
        ("wait", ["can exit while this TMA store"]),
        ("full wait", ["without `read=True`", "`x[0, 0]`"]),
        ("second barrier", ["TMA store", "] = 0"]),
    ],
)
def test_a_tma_store_needs_every_step(without, words):
    with refused(*words):
        assert (run(store_kernel, without)[1] == 9).all()


@cute.kernel
def overwriting_kernel(tma, x, layout, out, order: cute.Constexpr):
    tile, thread = cute.make_smem_tensor(layout, "f32"), cute.thread_idx().x
    for row in range(4):
        tile[thread // 32 * 4 + row, thread % 32] = 9
    cute.fence_proxy_async(shared_only=True)
    cute.sync_threads()
    if thread < 32:
        out[0, thread] = x[0, thread]
        for step in order.split():
            if step == "sync":
                cute.sync_warp()
            elif thread == 0:
                cute.fence_proxy_async()
        if thread == 0:
            cute.copy(tma, tile, cute.local_tile(tma.tensor, TILE, (0, 0)))
            cute.tma_store_commit()
            cute.tma_store_wait()


@on_each_schedule
@pytest.mark.parametrize("order", ["sync fence", "sync fence sync", "fence sync"])
def test_one_lanes_fence_covers_the_reads_that_it_has_waited_for(order):
    with refused("A proxy fence is missing" if order == "fence sync" else None):
        assert (run(overwriting_kernel, order)[0][: TILE[0], : TILE[1]] == 9).all()


@cute.kernel
def cp_async_kernel(x, out, without: cute.Constexpr):
    thread, tile = cute.thread_idx().x, cute.make_smem_tensor(256, "f32")
    g2s = cute.make_tiled_copy(cute.atoms.async_copy("f32"), cute.Layout(64), (4,))
    mine, source = g2s.get_slice(thread), cute.local_tile(x, (256,), (0,))
    cute.copy(g2s, mine.partition_S(source), mine.partition_D(tile))
    if without != "commit":
        cute.cp_async_commit()
    if without != "each thread's wait" or thread == 0:
        cute.cp_async_wait()
    if without != "barrier":
        cute.sync_threads()
    out[thread] = tile[255 - thread]


@on_each_schedule
@pytest.mark.parametrize("without", ["", "commit", "each thread's wait", "barrier"])
def test_cp_async_is_waited_for_by_its_thread_and_then_published(without):
    x, out = normal(256), np.zeros(64, np.float32)
    with refused(*(["cute.copy(g2s", "= tile[255", "cp_async_wait"] if without else [None])):
        cp_async_kernel.launch(x, out, without, grid=1, block=64)
        assert (out == x[:-65:-1]).all()


@cute.kernel
def product_kernel(c, mma, without: cute.Constexpr):
    shared = cute.make_smem_tensor(cute.make_smem_layout((64, 64), "f16"), "f16")
    thread = cute.thread_idx().x
    shared[thread // 2, None].store(1)
    if without != "proxy fence":
        cute.fence_proxy_async()
    cute.sync_threads()
    mine = mma.get_slice(thread)
    tC = mine.partition_C(cute.local_tile(c, (64, 64), (0, 0)))
    acc = cute.zeros_like(tC)
    for turn in range(2):
        with kernel_trace().recording(calls := kernel_trace().place()):
            cute.gemm(mma, acc, mine.partition_A(shared), mine.partition_B(shared), acc)
        dropped = {"wgmma fence": wgmma.FENCE, "commit": wgmma.COMMIT}.get(without)
        calls[:] = [x for x in calls if not turn or getattr(x, "instruction", 0) is not dropped]
        if without != "each warp's wait" or thread < 96:
            cute.wgmma_wait()
        acc += 1
    cute.copy(acc, tC)


@on_each_schedule
@pytest.mark.parametrize(
    ("without", "words"),
    [
        ("", [None]),
        ("proxy fence", ["A proxy fence is missing", ".store(1)", "cute.gemm"]),
        ("wgmma fence", ["wgmma fence", "acc += 1", "cute.gemm"]),
        ("commit", ["commit", "acc += 1", "cute.gemm"]),
        ("each warp's wait", ["wgmma_wait", "warp 3"]),
    ],
)
def test_a_wgmma_needs_every_step(without, words):
    c, mma = np.zeros((64, 64), np.float32), cute.atoms.warpgroup_mma("f16", 64)
    with refused(*words):
        product_kernel.launch(c, cute.make_tiled_mma(mma), without, grid=1, block=128)
        assert (c == 130).all()


@on_each_schedule
@pytest.mark.parametrize("example", [gemm_hopper, gemm_sm80])
def test_the_gemms_are_exact_under_every_schedule(example):
    a, b, c = (normal(shape, "f16") for shape in ((136, 384), (64, 384), (136, 64)))
    a[...], b[...] = a.round(), b.round()
    example.gemm(a, b, c)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float).T)
