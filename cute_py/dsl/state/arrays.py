"""Guards on the arrays that a trace reads: other libraries', and cute_py's host tensors."""

import math
from typing import Any

import numpy as np

from cute_py.dsl.state.guards import Guard, Guards
from cute_py.dsl.state.trace_rules import is_host_tensor
from cute_py.tensor import CPU, ArrayEngine, Tensor
from cute_py.tensor.interop import GENERIC, Adapter, adapter_of

VIEWS = frozenset({"T", "mT", "data", "real", "imag", "detach"})
"""The attributes and methods that give another array on the same memory."""
DESCRIPTIONS = (
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_signed", "get_device", "data_ptr"),
)
"""The methods of a tensor that read none of its elements."""
_BYTES_PER_GUARD = 4096  # comparing this many takes no longer than checking one part


class _HostTensors(Adapter[Tensor]):
    """Lets cute_py's own tensors be guarded as other libraries' arrays are."""

    def is_readable(self, array: Tensor) -> bool:
        return array.device == CPU

    def snapshot(self, array: Tensor) -> tuple[object, ...]:
        if isinstance(array.engine, ArrayEngine) and self.is_readable(array):
            return array.shape, array.dtype, array.engine.values(array).tobytes()
        return super().snapshot(array)


_HOST_TENSORS = _HostTensors()


def _adapter(value: object) -> Adapter[Any]:
    return _HOST_TENSORS if is_host_tensor(value) else adapter_of(value)


def is_array(value: object) -> bool:
    """Return whether `value` is an array whose elements can change."""
    adapter = _adapter(value)
    return adapter is not GENERIC and not adapter.is_immutable


def is_readable(array: object) -> bool:
    return _adapter(array).is_readable(array)


def placement_guard(array: object) -> Guard:
    """Return a guard that views of an array would be the same again."""
    placement = _adapter(array).placement
    return Guard("{0}({1}) == {2}", (placement, array, placement(array)))


def elements_guard(array: object) -> Guard:
    """Return a guard on all elements, or on the array's version if they cannot be read."""
    if type(array) is np.ndarray:  # the usual case, without a Python call
        template = "({0}.shape == {1} and {0}.dtype == {2} and {0}.tobytes() == {3})"
        return Guard(template, (array, array.shape, array.dtype, array.tobytes()))
    snapshot = _adapter(array).snapshot
    return Guard("{0}({1}) == {2}", (snapshot, array, snapshot(array)))


def behind_whole_guard(array: object, guards: list[Guard]) -> list[Guard]:
    """Return guards on parts of an array, which are skipped while all of a small one is equal."""
    budget = _BYTES_PER_GUARD * (len(guards) - 1)
    if not is_readable(array) or getattr(array, "nbytes", math.inf) > budget:
        return guards
    parts = Guards(guards)
    if not parts.hold():  # they have changed since they were read
        return guards
    whole = elements_guard(array)
    template = f"({whole.template} or {{{len(whole.operands)}}}())"
    return [Guard(template, (*whole.operands, parts.hold))]
