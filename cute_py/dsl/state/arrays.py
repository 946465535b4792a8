"""Guards on NumPy arrays, torch tensors and cute_py's host tensors."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from cute_py.dsl.state.guards import Guard, Guards
from cute_py.dsl.state.trace_rules import is_host_tensor, is_torch_tensor

VIEWS = frozenset({"T", "mT", "data", "real", "imag", "detach"})
"""The attributes and methods that give another array on the same memory."""
DESCRIPTIONS = (
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_signed", "get_device", "data_ptr"),
)
"""The methods of a tensor that read none of its elements."""
_BYTES_PER_GUARD = 4096  # comparing this many takes no longer than checking one part


def is_array(value: Any) -> bool:
    """Return whether `value` is an array whose elements can change. Those of JAX cannot."""
    kind = type(value)
    is_cupy = kind.__name__ == "ndarray" and kind.__module__.startswith("cupy")
    return (
        isinstance(value, np.ndarray) or is_torch_tensor(kind) or is_cupy or is_host_tensor(value)
    )


def is_readable(array: Any) -> bool:
    """Return whether each call can afford to look at the elements, which on a GPU takes a sync."""
    if is_host_tensor(array):
        return bool(array.device.kind == "cpu")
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
    return array.shape, array.dtype, array.device


def placement_guard(array: Any) -> Guard:
    """Return a guard that views of an array would be the same again."""
    return Guard("{0}({1}) == {2}", (_placement, array, _placement(array)))


def _elements(array: Any) -> Any:
    """Return an array's bytes. Of a tensor that is not readable, torch's count of its changes."""
    is_torch = is_torch_tensor(type(array))
    if not is_readable(array):
        return is_torch and not array.is_inference() and array._version
    if not is_torch:
        return (array.engine.values(array) if is_host_tensor(array) else array).tobytes()
    # `numpy()` would forbid the tensor to be resized, and lacks some types.
    dense = array if array.is_contiguous() else array.detach().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.data_ptr() else b""


def _state(array: Any) -> tuple[Any, ...]:
    requires_grad = getattr(array, "requires_grad", False)
    return array.shape, array.dtype, requires_grad, _elements(array)


def elements_guard(array: Any) -> Guard:
    """Return a guard on all elements."""
    if type(array) is np.ndarray:  # the usual case, without a Python call
        template = "({0}.shape == {1} and {0}.dtype == {2} and {0}.tobytes() == {3})"
        return Guard(template, (array, array.shape, array.dtype, array.tobytes()))
    return Guard("{0}({1}) == {2}", (_state, array, _state(array)))


def with_shortcut(array: Any, guards: list[Guard]) -> list[Guard]:
    """Return guards on parts of an array, which are skipped while all of a small one is equal."""
    budget = _BYTES_PER_GUARD * (len(guards) - 1)
    if not is_readable(array) or getattr(array, "nbytes", math.inf) > budget:
        return guards
    whole, parts = elements_guard(array), Guards(guards)
    if not parts.hold():  # they have changed since they were read
        return guards
    template = f"({whole.template} or {{{len(whole.operands)}}}())"
    return [Guard(template, (*whole.operands, parts.hold))]
