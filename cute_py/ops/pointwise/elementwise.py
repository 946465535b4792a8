"""`elementwise`: broadcasting, and the types in which a function is computed and stored."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.modes import fastest_first, modes_of, shape_of
from cute_py.ops.pointwise.kernel import apply

_PYTHON_INTS = (cute.int32, cute.int64)  # the types that they have as arguments


@cute.jit
def elementwise(fn: Callable[..., Any], *tensors: Any, out: Any = None) -> Any:
    """Return `fn` of each element of arrays and numbers, which broadcast, in one kernel.

    `fn` takes one number for each operand, and may branch. Narrow floats reach it as float32, and
    its result is rounded once. `out` may be one of the arrays. It has no gradient.

    >>> import numpy as np
    >>> elementwise(lambda x, y: x if x > y else 0, np.arange(3), np.array([[0], [1]]))
    array([[0, 1, 2],
           [0, 0, 2]])
    """
    named = {f"tensors[{i}]": x for i, x in enumerate(tensors)}
    return mapped("elementwise", fn, named, out)


def mapped(operation: str, fn: Callable[..., Any], named: dict[str, Any], out: Any) -> Any:
    """Check the operands, allocate the result unless it is `out`, launch, and return it."""
    checks.check_on_host(operation)
    function = _on_wide_numbers(fn, len(named))
    arrays = {name: x for name, x in named.items() if not checks.is_number(x)}
    for name, array in arrays.items():
        checks.check_array(operation, name, array)
    if not arrays:
        raise cute.LaunchError(f"{operation} needs at least one array after the function")
    shape, dtypes = _broadcast(list(arrays.values())), {x.dtype for x in arrays.values()}
    operands = [
        _stretched(x, shape) if name in arrays else _beside(x, dtypes) for name, x in named.items()
    ]
    dtype = _narrowed(_returned_type(function, operands), dtypes)
    if out is not None:
        checks.check_out(operation, out, shape, None)
    if dtype.is_integer:
        _check_ints_fit(function, dict(zip(named, operands, strict=True)), dtype, out)
    if out is None:
        out = _empty_like(shape, dtype, [x for x in operands if isinstance(x, cute.Tensor)])
    else:
        checks.check_writable(out, arrays, in_place=arrays)
        if _kind(dtype) > _kind(out.dtype):
            raise cute.LaunchError(
                f"the result of {operation} is {dtype}, but `out` is {out.dtype}",
                f"If that is meant, end the function with `.to({out.dtype!r})`.",
            )
    if cute.size(out) > 0:
        apply(function, operands, out)
    return out


def _is_narrow(dtype: cute.DType) -> bool:
    return dtype.is_float and dtype not in (cute.float32, cute.float64)


def _kind(dtype: cute.DType) -> int:
    return 2 if dtype.is_float else 0 if dtype is cute.bool_ else 1


def _on_wide_numbers(fn: Any, count: int) -> Callable[..., Any]:
    if not callable(fn):
        raise cute.LaunchError(f"elementwise takes a function first, not {cute.static(fn)!r}")
    if str(getattr(fn, "__module__", "")).partition(".")[0] == "torch":
        raise cute.LaunchError(
            f"torch's `{getattr(fn, '__name__', type(fn).__name__)}` takes torch's tensors, but "
            "elementwise needs a function of numbers",
            "Use operators and cute.math, as in `lambda x: max(cute.math.tanh(x), 0)`.",
        )
    if inspect.isfunction(fn):
        try:
            inspect.signature(fn).bind(*range(count))
        except TypeError as error:
            raise cute.LaunchError(
                f"{fn.__name__}{inspect.signature(fn)} cannot take {count} operands: {error}"
            ) from None

    def function(*numbers: Any) -> Any:
        *first, last = (cute.float32(x) if _is_narrow(_type_of(x)) else x for x in numbers)
        bound = functools.partial(fn, *first)
        if _type_of(last) is not cute.float64 and cute.float64 in map(_type_of, first):
            # Inside a `map` of float64, floats that have no type get that one.
            return _through_map(lambda _: _through_map(bound, last), cute.float64(0))
        return _through_map(bound, last)

    return function


def _through_map(function: Callable[[Any], Any], number: Any) -> Any:
    """Call a function of one number by `map`, which is what lets it branch."""
    held = cute.make_rmem_tensor(1, _type_of(number))
    held[0] = number
    return held.map(function)[0]


def _type_of(number: Any) -> cute.DType:
    if hasattr(number, "dtype"):
        return cute.as_dtype(number.dtype)
    return {bool: cute.bool_, int: cute.int32}.get(type(number), cute.float32)


def _broadcast(arrays: Sequence[cute.Tensor]) -> tuple[Any, ...]:
    shapes, result = [shape_of(x) for x in arrays], []
    for extents in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        first, *others = [extent for extent in extents if extent != 1] or [1]
        if any(extent != first for extent in others):
            listed = ", ".join(str(cute.static(shape)) for shape in shapes)
            raise cute.LaunchError(f"the shapes {listed} do not broadcast")
        result.append(first)
    return tuple(result[::-1])


def _stretched(array: cute.Tensor, shape: tuple[Any, ...]) -> cute.Tensor:
    strides = [0 if extent == 1 else stride for extent, stride in modes_of(array)]
    return cute.make_tensor(array, cute.Layout(shape, [0] * (len(shape) - array.ndim) + strides))


def _beside(number: Any, dtypes: set[cute.DType]) -> Any:
    """Return a number in the type that it takes from the arrays, as in NumPy."""
    own, integers = _type_of(number), [dtype for dtype in dtypes if dtype.is_integer]
    if own.is_float and cute.float64 in dtypes:
        return cute.float64(number)
    if own in _PYTHON_INTS and len(integers) == 1 and hasattr(number, "to"):
        if _fits(number, integers[0]):
            return number.to(integers[0])
        return number.to(cute.int64) if integers[0] is cute.uint32 else number
    return number


def _fits(number: Any, dtype: cute.DType) -> bool:
    own = _type_of(number)
    return bool(max(dtype.min, own.min) <= number <= min(dtype.max, own.max))


def _check_ints_fit(
    function: Callable[..., Any], operands: dict[str, Any], returned: cute.DType, out: Any
) -> None:
    """Refuse an int that has widened the result beyond its type: that of `out`, or torch's."""
    ints = {
        name: x
        for name, x in operands.items()
        if checks.is_number(x) and _type_of(x) in _PYTHON_INTS
    }
    own = {x.dtype for x in operands.values() if isinstance(x, cute.Tensor) and x.dtype.is_integer}
    if out is not None:
        wanted = out.dtype
    elif len(own) == 1 and any(_type_of(x) not in own for x in ints.values()):
        (dtype,) = own
        usual = [dtype(1) if name in ints else x for name, x in operands.items()]
        wanted = _returned_type(function, usual)
    else:
        return
    if not wanted.is_integer or wanted.min <= returned.min <= returned.max <= wanted.max:
        return
    for name, number in ints.items():
        if not _fits(number, wanted):
            raise cute.LaunchError(
                f"`{name}` is {cute.static(number)}, which does not fit the {wanted} of the result",
                f"Pass an `out` of {returned} to keep all bits, or end the function with "
                f"`.to({wanted!r})` to wrap.",
            )


