"""Replaying a function's launches from a CUDA graph, which takes the host out of their time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from cute_py.errors import LaunchError
from cute_py.runtime import streams
from cute_py.runtime.driver import Gpu, bindings, call
from cute_py.tensor import Device, interop


@contextlib.contextmanager
def replayed(
    function: Callable[[], object], gpu: Gpu, stream: int, arrays: Sequence[object]
) -> Iterator[Callable[[], object] | None]:
    """Give a function that queues on `stream` what `function` would, or None if none can.

    Use it at once: a library's temporaries go back to its pool, which may later release them.
    """
    with gpu.current():
        gpu.synchronize()
        with _on_side_stream(gpu, arrays) as side:
            function()  # Libraries set up pools and workspaces for each new stream.
            gpu.synchronize()
            executable = _capture(function, side)
        if executable is None:
            yield None
            return
        try:
            yield functools.partial(call, "cuGraphLaunch", executable, stream)
        finally:
            bindings().cuGraphExecDestroy(executable)


def _capture(function: Callable[[], object], stream: int) -> object:
    """Capture through the driver, since a failed capture of torch's own disables its generator."""
    cuda = bindings()
    graph = None
    call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        try:
            function()
        finally:
            graph = call("cuStreamEndCapture", stream)
        if not cuda.cuGraphGetNodes(graph, 0)[2]:
            return None
        flag = cuda.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
        return call("cuGraphInstantiate", graph, int(flag))
    except (LaunchError, RuntimeError):  # It has just run, so only the capture can be at fault.
        interop.COMMON.clear_error()
        return None
    finally:
        if graph is not None:
            cuda.cuGraphDestroy(graph)


@contextlib.contextmanager
def _on_side_stream(gpu: Gpu, arrays: Sequence[object]) -> Iterator[int]:
    """Make current a stream that can be captured, unlike the default one."""
    device = Device("cuda", gpu.index)
    adapters = {interop.adapter_of(streams.source_of(array)) for array in arrays}
    adapter = next((x for x in interop.WITH_OWN_STREAM if adapters == {x}), interop.COMMON)
    if adapter.current_stream(device) is not None:
        with adapter.side_stream(device, _own_stream(gpu)) as stream:
            yield stream
        return
    token = streams.plain_stream.set(_own_stream(gpu))
    try:
        yield _own_stream(gpu)
    finally:
        streams.plain_stream.reset(token)


@functools.cache  # It lives for ever, since memory that was allocated on it is freed on it.
def _own_stream(gpu: Gpu) -> int:
    return int(call("cuStreamCreate", int(bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)))
