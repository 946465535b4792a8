"""DLPack: describing other libraries' arrays and lending them ours, without copies.

The deleter of an export may be called from any thread, while an exception is in flight, or after
the interpreter has shut down. A ctypes callback survives only the first of these. So NumPy makes
each capsule, for an empty array that holds on to the owner, and we overwrite the description
inside. NumPy's deleter, which is in C, does nothing but free the structure and drop that array.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cute_py.errors import CuteError, LaunchError
from cute_py.tensor import dtypes
from cute_py.tensor.interop import adapter_of, check_pointer, refuse_placeholder
from cute_py.tensor.storage import CPU, Device, Strided, row_major

VERSION = (1, 1)

DEVICE_CPU = 1
DEVICE_CUDA = 2
DEVICE_PINNED = 3
DEVICE_MANAGED = 13

FLAG_READ_ONLY = 1
FLAG_COPIED = 2

# Stream 0 is not allowed in the handshake, so the default stream goes by its other handle.
DEFAULT_STREAM = 1
NO_HANDSHAKE = -1

_CODE_OF_KIND = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_OWN_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3: 10, dtypes.float8_e5m2: 12}
TYPE_CODES = {
    dtype: _OWN_CODES.get(dtype, _CODE_OF_KIND[dtype.kind]) for dtype in dtypes.ALL_DTYPES
}
_DTYPES_BY_CODE = {
    (code, dtype.bits): dtype for dtype, code in TYPE_CODES.items() if dtype is not dtypes.tfloat32
}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("manager", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


Managed = DLManagedTensor | DLManagedTensorVersioned
Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


def _python_function(name: str, result: type | None, *rest: type) -> Callable[..., Any]:
    # A prototype of our own: other libraries set `argtypes` on the shared `ctypes.pythonapi`.
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *rest)((name, ctypes.pythonapi))


capsule_name = _python_function("PyCapsule_GetName", ctypes.c_char_p)
_capsule_pointer = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
_rename_capsule = _python_function("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)

_STRUCTURES: dict[bytes, type[Managed]] = {
    b"dltensor": DLManagedTensor,
    b"dltensor_versioned": DLManagedTensorVersioned,
}
_USED_NAMES = {structure: b"used_" + name for name, structure in _STRUCTURES.items()}
# A capsule only borrows its name, and may outlive this module when the interpreter exits.
_python_function("Py_IncRef", None)(tuple(_USED_NAMES.values()))


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule" and type(value).__module__ == "builtins"


def contents(capsule: object) -> Managed | None:
    """Return a view of the structure in an unused DLPack capsule, or None for other capsules."""
    name = capsule_name(capsule)
    structure = _STRUCTURES.get(name)
    return None if structure is None else structure.from_address(_capsule_pointer(capsule, name))


class Lease:
    """Memory borrowed through DLPack, which is handed back when this object dies.

    `source` is the array that lent it, or None for a raw capsule. `postpone`, if it is set, is
    given the function that hands the memory back, and calls it once the memory is out of use.
    """

    __slots__ = ("_address", "_deleter", "postpone", "source")

    def __init__(self, managed: Managed, source: object) -> None:
        self._address = ctypes.addressof(managed)
        self._deleter = Deleter(managed.deleter) if managed.deleter else None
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
    return is_capsule(value)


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
    if is_capsule(array):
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
    if device_type in (DEVICE_CPU, DEVICE_PINNED):
        return CPU
    if device_type in (DEVICE_CUDA, DEVICE_MANAGED):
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
            handshake["stream"] = stream_on(device) or DEFAULT_STREAM
        try:
            capsule = array.__dlpack__(max_version=VERSION, **handshake)
        except TypeError:  # A producer from before DLPack had versions.
            capsule = array.__dlpack__(**handshake)
    except CuteError:
        raise
    except Exception as error:
        refuse_placeholder(array)
        raise LaunchError(
            f"this `{type(array).__name__}` refused to export itself through DLPack: {error}"
        ) from error
    if not is_capsule(capsule):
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
    unwritable = FLAG_READ_ONLY | (0 if source is None else FLAG_COPIED)
    readonly = isinstance(managed, DLManagedTensorVersioned) and bool(managed.flags & unwritable)
    _rename_capsule(capsule, _USED_NAMES[type(managed)])  # Now we must call the deleter.
    return Strided(pointer, dtype, shape, strides, device, Lease(managed, source), readonly)


def _open(capsule: object) -> Managed:
    managed = contents(capsule)
    if managed is None:
        name = capsule_name(capsule) or b""
        if name.startswith(b"used_dltensor"):
            raise LaunchError(
                "this DLPack capsule has been used already, and each works only once",
                "Pass the array itself, or keep the result of `cute.from_dlpack`.",
            )
        raise LaunchError(f"the capsule {name.decode(errors='replace')!r} holds no DLPack tensor")
    if isinstance(managed, DLManagedTensorVersioned) and managed.major != VERSION[0]:
        raise LaunchError(
            f"this capsule is of DLPack {managed.major}.{managed.minor}, "
            f"but only major version {VERSION[0]} is understood"
        )
    return managed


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
        return DEVICE_CPU, 0
    return DEVICE_CUDA, strided.device.index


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
    if tuple(dl_device) == (DEVICE_CPU, 0) and copy is not False:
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
    if stream == NO_HANDSHAKE:
        return None
    if stream is not None and (not isinstance(stream, int) or stream < 0):
        raise ExportError(f"`stream` must be a stream's integer handle, -1 or None, not {stream!r}")
    if strided.device.kind == "cpu":
        return None
    return _gpu(strided.device).hand_over(strided, stream or DEFAULT_STREAM)


def _capsule(strided: Strided, loan: object, versioned: bool, copied: bool) -> object:
    rank = len(strided.shape)
    shape = (ctypes.c_int64 * rank)(*strided.shape)
    # Some consumers infer a layout even from the strides of modes that are never stepped along,
    # which are also the only ones that can still be negative.
    steps = row_major(strided.shape) if strided.is_row_major() else map(abs, strided.strides)
    strides = (ctypes.c_int64 * rank)(*steps)
    carrier = _Carrier((0,), np.uint8)
    carrier.cargo = strided, loan, shape, strides
    capsule = carrier.__dlpack__(max_version=VERSION) if versioned else carrier.__dlpack__()
    managed = contents(capsule)
    assert managed is not None
    element = TYPE_CODES[strided.dtype], strided.dtype.bits, 1
    pointer = None if 0 in strided.shape else strided.pointer  # as the standard asks
    managed.tensor = DLTensor(pointer, *dlpack_device(strided), rank, *element, shape, strides)
    if isinstance(managed, DLManagedTensorVersioned):
        managed.major, managed.minor = VERSION
        managed.flags = FLAG_READ_ONLY if strided.readonly else 0
        managed.flags |= FLAG_COPIED if copied else 0
    return capsule
