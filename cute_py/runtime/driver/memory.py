"""GPU memory from the driver, for tensors that belong to no other library."""

from __future__ import annotations

import contextlib
import functools
import weakref

from cute_py.errors import LaunchError
from cute_py.runtime.driver.api import call
from cute_py.runtime.driver.captures import capture_of, is_in_a_capture
from cute_py.runtime.driver.device import Gpu


class MemoryBlock:
    """Allocated bytes. They are freed when this dies, after their tensors and their graphs."""

    def __init__(self, gpu: Gpu, pointer: int, stream: int) -> None:
        self.finalizer = weakref.finalize(self, _free, gpu, pointer, stream)
        self.finalizer.atexit = False


class DeviceMemory:
    """Bytes that are allocated and freed in the order of one stream.

    Whatever uses them on another stream must make this one wait for it.
    """

    def __init__(self, gpu: Gpu, size: int, stream: int) -> None:
        self.stream = stream
        self.pointer = 0
        self.block: MemoryBlock | None = None
        if not size:
            return
        purpose = f"allocate {size} bytes on cuda:{gpu.index}"
        gpu.waiter.retry()  # What was dropped during a capture may be needed now.
        with gpu.beside_captures():
            if gpu.has_memory_pools:
                self.pointer = int(call("cuMemAllocAsync", size, stream, purpose=purpose))
            else:
                self.pointer = int(call("cuMemAlloc", size, purpose=purpose))
            self.block = MemoryBlock(gpu, self.pointer, stream)
            if gpu.is_capturing(stream) and (capture := capture_of(stream)):
                gpu.graphs.keep(stream, [self.block])
                if gpu.has_memory_pools:
                    arguments = gpu, self.block, self.pointer, stream, capture[0]
                    weakref.finalize(self, _free_in_graph, *arguments).atexit = False


def _free_in_graph(gpu: Gpu, block: MemoryBlock, pointer: int, stream: int, number: int) -> None:
    """Have the graph that allocates a block free it too, so that its later nodes can reuse it."""
    with contextlib.suppress(LaunchError), gpu.current():
        if (capture := capture_of(stream)) and capture[0] == number:
            call("cuMemFreeAsync", pointer, stream)
            block.finalizer.detach()


def _free(gpu: Gpu, pointer: int, stream: int) -> None:
    # This fails only once a kernel has faulted, which the next call reports to a real caller.
    with contextlib.suppress(LaunchError):
        gpu.waiter.outside_capture(stream, functools.partial(_try_to_free, gpu, pointer, stream))


def _try_to_free(gpu: Gpu, pointer: int, stream: int) -> bool:
    try:
        if gpu.has_memory_pools:
            call("cuMemFreeAsync", pointer, stream)
        else:
            call("cuStreamSynchronize", stream)
            call("cuMemFree", pointer)
    except LaunchError:
        return not is_in_a_capture(stream)
    return True
