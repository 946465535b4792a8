"""Several streams on a real GPU, where a slow kernel makes a missing wait show as wrong values.

Each case runs twice, with different values. The first run compiles and loads kernels, which would
outlast the slow one.
"""

import gc
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cute_py as cute
from cute_py.runtime import driver
from cute_py.runtime.driver.api import bindings, call
from tests.runtime.kernels import double_both, double_into, double_kernel, doubled, quadrupled_on
from tests.tensor.producers import Foreign

pytestmark = pytest.mark.gpu

VALUES = (3.0, 5.0)
SHAPE = (8, 8)
SLOW_NANOSECONDS = 50_000_000
SPIN = """
    .reg .u64 start, now; .reg .pred waiting;
    mov.u64 start, %globaltimer;
    again: mov.u64 now, %globaltimer;
    sub.u64 now, now, start;
    setp.lt.u64 waiting, now, $nanoseconds;
    @waiting bra again;
"""


@cute.kernel
def slow_kernel(x, y, factor, term):
    cute.inline_ptx(SPIN, nanoseconds=SLOW_NANOSECONDS)
    y[cute.thread_idx().x] = x[cute.thread_idx().x] * factor + term


def slowly_fill(x, value):
    slow_kernel.launch(x, x, 0.0, value, grid=1, block=64)


@cute.jit
def slowly_quadrupled(x, first, second):
    scratch, y = (cute.empty(x.shape, like=x) for _ in range(2))
    slow_kernel.launch(x, scratch, 2.0, 0.0, grid=1, block=64, stream=first)
    slow_kernel.launch(scratch, y, 2.0, 0.0, grid=1, block=64, stream=second)
    return y


@cute.jit
def slowly_quadruple_into(x, y, stream):
    scratch = cute.empty(x.shape, like=x)
    double_kernel.launch(x, scratch, grid=1, block=64, stream=stream)
    slow_kernel.launch(scratch, y, 2.0, 0.0, grid=1, block=64, stream=stream)


def download(array):
    return cute.to_host(array).numpy()


def eventually(holds):
    deadline = time.monotonic() + 10
    while not holds() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    return holds()


@pytest.fixture(params=["torch", "cupy", "own", "foreign"])
def full(request, torch):
    """A function that makes an array of one library, filled with a value."""
    if request.param == "cupy":
        cupy = request.getfixturevalue("cupy")
        with cupy.cuda.Stream(non_blocking=True) as stream:
            yield lambda value: cupy.full(SHAPE, value, np.float32)
            stream.synchronize()
        return
    with torch.cuda.stream(torch.cuda.Stream()):
        yield {
            "torch": lambda value: torch.full(SHAPE, value, device="cuda"),
            "own": lambda value: cute.to_device(np.full(SHAPE, value, np.float32)),
            "foreign": lambda x: cute.from_dlpack(Foreign(torch.full(SHAPE, x, device="cuda"))),
        }[request.param]


@pytest.fixture
def sides(torch):
    return torch.cuda.Stream(), torch.cuda.Stream()


def test_a_chosen_stream_waits_for_a_slow_producer(full, sides):
    x, y = full(0.0), full(0.0)
    for value in VALUES:
        slowly_fill(x, value)
        double_kernel.launch(x, y, grid=1, block=64, stream=sides[0])
        sides[0].synchronize()
        assert_array_equal(download(y), 2 * value)


@pytest.mark.parametrize("chosen", [(0, 0), (0, 1), (0, None), (None, 1)])
def test_results_and_scratch_of_slow_kernels_on_chosen_streams(full, sides, chosen):
    streams = [None if index is None else sides[index] for index in chosen]
    for value in VALUES:
        x = full(value)
        assert_array_equal(download(doubled(slowly_quadrupled(x, *streams))), 8 * value)


def test_inputs_and_scratch_are_not_reused_under_a_slow_kernel(full, sides):
    y, other = full(0.0), full(-1.0)
    for value in VALUES:
        slowly_quadruple_into(full(value), y, sides[0])
        result = slowly_quadrupled(full(value), sides[1], sides[1])
        bystanders = [doubled(other) for _ in range(8)]
        sides[0].synchronize()
        sides[1].synchronize()
        assert_array_equal([download(y), download(result)], 4 * value)
        assert_array_equal(list(map(download, bystanders)), -2)


def test_memory_is_not_written_before_its_last_user_is_done(full, sides):
    y, other = full(0.0), full(-1.0)
    for value in VALUES:
        slow_kernel.launch(full(value), y, 1.0, 0.0, grid=1, block=64)
        result = quadrupled_on(other, sides[0], sides[0])  # It gets the input that was dropped.
        assert_array_equal(download(y), value)
        assert_array_equal(download(result), -4)


def test_independent_launches_of_one_call_overlap(torch, sides):
    x, y, u, v = (torch.ones(SHAPE, device="cuda") for _ in range(4))
    double_both(x, y, sides[0], u, v, sides[1])
    torch.cuda.synchronize()
    with torch.cuda.stream(sides[0]):
        torch.cuda._sleep(1_000_000_000)
    double_both(x, y, sides[0], u, v, sides[1])
    sides[1].synchronize()
    assert not sides[0].query()
    torch.cuda.synchronize()


def test_a_generic_torch_stream(torch):
    x, stream = torch.ones(SHAPE, device="cuda"), torch.Stream(device="cuda")
    assert_array_equal(download(slowly_quadrupled(x, stream, stream)), 4)


