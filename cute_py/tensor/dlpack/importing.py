"""Describing other libraries' arrays without copying them."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cute_py.errors import CuteError, LaunchError
from cute_py.tensor import dtypes
from cute_py.tensor.dlpack import abi
from cute_py.tensor.interop import adapter_of, check_pointer, refuse_placeholder
from cute_py.tensor.storage import CPU, Device, Strided, row_major

_DTYPES_BY_CODE = {
    (code, dtype.bits): dtype
    for dtype, code in abi.TYPE_CODES.items()
    if dtype is not dtypes.tfloat32
}


class Lease:
    """Memory borrowed through DLPack, which is handed back when this object dies.

    `source` is the array that lent it, or None for a raw capsule. `postpone`, if it is set, is
    given the function that hands the memory back, and calls it once the memory is out of use.
    """

    __slots__ = ("_address", "_deleter", "postpone", "source")

    def __init__(self, managed: abi.Legacy | abi.Versioned, source: object) -> None:
        self._address = ctypes.addressof(managed)
        self._deleter = abi.Deleter(managed.deleter) if managed.deleter else None
        self.source = source
        self.postpone: Callable[[Callable[[], None]], None] | None = None

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the lender's library may be gone already, and so may this module's globals.
        if self._deleter is None or exiting():
            return
        if self.postpone is None:
            self._deleter(self._address)
        else:
            self.postpone(functools.partial(self._deleter, self._address))


def is_array(value: object) -> bool:
    """Whether `value` is of a kind that `describe` takes."""
    if hasattr(type(value), "__dlpack__"):
        return not isinstance(value, np.generic)
    return abi.is_capsule(value)


def describe(array: object, stream_on: Callable[[Device], int] = lambda _: 0) -> Strided:
    """Return where and how `array` lies in memory. Nothing is copied, and no gradient is recorded.

    A DLPack producer orders its pending work before the stream that `stream_on` gives for its GPU.
    An array that its adapter describes is taken to be ready on its library's current stream.

    >>> describe(np.zeros((2, 3), np.float32).T)
    Strided(float32, (3, 2):(1, 3), cpu)
    """
    adapter = adapter_of(array)
    if (strided := adapter.describe(array)) is not None:
        return strided
    if abi.is_capsule(array):
        return _consume(array, source=None)
    if is_array(array):
        strided = _consume(_request_capsule(array, stream_on), source=array)
        strided.readonly |= adapter.is_immutable  # which a capsule need not say
        return strided
    raise LaunchError(
        f"expected an array, but got a value of type `{type(array).__name__}`",
        "Pass a NumPy array, a torch tensor, or anything else with `__dlpack__`.",
    )


def _device(device_type: int, index: int) -> Device:
    if device_type in (abi.DEVICE_CPU, abi.DEVICE_PINNED):
        return CPU
    if device_type in (abi.DEVICE_CUDA, abi.DEVICE_MANAGED):
        return Device("cuda", int(index))
    raise LaunchError(
        f"this array is on a device of DLPack type {int(device_type)}",
        "Move it to the CPU or to a CUDA GPU.",
    )


def _request_capsule(array: Any, stream_on: Callable[[Device], int]) -> object:
    try:
        handshake = {}
        locate = getattr(array, "__dlpack_device__", None)
        device = CPU if locate is None else _device(*locate())
        if device.kind == "cuda":
            handshake["stream"] = stream_on(device) or abi.DEFAULT_STREAM
        try:
            capsule = array.__dlpack__(max_version=abi.VERSION, **handshake)
        except TypeError:  # A producer from before DLPack had versions.
            capsule = array.__dlpack__(**handshake)
    except CuteError:
        raise
    except Exception as error:
        refuse_placeholder(array)
        raise LaunchError(
            f"this `{type(array).__name__}` refused to export itself through DLPack: {error}"
        ) from error
    if not abi.is_capsule(capsule):
        raise LaunchError(
            f"`{type(array).__name__}.__dlpack__` returned a value of type "
            f"`{type(capsule).__name__}`, not a capsule"
        )
    return capsule


def _consume(capsule: object, source: object) -> Strided:
    """Borrow a capsule's tensor. A refused capsule stays unused, and so still frees itself."""
    managed = _open(capsule)
    tensor = managed.tensor
    device = _device(tensor.device_type, tensor.device_index)
    dtype = _DTYPES_BY_CODE.get((tensor.type_code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise LaunchError(
            f"DLPack elements of type code {tensor.type_code}, with {tensor.bits} bits and "
            f"{tensor.lanes} lane(s), are not supported",
            f"Use one of {', '.join(map(str, _DTYPES_BY_CODE.values()))}.",
        )
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else row_major(shape)
    pointer = (tensor.data or 0) + tensor.byte_offset
    check_pointer(pointer, dtype, shape)
    # Writes to a copy would never reach the array that the caller holds.
    unwritable = abi.FLAG_READ_ONLY | (0 if source is None else abi.FLAG_COPIED)
    readonly = isinstance(managed, abi.Versioned) and bool(managed.flags & unwritable)
    abi.mark_used(capsule, managed)
    return Strided(pointer, dtype, shape, strides, device, Lease(managed, source), readonly)


def _open(capsule: object) -> abi.Legacy | abi.Versioned:
    managed = abi.contents(capsule)
    if managed is None:
        name = abi.capsule_name(capsule) or b""
        if name.startswith(b"used_dltensor"):
            raise LaunchError(
                "this DLPack capsule has been used already, and each works only once",
                "Pass the array itself, or keep the result of `cute.from_dlpack`.",
            )
        raise LaunchError(f"the capsule {name.decode(errors='replace')!r} holds no DLPack tensor")
    if isinstance(managed, abi.Versioned) and managed.major != abi.VERSION[0]:
        raise LaunchError(
            f"this capsule is of DLPack {managed.major}.{managed.minor}, "
            f"but only major version {abi.VERSION[0]} is understood"
        )
    return managed
