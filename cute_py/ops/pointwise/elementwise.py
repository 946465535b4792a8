"""`elementwise`: broadcasting, and the types in which a function is computed and stored."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cute_py as cute
from cute_py.ops import checks
from cute_py.ops.modes import fastest_first, modes_of, shape_of
from cute_py.ops.pointwise.kernel import ArrayOrScalar, ScalarFunction, apply

_PYTHON_INTS = (cute.int32, cute.int64)  # the types that they have as arguments


@cute.jit
def elementwise(fn: ScalarFunction, *tensors: Any, out: Any = None) -> Any:
    """Return `fn` of each element of arrays and numbers, which broadcast, in one kernel.

    `fn` takes one number for each operand, and may branch. Narrow floats reach it as float32, and
    its result is rounded once. `out` may be one of the arrays. It has no gradient.

    >>> import numpy as np
    >>> elementwise(lambda x, y: x if x > y else 0, np.arange(3), np.array([[0], [1]]))
    array([[0, 1, 2],
           [0, 0, 2]])
    """
    named = {f"tensors[{i}]": x for i, x in enumerate(tensors)}
    return map_operands("elementwise", fn, named, out)


def map_operands(
    operation: str, fn: ScalarFunction, named: Mapping[str, ArrayOrScalar], out: cute.Tensor | None
) -> cute.Tensor:
    """Check the operands, allocate the result unless it is `out`, launch, and return it."""
    checks.check_on_host(operation)
    function = _in_compute_types(fn, len(named))
    for name, operand in named.items():
        if not checks.is_number(operand):
            checks.check_array(operation, name, operand)
    arrays = {name: x for name, x in named.items() if isinstance(x, cute.Tensor)}
    if not arrays:
        raise cute.LaunchError(f"{operation} needs at least one array after the function")
    shape = _broadcast_shape(list(arrays.values()))
    dtypes = {x.dtype for x in arrays.values()}
    operands = [
        _broadcast_to(x, shape) if isinstance(x, cute.Tensor) else _weakly_typed(x, dtypes)
        for x in named.values()
    ]
    dtype = _result_type(_returned_type(function, operands), dtypes)
    if out is not None:
        checks.check_out(operation, out, shape, None)
    if dtype.is_integer:
        _check_ints_fit(function, dict(zip(named, operands, strict=True)), dtype, out)
    if out is None:
        out = _empty_like(shape, dtype, [x for x in operands if isinstance(x, cute.Tensor)])
    else:
        checks.check_writable(out, arrays, in_place=arrays)
        if _category(dtype) > _category(out.dtype):
            raise cute.LaunchError(
                f"the result of {operation} is {dtype}, but `out` is {out.dtype}",
                f"If that is meant, end the function with `.to({out.dtype!r})`.",
            )
    if cute.size(out) > 0:
        apply(function, operands, out)
    return out


def _is_narrow(dtype: cute.DType) -> bool:
    return dtype.is_float and dtype not in (cute.float32, cute.float64)


def _category(dtype: cute.DType) -> int:
    """Return 0 for bool, 1 for an integer and 2 for a float. A result never goes down."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def _in_compute_types(fn: object, count: int) -> ScalarFunction:
    """Check `fn`, and wrap it so that it gets narrow floats as float32, and may branch."""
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

    def function(*numbers: cute.Scalar) -> cute.Scalar:
        *first, last = (cute.float32(x) if _is_narrow(_type_of(x)) else x for x in numbers)
        bound = functools.partial(fn, *first)
        if _type_of(last) is not cute.float64 and cute.float64 in map(_type_of, first):
            # Inside a `map` of float64, floats that have no type get that one.
            return _through_map(lambda _: _through_map(bound, last), cute.float64(0))
        return _through_map(bound, last)

    return function


def _through_map(
    function: Callable[[cute.Scalar], cute.Scalar], number: cute.Scalar
) -> cute.Scalar:
    """Call a function of one number by `map`, which is what lets it branch."""
    held = cute.make_rmem_tensor(1, _type_of(number))
    held[0] = number
    return held.map(function)[0]


