"""The shape, stride, size, rank, depth and span of int tuples, layouts and tensors."""

from __future__ import annotations

from typing import Any

from cute_py.arithmetic import Int
from cute_py.errors import LayoutError
from cute_py.layout.composed import ComposedLayout, LayoutLike, Shaped, inner_layout
from cute_py.layout.enumeration import can_enumerate, offsets
from cute_py.layout.flat import flat_modes, is_empty, moving_modes, require_offsets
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
from cute_py.layout.tuples import as_int_tuple, product, show, wrap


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
    modes = moving_modes(layout)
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
