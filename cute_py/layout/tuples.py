"""Int tuples: an integer, or a tuple of int tuples. Shapes, strides and coordinates are these."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from cute_py.arithmetic import Bool, DynamicInt, Int
from cute_py.errors import LayoutError
from cute_py.layout.integers.queries import (
    Immutable,
    all_of,
    as_integer,
    divide_up,
    has_symbols,
    if_multiple,
    is_one,
    known_equal,
    known_multiple,
    known_range,
    static_if_known,
    times,
)

IntTuple: TypeAlias = Int | tuple["IntTuple", ...]
"""A shape, or a coordinate. Results whose nesting depends on values are annotated `Any`."""
Coord: TypeAlias = Int | tuple["Coord", ...] | None
"""A coordinate in which None, CuTe's underscore, keeps a mode."""

# Far beyond any real layout, and far below Python's recursion limit.
MAX_DEPTH = 32


def check_depth(depth: int) -> None:
    """Refuse a tuple that lies inside `depth` others, if that is too deep."""
    if depth >= MAX_DEPTH:
        raise LayoutError(f"tuples may be nested at most {MAX_DEPTH} deep")


def as_int_tuple(value: object, role: str = "an entry of an int tuple", depth: int = 0) -> Any:
    """Return user input with lists, arrays and `torch.Size` as tuples, and NumPy ints as ints."""
    if type(value) is int:
        return value
    if isinstance(value, np.ndarray):
        if value.ndim > 1:
            raise LayoutError(
                f"an array of shape {value.shape} is no tuple of integers",
                "Pass its `.shape`, or make it a tensor with cute.from_dlpack.",
            )
        value = value.tolist()
    if isinstance(value, (tuple, list)):
        check_depth(depth)
        return tuple([as_int_tuple(entry, role, depth + 1) for entry in value])
    return as_integer(value, role)


def as_shape(value: object) -> Any:
    """Return user input as an int tuple of extents, none of them negative."""
    shape = transform_leaf(static_if_known, as_int_tuple(value, "an extent"))
    for extent in leaves(shape):
        if not isinstance(extent, DynamicInt) and known_range(extent)[1] < 0:
            raise LayoutError(f"the shape {show(shape)} has the negative extent {extent}")
    return shape


def show(value: object) -> str:
    """Return an int tuple, coordinate or tiler as CuTe prints it."""
    if isinstance(value, (tuple, list)):
        return f"({','.join(map(show, value))})"
    return "_" if value is None else str(value)


def wrap(value: object) -> tuple[Any, ...]:
    """Return the top-level modes of `value`; an integer is its own only mode."""
    return value if type(value) is tuple else (value,)


def leaves(value: object) -> tuple[Any, ...]:
    """Return the integers of `value` from left to right, always as a flat tuple.

    >>> leaves((2, (3, 4))), leaves(5)
    ((2, 3, 4), (5,))
    """
    if not isinstance(value, (tuple, list)):
        return (value,)
    flat: list[object] = []
    for entry in value:
        if type(entry) is int:
            flat.append(entry)
        else:
            flat += leaves(entry)
    return tuple(flat)


def unflatten(flat: Iterable[object], profile: object) -> Any:
    """Return the values of `flat` nested like `profile`, which undoes `leaves`.

    >>> unflatten((1, 2, 3), (0, (0, 0)))
    (1, (2, 3))
    """
    values = tuple(flat)
    if len(values) != len(leaves(profile)):
        raise LayoutError(f"cannot nest the {len(values)} values {show(values)} as {show(profile)}")
    remaining = iter(values)
    return transform_leaf(lambda _: next(remaining), profile)


def transform_leaf(function: Callable[[Any], object], value: object) -> Any:
    """Return `value` with each leaf replaced by `function` of it."""
    if isinstance(value, (tuple, list)):
        return tuple([transform_leaf(function, mode) for mode in value])
    return function(value)


def product(value: IntTuple | Sequence[IntTuple]) -> int | Any:
    """Return the product of all the integers of `value`.

    >>> product((2, (3, 4)))
    24
    """
    if type(value) is int:
        return value
    if not isinstance(value, (tuple, list)):
        return as_integer(value, "an extent")
    result: Int = 1
    for entry in value:
        if type(entry) is int and type(result) is int:
            result *= entry
        else:
            result = times(result, product(entry))
    return result


def product_each(value: IntTuple) -> tuple[int | Any, ...]:
    """Return the size of each top-level mode.

    >>> product_each(((2, 3), 4))
    (6, 4)
    """
    return tuple(map(product, wrap(as_int_tuple(value))))


