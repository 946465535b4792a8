"""GPUs: their properties, their contexts, and the order of their streams."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cute_py.errors import CuteError, LaunchError
from cute_py.hardware import LINE_BYTES, native_arch
from cute_py.runtime.driver.api import bindings, call, check_compiler, new_event
from cute_py.runtime.driver.function import LoadedKernel
from cute_py.runtime.driver.memory import CapturedGraphs, DeviceMemory, Waiter, capture_of

DEFAULT_STREAM_HANDLES = (0, 1)


class Gpu:
    """One GPU, used through its primary context, which torch and CuPy share. See `gpu`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._device = call("cuDeviceGet", index)
        self.name: str = call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        self.arch = native_arch(major, self._attribute("COMPUTE_CAPABILITY_MINOR"))
        self.sm_count = self._attribute("MULTIPROCESSOR_COUNT")
        self.max_shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.l2_bytes = self._attribute("L2_CACHE_SIZE")
        hertz = 1000 * self._attribute("MEMORY_CLOCK_RATE")
        self.bandwidth = 2 * hertz * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8
        """The peak of its memory, in bytes a second. Data moves on both edges of the clock."""
        self.has_memory_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        self.driver_version: int = call("cuDriverGetVersion")
        """The newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
        self._functions: dict[tuple[bytes, str, int], LoadedKernel] = {}
        self.waiter = Waiter(self)
        self.graphs = CapturedGraphs(self)

    def __repr__(self) -> str:
        return f"<cuda:{self.index}, {self.name}, {self.arch}>"

    def _attribute(self, name: str) -> int:
        attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._device))

    @functools.cached_property
    def context(self) -> Any:
        """The primary context. It takes GPU memory, so it is not made until it is needed."""
        return call("cuDevicePrimaryCtxRetain", self._device, purpose=f"open cuda:{self.index}")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU's context the calling thread's for a while."""
        previous = int(call("cuCtxGetCurrent"))
        if previous == int(self.context):
            yield
        elif not previous and self.index == 0:
            # To other libraries no context means GPU 0, so this one can stay and save time later.
            call("cuCtxSetCurrent", self.context)
            yield
        else:
            call("cuCtxPushCurrent", self.context)
            try:
                yield
            finally:
                bindings().cuCtxPopCurrent()

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Like `current`, and allow waits and frees that would end a capture on another stream."""
        relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current():
            previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", previous)

    def synchronize(self) -> None:
        """Wait for all the work on this GPU, and report a kernel's fault."""
        with self.current():
            call("cuCtxSynchronize", purpose=f"finish the work on cuda:{self.index}")

    def is_capturing(self, stream: int) -> bool:
        """Whether work on `stream` is now being recorded into a CUDA graph."""
        if stream in DEFAULT_STREAM_HANDLES:  # It cannot be, and asking may be an error.
            return False
        with self.current():
            return bool(call("cuStreamIsCapturing", stream))

    def capture_number(self, stream: int) -> int | None:
        """Return what tells the graph that `stream` now records from others, if it records one."""
        if stream in DEFAULT_STREAM_HANDLES:
            return None
        with self.current():
            capture = capture_of(stream)
        return capture[0] if capture else None

    def allocate_now(self, size: int) -> DeviceMemory:
        """Return memory that any stream may use at once, and that belongs to no captured graph.

        It is freed without waiting for those streams, so keep it until their work is done.
        """
        with self.beside_captures():
            memory = DeviceMemory(self, size, self._allocation_stream)
            call("cuStreamSynchronize", memory.stream)
        return memory

    @functools.cached_property
    def spare_zeros(self) -> DeviceMemory:
        """A line of zeros that is never written, for loads from an empty tensor."""
        memory = self.allocate_now(LINE_BYTES)
        zeros = ctypes.create_string_buffer(LINE_BYTES)
        with self.beside_captures():
            source = ctypes.addressof(zeros)
            call("cuMemcpyHtoDAsync", memory.pointer, source, LINE_BYTES, memory.stream)
            call("cuStreamSynchronize", memory.stream)
        return memory

    @functools.cached_property
    def spare_sink(self) -> DeviceMemory:
        """A line that is never loaded, for stores to an empty tensor."""
        return self.allocate_now(LINE_BYTES)

    @functools.cached_property
    def _allocation_stream(self) -> int:
        return int(call("cuStreamCreate", int(bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def order_streams(self, first: int, second: int) -> None:
        """Make the stream `second` wait for what is now queued on `first`. The host goes on."""
        if first == second or {first, second}.issubset(DEFAULT_STREAM_HANDLES):
            return
        with self.current(), _event("DISABLE_TIMING") as event:
            call("cuEventRecord", event, first)
            call("cuStreamWaitEvent", second, event, 0)

    def load(self, cubin: bytes, name: str, shared_bytes: int) -> LoadedKernel:
        """Return the kernel `name` of `cubin`, to be launched with that much shared memory.

        A module is loaded once and never unloaded, since a captured graph may still refer to it.
        """
        key = cubin, name, shared_bytes
        if key not in self._functions:
            check_compiler(self.driver_version)
            self._functions[key] = LoadedKernel(self, cubin, name, shared_bytes)
        return self._functions[key]


@contextlib.contextmanager
def _event(*flags: str) -> Iterator[object]:
    event = new_event(*flags)
    try:
        yield event
    finally:
        bindings().cuEventDestroy(event)


def time_on_gpu(gpu: Gpu, fn: Callable[[], object], repeats: int, stream: int = 0) -> float:
    """Return the seconds per call that `repeats` calls of `fn` take on `stream`.

    Call `fn` once beforehand, or its compilation is timed too.
    """
    with gpu.current(), _event() as start, _event() as end:
        call("cuEventRecord", start, stream)
        for _ in range(repeats):
            fn()
        call("cuEventRecord", end, stream)
        call("cuEventSynchronize", end, purpose="finish the timed work")
        return float(call("cuEventElapsedTime", start, end)) / 1000 / repeats


@functools.cache
def gpu_count() -> int:
    """Return how many GPUs can be used: 0 without a driver or without cuda-python."""
    try:
        return int(call("cuDeviceGetCount"))
    except CuteError:
        return 0


@functools.cache
def gpu(index: int, /) -> Gpu:
    """Return the GPU that torch calls `cuda:index`."""
    count = call("cuDeviceGetCount")
    if not isinstance(index, int) or not 0 <= index < count:
        raise LaunchError(
            f"there is no GPU {index!r}: this process sees {count}, numbered from 0",
            "Check the index and CUDA_VISIBLE_DEVICES.",
        )
    return Gpu(index)
