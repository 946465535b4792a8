"""What reductions share: their operations, their order, and the modes that they run along."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cute_py.errors import LayoutError, TraceError
from cute_py.layout import IntTuple, Layout, leaves, size, unflatten, wrap
from cute_py.tensor.dtypes import DType, float32, int32

T = TypeVar("T")

KNOWN: dict[object, str] = {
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


def types(function: object, dtype: DType) -> tuple[DType, DType]:
    """Return the type in which elements of `dtype` are combined, and that of the result."""
    if function in KNOWN and dtype.is_float and dtype.bits < 32:
        return float32, dtype
    if function is operator.add and dtype.bits < 32:
        return int32, int32
    return dtype, dtype


def neutral(function: object, dtype: DType) -> int | Any:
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


def fold(combine: Callable[[T, T], T], values: Sequence[T]) -> T:
    """Combine neighbours in a balanced tree, which keeps their order and has short chains."""
    if len(values) == 1:
        return values[0]
    half = (len(values) + 1) // 2
    return combine(fold(combine, values[:half]), fold(combine, values[half:]))


def group(shape: IntTuple, modes: IntTuple | None) -> tuple[IntTuple, Layout, list[int]]:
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
