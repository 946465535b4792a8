"""`elementwise` and `gelu`, which read and write each element once at the speed of a copy."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import cute_py as cute
from cute_py.hardware import VECTOR_BITS, VECTOR_BYTES
from cute_py.ops import checks, modes
from cute_py.ops.modes import modes_of, shape_of, with_modes

ArrayOrScalar = cute.Tensor | cute.Scalar
Operands = Sequence[ArrayOrScalar]
Named = Mapping[str, ArrayOrScalar]
ScalarFunction = Callable[..., cute.Scalar]

_THREADS = 256
_MAX_VECTORS = 8  # of a thread
_PYTHON_INTS = (cute.int32, cute.int64)  # the types that they have as arguments

# A weighted minimax fit of log2(erfc(t / √2) / 2), the highest power first: within 4e-5 up to 4.5.
_LOG_TAIL = (
    -9.9131532e-7,
    4.290918e-5,
    -7.7309089e-4,
    7.86563e-3,
    -0.05264263,
    -0.45971547,
    -1.1508409,
    -1.0,
)
_TAIL_END = 15.0  # where the tail has underflowed
_SLOPE = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)


@cute.jit
def elementwise(
    fn: ScalarFunction, *tensors: cute.ArrayLike | cute.Scalar, out: cute.ArrayLike | None = None
) -> Any:
    """Return `fn` of each element of arrays and numbers, which broadcast, in one kernel.

    `fn` takes one number for each operand, and may branch. Narrow floats reach it as float32, and
    its result is rounded once. `out` may be one of the arrays. It has no gradient.

    >>> import numpy as np
    >>> elementwise(lambda x, y: x if x > y else 0, np.arange(3), np.array([[0], [1]]))
    array([[0, 1, 2],
           [0, 0, 2]])
    """
    named = {f"tensors[{i}]": x for i, x in enumerate(tensors)}
    return _map("elementwise", fn, named, out)


def _map(operation: str, fn: object, named: Mapping[str, object], out: object) -> cute.Tensor:
    """Check the operands, allocate the result unless it is `out`, launch, and return it."""
    checks.check_on_host(operation)
    function = _in_compute_types(fn, len(named))
    given = {
        name: x if checks.is_number(x) else checks.checked_array(operation, name, x)
        for name, x in named.items()
    }
    arrays = {name: x for name, x in given.items() if isinstance(x, cute.Tensor)}
    if not arrays:
        raise cute.LaunchError(f"{operation} needs at least one array after the function")
    shape = checks.broadcast_shape("shapes", [shape_of(x) for x in arrays.values()])
    dtypes = {x.dtype for x in arrays.values()}
    operands = [
        with_modes(x, *modes.broadcast_modes(modes_of(x), shape))
        if isinstance(x, cute.Tensor)
        else _weakly_typed(x, dtypes)
        for x in given.values()
    ]
    dtype = _returned_type(function, operands)
    floats = [x for x in dtypes if x.is_float]
    dtype = floats[0] if dtype is cute.float32 and len(floats) == 1 else dtype
    out = None if out is None else checks.checked_out(operation, out, shape)
    if dtype.is_integer:
        _check_ints_fit(function, dict(zip(named, operands, strict=True)), dtype, out)
    if out is None:
        views = [x for x in operands if isinstance(x, cute.Tensor)]
        order = cute.static(_memory_order, shape, *(x.layout.stride for x in views))
        strides = modes.dense_strides(shape, order)
        out = cute.from_dlpack(cute.empty(shape, dtype, like=views[0], strides=strides))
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
    return dtype.is_float and dtype is not dtype.accumulator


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


def _through_map(function: ScalarFunction, number: cute.Scalar) -> cute.Scalar:
    """Call a function of one number by `map`, which is what lets it branch."""
    held = cute.make_rmem_tensor(1, _type_of(number))
    held[0] = number
    return held.map(function)[0]


def _type_of(number: object) -> cute.DType:
    if hasattr(number, "dtype"):
        return cute.as_dtype(number.dtype)
    return {bool: cute.bool_, int: cute.int32}.get(type(number), cute.float32)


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
    function: ScalarFunction, operands: Named, returned: cute.DType, out: cute.Tensor | None
) -> None:
    """Refuse an int that has widened the result beyond its type: that of `out`, or torch's."""
    numbers = {name: x for name, x in operands.items() if not isinstance(x, cute.Tensor)}
    ints = {name: x for name, x in numbers.items() if _type_of(x) in _PYTHON_INTS}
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


def _returned_type(function: ScalarFunction, operands: Operands) -> cute.DType:
    def element(x: ArrayOrScalar) -> cute.Scalar:
        return cute.make_rmem_tensor(1, x.dtype)[0] if isinstance(x, cute.Tensor) else x

    return checks.traced_result(lambda x: _type_of(function(*map(element, x))), tuple(operands))


def _memory_order(shape: Sequence[int], *strides: Sequence[int]) -> tuple[int, ...]:
    """Return the modes, fastest first, of the first operand that is not broadcast."""
    row_major = range(len(shape))[::-1]
    moving = {i for i, n in enumerate(shape) if n > 1}
    for own in strides:
        if all(own[i] for i in moving):
            order = (i for i in modes.fastest_first(own) if i in moving)
            return tuple(next(order) if i in moving else i for i in row_major)
    return tuple(row_major)


