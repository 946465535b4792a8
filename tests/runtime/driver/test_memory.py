import sys
from types import SimpleNamespace

import numpy as np
import pytest

import cute_py as cute
from cute_py.errors import LaunchError
from cute_py.runtime.arrays import allocate
from cute_py.runtime.stream_order import as_stream, current_stream
from cute_py.tensor import ALL_DTYPES, CPU, Device, as_strided, bfloat16, float32
from cute_py.tensor.dlpack import describe, export

GPU = Device("cuda", 1)
LAYOUTS = [((3, 5), (1, 8)), ((), ()), ((0, 3), (3, 1)), ((4, 2), (0, 1))]


@pytest.fixture
def torch_on_a_gpu(monkeypatch):
    """A torch whose current stream on GPU i is 100 + i."""
    torch = SimpleNamespace(
        Tensor=type("Tensor", (), {}),
        cuda=SimpleNamespace(is_initialized=lambda: True),
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda index: 100 + index),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch


def test_without_a_framework_the_stream_is_the_default(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert current_stream(GPU, []) == 0


def test_torch_sets_the_stream_once_it_uses_cuda(torch_on_a_gpu):
    assert (current_stream(GPU, []), current_stream(CPU, [])) == (101, 0)
    torch_on_a_gpu.cuda.is_initialized = lambda: False
    assert current_stream(GPU, []) == 0


def test_streams_in_every_spelling():
    spellings = [
        7,
        SimpleNamespace(cuda_stream=7),
        SimpleNamespace(ptr=7, wait_event=print),
        SimpleNamespace(__cuda_stream__=lambda: (0, 7)),
        SimpleNamespace(__cuda_stream__=(0, 7)),
    ]
    assert list(map(as_stream, spellings)) == [7] * 5


def test_a_stream_of_torchs_generic_class(torch, monkeypatch):
    class WithoutHandle(torch.Stream):  # as in torch 2.7
        native_handle = None

    class WithHandle(torch.Stream):
        native_handle = 7

    def cuda_stream(*, stream_id, device_index, device_type):
        return SimpleNamespace(cuda_stream=100 * stream_id + device_index)

    monkeypatch.setattr(torch.cuda, "Stream", cuda_stream)
    identity = {"stream_id": 3, "device_index": 1, "device_type": 1}
    assert [as_stream(kind(**identity)) for kind in (WithHandle, WithoutHandle)] == [7, 301]
    with pytest.raises(LaunchError, match="not a CUDA stream"):
        as_stream(torch.Stream(device="cpu"))


@pytest.mark.parametrize("value", ["default", -1, 1.0, True, None, SimpleNamespace(ptr=7)])
def test_what_is_no_stream(value):
    with pytest.raises(LaunchError, match="not a CUDA stream"):
        as_stream(value)


@pytest.mark.parametrize(("shape", "strides"), [*LAYOUTS, ((4, 3), (-3, 1))])
def test_allocation_through_numpy(shape, strides):
    result = allocate(shape, strides, bfloat16, CPU, None)
    seen = describe(result.owner)
    assert (seen.shape, seen.strides, seen.dtype) == (shape, strides, bfloat16)
    assert seen.pointer == result.pointer and result.pointer % 256 == 0
    result.numpy()[...] = 3
    assert (result.owner == 3).all()


@pytest.mark.parametrize(("shape", "strides"), LAYOUTS)
def test_allocation_through_torch(shape, strides):
    torch = pytest.importorskip("torch")
    for dtype in ALL_DTYPES:
        result = allocate(shape, strides, dtype, CPU, torch.zeros(1))
        assert (result.owner.shape, result.owner.stride()) == (shape, strides)
        assert result.pointer == result.owner.data_ptr() and result.dtype is dtype
        assert describe(result.owner).dtype.numpy == dtype.numpy


def test_a_negative_extent_is_refused():
    with pytest.raises(LaunchError, match=r"shape \(-1,\)"):
        allocate((-1,), (1,), float32, CPU, None)


def test_gpu_memory_lives_in_stream_order(fake_driver, torch_on_a_gpu):
    result = allocate((4,), (-2,), float32, GPU, None)
    (base,) = fake_driver.allocations
    assert fake_driver.arguments_of("cuMemAllocAsync") == [(28, 101)]
    assert result.pointer == base + 24
    del result
    assert fake_driver.arguments_of("cuMemFreeAsync") == [(base, 101)]
    assert fake_driver.stack == [0]


def test_without_memory_pools_memory_is_freed_after_its_streams_work(fake_driver, torch_on_a_gpu):
    fake_driver.attributes["MEMORY_POOLS_SUPPORTED"] = 0
    on_gpu = cute.to_device(np.arange(4.0), 1)
    assert cute.to_host(on_gpu).numpy().tolist() == [0, 1, 2, 3]
    (pointer,) = fake_driver.allocations
    fake_driver.calls.clear()
    del on_gpu
    calls = [call for call in fake_driver.calls if "Capt" not in call[0]]
    assert calls == [("cuStreamSynchronize", 101), ("cuMemFree", pointer)]


def test_running_out_of_gpu_memory(fake_driver):
    fake_driver.fail("cuMemAllocAsync", "CUDA_ERROR_OUT_OF_MEMORY")
    with pytest.raises(LaunchError, match=r"allocate 16 bytes on cuda:1.*OUT_OF_MEMORY"):
        allocate((4,), (1,), float32, GPU, None)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(60.0).reshape(6, 10)[::-2, 1::3].T,
        np.broadcast_to(np.arange(3), (2, 3)),
        np.array(5, np.int8),
        np.zeros((0, 3)),
    ],
)
def test_round_trip_through_both_gpus(fake_driver, array):
    on_gpu = cute.to_device(cute.to_device(array, 0), 1)
    allocated = len(fake_driver.arguments_of("cuMemAllocAsync"))
    assert on_gpu.device == cute.to_device(on_gpu, 1).device == GPU
    assert len(fake_driver.arguments_of("cuMemAllocAsync")) == allocated
    back = cute.to_host(on_gpu)
    assert back.layout == on_gpu.layout == cute.from_dlpack(array).layout
    assert back.numpy().flags.writeable
    np.testing.assert_array_equal(back.numpy(), array, strict=True)


def test_a_consumer_on_another_stream_waits_for_ours(fake_driver, torch_on_a_gpu):
    strided = allocate((4,), (1,), float32, GPU, None)
    for stream in (101, -1):
        export(strided, stream=stream)
    assert fake_driver.arguments_of("cuEventRecord") == []
    for stream in (55, None):
        export(strided, stream=stream)
    assert [stream for _, stream in fake_driver.arguments_of("cuEventRecord")] == [101, 101]
    assert [stream for stream, *_ in fake_driver.arguments_of("cuStreamWaitEvent")] == [55, 1]


def test_a_consumer_may_ask_for_a_copy_here_or_on_the_host(fake_driver):
    array = np.arange(12.0).reshape(3, 4)[::-1].T
    on_gpu = cute.to_device(array, 1)
    copied = cute.from_dlpack(on_gpu.__dlpack__(copy=True))
    assert copied.device == GPU and as_strided(copied).pointer != as_strided(on_gpu).pointer
    for result in (cute.to_host(copied), cute.from_dlpack(on_gpu.__dlpack__(dl_device=(1, 0)))):
        np.testing.assert_array_equal(result.numpy(), array, strict=True)
