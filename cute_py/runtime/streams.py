"""The stream on which a call's work goes, and its order with other libraries' work."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from cute_py.errors import LaunchError
from cute_py.runtime import driver
from cute_py.tensor import Device, Memory, Strided, Tensor, dlpack
from cute_py.tensor.dlpack import DEFAULT_STREAM, handshakes

plain_stream: ContextVar[int] = ContextVar("plain_stream", default=0)
"""The current stream where no library has one. It is not the default only to capture a graph."""


class Untyped(NamedTuple):
    """The owner of elements that CuPy has no type for. `source` is its array of their bytes."""

    source: Any


@dataclass(frozen=True)
class _HandBack:
    """Hands memory back to its lender once the work on a stream is done."""

    device: Device
    stream: int

    def __call__(self, deleter: Callable[[], None]) -> None:
        try:
            driver.gpu(self.device.index).when_done(self.stream, deleter)
        except LaunchError:  # Without a working GPU, no kernel is running.
            deleter()


def current_stream(device: Device, owners: Iterable[object]) -> int:
    """Return the stream for work on `device` that uses `owners`: arrays, tensors or their owners.

    It is CuPy's current one if all are CuPy's, or if some are and that stream is being captured.
    Else it is the common one.
    """
    if device.kind != "cuda":
        return 0
    if "cupy" in sys.modules and any(are_cupys := list(map(is_cupys, owners))):
        cupys = _cupy_stream(device).ptr
        if all(are_cupys) or driver.gpu(device.index).is_capturing(cupys):
            return cupys
    return common_stream(device)


def common_stream(device: Device) -> int:
    """Return the current stream of a GPU for all arrays but CuPy's: torch's, or the default."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return plain_stream.get()
    try:
        return torch._C._cuda_getCurrentRawStream(device.index)
    except AttributeError:  # It is private to torch, but far quicker than the public way.
        return torch.cuda.current_stream(device.index).cuda_stream


def _cupy_stream(device: Device) -> Any:
    return sys.modules["cupy"].cuda.get_current_stream(device.index)


def home_streams(device: Device, owners: Iterable[object]) -> set[int]:
    """Return the streams in whose order the memory of `owners` is produced, used and freed."""
    homes, has_cupy = set(), "cupy" in sys.modules
    for owner in owners:
        if type(owner) is driver.DeviceMemory:
            homes.add(owner.stream)
        elif type(owner) is dlpack.Lease and isinstance(owner.postpone, _HandBack):
            homes.add(owner.postpone.stream)
        elif has_cupy and is_cupys(owner):
            homes.add(_cupy_stream(device).ptr)
        else:
            homes.add(common_stream(device))
    return homes


def has_known_stream(array: object) -> bool:
    """Return whether later uses of an array follow a known stream. DLPack does not name one."""
    return isinstance(array, Tensor) or any(dlpack.belongs_to(array, x) for x in ("torch", "cupy"))


def is_cupys(owner: object) -> bool:
    """Return whether an array, a tensor or an owner has its memory from CuPy."""
    return dlpack.belongs_to(source_of(owner), "cupy")


def source_of(owner: object) -> Any:
    """Return the other library's array, if there is one, behind a tensor or an owner."""
    if isinstance(owner, Tensor) and isinstance(owner.engine, Memory):
        owner = owner.engine.array.owner
    return owner.source if isinstance(owner, dlpack.Lease | Untyped) else owner


def borrow(array: Any) -> Strided:
    """Return where an array lies, with its pending work ordered before the current stream."""
    strided = dlpack.describe(array, common_stream)
    if type(strided.owner) is dlpack.Lease and strided.device.kind == "cuda":
        # The lender knows nothing of our stream, and would reuse the memory under a running kernel.
        strided.owner.postpone = _HandBack(strided.device, common_stream(strided.device))
    return strided


def as_stream(stream: Any) -> int:
    """Return the handle of a torch, CuPy or `__cuda_stream__` stream, or of a handle."""
    handle = stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        _, handle = protocol() if callable(protocol) else protocol  # At first it was a property.
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif isinstance(stream, getattr(sys.modules.get("torch"), "Stream", ())):
        handle = _torch_handle(stream)
    elif hasattr(stream, "wait_event"):  # CuPy's pointers have `ptr` too.
        handle = getattr(stream, "ptr", None)
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise LaunchError(
            f"{stream!r} is not a CUDA stream",
            "Pass a torch or CuPy stream, an object with `__cuda_stream__`, or an integer handle.",
        )
    return handle


def _torch_handle(stream: Any) -> int | None:
    """Return the handle of a `torch.Stream`, the class that all of torch's devices share."""
    if stream.device.type != "cuda":
        return None
    if (handle := getattr(stream, "native_handle", None)) is not None:
        return handle
    identity = {x: getattr(stream, x) for x in ("stream_id", "device_index", "device_type")}
    return sys.modules["torch"].cuda.Stream(**identity).cuda_stream


class _Loan:
    """Memory that a DLPack consumer uses on another stream than the memory's home."""

    def __init__(self, memory: Strided, hand_back: _HandBack, library_stream: object) -> None:
        kept = [memory, library_stream]  # CuPy destroys a stream along with its object.
        weakref.finalize(self, hand_back, kept.clear).atexit = False


def _hand_over(strided: Strided, consumer_stream: int) -> _Loan | None:
    """Make a DLPack consumer's stream wait for the kernels that we may have launched."""
    device, owner = strided.device, strided.owner
    (home,) = home_streams(device, [owner])
    gpu = driver.gpu(device.index)
    producers = {current_stream(device, [owner]), *([] if gpu.is_capturing(home) else [home])}
    for producer in producers:
        # A graph cannot wait for work outside it; the attempt would end the capture.
        if gpu.is_capturing(producer) or not gpu.is_capturing(consumer_stream):
            gpu.order_streams(producer, consumer_stream)
    # torch and CuPy drop an import while their kernels still use it. JAX waits for its own.
    cupys = _cupy_stream(device) if "cupy" in sys.modules else None
    known = [common_stream(device), *([cupys.ptr] if cupys else [])]
    if consumer_stream in {x or DEFAULT_STREAM for x in known} - {home or DEFAULT_STREAM}:
        return _Loan(strided, _HandBack(device, consumer_stream), cupys)
    return None


handshakes["cuda"] = _hand_over
