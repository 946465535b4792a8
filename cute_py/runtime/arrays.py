"""Tensors from other libraries' arrays, and copies between the host and a GPU."""

from __future__ import annotations

import numpy as np

from cute_py.layout import ComposedLayout, IntTuple, Layout
from cute_py.runtime import memory
from cute_py.tensor import Strided, Tensor, as_strided, from_strided, interop, relaid


def from_dlpack(array: object) -> Tensor:
    """Return a tensor that shares the memory of an array of any library, or of a DLPack capsule.

    Kernels take its extents and strides at run time. It keeps the memory alive.

    >>> array = np.zeros((2, 3), np.int32)
    >>> from_dlpack(array)[1, 2] = 7
    >>> array.tolist()
    [[0, 0, 0], [0, 0, 7]]
    """
    return array if isinstance(array, Tensor) else from_strided(memory.borrow(array))


def make_tensor(array: object, layout: Layout | ComposedLayout | IntTuple) -> Tensor:
    """Return a view of a dense array's memory through `layout`, which kernels take as static.

    >>> make_tensor(np.arange(8), Layout((2, 4), (4, 1))).numpy()
    array([[0, 1, 2, 3],
           [4, 5, 6, 7]])
    """
    is_sequence = isinstance(array, list | tuple | range)
    return relaid(from_dlpack(np.array(array) if is_sequence else array), layout)


def to_device(array: object, index: int = 0) -> Tensor:
    """Return an array or tensor on GPU `index`, copied there unless it is there already.

    >>> x = np.arange(3.0)
    >>> x = to_device(x)  # doctest: +SKIP
    >>> to_host(x).numpy()
    array([0., 1., 2.])
    """
    return from_strided(memory.to_device(as_strided(from_dlpack(array)), index))


def to_host(array: object) -> Tensor:
    """Return an array or tensor on the CPU, copied there once the current stream's work is done.

    See `to_device` for an example.
    """
    return from_strided(memory.to_host(as_strided(from_dlpack(array))))


def like_given(array: Strided, given: object) -> object:
    """Return memory yet to be written as the kind of array that `given` is, or else as a tensor."""
    return array.owner if isinstance(given, type(array.owner)) else from_strided(array)


def as_result(array: Strided, given: object) -> object:
    """Like `like_given`, once all writers are launched, so that an immutable array will do too."""
    result = like_given(array, given)
    if not isinstance(result, Tensor):
        return result
    return interop.adapter_of(given).adopt(result, array, given)