def test_cupy_sees_the_result_of_a_mixed_call(cupy, torch):
    @cute.jit
    def slowly_copied(like, x):
        y = cute.empty(x.shape, like=like)
        slow_kernel.launch(x, y, 1.0, 0.0, grid=1, block=64)
        return y

    with cupy.cuda.Stream(non_blocking=True):
        y = cupy.zeros(SHAPE, np.float32)
        for value in VALUES:
            x = torch.full(SHAPE, value, device="cuda")
            assert_array_equal((slowly_copied(y, x) + 1).get(), value + 1)
            slow_kernel.launch(x, y, 2.0, 0.0, grid=1, block=64)
            assert_array_equal((y + 1).get(), 2 * value + 1)


def test_an_unknown_library_sees_a_write_on_any_stream(torch, sides):
    y = torch.zeros(SHAPE, device="cuda")
    for value in VALUES:
        slow_kernel.launch(torch.full_like(y, value), Foreign(y), 2.0, 0.0, grid=1, block=64)
        with torch.cuda.stream(sides[0]):
            assert_array_equal(y.cpu().numpy(), 2 * value)


def test_jax_sees_the_result_of_a_chosen_stream(jax, sides):
    for value in VALUES:
        result = slowly_quadrupled(jax.numpy.full(SHAPE, value, np.float32), *sides)
        others = [jax.numpy.full(SHAPE, -1.0, np.float32) for _ in range(8)]
        assert_array_equal(np.asarray(-result), -4 * value)
        assert_array_equal(np.asarray(others), -1)


def test_a_tensor_made_under_one_stream_is_used_under_another(torch, sides):
    for value in VALUES:
        with torch.cuda.stream(sides[0]):
            x = cute.to_device(np.zeros(SHAPE, np.float32))
            slowly_fill(x, value)
        with torch.cuda.stream(sides[1]):
            result = slowly_quadrupled(x, None, None)
        with torch.cuda.stream(sides[0]):
            del x
            cute.to_device(np.full(SHAPE, -1, np.float32))
        assert_array_equal(download(result), 4 * value)


def test_memory_outlives_the_work_of_a_library_that_imported_it(torch, sides):
    for value in VALUES:
        x = cute.to_device(np.full(SHAPE, value, np.float32))
        with torch.cuda.stream(sides[0]):
            imported = torch.from_dlpack(x)
            torch.cuda._sleep(100_000_000)
            result = imported + 1
        del x, imported
        other = cute.to_device(np.full(SHAPE, -1, np.float32))
        sides[0].synchronize()
        assert_array_equal(download(result), value + 1)
        assert_array_equal(download(other), -1)


@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["torch's memory", "the driver's"])
def test_chosen_streams_join_a_capture(torch, sides, wrap):
    x = torch.ones(SHAPE, device="cuda")
    source = cute.from_dlpack(wrap(x))
    doubled(slowly_quadrupled(source, *sides))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = doubled(slowly_quadrupled(source, *sides))
    for value in VALUES:
        x.fill_(value)
        graph.replay()
        assert_array_equal(download(y), 8 * value)


def test_a_capture_on_the_chosen_stream_alone_keeps_its_scratch(cupy, torch):
    x, y = (torch.ones(SHAPE, device="cuda") for _ in range(2))
    stream = cupy.cuda.Stream(non_blocking=True)
    slowly_quadruple_into(x, y, stream)
    stream.begin_capture()
    slowly_quadruple_into(x, y, stream)
    graph = stream.end_capture()
    bystanders = [torch.zeros(SHAPE, device="cuda") for _ in range(8)]
    for value in VALUES:
        x.fill_(value)
        torch.cuda.synchronize()
        graph.launch(stream)
        stream.synchronize()
        assert_array_equal(download(y), 4 * value)
    assert_array_equal(list(map(download, bystanders)), 0)


def test_cupys_pool_gets_its_memory_back_with_the_graph(cupy):
    pool, stream = cupy.cuda.MemoryPool(), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x, y = (cupy.ones(SHAPE, np.float32) for _ in range(2))
        slowly_quadruple_into(x, y, None)
        with cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            slowly_quadruple_into(x, y, None)
            graph = stream.end_capture()
        x.fill(3)
        graph.launch(stream)
        assert pool.used_bytes() > 0
        assert_array_equal(y.get(), 12)
    del graph
    assert eventually(lambda: pool.used_bytes() == 0)


def test_the_drivers_memory_is_freed_after_a_capture_that_dropped_it(torch, sides):
    def used_bytes():
        torch.cuda.synchronize()
        with driver.gpu(0).current():
            pool = call("cuDeviceGetDefaultMemPool", call("cuDeviceGet", 0))
            used = bindings().CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
            return int(call("cuMemPoolGetAttribute", pool, used))

    y = torch.zeros(1 << 20, device="cuda")
    gc.collect()
    before = used_bytes()
    with torch.cuda.stream(sides[0]):
        read, unread = (cute.to_device(np.ones(1 << 20, np.float32)) for _ in range(2))
        double_into(read, y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=sides[0]):
        double_into(read, y)
        del read, unread
    assert eventually(lambda: used_bytes() <= before + y.nbytes)
    with torch.cuda.stream(sides[0]):
        bystanders = [cute.to_device(np.zeros(1 << 20, np.float32)) for _ in range(2)]
    y.zero_()
    graph.replay()
    assert_array_equal(download(y), 2)
    del graph, bystanders
    assert eventually(lambda: used_bytes() <= before)
