"""What a host function can call besides kernels: `static`, `empty` and `shares_memory`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cute_py.dsl import Value, active, as_expr, map_leaves, operate, typed
from cute_py.errors import LayoutError, TraceError, setting
from cute_py.ir import Expr
from cute_py.layout import (
    Int,
    IntTuple,
    Layout,
    Major,
    RowMajor,
    as_shape,
    cosize,
    known_sign,
    leaves,
    require_numbers,
)
from cute_py.runtime.arrays import allocate, from_dlpack, like_given
from cute_py.runtime.codegen import FunctionGuard
from cute_py.runtime.plan.host_trace import Choice, HostBuffer, HostTrace
from cute_py.runtime.signature.keys import constant_key
from cute_py.tensor import (
    CPU,
    ArrayEngine,
    DeclaredEngine,
    DType,
    DTypeLike,
    Strided,
    Tensor,
    as_dtype,
    int64,
)

_CACHED_CALLS = 1024

Alternatives = Callable[..., Iterable[object]]


def static(value: object, /, *arguments: object, alternatives: Alternatives | None = None) -> Any:
    """Return this call's value of a traced number, tuple or layout, as plain Python values.

    It works in host functions. A later call with another value is traced again.

    `static(function, *arguments)` calls a pure function on such values. A later call is traced
    again only if the result differs, so this is the way to pick a configuration from sizes.
    `alternatives(*arguments)` lists the results that later calls are likely to get. On a GPU, the
    host function is traced for those while it waits for the compiler, and they compile in parallel.

    >>> import numpy as np, cute_py as cute
    >>> @cute.jit
    ... def width(x):
    ...     bits = cute.static(int.bit_length, x.shape[0] - 1)
    ...     print("traced for", 1 << bits)
    >>> for length in (100, 120, 130):
    ...     width(np.zeros(length))
    traced for 128
    traced for 256
    """
    trace = active.get()
    if not arguments:
        return _with_numbers(value, trace.specialise) if trace else value
    if not callable(value):
        raise TraceError(
            f"cute.static takes one value, or a function and its arguments, not {value}"
        )
    if not isinstance(trace, HostTrace):
        return value(*static(arguments))
    return _guarded_call(trace, value, arguments, alternatives)


def _with_numbers(value: object, number_of: Callable[[Expr], object]) -> Any:
    return map_leaves(value, lambda x: number_of(x.expr) if isinstance(x, Value) else x)


def _result_key(result: object) -> Hashable:
    return constant_key(result, "the result for cute.static")


def _guarded_call(
    trace: HostTrace,
    function: Callable[..., object],
    arguments: object,
    alternatives: Alternatives | None,
) -> object:
    now: dict[Expr, object] = {}
    plain = _with_numbers(arguments, lambda expr: now.setdefault(expr, trace.evaluate(expr)))
    with setting(active, None):  # untraced, as on later calls
        result = function(*plain)
    if alternatives and trace.forced:
        result = trace.forced.pop()
    expected = _result_key(result)
    if alternatives:
        trace.choices.append(
            Choice(expected, lambda: [(_result_key(x), x) for x in alternatives(*plain)])
        )
    exprs = list(now)

    def holds(*numbers: object) -> bool:
        found = function(*_with_numbers(arguments, dict(zip(exprs, numbers, strict=True)).get))
        return bool(_result_key(found) == expected)

    has_floats = any(expr.dtype.is_float for expr in exprs)  # a cache takes -0.0 for 0.0
    cached = holds if has_floats else functools.lru_cache(_CACHED_CALLS)(holds)
    trace.conditions.append(FunctionGuard(cached, exprs))
    trace.functions.append(function)
    return result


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
    if isinstance(strides, Major):  # As in NumPy and torch, modes of size 1 have a stride too.
        sizes = as_shape(extents)
        faster = [sizes[i + 1 :] if strides is RowMajor else sizes[:i] for i in range(len(sizes))]
        strides = tuple(map(math.prod, faster))
    layout = Layout(extents, strides)
    require_numbers(layout, "cute.empty")
    trace = active.get()
    if isinstance(trace, HostTrace):
        return trace.allocate(layout, dtype, model)
    if isinstance(model.engine, DeclaredEngine):
        return Tensor(layout.shape, dtype, layout, dynamic=model.engine.dynamic)
    if not isinstance(model.engine, ArrayEngine):
        raise TraceError(
            "cute.empty allocates on the host, beside an array",
            "In a kernel, use cute.make_smem_tensor or cute.make_rmem_tensor.",
        )
    beside = model.engine.array
    return like_given(
        allocate(layout.shape, layout.stride, dtype, beside.device, beside.owner), like
    )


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
