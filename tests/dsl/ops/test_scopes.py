"""The scopes that waits, remote arrivals and proxy fences get from the rest of their kernel."""

import re

import numpy as np
import pytest

import cute_py as cute
from cute_py import pipeline, tile
from cute_py.atoms import Effects
from tests.devices import on_each_device, run

BLOCK_WAIT = "mbarrier.try_wait.parity.shared::cta.b64"
CLUSTER_WAIT = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64"
SHARED_WAIT = "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64"
SHARED_ACQUIRE = "fence.acquire.sync_restrict::shared::cluster.cluster"


def ints(count):
    return cute.Tensor((count,), "i32")


def opcodes(call, pattern):
    """Return the instructions of a call that start with `pattern`, in order."""
    ptx = cute.compile(call, arch="sm_90a").asm["ptx"]
    return re.findall(rf"\b(?:{pattern})[\w.:]*", ptx)


def proxy_fences(call):
    return {name.removeprefix("fence.proxy.async.") for name in opcodes(call, "fence.proxy")}


@cute.kernel
def signal_kernel(x, before):
    """The wait is traced before the arrival that decides its scope."""
    remote, local = (cute.make_mbarriers(1)[0] for _ in range(2))
    remote.init(1)
    local.init(1)
    cute.sync_cluster()
    if cute.cluster_rank() == 1:
        x[2] = x[3]  # brings the old x[0] into L1
        remote.wait(0)
        x[1] = x[0]
    else:
        x[0] = 7
        before()
        remote.arrive(rank=1)
    local.arrive()
    local.wait(0)
    cute.sync_cluster()


def cluster_fence():
    cute.memory_fence(scope="cluster")


def signal(before):
    return signal_kernel.launch(ints(4), before, grid=2, block=1, cluster=2)


@pytest.mark.parametrize(
    ("before", "wait"),
    [
        (lambda: None, SHARED_WAIT),
        (lambda: cute.memory_fence(scope="block"), SHARED_WAIT),
        (cluster_fence, CLUSTER_WAIT),
        (lambda: cute.inline_ptx("membar.gl;", effects=Effects(orders_memory=True)), CLUSTER_WAIT),
    ],
)
def test_a_wait_acquires_what_a_peer_may_release(nvrtc, before, wait):
    assert sorted(opcodes(signal(before), "mbarrier.try_wait")) == [wait, BLOCK_WAIT]
    assert (SHARED_ACQUIRE in opcodes(signal(before), "fence")) == (wait == SHARED_WAIT)


@on_each_device
def test_a_fence_and_a_remote_arrival_publish_global_memory(device):
    x = np.zeros(4, np.int32)
    run(device, signal_kernel.launch, x, cluster_fence, grid=2, block=1, cluster=2)
    assert x.tolist() == [7, 7, 0, 0]


def test_a_remote_arrival_releases_reads_of_a_peer_only_if_there_are_any(nvrtc):
    def read_peer():
        cute.peer_tensor(cute.make_smem_tensor(1, "i32"), 1)[0]

    assert opcodes(signal(lambda: None), r"fence.release|mbarrier.arrive\S*cluster") == [
        "fence.release.sync_restrict::shared::cta.cluster",
        "mbarrier.arrive.relaxed.cluster.shared::cluster.b64",
    ]
    assert opcodes(signal(read_peer), r"fence.release|mbarrier.arrive\S*cluster") == [
        "mbarrier.arrive.release.cluster.shared::cluster.b64"
    ]


def test_cluster_reduce_acquires_shared_memory_from_the_cluster(nvrtc):
    @cute.kernel
    def total(x):
        x[cute.block_idx().x] = cute.cluster_reduce(cute.thread_idx().x)

    call = total.launch(ints(2), grid=2, block=32, cluster=2)
    assert opcodes(call, "mbarrier.try_wait|fence.acquire.sync") == [SHARED_WAIT, SHARED_ACQUIRE]


@cute.kernel
def store_kernel(tma, y, fill, shared_only: cute.Constexpr):
    shared = cute.make_smem_tensor(32, cute.int32)
    cute.sync_cluster()
    fill(shared, y, cute.thread_idx().x)
    cute.fence_proxy_async(shared_only=shared_only)
    cute.sync_cluster()
    if cute.thread_idx().x == 0:
        cute.copy(tma, shared, cute.local_tile(tma.tensor, 32, cute.cluster_rank()))
        cute.tma_store_commit()
        cute.tma_store_wait()


@cute.jit
def store(x, y, fill, shared_only: cute.Constexpr):
    tma = cute.make_tma_copy(x, cute.Layout(32))
    store_kernel.launch(tma, y, fill, shared_only, grid=2, block=32, cluster=2)