def congruent(a: object, b: object) -> bool:
    """Return whether two int tuples, or the shapes of layouts or tensors, are nested alike.

    >>> congruent((4, (2, 3)), (1, (4, 8))), congruent((4, 6), (4, (2, 3)))
    (True, False)
    """
    return weakly_congruent(a, b) and weakly_congruent(b, a)


def weakly_congruent(a: object, b: object) -> bool:
    """Return whether `b` is nested like `a`, and perhaps further where `a` has integers.

    >>> weakly_congruent((1, 1), (4, (2, 3))), weakly_congruent((4, (2, 3)), (1, 1))
    (True, False)
    """
    a, b = _shape_of(a), _shape_of(b)
    if not isinstance(a, tuple | list):
        return True
    return isinstance(b, tuple | list) and len(a) == len(b) and all(map(weakly_congruent, a, b))


def compatible(a: object, b: object) -> Bool:
    """Return whether the shapes have one size and every coordinate of `a` is one of `b`.

    >>> compatible((6, 4), ((2, 3), 4)), compatible(((2, 3), 4), (6, 4))
    (True, False)
    """
    a, b = _shape_of(a), _shape_of(b)
    if isinstance(a, (tuple, list)):
        return isinstance(b, (tuple, list)) and len(a) == len(b) and all_of(map(compatible, a, b))
    sizes = [product(as_int_tuple(x, "an extent")) for x in (a, b)]
    return known_equal(*sizes) if has_symbols(sizes) else sizes[0] == sizes[1]


def _shape_of(value: object) -> object:
    """Return the shape of a layout or tensor, and any other nested value as it is."""
    if isinstance(value, str | float | dict):
        raise LayoutError(f"an int tuple or a layout is needed here, not {value!r}")
    holds_layout = isinstance(value, Immutable) or hasattr(value, "layout")
    return getattr(value, "shape", value) if holds_layout else value


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Int, b: IntTuple) -> Int: ...
@overload
def ceil_div(a: tuple[IntTuple, ...], b: IntTuple) -> tuple[Any, ...]: ...
def ceil_div(a: IntTuple, b: IntTuple) -> IntTuple:
    """Return `a / b` rounded up: mode by mode for two tuples, with missing divisors taken as 1.

    An integer divides a tuple as a whole, from the left, and not each of its modes.

    >>> ceil_div(-7, 2), ceil_div((100, 64), (32, 32)), ceil_div((2, 32), 2)
    (-3, (4, 2), (1, 32))
    """
    return _divide(as_int_tuple(a), as_int_tuple(b), exact=False)


def shape_div(a: IntTuple, b: IntTuple) -> Any:
    """Return `ceil_div(a, b)`, but refuse unless at each step one integer divides the other.

    >>> shape_div((4, 6), 8)
    (1, 3)
    """
    return _divide(as_int_tuple(a), as_int_tuple(b), exact=True)


def _divide(a: IntTuple, b: IntTuple, exact: bool) -> IntTuple:
    if not isinstance(a, tuple):
        b = product(b)
        if exact and not (known_multiple(a, b) or known_multiple(b, a)):
            ordered = (b, a) if type(a) is int else (a, b)
            raise LayoutError(
                f"shape_div needs one of {a} and {b} to be a known multiple of the other",
                f"Use ceil_div to round up. {if_multiple(*ordered)}".strip(),
            )
        return divide_up(a, b)
    if isinstance(b, tuple):
        if len(b) > len(a):
            raise LayoutError(f"cannot divide {show(a)} by {show(b)}, which has more modes")
        return tuple([_divide(x, y, exact) for x, y in zip(a, b, strict=False)]) + a[len(b) :]
    result = []
    for mode in a:
        result.append(_divide(mode, b, exact))
        extent = product(mode)
        b = 1 if is_one(b) or known_multiple(extent, b) else divide_up(b, extent)
    return tuple(result)


@overload
def round_up(a: int, b: int) -> int: ...
@overload
def round_up(a: Int, b: IntTuple) -> Int: ...
@overload
def round_up(a: tuple[IntTuple, ...], b: IntTuple) -> tuple[Any, ...]: ...
def round_up(a: IntTuple, b: IntTuple) -> IntTuple:
    """Return `a` rounded up to a multiple of `b`, mode by mode. Missing multiples are 1.

    >>> round_up(100, 32), round_up((100, 7, 3), (32, 8))
    (128, (128, 8, 3))
    """
    a, b = as_int_tuple(a), as_int_tuple(b)
    if not isinstance(a, tuple) and not isinstance(b, tuple):
        return times(ceil_div(a, b), b)
    if not isinstance(a, tuple) or not isinstance(b, tuple) or len(b) > len(a):
        raise LayoutError(f"cannot round {show(a)} up to {show(b)}: give one multiple for a mode")
    return tuple(round_up(x, y) for x, y in zip(a, b, strict=False)) + a[len(b) :]
