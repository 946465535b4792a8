"""`empty`: memory for outputs and scratch, beside a caller's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute_py.dsl import active
from cute_py.errors import LayoutError, TraceError
from cute_py.layout import Int, IntTuple, Layout, Major, RowMajor, as_shape, require_numbers
from cute_py.runtime import memory
from cute_py.runtime.arrays import from_dlpack, like_given
from cute_py.runtime.plan.host_trace import HostTrace
from cute_py.tensor import Declared, DTypeLike, Memory, Tensor, as_dtype


def empty(
    shape: IntTuple | Sequence[Int],
    dtype: DTypeLike | None = None,
    *,
    like: object,
    strides: Major | Sequence[Int] = RowMajor,
) -> Any:
    """Return an uninitialised array on the device of `like`, and by default of its type.

    It is of the library of `like` if that has writable arrays, and else a `Tensor`. `strides` is
    `RowMajor`, `ColMajor` or a tuple, in elements.

    >>> import numpy as np
    >>> scratch = empty((2, 3), "float16", like=np.zeros(1), strides=(4, 1))
    >>> scratch.shape, scratch.dtype, scratch.strides
    ((2, 3), dtype('float16'), (8, 2))
    """
    model = from_dlpack(like)
    dtype = model.dtype if dtype is None else as_dtype(dtype)
    extents = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if any(isinstance(extent, tuple | list) for extent in extents):
        raise LayoutError(f"an array has no nested modes, unlike {extents}")
    if isinstance(strides, Major):
        strides = _dense_strides(as_shape(extents), strides)
    layout = Layout(extents, strides)
    require_numbers(layout, "cute.empty")
    trace = active.get()
    if isinstance(trace, HostTrace):
        return trace.allocate(layout, dtype, model)
    if isinstance(model.engine, Declared):
        return Tensor(layout.shape, dtype, layout, dynamic=model.engine.dynamic)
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
    order = -1 if major is RowMajor else 1
    strides = []
    below = 1
    for extent in shape[::order]:
        strides.append(below)
        below *= extent
    return tuple(strides[::order])
