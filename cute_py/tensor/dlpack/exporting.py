"""Lending memory to other libraries through DLPack.

A deleter may be called from any thread, while an exception is in flight, or after the interpreter
has shut down. A ctypes callback survives only the first of these. So NumPy makes each capsule, for
an empty array that holds on to the owner, and we overwrite the description inside. NumPy's deleter,
which is written in C, does nothing but free the structure and drop that array.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from cute_py.errors import LaunchError
from cute_py.tensor.dlpack import abi
from cute_py.tensor.dlpack.importing import describe
from cute_py.tensor.interop import adapter_of
from cute_py.tensor.storage import CPU, Device, Strided, row_major


class GpuDevice(Device):
    """A GPU that can do what an export needs. The runtime puts all its GPU arrays on one."""

    __slots__ = ()
    hand_over: Callable[[Strided, int], object]
    """Makes a stream wait for the work on an array. The result lives as long as the export."""
    transfer: Callable[[Strided, Device], Strided]
    """Returns an array's copy on another device."""


class ExportError(LaunchError, BufferError):
    """A tensor cannot be exported as asked. The protocol wants a `BufferError` for that."""


class _Carrier(np.ndarray[tuple[int], np.dtype[np.uint8]]):
    """An array that exists to keep other objects alive."""

    cargo: tuple[object, ...]


def dlpack_device(strided: Strided) -> tuple[int, int]:
    """Return what `__dlpack_device__` should."""
    if strided.device.kind == "cpu":
        return abi.DEVICE_CPU, 0
    return abi.DEVICE_CUDA, strided.device.index


def export(
    strided: Strided,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    """Return a DLPack capsule of `strided`; the keywords are those of `__dlpack__`.

    Negative strides make some consumers abort the process, so they are never handed over: an
    array that has them is copied, on the host unless `copy` is False, and on a GPU if it is True.
    """
    if name := adapter_of(strided.owner).recorded_writer(strided.owner):
        raise ExportError(  # `backward` could no longer report that the gradient is missing
            f"{name} computed this from a tensor that requires a gradient, which DLPack would drop",
            "If no gradient is wanted, `.detach()` the inputs or use `torch.no_grad()`.",
        )
    device = _destination(strided, dl_device, copy)
    backwards = strided.span()[0] < 0
    if backwards and (copy is False or (copy is None and device != CPU)):
        raise ExportError(
            f"a tensor with negative strides {strided.strides} cannot be exported without a copy",
            "Pass `copy=True`, or copy it to a tensor with positive strides first.",
        )
    copied = bool(copy) or backwards or device != strided.device
    if copied:
        strided = _copy(strided, device)
    versioned = max_version is not None and max_version[0] >= 1
    if strided.readonly and not versioned:
        raise ExportError(
            "this tensor is read-only, which DLPack before version 1.0 cannot express",
            "Export a copy, or ask for `max_version=(1, 0)`.",
        )
    strided.pin()
    return _capsule(strided, _hand_over(strided, stream), versioned, copied)


def _destination(strided: Strided, dl_device: tuple[int, int] | None, copy: bool | None) -> Device:
    """Return the device to export on. Of the other devices, the standard asks only for the CPU."""
    if dl_device is None or tuple(dl_device) == dlpack_device(strided):
        return strided.device
    if tuple(dl_device) == (abi.DEVICE_CPU, 0) and copy is not False:
        return CPU
    raise ExportError(
        f"this tensor is on {strided.device}, but DLPack device {tuple(dl_device)} was wanted",
        "Copy it to that device first.",
    )


def _copy(strided: Strided, device: Device) -> Strided:
    """Return a dense copy on `device`. It goes through the host, where NumPy reorders it."""
    source = strided.device
    on_host = strided if source == CPU else _gpu(source).transfer(strided, CPU)
    dense = describe(on_host.numpy().copy())
    return dense if device == CPU else _gpu(source).transfer(dense, device)


def _gpu(device: Device) -> GpuDevice:
    if not isinstance(device, GpuDevice):
        raise ExportError(
            f"nothing is known of the work on this memory of {device}",
            "Export the result of `cute.from_dlpack`.",
        )
    return device


def _hand_over(strided: Strided, stream: int | None) -> object:
    if stream == abi.NO_HANDSHAKE:
        return None
    if stream is not None and (not isinstance(stream, int) or stream < 0):
        raise ExportError(f"`stream` must be a stream's integer handle, -1 or None, not {stream!r}")
    if strided.device.kind == "cpu":
        return None
    return _gpu(strided.device).hand_over(strided, stream or abi.DEFAULT_STREAM)


def _capsule(strided: Strided, loan: object, versioned: bool, copied: bool) -> object:
    rank = len(strided.shape)
    shape = (ctypes.c_int64 * rank)(*strided.shape)
    # Some consumers infer a layout even from the strides of modes that are never stepped along,
    # which are also the only ones that can still be negative.
    steps = row_major(strided.shape) if strided.is_row_major() else map(abs, strided.strides)
    strides = (ctypes.c_int64 * rank)(*steps)
    carrier = _Carrier((0,), np.uint8)
    carrier.cargo = strided, loan, shape, strides
    capsule = carrier.__dlpack__(max_version=abi.VERSION) if versioned else carrier.__dlpack__()
    managed = abi.contents(capsule)
    assert managed is not None
    element = abi.TYPE_CODES[strided.dtype], strided.dtype.bits, 1
    pointer = None if 0 in strided.shape else strided.pointer  # as the standard asks
    managed.tensor = abi.DLTensor(pointer, *dlpack_device(strided), rank, *element, shape, strides)
    if isinstance(managed, abi.Versioned):
        managed.major, managed.minor = abi.VERSION
        managed.flags = abi.FLAG_READ_ONLY if strided.readonly else 0
        managed.flags |= abi.FLAG_COPIED if copied else 0
    return capsule
