"""Reading the arrays of known libraries directly, which is quicker and takes more types."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import numpy as np

from cute_py.errors import CuteError, LaunchError
from cute_py.tensor import dtypes
from cute_py.tensor.storage import CPU, Device, Strided

_ARRAY_CLASSES = {"torch": "Tensor", "cupy": "ndarray", "jax": "Array"}


def belongs_to(value: object, library: str) -> bool:
    """Whether `value` is an array of "torch", "cupy" or "jax". The library is not imported."""
    return isinstance(value, getattr(sys.modules.get(library), _ARRAY_CLASSES[library], ()))


@functools.cache
def element_type(foreign_dtype: object) -> dtypes.DType:
    """Return our type for another library's."""
    try:
        return dtypes.as_dtype(foreign_dtype)
    except CuteError as error:
        raise LaunchError(
            f"arrays of {foreign_dtype} elements are not supported", error.advice
        ) from None


@functools.cache
def cuda_device(index: int) -> Device:
    """Return the device of GPU `index`."""
    return Device("cuda", index)


def describe_numpy(array: np.ndarray[Any, Any]) -> Strided:
    """Describe an array of NumPy."""
    if type(array) is not np.ndarray:
        check_plain_values(array)
    strided = describe_in_bytes(array, array.ctypes.data, CPU, not array.flags.writeable)
    while isinstance(array.base, np.ndarray):
        array = array.base
    # `resize(refcheck=False)` frees the memory of an array, unless it has a weak reference.
    strided.anchor = weakref.ref(array)
    return strided


def check_plain_values(array: object) -> None:
    """Refuse a subclass of NumPy's array that means more than the numbers in its memory."""
    kind: Any = type(array)
    if not isinstance(array, np.ndarray):
        return
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(array, masked.MaskedArray) and masked.is_masked(array):
        raise LaunchError(
            "this array has masked elements, whose hidden values would be used",
            "Pass `x.filled(value)`, or `x.data` and `x.mask` as two arrays.",
        )
    hooks = ("__array_ufunc__", "__array_function__")
    if any(getattr(kind, hook) is not getattr(np.ndarray, hook) for hook in hooks):
        raise LaunchError(
            f"this array is a {kind.__name__}, which defines its own operations",
            "If the bare numbers are meant, pass `np.asarray(x)`.",
        )


def describe_in_bytes(array: Any, pointer: int, device: Device, readonly: bool) -> Strided:
    """Describe an array of NumPy or CuPy, whose strides count bytes."""
    dtype = element_type(array.dtype)
    shape, width = array.shape, dtype.bytes
    for extent, stride in zip(shape, array.strides, strict=True):
        if stride % width and extent > 1 and array.size:
            raise LaunchError(
                f"this array's byte strides {array.strides} are not whole {dtype} elements",
                "Pass a copy of it.",
            )
    check_pointer(pointer, dtype, shape)
    strides = tuple([stride // width for stride in array.strides])
    return Strided(pointer, dtype, shape, strides, device, array, readonly)


def check_pointer(pointer: int, dtype: dtypes.DType, shape: tuple[int, ...]) -> None:
    """Refuse an address that elements cannot be read from, unless there are none."""
    if 0 in shape:
        return
    if not pointer:
        raise LaunchError(
            f"this array of shape {shape} has no memory behind it",
            "Fake tensors, and tensors whose storage was freed, cannot be used.",
        )
    if pointer % dtype.bytes:
        raise LaunchError(
            f"this array's address {pointer:#x} is not aligned to its {dtype.bytes}-byte elements",
            "Pass a copy of it.",
        )
