"""Which stream is current for a call's arrays, and the handles of other libraries' streams."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from cute_py.errors import LaunchError
from cute_py.runtime import driver
from cute_py.tensor import Device, Memory, Tensor, interop
from cute_py.tensor.dlpack import Lease

plain_stream: ContextVar[int] = ContextVar("plain_stream", default=0)
"""The current stream where no library has one. It is not the default only to capture a graph."""


def current_stream(device: Device, owners: Iterable[object]) -> int:
    """Return the stream for work on `device` that uses `owners`: arrays, tensors or their owners.

    It is a library's own if all are that library's, or if some are and that stream is being
    captured. Else it is the common one.
    """
    if device.kind != "cuda":
        return 0
    for adapter in interop.WITH_OWN_STREAM:
        if adapter.module not in sys.modules:
            continue
        is_owned = [interop.adapter_of(source_of(owner)) is adapter for owner in owners]
        stream = adapter.current_stream(device) if any(is_owned) else None
        if stream is not None and (all(is_owned) or driver.gpu(device.index).is_capturing(stream)):
            return stream
    return common_stream(device)


def common_stream(device: Device) -> int:
    """Return the current stream of a GPU for arrays whose library has none of its own."""
    stream = interop.COMMON.current_stream(device)
    return plain_stream.get() if stream is None else stream


def source_of(owner: object) -> object:
    """Return the other library's array, if there is one, behind a tensor or an owner."""
    if isinstance(owner, Tensor) and isinstance(owner.engine, Memory):
        owner = owner.engine.array.owner
    return owner.source if isinstance(owner, Lease | interop.RawBytes) else owner


def is_stream(value: object) -> bool:
    """Return whether a value looks like some library's stream."""
    return hasattr(value, "wait_event") or hasattr(value, "__cuda_stream__")


def as_stream(stream: Any) -> int:
    """Return the handle of a library's stream, of one with `__cuda_stream__`, or of a handle."""
    handle = stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        _, handle = protocol() if callable(protocol) else protocol  # At first it was a property.
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif not isinstance(stream, int):
        for adapter in interop.ADAPTERS:
            if (handle := adapter.stream_handle(stream)) is not None:
                break
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise LaunchError(
            f"{stream!r} is not a CUDA stream",
            "Pass a torch or CuPy stream, an object with `__cuda_stream__`, or an integer handle.",
        )
    return handle
