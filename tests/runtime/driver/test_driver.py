"""The driver layer against a fake driver. `test_driver_gpu.py` tries the real one."""

import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cute_py as cute
from cute_py.emit.toolchain import nvrtc
from cute_py.errors import LaunchError
from cute_py.runtime import driver
from cute_py.tensor import as_dtype, bfloat16, float16, int8
from tests.runtime.fake_driver import CONTEXTS, OK, cuda, installed
from tests.runtime.kernels import double_kernel

BLOCK = (128, 1, 1)


def load(index=0, shared_bytes=0):
    return driver.gpu(index).load(b"cubin", "scale", shared_bytes)


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_missing_bindings():
    with installed(None):
        assert driver.gpu_count() == 0
        with pytest.raises(LaunchError, match=r"(?s)cuda-python.*pip install"):
            driver.gpu(0)


def test_missing_driver(fake_driver):
    def no_library(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    fake_driver.cuInit = no_library
    assert driver.gpu_count() == 0
    with pytest.raises(LaunchError, match="NVIDIA driver"):
        driver.gpu(0)


def test_driver_without_a_gpu(fake_driver):
    fake_driver.fail("cuInit", "CUDA_ERROR_NO_DEVICE")
    assert driver.gpu_count() == 0
    with pytest.raises(LaunchError, match="CUDA_VISIBLE_DEVICES"):
        driver.gpu(0)


def test_properties(fake_driver):
    gpu = driver.gpu(1)
    assert driver.gpu_count() == 2 and gpu is driver.gpu(1)
    assert (gpu.name, gpu.arch) == ("Fake H100", "sm_90a")
    assert (gpu.sm_count, gpu.max_shared_bytes, gpu.l2_bytes) == (132, 232448, 50 * 2**20)
    for index in (2, -1):
        with pytest.raises(LaunchError, match=f"no GPU {index}"):
            driver.gpu(index)


def test_launch_passes_everything_to_the_driver(fake_driver):
    formats = ["?", "Q", "H", "128s", "i", "d", "f"]
    values = [True, 2**63, 7, bytes(range(128)), -5, 0.1, 1.5]
    fake_driver.parameter_sizes = [struct.calcsize(code) for code in formats]
    launch = load(shared_bytes=100_000).launcher(formats, (32, 4, 2), (2, 1, 1), True)
    before = len(fake_driver.calls)
    launch(6, 5, 4, 0xABC, *values)

    assert [call[0] for call in fake_driver.calls[before:]] == ["cuLaunchKernelEx"]
    (seen,) = fake_driver.launches
    assert (seen.grid, seen.block, seen.stream) == ((6, 5, 4), (32, 4, 2), 0xABC)
    assert seen.attributes == {"cluster": (2, 1, 1), "overlap": 1}
    assert seen.values == list(map(struct.pack, formats, values))
    assert seen.addresses[3] % 64 == 0 and seen.addresses[5] % 8 == 0
    ((_, attribute, size),) = fake_driver.arguments_of("cuFuncSetAttribute")
    assert "MAX_DYNAMIC_SHARED" in attribute.name and size == seen.shared_bytes == 100_000


def test_an_empty_grid_does_nothing(fake_driver):
    load().launcher([], BLOCK, None, False)(4, 0, 1, 0)
    assert fake_driver.launches == []


@pytest.mark.parametrize(
    ("index", "before", "after"),
    [
        (1, CONTEXTS[0], CONTEXTS[0]),
        (0, CONTEXTS[1], CONTEXTS[1]),
        (0, 0x999, 0x999),
        (1, 0, 0),
        (0, 0, CONTEXTS[0]),
    ],
)
def test_another_thread_keeps_its_device(fake_driver, index, before, after):
    launch = load(index).launcher([], BLOCK, None, False)

    def work():
        fake_driver.cuCtxSetCurrent(before)
        launch(1, 1, 1, 0)
        driver.gpu(index).synchronize()
        return fake_driver.stack

    assert in_new_thread(work) == [after]
    assert fake_driver.launches[0].context == CONTEXTS[index]


def test_threads_do_not_share_parameters(fake_driver):
    fake_driver.parameter_sizes = [4]
    launch = load().launcher(["i"], BLOCK, None, False)
    launch(1, 1, 1, 0, 1)
    in_new_thread(lambda: launch(1, 1, 1, 0, 2))
    launch(1, 1, 1, 0, 3)
    first, other, again = (seen.addresses for seen in fake_driver.launches)
    assert first == again != other


def test_a_failure_names_the_kernel_and_restores_the_context(fake_driver):
    fake_driver.fail("cuLaunchKernelEx", "CUDA_ERROR_ILLEGAL_ADDRESS")
    fake_driver.cuCtxSetCurrent(CONTEXTS[0])
    with pytest.raises(LaunchError, match=r"(?s)test_driver.py.*`scale`.*ILLEGAL_ADDRESS.*simul"):
        load(1).launcher([], BLOCK, None, False)(1, 1, 1, 0)
    assert fake_driver.stack == [CONTEXTS[0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 1, 1, 0, 2**31, 0.0), "2147483648 does not fit parameter 0 .* int32"),
        ((2, 1, 1, 0, 1.5, 0.0), "1.5 does not fit parameter 0"),
        ((2, 1, 1, 0, 0, 1e300), "parameter 1 .* float32"),
        ((2, 1, 1, None, 0, 0.0), "None is not the handle of a CUDA stream"),
        ((2, 65536, 1, 0, 0, 0.0), "y extent is 65536.* 65535"),
        ((-2, 1, 1, 0, 0, 0.0), "x extent is -2"),
        ((2.0, 1, 1, 0, 0, 0.0), "x extent is 2.0"),
        ((3, 1, 1, 0, 0, 0.0), "(?s)INVALID_CLUSTER_SIZE.*smaller cluster"),
    ],
)
def test_bad_launches(fake_driver, arguments, message):
    with pytest.raises(LaunchError, match=message):
        load().launcher(["i", "f"], BLOCK, (2, 1, 1), False)(*arguments)
    assert fake_driver.launches == []


