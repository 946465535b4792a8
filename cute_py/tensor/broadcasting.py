"""Broadcasting among the nested shapes of the operands of elementwise arithmetic."""

from __future__ import annotations

import functools

from cute_py.errors import LayoutError
from cute_py.layout import IntTuple, Layout, coalesce, make_layout, product_each, size, wrap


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
    return coalesce(_source_index(Layout(shape), target))


def _source_index(index: Layout, target: IntTuple) -> Layout:
    if size(index) == size(target):
        return index
    if size(index) == 1:
        return Layout(size(target), 0)
    return make_layout(*map(_source_index, index, wrap(target)))