@cute.jit
def gelu(
    x: cute.ArrayLike,
    approximate: Literal["none", "tanh"] = "none",
    *,
    out: cute.ArrayLike | None = None,
) -> Any:
    """Return `x` times the normal distribution at `x`, or with "tanh", the usual approximation.

    >>> import numpy as np
    >>> gelu(np.array([-1, 0, 1], np.float16))
    array([-0.1587,  0.    ,  0.8413], dtype=float16)
    """
    x = checks.checked_array("gelu", "x", x, checks.FLOATS)
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise cute.LaunchError(
            f'`approximate` is "none" or "tanh", not {cute.static(approximate)!r}'
        )
    dtype = x.dtype if out is None else checks.checked_out("gelu", out, shape_of(x), x.dtype).dtype
    exact = _gelu_by_polynomial if dtype.bits == 16 else cute.math.gelu
    function = exact if approximate == "none" else _gelu_by_tanh
    return _map("gelu", function, {"x": x}, out)


def _gelu_by_polynomial(x: cute.Scalar) -> cute.Scalar:
    """Return gelu well enough for 16 bits, in half the instructions of `erf`."""
    distance: cute.Scalar = min(abs(x), _TAIL_END)
    exponent: cute.Scalar = _LOG_TAIL[0]
    for coefficient in _LOG_TAIL[1:]:
        exponent = cute.math.fma(exponent, distance, coefficient)
    return cute.math.fma(-distance, cute.math.exp2(exponent, approx=True), max(x, 0))


def _gelu_by_tanh(x: cute.Scalar) -> cute.Scalar:
    """Use (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which does not cancel for negative `x`."""
    power = cute.math.exp2(x * cute.math.fma(x * x, 0.044715 * _SLOPE, _SLOPE), approx=True)
    return cute.math.divide(x, 1 + power, approx=True)


def apply(function: ScalarFunction, operands: Operands, out: cute.Tensor) -> None:
    """Launch `out = function(*operands)`. Each is a number or a tensor with the shape of `out`."""
    body = [out, *operands]
    tensors = {place: x for place, x in enumerate(body) if isinstance(x, cute.Tensor)}
    (length, *steps), *outer = modes.common_modes(modes_of(*tensors.values()), len(tensors))
    widest = max(x.dtype.bits for x in tensors.values())
    width = VECTOR_BITS // widest if steps[0] == 1 and out.alignment >= VECTOR_BYTES else 1
    while outer and length % width != 0:  # only a tensor of one mode has its tail peeled
        width //= 2
    count = length // width
    tail = list(body) if width > 1 and not outer and length % width != 0 else []
    for i, ((place, tensor), step) in enumerate(zip(tensors.items(), steps, strict=True)):
        if step == 1 or step == 0:  # As Python ints, these give vectors and broadcasts.
            step = 1 if step == 1 else 0
        extents = (count, *(mode[0] for mode in outer))
        strides = (step * width, *(modes.assume_multiple(mode[1 + i], width) for mode in outer))
        body[place] = with_modes(tensor, (width, step), (extents, strides))
        if tail:
            layout = cute.Layout((1, length % width), (0, step))
            tail[place] = modes.offset_view(tensor, count * width * step, layout)
    vectors = min(VECTOR_BITS // (width * widest), _MAX_VECTORS)
    grid = cute.math.maximum(cute.ceil_div(cute.size(extents), _THREADS * vectors), 1)
    whole = tuple(body) if count > 0 else ()
    map_kernel.launch(
        function, whole, tuple(tail), vectors, grid=grid, block=_THREADS, overlap=True
    )


@cute.kernel
def map_kernel(
    function: ScalarFunction, body: Operands, tail: Operands, vectors: cute.Constexpr[int]
) -> None:
    """`body` and `tail` hold the result and then the operands, as (element, vector).

    This is not tile-level, since a tile cannot run on from one row into the next, and its padding
    would reach the function.
    """
    block = cute.block_idx().x
    thread = cute.thread_idx().x
    if body:
        indices = [(block * vectors + i) * _THREADS + thread for i in range(vectors)]
        _map_vectors(function, body, indices)
    if tail and block == 0:
        _map_vectors(function, tail, [thread])


@cute.jit
def _map_vectors(function: ScalarFunction, tensors: Operands, indices: list[cute.Int]) -> None:
    out, *operands = tensors
    assert isinstance(out, cute.Tensor)
    width, count = cute.product_each(out.shape)
    # All loads start before the first result is needed.
    loaded = [[_elements(x, index, index < count, width) for x in operands] for index in indices]
    for index, elements in zip(indices, loaded, strict=True):
        if index < count:  # the function only sees real elements, since it may divide or assert
            results = cute.make_rmem_tensor(width, out.dtype)
            for i in range(width):
                results[i] = function(*[own[i] for own in elements])
            out[None, index].store(results)


def _elements(
    operand: ArrayOrScalar, index: cute.Int, is_inside: cute.Bool, width: int
) -> cute.Tensor | list[cute.Scalar]:
    if not isinstance(operand, cute.Tensor):
        return [operand] * width
    vector = operand[None, index]
    step = operand.layout.stride[0]
    if isinstance(step, int) and step == 0:
        return [cute.make_tensor(vector, cute.Layout(1)).load(pred=is_inside)[0]] * width
    return vector.load(pred=is_inside)
