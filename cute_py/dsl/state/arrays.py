"""Guards on NumPy arrays and torch tensors."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from cute_py.dsl.state.guards import Guard
from cute_py.dsl.state.kinds import is_torch_tensor

VIEWS = frozenset({"T", "mT", "data", "real", "imag", "detach"})
"""The attributes and methods that give another array on the same memory."""
DESCRIPTIONS = (
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_signed", "get_device", "data_ptr"),
)
"""The methods of a tensor that read none of its elements."""


def is_array(value: Any) -> bool:
    """Return whether `value` is an array of NumPy, torch or CuPy. Those of JAX never change."""
    kind = type(value)
    is_cupy = kind.__name__ == "ndarray" and kind.__module__.startswith("cupy")
    return isinstance(value, np.ndarray) or is_torch_tensor(kind) or is_cupy


def is_readable(array: Any) -> bool:
    """Return whether each call can afford to look at the elements, which on a GPU takes a sync."""
    if not is_torch_tensor(type(array)):
        return isinstance(array, np.ndarray)
    has_memory = array.is_cpu and str(array.layout) == "torch.strided" and not array.is_nested
    return has_memory and type(array).__torch_dispatch__ is _plain_dispatch(array)


def _plain_dispatch(tensor: Any) -> Any:
    base: Any = next(x for x in type(tensor).__mro__ if x.__module__ == "torch")
    return base.__torch_dispatch__


def _placement(array: Any) -> tuple[Any, ...]:
    if isinstance(array, np.ndarray):  # which keeps its memory for as long as it has views
        return array.shape, array.strides, array.dtype
    if is_torch_tensor(type(array)) and is_readable(array):
        return array.shape, array.stride(), array.dtype, array.data_ptr()
    return array.shape, array.dtype, array.device, getattr(array, "_version", 0)


def placement_guard(array: Any) -> Guard:
    """Return a guard that views of an array would be the same again."""
    if is_torch_tensor(type(array)) and not is_readable(array):
        return Guard("({0}.shape, {0}.dtype, {0}.device) == {1}", (array, _placement(array)[:3]))
    return Guard("{0}({1}) == {2}", (_placement, array, _placement(array)))


def _tensor_bytes(tensor: Any) -> bytes:
    # `numpy()` would forbid the tensor to be resized, and lacks some types.
    dense = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.data_ptr() else b""


def elements_guard(array: Any) -> Guard:
    """Return a guard on all elements. For one that is not readable, it relies on torch's count."""
    if not is_readable(array):
        return Guard("{0}({1}) == {2}", (_placement, array, _placement(array)))
    read = type(array).tobytes if isinstance(array, np.ndarray) else _tensor_bytes
    operands = array, array.shape, array.dtype, read, read(array)
    return Guard("({0}.shape == {1} and {0}.dtype == {2} and {3}({0}) == {4})", operands)
