"""NumPy's arrays. They are read directly, which is quicker than DLPack and takes more types."""

import sys
import weakref
from typing import TypeGuard

import numpy as np

from cute_py.errors import LaunchError
from cute_py.tensor.dtypes import DType, DTypeLike
from cute_py.tensor.interop.adapter import (
    ALLOCATION_ALIGNMENT,
    Adapter,
    Ints,
    check_pointer,
    element_type,
)
from cute_py.tensor.storage import CPU, Device, Strided, span


class NumpyAdapter(Adapter[np.ndarray]):
    module = "numpy"
    array_class = "ndarray"

    def is_dtype(self, value: object) -> TypeGuard[DTypeLike]:
        is_scalar_class = isinstance(value, type) and issubclass(value, np.generic)
        return is_scalar_class or isinstance(value, np.dtype)

    def describe(self, array: np.ndarray) -> Strided:
        if type(array) is not np.ndarray:
            check_plain_values(array)
        strided = describe_in_bytes(array, array.ctypes.data, CPU, not array.flags.writeable)
        while isinstance(array.base, np.ndarray):
            array = array.base
        # `resize(refcheck=False)` frees the memory of an array, unless it has a weak reference.
        strided.anchor = weakref.ref(array)
        return strided

    def is_readable(self, array: np.ndarray) -> bool:
        return True

    def placement(self, array: np.ndarray) -> tuple[object, ...]:
        return array.shape, array.strides, array.dtype  # Its memory stays while it has views.

    def snapshot(self, array: np.ndarray) -> tuple[object, ...]:
        return array.shape, array.dtype, array.tobytes()

    def hidden_referents(self, array: np.ndarray, counted: set[int]) -> list[object]:
        return [array.base]


def empty_on_host(shape: Ints, strides: Ints, dtype: DType) -> Strided:
    """Return a new array, aligned as on a GPU so that the simulator gets the same signature."""
    lowest, end = span(shape, strides)
    width = dtype.numpy.itemsize
    buffer = np.empty((end - lowest) * width + ALLOCATION_ALIGNMENT, np.uint8)
    start = buffer.ctypes.data
    origin = -lowest * width
    origin += -(start + origin) % ALLOCATION_ALIGNMENT
    array = np.ndarray(shape, dtype.numpy, buffer, origin, [x * width for x in strides])
    return Strided(start + origin, dtype, shape, strides, CPU, array, False)


def check_plain_values(array: object) -> None:
    """Refuse a subclass of NumPy's array that means more than the numbers in its memory."""
    if not isinstance(array, np.ndarray):
        return
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(array, masked.MaskedArray) and masked.is_masked(array):
        raise LaunchError(
            "this array has masked elements, whose hidden values would be used",
            "Pass `x.filled(value)`, or `x.data` and `x.mask` as two arrays.",
        )
    hooks = ("__array_ufunc__", "__array_function__")
    if any(getattr(type(array), hook) is not getattr(np.ndarray, hook) for hook in hooks):
        raise LaunchError(
            f"this array is a {type(array).__name__}, which defines its own operations",
            "If the bare numbers are meant, pass `np.asarray(x)`.",
        )


def describe_in_bytes(array: np.ndarray, pointer: int, device: Device, readonly: bool) -> Strided:
    """Describe an array with NumPy's attributes, whose strides count bytes."""
    dtype = element_type(array.dtype)
    width = dtype.numpy.itemsize
    for extent, stride in zip(array.shape, array.strides, strict=True):
        if stride % width and extent > 1 and array.size:
            raise LaunchError(
                f"this array's byte strides {array.strides} are not whole {dtype} elements",
                "Pass a copy of it.",
            )
    check_pointer(pointer, dtype, array.shape)
    strides = tuple([stride // width for stride in array.strides])
    return Strided(pointer, dtype, array.shape, strides, device, array, readonly)