def _type_of(number: object) -> cute.DType:
    if hasattr(number, "dtype"):
        return cute.as_dtype(number.dtype)
    return {bool: cute.bool_, int: cute.int32}.get(type(number), cute.float32)


def _broadcast_shape(arrays: Sequence[cute.Tensor]) -> tuple[cute.Int, ...]:
    shapes = [shape_of(x) for x in arrays]
    result = []
    for extents in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        first, *others = [extent for extent in extents if extent != 1] or [1]
        if any(extent != first for extent in others):
            listed = ", ".join(str(cute.static(shape)) for shape in shapes)
            raise cute.LaunchError(f"the shapes {listed} do not broadcast")
        result.append(first)
    return tuple(result[::-1])


def _broadcast_to(array: cute.Tensor, shape: tuple[cute.Int, ...]) -> cute.Tensor:
    strides = [0 if extent == 1 else stride for extent, stride in modes_of(array)]
    return cute.make_tensor(array, cute.Layout(shape, [*[0] * (len(shape) - array.ndim), *strides]))


def _weakly_typed(number: cute.Scalar, dtypes: set[cute.DType]) -> cute.Scalar:
    """Return a number in the type that it takes from the arrays, as in NumPy."""
    own = _type_of(number)
    integers = [dtype for dtype in dtypes if dtype.is_integer]
    if own.is_float and cute.float64 in dtypes:
        return cute.float64(number)
    if own in _PYTHON_INTS and len(integers) == 1 and hasattr(number, "to"):
        if _fits(number, integers[0]):
            return number.to(integers[0])
        return number.to(cute.int64) if integers[0] is cute.uint32 else number
    return number


def _fits(number: cute.Scalar, dtype: cute.DType) -> bool:
    own = _type_of(number)
    return bool(max(dtype.min, own.min) <= number <= min(dtype.max, own.max))


def _check_ints_fit(
    function: ScalarFunction,
    operands: Mapping[str, ArrayOrScalar],
    returned: cute.DType,
    out: cute.Tensor | None,
) -> None:
    """Refuse an int that has widened the result beyond its type: that of `out`, or torch's."""
    ints = {
        name: x
        for name, x in operands.items()
        if not isinstance(x, cute.Tensor) and _type_of(x) in _PYTHON_INTS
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


class _TypeFound(BaseException):
    """Ends a trace, with the type of the function's result, before it becomes a launch."""


def _returned_type(function: ScalarFunction, operands: Sequence[ArrayOrScalar]) -> cute.DType:
    def infer_type(operands: tuple[ArrayOrScalar, ...]) -> None:
        firsts = [
            cute.make_rmem_tensor(1, x.dtype)[0] if isinstance(x, cute.Tensor) else x
            for x in operands
        ]
        raise _TypeFound(_type_of(function(*firsts)))

    try:
        cute.kernel(infer_type).launch(tuple(operands), grid=1, block=1)
    except _TypeFound as returned:
        return returned.args[0]
    raise AssertionError("the trace always ends with the type")


def _result_type(returned: cute.DType, dtypes: set[cute.DType]) -> cute.DType:
    floats = [dtype for dtype in dtypes if dtype.is_float]
    return floats[0] if returned is cute.float32 and len(floats) == 1 else returned


def _empty_like(
    shape: tuple[cute.Int, ...], dtype: cute.DType, arrays: list[cute.Tensor]
) -> cute.Tensor:
    """Return a dense array laid out as the first operand that is not broadcast."""
    order = cute.static(_memory_order, shape, tuple(x.layout.stride for x in arrays))
    strides = [math.prod(shape[j] for j in order[: order.index(i)]) for i in range(len(shape))]
    return cute.empty(shape, dtype, like=arrays[0], strides=tuple(strides))


def _memory_order(shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    row_major = range(len(shape))[::-1]
    moving = {i for i, n in enumerate(shape) if n > 1}
    for own in strides:
        if all(own[i] for i in moving):
            order = (i for i in fastest_first(own) if i in moving)
            return tuple(next(order) if i in moving else i for i in row_major)
    return tuple(row_major)