def fill_own(shared, y, i):
    shared[i] = i


def fill_from_global(shared, y, i):
    shared[i] = y[i]


def fill_peer(shared, y, i):
    cute.peer_tensor(shared, 1 - cute.cluster_rank())[i] = y[i]


def fill_another_buffer_of_the_peer(shared, y, i):
    shared[i] = cute.cluster_reduce(i)
    cute.peer_tensor(cute.make_smem_tensor(32, "i32"), 1 - cute.cluster_rank())[i] = i


def fill_by_opaque_ptx(shared, y, i):
    shared[i] = cute.inline_ptx("brev.b32 $y, $x;", y=cute.int32, x=i)


@pytest.mark.parametrize(
    ("fill", "shared_only", "spaces"),
    [
        (fill_own, False, {"shared::cta"}),
        (fill_from_global, False, {"shared::cta", "global"}),
        (fill_from_global, True, {"shared::cta"}),
        (fill_peer, False, {"shared::cluster", "global"}),
        (fill_peer, True, {"shared::cluster"}),
        (fill_another_buffer_of_the_peer, False, {"shared::cta"}),
        (fill_by_opaque_ptx, False, {"shared::cta", "global"}),
    ],
)
def test_a_proxy_fence_covers_the_memory_that_both_proxies_use(nvrtc, fill, shared_only, spaces):
    assert proxy_fences(store(ints(64), ints(32), fill, shared_only)) == spaces


@on_each_device
def test_tma_stores_what_a_peer_wrote(device):
    x, y = np.zeros(64, np.int32), np.arange(32, dtype=np.int32)
    run(device, store, x, y, fill_peer, False)
    np.testing.assert_array_equal(x, np.tile(y, 2))


@cute.kernel
def double_kernel(store, c):
    writer = store.start(0)
    writer.write(store.partition(c, (0, 0, 0)).load() * 2, (0, 0, 0))
    writer.finish()


@cute.jit
def double(c):
    tiling = pipeline.Tiling(64, 16, warpgroups=(1, 1))
    mma = cute.make_tiled_mma(cute.atoms.warpgroup_mma(c.dtype, tiling.n))
    double_kernel.launch(pipeline.TmaStore.of(c, mma, tiling), c, grid=1, block=128)


@on_each_device
def test_an_epilogue_may_read_its_output(nvrtc, device):
    before = np.arange(64 * 16, dtype=np.float16).reshape(64, 16, 1)
    run(device, double, c := before.copy())
    np.testing.assert_array_equal(c, 2 * before)
    assert "fence.proxy.async.global" in cute.compile(double, c, arch="sm_90a").asm["ptx"]


def test_matmul_with_a_bias_fences_only_shared_memory(nvrtc):
    a, bias = cute.Tensor((256, 256), "f16"), cute.Tensor((256,), "f16")
    assert proxy_fences(cute.matmul(a, a, bias=bias)) == {"shared::cta"}


@pytest.mark.parametrize("writes", [False, True])
def test_a_tile_pipeline_avoids_tma_for_a_tensor_that_a_thread_writes(writes):
    @tile.kernel
    def add_tiles(x, y):
        if writes and cute.thread_idx().x == 0:
            x[0, 0] = 5
        cute.sync_threads()
        total = tile.zeros((16, 32))
        for _, part in tile.pipeline(tile.tiles(x, (16, 32), (0, None))):
            total = total + part
        tile.store(y, total)

    x, y = np.ones((16, 64), np.float32), np.zeros((16, 32), np.float32)
    choices = add_tiles.choices(x, y, block=128)
    assert any(choice.detail.startswith("TMA") for choice in choices) != writes
    add_tiles.launch(x, y, grid=1, block=128)
    assert y[0, :2].tolist() == [6 if writes else 2, 2]


@on_each_device
def test_an_invalidated_mbarrier_starts_again(device):
    @cute.kernel
    def lives(x):
        barrier, i = cute.make_mbarriers(1)[0], cute.thread_idx().x
        for life in cute.range(3):
            if i == 0:
                barrier.init(1)
            cute.sync_threads()
            if i == 32:
                x[life] = life + 1
                barrier.arrive()
            barrier.wait(0)
            if i == 0:
                x[3] += x[life]
            cute.sync_threads()
            if i == 0:
                barrier.invalidate()

    run(device, lives.launch, x := np.zeros(4, np.int32), grid=1, block=64)
    assert x.tolist() == [1, 2, 3, 6]


def test_a_pipeline_is_not_made_in_a_run_time_loop():
    @cute.kernel
    def each_tile(count):
        for _ in cute.range(count):
            cute.Pipeline(2)

    with pytest.raises(cute.TraceError, match="before the loop"):
        each_tile.launch(2, grid=1, block=128)
