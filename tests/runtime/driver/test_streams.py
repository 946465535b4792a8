"""The order and the lifetime of a call's memory on several streams, as a fake driver sees them."""

import collections
import contextlib
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import cute_py as cute
from cute_py.tensor.interop import plain_stream
from tests.runtime import fake_jax
from tests.runtime.fake_cupy import CUPY_STREAM, CupyArray
from tests.runtime.fake_driver import OK
from tests.runtime.test_launches import import_afresh, waits
from tests.tensor.producers import Foreign, Producer

pytestmark = pytest.mark.usefixtures("nvrtc", "fake_cupy")


@pytest.fixture
def kernels(fake_driver):
    return import_afresh("tests.runtime.kernels")


@contextlib.contextmanager
def current(stream):
    token = plain_stream.set(stream)
    try:
        yield
    finally:
        plain_stream.reset(token)


@contextlib.contextmanager
def capturing(driver, stream):
    driver.captured[stream] = False
    yield
    del driver.captured[stream]


def own():
    return cute.to_device(np.zeros((8, 8), np.float16), 1)


def cupys():
    return CupyArray((8, 8), np.float16)


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.002)
    return holds()


class History:
    """Replays the driver's calls, to find what each piece of work is certain to come after.

    Launches are named by their numbers, and what a stream held beforehand by `("start", stream)`.
    """

    def __init__(self, driver):
        self.end = collections.defaultdict(frozenset)
        """What each stream has waited for in the end."""
        self.launches, self.frees, events = [], [], {}
        for name, *arguments in driver.calls:
            if name == "cuEventRecord":
                events[int(arguments[0])] = self._so_far(arguments[1])
            elif name == "cuStreamWaitEvent":
                self.end[arguments[0]] |= events[int(arguments[1])]
            elif name == "cuMemAllocAsync":
                self.end[arguments[1]] |= {("allocation", len(self.end[arguments[1]]))}
            elif name == "cuMemFreeAsync":
                self.frees.append(self._so_far(arguments[1]))
            elif name == "cuLaunchKernelEx":
                stream = driver.launches[len(self.launches)].stream
                self.launches.append(self._so_far(stream))
                self.end[stream] |= {len(self.launches) - 1}

    def _so_far(self, stream):
        return self.end[stream] | {("start", stream)}


@pytest.mark.parametrize(("first", "second"), [(77, 77), (77, 78), (77, None), (None, 78)])
@pytest.mark.parametrize(("make", "home"), [(own, 0), (cupys, CUPY_STREAM)], ids=["own", "cupy"])
def test_chosen_streams_fork_from_the_current_one_and_join_it(
    fake_driver, kernels, make, home, first, second
):
    result = kernels.quadrupled_on(make(), first, second)
    history = History(fake_driver)
    assert [x.stream for x in fake_driver.launches] == [first or home, second or home]
    allocations = {x for x in history.end[home] if x not in (0, 1) and x[0] == "allocation"}
    assert len(allocations) == (3 if make is own else 0)
    assert all(before >= {("start", home), *allocations} for before in history.launches)
    assert 0 in history.launches[1] and history.end[home] >= {0, 1}
    assert len(history.frees) == 2 * (make is own) and all(x >= {0, 1} for x in history.frees)
    assert result.shape == (8, 8)


def test_a_bare_launch_on_a_chosen_stream_is_ordered_too(fake_driver, kernels):
    kernels.launch(kernels.double_kernel, own(), own(), stream=77)
    history = History(fake_driver)
    assert ("start", 0) in history.launches[0] and [0 in x for x in history.frees] == [True] * 2


def test_a_failed_launch_does_not_leave_earlier_ones_unjoined(fake_driver, kernels):
    @cute.jit
    def too_large(x, rows):
        kernels.launch(kernels.double_kernel, x, cute.empty(x.shape, like=x), stream=77)
        kernels.double_kernel.launch(x, x, grid=(1, rows), block=64)

    with pytest.raises(cute.LaunchError, match="grid"):
        too_large(own(), 1 << 20)
    assert (77, 0) in waits(fake_driver)


@pytest.mark.parametrize(
    ("names", "is_ordered"),
    [("abcd", False), ("abad", False), ("abbd", True), ("abca", True), ("abcb", True)],
)
def test_launches_on_two_streams_wait_only_for_a_hazard(fake_driver, kernels, names, is_ordered):
    arrays = {name: own() for name in names}
    x, y, u, v = map(arrays.get, names)
    kernels.double_both(x, y, 77, u, v, 78)
    assert (0 in History(fake_driver).launches[1]) == is_ordered


def test_a_ready_kernel_waits_for_a_launch_on_another_stream(fake_driver, kernels):
    @cute.jit
    def squared_twice(x, stream):
        y = cute.empty(x.shape, like=x)
        kernels.launch(kernels.double_kernel, x, y, stream=stream)
        return cute.matmul(y, y)

    squared_twice(own(), 77)
    assert 0 in History(fake_driver).launches[-1]


def test_the_current_stream_needs_no_events_even_when_it_is_named(fake_driver, kernels):
    with current(77):
        kernels.quadrupled_on(own(), 77, None)
    assert not fake_driver.arguments_of("cuEventCreate")


