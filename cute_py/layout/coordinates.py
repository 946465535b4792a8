"""Between coordinates and offsets: the evaluation of a shape and a stride."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, TypeVar

import numpy as np

from cute_py.arithmetic import Bool, Int
from cute_py.errors import LayoutError
from cute_py.layout.basis import Basis, CoordVector, Stride, is_vector
from cute_py.layout.integers.queries import (
    as_index,
    as_integer,
    floor_divide,
    has_symbols,
    if_multiple,
    is_integer,
    is_one,
    is_static,
    is_symbolic,
    is_zero,
    known_multiple,
    known_sign,
    plus,
    remainder,
    static_if_known,
    symbols,
    times,
)
from cute_py.layout.tuples import (
    IntTuple,
    as_int_tuple,
    as_shape,
    check_depth,
    leaves,
    show,
    transform_leaf,
    unflatten,
)

T = TypeVar("T")


def as_stride(value: object, depth: int = 0) -> Stride:
    """Return user input as an int tuple of strides, which may be basis strides."""
    if type(value) is int or is_vector(value):
        return value
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, (tuple, list)):
        check_depth(depth)
        return tuple([as_stride(entry, depth + 1) for entry in value])
    return static_if_known(as_integer(value, "a stride"))


def check_congruent(shape: IntTuple, stride: Stride) -> None:
    """Refuse a stride that is not nested like its shape."""
    if transform_leaf(lambda _: 0, shape) != transform_leaf(lambda _: 0, stride):
        raise LayoutError(
            f"the shape {show(shape)} and the stride {show(stride)} are not nested alike",
            "Give one stride for each extent.",
        )


def prefix_product(extents: Sequence[Int], start: Int = 1) -> list[Int]:
    """Return `start` times the product of the extents before each one."""
    products = [start] if extents else []
    for extent in extents[:-1]:
        products.append(times(products[-1], extent))
    return products


def compact_stride(shape: object, *, reverse: bool = False, start: Int = 1) -> Any:
    """Return strides that leave no gaps, the first mode fastest, or the last if `reverse`."""
    extents = leaves(shape)[:: -1 if reverse else 1]
    strides = prefix_product(extents, start)
    for position, extent in enumerate(extents):
        if type(extent) is int and extent == 1:
            strides[position] = 0
    return unflatten(strides[:: -1 if reverse else 1], shape)


def evaluate(coord: object, shape: IntTuple, stride: Stride) -> Any:
    """Return the offset of `coord`, in which None counts as 0."""
    offset: object = _offset(coord, shape, stride)
    return CoordVector(offset.entries) if type(offset) is Basis else offset


def _offset(coord: Any, shape: IntTuple, stride: Any) -> Int:
    total: Int = 0
    if type(coord) is not int:
        if coord is None:
            return 0
        if is_vector(coord):
            coord = _padded(coord.entries, shape)
        if isinstance(coord, (tuple, list)):
            for entry, extent, step in match_modes(coord, shape, stride):
                total = plus(total, _offset(entry, extent, step))
            return total
        coord = as_index(coord, "a coordinate")
    if type(shape) is not tuple:
        return 0 if is_zero(stride) and not is_static(coord) else times(stride, coord)
    extents, steps = leaves(shape), leaves(stride)
    if type(coord) is int or is_static(coord):
        for digit, step in zip(_digits(coord, extents), steps, strict=True):
            total = plus(total, times(step, digit))
        return total
    index, sign = _magnitude_and_sign(coord) if len(extents) > 1 else (coord, 1)
    return times(_dynamic_offset(index, extents, steps), sign)


def _magnitude_and_sign(index: Int) -> tuple[Int, Int]:
    """C++ divides towards zero, so a negative index mirrors the digits of a positive one."""
    if isinstance(index, np.ndarray):
        return (abs(index), np.sign(index)) if (index < 0).any() else (index, 1)
    if is_symbolic(index):  # The symbols of an index, unlike those of an extent, may be 0.
        return (-index, -1) if symbols().bounds(index, 0)[1] <= 0 else (index, 1)
    if known_sign(index) is None:
        return abs(index), 1 - 2 * (index < 0)
    return (-index, -1) if known_sign(index) == -1 else (index, 1)


def _padded(entries: IntTuple, shape: IntTuple) -> IntTuple:
    """Return a vector's entries with the trailing zeros that it leaves out, at every level."""
    if type(entries) is not tuple or type(shape) is not tuple or len(entries) > len(shape):
        return entries
    return tuple(map(_padded, entries, shape)) + (0,) * (len(shape) - len(entries))


def _dynamic_offset(index: Int, extents: tuple[Int, ...], steps: tuple[Int, ...]) -> Int:
    """Evaluate a flat layout at a dynamic index from 0 up, computing only the digits in use."""
    total: Int = 0
    below: Int = 1
    for position, (extent, step) in enumerate(zip(extents, steps, strict=True)):
        last = position == len(extents) - 1 or is_zero(extent)
        if is_one(extent) and not last:
            if isinstance(step, Basis | CoordVector):  # the result is still a vector
                total = plus(total, step * 0)
            continue
        if not is_zero(step):
            digit = index if is_one(below) else floor_divide(index, below)
            total = plus(total, times(step, digit if last else remainder(digit, extent)))
        if last:
            break
        below = times(below, extent)
    return total


