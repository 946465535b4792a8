"""Whether two arrays share memory, in plain Python and in host functions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cute_py.dsl import active, as_expr, operate, typed
from cute_py.layout import Layout, cosize, known_sign, leaves
from cute_py.runtime.arrays import from_dlpack
from cute_py.runtime.plan.host_trace import HostBuffer, HostTrace
from cute_py.runtime.plan.static import static
from cute_py.tensor import CPU, DType, Strided, Tensor, int64


class _Footprint(NamedTuple):
    """The bytes of a tensor, overhang included."""

    address: Any
    dtype: DType
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Tensor, origin: Any) -> _Footprint:
        layout = tensor.layout if isinstance(tensor.layout, Layout) else Layout(cosize(tensor))
        address = origin + _wide(tensor.offset, origin) * tensor.dtype.bytes
        return cls(address, tensor.dtype, leaves(layout.shape), leaves(layout.stride))

    def traced_range(self) -> tuple[Any, Any]:
        start, end = self.address, self.address + self.dtype.bytes
        for extent, stride in zip(self.shape, self.strides, strict=True):
            reach = (_wide(extent, start) - 1) * stride * self.dtype.bytes
            if known_sign(stride) == 1:
                end += reach
            else:
                start, end = start + operate(min, reach, 0), end + operate(max, reach, 0)
        return start, end


def _wide(number: Any, like: Any) -> Any:
    return number if isinstance(like, int) else typed(as_expr(number, int64))


def shares_memory(first: Any, second: Any) -> bool:
    """Return whether two arrays or tensors have a byte in common. One with no storage has none.

    >>> x = np.zeros(8)
    >>> shares_memory(x[:5], x[4:]), shares_memory(x[::2], x[1::2])
    (True, False)
    """
    tensors: list[Any] = [from_dlpack(first), from_dlpack(second)]
    trace = active.get()
    if isinstance(trace, HostTrace) and all(isinstance(x.engine, HostBuffer) for x in tensors):
        return _traced(trace, tensors)
    if tensors[0].device is None or tensors[0].device != tensors[1].device:
        return False
    return _intersect(*(_Footprint.of(x, x.engine.array.pointer) for x in tensors))


def _traced(trace: HostTrace, tensors: list[Any]) -> bool:
    slots = [tensor.engine.slot for tensor in tensors]
    if max(slots) < len(trace.addresses):
        origins = [typed(trace.addresses[slot]) for slot in slots]
    elif slots[0] == slots[1]:  # an allocation, whose address is not known yet and does not matter
        origins = [_wide(1 << 48, None)] * 2
    else:
        return False
    a, b = map(_Footprint.of, tensors, origins)
    (start, end), (other_start, other_end) = a.traced_range(), b.traced_range()
    apart = (end <= other_start) | (other_end <= start)
    return not apart and static(_intersect, a, b)


def _intersect(*footprints: _Footprint) -> bool:
    # NumPy only looks at the addresses, so those of a GPU will do.
    a, b = (Strided(*footprint, CPU, None, True).numpy() for footprint in footprints)
    try:
        return bool(np.shares_memory(a, b, max_work=10_000))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True
