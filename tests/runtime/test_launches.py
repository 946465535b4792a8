"""Where calls run, and in what order, as a fake driver with two GPUs sees it."""

import contextlib
import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import cute_py as cute
from cute_py.tensor import Device, Strided, from_strided
from tests.devices import normal, on_each_device, run
from tests.runtime.fake_cupy import CUPY_STREAM, CupyArray
from tests.runtime.fake_driver import CONTEXTS, OK
from tests.tensor.producers import Producer


def import_afresh(name):
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def driver(nvrtc, fake_driver):
    return fake_driver


@pytest.fixture
def fresh():
    """New copies of the functions under test, since their plans hold on to a driver."""
    kernels, dispatch = map(import_afresh, ("tests.runtime.kernels", "cute_py.ops.gemm.dispatch"))
    return SimpleNamespace(**vars(kernels), matmul=dispatch.matmul)


def on_gpu(index):
    return from_strided(
        Strided(4096, cute.float16, (8, 8), (8, 1), Device("cuda", index), None, False)
    )


def waits(driver):
    """Return the pairs of a stream, and the stream that was made to wait for it."""
    recorded = {int(event): stream for event, stream in driver.arguments_of("cuEventRecord")}
    waiting = driver.arguments_of("cuStreamWaitEvent")
    return {(recorded[int(event)], stream) for stream, event, _ in waiting}


@pytest.fixture(params=["launch", "jit", "scratch", "matmul"])
def call(request, fresh):
    """Each way to run a kernel on two 8 × 8 matrices."""
    return {
        "launch": lambda x, y: fresh.double_kernel.launch(x, y, grid=1, block=64),
        "jit": fresh.double_into,
        "scratch": lambda x, y: fresh.quadrupled(x),
        "matmul": fresh.matmul,
    }[request.param]


def test_calls_run_on_the_tensors_gpu_from_any_thread_and_never_wait(driver, call):
    for index in (0, 1, 0):
        arrays = on_gpu(index), on_gpu(index)
        driver.foreground_calls.clear()
        driver.launches.clear()
        call(*arrays)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call, *arrays).result()
        assert {launch.context for launch in driver.launches} == {CONTEXTS[index]}
        assert not [
            name for name in driver.foreground_calls if "Synchronize" in name or "cpy" in name
        ]


@pytest.mark.parametrize(
    ("call", "name"), [("launch", "y"), ("jit", "y"), ("matmul", "b")], indirect=["call"]
)
def test_mixed_devices_are_refused_by_name(driver, call, name):
    x = on_gpu(0)
    call(x, on_gpu(0))
    driver.launches.clear()
    for other, place in ((on_gpu(1), "cuda:1"), (np.zeros((8, 8), np.float16), "cpu")):
        with pytest.raises(cute.LaunchError, match=f"`{name}` is on {place}, but .* cuda:0"):
            call(x, other)
    assert driver.launches == []


def test_a_chosen_stream_is_used(driver, fresh):
    x = on_gpu(0)
    for stream in (77, SimpleNamespace(cuda_stream=78), None):
        fresh.double_kernel.launch(x, x, grid=1, block=64, stream=stream)
    assert [launch.stream for launch in driver.launches] == [77, 78, 0]


@pytest.mark.parametrize("wrap", [lambda array: array, cute.from_dlpack], ids=["array", "tensor"])
def test_cupy_arrays_use_cupys_stream_and_memory(driver, fake_cupy, call, wrap):
    call(*(wrap(CupyArray((8, 8), np.float16)) for _ in range(2)))
    assert {(seen.context, seen.stream) for seen in driver.launches} == {(CONTEXTS[1], CUPY_STREAM)}
    assert not waits(driver) and not driver.arguments_of("cuMemAllocAsync")


def test_cupy_arrays_give_cupy_results_of_the_types_it_has(driver, fake_cupy, fresh):
    x = CupyArray((8, 8), np.float16)
    for result in (fresh.quadrupled(x), fresh.matmul(x, x), cute.empty((8, 8), like=x)):
        assert (type(result), result.shape, result.strides) == (CupyArray, (8, 8), (16, 2))
    narrow = cute.empty(8, cute.float8_e5m2, like=x)
    assert isinstance(narrow, cute.Tensor) and narrow.dtype is cute.float8_e5m2


def test_a_mixed_call_and_cupys_stream_wait_for_each_other(driver, fake_cupy, fresh):
    fresh.double_into(CupyArray((8, 8), np.float16), on_gpu(1))
    assert waits(driver) == {(CUPY_STREAM, 0), (0, CUPY_STREAM)} and driver.launches[0].stream == 0


