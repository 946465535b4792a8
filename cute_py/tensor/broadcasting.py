"""The shape in which the operands of elementwise arithmetic meet."""

from __future__ import annotations

import functools
from typing import Any

from cute_py.errors import LayoutError
from cute_py.layout import IntTuple, Layout, coalesce, make_layout, product_each, size


def common_shape(*shapes: IntTuple) -> IntTuple:
    """Return the shape to which modes of extent 1 stretch. Nesting matters only for those.

    >>> common_shape((4, 1), (1, 3)), common_shape(((2, 2), 4), ((1, 2), 1))
    ((4, 3), ((2, 2), 4))
    """
    return functools.reduce(_meet, shapes)


def _meet(a: Any, b: Any) -> IntTuple:
    left, right = product_each(a), product_each(b)
    if len(left) == len(right):
        shape = _meet_modes(a, b) if isinstance(a, tuple) == isinstance(b, tuple) else None
        if shape is None and isinstance(a, tuple) != isinstance(b, tuple):
            shape = _meet_modes(*(x if isinstance(x, tuple) else (x,) for x in (a, b)))
            shape = a if shape is not None and size(shape) == size(a) else shape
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
    return short in (tuple(n for n in long if n != 1), long[: len(short)]) and (
        size(short) == size(long)
    )


def _meet_modes(a: Any, b: Any) -> IntTuple | None:
    if not isinstance(a, tuple):
        return _meet_mode(a, b)
    modes: list[Any] = list(map(_meet_mode, a, b))
    return None if None in modes else tuple(modes)


def _meet_mode(a: Any, b: Any) -> IntTuple | None:
    if size(a) == 1 or size(b) == 1:
        return a if size(b) == 1 else b
    alike = isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b)
    stretched = _meet_modes(a, b) if alike else None
    if size(a) != size(b):
        return stretched
    # Inside a mode, (2, 1) with (1, 2) could be two elements or four.
    return a if stretched is None or size(stretched) == size(a) else None


def source_index(shape: IntTuple, target: IntTuple) -> Layout:
    """Return the layout from an index in `target` to the index in `shape` that stretches to it.

    >>> print(source_index((1, 3), (4, 3)))
    (4,3):(0,1)
    """
    return coalesce(_stretched(Layout(shape), target))


def _stretched(index: Layout, target: Any) -> Layout:
    if size(index) == size(target):
        return index
    if size(index) == 1:
        return Layout(size(target), 0)
    return make_layout(*map(_stretched, index, target))