class _Returned(BaseException):
    """Ends a trace, with the type of the function's result, before it becomes a launch."""


def _returned_type(function: Callable[..., Any], operands: Sequence[Any]) -> cute.DType:
    def rehearse(operands: tuple[Any, ...]) -> None:
        firsts = [
            cute.make_rmem_tensor(1, x.dtype)[0] if isinstance(x, cute.Tensor) else x
            for x in operands
        ]
        raise _Returned(_type_of(function(*firsts)))

    try:
        cute.kernel(rehearse).launch(tuple(operands), grid=1, block=1)
    except _Returned as returned:
        return returned.args[0]
    raise AssertionError("the trace always ends with the type")


def _narrowed(returned: cute.DType, dtypes: set[cute.DType]) -> cute.DType:
    floats = [dtype for dtype in dtypes if dtype.is_float]
    return floats[0] if returned is cute.float32 and len(floats) == 1 else returned


def _empty_like(shape: tuple[Any, ...], dtype: cute.DType, arrays: list[cute.Tensor]) -> Any:
    """Return a dense array whose modes lie in the order of the first operand that is whole."""
    order = cute.static(_memory_order, shape, tuple(x.layout.stride for x in arrays))
    strides, below = [0] * len(shape), 1
    for mode in order:
        strides[mode], below = below, below * shape[mode]
    return cute.empty(shape, dtype, like=arrays[0], strides=tuple(strides))


def _memory_order(shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    row_major, moving = range(len(shape))[::-1], {i for i, n in enumerate(shape) if n > 1}
    for own in strides:
        if all(own[i] for i in moving):
            order = (i for i in fastest_first(own) if i in moving)
            return tuple(next(order) if i in moving else i for i in row_major)
    return tuple(row_major)
