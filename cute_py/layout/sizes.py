"""The shape, stride, size, rank, depth and span of int tuples, layouts and tensors.

And the list of all offsets, for the rare small cases that the modes alone do not settle.
"""

from typing import Any

import numpy as np

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.basis import is_vector
from cute_py.layout.composed import ComposedLayout, LayoutLike, Shaped, inner_layout
from cute_py.layout.flat import filtered_modes, flat_modes, is_empty, require_offsets
from cute_py.layout.integers.queries import (
    divide_up,
    if_not_negative,
    is_static,
    is_symbolic,
    known_sign,
    plus,
    symbols,
    times,
)
from cute_py.layout.layout import Layout, require_layout
from cute_py.layout.swizzle import Swizzle, permuted_block
from cute_py.layout.tuples import as_int_tuple, leaves, product, show, wrap

MAX_ELEMENTS = 1 << 16

# An index, an extent or a sum of strides below this keeps every product within int64.
_MAX_FACTOR = 1 << 31


def shape(value: Shaped, *mode: int) -> Any:
    """Return the shape of a layout or tensor, or an int tuple itself. `mode` is a path into it.

    >>> layout = Layout((4, (2, 3)))
    >>> shape(layout, 1), rank(layout), depth(layout)
    ((2, 3), 2, 2)
    """
    value = getattr(value, "layout", value)
    result = value.shape if isinstance(value, (Layout, ComposedLayout)) else as_int_tuple(value)
    for index in mode:
        modes = wrap(result)
        if type(index) is not int or not -len(modes) <= index < len(modes):
            raise LayoutError(f"the shape {show(result)} has no mode {index!r}")
        result = modes[index]
    return result


def size(value: Shaped, *mode: int) -> int | Any:
    """Return the number of coordinates, of the whole or of the mode at the path `mode`.

    It is dynamic or symbolic if an extent is, which a type checker cannot know: hence the `Any`.

    >>> size(Layout((4, (2, 3)))), size((4, (2, 3)), 1), size((4, (2, 3)), 1, 0)
    (24, 6, 2)
    """
    return product(shape(value, *mode))


def rank(value: Shaped, *mode: int) -> int:
    """Return the number of top-level modes; an integer has one."""
    return len(wrap(shape(value, *mode)))


def depth(value: Shaped, *mode: int) -> int:
    """Return how deep the shape is nested; an integer has depth 0."""
    nested = shape(value, *mode)
    return 1 + max(map(depth, nested), default=0) if type(nested) is tuple else 0


def cosize(layout: LayoutLike) -> int | Any:
    """Return how many elements a layout spans: its greatest offset minus its least, plus 1.

    For a composed layout it is the greatest offset plus 1, which is the storage that it needs;
    if that is dynamic or very large, an upper bound.

    >>> cosize(Layout((4, 2), (1, 8))), cosize(Layout(4, -1))
    (12, 4)
    """
    whole = getattr(layout, "layout", layout)
    inner = inner_layout(whole, "cosize")
    modes = flat_modes(inner)
    if is_empty(modes):
        return 0
    if isinstance(whole, ComposedLayout):
        span = _composed_end(whole)
    else:
        least, greatest = offset_range(inner)
        span = plus(greatest, 1 - least)
    if type(span) is not int and is_symbolic(span):
        span = symbols().tidy(span)
    for extent, _ in modes:
        if type(extent) is not int and is_symbolic(extent):
            span = times(span, symbols().at_most_one(extent))
    return span


def offset_range(layout: Layout) -> tuple[Int, Int]:
    """Return the least and the greatest offset of a layout that is not empty."""
    modes = filtered_modes(layout)
    require_offsets(layout, modes, "cosize")
    least: Int = 0
    greatest: Int = 0
    for extent, stride in modes:
        sign = known_sign(stride)
        if sign is None:
            raise LayoutError(
                f"the span of {layout} depends on the sign of the stride {stride}",
                if_not_negative(stride),
            )
        if sign > 0:
            greatest = plus(greatest, times(stride, extent - 1))
        else:
            least = plus(least, times(stride, extent - 1))
    return least, greatest


def _composed_end(layout: ComposedLayout) -> Int:
    if is_static(layout) and can_enumerate(layout.inner):
        return int(layout.outer(offsets(layout.inner) + layout.offset).max()) + 1
    if not isinstance(layout.outer, Swizzle):
        return cosize(layout.outer)
    end = plus(layout.offset, offset_range(layout.inner)[1] + 1)
    block = permuted_block(layout.outer)
    return times(divide_up(end, block), block)


def stride(layout: LayoutLike, *mode: int) -> Any:
    """Return the stride of a layout or tensor. `mode` is a path into it.

    >>> stride(Layout((4, (2, 3))), 1, 1)
    8
    """
    layout = require_layout(getattr(layout, "layout", layout), "stride")
    for index in mode:
        layout = layout[index]
    return layout.stride


def fits_int64(layout: Layout) -> bool:
    """Return whether `layout` gives exact values on the `offsets` of an enumerable layout."""
    return (
        is_static(layout)
        and all(extent < _MAX_FACTOR for extent in leaves(layout.shape))
        and sum(map(_magnitude, leaves(layout.stride))) < _MAX_FACTOR
    )


def can_enumerate(*layouts: Layout) -> bool:
    """Return whether the layouts are static and small enough to list quickly and exactly."""
    return all(
        is_static(layout)
        and product(layout.shape) <= MAX_ELEMENTS
        and sum(extent * _magnitude(stride) for extent, stride in flat_modes(layout)) < _MAX_FACTOR
        for layout in layouts
    )


def offsets(layout: Layout) -> Any:
    """Return the value of `layout` at each of its indices, as an array or a vector of arrays."""
    return layout(np.arange(product(layout.shape)))


def first_difference(a: np.ndarray, b: np.ndarray) -> int | None:
    """Return the first index at which two results of `offsets` differ, or None."""
    # Beside vectors, a layout that never moves gives plain zeros.
    entries = _entries(a + b * -1) if is_vector(a) == is_vector(b) else _entries(a) + _entries(b)
    return min((int(np.flatnonzero(entry)[0]) for entry in entries if np.any(entry)), default=None)


def _entries(value: object) -> tuple[int, ...]:
    return leaves(value.entries if is_vector(value) else value)


def _magnitude(stride: Int) -> int:
    return sum(map(abs, _entries(stride)))
