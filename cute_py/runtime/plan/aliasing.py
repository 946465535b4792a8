"""Whether two arrays share memory, in plain Python and in host functions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cute_py.dsl import active, as_expr, operate, typed
from cute_py.layout import Int, Layout, cosize, known_sign, leaves
from cute_py.runtime.arrays import from_dlpack
from cute_py.runtime.plan.host_trace import HostBuffer, HostTrace
from cute_py.runtime.plan.static import static
from cute_py.tensor import CPU, DType, Strided, Tensor, int64


class _Footprint(NamedTuple):
    """The bytes of a tensor, overhang included."""

    address: Int
    dtype: DType
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]

    @classmethod
    def of(cls, tensor: Tensor, origin: Int) -> _Footprint:
        layout = tensor.layout if isinstance(tensor.layout, Layout) else Layout(cosize(tensor))
        address = origin + _wide(tensor.offset, origin) * tensor.dtype.numpy.itemsize
        return cls(address, tensor.dtype, leaves(layout.shape), leaves(layout.stride))

    def traced_range(self) -> tuple[Int, Int]:
        width = self.dtype.numpy.itemsize  # as `_intersect` has it
        start = self.address
        end = start + width
        for extent, stride in zip(self.shape, self.strides, strict=True):
            reach = (_wide(extent, start) - 1) * stride * width
            if known_sign(stride) == 1:
                end += reach
            else:
                start += operate(min, reach, 0)
                end += operate(max, reach, 0)
        return start, end

    def numpy(self) -> np.ndarray:
        """Return a view of static bytes. It is never read, so a GPU's addresses will do."""
        shape, strides = (tuple(map(int, x)) for x in (self.shape, self.strides))
        return Strided(int(self.address), self.dtype, shape, strides, CPU, None, True).numpy()


def _wide(number: Int, like: Int) -> Int:
    return number if isinstance(like, int) else typed(as_expr(number, int64))


def shares_memory(first: object, second: object) -> bool:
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
        origins = [typed(as_expr(1 << 48, int64))] * 2
    else:
        return False
    a, b = map(_Footprint.of, tensors, origins)
    start, end = a.traced_range()
    other_start, other_end = b.traced_range()
    apart = (end <= other_start) | (other_end <= start)
    return not apart and static(_intersect, a, b)


def _intersect(*footprints: _Footprint) -> bool:
    a, b = (x.numpy() for x in footprints)
    try:
        return bool(np.shares_memory(a, b, max_work=10_000))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True
