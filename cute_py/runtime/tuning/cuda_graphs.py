"""Replaying a function's launches from a CUDA graph, which takes the host out of their time."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cute_py.errors import LaunchError
from cute_py.runtime import streams
from cute_py.runtime.driver import Gpu
from cute_py.runtime.driver.api import bindings, call


@contextlib.contextmanager
def replayed(
    function: Callable[[], object], gpu: Gpu, stream: int, arrays: Sequence[Any]
) -> Iterator[Callable[[], object] | None]:
    """Give a function that queues on `stream` what `function` would, or None if none can.

    Use it at once: torch's temporaries go back to its pool, which may later release them.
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


def _capture(function: Callable[[], object], stream: int) -> Any:
    """Capture through the driver, since a failed capture of torch's own disables its generator."""
    cuda, graph = bindings(), None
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
    except (LaunchError, RuntimeError):  # It has just run, so it is the capture that it minds.
        _forget_error()
        return None
    finally:
        if graph is not None:
            cuda.cuGraphDestroy(graph)


def _forget_error() -> None:
    """Let a launch of torch's take the blame for the CUDA runtime's last error, if one is left."""
    if (torch := _active_torch()) is not None:
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")


def _active_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


@contextlib.contextmanager
def _on_side_stream(gpu: Gpu, arrays: Sequence[Any]) -> Iterator[int]:
    """Make current a stream that can be captured, unlike the default one."""
    if arrays and all(map(streams.is_cupys, arrays)):
        with sys.modules["cupy"].cuda.Device(gpu.index), _cupy_stream(gpu) as cupys:
            yield cupys.ptr
    elif (torch := _active_torch()) is not None:
        with torch.cuda.stream(torch.cuda.ExternalStream(_own_stream(gpu), gpu.index)):
            yield _own_stream(gpu)
    else:
        token = streams.plain_stream.set(_own_stream(gpu))
        try:
            yield _own_stream(gpu)
        finally:
            streams.plain_stream.reset(token)


# These streams live for ever, since memory that was allocated on one is freed on it.
@functools.cache
def _own_stream(gpu: Gpu) -> int:
    return int(call("cuStreamCreate", int(bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)))


@functools.cache
def _cupy_stream(gpu: Gpu) -> Any:
    return sys.modules["cupy"].cuda.Stream(non_blocking=True)