def _digits(index: Int, extents: tuple[Int, ...]) -> list[Int]:
    """Return `index` in the mixed radix `extents`. The last digit takes whatever is left."""
    sign: Int = 1
    if (type(index) is not int or index < 0) and len(extents) > 1:
        index, sign = _magnitude_and_sign(index)
    digits: list[Int] = []
    for extent in extents[:-1]:
        if is_one(extent) or is_zero(index):
            digits.append(0)
        elif is_zero(extent):
            digits.append(index)
            index = 0
        elif type(index) is int and type(extent) is int:
            index, digit = divmod(index, extent)
            digits.append(digit)
        else:
            digits.append(remainder(index, extent))
            index = floor_divide(index, extent)
    if extents:
        digits.append(index)
    return digits if is_one(sign) else [times(digit, sign) for digit in digits]


def match_modes(
    coord: Sequence[T], shape: IntTuple, stride: Any
) -> Iterator[tuple[T, IntTuple, Any]]:
    """Pair each entry of a tuple coordinate with its mode's shape and stride."""
    if type(shape) is not tuple:
        shape, stride = (shape,), (stride,)
    if len(coord) != len(shape):
        raise LayoutError(
            f"the coordinate {show(coord)} has {len(coord)} modes, "
            f"but the shape {show(shape)} has {len(shape)}",
            "Give one entry for each mode, or a single index for all of them.",
        )
    return zip(coord, shape, stride, strict=True)


def has_underscore(coord: object) -> bool:
    """Return whether `coord` holds a None, which makes it a slice."""
    if isinstance(coord, (tuple, list)):
        return any(map(has_underscore, coord))
    return coord is None


def kept_modes(coord: object, shape: IntTuple, stride: Stride) -> tuple[Any, Any]:
    """Return the shape and stride of the modes at which `coord` is None."""
    if coord is None:
        return shape, stride
    shapes: list[IntTuple] = []
    strides: list[Stride] = []
    if isinstance(coord, (tuple, list)):
        for entry, extent, step in match_modes(coord, shape, stride):
            kept = ((extent,), (step,)) if entry is None else kept_modes(entry, extent, step)
            shapes += kept[0]
            strides += kept[1]
    return tuple(shapes), tuple(strides)


def crd2idx(
    coord: IntTuple | Sequence[IntTuple], shape: IntTuple, stride: Stride | None = None
) -> int | Any:
    """Return the offset of `coord`; without `stride`, its index with the first mode fastest.

    >>> crd2idx((1, 2), (2, 4)), crd2idx((1, 2), (2, 4), (4, 1))
    (5, 6)
    """
    shape = as_shape(shape)
    if has_underscore(coord):
        raise LayoutError(f"the slice {show(coord)} has no one index", "Use slice_and_offset.")
    if stride is None:
        return evaluate(coord, shape, unflatten(prefix_product(leaves(shape)), shape))
    stride = as_stride(stride)
    check_congruent(shape, stride)
    return evaluate(coord, shape, stride)


def idx2crd(index: IntTuple | np.ndarray, shape: IntTuple, stride: IntTuple | None = None) -> Any:
    """Return the coordinate nested like `shape` that `crd2idx` takes to `index`.

    A stride must be compact: its offsets are 0, 1, 2... in some order.

    >>> idx2crd(7, (2, (6, 2))), idx2crd(6, (2, 4), (4, 1))
    ((1, (3, 0)), (1, 2))
    """
    shape = as_shape(shape)
    if stride is not None:
        stride = as_int_tuple(stride, "a stride")
        check_congruent(shape, stride)
    if isinstance(index, (tuple, list)):
        modes = match_modes(index, shape, shape if stride is None else stride)
        coord = tuple(idx2crd(i, s, None if stride is None else d) for i, s, d in modes)
        return coord if type(shape) is tuple else coord[0]
    index = as_index(index, "a coordinate")
    if stride is None:
        return unflatten(_digits(index, leaves(shape)), shape)
    if has_symbols((index, shape, stride)):
        _check_nested(shape, stride)
    digits = [
        0 if _is_trivial(extent, step) else remainder(floor_divide(index, step), extent)
        for extent, step in zip(leaves(shape), leaves(stride), strict=True)
    ]
    coord = unflatten(digits, shape)
    if type(index) is int and is_static((shape, stride)) and _offset(coord, shape, stride) != index:
        raise LayoutError(
            f"idx2crd finds no coordinate of {show(shape)}:{show(stride)} at offset {index}",
            "The strides must be compact, and the offset less than the size.",
        )
    return coord


def _is_trivial(extent: Int, step: Int) -> bool:
    return is_one(extent) or is_zero(extent) or is_zero(step)


def _check_nested(shape: IntTuple, stride: IntTuple) -> None:
    """Refuse modes that `idx2crd` cannot tell apart, since a formula cannot be tried out."""
    modes = [m for m in zip(leaves(shape), leaves(stride), strict=True) if not _is_trivial(*m)]
    for a, b in combinations(modes, 2):
        if not (known_multiple(b[1], times(*a)) or known_multiple(a[1], times(*b))):
            lower, upper = (b, a) if known_multiple(a[1], b[1]) else (a, b)
            raise LayoutError(
                f"idx2crd needs compact strides, which {show(shape)}:{show(stride)} may not have",
                if_multiple(upper[1], times(*lower)),
            )


def elem_less(a: IntTuple, b: IntTuple) -> Bool:
    """Return whether each entry of `a` is less than that of `b`; in a kernel, at run time.

    >>> elem_less((3, 7), (4, 8)), elem_less((3, 8), (4, 8))
    (True, False)
    """
    a, b = (as_int_tuple(x.entries if is_vector(x) else x, "an entry") for x in (a, b))
    if is_integer(a) and is_integer(b):
        return a < b
    if not isinstance(a, tuple) or not isinstance(b, tuple) or len(a) != len(b):
        raise LayoutError(f"cannot compare {show(a)} with {show(b)}, which is nested otherwise")
    holds: Bool = True
    for x, y in zip(a, b, strict=True):
        holds = holds & elem_less(x, y)
    return holds
