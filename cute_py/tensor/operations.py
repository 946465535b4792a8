"""The rules of broadcasting and of reductions, which tensors on the host and in kernels share."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cute_py import layout as algebra
from cute_py.errors import LayoutError, TraceError
from cute_py.layout import IntTuple, Layout, leaves, product_each, size, unflatten, wrap
from cute_py.tensor.dtypes import DType, float32, int32

T = TypeVar("T")

COMMUTATIVE: dict[object, str] = {
    operator.add: "add", max: "max", min: "min",
    operator.and_: "and", operator.or_: "or", operator.xor: "xor",
}  # fmt: skip
"""The operations that are known to commute, with their names in PTX and in the IR."""
_SPELLINGS: dict[object, object] = {"sum": operator.add, sum: operator.add, "max": max, "min": min}


def as_operation(op: object) -> Callable[..., Any]:
    """Return the function of two values that `op` stands for."""
    function = _SPELLINGS.get(op, op) if isinstance(op, str) or callable(op) else None
    if not callable(function):
        raise TraceError(
            f'a reduction is "sum", "max", "min" or a function of two values, not {op!r}'
        )
    return function


def accumulator_types(function: object, dtype: DType) -> tuple[DType, DType]:
    """Return the type in which elements of `dtype` are combined, and that of the result."""
    if function in COMMUTATIVE and dtype.is_float and dtype.bits < 32:
        return float32, dtype
    if function is operator.add and dtype.bits < 32:
        return int32, int32
    return dtype, dtype


def identity_element(function: object, dtype: DType) -> int | Any:
    """Return the element that stands in for those in the overhang."""
    if function in (operator.add, operator.or_, operator.xor):
        return 0
    if function not in (max, min):
        raise TraceError(
            "this tile may overhang, and the function has no known neutral element",
            "Reduce `tile.load(fill=...)`.",
        )
    if dtype.is_float and dtype.bits > 8:
        return -math.inf if function is max else math.inf
    return dtype.min if function is max else dtype.max


def tree_reduce(combine: Callable[[T, T], T], values: Sequence[T]) -> T:
    """Combine neighbours in a balanced tree, which keeps their order and has short chains."""
    if len(values) == 1:
        return values[0]
    half = (len(values) + 1) // 2
    return combine(tree_reduce(combine, values[:half]), tree_reduce(combine, values[half:]))


def reduction_groups(shape: IntTuple, modes: IntTuple | None) -> tuple[IntTuple, Layout, list[int]]:
    """Return the shape of a reduction along `modes` (None for all), its `starts` and `steps`.

    Element i of the result combines the elements at `starts(i) + step`.
    """
    extents = leaves(shape)
    reduced = list(range(len(extents))) if modes is None else _leaves_in(shape, modes)
    strides = tuple(size(extents[:i]) for i in range(len(extents)))
    kept = tuple(1 if i in reduced else n for i, n in enumerate(extents))
    along = Layout(tuple(n if i in reduced else 1 for i, n in enumerate(extents)), strides)
    return unflatten(kept, shape), Layout(kept, strides), [along(i) for i in range(size(along))]


def _leaves_in(shape: IntTuple, modes: IntTuple) -> list[int]:
    """Return the positions, among the leaves of `shape`, of those that lie in `modes`."""
    positions: list[int] = []
    for path in modes if isinstance(modes, tuple | list) else (modes,):
        part = unflatten(range(len(leaves(shape))), shape)
        for step in path if isinstance(path, tuple | list) else (path,):
            if type(step) is not int or not -len(wrap(part)) <= step < len(wrap(part)):
                raise LayoutError(f"the shape {shape} has no mode {path!r}")
            part = wrap(part)[step]
        positions += leaves(part)
    if len(set(positions)) < len(positions):
        raise LayoutError(
            f"{modes} names a mode of {shape} twice",
            "A path to a nested mode is a tuple inside the tuple of modes: ((0, 1), 2).",
        )
    return positions


def common_shape(*shapes: IntTuple) -> IntTuple:
    """Return the shape to which modes of extent 1 are broadcast. Nesting matters only for those.

    >>> common_shape((4, 1), (1, 3)), common_shape(((2, 2), 4), ((1, 2), 1))
    ((4, 3), ((2, 2), 4))
    """
    return functools.reduce(_broadcast, shapes)


def _broadcast(a: IntTuple, b: IntTuple) -> IntTuple:
    left, right = product_each(a), product_each(b)
    if len(left) == len(right):
        is_nested = isinstance(a, tuple) or isinstance(b, tuple)
        shape = _broadcast_modes(wrap(a), wrap(b)) if is_nested else _broadcast_mode(a, b)
        if isinstance(a, tuple) != isinstance(b, tuple) and shape and size(shape) == size(a):
            shape = a
    elif size(a) == 1 or size(b) == 1:
        shape = a if size(b) == 1 else b
    else:
        shape = a if _same_but_for_ones(left, right) else None
    if shape is None:
        raise LayoutError(
            f"the shapes {a} and {b} do not match, nor does one clearly stretch to the other",
            "Give both the same modes, with extent 1 in those that should stretch.",
        )
    return shape


def _same_but_for_ones(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    """Whether extents of different ranks pair up in just one way."""
    short, long = sorted((left, right), key=len)
    without_ones = tuple(n for n in long if n != 1)
    return short in (without_ones, long[: len(short)]) and size(short) == size(long)


def _broadcast_modes(a: tuple[IntTuple, ...], b: tuple[IntTuple, ...]) -> IntTuple | None:
    modes = tuple(mode for mode in map(_broadcast_mode, a, b) if mode is not None)
    return modes if len(modes) == len(a) else None


def _broadcast_mode(a: IntTuple, b: IntTuple) -> IntTuple | None:
    if size(a) == 1 or size(b) == 1:
        return a if size(b) == 1 else b
    broadcast = None
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        broadcast = _broadcast_modes(a, b)
    if size(a) != size(b):
        return broadcast
    # Inside a mode, (2, 1) with (1, 2) could be two elements or four.
    return a if broadcast is None or size(broadcast) == size(a) else None


def source_index(shape: IntTuple, target: IntTuple) -> Layout:
    """Return the layout from an index in `target` to the index in `shape` that is broadcast to it.

    >>> print(source_index((1, 3), (4, 3)))
    (4,3):(0,1)
    """
    return algebra.coalesce(_source_index(Layout(shape), target))


def _source_index(index: Layout, target: IntTuple) -> Layout:
    if size(index) == size(target):
        return index
    if size(index) == 1:
        return Layout(size(target), 0)
    return algebra.make_layout(*map(_source_index, index, wrap(target)))
