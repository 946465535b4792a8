"""The driver layer, allocation and DLPack on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cute_py as cute
from cute_py.errors import LaunchError
from cute_py.hardware import has_feature
from cute_py.runtime import arrays, driver, stream_order
from cute_py.tensor import Device, as_strided, float32, float64, from_strided, int32
from cute_py.tensor.dlpack import describe, export

pytestmark = pytest.mark.gpu

GPU = Device("cuda", 0)
ONE = (1, 1, 1)
SOURCE = r"""
extern "C" __global__ void add(float* x, int n, float amount) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] += amount;
}

extern "C" __global__ void echo(bool a, double* out, unsigned short b, long long c, float d) {
    extern __shared__ volatile double shared[];
    shared[8000] = d;
    out[0] = a; out[1] = b; out[2] = c; out[3] = shared[8000];
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void ranks(int* out) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.x]));
}

struct alignas(64) Map { unsigned long long words[16]; };

extern "C" __global__ void fetch(float* out, const __grid_constant__ Map map) {
    __shared__ __align__(1024) float tile[8 * 32];
    __shared__ unsigned long long barrier;
    unsigned to = __cvta_generic_to_shared(tile), flag = __cvta_generic_to_shared(&barrier);
    asm volatile(
        "{ .reg .pred done;\n"
        "mbarrier.init.shared::cta.b64 [%1], 1;\n"
        "fence.proxy.async;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 1024;\n"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%2, {0, 0}], [%1];\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;\n"
        "@!done bra again; }" :: "r"(to), "r"(flag), "l"(&map) : "memory");
    for (int i = 0; i < 8 * 32; ++i) out[i] = tile[i];
}
#endif
"""


@pytest.fixture
def load(nvrtc):
    gpu = driver.gpu(0)
    cubin = nvrtc.compile_cuda(SOURCE, gpu.arch).cubin
    return lambda name, shared_bytes=0: gpu.load(cubin, name, shared_bytes)


@pytest.fixture
def hopper():
    if not has_feature(driver.gpu(0).arch, "tma"):
        pytest.skip("needs sm_90 or later")


def upload(array):
    return as_strided(cute.to_device(array))


def download(strided):
    return cute.to_host(from_strided(strided)).numpy()


def test_properties():
    gpu = driver.gpu(0)
    assert gpu.name.isprintable() and gpu.arch.startswith("sm_")
    assert gpu.sm_count > 0 and gpu.l2_bytes > 0 and gpu.max_shared_bytes >= 48 * 1024


def test_copies_keep_strides():
    array = np.arange(60.0).reshape(6, 10)[::-2, 1::3]
    np.testing.assert_array_equal(download(upload(array)), array)


def test_parameters_and_much_shared_memory(load):
    out = arrays.allocate((4,), (1,), float64, GPU, None)
    launch = load("echo", 8001 * 8).launcher(["?", "Q", "H", "q", "f"], ONE, None, False)
    launch(1, 1, 1, 0, True, out.pointer, 65535, -(2**40), 1.5)
    assert download(out).tolist() == [1, 65535, -(2**40), 1.5]


def test_launches_from_new_threads(load):
    launch = load("add").launcher(["Q", "i", "f"], (128, 1, 1), None, False)
    targets = [upload(np.zeros(300, np.float32)) for _ in range(4)]

    def work(index):
        for _ in range(100):
            launch(3, 1, 1, 0, targets[index].pointer, 300, index)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [set(download(array)) for array in targets] == [{0}, {100}, {200}, {300}]


def test_refusals_leave_the_gpu_usable(load):
    with pytest.raises(LaunchError, match="find the kernel `absent`"):
        load("absent")
    with pytest.raises(LaunchError, match=r"65536.*65535"):
        load("add").launcher(["Q", "i", "f"], ONE, None, False)(1, 65536, 1, 0, 0, 0, 0.0)
    with pytest.raises(LaunchError, match="could not allocate"):
        arrays.allocate((2**40,), (1,), float32, GPU, None)
    driver.gpu(0).synchronize()


def test_timing_runs_every_repeat(load):
    x, launch = (
        upload(np.zeros(1, np.float32)),
        load("add").launcher(["Q", "i", "f"], ONE, None, False),
    )
    assert driver.time_on_gpu(driver.gpu(0), lambda: launch(1, 1, 1, 0, x.pointer, 1, 1), 5) > 0
    assert download(x).tolist() == [5]


def test_clusters_and_overlap(load, hopper):
    function, out = load("ranks"), arrays.allocate((8,), (1,), int32, GPU, None)
    function.launcher(["Q"], ONE, (4, 1, 1), pdl=True)(8, 1, 1, 0, out.pointer)
    assert download(out).tolist() == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("swizzle_bytes", [0, 128])
def test_tensor_map(load, hopper, swizzle_bytes):
    array = np.arange(1, 121, dtype=np.float32).reshape(5, 24)
    source, out = upload(array), arrays.allocate((256,), (1,), float32, GPU, None)
    arguments = driver.gpu(0), float32, source.pointer, (20, 5), (96,), (32, 8), swizzle_bytes
    with ThreadPoolExecutor(1) as pool:
        tensor_map = pool.submit(driver.encode_tensor_map, *arguments).result()
    load("fetch").launcher(["Q", "128s"], ONE, None, False)(1, 1, 1, 0, out.pointer, tensor_map)
    index = np.arange(256)
    if swizzle_bytes:
        index ^= index // 32 << 2
    expected = np.pad(array[:, :20], ((0, 3), (0, 12)))
    np.testing.assert_array_equal(download(out)[index].reshape(8, 32), expected)


def test_tensor_map_of_rank_one(hopper):
    x = arrays.allocate((100,), (1,), float32, GPU, None)
    assert any(driver.encode_tensor_map(driver.gpu(0), float32, x.pointer, (100,), (), (32,), 0))


def test_torch_streams_and_graph_capture(load, torch):
    x, side = torch.zeros(100, device="cuda"), torch.cuda.Stream()
    launch, strided = load("add").launcher(["Q", "i", "f"], (128, 1, 1), None, False), describe(x)
    assert strided.device == GPU
    with torch.cuda.stream(side):
        assert (
            stream_order.current_stream(GPU, [x])
            == stream_order.as_stream(side)
            == side.cuda_stream
        )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for amount in (1, 10):
            launch(1, 1, 1, stream_order.current_stream(GPU, [x]), strided.pointer, 100, amount)
    assert x.tolist() == [0] * 100
    graph.replay()
    graph.replay()
    assert x.tolist() == [22] * 100


def test_allocation_through_torch(torch):
    owner = arrays.allocate((3, 5), (1, 8), float32, GPU, torch.zeros(1, device="cuda")).owner
    assert (owner.shape, owner.stride(), str(owner.device)) == ((3, 5), (1, 8), "cuda:0")


def test_exchange_with_torch_on_a_side_stream(torch):
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    imported = arrays.borrow(x.__dlpack__())
    assert (imported.device, imported.pointer) == (GPU, x.data_ptr())
    torch.cuda._sleep(20_000_000)  # Without the handshake, the side stream would read zeros.
    x += 1
    capsule = export(imported, stream=side.cuda_stream)
    with torch.cuda.stream(side):
        assert torch.from_dlpack(capsule).tolist() == [1] * 4