def test_limits_of_a_block(fake_driver):
    with pytest.raises(LaunchError, match=r"245760.*232448"):
        load(shared_bytes=245760)
    with pytest.raises(LaunchError, match=r"1025.*1024"):
        double_kernel.launch(*[cute.to_device(np.zeros(8))] * 2, grid=1, block=1025)


@pytest.mark.parametrize(("version", "attributes"), [(12020, {}), (12030, {"overlap": 1})])
def test_launches_overlap_only_where_a_graph_can_hold_that(
    fake_driver, monkeypatch, version, attributes
):
    monkeypatch.setattr(nvrtc, "is_available", lambda: False)
    fake_driver.version = version
    load().launcher([], BLOCK, None, pdl=True)(1, 1, 1, 0)
    assert fake_driver.launches[0].attributes == attributes


def test_a_module_is_loaded_once(fake_driver):
    assert load() is load() and len(fake_driver.arguments_of("cuModuleLoadData")) == 1


@pytest.mark.parametrize("code", [700, 702, 710, 714, 715, 716, 717, 718, 719, 721])
def test_every_fault_of_a_kernel_says_that_the_gpu_is_lost(fake_driver, code):
    fake_driver.fail("cuCtxSynchronize", cuda.CUresult(code).name)
    with pytest.raises(LaunchError, match=r"cannot use the GPU again.*simulator"):
        driver.gpu(0).synchronize()


@pytest.mark.parametrize(
    ("code", "advice"), [(34, "LD_LIBRARY_PATH"), (803, "Reboot"), (804, "cuda-compat")]
)
def test_a_driver_that_cannot_start_says_why(fake_driver, code, advice):
    fake_driver.fail("cuInit", cuda.CUresult(code).name)
    assert driver.gpu_count() == 0
    with pytest.raises(LaunchError, match=advice):
        driver.gpu(0)


def test_a_launch_in_a_forked_process_says_to_spawn(fake_driver):
    launch = load().launcher([], BLOCK, None, False)
    launch(1, 1, 1, 0)
    fake_driver.stack[-1] = 0
    fake_driver.fail("cuCtxGetCurrent", "CUDA_ERROR_NOT_INITIALIZED")
    with pytest.raises(LaunchError, match=r"fork.*spawn"):
        launch(1, 1, 1, 0)


def test_a_status_that_the_bindings_do_not_know(fake_driver):
    fake_driver.cuCtxSynchronize = lambda: (cuda.CUresult(12345),)
    with pytest.raises(LaunchError, match=r"(?s)finish the work.*12345.*Update cuda-python"):
        driver.gpu(0).synchronize()


def test_an_action_waits_for_the_stream_and_the_host_does_not(fake_driver):
    finished, acted = threading.Event(), threading.Event()
    fake_driver.cuEventSynchronize = lambda event: (finished.wait(20), (OK,))[1]
    driver.gpu(1).waiter.when_done(77, acted.set)
    assert not acted.wait(0.02)
    finished.set()
    assert acted.wait(20)
    assert [stream for _, stream in fake_driver.arguments_of("cuEventRecord")] == [77]
    assert len(fake_driver.arguments_of("cuEventDestroy")) == 1


@pytest.mark.parametrize(
    ("stream", "is_blocking", "is_held"), [(77, False, True), (0, True, True), (0, False, False)]
)
def test_an_action_neither_spoils_a_capture_nor_comes_early(
    fake_driver, stream, is_blocking, is_held
):
    def recorded():
        return [stream for _, stream in fake_driver.arguments_of("cuEventRecord")]

    first, second = threading.Event(), threading.Event()
    fake_driver.captured[77] = is_blocking
    driver.gpu(0).waiter.when_done(stream, first.set)
    assert recorded() == ([] if is_held else [stream])
    assert not (is_held and first.is_set())
    fake_driver.captured.clear()
    driver.gpu(0).waiter.when_done(55, second.set)
    assert second.wait(20) and first.is_set() and recorded() == [stream, 55]


def test_after_a_fault_an_action_has_nothing_to_wait_for(fake_driver):
    fake_driver.fail("cuEventRecord", "CUDA_ERROR_ILLEGAL_ADDRESS")
    acted = []
    driver.gpu(0).waiter.when_done(0, lambda: acted.append(1))
    assert acted == [1]


