"""A report names the remedy that fits, and the remedy works."""

import numpy as np
import pytest

import cute_py as cute
from tests.sim.schedules import on_each_schedule, refused


@cute.kernel
def histogram(x, bins, mistake: cute.Constexpr):
    thread = cute.thread_idx().x
    if thread < 16:
        bins[thread] = 0
    if mistake != "no barrier":
        cute.sync_threads()
    if mistake == "one line":
        bins[x[thread]] += 1
    elif mistake == "two lines":
        count = bins[x[thread]]
        bins[x[thread]] = count + 1
    elif mistake == "one lane a warp":
        if thread % 32 == 0:
            bins[0] += 1
    else:
        cute.atomic(bins, x[thread]).add(1)


@on_each_schedule
@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("", None),
        ("no barrier", "`sync_threads`"),
        ("one line", "`cute.atomic"),
        ("two lines", "`cute.atomic"),
        ("one lane a warp", "`cute.atomic"),
    ],
)
def test_a_histogram_needs_atomics_and_a_block_barrier(mistake, advice):
    x, bins = np.arange(64, dtype=np.int32) % 16, np.zeros(16, np.int32)
    with refused(advice):
        histogram.launch(x, bins, mistake, grid=1, block=64)
        assert (bins == 4).all()


@cute.kernel
def last_block(parts, done, total, release: cute.Constexpr, acquire: cute.Constexpr):
    parts[cute.block_idx().x] = 1
    if release:
        cute.memory_fence(scope=release)
    ticket = cute.atomic(done, 0).add(1)
    if acquire:
        cute.memory_fence(scope=acquire)
    if ticket == 2:
        total[0] = parts[0] + parts[1] + parts[2] + done[0]
        done[0] = 0


@pytest.mark.parametrize(
    ("release", "acquire", "words"),
    [
        ("gpu", "gpu", [None]),
        (None, "gpu", ["a release is missing", 'memory_fence(scope="gpu")']),
        ("block", "gpu", ['too narrow: scope="block"', "memory_fence"]),
        ("gpu", None, ["An acquire is missing", 'memory_fence(scope="gpu")']),
        ("gpu", "block", ["An acquire is missing", 'memory_fence(scope="gpu")']),
    ],
)
def test_each_missing_fence_has_its_own_report(release, acquire, words):
    parts, done, total = (np.zeros(n, np.int32) for n in (3, 1, 1))
    with refused(*words):
        last_block.launch(parts, done, total, release, acquire, grid=3, block=1)
        assert (total[0], done[0]) == (6, 0)


@cute.kernel
def reset(done, when: cute.Constexpr):
    if when == "last block":
        cute.atomic(done, 0).add(1)
        if cute.block_idx().x == 3:
            done[0] = 0
    elif cute.atomic(done, 0).add(1) == when:
        done[0] = 0


def test_only_the_holder_of_the_last_ticket_may_reset_the_counter():
    done = np.zeros(1, np.int32)
    reset.launch(done, 3, grid=4, block=1)
    assert done[0] == 0
    for when in (2, "last block"):
        with refused("`done[0]`", "atomic update"):
            reset.launch(np.zeros(1, np.int32), when, grid=4, block=1)


@cute.kernel
def ring_kernel(tma, layout, out, mistake: cute.Constexpr):
    tile = cute.make_smem_tensor(layout, "f32")
    tiles = cute.local_tile(tma.tensor, (8, 32), (None, 0))
    full, empty = cute.make_mbarriers(2)
    thread = cute.thread_idx().x
    if thread == 0:
        full.init(1)
        empty.init(1)
        cute.fence_mbarrier_init()
    cute.sync_threads()
    for k in range(3):
        if thread == 0:
            empty.wait(1 - k % 2)
            expected = {"no bytes": None, "half the bytes": 512}.get(mistake, 1024)
            full.arrive(expect_bytes=expected)
            cute.copy(tma, tiles[..., k], tile, barrier=full)
    for k in range(3):
        if thread >= 32:
            if mistake != "no wait":
                full.wait(0 if mistake == "one parity" else k % 2)
            if mistake not in ("no wait", "one parity"):  # or the race with the copy comes first
                out[thread - 32] += tile[0, thread - 32]
            cute.fence_proxy_async()
            if mistake != "no warp barrier":
                cute.sync_warp()
            if thread == 32 or mistake == "all arrive":
                empty.arrive()


@cute.jit
def ring(x, out, mistake: cute.Constexpr):
    layout = cute.make_smem_layout((8, 32), "f32")
    ring_kernel.launch(cute.make_tma_copy(x, layout), layout, out, mistake, grid=1, block=64)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("", [None]),
        ("no wait", ["empty.arrive()", "empty.init(1)", "follows no wait"]),
        ("one parity", ["waits again", "full.wait(0 if", "Flip the parity"]),
        ("all arrive", ["32 threads arrive here", "empty.arrive()", "empty.init(1)"]),
        ("no bytes", ["expect_bytes=..."]),
        ("half the bytes", ["deadlock", "512 bytes too many"]),
        ("no warp barrier", ["Lane 0 of warp 1", "`sync_warp`"]),
    ],
)
def test_a_broken_pipeline_is_traced_to_its_cause(mistake, words):
    out = np.zeros(32, np.float32)
    with refused(*words, kind=cute.SimulationError):
        ring(np.ones((24, 32), np.float32), out, mistake)
        assert (out == 3).all()


@cute.kernel
def read_peer(out, rank, limit):
    box = cute.make_smem_tensor(1, "i32")
    box[0] = 7
    cute.sync_cluster()
    peer = cute.peer_tensor(box, rank)
    if rank < limit:
        out[cute.block_idx().x] = peer[0]
    cute.sync_cluster()


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_bad_rank_is_called_a_rank_where_it_is_used(blocks):
    out = np.zeros(blocks, np.int32)
    for rank in (blocks - 1, blocks):
        read_peer.launch(out, rank, blocks, grid=blocks, block=1, cluster=blocks)
    assert (out == 7).all()
    for rank in (-1, blocks):
        with refused(f"no block of rank {rank}", "= peer[0]", kind=cute.OutOfBoundsError):
            read_peer.launch(out, rank, 9, grid=blocks, block=1, cluster=blocks)
