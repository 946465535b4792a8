"""`empty`: memory for outputs and scratch, beside a caller's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute_py.dsl import active
from cute_py.errors import LayoutError, TraceError
from cute_py.layout import Layout, Major, RowMajor, as_shape, require_numbers
from cute_py.runtime import memory
from cute_py.runtime.arrays import from_dlpack, like_given
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.tensor import Declared, Memory, Tensor, as_dtype


def empty(
    shape: Any, dtype: Any = None, *, like: Any, strides: Major | Sequence[Any] = RowMajor
) -> Any:
    """Return an uninitialised array on the device of `like`, and by default of its type.

    It is a torch tensor or a NumPy array if `like` is one, and else a `Tensor`. `strides` is
    `RowMajor`, `ColMajor` or a tuple, in elements.

    >>> import numpy as np
    >>> scratch = empty((2, 3), "float16", like=np.zeros(1), strides=(4, 1))
    >>> scratch.shape, scratch.dtype, scratch.strides
    ((2, 3), dtype('float16'), (8, 2))
    """
    model = from_dlpack(like)
    dtype = model.dtype if dtype is None else as_dtype(dtype)
    shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if any(isinstance(extent, tuple | list) for extent in shape):
        raise LayoutError(f"an array has no nested modes, unlike {shape}")
    layout = Layout(
        shape, _dense_strides(as_shape(shape), strides) if isinstance(strides, Major) else strides
    )
    require_numbers(layout, "cute.empty")
    trace = active.get()
    if isinstance(trace, HostTrace):
        return trace.allocate(layout, dtype, model)
    if isinstance(model.engine, Declared):
        return Tensor(shape, dtype, layout, dynamic=model.engine.dynamic)
    if not isinstance(model.engine, Memory):
        raise TraceError(
            "cute.empty allocates on the host, beside an array",
            "In a kernel, use cute.make_smem_tensor or cute.make_rmem_tensor.",
        )
    beside = model.engine.array
    return like_given(
        memory.allocate(layout.shape, layout.stride, dtype, beside.device, beside.owner), like
    )


def _dense_strides(shape: tuple[int, ...], major: Major) -> tuple[int, ...]:
    """Return strides as NumPy and torch have them, where modes of size 1 have one too."""
    order, strides, below = -1 if major is RowMajor else 1, [], 1
    for extent in shape[::order]:
        strides.append(below)
        below *= extent
    return tuple(strides[::order])