def test_a_tensor_made_under_one_stream_can_be_used_under_another(fake_driver, kernels):
    with current(77):
        x = own()
    with current(78):
        y = kernels.doubled(x)
    del x
    history = History(fake_driver)
    assert ("start", 77) in history.launches[0] and 0 in history.frees[0]
    cute.to_host(y)
    y.__dlpack__(stream=79)
    assert waits(fake_driver) >= {(78, 0), (78, 79)}


def test_borrowed_memory_outlives_a_kernel_on_any_stream(fake_driver, kernels):
    lender = Producer((8,), device_type=2, device_index=1)
    with current(77):
        x = cute.from_dlpack(lender.capsule)
    with current(78):
        kernels.quadrupled_on(x, 79, 79)
    del x
    assert eventually(lambda: lender.deletions)
    assert fake_driver.arguments_of("cuEventRecord")[-1][1] == 77
    assert 0 in History(fake_driver).end[77]


def test_the_host_waits_only_for_a_write_to_an_unknown_librarys_array(fake_driver, kernels):
    x, y = own(), own()

    def synchronized(*arrays, **options):
        fake_driver.calls.clear()
        kernels.double_kernel.launch(*arrays, grid=1, block=64, **options)
        return fake_driver.arguments_of("cuStreamSynchronize")

    assert not synchronized(Foreign(x), y) and not synchronized(x, cupys())
    assert not synchronized(x, cute.from_dlpack(Foreign(y)))
    with current(77):
        assert synchronized(x, Foreign(y), stream=78) == [(77,)]
        assert fake_driver.launches[-1].stream == 78 and (78, 77) in waits(fake_driver)
        with capturing(fake_driver, 77):
            assert not synchronized(x, Foreign(y))


def test_memory_outlives_the_work_of_a_library_that_imported_it(fake_driver):
    finished = threading.Event()
    fake_driver.cuEventSynchronize = lambda event: finished.wait(60) and (OK,)
    try:
        own().__dlpack__(stream=CUPY_STREAM)
        assert fake_driver.arguments_of("cuEventRecord")[-1][1] == CUPY_STREAM
        assert fake_driver.allocations
    finally:
        finished.set()
    assert eventually(lambda: not fake_driver.allocations)


def test_a_jax_result_comes_from_its_pool_and_waits_for_the_kernels(
    fake_driver, kernels, monkeypatch
):
    monkeypatch.setitem(sys.modules, "jax", jax := fake_jax.module())
    x = fake_jax.JaxArray(own())
    with current(77):
        result = kernels.quadrupled(x)
    assert isinstance(result, fake_jax.JaxArray) and result.tensor.shape == (8, 8)
    assert jax.pool == [128, 128] and History(fake_driver).end[fake_jax.JAX_STREAM] >= {0, 1}
    with pytest.raises(cute.LaunchError, match="read-only"):
        kernels.double_into(x, result)


def test_a_chosen_stream_joins_the_current_ones_capture(fake_driver, kernels):
    x = own()
    with capturing(fake_driver, 77), current(77):
        kernels.launch(kernels.double_kernel, x, x, stream=78)
        with pytest.raises(cute.LaunchError, match="default stream, which cannot be captured"):
            kernels.launch(kernels.double_kernel, x, x, stream=0)
    assert [launch.stream for launch in fake_driver.launches] == [78]
    assert waits(fake_driver) == {(77, 78), (78, 77)}


def test_a_mixed_call_is_captured_with_cupys_stream(fake_driver, kernels):
    y = own()
    with capturing(fake_driver, CUPY_STREAM):
        kernels.double_into(cupys(), y)
    assert fake_driver.launches[0].stream == CUPY_STREAM and not waits(fake_driver)


@pytest.mark.parametrize("pools", [True, False])
@pytest.mark.parametrize("stream", [0, 77], ids=["chosen", "current"])
def test_a_graph_keeps_the_drivers_memory_until_it_is_destroyed(
    fake_driver, kernels, stream, pools
):
    fake_driver.attributes["MEMORY_POOLS_SUPPORTED"] = pools
    x = own()
    with capturing(fake_driver, 77), current(stream):
        y = kernels.quadrupled_on(x, 77, 77)
    del x, y
    is_freed_by_graph = pools and stream == 77  # the scratch, which the graph allocates too
    assert len(fake_driver.allocations) == 3 - is_freed_by_graph and not waits(fake_driver)
    fake_driver.destroy_graph(77)
    assert eventually(lambda: not fake_driver.allocations)


def test_a_graph_keeps_cupys_memory_until_it_is_destroyed(fake_driver, kernels, monkeypatch):
    pool = weakref.WeakSet()

    def empty(*arguments):
        pool.add(array := CupyArray(*arguments))
        return array

    monkeypatch.setattr(sys.modules["cupy"], "empty", empty)
    with capturing(fake_driver, CUPY_STREAM):
        kernels.quadrupled(cupys())
        cute.empty(8, like=cupys())
    assert len(pool) == 3
    fake_driver.destroy_graph(CUPY_STREAM)
    assert eventually(lambda: not pool)


def test_memory_that_is_dropped_during_a_capture_is_freed_after_it(fake_driver):
    lender = Producer((8,), device_type=2, device_index=1)
    with current(77):
        dropped = SimpleNamespace(own=own(), borrowed=cute.from_dlpack(lender.capsule))
    with capturing(fake_driver, 77):
        del dropped
        assert fake_driver.allocations and not fake_driver.arguments_of("cuEventRecord")
    assert eventually(lambda: lender.deletions and not fake_driver.allocations)