def test_a_capture_does_not_wait_for_work_outside_it(driver, fake_cupy):
    driver.cuStreamIsCapturing = lambda stream: (OK, stream == 77)
    tensor = cute.from_dlpack(CupyArray((8, 8), np.float16))
    for stream in (77, 78):
        tensor.__dlpack__(stream=stream)
    assert waits(driver) == {(CUPY_STREAM, 78)}


def test_borrowed_memory_goes_back_only_after_the_kernel(driver, fresh):
    finished, returned = threading.Event(), threading.Event()

    class Lender(Producer):
        def delete(self, address):
            returned.set()

    driver.cuEventSynchronize = lambda event: finished.wait(60) and (OK,)
    lender = Lender((8,), device_type=2, device_index=1)
    try:
        fresh.doubled(lender.capsule)
        assert len(driver.launches) == 1 and not returned.is_set()
    finally:
        finished.set()
    assert returned.wait(60)


def reverse(x, elements: cute.Constexpr):
    shared, thread = cute.make_smem_tensor(elements, x.dtype), cute.thread_idx().x
    shared[elements - 1 - thread] = x[thread]
    cute.sync_threads()
    x[thread] = shared[elements - 32 + thread]


@on_each_device
def test_a_block_may_have_all_of_shared_memory(device):
    x = np.arange(32, dtype=np.int32)
    limit = cute.target_of(x if device == "cpu" else cute.to_device(x)).max_shared_bytes
    run(device, cute.kernel(reverse).launch, x, limit // 4, grid=1, block=32)
    assert x.tolist() == list(range(32))[::-1]


@pytest.mark.parametrize(
    "place", [lambda: np.zeros(64, np.float16), lambda: on_gpu(0)], ids=["simulator", "driver"]
)
@pytest.mark.parametrize(
    ("elements", "grid", "block", "message"),
    [
        (32, (1, 65536), 32, "65536.*65535"),
        (32, (1, 1, 65536), 32, "65536.*65535"),
        (32, 1, 1025, "1025.*1024"),
        (32, 1, (1, 1, 65), "65.*64"),
        (245760 // 2, 1, 32, "245760.*232448"),
    ],
)
def test_limits_are_refused_with_both_numbers(driver, place, elements, grid, block, message):
    with pytest.raises(cute.CuteError, match=message) as refusal:
        cute.kernel(reverse).launch(place(), elements, grid=grid, block=block)
    assert refusal.value.line.file == __file__ and driver.launches == []


@on_each_device
def test_copies_narrow_for_an_array_that_starts_off_a_boundary(device):
    @cute.kernel
    def kernel(x, y):
        cute.copy(cute.local_tile(x, 8, 0), cute.local_tile(y, 8, 0))

    x = normal(24, "f16")
    for start in (0, 1, 4):
        y = np.zeros(16, np.float16)
        run(device, kernel.launch, x[start : start + 16], y, grid=1, block=1)
        np.testing.assert_array_equal(y, np.pad(x[start : start + 8], (0, 8)))


@pytest.mark.parametrize(("version", "runs"), [((12, 9), True), ((13, 0), False)])
def test_nvrtc_may_be_newer_than_the_driver_by_a_minor_version(
    driver, nvrtc, monkeypatch, version, runs
):
    @cute.kernel
    def kernel(x):
        x[0] = 1

    driver.version = 12040
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: version)
    refusal = pytest.raises(cute.LaunchError, match=r"(?s)NVRTC 13\.0.*12\.4.*cute-py\[cu12\]")
    with contextlib.nullcontext() if runs else refusal:
        kernel.launch(on_gpu(0), grid=1, block=1)
    loaded = [image[:4] for (image,) in driver.arguments_of("cuModuleLoadData")]
    assert loaded == [b"\x7fELF"] * runs  # A cubin: the driver could not read the newer PTX.


def test_without_a_driver_everything_but_running_on_a_gpu_works(driver, fresh):
    def no_library(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    driver.cuInit = no_library
    x = np.ones((8, 8), np.float16)
    assert cute.matmul(x, x).tolist() == [[8] * 8] * 8
    stages = cute.compile(fresh.doubled, x).asm
    assert stages["cubin"].startswith(b"\x7fELF") and "#include" not in stages["cuda"]
    with pytest.raises(cute.LaunchError, match=r"(?s)NVIDIA driver.*simulator"):
        cute.to_device(x)