def test_only_a_newer_major_version_of_nvrtc_is_refused(fake_driver, monkeypatch):
    fake_driver.version = 12040
    monkeypatch.setattr(nvrtc, "is_available", lambda: True)
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (13, 0))
    with pytest.raises(LaunchError, match=r"(?s)NVRTC 13\.0.*CUDA 12\.4.*uninstall.*\[cu12\]"):
        load()
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (12, 9))
    assert load().name == "scale"


def test_timing(fake_driver):
    calls = []
    assert driver.time_on_gpu(driver.gpu(0), lambda: calls.append(1), 4) == 0.002
    assert len(calls) == 4 and len(fake_driver.arguments_of("cuEventDestroy")) == 2


def test_tensor_map_arguments(fake_driver):
    driver.encode_tensor_map(driver.gpu(1), bfloat16, 4096, (100, 7), [208], (64, 8), 128)
    (arguments,) = fake_driver.arguments_of("cuTensorMapEncodeTiled")
    kind, rank, pointer, *arrays, _, swizzle, promotion, fill = arguments
    assert (int(rank), pointer) == (2, 4096)
    assert [list(map(int, array)) for array in arrays] == [[100, 7], [208], [64, 8], [1, 1]]
    endings = [option.name.rpartition("_")[2] for option in (kind, swizzle, promotion, fill)]
    assert endings == ["BFLOAT16", "128B", "128B", "NONE"]


@pytest.mark.parametrize(
    ("dtype", "encoded"),
    [
        *((x, x.upper()) for x in ("int32", "int64", "uint8", "uint16", "uint32", "uint64")),
        *((x, x.upper()) for x in ("float16", "bfloat16", "float32", "float64")),
        ("tfloat32", "FLOAT32"),  # which neither rounds nor flushes
        ("int16", "UINT16"),
        *((x, "UINT8") for x in ("int8", "bool", "float8_e4m3", "float8_e5m2")),
    ],
)
def test_a_tensor_map_has_the_type_that_a_reduction_computes_in(fake_driver, dtype, encoded):
    driver.encode_tensor_map(driver.gpu(0), as_dtype(dtype), 4096, (64,), (), (16,), 0)
    ((kind, *_),) = fake_driver.arguments_of("cuTensorMapEncodeTiled")
    assert kind.name == f"CU_TENSOR_MAP_DATA_TYPE_{encoded}"


def test_tensor_map_ignores_the_stride_of_a_single_row(fake_driver):
    driver.encode_tensor_map(driver.gpu(0), float16, 4096, (10, 1), (198,), (8, 1), 0)
    (stride,) = fake_driver.arguments_of("cuTensorMapEncodeTiled")[0][4]
    assert int(stride) == 32


@pytest.mark.parametrize(
    ("version", "rows", "cleared"), [(13010, 127, True), (13010, 128, False), (13020, 127, False)]
)
def test_tensor_map_of_a_small_tensor(fake_driver, version, rows, cleared):
    fake_driver.version = version
    data = driver.encode_tensor_map(driver.gpu(0), int8, 4096, (1024, rows), (1024,), (16, 1), 0)
    words = struct.unpack("16Q", data)
    assert words == (2**64 - 1, 2**64 - 1 - cleared * 2**21, *[2**64 - 1] * 14)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4096, (10, 4), (20,), (8, 4), 0), "one of 20 bytes"),
        ((4096, (16, 4), (-32,), (8, 4), 0), "one of -32 bytes"),
        ((4096, (16, 2**31 + 1), (32,), (8, 4), 0), "extents up to"),
        ((4096, (16, 4), (2**40,), (8, 4), 0), f"one of {2**40} bytes"),
    ],
)
def test_tensor_map_rules(fake_driver, arguments, message):
    with pytest.raises(LaunchError, match=message):
        driver.encode_tensor_map(driver.gpu(0), float16, *arguments)


ROWS = cute.Tensor((512, 512), float16)


@pytest.mark.parametrize(
    ("tensor", "tile", "message"),
    [
        (ROWS[:, 1:], cute.Layout((4, 8), (8, 1)), "2-byte aligned"),
        (cute.Tensor((16,) * 6, float16), cute.Layout(8), "1 to 5 modes"),
        (ROWS, cute.Layout((4, 4), (4, 1)), "8 bytes.*multiple of 16"),
        (ROWS, cute.composition(cute.Swizzle(3, 3, 3), cute.Layout((8, 128), (128, 1))), "256 b"),
        (ROWS, cute.composition(cute.Swizzle(2, 2, 2), cute.Layout((8, 8), (8, 1))), "swizzles"),
    ],
)
def test_what_the_driver_could_not_encode_is_refused_while_tracing(tensor, tile, message):
    with pytest.raises(cute.CuteError, match=message):
        cute.make_tma_copy(tensor, tile)


def test_no_side_of_a_box_is_too_long_for_the_driver():
    copy = cute.make_tma_copy(ROWS, cute.Layout((512, 8), (8, 1)))
    assert max(copy.map.format.box) <= 256
